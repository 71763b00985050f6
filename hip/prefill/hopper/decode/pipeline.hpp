// A warp's private pipeline of KV blocks in shared memory. It needs no barrier between warps.
#pragma once

#include "../rows.hpp"

namespace hiptile::prefill {

/// The compile-time shape of a decode kernel.
struct DecodeConfig {
    /// The padded head size of K and V.
    int head_dim;
    /// Whether the cache is e4m3fn rather than 16-bit.
    bool is_fp8;

    /// A third stage is slower: these already saturate the memory system.
    static constexpr int stage_count = 2;
    static constexpr int max_warp_count = 8;

    constexpr int row_bytes() const { return is_fp8 ? head_dim : 2 * head_dim; }
    /// A block of K or V is 4 KiB for the common head sizes.
    constexpr int block_n() const { return row_bytes() <= 128 ? 32 : 16; }
};

/// Stage i holds K of KV block i and V of block i - 1, which one iteration of the mainloop reads together.
template <DecodeConfig config> class DecodePipeline {
public:
    static constexpr int block_n = config.block_n();
    /// Rows as they are stored, in units of 16 bits.
    using Block = Panels<block_n, config.row_bytes() / 2>;
    struct Stage {
        Block k, v;
    };
    using Stages = Stage[config.stage_count];
    using AddressTable = uint64_t[wave_size];

    /// Starts loading the first page ids.
    HIPTILE_DEVICE DecodePipeline(const Args& args, const Work& work, Stages& stages,
                                  AddressTable& address_table)
        : args(args), work(work), stages(stages), address_table(address_table),
          next_key(steps_of<block_n, key_alignment>(work.tile).first_key), next_slot(load_slot()) {}

    /// Starts the copies of all stages.
    HIPTILE_DEVICE void start() {
#pragma unroll 1
        for (int i = 0; i < config.stage_count; ++i) refill();
    }

    /// Waits for the oldest stage.
    HIPTILE_DEVICE const Stage& acquire() const {
        wait_for_copy_groups<config.stage_count - 1>();
        sync_wave();
        return stages[state.stage];
    }

    /// Releases the oldest stage, and starts copying the next rows into it.
    HIPTILE_DEVICE void refill() {
        Stage& stage = stages[state.stage];
        state.advance();
        const Slot slot = next_slot;
        next_key += block_n;
        next_slot = load_slot();
        if (any_lane(slot.valid))
            copy_rows(stage.k, cache_address(args.k, slot, work.kv_head), args.head_dim);
        if (any_lane(v_address != 0)) copy_rows(stage.v, v_address, args.value_dim);
        v_address = cache_address(args.v, slot, work.kv_head);
        commit_copy_group();
    }

private:
    using Share = WarpShare<block_n, 1>;
    const Args& args;
    const Work& work;
    Stages& stages;
    AddressTable& address_table;
    Cursor<config.stage_count> state;
    /// The first key of the next block of K, and the lane's slot in it, whose page id is loaded one block
    /// ahead.
    int32_t next_key;
    Slot next_slot;
    /// The lane's row in the next block of V.
    uint64_t v_address = 0;

    HIPTILE_DEVICE Slot load_slot() const {
        return slot_of<true>(args, work.tile, next_key + Share::addressed_row(lane_index()));
    }

    HIPTILE_DEVICE void copy_rows(Block& block, uint64_t address, uint32_t column_count) const {
        const RowCopy<f16, Block, Share> copy(block, 0, lane_index(), address_table, address);
        copy.vectors(config.is_fp8 ? column_count / 2 : column_count);
    }
};

} // namespace hiptile::prefill
