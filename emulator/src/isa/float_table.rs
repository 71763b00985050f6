//! The vector ALU's f32 and f16 opcodes.
//!
//! `vector_decode` supplies the implicit sources: the destination for `fmac` and the accumulating
//! dot products, and VCC for `div_fmas`. Packed and mixed-precision opcodes use the row of the base
//! opcode. Transcendentals call the host's functions, which are within the hardware's 1 ulp.

use half::{bf16, f16};

use super::lane_types::{OpcodeTable, UnroundedF16, convert_f16_to_f32};

const TWO_TO_64: f32 = (1u128 << 64) as f32;

/// Wraps `f` to flush denormal inputs and outputs to zero, as the transcendental unit does.
fn flush_denormals(f: impl Fn(f32) -> f32) -> impl Fn(f32) -> f32 {
    let flush = |x: f32| {
        if x.abs() < f32::MIN_POSITIVE {
            0f32.copysign(x)
        } else {
            x
        }
    };
    move |x| flush(f(flush(x)))
}

/// Converts two E4M3 values to f32. The FNUZ format (gfx942) has a bias of 8 and encodes NaN as
/// 0x80.
fn convert_fp8_pair(pair: u16, is_fnuz: bool) -> u64 {
    let [low, high] = pair.to_le_bytes().map(|byte| {
        let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
        let significand = if exponent == 0 {
            mantissa
        } else {
            1.0 + mantissa
        };
        let magnitude = significand * 2f32.powi(exponent.max(1) - 7 - i32::from(is_fnuz));
        let is_nan = if is_fnuz {
            byte == 0x80
        } else {
            byte & 0x7F == 0x7F
        };
        let value = if byte & 0x80 == 0 {
            magnitude
        } else {
            -magnitude
        };
        u64::from(if is_nan { f32::NAN } else { value }.to_bits())
    });
    low | high << 32
}

/// Returns the other operand if one is NaN, and orders -0 below +0.
#[inline(always)]
fn max(a: f32, b: f32) -> f32 {
    if a == b {
        f32::from_bits(a.to_bits() & b.to_bits())
    } else {
        a.max(b)
    }
}

#[inline(always)]
fn min(a: f32, b: f32) -> f32 {
    -max(-a, -b)
}

/// Like [`max`], but propagates NaN.
#[inline(always)]
fn maximum(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() {
        f32::NAN
    } else {
        max(a, b)
    }
}

#[inline(always)]
fn minimum(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() {
        f32::NAN
    } else {
        min(a, b)
    }
}

fn median(a: f32, b: f32, c: f32) -> f32 {
    match a.is_nan() || b.is_nan() || c.is_nan() {
        true => min(min(a, b), c),
        false => max(min(a, b), min(max(a, b), c)),
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent.clamp(-1022, 1023) + 1023) as u64) << 52)
}

fn ldexp(a: f32, exponent: i32) -> f32 {
    (f64::from(a) * power_of_two(exponent)) as f32
}

fn frexp_exponent(a: f32) -> i32 {
    match a.is_finite() && a != 0.0 {
        true => (f64::from(a).to_bits() >> 52 & 0x7FF) as i32 - 1022,
        false => 0,
    }
}

fn get_biased_exponent(a: f32) -> i32 {
    (a.to_bits() >> 23 & 0xFF) as i32
}

/// Scales `a`, which equals `numerator` or `denominator`, so that the Newton-Raphson division has
/// no denormal intermediate. The returned flag tells `div_fmas` that the quotient is scaled by 2^64
/// or 2^-64.
fn div_scale(a: f32, denominator: f32, numerator: f32) -> (f32, bool) {
    let underflows = |x: f64| x.abs() < f32::MIN_POSITIVE.into();
    let reciprocal_underflows = underflows(f64::from(denominator).recip());
    let quotient_underflows = underflows(f64::from(numerator) / f64::from(denominator));
    let scale_if_equal =
        |operand: f32, scale: f32| (if a == operand { a * scale } else { a }, true);
    if numerator == 0.0 || denominator == 0.0 {
        (f32::NAN, false)
    } else if get_biased_exponent(numerator) - get_biased_exponent(denominator) >= 96 {
        scale_if_equal(denominator, TWO_TO_64)
    } else if denominator.is_subnormal() {
        (a * TWO_TO_64, false)
    } else if reciprocal_underflows && quotient_underflows {
        scale_if_equal(denominator, TWO_TO_64.recip())
    } else if reciprocal_underflows {
        (a / TWO_TO_64, false)
    } else if quotient_underflows {
        scale_if_equal(numerator, TWO_TO_64)
    } else {
        (
            if get_biased_exponent(numerator) <= 23 {
                a * TWO_TO_64
            } else {
                a
            },
            false,
        )
    }
}

fn div_fmas(a: f32, b: f32, quotient: f32, is_scaled: bool) -> f32 {
    let scale = power_of_two(if get_biased_exponent(quotient) > 127 {
        64
    } else {
        -64
    });
    match is_scaled {
        true => (f64::from(a).mul_add(b.into(), quotient.into()) * scale) as f32,
        false => a.mul_add(b, quotient),
    }
}

/// Returns `quotient` with the correct sign, or the IEEE result if that is zero, infinite or NaN.
fn div_fixup(quotient: f32, denominator: f32, numerator: f32) -> f32 {
    let exact = numerator / denominator;
    if exact.is_finite() && exact != 0.0 {
        quotient.copysign(exact)
    } else {
        exact
    }
}

/// Whether the class of `a` is in `class_mask`. Nonzero magnitudes below `min_normal` are denormal.
fn is_class(a: f32, class_mask: u32, min_normal: f32) -> bool {
    let exceeded_thresholds =
        [0.0, min_normal.next_down(), f32::MAX].map(|threshold| u32::from(a.abs() > threshold));
    let magnitude_class: u32 = exceeded_thresholds.iter().sum();
    let class = match (a.is_nan(), a.is_sign_negative()) {
        (true, _) => a.to_bits() >> 22 & 1,
        (false, true) => 5 - magnitude_class,
        (false, false) => 6 + magnitude_class,
    };
    class_mask >> class & 1 != 0
}

fn convert_to_f16_rtz(a: f32) -> u32 {
    let nearest = f16::from_f32(a);
    u32::from(nearest.to_bits()) - u32::from(nearest.to_f32().abs() > a.abs())
}

fn pack_halves(low: u16, high: u16) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

fn dot2(a: u32, b: u32, sum: f32, to_f32: impl Fn(u32) -> f32) -> f32 {
    to_f32(a >> 16).mul_add(to_f32(b >> 16), to_f32(a).mul_add(to_f32(b), sum))
}

/// An f16 FMA. The f32 intermediate is rounded to odd, which avoids double rounding.
fn fma_half(a: UnroundedF16, b: UnroundedF16, c: UnroundedF16) -> UnroundedF16 {
    let exact = f64::from(a.0).mul_add(b.0.into(), c.0.into());
    let nearest = exact as f32;
    // The low bit is the sticky bit for the final rounding to f16.
    let inexact = nearest.is_finite() && f64::from(nearest) != exact;
    let truncated =
        nearest.to_bits() - u32::from(inexact && f64::from(nearest).abs() > exact.abs());
    UnroundedF16(f32::from_bits(truncated | u32::from(inexact)))
}

#[rustfmt::skip]
pub fn add_opcodes(t: &mut OpcodeTable) {
    t.add("add_f32", |a: f32, b: f32| a + b);
    t.add("sub_f32", |a: f32, b: f32| a - b);
    t.add("subrev_f32", |a: f32, b: f32| b - a);
    t.add("mul_f32", |a: f32, b: f32| a * b);
    t.add("fma_f32 fmac_f32 fmaak_f32 fmamk_f32", f32::mul_add);
    t.add("mad_f32 mac_f32 madak_f32 madmk_f32", |a: f32, b: f32, c: f32| a * b + c);
    t.add("max_f32", max);
    t.add("min_f32", min);
    t.add("max3_f32", |a: f32, b: f32, c: f32| max(max(a, b), c));
    t.add("min3_f32", |a: f32, b: f32, c: f32| min(min(a, b), c));
    t.add("maxmin_f32", |a: f32, b: f32, c: f32| min(max(a, b), c));
    t.add("minmax_f32", |a: f32, b: f32, c: f32| max(min(a, b), c));
    t.add("med3_f32", median);
    t.add("maximum_f32", maximum);
    t.add("minimum_f32", minimum);
    t.add("maximum3_f32", |a: f32, b: f32, c: f32| maximum(maximum(a, b), c));
    t.add("minimum3_f32", |a: f32, b: f32, c: f32| minimum(minimum(a, b), c));
    t.add("floor_f32", f32::floor);
    t.add("ceil_f32", f32::ceil);
    t.add("trunc_f32", f32::trunc);
    t.add("rndne_f32", f32::round_ties_even);
    t.add("ldexp_f32", ldexp);
    t.add("frexp_exp_i32_f32", frexp_exponent);
    t.add("frexp_mant_f32", |a: f32| ldexp(a, -frexp_exponent(a)));
    t.add("cmp_class_f32", |a: f32, class_mask: u32| is_class(a, class_mask, f32::MIN_POSITIVE));

    t.add("exp_f32", flush_denormals(f32::exp2));
    t.add("log_f32", flush_denormals(f32::log2));
    t.add("rcp_f32 rcp_iflag_f32", flush_denormals(f32::recip));
    t.add("sqrt_f32", flush_denormals(f32::sqrt));
    t.add("rsq_f32", flush_denormals(|a| f64::from(a).sqrt().recip() as f32));
    t.add("div_scale_f32", div_scale);
    t.add("div_fmas_f32", div_fmas);
    t.add("div_fixup_f32", div_fixup);

    t.add("cvt_f32_i32", |a: i32| a as f32);
    t.add("cvt_f32_u32", |a: u32| a as f32);
    t.add("cvt_i32_f32", |a: f32| a as i32);
    t.add("cvt_u32_f32", |a: f32| a as u32);
    t.add("cvt_f32_ubyte0", |a: u32| f32::from(a as u8));
    t.add("cvt_f32_ubyte1", |a: u32| f32::from((a >> 8) as u8));
    t.add("cvt_f32_ubyte2", |a: u32| f32::from((a >> 16) as u8));
    t.add("cvt_f32_ubyte3", |a: u32| f32::from((a >> 24) as u8));
    t.add("cvt_f16_f32", UnroundedF16);
    t.add("cvt_f32_f16", |a: UnroundedF16| a.0);
    t.add("cvt_hi_f32_f16", |a: u32| convert_f16_to_f32(a >> 16));
    t.add("cvt_f32_bf16", |a: u16| f32::from_bits(u32::from(a) << 16));
    t.add("cvt_pk_f32_fp8", |a: u16| convert_fp8_pair(a, false));
    t.add("cvt_pk_f32_fp8_fnuz", |a: u16| convert_fp8_pair(a, true));
    t.add("cvt_f16_u16", |a: u16| UnroundedF16(a.into()));
    t.add("cvt_f16_i16", |a: i16| UnroundedF16(a.into()));
    t.add("cvt_u16_f16", |a: UnroundedF16| a.0 as u16);
    t.add("cvt_i16_f16", |a: UnroundedF16| a.0 as i16);
    t.add("cvt_pkrtz_f16_f32 cvt_pk_rtz_f16_f32", |a: f32, b: f32| convert_to_f16_rtz(a) | convert_to_f16_rtz(b) << 16);
    t.add("cvt_pk_f16_f32", |a: f32, b: f32| pack_halves(f16::from_f32(a).to_bits(), f16::from_f32(b).to_bits()));
    t.add("cvt_pk_bf16_f32", |a: f32, b: f32| pack_halves(bf16::from_f32(a).to_bits(), bf16::from_f32(b).to_bits()));
    t.add("pack_b32_f16", |a: UnroundedF16, b: UnroundedF16| pack_halves(f16::from_f32(a.0).to_bits(), f16::from_f32(b.0).to_bits()));

    t.add("add_f16", |a: UnroundedF16, b: UnroundedF16| UnroundedF16(a.0 + b.0));
    t.add("sub_f16", |a: UnroundedF16, b: UnroundedF16| UnroundedF16(a.0 - b.0));
    t.add("subrev_f16", |a: UnroundedF16, b: UnroundedF16| UnroundedF16(b.0 - a.0));
    t.add("mul_f16", |a: UnroundedF16, b: UnroundedF16| UnroundedF16(a.0 * b.0));
    t.add("fma_f16 fmac_f16 fmaak_f16 fmamk_f16", fma_half);
    t.add("max_f16", |a: UnroundedF16, b: UnroundedF16| UnroundedF16(max(a.0, b.0)));
    t.add("min_f16", |a: UnroundedF16, b: UnroundedF16| UnroundedF16(min(a.0, b.0)));
    t.add("cmp_class_f16", |a: UnroundedF16, class_mask: u16| is_class(a.0, class_mask.into(), f16::MIN_POSITIVE.into()));
    t.add("fma_mix_f32", f32::mul_add);
    t.add("fma_mixlo_f16 fma_mixhi_f16", |a: f32, b: f32, c: f32| UnroundedF16(a.mul_add(b, c)));
    t.add("dot2_f32_f16 dot2c_f32_f16 dot2acc_f32_f16", |a: u32, b: u32, c: f32| dot2(a, b, c, convert_f16_to_f32));
    t.add("dot2_f32_bf16 dot2c_f32_bf16 dot2acc_f32_bf16", |a: u32, b: u32, c: f32| dot2(a, b, c, |x| f32::from_bits(x << 16)));
}
