// Where each new token goes, from index tensors whose values may be anything.
#pragma once

#include <hiptile/wave.hpp>

#include "../table/table.hpp"
#include "abi.h"

namespace hiptile::append {

using Args = hiptile_append_args;

struct Place {
    uint32_t page, slot;
};

/// The page of a token that is not written. No pool has it.
constexpr uint32_t no_page = ~0u;

/// The first fault in a sequence's lengths, if any.
HIPTILE_DEVICE table::Error fault_of(uint32_t sequence, const table::Checked<table::Tokens>& tokens,
                                     const table::Checked<table::Keys>& keys) {
    if (tokens.error.fault) return tokens.error;
    if (keys.error.fault || tokens.value.count <= keys.value.count) return keys.error;
    return {HIPTILE_FAULT_NEW_TOKENS, sequence, {tokens.value.count, keys.value.count}};
}

/// Reports the sequences that are wrong, whether or not a token's search comes upon them.
HIPTILE_DEVICE void check_sequences(const table::Table& table) {
    const uint64_t threads = block_count() * HIPTILE_APPEND_THREADS;
    const uint64_t first = block_index() * HIPTILE_APPEND_THREADS + thread_index();
    for (uint64_t at = first; at < table.sequences; at += threads) {
        const table::Entries entries = table::entries_of(table, at);
        const table::Error error =
            fault_of(at, table::tokens_of(table, entries), table::keys_of(table, entries));
        if (error.fault) table::report(table.errors, error);
    }
}

HIPTILE_DEVICE table::Checked<Place> listed_place(const Args& args, uint32_t token) {
    const int64_t slot = table::load(args.slots, token);
    if (slot < 0) return {{no_page}, {}};
    const Division64 place = divide(uint64_t(slot), args.page_size);
    const int64_t room = args.table.pool_pages * args.page_size.divisor;
    if (slot >= room) return {{no_page}, {HIPTILE_FAULT_SLOT, 0, {token, slot, room}}};
    return {{uint32_t(place.quotient), uint32_t(place.remainder)}, {}};
}

HIPTILE_DEVICE table::Checked<Place> last_place(const Args& args, uint32_t token) {
    const table::Table& table = args.table;
    if (table.sequences == 0) return {{no_page}, {}};
    uint32_t sequence = 0;
    for (uint32_t count = table.sequences; count > 1; count -= count / 2) {
        if (table::load(table.qo_indptr, sequence + count / 2) <= token) sequence += count / 2;
    }
    const table::Entries entries = table::entries_of(table, sequence);
    const auto tokens = table::tokens_of(table, entries);
    const auto keys = table::keys_of(table, entries);
    const uint32_t at = token - tokens.value.first;
    if (at >= tokens.value.count || tokens.value.count > keys.value.count) return {{no_page}, {}};
    const Division64 key = divide(uint64_t(keys.value.count - tokens.value.count + at), args.page_size);
    const auto page = table::page_of(table, sequence, keys.value, key.quotient);
    return {{page.error.fault ? no_page : page.value, uint32_t(key.remainder)}, page.error};
}

HIPTILE_DEVICE Place place_of(const Args& args, uint32_t token) {
    if (token >= args.table.tokens) return {no_page};
    const auto place = args.slots.bytes != 0 ? listed_place(args, token) : last_place(args, token);
    if (place.error.fault) table::report(args.table.errors, place.error);
    return place.value;
}

} // namespace hiptile::append
