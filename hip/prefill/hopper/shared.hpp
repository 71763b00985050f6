// What the loading warpgroup and the computing ones share: tiles, and the barriers that pass them on.
#pragma once

#include <hiptile/hopper/async.hpp>
#include <layouts.hpp>

#include "../work.hpp"
#include "abi.h"
#include "design.hpp"

namespace hiptile::prefill {

using namespace hopper;

struct alignas(64) Parameter : hiptile_prefill_hopper_args {};

/// A computing warpgroup has this many of a tile's rows.
constexpr int group_rows = 64;

/// Steps start at multiples of this, so that their keys fill whole pages even under a window.
constexpr int key_alignment = 16;

/// Rows of 16-bit elements as panels of 64 columns, swizzled as matrix instructions read them.
template <int rows, int dim> struct alignas(1024) Panels {
    static constexpr uint32_t row_bytes = 128, panel_bytes = rows * row_bytes;
    static constexpr int row_count = rows, count = (dim + 63) / 64;
    uint8_t bytes[count * panel_bytes];

    /// The byte offset of a row's 16-byte chunk.
    static HIPTILE_DEVICE constexpr uint32_t offset(uint32_t row, uint32_t chunk) {
        return chunk / 8 * panel_bytes + layouts::hopper::Panel::offset(row, chunk % 8 * 8) * 2;
    }
};

/// The state of a buffer: the loaders fill it, and every computing warp frees it.
struct Handover {
    PhaseBarrier full, free;
};

/// A work, and the barrier that says that it has come.
struct Post {
    Work work;
    PhaseBarrier posted;
};

/// A place in a ring of buffers, and the parity of its current lap.
template <int stages> struct Cursor {
    uint32_t stage = 0, lap = 0;

    HIPTILE_DEVICE void advance() {
        if (++stage == stages) {
            stage = 0;
            lap ^= 1;
        }
    }
};

template <Design design> struct Shared {
    static constexpr int value_dim = design.value_dim, groups = design.groups;
    static constexpr int step_keys = design.step_keys, stages = design.stages;
    /// Each width is a copy of the code, which the options make long.
    static constexpr int narrowest_step = design.has_options ? step_keys : 32;
    static constexpr uint32_t loading_threads = design.loading_groups * warpgroup_threads;
    static constexpr bool holds_queries = design.query_stages > 0;
    static constexpr int query_stages = holds_queries ? design.query_stages : 1;
    using Keys = Panels<step_keys, design.head_dim>;
    using Values = Panels<step_keys, value_dim>;
    /// Those of two groups, so that each loading lane finds the address of a row of its own.
    using Queries = Panels<2 * group_rows, design.head_dim>;

    Keys k[stages];
    Values v[stages];
    Queries q[query_stages][(groups + 1) / 2];
    Handover k_state[stages], v_state[stages], q_state[query_stages];
    /// More than the tiles that the loaders can be ahead.
    static constexpr uint32_t post_count = 4 * query_stages;
    Post posts[post_count];
    List list;
    /// Where the loaders swap their rows' addresses, and the first group the scales of V.
    alignas(16) uint64_t row_addresses[loading_threads / wave_size][wave_size];
    float row_scales[warpgroup_threads / wave_size][wave_size];

    /// The workgroup's nth tile. The computing warps may read it once they have its queries.
    HIPTILE_DEVICE Post& post(uint32_t n) { return posts[n % post_count]; }

    /// The lanes of a warp call this, before a barrier for all.
    HIPTILE_DEVICE void init() {
        constexpr uint32_t computing_warps = groups * warpgroup_threads / wave_size;
        const auto init = [](Handover& state, uint32_t loaders) {
            state.full.init(loaders);
            state.free.init(computing_warps);
        };
        const uint32_t lane = lane_index();
        if (lane < post_count) posts[lane].posted.init(wave_size);
        // One more arrival passes the work on, as those of copies order nothing else.
        if (lane < query_stages) init(q_state[lane], loading_threads + 1);
        if (lane < stages) {
            init(k_state[lane], warpgroup_threads);
            init(v_state[lane], warpgroup_threads);
        }
        publish_barriers();
        __syncwarp();
    }
};

} // namespace hiptile::prefill
