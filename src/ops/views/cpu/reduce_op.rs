//! The operators of reductions and supports_scan: an identity state, and how states are made, combined and finalized.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::compute_type::FloatComputeType;
use super::compute_type::{ComputeType, StorageType, dispatch_dtype, get_compute_dtype};
use super::product::FloatProduct;
use super::reduce_kernel::{ReduceKernel, TypedReduceKernel, scan_element};
use super::reduce_loops::{
    accumulate_columns, find_first_index, get_opaque_aliases, reduce_four_rows,
};
use crate::DType;
use crate::cpu::math::FloatMath;
use crate::cpu::simd::{F32x8Ops, Portable};
use crate::ops::views::{Reduction, is_float};

pub trait ReduceOp: Sized + Sync {
    type Input: ComputeType;
    type State: Pod;
    type Output: ComputeType;

    const IDENTITY: Self::State;
    const SUPPORTS_SCAN: bool = true;
    /// True for argmax and argmin. Their `combine` is idempotent but not commutative.
    const RETURNS_INDEX: bool = false;

    /// The state of the single element `value` at `axis_index`.
    fn make_state(value: Self::Input, axis_index: usize) -> Self::State;
    fn combine(earlier: Self::State, later: Self::State) -> Self::State;
    fn finalize(state: Self::State, count: usize) -> Self::Output;

    /// Accumulates one element in a serial dependency chain, where a branch costs nothing extra.
    #[inline(always)]
    fn accumulate_serially(state: Self::State, value: Self::Input) -> Self::State {
        Self::combine(state, Self::make_state(value, 0))
    }

    /// The initial value of a partial state that will be combined into `state`. Argmax starts from the best
    /// value so far, so that it seldom has to search for an index.
    #[inline(always)]
    fn get_initial_partial_state(state: Self::State) -> Self::State {
        if Self::RETURNS_INDEX {
            state
        } else {
            Self::IDENTITY
        }
    }

    /// Whether no further element can change the result.
    #[inline(always)]
    fn can_short_circuit(_: Self::State) -> bool {
        false
    }

    /// Reduces four vectors elementwise, if the operator has a faster way than repeated `combine`.
    #[inline(always)]
    fn reduce_four_vectors<T: StorageType<Compute = Self::Input>, const W: usize>(
        _: impl F32x8Ops,
        _: [[T; W]; 4],
    ) -> Option<[Self::State; W]> {
        None
    }

    /// Accumulates `rows[i]` into `states[i]`. The rows have equal lengths, and start at the given axis indices.
    #[inline(always)]
    fn accumulate_rows<T: StorageType<Compute = Self::Input>>(
        simd: impl F32x8Ops,
        states: &mut [Self::State; 4],
        rows: [&[T]; 4],
        _start_indices: [usize; 4],
    ) {
        for (state, row) in states
            .iter_mut()
            .zip(reduce_four_rows::<Self, T>(simd, rows))
        {
            *state = Self::combine(*state, row);
        }
    }

    /// Accumulates column `j` of `rows`, a row count and an accessor, into `states[j]`. The last argument is
    /// the axis index of row 0.
    #[inline(always)]
    fn accumulate_columns<'a, T: StorageType<Compute = Self::Input>>(
        simd: impl F32x8Ops,
        states: &mut [Self::State],
        rows: (usize, impl Fn(usize) -> &'a [T]),
        _start_index: usize,
    ) {
        accumulate_columns::<Self, T>(simd, states, rows);
    }

    /// Scans each column over `row_count` rows. `row(i)` returns the input and output slices of row `i`.
    #[inline(always)]
    fn scan_columns<'a>(
        states: &mut [Self::State],
        (row_count, mut get_rows): (
            usize,
            impl FnMut(usize) -> (&'a [Self::Input], &'a mut [Self::Output]),
        ),
        inclusive: bool,
    ) {
        for index in 0..row_count {
            let (values, results) = get_rows(index);
            for (state, (result, &value)) in states.iter_mut().zip(results.iter_mut().zip(values)) {
                *result = scan_element::<Self>(state, value, inclusive);
            }
        }
    }
}

/// Declares operators whose state is one number.
macro_rules! define_reduce_ops {
    ($($name:ident<$bound:ident>: $state:ty = $identity:expr, supports_scan: $supports_scan:literal,
        |$x:ident| $make_state:expr, $combine:ident $(or $reduce_four:ident)?, |$total:ident, $count:pat_param| -> $out:ty $finalize:block)*) => {$(
        struct $name<L>(PhantomData<L>);

        impl<L: $bound> ReduceOp for $name<L> {
            type Input = L;
            type State = $state;
            type Output = $out;

            const IDENTITY: $state = $identity;
            const SUPPORTS_SCAN: bool = $supports_scan;

            #[inline(always)]
            fn make_state($x: L, _: usize) -> $state {
                $make_state
            }

            #[inline(always)]
            fn combine(earlier: $state, later: $state) -> $state {
                earlier.$combine(later)
            }

            $(#[inline(always)]
            fn reduce_four_vectors<T: StorageType<Compute = L>, const W: usize>(simd: impl F32x8Ops, vectors: [[T; W]; 4]) -> Option<[$state; W]> {
                T::$reduce_four(simd, vectors)
            })?

            #[inline(always)]
            fn finalize($total: $state, $count: usize) -> $out $finalize
        }
    )*};
}

define_reduce_ops! {
    Sum<ComputeType>: L::Accumulator = L::Accumulator::ZERO, supports_scan: true, |x| x.into(), add or sum_four_vectors, |total, _| -> L::ResultType { L::to_result(total) }
    Prod<ComputeType>: L::Accumulator = L::Accumulator::ONE, supports_scan: true, |x| x.into(), mul, |total, _| -> L::ResultType { L::to_result(total) }
    Mean<FloatComputeType>: f64 = 0.0, supports_scan: false, |x| x.into(), add or sum_four_vectors, |total, count| -> L::ResultType { L::to_result(total / count as f64) }
    Max<ComputeType>: L = L::MIN_VALUE, supports_scan: true, |x| x, max_propagate_nan, |max_value, _| -> L { max_value }
    Min<ComputeType>: L = L::MAX_VALUE, supports_scan: true, |x| x, min_propagate_nan, |min_value, _| -> L { min_value }
}

/// The fallback for an f64 sum or mean that was not finite. Its state is the plain sum and a sum of downscaled
/// terms, which cannot overflow. It adds in the order of [`Sum`], so finite results are bitwise unchanged.
struct DownscaledSum<const IS_MEAN: bool>;

impl<const IS_MEAN: bool> DownscaledSum<IS_MEAN> {
    /// 2^64, which exceeds any term count.
    const DIVISOR: f64 = (1_u128 << 64) as f64;
}

impl<const IS_MEAN: bool> ReduceOp for DownscaledSum<IS_MEAN> {
    type Input = f64;
    type State = [f64; 2];
    type Output = f64;

    const IDENTITY: [f64; 2] = [0.0; 2];
    const SUPPORTS_SCAN: bool = false;

    #[inline(always)]
    fn make_state(value: f64, _: usize) -> [f64; 2] {
        [value, value / Self::DIVISOR]
    }

    #[inline(always)]
    fn combine(earlier: [f64; 2], later: [f64; 2]) -> [f64; 2] {
        [earlier[0] + later[0], earlier[1] + later[1]]
    }

    #[inline(always)]
    fn finalize([unscaled, downscaled]: [f64; 2], count: usize) -> f64 {
        let count = if IS_MEAN { count as f64 } else { 1.0 };
        if unscaled.is_finite() {
            unscaled / count
        } else {
            downscaled / count * Self::DIVISOR
        }
    }
}

/// The kernel with which to repeat a reduction if one of its states, which are f64 sums, is not finite.
pub fn get_overflow_kernel(op: Reduction, dtype: DType) -> Option<&'static dyn ReduceKernel> {
    match (op, dtype) {
        (Reduction::Sum, DType::F64) => {
            Some(&TypedReduceKernel::<DownscaledSum<false>, f64>(PhantomData))
        }
        (Reduction::Mean, DType::F64) => {
            Some(&TypedReduceKernel::<DownscaledSum<true>, f64>(PhantomData))
        }
        _ => None,
    }
}

/// `any` if `ANY`, else `all`, over bytes of which any nonzero value is true.
struct LogicalReduce<const ANY: bool>;

impl<const ANY: bool> ReduceOp for LogicalReduce<ANY> {
    type Input = u8;
    type State = u8;
    type Output = u8;

    const IDENTITY: u8 = if ANY { 0 } else { 1 };

    #[inline(always)]
    fn make_state(value: u8, _: usize) -> u8 {
        value
    }

    #[inline(always)]
    fn combine(earlier: u8, later: u8) -> u8 {
        if ANY {
            earlier | later
        } else {
            earlier.min(later)
        }
    }

    #[inline(always)]
    fn finalize(state: u8, _: usize) -> u8 {
        state
    }

    fn can_short_circuit(state: u8) -> bool {
        (state != 0) == ANY
    }
}

/// The number of elements that a two-pass operator processes at a time.
const STRIP_LENGTH: usize = 256;

/// `exp(value - max_value)`, but 1 where both are the same infinity.
#[inline(always)]
fn compute_shifted_exp<S: F32x8Ops, L: FloatComputeType>(_: S, value: L, max_value: L) -> L {
    if value == max_value {
        L::ZERO
    } else {
        value.sub(max_value)
    }
    .fast_exp::<S>()
}

struct LogSumExp<L>(PhantomData<L>);

impl<L: FloatComputeType> ReduceOp for LogSumExp<L> {
    type Input = L;
    /// The maximum element, and the sum of `exp(element - maximum)`.
    type State = [f64; 2];
    type Output = L::ResultType;

    const IDENTITY: [f64; 2] = [f64::NEG_INFINITY, 0.0];

    #[inline(always)]
    fn make_state(value: L, _: usize) -> [f64; 2] {
        [value.into(), 1.0]
    }

    #[inline(always)]
    fn combine([a, a_sum]: [f64; 2], [b, b_sum]: [f64; 2]) -> [f64; 2] {
        let factor = compute_shifted_exp::<Portable, _>(
            Portable,
            a.min_propagate_nan(b),
            a.max_propagate_nan(b),
        );
        let (sum_at_max, sum_at_min) = if a > b {
            (a_sum, b_sum)
        } else {
            (b_sum, a_sum)
        };
        [a.max_propagate_nan(b), sum_at_max + sum_at_min * factor]
    }

    #[inline(always)]
    fn finalize([max_value, sum]: [f64; 2], _: usize) -> L::ResultType {
        L::to_result(max_value + sum.fast_ln::<Portable>())
    }

    #[inline(always)]
    fn accumulate_rows<T: StorageType<Compute = L>>(
        simd: impl F32x8Ops,
        states: &mut [[f64; 2]; 4],
        rows: [&[T]; 4],
        _: [usize; 4],
    ) {
        let max_value = reduce_four_rows::<Max<L>, T>(simd, rows);
        let (mut sums, mut terms) = ([0.0; 4], [[L::ZERO; STRIP_LENGTH / 4]; 4]);
        for first in (0..rows[0].len()).step_by(STRIP_LENGTH / 4) {
            let count = (STRIP_LENGTH / 4).min(rows[0].len() - first);
            for ((terms, row), max_value) in terms.iter_mut().zip(rows).zip(max_value) {
                for (term, &value) in terms.iter_mut().zip(&row[first..]) {
                    *term = compute_shifted_exp(simd, value.upcast(simd), max_value);
                }
            }
            Sum::accumulate_rows(
                simd,
                &mut sums,
                terms.each_ref().map(|terms| &terms[..count]),
                [0; 4],
            );
        }
        for ((state, max_value), sum) in states.iter_mut().zip(max_value).zip(sums) {
            *state = Self::combine(*state, [max_value.into(), sum]);
        }
    }

    #[inline(always)]
    fn accumulate_columns<'a, T: StorageType<Compute = L>>(
        simd: impl F32x8Ops,
        states: &mut [[f64; 2]],
        (count, get_row): (usize, impl Fn(usize) -> &'a [T]),
        _: usize,
    ) {
        for (index, states) in states.chunks_mut(STRIP_LENGTH).enumerate() {
            let width = states.len();
            let get_strip = |row_index| &get_row(row_index)[index * STRIP_LENGTH..][..width];
            let (mut max_value, mut sums) = ([L::MIN_VALUE; STRIP_LENGTH], [0.0; STRIP_LENGTH]);
            Max::accumulate_columns(simd, &mut max_value[..width], (count, get_strip), 0);
            for row_index in 0..count {
                for ((sum, &value), &max_value) in
                    sums.iter_mut().zip(get_strip(row_index)).zip(&max_value)
                {
                    *sum += compute_shifted_exp(simd, value.upcast(simd), max_value).into();
                }
            }
            for ((state, &max_value), &sum) in states.iter_mut().zip(&max_value).zip(&sums) {
                *state = Self::combine(*state, [max_value.into(), sum]);
            }
        }
    }
}

/// An extreme value and its first index. The index is negative in the identity state.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct ValueAndIndex<T>(T, i64);

struct ArgReduce<L, const IS_MAX: bool>(PhantomData<L>);

impl<L, const IS_MAX: bool> ArgReduce<L, IS_MAX> {
    /// Whether `earlier` wins against `later`. Ties and NaN favor the first occurrence.
    #[inline(always)]
    fn keeps_earlier<T: ComputeType>(earlier: T, later: T) -> bool {
        earlier.is_nan()
            | if IS_MAX {
                earlier >= later
            } else {
                earlier <= later
            }
    }
}

impl<L: ComputeType, const IS_MAX: bool> ReduceOp for ArgReduce<L, IS_MAX> {
    type Input = L;
    type State = ValueAndIndex<L::Accumulator>;
    type Output = i64;

    const IDENTITY: Self::State = ValueAndIndex(L::Accumulator::ZERO, -1);
    const SUPPORTS_SCAN: bool = false;
    const RETURNS_INDEX: bool = true;

    #[inline(always)]
    fn make_state(value: L, axis_index: usize) -> Self::State {
        ValueAndIndex(value.into(), axis_index as i64)
    }

    #[inline(always)]
    fn combine(earlier: Self::State, later: Self::State) -> Self::State {
        let keeps_best = Self::keeps_earlier(earlier.0, later.0) & (earlier.1 >= 0);
        ValueAndIndex(
            select_unpredictable(keeps_best, earlier.0, later.0),
            select_unpredictable(keeps_best, earlier.1, later.1),
        )
    }

    #[inline(always)]
    fn finalize(state: Self::State, _: usize) -> i64 {
        state.1
    }

    #[inline(always)]
    fn accumulate_rows<T: StorageType<Compute = L>>(
        simd: impl F32x8Ops,
        states: &mut [Self::State; 4],
        rows: [&[T]; 4],
        start_indices: [usize; 4],
    ) {
        let best_values = if IS_MAX {
            reduce_four_rows::<Max<L>, T>(simd, rows)
        } else {
            reduce_four_rows::<Min<L>, T>(simd, rows)
        };
        for (row_index, state) in states.iter_mut().enumerate() {
            if state.1 < 0 || !Self::keeps_earlier(state.0, best_values[row_index].into()) {
                *state = Self::make_state(
                    best_values[row_index],
                    start_indices[row_index]
                        + find_first_index(simd, rows[row_index], best_values[row_index]),
                );
            }
        }
    }

    #[inline(always)]
    fn accumulate_columns<'a, T: StorageType<Compute = L>>(
        simd: impl F32x8Ops,
        states: &mut [Self::State],
        (count, get_row): (usize, impl Fn(usize) -> &'a [T]),
        axis_index: usize,
    ) {
        // Values and indices are in separate arrays here, so that both vectorize.
        for (index, states) in states.chunks_mut(STRIP_LENGTH).enumerate() {
            let width = states.len();
            let mut best_values = [if IS_MAX { L::MIN_VALUE } else { L::MAX_VALUE }; STRIP_LENGTH];
            let mut best_indices = [0u32; STRIP_LENGTH];
            let ([best, new_best], [best_index, new_best_index]) = (
                get_opaque_aliases(&mut best_values),
                get_opaque_aliases(&mut best_indices),
            );
            for row_index in 0..count {
                for (column, value) in get_row(row_index)[index * STRIP_LENGTH..][..width]
                    .iter()
                    .enumerate()
                {
                    let value = value.upcast(simd);
                    // SAFETY: `column < width <= STRIP_LENGTH`, the length of both arrays.
                    unsafe {
                        let (best, best_index) = (*best.add(column), *best_index.add(column));
                        let keeps_best = Self::keeps_earlier(best, value);
                        *new_best.add(column) = select_unpredictable(keeps_best, best, value);
                        *new_best_index.add(column) =
                            select_unpredictable(keeps_best, best_index, row_index as u32);
                    }
                }
            }
            for ((state, best), best_index) in
                states.iter_mut().zip(&best_values).zip(&best_indices)
            {
                *state = Self::combine(
                    *state,
                    Self::make_state(*best, axis_index + *best_index as usize),
                );
            }
        }
    }
}

/// Returns the kernel for `op` on an input of type `dtype`, and the element type that it reads. That type
/// is bool if the kernel treats every nonzero byte as true.
pub fn select_reduce_kernel(op: Reduction, dtype: DType) -> (&'static dyn ReduceKernel, DType) {
    /// Instantiates an operator for each listed storage type, with `L` bound to its compute type, and selects one.
    macro_rules! select_kernel {
        ($op:ty, $load_dtype:expr; $($name:ident $storage:ty),*) => {
            (dispatch_dtype!($load_dtype, T => {
                type L = <T as StorageType>::Compute;
                &TypedReduceKernel::<$op, T>(PhantomData) as &dyn ReduceKernel
            }; $($name $storage),*), $load_dtype)
        };
        (common $op:ty, $load_dtype:expr $(, $name:ident $storage:ty)*) => {
            select_kernel!($op, $load_dtype; U8 u8, I32 i32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64 $(, $name $storage)*)
        };
    }

    let is_bool = dtype == DType::Bool;
    let promoted_dtype = match dtype {
        DType::Bool | DType::U8 | DType::I8 | DType::I16 => DType::I32,
        DType::U32 => DType::I64,
        _ => dtype,
    };
    let arg_dtype = if is_bool || dtype == DType::U8 {
        DType::U8
    } else {
        promoted_dtype
    };
    let mean_dtype = if is_float(dtype) { dtype } else { DType::F64 };
    match op {
        Reduction::Any => (
            &TypedReduceKernel::<LogicalReduce<true>, u8>(PhantomData),
            DType::Bool,
        ),
        Reduction::All => (
            &TypedReduceKernel::<LogicalReduce<false>, u8>(PhantomData),
            DType::Bool,
        ),
        Reduction::Max if is_bool => select_reduce_kernel(Reduction::Any, dtype),
        Reduction::Min if is_bool => select_reduce_kernel(Reduction::All, dtype),
        Reduction::Max => select_kernel!(common Max<L>, dtype, I8 i8, I16 i16, U32 u32),
        Reduction::Min => select_kernel!(common Min<L>, dtype, I8 i8, I16 i16, U32 u32),
        Reduction::ArgMax => select_kernel!(common ArgReduce<L, true>, arg_dtype),
        Reduction::ArgMin => select_kernel!(common ArgReduce<L, false>, arg_dtype),
        Reduction::Sum => {
            select_kernel!(Sum<L>, promoted_dtype; I32 i32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64)
        }
        Reduction::Prod if is_float(dtype) => {
            select_kernel!(FloatProduct<L>, get_compute_dtype(dtype); F32 f32, F64 f64)
        }
        Reduction::Prod => select_kernel!(Prod<L>, promoted_dtype; I32 i32, I64 i64),
        Reduction::Mean => {
            select_kernel!(Mean<L>, mean_dtype; F16 f16, BF16 bf16, F32 f32, F64 f64)
        }
        Reduction::LogSumExp => {
            select_kernel!(LogSumExp<L>, get_compute_dtype(dtype); F32 f32, F64 f64)
        }
    }
}
