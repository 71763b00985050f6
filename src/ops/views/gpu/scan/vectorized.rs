//! The vectorized scan kernel, for float sums whose tensors consist of aligned vectors.

use super::super::offset_calculator::{
    BlockPartition, ColumnTiling, OffsetCalculator, compute_align_mask,
};
use super::super::{BLOCK_THREADS, VECTOR_BYTES, get_element_bytes};
use super::{CACHE_LINE_BYTES, ScanKernelConfig, ScanProblem};
use crate::abi;

const SHORT_VECTORS_PER_THREAD: u64 = abi::HIPTILE_VECTOR_SCAN_SHORT as u64;
const LONG_VECTORS_PER_THREAD: u64 = abi::HIPTILE_VECTOR_SCAN_LONG as u64;
const MAX_BLOCK_THREADS: u64 = abi::HIPTILE_VECTOR_SCAN_THREADS as u64;
pub(super) const MAX_ITEMS_PER_BLOCK: u64 = abi::HIPTILE_VECTOR_SCAN_MEMBERS as u64;
const VECTORS_PER_CACHE_LINE: u64 = CACHE_LINE_BYTES / VECTOR_BYTES;

impl ScanProblem {
    /// Returns `None` unless aligned vectors exactly cover the axis (`is_axis_vectorized`) or else the columns.
    pub(super) fn plan_vectorized_scan(
        &self,
        is_axis_vectorized: bool,
    ) -> Option<ScanKernelConfig> {
        let (vector_length, element_bytes) = (
            self.class.fragment_length,
            get_element_bytes(&self.tensors[0]),
        );
        let (&column_dim, row_dims) = match is_axis_vectorized {
            true => (&self.axis, &self.dims[..]),
            false => self.dims.split_first()?,
        };
        let stride = element_bytes * column_dim.strides[1].signum();
        let is_aligned = |operand_index: usize| {
            // A reverse scan starts at the last element of a vector.
            let mut vector_base = self.tensors[operand_index].clone();
            vector_base.origin += stride.min(0).unsigned_abs();
            let other_dims = row_dims
                .iter()
                .chain((!is_axis_vectorized).then_some(&self.axis));
            column_dim.strides[operand_index] == stride
                && compute_align_mask(
                    &vector_base,
                    other_dims.map(|dim| dim.strides[operand_index]),
                    vector_length,
                ) == 0
        };
        // With rows shorter than a cache line, each lane would read a different row.
        let has_short_rows = is_axis_vectorized
            && column_dim.length < VECTORS_PER_CACHE_LINE * vector_length
            && !row_dims.is_empty();
        if has_short_rows
            || !column_dim.length.is_multiple_of(vector_length)
            || !(0..2).all(is_aligned)
        {
            return None;
        }
        let mut calculator = OffsetCalculator::new();
        if !is_axis_vectorized {
            let tiling = ColumnTiling {
                column_count: column_dim.length,
                fragment_length: vector_length,
                is_contiguous: true,
                align_mask: 0,
                max_lanes: 1,
                iteration_count: 1,
            };
            calculator.push_columns(tiling, &[]);
        }
        calculator.extend(row_dims);

        let axis_elements_per_vector = if is_axis_vectorized { vector_length } else { 1 };
        let (vectors_per_thread, items_per_block, axis_threads) = self.partition_vectors(
            calculator.args.items,
            self.axis.length / axis_elements_per_vector,
            is_axis_vectorized,
        );
        let slice_length = axis_threads * vectors_per_thread * axis_elements_per_vector;
        let kind = if vectors_per_thread == LONG_VECTORS_PER_THREAD {
            "long"
        } else {
            "short"
        };
        Some(ScanKernelConfig {
            kernel_name: format!("{kind}_sum_{}", self.tensors[0].dtype),
            block_threads: items_per_block * axis_threads,
            calculator,
            partition: BlockPartition {
                items_per_block,
                axis_threads,
                slice_length,
                slice_count: self.axis.length.div_ceil(slice_length),
                is_inner: is_axis_vectorized,
                is_fragment_along_axis: is_axis_vectorized,
            },
            columns_per_item: vector_length / axis_elements_per_vector,
            args: Default::default(),
        })
    }

    /// Returns the vectors per thread, items per workgroup and threads per item, for `item_count` items of
    /// `length` vectors each.
    fn partition_vectors(
        &self,
        item_count: u64,
        length: u64,
        is_axis_vectorized: bool,
    ) -> (u64, u64, u64) {
        // Up to 4096 vectors per compute unit are all in flight at once, so the scan is latency-bound.
        let vectors_per_compute_unit = item_count * length / self.compute_units;
        let uses_long_kernel = match is_axis_vectorized {
            true => {
                vectors_per_compute_unit >= 4096
                    && length >= LONG_VECTORS_PER_THREAD * VECTORS_PER_CACHE_LINE
            }
            false => {
                vectors_per_compute_unit >= 4096 && length >= LONG_VECTORS_PER_THREAD
                    || vectors_per_compute_unit >= 256 && length > 4 * LONG_VECTORS_PER_THREAD
            }
        };
        let (vectors_per_thread, max_threads) = if uses_long_kernel {
            (LONG_VECTORS_PER_THREAD, BLOCK_THREADS)
        } else {
            (SHORT_VECTORS_PER_THREAD, MAX_BLOCK_THREADS)
        };
        let single_slice_threads = length.div_ceil(vectors_per_thread).next_power_of_two();
        let items_per_cache_line = if is_axis_vectorized {
            1
        } else {
            VECTORS_PER_CACHE_LINE.min(item_count.next_power_of_two())
        };
        // A small scan accepts partial cache lines in order to fit in one slice.
        let min_items = if vectors_per_compute_unit <= 1024 {
            items_per_cache_line.min(2)
        } else {
            items_per_cache_line
        };
        if single_slice_threads * min_items <= max_threads {
            let min_threads = if vectors_per_compute_unit < 4096 {
                64
            } else {
                BLOCK_THREADS
            };
            let items_per_block = items_per_cache_line
                .min(128 / single_slice_threads)
                .max(min_items);
            return (
                vectors_per_thread,
                items_per_block.max(min_threads / single_slice_threads),
                single_slice_threads,
            );
        }
        // With many items, wide slices use memory best. With few, long slices shorten the look-back chain.
        let has_many_items = item_count >= 8 * self.compute_units * items_per_cache_line;
        let threads = match has_many_items {
            true => BLOCK_THREADS,
            false => (vectors_per_compute_unit / vectors_per_thread / 2)
                .next_power_of_two()
                .clamp(128, MAX_BLOCK_THREADS),
        };
        // Stores that share a sector with another workgroup's are slow.
        let uses_max_items_per_block = items_per_cache_line == VECTORS_PER_CACHE_LINE
            && (has_many_items || self.axis.strides[1] % 32 != 0);
        let items_per_block = if uses_max_items_per_block {
            MAX_ITEMS_PER_BLOCK
        } else {
            items_per_cache_line
        };
        (
            vectors_per_thread,
            items_per_block,
            threads / items_per_block,
        )
    }
}
