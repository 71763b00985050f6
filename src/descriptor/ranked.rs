//! A strided layout with a compile-time rank.

use std::ops::Deref;

use super::validation::check_rank_matches;
use super::{DescriptorError, DynDescriptor, RankPair, SrdRange, SumEquals};

/// A [`DynDescriptor`] of rank `R`, to which it dereferences. The rank of each view is inferred.
///
/// ```
/// use hiptile::descriptor::Descriptor;
///
/// let fused = Descriptor::packed([78_166, 28_672])?;
/// let gate = fused.split(1, [2, 14_336])?.select(1, 0)?;
/// assert_eq!(gate.lengths(), [78_166, 14_336]);
/// assert_eq!((gate.elements(), gate.index_bits()), (1_120_587_776, 64));
/// # Ok::<(), hiptile::descriptor::DescriptorError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Descriptor<const R: usize>(DynDescriptor);

impl<const R: usize> Descriptor<R> {
    #[inline]
    pub(super) const fn from_dyn_result(
        result: Result<DynDescriptor, DescriptorError>,
    ) -> Result<Self, DescriptorError> {
        Self::from_dyn(const_try!(result))
    }

    /// Converts `layout` to a compile-time rank. Fails unless its rank is `R`.
    #[inline]
    pub const fn from_dyn(layout: DynDescriptor) -> Result<Self, DescriptorError> {
        const_try!(check_rank_matches(layout.rank(), R));
        Ok(Self(layout))
    }

    /// The layout with its rank erased.
    pub const fn as_dyn(&self) -> &DynDescriptor {
        &self.0
    }

    /// See [`DynDescriptor::strided`].
    #[inline]
    pub const fn strided(lengths: [i64; R], strides: [i64; R]) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(DynDescriptor::strided(&lengths, &strides))
    }

    /// See [`DynDescriptor::packed`].
    pub const fn packed(lengths: [i64; R]) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(DynDescriptor::packed(&lengths))
    }

    /// See [`DynDescriptor::aligned`].
    pub const fn aligned(lengths: [i64; R], alignment: i64) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(DynDescriptor::aligned(&lengths, alignment))
    }

    /// See [`DynDescriptor::with_offset`].
    pub const fn with_offset(&self, offset: i64) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(self.0.with_offset(offset))
    }

    /// See [`DynDescriptor::slice`].
    pub const fn slice(&self, dim: usize, start: i64, end: i64) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(self.0.slice(dim, start, end))
    }

    /// See [`DynDescriptor::step`].
    pub const fn step(&self, dim: usize, step: i64) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(self.0.step(dim, step))
    }

    /// See [`DynDescriptor::permute`].
    pub const fn permute(&self, order: [usize; R]) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(self.0.permute(&order))
    }

    /// See [`DynDescriptor::select`].
    pub const fn select<const S: usize>(
        &self,
        dim: usize,
        index: i64,
    ) -> Result<Descriptor<S>, DescriptorError>
    where
        RankPair<S, 1>: SumEquals<R>,
    {
        Descriptor::from_dyn_result(self.0.select(dim, index))
    }

    /// See [`DynDescriptor::insert`].
    pub const fn insert<const S: usize>(&self, dim: usize) -> Result<Descriptor<S>, DescriptorError>
    where
        RankPair<R, 1>: SumEquals<S>,
    {
        Descriptor::from_dyn_result(self.0.insert(dim))
    }

    /// See [`DynDescriptor::broadcast`].
    pub const fn broadcast<const S: usize, const ADDED: usize>(
        &self,
        lengths: [i64; S],
    ) -> Result<Descriptor<S>, DescriptorError>
    where
        RankPair<R, ADDED>: SumEquals<S>,
    {
        Descriptor::from_dyn_result(self.0.broadcast(&lengths))
    }

    /// See [`DynDescriptor::split`].
    pub const fn split<const N: usize, const KEPT: usize, const S: usize>(
        &self,
        dim: usize,
        parts: [i64; N],
    ) -> Result<Descriptor<S>, DescriptorError>
    where
        RankPair<KEPT, 1>: SumEquals<R>,
        RankPair<KEPT, N>: SumEquals<S>,
    {
        Descriptor::from_dyn_result(self.0.split(dim, &parts))
    }

    /// Merges the adjacent `dims`, such as `[1, 2]`. See [`DynDescriptor::merge`].
    pub const fn merge<const N: usize, const KEPT: usize, const S: usize>(
        &self,
        dims: [usize; N],
    ) -> Result<Descriptor<S>, DescriptorError>
    where
        RankPair<KEPT, N>: SumEquals<R>,
        RankPair<KEPT, 1>: SumEquals<S>,
    {
        const_for!(i in 1, N => {
            if dims[i] != dims[i - 1].saturating_add(1) {
                return Err(DescriptorError::NotAdjacent { first: dims[i - 1], second: dims[i] });
            }
        });
        Descriptor::from_dyn_result(self.0.merge(if N == 0 { 0 } else { dims[0] }, N))
    }

    /// The length of each dimension.
    pub const fn lengths(&self) -> [i64; R] {
        self.0.lengths.to_array()
    }

    /// The stride of each dimension.
    pub const fn strides(&self) -> [i64; R] {
        self.0.strides.to_array()
    }

    /// See [`DynDescriptor::offset_of`].
    #[inline]
    pub const fn offset_of(&self, index: [i64; R]) -> Result<i64, DescriptorError> {
        self.0.offset_of(&index)
    }

    delegate! { DynDescriptor:
        offset() -> i64;
        elements() -> i64;
        is_empty() -> bool;
        is_packed() -> bool;
        element_space_size() -> i64;
        lowest_offset() -> i64;
        index_bits() -> u32;
        byte_span(element_bytes: usize) -> Result<i64, DescriptorError>;
        srd_range(element_bytes: usize) -> SrdRange;
        check_inside(capacity: i64) -> Result<(), DescriptorError>;
        check_no_overlap() -> Result<(), DescriptorError>;
    }
}

impl<const R: usize> Deref for Descriptor<R> {
    type Target = DynDescriptor;

    fn deref(&self) -> &DynDescriptor {
        &self.0
    }
}

impl<const R: usize> From<Descriptor<R>> for DynDescriptor {
    fn from(layout: Descriptor<R>) -> Self {
        layout.0
    }
}

impl<const R: usize> TryFrom<DynDescriptor> for Descriptor<R> {
    type Error = DescriptorError;

    fn try_from(layout: DynDescriptor) -> Result<Self, DescriptorError> {
        Self::from_dyn(layout)
    }
}
