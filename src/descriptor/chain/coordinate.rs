//! A tensor coordinate: an index with its cached offset.

use super::super::MAX_RANK;
use super::Chain;

/// An index into a [`Chain`], which may be invalid, and its offset. A move along dimensions that
/// have [linear strides](super::DynChain::linear_strides) adds to the offset; any other move
/// re-evaluates the chain.
#[derive(Clone, Copy, Debug)]
pub struct Coordinate<'a, const R: usize> {
    chain: &'a Chain<R>,
    table: &'a [i64],
    linear_strides: [Option<i64>; MAX_RANK],
    index: [i64; R],
    offset: Option<i64>,
}

impl<'a, const R: usize> Coordinate<'a, R> {
    /// The coordinate at `index`. `table` is the gather table, or `&[]` if `chain` has no gather.
    pub const fn new(chain: &'a Chain<R>, table: &'a [i64], index: [i64; R]) -> Self {
        let linear_strides = chain.as_dyn().linear_strides();
        Self {
            chain,
            table,
            linear_strides,
            index,
            offset: chain.locate_with_table(index, table),
        }
    }

    /// The upper index: the chain's input.
    pub const fn index(&self) -> [i64; R] {
        self.index
    }

    /// The offset, or `None` while the coordinate is invalid.
    pub const fn offset(&self) -> Option<i64> {
        self.offset
    }

    /// Adds `step` to the index. An out-of-bounds index is allowed, and a later move can make it
    /// valid again.
    #[inline]
    pub const fn move_by(&mut self, step: [i64; R]) {
        let mut new_offset = self.offset;
        const_for!(dim in 0, R => {
            if step[dim] == 0 {
                continue;
            }
            self.index[dim] = self.index[dim].saturating_add(step[dim]);
            let in_bounds = (self.index[dim] as u64) < self.chain.lengths()[dim] as u64;
            new_offset = match (new_offset, self.linear_strides[dim]) {
                (Some(offset), Some(stride)) if in_bounds => {
                    Some(offset.wrapping_add(step[dim].wrapping_mul(stride)))
                }
                _ => None,
            };
        });
        self.offset = if new_offset.is_some() {
            new_offset
        } else {
            self.chain.locate_with_table(self.index, self.table)
        };
    }
}
