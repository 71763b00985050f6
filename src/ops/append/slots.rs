//! The cache slot of each new token, and its validation on the host.

use crate::abi::{
    HIPTILE_FAULT_KEYS, HIPTILE_FAULT_NEW_TOKENS, HIPTILE_FAULT_SLOT, HIPTILE_FAULT_TOKENS,
};
use crate::device::try_reserve;
use crate::kv_cache::AttentionWindow;
use crate::kv_cache::batch::{Batch, KvCacheShape};
use crate::kv_cache::errors::make_table_error;
use crate::kv_cache::page_table::HostIndices;
use crate::{DType, PageTable, Result, View};

/// The destination of each token in [`append_kv`](crate::append_kv). Index tensors are i32, u32 or i64, on
/// the host or on the stream of the caches.
#[derive(Debug, Clone, Copy)]
#[allow(
    clippy::large_enum_variant,
    reason = "one value lives on the stack for the duration of a call"
)]
pub enum Slots<'a> {
    /// The tokens from `qo_indptr[i]` to `qo_indptr[i + 1]` become the last keys of sequence `i`.
    Last {
        /// The same offsets as in the following prefill call.
        qo_indptr: View<'a>,
        /// The page table, whose sequence lengths include the new tokens.
        table: PageTable<'a>,
    },
    /// vLLM's `slot_mapping`: `page * page_size + slot` for each of the first tokens of `k`. A negative
    /// entry is padding.
    Listed(View<'a>),
}

impl Slots<'_> {
    /// Returns the validated slot mapping, which has at most `token_count` entries.
    pub(super) fn resolve_on_host(
        &self,
        token_count: u32,
        cache_shape: KvCacheShape,
    ) -> Result<Vec<i64>> {
        match *self {
            Self::Last { qo_indptr, table } => {
                compute_appended_slots(qo_indptr, &table, token_count, cache_shape)
            }
            Self::Listed(view) => read_slot_mapping(view, token_count, cache_shape),
        }
    }
}

/// Validates the shape and dtype of a slot mapping, and returns its length.
pub(super) fn validate_slot_mapping_shape(slots: &View<'_>, token_count: u32) -> Result<u32> {
    if !matches!(slots.dtype(), DType::I32 | DType::U32 | DType::I64) {
        return Err(slots.make_dtype_error("slots", "index tensors must be i32, u32 or i64"));
    }
    match *slots.lengths() {
        [slot_count] if slot_count <= token_count.into() => Ok(slot_count as u32),
        _ => Err(slots.make_shape_error(
            "slots",
            format!(
                "it must be 1-D, with at most one entry for each of the {token_count} tokens of `k`"
            ),
        )),
    }
}

fn read_slot_mapping(
    view: View<'_>,
    token_count: u32,
    cache_shape: KvCacheShape,
) -> Result<Vec<i64>> {
    let (slot_count, mut slots) = (
        validate_slot_mapping_shape(&view, token_count)? as usize,
        Vec::new(),
    );
    let entries = HostIndices::read("slots", &view)?;
    try_reserve(&mut slots, slot_count)?;
    slots.extend((0..slot_count).map(|token| entries.get(token)));
    let slot_capacity = i64::from(cache_shape.page_count) * i64::from(cache_shape.page_size);
    match slots.iter().position(|&slot| slot >= slot_capacity) {
        Some(token) => Err(make_table_error(
            HIPTILE_FAULT_SLOT,
            0,
            [token as i64, slots[token], slot_capacity],
        )),
        None => Ok(slots),
    }
}

fn compute_appended_slots(
    qo_indptr: View<'_>,
    table: &PageTable<'_>,
    token_count: u32,
    cache_shape: KvCacheShape,
) -> Result<Vec<i64>> {
    // The pages that receive new tokens are those that attention reads with a window of (0, 0).
    let diagonal_window = AttentionWindow {
        sink_token_count: 0,
        window_left: 0,
        window_right: 0,
    };
    let (batch, mut slots) = (
        Batch::from_page_table(qo_indptr, table, cache_shape, diagonal_window)?,
        Vec::new(),
    );
    try_reserve(&mut slots, batch.token_count.min(token_count) as usize)?;
    for sequence in &batch.sequences {
        let reject = |error_code, actual: i64, limit: u32| {
            let offsets = HostIndices::read("qo_indptr", &qo_indptr)?;
            let preceding_sequences = (1..qo_indptr.lengths()[0] as usize)
                .take_while(|&index| offsets.get(index) <= sequence.first_token.into());
            Err(make_table_error(
                error_code,
                preceding_sequences.count(),
                [actual, limit.into(), 0],
            ))
        };
        let (end_token, kv_len) = (
            sequence.first_token + sequence.q_len,
            sequence.kv_len as u32,
        );
        let find_page = |key: u32| {
            batch.page_indices
                [(sequence.page_offset + i64::from(key / cache_shape.page_size)) as usize]
        };
        if end_token > token_count {
            return reject(HIPTILE_FAULT_TOKENS, end_token.into(), token_count);
        }
        if sequence.q_len > kv_len {
            return reject(HIPTILE_FAULT_NEW_TOKENS, sequence.q_len.into(), kv_len);
        }
        // `Batch` validates explicit page indices, but not the increasing implicit ones of a ragged table.
        if find_page(kv_len - 1) >= cache_shape.page_count {
            return reject(
                HIPTILE_FAULT_KEYS,
                i64::from(find_page(kv_len - 1)) + 1,
                cache_shape.page_count,
            );
        }
        let find_slot = |key| {
            i64::from(find_page(key)) * i64::from(cache_shape.page_size)
                + i64::from(key % cache_shape.page_size)
        };
        slots.extend((kv_len - sequence.q_len..kv_len).map(find_slot));
    }
    Ok(slots)
}
