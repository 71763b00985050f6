// The AMD kernel: a workgroup for each tile, in which every wave both copies and computes.
#pragma once

#include "../attend.hpp"
#include "engine.hpp"
#include "option_rows.hpp"

namespace hiptile::prefill {

using Parameter = Args;

template <int dim> constexpr uint32_t tile_rows = waves * side / (dim == 256 ? 2 : 1);

/// The geometry for 192 is that of the kernel for 256 on values of up to 128 columns.
template <int dim>
constexpr hiptile_prefill_geometry geometry = {
    .tile_rows = tile_rows<dim>,
    .row_granule = tile_rows<dim>,
    .least_tile_rows = 0,
    .step_keys = keys_in_step < dim == 192 ? 256 : dim >,
    .key_alignment = key_alignment,
    .streaming_rows = 128,
    .blocks_per_unit = 2,
    .threads = waves * wave_size,
    .options_threads = waves * wave_size,
    .options_rows = tile_rows<dim>,
    .shared_bytes = 0,
};

template <class Element, int dim, template <class, int, bool> class Source = GatheredRows>
HIPTILE_DEVICE void run_tiles(const Args& parameter) {
    using Engine = AmdEngine<Element, dim, Source>;
    // The options do not all fit in scalar registers.
    const Args& args = Engine::has_options ? in_place(parameter) : parameter;
    HIPTILE_SHARED Shared<dim> shared;
    const List list = list_of(args);
    if (args.first_work + block_index() >= list.work_count) return;
    const Work work = load_work(list, args.first_work + block_index());
    const Steps steps = steps_of<Engine::step_keys, Engine::key_alignment>(work.tile);
    Loader<Element, dim, Source> loader(args, work, shared);
    Engine engine(args, work, shared, loader);
    if (steps.count > 0) loader.start(steps.first_key);
    if (engine.first_row() < work.tile.rows) {
        engine.await_queries();
        attend(args, work, work, engine);
    } else {
        Engine::skip(loader, steps.count);
    }
}

} // namespace hiptile::prefill
