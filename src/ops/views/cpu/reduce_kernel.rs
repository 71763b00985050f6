//! Type-erased kernels that apply a [`ReduceOp`] to blocks.

use std::array::from_fn;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use bytemuck::{cast_slice, cast_slice_mut};

use super::block::{Block, PREFETCH_DISTANCE_BYTES, prefetch_stream};
use super::compute_type::StorageType;
use super::reduce_op::ReduceOp;
use crate::cpu::simd::{F32x8Ops, Portable, with_f32x8_ops};
use crate::{DType, Element};

/// The maximum number of partial states over which the rows of a narrow block are distributed.
const MAX_PARTIAL_STATES: usize = 256;
/// A packed block with fewer columns is narrow: several of its rows are processed as one.
const MIN_WIDE_COLUMNS: usize = MAX_PARTIAL_STATES / 4;

/// The loops of one operator on one element type. `states` holds one state per line. A line is a row of the
/// block if `is_row_wise`, and otherwise a column.
pub trait ReduceKernel: Sync {
    /// The compute type in which results are written.
    fn output_dtype(&self) -> DType;
    /// [`ReduceOp::RETURNS_INDEX`]. All other operators are fast column-wise on a packed block of any width.
    fn returns_index(&self) -> bool;
    /// The number of u64 words in the states of `line_count` lines: at most two per line.
    fn count_state_words(&self, line_count: usize) -> usize;
    fn reset_states(&self, states: &mut [u64]);
    /// Whether no further element can change any of the first `line_count` results.
    fn can_short_circuit(&self, states: &[u64], line_count: usize) -> bool;
    fn combine_states(&self, states: &mut [u64], later: &[u64]);

    /// Accumulates `x` into `states`. `start_index` is the axis index of the first element of each line.
    ///
    /// # Safety
    /// `x` must be readable, contiguous rows of the kernel's load type.
    unsafe fn accumulate(
        &self,
        states: &mut [u64],
        x: &Block,
        is_row_wise: bool,
        start_index: usize,
    );

    /// Accumulates the rows of `x`, which are consecutive segments of `line` from `start_index` on.
    ///
    /// # Safety
    /// As [`accumulate`](Self::accumulate).
    unsafe fn accumulate_segments(
        &self,
        states: &mut [u64],
        line: usize,
        x: &Block,
        start_index: usize,
    );

    /// Writes the results of `states`, each of which has accumulated `count` elements.
    ///
    /// # Safety
    /// `out` must be one writable, contiguous row of `output_dtype`.
    unsafe fn finalize(&self, states: &[u64], count: usize, out: &Block);

    /// Accumulates `x`, and writes the running result after each element if `inclusive`, else before it.
    ///
    /// # Safety
    /// As [`accumulate`](Self::accumulate). `out` must be writable, contiguous rows of `output_dtype`, with the
    /// shape of `x` and disjoint from it.
    unsafe fn scan(
        &self,
        states: &mut [u64],
        x: &Block,
        is_row_wise: bool,
        inclusive: bool,
        out: &Block,
    );
}

/// The kernel of the operator `F` for elements of type `T`.
pub struct TypedReduceKernel<F, T>(pub PhantomData<fn(F, T)>);

impl<F: ReduceOp, T: StorageType<Compute = F::Input>> ReduceKernel for TypedReduceKernel<F, T> {
    fn output_dtype(&self) -> DType {
        F::Output::DTYPE
    }

    fn returns_index(&self) -> bool {
        F::RETURNS_INDEX
    }

    fn count_state_words(&self, line_count: usize) -> usize {
        (line_count * size_of::<F::State>()).div_ceil(size_of::<u64>())
    }

    fn reset_states(&self, states: &mut [u64]) {
        cast_slice_mut(states).fill(F::IDENTITY);
    }

    fn can_short_circuit(&self, states: &[u64], line_count: usize) -> bool {
        cast_slice(states)[..line_count]
            .iter()
            .all(|&state| F::can_short_circuit(state))
    }

    fn combine_states(&self, states: &mut [u64], later: &[u64]) {
        combine_all::<F>(cast_slice_mut(states), cast_slice(later));
    }

    unsafe fn accumulate(
        &self,
        states: &mut [u64],
        x: &Block,
        is_row_wise: bool,
        start_index: usize,
    ) {
        let ([rows, columns], states) = (x.shape, cast_slice_mut::<_, F::State>(states));
        if is_row_wise {
            // SAFETY: the caller guarantees that `x` is readable rows of `T`.
            return unsafe { accumulate_row_wise::<F, T>(&mut states[..rows], x, start_index, 0) };
        }
        let accumulate = |states: &mut [F::State], x: Block| {
            // SAFETY: each row passed to this closure consists of elements of the caller's block.
            let rows = (x.shape[0], move |index| unsafe { x.get_row::<T>(index) });
            with_simd!(simd => F::accumulate_columns(simd, states, rows, start_index));
        };
        let mut remaining = *x;
        if !F::RETURNS_INDEX && columns < MIN_WIDE_COLUMNS && rows >= 8 && x.is_packed() {
            if rows * columns * size_of::<T>() <= PREFETCH_DISTANCE_BYTES {
                with_f32x8_ops!(simd => prefetch_stream(simd, x.get_pointer::<T>(0, 0), rows * columns));
            }
            // Treat `merged_rows` rows as one, to fill the vectors.
            let mut merged_rows = 1 << (MAX_PARTIAL_STATES / columns).min(rows / 4).ilog2();
            let (width, count) = (merged_rows * columns, rows / merged_rows);
            let mut storage = [MaybeUninit::uninit(); MAX_PARTIAL_STATES];
            storage[..width].fill(MaybeUninit::new(F::IDENTITY));
            // SAFETY: the first `width` entries of `storage` were just initialized.
            let partial_states =
                unsafe { std::slice::from_raw_parts_mut(storage.as_mut_ptr().cast(), width) };
            accumulate(
                partial_states,
                Block {
                    shape: [count, width],
                    strides: [width as i64, 1],
                    ..*x
                },
            );
            remaining.address = x.get_pointer::<T>(count * merged_rows, 0).addr();
            remaining.shape[0] = rows % merged_rows;
            while merged_rows > 1 {
                merged_rows /= 2;
                let (low, high) = partial_states.split_at_mut(merged_rows * columns);
                combine_all::<F>(low, high);
            }
            combine_all::<F>(states, &partial_states[..columns]);
        }
        if remaining.shape[0] > 0 {
            accumulate(&mut states[..columns], remaining);
        }
    }

    unsafe fn accumulate_segments(
        &self,
        states: &mut [u64],
        line: usize,
        x: &Block,
        start_index: usize,
    ) {
        let ([rows, segment_length], state) =
            (x.shape, &mut cast_slice_mut::<_, F::State>(states)[line]);
        for first in (0..rows).step_by(4) {
            let (mut partial_states, address) = (
                [F::get_initial_partial_state(*state); 4],
                x.get_pointer::<T>(first, 0).addr(),
            );
            let partial_states = &mut partial_states[..(rows - first).min(4)];
            // SAFETY: `x` has `partial_states.len()` readable rows of `T` from row `first` on.
            unsafe {
                accumulate_row_wise::<F, T>(
                    partial_states,
                    &Block { address, ..*x },
                    start_index + first * segment_length,
                    segment_length,
                )
            };
            *state = partial_states.iter().copied().fold(*state, F::combine);
        }
    }

    unsafe fn finalize(&self, states: &[u64], count: usize, out: &Block) {
        // SAFETY: the caller guarantees that `out` is one writable row of `F::Output`.
        let results = unsafe { out.get_row_mut(0) };
        with_simd!(
            for (result, &state) in results.iter_mut().zip(cast_slice(states)) {
                *result = F::finalize(state, count);
            }
        );
    }

    unsafe fn scan(
        &self,
        states: &mut [u64],
        x: &Block,
        is_row_wise: bool,
        inclusive: bool,
        out: &Block,
    ) {
        if const { !F::SUPPORTS_SCAN || T::IS_HALF } {
            unreachable!(
                "scan called on an operator without `SUPPORTS_SCAN`, or on a 16-bit float"
            );
        }
        let states = cast_slice_mut::<_, F::State>(states);
        let [rows, columns] = x.shape;
        if !is_row_wise && columns < 8 {
            // Too few columns for a vector, so scan each with its state in a register.
            for (column, saved_state) in states[..columns].iter_mut().enumerate() {
                let (mut state, x, out) = (*saved_state, *x, *out);
                for row in 0..rows {
                    // SAFETY: `row` and `column` are inside both blocks, and `out` is writable.
                    unsafe {
                        *out.get_pointer(row, column) =
                            scan_element::<F>(&mut state, *x.get_pointer(row, column), inclusive)
                    };
                }
                *saved_state = state;
            }
            return;
        }
        // SAFETY: `x` and `out` are disjoint, valid rows, and the loops borrow one row at a time.
        let get_rows = |index| unsafe { (x.get_row(index), out.get_row_mut(index)) };
        if !is_row_wise {
            return with_simd!(F::scan_columns(
                &mut states[..columns],
                (rows, get_rows),
                inclusive
            ));
        }
        with_simd!(simd => for (index, state) in states[..rows].iter_mut().enumerate() {
            let (values, results) = get_rows(index);
            match inclusive {
                true => scan_row::<F, true>(simd, state, values, results),
                false => scan_row::<F, false>(simd, state, values, results),
            }
        });
    }
}

#[inline(always)]
fn combine_all<F: ReduceOp>(states: &mut [F::State], later: &[F::State]) {
    for (state, &later) in states.iter_mut().zip(later) {
        *state = F::combine(*state, later);
    }
}

/// Accumulates row `i` of `x` into `states[i]`. Row `i` starts at axis index `start_index + i * index_step`.
/// Rows are processed four at a time, and a leftover row is split into four quarters.
///
/// # Safety
/// `x` must have `states.len()` readable, contiguous rows of `T`.
#[inline(never)]
unsafe fn accumulate_row_wise<F: ReduceOp, T: StorageType<Compute = F::Input>>(
    states: &mut [F::State],
    x: &Block,
    start_index: usize,
    index_step: usize,
) {
    // SAFETY: `index < states.len()`, and the caller guarantees that `x` has that many rows.
    let get_row = |index| unsafe { x.get_row::<T>(index) };
    let accumulate = |states: &mut [F::State; 4], rows, start_indices| with_simd!(simd => F::accumulate_rows(simd, states, rows, start_indices));
    let (state_groups, tail_states) = states.as_chunks_mut::<4>();
    for (first, states) in (0..).step_by(4).zip(&mut *state_groups) {
        accumulate(
            states,
            from_fn(|offset| get_row(first + offset)),
            from_fn(|offset| start_index + (first + offset) * index_step),
        );
    }
    for (index, state) in (4 * state_groups.len()..).zip(tail_states) {
        let (row, start_index) = (get_row(index), start_index + index * index_step);
        let (quarter_length, mut quarter_states) =
            (row.len() / 4, [F::get_initial_partial_state(*state); 4]);
        if quarter_length > 0 {
            let rows = from_fn(|offset| &row[offset * quarter_length..][..quarter_length]);
            accumulate(
                &mut quarter_states,
                rows,
                from_fn(|offset| start_index + offset * quarter_length),
            );
            *state = quarter_states.into_iter().fold(*state, F::combine);
        }
        for (offset, &value) in row.iter().enumerate().skip(4 * quarter_length) {
            *state = F::combine(
                *state,
                F::make_state(value.upcast(Portable::<8>), start_index + offset),
            );
        }
    }
}

#[inline(always)]
fn scan_row<F: ReduceOp, const INCLUSIVE: bool>(
    simd: impl F32x8Ops,
    saved_state: &mut F::State,
    values: &[F::Input],
    results: &mut [F::Output],
) {
    let ((chunks, tail), (result_chunks, result_tail)) =
        (values.as_chunks::<8>(), results.as_chunks_mut::<8>());
    let mut state = *saved_state;
    // Loading 8 values before storing any lets both conversions vectorize.
    for (results, chunk) in result_chunks.iter_mut().zip(chunks) {
        prefetch_stream(simd, chunk.as_ptr(), 8);
        let values = *chunk;
        for offset in 0..8 {
            results[offset] = scan_element::<F>(&mut state, values[offset], INCLUSIVE);
        }
    }
    for (result, &value) in result_tail.iter_mut().zip(tail) {
        *result = scan_element::<F>(&mut state, value, INCLUSIVE);
    }
    *saved_state = state;
}

#[inline(always)]
pub fn scan_element<F: ReduceOp>(
    state: &mut F::State,
    value: F::Input,
    inclusive: bool,
) -> F::Output {
    let previous = *state;
    *state = F::accumulate_serially(previous, value);
    F::finalize(if inclusive { *state } else { previous }, 0)
}
