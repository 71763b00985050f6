//! Prefill cases at the limits of the number formats, for errors that normal inputs do not expose.

use super::NamedCases;
use crate::DType::{self, BF16, F8E4M3Fn, F8E5M2, F16};
use crate::check::Layout::{BlockedKeys, BlockedValues, Packed, TokensLast};
use crate::check::ScaleGranularity::{PerPage, PerQueryHead, Value};
use crate::check::{Case, DeviceClass, InputDistribution, MaskPattern};

pub(super) fn list_cases(device_class: DeviceClass) -> NamedCases {
    [
        list_large_logit_cases(),
        list_sink_cases(device_class),
        list_range_cases(device_class),
        list_non_finite_cases(device_class),
    ]
    .concat()
}

/// Two query heads of 64 on one KV head.
fn make_case(dtype: DType, distribution: InputDistribution, sequences: &[(usize, usize)]) -> Case {
    Case {
        dtype,
        distribution,
        heads: (2, 1),
        head_dims: (64, 64),
        ..Case::new(sequences)
    }
}

/// The KV splits of a row have equal maxima and different sums, which one f32 LSE cannot represent.
fn list_large_logit_cases() -> NamedCases {
    let make_equal_logit_case = |dtype, element| {
        make_case(
            dtype,
            InputDistribution::EqualLogits(element),
            &[(40, 300), (1, 5000)],
        )
    };
    let with_sinks = Case {
        sinks: vec![32768.0 + 7.0, 32768.0],
        ..make_equal_logit_case(F16, 64.0)
    };
    let shared_prefix = Case {
        sequences: vec![(1, 1100), (2, 1030), (1, 1500)],
        shared_page_count: 64,
        ..make_equal_logit_case(F16, 256.0)
    };
    vec![
        (
            "extreme/logits-of-3e4-in-f16",
            make_equal_logit_case(F16, 64.0),
        ),
        (
            "extreme/logits-of-5e5-in-f16",
            make_equal_logit_case(F16, 256.0),
        ),
        (
            "extreme/logits-of-8e4-in-bf16",
            make_equal_logit_case(BF16, 100.0),
        ),
        (
            "extreme/logits-of-1e8-in-bf16",
            make_equal_logit_case(BF16, 4096.0),
        ),
        ("extreme/logits-of-3e4-with-sinks", with_sinks),
        ("extreme/logits-of-5e5-in-a-shared-prefix", shared_prefix),
    ]
}

/// The whole output comes from probabilities that underflow f16 relative to the row maximum.
fn list_sink_cases(device_class: DeviceClass) -> NamedCases {
    let make_sink_case = |logit_gap, period, q_len| Case {
        // One accumulator sums all the keys, or at least 4096.
        batch_invariant: true,
        ..make_case(
            F16,
            InputDistribution::AttentionSink { logit_gap, period },
            &[(q_len, device_class.select_size(8192, 1500))],
        )
    };
    let with_options = Case {
        soft_cap: Some(50.0),
        head_dims: (128, 128),
        ..make_sink_case(21.0, usize::MAX, 16)
    };
    // On Hopper the accumulators are flushed several times, under different row maxima.
    let long_sequence = Case {
        sequences: vec![(
            device_class.select_size(65, 8),
            device_class.select_size(34_000, 3000),
        )],
        ..make_sink_case(21.0, usize::MAX, 0)
    };
    vec![
        (
            "extreme/sink-16-above",
            make_sink_case(16.0, usize::MAX, 32),
        ),
        (
            "extreme/sink-22-above",
            make_sink_case(22.0, usize::MAX, 32),
        ),
        (
            "extreme/sink-in-decode",
            make_sink_case(20.0, usize::MAX, 1),
        ),
        (
            "extreme/sinks-every-100-keys",
            make_sink_case(15.0, 100, 32),
        ),
        (
            "extreme/sinks-every-700-keys",
            make_sink_case(18.0, 700, 32),
        ),
        ("extreme/sink-with-a-soft-cap", with_options),
        ("extreme/sink-before-many-keys", long_sequence),
    ]
}

/// Inputs near the smallest and the largest numbers of their types, with ordinary outputs.
fn list_range_cases(device_class: DeviceClass) -> NamedCases {
    let make_scaled_case = |dtype, factors| {
        make_case(
            dtype,
            InputDistribution::Scaled(factors),
            &[
                (device_class.select_size(70, 3), 200),
                (1, device_class.select_size(5000, 600)),
            ],
        )
    };
    let make_subnormal_v_case = |factor, cache_dtype| Case {
        cache_dtype,
        scales: [None, None, Some(Value(1e4))],
        ..make_scaled_case(F16, [1.0, 1.0, factor])
    };
    let make_subnormal_qk_case = |factors| Case {
        scale: Some(0.5),
        ..make_scaled_case(F16, factors)
    };
    // |V| is at most 5.47 times `factor`, and a page's scale at most 1.5.
    let make_page_scale_case = |dtype, factor, cache_dtype| Case {
        cache_dtype,
        scales: [None, None, Some(PerPage)],
        ..make_scaled_case(dtype, [0.1, 1.0, factor])
    };
    vec![
        (
            "extreme/subnormal-q",
            make_subnormal_qk_case([2e-5, 1e4, 1.0]),
        ),
        (
            "extreme/subnormal-k",
            make_subnormal_qk_case([1e4, 2e-5, 1.0]),
        ),
        ("extreme/subnormal-v", make_subnormal_v_case(2e-5, None)),
        (
            "extreme/subnormal-v-in-e5m2",
            make_subnormal_v_case(2e-5, Some(F8E5M2)),
        ),
        (
            "extreme/v-near-the-maximum-of-bf16",
            make_scaled_case(BF16, [0.1, 1.0, 6e37]),
        ),
        (
            "extreme/page-scale-overflows-f16",
            make_page_scale_case(F16, 1.19e4, None),
        ),
        (
            "extreme/page-scale-overflows-f16-from-e5m2",
            make_page_scale_case(F16, 1.19e4, Some(F8E5M2)),
        ),
        (
            "extreme/page-scale-overflows-f32",
            make_page_scale_case(BF16, 6e37, None),
        ),
    ]
}

/// NaN and infinities in V rows that are masked for some of the rows of a tile.
fn list_non_finite_cases(device_class: DeviceClass) -> NamedCases {
    let sequences = [
        device_class.select_size((300, 300), (9, 40)),
        device_class.select_size((5, 3000), (2, 300)),
    ];
    let make_causal_case = |dtype, head_dims| Case {
        head_dims,
        ..make_case(dtype, InputDistribution::NonFinite, &sequences)
    };
    let windowed = Case {
        window: (Some(5), None),
        page_size: 1,
        ..make_causal_case(F16, (64, 64))
    };
    let masked = Case {
        causal: false,
        mask: Some(MaskPattern::Random),
        layouts: [TokensLast; 4],
        ..make_causal_case(BF16, (72, 40))
    };
    let all_options = Case {
        cache_dtype: Some(F8E4M3Fn),
        layouts: [Packed, BlockedKeys, BlockedValues, Packed],
        window: (Some(20), None),
        kept_tokens: 3,
        soft_cap: Some(5.0),
        alibi_slopes: vec![0.1, 0.02],
        sinks: vec![1.0, -2.0],
        scales: [PerQueryHead, PerPage, PerPage].map(Some),
        ..make_causal_case(F16, (128, 256))
    };
    let shared_prefix = Case {
        sequences: vec![(2, 530), (1, 520)],
        shared_page_count: 32,
        alibi_slopes: vec![0.01],
        ..make_causal_case(BF16, (64, 64))
    };
    vec![
        (
            "extreme/non-finite-v-causal",
            make_causal_case(BF16, (128, 128)),
        ),
        (
            "extreme/non-finite-v-at-d-192",
            make_causal_case(F16, (192, 128)),
        ),
        (
            "extreme/non-finite-v-at-d-256",
            make_causal_case(BF16, (256, 256)),
        ),
        ("extreme/non-finite-v-outside-the-window", windowed),
        ("extreme/non-finite-v-under-a-mask", masked),
        ("extreme/non-finite-v-with-all-options", all_options),
        ("extreme/non-finite-v-and-a-shared-prefix", shared_prefix),
    ]
}
