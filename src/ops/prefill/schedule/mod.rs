//! The host tile scheduler: partitions a batch into tiles and orders them, for any back end.

mod block_m;
mod segment;
mod shared_prefix;
mod split_kv;
#[cfg(test)]
mod tests;
mod tile_builder;

use std::cell::Cell;

use self::segment::{Segment, SegmentKind};
use self::split_kv::TileCost;
use self::tile_builder::{TileBuilder, TileList, offset_splits};
use super::shape::ProblemShape;
use crate::abi::{
    HIPTILE_PREFILL_INVARIANT_KEYS as INVARIANT_SPLIT_KEYS,
    HIPTILE_PREFILL_INVARIANT_PARTS as MAX_INVARIANT_SPLITS,
    HIPTILE_PREFILL_INVARIANT_ROWS as MAX_INVARIANT_PARTIAL_ROWS,
    HIPTILE_PREFILL_REUSING_TILES as MIN_TILES_FOR_KV_REUSE,
    HIPTILE_PREFILL_STREAMING_HEADS as MIN_STREAMING_HEADS,
    hiptile_prefill_geometry as KernelTraits, hiptile_prefill_merge as Merge,
    hiptile_prefill_parts as Splits, hiptile_prefill_tile as Tile,
};
use crate::device::try_reserve;
use crate::kv_cache::AttentionWindow;
use crate::kv_cache::batch::Batch;
use crate::kv_cache::page_indices::PageIndices;
use crate::{Error, Result};

/// The limit on tiles times KV heads, and on partial rows.
pub(super) const MAX_WORK_ITEMS: u128 = 1 << 30;
/// A larger [`PlannerScratch`] is freed after use instead of being cached by its thread.
const MAX_CACHED_SCRATCH_BYTES: usize = 64 << 20;

/// A batch's tiles in descending order of cost, and the merges of their split-KV results.
#[derive(Debug, Clone, Default)]
pub(super) struct Schedule {
    pub tiles: Vec<Tile>,
    pub merges: Vec<Merge>,
    /// The batch's page ids, then the token indices and positions of shared-prefix tiles.
    pub page_indices: PageIndices,
    pub partial_row_count: u32,
    /// The number of KV heads whose tiles all run before those of the next heads.
    pub heads_per_pass: u32,
}

/// Reusable buffers for turning a batch into a schedule.
#[derive(Default)]
pub(super) struct PlannerScratch {
    pub batch: Batch,
    /// Until `finish_schedule`, its `page_indices` are empty if they would equal the batch's.
    pub schedule: Schedule,
    segments: Vec<Segment>,
    unsplit_tiles: TileList,
    split_tiles: TileList,
}

impl PlannerScratch {
    /// Calls `operation` with the thread's scratch. Page faults on fresh memory would cost more than planning.
    pub fn with_thread_local<T>(operation: impl FnOnce(&mut Self) -> T) -> T {
        thread_local! {
            static SCRATCH: Cell<Option<Box<PlannerScratch>>> = const { Cell::new(None) };
        }
        let mut scratch = SCRATCH
            .try_with(Cell::take)
            .ok()
            .flatten()
            .unwrap_or_default();
        let result = operation(&mut scratch);
        let item_count = scratch.batch.sequences.capacity() + scratch.schedule.tiles.capacity();
        let index_bytes = scratch.batch.page_indices.allocated_bytes()
            + scratch.schedule.page_indices.allocated_bytes();
        if item_count * 4 * size_of::<Tile>() + index_bytes <= MAX_CACHED_SCRATCH_BYTES {
            let _ = SCRATCH.try_with(|cell| cell.set(Some(scratch)));
        }
        result
    }

    /// Completes the schedule. This may move the page indices out of `batch`.
    pub fn finish_schedule(&mut self) -> &mut Schedule {
        if self.schedule.page_indices.is_empty() {
            std::mem::swap(
                &mut self.schedule.page_indices,
                &mut self.batch.page_indices,
            );
        }
        &mut self.schedule
    }
}

/// The scheduling parameters that do not depend on the batch.
#[derive(Debug, Clone, Copy)]
pub(super) struct Scheduler {
    pub shape: ProblemShape,
    pub window: AttentionWindow,
    pub traits: KernelTraits,
    /// The number of tiles that the device runs concurrently.
    pub worker_count: u32,
    pub batch_invariant: bool,
}

impl Scheduler {
    /// Schedules `scratch.batch`. `allow_prefix_sharing` must be false if there is a custom mask.
    pub fn build_schedule(
        &self,
        scratch: &mut PlannerScratch,
        allow_prefix_sharing: bool,
    ) -> Result<()> {
        self.shrink_block_m(&scratch.batch)
            .build_tiles(scratch, allow_prefix_sharing)
    }

    fn build_tiles(&self, scratch: &mut PlannerScratch, allow_prefix_sharing: bool) -> Result<()> {
        let PlannerScratch {
            batch,
            schedule,
            segments,
            unsplit_tiles,
            split_tiles,
        } = scratch;
        let (builder, allow_prefix_sharing) = (
            TileBuilder::new(self),
            allow_prefix_sharing && !self.batch_invariant,
        );
        self.build_segments(
            batch,
            allow_prefix_sharing,
            segments,
            &mut schedule.page_indices,
        )?;
        let tile_count: u64 = segments.iter().map(|segment| segment.tile_count).sum();
        let work_item_count = u128::from(tile_count) * u128::from(self.shape.kv_head_count);
        Error::check_limit("the number of tiles", work_item_count, MAX_WORK_ITEMS)?;

        unsplit_tiles.reset(tile_count as usize)?;
        segments
            .iter()
            .for_each(|segment| builder.build_segment_tiles(segment, unsplit_tiles));
        let costs = unsplit_tiles.costs.iter().copied();
        let max_split_cost = (!self.batch_invariant).then(|| {
            split_kv::choose_max_split_cost(costs, self.shape.kv_head_count, self.worker_count)
        });

        schedule.merges.clear();
        schedule.partial_row_count = 0;
        let unsorted_tiles =
            if max_split_cost == Some(u64::MAX) && segments.len() == batch.sequences.len() {
                unsplit_tiles
            } else {
                self.split_tiles_along_kv(
                    &builder,
                    segments,
                    unsplit_tiles,
                    max_split_cost,
                    split_tiles,
                    schedule,
                )?;
                split_tiles
            };
        let cost_summary = sort_by_cost_descending(unsorted_tiles, &mut schedule.tiles)?;
        let reuses_keys = tile_count >= u64::from(MIN_TILES_FOR_KV_REUSE) * segments.len() as u64;
        schedule.heads_per_pass = self.choose_heads_per_pass(cost_summary, reuses_keys);
        Ok(())
    }

    /// Applies split-KV: fills `split_tiles`, and adds the merges of their partial results to `schedule`.
    /// `max_split_cost` is `None` with `batch_invariant`, where splits depend only on their own sequence.
    fn split_tiles_along_kv(
        &self,
        builder: &TileBuilder,
        segments: &[Segment],
        unsplit_tiles: &TileList,
        max_split_cost: Option<u64>,
        split_tiles: &mut TileList,
        schedule: &mut Schedule,
    ) -> Result<()> {
        split_tiles.reset(unsplit_tiles.tiles.len())?;
        let (mut prefix_splits, mut remaining_tiles) = (
            Vec::new(),
            unsplit_tiles.tiles.iter().zip(&unsplit_tiles.costs),
        );
        for segment in segments {
            let tile_count = segment.tile_count as u32;
            let choose_num_splits = |tile_cost: TileCost| match max_split_cost {
                Some(max_split_cost) => tile_cost.compute_num_splits(max_split_cost),
                None if tile_count == 1 => tile_cost
                    .kv_block_count
                    .div_ceil(INVARIANT_SPLIT_KEYS / self.traits.step_keys)
                    .min(MAX_INVARIANT_SPLITS.min(MAX_INVARIANT_PARTIAL_ROWS / tile_cost.row_count))
                    .max(1),
                None => 1,
            };
            for (index, (tile, &tile_cost)) in (0..tile_count).rev().zip(&mut remaining_tiles) {
                let get_first_row = || index * self.traits.tile_rows;
                let shared_splits = match segment.kind {
                    SegmentKind::SharedPrefix => {
                        // A sequence may span prefix tiles, so they share `num_splits` and one block of partial rows.
                        if index == tile_count - 1 {
                            let row_count = u64::from(get_first_row() + tile.rows);
                            prefix_splits.push(
                                schedule.allocate_partial_rows(
                                    row_count,
                                    choose_num_splits(tile_cost),
                                )?,
                            );
                        }
                        let splits =
                            offset_splits(prefix_splits[prefix_splits.len() - 1], get_first_row());
                        builder.split_tile(tile, tile_cost, splits, split_tiles);
                        continue;
                    }
                    SegmentKind::Suffix {
                        prefix_index,
                        first_row,
                    } => offset_splits(prefix_splits[prefix_index], first_row + get_first_row()),
                    SegmentKind::FullSequence => Splits::default(),
                };
                let num_splits = choose_num_splits(tile_cost);
                if num_splits + shared_splits.count == 1 {
                    split_tiles.push(*tile, tile_cost);
                } else {
                    let own_splits =
                        schedule.allocate_partial_rows(tile.rows.into(), num_splits)?;
                    builder.split_tile(tile, tile_cost, own_splits, split_tiles);
                    schedule
                        .merges
                        .extend(builder.build_merges(tile, [shared_splits, own_splits]));
                }
            }
        }
        Ok(())
    }

    /// Fewer heads per pass improve K/V cache reuse, but a pass needs enough work to balance the load.
    fn choose_heads_per_pass(&self, cost_summary: CostSummary, reuses_keys: bool) -> u32 {
        let min_pass_cost = u128::from(cost_summary.max) * 2 * u128::from(self.worker_count);
        let kv_head_count = self.shape.kv_head_count;
        let min_head_count = if reuses_keys { 1 } else { MIN_STREAMING_HEADS };
        let is_balanced =
            |head_count| u128::from(cost_summary.total) * u128::from(head_count) >= min_pass_cost;
        (min_head_count..kv_head_count)
            .find(|&head_count| kv_head_count.is_multiple_of(head_count) && is_balanced(head_count))
            .unwrap_or(kv_head_count)
    }
}

impl Schedule {
    fn allocate_partial_rows(&mut self, row_count: u64, num_splits: u32) -> Result<Splits> {
        let first = self.partial_row_count;
        let end = u128::from(first) + u128::from(row_count) * u128::from(num_splits);
        Error::check_limit("the number of partial rows", end, MAX_WORK_ITEMS)?;
        self.partial_row_count = end as u32;
        Ok(Splits {
            first,
            stride: row_count as u32,
            count: num_splits,
        })
    }
}

#[derive(Clone, Copy, Default)]
struct CostSummary {
    total: u64,
    max: u64,
}

/// A counting sort with four buckets per power of two. It is stable, so a sequence's tiles within a
/// bucket run concurrently and share its keys in the cache.
fn sort_by_cost_descending(
    unsorted_tiles: &TileList,
    tiles: &mut Vec<Tile>,
) -> Result<CostSummary> {
    // `cost >= 1`, so this is its f64 exponent and top two mantissa bits.
    let get_bucket =
        |cost: u64| usize::from((((cost as i64 as f64).to_bits() - 1f64.to_bits()) >> 50) as u8);
    let (mut bucket_offsets, mut cost_summary) = ([0u32; 256], CostSummary::default());
    for cost in unsorted_tiles
        .costs
        .iter()
        .map(|tile_cost| tile_cost.total())
    {
        bucket_offsets[get_bucket(cost)] += 1;
        cost_summary.total = cost_summary.total.saturating_add(cost);
        cost_summary.max = cost_summary.max.max(cost);
    }
    let buckets = bucket_offsets[..=get_bucket(cost_summary.max.max(1))]
        .iter_mut()
        .rev();
    buckets.fold(0, |start, count| start + std::mem::replace(count, start));
    try_reserve(
        tiles,
        unsorted_tiles.tiles.len().saturating_sub(tiles.len()),
    )?;
    tiles.resize(unsorted_tiles.tiles.len(), Tile::default());
    for (tile, tile_cost) in unsorted_tiles.tiles.iter().zip(&unsorted_tiles.costs) {
        let output_index = &mut bucket_offsets[get_bucket(tile_cost.total())];
        tiles[*output_index as usize] = *tile;
        *output_index += 1;
    }
    Ok(cost_summary)
}
