//! The features that a call uses and a kernel supports. The build script also compiles this file.

bitflags::bitflags! {
    /// The properties of a call that a kernel has to implement. `args.rs` derives them from the options.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Features: u32 {
        const CAUSAL = 1 << 0;
        const SLIDING_WINDOW = 1 << 1;
        /// `window_left + window_right` is at most `MAX_SHORT_WINDOW`.
        const SHORT_WINDOW = 1 << 2;
        /// `kept_tokens`, with a bounded left window.
        const SINK_TOKENS = 1 << 3;
        const CUSTOM_MASK = 1 << 4;
        const BATCH_INVARIANT = 1 << 5;
        /// The work list is read from device memory: the plan has a capacity, or was made on the GPU.
        const STORED_WORK_LIST = 1 << 6;

        const FP8_Q = 1 << 7;
        const FP8_KV = 1 << 8;
        /// Q, K or V cannot be loaded in aligned 8-element vectors.
        const UNVECTORIZED_QKV = 1 << 9;
        /// K or V is a 5-D cache whose blocks do not reduce to strides.
        const BLOCKED_KV = 1 << 10;
        /// A wave's keys are not all addressable by one SRD. Only computed where a kernel lacks it.
        const SCATTERED_KV = 1 << 11;

        /// The softmax scale is zero, negative or extreme, so it cannot be folded into the exponent.
        const UNFOLDABLE_SCALE = 1 << 12;
        /// `q_scale` or `k_scale` is a tensor.
        const QK_SCALE_TENSOR = 1 << 13;
        /// Any function of the scaled logit, such as `soft_cap` or ALiBi. New logit options use this too.
        const LOGITS_TRANSFORM = 1 << 14;
        const ATTENTION_SINKS = 1 << 15;
        /// `v_scale` is one value or one per head, so the epilogue applies it.
        const OUTPUT_SCALE = 1 << 16;
        /// `v_scale` differs between pages, so V is scaled as it is loaded.
        const PER_PAGE_V_SCALE = 1 << 17;

        /// Q or the cache is fp8 in a format other than e4m3fn.
        const OTHER_FP8_FORMAT = 1 << 18;
        /// The rows of an fp8 cache are not whole, aligned 16-byte vectors.
        const UNALIGNED_FP8_KV = 1 << 19;
    }
}

/// The `const` union of named flags.
macro_rules! union {
    ($($name:ident)|+) => { Features::empty()$(.union(Features::$name))+ };
}

/// Each set lists its members, so that a new flag is unsupported until it is added to one.
impl Features {
    /// What the AMD kernels that load whole pages through SRDs support.
    pub const SRD_PAGES: Self = union!(
        CAUSAL
            | SLIDING_WINDOW
            | SHORT_WINDOW
            | BATCH_INVARIANT
            | STORED_WORK_LIST
            | ATTENTION_SINKS
            | OUTPUT_SCALE
    );
    /// What the kernels for 16-bit, vectorized inputs and linear logits support.
    pub const BASIC: Self = union!(SRD_PAGES | SCATTERED_KV);
    /// The features for which a kernel runs the code in `hip/prefill/logits.hpp`.
    pub const CUSTOM_LOGITS: Self = union!(UNFOLDABLE_SCALE | QK_SCALE_TENSOR | LOGITS_TRANSFORM);
    /// The features that leave K and V unconverted in shared memory, so that TMA can load them.
    pub const TMA_COMPATIBLE: Self =
        union!(BASIC | CUSTOM_LOGITS | SINK_TOKENS | CUSTOM_MASK | UNVECTORIZED_QKV);
    /// What the decode kernels support besides their cache's dtype. They are chosen from a host schedule,
    /// so a sequence's bits would depend on the rest of its batch.
    pub const DECODE: Self = union!(
        CAUSAL
            | SLIDING_WINDOW
            | SHORT_WINDOW
            | SINK_TOKENS
            | CUSTOM_MASK
            | FP8_Q
            | CUSTOM_LOGITS
            | ATTENTION_SINKS
            | OUTPUT_SCALE
    );
    /// What the `options` kernels and the CPU support.
    pub const GENERAL: Self = union!(
        TMA_COMPATIBLE
            | FP8_Q
            | FP8_KV
            | OTHER_FP8_FORMAT
            | UNALIGNED_FP8_KV
            | BLOCKED_KV
            | PER_PAGE_V_SCALE
    );
}
