//! Random choices that the checks of several operations share.

use fastrand::Rng;

use super::Layout;

pub(super) fn choose_one<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

pub(super) fn sample_layout(rng: &mut Rng) -> Layout {
    use Layout::*;
    let vectorizable = choose_one(
        rng,
        [
            Packed,
            HeadsFirst,
            FusedQkv(1, 2),
            InterleavedKv(0),
            InterleavedKv(1),
        ],
    );
    let strided = choose_one(rng, [TokensLast, Unaligned, RowsReversed, Reversed]);
    if rng.u8(..6) == 0 {
        strided
    } else {
        vectorizable
    }
}
