//! Maps the threads of a reduction pass to the reduced axis and the other dimensions, like PyTorch's `ReduceConfig`.

use super::offset_calculator::{
    BlockPartition, ColumnTiling, Dim, OffsetCalculator, compute_align_mask,
};
use super::{BLOCK_THREADS, get_element_bytes};
use crate::ops::views::plan::TensorRef;

/// The maximum number of values that a thread accumulates sequentially. It bounds the rounding error of a pass.
const MAX_ITEMS_PER_THREAD: u64 = 32;

/// Sorts dimensions by ascending stride magnitude in `x`, with broadcast dimensions (stride 0) last.
pub(super) fn get_stride_sort_key(dim: &Dim) -> u64 {
    dim.strides[0].unsigned_abs().wrapping_sub(1)
}

pub(super) struct ReduceConfig {
    pub calculator: OffsetCalculator,
    pub partition: BlockPartition,
    /// The dimension along which fragments lie; `Dim::UNIT` if they lie along the axis.
    pub column_dim: Dim,
    /// Whether fragments are aligned vectors. In a misaligned row the first one starts early and is masked.
    pub is_vectorized: bool,
}

impl ReduceConfig {
    /// `dims` must be sorted by `get_stride_sort_key`. Without `allows_multiple_items_per_thread`, each thread takes one item.
    pub fn new(
        x: &TensorRef,
        axis: Dim,
        dims: &[Dim],
        fragment_length: u64,
        allows_multiple_items_per_thread: bool,
        compute_units: u64,
    ) -> Self {
        let (element_bytes, inner_dim) =
            (get_element_bytes(x), *dims.first().unwrap_or(&Dim::UNIT));
        let has_vector_columns = inner_dim.strides[0] == element_bytes
            && inner_dim.length >= fragment_length
            && axis.strides[0] % (fragment_length as i64 * element_bytes) == 0;
        let is_inner = get_stride_sort_key(&axis) <= get_stride_sort_key(&inner_dim);
        let is_fragment_along_axis = match is_inner {
            true => axis.length >= (4 * fragment_length).min(16),
            false => {
                !has_vector_columns
                    && inner_dim.length < 4 * fragment_length
                    && axis.length >= 8 * fragment_length
            }
        };
        let is_inner = is_inner && is_fragment_along_axis;
        let is_vectorized = if is_fragment_along_axis {
            axis.strides[0] == element_bytes
        } else {
            has_vector_columns
        };

        let (mut calculator, mut dims, mut column_dim) =
            (OffsetCalculator::new(), dims.to_vec(), Dim::UNIT);
        if !is_fragment_along_axis && !dims.is_empty() {
            calculator.extend(Dim::remove_short_dim(&mut dims, fragment_length, 1).as_slice());
            column_dim = dims.remove(0);
        }
        let row_strides = dims.iter().map(|dim| dim.strides[0]);
        let align_mask = if is_vectorized {
            compute_align_mask(x, row_strides, fragment_length)
        } else {
            0
        };
        if !is_fragment_along_axis {
            let tiling = ColumnTiling {
                column_count: column_dim.length,
                fragment_length,
                is_contiguous: is_vectorized,
                align_mask,
                max_lanes: 32,
                iteration_count: 1,
            };
            calculator.push_columns(tiling, &[]);
        }
        calculator.extend(&dims);

        // The number of loads along the axis.
        let axis_load_count = if is_fragment_along_axis {
            (axis.length + align_mask).div_ceil(fragment_length)
        } else {
            axis.length
        };
        // A small problem accepts partial cache lines in order to finish in one pass.
        let is_small_problem = calculator.item_count * u128::from(axis_load_count)
            <= u128::from(compute_units * 4096)
            && axis_load_count <= 4 * BLOCK_THREADS;
        let adjacent_output_count = match (is_inner, is_fragment_along_axis) {
            (true, _) => 1,
            (false, true) => inner_dim.length,
            (false, false) if is_small_problem => (8 * BLOCK_THREADS
                / axis_load_count.next_power_of_two())
            .min(calculator.item_count.min(16) as u64),
            (false, false) => calculator.item_count.min(16) as u64,
        };
        let max_axis_threads = (BLOCK_THREADS / adjacent_output_count.next_power_of_two())
            .min(axis_load_count.next_power_of_two());
        let max_items_per_thread = if allows_multiple_items_per_thread {
            MAX_ITEMS_PER_THREAD
        } else {
            1
        };
        // Use enough threads to read whole cache lines, keep dependency chains short and fill the device.
        let min_axis_threads = if is_inner {
            (axis_load_count / 8).clamp(1, 8)
        } else {
            1
        };
        let threads_to_fill_device =
            u128::from(compute_units * 512).div_ceil(calculator.item_count) as u64;
        // Each thread has four loads in flight, so additional threads would only add overhead.
        let max_useful_threads = axis_load_count.div_ceil(4);
        let axis_threads = axis_load_count
            .div_ceil(max_items_per_thread)
            .max(min_axis_threads)
            .max(threads_to_fill_device.min(max_useful_threads))
            .next_power_of_two()
            .min(max_axis_threads);
        if is_fragment_along_axis {
            calculator.args.spacing = if is_vectorized {
                1
            } else {
                axis_threads as u32
            };
            calculator.args.align_mask = align_mask as u32;
        }

        let unsplit_items_per_thread = axis_load_count.div_ceil(axis_threads);
        let slice_count = unsplit_items_per_thread
            .div_ceil(max_items_per_thread)
            .max((threads_to_fill_device / axis_threads).min(unsplit_items_per_thread / 8));
        // The kernel issues loads in groups of four.
        let items_per_thread = unsplit_items_per_thread
            .div_ceil(slice_count)
            .next_multiple_of(4)
            .min(max_items_per_thread)
            .min(unsplit_items_per_thread);
        let partition = BlockPartition {
            items_per_block: BLOCK_THREADS / axis_threads,
            axis_threads,
            slice_length: items_per_thread
                * axis_threads
                * if is_fragment_along_axis {
                    fragment_length
                } else {
                    1
                },
            slice_count: unsplit_items_per_thread.div_ceil(items_per_thread),
            is_inner,
            is_fragment_along_axis,
        };
        Self {
            calculator,
            partition,
            column_dim,
            is_vectorized,
        }
    }
}
