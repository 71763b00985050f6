//! Cases in which every tile has so few rows that a GPU runs its decode kernel.

use super::NamedCases;
use crate::DType::{BF16, F8E4M3Fn, F16};
use crate::abi::HIPTILE_PREFILL_DECODE_ROWS as MAX_DECODE_ROWS;
use crate::check::ScaleGranularity::{PerKvHead, Value};
use crate::check::{Case, InputDistribution};

/// `case` with its queries cut to the last few of each sequence. `None` if that changes nothing.
pub(in crate::check::prefill) fn convert_to_decode(case: &Case) -> Option<Case> {
    let max_q_len = MAX_DECODE_ROWS as usize / (case.heads.0 / case.heads.1);
    let sequences = case.sequences.iter();
    let converted = Case {
        sequences: sequences
            .map(|&(q_len, kv_len)| (q_len.min(max_q_len), kv_len))
            .collect(),
        batch_invariant: false,
        ..case.clone()
    };
    (max_q_len > 0 && converted != *case).then_some(converted)
}

pub(in crate::check::prefill) fn list_cases() -> NamedCases {
    let make_fp8_case = |dtype, head_dim| Case {
        dtype,
        cache_dtype: Some(F8E4M3Fn),
        heads: (8, 2),
        head_dims: (head_dim, head_dim),
        scales: [None, Some(PerKvHead), Some(PerKvHead)],
        ..Case::new(&[(1, 5000), (4, 333), (2, 1), (1, 0), (3, 47)])
    };
    // The fp8 kernel multiplies in f16, which has neither magnitude.
    let make_scaled_q_case = |factor: f32| Case {
        distribution: InputDistribution::Scaled([factor, 1.0, 1.0]),
        scales: [Some(Value(factor.recip())), None, None],
        ..make_fp8_case(BF16, 128)
    };
    let with_distribution = |distribution, case| Case {
        distribution,
        ..case
    };
    let attention_sink = InputDistribution::AttentionSink {
        logit_gap: 20.0,
        period: usize::MAX,
    };
    // There are more tiles than warps on the GPU, so one warp runs each.
    let many_sequences = Case {
        sequences: (0..1500).map(|index| (1, 20 + index % 50)).collect(),
        ..make_fp8_case(BF16, 128)
    };
    // Each warp has enough keys to flush its accumulators.
    let long_sequence = Case {
        heads: (1, 1),
        head_dims: (16, 16),
        sequences: vec![(1, 20_000_000)],
        page_size: 256,
        distribution: InputDistribution::NonzeroMean,
        ..make_fp8_case(F16, 16)
    };
    vec![
        ("decode/fp8-d-48", make_fp8_case(BF16, 48)),
        ("decode/fp8-d-64-in-f16", make_fp8_case(F16, 64)),
        ("decode/fp8-d-128-in-f16", make_fp8_case(F16, 128)),
        ("decode/fp8-d-128-with-fp8-q", make_fp8_case(F8E4M3Fn, 128)),
        ("decode/fp8-d-192-with-fp8-q", make_fp8_case(F8E4M3Fn, 192)),
        ("decode/fp8-d-256", make_fp8_case(BF16, 256)),
        ("decode/fp8-d-256-in-f16", make_fp8_case(F16, 256)),
        ("decode/fp8-q-of-1e30", make_scaled_q_case(1e30)),
        ("decode/fp8-q-of-1e-30", make_scaled_q_case(1e-30)),
        (
            "decode/fp8-non-finite-v",
            with_distribution(InputDistribution::NonFinite, make_fp8_case(BF16, 128)),
        ),
        (
            "decode/fp8-attention-sink",
            with_distribution(attention_sink, make_fp8_case(BF16, 64)),
        ),
        ("decode/many-sequences", many_sequences),
        ("decode/long-sequence", long_sequence),
    ]
}
