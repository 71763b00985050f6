//! Periodic inputs and sampled outputs, for the cases of `merge_states` and `append_kv` that exceed host memory.

use super::test_tensor::TestTensor;
use crate::Result;

/// The values of a larger case repeat after this many tokens. It divides no power of two.
pub(super) const TOKEN_PERIOD: usize = 251;
/// With 32 heads of 128, this many tokens exceed 2^32 elements.
pub(super) const LARGE_TOKEN_COUNT: usize = 1_048_580;

/// The tokens to verify: all below 2^18 tokens, otherwise those near each multiple of 2^18 and the end.
pub(super) fn sample_tokens(token_count: usize) -> impl Iterator<Item = usize> {
    (0..token_count).filter(move |token| {
        token_count < 1 << 18 || (token + 4) % (1 << 18) < 8 || token + 4 > token_count
    })
}

/// Writes `values`, which cover `token_count` tokens or one `TOKEN_PERIOD`, to `input`.
pub(super) fn fill_periodic_input(
    input: &mut TestTensor,
    token_count: usize,
    values: &[f32],
) -> Result<()> {
    if token_count > TOKEN_PERIOD {
        input.fill_repeating(values)
    } else {
        input.scatter_rows(&Vec::from_iter(0..token_count), values)
    }
}
