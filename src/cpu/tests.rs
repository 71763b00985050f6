//! Tests of the fp8 conversions and the math functions, on the portable and the fastest instruction set.

use half::bf16;

use super::formats::{FloatFormat, Fp8};
use super::math::FloatMath;
use super::simd::{F32x8Ops, Portable, with_f32x8_ops};
use crate::DType;

#[test]
fn portable_fp8_conversion_matches_simd() {
    let portable: Portable = Portable;
    let to_bits =
        |values: [f32; 8]| values.map(|value| (!value.is_nan()).then_some(value.to_bits()));
    for format in [DType::F8E4M3Fn, DType::F8E4M3Fnuz, DType::F8E5M2].map(Fp8::from_dtype) {
        for first_code in (0..=u16::MAX).step_by(8) {
            let values =
                std::array::from_fn(|lane| bf16::from_bits(first_code + lane as u16).to_f32());
            let codes = std::array::from_fn(|lane| first_code as u8 + lane as u8);
            let (rounded, upcast) = with_f32x8_ops!(simd => (format.downcast(simd, values), format.upcast(simd, codes)));
            assert_eq!(format.downcast(portable, values), rounded);
            assert_eq!(to_bits(format.upcast(portable, codes)), to_bits(upcast));
            let round_trip = format.upcast(portable, format.downcast(portable, upcast));
            assert_eq!(
                to_bits(round_trip),
                to_bits(upcast.map(|value| value.clamp(-format.max_finite, format.max_finite)))
            );
        }
    }
}

#[test]
fn math_functions_are_within_four_ulps_with_and_without_fma() {
    fn check_functions<S: F32x8Ops, T: FloatMath + Into<f64>>(
        _: S,
        round: fn(f64) -> T,
        (epsilon, min_subnormal): (f64, f64),
    ) {
        let magnitudes = (-1100..1100).map(|power| 1.37f64.powi(power * 2));
        let linear_samples = (0..3000).map(|index| f64::from(index) * 0.251);
        let edge_cases = [1.0 - epsilon, 1.0, min_subnormal, f64::INFINITY, f64::NAN];
        for x in magnitudes
            .chain(linear_samples)
            .chain(edge_cases)
            .flat_map(|x| [x, -x].map(round))
        {
            let x_f64: f64 = x.into();
            for (actual, expected) in [
                (x.fast_exp::<S>(), x_f64.exp()),
                (x.fast_ln::<S>(), x_f64.ln()),
                (x.fast_tanh::<S>(), x_f64.tanh()),
            ] {
                let (actual, expected): (f64, f64) = (actual.into(), round(expected).into());
                let is_close = expected.is_finite()
                    && (actual - expected).abs() <= 4.0 * epsilon * expected.abs() + min_subnormal;
                assert!(
                    is_close || actual == expected || actual.is_nan() && expected.is_nan(),
                    "f({x_f64}) is {actual}, expected {expected}"
                );
            }
        }
    }
    fn check_f32_and_f64(simd: impl F32x8Ops) {
        check_functions(
            simd,
            |x| x as f32,
            (f32::EPSILON.into(), f32::from_bits(1).into()),
        );
        check_functions(simd, |x| x, (f64::EPSILON, f64::from_bits(1)));
    }
    check_f32_and_f64(Portable::<8>);
    with_f32x8_ops!(simd => check_f32_and_f64(simd));
}
