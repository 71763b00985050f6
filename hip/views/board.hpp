// How the slices of a scan learn what came before them, in one pass and in a fixed order.
//
// Level 0 of the board has each slice's total, and each further level the totals of `radix` entries of the
// one below. What precedes a slice is then one entry for each unit of each digit of its number. Which entries
// those are never depends on timing, so the bits do not either, and errors grow only with the levels.
#pragma once

#include <hiptile/atomic.hpp>

#include "fold.hpp"

namespace hiptile::views {

/// Relaxed accesses that the whole device agrees on.
HIPTILE_DEVICE uint64_t load_coherent(uint64_t address) {
#if HIPTILE_NVIDIA
    uint64_t word;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address));
    return word;
#else
    return __scoped_atomic_load_n(global<uint64_t>(address), __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
#endif
}

HIPTILE_DEVICE void store_coherent(uint64_t address, uint64_t word) {
#if HIPTILE_NVIDIA
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word));
#else
    __scoped_atomic_store_n(global<uint64_t>(address), word, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
#endif
}

/// Numbers workgroups in the order in which they start, so that none waits for one that has not. NVIDIA's
/// start in order, which its own scans in CUB rely on too.
HIPTILE_DEVICE uint32_t ticket(const hiptile_scan_args& args) {
#if HIPTILE_AMD
    HIPTILE_SHARED uint32_t drawn;
    if (args.board.levels != 0) {
        if (thread_index() == 0) {
            drawn = atomic_add(global<uint32_t>(args.board.address), 1);
            if (drawn + 1 == args.board.slices * args.axis.groups.divisor)
                store_coherent(args.board.address, 0);
        }
        sync_block();
        return uniform(drawn);
    }
#endif
    return args.walk.first_block + block_index();
}

/// One item's column of the board. Each 32 bits of a total share a word with the stamp that says that they
/// are there, so no fence is needed.
template <class T, int N> struct Board {
    static constexpr int count = N * sizeof(T) / 4;
    /// Bytes from one word to the next. Those of a vector's columns interleave with the other items'.
    static constexpr int stride = N > 1 ? 8 * HIPTILE_VECTOR_SCAN_MEMBERS : 8;
    using Words = Array<uint32_t, count>;

    const hiptile_scan_board& board;
    const hiptile_views_axis& axis;
    const Share& share;

    HIPTILE_DEVICE uint64_t address(uint32_t level, uint32_t index) const {
        HIPTILE_ROLLED
        for (uint32_t below = 0; below < level; ++below) index += board.slices >> below * board.radix_bits;
        const uint64_t entry = uint64_t(share.group) + uint64_t(index) * axis.groups.divisor;
        const uint64_t offset = N > 1 ? entry * count * stride + 8 * share.member
                                      : (entry * axis.members + share.member) * count * stride;
        return board.address + 128 + offset;
    }

    HIPTILE_DEVICE void post(uint32_t level, uint32_t index, const Array<T, N>& totals) const {
        const uint64_t first = address(level, index), stamp = uint64_t(board.stamp) << 32;
        const auto bits = bit_cast<Words>(totals);
        HIPTILE_EACH(w, count) store_coherent(first + w * stride, bits.at[w] | stamp);
    }

    HIPTILE_DEVICE Array<T, N> await(uint32_t level, uint32_t index) const {
        const uint64_t first = address(level, index);
        Words bits;
        for (bool is_there = false; !is_there;) {
            uint64_t seen[count];
            HIPTILE_EACH(w, count) seen[w] = load_coherent(first + w * stride);
            is_there = true;
            HIPTILE_EACH(w, count) bits.at[w] = seen[w], is_there &= seen[w] >> 32 == board.stamp;
        }
        return bit_cast<Array<T, N>>(bits);
    }
};

/// Posts the slice's `totals` and folds everything before the slice into `before`. Every thread must call it.
template <int threads, class T, int N>
HIPTILE_DEVICE void look_back(const hiptile_scan_args& args, uint32_t op, const Share& share,
                              Array<T, N> totals, Array<T, N>& before) {
    const Board<T, N> board{args.board, args.axis, share};
    const uint32_t levels = args.board.levels, bits = args.board.radix_bits, last = (1u << bits) - 1;
    const bool has_item = share.member < args.axis.members;
    HIPTILE_ROLLED
    for (uint32_t level = 0; level < levels;) {
        const uint32_t index = share.slice >> level * bits;
        if (has_item && share.place == 0) board.post(level, index, totals);
        // The last of a set owes the next level its entry, which must not wait for that level's others.
        const uint32_t end = (index & last) == last ? level + 1 : levels;
        auto earlier = Array<T, N>::filled(identity<T>(op));
        HIPTILE_ROLLED
        for (uint32_t slot = (level << bits) + share.place; has_item && slot < end << bits;
             slot += 1u << args.axis.place_bits) {
            const uint32_t own = share.slice >> (slot >> bits) * bits, other = (own & ~last) + (slot & last);
            if (other < own) combine(op, earlier, board.await(slot >> bits, other));
        }
        fold_threads<threads>(op, share.low, share.high, earlier);
        combine(op, before, earlier);
        combine(op, totals, earlier);
        level = end;
    }
}

} // namespace hiptile::views
