//! ck_tile's coordinate transforms. Each is specified as a map from an upper to a lower index.

use super::super::math::{max, min};
use super::super::validation::{
    check_dim, check_distinct_dims, check_positive, check_rank_matches, count_elements,
};
use super::super::{DescriptorError, DynDescriptor, Index, MAX_RANK};
use super::DynChain;
use super::step::{Op, Step};

/// The XOR swizzle that distributes a column of an LDS tile over the banks:
/// `column ^= (row / rows_per_phase % phases) * vector`. All three fields are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Swizzle {
    /// The number of consecutive elements that remain contiguous.
    pub vector: i64,
    /// The number of consecutive rows that share one permutation.
    pub rows_per_phase: i64,
    /// The number of different permutations.
    pub phases: i64,
}

impl DynChain {
    /// Reorders the dimensions: upper dimension `i` is lower dimension `order[i]`.
    pub const fn permute(&self, order: &[usize]) -> Result<Self, DescriptorError> {
        const_try!(check_rank_matches(order.len(), self.rank()));
        const_try!(check_distinct_dims(order, self.rank()));
        let mut chain = *self;
        const_for!(dim in 0, order.len() => {
            chain.lengths.values[dim] = self.lengths.values[order[dim]];
            chain.slots[dim] = self.slots[order[dim]];
        });
        Ok(chain)
    }

    /// Pads `dim` with `left` invalid indices at its start and `right` at its end.
    pub const fn pad(&self, dim: usize, left: i64, right: i64) -> Result<Self, DescriptorError> {
        let length = const_try!(self.get_length(dim));
        let padded_length = length as i128 + left as i128 + right as i128;
        if left < 0 || right < 0 || padded_length > i64::MAX as i128 {
            return Err(DescriptorError::BadPad {
                dim,
                length,
                left,
                right,
            });
        }
        if left == 0 && right == 0 {
            return Ok(*self);
        }
        self.push_unary_transform(dim, padded_length as i64, Op::Guard, length, -left)
    }

    /// `lower = upper + shift` along `dim`, whose length is unchanged. An index is invalid if
    /// `lower` is out of bounds.
    pub const fn offset(&self, dim: usize, shift: i64) -> Result<Self, DescriptorError> {
        let length = const_try!(self.get_length(dim));
        self.push_unary_transform(
            dim,
            length,
            Op::Guard,
            length,
            max(-length, min(shift, length)),
        )
    }

    /// Restricts `dim` to `start..end`.
    pub const fn slice(&self, dim: usize, start: i64, end: i64) -> Result<Self, DescriptorError> {
        let length = const_try!(self.get_length(dim));
        if start < 0 || start > end || end > length {
            return Err(DescriptorError::BadSlice {
                start,
                end,
                dim,
                length,
            });
        }
        self.push_unary_transform(dim, end - start, Op::Affine, 1, start)
    }

    /// Fixes `dim` at `index` and removes it.
    pub const fn freeze(&self, dim: usize, index: i64) -> Result<Self, DescriptorError> {
        let length = const_try!(self.get_length(dim));
        if index < 0 || index >= length {
            return Err(DescriptorError::IndexOutOfRange { index, dim, length });
        }
        const_try!(self.push_unary_transform(dim, 1, Op::Affine, 0, index)).replace_dims(
            dim,
            1,
            &[],
        )
    }

    /// Inserts a broadcast dimension of `length` at `dim`. Its index does not affect the offset.
    pub const fn replicate(&self, dim: usize, length: i64) -> Result<Self, DescriptorError> {
        const_try!(check_dim(dim, self.rank() + 1));
        let mut chain = const_try!(self.replace_dims(dim, 0, &[length]));
        chain.injective &= length <= 1;
        Ok(chain)
    }

    /// Replaces `dim` with dimensions of `lengths`: `lower = Σ upper[i] * coefficients[i]`. `lower`
    /// must always be in bounds, and `coefficients` must be non-negative.
    pub const fn embed(
        &self,
        dim: usize,
        lengths: &[i64],
        coefficients: &[i64],
    ) -> Result<Self, DescriptorError> {
        let length = const_try!(self.get_length(dim));
        let embedding = const_try!(DynDescriptor::strided(lengths, coefficients));
        // The part with the minimum coefficient reuses the slot, to preserve its vector length.
        let mut innermost_part = 0;
        const_for!(part in 0, lengths.len() => {
            if coefficients[part] < 0 {
                let stride = coefficients[part];
                return Err(DescriptorError::NegativeStride { dim: part, stride });
            }
            if lengths[innermost_part] == 1
                || (lengths[part] > 1 && coefficients[part] <= coefficients[innermost_part])
            {
                innermost_part = part;
            }
        });
        if embedding.element_space_size() > length {
            return Err(DescriptorError::BadEmbed {
                dim,
                length,
                highest: embedding.element_space_size() - 1,
            });
        }
        if lengths.is_empty() {
            return self.freeze(dim, 0);
        }
        let mut chain = const_try!(self.replace_dims(dim, 1, lengths));
        let to = self.slots[dim];
        chain.slots.swap(dim, dim + innermost_part);
        const_for!(part in 0, lengths.len() => {
            if part != innermost_part && lengths[part] > 1 {
                let from = chain.slots[dim + part];
                let step = Step { from, ..Step::new_unary(Op::Add, to, coefficients[part], 0) };
                const_try!(chain.push_step(step));
            }
        });
        if coefficients[innermost_part] != 1 {
            const_try!(chain.push_step(Step::new_unary(
                Op::Affine,
                to,
                coefficients[innermost_part],
                0
            )));
        }
        chain.injective &= embedding.check_no_overlap().is_ok();
        Ok(chain)
    }

    /// Splits `dim` into dimensions of lengths `parts`, in row-major order. The product of `parts`
    /// must equal the length of `dim`.
    pub const fn unmerge(&self, dim: usize, parts: &[i64]) -> Result<Self, DescriptorError> {
        let (length, packed) = (
            const_try!(self.get_length(dim)),
            const_try!(DynDescriptor::packed(parts)),
        );
        if packed.elements() != length {
            return Err(DescriptorError::BadSplit {
                dim,
                length,
                product: packed.elements(),
            });
        }
        self.embed(dim, parts, packed.strides())
    }

    /// Merges `dims`, which need not be adjacent, in row-major order. The merged dimension is
    /// inserted at the minimum of `dims`.
    pub const fn merge(&self, dims: &[usize]) -> Result<Self, DescriptorError> {
        const_try!(check_distinct_dims(dims, self.rank()));
        if dims.is_empty() {
            return Err(DescriptorError::EmptyMerge {});
        }
        let (mut first_dim, mut is_merged) = (dims[0], [false; MAX_RANK]);
        let mut lengths = Index::zeros(dims.len());
        const_for!(i in 0, dims.len() => {
            first_dim = if dims[i] < first_dim { dims[i] } else { first_dim };
            is_merged[dims[i]] = true;
            lengths.values[i] = self.lengths.values[dims[i]];
        });
        // Order `dims` innermost first, so that the merged dimension reuses the innermost slot.
        let (mut order, mut next_dim) = ([0, 1, 2, 3, 4, 5, 6, 7], first_dim + dims.len());
        const_for!(i in 0, dims.len() => { order[first_dim + i] = dims[dims.len() - 1 - i] });
        const_for!(dim in first_dim, self.rank() => {
            if !is_merged[dim] {
                order[next_dim] = dim;
                next_dim += 1;
            }
        });
        let mut chain = const_try!(self.permute(order.split_at(self.rank()).0));
        const_for!(i in 1, dims.len() => {
            let (outer, inner) = (self.slots[dims[i - 1]], self.slots[dims[i]]);
            const_try!(chain.push_step(Step::new_divide(outer, inner, lengths.values[i])));
        });
        chain.replace_dims(
            first_dim,
            dims.len(),
            &[const_try!(count_elements(lengths.as_slice()))],
        )
    }

    /// `lower = upper % modulus`, for `length` upper indices: a ring buffer.
    pub const fn modulo(
        &self,
        dim: usize,
        modulus: i64,
        length: i64,
    ) -> Result<Self, DescriptorError> {
        let lower_length = const_try!(self.get_length(dim));
        if modulus <= 0 || modulus > lower_length {
            return Err(DescriptorError::BadModulus {
                modulus,
                dim,
                length: lower_length,
            });
        }
        let mut chain = const_try!(self.replace_dims(dim, 1, &[length]));
        const_try!(chain.push_step(Step::new_divide(self.slots[dim], self.slots[dim], modulus)));
        chain.injective &= length <= modulus;
        Ok(chain)
    }

    /// `column ^= row % column_count`. Fails if the result can be out of bounds.
    pub const fn xor(&self, row: usize, column: usize) -> Result<Self, DescriptorError> {
        let row_period = min(
            const_try!(self.get_length(row)),
            const_try!(self.get_length(column)),
        );
        let phases = (row_period as u64).next_power_of_two() as i64;
        self.swizzle(
            row,
            column,
            Swizzle {
                vector: 1,
                rows_per_phase: 1,
                phases,
            },
        )
    }

    /// An [`xor`](Self::xor) of whole vectors.
    pub const fn swizzle(
        &self,
        row: usize,
        column: usize,
        swizzle: Swizzle,
    ) -> Result<Self, DescriptorError> {
        const_try!(check_distinct_dims(&[row, column], self.rank()));
        let Swizzle {
            vector,
            rows_per_phase,
            phases,
        } = swizzle;
        const_for!(i in 0, 3 => {
            let value = [vector, rows_per_phase, phases][i];
            const_try!(check_positive(value));
            if value.count_ones() != 1 {
                return Err(DescriptorError::NotPowerOfTwo { value });
            }
        });
        let (length, group) = (self.lengths.values[column], vector.saturating_mul(phases));
        if length % vector != 0 || length / vector % phases != 0 {
            return Err(DescriptorError::XorOutOfBounds {
                group,
                dim: column,
                length,
            });
        }
        let (from, shift) = (self.slots[row], rows_per_phase.ilog2() as u8);
        let mut chain = *self;
        const_try!(chain.push_step(Step {
            from,
            shift,
            ..Step::new_unary(Op::Xor, self.slots[column], phases - 1, vector)
        }));
        Ok(chain)
    }

    /// `lower = table[upper]`, for `length` upper indices. The table is passed at evaluation, so it
    /// can be in device memory. An entry that is out of bounds for `dim` makes the index invalid,
    /// and is never used as an address.
    pub const fn gather(&self, dim: usize, length: i64) -> Result<Self, DescriptorError> {
        let mut chain = const_try!(self.push_unary_transform(
            dim,
            length,
            Op::Gather,
            const_try!(self.get_length(dim)),
            self.table_len
        ));
        chain.table_len = self.table_len.saturating_add(length);
        Ok(chain)
    }

    const fn get_length(&self, dim: usize) -> Result<i64, DescriptorError> {
        const_try!(check_dim(dim, self.rank()));
        Ok(self.lengths.values[dim])
    }

    /// Adds a single-step transform of `dim`, whose upper length is `length`.
    const fn push_unary_transform(
        &self,
        dim: usize,
        length: i64,
        op: Op,
        a: i64,
        b: i64,
    ) -> Result<Self, DescriptorError> {
        let mut chain = const_try!(self.replace_dims(dim, 1, &[length]));
        const_try!(chain.push_step(Step::new_unary(op, self.slots[dim], a, b)));
        Ok(chain)
    }
}
