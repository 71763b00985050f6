//! Small prefill cases, each for a class of input that has broken an attention kernel.

use super::NamedCases;
use crate::check::Layout::{self, FusedQkv, HeadsFirst, InterleavedKv, Packed};
use crate::check::{Case, DeviceClass, InputDistribution, PagePlacement, TableFormat};
use crate::tensor::DType;

pub(super) fn list_cases(device_class: DeviceClass) -> NamedCases {
    [
        list_mask_cases(),
        list_table_cases(device_class),
        list_shape_cases(device_class),
        list_layout_cases(device_class),
        list_value_cases(device_class),
        list_split_kv_cases(device_class),
        list_shared_prefix_cases(),
    ]
    .concat()
}

/// A full prompt, a chunked prefill and a decode step, none aligned to a tile or a page.
pub(super) fn make_mixed_batch() -> Case {
    Case::new(&[(131, 131), (37, 300), (1, 77)])
}

fn list_mask_cases() -> NamedCases {
    let make_single_key_case = |q_len| Case {
        distribution: InputDistribution::TokenPositions(1.0),
        ..Case::new(&[(q_len, 1)])
    };
    let make_window_case = |causal, window_left, window_right| Case {
        causal,
        window: (window_left, window_right),
        ..make_mixed_batch()
    };
    let long_q_len = 700;
    vec![
        ("mask/causal", make_mixed_batch()),
        (
            "mask/none",
            Case {
                causal: false,
                ..make_mixed_batch()
            },
        ),
        ("mask/q-34-of-kv-1", make_single_key_case(34)),
        ("mask/q-300-of-kv-1", make_single_key_case(300)),
        (
            "mask/more-queries-than-keys",
            Case::new(&[(long_q_len, 70)]),
        ),
        (
            "mask/window-of-two",
            Case {
                window: (Some(1), None),
                distribution: InputDistribution::TokenPositions(0.0),
                ..Case::new(&[(4, 4)])
            },
        ),
        ("mask/window-of-one", make_window_case(true, Some(0), None)),
        ("mask/window-left", make_window_case(true, Some(40), None)),
        (
            "mask/window-left-not-causal",
            make_window_case(false, Some(17), None),
        ),
        ("mask/window-right", make_window_case(false, None, Some(5))),
        (
            "mask/window-both-sides",
            make_window_case(false, Some(33), Some(9)),
        ),
        (
            "mask/window-right-under-causal",
            make_window_case(true, None, Some(9)),
        ),
        (
            "mask/window-wider-than-32-bits",
            make_window_case(false, Some((1 << 32) + 3), Some(u64::MAX)),
        ),
        (
            "mask/window-over-many-tiles",
            Case {
                window: (Some(long_q_len as u64 / 2), None),
                ..Case::new(&[(long_q_len, long_q_len + 99)])
            },
        ),
    ]
}

fn list_table_cases(device_class: DeviceClass) -> NamedCases {
    let make_paged_case = |page_size, table_format| Case {
        page_size,
        table_format,
        ..make_mixed_batch()
    };
    let make_padded_case = |table_format| Case {
        table_format,
        window: (Some(20), None),
        ..Case::new(&[(9, 300), (0, 50), (1, 4000)])
    };
    vec![
        (
            "table/nan-in-unused-slots",
            Case {
                page_size: 4,
                ..Case::new(&[(13, 13)])
            },
        ),
        (
            "table/empty-sequences",
            Case::new(&[(5, 20), (4, 0), (0, 30), (0, 0), (7, 7)]),
        ),
        ("table/empty-batch", Case::new(&[])),
        ("table/no-keys", Case::new(&[(3, 0)])),
        (
            "table/padding-tokens",
            Case {
                padding_token_count: 70,
                ..Case::new(&[(5, 20)])
            },
        ),
        (
            "table/only-padding-tokens",
            Case {
                padding_token_count: 3,
                ..Case::new(&[])
            },
        ),
        (
            "table/padding-ids-in-csr",
            make_padded_case(TableFormat::Csr),
        ),
        (
            "table/padding-ids-in-blocks",
            make_padded_case(TableFormat::Blocks),
        ),
        (
            "table/csr-on-the-device",
            Case {
                tables_on_device: true,
                ..make_padded_case(TableFormat::Csr)
            },
        ),
        (
            "table/blocks-on-the-device",
            Case {
                tables_on_device: true,
                ..make_paged_case(16, TableFormat::Blocks)
            },
        ),
        ("table/ragged", make_paged_case(1, TableFormat::Ragged)),
        (
            "table/blocks-of-i64",
            Case {
                has_i64_indices: true,
                ..make_paged_case(32, TableFormat::Blocks)
            },
        ),
        ("table/page-size-1", make_paged_case(1, TableFormat::Csr)),
        ("table/page-size-3", make_paged_case(3, TableFormat::Csr)),
        (
            "table/page-size-100",
            make_paged_case(100, TableFormat::Blocks),
        ),
        (
            "table/page-size-1024",
            make_paged_case(1024, TableFormat::Csr),
        ),
        (
            "table/exactly-128-ids",
            Case {
                heads: (10, 1),
                ..Case::new(&[(device_class.select_size(2042, 42), 2042)])
            },
        ),
        (
            "table/many-sequences",
            Case {
                heads: (2, 1),
                head_dims: (16, 16),
                page_size: 2,
                ..Case::new(&vec![(1, 3); device_class.select_size(70_000, 100)])
            },
        ),
    ]
}

fn list_shape_cases(device_class: DeviceClass) -> NamedCases {
    let with_heads = |heads| Case {
        heads,
        ..make_mixed_batch()
    };
    let with_head_dims = |head_dims| Case {
        head_dims,
        ..make_mixed_batch()
    };
    let mut cases = vec![
        ("shape/heads-28-of-4", with_heads((28, 4))),
        ("shape/heads-24-of-4", with_heads((24, 4))),
        ("shape/heads-56-of-8", with_heads((56, 8))),
        ("shape/heads-9-of-3", with_heads((9, 3))),
        ("shape/heads-3-of-3", with_heads((3, 3))),
        (
            "shape/heads-300-of-1",
            Case {
                sequences: vec![(3, 40)],
                ..with_heads((300, 1))
            },
        ),
        (
            "shape/d-64-at-page-size-64",
            Case {
                page_size: 64,
                ..with_head_dims((64, 64))
            },
        ),
        ("shape/d-8", with_head_dims((8, 8))),
        ("shape/d-80", with_head_dims((80, 80))),
        ("shape/d-96", with_head_dims((96, 96))),
        ("shape/d-192-with-v-128", with_head_dims((192, 128))),
        ("shape/d-256", with_head_dims((256, 256))),
        ("shape/d-136-with-v-248", with_head_dims((136, 248))),
        ("shape/d-128-with-v-64", with_head_dims((128, 64))),
        ("shape/d-40-with-v-120", with_head_dims((40, 120))),
        (
            "shape/f16",
            Case {
                dtype: DType::F16,
                ..make_mixed_batch()
            },
        ),
        (
            "shape/f16-d-64",
            Case {
                dtype: DType::F16,
                ..with_head_dims((64, 64))
            },
        ),
        (
            "shape/no-lse",
            Case {
                return_lse: false,
                ..make_mixed_batch()
            },
        ),
    ];
    if device_class == DeviceClass::Cpu {
        cases.push((
            "shape/f32",
            Case {
                dtype: DType::F32,
                ..make_mixed_batch()
            },
        ));
    }
    cases
}

fn list_layout_cases(device_class: DeviceClass) -> NamedCases {
    let with_layouts = |layouts| Case {
        layouts,
        head_dims: (64, 64),
        ..make_mixed_batch()
    };
    let token_count = device_class.select_size(2048, 200);
    let fused = Case {
        heads: (16, 1),
        page_size: 1,
        table_format: TableFormat::Ragged,
        sequences: vec![(token_count, token_count)],
        ..with_layouts([FusedQkv(0, 2), FusedQkv(16, 1), FusedQkv(17, 0), Packed])
    };
    vec![
        ("layout/fused-qkv", fused),
        (
            "layout/interleaved-kv",
            with_layouts([Packed, InterleavedKv(0), InterleavedKv(1), Packed]),
        ),
        ("layout/heads-first", with_layouts([HeadsFirst; 4])),
        (
            "layout/k-and-v-differ",
            with_layouts([Packed, HeadsFirst, Packed, FusedQkv(1, 2)]),
        ),
        ("layout/tokens-last", with_layouts([Layout::TokensLast; 4])),
        ("layout/unaligned", with_layouts([Layout::Unaligned; 4])),
        (
            "layout/only-out-unaligned",
            with_layouts([Packed, Packed, Packed, Layout::Unaligned]),
        ),
        (
            "layout/rows-reversed",
            with_layouts([Layout::RowsReversed; 4]),
        ),
        ("layout/reversed", with_layouts([Layout::Reversed; 4])),
    ]
}

fn list_value_cases(device_class: DeviceClass) -> NamedCases {
    // `q_len` exceeds `block_m` and split-KV is off, so one accumulator sums every key.
    let make_long_sum_case = |dtype, kv_len| Case {
        dtype,
        heads: (1, 1),
        head_dims: (8, 8),
        distribution: InputDistribution::NonzeroMean,
        batch_invariant: true,
        ..Case::new(&[(200, kv_len)])
    };
    let with_scale = |scale| Case {
        scale: Some(scale),
        ..make_mixed_batch()
    };
    let sequences = [(150, 900), (2, 5000)];
    let make_ramp_case = |dtype, first_logit, last_logit| Case {
        dtype,
        heads: (2, 1),
        distribution: InputDistribution::LogitRamp(first_logit, last_logit),
        ..Case::new(&sequences)
    };
    vec![
        ("values/negative-scale", with_scale(-0.2)),
        ("values/zero-scale", with_scale(0.0)),
        ("values/tiny-scale", with_scale(1e-30)),
        ("values/large-scale", with_scale(3.0)),
        (
            "values/increasing-row-max",
            make_ramp_case(DType::BF16, 0.0, 300.0),
        ),
        (
            "values/slowly-increasing-row-max-in-f16",
            make_ramp_case(DType::F16, 0.0, 30.0),
        ),
        (
            "values/row-max-at-first-key",
            make_ramp_case(DType::BF16, 0.0, -300.0),
        ),
        (
            "values/row-max-at-first-key-in-f16",
            make_ramp_case(DType::F16, 0.0, -30.0),
        ),
        (
            "values/large-negative-logits",
            make_ramp_case(DType::BF16, -400.0, -395.0),
        ),
        (
            "values/long-sum-in-f16",
            make_long_sum_case(DType::F16, device_class.select_size(300_000, 3000)),
        ),
        (
            "values/long-sum-in-bf16",
            make_long_sum_case(DType::BF16, device_class.select_size(1_200_000, 3000)),
        ),
    ]
}

/// Few queries and many keys, which the planner runs with split-KV.
fn list_split_kv_cases(device_class: DeviceClass) -> NamedCases {
    let long_kv_len = device_class.select_size(20_000, 5000);
    let make_split_case = |sequences: &[_]| Case {
        heads: device_class.select_size((8, 2), (2, 1)),
        ..Case::new(sequences)
    };
    let mut cases = vec![
        ("split/one-query", make_split_case(&[(1, long_kv_len)])),
        ("split/suffix-on-a-prefix", make_split_case(&[(64, 3136)])),
        (
            "split/one-long-among-short",
            make_split_case(&[(3, 40), (16, long_kv_len), (0, 9), (5, 0), (16, 100)]),
        ),
        (
            "split/window",
            Case {
                window: (Some(long_kv_len as u64 * 2 / 3), None),
                ..make_split_case(&[(5, long_kv_len)])
            },
        ),
        (
            "split/not-causal-f16-d-64",
            Case {
                causal: false,
                dtype: DType::F16,
                head_dims: (64, 64),
                ..make_split_case(&[(7, long_kv_len)])
            },
        ),
        (
            "split/unaligned-without-lse",
            Case {
                return_lse: false,
                head_dims: (72, 40),
                layouts: [Layout::Unaligned; 4],
                ..make_split_case(&[(2, long_kv_len)])
            },
        ),
        (
            "split/increasing-row-max",
            Case {
                distribution: InputDistribution::LogitRamp(-300.0, 300.0),
                ..make_split_case(&[(4, long_kv_len)])
            },
        ),
    ];
    if device_class == DeviceClass::Gpu {
        // Each workgroup of a persistent kernel processes many tiles.
        let make_saturating_case = |sequences: &[_]| Case {
            heads: (32, 8),
            distribution: InputDistribution::Repeating,
            ..Case::new(sequences)
        };
        let ragged: Vec<_> = (1..300)
            .map(|index| (index * 37 % 211, index * 101 % 1500))
            .collect();
        let scattered = Case {
            page_size: 1,
            head_dims: (64, 64),
            page_placement: PagePlacement::Scattered(1 << 20),
            ..make_saturating_case(&[(1000, 5000); 4])
        };
        cases.push((
            "split/saturated-long",
            make_saturating_case(&[(4000, 4000), (2100, 9000)]),
        ));
        cases.push(("split/saturated-ragged", make_saturating_case(&ragged)));
        cases.push(("split/saturated-scattered", scattered));
    }
    cases
}

/// Sequences with common first pages, for which the planner uses cascade attention if `q_len` is small.
fn list_shared_prefix_cases() -> NamedCases {
    // Each sequence is (q_len, keys after the prefix).
    let make_shared_prefix_case =
        |prefix_len: usize, page_size: usize, suffixes: &[(usize, usize)]| Case {
            sequences: suffixes
                .iter()
                .map(|&(q_len, suffix_len)| (q_len, prefix_len + suffix_len))
                .collect(),
            heads: (6, 2),
            page_size,
            shared_page_count: prefix_len / page_size,
            ..Case::new(&[])
        };
    let few_suffixes = [(4, 4), (1, 1), (2, 90), (1, 0), (3, 17)];
    let mut non_adjacent =
        make_shared_prefix_case(528, 16, &[(1, 5), (200, 200), (2, 9), (0, 3), (3, 1)]);
    non_adjacent.sequences.insert(3, (1, 40));
    let many_suffixes: Vec<_> = (0..150)
        .map(|index| (1 + index % 3, 3 + index % 20))
        .collect();
    vec![
        (
            "prefix/few-sequences",
            make_shared_prefix_case(560, 16, &few_suffixes),
        ),
        ("prefix/non-adjacent-sequences", non_adjacent),
        (
            "prefix/more-rows-than-a-tile",
            make_shared_prefix_case(512, 16, &many_suffixes),
        ),
        (
            "prefix/long-and-split",
            Case {
                dtype: DType::F16,
                head_dims: (64, 64),
                ..make_shared_prefix_case(9001, 1, &few_suffixes[..3])
            },
        ),
        (
            "prefix/not-causal",
            Case {
                causal: false,
                table_format: TableFormat::Blocks,
                ..make_shared_prefix_case(600, 100, &few_suffixes[..3])
            },
        ),
        (
            "prefix/under-a-window",
            Case {
                window: (Some(540), None),
                ..make_shared_prefix_case(560, 16, &few_suffixes[..3])
            },
        ),
    ]
}
