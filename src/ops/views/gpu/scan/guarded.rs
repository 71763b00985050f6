//! The general scan kernel, which stages any view through an LDS tile.

use super::super::offset_calculator::{BlockPartition, OffsetCalculator, make_divisor};
use super::super::{BLOCK_THREADS, get_element_bytes};
use super::{CACHE_LINE_BYTES, ScanKernelConfig, ScanProblem};
use crate::abi::{self, hiptile_scan_args};

const LDS_BANK_COUNT: u64 = 32;

impl ScanProblem {
    pub(super) fn plan_guarded_scan(&mut self) -> ScanKernelConfig {
        let item_count: u64 = self.dims.iter().map(|dim| dim.length).product();
        let length = self.axis.length;
        let element_limit_per_thread =
            u64::from(abi::HIPTILE_GUARDED_SCAN_BYTES) / self.class.compute_dtype.bytes() as u64;
        // A small scan uses small tiles, so that every compute unit gets work.
        let max_elements_per_thread = (item_count * length
            / (2 * self.compute_units * BLOCK_THREADS))
            .clamp(8, element_limit_per_thread);

        // Wide tiles share few memory sectors with adjacent tiles. A tile that transposes must also be long.
        let has_inner_axis =
            (0..2).any(|operand_index| self.count_interleaved_items(operand_index, 2) == Some(1));
        let max_interleave = 2 * CACHE_LINE_BYTES / get_element_bytes(&self.tensors[1]) as u64;
        let max_interleave = max_interleave.min(
            if has_inner_axis || max_elements_per_thread < element_limit_per_thread {
                32
            } else {
                64
            },
        );
        let interleave =
            [0, 1].map(|operand_index| self.count_interleaved_items(operand_index, max_interleave));
        let [x_interleave, out_interleave] =
            interleave.map(|count| count.unwrap_or(max_interleave));
        let is_packed = x_interleave.max(out_interleave) == 1
            && length < 32 * max_elements_per_thread
            && self.try_pack_items();

        // Adjacent lanes should cover 8 adjacent elements.
        let min_axis_threads = if is_packed {
            1
        } else {
            8_u64.div_ceil(x_interleave.min(out_interleave)).min(length)
        };
        let max_axis_threads = 1 << (BLOCK_THREADS / x_interleave.max(out_interleave)).ilog2();
        let count_axis_threads = |elements_per_thread| {
            length
                .div_ceil(elements_per_thread)
                .max(min_axis_threads)
                .next_power_of_two()
                .min(max_axis_threads)
        };
        // An odd `elements_per_thread` avoids bank conflicts. Packed items of length 8 or a multiple of 16 need
        // padding instead, which no thread's elements may cross.
        let has_padding = is_packed && (length == 8 || length.is_multiple_of(16));
        let (axis_threads, elements_per_thread) = if has_padding {
            let elements_per_thread = element_limit_per_thread.min(1 << length.trailing_zeros());
            (count_axis_threads(elements_per_thread), elements_per_thread)
        } else {
            let axis_threads = count_axis_threads(max_elements_per_thread);
            let slice_count = if length <= axis_threads * 16 {
                1
            } else {
                length.div_ceil(axis_threads * max_elements_per_thread)
            };
            (
                axis_threads,
                length.div_ceil(axis_threads * slice_count) | 1,
            )
        };
        let slice_length = axis_threads * elements_per_thread;
        let items_per_block = match interleave.into_iter().flatten().max().unwrap_or(1) {
            _ if is_packed && axis_threads == 1 => {
                BLOCK_THREADS * (max_elements_per_thread / length).max(1)
            }
            multiple => BLOCK_THREADS / axis_threads / multiple * multiple,
        };
        let interleave = interleave.map(|count| count.unwrap_or(items_per_block));
        let pitch = match interleave[0].max(interleave[1]) {
            _ if is_packed => length,
            1 => slice_length,
            // This pitch puts the lanes of adjacent items in different banks.
            count => (slice_length + (LDS_BANK_COUNT / count).min(axis_threads - 1)) | 1,
        };
        let mut calculator = OffsetCalculator::new();
        calculator.extend(&self.dims);
        ScanKernelConfig {
            kernel_name: match self.is_float_product {
                true => format!("scan_product_{}", self.class.compute_dtype),
                false => format!("scan_{}", self.class.compute_dtype),
            },
            block_threads: BLOCK_THREADS,
            calculator,
            partition: BlockPartition {
                items_per_block,
                axis_threads,
                slice_length,
                slice_count: length.div_ceil(slice_length),
                is_inner: true,
                is_fragment_along_axis: false,
            },
            columns_per_item: 1,
            args: hiptile_scan_args {
                abreast: interleave.map(make_divisor),
                pitch: pitch as u16,
                gap_shift: if has_padding {
                    element_limit_per_thread.ilog2() as u16
                } else {
                    31
                },
                is_packed: is_packed.into(),
                ..Default::default()
            },
        }
    }

    /// The number of items between consecutive axis elements of `x` (`operand_index` 0) or `out` (1), if below `limit`.
    fn count_interleaved_items(&self, operand_index: usize, limit: u64) -> Option<u64> {
        let stride = self.axis.strides[operand_index].unsigned_abs();
        let inner_dims = self
            .dims
            .iter()
            .take_while(|dim| dim.strides[operand_index].unsigned_abs() < stride);
        Some(inner_dims.map(|dim| dim.length).product()).filter(|&count| count < limit)
    }

    /// Returns whether consecutive items are adjacent in both tensors. For a reverse scan, this reverses the
    /// order of the items to make them so.
    fn try_pack_items(&mut self) -> bool {
        let (axis, [dim]) = (self.axis, &mut self.dims[..]) else {
            return false;
        };
        let sign = axis.strides[1].signum();
        let are_items_adjacent = |operand_index: usize| {
            axis.strides[operand_index].checked_mul(axis.length as i64)
                == Some(sign * dim.strides[operand_index])
        };
        let is_packed = (0..2).all(are_items_adjacent);
        if is_packed && sign < 0 {
            for (tensor, stride) in self.tensors.iter_mut().zip(&mut dim.strides) {
                tensor.origin = tensor
                    .origin
                    .wrapping_add_signed((dim.length as i64 - 1) * *stride);
                *stride = -*stride;
            }
        }
        is_packed
    }
}
