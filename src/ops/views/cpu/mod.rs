//! CPU kernels of the view operations.
//!
//! A type-erased driver for each family splits a plan into cache-sized blocks. The arithmetic is in small
//! loops over rows, in one of the [`compute_type`] types. A block whose rows are contiguous and of a type
//! that the loops support is read in place; any other is staged in a buffer.
//!
//! The order of the arithmetic depends only on the shape, so results are bitwise equal for any thread count.

/// Evaluates an expression in a function compiled for the processor's best supported vector instruction set.
macro_rules! with_simd {
    ($simd:ident => $body:expr) => {{
        use $crate::cpu::simd::{Simd as _, with_f32x8_ops};
        with_f32x8_ops!($simd => $simd.with_target_features(#[inline(always)] || $body))
    }};
    ($body:expr) => {
        with_simd!(simd => $body)
    };
}

mod block;
mod compute_type;
mod convert;
mod elementwise_driver;
mod elementwise_kernel;
mod line_tiling;
mod parallel;
mod product;
mod reduce_driver;
mod reduce_kernel;
mod reduce_loops;
mod reduce_op;
#[cfg(test)]
mod tests;

pub(super) use elementwise_driver::run_elementwise;
pub(super) use reduce_driver::{run_reduction, run_scan};
