// The attention of one tile: the algorithm that every architecture shares.
//
// An engine supplies the matrix instructions and the copies, and says how values lie in its lanes:
//
//   Element, step_keys, key_alignment
//   has_options                    whether the kernel takes `args.options`
//   has_f16_probabilities          whether set_weights rounds to f16, whose range is narrow
//   narrowest_step                 a last step may be cut to a half or a quarter, down to this many keys
//   lane_rows, row(r)              the lane's rows of the tile
//   row_scores, score(r, i)        its scores in each; score i is of the step's key
//                                  first_key() + i / key_run * key_stride + i % key_run
//   row_outputs, output(r, i)      its outputs in each, of column(i), in runs of column_run columns
//   first_column(), column_count   the output columns that the wave computes
//   row_max(x), row_sum(x)         over the lanes that share a row
//   clear_outputs()
//   set_weights(r, i, a, b)        rounds the weights of scores i and i + 1, and leaves the scores
//   next_scores<width>(is_first, keys)
//                                  outputs += weights V unless `is_first`; then scores = Q K^T for the first
//                                  `width` keys of the next step, from which on the tile has `keys` keys
//   last_values<width>()           outputs += weights V, for the step's first `width` keys
//   truncates_sums                 whether the matrix unit rounds towards zero; see carry.hpp
//   unrolls_retry                  whether a step's second weighing is a copy of the code, not a loop
//   loops_over_interior            whether steps that need no mask have a loop of their own
//   widens_stores, store_wide()    optional: a faster way to write rows of 16-byte vectors
//   skips_unit_rescale             optional: outputs are not rescaled if no row's maximum has changed
//   merge_waves(tile, softmax)     optional, where waves share rows and split the keys: merges their states,
//                                  and returns whether this wave stores the results
#pragma once

#include "carry.hpp"
#include "mask.hpp"
#include "output.hpp"
#include "scalar_engine.hpp"
#include "softmax.hpp"

namespace hiptile::prefill {

template <class Engine> class Attention {
public:
    HIPTILE_DEVICE Attention(const Args& args, const Work& work, Engine& engine)
        : args(args), work(work), engine(engine), mask(args, work.tile, engine), softmax(work.tile, engine) {}

    /// Stores the results. Returns a bit for each of the lane's rows that has finite logits and an output
    /// that is not finite.
    HIPTILE_DEVICE uint32_t run() {
        const Steps steps = steps_of<step_keys, Engine::key_alignment>(work.tile);
        key = begin = steps.first_key;
        end = work.tile.key_end;
        if (steps.count > 0) {
            typename Carry<Engine>::Store store;
            Carry<Engine> carry(store, end - key);
            for (; end - key >= least_keys; key += step_keys) {
                engine.template next_scores<step_keys>(is_first(), end - key);
                if constexpr (Engine::loops_over_interior) run_unmasked_blocks();
                else weigh<step_keys>();
                if constexpr (Engine::truncates_sums) carry.after_step(engine, softmax, end - key);
            }
            if (!cuts_steps || key >= end) {
                engine.template last_values<step_keys>();
            } else if constexpr (cuts_steps) {
                last_step<step_keys / 2>();
            }
            if constexpr (Engine::truncates_sums) carry.add_back(engine, softmax);
        }
        if constexpr (requires { engine.merge_waves(work.tile, softmax); }) {
            if (!engine.merge_waves(work.tile, softmax)) return 0;
        }

        // These tests fill the latency of the row sums.
        uint32_t non_finite_rows = 0;
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r)
            non_finite_rows |= uint32_t(has_non_finite_output(r)) << r;
        SoftmaxState states[Engine::lane_rows];
        softmax.normalise(in_place(args), work, engine, states);
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r)
            non_finite_rows &= ~(uint32_t(!(states[r].sum < infinity)) << r);
        store_results(in_place(args), work, engine, states);
        return non_finite_rows;
    }

private:
    static constexpr int step_keys = Engine::step_keys;
    static constexpr bool cuts_steps = Engine::narrowest_step < step_keys;
    /// The fewest keys that are taken at full width.
    static constexpr int32_t least_keys = cuts_steps ? step_keys / 2 + 1 : 1;
    const Args& args;
    const Work& work;
    Engine& engine;
    const Mask<Engine> mask;
    Softmax<Engine> softmax;
    /// The first key of the first step and of the next, and the end of the tile's keys.
    int32_t begin, key, end;

    HIPTILE_DEVICE bool is_first() const { return key == begin; }

    /// One FMA tests two outputs. Accumulators above about 2^60 also count, and are recomputed needlessly.
    HIPTILE_DEVICE bool has_non_finite_output(int r) const {
        float sum = 0;
        HIPTILE_UNROLL
        for (int i = 0; i < Engine::row_outputs; i += 2)
            sum = fma(float(engine.output(r, i)), float(engine.output(r, i + 1)), sum);
        return !(abs(sum) < infinity);
    }

    /// How many KV blocks from `key` on need neither a mask nor `Carry`, and are followed by a full block.
    HIPTILE_DEVICE int32_t count_unmasked_blocks() const {
        if (Engine::has_options && logits_vary_by_key(args)) return 0;
        const int32_t max_keys = Carry<Engine>::quiet_keys(end - key);
        return min(min(max_keys, mask.clear_keys(key)), end - key - least_keys) / step_keys;
    }

    /// Runs the softmax of the block at `key`, and goes on through the unmasked blocks and the one after
    /// them. The inner loop has no branch of the mask or of updating the base.
    ///
    /// A warp that leaves it for a new base returns to the same `next_scores`. All four warps of a warpgroup
    /// must execute one wgmma instruction: two copies may name different registers, which gives wrong rows.
    HIPTILE_DEVICE void run_unmasked_blocks() {
        const bool is_capped = Engine::has_options && args.options.soft_cap != 0;
#pragma unroll 1
        for (int32_t count = count_unmasked_blocks();;) {
            weigh<step_keys>();
            if (count <= 0) return;
            const int32_t min_count = softmax.keeps_base() ? 0 : count;
            const float factor = is_capped ? reciprocal(args.options.soft_cap) : args.scale * log2_e;
            // After a shuffle, ptxas cannot reload the factor in each iteration.
            const ScaledExponents<Engine> exponents(args, work, engine, shuffle(factor, 0));
            const auto try_softmax_without_rescale = [&] {
                if (is_capped) return softmax.weigh_quickly(engine, CappedExponents<Engine>(args, exponents));
                return softmax.weigh_quickly(engine, exponents);
            };
#pragma unroll 1
            do {
                key += step_keys;
                engine.template next_scores<step_keys>(false, end - key);
            } while (--count > min_count && try_softmax_without_rescale());
        }
    }

    template <int width> HIPTILE_DEVICE void weigh() {
        constexpr int scores = Engine::row_scores * width / step_keys;
        mask.template apply<scores>(args, work, engine, key);
        softmax.template weigh<scores>(args, engine, is_first());
    }

    /// Takes the keys that are left at the least width that holds them.
    template <int width> HIPTILE_DEVICE void last_step() {
        if constexpr (width > Engine::narrowest_step) {
            if (end - key <= width / 2) return last_step<width / 2>();
        }
        engine.template next_scores<width>(is_first(), end - key);
        weigh<width>();
        engine.template last_values<width>();
    }
};

/// Overwrites the results of the rows that `non_finite_rows` marks in any lane by those of `ScalarEngine`.
template <class Engine>
HIPTILE_DEVICE void recompute_rows(const Args& args, const Work& work, const Engine& engine,
                                   uint32_t non_finite_rows) {
    using Scalar = ScalarEngine<typename Engine::Element, Engine::has_options>;
    // Other lanes stored the first results.
    sync_wave();
#pragma unroll 1
    for (uint32_t row = 0; row < work.tile.rows; ++row) {
        bool is_marked = false;
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r)
            is_marked |= (non_finite_rows >> r & 1) != 0 && engine.row(r) == row;
        if (!any_lane(is_marked)) continue;
        Scalar scalar(args, work, row, engine.first_column(), Engine::column_count);
        Attention<Scalar>(args, work, scalar).run();
    }
}

/// Runs a tile whose queries the engine holds. `wave_work` is `work` with the keys of this wave.
template <class Engine>
HIPTILE_DEVICE void attend(const Args& args, const Work& work, const Work& wave_work, Engine& engine) {
    const uint32_t non_finite_rows = Attention<Engine>(args, wave_work, engine).run();
    if (__builtin_expect(any_lane(non_finite_rows != 0), 0))
        recompute_rows(make_divergent(in_place(args)), make_divergent(work), engine, non_finite_rows);
}

} // namespace hiptile::prefill
