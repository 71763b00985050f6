//! Transcendental functions without branches or library calls.
//!
//! [`FloatMath`] is scalar code that auto-vectorizes, accurate to a few ULP over the whole range, for the
//! view operations. [`exp2`] and [`tanh_base2`] are explicit SIMD on restricted ranges, for attention.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use num_traits::Float;

use super::simd::{F32x8Ops, Simd};

/// A constant array of `$count` coefficients. `$previous` is the preceding one, or 1 at index 0.
macro_rules! make_coefficients {
    ($count:literal, |$index:ident, $previous:pat_param| $coefficient:expr) => {
        const {
            let (mut coefficients, mut $index) = ([0.0; $count], 0);
            while $index < $count {
                let $previous = if $index == 0 {
                    1.0
                } else {
                    coefficients[$index - 1]
                };
                coefficients[$index] = $coefficient;
                $index += 1;
            }
            coefficients
        }
    };
}

/// Scalar functions. `S` is the instruction set that the calling code is compiled for.
pub trait FloatMath: Copy {
    fn fast_exp<S: F32x8Ops>(self) -> Self;
    fn fast_ln<S: F32x8Ops>(self) -> Self;
    fn fast_tanh<S: F32x8Ops>(self) -> Self;
    /// `factor * sigmoid(self)`, with one division.
    fn scale_sigmoid<S: F32x8Ops>(self, factor: Self) -> Self;
    /// The cumulative distribution function of the standard normal distribution.
    fn normal_cdf<S: F32x8Ops>(self) -> Self;
}

/// `a * b + c`, fused if `S` has an FMA instruction.
#[inline(always)]
fn mul_add<S: F32x8Ops, T: Float>(a: T, b: T, c: T) -> T {
    if S::HAS_FMA {
        a.mul_add(b, c)
    } else {
        a * b + c
    }
}

/// Second-order Horner's rule: the even and the odd powers are independent dependency chains, which halves
/// the latency. `coefficients[i]` is that of `x^i`.
#[inline(always)]
fn evaluate_polynomial<S: F32x8Ops, T: Float, const N: usize>(coefficients: [T; N], x: T) -> T {
    let (square, mut sums) = (x * x, [T::zero(); 2]);
    for index in 0..N {
        let power = N - 1 - index;
        sums[power % 2] = if index < 2 {
            coefficients[power]
        } else {
            mul_add::<S, T>(sums[power % 2], square, coefficients[power])
        };
    }
    mul_add::<S, T>(sums[1], x, sums[0])
}

/// Implements the methods of [`FloatMath`] that are a range reduction by a power of two and a Taylor series.
/// `exp` is 0 below `-$exp_limit` and infinite above `$exp_limit`. ln 2 is in two parts (Cody-Waite).
macro_rules! taylor_methods {
    (
        exp_terms: $exp_terms:literal, ln_terms: $ln_terms:literal, exp_limit: $exp_limit:literal,
        ln_2: $ln_2_high:literal + $ln_2_low:literal
    ) => {
        #[inline(always)]
        fn fast_exp<S: F32x8Ops>(self) -> Self {
            let x = self.clamp(-$exp_limit, $exp_limit);
            let (exponent, expm1) = taylor_methods!(@reduce x, $exp_terms, $ln_2_high, $ln_2_low);
            // Two factors of 2^exponent also reach the subnormal numbers and infinity.
            let half_exponent = exponent >> 1;
            let first_factor = taylor_methods!(@exp2i half_exponent);
            let second_factor = taylor_methods!(@exp2i exponent.wrapping_sub(half_exponent));
            mul_add::<S, Self>(expm1, first_factor, first_factor) * second_factor
        }

        #[inline(always)]
        fn fast_tanh<S: F32x8Ops>(self) -> Self {
            /// Above this, tanh rounds to 1.
            const SATURATION_LIMIT: f32 = 20.0;

            let two_x = 2.0 * self.abs().clamp(0.0, SATURATION_LIMIT.into());
            let (exponent, expm1) = taylor_methods!(@reduce two_x, $exp_terms, $ln_2_high, $ln_2_low);
            let power_of_two = taylor_methods!(@exp2i exponent);
            let numerator = mul_add::<S, Self>(power_of_two, expm1, power_of_two - 1.0);
            (numerator / (numerator + 2.0)).copysign(self)
        }

        #[inline(always)]
        fn fast_ln<S: F32x8Ops>(self) -> Self {
            let mantissa_bit_count = Self::MANTISSA_DIGITS - 1;
            let sqrt_half_bits = (FRAC_1_SQRT_2 as Self).to_bits();
            let (normalized, subnormal_shift) = if self < Self::MIN_POSITIVE {
                (self / Self::EPSILON, mantissa_bit_count as Self)
            } else {
                (self, 0.0)
            };
            // `normalized` is `mantissa * 2^n`, with `mantissa` in [sqrt(1/2), sqrt(2)).
            let bits = normalized.to_bits().wrapping_add((1.0 as Self).to_bits() - sqrt_half_bits);
            let mantissa = Self::from_bits((bits & ((1 << mantissa_bit_count) - 1)) + sqrt_half_bits);
            // Converts the exponent field to a float, as the low bits of a number whose ULP is 1.
            let magic_number = Self::EPSILON.recip();
            let get_biased_exponent = Self::from_bits(bits >> mantissa_bit_count | magic_number.to_bits());
            let exponent = get_biased_exponent - (magic_number + (Self::MAX_EXP - 1) as Self) - subnormal_shift;
            // ln(mantissa) = 2 atanh(ratio).
            let ratio = (mantissa - 1.0) / (mantissa + 1.0);
            let coefficients = make_coefficients!($ln_terms, |index, _| 2.0 / (2 * index + 1) as Self);
            let polynomial = evaluate_polynomial::<S, Self, _>(coefficients, ratio * ratio);
            let low_part = mul_add::<S, Self>(ratio, polynomial, exponent * $ln_2_low);
            let finite_result = mul_add::<S, Self>(exponent, $ln_2_high, low_part);
            let if_positive = if self < Self::INFINITY { finite_result } else { self };
            let if_not_positive = if self == 0.0 { Self::NEG_INFINITY } else { Self::NAN };
            if self > 0.0 { if_positive } else { if_not_positive }
        }

        #[inline(always)]
        fn scale_sigmoid<S: F32x8Ops>(self, factor: Self) -> Self {
            factor / (1.0 + (-self).fast_exp::<S>())
        }
    };
    // Returns `(exponent, expm1)` with exp(x) = 2^exponent * (1 + expm1).
    (@reduce $x:ident, $term_count:literal, $ln_2_high:literal, $ln_2_low:literal) => {{
        // Adding it rounds to the nearest integer, and leaves that in the low mantissa bits.
        let rounding_bias = 1.5 / Self::EPSILON;
        let biased = mul_add::<S, Self>($x, LOG2_E as Self, rounding_bias);
        let exponent = biased - rounding_bias;
        let remainder = mul_add::<S, Self>(exponent, -$ln_2_low, mul_add::<S, Self>(exponent, -$ln_2_high, $x));
        let coefficients = make_coefficients!($term_count, |index, previous| previous / (index + 1) as Self);
        // `@exp2i` shifts out the bits of `rounding_bias`, also after the exponent is halved.
        (biased.to_bits(), remainder * evaluate_polynomial::<S, Self, _>(coefficients, remainder))
    }};
    // 2^exponent, for an integer exponent.
    (@exp2i $exponent:expr) => {
        Self::from_bits(($exponent << (Self::MANTISSA_DIGITS - 1)).wrapping_add((1.0 as Self).to_bits()))
    };
}

impl FloatMath for f32 {
    taylor_methods!(exp_terms: 7, ln_terms: 5, exp_limit: 105.0, ln_2: 0.693_359_4 + -2.121_944_4e-4);

    #[inline(always)]
    fn normal_cdf<S: F32x8Ops>(self) -> Self {
        /// The Chebyshev fit of erfc by Press et al., whose relative error is 1.2e-7 everywhere.
        const ERFC_COEFFICIENTS: [f32; 10] = [
            -1.265_512_2,
            1.000_023_7,
            0.374_091_96,
            0.096_784_18,
            -0.186_288_06,
            0.278_868_07,
            -1.135_204,
            1.488_515_9,
            -0.822_152_23,
            0.170_872_77,
        ];

        let t = 1.0 / (1.0 + self.abs() * (FRAC_1_SQRT_2 / 2.0) as Self);
        let exponent = evaluate_polynomial::<S, Self, _>(ERFC_COEFFICIENTS, t) - 0.5 * self * self;
        let tail = 0.5 * t * exponent.fast_exp::<S>();
        if self < 0.0 { tail } else { 1.0 - tail }
    }
}

impl FloatMath for f64 {
    taylor_methods!(
        exp_terms: 13, ln_terms: 11, exp_limit: 750.0,
        ln_2: 0.693_147_180_369_123_8 + 1.908_214_929_270_587_7e-10
    );

    /// The one function here that is a library call.
    #[inline(always)]
    fn normal_cdf<S: F32x8Ops>(self) -> Self {
        0.5 * libm::erfc(-self * FRAC_1_SQRT_2)
    }
}

/// 2^x for `x <= 0`: exactly 1 at 0, exactly 0 for `x <= -127`, and NaN for NaN.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    /// A minimax fit on [-0.5, 0.5], with a relative error of 1e-7.
    #[allow(clippy::approx_constant, reason = "the fit differs from ln 2")]
    const F32_COEFFICIENTS: [f32; 6] = [
        1.0,
        0.693_147,
        0.240_222_42,
        0.055_507_336,
        0.009_671_513,
        0.001_326_472_7,
    ];
    /// The same with a relative error of 1e-4, for results that are then rounded to bf16.
    const BF16_COEFFICIENTS: [f32; 4] = [1.0, 0.693_282_9, 0.242_210_97, 0.055_008_93];

    let (power_of_two, remainder) = reduce_exp2_range(simd, simd.max(simd.splat(-127.0), x));
    let coefficients: &[f32] = if S::HAS_BF16_DOT {
        &BF16_COEFFICIENTS
    } else {
        &F32_COEFFICIENTS
    };
    simd.mul(evaluate_horner(simd, coefficients, remainder), power_of_two)
}

/// (2^x - 1) / (2^x + 1), which is tanh(x ln(2) / 2), to a few ULP.
#[inline(always)]
pub fn tanh_base2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    /// Above this, the result rounds to 1.
    const SATURATION_LIMIT: f32 = 30.0;
    /// The Taylor series of (2^x - 1) / x.
    const F64_COEFFICIENTS: [f64; 7] =
        make_coefficients!(7, |index, previous| previous * (LN_2 / (index + 1) as f64));
    const COEFFICIENTS: [f32; 7] = make_coefficients!(7, |index, _| F64_COEFFICIENTS[index] as f32);

    let x = simd.max(simd.splat(-SATURATION_LIMIT), x);
    let x = simd.min(simd.splat(SATURATION_LIMIT), x);
    let (power_of_two, remainder) = reduce_exp2_range(simd, x);
    let exp2m1 = simd.mul(evaluate_horner(simd, &COEFFICIENTS, remainder), remainder);
    let numerator = simd.mul_add(
        power_of_two,
        exp2m1,
        simd.sub(power_of_two, simd.splat(1.0)),
    );
    simd.div(numerator, simd.add(numerator, simd.splat(2.0)))
}

/// Returns 2^round(x) and `x - round(x)`, for `x` in [-127, 127].
#[inline(always)]
fn reduce_exp2_range<S: Simd>(simd: S, x: S::Vector) -> (S::Vector, S::Vector) {
    /// Adding it leaves `round(x)` plus the exponent bias in the low mantissa bits.
    const ROUNDING_BIAS: f32 = (3 << 22) as f32 + 127.0;

    let biased = simd.add(x, simd.splat(ROUNDING_BIAS));
    (
        simd.shift_to_exponent(biased),
        simd.sub(x, simd.sub(biased, simd.splat(ROUNDING_BIAS))),
    )
}

/// Horner's rule. `coefficients[i]` is that of `x^i`.
#[inline(always)]
fn evaluate_horner<S: Simd>(simd: S, coefficients: &[f32], x: S::Vector) -> S::Vector {
    let degree = coefficients.len() - 1;
    let mut sum = simd.splat(coefficients[degree]);
    for power in (0..degree).rev() {
        sum = simd.mul_add(sum, x, simd.splat(coefficients[power]));
    }
    sum
}
