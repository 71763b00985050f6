// Finding a thread's runs, and moving their bits. An address stays a number until it is known to be inside.
#pragma once

#include <hiptile/math.hpp>
#include <hiptile/wave.hpp>

#include "abi.h"

#define HIPTILE_ROLLED _Pragma("unroll 1")
/// Repeats a statement for each of `count` elements, which stay in registers.
#define HIPTILE_EACH(index, count) HIPTILE_UNROLL for (int index = 0; index < (count); ++index)
#define HIPTILE_LAMBDA __attribute__((always_inline))

namespace hiptile::views {

using Operand = hiptile_views_operand;

template <class T, int N> struct Array {
    T at[N];

    static HIPTILE_DEVICE Array filled(T value) {
        Array array;
        HIPTILE_EACH(k, N) array.at[k] = value;
        return array;
    }

    /// Drops the first and appends `last`. A rolled loop goes through registers this way.
    HIPTILE_DEVICE void shift(T last) {
        HIPTILE_EACH(k, N - 1) at[k] = at[k + 1];
        at[N - 1] = last;
    }
};

/// The same divisor, which is below 2^32, for 32-bit numbers.
HIPTILE_DEVICE hiptile_divisor narrowed(const hiptile_divisor64& by) {
    return {uint32_t(by.divisor), uint32_t(by.multiplier >> 32) + 1, uint32_t(by.shift)};
}

/// Where an item of the work lies.
template <int count> struct Item {
    int64_t offsets[count], column;
    bool exists;
};

template <int count> HIPTILE_DEVICE Item<count> locate(const hiptile_views_walk& walk, uint64_t number) {
    Item<count> item{.exists = number < walk.items};
    const auto advance = [&](const hiptile_views_dim& dim, auto index) HIPTILE_LAMBDA {
        HIPTILE_EACH(at, count) item.offsets[at] += index * dim.steps[at];
        item.column += index * dim.steps[4];
    };
    if (walk.is_narrow) {
        uint32_t rest = number;
        HIPTILE_EACH(d, HIPTILE_NARROW_RANK) {
            const bool is_last = d + 1 == HIPTILE_NARROW_RANK || d + 1 >= walk.rank;
            const Division parts = is_last ? Division{0, rest} : divide(rest, narrowed(walk.dims[d].length));
            advance(walk.dims[d], parts.remainder);
            if (is_last) break;
            rest = parts.quotient;
        }
        return item;
    }
    HIPTILE_ROLLED
    for (uint32_t d = 0; d < walk.rank; ++d) {
        const auto [rest, index] = divide(number, walk.dims[d].length);
        advance(walk.dims[d], index);
        number = rest;
    }
    return item;
}

/// The low bits of an address, counted in elements.
HIPTILE_DEVICE uint32_t element_address(const Operand& tensor, uint64_t address) {
    return uint32_t(address) >> tensor.size_shift;
}

/// The mask of a run whose elements all exist.
template <int N> constexpr uint32_t whole = (1u << N) - 1;

/// The mask of a run's first `count` elements, for any count.
template <int N> HIPTILE_DEVICE uint32_t mask_of_first(int32_t count) {
    return (1u << min(max(count, 0), N)) - 1;
}

/// Bit k says whether `first + k * step` is below `limit`. Unsigned, so that negative numbers are not.
template <int N, class Index> HIPTILE_DEVICE uint32_t mask_below(Index first, Index step, Index limit) {
    if (first < limit && first + (N - 1) * step < limit) return whole<N>;
    uint32_t mask = 0;
    HIPTILE_ROLLED
    for (int k = 0; k < N; ++k, first += step) mask |= uint32_t(first < limit) << k;
    return mask;
}

template <int bytes> struct Unsigned {
    using Type = uint32_t;
};
template <> struct Unsigned<1> {
    using Type = uint8_t;
};
template <> struct Unsigned<2> {
    using Type = uint16_t;
};
template <> struct Unsigned<8> {
    using Type = uint64_t;
};

/// The element at an address. Through `global`, nvcc would use its slower accesses to any kind of memory.
template <class T> HIPTILE_DEVICE HIPTILE_GLOBAL T& element_at(uint64_t address) {
#if HIPTILE_NVIDIA
    return *(T*)__cvta_global_to_generic(address);
#else
    return *global<T>(address);
#endif
}

/// One access of 1, 2 or 4 aligned words.
template <int width> HIPTILE_DEVICE void load_words(uint64_t address, uint32_t* words) {
    using Piece = Vector<uint32_t, width>;
    const Piece piece = *(const Piece*)&element_at<const Piece>(address);
    HIPTILE_EACH(w, width) words[w] = piece.at[w];
}

template <int width> HIPTILE_DEVICE void store_words(uint64_t address, const uint32_t* words) {
    using Piece = Vector<uint32_t, width>;
    Piece piece;
    HIPTILE_EACH(w, width) piece.at[w] = words[w];
    *(Piece*)&element_at<Piece>(address) = piece;
}

#if HIPTILE_NVIDIA
// Left to itself, nvcc may split these into several accesses.
template <> HIPTILE_DEVICE void load_words<4>(uint64_t address, uint32_t* words) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
}

template <> HIPTILE_DEVICE void store_words<4>(uint64_t address, const uint32_t* words) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]));
}

template <> HIPTILE_DEVICE void store_words<2>(uint64_t address, const uint32_t* words) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1]));
}
#endif

/// Starts bringing memory into the cache. AMD's targets have no such instruction.
HIPTILE_DEVICE void prefetch([[maybe_unused]] uint64_t address) {
#if HIPTILE_NVIDIA
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

/// The bits of a run.
template <int bytes, int N> struct Raw {
    using Bits = typename Unsigned<bytes>::Type;
    /// Elements in a register each.
    using Loose = Array<typename Unsigned<bytes < 4 ? 4 : bytes>::Type, N>;
    static constexpr int size = bytes * N, count = (size + 3) / 4;
    /// The words that move in one access.
    static constexpr int width = count < 4 ? count : 4;
    using Piece = Vector<uint32_t, width>;

    uint32_t words[count];

    HIPTILE_DEVICE Bits get(int k) const {
        if constexpr (bytes == 8) return words[2 * k] | uint64_t(words[2 * k + 1]) << 32;
        return Bits(words[k * bytes / 4] >> k * bytes % 4 * 8);
    }

    /// The element must be zero so far.
    HIPTILE_DEVICE void set(int k, Bits bits) {
        words[k * bytes / 4] |= uint32_t(bits) << k * bytes % 4 * 8;
        if constexpr (bytes == 8) words[2 * k + 1] = bits >> 32;
    }

    static HIPTILE_DEVICE Raw load(uint64_t address) {
        Raw raw;
        HIPTILE_EACH(p, count / width) load_words<width>(address + p * sizeof(Piece), raw.words + p * width);
        return raw;
    }

    HIPTILE_DEVICE void store(uint64_t address) const {
        HIPTILE_EACH(p, count / width) store_words<width>(address + p * sizeof(Piece), words + p * width);
    }

    /// Loads the elements in `mask`, which are `stride` bytes apart. The others are zero.
    static HIPTILE_DEVICE Loose gather(uint64_t address, int64_t stride, uint32_t mask) {
        Loose elements{};
        HIPTILE_EACH(k, N) {
            if (mask >> k & 1) elements.at[k] = element_at<const Bits>(address);
            address += stride;
        }
        return elements;
    }

    static HIPTILE_DEVICE Raw of(const Loose& elements) {
        Raw raw{};
        HIPTILE_EACH(k, N) raw.set(k, elements.at[k]);
        return raw;
    }

    /// Cuts the run out of the two aligned vectors that hold it.
    static HIPTILE_DEVICE Raw load_skewed(uint64_t aligned, uint32_t skew) {
        auto both = Raw<bytes, 2 * N>{};
        const Raw low = load(aligned), high = load(aligned + size);
        HIPTILE_EACH(w, count) both.words[w] = low.words[w], both.words[count + w] = high.words[w];
        HIPTILE_UNROLL
        for (int by = count / 2; by > 0; by /= 2) {
            HIPTILE_EACH(w, count + by) {
                const uint32_t stay = both.words[w], move = both.words[w + by];
                both.words[w] = skew & 4 * by ? move : stay;
            }
        }
        Raw raw;
        const uint32_t bits = bytes < 4 ? skew % 4 * 8 : 0;
        HIPTILE_EACH(w, count) raw.words[w] = (both.words[w] | uint64_t(both.words[w + 1]) << 32) >> bits;
        return raw;
    }
};

/// Loads the elements in `mask` of the run at `address`. The others are zero.
template <int bytes, int N>
HIPTILE_DEVICE Raw<bytes, N> fetch(const Operand& tensor, uint64_t address, uint32_t mask) {
    using Run = Raw<bytes, N>;
    if constexpr (Run::size >= 4) {
        if (mask == whole<N> && tensor.run_stride == bytes) {
            const uint32_t skew = address % sizeof(typename Run::Piece);
            if (skew == 0) return Run::load(address);
            if constexpr (Run::size <= 16 && bytes < 8) {
                const uint64_t aligned = address - skew;
                if (aligned >= tensor.begin && aligned + 2 * Run::size <= tensor.end) {
                    return Run::load_skewed(aligned, skew);
                }
            }
        }
    }
    return Run::of(Run::gather(address, tensor.run_stride, mask));
}

/// Stores the elements in `mask` of the run at `address`.
template <int bytes, int N>
HIPTILE_DEVICE void put(const Operand& tensor, uint64_t address, uint32_t mask, const Raw<bytes, N>& raw) {
    using Run = Raw<bytes, N>;
    if constexpr (Run::size >= 4) {
        const bool is_aligned = address % sizeof(typename Run::Piece) == 0;
        if (mask == whole<N> && tensor.run_stride == bytes && is_aligned) return raw.store(address);
    }
    HIPTILE_EACH(k, N) {
        if (mask >> k & 1) element_at<typename Run::Bits>(address) = raw.get(k);
        address += tensor.run_stride;
    }
}

} // namespace hiptile::views
