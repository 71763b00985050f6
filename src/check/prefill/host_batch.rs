//! The page assignment, indices and input values of a `Case`, on the host.

use std::collections::HashMap;
use std::ops::Range;

use fastrand::Rng;

use super::option_tensors::HostOptionValues;
use super::reference::{KvEntry, RowResult, compute_attention_row, get_unmasked_key_ranges};
use crate::DType;
use crate::check::floats::round_to_dtype;
use crate::check::random::choose_one;
use crate::check::{
    BatchIndices, Case, InputDistribution, PagePlacement, RowCoordinate, TableFormat,
};

/// Period of [`InputDistribution::Repeating`], in elements. It is prime, so nearby rows and pages differ.
const REPEAT_PERIOD: usize = 1_000_003;
/// `q[0]` in the distributions that set each logit through `k[0]`.
const QUERY_FIRST_ELEMENT: f32 = 4.0;
/// Keys between the spikes of [`InputDistribution::LogitSpikes`].
const SPIKE_PERIOD: usize = 300;

/// The values of `q`, K or V as rows of `head_dim` elements, repeating every `period` elements.
#[derive(Debug)]
pub(super) struct HeadVectors {
    values: Vec<f32>,
    period: usize,
    head_dim: usize,
}

impl HeadVectors {
    pub fn get_row(&self, row: usize) -> &[f32] {
        &self.values[row * self.head_dim % self.period..][..self.head_dim]
    }

    /// One period of the values.
    pub fn values(&self) -> &[f32] {
        &self.values[..self.period]
    }
}

/// All data generated from `case.seed`. Values are indexed by logical page (numbered in order of use),
/// so they do not depend on the physical pages that `case.page_placement` selects.
#[derive(Debug)]
pub(super) struct HostBatch {
    pub case: Case,
    pub indices: BatchIndices,
    pub pool_page_count: usize,
    /// Indexed by logical page.
    pub physical_page_ids: Vec<usize>,
    /// The logical pages of each sequence.
    logical_pages: Vec<Vec<usize>>,
    pub qkv: [HeadVectors; 3],
    pub option_values: HostOptionValues,
}

impl HostBatch {
    pub fn new(case: &Case) -> Self {
        let mut rng = Rng::with_seed(case.seed);
        let mut logical_page_count = case.shared_page_count;
        let mut assign_logical_pages = |&(_, kv_len): &(usize, usize)| -> Vec<usize> {
            let page_count = kv_len.div_ceil(case.page_size);
            let (shared_page_count, first_private_page) =
                (page_count.min(case.shared_page_count), logical_page_count);
            logical_page_count += page_count - shared_page_count;
            (0..shared_page_count)
                .chain(first_private_page..logical_page_count)
                .collect()
        };
        let logical_pages: Vec<_> = case
            .sequences
            .iter()
            .map(&mut assign_logical_pages)
            .collect();
        let mut placement_rng = rng.fork();
        let (pool_page_count, physical_page_ids) = match &case.page_placement {
            _ if case.table_format == TableFormat::Ragged => {
                (logical_page_count, (0..logical_page_count).collect())
            }
            PagePlacement::Shuffled => (
                logical_page_count,
                sample_without_replacement(
                    &mut placement_rng,
                    logical_page_count,
                    logical_page_count,
                ),
            ),
            PagePlacement::Scattered(page_count) => (
                *page_count,
                sample_without_replacement(&mut placement_rng, logical_page_count, *page_count),
            ),
            PagePlacement::Explicit(page_count, physical_page_ids) => (
                *page_count,
                physical_page_ids[..logical_page_count].to_vec(),
            ),
        };
        let mut is_page_attended = vec![false; logical_page_count];
        let sequence_page_ids =
            logical_pages
                .iter()
                .enumerate()
                .map(|(sequence, sequence_pages)| {
                    let get_page_id = |(&logical_page, is_attended): (&usize, bool)| {
                        is_page_attended[logical_page] |= is_attended;
                        is_attended.then_some(physical_page_ids[logical_page])
                    };
                    sequence_pages
                        .iter()
                        .zip(mark_attended_pages(case, sequence))
                        .map(get_page_id)
                        .collect()
                });
        let mut indices = BatchIndices::new(case, sequence_page_ids, pool_page_count);
        let mut qkv = match case.distribution {
            InputDistribution::Repeating => {
                let head_dims = [case.head_dims.0, case.head_dims.0, case.head_dims.1];
                head_dims.map(|head_dim| generate_periodic_vectors(&mut rng, head_dim))
            }
            _ => generate_qkv(case, &mut rng, &logical_pages, logical_page_count),
        };
        for (rows, dtype) in qkv.iter_mut().zip(case.get_dtypes()) {
            round_to_dtype(dtype, &mut rows.values);
        }
        indices.masks = case.mask.map(|mask| {
            case.sequences
                .iter()
                .map(|&lengths| mask.sample_mask(&mut rng, lengths))
                .collect()
        });
        let option_values = HostOptionValues::new(case, &mut rng, &is_page_attended);
        Self {
            case: case.clone(),
            indices,
            pool_page_count,
            physical_page_ids,
            logical_pages,
            qkv,
            option_values,
        }
    }

    /// The f64 reference for the row at `coordinate`.
    pub fn compute_expected_row(&self, coordinate: RowCoordinate) -> RowResult {
        let (case, [q, k, v], head) = (&self.case, &self.qkv, coordinate.head);
        let ((q_head_count, kv_head_count), head_dim_v) = (case.heads, case.head_dims.1);
        let Some(&(q_len, kv_len)) = case.sequences.get(coordinate.sequence) else {
            return compute_attention_row(
                &[],
                std::iter::empty(),
                None,
                f64::NEG_INFINITY,
                head_dim_v,
            );
        };
        let mask = self
            .indices
            .masks
            .as_ref()
            .map(|masks| &masks[coordinate.sequence][coordinate.token * kv_len..]);
        let keys = get_unmasked_key_ranges(case, coordinate.sequence, coordinate.token)
            .into_iter()
            .flatten();
        let position = (kv_len + coordinate.token) as f64 - q_len as f64;
        let get_head_value = |values: &[f32]| values.get(head).copied().map(f64::from);
        let (scale, slope) = (
            case.get_softmax_scale(),
            get_head_value(&self.option_values.alibi_slopes).unwrap_or(0.0),
        );
        let entries = keys
            .filter(|&key| mask.is_none_or(|mask| mask[key] != 0))
            .map(|key| {
                let logical_page = self.logical_pages[coordinate.sequence][key / case.page_size];
                let page = if case.distribution == InputDistribution::Repeating {
                    self.physical_page_ids[logical_page]
                } else {
                    logical_page
                };
                let slot = page * case.page_size + key % case.page_size;
                let row = slot * kv_head_count + head / (q_head_count / kv_head_count);
                let [q_scale, k_scale, value_scale] =
                    self.option_values.get_scales(case, head, logical_page);
                KvEntry {
                    key: k.get_row(row),
                    value: v.get_row(row),
                    logit_scale: scale * q_scale * k_scale,
                    value_scale,
                    alibi_penalty: slope * (position - key as f64).abs(),
                }
            });
        let token = self.indices.qo_indptr[coordinate.sequence] as usize + coordinate.token;
        let sink = get_head_value(&self.option_values.sinks).unwrap_or(f64::NEG_INFINITY);
        compute_attention_row(
            q.get_row(token * q_head_count + head),
            entries,
            case.soft_cap.map(f64::from),
            sink,
            head_dim_v,
        )
    }
}

/// The first `count` steps of a Fisher-Yates shuffle of `0..pool_page_count`, in O(`count`) memory.
fn sample_without_replacement(rng: &mut Rng, count: usize, pool_page_count: usize) -> Vec<usize> {
    let mut swapped = HashMap::with_capacity(count);
    let sample_next = |next: usize| {
        let displaced = swapped.get(&next).copied().unwrap_or(next);
        let chosen = rng.usize(next..pool_page_count);
        swapped.insert(chosen, displaced).unwrap_or(chosen)
    };
    (0..count).map(sample_next).collect()
}

/// For each page of `sequence`, whether any query attends to one of its keys.
fn mark_attended_pages(case: &Case, sequence: usize) -> impl Iterator<Item = bool> {
    let to_page_range =
        |keys: Range<usize>| keys.start / case.page_size..keys.end.div_ceil(case.page_size);
    let [sink_pages, window_pages] = case.get_attended_key_ranges(sequence).map(to_page_range);
    (0..).map(move |page| sink_pages.contains(&page) || window_pages.contains(&page))
}

/// Approximates a standard normal by the sum of four uniform samples.
fn sample_normal(rng: &mut Rng) -> f32 {
    let uniforms: [i16; 4] = bytemuck::cast(rng.u64(..));
    uniforms.map(f32::from).iter().sum::<f32>() * (3f32.sqrt() / 65536.0)
}

/// Overwrites one element of `row`, or all of them, with NaN or an infinity.
fn insert_non_finite(rng: &mut Rng, row: &mut [f32], dtype: DType) {
    let value = choose_one(rng, [f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
    // Rounding to fp8 saturates an infinity.
    let value = if dtype.is_fp8() { f32::NAN } else { value };
    let column = rng.usize(..row.len());
    row[column] = value;
    if rng.u8(..4) == 0 {
        row.fill(value);
    }
}

fn generate_periodic_vectors(rng: &mut Rng, head_dim: usize) -> HeadVectors {
    let mut values: Vec<_> = (0..REPEAT_PERIOD).map(|_| sample_normal(rng)).collect();
    values.extend_from_within(..head_dim);
    HeadVectors {
        values,
        period: REPEAT_PERIOD,
        head_dim,
    }
}

fn generate_qkv(
    case: &Case,
    rng: &mut Rng,
    logical_pages: &[Vec<usize>],
    logical_page_count: usize,
) -> [HeadVectors; 3] {
    let ((q_head_count, kv_head_count), (head_dim, head_dim_v)) = (case.heads, case.head_dims);
    let kv_row_count = logical_page_count * case.page_size * kv_head_count;
    let mut q = vec![f32::NAN; case.count_tokens() * q_head_count * head_dim];
    let (mut k, mut v) = (
        vec![f32::NAN; kv_row_count * head_dim],
        vec![f32::NAN; kv_row_count * head_dim_v],
    );
    let fill_query_or_key =
        |rng: &mut Rng, row: &mut [f32], tensor_index: usize| match case.distribution {
            InputDistribution::TokenPositions(_) => row.fill(0.0),
            InputDistribution::EqualLogits(value) => row.fill(value),
            InputDistribution::Scaled(factors) => {
                row.fill_with(|| sample_normal(rng) * factors[tensor_index])
            }
            _ => row.fill_with(|| sample_normal(rng)),
        };
    let encode_logit = |logit: f32| logit / (QUERY_FIRST_ELEMENT * case.get_softmax_scale() as f32);
    for row in q
        .chunks_mut(head_dim)
        .take((case.count_tokens() - case.padding_token_count) * q_head_count)
    {
        fill_query_or_key(rng, row, 0);
        if let InputDistribution::LogitRamp(..) | InputDistribution::AttentionSink { .. } =
            case.distribution
        {
            row[0] = QUERY_FIRST_ELEMENT;
        }
        if case.distribution == InputDistribution::LogitSpikes {
            row[0] = if rng.u8(..40) == 0 {
                QUERY_FIRST_ELEMENT
            } else {
                0.0
            };
        }
    }
    for (sequence, sequence_pages) in logical_pages.iter().enumerate() {
        let kv_len = case.sequences[sequence].1;
        for key in case.get_attended_key_ranges(sequence).into_iter().flatten() {
            let slot = sequence_pages[key / case.page_size] * case.page_size + key % case.page_size;
            for row in slot * kv_head_count..(slot + 1) * kv_head_count {
                let (k, v) = (
                    &mut k[row * head_dim..][..head_dim],
                    &mut v[row * head_dim_v..][..head_dim_v],
                );
                fill_query_or_key(rng, k, 1);
                v.fill_with(|| sample_normal(rng));
                match case.distribution {
                    InputDistribution::LogitRamp(first, last) => {
                        k[0] = encode_logit(first + (last - first) * key as f32 / kv_len as f32);
                    }
                    InputDistribution::AttentionSink { logit_gap, period }
                        if key.is_multiple_of(period) =>
                    {
                        k.fill(0.0);
                        v.fill(0.0);
                        k[0] = encode_logit(logit_gap);
                    }
                    InputDistribution::AttentionSink { .. } => {
                        v.iter_mut().for_each(|value| *value += 8.0)
                    }
                    InputDistribution::Scaled([.., factor]) => {
                        v.iter_mut()
                            .for_each(|value| *value = (*value + 2.0) * factor);
                    }
                    InputDistribution::NonFinite
                        if key + 1 == kv_len || rng.usize(..kv_len) < 2 =>
                    {
                        insert_non_finite(rng, v, case.get_dtypes()[2]);
                    }
                    InputDistribution::LogitSpikes => {
                        let spike_logit = 20.0 * (key / SPIKE_PERIOD + 1) as f32;
                        let is_spike = key % SPIKE_PERIOD == SPIKE_PERIOD - 1;
                        k[0] = if is_spike {
                            encode_logit(spike_logit)
                        } else {
                            0.0
                        };
                    }
                    InputDistribution::TokenPositions(first) => v.fill(key as f32 + first),
                    InputDistribution::NonzeroMean => v.iter_mut().for_each(|value| *value += 2.0),
                    InputDistribution::WideRange => {
                        let magnitude = 2f32.powi((row % 35) as i32 - 18);
                        v.iter_mut().for_each(|value| *value *= magnitude);
                    }
                    InputDistribution::Normal
                    | InputDistribution::EqualLogits(_)
                    | InputDistribution::NonFinite
                    | InputDistribution::Repeating => {}
                }
            }
        }
    }
    [(q, head_dim), (k, head_dim), (v, head_dim_v)].map(|(values, head_dim)| HeadVectors {
        period: values.len(),
        values,
        head_dim,
    })
}
