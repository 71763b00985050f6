// The Hopper decode kernel, for tiles of at most 16 rows. Its speed is that of reading the cache.
//
// One workgroup runs one tile. Its warps each take a range of the keys, and merge through shared memory.
#pragma once

#include "../../attend.hpp"
#include "mma_policy.hpp"

namespace hiptile::prefill {

/// A workgroup's 227 KiB, less the static shared memory.
constexpr uint32_t max_shared_bytes = 220 * 1024;

/// The part of `work` whose keys this warp processes. It may have none.
template <int block_n> HIPTILE_DEVICE Work select_warp_keys(Work work) {
    const Steps blocks = steps_of<block_n, key_alignment>(work.tile);
    const uint32_t warp_count = blockDim.x / wave_size, warp = wave_index();
    const auto get_boundary = [&](uint32_t index) -> int32_t {
        return blocks.first_key + blocks.count * index / warp_count * block_n;
    };
    work.tile.key_begin = max(work.tile.key_begin, get_boundary(warp));
    work.tile.key_end = min(work.tile.key_end, get_boundary(warp + 1));
    return work;
}

/// The traits for the largest workgroup. Shared memory is proportional to the number of warps.
template <DecodeConfig config> constexpr hiptile_prefill_geometry make_decode_traits() {
    constexpr uint32_t warp_bytes = sizeof(DecodeStorage<config>);
    constexpr uint32_t warp_count = min<uint32_t>(config.max_warp_count, max_shared_bytes / warp_bytes);
    return {
        .tile_rows = HIPTILE_PREFILL_DECODE_ROWS,
        .step_keys = config.block_n(),
        .blocks_per_unit = config.head_dim <= 64 ? 2 : 1,
        .threads = warp_count * wave_size,
        .shared_bytes = warp_count * warp_bytes,
    };
}

template <int head_dim, bool is_fp8>
constexpr hiptile_prefill_geometry decode_traits = make_decode_traits<DecodeConfig{head_dim, is_fp8}>();

template <class Element, int head_dim, bool is_fp8> HIPTILE_DEVICE void run_decode_tile(const Args& args) {
    constexpr DecodeConfig config = {head_dim, is_fp8};
    using Mma = DecodeMma<Element, config>;
    extern __shared__ __align__(1024) uint8_t shared_bytes[];
    __shared__ __align__(16) uint64_t address_tables[config.max_warp_count][wave_size];
    __shared__ Work works[config.max_warp_count][2];
    auto* const warp_storage = reinterpret_cast<DecodeStorage<config>*>(shared_bytes);
    const Work work = load_work(args.list, block_index());
    let_next_kernel_start();

    const Work warp_work = select_warp_keys<config.block_n()>(work);
    // After the mainloop these are read from shared memory, so that they occupy no registers in it.
    Work(&stored_works)[2] = works[wave_index()];
    if (lane_index() == 0) stored_works[0] = work, stored_works[1] = warp_work;
    DecodePipeline<config> pipeline(args, warp_work, warp_storage[wave_index()].stages,
                                    address_tables[wave_index()]);
    typename Mma::Queries queries;
    typename Mma::Outputs outputs;
    Mma mma(pipeline, warp_storage, queries, outputs);
    mma.load_queries(args, work);
    pipeline.start();
    mma.convert_queries(args);
    sync_wave();
    attend(args, stored_works[0], stored_works[1], mma);
}

} // namespace hiptile::prefill
