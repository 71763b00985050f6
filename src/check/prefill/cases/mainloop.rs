//! Cases with full tiles of several KV blocks. On a large GPU the other small cases become tiles of one
//! KV block, which never enter the mainloop for unmasked blocks.

use super::NamedCases;
use crate::DType::{F8E4M3Fn, F8E5M2, F16};
use crate::check::Layout::{BlockedKeys, BlockedValues, Packed};
use crate::check::ScaleGranularity::{PerKvHead, PerPage, PerQueryHead};
use crate::check::{Case, InputDistribution, PagePlacement};

/// One sequence with more rows than any `block_m`. `batch_invariant` prevents split-KV.
fn make_unsplit_case(head_dim: usize) -> Case {
    Case {
        heads: (8, 1),
        head_dims: (head_dim, head_dim),
        batch_invariant: true,
        ..Case::new(&[(35, 550)])
    }
}

pub(super) fn list_cases() -> NamedCases {
    let with_soft_cap = |soft_cap, case| Case {
        soft_cap: Some(soft_cap),
        ..case
    };
    let with_window = |case| Case {
        window: (Some(101), None),
        ..case
    };
    let with_fp8_cache = |cache_dtype, case| Case {
        cache_dtype: Some(cache_dtype),
        scales: [PerQueryHead, PerKvHead, PerKvHead].map(Some),
        ..case
    };
    let with_blocked_layout = |case| Case {
        layouts: [Packed, BlockedKeys, BlockedValues, Packed],
        ..case
    };
    let with_f16 = |case| Case { dtype: F16, ..case };
    let rising_logits = Case {
        distribution: InputDistribution::LogitRamp(-40.0, 40.0),
        ..make_unsplit_case(128)
    };
    let with_logit_spikes = |case| Case {
        distribution: InputDistribution::LogitSpikes,
        sequences: vec![(35, 900)],
        ..case
    };
    let non_contiguous_pages = Case {
        page_size: 1,
        page_placement: PagePlacement::Explicit(
            600,
            (0..551).filter(|&page| page != 300).collect(),
        ),
        ..make_unsplit_case(96)
    };
    let large_pages = Case {
        page_size: 100,
        ..make_unsplit_case(64)
    };
    let split = Case {
        sequences: vec![(32, 550)],
        batch_invariant: false,
        ..make_unsplit_case(64)
    };
    let with_kept_tokens = Case {
        kept_tokens: 5,
        scales: [None, None, Some(PerPage)],
        ..make_unsplit_case(128)
    };
    vec![
        ("steps/rising-logits", with_f16(rising_logits.clone())),
        (
            "steps/rising-logits-with-a-soft-cap",
            with_soft_cap(30.0, rising_logits),
        ),
        ("steps/spikes", with_logit_spikes(make_unsplit_case(128))),
        (
            "steps/spikes-in-f16",
            with_logit_spikes(with_f16(make_unsplit_case(64))),
        ),
        (
            "steps/spikes-at-d-256",
            with_logit_spikes(make_unsplit_case(256)),
        ),
        (
            "steps/spikes-in-fp8",
            with_logit_spikes(with_fp8_cache(F8E5M2, make_unsplit_case(128))),
        ),
        (
            "steps/spikes-past-the-soft-cap",
            with_logit_spikes(with_soft_cap(30.0, make_unsplit_case(128))),
        ),
        (
            "steps/soft-cap-in-f16",
            with_soft_cap(4.0, with_f16(make_unsplit_case(256))),
        ),
        (
            "steps/soft-cap-at-page-size-100",
            with_soft_cap(30.0, large_pages),
        ),
        ("steps/non-contiguous-pages-of-1", non_contiguous_pages),
        ("steps/d-160", make_unsplit_case(160)),
        ("steps/short-window", with_window(make_unsplit_case(64))),
        (
            "steps/short-window-capped",
            with_soft_cap(9.0, with_window(make_unsplit_case(64))),
        ),
        (
            "steps/short-window-capped-split",
            with_soft_cap(9.0, with_window(split)),
        ),
        (
            "steps/e4m3fn-per-head-scales",
            with_fp8_cache(F8E4M3Fn, make_unsplit_case(72)),
        ),
        (
            "steps/e5m2-per-head-scales",
            with_fp8_cache(F8E5M2, with_f16(make_unsplit_case(64))),
        ),
        (
            "steps/5-d-window",
            with_blocked_layout(with_window(make_unsplit_case(256))),
        ),
        (
            "steps/5-d-fp8",
            with_blocked_layout(with_fp8_cache(F8E4M3Fn, make_unsplit_case(64))),
        ),
        (
            "steps/5-d-kept-tokens",
            with_blocked_layout(with_window(with_kept_tokens)),
        ),
    ]
}
