//! Elementwise operations, reductions and scans on views with any strides, at any size.
//!
//! Each family is an enum. Its `outline` gives the result's type and shape, `run` allocates the result,
//! and `run_into` writes to a view.
//!
//! ```
//! use hiptile::View;
//! use hiptile::views::{Elementwise, Reduction, split};
//!
//! let x = View::packed(&[1, 2, 3, 4, 5, 6, 7, 8], &[2, 4])?;
//! let [left, right] = split(x, -1)?;
//! let products = Elementwise::Mul.run(&[left.into(), right.into()])?;
//! let sums = Reduction::Sum.run(products.view(), Some(&[1]), false)?;
//! assert_eq!(sums.to_vec::<i64>()?, [11, 83]);
//! # Ok::<(), hiptile::Error>(())
//! ```

mod axes;
mod cpu;
mod dispatch;
mod elementwise;
mod gpu;
mod op;
mod operand;
mod plan;
mod reduce;

pub use axes::{split, split_sizes};
pub use elementwise::cast;
#[cfg(feature = "check")]
#[doc(hidden)]
pub use gpu::with_guarded_scans;
pub(crate) use op::is_float;
pub use op::{DTYPES, Elementwise, Reduction, Scan};
pub use operand::{Operand, Outline, Scalar};
pub use reduce::ScanOptions;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/views.md")]
struct GuideDoctests;
