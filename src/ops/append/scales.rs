//! Validation of scale tensors against the values that they divide.

use crate::abi::hiptile_append_args as AppendArgs;
use crate::cpu::formats::{FloatFormat, with_format};
use crate::cpu::head_layout::{HeadLayout, MaxHeadBuffer};
use crate::cpu::simd::{Simd, with_f32x8_ops};
use crate::kv_cache::errors::make_scale_error;
use crate::{DType, Result};

/// Fails if the scale of a token that has a slot is not finite, or is 0 for a non-zero value.
///
/// # Safety
/// `args` must describe host tensors, with `k` and `v` of `dtype`, that contain these tokens and slots.
pub(super) unsafe fn check_on_host(args: &AppendArgs, dtype: DType, slots: &[i64]) -> Result<()> {
    for (operand_index, operand) in args.sides.iter().enumerate() {
        if operand.scales.address == 0 {
            continue;
        }
        let layout = HeadLayout::new(
            dtype,
            8 * operand.head_chunks.divisor,
            operand.source.strides[2],
        );
        // The slots whose scales are known to be finite and non-zero.
        let mut valid_slots = 0..0;
        for (token, &slot) in (0u32..).zip(slots) {
            if slot < 0 || valid_slots.contains(&slot) {
                continue;
            }
            let page_size = args.page_size.divisor as i64;
            let (page, mut has_zero_scale) = (slot / page_size, false);
            for head in 0..args.kv_heads {
                // SAFETY: the page is in the cache, and the token and the head are in `operand.source`.
                unsafe {
                    let scale = operand.scales.read(page as u32, head);
                    let is_zero_row =
                        || is_all_zero(&layout, operand.source.compute_address([token, head]));
                    if !scale.is_finite() || (scale == 0.0 && !is_zero_row()) {
                        return Err(make_scale_error(
                            operand_index,
                            token.into(),
                            head.into(),
                            scale,
                        ));
                    }
                    has_zero_scale |= scale == 0.0;
                }
            }
            match (has_zero_scale, operand.scales.page_stride) {
                (true, _) => {}
                (false, 0) => break,
                (false, _) => valid_slots = page * page_size..(page + 1) * page_size,
            }
        }
    }
    Ok(())
}

/// # Safety
/// `address` must start a head of a readable bf16, f16 or f32 tensor with this layout.
#[inline(never)]
unsafe fn is_all_zero(layout: &HeadLayout, address: u64) -> bool {
    let mut scratch: MaxHeadBuffer = bytemuck::Zeroable::zeroed();
    with_f32x8_ops!(simd => simd.with_target_features(#[inline(always)] || with_format!(non_fp8 layout.dtype, format => {
        // SAFETY: the caller guarantees that the head is readable.
        let vectors = unsafe { layout.read(format, address, &mut scratch) };
        vectors.iter().all(|&vector| format.upcast(simd, vector) == [0.0; 8])
    })))
}
