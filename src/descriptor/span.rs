//! Queries derived from a layout's span: bounds, byte size, SRD range and index width.

use super::index::increment_index;
use super::{DescriptorError, DynDescriptor, Index, SrdRange};

impl DynDescriptor {
    /// Checks that every offset is in `0..capacity`. An empty layout is accepted at any offset.
    #[inline]
    pub const fn check_inside(&self, capacity: i64) -> Result<(), DescriptorError> {
        if self.is_empty() {
            return Ok(());
        }
        let lowest = self.lowest_offset();
        let highest = lowest + (self.element_space_size() - 1);
        if lowest < 0 || highest >= capacity {
            return Err(DescriptorError::BufferOutOfBounds {
                lowest,
                highest,
                capacity,
            });
        }
        Ok(())
    }

    /// The span in bytes.
    #[inline]
    pub const fn byte_span(&self, element_bytes: usize) -> Result<i64, DescriptorError> {
        let span = self.element_space_size();
        let bytes = span as i128 * element_bytes as i128;
        if bytes > i64::MAX as i128 {
            return Err(DescriptorError::ByteSpanOverflow {
                span,
                element_bytes,
            });
        }
        Ok(bytes as i64)
    }

    /// The range of one SRD based at the lowest element, clamped to 32 bits.
    pub const fn srd_range(&self, element_bytes: usize) -> SrdRange {
        SrdRange::new((self.element_space_size() as u64).saturating_mul(element_bytes as u64))
    }

    /// 32 if every offset, relative to the lowest element, fits an `i32`; otherwise 64.
    pub const fn index_bits(&self) -> u32 {
        if self.element_space_size() - 1 <= i32::MAX as i64 {
            32
        } else {
            64
        }
    }

    /// The first index in row-major order whose offset, relative to the lowest element, overflows
    /// an `i32`.
    pub const fn first_index_past_i32(&self) -> Option<Index> {
        self.find_first_index_past(i32::MAX as i64)
    }

    /// The first index in row-major order whose offset, relative to the lowest element, exceeds
    /// `limit`.
    pub const fn find_first_index_past(&self, limit: i64) -> Option<Index> {
        // The maximum relative offset over all indices that begin with `index[..dim]`.
        let mut max_offset = self.element_space_size() - 1;
        if self.is_empty() || max_offset <= limit {
            return None;
        }
        let mut index = Index::zeros(self.rank());
        const_for!(dim in 0, self.rank() => {
            let (length, stride) = (self.lengths()[dim], self.strides()[dim]);
            if stride > 0 {
                max_offset -= (length - 1) * stride;
                if max_offset <= limit {
                    index.values[dim] = (limit - max_offset) / stride + 1;
                    max_offset += index.values[dim] * stride;
                }
            }
        });
        Some(index)
    }

    /// Every element's offset, in row-major order.
    pub fn offsets(&self) -> Offsets {
        Offsets {
            layout: *self,
            index: Index::zeros(self.rank()),
            remaining_count: self.elements() as usize,
        }
    }
}

/// The iterator of [`DynDescriptor::offsets`].
#[derive(Clone, Debug)]
pub struct Offsets {
    layout: DynDescriptor,
    index: Index,
    remaining_count: usize,
}

impl Iterator for Offsets {
    type Item = i64;

    #[inline]
    fn next(&mut self) -> Option<i64> {
        self.remaining_count = self.remaining_count.checked_sub(1)?;
        let offset = self.layout.compute_offset(&self.index);
        increment_index(&mut self.index, self.layout.lengths());
        Some(offset)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining_count, Some(self.remaining_count))
    }
}

impl ExactSizeIterator for Offsets {}
