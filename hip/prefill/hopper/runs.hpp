// Loading a warp's share of a step by the copy engine, which takes less power than gathering its rows.
#pragma once

#include "rows.hpp"

namespace hiptile::prefill {

/// A warp's keys of one step, as runs of `run_keys`.
template <int step_keys> class Runs {
    using Share = WarpShare<step_keys>;
    static_assert(Share::rows % HIPTILE_PREFILL_LONGEST_RUN == 0);

public:
    /// `slot` is that of the lane's `addressed_row`.
    HIPTILE_DEVICE Runs(const Parameter& parameter, Slot slot) : run_keys(parameter.run_keys) {
        const bool is_flat = parameter.args.page_size.divisor == 1;
        row = is_flat ? slot.page : slot.slot;
        page = is_flat ? 0 : slot.page;
        const uint32_t in_share = Share::addressed_row(lane_index()), in_run = in_share & (run_keys - 1);
        const uint32_t first = Share::lane_of(in_share - in_run);
        const uint32_t first_row = __shfl_sync(~0u, row, first), first_page = __shfl_sync(~0u, page, first);
        are_whole = !any_lane(!slot.valid || row != first_row + in_run || page != first_page);
    }

    /// Whether the keys of every run are wanted, and adjacent. Only then can they be copied.
    bool are_whole;

    /// Starts the copies, and arrives for the whole warp.
    template <class Buffer>
    HIPTILE_DEVICE void copy(const void* map, uint32_t kv_head, uint32_t warp, Buffer& buffer,
                             PhaseBarrier& full) const {
        const uint32_t to = Share::of(buffer, warp);
        full.expect(Share::rows * Buffer::count * Buffer::row_bytes);
#pragma unroll 1
        for (uint32_t first = 0; first < Share::rows; first += run_keys) {
            const uint32_t lane = Share::lane_of(first);
            const uint32_t first_row = __shfl_sync(~0u, row, lane), first_page = __shfl_sync(~0u, page, lane);
            HIPTILE_UNROLL
            for (uint32_t panel = 0; panel < Buffer::count; ++panel) {
                copy_box(to + first * Buffer::row_bytes + panel * Buffer::panel_bytes, map,
                         {panel * 64, first_row, kv_head, first_page}, full);
            }
        }
        full.arrive_once(wave_size);
    }

private:
    const uint32_t run_keys;
    /// Where the lane's key is in the tensor maps.
    uint32_t row, page;
};

} // namespace hiptile::prefill
