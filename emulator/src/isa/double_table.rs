//! The vector ALU's f64 opcodes. `float_table` documents the division sequence.

use super::lane_types::OpcodeTable;

fn get_biased_exponent(a: f64) -> i32 {
    (a.to_bits() >> 52 & 0x7FF) as i32
}

/// Multiplies by 2^`exponent` as three normal factors, of which only the last can round.
fn ldexp(a: f64, exponent: i32) -> f64 {
    let power_of_two = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
    let last_exponent = exponent.clamp(-1022, 1023);
    let middle_exponent = (exponent - last_exponent).clamp(-1022, 1023);
    a * power_of_two((exponent - last_exponent - middle_exponent).clamp(-1022, 1023))
        * power_of_two(middle_exponent)
        * power_of_two(last_exponent)
}

/// The returned flag tells `div_fmas` that the quotient is scaled by 2^128 or 2^-128.
fn div_scale(a: f64, denominator: f64, numerator: f64) -> (f64, bool) {
    let [reciprocal_underflows, quotient_underflows] =
        [1.0, numerator].map(|dividend| (dividend / denominator).abs() < f64::MIN_POSITIVE);
    let scale_if_equal =
        |operand: f64, exponent: i32| (if a == operand { ldexp(a, exponent) } else { a }, true);
    match (reciprocal_underflows, quotient_underflows) {
        _ if numerator == 0.0 || denominator == 0.0 => (f64::NAN, false),
        _ if get_biased_exponent(numerator) - get_biased_exponent(denominator) >= 768 => {
            scale_if_equal(denominator, 128)
        }
        _ if denominator.is_subnormal() => (ldexp(a, 128), false),
        (true, true) => scale_if_equal(denominator, -128),
        (true, false) => (ldexp(a, -128), false),
        (false, true) => scale_if_equal(numerator, 128),
        _ if get_biased_exponent(numerator) <= 53 => (ldexp(a, 128), false),
        _ => (a, false),
    }
}

/// A subnormal quotient is rounded twice.
fn div_fmas(a: f64, b: f64, quotient: f64, is_scaled: bool) -> f64 {
    let exponent = if get_biased_exponent(quotient) > 1023 {
        128
    } else {
        -128
    };
    ldexp(a.mul_add(b, quotient), if is_scaled { exponent } else { 0 })
}

fn div_fixup(quotient: f64, denominator: f64, numerator: f64) -> f64 {
    match numerator / denominator {
        exact if exact.is_finite() && exact != 0.0 => quotient.copysign(exact),
        special => special,
    }
}

fn is_class(a: f64, class_mask: u32) -> bool {
    let magnitude_class = [0.0, f64::MIN_POSITIVE.next_down(), f64::MAX]
        .iter()
        .filter(|&&threshold| a.abs() > threshold)
        .count();
    let class = match a.is_sign_negative() {
        _ if a.is_nan() => (a.to_bits() >> 51 & 1) as usize,
        true => 5 - magnitude_class,
        false => 6 + magnitude_class,
    };
    class_mask >> class & 1 != 0
}

/// Returns the other operand if one is NaN, and orders -0 below +0.
fn max(a: f64, b: f64) -> f64 {
    if a == b {
        f64::from_bits(a.to_bits() & b.to_bits())
    } else {
        a.max(b)
    }
}

#[rustfmt::skip]
pub fn add_opcodes(t: &mut OpcodeTable) {
    t.add("add_f64", |a: f64, b: f64| a + b);
    t.add("mul_f64", |a: f64, b: f64| a * b);
    t.add("fma_f64 fmac_f64", f64::mul_add);
    t.add("max_f64", max);
    t.add("min_f64", |a: f64, b: f64| -max(-a, -b));
    t.add("floor_f64", f64::floor);
    t.add("trunc_f64", f64::trunc);
    t.add("ldexp_f64", ldexp);
    t.add("cmp_class_f64", is_class);

    t.add("rcp_f64", f64::recip);
    t.add("rsq_f64", |a: f64| a.sqrt().recip());
    t.add("div_scale_f64", div_scale);
    t.add("div_fmas_f64", div_fmas);
    t.add("div_fixup_f64", div_fixup);

    t.add("cvt_f64_f32", |a: f32| f64::from(a));
    t.add("cvt_f32_f64", |a: f64| a as f32);
    t.add("cvt_f64_i32", |a: i32| f64::from(a));
    t.add("cvt_f64_u32", |a: u32| f64::from(a));
    t.add("cvt_i32_f64", |a: f64| a as i32);
    t.add("cvt_u32_f64", |a: f64| a as u32);
}
