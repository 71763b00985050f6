//! Partitions a segment's rows into tiles, and a tile's keys into splits.

use super::Scheduler;
use super::segment::{Segment, SegmentKind};
use super::split_kv::TileCost;
use crate::Result;
use crate::abi::{
    HIPTILE_PREFILL_MERGE_ROWS as MERGE_ROWS, hiptile_prefill_merge as Merge,
    hiptile_prefill_parts as Splits, hiptile_prefill_tile as Tile,
};
use crate::descriptor::MagicDivisor;
use crate::device::try_reserve;
use crate::kv_cache::AttentionWindow;

/// Parallel arrays of tiles and their costs.
#[derive(Default)]
pub(super) struct TileList {
    pub tiles: Vec<Tile>,
    pub costs: Vec<TileCost>,
}

impl TileList {
    /// Clears the list and reserves `count` elements.
    pub fn reset(&mut self, count: usize) -> Result<()> {
        self.tiles.clear();
        self.costs.clear();
        try_reserve(&mut self.tiles, count).and_then(|()| try_reserve(&mut self.costs, count))
    }

    #[inline]
    pub fn push(&mut self, tile: Tile, cost: TileCost) {
        self.tiles.push(tile);
        self.costs.push(cost);
    }
}

/// Tile sizes as magic divisors, since hardware division would dominate the time per tile.
pub(super) struct TileBuilder {
    window: AttentionWindow,
    streaming_rows: u32,
    block_m: u32,
    gqa_group_size: MagicDivisor,
    row_granularity: MagicDivisor,
    block_n: MagicDivisor,
    key_alignment: MagicDivisor,
}

impl TileBuilder {
    pub fn new(scheduler: &Scheduler) -> Self {
        let make_divisor =
            |size| MagicDivisor::new(size).expect("group, tile and block sizes are positive");
        let traits = &scheduler.traits;
        Self {
            window: scheduler.window,
            streaming_rows: traits.streaming_rows,
            block_m: traits.tile_rows,
            gqa_group_size: make_divisor(scheduler.shape.gqa_group_size),
            row_granularity: make_divisor(traits.row_granule),
            block_n: make_divisor(traits.step_keys),
            key_alignment: make_divisor(traits.key_alignment),
        }
    }

    /// Appends the unsplit tiles of `segment`, last rows first, since those attend to the most keys.
    #[inline]
    pub fn build_segment_tiles(&self, segment: &Segment, output: &mut TileList) {
        let (sequence, tile_count, gqa_group_size) = (
            &segment.sequence,
            segment.tile_count,
            self.gqa_group_size.divisor(),
        );
        let total_row_count = u64::from(sequence.q_len) * u64::from(gqa_group_size);
        let granule_count = divide_ceil(
            total_row_count.min(self.block_m.into()) as u32,
            self.row_granularity,
        );
        // Only the first tile to read a key is memory-bound; the segment's other tiles hit the cache.
        let cost_per_block = (granule_count * self.row_granularity.divisor())
            .max(self.streaming_rows / tile_count as u32);
        let is_shared_prefix = matches!(segment.kind, SegmentKind::SharedPrefix);
        let has_sink_tokens =
            self.window.sink_token_count > 0 && matches!(segment.kind, SegmentKind::FullSequence);

        // The token and head of the row after the current tile; each iteration moves them to its first row.
        let (mut token, mut first_head) = (sequence.q_len, 0);
        let mut row_count = (total_row_count - (tile_count - 1) * u64::from(self.block_m)) as u32;
        for _ in 0..tile_count {
            let last_token = token - u32::from(first_head == 0);
            let token_step = self
                .gqa_group_size
                .divide(row_count + gqa_group_size - 1 - first_head);
            (token, first_head) = (
                token - token_step,
                first_head + token_step * gqa_group_size - row_count,
            );
            // Every query attends to the whole shared prefix, as a query at its last key would.
            let position = if is_shared_prefix {
                sequence.kv_len - 1
            } else {
                sequence.get_first_query_position() + token as i32
            };
            let last_position = position + (last_token - token) as i32;
            let mut key_range =
                self.window
                    .get_key_range(position, last_position, segment.key_range.clone());
            let mut skipped_key_count = 0;
            if has_sink_tokens {
                skipped_key_count = (key_range.start - self.window.sink_token_count).max(0);
                key_range = 0..key_range.end - skipped_key_count;
            }
            let kv_block_count = if key_range.is_empty() {
                0
            } else {
                divide_ceil(
                    (key_range.end - self.align_first_key(key_range.start)) as u32,
                    self.block_n,
                )
            };
            let tile = Tile {
                first_page: sequence.page_offset,
                first_token: sequence.first_token + token,
                first_mask: sequence.mask_offset + i64::from(token) * i64::from(sequence.kv_len),
                gathered: if is_shared_prefix { sequence.q_len } else { 0 },
                first_head,
                rows: row_count,
                position: position - skipped_key_count,
                gap: skipped_key_count,
                kv_len: sequence.kv_len,
                key_begin: key_range.start,
                key_end: key_range.end,
                partial: -1,
                ..Tile::default()
            };
            output.push(
                tile,
                TileCost {
                    kv_block_count,
                    cost_per_block,
                    row_count,
                },
            );
            row_count = self.block_m;
        }
    }

    /// The start of the KV block that contains `key_begin`.
    #[inline]
    fn align_first_key(&self, key_begin: i32) -> i32 {
        (self.key_alignment.divide(key_begin as u32) * self.key_alignment.divisor()) as i32
    }

    /// Appends `tile` as `splits.count` tiles of whole KV blocks, each of which writes partial results.
    pub fn split_tile(&self, tile: &Tile, cost: TileCost, splits: Splits, output: &mut TileList) {
        let get_block_start = |kv_block: u32| {
            (self.align_first_key(tile.key_begin) + (kv_block * self.block_n.divisor()) as i32)
                .clamp(tile.key_begin, tile.key_end)
        };
        let mut begin_block = 0;
        for split_index in 0..splits.count {
            let end_block = (u64::from(cost.kv_block_count) * u64::from(split_index + 1)
                / u64::from(splits.count)) as u32;
            let split_tile = Tile {
                key_begin: get_block_start(begin_block),
                key_end: get_block_start(end_block),
                partial: (splits.first + split_index * splits.stride) as i32,
                ..*tile
            };
            let kv_block_count = end_block - begin_block;
            output.push(
                split_tile,
                TileCost {
                    kv_block_count,
                    ..cost
                },
            );
            begin_block = end_block;
        }
    }

    pub fn build_merges(&self, tile: &Tile, splits: [Splits; 2]) -> impl Iterator<Item = Merge> {
        (0..tile.rows).step_by(MERGE_ROWS as usize).map(move |row| {
            let token = self.gqa_group_size.divide(tile.first_head + row);
            Merge {
                first_token: tile.first_token + token,
                first_head: tile.first_head + row - token * self.gqa_group_size.divisor(),
                rows: MERGE_ROWS.min(tile.rows - row),
                parts: splits.map(|splits| offset_splits(splits, row)),
            }
        })
    }
}

/// The partial rows of `splits`, starting at `row`.
pub(super) fn offset_splits(splits: Splits, row: u32) -> Splits {
    Splits {
        first: splits.first + row,
        ..splits
    }
}

#[inline]
fn divide_ceil(dividend: u32, divisor: MagicDivisor) -> u32 {
    divisor.divide(dividend + divisor.divisor() - 1)
}
