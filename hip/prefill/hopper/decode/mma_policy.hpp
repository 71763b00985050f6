// The decode kernel's engine: one warp computes 16 rows on mma.sync. See ../../attend.hpp for the members.
//
// An fp8 cache is dequantized in registers. K becomes f16, which takes one instruction for two elements, so
// Q K^T is in f16 whatever the type of q. V becomes `Element`, since bf16 probabilities do not underflow.
#pragma once

#include <hiptile/hopper/fp8.hpp>
#include <hiptile/hopper/mma.hpp>

#include "../../softmax.hpp"
#include "pipeline.hpp"

namespace hiptile::prefill {

/// A warp's shared memory. Once the mainloop has drained `stages`, `results` passes its state to warp 0.
template <DecodeConfig config> union DecodeStorage {
    typename DecodePipeline<config>::Stages stages;
    struct {
        SoftmaxState states[2][wave_size];
        Vector<float, 4> outputs[2][config.head_dim / 16][wave_size];
    } results;
};

template <class Element_, DecodeConfig config> class DecodeMma {
    using Pipeline = DecodePipeline<config>;
    using Block = typename Pipeline::Block;
    using Storage = DecodeStorage<config>;
    static constexpr bool is_fp8 = config.is_fp8;
    static constexpr int head_dim = config.head_dim, vectors_per_row = config.row_bytes() / 16;

public:
    using Element = Element_;
    static constexpr int step_keys = config.block_n(), narrowest_step = step_keys;
    static constexpr int key_alignment = prefill::key_alignment;
    static constexpr int lane_rows = 2, row_scores = step_keys / 4, row_outputs = head_dim / 4;
    static constexpr int key_run = 2, key_stride = 8, column_run = is_fp8 ? 4 : 2, column_count = head_dim;
    static constexpr bool has_options = true, has_f16_probabilities = !Element::is_bf16,
                          truncates_sums = true;
    static constexpr bool widens_stores = false, unrolls_retry = false, loops_over_interior = false;

    static constexpr bool skips_unit_rescale = true;
    using Queries = Fragment[head_dim / 16];
    using Outputs = float[head_dim / 2];

    /// The arrays are the caller's variables, as nvcc would keep one object of their size in memory.
    HIPTILE_DEVICE DecodeMma(Pipeline& pipeline, Storage* warp_storage, Queries& queries, Outputs& outputs)
        : pipeline(pipeline), warp_storage(warp_storage), queries(queries), outputs(outputs) {}

    HIPTILE_DEVICE uint32_t row(int r) const { return lane_index() / 4 + r * 8; }
    HIPTILE_DEVICE int32_t first_key() const { return lane_index() % 4 * key_run; }
    HIPTILE_DEVICE uint32_t first_column() const { return 0; }
    HIPTILE_DEVICE uint32_t column(int i) const {
        return (i / column_run * 4 + lane_index() % 4) * column_run + i % column_run;
    }

    HIPTILE_DEVICE float score(int r, int i) const { return scores[get_score_register(r, i)]; }
    HIPTILE_DEVICE void set_score(int r, int i, float value) { scores[get_score_register(r, i)] = value; }
    HIPTILE_DEVICE float output(int r, int i) const { return outputs[get_output_register(r, i)]; }
    HIPTILE_DEVICE void set_output(int r, int i, float value) { outputs[get_output_register(r, i)] = value; }
    HIPTILE_DEVICE void set_weights(int r, int i, float a, float b) {
        probabilities[i / 4].at[i % 4 + r] = pack<Element>(a, b);
    }

    HIPTILE_DEVICE void clear_outputs() {
        HIPTILE_UNROLL
        for (float& output : outputs) output = 0;
    }

    static HIPTILE_DEVICE float row_max(float x) { return reduce_quad_max(x); }
    static HIPTILE_DEVICE float row_sum(float x) { return reduce_quad_sum(x); }

    /// Loads the tile's rows of q, in the column order in which `ldmatrix` returns K.
    HIPTILE_DEVICE void load_queries(const Args& args, const Work& work) {
        const bool is_q_fp8 = is_fp8 && hiptile::is_fp8(args.options.q_format);
        HIPTILE_UNROLL
        for (int r = 0; r < lane_rows; ++r) {
            const uint64_t address = query_address(args, work, row(r));
            const int32_t remaining_columns = address == 0 ? 0 : args.head_dim - column(0);
            const uint64_t lane_address = materialize_address(address + column(0) * (is_q_fp8 ? 1 : 2));
            HIPTILE_UNROLL
            for (int i = 0; i < row_outputs; i += column_run) {
                using Pairs = Vector<uint32_t, column_run / 2>;
                Pairs pairs = {};
                if (4 * i < remaining_columns) {
                    if (is_q_fp8) pairs.at[0] = *global<const uint32_t>(lane_address + 4 * i);
                    else pairs = *global<const Pairs>(lane_address + 8 * i);
                }
                HIPTILE_UNROLL
                for (int j = 0; j < column_run; j += 2) get_query_pair(r, i + j) = pairs.at[j / 2];
            }
        }
    }

    /// Converts the loaded queries to f16 for an fp8 cache.
    HIPTILE_DEVICE void convert_queries(const Args& args) {
        if constexpr (is_fp8) {
            HIPTILE_UNROLL
            for (int r = 0; r < lane_rows; ++r) {
                if (hiptile::is_fp8(args.options.q_format)) dequantize_query_row(r);
                else if constexpr (Element::is_bf16) convert_bf16_query_row(r);
            }
        }
    }

    template <int> HIPTILE_DEVICE void next_scores(bool is_first, int32_t) {
        const auto& stage = pipeline.acquire();
        if (!is_first) accumulate_values(stage.v);
        compute_scores(stage.k);
        pipeline.refill();
    }

    template <int> HIPTILE_DEVICE void last_values() {
        accumulate_values(pipeline.acquire().v);
        // The epilogue recomputes a row that is not finite, and skips the masked rows of V.
        if (any_lane((nan_flags & 0x80808080) != 0)) outputs[0] = outputs[2] = __builtin_nanf("");
    }

    /// Merges the states of all warps into that of warp 0, in a fixed order. Returns whether this is warp 0.
    template <class Softmax> HIPTILE_DEVICE bool merge_waves(const Tile& tile, Softmax& softmax) {
        const uint32_t warp = wave_index(), lane = lane_index();
        const auto for_each_row = [&](auto visit) {
            visit(0);
            if (tile.rows > 8) visit(1);
        };
        if (warp != 0) {
            sync_wave();
            for_each_row([&](int r) {
                auto& results = warp_storage[warp].results;
                results.states[r][lane] = softmax.get_lane_state(r);
                HIPTILE_UNROLL
                for (int i = 0; i < row_outputs; i += 4) {
                    results.outputs[r][i / 4][lane] = {output(r, i), output(r, i + 1), output(r, i + 2),
                                                       output(r, i + 3)};
                }
            });
        }
        sync_block();
        if (warp != 0) return false;
        for_each_row([&](int r) {
#pragma unroll 1
            for (uint32_t other = 1; other < blockDim.x / wave_size; ++other) {
                const auto& results = warp_storage[other].results;
                const auto [own_factor, other_factor] = softmax.merge_lane_state(r, results.states[r][lane]);
                HIPTILE_UNROLL
                for (int i = 0; i < row_outputs; i += 4) {
                    const Vector<float, 4> values = results.outputs[r][i / 4][lane];
                    HIPTILE_UNROLL
                    for (int j = 0; j < 4; ++j)
                        set_output(r, i + j, fma(values.at[j], other_factor, output(r, i + j) * own_factor));
                }
            }
        });
        return true;
    }

private:
    Pipeline& pipeline;
    Storage* const warp_storage;
    Queries& queries;
    Outputs& outputs;
    float scores[step_keys / 2];
    Fragment probabilities[step_keys / 16];
    /// The inverse of the power of two that each row of a bf16 q was multiplied by.
    float score_scales[lane_rows] = {1, 1};
    /// Bit 7 of a byte is set if `dequantize_values` has turned a NaN into a finite number.
    uint32_t nan_flags = 0;

    static HIPTILE_DEVICE constexpr int get_score_register(int r, int i) { return i / 2 * 4 + r * 2 + i % 2; }

    /// For fp8, one instruction computes the even columns of a 16-byte vector of V, and the next the odd
    /// ones.
    static HIPTILE_DEVICE constexpr int get_output_register(int r, int i) {
        return is_fp8 ? i / 4 * 8 + i % 2 * 4 + r * 2 + i / 2 % 2 : get_score_register(r, i);
    }

    /// Columns `column(i)` and `column(i + 1)` of row `r` of q.
    HIPTILE_DEVICE uint32_t& get_query_pair(int r, int i) { return queries[i / 4].at[i % 4 + r]; }

    /// `bytes` holds two columns of one key, then of the next. Returns each column's pair of keys.
    HIPTILE_DEVICE Vector<uint32_t, 2> dequantize_values(uint32_t bytes) {
        if constexpr (!Element::is_bf16) return convert_e4m3_to_f16(__byte_perm(bytes, 0, 0x3120));
        nan_flags |= (bytes & 0x7f7f7f7f) + 0x01010101;
        return {convert_finite_e4m3_to_bf16<0, 2>(bytes), convert_finite_e4m3_to_bf16<1, 3>(bytes)};
    }

    HIPTILE_DEVICE void dequantize_query_row(int r) {
        HIPTILE_UNROLL
        for (int i = 0; i < row_outputs; i += 4) {
            const auto pairs = convert_e4m3_to_f16(get_query_pair(r, i));
            get_query_pair(r, i) = pairs.at[0];
            get_query_pair(r, i + 2) = pairs.at[1];
        }
    }

    /// Scales the row's largest magnitude into [2^15, 2^16). Elements down to 2^-32 of it are then exact in
    /// f16.
    HIPTILE_DEVICE void convert_bf16_query_row(int r) {
        uint32_t max_pair = 0;
        HIPTILE_UNROLL
        for (int i = 0; i < row_outputs; i += 2)
            max_pair = __vmaxu2(max_pair, get_query_pair(r, i) & 0x7f807f80);
        // The bounds keep both scales normal, for a row of zeros and for one that is not finite.
        const float magnitude = row_max(bit_cast<float>(max(max_pair << 16, max_pair & 0xffff0000)));
        score_scales[r] = min(fmax(magnitude, 0x1p-100f), 0x1p127f) * 0x1p-15f;
        const float scale = reciprocal(score_scales[r]);
        HIPTILE_UNROLL
        for (int i = 0; i < row_outputs; i += 2) {
            uint32_t& pair = get_query_pair(r, i);
            pair = pack<f16>(unpack<bf16>(pair) * scale, unpack<bf16>(pair >> 16) * scale);
        }
    }

    /// Loads vectors `vector` and `vector + 1` of the 16 keys from `key` on. The fragment's four registers
    /// are the first vector of keys 0-7 and 8-15, then the second.
    template <bool transposes>
    static HIPTILE_DEVICE Fragment load_fragment(uint32_t lane_address, int key, int vector) {
        // The swizzle is an XOR, so the offset within a panel's row is applied by one too.
        return ldmatrix_x4<transposes>((lane_address ^ vector % 8 * 16) + Block::offset(key, vector / 8 * 8));
    }
    static HIPTILE_DEVICE uint32_t get_lane_address(const Block& block) {
        return shared_address(&block) + Block::offset(lane_index() % 16, lane_index() / 16);
    }

    HIPTILE_DEVICE void compute_scores(const Block& k_block) {
        const uint32_t lane_address = get_lane_address(k_block);
        HIPTILE_UNROLL
        for (float& score : scores) score = 0;
        HIPTILE_UNROLL
        for (int vector = 0; vector < vectors_per_row; vector += 2) {
            HIPTILE_UNROLL
            for (int key = 0; key < step_keys; key += 16) {
                const Fragment k = load_fragment<false>(lane_address, key, vector);
                HIPTILE_UNROLL
                for (int i = 0; i < (is_fp8 ? 4 : 2); ++i) {
                    float* const tile = scores + key / 2 + i % 2 * 4;
                    if constexpr (is_fp8) {
                        const auto pairs = convert_e4m3_to_f16(k.at[i]);
                        mma_m16n8k16<f16>(tile, queries[vector + i / 2], pairs.at[0], pairs.at[1]);
                    } else {
                        mma_m16n8k16<Element>(tile, queries[vector / 2], k.at[i], k.at[i + 2]);
                    }
                }
            }
        }
        if constexpr (is_fp8 && Element::is_bf16) {
            HIPTILE_UNROLL
            for (int i = 0; i < step_keys / 2; ++i) scores[i] *= score_scales[i / 2 % 2];
        }
    }

    HIPTILE_DEVICE void accumulate_values(const Block& v_block) {
        const uint32_t lane_address = get_lane_address(v_block);
        HIPTILE_UNROLL
        for (int key = 0; key < step_keys; key += 16) {
            HIPTILE_UNROLL
            for (int vector = 0; vector < vectors_per_row; vector += 2) {
                const Fragment v = load_fragment<true>(lane_address, key, vector);
                const Fragment& p = probabilities[key / 16];
                HIPTILE_UNROLL
                for (int i = 0; i < 2; ++i) {
                    const uint32_t low_keys = v.at[2 * i], high_keys = v.at[2 * i + 1];
                    if constexpr (is_fp8) {
                        const auto low = dequantize_values(low_keys), high = dequantize_values(high_keys);
                        float* const tiles = outputs + (vector + i) * 8;
                        mma_m16n8k16<Element>(tiles, p, low.at[0], high.at[0]);
                        mma_m16n8k16<Element>(tiles + 4, p, low.at[1], high.at[1]);
                    } else {
                        mma_m16n8k16<Element>(outputs + (vector + i) * 4, p, low_keys, high_keys);
                    }
                }
            }
        }
    }
};

} // namespace hiptile::prefill
