// The target's matrix instruction on 16-bit floats, 16 deep: MFMA on CDNA, WMMA on RDNA.
#pragma once

#include <hiptile/buffer.hpp>
#include <hiptile/math.hpp>
#include <hiptile/wave.hpp>

namespace hiptile::amd {

template <class T, int N> using Registers = T __attribute__((ext_vector_type(N)));

/// The rows and columns of a product. Lanes l and l + `side` hold the same column.
constexpr int side = wave_size / 2;
/// The terms in each of its sums.
constexpr int depth = 16;

/// The 16-byte chunks of a row of A, or a column of B, that a lane holds. RDNA 3 holds both chunks in
/// both half waves; other targets hold one in each.
#if defined(__GFX11__)
constexpr int operand_chunks = 2;
#else
constexpr int operand_chunks = 1;
#endif

struct Operand {
    Bytes16 chunks[operand_chunks];
};
using Accumulator = Registers<float, side / 2>;

/// `value`, in vector registers here and now. What is computed from the result cannot move out of a loop.
template <class T> HIPTILE_DEVICE T pinned(T value) {
    asm volatile("" : "+v"(value));
    return value;
}

/// Whether `multiply` tests its operands for subnormal values, which gfx90a's 16-bit MFMA reads as 0.
#if !defined(__gfx90a__)
template <class Element> constexpr bool tests_subnormals = false;
#else
template <class Element> constexpr bool tests_subnormals = !Element::is_bf16;

/// Returns 0 unless one of eight f16 values is subnormal.
HIPTILE_DEVICE uint32_t find_subnormals(Bytes16 words) {
    using Pair = Registers<uint16_t, 2>;
    // Opaque constants give one multiply-add, and hold no scalar register across a loop.
    Pair two = 2, min_normal_key = 2 * 0x400 - 2;
    asm volatile("" : "+s"(two), "+s"(min_normal_key));
    // 2 * bits - 2 drops the sign and wraps 0, so the subnormal values become the smallest.
    const auto keys = bit_cast<Registers<uint16_t, 8>>(words) * two.xyxyxyxy - uint16_t(2);
    const auto quad = __builtin_elementwise_min(keys.lo, keys.hi);
    const Pair smallest = __builtin_elementwise_min(quad.lo, quad.hi);
    return bit_cast<uint32_t>(__builtin_elementwise_sub_sat(min_normal_key, smallest));
}

/// A B + C for f16 operands on the f32 MFMA, which takes four times as long.
HIPTILE_DEVICE Accumulator multiply_as_f32(Operand a, Operand b, Accumulator c) {
    using Halves = Registers<_Float16, 2>;
    HIPTILE_UNROLL
    for (int i = 0; i < 4; ++i) {
        // Pinned words are converted here, not ahead of the branch or the loop.
        const auto x = bit_cast<Halves>(pinned(a.chunks[0][i])), y = bit_cast<Halves>(pinned(b.chunks[0][i]));
        c = __builtin_amdgcn_mfma_f32_32x32x2f32(x.lo, y.lo, c, 0, 0, 0);
        c = __builtin_amdgcn_mfma_f32_32x32x2f32(x.hi, y.hi, c, 0, 0, 0);
    }
    return c;
}
#endif

/// A B + C, laid out as the descriptor library's `Mma::MFMA_32X32X16`, `WMMA_GFX11` or `WMMA_GFX12`.
template <class Element> HIPTILE_DEVICE Accumulator multiply(Operand a, Operand b, Accumulator c) {
#if defined(__gfx950__)
    using Brain = Registers<__bf16, 8>;
    using Half = Registers<_Float16, 8>;
    if constexpr (Element::is_bf16)
        return __builtin_amdgcn_mfma_f32_32x32x16_bf16(bit_cast<Brain>(a), bit_cast<Brain>(b), c, 0, 0, 0);
    return __builtin_amdgcn_mfma_f32_32x32x16_f16(bit_cast<Half>(a), bit_cast<Half>(b), c, 0, 0, 0);
#elif defined(__GFX9__)
#if defined(__gfx90a__)
    if constexpr (tests_subnormals<Element>) {
        if (__builtin_expect(any_lane(find_subnormals(a.chunks[0]) | find_subnormals(b.chunks[0])), 0)) {
            // An early return would need registers for a second accumulator.
            c = multiply_as_f32(a, b, c);
            a.chunks[0] = 0;
        }
    }
#endif
    using Brain = Registers<short, 4>;
    using Half = Registers<_Float16, 4>;
    const auto add = [&](Registers<uint32_t, 2> x, Registers<uint32_t, 2> y) {
        c = Element::is_bf16
                ? __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(bit_cast<Brain>(x), bit_cast<Brain>(y), c, 0, 0, 0)
                : __builtin_amdgcn_mfma_f32_32x32x8f16(bit_cast<Half>(x), bit_cast<Half>(y), c, 0, 0, 0);
    };
    add(a.chunks[0].lo, b.chunks[0].lo);
    add(a.chunks[0].hi, b.chunks[0].hi);
    return c;
#elif defined(__GFX11__)
    using Brain = Registers<short, 16>;
    using Half = Registers<_Float16, 16>;
    c = Element::is_bf16
            ? __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Brain>(a), bit_cast<Brain>(b), c)
            : __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Half>(a), bit_cast<Half>(b), c);
    // The compiler would sink the WMMA to its first use, and spill the operands meanwhile.
    return pinned(c);
#else
    using Brain = Registers<short, 8>;
    using Half = Registers<_Float16, 8>;
    c = Element::is_bf16
            ? __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Brain>(a), bit_cast<Brain>(b), c)
            : __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Half>(a), bit_cast<Half>(b), c);
    // clang 20 sinks this WMMA too.
    return __clang_major__ < 22 ? pinned(c) : c;
#endif
}

/// The operand whose first chunk the lower half wave gives, and whose second the upper. Every lane must
/// call it.
HIPTILE_DEVICE Operand operand_from_halves(Bytes16 own) {
#if defined(__GFX11__)
    Bytes16 other;
    HIPTILE_UNROLL
    for (int i = 0; i < 4; ++i)
        other[i] = __builtin_amdgcn_permlanex16(own[i], own[i], 0x76543210, 0xfedcba98, true, false);
    const bool is_lower = lane_index() < side;
    return {{is_lower ? own : other, is_lower ? other : own}};
#else
    return {{own}};
#endif
}

/// The low halves of two words as one word, or their high halves. `first` goes low.
template <bool high> HIPTILE_DEVICE uint32_t join_halves(uint32_t first, uint32_t second) {
    return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
}

/// Two floats that `Element` holds exactly.
template <class Element> HIPTILE_DEVICE uint32_t pack_exact(float low, float high) {
    if constexpr (Element::is_bf16)
        return join_halves<true>(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high));
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
}

/// Two floats rounded to nearest. Before gfx950 nothing converts to bf16, and rounding ties up takes a third
/// of the work of rounding them to even. A NaN whose payload is nearly all ones becomes 0.
template <class Element> HIPTILE_DEVICE uint32_t pack_ties_up(float low, float high) {
#if !defined(__gfx950__)
    if constexpr (Element::is_bf16)
        return join_halves<true>(bit_cast<uint32_t>(low) + 0x8000, bit_cast<uint32_t>(high) + 0x8000);
#endif
    return pack<Element>(low, high);
}

/// A barrier for the workgroup that orders accesses to LDS alone, so that loads stay in flight across it.
HIPTILE_DEVICE void sync_lds() {
    wait_for_lds();
    // On RDNA, clang 20 waits for all loads before the builtin.
#if __clang_major__ < 22 && defined(__GFX11__)
    asm volatile("s_barrier" ::: "memory");
#elif __clang_major__ < 22 && defined(__GFX12__)
    asm volatile("s_barrier_signal -1\n\ts_barrier_wait -1" ::: "memory");
#else
    __builtin_amdgcn_s_barrier();
#endif
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

/// Keeps the compiler from moving instructions across this point. It emits nothing.
HIPTILE_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

/// Memory that no running kernel writes. The scalar unit loads from it, given a uniform address.
template <class T> HIPTILE_DEVICE auto constant(uint64_t address) {
    return (__attribute__((address_space(4))) const T*)address;
}

} // namespace hiptile::amd
