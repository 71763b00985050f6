//! The GEMM microkernels of both K Q^T and V^T P^T. `a` is K or V^T, and `b` has query rows in its lanes.

use bytemuck::{cast_slice, cast_slice_mut};

use super::panel::MAX_PANEL_VECTORS;
use crate::cpu::simd::{AMX_TILE_SIZE, Simd, TileRegisters};

/// Returns `C[m][n]`, the sum over `k` of `broadcast(a[row_offset(m) + k * k_stride]) * b[k][n]`.
#[inline(always)]
pub fn gemm_microkernel<S: Simd, const M: usize, const N: usize, const LANES_PER_ROW: usize>(
    simd: S,
    a: &[f32],
    row_offset: impl Fn(usize) -> usize,
    k_stride: usize,
    b: &[[S::Vector; N]],
) -> [[S::Vector; N]; M] {
    assert!((0..M).all(|m| row_offset(m) + b.len() * k_stride + LANES_PER_ROW <= a.len()));
    let mut accumulators = [[simd.splat(0.0); N]; M];
    for (k, &b_row) in b.iter().enumerate() {
        for (m, accumulators) in accumulators.iter_mut().enumerate() {
            // SAFETY: the assertion above bounds this read of `a`.
            let a_value = simd.broadcast_group::<LANES_PER_ROW>(unsafe {
                &*a.as_ptr().add(row_offset(m) + k * k_stride).cast()
            });
            for n in 0..N {
                let sum = simd.dot(a_value, b_row[n], accumulators[n]);
                accumulators[n] = if N == MAX_PANEL_VECTORS {
                    simd.fence_register(sum)
                } else {
                    sum
                };
            }
        }
    }
    accumulators
}

/// [`gemm_microkernel`] on AMX, for one tile of rows of `a`. `b.len()` is a multiple of `AMX_TILE_SIZE`.
/// Adds the product to `accumulators` if `accumulate`, and otherwise overwrites them.
///
/// A tile load stalls until the last `tdpbf16ps` that reads its register completes. So each operand has its
/// own register, and `a`, which has the longest load latency, alternates between two.
#[inline(always)]
pub fn gemm_microkernel_amx<S: Simd, const N: usize>(
    tile_registers: &mut S::TileRegisters,
    (a, row_stride): (&[f32], usize),
    b: &[[S::Vector; N]],
    accumulate: bool,
    accumulators: &mut [[S::Vector; N]],
) {
    /// Expands `$body` for each of the `N` tile columns. The column index is also its accumulator register.
    macro_rules! for_each_column {
        ($column:ident => $body:expr) => {
            for_each_column!($column => $body; 0 1 2)
        };
        ($column:ident => $body:expr; $($index:literal)*) => {$({
            const $column: usize = $index;
            if $column < N {
                $body
            }
        })*};
    }
    const A_EVEN_REGISTER: usize = 2 * MAX_PANEL_VECTORS;
    const A_ODD_REGISTER: usize = A_EVEN_REGISTER + 1;

    let (k_tiles, remainder) = b.as_chunks::<AMX_TILE_SIZE>();
    assert!(
        S::LANE_COUNT == AMX_TILE_SIZE
            && accumulators.len() == AMX_TILE_SIZE
            && remainder.is_empty()
    );
    assert!((AMX_TILE_SIZE - 1) * row_stride + b.len() <= a.len());
    let accumulators = cast_slice_mut::<_, f32>(accumulators).as_mut_ptr();
    // SAFETY: the assertions above bound every row of every tile.
    unsafe {
        for_each_column!(COLUMN => if accumulate {
            tile_registers.load::<COLUMN>(accumulators.add(COLUMN * AMX_TILE_SIZE), N * AMX_TILE_SIZE)
        } else {
            tile_registers.zero::<COLUMN>()
        });
        for (pair_index, k_tiles) in k_tiles.chunks(2).enumerate() {
            let a_pointer = a.as_ptr().add(2 * pair_index * AMX_TILE_SIZE);
            tile_registers.load::<A_EVEN_REGISTER>(a_pointer, row_stride);
            if k_tiles.len() == 2 {
                tile_registers.load::<A_ODD_REGISTER>(a_pointer.add(AMX_TILE_SIZE), row_stride);
            }
            for (k_tile_index, b_tile) in k_tiles.iter().enumerate() {
                let b_pointer = cast_slice::<_, f32>(b_tile).as_ptr();
                for_each_column!(COLUMN => {
                    const B_REGISTER: usize = MAX_PANEL_VECTORS + COLUMN;
                    tile_registers.load::<B_REGISTER>(b_pointer.add(COLUMN * AMX_TILE_SIZE), N * AMX_TILE_SIZE);
                    match k_tile_index {
                        0 => tile_registers.dot::<COLUMN, A_EVEN_REGISTER, B_REGISTER>(),
                        _ => tile_registers.dot::<COLUMN, A_ODD_REGISTER, B_REGISTER>(),
                    }
                });
            }
        }
        for_each_column!(COLUMN => tile_registers.store::<COLUMN>(accumulators.add(COLUMN * AMX_TILE_SIZE), N * AMX_TILE_SIZE));
    }
}
