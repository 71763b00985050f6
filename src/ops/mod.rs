//! The operations. Each directory contains one operation's validation, plan, CPU kernel and GPU launch.

pub mod append;
pub mod buffer;
pub mod merge;
mod nhd_shape;
mod per_head_tensor;
pub mod prefill;
pub mod views;
