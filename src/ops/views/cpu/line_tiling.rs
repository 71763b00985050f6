//! Tiles reductions and scans into blocks.
//!
//! A *line* is the sequence of elements that one accumulator reduces or scans. A tile is a group of adjacent
//! lines that are processed together, one block at a time.

use std::ops::Range;

use super::block::{Block, MIN_ROW_LENGTH};
use super::elementwise_driver::remove_last_dim;
use super::parallel::{BlockBuffer, L1_BLOCK_ELEMENTS, MAX_BLOCK_ELEMENTS};
use super::reduce_kernel::ReduceKernel;
use crate::cpu::threads::interrupt;
use crate::descriptor::DynDescriptor;
use crate::ops::views::plan::{ReducePlan, ScanPlan, TensorRef};
use crate::{DType, Result};

/// Below this block size, the per-block overhead dominates.
const MIN_BLOCK_ELEMENTS: usize = 256;

/// The partition of the lines of `x` and `out` into tiles.
pub struct LineTiling<'a> {
    tensors: [&'a TensorRef; 2],
    /// The layouts of the non-reduced dimensions, without the innermost one.
    outer_layouts: [DynDescriptor; 2],
    /// The length of the innermost non-reduced dimension; `line_strides` are its strides in `x` and `out`.
    line_count: usize,
    pub line_strides: [i64; 2],
    /// A block has `lines_per_tile` lines, and `block_axis_length` elements of each.
    pub lines_per_tile: usize,
    pub block_axis_length: usize,
    /// Whether each line is a row of a block. Otherwise it is a column.
    pub is_row_wise: bool,
}

pub struct LineTile {
    pub offsets: [i64; 2],
    pub line_count: usize,
}

impl<'a> LineTiling<'a> {
    /// `choose_limits` maps the number of adjacent lines and their stride in `x` to
    /// `(is_row_wise, max_lines, max_block_elements)`.
    fn new(
        tensors: [&'a TensorRef; 2],
        invariant_layouts: &[DynDescriptor; 2],
        choose_limits: impl FnOnce(usize, i64) -> (bool, usize, usize),
    ) -> Result<Self> {
        let ((x, line_count, x_stride), (out, _, out_stride)) = (
            remove_last_dim(&invariant_layouts[0])?,
            remove_last_dim(&invariant_layouts[1])?,
        );
        let (is_row_wise, max_lines, max_block_elements) = choose_limits(line_count, x_stride);
        // Balance the tiles, and round them to whole vectors where possible.
        let balanced_lines = line_count.div_ceil(line_count.div_ceil(max_lines));
        let lines_per_tile = balanced_lines
            .next_multiple_of(MIN_ROW_LENGTH)
            .min(max_lines)
            .min(line_count);
        Ok(Self {
            tensors,
            outer_layouts: [x, out],
            line_count,
            line_strides: [x_stride, out_stride],
            lines_per_tile,
            block_axis_length: max_block_elements / lines_per_tile,
            is_row_wise,
        })
    }

    /// `load_dtype` is the element type that `kernel` reads.
    pub fn for_reduction(
        plan: &'a ReducePlan,
        kernel: &dyn ReduceKernel,
        load_dtype: DType,
    ) -> Result<Self> {
        let (_, inner_length, axis_stride) = remove_last_dim(&plan.reduced_layout)?;
        Self::new(
            [&plan.x, &plan.out],
            &plan.invariant_layouts,
            |line_count, stride| {
                let has_few_lines = line_count < MIN_ROW_LENGTH / 2 && inner_length > line_count;
                if plan.is_inner() {
                    // Shorter rows are faster transposed.
                    let min_row_length = match load_dtype.bytes() {
                        1 => MIN_ROW_LENGTH,
                        8 if !kernel.returns_index() => 4,
                        _ => MIN_ROW_LENGTH / 2,
                    };
                    let is_row_wise = inner_length >= min_row_length || has_few_lines;
                    let is_direct = is_row_wise && axis_stride == 1 && plan.x.dtype == load_dtype;
                    let max_block_elements = if is_direct {
                        MAX_BLOCK_ELEMENTS
                    } else {
                        2 * L1_BLOCK_ELEMENTS
                    };
                    return (
                        is_row_wise,
                        (max_block_elements / inner_length / 4 * 4).clamp(4, L1_BLOCK_ELEMENTS),
                        max_block_elements,
                    );
                }
                let is_packed = stride == 1 && axis_stride == line_count as i64;
                let is_row_wise = has_few_lines && (kernel.returns_index() || !is_packed);
                (
                    is_row_wise,
                    L1_BLOCK_ELEMENTS,
                    if is_row_wise {
                        L1_BLOCK_ELEMENTS
                    } else {
                        MAX_BLOCK_ELEMENTS
                    },
                )
            },
        )
    }

    pub fn for_scan(plan: &'a ScanPlan) -> Result<Self> {
        let inner_length = plan.length as usize;
        Self::new(
            [&plan.x, &plan.out],
            &plan.invariant_layouts,
            |line_count, _| {
                let has_few_lines = line_count < 3 && inner_length > line_count;
                if plan.is_inner() {
                    let is_long_axis = inner_length >= MIN_ROW_LENGTH
                        || inner_length >= 4 && plan.out.dtype.bytes() == 8;
                    return (
                        is_long_axis || has_few_lines,
                        (2 * L1_BLOCK_ELEMENTS / inner_length).clamp(1, L1_BLOCK_ELEMENTS),
                        MAX_BLOCK_ELEMENTS,
                    );
                }
                (
                    has_few_lines,
                    L1_BLOCK_ELEMENTS,
                    if line_count < 8 {
                        L1_BLOCK_ELEMENTS
                    } else {
                        MAX_BLOCK_ELEMENTS
                    },
                )
            },
        )
    }

    pub fn count_tiles(&self) -> usize {
        self.outer_layouts[0].elements() as usize * self.line_count.div_ceil(self.lines_per_tile)
    }

    pub fn get_tile(&self, index: usize) -> Result<LineTile> {
        let tiles_per_outer_index = self.line_count.div_ceil(self.lines_per_tile);
        let (outer_index, first_line, mut offsets) = (
            index / tiles_per_outer_index,
            index % tiles_per_outer_index * self.lines_per_tile,
            [0; 2],
        );
        for (operand_index, offset) in offsets.iter_mut().enumerate() {
            *offset = self.outer_layouts[operand_index].offset_at(outer_index as i64)?
                + first_line as i64 * self.line_strides[operand_index];
        }
        Ok(LineTile {
            offsets,
            line_count: self.lines_per_tile.min(self.line_count - first_line),
        })
    }

    /// The block of `count` elements of each line of `tile`, from `offset` at `axis_stride`, in `x` (`operand_index` 0)
    /// or `out` (1).
    pub fn make_block(
        &self,
        tile: &LineTile,
        operand_index: usize,
        offset: i64,
        count: usize,
        axis_stride: i64,
    ) -> Block {
        let (shape, strides) = (
            [count, tile.line_count],
            [axis_stride, self.line_strides[operand_index]],
        );
        let block = Block::from_tensor(
            self.tensors[operand_index],
            tile.offsets[operand_index] + offset,
            shape,
            strides,
        );
        if self.is_row_wise {
            block.transposed()
        } else {
            block
        }
    }

    /// Resets `states` and reduces into them the elements `axis_range` of each line of `tile`.
    ///
    /// # Safety
    /// `tile` and `line_layout` must address only readable elements of `x`.
    pub unsafe fn reduce_range(
        &self,
        (kernel, load_dtype): (&dyn ReduceKernel, DType),
        (tile, line_layout, axis_range): (&LineTile, &DynDescriptor, Range<usize>),
        states: &mut [u64],
        [buffer, scratch]: [&mut BlockBuffer; 2],
    ) -> Result<()> {
        let inner_length = line_layout
            .lengths()
            .last()
            .map_or(1, |&length| length as usize);
        let (axis_stride, mut axis_index) = (
            line_layout.strides().last().copied().unwrap_or(0),
            axis_range.start,
        );
        let is_small_block = self.is_row_wise
            && (tile.line_count < 4 || tile.line_count * inner_length < MIN_BLOCK_ELEMENTS);
        kernel.reset_states(states);
        let mut iteration = 0;
        while axis_index < axis_range.end && !kernel.can_short_circuit(states, tile.line_count) {
            interrupt::poll(iteration)?;
            iteration += 1;
            // If one inner segment per line makes too small a block, use a line's consecutive segments as the rows.
            let segments = match (line_layout.lengths(), line_layout.strides()) {
                (&[.., segment_count, _], &[.., stride, _])
                    if is_small_block && axis_index % inner_length == 0 =>
                {
                    let max_segments = (self.block_axis_length * self.lines_per_tile)
                        .min(axis_range.end - axis_index)
                        / inner_length;
                    Some((
                        max_segments.min(
                            segment_count as usize
                                - axis_index / inner_length % segment_count as usize,
                        ),
                        stride,
                    ))
                }
                _ => None,
            };
            if let Some((segment_count @ 2.., stride)) = segments {
                let (tile_offset, is_short_segment) = (
                    tile.offsets[0] + line_layout.offset_at(axis_index as i64)?,
                    inner_length < 2 * MIN_ROW_LENGTH,
                );
                for index in 0..tile.line_count {
                    let offset = tile_offset + index as i64 * self.line_strides[0];
                    let x = Block::from_tensor(
                        self.tensors[0],
                        offset,
                        [segment_count, inner_length],
                        [stride, axis_stride],
                    );
                    // SAFETY: the block lies in `x`, and `load` returns contiguous rows of `load_dtype`.
                    unsafe {
                        let x = x.load(load_dtype, is_short_segment, buffer, scratch);
                        kernel.accumulate_segments(
                            states,
                            index,
                            &if is_short_segment { x.flatten() } else { x },
                            axis_index,
                        );
                    }
                }
                axis_index += segment_count * inner_length;
                continue;
            }
            let count = self
                .block_axis_length
                .min(inner_length - axis_index % inner_length)
                .min(axis_range.end - axis_index);
            let x = self.make_block(
                tile,
                0,
                line_layout.offset_at(axis_index as i64)?,
                count,
                axis_stride,
            );
            // SAFETY: the block lies in `x`, and `load` returns contiguous rows of `load_dtype`.
            unsafe {
                kernel.accumulate(
                    states,
                    &x.load(load_dtype, false, buffer, scratch),
                    self.is_row_wise,
                    axis_index,
                )
            };
            axis_index += count;
        }
        Ok(())
    }
}
