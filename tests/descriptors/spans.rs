//! Span computation, and the bounds, overlap and index-width queries derived from it.

use std::collections::HashSet;

use fastrand::Rng;
use hiptile::descriptor::DescriptorError::*;
use hiptile::descriptor::{
    Descriptor, DescriptorError, DynDescriptor, MagicDivisor, MagicDivisor64, SrdRange, must,
};
use rstest::rstest;
use static_assertions::{assert_impl_all, const_assert, const_assert_eq};

use crate::reference::{
    compute_reference_offset, generate_log_uniform, generate_small_layout, list_indices,
};

const KV_CACHE: Descriptor<3> = must(Descriptor::strided([8_401_239, 8, 64], [512, 64, 1]));
const_assert_eq!(KV_CACHE.element_space_size(), 4_301_434_368);
const_assert_eq!(must(KV_CACHE.byte_span(2)), 8_602_868_736);
const_assert!(KV_CACHE.srd_range(2).clamped && KV_CACHE.srd_range(2).bytes == 0xFFFF_FFFF);
assert_impl_all!(DescriptorError: Copy, Send, Sync, std::error::Error);

#[rstest]
#[case::kv_cache(&[8_401_239, 8, 64], &[512, 64, 1], 4_301_434_368, Some(&[4_194_304, 0, 0][..]))]
#[case::gate_half_of_fused_gate_up(&[78_166, 14_336], &[28_672, 1], 2_241_161_216, Some(&[74_898, 8192][..]))]
#[case::square(&[65_537, 65_537], &[65_537, 1], 4_295_098_369, Some(&[32_767, 32_769][..]))]
#[case::max_32_bit_span(&[1 << 31], &[1], 1 << 31, None)]
#[case::min_64_bit_span(&[(1 << 31) + 1], &[1], (1 << 31) + 1, Some(&[1 << 31][..]))]
#[case::reversed(&[2, 3], &[-(1 << 31), 1], (1 << 31) + 3, Some(&[0, 0][..]))]
#[case::broadcast(&[1 << 40, 4], &[0, 1], 4, None)]
#[case::scalar(&[], &[], 1, None)]
#[case::empty(&[i64::MAX, i64::MAX, 0], &[i64::MAX, i64::MIN, 1], 0, None)]
#[case::max_span(&[2], &[i64::MAX - 1], i64::MAX, Some(&[1][..]))]
fn index_width_follows_the_span(
    #[case] lengths: &[i64],
    #[case] strides: &[i64],
    #[case] span: i64,
    #[case] first_overflow_index: Option<&[i64]>,
) {
    let layout = DynDescriptor::strided(lengths, strides).unwrap();
    assert_eq!(layout.element_space_size(), span);
    assert_eq!(
        layout.first_index_past_i32().as_deref(),
        first_overflow_index
    );
    assert_eq!(
        layout.index_bits(),
        if first_overflow_index.is_some() {
            64
        } else {
            32
        }
    );
}

#[rstest]
#[case(0, 2, 0, false)]
#[case(0xFFFF_FFFF, 1, u32::MAX, false)]
#[case(1 << 32, 1, u32::MAX, true)]
#[case((1 << 31) - 1, 2, u32::MAX - 1, false)]
#[case(1 << 61, 8, u32::MAX, true)]
fn srd_range_reports_clamping(
    #[case] length: i64,
    #[case] element_bytes: usize,
    #[case] bytes: u32,
    #[case] clamped: bool,
) {
    assert_eq!(
        Descriptor::packed([length])
            .unwrap()
            .srd_range(element_bytes),
        SrdRange { bytes, clamped }
    );
}

#[test]
fn invalid_layouts_return_typed_errors_with_values() {
    let get_error =
        |lengths: &[i64], strides: &[i64]| DynDescriptor::strided(lengths, strides).unwrap_err();
    assert_eq!(
        get_error(&[3, 2], &[1, i64::MAX - 2]),
        SpanOverflow {
            dim: 1,
            length: 2,
            stride: i64::MAX - 2
        }
    );
    assert_eq!(
        get_error(&[0, -4], &[1, 1]),
        NegativeLength { dim: 1, length: -4 }
    );
    assert_eq!(
        get_error(&[1 << 32, 1 << 31], &[0, 0]),
        TooManyElements {
            dim: 1,
            length: 1 << 31
        }
    );
    assert_eq!(
        get_error(&[1; 9], &[1; 9]),
        RankTooHigh { rank: 9, limit: 8 }
    );
    assert_eq!(get_error(&[1, 2], &[1]), RankMismatch { given: 1, rank: 2 });
    assert_eq!(
        KV_CACHE.check_inside(6_467_072),
        Err(BufferOutOfBounds {
            lowest: 0,
            highest: 4_301_434_367,
            capacity: 6_467_072
        })
    );
    assert_eq!(
        KV_CACHE.byte_span(1 << 32),
        Err(ByteSpanOverflow {
            span: 4_301_434_368,
            element_bytes: 1 << 32
        })
    );
    assert_eq!(
        get_error(&[2], &[i64::MIN]).to_string(),
        "the span exceeds 2^63 - 1 elements at dimension 0, of length 2 and stride -9223372036854775808"
    );
}

#[test]
fn spans_agree_with_i128_up_to_the_limit() {
    let mut rng = Rng::with_seed(1);
    let (mut accepted_count, mut rejected_count) = (0, 0);
    for _ in 0..50_000 {
        let rank = rng.u32(1..=4);
        let lengths: Vec<_> = (0..rank)
            .map(|_| 1 + generate_log_uniform(&mut rng, 62 / rank + 1) / 2)
            .collect();
        let mut generate_signed = || generate_log_uniform(&mut rng, 63) * [1, -1][rng.usize(..2)];
        let (strides, start): (Vec<_>, _) = (
            lengths.iter().map(|_| generate_signed()).collect(),
            generate_signed(),
        );
        let get_last_offsets = || {
            lengths
                .iter()
                .zip(&strides)
                .map(|(&length, &stride)| (length as i128 - 1) * stride as i128)
        };
        let min_offset =
            start as i128 + get_last_offsets().map(|offset| offset.min(0)).sum::<i128>();
        let max_offset =
            start as i128 + get_last_offsets().map(|offset| offset.max(0)).sum::<i128>();
        let elements: i128 = lengths.iter().map(|&length| length as i128).product();
        let expected = [
            min_offset,
            max_offset,
            max_offset - min_offset + 1,
            elements,
        ];
        let fits = expected.iter().all(|&value| i64::try_from(value).is_ok());
        let layout =
            DynDescriptor::strided(&lengths, &strides).and_then(|layout| layout.with_offset(start));
        assert_eq!(layout.is_ok(), fits, "{lengths:?} {strides:?} {start}");
        let Ok(layout) = layout else {
            rejected_count += 1;
            continue;
        };
        accepted_count += 1;
        let max_offset_index: Vec<_> = lengths
            .iter()
            .zip(&strides)
            .map(|(length, &stride)| if stride > 0 { length - 1 } else { 0 })
            .collect();
        let actual = [
            layout.lowest_offset(),
            layout.offset_of(&max_offset_index).unwrap(),
            layout.element_space_size(),
            layout.elements(),
        ];
        assert_eq!(actual.map(i128::from), expected);
    }
    assert!(
        accepted_count > 10_000 && rejected_count > 10_000,
        "{accepted_count} and {rejected_count}"
    );
}

#[test]
fn queries_match_exhaustive_enumeration() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..5000 {
        let layout = generate_small_layout(&mut rng);
        let indices = list_indices(layout.lengths());
        let offsets: Vec<_> = indices
            .iter()
            .map(|index| compute_reference_offset(&layout, index) as i64)
            .collect();
        assert_eq!(layout.offsets().collect::<Vec<_>>(), offsets);
        assert_eq!(
            layout.is_packed(),
            offsets.array_windows().all(|&[a, b]| b == a + 1)
        );

        let capacity = rng.i64(0..100);
        assert_eq!(
            layout.check_inside(capacity).is_ok(),
            offsets.iter().all(|offset| (0..capacity).contains(offset))
        );

        let (limit, min_offset) = (rng.i64(0..60), offsets.iter().min().unwrap());
        let expected_index = offsets
            .iter()
            .position(|offset| offset - min_offset > limit)
            .map(|i| &indices[i][..]);
        assert_eq!(
            layout.find_first_index_past(limit).as_deref(),
            expected_index,
            "{layout:?}"
        );

        match layout.check_no_overlap() {
            Ok(()) => assert_eq!(
                offsets.iter().collect::<HashSet<_>>().len(),
                offsets.len(),
                "{layout:?}"
            ),
            Err(Overlap { offset }) => assert!(
                offsets.iter().filter(|&&other| other == offset).count() > 1,
                "{layout:?}"
            ),
            Err(error) => panic!("{layout:?}: {error}"),
        }
    }
}

#[test]
fn overlap_is_decided_for_huge_interleaved_layouts() {
    let check_interleaved = |rows| {
        Descriptor::strided([rows, 1_000_000], [1_000_003, 999_983])
            .unwrap()
            .check_no_overlap()
    };
    assert_eq!(
        Descriptor::strided([1 << 40, 2], [2, 3])
            .unwrap()
            .check_no_overlap(),
        Ok(())
    );
    assert_eq!(check_interleaved(999_983), Ok(()));
    assert_eq!(
        Descriptor::strided([1 << 30, 1 << 30], [1_000_003, 999_983])
            .unwrap()
            .check_no_overlap(),
        Err(Overlap {
            offset: 1_000_003 * 999_983
        })
    );
}

#[test]
fn magic_division_is_exact_over_the_full_range() {
    assert_eq!((MagicDivisor::new(0), MagicDivisor64::new(0)), (None, None));
    let mut rng = Rng::with_seed(3);
    let edge_cases = (0..64)
        .flat_map(|bit| [(1_u64 << bit) - 1, 1 << bit, (1 << bit) + 1])
        .chain([u64::MAX]);
    let random: Vec<_> = (0..20_000).map(|_| rng.u64(..) >> rng.u32(..64)).collect();
    for divisor in edge_cases.chain(random).filter(|&divisor| divisor > 0) {
        // The approximation error is largest just below the last multiple of `divisor`.
        let list_worst_cases = |max_dividend: u64| {
            [
                0,
                divisor - 1,
                divisor,
                max_dividend / divisor * divisor - 1,
                max_dividend / divisor * divisor,
                max_dividend,
            ]
        };
        let magic64 = MagicDivisor64::new(divisor).unwrap();
        for n in list_worst_cases(u64::MAX).into_iter().chain([rng.u64(..)]) {
            assert_eq!(magic64.divide(n), n / divisor, "{n} / {divisor}");
        }
        let Ok(divisor32) = u32::try_from(divisor) else {
            continue;
        };
        let magic32 = MagicDivisor::new(divisor32).unwrap();
        for n in list_worst_cases(u32::MAX.into())
            .into_iter()
            .chain([rng.u32(..).into()])
        {
            let manual_quotient =
                (((n * u64::from(magic32.multiplier())) >> 32) + n) >> magic32.shift();
            assert_eq!(
                (manual_quotient, magic32.divide(n as u32).into()),
                (n / divisor, n / divisor),
                "{n} / {divisor}"
            );
        }
    }
}
