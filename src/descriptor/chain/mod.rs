//! Chains of transforms over a strided layout.
//!
//! Each transform maps every valid upper index to a lower index within the lower lengths, which is
//! checked when the transform is added. By induction, every valid index addresses an element of the
//! base.

mod coordinate;
mod proofs;
mod ranked;
pub(crate) mod step;
mod transforms;

pub use coordinate::Coordinate;
pub use ranked::Chain;
pub use transforms::Swizzle;

use super::math::max;
use super::validation::{check_same_lengths, count_elements};
use super::{DescriptorError, DynDescriptor, Index, MAX_RANK};
use step::{MAX_STEPS, Op, Slots, Step};

/// A strided base layout and a chain of transforms, with a run-time rank. It corresponds to
/// ck_tile's `tensor_descriptor` and, through [`lower_index`](Self::lower_index), to its
/// `tensor_adaptor`.
///
/// A transform's arguments identify the dimensions that it replaces; the others pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DynChain {
    base: DynDescriptor,
    lengths: Index,
    /// The index in `Slots` of each upper dimension, followed by the indices of the unused slots.
    pub(crate) slots: [u8; MAX_RANK],
    /// In order of addition, starting at the base. They are evaluated in reverse order.
    pub(crate) steps: [Step; MAX_STEPS],
    pub(crate) step_count: usize,
    table_len: i64,
    /// The maximum length of any dimension, hidden dimensions included.
    max_length: i64,
    /// Whether every transform other than a gather is injective.
    injective: bool,
}

impl DynChain {
    /// The identity chain over `base`.
    pub const fn new(base: DynDescriptor) -> Self {
        let mut max_length = 0;
        const_for!(dim in 0, base.rank() => { max_length = max(max_length, base.lengths()[dim]) });
        Self {
            base,
            lengths: base.lengths,
            slots: [0, 1, 2, 3, 4, 5, 6, 7],
            steps: [Step::UNUSED; MAX_STEPS],
            step_count: 0,
            table_len: 0,
            max_length,
            injective: true,
        }
    }

    /// An identity chain over `lengths`, whose transforms [`then`](Self::then) can append to
    /// another chain. Its offsets are row-major linear indices.
    pub const fn adaptor(lengths: &[i64]) -> Result<Self, DescriptorError> {
        Ok(Self::new(const_try!(DynDescriptor::packed(lengths))))
    }

    /// Applies the transforms of `adaptor`, whose base must have this chain's lengths.
    ///
    /// Law: `a.then(b).locate(i) == a.locate(b.lower_index(i))`.
    pub const fn then(&self, adaptor: &Self) -> Result<Self, DescriptorError> {
        const_try!(check_same_lengths(self.lengths(), adaptor.base.lengths()));
        let mut chain = *self;
        const_for!(i in 0, adaptor.step_count => {
            let mut step = adaptor.steps[i];
            step.to = self.slots[step.to as usize];
            step.from = self.slots[step.from as usize];
            if matches!(step.op, Op::Gather) {
                step.b = step.b.saturating_add(self.table_len);
            }
            const_try!(chain.push_step(step));
        });
        const_for!(dim in 0, MAX_RANK => {
            chain.slots[dim] = self.slots[adaptor.slots[dim] as usize];
        });
        chain.lengths = adaptor.lengths;
        chain.table_len = self.table_len.saturating_add(adaptor.table_len);
        chain.max_length = max(self.max_length, adaptor.max_length);
        chain.injective &= adaptor.injective;
        Ok(chain)
    }

    /// The strided layout to which the transforms are applied.
    pub const fn base(&self) -> &DynDescriptor {
        &self.base
    }

    /// The number of upper dimensions.
    #[inline]
    pub const fn rank(&self) -> usize {
        self.lengths().len()
    }

    /// The length of each upper dimension.
    #[inline]
    pub const fn lengths(&self) -> &[i64] {
        self.lengths.as_slice()
    }

    /// The number of upper indices, padding included.
    pub const fn elements(&self) -> i64 {
        super::must(count_elements(self.lengths()))
    }

    /// The required length of the gather table. Each gather reads its own contiguous range, in the
    /// order in which the gathers were added.
    pub const fn table_len(&self) -> i64 {
        self.table_len
    }

    /// The offset of `index`, or `None` if `index` is padding or out of bounds. A chain with a
    /// gather requires [`locate_with_table`](Self::locate_with_table).
    #[inline(always)]
    pub const fn locate(&self, index: &[i64]) -> Option<i64> {
        self.locate_with_table(index, &[])
    }

    /// [`locate`](Self::locate) with a gather `table`. `index` is invalid if its table entry is
    /// missing or out of bounds for the gathered dimension.
    #[inline(always)]
    pub const fn locate_with_table(&self, index: &[i64], table: &[i64]) -> Option<i64> {
        let Some(slots) = self.evaluate_steps(index, table) else {
            return None;
        };
        let mut offset = self.base.offset();
        // Strides past the base's rank are 0.
        const_for!(dim in 0, MAX_RANK => {
            offset = offset.wrapping_add(slots[dim].wrapping_mul(self.base.strides.values[dim]));
        });
        Some(offset)
    }

    /// The index into the base for the upper `index`, or `None` if `index` is invalid.
    pub const fn lower_index(&self, index: &[i64], table: &[i64]) -> Option<Index> {
        let Some(slots) = self.evaluate_steps(index, table) else {
            return None;
        };
        let mut lower = Index::zeros(self.base.rank());
        const_for!(dim in 0, self.base.rank() => { lower.values[dim] = slots[dim] });
        Some(lower)
    }

    #[inline(always)]
    const fn evaluate_steps(&self, index: &[i64], table: &[i64]) -> Option<Slots> {
        if index.len() != self.rank() {
            return None;
        }
        let mut slots = [0; MAX_RANK];
        let mut in_bounds = true;
        const_for!(dim in 0, index.len() => {
            in_bounds &= (index[dim] as u64) < self.lengths.values[dim] as u64;
            slots[self.slots[dim] as usize] = index[dim];
        });
        if !in_bounds {
            return None;
        }
        // Manually unrolled, so that the optimiser constant-folds a `const` chain of any length.
        macro_rules! apply_steps {
            ($($i:literal)*) => {
                const { assert!([$($i),*].len() == MAX_STEPS) };
                $(if $i < self.step_count && !self.steps[$i].apply(&mut slots, table) {
                    return None;
                })*
            };
        }
        apply_steps!(23 22 21 20 19 18 17 16 15 14 13 12 11 10 9 8 7 6 5 4 3 2 1 0);
        Some(slots)
    }

    const fn push_step(&mut self, step: Step) -> Result<(), DescriptorError> {
        if self.step_count == MAX_STEPS {
            return Err(DescriptorError::ChainTooLong { limit: MAX_STEPS });
        }
        self.steps[self.step_count] = step;
        self.step_count += 1;
        Ok(())
    }

    /// Replaces `removed_count` dimensions, starting at `first_dim`, with dimensions of `lengths`.
    /// The new dimensions reuse the removed dimensions' slots in order, and then unused slots.
    const fn replace_dims(
        &self,
        first_dim: usize,
        removed_count: usize,
        lengths: &[i64],
    ) -> Result<Self, DescriptorError> {
        let mut chain = *self;
        chain.lengths = const_try!(self.lengths.splice(first_dim, removed_count, lengths));
        const_try!(count_elements(chain.lengths()));
        const_for!(i in 0, lengths.len() => {
            chain.max_length = max(chain.max_length, lengths[i]);
        });
        // Slots are released to, and allocated from, the end of `chain.slots`.
        if lengths.len() < removed_count {
            let (_, tail) = chain.slots.split_at_mut(first_dim + lengths.len());
            tail.rotate_left(removed_count - lengths.len());
        } else {
            let (_, tail) = chain.slots.split_at_mut(first_dim + removed_count);
            tail.rotate_right(lengths.len() - removed_count);
        }
        Ok(chain)
    }
}

impl From<DynDescriptor> for DynChain {
    fn from(base: DynDescriptor) -> Self {
        Self::new(base)
    }
}
