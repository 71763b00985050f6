//! Static analysis of a chain: bounds, overlap, index width, vector length and linear strides.

use std::collections::HashSet;

use super::super::index::increment_index;
use super::super::math::gcd;
use super::super::{DescriptorError, Index, MAX_RANK};
use super::DynChain;
use super::step::Op;

/// Limits of the exhaustive overlap check: the chain's element count, and its base's span.
const MAX_EXHAUSTIVE_ELEMENTS: i64 = 1 << 16;
const MAX_EXHAUSTIVE_SPAN: i64 = 1 << 18;

impl DynChain {
    /// Checks that every valid index addresses a buffer of `capacity` elements, by checking the
    /// base.
    pub const fn check_inside(&self, capacity: i64) -> Result<(), DescriptorError> {
        self.base.check_inside(capacity)
    }

    /// Checks that no two valid indices have the same offset. A chain of injective transforms is
    /// accepted at any size. Any other is checked exhaustively up to 65,536 elements, and rejected
    /// above that. A chain with a gather requires
    /// [`check_no_overlap_with_table`](Self::check_no_overlap_with_table).
    pub const fn check_no_overlap(&self) -> Result<(), DescriptorError> {
        if self.elements() == 0 || (self.table_len == 0 && self.is_injective()) {
            return Ok(());
        }
        self.check_no_overlap_exhaustively(&[])
    }

    /// [`check_no_overlap`](Self::check_no_overlap) with a gather `table`.
    pub fn check_no_overlap_with_table(&self, table: &[i64]) -> Result<(), DescriptorError> {
        self.check_table(table)?;
        let mut end = self.table_len as usize;
        let mut gathers = self.steps[..self.step_count]
            .iter()
            .rev()
            .filter(|step| step.op == Op::Gather);
        let has_unique_entries = gathers.all(|step| {
            let entries = &table[step.b as usize..end];
            end = step.b as usize;
            let mut unique_entries = HashSet::with_capacity(entries.len());
            entries
                .iter()
                .all(|entry| !(0..step.a).contains(entry) || unique_entries.insert(entry))
        });
        if self.elements() == 0 || (has_unique_entries && self.is_injective()) {
            return Ok(());
        }
        self.check_no_overlap_exhaustively(table)
    }

    /// Checks that `table` has at least [`table_len`](Self::table_len) entries.
    pub const fn check_table(&self, table: &[i64]) -> Result<(), DescriptorError> {
        if (table.len() as i64) < self.table_len {
            return Err(DescriptorError::TableTooShort {
                given: table.len(),
                needed: self.table_len,
            });
        }
        Ok(())
    }

    const fn is_injective(&self) -> bool {
        self.injective && self.base.check_no_overlap().is_ok()
    }

    const fn check_no_overlap_exhaustively(&self, table: &[i64]) -> Result<(), DescriptorError> {
        const_try!(self.check_table(table));
        if self.elements() > MAX_EXHAUSTIVE_ELEMENTS
            || self.base.element_space_size() > MAX_EXHAUSTIVE_SPAN
        {
            return Err(DescriptorError::MayOverlap {
                elements: self.elements(),
            });
        }
        let mut visited = [0_u64; MAX_EXHAUSTIVE_SPAN as usize / 64];
        let mut index = Index::zeros(self.rank());
        loop {
            if let Some(offset) = self.locate_with_table(index.as_slice(), table) {
                let bit = (offset - self.base.lowest_offset()) as usize;
                if visited[bit / 64] >> (bit % 64) & 1 == 1 {
                    return Err(DescriptorError::Overlap { offset });
                }
                visited[bit / 64] |= 1 << (bit % 64);
            }
            if !increment_index(&mut index, self.lengths()) {
                return Ok(());
            }
        }
    }

    /// 32 if every offset and every length, hidden dimensions included, fits an `i32`; otherwise
    /// 64. Offsets are relative to the start of the buffer, whereas a strided layout's are relative
    /// to its lowest element.
    pub const fn index_bits(&self) -> u32 {
        let max_index = i32::MAX as i64;
        let fits = self.max_length <= max_index
            && self.table_len <= max_index
            && self.base.check_inside(max_index + 1).is_ok();
        if fits { 32 } else { 64 }
    }

    /// A length `v >= 1` such that each aligned group of `v` indices along `dim` is either entirely
    /// invalid, or contiguous in memory and starts at a multiple of `v`.
    pub const fn vector_length(&self, dim: usize) -> i64 {
        if dim >= self.rank() {
            return 1;
        }
        let mut vector_lengths = [1; MAX_RANK];
        const_for!(dim in 0, self.base.rank() => {
            vector_lengths[dim] = self.base.vector_length(dim);
        });
        const_for!(i in 0, self.step_count => {
            let step = self.steps[i];
            let (to, from) = (step.to as usize, step.from as usize);
            let (to_length, from_length) = match step.op {
                Op::Affine if step.a == 1 => (1, gcd(vector_lengths[to], step.b)),
                Op::Guard => (1, gcd(gcd(vector_lengths[to], step.a), step.b)),
                Op::Divide => (1, gcd(vector_lengths[from], step.a)),
                Op::Add => (gcd(vector_lengths[to], step.a), 1),
                Op::Xor => (
                    gcd(vector_lengths[to], step.b),
                    gcd(vector_lengths[from], 1 << step.shift),
                ),
                Op::Affine | Op::Gather => (1, 1),
            };
            vector_lengths[to] = to_length;
            vector_lengths[from] = from_length;
        });
        gcd(
            vector_lengths[self.slots[dim] as usize],
            self.lengths.values[dim],
        )
    }

    /// For each dimension, the constant stride by which incrementing a valid index changes its
    /// offset. `None` if the stride is not constant, or if the increment can reach padding.
    pub const fn linear_strides(&self) -> [Option<i64>; MAX_RANK] {
        let mut slot_strides = [None; MAX_RANK];
        const_for!(slot in 0, MAX_RANK => {
            slot_strides[slot] = Some(self.base.strides.values[slot]);
        });
        const_for!(i in 0, self.step_count => {
            let step = self.steps[i];
            let (to, from) = (step.to as usize, step.from as usize);
            // The product wraps only for a dimension of length 1, whose stride is unused.
            let scaled_stride = match slot_strides[to] {
                _ if step.a == 0 => Some(0),
                Some(stride) => Some(stride.wrapping_mul(step.a)),
                None => None,
            };
            (slot_strides[to], slot_strides[from]) = match step.op {
                Op::Affine => (scaled_stride, scaled_stride),
                Op::Add => (slot_strides[to], scaled_stride),
                Op::Divide => (Some(0), None),
                Op::Guard | Op::Xor | Op::Gather => (None, None),
            };
        });
        let mut strides = [None; MAX_RANK];
        const_for!(dim in 0, self.rank() => {
            strides[dim] = slot_strides[self.slots[dim] as usize];
        });
        strides
    }

    /// [`linear_strides`](Self::linear_strides) in the format of `hiptile_chain`: bit `dim` of the
    /// mask is set if dimension `dim` has a linear stride.
    pub(crate) fn linear_strides_and_mask(&self) -> ([i64; MAX_RANK], u16) {
        let strides = self.linear_strides();
        let mask = (0..)
            .zip(strides)
            .map(|(dim, stride)| u16::from(stride.is_some()) << dim)
            .sum();
        (strides.map(Option::unwrap_or_default), mask)
    }
}
