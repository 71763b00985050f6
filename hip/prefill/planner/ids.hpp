// Page ids: their checked copy before the attention, and NaN for the sequences that failed after it.
//
// The attention never learns of a bad id: it reads page 0 instead, and its result is then replaced.
#pragma once

#include "../merge.hpp"
#include "walk.hpp"

namespace hiptile::planner {

/// Copies the ids in use, each to its entry's place. All workgroups but the first share them.
HIPTILE_DEVICE void copy_ids(const Args& args, Chunk& chunk) {
    const auto count_pages = [&](const Sequence& sequence) -> uint64_t {
        return SeenPages(args, sequence).count;
    };
    const uint32_t own = (block_index() - 1) * args.threads + thread_index();
    Walk walk(args, chunk, count_pages);
    walk.for_each(own, (args.blocks - 1) * args.threads, [&](uint64_t place) {
        const Item item = walk.find(place);
        const uint32_t page = SeenPages(args, item.sequence)[item.index];
        const auto id = table::page_of(args.table, item.number, item.sequence.keys, page);
        global<uint32_t>(args.call.ids)[item.sequence.keys.first_entry + page] = id.value;
        if (id.error.fault) atomic_min(&chunk.first_bad, item.number);
    });
    if (thread_index() == 0) global<Findings>(args.findings)->first_bad[block_index()] = chunk.first_bad;
}

/// The least `value` in the workgroup, all of which must call it.
HIPTILE_DEVICE uint32_t block_min(uint32_t value) {
    HIPTILE_SHARED uint32_t least;
    sync_block();
    if (thread_index() == 0) least = none;
    sync_block();
    if (value != none) atomic_min(&least, value);
    sync_block();
    return least;
}

/// What is wrong with a sequence whose tokens are known, if anything is.
HIPTILE_DEVICE table::Error fault_of(const Args& args, const table::Entries& entries, table::Tokens tokens) {
    const uint32_t number = entries.sequence;
    const auto keys = table::keys_of(args.table, entries);
    if (keys.error.fault) return keys.error;
    const SeenPages pages(args, {tokens, keys.value});
    uint32_t bad_page = none;
    HIPTILE_KEEP_LOOP
    for (uint32_t index = thread_index(); index < pages.count; index += HIPTILE_PREFILL_MERGE_THREADS) {
        if (table::page_of(args.table, number, keys.value, pages[index]).error.fault)
            bad_page = min(bad_page, pages[index]);
    }
    bad_page = block_min(bad_page);
    return bad_page == none ? table::Error{} : table::page_of(args.table, number, keys.value, bad_page).error;
}

/// Sets the rows of bad sequences to NaN, and reports the first. One workgroup does all of it.
template <class Element> HIPTILE_DEVICE void reject(const Args& args, uint32_t first_bad) {
    const auto* findings = global<const Findings>(args.findings);
    const float nan = __builtin_nanf("");
    const uint32_t owners = findings->owners, lost = findings->first_lost_token;
    for (uint32_t number = first_bad; number < owners; ++number) {
        const table::Entries entries = table::entries_of(args.table, number);
        const table::Tokens tokens = table::tokens_of(args.table, entries).value;
        const table::Error error = fault_of(args, entries, tokens);
        if (!error.fault) continue;
        if (number == first_bad && thread_index() == 0) table::report(args.table.errors, error);
        for (uint32_t token = tokens.first; token < min(tokens.first + tokens.count, lost); ++token) {
            prefill::fill_token<Element>(args.call, token, nan, nan);
        }
    }
    for (uint32_t token = lost; token < args.table.tokens; ++token) {
        prefill::fill_token<Element>(args.call, token, nan, nan);
    }
    if (first_bad != owners || thread_index() > 0) return;
    const table::Error of_mask = {HIPTILE_FAULT_MASK, 0, {args.mask_elements, findings->mask_elements}};
    table::report(args.table.errors,
                  owners < args.table.sequences
                      ? table::tokens_of(args.table, table::entries_of(args.table, owners)).error
                      : of_mask);
}

/// Takes the place of the merge kernel. After a bad table one workgroup merges, so that NaN comes last.
template <class Element> HIPTILE_DEVICE void finish(const Args& args) {
    const prefill::List list = prefill::list_of(args.call);
    uint32_t first_bad = none;
    HIPTILE_UNROLL
    for (uint32_t first = 0; first < HIPTILE_PLANNER_MOST_BLOCKS; first += wave_size) {
        const uint32_t block = min(first + lane_index(), args.blocks - 1);
        first_bad = min(first_bad, global<const Findings>(args.findings)->first_bad[block]);
    }
    const bool is_bad = any_lane(first_bad != none);
    if (is_bad && block_index() > 0) return;
    prefill::merge_and_pad<Element>(args.call, list, is_bad ? 1 : block_count());
    if (is_bad) reject<Element>(args, block_min(first_bad));
}

} // namespace hiptile::planner
