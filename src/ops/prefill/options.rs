//! The options that a plan fixes for a batch, and those that may differ in each layer's run.
//!
//! The C library, the command and the Python extension derive their options from these declarations.

use super::Capacity;
use super::option_fields::{
    OptionField, OptionKind, OptionValue, declare_options, make_kind_error,
    make_unknown_option_error,
};
use crate::View;
use crate::kv_cache::AttentionWindow;

declare_options! {
    /// Masking and scheduling options. Query `i` of a sequence has position `p = kv_len - q_len + i`.
    pub struct PlanOptions<'a> {
        /// Causal masking: the query at position p attends only to keys j <= p.
        causal: Flag,
        /// Sliding window (left, right): the query at position p attends only to keys
        /// p - left <= j <= p + right. `None` is unbounded. A model's window of W tokens is left = W - 1.
        window: Window,
        /// The number of leading keys (sink tokens) that the left side of the window does not mask.
        kept_tokens: Count,
        /// A custom mask: each sequence's [q_len, kv_len] block, flattened and concatenated. It is bool or
        /// u8, on the host or the plan's stream, and applies in addition to `causal` and `window`. The plan
        /// keeps a copy.
        mask: Tensor,
        /// Makes each sequence's results bitwise independent of the rest of the batch. It disables prefix
        /// sharing and restricts load balancing.
        batch_invariant: Flag,
        /// The largest batch that a plan accepts. Its workspace then never moves, so a graph that has
        /// captured a run replays the batch of the latest update. Either every batch has a mask or none has;
        /// masks get up to 256 MiB, or the size of the first.
        capacity: Capacity,
    }
}

declare_options! {
    /// Logit and dequantization options. Tensors are f32, bf16 or f16, on the stream of `q`.
    ///
    /// A logit is `scale * q.k`, then `soft_cap * tanh(logit / soft_cap)`, then minus `slope * |p - j|`.
    pub struct RunOptions<'a> {
        /// The softmax scale, by default 1 / sqrt(head size). It may be any finite number.
        scale: Float,
        /// Replaces each logit with soft_cap * tanh(logit / soft_cap). It must be positive.
        soft_cap: Float,
        /// Attention sinks: one extra logit for each query head, which adds only to the softmax denominator.
        sinks: Tensor,
        /// The ALiBi slope of each query head.
        alibi_slopes: Tensor,
        /// Multiplies the stored values of `q`. A tensor may have one value per query head or per KV head.
        q_scale: Scale,
        /// Multiplies the stored values of `k_cache`.
        k_scale: Scale,
        /// Multiplies the stored values of `v_cache`.
        v_scale: Scale,
    }
}

impl PlanOptions<'_> {
    pub(super) fn get_attention_window(&self) -> AttentionWindow {
        AttentionWindow::new(self.causal, self.window, self.kept_tokens)
    }
}

/// The dequantization scale that a tensor's stored values are multiplied by.
#[derive(Debug, Clone, Copy)]
#[allow(
    clippy::large_enum_variant,
    reason = "a few live on the stack for a call"
)]
pub enum Scale<'a> {
    /// One finite number.
    Value(f32),
    /// f32, bf16 or f16 on the call's stream: one value, or one per head. A cache's scale may also be
    /// [pages, KV heads].
    Tensor(View<'a>),
}

impl<'a> Scale<'a> {
    /// Returns the view of a [`Scale::Tensor`].
    pub fn tensor(&self) -> Option<&View<'a>> {
        match self {
            Self::Value(_) => None,
            Self::Tensor(view) => Some(view),
        }
    }
}

impl From<f32> for Scale<'_> {
    fn from(value: f32) -> Self {
        Self::Value(value)
    }
}

impl<'a> From<View<'a>> for Scale<'a> {
    fn from(view: View<'a>) -> Self {
        Self::Tensor(view)
    }
}
