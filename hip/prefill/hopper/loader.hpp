// A loading warpgroup: brings Q, K and V into shared memory, steps ahead.
//
// Each warp loads a quarter of the rows: by the copy engine where they are adjacent, else by gathering
// each from its own 64-bit address.
#pragma once

#include "bytes.hpp"
#include "columns.hpp"
#include "feed.hpp"
#include "runs.hpp"

namespace hiptile::prefill {

/// What a warpgroup loads. The queries go with the values, and claiming work with the keys.
enum class Duty { all, keys, values };

template <class Element, Design design, Duty duty> class Loader {
    static constexpr bool has_options = design.has_options;
    static constexpr int step_keys = design.step_keys;
    using Storage = Shared<design>;
    using Share = WarpShare<step_keys>;

public:
    HIPTILE_DEVICE Loader(const Parameter& parameter, Storage& shared)
        : parameter(parameter), args(parameter.args), shared(shared) {}

    /// The list must be stored and the first work posted, before a barrier.
    HIPTILE_DEVICE void run() {
        for (uint32_t n = 0;; ++n) {
            auto& [work, posted] = shared_at<Post>(unhoisted(shared_address(&shared.post(n))));
            posted.wait(n / Storage::post_count % 2);
            if (is_end(work)) {
                await_query_buffer(n).arrive();
                return finish_copies();
            }
            load_tile(work, n);
        }
    }

private:
    const Parameter& parameter;
    const Args& args;
    Storage& shared;
    const uint32_t warp = wave_index() % 4;
    Cursor<Storage::stages> cursor;
    /// The next step's first key, and the page id of the lane's key in it, which is loaded a step ahead.
    int32_t key;
    uint32_t page;

    /// Starts all copies of a tile.
    HIPTILE_DEVICE void load_tile(const Work& work, uint32_t n) {
        const Steps steps = steps_of<step_keys, key_alignment>(work.tile);
        key = steps.first_key;
        page = lane_slot(work.tile, key, lane()).page;
        // The queries go while the page ids come, unless the last tile still holds their buffer.
        const int32_t query_step = query_state(n).free.is_over(query_lap(n) ^ 1) ? 0 : min(steps.count, 1);
        // Claiming late balances the load; claiming before the last copies hides the latency, where
        // there is a register for it.
        const int32_t claim_step = feeds() && !has_options ? max(steps.count - 1, 0) : -1;
        uint32_t earlier_claims = 0;
        for (int32_t step = 0;;) {
            if (!has_options && step == claim_step) claim_work(args, shared.list, earlier_claims);
            if (step == query_step) load_queries(work, n);
            if (step == steps.count) break;
            if (widens()) {
                const int32_t stop = step < query_step ? query_step : steps.count;
                widen_steps(work, stop - step);
                step = stop;
            } else {
                const Slot slot = next_slot(work.tile, lane());
                page = lane_slot(work.tile, key + step_keys, lane()).page;
                load_step(work, slot);
                key += step_keys;
                cursor.advance();
                ++step;
            }
        }
        if (!feeds()) return;
        if (has_options) claim_work(args, shared.list, earlier_claims);
        FetchedWork<design>(parameter, shared.list, block_count() + uniform(earlier_claims))
            .publish(shared.post(n + 1));
    }

    HIPTILE_DEVICE bool feeds() const { return duty != Duty::values && warp == feeding_warp; }

    /// The options have too many ways of loading to keep each one's offsets in registers.
    static HIPTILE_DEVICE uint32_t lane() { return has_options ? unhoisted(lane_index()) : lane_index(); }
    HIPTILE_DEVICE uint64_t* address_table() {
        return shared.row_addresses[duty == Duty::keys ? 4 + warp : warp];
    }

    /// The slot that a lane addresses in the step at `first`.
    HIPTILE_DEVICE Slot lane_slot(const Tile& tile, int32_t first, uint32_t lane) const {
        return slot_of<has_options>(args, tile, first + warp * Share::rows + Share::addressed_row(lane));
    }
    /// That of the next step. There are no registers to keep all of it.
    HIPTILE_DEVICE Slot next_slot(const Tile& tile, uint32_t lane) const {
        Slot slot = lane_slot(tile, key, lane);
        slot.page = page;
        return slot;
    }

    HIPTILE_DEVICE Handover& query_state(uint32_t n) { return shared.q_state[n % Storage::query_stages]; }
    static HIPTILE_DEVICE uint32_t query_lap(uint32_t n) { return n / Storage::query_stages % 2; }

    /// Waits for the nth tile's buffer of queries, and gives the barrier that passes it on.
    HIPTILE_DEVICE PhaseBarrier& await_query_buffer(uint32_t n) {
        query_state(n).free.wait(query_lap(n) ^ 1);
        if (feeds()) query_state(n).full.arrive_once();
        return query_state(n).full;
    }

    HIPTILE_DEVICE void load_queries(const Work& work, uint32_t n) {
        using Copy = RowCopy<Element, typename Storage::Queries>;
        using Rows = WarpShare<2 * group_rows>;
        PhaseBarrier& full = await_query_buffer(n);
        if constexpr (duty == Duty::keys) {
            // Else they could post too far ahead, over tiles that have no keys.
            full.arrive();
        } else {
            const uint32_t warp = unhoisted(this->warp);
#pragma unroll 1
            for (uint32_t pair = 0; (2 * pair + warp / 2) * group_rows < work.tile.rows; ++pair) {
                const uint32_t row = 2 * pair * group_rows + warp * Rows::rows + Rows::addressed_row(lane());
                const Copy copy(shared.q[n % Storage::query_stages][pair], warp, lane(), address_table(),
                                query_address(args, work, row));
                if constexpr (has_options) {
                    copy.stored(RowLayout::of_q(args));
                    copy.convert(args.options.q_format, nullptr);
                } else {
                    copy.vectors(args.head_dim);
                }
            }
            if constexpr (has_options) Copy::publish(RowLayout::of_q(args), nullptr, full);
            else full.arrive_after_copies();
        }
    }

    /// Calls `load(is_values, buffer, state)` for the next step's K and V, as far as they are this group's.
    template <class Load> HIPTILE_DEVICE void for_each_buffer(Load load) {
        if constexpr (duty != Duty::values) load(false, shared.k[cursor.stage], shared.k_state[cursor.stage]);
        if constexpr (duty != Duty::keys) load(true, shared.v[cursor.stage], shared.v_state[cursor.stage]);
    }
    HIPTILE_DEVICE void await(Handover& state) const { state.free.wait(cursor.lap ^ 1); }

    HIPTILE_DEVICE RowLayout layout_of(bool is_values) const {
        return is_values ? RowLayout::of_v(args) : RowLayout::of_k(args);
    }
    HIPTILE_DEVICE uint64_t row_address(bool is_values, Slot slot, uint32_t kv_head) const {
        return is_values ? blocked_value_address(args, slot, kv_head) : cache_address(args.k, slot, kv_head);
    }

    HIPTILE_DEVICE bool widens() const {
        return has_options && is_fp8(args.options.cache_format) &&
               (duty == Duty::values || args.options.k_is_chunks) &&
               (duty == Duty::keys || args.options.v_is_chunks);
    }

    /// A loop of their own for 8-bit caches, whose speed is that of this warp's instructions.
    HIPTILE_DEVICE void widen_steps(const Work& work, int32_t count) {
        const uint32_t own_lane = lane();
        Slot slot = next_slot(work.tile, own_lane);
#pragma unroll 1
        for (; count > 0; --count) {
            const Slot next = lane_slot(work.tile, key += step_keys, own_lane);
            for_each_buffer([&]<class Buffer>(bool is_values, Buffer& buffer, Handover& state) {
                const RowLayout layout = layout_of(is_values);
                const uint64_t address = row_address(is_values, slot, work.kv_head);
                const ByteCopy<Element, Buffer> copy(buffer, warp, own_lane, address_table(), address);
                await(state);
                copy.start(layout, layout.block_stride == 0 &&
                                       !any_lane(uint32_t(address | layout.columns) % 16 != 0));
                const float* scales = post_scales(is_values, slot, work.kv_head);
                prefetch_row<Buffer>(layout, row_address(is_values, next, work.kv_head), own_lane);
                copy.finish(layout.format, scales);
                publish_stores(state.full);
            });
            slot = next;
            cursor.advance();
        }
        page = slot.page;
    }

    HIPTILE_DEVICE void load_step(const Work& work, Slot slot) {
        // A last step may be narrowed to end before this warp's rows.
        const int32_t width = min<int32_t>(warp * Share::rows, step_keys / 2);
        if (width >= Storage::narrowest_step && work.tile.key_end - key <= width) {
            return for_each_buffer([&](bool, auto&, Handover& state) {
                await(state);
                state.full.arrive();
            });
        }
        if (parameter.run_keys != 0) {
            if (const Runs<step_keys> runs(parameter, slot); runs.are_whole) {
                return for_each_buffer([&](bool is_values, auto& buffer, Handover& state) {
                    await(state);
                    runs.copy(is_values ? parameter.v_map : parameter.k_map, work.kv_head, warp, buffer,
                              state.full);
                });
            }
        }
        for_each_buffer([&](bool is_values, auto& buffer, Handover& state) {
            if constexpr (has_options) gather_any(is_values, buffer, state, work, slot);
            else gather(is_values, buffer, state, work, slot);
        });
    }

    template <class Buffer>
    HIPTILE_DEVICE void gather(bool is_values, Buffer& buffer, Handover& state, const Work& work, Slot slot) {
        const uint64_t address = cache_address(is_values ? args.v : args.k, slot, work.kv_head);
        const RowCopy<Element, Buffer> copy(buffer, warp, lane(), address_table(), address);
        await(state);
        copy.vectors(is_values ? args.value_dim : args.head_dim);
        state.full.arrive_after_copies();
    }

    template <class Buffer>
    HIPTILE_DEVICE void gather_any(bool is_values, Buffer& buffer, Handover& state, const Work& work,
                                   Slot slot) {
        using Copy = RowCopy<Element, Buffer>;
        const RowLayout layout = layout_of(is_values);
        const uint64_t address = row_address(is_values, slot, work.kv_head);
        const float* scales = post_scales(is_values, slot, work.kv_head);
        if (is_values && !layout.is_chunks) {
            const int32_t first = key + warp * Share::rows;
            const ColumnCopy<Element, Buffer> copy(args, buffer, warp, lane(), slot, address,
                                                   work.tile.key_begin - first, work.tile.key_end - first);
            if (copy.is_possible) {
                await(state);
                copy.start();
                Slot next = lane_slot(work.tile, key + step_keys, lane());
                next.page = page;
                prefetch_row<Buffer>(layout, row_address(true, next, work.kv_head), lane());
                copy.finish(scales);
                return publish_stores(state.full);
            }
        }
        const Copy copy(buffer, warp, lane(), address_table(), address);
        await(state);
        copy.stored(layout);
        copy.convert(layout.format, scales);
        Copy::publish(layout, scales, state.full);
    }

    /// If V has a scale for each page, shows the warp that of the lane's row. Gives where, or null.
    HIPTILE_DEVICE const float* post_scales(bool is_values, Slot slot, uint32_t kv_head) {
        if (!is_values || args.v_scale.page_stride == 0) return nullptr;
        __syncwarp();
        shared.row_scales[warp][lane()] = value_row_scale(args, slot, kv_head);
        __syncwarp();
        return shared.row_scales[warp];
    }

    /// What is converted or transposed is waited for, so it had better be found in the cache. Where a line
    /// holds a few columns of eight rows, each of the eight asks for other lines.
    template <class Buffer>
    static HIPTILE_DEVICE void prefetch_row(const RowLayout& layout, uint64_t address, uint32_t lane) {
        const uint32_t stride = layout.is_chunks ? 128 : 64;
        const bool is_whole = layout.is_chunks && layout.block_stride == 0;
        const uint32_t first = is_whole ? 0 : Share::addressed_row(lane) % 8 * stride / 8;
        HIPTILE_UNROLL
        for (uint32_t skipped = 0; skipped < Buffer::count * 64; skipped += stride) {
            const uint32_t column = first + skipped;
            prefetch(address + layout.offset(column), address != 0 && column < layout.columns);
        }
    }
};

} // namespace hiptile::prefill
