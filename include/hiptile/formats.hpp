// Reading and writing floats whose format is a run-time argument.
#pragma once

#include <hiptile/math.hpp>

namespace hiptile {

HIPTILE_DEVICE constexpr bool is_fp8(uint32_t format) { return format >= HIPTILE_FORMAT_E4M3FN; }

/// The float in the low 16 bits.
template <class Element> HIPTILE_DEVICE float unpack(uint32_t bits) {
    if constexpr (Element::is_bf16) return bit_cast<float>(bits << 16);
#if HIPTILE_NVIDIA
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(bits)));
    return value;
#else
    return bit_cast<_Float16>(uint16_t(bits));
#endif
}

/// The two 8-bit floats in the low 16 bits. Every one of them is exact in bf16 and in f16.
template <hiptile_format format> HIPTILE_DEVICE Vector<float, 2> unpack_fp8(uint32_t bits) {
#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
#if defined(__gfx942__)
    constexpr hiptile_format native = HIPTILE_FORMAT_E4M3FNUZ;
#else
    constexpr hiptile_format native = HIPTILE_FORMAT_E4M3FN;
#endif
    if constexpr (format == native)
        return bit_cast<Vector<float, 2>>(__builtin_amdgcn_cvt_pk_f32_fp8(bits, false));
#endif
    Vector<float, 2> values;
    HIPTILE_UNROLL
    for (int i = 0; i < 2; ++i) {
        const uint32_t byte = bits >> 8 * i & 0xff;
        if constexpr (format == HIPTILE_FORMAT_E5M2) {
            values.at[i] = unpack<f16>(byte << 8);
        } else {
            // Under f16's wider exponent only the bias differs, for subnormals too.
            constexpr bool is_fnuz = format == HIPTILE_FORMAT_E4M3FNUZ;
            const float value = unpack<f16>((byte & 0x80) << 8 | (byte & 0x7f) << 7) * (is_fnuz ? 128 : 256);
            const bool is_nan = is_fnuz ? byte == 0x80 : (byte & 0x7f) == 0x7f;
            values.at[i] = is_nan ? __builtin_nanf("") : value;
        }
    }
    return values;
}

#if HIPTILE_NVIDIA
/// The two 8-bit floats in the low 16 bits, as a pair of f16.
template <hiptile_format format> HIPTILE_DEVICE uint32_t fp8_as_f16(uint32_t bits) {
    static_assert(format == HIPTILE_FORMAT_E4M3FN || format == HIPTILE_FORMAT_E5M2);
    uint32_t halves = __byte_perm(bits, 0, 0x1404);
    if (format == HIPTILE_FORMAT_E4M3FN)
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bits)));
    return halves;
}

template <> HIPTILE_DEVICE Vector<float, 2> unpack_fp8<HIPTILE_FORMAT_E5M2>(uint32_t bits) {
    const uint32_t halves = fp8_as_f16<HIPTILE_FORMAT_E5M2>(bits);
    return {unpack<f16>(halves), unpack<f16>(halves >> 16)};
}

template <> HIPTILE_DEVICE Vector<float, 2> unpack_fp8<HIPTILE_FORMAT_E4M3FN>(uint32_t bits) {
    const uint32_t halves = fp8_as_f16<HIPTILE_FORMAT_E4M3FN>(bits);
    return {unpack<f16>(halves), unpack<f16>(halves >> 16)};
}
#endif

/// Two floats as bytes of an 8-bit format, the first in the lowest: to the nearest, ties to even, saturating.
HIPTILE_DEVICE uint32_t pack_fp8(uint32_t format, Vector<float, 2> values) {
    const bool is_fnuz = format == HIPTILE_FORMAT_E4M3FNUZ, is_e5m2 = format == HIPTILE_FORMAT_E5M2;
#if HIPTILE_NVIDIA
    if (!is_fnuz) {
        const float low = values.at[0], high = values.at[1];
        uint16_t pair;
        if (is_e5m2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        else asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        return pair;
    }
#endif
    constexpr uint32_t exponent = 0x7f800000;
    const uint32_t dropped = is_e5m2 ? 21 : 20, least = (128 - (is_e5m2 ? 15 : is_fnuz ? 8 : 7)) << 23;
    const uint32_t largest = bit_cast<uint32_t>(is_e5m2 ? 57344.0f : is_fnuz ? 240.0f : 448.0f);
    const uint32_t nan = is_fnuz ? 0x80 : 0x7f;
    uint32_t pair = 0;
    HIPTILE_UNROLL
    for (int i = 0; i < 2; ++i) {
        const uint32_t bits = bit_cast<uint32_t>(values.at[i]), size = min(bits & 0x7fffffff, largest);
        // The last place of this sum is that of the result, so the addition does the rounding.
        const uint32_t binade = max(size & exponent, least), rounder = binade + (dropped << 23);
        const uint32_t steps = bit_cast<uint32_t>(bit_cast<float>(size) + bit_cast<float>(rounder)) - rounder;
        const uint32_t byte = (((binade - least) >> dropped) + steps) | (bits >> 24 & 0x80);
        // Without a negative zero, that byte is NaN.
        pair |= ((bits & 0x7fffffff) > exponent ? nan : byte == nan ? 0 : byte) << 8 * i;
    }
    return pair;
}

/// Loads a float of 16 or 32 bits.
HIPTILE_DEVICE float load_float(uint64_t address, uint32_t format) {
    if (format == HIPTILE_FORMAT_F32) return *global<const float>(address);
    const uint32_t bits = *global<const uint16_t>(address);
    return format == HIPTILE_FORMAT_BF16 ? unpack<bf16>(bits) : unpack<f16>(bits);
}

} // namespace hiptile
