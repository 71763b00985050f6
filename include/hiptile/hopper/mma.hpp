// The warp-level matrix instruction mma.m16n8k16, and the loads of its operands from shared memory.
#pragma once

#include <hiptile/math.hpp>
#include <hiptile/wave.hpp>

namespace hiptile::hopper {

/// A lane's part of a 16 x 16 matrix of 16-bit elements: one pair of each 8 x 8 quadrant.
using Fragment = Vector<uint32_t, 4>;

/// d += a b, where d is 16 x 8, `a` is 16 x 16, and `b_low` and `b_high` are rows 0-7 and 8-15 of b.
template <class Element>
HIPTILE_DEVICE void mma_m16n8k16(float* d, const Fragment& a, uint32_t b_low, uint32_t b_high) {
#define HIPTILE_MMA(type)                                                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                                        \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                     \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b_low), "r"(b_high))
    if constexpr (Element::is_bf16) HIPTILE_MMA("bf16");
    else HIPTILE_MMA("f16");
#undef HIPTILE_MMA
}

/// Loads four 8 x 8 matrices of 16-bit elements. Lane l supplies the `address` of row l % 8 of matrix l / 8,
/// and receives pair l % 4 of row l / 4 of each matrix, or of its transpose.
template <bool transposes> HIPTILE_DEVICE Fragment ldmatrix_x4(uint32_t address) {
    Fragment fragment;
#define HIPTILE_LDMATRIX(modifier)                                                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"              \
                 : "=r"(fragment.at[0]), "=r"(fragment.at[1]), "=r"(fragment.at[2]), "=r"(fragment.at[3])    \
                 : "r"(address)                                                                              \
                 : "memory")
    if constexpr (transposes) HIPTILE_LDMATRIX(".trans");
    else HIPTILE_LDMATRIX("");
#undef HIPTILE_LDMATRIX
    return fragment;
}

/// Reductions over the four lanes that share a row of an accumulator.
HIPTILE_DEVICE float reduce_quad_max(float x) {
    x = fmax(x, shuffle_xor(x, 1));
    return fmax(x, shuffle_xor(x, 2));
}
HIPTILE_DEVICE float reduce_quad_sum(float x) {
    x += shuffle_xor(x, 1);
    return x + shuffle_xor(x, 2);
}

} // namespace hiptile::hopper
