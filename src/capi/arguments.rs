//! Converts the header's structs to the library's types.
//!
//! Each function requires that every non-null pointer in its arguments is valid as `hiptile.h` specifies.

use super::bindings::*;
use super::tensor::import_optional_tensor;
use super::{invalid_argument, require_non_null};
use crate::{PageTable, PlanOptions, Qkv, Result, RunOptions, Stream, View, ViewMut};

pub unsafe fn import_qkv<'a>(qkv: &hiptile_qkv, stream: &'a Stream) -> Result<Qkv<'a>> {
    // SAFETY: each tensor of `qkv` describes memory that is valid for the call.
    unsafe {
        Ok(Qkv {
            q: qkv.q.view("q", stream)?,
            k_cache: qkv.k_cache.view("k_cache", stream)?,
            v_cache: qkv.v_cache.view("v_cache", stream)?,
        })
    }
}

pub unsafe fn import_batch<'a>(
    batch: Option<&hiptile_batch>,
    stream: &'a Stream,
) -> Result<(View<'a>, PageTable<'a>, Option<View<'a>>)> {
    let batch = require_non_null("batch", batch)?;
    // SAFETY: each pointer of `batch` is null or points to a valid tensor.
    let import_tensor = |name, tensor| unsafe { import_optional_tensor(name, tensor, stream) };
    let csr_tensors = [
        import_tensor("kv_indptr", batch.kv_indptr)?,
        import_tensor("kv_indices", batch.kv_indices)?,
        import_tensor("kv_last_page_len", batch.kv_last_page_len)?,
    ];
    let block_table_tensors = [
        import_tensor("block_table", batch.block_table)?,
        import_tensor("seq_lens", batch.seq_lens)?,
    ];
    let table = match (csr_tensors, block_table_tensors) {
        ([Some(indptr), Some(indices), Some(last_page_len)], [None, None]) => {
            PageTable::csr(indptr, indices, last_page_len)
        }
        ([Some(indptr), Some(indices), None], [None, None]) => {
            PageTable::csr_tokens(indptr, indices)
        }
        ([Some(indptr), None, None], [None, None]) => PageTable::ragged(indptr),
        ([None, None, None], [Some(table), Some(lengths)]) => PageTable::blocks(table, lengths),
        _ => {
            let expected = "it must have `kv_indptr` with or without `kv_indices`, or `block_table` and `seq_lens`";
            return Err(invalid_argument(
                "batch",
                "in no page table format",
                expected,
            ));
        }
    };
    Ok((
        require_non_null("qo_indptr", import_tensor("qo_indptr", batch.qo_indptr)?)?,
        table,
        import_tensor("mask", batch.mask)?,
    ))
}

/// Imports `batch`, and sets `options.mask` to its mask if it has one.
pub unsafe fn import_batch_for_plan<'a>(
    batch: Option<&hiptile_batch>,
    options: &mut PlanOptions<'a>,
    stream: &'a Stream,
) -> Result<(View<'a>, PageTable<'a>)> {
    // SAFETY: each pointer of `batch` is null or points to a valid tensor.
    let (qo_indptr, table, mask) = unsafe { import_batch(batch, stream)? };
    if mask.is_some() && options.mask.is_some() {
        return Err(invalid_argument(
            "mask",
            "set in both `batch` and `options`",
            "at most one of them may set it",
        ));
    }
    options.mask = options.mask.or(mask);
    Ok((qo_indptr, table))
}

/// Imports `out` and `lse`, and checks that they are disjoint from the inputs and from each other.
pub unsafe fn import_outputs<'a>(
    qkv: &Qkv<'a>,
    options: &RunOptions<'_>,
    out: Option<&hiptile_tensor>,
    lse: Option<&hiptile_tensor>,
) -> Result<(ViewMut<'a>, Option<ViewMut<'a>>)> {
    let stream = qkv.q.stream();
    // SAFETY: `out` and `lse` describe writable memory, and overlap is rejected before they are returned.
    let (out, lse) = unsafe {
        (
            require_non_null("out", out)?.view_mut("out", stream)?,
            lse.map(|lse| lse.view_mut("lse", stream)).transpose()?,
        )
    };
    qkv.check_apart(options, &out, lse.as_ref())?;
    Ok((out, lse))
}
