// Cutting a sequence into tiles, and storing a tile as its parts and their merges.
#pragma once

#include "../work.hpp"
#include "split.hpp"

namespace hiptile::planner {

using prefill::Tile;

HIPTILE_DEVICE uint32_t rows_of(const Args& args, const Sequence& sequence) {
    return sequence.tokens.count * args.call.group.divisor;
}

/// All tokens have at most 2^31 rows, so the sum over a batch fits too.
struct CountTiles {
    const Args& args;

    HIPTILE_DEVICE uint32_t operator()(const Sequence& sequence) const {
        return divide_up(rows_of(args, sequence), args.tile_rows);
    }
};

/// Where a tile's parts go: in the list, among the partial rows, and their merges in theirs.
struct Places {
    uint32_t tile, partial, merge;
};

/// A tile with all the keys that its rows see.
struct Whole {
    Tile tile;
    Load load;
    bool has_siblings;

    Whole() = default;

    HIPTILE_DEVICE Whole(const Args& args, const Item& item) {
        const auto& call = args.call;
        const Sequence& sequence = item.sequence;
        const uint32_t siblings = CountTiles{args}(sequence), all_rows = rows_of(args, sequence);
        // Later rows see more keys, so they go first.
        const uint32_t first_row = (siblings - 1 - item.index) * args.tile_rows.divisor;
        const auto [token, first_head] = divide(first_row, call.group);
        const uint32_t rows = min(all_rows - first_row, args.tile_rows.divisor);
        const int32_t kv_len = sequence.keys.count, position = sequence.position() + int32_t(token);
        const int32_t last = position + int32_t(divide(first_head + rows - 1, call.group).quotient);
        const int32_t begin = max(position - call.left, 0),
                      end = min(max(last + call.right + 1, begin), kv_len);
        const int32_t kept = call.options.kept_keys, gap = kept > 0 ? max(begin - kept, 0) : 0;
        tile = {
            .first_page = sequence.keys.first_entry,
            .first_mask = sequence.first_mask + int64_t(token) * kv_len,
            .first_token = sequence.tokens.first + token,
            .first_head = first_head,
            .rows = rows,
            .position = position - gap,
            .key_begin = kept > 0 ? 0 : begin,
            .key_end = end - gap,
            .partial = -1,
            .gap = gap,
            .kv_len = kv_len,
        };

        const uint32_t keys = tile.key_begin < tile.key_end ? tile.key_end - first_step(args) : 0;
        const uint32_t granules = divide_up(min(all_rows, args.tile_rows.divisor), args.row_granule);
        // The first tile to want a key waits for memory, and the others find it cached.
        const uint32_t streaming = (args.streaming_rows + 0.5f) * reciprocal(siblings);
        load = {divide_up(keys, args.step_keys), max(granules * args.row_granule.divisor, streaming), rows};
        has_siblings = siblings > 1;
    }

    /// With `batch_invariant` this is the host's rule, so that the bits are the same whichever side plans.
    HIPTILE_DEVICE uint32_t parts(const Args& args, uint32_t limit) const {
        if (!args.batch_invariant || has_siblings) return load.parts(limit);
        const uint32_t steps = divide(uint32_t(HIPTILE_PREFILL_INVARIANT_KEYS), args.step_keys).quotient;
        const uint32_t most =
            min<uint32_t>(HIPTILE_PREFILL_INVARIANT_PARTS, HIPTILE_PREFILL_INVARIANT_ROWS / load.rows);
        return max(min(divide_up(load.steps, steps), most), 1u);
    }

    HIPTILE_DEVICE uint32_t merges() const { return divide_up(tile.rows, merge_rows); }

    /// Part i starts at step `steps * i / parts`.
    HIPTILE_DEVICE void store(const Args& args, uint32_t parts, Places at) const {
        if (parts == 1) return store_tile(args, at.tile, tile);
        const uint32_t each = load.steps / parts, spare = load.steps % parts;
        int32_t key = first_step(args);
        Tile part = tile;
        HIPTILE_KEEP_LOOP
        for (uint32_t i = 0, owed = 0; i < parts; ++i) {
            const bool is_longer = (owed += spare) >= parts;
            owed -= is_longer ? parts : 0;
            key += (each + is_longer) * args.step_keys.divisor;
            part.key_end = min(key, tile.key_end);
            part.partial = at.partial + i * tile.rows;
            store_tile(args, at.tile + i, part);
            part.key_begin = part.key_end;
        }

        HIPTILE_KEEP_LOOP
        for (uint32_t i = 0; i < merges(); ++i) {
            const uint32_t row = i * merge_rows;
            const auto [token, head] = divide(tile.first_head + row, args.call.group);
            global<hiptile_prefill_merge>(args.call.list.merges)[at.merge + i] = {
                tile.first_token + token,
                head,
                min(merge_rows, tile.rows - row),
                {{}, {at.partial + row, tile.rows, parts}}};
        }
    }

private:
    static constexpr uint32_t merge_rows = HIPTILE_PREFILL_MERGE_ROWS;

    HIPTILE_DEVICE int32_t first_step(const Args& args) const {
        return tile.key_begin - divide(uint32_t(tile.key_begin), args.key_alignment).remainder;
    }

    /// In 16-byte vectors, which the list's alignment allows.
    HIPTILE_DEVICE static void store_tile(const Args& args, uint32_t at, const Tile& tile) {
        struct alignas(16) Vectors {
            uint32_t words[sizeof(Tile) / 4];
        };
        global<Vectors>(args.call.list.tiles)[at] = bit_cast<Vectors>(tile);
    }
};

} // namespace hiptile::planner
