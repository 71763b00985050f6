//! The tensor-valued options of a case: masks, scales, sinks and ALiBi slopes.

use fastrand::Rng;

use crate::check::Case;
use crate::check::floats::round_to_dtype;
use crate::check::test_tensor::TestTensor;
use crate::{Result, Stream};

/// The pattern of a custom boolean mask.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MaskPattern {
    /// Random, with some fully masked rows and long masked key ranges.
    Random,
    /// A random tree of draft tokens: each attends to the cached keys, its ancestors and itself.
    Tree,
}

impl MaskPattern {
    /// The `[q_len, kv_len]` mask of one sequence. A nonzero byte is unmasked.
    pub(super) fn sample_mask(self, rng: &mut Rng, (q_len, kv_len): (usize, usize)) -> Vec<u8> {
        let mut mask = Vec::with_capacity(q_len * kv_len);
        for query in 0..q_len {
            if self == Self::Random {
                let masked_keys = if rng.u8(..8) == 0 {
                    0..kv_len
                } else {
                    rng.usize(..200) / 100 * 70..rng.usize(..300)
                };
                let sample_byte = |key| {
                    if masked_keys.contains(&key) {
                        0
                    } else {
                        [0, 1, 0x80][rng.usize(..3)]
                    }
                };
                mask.extend((0..kv_len).map(sample_byte));
                continue;
            }
            match query {
                0 => mask.extend((0..kv_len).map(|key| u8::from(key + q_len < kv_len))),
                _ => {
                    let parent = rng.usize(..query) * kv_len;
                    mask.extend_from_within(parent..parent + kv_len);
                }
            }
            if let Some(diagonal_key) = (kv_len + query).checked_sub(q_len) {
                mask[query * kv_len + diagonal_key] = 1;
            }
        }
        mask
    }
}

/// The granularity of `q_scale`, `k_scale` or `v_scale`. Tensors hold random values in [0.5, 1.5).
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ScaleGranularity {
    /// A scalar argument.
    Value(f32),
    /// A tensor of one element.
    PerTensor,
    /// One for each KV head.
    PerKvHead,
    /// One for each query head; for `q` only.
    PerQueryHead,
    /// One for each page and KV head, and NaN for unattended pages; for caches only.
    PerPage,
}

/// The values of a case's scales, sinks and ALiBi slopes, rounded to `option_dtype`.
#[derive(Debug)]
pub(super) struct HostOptionValues {
    scales: [Vec<f32>; 3],
    pub sinks: Vec<f32>,
    pub alibi_slopes: Vec<f32>,
}

impl HostOptionValues {
    /// `is_page_attended` is indexed by logical page.
    pub fn new(case: &Case, rng: &mut Rng, is_page_attended: &[bool]) -> Self {
        let (q_head_count, kv_head_count) = case.heads;
        let round_values = |mut values: Vec<f32>| {
            round_to_dtype(case.option_dtype, &mut values);
            values
        };
        let scales = case.scales.map(|granularity| {
            let count = match granularity {
                None | Some(ScaleGranularity::Value(_)) => 0,
                Some(ScaleGranularity::PerTensor) => 1,
                Some(ScaleGranularity::PerKvHead) => kv_head_count,
                Some(ScaleGranularity::PerQueryHead) => q_head_count,
                Some(ScaleGranularity::PerPage) => is_page_attended.len() * kv_head_count,
            };
            let is_padding = |index: usize| {
                granularity == Some(ScaleGranularity::PerPage)
                    && !is_page_attended[index / kv_head_count]
            };
            round_values(
                (0..count)
                    .map(|index| {
                        if is_padding(index) {
                            f32::NAN
                        } else {
                            0.5 + rng.f32()
                        }
                    })
                    .collect(),
            )
        });
        let repeat_over_heads = |values: &[f32]| {
            round_values(values.iter().copied().cycle().take(q_head_count).collect())
        };
        Self {
            scales,
            sinks: repeat_over_heads(&case.sinks),
            alibi_slopes: repeat_over_heads(&case.alibi_slopes),
        }
    }

    /// `[q_scale, k_scale, v_scale]` for query head `head` and `logical_page`.
    pub fn get_scales(&self, case: &Case, head: usize, logical_page: usize) -> [f64; 3] {
        let (q_head_count, kv_head_count) = case.heads;
        let kv_head = head / (q_head_count / kv_head_count);
        [0, 1, 2].map(|tensor_index| {
            let values = &self.scales[tensor_index];
            f64::from(match case.scales[tensor_index] {
                None => 1.0,
                Some(ScaleGranularity::Value(value)) => value,
                Some(ScaleGranularity::PerTensor) => values[0],
                Some(ScaleGranularity::PerKvHead) => values[kv_head],
                Some(ScaleGranularity::PerQueryHead) => values[head],
                Some(ScaleGranularity::PerPage) => values[logical_page * kv_head_count + kv_head],
            })
        })
    }
}

/// [`HostOptionValues`] on a device. An option that the case omits, or passes as a scalar, is `None`.
#[derive(Debug)]
pub(super) struct OptionTensors {
    pub scales: [Option<TestTensor>; 3],
    pub sinks: Option<TestTensor>,
    pub alibi_slopes: Option<TestTensor>,
}

impl OptionTensors {
    /// `physical_page_ids` maps logical pages into a pool of `pool_page_count` pages.
    pub fn new(
        stream: &Stream,
        case: &Case,
        option_values: &HostOptionValues,
        physical_page_ids: &[usize],
        pool_page_count: usize,
    ) -> Result<Self> {
        let upload_rows = |lengths: &[i64], row_indices: &[usize], values: &[f32]| -> Result<_> {
            let mut tensor = TestTensor::new_input(
                stream,
                case.option_dtype,
                lengths,
                case.get_lse_and_option_layout(),
            )?;
            tensor.scatter_rows(row_indices, values)?;
            Ok(Some(tensor))
        };
        let upload_vector = |values: &[f32]| match values.len() {
            0 => Ok(None),
            length => upload_rows(&[length as i64], &Vec::from_iter(0..length), values),
        };
        let upload_scale = |tensor_index: usize| {
            let values = &option_values.scales[tensor_index];
            match case.scales[tensor_index] {
                Some(ScaleGranularity::PerPage) => upload_rows(
                    &[pool_page_count as i64, case.heads.1 as i64],
                    physical_page_ids,
                    values,
                ),
                _ => upload_vector(values),
            }
        };
        Ok(Self {
            scales: [upload_scale(0)?, upload_scale(1)?, upload_scale(2)?],
            sinks: upload_vector(&option_values.sinks)?,
            alibi_slopes: upload_vector(&option_values.alibi_slopes)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tree_mask_attends_to_the_prefix_ancestors_and_diagonal() {
        let mask = MaskPattern::Tree.sample_mask(&mut Rng::with_seed(0), (3, 5));
        assert_eq!(mask[..10], [1, 1, 1, 0, 0, 1, 1, 1, 1, 0]);
        assert!(matches!(mask[10..], [1, 1, 1, _, 1]));
    }
}
