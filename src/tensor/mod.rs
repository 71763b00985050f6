//! Element types, owned tensors, and views checked against their allocation and for overlap.

mod dtype;
mod foreign;
#[cfg(feature = "ndarray")]
mod ndarray;
pub(crate) mod overlap;
mod owned;
mod view;
mod view_mut;

pub use dtype::{DType, Element};
pub use owned::Tensor;
pub use view::View;
pub use view_mut::ViewMut;
