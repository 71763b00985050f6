// The Hopper kernel: a persistent workgroup on each multiprocessor, whose warpgroups load or compute.
#pragma once

#include "../attend.hpp"
#include "engine.hpp"
#include "loader.hpp"

namespace hiptile::prefill {

template <Design design, Design options> constexpr hiptile_prefill_geometry geometry_of() {
    return {
        .tile_rows = design.groups * group_rows,
        .row_granule = design.groups * group_rows,
        .least_tile_rows = group_rows,
        .step_keys = uint32_t(design.step_keys),
        .key_alignment = key_alignment,
        .streaming_rows = 256,
        .blocks_per_unit = 1,
        .threads = design.threads(),
        .options_threads = options.threads(),
        .options_rows = options.groups * group_rows,
        .shared_bytes = max(sizeof(Shared<design>), sizeof(Shared<options>)),
    };
}

/// Only the widest kernel with options has room for `square` heads.
template <int dim, Kind kind = Kind::plain>
constexpr hiptile_prefill_geometry geometry =
    geometry_of<design_for(dim, kind), design_for(kind == Kind::square ? 256 : dim, Kind::options)>();

template <class Element, int dim, Kind kind = Kind::plain>
HIPTILE_DEVICE void run_tiles(const Parameter& parameter) {
    const Args& args = parameter.args;
    constexpr Design design = design_for(dim, kind);
    static_assert(sizeof(Shared<design>) <= 227 * 1024, "a workgroup has no more shared memory");
    extern __shared__ __align__(1024) uint8_t shared_bytes[];
    // Passed through `uniform`, the address stays in a register and is not worked out anew at each use.
    auto& shared = shared_at<Shared<design>>(uniform(shared_address(shared_bytes)));
    __builtin_assume(__isShared(&shared));
    if (args.stored_list != 0) wait_for_previous_kernel();
    const List list = list_of(args);
    if (block_index() >= list.work_count) return;
    if (wave_index() == feeding_warp) {
        const FetchedWork<design> first(parameter, list, block_index());
        shared.init();
        shared.list = list;
        first.publish(shared.post(0));
    }
    if (thread_index() == 2 * warpgroup_threads && parameter.run_keys != 0) {
        prefetch_map(parameter.k_map);
        prefetch_map(parameter.v_map);
    }
    let_next_kernel_start();
    sync_block();

    const uint32_t warpgroup = uniform(thread_index() / warpgroup_threads);
    if (warpgroup < design.loading_groups) {
        give_up_registers<design.loader_registers>();
        if constexpr (design.loading_groups == 1) Loader<Element, design, Duty::all>(parameter, shared).run();
        else if (warpgroup == 0) Loader<Element, design, Duty::values>(parameter, shared).run();
        else Loader<Element, design, Duty::keys>(parameter, shared).run();
    } else {
        take_registers<design.registers>();
        const uint32_t group = warpgroup - design.loading_groups;
        using Engine = HopperEngine<Element, design>;
        typename Engine::Queries queries;
        typename Engine::Weights weights;
        typename Engine::Scores scores;
        typename Engine::Outputs outputs;
        Engine engine(shared, group, queries, weights, scores, outputs);
        // An increment at the loop's end would lie behind the recomputation, and miss the instruction cache.
        for (uint32_t n = 0;;) {
            const Work& work = engine.next_work(n++);
            if (is_end(work)) return;
            const int32_t steps = steps_of<Engine::step_keys, key_alignment>(work.tile).count;
            const bool has_rows = work.tile.rows > group * group_rows;
            if (!has_rows || steps == 0) engine.drop_queries();
            if (has_rows) attend(args, work, work, engine);
            else engine.skip(steps);
        }
    }
}

} // namespace hiptile::prefill
