// Conversions of four e4m3fn values in a register to 16-bit matrix operands. All are exact.
#pragma once

#include <hiptile/math.hpp>

namespace hiptile::hopper {

/// Returns bytes 0 and 1, and bytes 2 and 3, as pairs of f16.
HIPTILE_DEVICE Vector<uint32_t, 2> convert_e4m3_to_f16(uint32_t bytes) {
    Vector<uint32_t, 2> pairs;
    // Unpacked this way, the upper half needs no shift.
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.at[0]), "=r"(pairs.at[1])
        : "r"(bytes));
    return pairs;
}

/// Returns bytes `low` and `high` as a pair of bf16. A NaN becomes 480, with its sign.
template <int low, int high> HIPTILE_DEVICE uint32_t convert_finite_e4m3_to_bf16(uint32_t bytes) {
    // Bit 3 of a selector replicates the byte's sign, so this sign-extends both bytes to 16 bits.
    constexpr uint32_t selector = low * 0x11 + high * 0x1100 + 0x8080;
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(selector));
    // The fields are then in place, and multiplying by 2^120 corrects the bias, for subnormals too.
    asm("mul.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair << 4 & 0x87f087f0), "r"(0x7b807b80));
    return pair;
}

} // namespace hiptile::hopper
