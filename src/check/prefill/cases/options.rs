//! Small cases for each option: alone, with split-KV, with a shared prefix and with other options.

use super::NamedCases;
use super::basic::make_mixed_batch;
use crate::DType::{BF16, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F16};
use crate::check::Layout::{self, BlockedKeys, BlockedValues, Packed};
use crate::check::ScaleGranularity::{PerKvHead, PerPage, PerQueryHead, PerTensor, Value};
use crate::check::{Case, InputDistribution, MaskPattern, TableFormat};

const BLOCKED_LAYOUTS: [Layout; 4] = [Packed, BlockedKeys, BlockedValues, Packed];

pub(super) fn list_cases() -> NamedCases {
    [
        list_fp8_cases(),
        list_scale_cases(),
        list_logit_cases(),
        list_mask_cases(),
        list_blocked_layout_cases(),
        list_batch_invariant_cases(),
    ]
    .concat()
}

/// One sequence that uses split-KV, and fully masked rows.
fn make_split_case() -> Case {
    Case::new(&[(2, 4100), (9, 4), (3, 0)])
}

/// Sequences that use cascade attention.
fn make_shared_prefix_case() -> Case {
    Case {
        shared_page_count: 36,
        ..Case::new(&[(2, 580), (1, 700), (3, 579)])
    }
}

fn list_fp8_cases() -> NamedCases {
    let with_dtypes = |dtype, cache_dtype| Case {
        dtype,
        cache_dtype: Some(cache_dtype),
        ..make_mixed_batch()
    };
    // Each query attends to one key, so its output is exactly that V row, at any magnitude.
    let make_all_codes_case = |dtype, cache_dtype| Case {
        distribution: InputDistribution::WideRange,
        window: (Some(0), None),
        ..with_dtypes(dtype, cache_dtype)
    };
    let scales = [None, Some(Value(0.25)), Some(Value(0.5))];
    vec![
        (
            "fp8/k-scale-0.25-v-scale-0.5",
            Case {
                scales,
                ..with_dtypes(BF16, F8E4M3Fn)
            },
        ),
        ("fp8/e4m3fnuz-cache", with_dtypes(BF16, F8E4M3Fnuz)),
        ("fp8/e5m2-cache-with-f16", with_dtypes(F16, F8E5M2)),
        ("fp8/e4m3fn-query", with_dtypes(F8E4M3Fn, F8E4M3Fn)),
        ("fp8/e4m3fnuz-query", with_dtypes(F8E4M3Fnuz, F8E4M3Fnuz)),
        ("fp8/e5m2-query-on-e4m3fn", with_dtypes(F8E5M2, F8E4M3Fn)),
        (
            "fp8/all-codes-of-e4m3fn",
            make_all_codes_case(BF16, F8E4M3Fn),
        ),
        (
            "fp8/all-codes-of-e4m3fn-in-f16",
            make_all_codes_case(F16, F8E4M3Fn),
        ),
        (
            "fp8/all-codes-of-e4m3fnuz",
            make_all_codes_case(BF16, F8E4M3Fnuz),
        ),
        (
            "fp8/all-codes-of-e4m3fnuz-in-f16",
            make_all_codes_case(F16, F8E4M3Fnuz),
        ),
        ("fp8/all-codes-of-e5m2", make_all_codes_case(BF16, F8E5M2)),
        (
            "fp8/all-codes-of-e5m2-in-f16",
            make_all_codes_case(F16, F8E5M2),
        ),
        (
            "fp8/d-72-with-v-200",
            Case {
                head_dims: (72, 200),
                ..with_dtypes(BF16, F8E4M3Fn)
            },
        ),
        (
            "fp8/unaligned",
            Case {
                layouts: [Layout::Unaligned; 4],
                ..with_dtypes(F8E4M3Fn, F8E4M3Fnuz)
            },
        ),
    ]
}

fn list_scale_cases() -> NamedCases {
    let with_scales = |scales: [_; 3], case| Case {
        scales: scales.map(Some),
        ..case
    };
    let per_page_scales = [PerQueryHead, PerPage, PerPage];
    vec![
        (
            "scale/scalars",
            with_scales([Value(2.0), Value(-0.3), Value(-3.0)], make_mixed_batch()),
        ),
        (
            "scale/zero-for-v",
            with_scales([Value(1.0), Value(1.0), Value(0.0)], make_mixed_batch()),
        ),
        (
            "scale/per-tensor",
            with_scales([PerTensor; 3], make_mixed_batch()),
        ),
        (
            "scale/per-kv-head",
            with_scales(
                [PerKvHead; 3],
                Case {
                    option_dtype: BF16,
                    ..make_mixed_batch()
                },
            ),
        ),
        (
            "scale/only-v-per-head",
            Case {
                scales: [None, None, Some(PerKvHead)],
                ..make_split_case()
            },
        ),
        (
            "scale/per-page",
            with_scales(
                per_page_scales,
                Case {
                    cache_dtype: Some(F8E4M3Fn),
                    ..make_mixed_batch()
                },
            ),
        ),
        (
            "scale/per-token",
            with_scales(
                per_page_scales,
                Case {
                    page_size: 1,
                    table_format: TableFormat::Ragged,
                    option_dtype: F16,
                    ..make_mixed_batch()
                },
            ),
        ),
        (
            "scale/per-page-with-padding",
            with_scales(
                per_page_scales,
                Case {
                    window: (Some(20), None),
                    ..make_mixed_batch()
                },
            ),
        ),
        (
            "scale/per-page-split",
            with_scales(per_page_scales, make_split_case()),
        ),
        (
            "scale/per-page-on-a-prefix",
            with_scales(per_page_scales, make_shared_prefix_case()),
        ),
    ]
}

fn list_logit_cases() -> NamedCases {
    let with_sinks = |case| Case {
        sinks: vec![3.0, f32::NEG_INFINITY, -200.0, 9.0],
        ..case
    };
    let with_soft_cap = |soft_cap, case| Case {
        soft_cap: Some(soft_cap),
        ..case
    };
    let with_alibi = |case| Case {
        alibi_slopes: vec![0.5, 0.0625, 0.0, 0.004],
        ..case
    };
    vec![
        (
            "logit/sinks",
            with_sinks(Case {
                padding_token_count: 2,
                ..make_mixed_batch()
            }),
        ),
        (
            "logit/sinks-count-once-when-split",
            with_sinks(make_split_case()),
        ),
        (
            "logit/sinks-count-once-on-a-prefix",
            with_sinks(make_shared_prefix_case()),
        ),
        (
            "logit/dominant-sinks",
            Case {
                sinks: vec![40.0],
                ..make_mixed_batch()
            },
        ),
        ("logit/soft-cap-50", with_soft_cap(50.0, make_mixed_batch())),
        (
            "logit/soft-cap-saturated",
            with_soft_cap(
                2.0,
                Case {
                    scale: Some(30.0),
                    ..make_mixed_batch()
                },
            ),
        ),
        (
            "logit/soft-cap-30-on-a-ramp",
            with_soft_cap(
                30.0,
                Case {
                    distribution: InputDistribution::LogitRamp(-80.0, 80.0),
                    ..make_mixed_batch()
                },
            ),
        ),
        ("logit/soft-cap-1e6", with_soft_cap(1e6, make_split_case())),
        ("logit/alibi", with_alibi(make_mixed_batch())),
        (
            "logit/alibi-not-causal",
            with_alibi(Case {
                causal: false,
                ..Case::new(&[(150, 40), (20, 200)])
            }),
        ),
        ("logit/alibi-split", with_alibi(make_split_case())),
        (
            "logit/alibi-on-a-prefix",
            with_alibi(make_shared_prefix_case()),
        ),
        (
            "logit/sinks-soft-cap-and-alibi",
            with_sinks(with_soft_cap(
                1.5,
                with_alibi(Case {
                    dtype: F16,
                    ..make_mixed_batch()
                }),
            )),
        ),
    ]
}

fn list_mask_cases() -> NamedCases {
    let with_kept_tokens = |kept_tokens, window_left, case| Case {
        kept_tokens,
        window: (Some(window_left), None),
        ..case
    };
    let with_mask = |mask, case| Case {
        mask: Some(mask),
        ..case
    };
    vec![
        ("kept/4-tokens", with_kept_tokens(4, 30, make_mixed_batch())),
        (
            "kept/more-than-a-tile",
            with_kept_tokens(200, 10, Case::new(&[(40, 900), (300, 300), (5, 90)])),
        ),
        (
            "kept/more-than-32-bits",
            with_kept_tokens((1 << 32) + 1, 3, make_mixed_batch()),
        ),
        (
            "kept/without-a-window",
            Case {
                kept_tokens: 5,
                ..make_mixed_batch()
            },
        ),
        (
            "kept/not-causal",
            Case {
                causal: false,
                window: (Some(8), Some(2)),
                kept_tokens: 20,
                ..make_mixed_batch()
            },
        ),
        ("kept/split", with_kept_tokens(17, 3000, make_split_case())),
        (
            "kept/with-alibi-on-a-prefix",
            with_kept_tokens(
                3,
                300,
                Case {
                    alibi_slopes: vec![0.001],
                    ..make_shared_prefix_case()
                },
            ),
        ),
        (
            "custom/tree",
            with_mask(
                MaskPattern::Tree,
                Case::new(&[(26, 400), (7, 7), (0, 9), (64, 129)]),
            ),
        ),
        (
            "custom/random",
            with_mask(MaskPattern::Random, make_mixed_batch()),
        ),
        (
            "custom/not-causal-on-the-device",
            with_mask(
                MaskPattern::Random,
                Case {
                    causal: false,
                    tables_on_device: true,
                    ..make_mixed_batch()
                },
            ),
        ),
        (
            "custom/with-a-window-and-kept-tokens",
            with_mask(
                MaskPattern::Random,
                with_kept_tokens(4, 30, make_mixed_batch()),
            ),
        ),
        (
            "custom/split-with-sinks",
            with_mask(
                MaskPattern::Random,
                Case {
                    sinks: vec![1.0],
                    ..make_split_case()
                },
            ),
        ),
        (
            "custom/on-a-prefix",
            with_mask(MaskPattern::Random, make_shared_prefix_case()),
        ),
    ]
}

fn list_blocked_layout_cases() -> NamedCases {
    let with_blocked_layout = |page_size, case| Case {
        layouts: BLOCKED_LAYOUTS,
        page_size,
        ..case
    };
    let fp8_case = Case {
        cache_dtype: Some(F8E4M3Fnuz),
        scales: [None, Some(PerPage), Some(PerPage)],
        ..make_mixed_batch()
    };
    vec![
        ("layout/5-d", with_blocked_layout(16, make_mixed_batch())),
        (
            "layout/5-d-one-block-a-page",
            with_blocked_layout(
                8,
                Case {
                    head_dims: (8, 72),
                    ..make_mixed_batch()
                },
            ),
        ),
        (
            "layout/5-d-page-size-1024",
            with_blocked_layout(
                1024,
                Case {
                    window: (Some(37), None),
                    ..make_mixed_batch()
                },
            ),
        ),
        ("layout/5-d-fp8", with_blocked_layout(48, fp8_case)),
    ]
}

fn list_batch_invariant_cases() -> NamedCases {
    let with_batch_invariance = |case| Case {
        batch_invariant: true,
        ..case
    };
    vec![
        (
            "invariant/long-among-short",
            with_batch_invariance(Case::new(&[(70, 70), (1, 9000), (5, 33), (3, 2500)])),
        ),
        (
            "invariant/on-a-prefix",
            with_batch_invariance(make_shared_prefix_case()),
        ),
        (
            "invariant/under-a-window",
            with_batch_invariance(Case {
                window: (Some(100), None),
                heads: (3, 1),
                ..make_mixed_batch()
            }),
        ),
    ]
}
