//! Tensor descriptors whose offsets cannot overflow. A layout's span (`element_space_size`) is
//! checked once, in `i64`, at construction.
//!
//! The module is pure, `const` and device-independent. It depends only on `std`, because the build
//! script includes it to emit the kernels' tile layouts.

/// `?` for `const fn`.
macro_rules! const_try {
    ($result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Err(error),
        }
    };
}

/// `for index in start..end` for `const fn`; `continue` and `break` work as usual.
macro_rules! const_for {
    ($index:ident in $start:expr, $end:expr => $body:block) => {{
        let (mut next, end) = ($start, $end);
        while next < end {
            let $index = next;
            next += 1;
            $body
        }
    }};
}

/// Delegates `const` methods to the wrapped `$inner` type, because `Deref` is not `const`.
macro_rules! delegate {
    ($inner:ident: $($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("See [`", stringify!($inner), "::", stringify!($name), "`].")]
        #[inline]
        pub const fn $name(&self, $($argument: $type),*) -> $result {
            self.0.$name($($argument),*)
        }
    )*};
}

mod algebra;
mod arch;
pub(crate) mod chain;
mod cpp;
mod error;
mod index;
mod magic_division;
mod math;
mod overlap;
mod picture;
mod rank;
mod ranked;
mod span;
mod srd;
mod strided;
mod tile;
mod validation;
mod views;

pub use arch::{AmdArch, UnknownArch};
pub use chain::{Chain, Coordinate, DynChain, Swizzle};
pub use cpp::CppHeader;
pub use error::{DescriptorError, must};
pub use index::Index;
pub use magic_division::{MagicDivisor, MagicDivisor64};
pub use picture::Picture;
pub use rank::{RankPair, SumEquals};
pub use ranked::Descriptor;
pub use span::Offsets;
pub use srd::{Srd, SrdRange};
pub use strided::{DynDescriptor, MAX_RANK};
pub use tile::{
    Access, Banks, Conflicts, Digit, Distribution, Holder, Mma, SpaceFillingCurve, TensorView,
    Tile, TileWindow,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;
