//! The mainloop: runs a job's query panels over its KV blocks.
//!
//! A panel loads its queries just before its first block and stores its outputs just after its last, so
//! that prefetching overlaps with arithmetic even if the job has one block.

use bytemuck::{Zeroable, cast_slice_mut};

use super::job::{Job, KvAddresses, KvBlocks};
use super::mask::{BlockMask, MASK_WORD_COUNT};
use super::pack::pack_kv_block;
use super::panel::{BLOCK_N, MAX_PANEL_VECTORS, PackedKvBlock, QueryPanel};
use super::panel_state::{AccumulationInterval, PanelState, TransposeBuffer};
use super::panel_storage::{PanelBuffer, PanelLayout};
use super::prefetch::{KvPrefetcher, PrefetchThrottle, RowPrefetcher};
use crate::Result;
use crate::cpu::simd::{AMX_TILE_SIZE, Simd};
use crate::cpu::threads::interrupt;

/// The panels of a job amortize the packing of each KV block, and together fit the L2 cache.
pub const MAX_PANELS_PER_JOB: usize = 8;
/// The KV block size for a tile of one panel, small enough to stay in the L1 cache.
const SINGLE_PANEL_BLOCK_N: usize = 32;
/// The number of KV blocks that are accumulated in f32 before a flush to f64.
const BLOCKS_PER_INTERVAL: usize = 64;

/// A thread's working memory. Its size is independent of the inputs.
#[derive(Zeroable)]
pub struct ThreadStorage {
    kv_block: PackedKvBlock,
    panels: [PanelState; MAX_PANELS_PER_JOB],
    scores: PanelBuffer<BLOCK_N>,
    lane_masks: PanelBuffer<MASK_WORD_COUNT>,
    k_scales: [f32; BLOCK_N],
    staging: TransposeBuffer,
    /// Double-buffered, indexed by the parity of the block index.
    kv_addresses: [KvAddresses; 2],
}

impl ThreadStorage {
    /// Runs a job, which has at most [`MAX_PANELS_PER_JOB`] panels over all its KV heads.
    ///
    /// # Safety
    /// `job` must be valid.
    pub unsafe fn run_job<S: Simd>(&mut self, simd: S, job: &Job) -> Result<()> {
        let is_single_panel = job.tile.rows as usize <= MAX_PANEL_VECTORS * S::LANE_COUNT;
        let blocks = job.split_kv_blocks(if is_single_panel {
            SINGLE_PANEL_BLOCK_N
        } else {
            BLOCK_N
        });
        // SAFETY: this thread holds no tile registers between jobs.
        let mut tile_registers = unsafe { simd.configure_tiles() };
        simd.with_target_features(
            #[inline(always)]
            || {
                job.compute_kv_addresses(blocks.get(0), &mut self.kv_addresses[0]);
                if let Some(first_panel) = PanelLayout::iter_for_job::<S>(job).next() {
                    RowPrefetcher::for_queries(job, first_panel.kv_head, first_panel.rows)
                        .prefetch_next(simd.f32x8_ops(), usize::MAX);
                }
                KvPrefetcher::new(job, &self.kv_addresses[0], blocks.get(0).len())
                    .prefetch_next(simd.f32x8_ops(), usize::MAX);
                // A tile without keys still writes its rows.
                for block_index in 0..blocks.block_count.max(1) {
                    if interrupt::is_poll_due(block_index) {
                        // The interrupt hook may use the tile registers.
                        drop(tile_registers.take());
                        interrupt::poll_now()?;
                        // SAFETY: this thread has just released its tile registers.
                        tile_registers = unsafe { simd.configure_tiles() };
                    }
                    // SAFETY: the job is valid, and the previous iteration computed this block's addresses.
                    unsafe {
                        self.process_kv_block(simd, &mut tile_registers, job, &blocks, block_index)
                    };
                }
                Ok(())
            },
        )
    }

    /// Runs each panel that attends to any key of the block, and prefetches the next block and rows meanwhile.
    ///
    /// # Safety
    /// `job` must be valid, and `kv_addresses[block_index % 2]` must hold the addresses of the block.
    #[inline(always)]
    unsafe fn process_kv_block<S: Simd>(
        &mut self,
        simd: S,
        tile_registers: &mut Option<S::TileRegisters>,
        job: &Job,
        blocks: &KvBlocks,
        block_index: usize,
    ) {
        let (keys, next_keys) = (blocks.get(block_index), blocks.get(block_index + 1));
        job.compute_kv_addresses(
            next_keys.clone(),
            &mut self.kv_addresses[(block_index + 1) % 2],
        );
        let (addresses, next_addresses) = (
            &self.kv_addresses[block_index % 2],
            &self.kv_addresses[(block_index + 1) % 2],
        );
        let mut kv_prefetcher = KvPrefetcher::new(job, next_addresses, next_keys.len());
        // Each key takes part in two GEMMs per panel. With several panels, the last GEMM issues no prefetch,
        // so that the outstanding ones can complete.
        let panel_count = (job.tile.rows as usize).div_ceil(MAX_PANEL_VECTORS * S::LANE_COUNT);
        let mut kv_throttle =
            PrefetchThrottle::new(next_keys.len(), keys.len() * (2 * panel_count - 1).max(2));
        let interval = AccumulationInterval {
            is_first: block_index < BLOCKS_PER_INTERVAL,
            is_last: next_keys.is_empty(),
        };

        let mut layouts = PanelLayout::iter_for_job::<S>(job).enumerate().peekable();
        while let Some((panel_index, layout)) = layouts.next() {
            // With one block, the panels run sequentially, and reuse the first one's cached storage.
            let has_one_block = blocks.block_count <= 1;
            let panel_state = &mut self.panels[if has_one_block { 0 } else { panel_index }];
            if block_index == 0 {
                // SAFETY: the job is valid, and `layout` is one of its panels.
                unsafe { panel_state.load_queries(simd, job, &layout, &mut self.staging) };
            }
            if block_index.is_multiple_of(BLOCKS_PER_INTERVAL) {
                panel_state.storage.reset::<S>(&layout);
            }
            if layout.rows.start == 0 {
                // SAFETY: the keys, their pages and the KV head belong to the valid job.
                unsafe {
                    let (block, scratch) = (&mut self.kv_block, &mut self.staging.scratch);
                    pack_kv_block(
                        simd,
                        job,
                        layout.kv_head,
                        (addresses, keys.len()),
                        block,
                        scratch,
                    );
                    if let Some(logits) = &job.params.logits {
                        let pages = &addresses.pages[..keys.len()];
                        logits.load_k_scales(pages, layout.kv_head, &mut self.k_scales);
                    }
                }
            }

            // SAFETY: the rows and the keys belong to the valid job.
            let block_mask = unsafe {
                BlockMask::new(job, &layout, &keys, cast_slice_mut(&mut self.lane_masks))
            };
            if let Some(block_mask) = block_mask {
                let mut q_prefetcher = match layouts.peek() {
                    Some((_, next_layout)) if block_index == 0 => RowPrefetcher::for_queries(
                        job,
                        next_layout.kv_head,
                        next_layout.rows.clone(),
                    ),
                    _ => RowPrefetcher::for_queries(job, 0, 0..0),
                };
                let writes_output = interval.is_last && job.tile.partial < 0;
                let mut out_prefetcher = RowPrefetcher::for_outputs(
                    job,
                    layout.kv_head,
                    if writes_output {
                        layout.rows.clone()
                    } else {
                        0..0
                    },
                );
                let mut row_throttle = PrefetchThrottle::new(
                    MAX_PANEL_VECTORS * S::LANE_COUNT,
                    2 * block_mask.unmasked_range.len(),
                );
                let prefetch = |key_count| {
                    kv_prefetcher
                        .prefetch_next(simd.f32x8_ops(), kv_throttle.consume_credit(key_count));
                    if block_index == 0 || writes_output {
                        let prefetch_count = row_throttle.consume_credit(key_count);
                        q_prefetcher.prefetch_next(simd.f32x8_ops(), prefetch_count);
                        out_prefetcher.prefetch_next(simd.f32x8_ops(), prefetch_count);
                    }
                };
                let transform_logits = |first_key: usize, scores: &mut [S::Vector]| {
                    if let Some(logits) = &job.params.logits {
                        let position = job.get_first_key_position(&keys) + first_key;
                        let (transform, k_scales) =
                            (&panel_state.logits_transform, &self.k_scales[first_key..]);
                        transform.apply(simd, logits, &layout, position, k_scales, scores);
                    }
                };
                let panel_kernel = match (layout.vector_count, layout.lanes_per_row) {
                    (3, _) if S::HAS_AMX => QueryPanel::process_kv_block::<AMX_TILE_SIZE, 3, 1>,
                    (2, _) if S::HAS_AMX => QueryPanel::process_kv_block::<AMX_TILE_SIZE, 2, 1>,
                    _ if S::HAS_AMX => QueryPanel::process_kv_block::<AMX_TILE_SIZE, 1, 1>,
                    (3, _) if S::HAS_32_REGISTERS => QueryPanel::process_kv_block::<8, 3, 1>,
                    (2, _) if S::HAS_32_REGISTERS => QueryPanel::process_kv_block::<8, 2, 1>,
                    (3, _) => QueryPanel::process_kv_block::<4, 3, 1>,
                    (2, _) => QueryPanel::process_kv_block::<4, 2, 1>,
                    (_, 1) => QueryPanel::process_kv_block::<8, 1, 1>,
                    (_, 2) => QueryPanel::process_kv_block::<8, 1, 2>,
                    _ => QueryPanel::process_kv_block::<8, 1, 4>,
                };
                let panel = panel_state.storage.borrow_panel(
                    simd,
                    tile_registers,
                    &layout,
                    cast_slice_mut(&mut self.scores),
                );
                panel_kernel(
                    panel,
                    &self.kv_block,
                    block_mask,
                    job.params.softmax_scale,
                    &transform_logits,
                    &mut { prefetch },
                );
            }

            if interval.is_last || (block_index + 1).is_multiple_of(BLOCKS_PER_INTERVAL) {
                // SAFETY: the job is valid, and `layout` is one of its panels.
                unsafe {
                    panel_state.flush_accumulators(simd, job, &layout, interval, &mut self.staging)
                };
            }
        }
    }
}
