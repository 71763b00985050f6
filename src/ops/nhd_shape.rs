//! Shape validation for the [tokens, heads, head_dim] (NHD) tensors of `append_kv` and `merge_states`.

use crate::cpu::head_layout::MAX_HEAD_DIM;
use crate::{Error, Result, View};

/// Returns `[token_count, head_count, head_dim]`. The limits keep `head_count * head_dim` within 2^28.
pub fn validate_nhd_shape(name: &'static str, view: &View<'_>) -> Result<[u32; 3]> {
    let &[token_count, head_count, head_dim] = view.lengths() else {
        return Err(view.make_shape_error(name, "it must be [tokens, heads, head size]"));
    };
    if head_dim == 0 || head_dim % 8 != 0 {
        return Err(view.make_shape_error(name, "its head size must be a positive multiple of 8"));
    }
    Error::check_limit("the number of tokens", token_count as u128, 1 << 31)?;
    Error::check_limit("the number of heads", head_count as u128, 1 << 16)?;
    Error::check_limit("the head size", head_dim as u128, MAX_HEAD_DIM as u128)?;
    Ok([token_count, head_count, head_dim].map(|length| length as u32))
}
