//! The f64 attention reference, one row at a time. It shares no code with the kernels or the planner.

use std::ops::Range;

use crate::check::Case;

/// One query's result for one head.
#[derive(Debug, Clone, PartialEq)]
pub struct RowResult {
    /// The rows of V, weighted by the softmax probabilities.
    pub out: Vec<f64>,
    /// The log-sum-exp of the logits, in base e.
    pub lse: f64,
}

/// The keys that `causal` and `window` leave unmasked for `query_index`: the `kept_tokens` range, then the window.
pub fn get_unmasked_key_ranges(
    case: &Case,
    sequence: usize,
    query_index: usize,
) -> [Range<usize>; 2] {
    let (q_len, kv_len) = case.sequences[sequence];
    let position = kv_len as i128 - q_len as i128 + query_index as i128;
    let (window_left, window_right) = case.window;
    let window_right = if case.causal { Some(0) } else { window_right };
    let start = window_left.map_or(0, |window_left| position - window_left as i128);
    let end = window_right.map_or(i128::MAX, |window_right| {
        position + window_right as i128 + 1
    });
    let clamp_key = |key: i128| key.clamp(0, kv_len as i128) as usize;
    [
        0..clamp_key(start.min(case.kept_tokens.into())),
        clamp_key(start)..clamp_key(end),
    ]
}

/// One row of K and of V, before scaling.
#[derive(Debug, Clone, Copy)]
pub struct KvEntry<'a> {
    pub key: &'a [f32],
    pub value: &'a [f32],
    /// The product of the softmax scale, `q_scale` and `k_scale`.
    pub logit_scale: f64,
    pub value_scale: f64,
    /// Subtracted from the logit, after the soft cap.
    pub alibi_penalty: f64,
}

/// Softmax attention of one query. With no `entries`, `out` is 0 and `lse` is `sink`. A `sink` of -inf
/// has no effect.
pub fn compute_attention_row<'a>(
    query: &[f32],
    entries: impl Iterator<Item = KvEntry<'a>>,
    soft_cap: Option<f64>,
    sink: f64,
    head_dim_v: usize,
) -> RowResult {
    let compute_logit = |entry: KvEntry<'a>| {
        let logit = entry.logit_scale * compute_dot_product(query, entry.key);
        (
            soft_cap.map_or(logit, |cap| cap * (logit / cap).tanh()) - entry.alibi_penalty,
            entry,
        )
    };
    let entry_logits: Vec<_> = entries.map(compute_logit).collect();
    let logits = entry_logits.iter().map(|pair| pair.0).chain([sink]);
    let row_max = logits.clone().fold(f64::MIN, f64::max);
    let row_sum: f64 = logits.map(|logit| (logit - row_max).exp()).sum();
    let mut out = vec![0.0; head_dim_v];
    for (logit, entry) in entry_logits {
        let probability = (logit - row_max).exp() / row_sum * entry.value_scale;
        for (sum, &element) in out.iter_mut().zip(entry.value) {
            *sum += probability * f64::from(element);
        }
    }
    RowResult {
        out,
        lse: row_max + row_sum.ln(),
    }
}

/// Uses eight accumulators to hide the latency of the additions.
fn compute_dot_product(a: &[f32], b: &[f32]) -> f64 {
    let multiply = |(&a, &b): (&f32, &f32)| f64::from(a) * f64::from(b);
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + multiply((&a[lane], &b[lane])));
    }
    sums.into_iter()
        .chain(a_tail.iter().zip(b_tail).map(multiply))
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_SINK: f64 = f64::NEG_INFINITY;

    /// Two keys, whose dot products with the query `[2.0; 9]` are 0 and 18.
    fn make_entries(logit_scale: f64) -> [KvEntry<'static>; 2] {
        let pairs: [(&[f32], &[f32]); 2] = [(&[0.0; 9], &[8.0, 0.0]), (&[1.0; 9], &[0.0, 4.0])];
        pairs.map(|(key, value)| KvEntry {
            key,
            value,
            logit_scale,
            value_scale: 1.0,
            alibi_penalty: 0.0,
        })
    }

    #[track_caller]
    fn assert_row_matches(row: RowResult, out: [f64; 2], row_sum: f64) {
        let errors = [
            row.out[0] - out[0],
            row.out[1] - out[1],
            row.lse - row_sum.ln(),
        ];
        assert!(errors.iter().all(|error| error.abs() < 1e-14), "{row:?}");
    }

    #[test]
    fn probabilities_are_the_softmax_of_the_scaled_logits() {
        let entries = make_entries(3f64.ln() / 18.0).into_iter();
        assert_row_matches(
            compute_attention_row(&[2.0; 9], entries, None, NO_SINK, 2),
            [2.0, 3.0],
            4.0,
        );
    }

    /// The second logit is ln 6 after the soft cap and ln 3 after ALiBi. The sink adds 4 to the row sum.
    #[test]
    fn soft_cap_precedes_alibi_and_the_sink_only_adds_to_the_row_sum() {
        let mut entries = make_entries(1e3);
        (entries[1].alibi_penalty, entries[1].value_scale) = (2f64.ln(), 2.0);
        assert_row_matches(
            compute_attention_row(
                &[2.0; 9],
                entries.into_iter(),
                Some(6f64.ln()),
                4f64.ln(),
                2,
            ),
            [1.0, 3.0],
            8.0,
        );
    }

    #[test]
    fn no_keys_give_zero_and_the_sink() {
        for lse in [NO_SINK, 2.5] {
            assert_eq!(
                compute_attention_row(&[1.0], std::iter::empty(), None, lse, 2),
                RowResult {
                    out: vec![0.0; 2],
                    lse
                }
            );
        }
    }

    #[test]
    fn queries_are_the_last_positions_of_their_sequence() {
        let causal = Case::new(&[(3, 10), (3, 1)]);
        assert_eq!(get_unmasked_key_ranges(&causal, 0, 0), [0..0, 0..8]);
        assert_eq!(get_unmasked_key_ranges(&causal, 1, 1), [0..0, 0..0]);
        assert_eq!(get_unmasked_key_ranges(&causal, 1, 2), [0..0, 0..1]);
        let windowed = Case {
            causal: false,
            window: (Some(2), Some(1)),
            kept_tokens: 6,
            ..causal
        };
        assert_eq!(get_unmasked_key_ranges(&windowed, 0, 0), [0..5, 5..9]);
        assert_eq!(get_unmasked_key_ranges(&windowed, 0, 2), [0..6, 7..10]);
    }
}
