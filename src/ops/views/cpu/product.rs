//! Products of floats with a separate exponent, so that no order of the factors overflows or underflows.
//!
//! A *safe* factor is 0 or has an exponent within ±`MAX_SAFE_EXPONENT`. Safe factors are multiplied as plain f64
//! vectors, a group at a time. A group with any other factor is multiplied one element at a time.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::compute_type::FloatComputeType;
use super::compute_type::StorageType;
use super::reduce_kernel::scan_element;
use super::reduce_op::ReduceOp;
use crate::cpu::simd::F32x8Ops;

const FRACTION_BITS: u32 = 52;
const EXPONENT_BIAS: i64 = 1023;
/// The biased exponent of infinity and NaN.
const NON_FINITE_EXPONENT: i64 = 0x7ff;
/// The bound on the magnitude of an unnormalized mantissa's own exponent.
const MAX_MANTISSA_EXPONENT: i64 = 200;
/// Must be a power of two, for the bit test in `are_safe_factors`.
const MAX_SAFE_EXPONENT: u32 = 32;
/// A mantissa times this many safe factors is within 2^±712, or 0.
const GROUP_LENGTH: usize = 16;
/// The independent products that a row is distributed over, to fill vectors.
const LANE_COUNT: usize = 16;
/// The columns that are processed together.
const STRIP_WIDTH: usize = 256;

#[inline(always)]
fn get_biased_exponent(value: f64) -> i64 {
    (value.to_bits() >> FRACTION_BITS) as i64 & NON_FINITE_EXPONENT
}

#[inline(always)]
fn make_power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((exponent + EXPONENT_BIAS) as u64) << FRACTION_BITS)
}

/// `T` must be f32 or f64.
#[inline(always)]
fn are_safe_factors<T: Pod>(values: &[T]) -> bool {
    /// After subtracting the lowest safe exponent, a safe exponent has only its low bits set.
    macro_rules! test_exponents {
        ($float:ty, $bits:ty) => {{
            let (fraction_bits, bias) = (<$float>::MANTISSA_DIGITS - 1, <$float>::MAX_EXP - 1);
            let limit = MAX_SAFE_EXPONENT as $bits;
            let values = bytemuck::cast_slice::<T, $float>(values).iter();
            let union = values.fold(0, |union: $bits, &value| {
                let offset = value
                    .to_bits()
                    .wrapping_sub((bias as $bits - limit) << fraction_bits);
                union | if value == 0.0 { 0 } else { offset }
            });
            union << 1 >> (fraction_bits + 1) < 2 * limit
        }};
    }
    if const { size_of::<T>() == size_of::<f32>() } {
        test_exponents!(f32, u32)
    } else {
        test_exponents!(f64, u64)
    }
}

/// The value `mantissa * 2^exponent`. If it is 0, infinite or NaN, so is `mantissa`, for any `exponent`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ScaledProduct {
    mantissa: f64,
    exponent: i64,
}

impl ScaledProduct {
    /// Brings a `mantissa` that is not subnormal into [1, 2).
    #[inline(always)]
    fn normalize(mantissa: f64, exponent: i64) -> Self {
        let biased = get_biased_exponent(mantissa);
        let is_normal = (biased != 0) & (biased != NON_FINITE_EXPONENT);
        let shift = if is_normal { biased - EXPONENT_BIAS } else { 0 };
        let bits = mantissa.to_bits();
        Self {
            mantissa: f64::from_bits(bits.wrapping_sub((shift as u64) << FRACTION_BITS)),
            exponent: exponent.wrapping_add(shift),
        }
    }

    /// Splits any f64, subnormal ones too.
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        let shift = if get_biased_exponent(value) == 0 {
            64
        } else {
            0
        };
        Self::normalize(value * make_power_of_two(shift), -shift)
    }

    #[inline(always)]
    fn multiply(self, other: Self) -> Self {
        let exponent = self.exponent.wrapping_add(other.exponent);
        Self::normalize(self.mantissa * other.mantissa, exponent)
    }

    /// Multiplies by the product of one group of safe factors.
    #[inline(always)]
    fn multiply_group(self, product: f64) -> Self {
        Self::normalize(self.mantissa * product, self.exponent)
    }

    /// `2^exponent` as two factors, clamped where any mantissa times one group gives 0 or infinity.
    #[inline(always)]
    fn get_scale_factors(self) -> [f64; 2] {
        let exponent = self.exponent.clamp(-2000, 2000);
        let last = exponent.clamp(-1000, 1000);
        [make_power_of_two(exponent - last), make_power_of_two(last)]
    }
}

/// The product of floats. Its kernels read f32 or f64 only.
pub struct FloatProduct<L>(PhantomData<L>);

impl<L: FloatComputeType> FloatProduct<L> {
    /// Multiplies `state` by the factors of `row`, `CHUNK_LENGTH` at a time: one group for each lane.
    /// `can_multiply_unscaled` tells whether the product of a group of such factors needs no exponent.
    #[inline(always)]
    fn multiply_row<const CHUNK_LENGTH: usize>(
        mut state: ScaledProduct,
        row: &[L],
        can_multiply_unscaled: impl Fn(&[L]) -> bool,
    ) -> ScaledProduct {
        let (chunks, tail) = row.as_chunks::<CHUNK_LENGTH>();
        if !chunks.is_empty() {
            let (mut mantissas, mut exponents) = ([1.0; LANE_COUNT], [0; LANE_COUNT]);
            for chunk in chunks {
                if !can_multiply_unscaled(chunk) {
                    state = chunk.iter().copied().fold(state, Self::accumulate_serially);
                    continue;
                }
                for lane in 0..LANE_COUNT {
                    let mut mantissa: f64 = mantissas[lane];
                    for index in 0..CHUNK_LENGTH / LANE_COUNT {
                        mantissa *= chunk[index * LANE_COUNT + lane].into();
                    }
                    let product = ScaledProduct::normalize(mantissa, exponents[lane]);
                    (mantissas[lane], exponents[lane]) = (product.mantissa, product.exponent);
                }
            }
            state = state.multiply(ScaledProduct {
                mantissa: mantissas.iter().product(),
                exponent: exponents.iter().sum(),
            });
        }
        let multiply = |state, group: &[L]| {
            Self::multiply_with_lazy_normalization(
                state,
                group.iter().map(|&factor| factor.into()).product(),
            )
        };
        match can_multiply_unscaled(tail) {
            true => tail.chunks(CHUNK_LENGTH / LANE_COUNT).fold(state, multiply),
            false => tail.iter().copied().fold(state, Self::accumulate_serially),
        }
    }

    /// Normalizes only when the mantissa leaves its range, so the dependency chain is one multiplication.
    #[inline(always)]
    fn multiply_with_lazy_normalization(state: ScaledProduct, factor: f64) -> ScaledProduct {
        let is_in_range = |mantissa| {
            let exponent = get_biased_exponent(mantissa) - EXPONENT_BIAS;
            (-MAX_MANTISSA_EXPONENT..MAX_MANTISSA_EXPONENT).contains(&exponent)
        };
        let mantissa = state.mantissa * factor;
        // A state that is out of range is 0, infinite or NaN, and needs no exponent.
        if is_in_range(mantissa) || !is_in_range(state.mantissa) {
            return ScaledProduct { mantissa, ..state };
        }
        std::hint::cold_path();
        state.multiply(ScaledProduct::from_f64(factor))
    }
}

impl<L: FloatComputeType> ReduceOp for FloatProduct<L> {
    type Input = L;
    type State = ScaledProduct;
    type Output = L::ResultType;

    const IDENTITY: ScaledProduct = ScaledProduct {
        mantissa: 1.0,
        exponent: 0,
    };

    #[inline(always)]
    fn make_state(value: L, _: usize) -> ScaledProduct {
        ScaledProduct::from_f64(value.into())
    }

    #[inline(always)]
    fn combine(earlier: ScaledProduct, later: ScaledProduct) -> ScaledProduct {
        earlier.multiply(later)
    }

    #[inline(always)]
    fn accumulate_serially(state: ScaledProduct, value: L) -> ScaledProduct {
        Self::multiply_with_lazy_normalization(state, value.into())
    }

    #[inline(always)]
    fn finalize(state: ScaledProduct, _: usize) -> L::ResultType {
        if state.exponent == 0 {
            return L::to_result(state.mantissa);
        }
        let [first, last] = state.get_scale_factors();
        L::to_result(state.mantissa * first * last)
    }

    #[inline(always)]
    fn accumulate_rows<T: StorageType<Compute = L>>(
        _: impl F32x8Ops,
        states: &mut [ScaledProduct; 4],
        rows: [&[T]; 4],
        _: [usize; 4],
    ) {
        for (state, row) in states.iter_mut().zip(rows) {
            let row = bytemuck::cast_slice::<T, L>(row);
            *state = if const { size_of::<L>() == size_of::<f32>() } {
                // The product of any four f32 values is within [2^-596, 2^512].
                Self::multiply_row::<{ 4 * LANE_COUNT }>(*state, row, |_| true)
            } else {
                Self::multiply_row::<{ GROUP_LENGTH * LANE_COUNT }>(*state, row, are_safe_factors)
            };
        }
    }

    #[inline(always)]
    fn accumulate_columns<'a, T: StorageType<Compute = L>>(
        _: impl F32x8Ops,
        states: &mut [ScaledProduct],
        (row_count, get_row): (usize, impl Fn(usize) -> &'a [T]),
        _: usize,
    ) {
        for first_row in (0..row_count).step_by(GROUP_LENGTH) {
            for (strip, states) in states.chunks_mut(STRIP_WIDTH).enumerate() {
                let mut products = [1.0; STRIP_WIDTH];
                for index in first_row..row_count.min(first_row + GROUP_LENGTH) {
                    let factors = &get_row(index)[strip * STRIP_WIDTH..][..states.len()];
                    let factors = bytemuck::cast_slice::<T, L>(factors);
                    if are_safe_factors(factors) {
                        for (product, &factor) in products.iter_mut().zip(factors) {
                            *product *= factor.into();
                        }
                    } else {
                        for (state, &factor) in states.iter_mut().zip(factors) {
                            *state = Self::accumulate_serially(*state, factor);
                        }
                    }
                }
                for (state, &product) in states.iter_mut().zip(&products) {
                    *state = state.multiply_group(product);
                }
            }
        }
    }

    #[inline(always)]
    fn scan_columns<'a>(
        states: &mut [ScaledProduct],
        (row_count, mut get_row): (
            usize,
            impl FnMut(usize) -> (&'a [L], &'a mut [L::ResultType]),
        ),
        inclusive: bool,
    ) {
        let [mut mantissas, mut first_scales, mut last_scales] = [[0.0; STRIP_WIDTH]; 3];
        for first_row in (0..row_count).step_by(GROUP_LENGTH) {
            let rows = first_row..row_count.min(first_row + GROUP_LENGTH);
            for (strip, states) in states.chunks_mut(STRIP_WIDTH).enumerate() {
                let width = states.len().min(STRIP_WIDTH);
                let mut get_strip = |index| {
                    let ((factors, results), start) = (get_row(index), strip * STRIP_WIDTH);
                    (&factors[start..][..width], &mut results[start..][..width])
                };
                let mut is_safe = true;
                for index in rows.clone() {
                    is_safe &= are_safe_factors(get_strip(index).0);
                }
                if !is_safe {
                    for (factors, results) in rows.clone().map(get_strip) {
                        for ((state, &factor), result) in
                            states.iter_mut().zip(factors).zip(results)
                        {
                            *result = scan_element::<Self>(state, factor, inclusive);
                        }
                    }
                    continue;
                }
                for column in 0..width {
                    mantissas[column] = states[column].mantissa;
                    [first_scales[column], last_scales[column]] =
                        states[column].get_scale_factors();
                }
                for index in rows.clone() {
                    let (factors, results) = get_strip(index);
                    for column in 0..width {
                        let previous = mantissas[column];
                        mantissas[column] *= factors[column].into();
                        let mantissa = if inclusive {
                            mantissas[column]
                        } else {
                            previous
                        };
                        results[column] =
                            L::to_result(mantissa * first_scales[column] * last_scales[column]);
                    }
                }
                for (state, &mantissa) in states.iter_mut().zip(&mantissas) {
                    *state = ScaledProduct::normalize(mantissa, state.exponent);
                }
            }
        }
    }
}
