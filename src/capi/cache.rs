//! `hiptile_append_kv` and `hiptile_merge_states`.

use std::ffi::c_void;

use super::arguments::import_batch;
use super::bindings::*;
use super::tensor::import_optional_tensor;
use super::{catch_errors, invalid_argument, require_non_null};
use crate::{AppendOptions, Slots, State, append_kv, merge_states_into};

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_append_kv(
    append: Option<&hiptile_append>,
    batch: Option<&hiptile_batch>,
    slots: *const hiptile_tensor,
    stream: *mut c_void,
) -> hiptile_status {
    // SAFETY: the tensors and `stream` are valid for the call, and overlap is rejected before the caches are written.
    catch_errors(|| unsafe {
        let append = require_non_null("append", append)?;
        let stream = &append.k.device.import_stream(stream)?;
        let (k, v) = (append.k.view("k", stream)?, append.v.view("v", stream)?);
        let mut k_cache = append.k_cache.view_mut("k_cache", stream)?;
        let mut v_cache = append.v_cache.view_mut("v_cache", stream)?;
        let options = AppendOptions {
            k_scale: append.k_scale.import("k_scale", stream)?,
            v_scale: append.v_scale.import("v_scale", stream)?,
        };
        let slots = match (batch, import_optional_tensor("slots", slots, stream)?) {
            (None, Some(slots)) => Slots::Listed(slots),
            (Some(_), Some(_)) => {
                return Err(invalid_argument(
                    "slots",
                    "not NULL",
                    "it must be NULL if `batch` is given",
                ));
            }
            (_, None) => import_batch(batch, stream)
                .map(|(qo_indptr, table, _)| Slots::Last { qo_indptr, table })?,
        };
        options.check_apart(&k, &v, &k_cache, &v_cache)?;
        append_kv(&k, &v, &mut k_cache, &mut v_cache, &slots, &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_merge_states(
    a: Option<&hiptile_state>,
    b: Option<&hiptile_state>,
    merged: Option<&hiptile_state>,
    stream: *mut c_void,
) -> hiptile_status {
    // SAFETY: the tensors and `stream` are valid for the call, and overlap is rejected before `merged` is written.
    catch_errors(|| unsafe {
        let (a, b, merged) = (
            require_non_null("a", a)?,
            require_non_null("b", b)?,
            require_non_null("merged", merged)?,
        );
        let stream = &a.out.device.import_stream(stream)?;
        let a = State {
            out: a.out.view("out_a", stream)?,
            lse: a.lse.view("lse_a", stream)?,
        };
        let b = State {
            out: b.out.view("out_b", stream)?,
            lse: b.lse.view("lse_b", stream)?,
        };
        let (mut out, mut lse) = (
            merged.out.view_mut("out", stream)?,
            merged.lse.view_mut("lse", stream)?,
        );
        a.check_overlap(&b, &out, &lse)?;
        merge_states_into(&a, &b, &mut out, &mut lse)
    })
}
