//! A chain with a compile-time rank.

use std::ops::Deref;

use super::super::validation::check_rank_matches;
use super::super::{Descriptor, DescriptorError, DynDescriptor, RankPair, SumEquals};
use super::{DynChain, Swizzle};

/// A [`DynChain`] of rank `R`, to which it dereferences. The rank of each transform's result is
/// inferred, and a `const` chain constant-folds to the equivalent hand-written index arithmetic.
///
/// ```
/// use hiptile::descriptor::{Chain, Descriptor};
///
/// // Every window of 3 over a signal of 5, padded by 1.
/// let windows = Chain::new(Descriptor::packed([5])?).pad(0, 1, 1)?.embed(0, [5, 3], [1, 1])?;
/// assert_eq!(windows.locate([0, 0]), None);
/// assert_eq!(windows.locate([2, 2]), Some(3));
/// # Ok::<(), hiptile::descriptor::DescriptorError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chain<const R: usize>(DynChain);

/// Delegates the rank-preserving transforms to `DynChain`.
macro_rules! delegate_transforms {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("See [`DynChain::", stringify!($name), "`].")]
        pub const fn $name(&self, $($argument: $type),*) -> Result<Self, DescriptorError> {
            Self::from_dyn_result(self.0.$name($($argument),*))
        }
    )*};
}

impl<const R: usize> Chain<R> {
    const fn from_dyn_result(
        result: Result<DynChain, DescriptorError>,
    ) -> Result<Self, DescriptorError> {
        Self::from_dyn(const_try!(result))
    }

    /// Converts `chain` to a compile-time rank. Fails unless its rank is `R`.
    pub const fn from_dyn(chain: DynChain) -> Result<Self, DescriptorError> {
        const_try!(check_rank_matches(chain.rank(), R));
        Ok(Self(chain))
    }

    /// The chain with its rank erased.
    pub const fn as_dyn(&self) -> &DynChain {
        &self.0
    }

    /// See [`DynChain::new`].
    pub const fn new(base: Descriptor<R>) -> Self {
        Self(DynChain::new(*base.as_dyn()))
    }

    /// See [`DynChain::adaptor`].
    pub const fn adaptor(lengths: [i64; R]) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(DynChain::adaptor(&lengths))
    }

    /// See [`DynChain::then`].
    pub const fn then<const S: usize>(
        &self,
        adaptor: &Chain<S>,
    ) -> Result<Chain<S>, DescriptorError> {
        Chain::from_dyn_result(self.0.then(&adaptor.0))
    }

    /// See [`DynChain::permute`].
    pub const fn permute(&self, order: [usize; R]) -> Result<Self, DescriptorError> {
        Self::from_dyn_result(self.0.permute(&order))
    }

    delegate_transforms! {
        pad(dim: usize, left: i64, right: i64);
        offset(dim: usize, shift: i64);
        slice(dim: usize, start: i64, end: i64);
        modulo(dim: usize, modulus: i64, length: i64);
        xor(row: usize, column: usize);
        swizzle(row: usize, column: usize, swizzle: Swizzle);
        gather(dim: usize, length: i64);
    }

    /// See [`DynChain::freeze`].
    pub const fn freeze<const S: usize>(
        &self,
        dim: usize,
        index: i64,
    ) -> Result<Chain<S>, DescriptorError>
    where
        RankPair<S, 1>: SumEquals<R>,
    {
        Chain::from_dyn_result(self.0.freeze(dim, index))
    }

    /// See [`DynChain::replicate`].
    pub const fn replicate<const S: usize>(
        &self,
        dim: usize,
        length: i64,
    ) -> Result<Chain<S>, DescriptorError>
    where
        RankPair<R, 1>: SumEquals<S>,
    {
        Chain::from_dyn_result(self.0.replicate(dim, length))
    }

    /// See [`DynChain::embed`].
    pub const fn embed<const N: usize, const KEPT: usize, const S: usize>(
        &self,
        dim: usize,
        lengths: [i64; N],
        coefficients: [i64; N],
    ) -> Result<Chain<S>, DescriptorError>
    where
        RankPair<KEPT, 1>: SumEquals<R>,
        RankPair<KEPT, N>: SumEquals<S>,
    {
        Chain::from_dyn_result(self.0.embed(dim, &lengths, &coefficients))
    }

    /// See [`DynChain::unmerge`].
    pub const fn unmerge<const N: usize, const KEPT: usize, const S: usize>(
        &self,
        dim: usize,
        parts: [i64; N],
    ) -> Result<Chain<S>, DescriptorError>
    where
        RankPair<KEPT, 1>: SumEquals<R>,
        RankPair<KEPT, N>: SumEquals<S>,
    {
        Chain::from_dyn_result(self.0.unmerge(dim, &parts))
    }

    /// See [`DynChain::merge`].
    pub const fn merge<const N: usize, const KEPT: usize, const S: usize>(
        &self,
        dims: [usize; N],
    ) -> Result<Chain<S>, DescriptorError>
    where
        RankPair<KEPT, N>: SumEquals<R>,
        RankPair<KEPT, 1>: SumEquals<S>,
    {
        Chain::from_dyn_result(self.0.merge(&dims))
    }

    /// The length of each upper dimension.
    #[inline]
    pub const fn lengths(&self) -> [i64; R] {
        self.0.lengths.to_array()
    }

    /// See [`DynChain::locate`].
    #[inline(always)]
    pub const fn locate(&self, index: [i64; R]) -> Option<i64> {
        self.0.locate(&index)
    }

    /// See [`DynChain::locate_with_table`].
    #[inline(always)]
    pub const fn locate_with_table(&self, index: [i64; R], table: &[i64]) -> Option<i64> {
        self.0.locate_with_table(&index, table)
    }

    delegate! { DynChain:
        base() -> &DynDescriptor;
        elements() -> i64;
        index_bits() -> u32;
        vector_length(dim: usize) -> i64;
        check_inside(capacity: i64) -> Result<(), DescriptorError>;
        check_no_overlap() -> Result<(), DescriptorError>;
    }
}

impl<const R: usize> Deref for Chain<R> {
    type Target = DynChain;

    fn deref(&self) -> &DynChain {
        &self.0
    }
}

impl<const R: usize> From<Descriptor<R>> for Chain<R> {
    fn from(base: Descriptor<R>) -> Self {
        Self::new(base)
    }
}
