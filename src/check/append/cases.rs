//! The cases of `append_kv`.

use fastrand::Rng;

use super::slot_mapping::{Sequence, SlotMapping};
use super::{CacheConfig, Case, ScaleGranularity};
use crate::DType;
use crate::check::LARGE_POOL_PAGE_COUNT;
use crate::check::periodic::{LARGE_TOKEN_COUNT, TOKEN_PERIOD};
use crate::check::random::{choose_one, sample_layout};
use crate::check::{Check, DeviceClass, Layout, TableFormat};

const FP8_DTYPES: [DType; 3] = [DType::F8E4M3Fn, DType::F8E4M3Fnuz, DType::F8E5M2];

pub(in crate::check) fn list_checks(device_class: DeviceClass, seed: u64) -> Vec<Check> {
    let make_explicit_slots_case =
        move |head_count, head_dim, [page_count, page_size]: [usize; 2], slots: Vec<i64>| Case {
            dtypes: [DType::BF16; 2],
            head_count,
            kv_configs: [CacheConfig {
                head_dim,
                layouts: [Layout::Packed; 2],
                granularity: ScaleGranularity::None,
            }; 2],
            page_size,
            page_count,
            padding_token_count: 0,
            slot_mapping: SlotMapping::Explicit(slots),
            indices_on_device: true,
            uses_all_bit_patterns: false,
            seed,
        };
    let mut checks = vec![
        Check::from_seeds(
            "append/random",
            seed,
            device_class.select_size(200, 80),
            move |stream, seed| sample_case(device_class, seed).check(stream),
        ),
        Check::new("append/large-pool", move |stream| {
            let boundaries = [1 << 21, 1 << 22, 1 << 23, LARGE_POOL_PAGE_COUNT as i64 - 1];
            let slots = boundaries
                .into_iter()
                .flat_map(|boundary| [boundary - 1, boundary]);
            make_explicit_slots_case(8, 64, [LARGE_POOL_PAGE_COUNT, 1], slots.collect())
                .check(stream)
        }),
        // Enough tokens to reach the maximum token count per workgroup.
        Check::new("append/many-tokens-5-d", move |stream| {
            let page_count = 2 * stream.device().compute_unit_count() as usize + 1;
            let mut slots = Vec::from_iter(3..16 * page_count as i64);
            Rng::with_seed(seed).shuffle(&mut slots);
            let mut case = make_explicit_slots_case(2, 16, [page_count, 16], slots);
            case.kv_configs[0].layouts[1] = Layout::BlockedKeys;
            case.kv_configs[1].layouts[1] = Layout::BlockedValues;
            case.check(stream)
        }),
        Check::new_gpu_only("append/2^32-elements", device_class, move |stream| {
            let slots = (0..LARGE_TOKEN_COUNT as i64).rev();
            make_explicit_slots_case(32, 128, [LARGE_TOKEN_COUNT / 4, 4], slots.collect())
                .check(stream)
        }),
    ];
    for source_dtype in [DType::BF16, DType::F16] {
        checks.extend(FP8_DTYPES.map(|cache_dtype| {
            Check::new(
                format!("append/every-{source_dtype}-to-{cache_dtype}"),
                move |stream| {
                    let mut case = Case {
                        dtypes: [source_dtype, cache_dtype],
                        uses_all_bit_patterns: true,
                        ..make_explicit_slots_case(4, 128, [8, 16], (0..128).collect())
                    };
                    case.kv_configs[1].granularity = ScaleGranularity::Value(0.3);
                    case.check(stream)
                },
            )
        }));
    }
    checks.push(super::scales::make_check());
    for cache_dtype in [DType::F8E4M3Fn, DType::BF16] {
        let name = format!("append/extreme-scales-to-{cache_dtype}");
        checks.push(Check::new(name, move |stream| {
            let mut case = Case {
                dtypes: [DType::BF16, cache_dtype],
                uses_all_bit_patterns: true,
                ..make_explicit_slots_case(4, 8, [1, 32], (0..32).collect())
            };
            // The values are the 1024 smallest bf16. The subnormal scales have no finite reciprocal.
            case.kv_configs[0].granularity =
                ScaleGranularity::ExplicitPerHead([1e-45, -3e-40, 2e-39, f32::MIN_POSITIVE]);
            case.kv_configs[1].granularity =
                ScaleGranularity::ExplicitPerHead([f32::MAX, f32::MIN, -1e-38, -0.7]);
            case.check(stream)
        }));
    }
    checks
}

fn sample_case(device_class: DeviceClass, seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let fp8_dtype = choose_one(rng, FP8_DTYPES);
    let widest_dtype = if device_class == DeviceClass::Cpu {
        DType::F32
    } else {
        DType::BF16
    };
    let source_dtype = choose_one(rng, [DType::BF16, DType::F16, widest_dtype, fp8_dtype]);
    let cache_dtype = choose_one(rng, [source_dtype, fp8_dtype]);
    let table_format = choose_one(
        rng,
        [
            TableFormat::Csr,
            TableFormat::Csr,
            TableFormat::Blocks,
            TableFormat::Ragged,
        ],
    );
    let page_size = if table_format == TableFormat::Ragged {
        1
    } else {
        choose_one(rng, [1, 5, 16, 32])
    };

    let lengths = Vec::from_iter((0..rng.usize(..7)).map(|_| {
        let arbitrary_len = rng.usize(..device_class.select_size(TOKEN_PERIOD / 7, 12));
        (
            choose_one(rng, [0, 1, arbitrary_len, arbitrary_len]),
            rng.usize(..40) * rng.usize(..2),
        )
    }));
    let page_count = 1 + lengths
        .iter()
        .map(|(new_token_count, cached_len)| {
            usize::div_ceil(new_token_count + cached_len, page_size)
        })
        .sum::<usize>();
    let mut free_pages = Vec::from_iter(0..page_count);
    if table_format != TableFormat::Ragged {
        rng.shuffle(&mut free_pages);
    }
    let sequences = lengths
        .iter()
        .map(|&(new_token_count, cached_len)| Sequence {
            new_token_count,
            kv_len: new_token_count + cached_len,
            page_ids: free_pages
                .drain(..(new_token_count + cached_len).div_ceil(page_size))
                .collect(),
        });
    let mut slot_mapping = SlotMapping::FromPageTable(table_format, sequences.collect());
    if rng.u8(..3) == 0 {
        let slots = slot_mapping.compute_slots(page_size).into_iter();
        slot_mapping = SlotMapping::Explicit(
            slots
                .map(|slot| choose_one(rng, [slot, slot, slot, slot, -1, -1 - slot]))
                .collect(),
        );
    }

    let (vector_length, is_blocked) = (16 / cache_dtype.bytes(), rng.u8(..3) == 0);
    let kv_configs = [Layout::BlockedKeys, Layout::BlockedValues].map(|blocked_layout| {
        let head_dim = choose_one(rng, [8, 48, 64, 128, 576]);
        let is_divisible = head_dim % vector_length == 0 && page_size % vector_length == 0;
        let granularity = choose_one(
            rng,
            [
                ScaleGranularity::None,
                ScaleGranularity::None,
                ScaleGranularity::Value(-0.7),
                ScaleGranularity::PerHead,
                ScaleGranularity::PerPage,
            ],
        );
        CacheConfig {
            head_dim,
            layouts: [
                sample_layout(rng),
                if is_blocked && is_divisible {
                    blocked_layout
                } else {
                    sample_layout(rng)
                },
            ],
            granularity: if source_dtype.is_fp8() {
                ScaleGranularity::None
            } else {
                granularity
            },
        }
    });
    Case {
        dtypes: [source_dtype, cache_dtype],
        head_count: rng.usize(1..=4),
        kv_configs,
        page_size,
        page_count,
        padding_token_count: choose_one(rng, [0, 0, 3]),
        slot_mapping,
        indices_on_device: rng.bool(),
        uses_all_bit_patterns: false,
        seed,
    }
}
