//! Cases whose offsets exceed 31 or 32 bits. Most access a small part of the memory that they span.

use super::NamedCases;
use crate::Result;
use crate::check::{
    Case, Check, DeviceClass, InputDistribution, LARGE_POOL_PAGE_COUNT, Layout, Outcome,
    PagePlacement, ScaleGranularity, TableFormat,
};
use crate::descriptor::{Descriptor, SrdRange};
use crate::tensor::DType;

/// The checks that `list_cases` cannot express.
pub(in crate::check) fn list_checks(device_class: DeviceClass, seed: u64) -> Vec<Check> {
    let large_q_case = Case {
        heads: (32, 2),
        head_dims: (256, 256),
        distribution: InputDistribution::Repeating,
        seed,
        ..Case::new(&[(512, 512); 513])
    };
    let name = "address/q-of-2^31-elements";
    let large_q_check = Check::prefill(name, large_q_case);
    vec![
        Check::new("founding/pool-span", |_| check_pool_span()),
        Check::new_gpu_only(name, device_class, move |stream| {
            Ok(large_q_check.run(stream))
        }),
    ]
}

fn check_pool_span() -> Result<Outcome> {
    let pool = Descriptor::strided([LARGE_POOL_PAGE_COUNT as i64, 8, 64], [512, 64, 1])?;
    let (span, bytes, range) = (
        pool.element_space_size(),
        pool.byte_span(2)?,
        pool.srd_range(2),
    );
    let message = format!(
        "{span} elements, {bytes} bytes, SRD range {:#X}, clamped: {}",
        range.bytes, range.clamped
    );
    let expected = (
        4_301_434_368,
        8_602_868_736,
        SrdRange {
            bytes: u32::MAX,
            clamped: true,
        },
    );
    Ok(if (span, bytes, range) == expected {
        Outcome::Passed(message)
    } else {
        Outcome::Failed(message)
    })
}

pub(super) fn list_cases() -> NamedCases {
    let make_large_pool_case = |sequences: &[(usize, usize)], page_ids: Vec<usize>| Case {
        heads: (16, 8),
        head_dims: (64, 64),
        page_size: 1,
        page_placement: PagePlacement::Explicit(LARGE_POOL_PAGE_COUNT, page_ids),
        ..Case::new(sequences)
    };
    // Bytes 2^31 and 2^32, which are elements 2^30 and 2^31; element 2^32; the pool's end.
    let boundary_pages = [1 << 21, 1 << 22, 1 << 23, LARGE_POOL_PAGE_COUNT - 3];
    let pages_around_boundaries = boundary_pages
        .into_iter()
        .flat_map(|boundary| boundary - 3..boundary + 3)
        .collect();
    let interleaved_pages = (0..48)
        .flat_map(|index| boundary_pages.map(|boundary| boundary + 2 - index))
        .collect();
    let make_large_page_case = |first_page: usize| Case {
        heads: (8, 8),
        page_size: 1024,

        page_placement: PagePlacement::Explicit(5000, vec![first_page, first_page + 1]),
        ..Case::new(&[(128, 2048)])
    };
    let (packed, across_4_gib) = (Layout::Packed, Layout::Across4Gib);
    let make_large_stride_case = |dim, stride, layouts: fn(Layout) -> [Layout; 4]| Case {
        layouts: layouts(Layout::CustomStride(dim, stride)),
        ..Case::new(&[(3, 20), (2, 40)])
    };
    let (q_and_out_layouts, cache_layouts): (fn(_) -> _, fn(_) -> _) = (
        |layout| [layout, Layout::Packed, Layout::Packed, layout],
        |layout| [Layout::Packed, layout, layout, Layout::Packed],
    );
    vec![
        (
            "founding/pages-16435-to-16946",
            make_large_pool_case(&[(128, 128); 4], (16_435..=16_946).collect()),
        ),
        (
            "founding/short-sequences-at-boundaries",
            make_large_pool_case(&[(6, 6); 4], pages_around_boundaries),
        ),
        (
            "founding/one-sequence-across-all-boundaries",
            make_large_pool_case(&[(8, 192)], interleaved_pages),
        ),
        (
            "address/scales-of-an-fp8-pool-past-4-gib",
            Case {
                cache_dtype: Some(DType::F8E4M3Fn),
                scales: [
                    None,
                    Some(ScaleGranularity::PerPage),
                    Some(ScaleGranularity::PerPage),
                ],
                ..make_large_pool_case(
                    &[(6, 6); 2],
                    (0..12)
                        .map(|index| LARGE_POOL_PAGE_COUNT - 1 - index * 700_000)
                        .collect(),
                )
            },
        ),
        ("address/pages-at-byte-2^31", make_large_page_case(1024)),
        ("address/pages-at-byte-2^32", make_large_page_case(2048)),
        (
            "address/pool-across-a-4-gib-boundary",
            Case {
                // The boundary is the middle of page 54931, in a pool of 0.9 GB.
                page_placement: PagePlacement::Explicit(
                    109_863,
                    vec![54_931, 54_930, 0, 109_862, 54_932, 54_929, 54_933],
                ),
                layouts: [packed, across_4_gib, across_4_gib, packed],
                ..Case::new(&[(16, 16), (20, 90)])
            },
        ),
        (
            "address/last-page-of-a-block-table-pool",
            Case {
                table_format: TableFormat::Blocks,
                dtype: DType::F16,
                page_placement: PagePlacement::Explicit(
                    600_000,
                    vec![599_999, 524_288, 524_287, 262_144],
                ),
                ..Case::new(&[(16, 16), (5, 48)])
            },
        ),
        (
            "address/q-and-out-rows-past-2^32-elements",
            make_large_stride_case(0, (1 << 30) + 1024, q_and_out_layouts),
        ),
        (
            "address/q-and-out-heads-past-2^31-elements",
            make_large_stride_case(1, 720 << 20, q_and_out_layouts),
        ),
        (
            "address/kv-head-stride-of-4-gib",
            make_large_stride_case(2, (1 << 31) + 128, cache_layouts),
        ),
        (
            "address/tokens-of-a-page-past-4-gib",
            make_large_stride_case(1, 150 << 20, cache_layouts),
        ),
    ]
}
