//! The algebraic laws of transform chains, and the soundness of their static analysis.

use std::collections::HashSet;

use fastrand::Rng;
use hiptile::descriptor::DescriptorError::*;
use hiptile::descriptor::{
    Chain, Coordinate, Descriptor, DescriptorError, DynChain, DynDescriptor, Swizzle,
};

use crate::reference::{ChainSample, generate_small_layout, list_indices};

fn generate_samples(seed: u64, count: usize) -> impl Iterator<Item = (ChainSample, Rng)> {
    let mut rng = Rng::with_seed(seed);
    (0..count).map(move |i| {
        (
            if i % 2 == 0 {
                ChainSample::generate_small(&mut rng)
            } else {
                ChainSample::generate_huge(&mut rng)
            },
            rng.fork(),
        )
    })
}

#[test]
fn chains_match_the_reference() {
    for (sample, mut rng) in generate_samples(8, 4000) {
        for _ in 0..20 {
            let index = sample.generate_index(&mut rng);
            assert_eq!(
                sample.chain.locate_with_table(&index, &sample.table),
                sample.compute_expected_offset(&index),
                "{index:?} {sample:?}"
            );
        }
    }
}

#[test]
fn moved_coordinate_matches_recomputed_offset() {
    fn check_moves<const R: usize>(sample: &ChainSample, rng: &mut Rng) {
        let Ok(chain) = Chain::<R>::from_dyn(sample.chain) else {
            return;
        };
        let mut coordinate = Coordinate::new(&chain, &sample.table, [0; R]);
        for _ in 0..40 {
            let (target, dim, moves_all_dims) =
                (sample.generate_index(rng), rng.usize(..R), rng.u8(..4) == 0);
            coordinate.move_by(std::array::from_fn(|other_dim| {
                if moves_all_dims || other_dim == dim {
                    target[other_dim] - coordinate.index()[other_dim]
                } else {
                    0
                }
            }));
            assert_eq!(coordinate.index()[dim], target[dim]);
            assert_eq!(
                coordinate.offset(),
                sample.compute_expected_offset(&coordinate.index()),
                "{:?} {sample:?}",
                coordinate.index()
            );
        }
    }
    for (sample, mut rng) in generate_samples(9, 3000) {
        for check_moves in [
            check_moves::<1>,
            check_moves::<2>,
            check_moves::<3>,
            check_moves::<4>,
            check_moves::<5>,
        ] {
            check_moves(&sample, &mut rng);
        }
    }
}

#[test]
fn chaining_an_adaptor_composes_the_functions() {
    for (lower, mut rng) in generate_samples(10, 2000) {
        let upper = ChainSample::generate_with_base(
            &mut rng,
            DynDescriptor::packed(lower.chain.lengths()).unwrap(),
            |_| true,
        );
        let chain = match lower.chain.then(&upper.chain) {
            Err(ChainTooLong { .. }) => continue,
            chain => chain.unwrap(),
        };
        let table = [&lower.table[..], &upper.table].concat();
        for _ in 0..20 {
            let index = upper.generate_index(&mut rng);
            let lower_index = upper.chain.lower_index(&index, &upper.table);
            assert_eq!(
                chain.locate_with_table(&index, &table),
                lower_index.and_then(|index| lower.compute_expected_offset(&index)),
                "{lower:?} {upper:?}"
            );
        }
    }
}

#[test]
fn merge_and_unmerge_are_inverses() {
    for (sample, mut rng) in generate_samples(11, 1000) {
        let (chain, dims): (_, Vec<_>) = (sample.chain, (0..sample.chain.rank()).collect());
        let merged = chain.merge(&dims).unwrap();
        let Ok(unmerged) = merged.unmerge(0, chain.lengths()) else {
            continue;
        };
        let index = sample.generate_index(&mut rng);
        assert_eq!(
            unmerged.locate_with_table(&index, &sample.table),
            sample.compute_expected_offset(&index)
        );
        let Ok(merged_again) = unmerged.merge(&dims) else {
            continue;
        };
        let linear_index = [rng.i64(0..chain.elements())];
        assert_eq!(
            merged_again.locate_with_table(&linear_index, &sample.table),
            merged.locate_with_table(&linear_index, &sample.table)
        );
    }
}

#[test]
fn overlap_is_decided_exactly_for_small_chains() {
    let mut rng = Rng::with_seed(12);
    for _ in 0..1500 {
        let base = generate_small_layout(&mut rng).insert(0).unwrap();
        let sample = if rng.bool() {
            ChainSample::generate_small(&mut rng)
        } else {
            ChainSample::generate_with_base(&mut rng, base, |_| true)
        };
        let offsets: Vec<_> = list_indices(sample.chain.lengths())
            .iter()
            .filter_map(|index| sample.compute_expected_offset(index))
            .collect();
        let is_injective = offsets.iter().collect::<HashSet<_>>().len() == offsets.len();
        assert_eq!(
            sample
                .chain
                .check_no_overlap_with_table(&sample.table)
                .is_ok(),
            is_injective,
            "{sample:?}"
        );
    }
}

#[test]
fn vectors_are_uniformly_valid_contiguous_and_aligned() {
    let mut rng = Rng::with_seed(13);
    let mut vectorized_dim_count = 0;
    for _ in 0..6000 {
        let sample = ChainSample::generate_small(&mut rng);
        for dim in 0..sample.chain.rank() {
            let vector_length = sample.chain.vector_length(dim);
            if vector_length == 1 {
                continue;
            }
            vectorized_dim_count += 1;
            for mut index in list_indices(sample.chain.lengths())
                .into_iter()
                .filter(|index| index[dim] % vector_length == 0)
            {
                let first_offset = sample.compute_expected_offset(&index);
                assert!(
                    first_offset.is_none_or(|first_offset| first_offset % vector_length == 0),
                    "{sample:?}"
                );
                for element in 1..vector_length {
                    index[dim] += 1;
                    assert_eq!(
                        sample.compute_expected_offset(&index),
                        first_offset.map(|first_offset| first_offset + element),
                        "{sample:?}"
                    );
                }
            }
        }
    }
    assert!(vectorized_dim_count > 500, "{vectorized_dim_count}");
}

#[test]
fn paged_gather_uses_64_bit_offsets_and_masks_invalid_pages() -> Result<(), DescriptorError> {
    let kv_cache = Chain::new(Descriptor::packed([525_078, 16, 512])?);
    let keys = kv_cache.gather(0, 4)?.merge([0, 1])?;
    let table = [525_077, 0, -1, 525_078];
    assert_eq!(
        keys.locate_with_table([15, 511], &table),
        Some(525_078 * 8192 - 1)
    );
    assert_eq!(
        [32, 48].map(|key| keys.locate_with_table([key, 0], &table)),
        [None, None]
    );
    assert_eq!((keys.index_bits(), keys.vector_length(1)), (64, 512));
    assert_eq!(keys.check_no_overlap_with_table(&table), Ok(()));
    assert_eq!(
        keys.check_no_overlap_with_table(&[5, 6, 5, 7]),
        Err(MayOverlap { elements: 64 * 512 })
    );
    assert_eq!(
        keys.check_no_overlap(),
        Err(TableTooShort {
            given: 0,
            needed: 4
        })
    );
    Ok(())
}

#[test]
fn index_width_counts_hidden_dimensions() -> Result<(), DescriptorError> {
    let row = Chain::new(Descriptor::packed([1 << 20])?);
    assert_eq!(row.replicate(0, 1 << 20)?.index_bits(), 32);
    assert_eq!(
        row.replicate(0, 1 << 20)?
            .merge([0, 1])?
            .unmerge(0, [1 << 10, 1 << 30])?
            .index_bits(),
        64
    );
    assert_eq!(
        Chain::new(Descriptor::packed([2])?.with_offset(i32::MAX.into())?).index_bits(),
        64
    );
    Ok(())
}

#[test]
fn out_of_bounds_transforms_are_rejected() {
    let chain = DynChain::adaptor(&[8, 12]).unwrap();
    assert_eq!(
        chain.embed(0, &[4, 3], &[2, 1]),
        Err(BadEmbed {
            dim: 0,
            length: 8,
            highest: 8
        })
    );
    assert_eq!(
        chain.embed(0, &[2], &[-1]),
        Err(NegativeStride { dim: 0, stride: -1 })
    );
    assert_eq!(
        chain.xor(0, 1),
        Err(XorOutOfBounds {
            group: 8,
            dim: 1,
            length: 12
        })
    );
    assert_eq!(
        chain.swizzle(
            0,
            1,
            Swizzle {
                vector: 3,
                rows_per_phase: 1,
                phases: 4
            }
        ),
        Err(NotPowerOfTwo { value: 3 })
    );
    assert_eq!(
        chain.modulo(0, 9, 20),
        Err(BadModulus {
            modulus: 9,
            dim: 0,
            length: 8
        })
    );
    assert_eq!(
        chain.pad(0, -1, 0),
        Err(BadPad {
            dim: 0,
            length: 8,
            left: -1,
            right: 0
        })
    );
    assert_eq!(
        chain.pad(0, i64::MAX - 8, 0),
        Err(TooManyElements { dim: 1, length: 12 })
    );
    assert_eq!(
        chain.unmerge(1, &[5, 2]),
        Err(BadSplit {
            dim: 1,
            length: 12,
            product: 10
        })
    );
    assert_eq!(
        chain.unmerge(0, &[1, 1, 1, 1, 1, 1, 1, 8]),
        Err(RankTooHigh { rank: 9, limit: 8 })
    );
    assert_eq!(
        chain.then(&DynChain::adaptor(&[8, 13]).unwrap()),
        Err(LengthMismatch {
            dim: 1,
            length: 12,
            other: 13
        })
    );
    assert_eq!(
        (0..25).try_fold(chain, |chain, _| chain.pad(0, 1, 0)),
        Err(ChainTooLong { limit: 24 })
    );
}
