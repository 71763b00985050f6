//! Distributions, curves, banks and windows.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use hiptile::descriptor::DescriptorError::{self, *};
use hiptile::descriptor::{
    Access, AmdArch, Banks, Chain, Descriptor, Digit, Distribution, Holder, Mma, SpaceFillingCurve,
    Swizzle, TensorView, Tile, TileWindow,
};
use rstest::rstest;

use crate::reference::list_indices;

fn assert_exact_cover<const R: usize>(tile: &Distribution<R>) {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for (holder, index) in tile.assignments() {
        holders.entry(index).or_default().push(holder);
    }
    assert!(
        holders
            .keys()
            .map(|index| index.to_vec())
            .eq(list_indices(&tile.lengths()))
    );
    for (index, holders) in holders {
        assert_eq!(
            (holders.len() as i64, Some(holders[0])),
            (tile.replica_count(), tile.holder(index))
        );
    }
}

#[test]
fn a_distribution_is_accepted_exactly_when_it_covers_once() {
    let mut rng = Rng::with_seed(16);
    let mut accepted_count = 0;
    for _ in 0..20_000 {
        let digits: [_; 3] = std::array::from_fn(|_| (rng.i64(1..=3), rng.i64(1..=6)));
        let sums = list_indices(&digits.map(|digit| digit.0))
            .into_iter()
            .map(|index| (0..3).map(|i| index[i] * digits[i].1).sum());
        let mut sums: Vec<i64> = sums.collect();
        sums.sort_unstable();
        let length = sums.len() as i64 + [0, 0, 0, 1, -1][rng.usize(..5)];
        let [waves, lanes, registers] =
            digits.map(|(length, step)| [Digit::along(0, length, step)]);
        let tile = Distribution::new([length], &waves, &lanes, &registers);
        assert_eq!(
            tile.is_ok(),
            sums.iter().copied().eq(0..length),
            "{digits:?} {length}"
        );
        match tile {
            Ok(tile) => assert_exact_cover(&tile),
            Err(NotCovered { index, .. }) => assert!(index < length && !sums.contains(&index)),
            Err(CoveredTwice { index, .. }) => {
                assert!(sums.iter().filter(|&&sum| sum == index).count() > 1)
            }
            Err(TileOutOfBounds { index, .. }) => assert!(index >= length && sums.contains(&index)),
            Err(error) => assert_eq!(error, NotPositive { value: 0 }),
        }
        accepted_count += usize::from(tile.is_ok());
    }
    assert!(accepted_count > 1000, "{accepted_count}");
}

#[test]
fn mma_layouts_and_their_extensions_cover_their_tiles() -> Result<(), DescriptorError> {
    for arch in AmdArch::ALL {
        for mma in Mma::of(arch) {
            assert_eq!(mma.c.lanes(), arch.wave_size().into());
            let is_gfx11 = matches!(arch, AmdArch::Gfx1100 | AmdArch::Gfx11Generic);
            assert_eq!(mma.a.replica_count(), if is_gfx11 { 2 } else { 1 });
            assert_exact_cover(&mma.a.repeat_to([64, 32])?.copy_to_waves(2)?);
            assert_exact_cover(&mma.c.across_waves(1, 3)?.repeat(0, 2)?.permute([1, 0])?);
        }
    }
    assert_exact_cover(&Mma::wgmma(72)?);
    for (Holder { lane, register, .. }, index) in Mma::MFMA_32X32X8.c.assignments() {
        assert_eq!(
            index,
            [
                8 * (register / 4) + 4 * (lane / 32) + register % 4,
                lane % 32
            ]
        );
    }
    Ok(())
}

#[rstest]
#[case([64, 128], 8)]
#[case([96, 80], 2)]
#[case([256, 1], 1)]
fn row_major_distribution_has_the_requested_vector_length(
    #[case] lengths: [i64; 2],
    #[case] vector: i64,
) {
    let tile = Distribution::row_major(lengths, 4, 64, vector).unwrap();
    assert_exact_cover(&tile);
    assert_eq!(
        (tile.waves(), tile.lanes(), tile.vector_length(1)),
        (4, 64, vector)
    );
    assert_eq!(
        tile.element(Holder {
            wave: 4,
            lane: 0,
            register: 0
        }),
        None
    );
}

#[test]
fn snake_curve_visits_every_block_with_unit_steps() {
    let curve = SpaceFillingCurve::new([6, 3, 8], [2, 0, 1], [2, 1, 4]).unwrap();
    assert_eq!(
        curve.indices().take(4).collect::<Vec<_>>(),
        [[0, 0, 0], [0, 1, 0], [0, 2, 0], [2, 0, 0]]
    );
    let snake = curve.snake();
    assert_eq!(
        snake.indices().collect::<BTreeSet<_>>(),
        curve.indices().collect()
    );
    for access in 1..snake.access_count() {
        let step = snake.step(access - 1, access).unwrap().map(i64::abs);
        assert!(
            [[2, 0, 0], [0, 1, 0], [0, 0, 4]].contains(&step),
            "{step:?}"
        );
    }
    assert_eq!(
        SpaceFillingCurve::new([6], [0], [4]),
        Err(TileDoesNotDivide {
            tile: 4,
            dim: 0,
            length: 6
        })
    );
}

/// `expected_cycles` are MI300X hardware counters, published in nod-ai/amd-shark-ai's
/// `docs/empirical-lds`, divided by the 64 reads of each run.
#[rstest]
#[case(4, [0, 2, 6, 14, 30, 62, 62])]
#[case(8, [0, 4, 12, 28, 60, 60, 60])]
#[case(16, [0, 8, 24, 56, 56, 56, 56])]
fn strided_read_stall_cycles_match_gfx942_measurements(
    #[case] bytes: usize,
    #[case] expected_cycles: [u64; 7],
) {
    let actual_cycles = std::array::from_fn(|log2_stride| {
        let addresses: Vec<_> = (0..64)
            .map(|lane| Some((lane * bytes as i64) << log2_stride))
            .collect();
        Banks::of(AmdArch::Gfx942)
            .compute_instruction_conflicts(Access::Read, bytes, &addresses)
            .unwrap()
            .extra_cycles
    });
    assert_eq!(actual_cycles, expected_cycles);
}

#[rstest]
#[case(AmdArch::Gfx942, Access::Read, [0..4, 20..24, 0..0])]
#[case(AmdArch::Gfx942, Access::Write, [0..8, 0..0, 0..0])]
#[case(AmdArch::Gfx950, Access::Read, [0..4, 12..16, 20..28])]
#[case(AmdArch::Gfx1100, Access::Read, [0..4, 20..24, 0..0])]
#[case(AmdArch::Gfx1201, Access::Read, [0..8, 0..0, 0..0])]
#[case(AmdArch::Gfx11Generic, Access::Read, [0..4, 20..24, 0..0])]
#[case(AmdArch::Gfx12Generic, Access::Read, [0..8, 0..0, 0..0])]
fn lane_0_shares_its_16_byte_phase_with_the_measured_lanes(
    #[case] arch: AmdArch,
    #[case] access: Access,
    #[case] lanes: [std::ops::Range<usize>; 3],
) {
    let compute_phase_index = |lane| Banks::of(arch).compute_phase_index(access, 16, lane);
    assert!(
        (0..arch.wave_size() as usize)
            .filter(|&lane| compute_phase_index(lane) == compute_phase_index(0))
            .eq(lanes.into_iter().flatten())
    );
}

#[test]
fn conflicts_agree_with_counting_words_in_banks() {
    let mut rng = Rng::with_seed(17);
    for _ in 0..3000 {
        let (arch, access, bytes) = (
            AmdArch::ALL[rng.usize(..AmdArch::ALL.len())],
            [Access::Read, Access::Write][rng.usize(..2)],
            1 << rng.u32(..5),
        );
        let (banks, address_count) = (Banks::of(arch), 1 << rng.u32(..10));
        let addresses: Vec<_> = (0..arch.wave_size())
            .map(|_| (rng.u8(..8) > 0).then(|| rng.i64(0..address_count) * bytes as i64))
            .collect();
        let mut phases = BTreeMap::<_, BTreeMap<_, BTreeSet<_>>>::new();
        for (lane, address) in addresses.iter().enumerate() {
            for byte in address
                .iter()
                .flat_map(|&first| first..first + bytes as i64)
            {
                let phase = phases
                    .entry(banks.compute_phase_index(access, bytes, lane))
                    .or_default();
                phase
                    .entry(banks.compute_bank_index(access, byte))
                    .or_default()
                    .insert(byte / 4);
            }
        }
        let iter_phase_ways = || {
            phases
                .values()
                .map(|phase| phase.values().map(BTreeSet::len).max().unwrap())
        };
        let conflicts = banks
            .compute_instruction_conflicts(access, bytes, &addresses)
            .unwrap();
        assert_eq!(
            (conflicts.ways as usize, conflicts.extra_cycles as usize),
            (
                iter_phase_ways().max().unwrap(),
                iter_phase_ways().map(|ways| ways - 1).sum()
            )
        );
    }
}

#[test]
fn swizzle_eliminates_column_read_conflicts() -> Result<(), DescriptorError> {
    let (banks, read_distribution) = (Banks::of(AmdArch::Gfx942), Mma::MFMA_32X32X16.a);
    let unswizzled = Chain::new(Descriptor::packed([64, 64])?);
    let conflicts = banks.conflicts(Access::Read, &unswizzled, &read_distribution, 2)?;
    assert_eq!(
        (conflicts.bytes, conflicts.ways, conflicts.extra_cycles),
        (16, 8, 8 * 56)
    );
    let swizzled = unswizzled.swizzle(
        0,
        1,
        Swizzle {
            vector: 8,
            rows_per_phase: 1,
            phases: 8,
        },
    )?;
    assert_eq!(
        banks.check_conflict_free(Access::Read, &swizzled, &read_distribution, 2),
        Ok(16)
    );
    assert_eq!(
        Banks::NVIDIA.conflicts(Access::Read, &unswizzled, &read_distribution, 2),
        Err(WrongWaveSize {
            lanes: 64,
            wave_size: 32
        })
    );
    Ok(())
}

#[test]
fn windows_copy_pages_and_mask_out_of_bounds_elements() -> Result<(), DescriptorError> {
    let (kv_cache, pages): (Vec<i32>, _) = ((1..=4 * 2 * 6).collect(), [3, 9, 0]);
    let keys = Chain::new(Descriptor::packed([4, 2, 6])?)
        .gather(0, 3)?
        .merge([0, 1])?
        .slice(0, 0, 5)?;
    let source = TensorView::new(&kv_cache, keys, &pages)?;
    let mut copy = [-1; 5 * 8];
    let mut target = TensorView::new_mut(&mut copy, Descriptor::aligned([5, 6], 8)?.into(), &[])?;
    let distribution = Distribution::row_major([4, 4], 2, 4, 2)?;
    let mut window = TileWindow::new(distribution, [-1, 0]);
    for step in [[0, 4], [4, 0], [0, -4], [0, 0]] {
        window.store(&mut target, &window.load(&source))?;
        window.move_by(step);
    }
    let make_expected_row = |first_value: Option<i32>| {
        (0..8).map(move |column| {
            if column < 6 {
                first_value.map_or(0, |first_value| first_value + column)
            } else {
                -1
            }
        })
    };
    assert!(
        copy.into_iter()
            .eq([Some(37), Some(43), None, None, Some(1)]
                .into_iter()
                .flat_map(make_expected_row))
    );

    let tile = Tile::from_fn(distribution, |index| index);
    assert!(
        distribution
            .assignments()
            .all(|(holder, index)| tile.get(holder) == Some(&index))
    );
    assert_eq!(
        TensorView::new(&kv_cache[1..], keys, &pages).err(),
        Some(BufferOutOfBounds {
            lowest: 0,
            highest: 47,
            capacity: 47
        })
    );
    assert_eq!(
        TensorView::new_mut(&mut [0; 48], keys, &[1, 1, 0]).err(),
        Some(Overlap { offset: 12 })
    );
    Ok(())
}
