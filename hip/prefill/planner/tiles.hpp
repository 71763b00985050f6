// One workgroup cuts a batch into tiles, splits the long ones, and lists them costliest first.
//
// Only the order within a class of cost depends on timing, and no result depends on that order.
#pragma once

#include "cut.hpp"

namespace hiptile::planner {

/// As `MagicDivisor::new`, for a number up to 2^31.
HIPTILE_DEVICE hiptile_divisor make_divisor(uint32_t value) {
    // The float's exponent is the logarithm rounded down, or up if the conversion has rounded up.
    uint32_t shift = (bit_cast<uint32_t>(float(max(value, 1u))) >> 23) - 127, quotient = 0;
    shift += 1u << shift < value;
    // Long division is far less code than the compiler's 64-bit one.
    uint32_t rest = (1u << shift) - value;
#pragma unroll 4
    for (int bit = 0; bit < 32; ++bit) {
        const bool goes = (rest *= 2) >= value;
        rest -= goes ? value : 0;
        quotient = 2 * quotient + goes;
    }
    return {value, quotient + 1, shift};
}

class Tiler {
    /// Classes of cost are a quarter of an octave wide.
    static constexpr uint32_t classes = 128;

public:
    /// In LDS.
    struct Shared {
        Trials trials;
        /// Each class's number of tiles, and then the place of its next one.
        uint32_t next[classes];
        /// The complement of the largest cost.
        uint32_t not_largest;
        uint32_t merges, partial_rows;
    };

    HIPTILE_DEVICE Tiler(const Args& args, Chunk& chunk, Shared& shared)
        : args(args), chunk(chunk), shared(shared), walk(args, chunk, {args}) {}

    HIPTILE_DEVICE void run() {
        if (thread_index() < classes) shared.next[thread_index()] = 0;
        if (thread_index() == 0) {
            shared.not_largest = none;
            shared.merges = shared.partial_rows = 0;
        }
        // Through `uniform`, the pass is unknown to the compiler, so all share one copy of the code.
        HIPTILE_KEEP_LOOP
        for (Pass pass = Pass(uniform(measure));; pass = Pass(uniform(conclude(pass)))) {
            // The last threads are the least likely to have tiles.
            if (pass >= place && thread_index() >= args.threads - 2) publish();
            if (pass == refuse) return;
            // Threads that would be idle take a part of the trials.
            const uint32_t shift = pass != compare                   ? 0
                                   : whole_tiles <= args.threads / 8 ? 3
                                                                     : whole_tiles <= args.threads / 2;
            walk.for_each(thread_index() >> shift, args.threads >> shift, [&](uint32_t at) {
                if (at != place_of_whole) whole = Whole(args, walk.find(at));
                if (args.table.sequences <= args.threads) place_of_whole = at;
                visit(pass, 1 << shift);
            });
            if (pass == place) break;
        }
        if (thread_index() == args.threads - 1)
            global<prefill::List>(args.call.stored_list)->merge_count = shared.merges;
    }

private:
    enum Pass { measure, compare, count, place, refuse };

    const Args& args;
    Chunk& chunk;
    Shared& shared;
    Walk<CountTiles> walk;
    /// The thread's last tile, and its place. In most batches that is its only one, and serves every pass.
    Whole whole = {};
    uint32_t place_of_whole = none;
    /// The sum of the costs of this thread's tiles, and the largest: after measuring, that of all tiles.
    float total = 0;
    uint32_t largest = 0;
    /// A worker's even share of the costs.
    float share = 0;
    uint32_t limit = none, whole_tiles = 0, tiles = 0;

    HIPTILE_DEVICE bool mask_fits() const {
        return args.mask_elements < 0 || args.mask_elements == walk.mask_elements;
    }

    HIPTILE_DEVICE void visit(Pass pass, uint32_t sharers) {
        const Load load = whole.load;
        if (pass == measure) {
            total += load.cost();
            largest = max(largest, load.cost());
            return;
        }
        if (pass == compare) return shared.trials.add(load, share, sharers);

        const uint32_t parts = whole.parts(args, limit);
        const uint32_t quarter_octaves = (bit_cast<uint32_t>(float(load.part_cost(parts))) >> 21) - 4 * 127;
        Places at = {atomic_add(&shared.next[classes - 1 - min(quarter_octaves, classes - 1)], parts)};
        if (pass == count) return;
        if (parts > 1) {
            at.partial = atomic_add(&shared.partial_rows, load.rows * parts);
            at.merge = atomic_add(&shared.merges, whole.merges());
        }
        whole.store(args, parts, at);
    }

    /// Sums a pass up, and gives the next.
    HIPTILE_DEVICE Pass conclude(Pass pass) {
        if (!mask_fits()) return refuse;
        if (pass == compare) {
            limit = shared.trials.best_limit(args, share);
            return count;
        }
        if (pass == count) {
            const bool has_class = thread_index() < classes;
            const Sums<uint32_t> sums = scan_block(args, has_class ? shared.next[thread_index()] : 0);
            if (has_class) shared.next[thread_index()] = sums.before;
            tiles = sums.total;
            sync_block();
            return place;
        }
        if (largest > 0) atomic_min(&shared.not_largest, ~largest);
        total = scan_block(args, total).total;
        whole_tiles = walk.visited;
        largest = ~shared.not_largest;
        share = total * args.call.kv_heads * reciprocal(args.workers);
        if (args.batch_invariant || largest * 4.0f <= share) return count;
        shared.trials.start(share);
        sync_block();
        return compare;
    }

    /// Few heads at a time keep their keys cached, but a pass must be long enough to balance.
    HIPTILE_DEVICE uint32_t pass_heads() const {
        const uint32_t all = args.call.kv_heads;
        const bool reuses_keys = whole_tiles / HIPTILE_PREFILL_REUSING_TILES >= args.table.sequences;
        HIPTILE_KEEP_LOOP
        for (uint32_t heads = reuses_keys ? 1 : HIPTILE_PREFILL_STREAMING_HEADS; heads <= all / 2; ++heads) {
            if (share * heads >= 2.0f * all * min(largest, limit) && all % heads == 0) return heads;
        }
        return all;
    }

    /// Two threads call it, so that they find the divisors side by side.
    HIPTILE_DEVICE void publish() const {
        const uint32_t owners = chunk.owners;
        const table::Entry end(args.table.qo_indptr, owners);
        auto* list = global<prefill::List>(args.call.stored_list);
        const bool is_last = thread_index() % 2;
        const hiptile_divisor divisor = make_divisor(pass_heads() * (is_last ? tiles : 1));
        *(is_last ? &list->pass_work : &list->pass_heads) = divisor;
        if (!is_last) return;
        const uint32_t tokens = owners == 0 ? 0 : uint32_t(end.get());
        *global<uint32_t>(args.call.next_work) = 0;
        list->tiles = args.call.list.tiles;
        list->merges = args.call.list.merges;
        list->work_count = tiles * args.call.kv_heads;
        list->tokens = tokens;
        list->merge_count = list->pages = 0;
        auto* findings = global<Findings>(args.findings);
        findings->mask_elements = walk.mask_elements;
        findings->owners = owners;
        findings->first_lost_token = !mask_fits()                    ? 0
                                     : owners < args.table.sequences ? tokens
                                                                     : args.table.tokens;
        findings->first_bad[0] = min(chunk.first_bad, mask_fits() ? none : args.table.sequences);
    }
};

} // namespace hiptile::planner
