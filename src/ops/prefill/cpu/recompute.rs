//! Recomputes one row in f64, if the SIMD kernel's output is not finite although its logits are.
//!
//! That kernel multiplies a masked V row by a probability of 0, which gives NaN if V is not finite, and
//! its f32 accumulators can overflow. This one never loads a masked V row.

use bytemuck::Zeroable;

use super::accumulator::RowAccumulator;
use super::job::{Job, KvAddresses, SoftmaxState};
use super::panel::{BLOCK_N, RowBuffer};
use crate::cpu::formats::{FloatFormat, with_format};
use crate::cpu::head_layout::HeadLayout;
use crate::cpu::simd::Portable;

/// Whether a row's result needs [`recompute_row`].
#[inline(always)]
pub fn needs_recomputation(values: &[f32], softmax: SoftmaxState) -> bool {
    // An integer maximum vectorizes to two instructions per vector. A fold of `is_finite` also packs masks.
    let magnitude_bits = values.iter().map(|value| value.to_bits() & 0x7fff_ffff);
    let has_non_finite = magnitude_bits.fold(0, u32::max) >= f32::INFINITY.to_bits();
    has_non_finite && softmax.row_sum.is_finite()
}

/// Returns the result of row `row` of the job's tile for `kv_head`.
///
/// # Safety
/// `job` must be valid, and contain `kv_head` and `row`.
#[cold]
#[inline(never)]
pub unsafe fn recompute_row(job: &Job, kv_head: u32, row: u32) -> (RowBuffer, SoftmaxState) {
    let (params, args, token) = (job.params, job.params.args, job.get_token(row));
    let [mut query, mut key_row, mut value_row, mut scratch] = [RowBuffer::zeroed(); 4];
    let (mut addresses, mut accumulator) = (KvAddresses::zeroed(), RowAccumulator::EMPTY);
    let blocks = job.split_kv_blocks(BLOCK_N);
    // SAFETY: the caller guarantees that the job is valid and contains the row and the head;
    // `compute_unmasked_keys` and `compute_kv_addresses` yield only keys and pages of the job.
    unsafe {
        let q_address = args.q.compute_address(job.get_token_and_head(kv_head, row));
        let query = load_head(&params.q_layout, q_address, &mut query, &mut scratch);
        for block in (0..blocks.block_count).map(|index| blocks.get(index)) {
            let unmasked = job.compute_unmasked_keys(token, &block);
            job.compute_kv_addresses(block.clone(), &mut addresses);
            for key in (0..block.len()).filter(|key| unmasked >> key & 1 != 0) {
                let [k_address, v_address] =
                    [(0, &args.k), (1, &args.v)].map(|(operand_index, cache)| {
                        let offset = i64::from(kv_head) * cache.strides[2];
                        addresses.k_and_v[operand_index][key].wrapping_add_signed(offset)
                    });
                let ([k_layout, v_layout], page) = (&params.kv_layouts, addresses.pages[key]);
                let key_row = load_head(k_layout, k_address, &mut key_row, &mut scratch);
                let value_row = load_head(v_layout, v_address, &mut value_row, &mut scratch);

                let mut score = compute_dot_f64(query, key_row);
                if let Some(logits) = &params.logits {
                    let position = job.get_first_key_position(&block) + key;
                    score = logits.compute_logit_f64(job, (kv_head, row), (page, position), score);
                }
                let v_scale = match args.v_scale.page_stride {
                    0 => 1.0,
                    _ => args.v_scale.read(page, kv_head).into(),
                };
                accumulator.merge_scaled(params.softmax_scale, value_row, v_scale, score, 1.0);
            }
        }
    }
    accumulator.normalize_to_f32()
}

/// Upcasts the head at `address` into `row`, and returns its elements.
///
/// # Safety
/// `address` must be the start of a readable head with this `layout`.
unsafe fn load_head<'a>(
    layout: &HeadLayout,
    address: u64,
    row: &'a mut RowBuffer,
    scratch: &mut RowBuffer,
) -> &'a [f32] {
    let vector_count = with_format!(any layout.dtype, format => {
        // SAFETY: the caller guarantees that `address` starts such a head, and `format` is its type.
        let vectors = unsafe { layout.read(format, address, scratch) };
        format.upcast_row(Portable::<8, false, false>, vectors, row);
        vectors.len()
    });
    row[..vector_count].as_flattened()
}

fn compute_dot_f64(a: &[f32], b: &[f32]) -> f64 {
    let products = a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b));
    products.sum()
}
