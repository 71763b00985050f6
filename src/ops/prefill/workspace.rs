//! Workspace sizes and byte offsets for a `PrefillPlan`.

use super::schedule::{MAX_WORK_ITEMS, Schedule, Scheduler};
use crate::abi::{
    HIPTILE_MAX_SEQUENCE as MAX_SEQUENCE_LENGTH,
    HIPTILE_PREFILL_INVARIANT_KEYS as INVARIANT_SPLIT_KEYS,
    HIPTILE_PREFILL_INVARIANT_PARTS as MAX_INVARIANT_SPLITS,
    HIPTILE_PREFILL_INVARIANT_ROWS as MAX_INVARIANT_PARTIAL_ROWS,
    HIPTILE_PREFILL_MERGE_ROWS as MERGE_ROWS, hiptile_prefill_args as PrefillArgs,
    hiptile_prefill_list as WorkList, hiptile_prefill_merge as Merge, hiptile_prefill_tile as Tile,
};
use crate::kv_cache::page_indices::PageIndices;
use crate::{Error, Result};

/// Aligns each array for any vector load, and gives the work counter its own cache line.
const ALIGNMENT: usize = 128;
/// Bounds the split-KV tiles in a worst-case workspace.
const MAX_SPLITS_PER_WORKER: u64 = 8;
/// Bounds the partial rows in a worst-case workspace, in tiles of `block_m` rows.
const MAX_FULL_TILE_SPLITS_PER_WORKER: u64 = 5;

/// The element counts of a plan's arrays.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct WorkspaceSizes {
    pub page_index_count: u64,
    pub tile_count: u64,
    pub merge_count: u64,
    pub mask_bytes: u64,
    pub partial_row_count: u64,
    /// The part of `tile_count` that split-KV may add.
    pub split_count: u64,
}

/// Upper bounds on batches whose contents are not known yet.
#[derive(Debug, Clone, Copy)]
pub(super) struct BatchLimits {
    pub max_token_count: u64,
    pub max_batch_size: u64,
    pub max_pages_per_sequence: u64,
    pub page_index_count: u64,
}

impl WorkspaceSizes {
    /// The exact sizes for `schedule`, excluding the mask.
    pub fn from_schedule(schedule: &Schedule) -> Self {
        Self {
            page_index_count: schedule.page_indices.len() as u64,
            tile_count: schedule.tiles.len() as u64,
            merge_count: schedule.merges.len() as u64,
            mask_bytes: 0,
            partial_row_count: schedule.partial_row_count.into(),
            split_count: 0,
        }
    }

    /// Sizes that fit any batch within `limits`, unsplit, plus either every split that `batch_invariant`
    /// makes or enough splits to fill the device. Each limit must be at most 2^32.
    pub fn compute_worst_case(limits: BatchLimits, scheduler: &Scheduler) -> Result<Self> {
        let Scheduler { shape, traits, .. } = scheduler;
        let (row_count, block_m) = (
            limits.max_token_count * u64::from(shape.gqa_group_size),
            u64::from(traits.tile_rows),
        );
        let sequence_count = limits.max_batch_size.min(limits.max_token_count);
        let unsplit_tile_count = (row_count + sequence_count * (block_m - 1)) / block_m;
        let max_kv_len = (limits.max_pages_per_sequence * u64::from(shape.page_size))
            .min(MAX_SEQUENCE_LENGTH.into());
        let kv_block_count = max_kv_len.div_ceil(traits.step_keys.into());
        let (split_count, partial_row_count) = if scheduler.batch_invariant {
            let splits_per_sequence =
                kv_block_count.div_ceil((INVARIANT_SPLIT_KEYS / traits.step_keys).into());
            let splits_per_sequence = splits_per_sequence.min(MAX_INVARIANT_SPLITS.into());
            let split_sequence_count = if splits_per_sequence > 1 {
                sequence_count
            } else {
                0
            };
            let partial_row_count =
                row_count.min(split_sequence_count * block_m) * splits_per_sequence;
            let split_count = split_sequence_count * splits_per_sequence;
            (
                split_count,
                partial_row_count.min(split_sequence_count * u64::from(MAX_INVARIANT_PARTIAL_ROWS)),
            )
        } else {
            let workers_per_head = u64::from(scheduler.worker_count.div_ceil(shape.kv_head_count));
            let split_count = (workers_per_head * MAX_SPLITS_PER_WORKER)
                .min(unsplit_tile_count.saturating_mul(kv_block_count));
            let max_partial_row_count =
                workers_per_head * MAX_FULL_TILE_SPLITS_PER_WORKER * block_m;
            (
                split_count,
                max_partial_row_count.min(split_count * row_count.min(block_m)),
            )
        };
        let work_item_count =
            u128::from(unsplit_tile_count + split_count) * u128::from(shape.kv_head_count);
        Error::check_limit("the number of tiles", work_item_count, MAX_WORK_ITEMS)?;
        Error::check_limit(
            "the number of partial rows",
            partial_row_count.into(),
            MAX_WORK_ITEMS,
        )?;
        Ok(Self {
            page_index_count: limits.page_index_count,
            tile_count: unsplit_tile_count + split_count,
            merge_count: partial_row_count
                .min(row_count / u64::from(MERGE_ROWS) + unsplit_tile_count),
            mask_bytes: 0,
            partial_row_count,
            split_count,
        })
    }

    pub fn fits_schedule(&self, schedule: &Schedule) -> bool {
        let used = Self::from_schedule(schedule);
        used.page_index_count <= self.page_index_count
            && used.tile_count <= self.tile_count
            && used.merge_count <= self.merge_count
            && used.partial_row_count <= self.partial_row_count
    }

    /// Makes kernels read the work list from the workspace at `base_address`, and sizes the grid for `tile_count`.
    pub fn bind_stored_list(
        &self,
        base_address: u64,
        error_record_address: u64,
        mut args: PrefillArgs,
    ) -> PrefillArgs {
        args.list.work_count = self.tile_count as u32 * args.kv_heads;
        PrefillArgs {
            stored_list: base_address + WorkspaceLayout::WORK_LIST_OFFSET as u64,
            errors: error_record_address,
            ..args
        }
    }
}

/// The byte offsets of the arrays in a workspace. The work counter is at offset 0.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct WorkspaceLayout {
    pub tiles_offset: usize,
    pub merges_offset: usize,
    pub mask_offset: usize,
    /// Partial results occupy `partial_out_offset..total_bytes`.
    pub partial_out_offset: usize,
    partial_lse_offset: usize,
    partial_row_count: u32,
    pub total_bytes: usize,
}

const _: () =
    assert!(WorkspaceLayout::WORK_LIST_OFFSET + size_of::<WorkList>() <= PageIndices::HEADER_BYTES);

impl WorkspaceLayout {
    pub const WORK_LIST_OFFSET: usize = ALIGNMENT;
    pub const PAGE_INDICES_OFFSET: usize = PageIndices::HEADER_BYTES;

    pub fn new(sizes: &WorkspaceSizes, scheduler: &Scheduler) -> Self {
        let get_aligned_end = |start: usize, count: u64, element_bytes: usize| {
            (start + count as usize * element_bytes).next_multiple_of(ALIGNMENT)
        };
        let lse_bytes = scheduler.shape.kv_head_count as usize * size_of::<f32>();
        let out_bytes = lse_bytes * scheduler.shape.head_dim_v as usize;
        let tiles_offset = get_aligned_end(
            Self::PAGE_INDICES_OFFSET,
            sizes.page_index_count,
            size_of::<u32>(),
        );
        let merges_offset = get_aligned_end(tiles_offset, sizes.tile_count, size_of::<Tile>());
        let mask_offset = get_aligned_end(merges_offset, sizes.merge_count, size_of::<Merge>());
        let partial_out_offset = get_aligned_end(mask_offset, sizes.mask_bytes, 1);
        let partial_lse_offset =
            get_aligned_end(partial_out_offset, sizes.partial_row_count, out_bytes);
        Self {
            tiles_offset,
            merges_offset,
            mask_offset,
            partial_out_offset,
            partial_lse_offset,
            partial_row_count: sizes.partial_row_count as u32,
            total_bytes: get_aligned_end(
                partial_lse_offset,
                sizes.partial_row_count,
                2 * lse_bytes,
            ),
        }
    }

    /// Points `args` at a separate buffer of `total_bytes - partial_out_offset` bytes at `address`.
    pub fn relocate_partials(&self, address: u64, args: &mut PrefillArgs) {
        args.partial_out = address;
        args.partial_lse = address + (self.partial_lse_offset - self.partial_out_offset) as u64;
    }

    /// Points `args` at the workspace at `base_address`. The work list's arrays are not set.
    pub fn bind_arrays(&self, base_address: u64, args: PrefillArgs) -> PrefillArgs {
        PrefillArgs {
            next_work: base_address,
            ids: base_address + Self::PAGE_INDICES_OFFSET as u64,
            partial_out: base_address + self.partial_out_offset as u64,
            partial_lse: base_address + self.partial_lse_offset as u64,
            partial_rows: self.partial_row_count,
            ..args
        }
    }
}
