//! SIMD, math, formats and threads, for every CPU kernel.

pub mod formats;
pub mod head_layout;
pub mod huge_pages;
pub mod math;
pub mod simd;
#[cfg(test)]
mod tests;
pub mod threads;
