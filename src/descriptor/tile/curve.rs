//! The traversal order of a tile.

use super::super::DescriptorError;
use super::super::validation::{check_distinct_dims, count_elements, count_tiles};

/// Traverses a tile one access at a time: ck_tile's `space_filling_curve`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpaceFillingCurve<const R: usize> {
    access_lengths: [i64; R],
    order: [usize; R],
    scalars_per_access: [i64; R],
    access_count: i64,
    snake: bool,
}

impl<const R: usize> SpaceFillingCurve<R> {
    /// Traverses `lengths` in blocks of `scalars_per_access`. `order` lists the dimensions, outermost
    /// first.
    pub const fn new(
        lengths: [i64; R],
        order: [usize; R],
        scalars_per_access: [i64; R],
    ) -> Result<Self, DescriptorError> {
        const_try!(count_elements(&lengths));
        let access_lengths = const_try!(count_tiles(&lengths, &scalars_per_access)).to_array();
        const_try!(check_distinct_dims(&order, R));
        Ok(Self {
            access_lengths,
            order,
            scalars_per_access,
            access_count: const_try!(count_elements(&access_lengths)),
            snake: false,
        })
    }

    /// The snake curve: it reverses direction at each boundary, so that every step is along one
    /// dimension.
    pub const fn snake(&self) -> Self {
        Self {
            snake: true,
            ..*self
        }
    }

    /// The number of accesses.
    pub const fn access_count(&self) -> i64 {
        self.access_count
    }

    /// The index of the first element of `access`, or `None` if `access` is out of range.
    pub const fn index(&self, access: i64) -> Option<[i64; R]> {
        if access < 0 || access >= self.access_count {
            return None;
        }
        let (mut index, mut outer_index) = ([0; R], access);
        const_for!(reverse_dim in 0, R => {
            let dim = self.order[R - 1 - reverse_dim];
            let block = outer_index % self.access_lengths[dim];
            outer_index /= self.access_lengths[dim];
            let is_reversed = self.snake && outer_index % 2 == 1;
            let block = if is_reversed { self.access_lengths[dim] - 1 - block } else { block };
            index[dim] = block * self.scalars_per_access[dim];
        });
        Some(index)
    }

    /// `index(to) - index(from)`, or `None` if either access is out of range.
    pub const fn step(&self, from: i64, to: i64) -> Option<[i64; R]> {
        let (Some(start), Some(mut step)) = (self.index(from), self.index(to)) else {
            return None;
        };
        const_for!(dim in 0, R => { step[dim] -= start[dim] });
        Some(step)
    }

    /// The index of the first element of every access, in traversal order.
    pub fn indices(&self) -> impl Iterator<Item = [i64; R]> {
        (0..self.access_count).filter_map(|access| self.index(access))
    }
}
