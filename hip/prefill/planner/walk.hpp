// Spreading the tiles or the pages of a batch evenly over threads, whatever its sequences' lengths.
#pragma once

#include <hiptile/wave.hpp>

#include "../../table/table.hpp"
#include "abi.h"

namespace hiptile::planner {

using Args = hiptile_planner_args;
using Findings = hiptile_planner_findings;
constexpr uint32_t none = UINT32_MAX;

// The planner runs once, on cold caches, so its time is mostly that of fetching its code.
#define HIPTILE_KEEP_LOOP _Pragma("unroll 1")

HIPTILE_DEVICE uint32_t divide_up(uint32_t n, uint32_t by) { return (n + by - 1) / by; }
HIPTILE_DEVICE uint32_t divide_up(uint32_t n, const hiptile_divisor& by) {
    return divide(n + by.divisor - 1, by).quotient;
}

HIPTILE_DEVICE uint64_t shuffle_xor(uint64_t value, int mask) {
    return hiptile::shuffle_xor(uint32_t(value), mask) |
           uint64_t(hiptile::shuffle_xor(uint32_t(value >> 32), mask)) << 32;
}
using hiptile::shuffle_xor;

/// The sum over the threads before this one, and over all.
template <class T> struct Sums {
    T before, total;
};

/// Over each run of `lanes` lanes.
template <int lanes, class T> HIPTILE_DEVICE Sums<T> scan_lanes(T value) {
    Sums<T> sums = {0, value};
    HIPTILE_KEEP_LOOP
    for (int mask = 1; mask < lanes; mask *= 2) {
        const T other = shuffle_xor(sums.total, mask);
        sums.before += thread_index() & mask ? other : 0;
        sums.total += other;
    }
    return sums;
}

/// Over the workgroup, all of which must call it.
template <class T> HIPTILE_DEVICE Sums<T> scan_block(const Args& args, T value) {
    constexpr uint32_t most_waves = HIPTILE_PLANNER_MOST_THREADS / wave_size;
    HIPTILE_SHARED T wave_sums[most_waves], total;
    const Sums<T> own = scan_lanes<wave_size>(value);
    const uint32_t wave = thread_index() / wave_size;
    sync_block();
    if (lane_index() == 0) wave_sums[wave] = own.total;
    sync_block();
    if (wave == 0) {
        const bool is_wave = lane_index() < args.threads / wave_size;
        const Sums<T> waves = scan_lanes<most_waves>(is_wave ? wave_sums[lane_index()] : T(0));
        if (is_wave) wave_sums[lane_index()] = waves.before;
        if (lane_index() == 0) total = waves.total;
    }
    sync_block();
    return {wave_sums[wave] + own.before, total};
}

/// A sequence that has passed its checks. Any other has no queries here.
struct Sequence {
    table::Tokens tokens;
    table::Keys keys;
    int64_t first_mask;

    /// Where its first query stands among its keys.
    HIPTILE_DEVICE int32_t position() const { return int32_t(keys.count) - int32_t(tokens.count); }
};

/// The pages that a sequence's queries see: `kept` first ones, and those from `first` on.
struct SeenPages {
    uint32_t kept, first, count;

    HIPTILE_DEVICE SeenPages(const Args& args, const Sequence& sequence) {
        const auto pages_of = [&](uint32_t keys) {
            return keys == 0 ? 0 : divide(keys - 1, args.call.page_size).quotient + 1;
        };
        first = divide(max(sequence.position() - args.call.left, 0), args.call.page_size).quotient;
        kept = min(pages_of(args.call.options.kept_keys), first);
        count = sequence.tokens.count == 0 ? 0 : kept + pages_of(sequence.keys.count) - first;
    }

    HIPTILE_DEVICE uint32_t operator[](uint32_t index) const {
        return index < kept ? index : first + index - kept;
    }
};

/// In LDS: a sequence for each thread, and what has been learnt of the batch so far.
struct Chunk {
    Sequence sequences[HIPTILE_PLANNER_MOST_THREADS];
    /// The number in the chunk of each sequence's first item.
    uint64_t starts[HIPTILE_PLANNER_MOST_THREADS];
    /// As in `Findings`.
    uint32_t owners, first_bad;
};

/// One of the things that a sequence has some number of.
struct Item {
    uint32_t number;
    Sequence sequence;
    uint32_t index;
};

/// Visits each sequence's `count_of(sequence)` items, a chunk of sequences at a time.
template <class CountOf> class Walk {
    /// It must hold the sum over a chunk.
    using Count = decltype((*static_cast<CountOf*>(nullptr))(Sequence{}));

public:
    /// The elements that a mask must have, once all sequences have been loaded.
    int64_t mask_elements = 0;
    /// The items of all walks so far.
    uint32_t visited = 0;

    HIPTILE_DEVICE Walk(const Args& args, Chunk& chunk, CountOf count_of)
        : args(args), chunk(chunk), count_of(count_of) {
        if (thread_index() == 0) {
            chunk.owners = args.table.sequences;
            chunk.first_bad = none;
        }
    }

    /// Calls `visit` with every `stride`th place in each chunk from `own` on. Ends with a barrier.
    template <class Visit> HIPTILE_DEVICE void for_each(uint32_t own, uint32_t stride, Visit visit) {
        HIPTILE_KEEP_LOOP
        for (uint32_t first = 0; first < args.table.sequences; first += args.threads) {
            if (loaded != first) load(first);
            visited += items;
            HIPTILE_KEEP_LOOP
            for (Count place = own; place < items; place += stride) visit(place);
        }
        sync_block();
    }

    /// The item at a place in the chunk that is being visited.
    HIPTILE_DEVICE Item find(Count place) const {
        uint32_t at = 0;
        HIPTILE_KEEP_LOOP
        for (uint32_t left = length(); left > 1; left -= left / 2) {
            if (Count(chunk.starts[at + left / 2]) <= place) at += left / 2;
        }
        return {loaded + at, chunk.sequences[at], uint32_t(place - Count(chunk.starts[at]))};
    }

private:
    const Args& args;
    Chunk& chunk;
    CountOf count_of;
    /// The first sequence of the chunk in LDS, and its items.
    uint32_t loaded = none;
    Count items = 0;

    HIPTILE_DEVICE uint32_t length() const { return min(args.table.sequences - loaded, args.threads); }

    HIPTILE_DEVICE void load(uint32_t first) {
        loaded = first;
        const uint32_t count = length(), number = first + min(thread_index(), count - 1);
        const table::Entries entries = table::entries_of(args.table, number);
        const auto tokens = table::tokens_of(args.table, entries);
        const auto keys = table::keys_of(args.table, entries);
        // Page 0 stands in for a bad id, which it cannot where there is none.
        const bool is_bad = tokens.error.fault || keys.error.fault ||
                            (args.table.pool_pages == 0 && keys.value.count > 0 && tokens.value.count > 0);
        sync_block();
        if (tokens.error.fault) atomic_min(&chunk.owners, number);
        if (is_bad) atomic_min(&chunk.first_bad, number);
        sync_block();

        // After a fault in `qo_indptr`, rows could overlap, and tiles be more than there is room for.
        Sequence sequence = {tokens.value, keys.value, 0};
        if (is_bad || thread_index() >= count || number >= chunk.owners) sequence.tokens.count = 0;
        if (args.mask_elements >= 0) {
            const Sums<uint64_t> mask =
                scan_block(args, uint64_t(sequence.tokens.count) * sequence.keys.count);
            if (first == 0) mask_elements = 0;
            sequence.first_mask = mask_elements + mask.before;
            mask_elements += mask.total;
        }
        const Sums<Count> sums = scan_block(args, count_of(sequence));
        chunk.sequences[thread_index()] = sequence;
        chunk.starts[thread_index()] = sums.before;
        items = sums.total;
        sync_block();
    }
};

} // namespace hiptile::planner
