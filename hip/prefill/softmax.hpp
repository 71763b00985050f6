// Online softmax, in base 2.
//
// Weights are taken against a `base`: a row's maximum as of some earlier step. Floats lose nothing by
// being large, so an ordinary step looks for no maximum and rescales nothing. Only if its weights come
// out too large is the base raised and the step weighed again.
//
// f16 probabilities underflow 24 binades below 1, yet beside an attention sink such keys make the whole
// output. So in f16 the base also follows the maximum of a KV block downwards; the f32 accumulators have
// the range for that.
#pragma once

#include <hiptile/math.hpp>
#include <hiptile/wave.hpp>

#include "output.hpp"

namespace hiptile::prefill {

template <class Engine> class Softmax {
    static constexpr int rows = Engine::lane_rows;
    static constexpr bool is_f16 = Engine::has_f16_probabilities;
    /// The most that a lane's weights of one step add up to.
    static constexpr float largest_sum = is_f16 ? 65504 : 0x1p24f;
    /// If no lane's f16 probabilities of a row add up to this, underflow may cost more than rounding.
    static constexpr float min_f16_sum = 0x1p-7f;
    /// The base stays this far below the maximum, so that f16 probabilities use the exponents above 0.
    static constexpr float max_offset = is_f16 ? 9 : 0;
    /// The base is lowered for a block that is `min_decrease` below it, as far as a lane's sum stays within
    /// 2^`max_log2_sum`. Probabilities that still underflow are below 2^-64 of that sum.
    static constexpr float min_decrease = 14, max_log2_sum = 40;
    /// A finite base for a row that has seen nothing, so that -inf less the base is not NaN.
    static constexpr float lowest = -3e38f;
    /// Past this, the rounding of a maximum differs from the exact product by more than 1/256, and equal
    /// logits would all get a weight with the same rounding error.
    static constexpr float huge = 0x1p17f;
    /// Under a true maximum a dominant weight is exactly 1. Few rows need that to stay within the
    /// tolerance, as their rounding errors do not average out; and they wait for memory anyway.
    static constexpr uint32_t few_rows = 16;

public:
    /// Clears the engine's outputs.
    HIPTILE_DEVICE Softmax(const Tile& tile, Engine& engine) : always_raises(tile.rows < few_rows) {
        HIPTILE_UNROLL
        for (int r = 0; r < rows; ++r) {
            base[r] = lowest;
            sum[r] = 0;
        }
        engine.clear_outputs();
    }

    /// Sets the engine's weights from the first `scores` scores of each row.
    template <int scores> HIPTILE_DEVICE void weigh(const Args& args, Engine& engine, bool is_first) {
        float step_sum[rows];
        if constexpr (Engine::unrolls_retry) {
            bool raises = is_first || always_raises;
            if (!raises) raises = !try_weights<scores>(args, engine, false, false, step_sum);
            if (raises) try_weights<scores>(args, engine, true, is_first, step_sum);
        } else {
            for (bool raises = is_first || always_raises;; raises = true) {
                if (try_weights<scores>(args, engine, raises, is_first, step_sum) || raises) break;
            }
        }
        HIPTILE_UNROLL
        for (int r = 0; r < rows; ++r) sum[r] += step_sum[r];
    }

    /// The same for a whole step that is not the first, by `exponents(row, product, base)`. Gives whether
    /// that was right, and needed no new base.
    template <class Exponents> HIPTILE_DEVICE bool weigh_quickly(Engine& engine, Exponents exponents) {
        float step_sum[rows];
        const bool is_too_large = set_weights<Engine::row_scores>(engine, exponents, step_sum);
        if (any_lane(is_too_large || exponents.were_wrong()) || underflows(step_sum)) return false;
        HIPTILE_UNROLL
        for (int r = 0; r < rows; ++r) sum[r] += step_sum[r];
        return true;
    }

    HIPTILE_DEVICE bool keeps_base() const { return !always_raises; }
    HIPTILE_DEVICE float base_of(int r) const { return base[r]; }

    /// Row `r`'s base, and this lane's share of its sum.
    HIPTILE_DEVICE SoftmaxState get_lane_state(int r) const { return {base[r], sum[r]}; }

    struct RescaleFactors {
        float own, other;
    };

    /// Adds the same lane's state of another wave. Returns the factors for the two waves' outputs.
    HIPTILE_DEVICE RescaleFactors merge_lane_state(int r, SoftmaxState other) {
        const float merged_base = fmax(base[r], other.max);
        const RescaleFactors factors = {exp2(base[r] - merged_base), exp2(other.max - merged_base)};
        base[r] = merged_base;
        sum[r] = sum[r] * factors.own + other.sum * factors.other;
        return factors;
    }

    /// Divides the outputs by the sums, and stores the denominators in `states`. A row without keys gives 0.
    HIPTILE_DEVICE void normalise(const Args& args, const Work& work, Engine& engine,
                                  SoftmaxState (&states)[rows]) const {
        float inverse[rows];
        HIPTILE_UNROLL
        for (int r = 0; r < rows; ++r) {
            const float total = Engine::row_sum(sum[r]);
            inverse[r] = reciprocal(total == 0 ? infinity : total);
            states[r] = {base[r], total};
            inverse[r] *= args.out_scale;
        }
        if (args.v_scale.address != 0 && args.v_scale.page_stride == 0) {
            HIPTILE_UNROLL
            for (float& scale : inverse) scale *= factor(args.v_scale, 0, work.kv_head);
        }
        if (args.sinks.address != 0 && work.tile.partial < 0) {
            HIPTILE_UNROLL
            for (int r = 0; r < rows; ++r) {
                const uint32_t head =
                    query_of(args, 0, work.tile.first_head + engine.row(r), work.kv_head).head;
                inverse[r] *= states[r].compute_key_share(load_sink(args, head));
            }
        }
        scale_outputs(engine, inverse);
    }

private:
    float base[rows];
    /// This lane's share of each row's sum of weights.
    float sum[rows];
    /// The same in all lanes.
    bool always_raises;

    /// Sets the weights and each row's sum of them. Gives whether they are within range.
    template <int scores>
    HIPTILE_DEVICE bool try_weights(const Args& args, Engine& engine, bool raises, bool is_first,
                                    float (&step_sum)[rows]) {
        float multiplier = args.scale * log2_e;
        if (raises) multiplier = raise_base<scores>(engine, multiplier, is_first);
        const auto exponent = [&](int, float score, float base) { return fma(score, multiplier, -base); };
        return !any_lane(set_weights<scores>(engine, exponent, step_sum)) && !underflows(step_sum);
    }

    /// Whether any row of the wave needs a lower base for this block. A sum of 0 is that of masked keys.
    static HIPTILE_DEVICE bool underflows(const float (&block_sum)[rows]) {
        if constexpr (!is_f16) return false;
        bool is_lane_small = false, is_row_small = false;
        HIPTILE_UNROLL
        for (float lane_sum : block_sum) is_lane_small |= lane_sum < min_f16_sum;
        if (__builtin_expect(!any_lane(is_lane_small), 1)) return false;
        HIPTILE_UNROLL
        for (float lane_sum : block_sum) {
            const float max_sum = Engine::row_max(lane_sum);
            is_row_small |= max_sum > 0 && max_sum < min_f16_sum;
        }
        return any_lane(is_row_small);
    }

    /// The base for a block in which `peak` is the largest exponent of row `r`.
    HIPTILE_DEVICE float choose_base(int r, float peak) const {
        if constexpr (!is_f16) return fmax(base[r], peak);
        // From 2^23 on, the subtraction would round.
        const float target = abs(peak) < 0x1p23f ? peak - max_offset : peak;
        const float min_base = base[r] + min(log2(Engine::row_max(sum[r])) - max_log2_sum, 0.0f);
        const bool lowers = base[r] - target > min_decrease && peak != -infinity;
        return fmax(lowers ? min_base : base[r], target);
    }

    /// Gives whether the lane's weights are too large, or NaN.
    template <int scores, class Exponent>
    HIPTILE_DEVICE bool set_weights(Engine& engine, Exponent& exponent, float (&step_sum)[rows]) const {
        HIPTILE_UNROLL
        for (int i = 0; i < scores; i += 2) {
            HIPTILE_UNROLL
            for (int r = 0; r < rows; ++r) {
                const float a = exp2(exponent(r, engine.score(r, i), base[r]));
                const float b = exp2(exponent(r, engine.score(r, i + 1), base[r]));
                engine.set_weights(r, i, a, b);
                step_sum[r] = i == 0 ? a + b : step_sum[r] + (a + b);
            }
        }
        bool is_too_large = false;
        HIPTILE_UNROLL
        for (int r = 0; r < rows; ++r) is_too_large |= !(step_sum[r] <= largest_sum);
        return is_too_large;
    }

    template <int scores> static HIPTILE_DEVICE float lane_max(const Engine& engine, int r) {
        constexpr int chains = min(scores, 4);
        float peaks[chains];
        HIPTILE_UNROLL
        for (int i = 0; i < scores; ++i) {
            peaks[i % chains] = i < chains ? engine.score(r, i) : fmax(peaks[i % chains], engine.score(r, i));
        }
        return fmax(fmax(peaks[0], peaks[1]), fmax(peaks[chains - 2], peaks[chains - 1]));
    }

    /// Moves each base to its row's maximum. Gives what the scores still have to be multiplied by.
    template <int scores> HIPTILE_DEVICE float raise_base(Engine& engine, float multiplier, bool is_first) {
        float correction[rows];
        bool is_huge = false;
        HIPTILE_UNROLL
        for (int r = 0; r < rows; ++r) {
            const float peak = rounded_product(Engine::row_max(lane_max<scores>(engine, r)), multiplier);
            const float next = choose_base(r, peak);
            correction[r] = exp2(base[r] - next);
            sum[r] *= correction[r];
            base[r] = next;
            is_huge |= abs(next) > huge && next != lowest;
        }
        bool rescales = !is_first;
        if constexpr (requires { Engine::skips_unit_rescale; })
            rescales &= any_lane(correction[0] != 1 || correction[rows - 1] != 1);
        if (rescales) scale_outputs(engine, correction);
        if (!any_lane(is_huge)) return multiplier;

        // Rounded as the maximum was, the largest score meets its base exactly.
        always_raises = true;
        HIPTILE_UNROLL
        for (int r = 0; r < rows; ++r) {
            HIPTILE_UNROLL
            for (int i = 0; i < scores; ++i)
                engine.set_score(r, i, rounded_product(engine.score(r, i), multiplier));
        }
        return 1;
    }

    static HIPTILE_DEVICE void scale_outputs(Engine& engine, const float (&by)[rows]) {
        HIPTILE_UNROLL
        for (int r = 0; r < rows; ++r) {
            HIPTILE_UNROLL
            for (int i = 0; i < Engine::row_outputs; ++i)
                engine.set_output(r, i, engine.output(r, i) * by[r]);
        }
    }
};

} // namespace hiptile::prefill
