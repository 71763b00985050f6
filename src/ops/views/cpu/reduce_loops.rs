//! The inner loops of commutative reductions: row-wise over four rows at once, and column-wise.

use std::hint::black_box;

use super::compute_type::{ComputeType, StorageType};
use super::reduce_op::ReduceOp;
use crate::cpu::simd::F32x8Ops;

/// Evaluates `$body` with the constant `$width` set to the number of [`ComputeType`] elements in 32 bytes.
macro_rules! dispatch_vector_width {
    ($type:ty, $width:ident => $body:expr) => {
        if const { size_of::<$type>() == 1 } {
            const $width: usize = 32;
            $body
        } else if const { size_of::<$type>() == 2 } {
            const $width: usize = 16;
            $body
        } else if const { size_of::<$type>() == 4 } {
            const $width: usize = 8;
            $body
        } else {
            const $width: usize = 4;
            $body
        }
    };
}

/// Ends an iteration of a loop that already operates on whole vectors. Without it the compiler may vectorize
/// the loop again across iterations, which needs shuffles.
#[inline(always)]
pub fn prevent_revectorization() {
    black_box(());
}

/// Returns two pointers to `values`, for loads and for stores, that the compiler cannot prove equal. Otherwise
/// it turns a select that is stored back into a masked store, which is very slow on AMD CPUs.
#[inline(always)]
pub fn get_opaque_aliases<T>(values: &mut [T]) -> [*mut T; 2] {
    let start = values.as_mut_ptr();
    [start, black_box(start)]
}

/// Reduces each of four rows of equal length. The rows are read interleaved, one cache line at a time, since a
/// core gets about 1.5 times the memory bandwidth from several streams.
#[inline(always)]
pub fn reduce_four_rows<F: ReduceOp, T: StorageType<Compute = F::Input>>(
    simd: impl F32x8Ops,
    rows: [&[T]; 4],
) -> [F::State; 4] {
    dispatch_vector_width!(F::Input, W => reduce_four_rows_with_width::<F, T, W>(simd, rows))
}

#[inline(always)]
fn reduce_four_rows_with_width<F: ReduceOp, T: StorageType<Compute = F::Input>, const W: usize>(
    simd: impl F32x8Ops,
    [a, b, c, d]: [&[T]; 4],
) -> [F::State; 4] {
    let rows = [a, &b[..a.len()], &c[..a.len()], &d[..a.len()]];
    let mut accumulators = [[F::IDENTITY; W]; 4];
    macro_rules! for_each_row {
        ($row:ident => $body:expr) => {
            for_each_row!($row => $body; 0 1 2 3)
        };
        ($row:ident => $body:expr; $($index:literal)*) => {$({
            let $row = $index;
            $body;
        })*};
    }
    // SAFETY: the loops keep `index < vector_count`, and every row has that many vectors.
    let load_vector =
        |row: usize, index| unsafe { *rows[row].as_chunks::<W>().0.get_unchecked(index) };
    let vector_count = a.len() / W;
    let vectors_per_line = 64 / size_of::<[T; W]>();
    for first in (0..vector_count / vectors_per_line).map(|line| line * vectors_per_line) {
        for_each_row!(row => {
            let (a, b) = (load_vector(row, first), load_vector(row, first + 1));
            let line = if const { size_of::<[T; W]>() == 16 } {
                reduce_four_vectors::<F, T, W>(simd, [a, b, load_vector(row, first + 2), load_vector(row, first + 3)])
            } else {
                combine_vectors::<F, W>(make_states::<F, T, W>(simd, a), make_states::<F, T, W>(simd, b))
            };
            accumulators[row] = combine_vectors::<F, W>(accumulators[row], line)
        });
        prevent_revectorization();
    }
    // Forcing the accumulators into memory makes the compiler vectorize them.
    let (accumulators, mut states) = (black_box(accumulators), [F::IDENTITY; 4]);
    for (row, (state, &(mut accumulators))) in states.iter_mut().zip(&accumulators).enumerate() {
        let accumulators = &mut accumulators;
        for index in vector_count - vector_count % vectors_per_line..vector_count {
            *accumulators = combine_vectors::<F, W>(
                *accumulators,
                make_states::<F, T, W>(simd, load_vector(row, index)),
            );
            prevent_revectorization();
        }
        combine_halves::<F, W, 16>(accumulators);
        combine_halves::<F, W, 8>(accumulators);
        combine_halves::<F, W, 4>(accumulators);
        combine_halves::<F, W, 2>(accumulators);
        combine_halves::<F, W, 1>(accumulators);
        *state = accumulators[0];
        for &value in &rows[row][vector_count * W..] {
            *state = F::combine(*state, F::make_state(value.upcast(simd), 0));
        }
        prevent_revectorization();
    }
    states
}

/// Combines the second `HALF` states into the first `HALF`, if `W >= 2 * HALF`.
#[inline(always)]
fn combine_halves<F: ReduceOp, const W: usize, const HALF: usize>(
    accumulators: &mut [F::State; W],
) {
    if let [low, high, ..] = accumulators.as_chunks_mut::<HALF>().0 {
        *low = combine_vectors::<F, HALF>(*low, *high);
    }
}

/// Accumulates column `j` of `count` rows into `states[j]`.
#[inline(always)]
pub fn accumulate_columns<'a, F: ReduceOp, T: StorageType<Compute = F::Input>>(
    simd: impl F32x8Ops,
    states: &mut [F::State],
    (count, get_row): (usize, impl Fn(usize) -> &'a [T]),
) {
    // Four rows at a time keep the states in registers for longer, and more loads in flight.
    let grouped_row_count = count - count % 4;
    for offset in (0..grouped_row_count).step_by(4) {
        let rows = [
            get_row(offset),
            get_row(offset + 1),
            get_row(offset + 2),
            get_row(offset + 3),
        ];
        dispatch_vector_width!(F::Input, W => accumulate_row_group::<F, T, W, 4>(simd, states, rows));
    }
    for offset in grouped_row_count..count {
        dispatch_vector_width!(F::Input, W => accumulate_row_group::<F, T, W, 1>(simd, states, [get_row(offset)]));
    }
}

#[inline(always)]
fn accumulate_row_group<
    F: ReduceOp,
    T: StorageType<Compute = F::Input>,
    const W: usize,
    const ROWS: usize,
>(
    simd: impl F32x8Ops,
    states: &mut [F::State],
    rows: [&[T]; ROWS],
) {
    assert!(rows.iter().all(|row| row.len() == states.len()));
    let (vectors, tail) = states.as_chunks_mut::<W>();
    let [old_states, new_states] = get_opaque_aliases(vectors);
    for index in 0..vectors.len() {
        // SAFETY: each row has `states.len()` elements, as asserted above.
        let load_vector =
            |row: usize| unsafe { *rows[row].as_chunks::<W>().0.get_unchecked(index) };
        let partial_states = if const { ROWS == 4 } {
            reduce_four_vectors::<F, T, W>(
                simd,
                [
                    load_vector(0),
                    load_vector(1),
                    load_vector(2),
                    load_vector(3),
                ],
            )
        } else {
            make_states::<F, T, W>(simd, load_vector(0))
        };
        // SAFETY: both pointers address `vectors`, and `index < vectors.len()`.
        unsafe {
            *new_states.add(index) = combine_vectors::<F, W>(*old_states.add(index), partial_states)
        };
        prevent_revectorization();
    }
    for (column, state) in (W * vectors.len()..).zip(tail) {
        for row in rows {
            *state = F::combine(*state, F::make_state(row[column].upcast(simd), 0));
        }
        prevent_revectorization();
    }
}

/// The index in `row` of the first element that equals `extremum` or is NaN. One must exist.
#[inline(always)]
pub fn find_first_index<T: StorageType>(
    simd: impl F32x8Ops,
    row: &[T],
    extremum: T::Compute,
) -> usize {
    let is_extremum = |value: T::Compute| (value == extremum) | value.is_nan();
    let chunks = row.as_chunks::<32>().0;
    for (index, &chunk) in chunks.iter().enumerate() {
        let (values, mut match_mask) = (T::upcast_all(simd, chunk), 0u32);
        for (offset, value) in values.into_iter().enumerate() {
            match_mask |= u32::from(is_extremum(value)) << offset;
        }
        if match_mask != 0 {
            return 32 * index + match_mask.trailing_zeros() as usize;
        }
    }
    let mut tail = 32 * chunks.len()..row.len();
    tail.find(|&offset| is_extremum(row[offset].upcast(simd)))
        .unwrap_or(0)
}

#[inline(always)]
fn make_states<F: ReduceOp, T: StorageType<Compute = F::Input>, const W: usize>(
    simd: impl F32x8Ops,
    values: [T; W],
) -> [F::State; W] {
    let (values, mut states) = (T::upcast_all(simd, values), [F::IDENTITY; W]);
    for offset in 0..W {
        states[offset] = F::make_state(values[offset], 0);
    }
    states
}

#[inline(always)]
fn reduce_four_vectors<F: ReduceOp, T: StorageType<Compute = F::Input>, const W: usize>(
    simd: impl F32x8Ops,
    vectors: [[T; W]; 4],
) -> [F::State; W] {
    if let Some(states) = F::reduce_four_vectors(simd, vectors) {
        return states;
    }
    let [a, b, c, d] = vectors;
    combine_vectors::<F, W>(
        combine_vectors::<F, W>(
            make_states::<F, T, W>(simd, a),
            make_states::<F, T, W>(simd, b),
        ),
        combine_vectors::<F, W>(
            make_states::<F, T, W>(simd, c),
            make_states::<F, T, W>(simd, d),
        ),
    )
}

#[inline(always)]
fn combine_vectors<F: ReduceOp, const W: usize>(
    mut earlier: [F::State; W],
    later: [F::State; W],
) -> [F::State; W] {
    for offset in 0..W {
        earlier[offset] = F::combine(earlier[offset], later[offset]);
    }
    earlier
}
