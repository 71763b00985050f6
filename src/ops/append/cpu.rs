//! The CPU kernel of `append_kv`.

use crate::abi::{hiptile_append_args as AppendArgs, hiptile_append_side as AppendOperand};
use crate::cpu::formats::{FloatFormat, with_format};
use crate::cpu::head_layout::{HeadLayout, MaxHeadBuffer};
use crate::cpu::simd::{F32x8Ops, Simd, with_f32x8_ops};
use crate::cpu::threads;
use crate::{DType, Result};

/// This many consecutive slots are assigned to one thread, because they share cache lines in a
/// five-dimensional V cache.
const SLOTS_PER_GROUP: i64 = 16;

/// Writes token `i` to `slots[i]`, unless that is negative. If a slot repeats, its last token wins.
///
/// # Safety
/// `args` must describe host tensors of these dtypes, with exclusive caches that contain every slot.
pub(super) unsafe fn append(
    args: &AppendArgs,
    [source_dtype, cache_dtype]: [DType; 2],
    slots: &[i64],
) -> Result<()> {
    let layouts = args.sides.map(|operand| {
        let head_dim = 8 * operand.head_chunks.divisor;
        [
            HeadLayout::new(source_dtype, head_dim, operand.source.strides[2]),
            HeadLayout::with_block_stride(
                cache_dtype,
                head_dim,
                operand.cache.strides[3],
                operand.column_block_stride,
            ),
        ]
    });
    let vectors_per_token: u32 = args
        .sides
        .iter()
        .map(|operand| operand.token_chunks.divisor)
        .sum();
    let thread_count = threads::choose_streaming_thread_count(
        slots.len() as u64 * 8 * u64::from(vectors_per_token),
    );
    // The threads partition the slots, not the tokens, so no two threads write the same slot.
    let find_owner_thread = |slot: i64| {
        (u64::from(((slot / SLOTS_PER_GROUP) as u32).wrapping_mul(0x9e37_79b9))
            * thread_count as u64)
            >> 32
    };
    threads::parallel_for(thread_count, thread_count, |thread_index| {
        let mut scratch = bytemuck::Zeroable::zeroed();
        with_f32x8_ops!(simd => simd.with_target_features(#[inline(always)] || {
            for (token, &slot) in (0..).zip(slots) {
                if slot < 0 || find_owner_thread(slot) != thread_index as u64 {
                    continue;
                }
                let page_size = args.page_size.divisor as i64;
                let page_slot = [(slot / page_size) as u32, (slot % page_size) as u32];
                for (operand, layouts) in args.sides.iter().zip(&layouts) {
                    // SAFETY: the token and the slot are in bounds, and only this thread writes the slot.
                    unsafe { append_token(simd, args, operand, layouts, token, page_slot, &mut scratch) };
                }
            }
        }));
        Ok(())
    })
}

/// # Safety
/// `token`, `page` and `slot` must be in bounds for the host tensors of `operand`, and the slot exclusive.
#[inline(always)]
unsafe fn append_token(
    ops: impl F32x8Ops,
    args: &AppendArgs,
    operand: &AppendOperand,
    [source_layout, cache_layout]: &[HeadLayout; 2],
    token: u32,
    [page, slot]: [u32; 2],
    [scratch, scaled_row]: &mut [MaxHeadBuffer; 2],
) {
    let block_offset = i64::from(slot >> args.block_shift) * operand.slot_block_stride;
    for head in 0..args.kv_heads {
        let source_address = operand.source.compute_address([token, head]);
        let cache_address = operand
            .cache
            .compute_address([page, slot, head])
            .wrapping_add_signed(block_offset);
        // SAFETY: the caller guarantees that both heads are in bounds, and that the destination is exclusive.
        unsafe {
            if operand.converts == 0 {
                with_format!(any source_layout.dtype, format => {
                    let vectors = source_layout.read(format, source_address, scratch);
                    cache_layout.write(cache_address, |destination| destination.copy_from_slice(vectors));
                });
                continue;
            }
            let scale = operand.scales.read_or(page, head, operand.scale);
            with_format!(non_fp8 source_layout.dtype, format => {
                let vectors = source_layout.read(format, source_address, scratch);
                for (scaled, &vector) in scaled_row.iter_mut().zip(vectors) {
                    *scaled = ops.div_scalar(format.upcast(ops, vector), scale);
                }
            });
            // `check_on_host` verified that the values are 0, so each quotient is 0 / 0.
            if scale == 0.0 {
                scaled_row[..operand.head_chunks.divisor as usize].fill([0.0; 8]);
            }
            with_format!(any cache_layout.dtype, format => cache_layout.write(cache_address, #[inline(always)] |destination| {
                for (destination, &vector) in destination.iter_mut().zip(&*scaled_row) {
                    *destination = format.downcast(ops, vector);
                }
            }));
        }
    }
}
