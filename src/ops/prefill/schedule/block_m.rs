//! Reduces `block_m` for a batch that has too few tiles to fill the device.

use super::Scheduler;
use crate::abi::hiptile_prefill_geometry as KernelTraits;
use crate::kv_cache::batch::Batch;

/// For longer sequences, split-KV is faster than a smaller `block_m`.
const MAX_KV_BLOCKS: u32 = 4;

impl Scheduler {
    /// If every sequence is short, selects the smallest `block_m` that yields at most one tile per worker.
    pub(super) fn shrink_block_m(mut self, batch: &Batch) -> Self {
        let KernelTraits {
            tile_rows: max_block_m,
            least_tile_rows: min_block_m,
            step_keys: block_n,
            ..
        } = self.traits;
        let max_tile_count = u64::from(self.worker_count / self.shape.kv_head_count);
        let iter_sequences = || batch.sequences.iter();
        let is_small = min_block_m != 0
            && !self.batch_invariant
            && batch.sequences.len() as u64 <= max_tile_count
            && iter_sequences().all(|sequence| {
                (sequence.kv_len - sequence.first_key) as u32 <= MAX_KV_BLOCKS * block_n
            });
        if !is_small {
            return self;
        }
        let count_tiles = |block_m: u32| -> u64 {
            iter_sequences()
                .map(|sequence| {
                    (u64::from(sequence.q_len) * u64::from(self.shape.gqa_group_size))
                        .div_ceil(block_m.into())
                })
                .sum()
        };
        let mut candidates = (min_block_m..max_block_m).step_by(min_block_m as usize);
        if let Some(block_m) = candidates.find(|&block_m| count_tiles(block_m) <= max_tile_count) {
            (self.traits.tile_rows, self.traits.row_granule) = (block_m, block_m);
        }
        self
    }
}
