//! Benchmarks static chains against hand-written index arithmetic, and the construction and
//! validation of a run-time descriptor.

use std::hint::black_box;
use std::time::Instant;

use hiptile::descriptor::{Chain, Descriptor, DynDescriptor, Swizzle, must};

const ROUND_COUNT: usize = 300;

/// A swizzled LDS tile.
const TILE: Chain<2> = must(Chain::new(must(Descriptor::packed([128, 64]))).swizzle(
    0,
    1,
    Swizzle {
        vector: 8,
        rows_per_phase: 1,
        phases: 8,
    },
));

fn compute_tile_offset([row, column]: [i64; 2]) -> Option<i64> {
    ((0..128).contains(&row) && (0..64).contains(&column))
        .then(|| row * 64 + (column ^ ((row & 7) * 8)))
}

/// The im2col matrix of a padded 3x3 convolution over [8, 56, 56, 24].
const IM2COL: Chain<2> = {
    let image = Chain::new(must(Descriptor::packed([8, 56, 56, 24])));
    let padded = must(must(image.pad(1, 1, 1)).pad(2, 1, 1));
    let windows = must(must(padded.embed(2, [56, 3], [1, 1])).embed(1, [56, 3], [1, 1]));
    must(must(windows.merge([2, 4, 5])).merge([0, 1, 3]))
};

fn compute_im2col_offset([row, column]: [i64; 2]) -> Option<i64> {
    let (row, column) = (row as u64, column as u64);
    if row >= 8 * 56 * 56 || column >= 9 * 24 {
        return None;
    }
    let y = (row / 56 % 56 + column / 72).wrapping_sub(1);
    let x = (row % 56 + column / 24 % 3).wrapping_sub(1);
    (y < 56 && x < 56).then(|| (((row / 3136 * 56 + y) * 56 + x) * 24 + column % 24) as i64)
}

/// Returns the nanoseconds per call of `function` over `inputs`, in the fastest round.
#[inline(never)]
fn measure_nanoseconds<T: Copy, R>(inputs: &[T], function: impl Fn(T) -> R) -> f64 {
    let measure_round = |_| {
        let start = Instant::now();
        for &input in black_box(inputs) {
            black_box(function(input));
        }
        start.elapsed().as_secs_f64() * 1e9 / inputs.len() as f64
    };
    (0..ROUND_COUNT)
        .map(measure_round)
        .fold(f64::INFINITY, f64::min)
}

fn compare_with_manual(
    name: &str,
    lengths: [i64; 2],
    compute_chain_offset: impl Fn([i64; 2]) -> Option<i64>,
    compute_manual_offset: impl Fn([i64; 2]) -> Option<i64>,
) {
    let mut rng = fastrand::Rng::with_seed(0);
    let indices: Vec<_> = (0..2048)
        .map(|_| lengths.map(|length| rng.i64(0..length)))
        .collect();
    assert!(
        indices
            .iter()
            .all(|&index| compute_chain_offset(index) == compute_manual_offset(index))
    );
    let (chain_ns, manual_ns) = (
        measure_nanoseconds(&indices, compute_chain_offset),
        measure_nanoseconds(&indices, compute_manual_offset),
    );
    println!("{name}: static chain {chain_ns:.2} ns, hand-written {manual_ns:.2} ns");
}

fn main() {
    compare_with_manual(
        "swizzled tile",
        TILE.lengths(),
        |index| TILE.locate(index),
        compute_tile_offset,
    );
    compare_with_manual(
        "im2col",
        IM2COL.lengths(),
        |index| IM2COL.locate(index),
        compute_im2col_offset,
    );

    for lengths in [&[525_078, 16, 8, 64][..], &[2, 3, 4, 5, 6, 7, 8, 9]] {
        let packed = must(DynDescriptor::packed(lengths));
        let nanoseconds = measure_nanoseconds(
            &[(lengths, packed.strides()); 1024],
            |(lengths, strides)| {
                let layout = DynDescriptor::strided(lengths, strides)?;
                layout.check_inside(packed.elements())?;
                layout.check_no_overlap().map(|()| layout)
            },
        );
        println!(
            "rank {}: construction, bounds check and overlap check in {nanoseconds:.1} ns",
            lengths.len()
        );
    }
}
