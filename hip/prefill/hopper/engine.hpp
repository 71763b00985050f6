// A computing warpgroup: 64 rows of a tile on wgmma. See ../attend.hpp for the meaning of the members.
//
// The groups queue for the matrix units, so that one's softmax runs under another's products.
#pragma once

#include <hiptile/hopper/mma.hpp>
#include <hiptile/hopper/wgmma.hpp>

#include "shared.hpp"

namespace hiptile::prefill {

template <class Element_, Design design> class HopperEngine {
    using Storage = Shared<design>;
    using Keys = typename Storage::Keys;
    using Values = typename Storage::Values;
    static constexpr int dim = design.head_dim, value_dim = design.value_dim;
    using Accumulator = layouts::hopper::Accumulator;

public:
    using Element = Element_;
    static constexpr int step_keys = Storage::step_keys, key_alignment = prefill::key_alignment;
    static constexpr int narrowest_step = Storage::narrowest_step;
    static constexpr int lane_rows = 2, row_scores = step_keys / 4, row_outputs = value_dim / 4;
    static constexpr int key_run = 2, key_stride = 8, column_run = 2, column_count = value_dim;
    static constexpr bool has_f16_probabilities = !Element::is_bf16;
    static constexpr bool widens_stores = true, unrolls_retry = false, has_options = design.has_options;
    static constexpr bool loops_over_interior = design.has_long_tiles, truncates_sums = design.has_long_tiles;

    using Queries = RegisterOperand[Storage::holds_queries ? 1 : dim / 16];
    using Weights = RegisterOperand[step_keys / 16];
    using Scores = float[step_keys / 2];
    using Outputs = float[value_dim / 2];

    /// The arrays are the caller's variables, as nvcc would keep one object of their size in memory.
    HIPTILE_DEVICE HopperEngine(Storage& shared, uint32_t group, Queries& queries, Weights& weights,
                                Scores& scores, Outputs& outputs)
        : shared(shared), group(group), queries(queries), weights(weights), scores(scores), outputs(outputs) {
    }

    HIPTILE_DEVICE uint32_t row(int r) const { return first_warp_row() + place(r, 0)[0]; }
    HIPTILE_DEVICE int32_t first_key() const { return column(0); }
    HIPTILE_DEVICE uint32_t first_column() const { return 0; }
    HIPTILE_DEVICE uint32_t column(int i) const {
        return place(0, 0)[1] + Accumulator::element(0, 0, register_of(0, i))[1];
    }

    HIPTILE_DEVICE float score(int r, int i) const { return scores[register_of(r, i)]; }
    HIPTILE_DEVICE void set_score(int r, int i, float value) { scores[register_of(r, i)] = value; }
    HIPTILE_DEVICE float output(int r, int i) const { return outputs[register_of(r, i)]; }
    HIPTILE_DEVICE void set_output(int r, int i, float value) { outputs[register_of(r, i)] = value; }

    HIPTILE_DEVICE void clear_outputs() {
        HIPTILE_UNROLL
        for (float& output : outputs) output = 0;
        // Else each way into the loop clears them again.
        pin<value_dim / 2>(outputs);
    }

    static HIPTILE_DEVICE float row_max(float x) { return reduce_quad_max(x); }
    static HIPTILE_DEVICE float row_sum(float x) { return reduce_quad_sum(x); }

    /// Waits for the workgroup's nth tile and takes its queries.
    HIPTILE_DEVICE const Work& next_work(uint32_t n) {
        query_stage = n % Storage::query_stages;
        const uint32_t address = shared_address(&shared.q[query_stage][group / 2]) +
                                 Storage::Queries::offset(group % 2 * group_rows, 0);
        if constexpr (Storage::holds_queries)
            all_queries = SharedMatrix(address, Storage::Queries::panel_bytes);
        shared.q_state[query_stage].full.wait(n / Storage::query_stages % 2);
        if constexpr (!Storage::holds_queries) {
            const uint32_t row = first_warp_row() % group_rows + lane_index() % 16;
            HIPTILE_UNROLL
            for (int k = 0; k < dim / 16; ++k) {
                load_operand(queries[k], address + Storage::Queries::offset(row, 2 * k + lane_index() / 16));
            }
            __syncwarp();
            release(shared.q_state[query_stage]);
        }
        return shared.post(n).work;
    }

    /// Follows the last scores that this group forms for a tile.
    HIPTILE_DEVICE void drop_queries() {
        if constexpr (Storage::holds_queries) release(shared.q_state[query_stage]);
    }

    /// Keeps the buffers moving through a tile that has no rows for this group.
    HIPTILE_DEVICE void skip(int32_t steps) {
#pragma unroll 1
        for (int32_t step = 0; step < steps; ++step) {
            shared.k_state[cursor.stage].full.wait(cursor.lap);
            release(shared.k_state[cursor.stage]);
            shared.v_state[cursor.stage].full.wait(cursor.lap);
            release(shared.v_state[cursor.stage]);
            cursor.advance();
        }
    }

    HIPTILE_DEVICE void set_weights(int r, int i, float a, float b) {
        weights[i / 4].at[i % 4 + r] = pack<Element>(a, b);
    }

    template <int width> HIPTILE_DEVICE void next_scores(bool is_first, int32_t keys_left) {
        if (is_first) {
            await_keys();
            multiply<false, width>(keys_left);
        } else {
            multiply<true, width>(keys_left);
        }
    }

    template <int width> HIPTILE_DEVICE void last_values() {
        pin<value_dim / 2>(outputs);
        open_products();
        start_values<width>();
        close_products();
        finish_products<0>();
        pin<value_dim / 2>(outputs);
        release(shared.v_state[stage]);
    }

    /// The four lanes of a row trade pairs, so that each stores 16 bytes.
    HIPTILE_DEVICE void store_wide(int r, uint64_t address, uint32_t columns) const {
        const int32_t lane_column = lane_index() % 4 * 8, remaining_columns = columns - lane_column;
        address += lane_column * 2;
        HIPTILE_UNROLL
        for (int block = 0; block < value_dim / 32; ++block) {
            Vector<uint32_t, 4> pairs;
            HIPTILE_UNROLL
            for (int j = 0; j < 4; ++j) {
                pairs.at[j] = pack<Element>(output(r, block * 8 + j * 2), output(r, block * 8 + j * 2 + 1));
            }
            trade(pairs.at[0], pairs.at[1], 1);
            trade(pairs.at[2], pairs.at[3], 1);
            trade(pairs.at[0], pairs.at[2], 2);
            trade(pairs.at[1], pairs.at[3], 2);
            if (block * 32 < remaining_columns) *global<decltype(pairs)>(address + block * 64) = pairs;
        }
    }

private:
    Storage& shared;
    const uint32_t group;
    /// The step whose scores come next, and the stage of the one before it.
    Cursor<Storage::stages> cursor;
    uint32_t stage, query_stage;
    /// The next operands, which have arrived.
    SharedMatrix keys, values, all_queries;
    Queries& queries;
    Weights& weights;
    Scores& scores;
    Outputs& outputs;

    static HIPTILE_DEVICE constexpr int register_of(int r, int i) { return i / 2 * 4 + r * 2 + i % 2; }
    static HIPTILE_DEVICE auto place(int r, int i) {
        return Accumulator::element(0, lane_index(), register_of(r, i));
    }
    static HIPTILE_DEVICE uint32_t first_warp_row() {
        return (thread_index() - Storage::loading_threads) / wave_size * 16;
    }

    HIPTILE_DEVICE void await_keys() {
        keys = SharedMatrix(shared_address(&shared.k[cursor.stage]), Keys::panel_bytes);
        shared.k_state[cursor.stage].full.wait(cursor.lap);
    }

    template <int width> HIPTILE_DEVICE void start_values() {
        HIPTILE_UNROLL
        for (int k = 0; k < width / 16; ++k) {
            static_for<(value_dim + 127) / 128>([&](auto part) {
                constexpr int first = part * 128, columns = min(value_dim - first, 128);
                const SharedOperand v = values.at(Values::offset(16 * k, first / 8));
                start_product<Element, columns, true, true>(outputs + first / 2, weights[k], v);
            });
        }
    }

    template <int width> HIPTILE_DEVICE void start_scores() {
        static_for<dim / 16>([&](auto k) {
            const SharedOperand b = keys.at(Keys::offset(0, 2 * k));
            if constexpr (Storage::holds_queries) {
                start_product<Element, width, false, k != 0>(
                    scores, all_queries.at(Storage::Queries::offset(0, 2 * k)), b);
            } else {
                start_product<Element, width, false, k != 0>(scores, queries[k], b);
            }
        });
    }

    /// Multiplies the weights with V, if there are any, and Q with the next step's first `width` keys.
    template <bool has_weights, int width> HIPTILE_DEVICE void multiply(int32_t keys_left) {
        forget<width / 2>(scores);
        pin<value_dim / 2>(outputs);
        open_products();
        if constexpr (has_weights) start_values<step_keys>();
        start_scores<width>();
        close_products();

        // The waits for the next step's operands cost nothing under these products.
        const uint32_t last_stage = stage;
        stage = cursor.stage;
        values = SharedMatrix(shared_address(&shared.v[stage]), Values::panel_bytes);
        shared.v_state[stage].full.wait(cursor.lap);
        cursor.advance();
        if (keys_left > step_keys) await_keys();

        finish_products<0>();
        pin<width / 2>(scores);
        pin<value_dim / 2>(outputs);
        if constexpr (has_weights) release(shared.v_state[last_stage]);
        release(shared.k_state[stage]);
        if (keys_left <= step_keys) drop_queries();
    }

    /// One round of a transposition: the lower lane's `high` and the upper lane's `low` change places.
    static HIPTILE_DEVICE void trade(uint32_t& low, uint32_t& high, int distance) {
        const bool is_upper = lane_index() & distance;
        const uint32_t received = shuffle_xor(is_upper ? low : high, distance);
        low = is_upper ? received : low;
        high = is_upper ? high : received;
    }

    static HIPTILE_DEVICE void release(Handover& state) { state.free.arrive_once(); }
};

} // namespace hiptile::prefill
