//! The parameters of a prefill problem. Its data is generated from `seed`.

use std::fmt;
use std::ops::Range;

use super::reference::get_unmasked_key_ranges;
use crate::check::{Layout, MaskPattern, ScaleGranularity};
use crate::tensor::DType;

/// A prefill problem. Override fields of [`Case::new`] with struct update syntax.
#[derive(Debug, Clone, PartialEq)]
pub struct Case {
    /// Each sequence's `(q_len, kv_len)`.
    pub sequences: Vec<(usize, usize)>,
    /// The type of `q`.
    pub dtype: DType,
    /// The fp8 type of K and V; `None` for `dtype`.
    pub cache_dtype: Option<DType>,
    /// `(q_head_count, kv_head_count)`.
    pub heads: (usize, usize),
    /// `(head_dim, head_dim_v)`.
    pub head_dims: (usize, usize),
    /// Tokens per page.
    pub page_size: usize,
    /// Whether keys after a query's position are masked.
    pub causal: bool,
    /// `(window_left, window_right)`; `None` is unbounded.
    pub window: (Option<u64>, Option<u64>),
    /// The softmax scale; `None` for `1 / sqrt(head_dim)`.
    pub scale: Option<f32>,
    /// The number of initial keys that the window does not mask.
    pub kept_tokens: u64,
    /// A custom mask, applied in addition to `causal` and `window`.
    pub mask: Option<MaskPattern>,
    /// Logits become `soft_cap * tanh(logit / soft_cap)`.
    pub soft_cap: Option<f32>,
    /// Sink logits, repeated over the query heads; empty for none.
    pub sinks: Vec<f32>,
    /// ALiBi slopes, repeated over the query heads; empty for none.
    pub alibi_slopes: Vec<f32>,
    /// `[q_scale, k_scale, v_scale]`.
    pub scales: [Option<ScaleGranularity>; 3],
    /// The type of the scale, sink and slope tensors.
    pub option_dtype: DType,
    /// Whether a sequence's results must be bitwise independent of the rest of the batch.
    pub batch_invariant: bool,
    /// Whether the index tensors and the mask are on the device rather than on the host.
    pub tables_on_device: bool,
    /// The format of the page table.
    pub table_format: TableFormat,
    /// Whether index tensors are i64 rather than i32.
    pub has_i64_indices: bool,
    /// The physical pages that the batch uses.
    pub page_placement: PagePlacement,
    /// The length of the prefix that all sequences share, in pages.
    pub shared_page_count: usize,
    /// Rows of `q` and `out` past the last sequence.
    pub padding_token_count: usize,
    /// Whether the call has an `lse` output.
    pub return_lse: bool,
    /// The layouts of `q`, K, V and `out`.
    pub layouts: [Layout; 4],
    /// The distribution of `q`, K and V.
    pub distribution: InputDistribution,
    /// Seeds the values and the order of the pages.
    pub seed: u64,
}

/// The format of a page table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableFormat {
    /// CSR. At page size 1 the caches are 3-D and there is no `kv_last_page_len`.
    Csr,
    /// A block table, whose rows are padded with out-of-range page ids.
    Blocks,
    /// Unpaged K and V. The page size must be 1.
    Ragged,
}

/// The assignment of logical pages to physical pages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PagePlacement {
    /// A random permutation of a pool with no unused pages.
    Shuffled,
    /// A random subset of a pool with this page count.
    Scattered(usize),
    /// The pool's page count, and the physical id of each logical page.
    Explicit(usize, Vec<usize>),
}

/// The distribution of a case's `q`, K and V.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InputDistribution {
    /// Approximately standard normal. Elements that no query attends to are NaN.
    Normal,
    /// As `Normal`, with a logit bias that goes linearly from the first value to the second over the keys.
    LogitRamp(f32, f32),
    /// As `Normal`, with 2 added to V, which exposes biased rounding in the accumulator.
    NonzeroMean,
    /// `q` and K are 0, and V is the token's position plus this offset.
    TokenPositions(f32),
    /// As `Normal`, with each row of V scaled by a power of two from 2^-18 to 2^16, beyond fp8's range.
    WideRange,
    /// Every element of `q` and K is this value, so all logits are equal. V is normal.
    EqualLogits(f32),
    /// As `Normal`, but every key at a multiple of `period` is an attention sink: its logit is
    /// `logit_gap` above the others and its V is 0. The other V rows have 8 added.
    AttentionSink {
        /// The difference between a sink's logit and the others.
        logit_gap: f32,
        /// The distance between sinks, in keys.
        period: usize,
    },
    /// As `Normal`, but for one row of `q` in 40, every 300th key has a logit 20 above the previous spike.
    /// Only some warps of a workgroup then have to update their row maximum.
    LogitSpikes,
    /// As `NonzeroMean`, with `q`, K and V multiplied by these factors.
    Scaled([f32; 3]),
    /// As `Normal`, but the last V row of a sequence and a few others contain NaN or infinities.
    NonFinite,
    /// One block of normal values repeated over the pool, which is fast to generate at any size.
    Repeating,
}

impl Case {
    /// Causal bf16 attention with 4/2 heads of 128, on shuffled pages of 16 in a CSR table.
    pub fn new(sequences: &[(usize, usize)]) -> Self {
        Self {
            sequences: sequences.to_vec(),
            dtype: DType::BF16,
            heads: (4, 2),
            head_dims: (128, 128),
            page_size: 16,
            causal: true,
            window: (None, None),
            scale: None,
            cache_dtype: None,
            kept_tokens: 0,
            mask: None,
            soft_cap: None,
            sinks: Vec::new(),
            alibi_slopes: Vec::new(),
            scales: [None; 3],
            option_dtype: DType::F32,
            batch_invariant: false,
            tables_on_device: false,
            table_format: TableFormat::Csr,
            has_i64_indices: false,
            page_placement: PagePlacement::Shuffled,
            shared_page_count: 0,
            padding_token_count: 0,
            return_lse: true,
            layouts: [Layout::Packed; 4],
            distribution: InputDistribution::Normal,
            seed: 0,
        }
    }

    /// The row count of `q` and `out`, padding included.
    pub fn count_tokens(&self) -> usize {
        self.sequences
            .iter()
            .map(|lengths| lengths.0)
            .sum::<usize>()
            + self.padding_token_count
    }

    /// `scale`, or its default.
    pub fn get_softmax_scale(&self) -> f64 {
        self.scale
            .map_or((self.head_dims.0 as f64).sqrt().recip(), f64::from)
    }

    /// The types of `q`, K, V and `out`.
    pub fn get_dtypes(&self) -> [DType; 4] {
        let cache_dtype = self.cache_dtype.unwrap_or(self.dtype);
        [
            self.dtype,
            cache_dtype,
            cache_dtype,
            if self.dtype.is_fp8() {
                DType::BF16
            } else {
                self.dtype
            },
        ]
    }

    /// The layout of `lse` and of the option tensors: reversed if `out` is, otherwise packed.
    pub(super) fn get_lse_and_option_layout(&self) -> Layout {
        if self.layouts[3] == Layout::Reversed {
            Layout::Reversed
        } else {
            Layout::Packed
        }
    }

    /// The keys that any query of `sequence` attends to: the `kept_tokens` range, then the window range.
    pub(super) fn get_attended_key_ranges(&self, sequence: usize) -> [Range<usize>; 2] {
        let (q_len, kv_len) = self.sequences[sequence];
        if q_len == 0 {
            return [0..0, 0..0];
        }
        let window_start = get_unmasked_key_ranges(self, sequence, 0)[1].start;
        [
            0..self.kept_tokens.min(window_start as u64) as usize,
            window_start..kv_len,
        ]
    }

    /// The FLOPs of QK^T and PV over the (query, key) pairs that `causal` and `window` leave unmasked.
    pub fn count_flops(&self) -> f64 {
        let ranges = self
            .sequences
            .iter()
            .enumerate()
            .flat_map(|(sequence, &(q_len, _))| {
                (0..q_len).flat_map(move |index| get_unmasked_key_ranges(self, sequence, index))
            });
        let pair_count: f64 = ranges.map(|keys| keys.len() as f64).sum();
        2.0 * pair_count * self.heads.0 as f64 * (self.head_dims.0 + self.head_dims.1) as f64
    }

    /// The bytes of `q`, `out` and the attended keys and values. Shared pages count once.
    pub fn count_bytes(&self) -> f64 {
        let prefix_len = self.shared_page_count * self.page_size;
        let (mut private_key_count, mut is_prefix_key_attended) = (0, vec![false; prefix_len]);
        for keys in
            (0..self.sequences.len()).flat_map(|sequence| self.get_attended_key_ranges(sequence))
        {
            private_key_count += (keys.start.max(prefix_len)..keys.end).len();
            is_prefix_key_attended[keys.start.min(prefix_len)..keys.end.min(prefix_len)].fill(true);
        }
        let key_count = private_key_count
            + is_prefix_key_attended
                .into_iter()
                .filter(|&is_attended| is_attended)
                .count();
        let ([q_bytes, k_bytes, v_bytes, out_bytes], (head_dim, head_dim_v)) =
            (self.get_dtypes().map(DType::bytes), self.head_dims);
        (self.count_tokens() * self.heads.0) as f64
            * (q_bytes * head_dim + out_bytes * head_dim_v) as f64
            + (key_count * self.heads.1) as f64 * (k_bytes * head_dim + v_bytes * head_dim_v) as f64
    }
}

/// The parameters on one line, for a failure message.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_LIST_LENGTH: usize = 8;
        let mut truncated = self.clone();
        truncated.sequences.truncate(MAX_LIST_LENGTH);
        if let PagePlacement::Explicit(_, page_ids) = &mut truncated.page_placement {
            page_ids.truncate(MAX_LIST_LENGTH);
        }
        write!(
            f,
            "{} sequences; lists truncated to {MAX_LIST_LENGTH}: {truncated:?}",
            self.sequences.len()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flops_and_bytes_exclude_masked_keys() {
        let case = Case {
            window: (Some(1), None),
            ..Case::new(&[(3, 10)])
        };
        assert_eq!(case.count_flops(), (4 * 6 * 4 * 128) as f64);
        assert_eq!(case.count_bytes(), (4 * 128 * (3 * 4 + 4 * 2)) as f64);
    }

    #[test]
    fn shared_pages_count_once() {
        let case = Case {
            shared_page_count: 2,
            ..Case::new(&[(1, 40), (1, 33)])
        };
        assert_eq!(
            case.count_bytes(),
            (4 * 128 * (2 * 4 + (32 + 8 + 1) * 2)) as f64
        );
    }
}
