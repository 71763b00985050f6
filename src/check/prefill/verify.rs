//! Verifies a fixture's results: every row is screened for anomalies, and a sample of rows is compared
//! with the f64 reference.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use fastrand::Rng;

use super::host_batch::HostBatch;
use super::reference::{RowResult, get_unmasked_key_ranges};
use crate::Result;
use crate::check::parallel::parallel_map;
use crate::check::{Comparison, InputDistribution, RowCoordinate, read_floats};
use crate::cpu::threads::get_num_threads;
use crate::tensor::View;

/// The reference's budget per thread, about 0.1 s.
const FLOPS_PER_THREAD: f64 = 2e8;
/// Limits the sample when the FLOP budget does not.
const MAX_SAMPLED_ELEMENTS: f64 = 4e6;
const ELEMENTS_PER_TASK: usize = 1 << 20;
/// Anomalous rows that are recomputed per chunk. One wrong row is enough to fail the check.
const MAX_ANOMALOUS_ROWS: usize = 8;

/// The result of [`Fixture::verify`](crate::check::Fixture::verify).
#[derive(Debug, Clone)]
pub struct Verification {
    /// The errors of the rows that were recomputed.
    pub comparison: Comparison,
    /// The wrong value and its location, if there is one.
    pub failure: Option<String>,
    /// A hash of the bits of `out` and `lse`.
    pub result_hash: u64,
}

#[derive(Clone, Copy)]
pub(super) struct OutputViews<'a> {
    pub out: View<'a>,
    pub lse: Option<View<'a>>,
}

/// The results of a range of tokens, downloaded to the host.
struct ResultChunk {
    rows: Range<usize>,
    out: Vec<f32>,
    lse: Option<Vec<f32>>,
}

struct SampledRow {
    coordinate: RowCoordinate,
    out: Vec<f32>,
    lse: Option<f32>,
    expected: RowResult,
}

impl SampledRow {
    /// Sets to 0 the elements that are not finite in both `out` and the reference: those that attend to
    /// a non-finite element of V.
    fn zero_matching_non_finite(&mut self) {
        for (actual, expected) in self.out.iter_mut().zip(&mut self.expected.out) {
            if !actual.is_finite() && !expected.is_finite() {
                (*actual, *expected) = (0.0, 0.0);
            }
        }
    }
}

impl OutputViews<'_> {
    pub fn verify(self, batch: &HostBatch) -> Result<Verification> {
        let case = &batch.case;
        let flop_budget = FLOPS_PER_THREAD * get_num_threads() as f64;
        let sample_fraction = (flop_budget / case.count_flops())
            .min(MAX_SAMPLED_ELEMENTS / self.out.descriptor().elements() as f64);
        let (result_hash, samples) =
            self.map_chunks(|chunk| chunk.sample_rows(batch, sample_fraction))?;
        let mut comparison = Comparison::new(case.dtype);
        for mut sample in samples.into_iter().flatten() {
            if case.distribution == InputDistribution::NonFinite {
                sample.zero_matching_non_finite();
            }
            comparison.add_out(sample.coordinate, &sample.out, &sample.expected.out);
            if let Some(lse) = sample.lse {
                comparison.add_lse(sample.coordinate, lse, sample.expected.lse);
            }
        }
        Ok(Verification {
            failure: comparison.find_strict_failure(),
            comparison,
            result_hash,
        })
    }

    pub fn compute_hash(self) -> Result<u64> {
        Ok(self.map_chunks(|_| Ok(()))?.0)
    }

    /// Downloads the results in parallel chunks. Returns their hash, and `map_chunk` of each chunk.
    fn map_chunks<T: Send + Sync>(
        self,
        map_chunk: impl Fn(&ResultChunk) -> Result<T> + Sync,
    ) -> Result<(u64, Vec<T>)> {
        let [token_count, head_count, head_dim_v] =
            [0, 1, 2].map(|dim| self.out.lengths()[dim] as usize);
        let tokens_per_chunk = ELEMENTS_PER_TASK.div_ceil(head_count * head_dim_v);
        let process_chunk = |chunk_index: usize| {
            let start = chunk_index * tokens_per_chunk;
            let end = token_count.min(start + tokens_per_chunk);
            let read_chunk = |view: View| {
                read_floats(view.map(|layout| layout.slice(0, start as i64, end as i64))?)
            };
            let (out, lse) = (read_chunk(self.out)?, self.lse.map(read_chunk).transpose()?);
            let tensors = [&out].into_iter().chain(&lse);
            let result_hash = hash_value(
                tensors
                    .map(|tensor| bytemuck::cast_slice::<f32, u8>(tensor))
                    .collect::<Vec<_>>(),
            );
            Ok((
                result_hash,
                map_chunk(&ResultChunk {
                    rows: start * head_count..end * head_count,
                    out,
                    lse,
                })?,
            ))
        };
        let chunks = parallel_map(token_count.div_ceil(tokens_per_chunk), process_chunk)?;
        let (hashes, mapped): (Vec<_>, _) = chunks.into_iter().unzip();
        Ok((hash_value(hashes), mapped))
    }
}

fn hash_value(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl ResultChunk {
    /// Recomputes `sample_fraction` of the rows, one head of each sequence's first and last token, and
    /// anomalous rows: non-finite, zero with unmasked keys, or nonzero with none.
    fn sample_rows(&self, batch: &HostBatch, sample_fraction: f64) -> Result<Vec<SampledRow>> {
        let (case, head_dim_v) = (&batch.case, batch.case.head_dims.1);
        let mut rng = Rng::with_seed(case.seed ^ self.rows.start as u64);
        let (mut selected_rows, mut anomaly_counts) = (Vec::new(), [0; 2]);
        for (row_index, out) in self.out.chunks(head_dim_v).enumerate() {
            let coordinate = RowCoordinate::from_row_index(
                &batch.indices.qo_indptr,
                case.heads.0,
                self.rows.start + row_index,
            );
            let RowCoordinate {
                sequence,
                token,
                head,
            } = coordinate;
            let lse = self.lse.as_ref().map(|lse| lse[row_index]);
            let q_len = case.sequences.get(sequence).map(|lengths| lengths.0);
            let is_fully_masked = q_len.is_none()
                || get_unmasked_key_ranges(case, sequence, token)
                    .iter()
                    .all(Range::is_empty);
            let magnitude: f32 = out.iter().map(|value| value.abs()).sum();
            let is_non_finite = !magnitude.is_finite() || lse.is_some_and(f32::is_nan);
            let is_anomalous = is_non_finite
                || (magnitude == 0.0) != is_fully_masked
                || lse.is_some_and(|lse| lse.is_infinite() != is_fully_masked);
            // Masks and sinks cause false anomalies, so non-finite rows have a separate limit.
            let anomaly_count = &mut anomaly_counts[usize::from(is_non_finite)];
            let is_first_or_last_token =
                (token == 0 || Some(token + 1) == q_len) && head == sequence % case.heads.0;
            *anomaly_count += usize::from(is_anomalous);
            if rng.f64() < sample_fraction
                || is_first_or_last_token
                || (is_anomalous && *anomaly_count <= MAX_ANOMALOUS_ROWS)
            {
                selected_rows.push((coordinate, out, lse));
            }
        }
        parallel_map(selected_rows.len(), |index| {
            let (coordinate, out, lse) = selected_rows[index];
            Ok(SampledRow {
                coordinate,
                out: out.to_vec(),
                lse,
                expected: batch.compute_expected_row(coordinate),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::check::Case;

    /// Exceeds the FLOP budget, so only a sample is recomputed. Every expected value is at least 0.5.
    fn make_long_batch() -> HostBatch {
        HostBatch::new(&Case {
            heads: (1, 1),
            head_dims: (8, 8),
            dtype: crate::tensor::DType::F32,
            distribution: InputDistribution::TokenPositions(0.5),
            ..Case::new(&[(40_000, 40_000)])
        })
    }

    #[rstest]
    #[case::correct(None)]
    #[case::unwritten(Some(f32::NAN))]
    #[case::zero(Some(0.0))]
    fn one_wrong_row_outside_the_sample_is_detected(#[case] wrong_value: Option<f32>) {
        let mut out: Vec<_> = (0..40_000)
            .flat_map(|token| [token as f32 / 2.0 + 0.5; 8])
            .collect();
        if let Some(value) = wrong_value {
            out[12_345 * 8..][..8].fill(value);
        }
        let results = OutputViews {
            out: View::packed(&out, &[40_000, 1, 8]).unwrap(),
            lse: None,
        };
        let failure = results.verify(&make_long_batch()).unwrap().failure;
        assert_eq!(
            failure.map(|text| text.contains("token 12345,")),
            wrong_value.map(|_| true)
        );
    }
}
