//! The parameters that all threads share, and a job: one thread's unit of work.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::OnceLock;

use super::logits::LogitsParams;
use super::panel::{BLOCK_N, RowBuffer, SoftmaxScale};
use crate::DType;
use crate::abi::{hiptile_prefill_args as PrefillArgs, hiptile_prefill_tile as Tile};
use crate::cpu::formats::{F32, with_format};
use crate::cpu::head_layout::HeadLayout;
use crate::cpu::simd::F32x8Ops;
use crate::descriptor::MagicDivisor;
use crate::ops::merge::cpu::merge_lse;

/// The location of each key of a KV block.
#[derive(bytemuck::Zeroable)]
pub struct KvAddresses {
    /// The addresses of KV head 0.
    pub k_and_v: [[u64; BLOCK_N]; 2],
    pub pages: [u32; BLOCK_N],
}

/// The online softmax state of one row over a subset of its keys.
#[derive(Clone, Copy)]
pub struct SoftmaxState {
    /// The maximum score, before multiplication by `SoftmaxScale::magnitude`.
    pub row_max: f64,
    /// The sum of the unnormalized probabilities, where a score of `row_max` has probability 1.
    pub row_sum: f32,
    /// The divisor that normalizes the row's output: `row_sum`, or 1 if it is already normalized.
    pub normalizer: f32,
}

/// The state that all jobs of a call share.
pub struct KernelParams<'a> {
    pub args: &'a PrefillArgs,
    pub page_indices: &'a [u32],
    pub q_layout: HeadLayout,
    /// The layouts of K and V.
    pub kv_layouts: [HeadLayout; 2],
    pub out_layout: HeadLayout,
    pub softmax_scale: SoftmaxScale,
    /// `None` if the scores need no transform besides `softmax_scale`.
    pub logits: Option<LogitsParams<'a>>,
    pub gqa_group_size: MagicDivisor,
    /// The softmax state of each row of `args.partial_out`, which is unnormalized on the CPU. An f32 LSE is
    /// not precise enough for f32 outputs.
    pub partial_states: Vec<OnceLock<SoftmaxState>>,
}

impl KernelParams<'_> {
    /// Returns the token, relative to the first of the tile or merge, and the query head of a packed GQA row.
    #[inline(always)]
    pub fn unpack_gqa_row(&self, row: u32, kv_head: u32) -> [u32; 2] {
        let gqa_group_size = self.gqa_group_size.divisor();
        let token = self.gqa_group_size.divide(row);
        let head_in_group = row - token * gqa_group_size;
        [token, kv_head * gqa_group_size + head_in_group]
    }

    /// Returns a partial row's index in `partial_states`, and its address in `args.partial_out`.
    #[inline(always)]
    fn locate_partial(&self, kv_head: u32, row: u32) -> (usize, usize) {
        let index = kv_head as usize * self.args.partial_rows as usize + row as usize;
        (
            index,
            self.args.partial_out as usize
                + index * self.args.value_dim as usize * size_of::<f32>(),
        )
    }

    /// Returns a partial row's output accumulator and softmax state.
    ///
    /// # Safety
    /// All tiles of the call must have finished.
    pub unsafe fn read_partial(&self, kv_head: u32, row: u32) -> (&[f32], SoftmaxState) {
        let (index, address) = self.locate_partial(kv_head, row);
        let softmax = *self.partial_states[index]
            .get()
            .expect("no tile wrote this partial row");
        // SAFETY: `index` is in bounds, so the row is in the workspace, and no thread still writes it.
        let values = unsafe {
            std::slice::from_raw_parts(
                with_exposed_provenance(address),
                self.args.value_dim as usize,
            )
        };
        (values, softmax)
    }

    /// The epilogue: normalizes `values`, applies `v_scale` and the sink, and stores the row at `index`.
    ///
    /// # Safety
    /// `index` must be in bounds for the outputs, and no other thread may access that row.
    #[inline(always)]
    pub unsafe fn finalize_row(
        &self,
        ops: impl F32x8Ops,
        index: [u32; 2],
        values: &RowBuffer,
        softmax: SoftmaxState,
    ) {
        let (args, [_, head]) = (self.args, index);
        let (row_max, row_sum) = (softmax.row_max, softmax.row_sum);
        let mut factor = args.out_scale / softmax.normalizer;
        let mut lse = f64::NEG_INFINITY;
        if row_sum != 0.0 && (args.lse.origin != 0 || args.sinks.address != 0) {
            lse = row_max * f64::from(self.softmax_scale.magnitude) + f64::from(row_sum.ln());
        }
        // SAFETY: the caller guarantees that the row is exclusive and in bounds, so `head` is in bounds too.
        unsafe {
            if args.v_scale.address != 0 && args.v_scale.page_stride == 0 {
                factor *= args.v_scale.read(0, self.gqa_group_size.divide(head));
            }
            if args.sinks.address != 0 {
                let ([weight, _], merged_lse) = merge_lse([lse, args.sinks.read(0, head).into()]);
                (factor, lse) = (factor * weight, merged_lse);
            }
            self.store_row(
                ops,
                index,
                values,
                if row_sum == 0.0 { 0.0 } else { factor },
                lse,
            );
        }
    }

    /// Stores `factor * values` to `out`, and `lse` if it was requested.
    ///
    /// # Safety
    /// As [`finalize_row`](Self::finalize_row).
    #[inline(always)]
    pub unsafe fn store_row(
        &self,
        ops: impl F32x8Ops,
        index: [u32; 2],
        values: &RowBuffer,
        factor: f32,
        lse: f64,
    ) {
        let (args, out_layout) = (self.args, &self.out_layout);
        // SAFETY: the caller guarantees that the row is exclusive and in bounds.
        unsafe {
            with_format!(non_fp8 out_layout.dtype, format => out_layout.store_scaled(ops, format, values, factor, args.out.compute_address(index)));
            if args.lse.origin != 0 {
                let address = args.lse.compute_address(index) as usize;
                match args.lse_is_f64 {
                    0 => with_exposed_provenance_mut::<f32>(address).write(lse as f32),
                    _ => with_exposed_provenance_mut::<f64>(address).write(lse),
                }
            }
        }
    }
}

/// A tile's key range, split into KV blocks. No block contains both sink tokens and other keys.
pub struct KvBlocks {
    /// The sink tokens, and the other keys.
    key_ranges: [Range<usize>; 2],
    block_n: usize,
    sink_block_count: usize,
    pub block_count: usize,
}

impl KvBlocks {
    /// Returns the keys of block `index`, or an empty range if `index >= block_count`.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Range<usize> {
        let (key_range, index) = match index.checked_sub(self.sink_block_count) {
            None => (&self.key_ranges[0], index),
            Some(index) => (&self.key_ranges[1], index),
        };
        let first_key = key_range.end.min(key_range.start + index * self.block_n);
        first_key..key_range.end.min(first_key + self.block_n)
    }
}

/// One tile for a range of KV heads. A job is *valid* if its rows and keys are in bounds for the call's
/// tensors, and no other job writes its output rows.
pub struct Job<'a> {
    pub params: &'a KernelParams<'a>,
    pub tile: Tile,
    pub kv_heads: Range<u32>,
}

impl Job<'_> {
    /// Splits the tile's keys into blocks of at most `block_n`. No other key may be read.
    #[inline(always)]
    pub fn split_kv_blocks(&self, block_n: usize) -> KvBlocks {
        let (begin, end) = (self.tile.key_begin as usize, self.tile.key_end as usize);
        let sink_end = (self.params.args.options.kept_keys as usize).clamp(begin, end);
        let sink_block_count = (sink_end - begin).div_ceil(block_n);
        KvBlocks {
            key_ranges: [begin..sink_end, sink_end..end],
            block_n,
            sink_block_count,
            block_count: sink_block_count + (end - sink_end).div_ceil(block_n),
        }
    }

    #[inline(always)]
    pub fn is_sink_block(&self, block: &Range<usize>) -> bool {
        block.start < self.params.args.options.kept_keys as usize
    }

    /// The position of a block's first key in its sequence.
    #[inline(always)]
    pub fn get_first_key_position(&self, block: &Range<usize>) -> usize {
        block.start
            + if self.is_sink_block(block) {
                0
            } else {
                self.tile.gap as usize
            }
    }

    /// The token of `row`, relative to the tile's first token.
    #[inline(always)]
    pub fn get_token(&self, row: u32) -> u32 {
        self.params
            .gqa_group_size
            .divide(self.tile.first_head + row)
    }

    /// The position in its own sequence of `token`, which is relative to the tile's first token.
    pub fn get_query_position(&self, token: u32) -> i64 {
        let tile = &self.tile;
        if tile.gathered != 0 {
            return self.params.page_indices[(tile.first_token + token + tile.gathered) as usize]
                .cast_signed()
                .into();
        }
        i64::from(tile.position + tile.gap) + i64::from(token)
    }

    /// The index of `row` in `q` and `out`.
    #[inline(always)]
    pub fn get_token_and_head(&self, kv_head: u32, row: u32) -> [u32; 2] {
        let [token, head] = self
            .params
            .unpack_gqa_row(self.tile.first_head + row, kv_head);
        let token = self.tile.first_token + token;
        [
            if self.tile.gathered != 0 {
                self.params.page_indices[token as usize]
            } else {
                token
            },
            head,
        ]
    }

    /// Looks up the keys of `block` in the page table.
    #[inline(always)]
    pub fn compute_kv_addresses(&self, block: Range<usize>, addresses: &mut KvAddresses) {
        let (args, page_size) = (self.params.args, self.params.args.page_size.divisor);
        let first_key = self.get_first_key_position(&block) as u32;
        let [k, v] = &mut addresses.k_and_v;
        let (mut page, mut slot) = (first_key / page_size, first_key % page_size);
        for ((k, v), page_index) in k
            .iter_mut()
            .zip(v)
            .zip(&mut addresses.pages)
            .take(block.len())
        {
            *page_index =
                self.params.page_indices[(self.tile.first_page + i64::from(page)) as usize];
            let v_block_offset =
                i64::from(slot >> args.options.block_shift) * args.options.v_block_stride;
            *k = args.k.compute_address([*page_index, slot]);
            *v = args
                .v
                .compute_address([*page_index, slot])
                .wrapping_add_signed(v_block_offset);
            (page, slot) = if slot + 1 == page_size {
                (page + 1, 0)
            } else {
                (page, slot + 1)
            };
        }
    }

    /// Writes a row to `out` and `lse`, or to the workspace if the tile is one split of its keys.
    ///
    /// # Safety
    /// The job must be valid, and contain `kv_head` and `row`.
    #[inline(always)]
    pub unsafe fn write_result(
        &self,
        ops: impl F32x8Ops,
        kv_head: u32,
        row: u32,
        values: &RowBuffer,
        softmax: SoftmaxState,
    ) {
        let Ok(first_partial_row) = u32::try_from(self.tile.partial) else {
            // SAFETY: the row is in bounds, and only this job writes it.
            return unsafe {
                self.params.finalize_row(
                    ops,
                    self.get_token_and_head(kv_head, row),
                    values,
                    softmax,
                )
            };
        };
        let (index, address) = self.params.locate_partial(kv_head, first_partial_row + row);
        assert!(
            self.params.partial_states[index].set(softmax).is_ok(),
            "two tiles wrote partial row {index}"
        );
        let partial_layout = HeadLayout::new(
            DType::F32,
            self.params.args.value_dim,
            size_of::<f32>() as i64,
        );
        // SAFETY: `index` is in bounds, so the row is in the workspace, and only this job writes it.
        unsafe { partial_layout.store_scaled(ops, F32, values, 1.0, address as u64) };
    }
}
