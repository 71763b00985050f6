//! The CPU kernel of `merge_states`.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use crate::abi::hiptile_merge_state as State;
use crate::cpu::formats::{FloatFormat, with_format};
use crate::cpu::head_layout::{HeadLayout, MaxHeadBuffer};
use crate::cpu::simd::{F32x8Ops, Simd, with_f32x8_ops};
use crate::cpu::threads;
use crate::{DType, Result};

/// A job has whole tokens, so this is rounded up to a multiple of `head_count * head_dim`.
const ELEMENTS_PER_JOB: u32 = 1 << 17;

/// Returns the softmax weights of two LSEs, and their log-sum-exp. An LSE of -inf has weight 0.
pub fn merge_lse([a, b]: [f64; 2]) -> ([f32; 2], f64) {
    if a == f64::NEG_INFINITY && b == a {
        return ([0.0; 2], a);
    }
    let weight_ratio = (-(a - b).abs() as f32).exp();
    let (max_weight, lse_increment) = (
        (1.0 + weight_ratio).recip(),
        f64::from((1.0 + weight_ratio).ln()),
    );
    if a >= b {
        ([max_weight, weight_ratio * max_weight], a + lse_increment)
    } else {
        ([weight_ratio * max_weight, max_weight], b + lse_increment)
    }
}

/// The weights of two states and their merged LSE. An infinite LSE marks an empty state.
#[inline(always)]
fn compute_merge_weights(lses: [f32; 2]) -> ([f32; 2], f64) {
    let (weights, lse) =
        merge_lse(lses.map(|lse| if lse == f32::INFINITY { -lse } else { lse }.into()));
    // Weights that are rounded separately can sum to more than 1, which overflows the largest f32.
    let weights = match weights {
        [0.0, 0.0] => weights,
        [weight_a, weight_b] if weight_a >= weight_b => [1.0 - weight_b, weight_b],
        [weight_a, _] => [weight_a, 1.0 - weight_a],
    };
    (weights, lse)
}

/// # Safety
/// The states must be non-empty host tensors of `dtype` and these lengths. `merged` must be exclusive,
/// except that its `out` may be exactly that of an input.
pub(super) unsafe fn merge(
    inputs: &[State; 2],
    merged: &State,
    dtype: DType,
    [token_count, head_count, head_dim]: [u32; 3],
) -> Result<()> {
    let layouts = [&inputs[0], &inputs[1], merged]
        .map(|state| HeadLayout::new(dtype, head_dim, state.out.strides[2]));
    let tokens_per_job = ELEMENTS_PER_JOB.div_ceil(head_count * head_dim);
    let thread_count = threads::choose_streaming_thread_count(
        u64::from(token_count) * u64::from(head_count * head_dim),
    );
    threads::parallel_for(
        thread_count,
        token_count.div_ceil(tokens_per_job) as usize,
        |job_index| {
            let (first_token, mut scratch) = (
                job_index as u32 * tokens_per_job,
                bytemuck::Zeroable::zeroed(),
            );
            with_f32x8_ops!(simd => simd.with_target_features(#[inline(always)] || {
                for token in first_token..token_count.min(first_token + tokens_per_job) {
                    for head in 0..head_count {
                        // SAFETY: the row is in bounds, and belongs to no other job.
                        with_format!(non_fp8 dtype, format => unsafe {
                            merge_row(simd, format, inputs, merged, &layouts, [token, head], &mut scratch);
                        });
                    }
                }
            }));
            Ok(())
        },
    )
}

/// # Safety
/// As [`merge`], and `index` must be an in-bounds token and head that no other thread accesses.
#[inline(always)]
unsafe fn merge_row(
    ops: impl F32x8Ops,
    format: impl FloatFormat,
    [a, b]: &[State; 2],
    merged: &State,
    layouts: &[HeadLayout; 3],
    index: [u32; 2],
    [scratch_a, scratch_b]: &mut [MaxHeadBuffer; 2],
) {
    // SAFETY: the caller guarantees that the row is in bounds, and exclusive in `merged`.
    unsafe {
        let read_lse = |state: &State| {
            with_exposed_provenance::<f32>(state.lse.compute_address(index) as usize).read()
        };
        let (weights, lse) = compute_merge_weights([read_lse(a), read_lse(b)]);
        with_exposed_provenance_mut::<f32>(merged.lse.compute_address(index) as usize)
            .write(lse as f32);

        let out_address = merged.out.compute_address(index);
        let a = read_row(
            format,
            &layouts[0],
            a.out.compute_address(index),
            out_address,
            scratch_a,
        );
        let b = read_row(
            format,
            &layouts[1],
            b.out.compute_address(index),
            out_address,
            scratch_b,
        );
        layouts[2].write(
            out_address,
            #[inline(always)]
            |vectors| {
                for ((vector, &a), &b) in vectors.iter_mut().zip(a).zip(b) {
                    let (a, b) = (
                        apply_weight(ops, format, a, weights[0]),
                        apply_weight(ops, format, b, weights[1]),
                    );
                    *vector = format.downcast(ops, ops.add_f32x8(a, b));
                }
            },
        );
    }
}

/// [`HeadLayout::read`], which copies the row to `scratch` if it aliases the output at `out_address`.
///
/// # Safety
/// As [`HeadLayout::read`].
#[inline(always)]
unsafe fn read_row<'a, F: FloatFormat>(
    format: F,
    layout: &HeadLayout,
    address: u64,
    out_address: u64,
    scratch: &'a mut MaxHeadBuffer,
) -> &'a [[F::Element; 8]] {
    // SAFETY: the caller guarantees that the row is readable. A contiguous row needs no `scratch`.
    unsafe {
        if address != out_address || !layout.is_contiguous() {
            return layout.read(format, address, scratch);
        }
        let row = layout.read(format, address, &mut []);
        let copy = &mut bytemuck::cast_slice_mut(scratch)[..row.len()];
        copy.copy_from_slice(row);
        copy
    }
}

/// Returns 0 if `weight` is 0, because the `out` of an empty state may contain NaN.
#[inline(always)]
fn apply_weight<F: FloatFormat>(
    ops: impl F32x8Ops,
    format: F,
    values: [F::Element; 8],
    weight: f32,
) -> [f32; 8] {
    if weight == 0.0 {
        [0.0; 8]
    } else {
        ops.mul_scalar(format.upcast(ops, values), weight)
    }
}
