//! Random combinations of every option.

use fastrand::Rng;

use crate::check::random::{choose_one, sample_layout};
use crate::check::{
    Case, DeviceClass, InputDistribution, Layout, MaskPattern, ScaleGranularity, TableFormat,
};
use crate::tensor::DType;

/// A deterministic function of `device_class` and `seed`.
pub(in crate::check::prefill) fn sample_case(device_class: DeviceClass, seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let is_cpu = device_class == DeviceClass::Cpu;
    let dtype = choose_one(
        rng,
        [
            DType::BF16,
            DType::F16,
            if is_cpu { DType::F32 } else { DType::BF16 },
        ],
    );
    let kv_head_count = rng.usize(1..=3);
    let sample_head_dim = |rng: &mut Rng| {
        let arbitrary = 8 * rng.usize(1..=32);
        choose_one(rng, [64, 128, arbitrary])
    };
    let head_dim = sample_head_dim(rng);
    let head_dim_v = if rng.u8(..4) == 0 {
        sample_head_dim(rng)
    } else {
        head_dim
    };
    let table_format = choose_one(
        rng,
        [
            TableFormat::Csr,
            TableFormat::Csr,
            TableFormat::Blocks,
            TableFormat::Blocks,
            TableFormat::Ragged,
        ],
    );
    let arbitrary_page_size = rng.usize(1..300);
    let page_size = if table_format == TableFormat::Ragged {
        1
    } else {
        choose_one(rng, [1, 2, 16, 16, 64, 256, arbitrary_page_size])
    };
    let shared_page_count = if table_format != TableFormat::Ragged && rng.u8(..6) == 0 {
        520usize.div_ceil(page_size)
    } else {
        0
    };
    let max_q_len = if shared_page_count > 0 {
        8
    } else {
        device_class.select_size(260, 70)
    };
    let sequences: Vec<_> = (0..rng.usize(1..=device_class.select_size(5, 3)))
        .map(|_| {
            let (q_len, cached_len) = (
                sample_length(rng, max_q_len),
                sample_length(rng, device_class.select_size(2100, 520)),
            );
            (
                q_len,
                choose_one(
                    rng,
                    [q_len, cached_len, q_len + cached_len, q_len + cached_len],
                ) + shared_page_count * page_size,
            )
        })
        .collect();
    let mut sample_window_side = |inverse_probability: u8| {
        (rng.u8(..inverse_probability) == 0).then(|| sample_length(rng, 300) as u64)
    };
    let window = (sample_window_side(3), sample_window_side(4));
    let default_scale = (head_dim as f32).sqrt().recip();
    let is_packed = rng.bool();
    let case = Case {
        dtype,
        heads: (
            kv_head_count * choose_one(rng, [1, 1, 2, 3, 4, 4, 7, 8]),
            kv_head_count,
        ),
        head_dims: (head_dim, head_dim_v),
        page_size,
        causal: rng.u8(..3) > 0,
        window,
        scale: choose_one(rng, [None, None, Some(2.0), Some(0.3), Some(-1.0)])
            .map(|factor| factor * default_scale),
        table_format,
        has_i64_indices: rng.u8(..4) == 0,
        shared_page_count,
        padding_token_count: choose_one(rng, [0, 0, 0, 5]),
        return_lse: rng.u8(..5) > 0,
        layouts: [(); 4].map(|()| {
            if is_packed {
                Layout::Packed
            } else {
                sample_layout(rng)
            }
        }),
        distribution: choose_one(
            rng,
            [
                InputDistribution::Normal,
                InputDistribution::Normal,
                InputDistribution::Normal,
                InputDistribution::LogitRamp(-6.0, 6.0),
                InputDistribution::LogitSpikes,
                InputDistribution::AttentionSink {
                    logit_gap: 12.0,
                    period: usize::MAX,
                },
                // Emulating the recomputation of every row takes too long.
                device_class.select_size(InputDistribution::NonFinite, InputDistribution::Normal),
            ],
        ),
        seed,
        tables_on_device: rng.u8(..4) == 0,
        batch_invariant: rng.u8(..5) == 0,
        ..Case::new(&sequences)
    };
    // Some kernels support no options, so 40% of the cases have none.
    if rng.u8(..5) < 2 {
        case
    } else {
        sample_options(rng, case)
    }
}

fn sample_options(rng: &mut Rng, mut case: Case) -> Case {
    use ScaleGranularity::*;
    let fp8_dtypes = [DType::F8E4M3Fn, DType::F8E4M3Fnuz, DType::F8E5M2];
    case.cache_dtype = sample_optional(rng, |rng| choose_one(rng, fp8_dtypes));
    if case.cache_dtype.is_some() {
        case.dtype = sample_optional(rng, |rng| choose_one(rng, fp8_dtypes)).unwrap_or(case.dtype);
    }
    case.kept_tokens = sample_optional(rng, |rng| sample_length(rng, 200) as u64).unwrap_or(0);
    case.mask = sample_optional(rng, |rng| {
        choose_one(rng, [MaskPattern::Random, MaskPattern::Tree])
    });
    case.soft_cap = sample_optional(rng, |rng| choose_one(rng, [1.0, 5.0, 30.0]));
    case.sinks = sample_optional(rng, |rng| [(); 5].map(|()| rng.f32() * 8.0 - 3.0).into())
        .unwrap_or_default();
    case.alibi_slopes =
        sample_optional(rng, |rng| [(); 5].map(|()| 0.5 * rng.f32().powi(3)).into())
            .unwrap_or_default();
    case.scales = [PerQueryHead, PerPage, PerPage].map(|finest_granularity| {
        sample_optional(rng, |rng| {
            choose_one(
                rng,
                [
                    Value(0.7),
                    PerTensor,
                    PerKvHead,
                    finest_granularity,
                    finest_granularity,
                ],
            )
        })
    });
    case.option_dtype = choose_one(rng, [DType::F32, DType::F32, DType::BF16, DType::F16]);
    let vector_length = 16 / case.get_dtypes()[1].bytes();
    if case.head_dims.0.is_multiple_of(vector_length)
        && case.page_size.is_multiple_of(vector_length)
        && rng.u8(..3) == 0
    {
        case.layouts[1..3].copy_from_slice(&[Layout::BlockedKeys, Layout::BlockedValues]);
    }
    case
}

/// `Some` with probability 1/3.
fn sample_optional<T>(rng: &mut Rng, sample: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (rng.u8(..3) == 0).then(|| sample(rng))
}

/// A length up to about `max_length`, often within 1 of a power of two.
fn sample_length(rng: &mut Rng, max_length: usize) -> usize {
    let power_of_two = 1 << rng.u32(..=max_length.ilog2());
    let choices = [
        power_of_two + rng.usize(..3) - 1,
        rng.usize(..=power_of_two),
        rng.usize(..=max_length),
    ];
    choose_one(rng, choices)
}
