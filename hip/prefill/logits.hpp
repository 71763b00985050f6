// From products to logits, in kernels that have options: scales, the soft cap, ALiBi and custom masks.
#pragma once

#include <hiptile/wave.hpp>

#include "work.hpp"

namespace hiptile::prefill {

/// Keeps clang from moving the making of `x`, or its uses, across this point. nvcc needs no such help.
template <class T> HIPTILE_DEVICE T settled(T x) {
#if HIPTILE_AMD
    asm volatile("" : "+v"(x));
#endif
    return x;
}

/// `times` * tanh(x) / x, to within 7e-7 of itself up to a square of 1. It spares the transcendental unit.
HIPTILE_DEVICE float tanh_ratio(float square, float times) {
    constexpr float terms[] = {-0.00312657463f, 0.016906402f, -0.0517682804f, 0.132884901f, -0.333302797f, 1};
    float sum = terms[0] * times;
    HIPTILE_UNROLL
    for (int i = 1; i < 6; ++i) sum = fma(sum, square, terms[i] * times);
    return sum;
}

/// `times` * tanh(x), whose error shrinks with x.
HIPTILE_DEVICE float scaled_tanh(float x, float times) {
    const float large = fma(-2 * times, reciprocal(exp2(x * (2 * log2_e)) + 1), times);
    // Else clang shares the series with a caller's other branch, and holds it for all scores at once.
    x = settled(x);
    const float small = tanh_ratio(x * x, times) * x;
    return abs(x) <= 1 ? small : large;
}

/// How many keys a lane's score `i` lies after its first.
template <class Engine> HIPTILE_DEVICE constexpr int32_t key_offset(int i) {
    return i / Engine::key_run * Engine::key_stride + i % Engine::key_run;
}

/// A row's token in the tile and head in its group. Rows past the tile's last stand in for it.
HIPTILE_DEVICE Division place_of(const Args& args, const Tile& tile, uint32_t row) {
    return divide(tile.first_head + min(unhoisted(row), tile.rows - 1), args.group);
}

/// What all products of a head in the group are multiplied by.
HIPTILE_DEVICE float head_scale(const Args& args, uint32_t kv_head, uint32_t head) {
    const auto& options = args.options;
    float scale = options.prescale;
    if (options.k_scale.address && options.k_scale.page_stride == 0)
        scale *= factor(options.k_scale, 0, kv_head);
    return options.q_scale.address ? scale * factor(options.q_scale, kv_head, head) : scale;
}

/// Whether a logit also depends on where its key is.
HIPTILE_DEVICE bool logits_vary_by_key(const Args& args) {
    const auto& options = args.options;
    return options.mask || options.alibi_slopes.address || options.k_scale.page_stride != 0;
}

/// Where they do not, the log of a weight comes straight from its product: either this way,
template <class Engine> class ScaledExponents {
public:
    HIPTILE_DEVICE ScaledExponents(const Args& args, const Work& work, const Engine& engine, float times) {
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r) {
            scales[r] = times;
            if (Engine::has_options && args.options.shapes_logits)
                scales[r] *=
                    head_scale(args, work.kv_head, place_of(args, work.tile, engine.row(r)).remainder);
        }
    }

    HIPTILE_DEVICE float operator()(int r, float product, float base) {
        return fma(product, scales[r], -base);
    }
    HIPTILE_DEVICE bool were_wrong() const { return false; }

protected:
    float scales[Engine::lane_rows];
};

/// or this, as long as no logit is beyond the soft cap.
template <class Engine> class CappedExponents : ScaledExponents<Engine> {
public:
    /// `inner` multiplies by 1 / `soft_cap`.
    HIPTILE_DEVICE CappedExponents(const Args& args, const ScaledExponents<Engine>& inner)
        : ScaledExponents<Engine>(inner), cap(args.options.soft_cap * log2_e) {}

    HIPTILE_DEVICE float operator()(int r, float product, float base) {
        const float x = product * this->scales[r];
        largest_square = fmax(largest_square, x * x);
        return fma(tanh_ratio(x * x, cap), x, -base);
    }
    HIPTILE_DEVICE bool were_wrong() const { return largest_square > 1; }

private:
    const float cap;
    float largest_square = 0;
};

/// A lane's scores in the step that starts at `key`.
template <class Engine, int scores> class StepLogits {
public:
    HIPTILE_DEVICE StepLogits(const Args& args, const Work& work, Engine& engine, int32_t key)
        : args(args), work(work), engine(engine), key(key) {}

    HIPTILE_DEVICE void shape() const {
        const auto& options = args.options;
        const Tile& tile = work.tile;
        if (options.k_scale.page_stride != 0) scale_by_page();
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r) {
            const auto [token, head] = place_of(args, tile, engine.row(r));
            const float scale = head_scale(args, work.kv_head, head);
            if (options.soft_cap == 0) change(r, [&](float product, int) { return product * scale; });
            else cap(r, scale * reciprocal(options.soft_cap), options.soft_cap);
            if (options.alibi_slopes.address == 0) continue;

            const float slope = factor(options.alibi_slopes, 0, work.kv_head * args.group.divisor + head);
            // As scalars, the test and the sums of these would be kept through the loop.
            const int32_t position =
                settled(tile.gathered)
                    ? global<const int32_t>(args.ids)[settled(tile.first_token) + token + tile.gathered]
                    : settled(tile.position) + tile.gap + int32_t(token);
            const float kept_distance = position - key_of(0), distance = position - key_of(0) - tile.gap;
            change(r, [&](float logit, int i) {
                return fma(-slope, abs((is_kept(i) ? kept_distance : distance) - key_offset<Engine>(i)),
                           logit);
            });
        }
    }

    /// Hides the scores that the caller's mask does. The bytes of those that are hidden already are not read.
    HIPTILE_DEVICE void apply_mask() const {
        const Tile& tile = work.tile;
        HIPTILE_UNROLL
        for (int r = 0; r < Engine::lane_rows; ++r) {
            const int64_t token = place_of(args, tile, engine.row(r)).quotient;
            const uint64_t kept_bytes = args.options.mask + tile.first_mask + token * tile.kv_len + key_of(0);
            const uint64_t bytes = kept_bytes + tile.gap;
            change(r, [&](float score, int i) {
                const uint64_t address = (is_kept(i) ? kept_bytes : bytes) + key_offset<Engine>(i);
                const uint32_t byte = score != -infinity ? *global<const uint8_t>(address) : 0;
                return byte != 0 ? score : -infinity;
            });
        }
    }

private:
    const Args& args;
    const Work& work;
    Engine& engine;
    const int32_t key;

    HIPTILE_DEVICE int32_t key_of(int i) const { return key + engine.first_key() + key_offset<Engine>(i); }

    /// Whether a score's key lies before the tile's gap.
    HIPTILE_DEVICE bool is_kept(int i) const {
        return key_offset<Engine>(i) < args.options.kept_keys - key_of(0);
    }

    template <class Change> HIPTILE_DEVICE void change(int r, Change changed) const {
        HIPTILE_UNROLL
        for (int i = 0; i < scores; ++i) engine.set_score(r, i, changed(engine.score(r, i), i));
    }

    /// Turns a row's products into `limit` * tanh(product * `inner`).
    HIPTILE_DEVICE void cap(int r, float inner, float limit) const {
        float largest = 0;
        change(r, [&](float product, int) {
            largest = fmax(largest, abs(product * inner));
            return product * inner;
        });
        if (any_lane(largest > 1)) change(r, [&](float x, int) { return scaled_tanh(x, limit); });
        else change(r, [&](float x, int) { return tanh_ratio(x * x, limit) * x; });
    }

    /// Scaling K itself would round it, which an LSE cannot bear. Each lane loads a few keys' scales for all.
    HIPTILE_DEVICE void scale_by_page() const {
        const Tile& tile = work.tile;
        float loaded[(Engine::step_keys + wave_size - 1) / wave_size];
        int32_t own = key + unhoisted(lane_index());
        HIPTILE_UNROLL
        for (float& scale : loaded) {
            const int32_t inside = min(max(own, tile.key_begin), tile.key_end - 1);
            scale = factor(args.options.k_scale, slot_of<true>(args, tile, inside).page, work.kv_head);
            own += wave_size;
        }
        const uint32_t first = unhoisted(engine.first_key());
        HIPTILE_UNROLL
        for (int i = 0; i < scores; ++i) {
            const int offset = key_offset<Engine>(i);
            const float scale = shuffle(loaded[offset / wave_size], first + offset % wave_size);
            HIPTILE_UNROLL
            for (int r = 0; r < Engine::lane_rows; ++r) engine.set_score(r, i, engine.score(r, i) * scale);
        }
    }
};

} // namespace hiptile::prefill
