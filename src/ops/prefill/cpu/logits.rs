//! The logits transform from q.k to logits: Q and K scales, soft cap and ALiBi.
//!
//! No other file of the CPU kernel knows these options. A new one is a field of [`LogitsParams`], applied in
//! [`LogitsParams::compute_logit_f64`] and [`LogitsTransform::apply`]. Each destructures its options
//! exhaustively, so that an option that is left out is a compile error.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::job::Job;
use super::mask::KeyBitset;
use super::panel::{BLOCK_N, MAX_PANEL_VECTORS, SoftmaxScale};
use super::panel_storage::{PanelBuffer, PanelLayout};
use crate::abi::{
    hiptile_prefill_args as PrefillArgs, hiptile_prefill_factors as PerHeadTensor,
    hiptile_prefill_options as KernelOptions,
};
use crate::cpu::math::tanh_base2;
use crate::cpu::simd::{MAX_LANE_COUNT, Simd};
use crate::ops::prefill::features::Features;

/// The options of a call that change its logits. A tensor with address 0 is absent, as is a `soft_cap` of 0.
#[derive(Clone, Copy)]
pub struct LogitsParams<'a> {
    /// The part of the softmax scale that is applied to q.k, and not folded into the exponential.
    prescale: f32,
    q_scale: &'a PerHeadTensor,
    k_scale: &'a PerHeadTensor,
    soft_cap: f32,
    alibi_slopes: &'a PerHeadTensor,
}

impl<'a> LogitsParams<'a> {
    /// Returns the scale to fold into the exponential, and the transform if the call needs one. While the
    /// transform is linear, the scale's magnitude goes into the exponential, where it cannot overflow.
    pub fn from_args(args: &'a PrefillArgs) -> (SoftmaxScale, Option<Self>) {
        let KernelOptions {
            prescale,
            ref q_scale,
            ref k_scale,
            soft_cap,
            ref alibi_slopes,
            // Masking: job.rs and mask.rs.
            mask: _,
            kept_keys: _,
            // Addressing: mod.rs and job.rs.
            k_block_stride: _,
            v_block_stride: _,
            block_shift: _,
            // Only for GPU kernels. The CPU derives them from `ProblemShape` and the fields above.
            q_format: _,
            cache_format: _,
            q_is_chunks: _,
            k_is_chunks: _,
            v_is_chunks: _,
            shapes_logits: _,
        } = args.options;
        let scale = prescale * args.scale;
        let features = Features::from_bits_retain(args.features);
        let is_linear = !features.contains(Features::LOGITS_TRANSFORM);
        let (magnitude, prescale) = match is_linear {
            true if scale == 0.0 => (0.0, 0.0),
            true => (scale.abs(), scale.signum()),
            false => (1.0, scale),
        };
        let is_identity = is_linear && scale > 0.0 && !features.contains(Features::QK_SCALE_TENSOR);
        let params = Self {
            prescale,
            q_scale,
            k_scale,
            soft_cap,
            alibi_slopes,
        };
        (
            SoftmaxScale::new(magnitude),
            (!is_identity).then_some(params),
        )
    }

    /// Writes the K scale of each of `pages` to `k_scales`, for [`LogitsTransform::apply`].
    ///
    /// # Safety
    /// `pages` and `kv_head` must be in bounds for the K cache.
    #[inline(always)]
    pub unsafe fn load_k_scales(&self, pages: &[u32], kv_head: u32, k_scales: &mut [f32]) {
        for (k_scale, &page) in k_scales.iter_mut().zip(pages) {
            // SAFETY: `self.k_scale` has an element for each page and KV head of the cache.
            *k_scale = unsafe { self.k_scale.read_or(page, kv_head, 1.0) };
        }
    }

    /// The transform in f64, of the product `qk` of `row` and the key at `key_position`, which is on `page`.
    ///
    /// # Safety
    /// `job` must be valid, and contain `kv_head`, `row` and the key.
    pub unsafe fn compute_logit_f64(
        &self,
        job: &Job,
        (kv_head, row): (u32, u32),
        (page, key_position): (u32, usize),
        qk: f64,
    ) -> f64 {
        let Self {
            prescale,
            q_scale,
            k_scale,
            soft_cap,
            alibi_slopes,
        } = *self;
        let [_, head] = job.get_token_and_head(kv_head, row);
        let head_in_group = head % job.params.gqa_group_size.divisor();
        // SAFETY: the heads and the page of a valid job are in bounds for these tensors.
        let [q_scale, k_scale, slope] = unsafe {
            [
                q_scale.read_or(kv_head, head_in_group, 1.0),
                k_scale.read_or(page, kv_head, 1.0),
                alibi_slopes.read_or(0, head, 0.0),
            ]
        }
        .map(f64::from);

        let mut logit = qk * (q_scale * f64::from(prescale)) * k_scale;
        if soft_cap != 0.0 {
            logit = f64::from(soft_cap) * (logit / f64::from(soft_cap)).tanh();
        }
        let query_position = job.get_query_position(job.get_token(row));
        logit - slope * query_position.abs_diff(key_position as i64) as f64
    }
}

/// The per-lane state of the transform, for the rows of one panel.
#[derive(Zeroable)]
#[repr(C)]
pub struct LogitsTransform {
    /// `prescale * q_scale`.
    q_scales: PanelBuffer<1>,
    negated_slopes: PanelBuffer<1>,
    alibi_origins: [AlibiOrigin; MAX_PANEL_VECTORS * MAX_LANE_COUNT],
}

/// A row's ALiBi bias is computed relative to its maximum, so that the dominant logits stay near 0 and keep
/// their precision.
#[derive(Clone, Copy, Zeroable)]
struct AlibiOrigin {
    query_position: i64,
    max_bias_distance: i64,
}

impl LogitsTransform {
    /// # Safety
    /// `job` must be valid, and `layout` one of its panels.
    pub unsafe fn initialize(&mut self, params: &LogitsParams, job: &Job, layout: &PanelLayout) {
        let (kv_head, gqa_group_size) = (layout.kv_head, job.params.gqa_group_size.divisor());
        let q_scales: &mut [f32] = cast_slice_mut(&mut self.q_scales);
        let negated_slopes: &mut [f32] = cast_slice_mut(&mut self.negated_slopes);
        for (row_index, row) in layout.rows.clone().enumerate() {
            let lanes = row_index * layout.lanes_per_row..(row_index + 1) * layout.lanes_per_row;
            let [_, head] = job.get_token_and_head(kv_head, row);
            let head_in_group = head - kv_head * gqa_group_size;
            // SAFETY: the row belongs to the valid job, so its token and head are in bounds.
            unsafe {
                let q_scale = params.q_scale.read_or(kv_head, head_in_group, 1.0);
                q_scales[lanes.clone()].fill(params.prescale * q_scale);
                if params.alibi_slopes.address != 0 {
                    let (slope, token) = (params.alibi_slopes.read(0, head), job.get_token(row));
                    negated_slopes[lanes.clone()].fill(-slope);
                    self.alibi_origins[lanes].fill(AlibiOrigin {
                        query_position: job.get_query_position(token),
                        max_bias_distance: find_max_bias_distance(job, token, slope),
                    });
                }
            }
        }
    }

    /// Adds to `row_max` the constant that [`apply`](Self::apply) omits from every logit of `row`.
    pub fn restore_row_max(
        &self,
        params: &LogitsParams,
        layout: &PanelLayout,
        row: u32,
        row_max: &mut f64,
    ) {
        if params.alibi_slopes.address != 0 {
            let lane = (row - layout.rows.start) as usize * layout.lanes_per_row;
            let negated_slope = cast_slice::<_, f32>(&self.negated_slopes)[lane];
            *row_max +=
                f64::from(negated_slope) * self.alibi_origins[lane].max_bias_distance as f64;
        }
    }

    /// Converts `scores` from q.k to logits. `scores` and `k_scales` start at the key at `first_key_position`.
    /// Each of a row's `lanes_per_row` lanes gets an equal fraction of the logit, as they are summed later.
    pub fn apply<S: Simd>(
        &self,
        simd: S,
        params: &LogitsParams,
        layout: &PanelLayout,
        first_key_position: usize,
        k_scales: &[f32],
        scores: &mut [S::Vector],
    ) {
        let LogitsParams {
            soft_cap,
            alibi_slopes,
            // Already in `self.q_scales` and `k_scales`.
            prescale: _,
            q_scale: _,
            k_scale: _,
        } = *params;
        let has_alibi = alibi_slopes.address != 0;
        // The distance to key `i` is the maximum of `left_distance - i` and `right_distance + i`.
        let mut distances = PanelBuffer::<2>::zeroed();
        if has_alibi {
            let (left_distances, right_distances) =
                cast_slice_mut::<_, f32>(&mut distances).split_at_mut(layout.lane_count);
            let lanes = left_distances.iter_mut().zip(right_distances);
            for ((left_distance, right_distance), origin) in lanes.zip(self.alibi_origins) {
                let relative_position = origin.query_position - first_key_position as i64;
                *left_distance = (relative_position - origin.max_bias_distance) as f32;
                *right_distance = (-relative_position - origin.max_bias_distance) as f32;
            }
        }
        simd.with_target_features(
            #[inline(always)]
            || {
                let vector_count = layout.vector_count;
                let inverse_lanes_per_row = (layout.lanes_per_row as f32).recip();
                let distances: &[S::Vector] = cast_slice(&distances);
                for n in 0..vector_count {
                    let input_scale = if soft_cap == 0.0 {
                        inverse_lanes_per_row
                    } else {
                        2.0 * LOG2_E / soft_cap
                    };
                    let q_scale = simd.mul(cast_slice(&self.q_scales)[n], simd.splat(input_scale));
                    let negated_slope = cast_slice(&self.negated_slopes)[n];
                    let negated_slope = simd.mul(negated_slope, simd.splat(inverse_lanes_per_row));
                    let mut left_distance = distances[n];
                    let mut right_distance = distances[vector_count + n];
                    for (scores, &k_scale) in scores.chunks_exact_mut(vector_count).zip(k_scales) {
                        let qk = match layout.lanes_per_row {
                            1 => scores[n],
                            2 => simd.sum_lane_groups::<2>(scores[n]),
                            _ => simd.sum_lane_groups::<4>(scores[n]),
                        };
                        let mut logit = simd.mul(qk, simd.mul(q_scale, simd.splat(k_scale)));
                        if soft_cap != 0.0 {
                            let tanh = tanh_base2(simd, logit);
                            logit = simd.mul(tanh, simd.splat(soft_cap * inverse_lanes_per_row));
                        }
                        if has_alibi {
                            let distance = simd.max(left_distance, right_distance);
                            logit = simd.mul_add(negated_slope, distance, logit);
                            left_distance = simd.sub(left_distance, simd.splat(1.0));
                            right_distance = simd.add(right_distance, simd.splat(1.0));
                        }
                        scores[n] = logit;
                    }
                }
            },
        );
    }
}

/// The distance from `token` to its unmasked key with the largest ALiBi bias in the tile: the nearest key, or
/// the farthest if `slope` is negative.
///
/// # Safety
/// `job` must be valid, and contain `token`.
unsafe fn find_max_bias_distance(job: &Job, token: u32, slope: f32) -> i64 {
    let query_position = job.get_query_position(token);
    // The extremes are the first and last unmasked key on each side of the query.
    let list_candidates = |block: Range<usize>| {
        // SAFETY: the job is valid, and contains `token` and `block`.
        let unmasked = unsafe { job.compute_unmasked_keys(token, &block) };
        let query_offset = query_position - job.get_first_key_position(&block) as i64;
        let left_key_count = query_offset.clamp(0, BLOCK_N as i64) as u32;
        let left_keys = unmasked & !KeyBitset::MAX.unbounded_shl(left_key_count);
        [left_keys, unmasked & !left_keys]
            .into_iter()
            .filter(|&keys| keys != 0)
            .flat_map(|keys| [keys.trailing_zeros(), keys.ilog2()])
            .map(move |key| (query_offset - i64::from(key)).abs())
    };
    let blocks = job.split_kv_blocks(BLOCK_N);
    let distances = (0..blocks.block_count).flat_map(|index| list_candidates(blocks.get(index)));
    if slope < 0.0 {
        distances.max()
    } else {
        distances.min()
    }
    .unwrap_or(0)
}
