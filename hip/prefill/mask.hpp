// Which keys each row sees. Only blocks on an edge of the visible region pay for masking.
#pragma once

#include <hiptile/math.hpp>

#include "logits.hpp"

namespace hiptile::prefill {

template <class Engine> class Mask {
    /// A step is masked in blocks of this many keys.
    static constexpr int block_keys = max(min(32, Engine::step_keys), Engine::key_stride);
    static constexpr int block_scores = block_keys / Engine::key_stride * Engine::key_run;

public:
    HIPTILE_DEVICE Mask(const Args& args, const Tile& tile, const Engine& engine)
        : clear_begin(max(position(args, tile, tile.rows - 1) - args.left, tile.key_begin)),
          clear_end(min(position(args, tile, 0) + args.right + 1, tile.key_end)) {
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r)
            positions[r] = position(args, tile, engine.row(r)) - engine.first_key();
    }

    /// How many keys from `key` on every row sees.
    HIPTILE_DEVICE int32_t clear_keys(int32_t key) const { return key < clear_begin ? 0 : clear_end - key; }

    /// Applies the options to the first `scores` scores of the step at `key`, and sets the hidden to -inf.
    template <int scores>
    HIPTILE_DEVICE void apply(const Args& args, const Work& work, Engine& engine, int32_t key) const {
        const StepLogits<Engine, scores> logits(args, work, engine, key);
        if constexpr (Engine::has_options) {
            if (args.options.shapes_logits) logits.shape();
        }
        constexpr int blocks = scores / block_scores;
        if (key < clear_begin || key + blocks * block_keys > clear_end) {
            if (key < clear_begin) hide_early<blocks>(args, work.tile, engine, key);
            if (key + blocks * block_keys > clear_end) hide_late<blocks>(args, work.tile, engine, key);
        }
        if constexpr (Engine::has_options) {
            if (args.options.mask) logits.apply_mask();
        }
    }

private:
    /// Every row sees all the keys in [clear_begin, clear_end).
    const int32_t clear_begin, clear_end;
    /// Where each of the lane's rows stands, less the lane's first key in a step.
    int32_t positions[Engine::lane_rows];

    static HIPTILE_DEVICE int32_t position(const Args& args, const Tile& tile, uint32_t row) {
        return tile.position + int32_t(divide(tile.first_head + row, args.group).quotient);
    }
    /// Kernels with options have no registers to keep it in.
    HIPTILE_DEVICE int32_t row_position(const Args& args, const Tile& tile, const Engine& engine,
                                        int r) const {
        if constexpr (Engine::has_options)
            return position(args, tile, unhoisted(engine.row(r))) - engine.first_key();
        else return positions[r];
    }

    /// Hides the scores of a block that `is_hidden(row, keys after the lane's first in the step)` names.
    template <class IsHidden> static HIPTILE_DEVICE void hide(Engine& engine, int block, IsHidden is_hidden) {
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r) {
            HIPTILE_UNROLL
            for (int i = block * block_scores; i < (block + 1) * block_scores; ++i) {
                engine.set_score(r, i, is_hidden(r, key_offset<Engine>(i)) ? -infinity : engine.score(r, i));
                // Else clang compares for all scores first, and runs out of scalar registers.
                if constexpr (Engine::has_options) engine.set_score(r, i, settled(engine.score(r, i)));
            }
        }
    }

    template <int blocks>
    HIPTILE_DEVICE void hide_early(const Args& args, const Tile& tile, Engine& engine, int32_t key) const {
        const int32_t first = key + engine.first_key();
        const int32_t kept_begin = tile.key_begin - first, kept_end = args.options.kept_keys - first;
        int32_t begin[Engine::lane_rows];
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r)
            begin[r] = max(row_position(args, tile, engine, r) - (args.left + key), kept_begin);
        HIPTILE_UNROLL
        for (int block = 0; block < blocks; ++block) {
            if (block > 0 && key + block * block_keys >= clear_begin) return;
            hide(engine, block, [&](int r, int32_t offset) {
                const bool is_kept = Engine::has_options && offset >= kept_begin && offset < kept_end;
                return offset < begin[r] && !is_kept;
            });
        }
    }

    template <int blocks>
    HIPTILE_DEVICE void hide_late(const Args& args, const Tile& tile, Engine& engine, int32_t key) const {
        const int32_t first = key + engine.first_key();
        int32_t end[Engine::lane_rows];
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r)
            end[r] = min(row_position(args, tile, engine, r) + (args.right + 1 - key), tile.key_end - first);
        HIPTILE_UNROLL
        for (int block = blocks - 1; block >= 0; --block) {
            if (block < blocks - 1 && key + (block + 1) * block_keys <= clear_end) return;
            hide(engine, block, [&](int r, int32_t offset) { return offset >= end[r]; });
        }
    }
};

} // namespace hiptile::prefill
