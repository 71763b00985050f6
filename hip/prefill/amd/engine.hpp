// A wave's rows of a tile on MFMA or WMMA. See ../attend.hpp for the meaning of the members.
//
// A step has a matrix phase (the last step's weights times V, then K times Q) and a vector phase (copies
// and softmax), with a barrier after each. Two workgroups share a compute unit, so that one's vector
// phase can run under the other's matrix phase.
#pragma once

#include "loader.hpp"

namespace hiptile::prefill {

/// The most columns of V for which a wave has registers.
constexpr int wave_columns = 128;

template <class Element_, int dim, template <class, int, bool> class Source> class AmdEngine {
    static constexpr int columns = min(dim, wave_columns);
    static constexpr int fragment = side / 2;
    using Keys = Source<Element_, dim, false>;
    using KeyTile = TileAccess<typename Layouts<dim>::KeySlots, Instruction::A>;
    using ValueTile = TileAccess<typename Layouts<dim>::ValueSlots, Instruction::A>;
    using ColumnOfSlot = typename Layouts<dim>::ColumnOfSlot;

public:
    using Element = Element_;
    static constexpr int step_keys = keys_in_step<dim>, key_alignment = prefill::key_alignment;
    static constexpr int narrowest_step = step_keys;
    static constexpr int lane_rows = 1, row_scores = step_keys / 2, row_outputs = columns / 2;
    static constexpr int key_run = chunk, key_stride = depth, column_count = columns;
    static constexpr int column_run = Instruction::C::vector_length(0) == chunk ? chunk / 2 : chunk;
    static constexpr bool has_options = Keys::has_options, has_f16_probabilities = !Element::is_bf16;
    static constexpr bool widens_stores = false, truncates_sums = false, unrolls_retry = true;
    static constexpr bool loops_over_interior = false;

    HIPTILE_DEVICE AmdEngine(const Args& args, const Work& work, Shared<dim>& shared,
                             Loader<Element, dim, Source>& loader)
        : loader(loader), splits(dim > wave_columns && args.value_dim > wave_columns), key_tile(shared.keys),
          value_tile(shared.values, first_column()) {
        const auto column_of = [](int k) { return k * depth + half() * chunk; };
        Keys::load_queries(args, queries, query_address(args, work, row(0)), column_of);
    }

    /// Waits for the queries. Left to the first product, that wait would be in every step, behind its loads.
    HIPTILE_DEVICE void await_queries() {
        HIPTILE_UNROLL
        for (Bytes16& words : queries) words = pinned(words);
    }

    /// The wave's first row.
    HIPTILE_DEVICE uint32_t first_row() const { return (wave_index() >> splits) * side; }
    HIPTILE_DEVICE uint32_t row(int) const { return first_row() + lane() % side; }
    HIPTILE_DEVICE int32_t first_key() const { return half() * chunk; }
    HIPTILE_DEVICE uint32_t first_column() const { return (wave_index() & splits) * wave_columns; }
    HIPTILE_DEVICE uint32_t column(int i) const {
        return first_column() + column_of(lane(), 0) + column_of(0, register_of(i));
    }

    HIPTILE_DEVICE float score(int, int i) const { return scores[i / fragment][i % fragment]; }
    HIPTILE_DEVICE void set_score(int, int i, float value) { scores[i / fragment][i % fragment] = value; }
    HIPTILE_DEVICE float output(int, int i) const {
        return outputs[register_of(i) / fragment][register_of(i) % fragment];
    }
    HIPTILE_DEVICE void clear_outputs() {
        HIPTILE_UNROLL
        for (int i = 0; i < row_outputs; ++i) set_output(0, i, 0);
    }
    HIPTILE_DEVICE void set_output(int, int i, float value) {
        outputs[register_of(i) / fragment][register_of(i) % fragment] = value;
    }

    static HIPTILE_DEVICE float row_max(float x) { return fmax(x, shuffle_xor(x, side)); }
    static HIPTILE_DEVICE float row_sum(float x) { return x + shuffle_xor(x, side); }

    /// A NaN may be lost here, but not from the sum of the weights.
    HIPTILE_DEVICE void set_weights(int, int i, float a, float b) {
        weights[i / chunk][i % chunk / 2] = pack_ties_up<Element>(a, b);
    }

    template <int> HIPTILE_DEVICE void next_scores(bool is_first, int32_t) {
        loader.before_products();
        start_phase<true>();
        Product<KeyTile, step_keys / side, dim / depth> keys(key_tile);
        if (!is_first) add_values();
        // There are no registers for the hoisted results of testing the queries, or of RDNA 3's
        // `operand_from_halves`, which clang 20 hoists.
        if constexpr (tests_subnormals<Element> || (operand_chunks == 2 && __clang_major__ < 22))
            await_queries();
        HIPTILE_UNROLL
        for (Accumulator& part : scores) part = 0;
        keys.template add_to<Element>(scores, queries);
        start_phase<false>();
        loader.advance();
    }

    template <int> HIPTILE_DEVICE void last_values() {
        start_phase<true>();
        add_values();
    }

    /// Does the copies and barriers of a tile that has no rows for this wave.
    static HIPTILE_DEVICE void skip(Loader<Element, dim, Source>& loader, int32_t steps) {
        if (steps == 0) return;
#pragma unroll 1
        for (; steps > 0; --steps) {
            loader.before_products();
            sync_lds();
            sync_lds();
            loader.advance();
        }
        sync_lds();
    }

private:
    Loader<Element, dim, Source>& loader;
    /// Whether pairs of waves have the same rows, and each half of V's columns.
    const bool splits;
    const KeyTile key_tile;
    const ValueTile value_tile;
    /// Each half wave keeps its own chunks only: RDNA 3 has no room for whole operands.
    Bytes16 queries[dim / depth], weights[step_keys / depth];
    Accumulator scores[step_keys / side], outputs[columns / side];

    /// With options, there are no registers to keep what is computed from the lane's number.
    static HIPTILE_DEVICE uint32_t lane() {
        return (has_options ? pinned(thread_index()) : thread_index()) % wave_size;
    }
    static HIPTILE_DEVICE uint32_t half() { return lane() / side; }

    static HIPTILE_DEVICE constexpr uint32_t column_of(uint32_t lane, int reg) {
        return ColumnOfSlot::offset(reg / fragment * side +
                                    Instruction::C::element(0, lane, reg % fragment)[0]);
    }

    /// Output `i` in the order of columns. Each 32 registers hold a run's columns transposed.
    static HIPTILE_DEVICE constexpr int register_of(int i) {
        return i / 32 * 32 + i % column_run * (32 / column_run) + i % 32 / column_run;
    }
    static_assert([] {
        for (int i = 0; i < row_outputs; ++i) {
            if (column_of(0, register_of(i)) !=
                column_of(0, register_of(i - i % column_run)) + i % column_run)
                return false;
        }
        return true;
    }());

    HIPTILE_DEVICE void add_values() {
        Product<ValueTile, columns / side, step_keys / depth> values(value_tile);
        values.template add_to<Element>(outputs, weights);
    }

    /// A wave in its matrix phase issues first, so that the other's softmax only fills the gaps.
    template <bool is_matrix> static HIPTILE_DEVICE void start_phase() {
        keep_order();
        sync_lds();
        __builtin_amdgcn_s_setprio(is_matrix);
        keep_order();
    }
};

} // namespace hiptile::prefill
