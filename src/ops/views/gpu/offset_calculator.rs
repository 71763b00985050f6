//! Maps linear item indices to tensor offsets, and tiles a dimension with fragments.

use super::get_element_bytes;
use crate::abi::{
    self, hiptile_divisor, hiptile_views_axis, hiptile_views_dim, hiptile_views_walk,
};
use crate::descriptor::{DynDescriptor, MagicDivisor, MagicDivisor64};
use crate::ops::views::plan::TensorRef;

/// A dimension's length, and its stride for each of the four offsets that a kernel computes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Dim {
    pub length: u64,
    pub strides: [i64; 4],
}

impl Dim {
    /// A dimension of length 1, for views that have no other.
    pub const UNIT: Self = Self {
        length: 1,
        strides: [0; 4],
    };

    /// Removes and returns `dims[0]` if it is shorter than `max_fragment_count` fragments, not a multiple of
    /// `fragment_length`, and shorter than `dims[1]`. Fragments then lie along `dims[1]`, and adjacent lanes
    /// take the removed dimension.
    pub fn remove_short_dim(
        dims: &mut Vec<Self>,
        fragment_length: u64,
        max_fragment_count: u64,
    ) -> Option<Self> {
        let [short, next, ..] = dims[..] else {
            return None;
        };
        let has_partial_fragment = short.length < max_fragment_count * fragment_length
            && !short.length.is_multiple_of(fragment_length);
        (has_partial_fragment && next.length > short.length).then(|| dims.remove(0))
    }

    /// The dimensions of `layouts`, which have equal lengths, innermost first and with strides in bytes.
    pub fn from_layouts<const N: usize>(
        layouts: &[DynDescriptor; N],
        element_bytes: [i64; N],
    ) -> Vec<Self> {
        let make_dim = |(dim, &length): (usize, &i64)| {
            let mut strides = [0; 4];
            for index in 0..N {
                strides[index] = layouts[index].strides()[dim] * element_bytes[index];
            }
            Self {
                length: length as u64,
                strides,
            }
        };
        layouts[0]
            .lengths()
            .iter()
            .enumerate()
            .rev()
            .map(make_dim)
            .collect()
    }
}

/// Returns 0 if every row of `tensor` starts at a multiple of `fragment_length` elements, and otherwise the
/// address mask that aligns a row's fragments. `strides` are the row strides in bytes.
pub(super) fn compute_align_mask(
    tensor: &TensorRef,
    strides: impl Iterator<Item = i64>,
    fragment_length: u64,
) -> u64 {
    let bits = strides.fold(tensor.origin, |bits, stride| bits | stride as u64);
    if bits.is_multiple_of(fragment_length * get_element_bytes(tensor) as u64) {
        0
    } else {
        fragment_length - 1
    }
}

pub(super) fn make_divisor(value: u64) -> hiptile_divisor {
    MagicDivisor::new(value as u32)
        .expect("the divisor is nonzero, since no plan is empty")
        .into()
}

/// Builds the `hiptile_views_walk` from which a kernel computes each item's offsets.
pub(super) struct OffsetCalculator {
    pub args: hiptile_views_walk,
    pub item_count: u128,
}

impl OffsetCalculator {
    /// Starts with rank 0: one item and one column.
    pub fn new() -> Self {
        let args = hiptile_views_walk {
            columns: 1,
            items: 1,
            is_narrow: 1,
            spacing: 1,
            ..Default::default()
        };
        Self {
            args,
            item_count: 1,
        }
    }

    /// Appends `dims`, innermost first.
    pub fn extend(&mut self, dims: &[Dim]) {
        dims.iter().for_each(|dim| self.push(*dim, 0));
    }

    fn push(&mut self, dim: Dim, column_step: u64) {
        if let Some(length) = MagicDivisor64::new(dim.length).filter(|_| dim.length > 1) {
            let [a, b, c, d] = dim.strides;
            let strides = [a, b, c, d, column_step as i64];
            self.args.dims[self.args.rank as usize] = hiptile_views_dim {
                length: length.into(),
                steps: strides,
            };
            self.args.rank += 1;
            self.item_count *= u128::from(dim.length);
            // A count that does not fit a u64 is rejected later, by `check_block_count`.
            self.args.items = self.item_count as u64;
            let is_low_rank = u32::from(self.args.rank) <= abi::HIPTILE_NARROW_RANK;
            self.args.is_narrow = (is_low_rank && self.item_count < 1 << 31).into();
        }
    }

    /// Appends the columns as two dimensions, the lanes of a tile and the tiles, with `middle_dims` between
    /// them. Returns the number of columns that the lanes cover in one iteration.
    pub fn push_columns(&mut self, tiling: ColumnTiling, middle_dims: &[Dim]) -> u64 {
        let ColumnTiling {
            column_count,
            fragment_length,
            iteration_count,
            ..
        } = tiling;
        let fragment_count = (column_count + tiling.align_mask).div_ceil(fragment_length);
        let tile_count = fragment_count.div_ceil(tiling.max_lanes * iteration_count);
        let mut lane_count = fragment_count.div_ceil(tile_count * iteration_count);
        if tile_count * iteration_count > 1 {
            // Each iteration then starts on a cache line if the first one does.
            lane_count = lane_count.next_multiple_of(8).min(tiling.max_lanes);
        }
        let (lane_step, element_spacing) = if tiling.is_contiguous {
            (fragment_length, 1)
        } else {
            (1, lane_count)
        };
        self.args.columns = column_count;
        self.args.spacing = element_spacing as u32;
        self.args.align_mask = tiling.align_mask as u32;
        let make_counter_dim = |length| Dim {
            length,
            ..Dim::UNIT
        };
        if tiling.is_contiguous && iteration_count == 1 && middle_dims.is_empty() {
            self.push(make_counter_dim(fragment_count), fragment_length);
        } else {
            self.push(make_counter_dim(lane_count), lane_step);
            self.extend(middle_dims);
            self.push(
                make_counter_dim(tile_count),
                lane_count * fragment_length * iteration_count,
            );
        }
        lane_count * fragment_length
    }

    /// The strides between columns and between a fragment's elements, for columns `stride` bytes apart.
    pub fn get_column_strides(&self, stride: i64) -> [i64; 2] {
        [stride, stride.wrapping_mul(self.args.spacing.into())]
    }
}

/// How fragments tile the column dimension.
#[derive(Clone, Copy)]
pub(super) struct ColumnTiling {
    pub column_count: u64,
    /// Elements per fragment.
    pub fragment_length: u64,
    /// Whether a fragment's elements are adjacent (blocked). If not, the lanes' fragments interleave (striped).
    pub is_contiguous: bool,
    pub align_mask: u64,
    /// The maximum number of lanes per tile.
    pub max_lanes: u64,
    pub iteration_count: u64,
}

/// How a reduction or scan is partitioned. A workgroup processes one slice of the axis for a group of items.
#[derive(Debug, Clone, Copy)]
pub(super) struct BlockPartition {
    /// A power of 2 unless `is_inner`.
    pub items_per_block: u64,
    /// The threads that share one item's slice; a power of 2.
    pub axis_threads: u64,
    pub slice_length: u64,
    pub slice_count: u64,
    /// Whether the threads that share a slice have consecutive indices.
    pub is_inner: bool,
    pub is_fragment_along_axis: bool,
}

impl BlockPartition {
    /// Returns the kernel argument for an axis of `length` elements, and the workgroup count.
    pub fn make_axis_args(
        &self,
        length: u64,
        calculator: &OffsetCalculator,
    ) -> crate::Result<(hiptile_views_axis, u32)> {
        let group_count = calculator.item_count.div_ceil(self.items_per_block.into());
        let block_count = super::check_block_count(group_count * u128::from(self.slice_count))?;
        let axis = hiptile_views_axis {
            length,
            groups: make_divisor(group_count as u64),
            slice_length: self.slice_length as u32,
            members: self.items_per_block as u32,
            place_bits: self.axis_threads.ilog2(),
            place_shift: if self.is_inner {
                0
            } else {
                self.items_per_block.ilog2()
            },
            has_runs: self.is_fragment_along_axis.into(),
        };
        Ok((axis, block_count))
    }
}
