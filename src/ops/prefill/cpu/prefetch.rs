//! Software prefetching, interleaved with the GEMMs. The hardware prefetcher predicts neither scattered
//! pages nor rows with large strides.

use std::ops::Range;

use super::job::{Job, KvAddresses};
use crate::abi::hiptile_strided4 as TensorRef;
use crate::cpu::head_layout::HeadLayout;
use crate::cpu::simd::F32x8Ops;

/// Distributes prefetches evenly over units of work. A burst would stall until the first ones complete.
pub struct PrefetchThrottle {
    /// Both fields are fixed-point numbers with `FRACTION_BITS`.
    prefetches_per_unit: usize,
    credit: usize,
}

impl PrefetchThrottle {
    const FRACTION_BITS: u32 = 12;

    #[inline(always)]
    pub fn new(prefetch_count: usize, work_units: usize) -> Self {
        Self {
            prefetches_per_unit: (prefetch_count << Self::FRACTION_BITS)
                .div_ceil(work_units.max(1)),
            credit: 0,
        }
    }

    /// Returns the number of prefetches to issue for `work_units` more units of work.
    #[inline(always)]
    pub fn consume_credit(&mut self, work_units: usize) -> usize {
        self.credit += self.prefetches_per_unit * work_units;
        let prefetch_count = self.credit >> Self::FRACTION_BITS;
        self.credit -= prefetch_count << Self::FRACTION_BITS;
        prefetch_count
    }
}

/// Prefetches a KV block, with the KV head as the inner loop, because a key's heads are usually adjacent.
pub struct KvPrefetcher<'a> {
    job: &'a Job<'a>,
    addresses: &'a KvAddresses,
    keys: Range<usize>,
    kv_head: u32,
}

impl<'a> KvPrefetcher<'a> {
    #[inline(always)]
    pub fn new(job: &'a Job<'a>, addresses: &'a KvAddresses, key_count: usize) -> Self {
        Self {
            job,
            addresses,
            keys: 0..key_count,
            kv_head: job.kv_heads.start,
        }
    }

    /// Prefetches K and V for up to `count` more (key, KV head) pairs.
    #[inline(always)]
    pub fn prefetch_next(&mut self, ops: impl F32x8Ops, count: usize) {
        let Job {
            params, kv_heads, ..
        } = self.job;
        for _ in 0..count {
            if self.keys.is_empty() {
                return;
            }
            for (operand_index, cache) in [&params.args.k, &params.args.v].into_iter().enumerate() {
                let offset = i64::from(self.kv_head) * cache.strides[2];
                let address = self.addresses.k_and_v[operand_index][self.keys.start]
                    .wrapping_add_signed(offset);
                params.kv_layouts[operand_index].prefetch(ops, address);
            }
            self.kv_head += 1;
            if self.kv_head == kv_heads.end {
                (self.keys.start, self.kv_head) = (self.keys.start + 1, kv_heads.start);
            }
        }
    }
}

/// Prefetches a panel's rows of `q` or `out`.
pub struct RowPrefetcher<'a> {
    job: &'a Job<'a>,
    tensor: &'a TensorRef,
    layout: &'a HeadLayout,
    kv_head: u32,
    rows: Range<u32>,
}

impl<'a> RowPrefetcher<'a> {
    #[inline(always)]
    pub fn for_queries(job: &'a Job<'a>, kv_head: u32, rows: Range<u32>) -> Self {
        Self {
            job,
            tensor: &job.params.args.q,
            layout: &job.params.q_layout,
            kv_head,
            rows,
        }
    }

    #[inline(always)]
    pub fn for_outputs(job: &'a Job<'a>, kv_head: u32, rows: Range<u32>) -> Self {
        Self {
            tensor: &job.params.args.out,
            layout: &job.params.out_layout,
            ..Self::for_queries(job, kv_head, rows)
        }
    }

    /// Prefetches up to `count` more rows.
    #[inline(always)]
    pub fn prefetch_next(&mut self, ops: impl F32x8Ops, count: usize) {
        for row in self.rows.by_ref().take(count) {
            let address = self
                .tensor
                .compute_address(self.job.get_token_and_head(self.kv_head, row));
            self.layout.prefetch(ops, address);
        }
    }
}
