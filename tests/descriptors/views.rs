//! Index mapping and validation of strided views.

use fastrand::Rng;
use hiptile::descriptor::DescriptorError::*;
use hiptile::descriptor::{Descriptor, DescriptorError, DynDescriptor};
use rstest::rstest;

use crate::reference::{
    generate_log_uniform, generate_permutation, generate_small_layout, list_indices,
};

/// Asserts that each index of `view` has the same offset as `to_lower_index(index)` in `layout`.
fn assert_index_mapping(
    layout: &DynDescriptor,
    view: DynDescriptor,
    to_lower_index: impl Fn(&mut Vec<i64>),
) {
    for mut index in list_indices(view.lengths()) {
        let actual = view.offset_of(&index);
        to_lower_index(&mut index);
        assert_eq!(actual, layout.offset_of(&index), "{layout:?} as {view:?}");
    }
}

#[test]
fn views_map_indices_as_documented() -> Result<(), DescriptorError> {
    let mut rng = Rng::with_seed(4);
    for _ in 0..1000 {
        let layout = generate_small_layout(&mut rng);
        let layout = layout.insert(rng.usize(..=layout.rank()))?;
        let order = generate_permutation(&mut rng, layout.rank());
        let (dim, length) = (order[0], layout.lengths()[order[0]]);
        let (start, step) = (rng.i64(0..length), rng.i64(1..=3));
        assert_eq!(
            layout.slice(dim, start, length)?.lengths()[dim],
            length - start
        );
        assert_index_mapping(&layout, layout.slice(dim, start, length)?, |index| {
            index[dim] += start
        });
        assert_index_mapping(&layout, layout.select(dim, start)?, |index| {
            index.insert(dim, start)
        });
        assert_index_mapping(&layout, layout.insert(dim)?, |index| _ = index.remove(dim));
        assert_eq!(
            layout.step(dim, -step)?.lengths()[dim],
            (length + step - 1) / step
        );
        assert_index_mapping(&layout, layout.step(dim, step)?, |index| index[dim] *= step);
        assert_index_mapping(&layout, layout.step(dim, -step)?, |index| {
            index[dim] = length - 1 - index[dim] * step
        });
        assert_index_mapping(&layout, layout.permute(&order)?, |index| {
            *index = (0..order.len())
                .map(|dim| index[order.iter().position(|&old| old == dim).unwrap()])
                .collect();
        });
        let broadcast_lengths: Vec<_> = [1]
            .iter()
            .chain(layout.lengths())
            .map(|&length| length.max(2))
            .collect();
        assert_index_mapping(&layout, layout.broadcast(&broadcast_lengths)?, |index| {
            *index = index[1..]
                .iter()
                .zip(layout.lengths())
                .map(|(i, length)| i % length)
                .collect();
        });
    }
    Ok(())
}

#[test]
fn merge_requires_a_uniform_stride_and_split_inverts_it() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..5000 {
        let layout = generate_small_layout(&mut rng).insert(0).unwrap();
        let offsets: Vec<_> = layout.offsets().collect();
        let merged = layout.merge(0, layout.rank());
        assert_eq!(
            merged.is_ok(),
            offsets.array_windows().all(|[a, b, c]| c - b == b - a),
            "{layout:?}"
        );
        if let Ok(merged) = merged {
            assert!(merged.offsets().eq(layout.offsets()));
            assert!(
                merged
                    .split(0, layout.lengths())
                    .unwrap()
                    .offsets()
                    .eq(layout.offsets())
            );
        }
    }
}

#[test]
fn ranks_are_inferred() -> Result<(), DescriptorError> {
    let keys = Descriptor::packed([100, 2 * 16, 8, 64])?
        .split(1, [2, 16])?
        .select(1, 1)?
        .merge([2, 3])?
        .insert(0)?;
    assert_eq!((keys.lengths(), keys.offset()), ([1, 100, 16, 512], 8192));
    assert_eq!(
        keys.broadcast([3, 2, 100, 16, 512])?.strides(),
        [0, 0, 16_384, 512, 1]
    );
    assert_eq!(
        keys.merge([1, 3]),
        Err(NotAdjacent {
            first: 1,
            second: 3
        })
    );
    assert_eq!(
        Descriptor::<2>::try_from(DynDescriptor::from(keys)),
        Err(RankMismatch { given: 4, rank: 2 })
    );
    Ok(())
}

#[rstest]
#[case(&[3, 5, 10], 8, &[80, 16, 1])]
#[case(&[3, 16], 8, &[16, 1])]
#[case(&[3, 1], 8, &[8, 1])]
#[case(&[7], 4, &[1])]
fn aligned_rounds_rows_up(
    #[case] lengths: &[i64],
    #[case] alignment: i64,
    #[case] strides: &[i64],
) {
    assert_eq!(
        DynDescriptor::aligned(lengths, alignment)
            .unwrap()
            .strides(),
        strides
    );
}

#[test]
fn invalid_views_are_rejected() {
    let layout = DynDescriptor::strided(&[4, 6], &[8, 1]).unwrap();
    assert_eq!(
        layout.slice(1, 2, 7),
        Err(BadSlice {
            start: 2,
            end: 7,
            dim: 1,
            length: 6
        })
    );
    assert_eq!(
        layout.select(0, 4),
        Err(IndexOutOfRange {
            index: 4,
            dim: 0,
            length: 4
        })
    );
    assert_eq!(
        layout.step(2, 1),
        Err(DimensionOutOfRange { dim: 2, rank: 2 })
    );
    assert_eq!(layout.step(0, 0), Err(ZeroStep { dim: 0 }));
    assert_eq!(layout.permute(&[1, 1]), Err(RepeatedDimension { dim: 1 }));
    assert_eq!(
        layout.broadcast(&[4, 12]),
        Err(BadBroadcast {
            dim: 1,
            length: 6,
            target: 12
        })
    );
    assert_eq!(
        layout.split(1, &[4, 2]),
        Err(BadSplit {
            dim: 1,
            length: 6,
            product: 8
        })
    );
    assert_eq!(
        layout.merge(0, 2),
        Err(NotMergeable {
            dim: 0,
            stride: 8,
            inner_length: 6,
            inner_stride: 1
        })
    );
    assert_eq!(
        DynDescriptor::aligned(&[4, 6], 0),
        Err(BadAlignment { alignment: 0 })
    );
}

/// Tests run with overflow checks, so any integer overflow would panic.
#[test]
fn views_of_extreme_layouts_stay_in_bounds() {
    let mut rng = Rng::with_seed(6);
    let mut generate_integer = move || match rng.u8(0..8) {
        0 => [i64::MIN, i64::MAX, -1][rng.usize(..3)],
        1..5 => rng.i64(0..4),
        _ => generate_log_uniform(&mut rng, 63),
    };
    for _ in 0..100_000 {
        let [a, b, c, d, x, y] = std::array::from_fn(|_| generate_integer());
        let Ok(layout) = DynDescriptor::strided(&[a, b], &[c, d]) else {
            continue;
        };
        let views = [
            layout.slice(0, x, y),
            layout.select(1, x),
            layout.step(0, x),
            layout.split(1, &[x, y]),
            layout.merge(0, 2),
            layout.broadcast(&[x, a, y]),
            layout.tile(&[x, y]),
            Ok(layout.coalesce()),
            DynDescriptor::strided(&[x], &[y]).and_then(|inner| layout.compose(&inner)),
        ];
        for view in views.into_iter().flatten().filter(|view| !view.is_empty()) {
            let start = view.lowest_offset() - layout.lowest_offset();
            assert!(
                start >= 0 && start + view.element_space_size() <= layout.element_space_size(),
                "{layout:?} {view:?}"
            );
        }
    }
}
