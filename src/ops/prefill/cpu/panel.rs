//! Attention of one panel of query rows over one KV block, with online softmax.
//!
//! Query rows lie along the SIMD lanes (S^T = K Q^T). So K and V are broadcast in their stored order, both
//! GEMMs use one microkernel, and softmax needs no cross-lane reduction. A panel is `N` vectors wide. If it
//! has too few rows to fill a vector, each row's `head_dim` is split over `LANES_PER_ROW` lanes.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast_slice;

use super::gemm::{gemm_microkernel, gemm_microkernel_amx};
use super::mask::{BlockMask, KeyBitset, MASK_WORD_COUNT};
use crate::cpu::math::exp2;
use crate::cpu::simd::{AMX_TILE_SIZE, Simd};

/// The maximum width `N` of a panel.
pub const MAX_PANEL_VECTORS: usize = 3;
/// The maximum number of keys in a KV block.
pub const BLOCK_N: usize = KeyBitset::BITS as usize;
/// The maximum `head_dim / 8`.
pub const MAX_HEAD_F32X8_COUNT: usize = 32;

/// One key, query or output row. A cache line of padding avoids cache set conflicts between rows.
pub type RowBuffer = [[f32; 8]; MAX_HEAD_F32X8_COUNT + 2];
/// Eight columns of V for every key of a block, with the same padding.
pub type ValueColumn = [[f32; 8]; BLOCK_N + 2];

/// A KV block, packed as the 32-bit operands of [`Simd::dot`].
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct PackedKvBlock {
    /// With `HAS_BF16_DOT`, a word holds two adjacent columns of a key.
    pub keys: [RowBuffer; BLOCK_N],
    /// With `HAS_BF16_DOT`, a word holds one column of two adjacent keys. With `HAS_AMX`, the words of a
    /// column are contiguous: see [`compute_value_offset`].
    pub values: [ValueColumn; MAX_HEAD_F32X8_COUNT],
}

/// The non-negative factor that is folded into the exponential: logit = `magnitude` * score.
#[derive(Clone, Copy)]
pub struct SoftmaxScale {
    pub magnitude: f32,
    /// `magnitude * log2(e)`, clamped to be finite and positive.
    pub scale_log2: f32,
}

impl SoftmaxScale {
    pub fn new(magnitude: f32) -> Self {
        let scale_log2 = (magnitude * std::f32::consts::LOG2_E).clamp(f32::MIN_POSITIVE, f32::MAX);
        Self {
            magnitude,
            scale_log2,
        }
    }
}

/// The offset in [`PackedKvBlock::values`], in words, of `column` of the first key.
#[inline(always)]
pub const fn compute_value_offset<S: Simd>(column: usize) -> usize {
    if S::HAS_AMX {
        column * (BLOCK_N / 2 + AMX_TILE_SIZE)
    } else {
        column / 8 * size_of::<ValueColumn>() / 4 + column % 8
    }
}

/// A borrowed panel. Each slice is an array of `[Vector; N]`.
pub struct QueryPanel<'a, S: Simd> {
    pub simd: S,
    pub tile_registers: &'a mut Option<S::TileRegisters>,
    /// Q^T: one word of each lane's query per entry.
    pub queries: &'a [S::Vector],
    /// The unnormalized O^T: one column per entry, padded to a multiple of `M`.
    pub outputs: &'a mut [S::Vector],
    /// `row_max`, then `row_sum`.
    pub softmax: &'a mut [S::Vector],
    /// The scores of a KV block, which are overwritten by their probabilities.
    pub scores: &'a mut [S::Vector],
}

impl<S: Simd> QueryPanel<'_, S> {
    /// The number of probabilities in one 32-bit word.
    const KEYS_PER_WORD: usize = if S::HAS_BF16_DOT { 2 } else { 1 };
    /// The granularity of the reduction dimension of `gemm_pv`, in words.
    const WORD_ALIGNMENT: usize = if S::HAS_AMX { AMX_TILE_SIZE } else { 1 };

    /// Accumulates `block`, `M` keys or output columns at a time. `prefetch` is called between microkernels,
    /// with counts that add up to at least twice the number of processed keys. `transform_logits` receives the
    /// index of the first key, and the scores to modify.
    ///
    /// The GEMMs need every register, so each stage is a separate function.
    pub fn process_kv_block<const M: usize, const N: usize, const LANES_PER_ROW: usize>(
        mut self,
        block: &PackedKvBlock,
        block_mask: BlockMask<S::Vector>,
        scale: SoftmaxScale,
        transform_logits: &dyn Fn(usize, &mut [S::Vector]),
        prefetch: &mut dyn FnMut(usize),
    ) {
        let (simd, alignment) = (self.simd, M.max(Self::KEYS_PER_WORD * Self::WORD_ALIGNMENT));
        let keys = block_mask.unmasked_range.start / alignment * alignment
            ..block_mask.unmasked_range.end.next_multiple_of(M);
        simd.with_target_features(
            #[inline(always)]
            || self.gemm_qk::<M, N, LANES_PER_ROW>(&block.keys[keys.clone()], prefetch),
        );
        transform_logits(keys.start, &mut self.scores[..N * keys.len()]);
        let (word_count, rescale_factors) = simd.with_target_features(
            #[inline(always)]
            || self.compute_online_softmax::<N, LANES_PER_ROW>(keys.clone(), &block_mask, scale),
        );
        simd.with_target_features(
            #[inline(always)]
            || {
                self.gemm_pv::<M, N, LANES_PER_ROW>(
                    block,
                    keys.clone(),
                    word_count,
                    rescale_factors,
                    prefetch,
                )
            },
        );
    }

    /// Writes K Q^T for `keys` to `self.scores`.
    #[inline(always)]
    fn gemm_qk<const M: usize, const N: usize, const LANES_PER_ROW: usize>(
        &mut self,
        keys: &[RowBuffer],
        prefetch: &mut dyn FnMut(usize),
    ) {
        let (queries, stride) = (self.queries.as_chunks().0, size_of::<RowBuffer>() / 4);
        let scores = self.scores.as_chunks_mut::<N>().0.as_chunks_mut::<M>().0;
        for (keys, scores) in keys.as_chunks::<M>().0.iter().zip(scores) {
            prefetch(M);
            let words = cast_slice(keys);
            if S::HAS_AMX
                && let Some(tile_registers) = self.tile_registers
            {
                gemm_microkernel_amx::<S, N>(
                    tile_registers,
                    (words, stride),
                    queries,
                    false,
                    scores,
                );
            } else {
                *scores = gemm_microkernel::<S, M, N, LANES_PER_ROW>(
                    self.simd,
                    words,
                    |key| key * stride,
                    LANES_PER_ROW,
                    queries,
                );
            }
        }
    }

    /// Masks the scores and converts them to packed probabilities. Returns their word count, and the factors
    /// that rescale the earlier output.
    #[inline(always)]
    fn compute_online_softmax<const N: usize, const LANES_PER_ROW: usize>(
        &mut self,
        keys: Range<usize>,
        block_mask: &BlockMask<S::Vector>,
        scale: SoftmaxScale,
    ) -> (usize, [S::Vector; N]) {
        let (simd, word_count) = (
            self.simd,
            (block_mask.unmasked_range.end - keys.start).div_ceil(Self::KEYS_PER_WORD),
        );
        let scores = self.scores.as_chunks_mut::<N>().0;
        let [row_max, row_sum, ..] = self.softmax.as_chunks_mut::<N>().0 else {
            unreachable!()
        };
        let (old_max, block_scores) = (*row_max, &mut scores[..word_count * Self::KEYS_PER_WORD]);
        *row_max = apply_mask_and_update_max::<S, N, LANES_PER_ROW>(
            simd,
            block_scores,
            keys.start,
            block_mask,
            old_max,
        );
        let block_sum = compute_probabilities(simd, block_scores, *row_max, scale);
        let mut rescale_factors = old_max;
        for n in 0..N {
            rescale_factors[n] = compute_probability(simd, old_max[n], row_max[n], scale);
            row_sum[n] = simd.mul_add(row_sum[n], rescale_factors[n], block_sum[n]);
        }
        let padded_word_count = word_count.next_multiple_of(Self::WORD_ALIGNMENT);
        scores[word_count..padded_word_count].fill([simd.splat(0.0); N]);
        (padded_word_count, rescale_factors)
    }

    /// Computes O = `rescale_factors` * O + P V, for `word_count` words of probabilities.
    #[inline(always)]
    fn gemm_pv<const M: usize, const N: usize, const LANES_PER_ROW: usize>(
        &mut self,
        block: &PackedKvBlock,
        keys: Range<usize>,
        word_count: usize,
        rescale_factors: [S::Vector; N],
        prefetch: &mut dyn FnMut(usize),
    ) {
        let (simd, values) = (self.simd, cast_slice::<_, f32>(&block.values));
        let (probabilities, first_word) = (
            &self.scores.as_chunks::<N>().0[..word_count],
            keys.start / Self::KEYS_PER_WORD,
        );
        let outputs = self.outputs.as_chunks_mut::<N>().0;
        let groups = outputs.as_chunks_mut::<M>().0;
        let keys_per_group = keys.len().div_ceil(groups.len());
        // AMX accumulates in place, so the rescale runs two groups ahead, overlapped with the tile products.
        if S::HAS_AMX {
            rescale_output(simd, groups.get_mut(0), rescale_factors);
            rescale_output(simd, groups.get_mut(1), rescale_factors);
        }
        for group in 0..groups.len() {
            prefetch(keys_per_group);
            let values = &values[compute_value_offset::<S>(group * M * LANES_PER_ROW)..];
            if S::HAS_AMX
                && let Some(tile_registers) = self.tile_registers
            {
                let value_rows = (&values[first_word..], compute_value_offset::<S>(1));
                gemm_microkernel_amx::<S, N>(
                    tile_registers,
                    value_rows,
                    probabilities,
                    true,
                    &mut groups[group],
                );
                rescale_output(simd, groups.get_mut(group + 2), rescale_factors);
                continue;
            }
            let outputs = &mut groups[group];
            // Accumulating each block from zero limits the growth of the rounding error.
            let row_offset = |m| compute_value_offset::<S>(m * LANES_PER_ROW);
            let block_output = gemm_microkernel::<S, M, N, LANES_PER_ROW>(
                simd,
                &values[8 * first_word..],
                row_offset,
                8,
                probabilities,
            );
            // Forces a reload, so that the factors occupy no registers during the microkernel.
            let rescale_factors = std::hint::black_box(&rescale_factors);
            for m in 0..M {
                for n in 0..N {
                    outputs[m][n] =
                        simd.mul_add(outputs[m][n], rescale_factors[n], block_output[m][n]);
                }
            }
        }
    }
}

/// Multiplies `group`, if present, by `rescale_factors`.
#[inline(always)]
fn rescale_output<S: Simd, const M: usize, const N: usize>(
    simd: S,
    group: Option<&mut [[S::Vector; N]; M]>,
    rescale_factors: [S::Vector; N],
) {
    let Some(group) = group else { return };
    for outputs in group {
        for n in 0..N {
            outputs[n] = simd.mul(outputs[n], rescale_factors[n]);
        }
    }
}

/// Reduces each score over its row's lanes, and sets masked scores to -inf. `scores[0]` is that of
/// `first_key`. Returns the updated `row_max`.
#[inline(always)]
fn apply_mask_and_update_max<S: Simd, const N: usize, const LANES_PER_ROW: usize>(
    simd: S,
    scores: &mut [[S::Vector; N]],
    first_key: usize,
    block_mask: &BlockMask<S::Vector>,
    mut row_max: [S::Vector; N],
) -> [S::Vector; N] {
    if LANES_PER_ROW == 1 && block_mask.fully_unmasked == KeyBitset::MAX {
        for scores in scores {
            for n in 0..N {
                row_max[n] = simd.max(scores[n], row_max[n]);
            }
        }
        return row_max;
    }
    let (lane_masks, fully_unmasked): (_, [u32; MASK_WORD_COUNT]) = (
        block_mask.lane_masks.as_chunks::<N>().0,
        from_fn(|word| (block_mask.fully_unmasked >> (32 * word)) as u32),
    );
    for (key, scores) in (first_key..).zip(scores) {
        let (word, bit) = (key / 32, key as u32 % 32);
        for n in 0..N {
            let mut score = simd.sum_lane_groups::<LANES_PER_ROW>(scores[n]);
            if fully_unmasked[word] >> bit & 1 == 0 {
                score = simd.mask_by_bit(score, lane_masks[word][n], bit);
            }
            (scores[n], row_max[n]) = (score, simd.max(score, row_max[n]));
        }
    }
    row_max
}

/// Converts `scores` to probabilities in place, packed from index 0. Returns their sum.
#[inline(always)]
fn compute_probabilities<S: Simd, const N: usize>(
    simd: S,
    scores: &mut [[S::Vector; N]],
    row_max: [S::Vector; N],
    scale: SoftmaxScale,
) -> [S::Vector; N] {
    let mut row_sum = [simd.splat(0.0); N];
    if S::HAS_BF16_DOT {
        for word in 0..scores.len() / 2 {
            let pair = [scores[2 * word], scores[2 * word + 1]];
            for n in 0..N {
                let first = compute_probability(simd, pair[0][n], row_max[n], scale);
                let second = compute_probability(simd, pair[1][n], row_max[n], scale);
                // Summing the bf16-rounded probabilities would exceed the LSE tolerance.
                row_sum[n] = simd.add(simd.add(first, second), row_sum[n]);
                scores[word][n] = simd.pack_bf16_pairs(first, second);
            }
        }
    } else {
        for scores in scores {
            for n in 0..N {
                scores[n] = compute_probability(simd, scores[n], row_max[n], scale);
                row_sum[n] = simd.add(scores[n], row_sum[n]);
            }
        }
    }
    row_sum
}

/// Returns `exp((score - row_max) * scale.magnitude)`.
#[inline(always)]
fn compute_probability<S: Simd>(
    simd: S,
    score: S::Vector,
    row_max: S::Vector,
    scale: SoftmaxScale,
) -> S::Vector {
    let exponent = simd.mul(simd.sub(score, row_max), simd.splat(scale.scale_log2));
    exp2(simd, exponent)
}
