//! View operations that map a strided layout to a strided layout.

use super::validation::{check_dim, check_distinct_dims, check_rank_matches, count_elements};
use super::{DescriptorError, DynDescriptor, Index};

impl DynDescriptor {
    /// Restricts `dim` to `start..end`. An empty result keeps the current offset.
    pub const fn slice(&self, dim: usize, start: i64, end: i64) -> Result<Self, DescriptorError> {
        const_try!(check_dim(dim, self.rank()));
        let length = self.lengths.values[dim];
        if start < 0 || start > end || end > length {
            return Err(DescriptorError::BadSlice {
                start,
                end,
                dim,
                length,
            });
        }
        let mut lengths = self.lengths;
        lengths.values[dim] = end - start;
        let offset = if start == end {
            self.offset()
        } else {
            self.compute_offset_along(dim, start)
        };
        Self::from_parts(lengths, self.strides, offset)
    }

    /// Fixes `dim` at `index` and removes it.
    pub const fn select(&self, dim: usize, index: i64) -> Result<Self, DescriptorError> {
        const_try!(check_dim(dim, self.rank()));
        let length = self.lengths.values[dim];
        if index < 0 || index >= length {
            return Err(DescriptorError::IndexOutOfRange { index, dim, length });
        }
        self.replace_dims(dim, 1, &[], &[], self.compute_offset_along(dim, index))
    }

    /// Inserts a dimension of length 1 at `dim`, like `torch.unsqueeze`.
    pub const fn insert(&self, dim: usize) -> Result<Self, DescriptorError> {
        const_try!(check_dim(dim, self.rank() + 1));
        self.replace_dims(dim, 0, &[1], &[0], self.offset())
    }

    /// Selects every `step`-th index of `dim`, like `[::step]`. A negative `step` starts at the
    /// last index.
    pub const fn step(&self, dim: usize, step: i64) -> Result<Self, DescriptorError> {
        const_try!(check_dim(dim, self.rank()));
        if step == 0 {
            return Err(DescriptorError::ZeroStep { dim });
        }
        let length = self.lengths.values[dim];
        let new_length = (length as u64).div_ceil(step.unsigned_abs()) as i64;
        // The product saturates only if `new_length <= 1`, in which case the stride is unused.
        let stride = self.strides.values[dim].saturating_mul(step);
        let first_index = if step < 0 { length - 1 } else { 0 };
        self.replace_dims(
            dim,
            1,
            &[new_length],
            &[stride],
            self.compute_offset_along(dim, first_index),
        )
    }

    /// Reorders the dimensions: the new dimension `i` is the old dimension `order[i]`.
    pub const fn permute(&self, order: &[usize]) -> Result<Self, DescriptorError> {
        const_try!(check_rank_matches(order.len(), self.rank()));
        const_try!(check_distinct_dims(order, self.rank()));
        let (mut lengths, mut strides) = (self.lengths, self.strides);
        const_for!(dim in 0, order.len() => {
            lengths.values[dim] = self.lengths.values[order[dim]];
            strides.values[dim] = self.strides.values[order[dim]];
        });
        Self::from_parts(lengths, strides, self.offset())
    }

    /// Broadcasts to `lengths` by NumPy's rule: dimensions are aligned from the last, and new or
    /// expanded dimensions have stride 0.
    pub const fn broadcast(&self, lengths: &[i64]) -> Result<Self, DescriptorError> {
        let target_lengths = const_try!(Index::new(lengths));
        let Some(added_rank) = lengths.len().checked_sub(self.rank()) else {
            return Err(DescriptorError::BroadcastToLowerRank {
                rank: self.rank(),
                target: lengths.len(),
            });
        };
        let mut strides = Index::zeros(lengths.len());
        const_for!(dim in 0, self.rank() => {
            let (length, target) = (self.lengths.values[dim], lengths[added_rank + dim]);
            if length == target {
                strides.values[added_rank + dim] = self.strides.values[dim];
            } else if length != 1 {
                return Err(DescriptorError::BadBroadcast { dim, length, target });
            }
        });
        Self::from_parts(target_lengths, strides, self.offset())
    }

    /// Splits `dim` into dimensions of lengths `parts`, in row-major order. The product of `parts`
    /// must equal the length of `dim`.
    pub const fn split(&self, dim: usize, parts: &[i64]) -> Result<Self, DescriptorError> {
        const_try!(check_dim(dim, self.rank()));
        let (length, product) = (self.lengths.values[dim], const_try!(count_elements(parts)));
        if product != length {
            return Err(DescriptorError::BadSplit {
                dim,
                length,
                product,
            });
        }
        let mut strides = const_try!(Self::packed(parts)).strides;
        const_for!(part in 0, parts.len() => {
            // The product saturates only where the stride is not used.
            strides.values[part] = strides.values[part].saturating_mul(self.strides.values[dim]);
        });
        self.replace_dims(dim, 1, parts, strides.as_slice(), self.offset())
    }

    /// Merges `count` dimensions, starting at `first_dim`. Fails unless a single stride addresses
    /// the result.
    pub const fn merge(&self, first_dim: usize, count: usize) -> Result<Self, DescriptorError> {
        if count == 0 {
            return Err(DescriptorError::EmptyMerge {});
        }
        let last_dim = first_dim.saturating_add(count - 1);
        const_try!(check_dim(last_dim, self.rank()));
        let merged_length = const_try!(count_elements(
            self.lengths()
                .split_at(last_dim + 1)
                .0
                .split_at(first_dim)
                .1
        ));
        let (mut inner_length, mut inner_stride) = (1, self.strides.values[last_dim]);
        const_for!(reverse_dim in 0, if self.is_empty() { 0 } else { count } => {
            let dim = last_dim - reverse_dim;
            let (length, stride) = (self.lengths.values[dim], self.strides.values[dim]);
            if length == 1 {
                continue;
            }
            if inner_length == 1 {
                inner_stride = stride;
            } else if stride as i128 != inner_length as i128 * inner_stride as i128 {
                return Err(DescriptorError::NotMergeable {
                    dim, stride, inner_length, inner_stride,
                });
            }
            inner_length *= length;
        });
        self.replace_dims(
            first_dim,
            count,
            &[merged_length],
            &[inner_stride],
            self.offset(),
        )
    }

    /// Computes the offset of `index` along `dim`, with all other indices 0. An empty layout's
    /// strides are unchecked, so its offset is returned unchanged.
    const fn compute_offset_along(&self, dim: usize, index: i64) -> i64 {
        if self.is_empty() {
            self.offset()
        } else {
            self.offset() + index * self.strides.values[dim]
        }
    }

    const fn replace_dims(
        &self,
        first_dim: usize,
        removed_count: usize,
        lengths: &[i64],
        strides: &[i64],
        offset: i64,
    ) -> Result<Self, DescriptorError> {
        let lengths = const_try!(self.lengths.splice(first_dim, removed_count, lengths));
        Self::from_parts(
            lengths,
            const_try!(self.strides.splice(first_dim, removed_count, strides)),
            offset,
        )
    }
}
