//! Rank arithmetic as a table of trait impls, so that ranks are inferred and `cargo check` reports
//! a mismatch.

/// Two ranks, to be added by [`SumEquals`].
#[derive(Clone, Copy, Debug)]
pub struct RankPair<const A: usize, const B: usize>;

/// Implemented for [`RankPair<A, B>`] when `A + B == SUM` and `SUM <= 8`. The compiler infers any one
/// of the three from the other two.
#[diagnostic::on_unimplemented(
    message = "the ranks do not add up: `{Self}` must sum to {SUM}",
    label = "the result of this call has a different rank",
    note = "a rank must be in 0..=8"
)]
pub trait SumEquals<const SUM: usize> {}

macro_rules! impl_rank_sums {
    ($($a:literal: $($b:literal)*;)*) => {
        $($(#[diagnostic::do_not_recommend] impl SumEquals<{ $a + $b }> for RankPair<$a, $b> {})*)*
    };
}

impl_rank_sums! {
    0: 0 1 2 3 4 5 6 7 8;
    1: 0 1 2 3 4 5 6 7;
    2: 0 1 2 3 4 5 6;
    3: 0 1 2 3 4 5;
    4: 0 1 2 3 4;
    5: 0 1 2 3;
    6: 0 1 2;
    7: 0 1;
    8: 0;
}
