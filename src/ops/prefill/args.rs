//! Validates a call's outputs and options, and lowers them to [`Features`] and kernel arguments.
//!
//! Both option structs are destructured without `..`, so a new option does not compile until it is handled here.

use super::features::Features;
use super::shape::{ProblemShape, ValidatedQkv};
use super::{PlanOptions, RunOptions};
use crate::abi::{
    hiptile_divisor, hiptile_prefill_args as PrefillArgs, hiptile_prefill_factors as PerHeadTensor,
    hiptile_prefill_options as KernelOptions, hiptile_strided4,
};
use crate::descriptor::MagicDivisor;
use crate::kv_cache::AttentionWindow;
use crate::kv_cache::layout::{KvCacheLayout, is_vectorizable};
use crate::ops::per_head_tensor::{self, check_finite, lower_scale};
use crate::{DType, Error, Result, View, ViewMut};

/// Kernels fold `scale` into the softmax exponent, after masking and the row maximum. That is valid only
/// for a positive scale in this range; any other is applied to each logit.
const FOLDABLE_SCALE_RANGE: std::ops::Range<f32> = 1e-18..1e18;

/// Up to this `window_left + window_right`, a kernel with more warps and a smaller `block_n` is faster.
const MAX_SHORT_WINDOW: i64 = 256;

/// Returns a placeholder for `value == 0`, which occurs only for an empty batch and is never used.
pub(super) fn make_divisor(value: u32) -> hiptile_divisor {
    MagicDivisor::new(value).map(Into::into).unwrap_or_default()
}

impl PlanOptions<'_> {
    /// The features that are known when a batch is planned.
    pub(super) fn compute_features(&self, shape: &ProblemShape) -> Features {
        let Self {
            causal,
            window,
            kept_tokens,
            ref mask,
            batch_invariant,
            capacity,
        } = *self;
        let AttentionWindow {
            window_left,
            window_right,
            sink_token_count,
        } = AttentionWindow::new(causal, window, kept_tokens);
        let window_size = i64::from(window_left) + i64::from(window_right);
        let mut features = Features::empty();
        features.set(Features::CAUSAL, causal);
        features.set(Features::SLIDING_WINDOW, window != (None, None));
        features.set(Features::SHORT_WINDOW, window_size <= MAX_SHORT_WINDOW);
        features.set(Features::SINK_TOKENS, sink_token_count != 0);
        features.set(Features::CUSTOM_MASK, mask.is_some());
        features.set(Features::BATCH_INVARIANT, batch_invariant);
        features.set(Features::STORED_WORK_LIST, capacity.is_some());
        features.set(Features::FP8_Q, shape.q_dtype.is_fp8());
        features.set(Features::FP8_KV, shape.cache_dtype.is_fp8());
        let is_other_fp8 = |dtype: DType| dtype.is_fp8() && dtype != DType::F8E4M3Fn;
        features.set(
            Features::OTHER_FP8_FORMAT,
            is_other_fp8(shape.q_dtype) || is_other_fp8(shape.cache_dtype),
        );
        features
    }
}

impl ValidatedQkv<'_> {
    /// Builds all kernel arguments except the plan's arrays and counts. `mask_address` is 0 without a mask.
    pub fn build_args(
        &self,
        options: &RunOptions<'_>,
        plan_features: Features,
        window: AttentionWindow,
        mask_address: u64,
        out: &ViewMut<'_>,
        lse: Option<&ViewMut<'_>>,
    ) -> Result<PrefillArgs> {
        let RunOptions {
            scale,
            soft_cap,
            sinks,
            alibi_slopes,
            q_scale,
            k_scale,
            v_scale,
        } = options;
        let (shape, lengths) = (self.shape, self.out_lengths());
        let out_is_vectorizable = is_vectorizable(&out.view(), 2).into();
        let out = self.lower_output("out", out, shape.out_dtype, &lengths)?;
        let lse_is_f64 = lse.is_some_and(|lse| lse.view().dtype() == DType::F64);
        let lse_dtype = if lse_is_f64 { DType::F64 } else { DType::F32 };
        let lse = lse
            .map(|lse| self.lower_output("lse", lse, lse_dtype, &lengths[..2]))
            .transpose()?;

        let (q_scalar, q_scale) = lower_scale("q_scale", q_scale, |view| self.lower_q_scale(view))?;
        let (k_scalar, k_scale) = lower_scale("k_scale", k_scale, |view| {
            self.lower_cache_scale("k_scale", view)
        })?;
        let (out_scale, v_scale) = lower_scale("v_scale", v_scale, |view| {
            self.lower_cache_scale("v_scale", view)
        })?;
        let scale = scale.map_or(f64::from(shape.head_dim).sqrt().recip(), f64::from);
        let scale = check_finite(
            "scale",
            (scale * f64::from(q_scalar) * f64::from(k_scalar)) as f32,
        )?;
        let soft_cap = soft_cap.map_or(Ok(0.0), check_soft_cap)?;
        let alibi_slopes = self.lower_per_head("alibi_slopes", alibi_slopes)?;
        let sinks = self.lower_per_head("sinks", sinks)?;

        let (k, v) = (self.k, self.v);
        let q_is_vectorizable = is_vectorizable(&self.qkv.q, 2);
        let is_vectorized = q_is_vectorizable && k.is_vectorizable && v.is_vectorizable;
        let has_logits_transform = soft_cap != 0.0 || alibi_slopes.address != 0;
        let has_qk_scale_tensor = q_scale.address != 0 || k_scale.address != 0;
        let has_per_head_v_scale = v_scale.address != 0 && v_scale.page_stride == 0;
        let mut features = plan_features;
        // An update may add or remove the plan's mask.
        features.set(Features::CUSTOM_MASK, mask_address != 0);
        features.set(Features::UNVECTORIZED_QKV, !is_vectorized);
        let has_16_byte_rows = |cache: &hiptile_strided4, row_bytes: u32| {
            let strides = cache.strides[..3]
                .iter()
                .map(|stride| stride.cast_unsigned());
            strides
                .chain([cache.origin, row_bytes.into()])
                .all(|bytes| bytes.is_multiple_of(16))
        };
        features.set(
            Features::UNALIGNED_FP8_KV,
            shape.cache_dtype.is_fp8()
                && !(has_16_byte_rows(&k.lowered, shape.head_dim)
                    && has_16_byte_rows(&v.lowered, shape.head_dim_v)),
        );
        features.set(
            Features::BLOCKED_KV,
            k.block_stride != 0 || v.block_stride != 0,
        );
        features.set(
            Features::UNFOLDABLE_SCALE,
            !FOLDABLE_SCALE_RANGE.contains(&scale),
        );
        features.set(Features::QK_SCALE_TENSOR, has_qk_scale_tensor);
        features.set(Features::LOGITS_TRANSFORM, has_logits_transform);
        features.set(Features::ATTENTION_SINKS, sinks.address != 0);
        features.set(
            Features::OUTPUT_SCALE,
            out_scale != 1.0 || has_per_head_v_scale,
        );
        features.set(Features::PER_PAGE_V_SCALE, v_scale.page_stride != 0);
        let has_custom_logits = features.intersects(Features::CUSTOM_LOGITS);

        let get_format = |dtype: DType| {
            dtype
                .to_abi_format()
                .expect("`validate` accepts only floating-point dtypes")
        };
        Ok(PrefillArgs {
            q: self.qkv.q.make_strided4(),
            out,
            k: k.lowered,
            v: v.lowered,
            lse: lse.unwrap_or_default(),
            group: make_divisor(shape.gqa_group_size),
            page_size: make_divisor(shape.page_size),
            kv_heads: shape.kv_head_count,
            head_dim: shape.head_dim,
            value_dim: shape.head_dim_v,
            tokens: self.token_count,
            pages: self.page_count,
            left: window.window_left,
            right: window.window_right,
            scale: if has_custom_logits { 1.0 } else { scale },
            out_scale,
            features: features.bits(),
            out_is_vectors: out_is_vectorizable,
            lse_is_f64: lse_is_f64.into(),
            sinks,
            v_scale,
            options: KernelOptions {
                q_scale,
                alibi_slopes,
                k_scale,
                mask: mask_address,
                k_block_stride: k.block_stride,
                v_block_stride: v.block_stride,
                block_shift: KvCacheLayout::compute_block_shift(shape.cache_dtype.bytes()),
                q_format: get_format(shape.q_dtype),
                cache_format: get_format(shape.cache_dtype),
                q_is_chunks: q_is_vectorizable.into(),
                k_is_chunks: k.is_vectorizable.into(),
                v_is_chunks: v.is_vectorizable.into(),
                kept_keys: window.sink_token_count,
                shapes_logits: has_custom_logits.into(),
                prescale: if has_custom_logits { scale } else { 1.0 },
                soft_cap,
            },
            ..PrefillArgs::default()
        })
    }

    fn lower_output(
        &self,
        name: &'static str,
        output: &ViewMut<'_>,
        dtype: DType,
        lengths: &[i64],
    ) -> Result<hiptile_strided4> {
        let view = output.view();
        view.check_stream(name, self.qkv.q.stream())?;
        view.check_dtype(name, dtype)?;
        view.check_lengths(name, lengths)
            .map(|()| view.make_strided4())
    }

    fn lower_per_head(&self, name: &'static str, view: &Option<View<'_>>) -> Result<PerHeadTensor> {
        let head_count = self.out_lengths()[1];
        view.as_ref().map_or(Ok(PerHeadTensor::default()), |&view| {
            view.check_lengths(name, &[head_count])?;
            per_head_tensor::lower_per_head(
                name,
                view,
                [1, head_count],
                "one for each query head",
                self.qkv.q.stream(),
            )
        })
    }

    /// Lowers `q_scale` as [kv_head_count, gqa_group_size].
    fn lower_q_scale(&self, view: View<'_>) -> Result<PerHeadTensor> {
        let lengths @ [kv_head_count, gqa_group_size] =
            [self.shape.kv_head_count, self.shape.gqa_group_size].map(i64::from);
        let expected_shapes = format!(
            "one value, [{}] for the query heads or [{kv_head_count}] for their groups",
            kv_head_count * gqa_group_size
        );
        let grouped = match *view.lengths() {
            _ if view.descriptor().elements() == 1 => view,
            [head_count] if head_count == kv_head_count * gqa_group_size => {
                view.map(|layout| layout.split(0, &lengths))?
            }
            [head_count] if head_count == kv_head_count => view.map(|layout| layout.insert(1))?,
            _ => {
                return Err(
                    view.make_shape_error("q_scale", format!("it must be {expected_shapes}"))
                );
            }
        };
        per_head_tensor::lower_per_head(
            "q_scale",
            grouped,
            lengths,
            &expected_shapes,
            self.qkv.q.stream(),
        )
    }

    fn lower_cache_scale(&self, name: &'static str, view: View<'_>) -> Result<PerHeadTensor> {
        per_head_tensor::lower_per_page(
            name,
            view,
            [self.page_count, self.shape.kv_head_count],
            self.qkv.q.stream(),
        )
    }
}

fn check_soft_cap(value: f32) -> Result<f32> {
    if FOLDABLE_SCALE_RANGE.contains(&value) {
        return Ok(value);
    }
    let expected = format!(
        "it must be from {:e} to {:e}; omit it to disable the cap",
        FOLDABLE_SCALE_RANGE.start, FOLDABLE_SCALE_RANGE.end
    );
    Err(Error::Argument {
        name: "soft_cap",
        value: value.to_string(),
        expected,
    })
}
