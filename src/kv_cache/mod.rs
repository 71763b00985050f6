//! KV cache layouts, page tables and their validation, shared by prefill and append.

pub(crate) mod batch;
pub(crate) mod device_table;
pub(crate) mod errors;
pub(crate) mod layout;
pub(crate) mod page_indices;
pub(crate) mod page_table;
mod window;

pub use errors::{check_all_errors, check_errors};
pub use page_table::PageTable;
pub(crate) use window::AttentionWindow;

/// The maximum `q_len` and `kv_len`. A position plus a window size then fits an `i32`.
pub(crate) const MAX_SEQUENCE_LENGTH: i64 = crate::abi::HIPTILE_MAX_SEQUENCE as i64;
/// The maximum number of query tokens in a batch.
pub(crate) const MAX_TOKENS: u32 = 1 << 31;
/// The maximum number of page ids that a batch uses.
pub(crate) const MAX_PAGE_INDICES: u128 = 1 << 31;
