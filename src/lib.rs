//! Tensor descriptors that cannot overflow, and the HIP kernels built on them.
//!
//! A [`descriptor`] defines a layout, a [`View`] binds it to memory of a [`Stream`], and an operation
//! plans its work and launches a kernel. The operations are paged attention for prefill and decode
//! ([`prefill()`], [`PrefillPlan`]), [`append_kv`], [`merge_states`], and elementwise operations,
//! reductions and scans ([`views`]).
//!
//! One decode step on the CPU. With the `rocm` or `cuda` feature, [`Tensor`]s of a GPU's stream take
//! the same call.
//!
//! ```
//! use hiptile::{PageTable, PlanOptions, Qkv, RunOptions, View, prefill};
//!
//! // The cache is [pages, page_size, KV heads, head_dim]. The sequence has 3 tokens, on pages 1 and 0.
//! let (q, k_cache) = ([0f32; 8], [0f32; 2 * 2 * 8]);
//! let v_cache = [[[6f32; 8], [f32::NAN; 8]], [[1.0; 8], [2.0; 8]]];
//! let qkv = Qkv {
//!     q: View::packed(&q, &[1, 1, 8])?,
//!     k_cache: View::packed(&k_cache, &[2, 2, 1, 8])?,
//!     v_cache: View::packed(v_cache.as_flattened().as_flattened(), &[2, 2, 1, 8])?,
//! };
//! let (qo_indptr, kv_indptr, kv_indices, kv_last_page_len) = ([0, 1], [0, 2], [1, 0], [1]);
//! let table = PageTable::csr(&kv_indptr, &kv_indices, &kv_last_page_len);
//! let options = PlanOptions::default().causal(true);
//! let attention = prefill(&qkv, &qo_indptr, &table, &options, &RunOptions::default())?;
//!
//! // All logits are equal, so the output is the mean of V. The unused slot has no effect.
//! assert_eq!(attention.out.to_vec::<f32>()?, [3.0; 8]);
//! # Ok::<(), hiptile::Error>(())
//! ```

pub mod abi;
pub mod build;
#[cfg(feature = "capi")]
mod capi;
#[cfg(feature = "check")]
pub mod check;
mod cpu;
pub mod descriptor;
pub mod device;
mod error;
mod fork;
mod kv_cache;
mod ops;
mod tensor;

pub use cpu::threads::interrupt::set_interrupt_hook;
pub use cpu::threads::{get_num_threads, set_num_threads};
pub use device::{Backend, Device, Stream};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use kv_cache::{PageTable, check_all_errors, check_errors};
pub use ops::append::{AppendOptions, Slots, append_kv};
pub use ops::buffer::{Addressing, buffer_load, buffer_store};
pub use ops::merge::{State, merge_states, merge_states_into};
pub use ops::prefill::{
    Attention, BatchDigest, Capacity, PlanOptions, PrefillPlan, Qkv, RunOptions, Scale, Shard,
    SharedPlan, prefill, prefill_into,
};
pub use ops::views;
pub use tensor::{DType, Element, Tensor, View, ViewMut};

/// Access to the fields of [`PlanOptions`] and [`RunOptions`] by name, for bindings and tools.
pub mod options {
    pub use crate::ops::prefill::{OptionField, OptionKind, OptionValue};
}

#[cfg(doctest)]
#[doc = include_str!("../docs/prefill.md")]
mod prefill_manual {}

#[cfg(doctest)]
#[doc = include_str!("../tests/borrows.md")]
mod borrows {}
