//! The CPU kernel of prefill.
//!
//! Threads claim jobs, each one tile for a range of KV heads. A job's query rows are grouped into panels,
//! which run online softmax over the tile's KV blocks. Results do not depend on the assignment of work to
//! jobs or threads.

mod accumulator;
mod gemm;
mod job;
mod logits;
mod mainloop;
mod mask;
mod pack;
mod panel;
mod panel_state;
mod panel_storage;
mod prefetch;
mod recompute;
#[cfg(all(test, feature = "check"))]
mod tests;

use std::cell::Cell;
use std::sync::OnceLock;

use bytemuck::Zeroable;

use self::accumulator::RowAccumulator;
use self::job::{Job, KernelParams};
use self::logits::LogitsParams;
use self::mainloop::{MAX_PANELS_PER_JOB, ThreadStorage};
use self::panel::{BLOCK_N, MAX_PANEL_VECTORS, RowBuffer};
use super::schedule::Schedule;
use super::shape::ProblemShape;
use crate::abi::{
    hiptile_prefill_args as PrefillArgs, hiptile_prefill_geometry as KernelTraits,
    hiptile_prefill_merge as Merge, hiptile_prefill_tile as Tile,
};
use crate::cpu::head_layout::HeadLayout;
use crate::cpu::simd::{InstructionSet, Simd, with_instruction_set};
use crate::cpu::{huge_pages, threads};
use crate::descriptor::MagicDivisor;
use crate::device::try_reserve;
use crate::{DType, Device, Error, Result};

/// The row count below which a tile is limited by loading K and V, not by arithmetic.
const MEMORY_BOUND_ROW_COUNT: u32 = 16;
/// The cost of loading a query row and storing its output, in keys of arithmetic.
const ROW_OVERHEAD_IN_KEYS: u32 = 16;
/// A job of several KV heads costs at most one thread's share of the work divided by this.
const MIN_JOBS_PER_THREAD: u64 = 4;

/// The tile sizes for the planner.
pub(super) fn get_kernel_traits() -> KernelTraits {
    fn get_lane_count<S: Simd>(_: S) -> u32 {
        S::LANE_COUNT as u32
    }
    // Any call may fall back to f32 operands, and no other dtype has fewer lanes.
    let instruction_set = InstructionSet::select_fastest(DType::F32);
    let lane_count = with_instruction_set!(instruction_set, simd => get_lane_count(simd));
    KernelTraits {
        tile_rows: (MAX_PANELS_PER_JOB * MAX_PANEL_VECTORS) as u32 * lane_count,
        row_granule: lane_count,
        step_keys: BLOCK_N as u32,
        key_alignment: 1,
        streaming_rows: MEMORY_BOUND_ROW_COUNT,
        blocks_per_unit: 1,
        ..KernelTraits::default()
    }
}

/// Runs the tiles, then merges the split-KV results and zeroes the padding rows. Reads the plan's arrays
/// from `schedule`, not from the addresses in `args`.
///
/// # Safety
/// `args` must describe host tensors that contain every row and page of `schedule`, with exclusive outputs.
pub(super) unsafe fn run(
    args: &PrefillArgs,
    shape: &ProblemShape,
    schedule: &Schedule,
) -> Result<()> {
    let mut partial_states = Vec::new();
    let partial_row_count = args.partial_rows as usize * args.kv_heads as usize;
    try_reserve(&mut partial_states, partial_row_count)?;
    partial_states.resize_with(partial_row_count, OnceLock::new);
    let (softmax_scale, logits) = LogitsParams::from_args(args);
    let params = KernelParams {
        args,
        page_indices: &schedule.page_indices,
        q_layout: HeadLayout::new(shape.q_dtype, args.head_dim, args.q.strides[2]),
        kv_layouts: [
            HeadLayout::with_block_stride(
                shape.cache_dtype,
                args.head_dim,
                args.k.strides[3],
                args.options.k_block_stride,
            ),
            HeadLayout::new(shape.cache_dtype, args.value_dim, args.v.strides[3]),
        ],
        out_layout: HeadLayout::new(shape.out_dtype, args.value_dim, args.out.strides[2]),
        softmax_scale,
        logits,
        gqa_group_size: MagicDivisor::new(shape.gqa_group_size)
            .expect("the GQA group size is positive"),
        partial_states,
    };
    // Only a contiguous `out` is known to be dense.
    let row_bytes = args.value_dim as usize * shape.out_dtype.bytes();
    let head_count = args.kv_heads * shape.gqa_group_size;
    let token_bytes = head_count as usize * row_bytes;
    let contiguous_strides = [token_bytes, row_bytes, shape.out_dtype.bytes()];
    if args.out.strides[..3] == contiguous_strides.map(|stride| stride as i64) {
        let byte_count = args.tokens as usize * token_bytes;
        let span = args.out.origin..args.out.origin + byte_count as u64;
        huge_pages::advise_huge_pages(&span, byte_count);
    }
    // V with per-page scales is dequantized on load, and would lose precision as bf16 pairs.
    let operand_dtype = if args.v_scale.page_stride == 0 {
        shape.out_dtype
    } else {
        DType::F32
    };
    // SAFETY: the caller guarantees that the tiles, merges and padding are in bounds. Their rows are disjoint.
    with_instruction_set!(InstructionSet::select_fastest(operand_dtype), simd => unsafe {
        run_tiles(simd, &params, &schedule.tiles).and_then(|()| run_merges(simd, &params, &schedule.merges))
    })
}

/// # Safety
/// As [`run`], and `tiles` must be those of its schedule.
unsafe fn run_tiles<S: Simd>(simd: S, params: &KernelParams, tiles: &[Tile]) -> Result<()> {
    thread_local! {
        static THREAD_STORAGE: Cell<Option<Box<ThreadStorage>>> = const { Cell::new(None) };
    }

    let PrefillArgs {
        kv_heads,
        head_dim,
        value_dim,
        ..
    } = *params.args;
    let estimate_cost = |tile: &Tile| {
        let key_count = (tile.key_end - tile.key_begin) as u32 + ROW_OVERHEAD_IN_KEYS;
        u64::from(tile.rows.max(MEMORY_BOUND_ROW_COUNT))
            * u64::from(key_count)
            * u64::from(head_dim + value_dim)
    };
    let total_cost = tiles
        .iter()
        .map(estimate_cost)
        .fold(0, u64::saturating_add)
        .saturating_mul(kv_heads.into());
    let thread_count = threads::choose_thread_count(total_cost);
    let max_job_cost = if thread_count == 1 {
        total_cost
    } else {
        total_cost / (thread_count as u64 * MIN_JOBS_PER_THREAD)
    };

    threads::parallel_for(thread_count, tiles.len() * kv_heads as usize, |index| {
        let (tile, first_kv_head) = (
            tiles[index / kv_heads as usize],
            (index % kv_heads as usize) as u32,
        );
        // A tile with few rows is memory-bound, and loads are faster if adjacent KV heads are read together.
        let max_heads_per_job =
            MAX_PANELS_PER_JOB / (tile.rows as usize).div_ceil(MAX_PANEL_VECTORS * S::LANE_COUNT);
        let heads_per_job = 1
            << (max_job_cost / estimate_cost(&tile))
                .clamp(1, max_heads_per_job as u64)
                .ilog2();
        if !first_kv_head.is_multiple_of(heads_per_job) {
            return Ok(());
        }
        let job = Job {
            params,
            tile,
            kv_heads: first_kv_head..kv_heads.min(first_kv_head + heads_per_job),
        };
        let make_oom_error = |()| Error::OutOfMemory {
            device: Device::CPU,
            bytes: size_of::<ThreadStorage>() as u128,
        };
        let mut storage = THREAD_STORAGE
            .take()
            .map_or_else(bytemuck::try_zeroed_box, Ok)
            .map_err(make_oom_error)?;
        // SAFETY: the caller guarantees that the tile is in bounds, and each of its KV heads is in one job.
        unsafe { storage.run_job(simd, &job)? };
        THREAD_STORAGE.set(Some(storage));
        Ok(())
    })
}

/// Writes the output rows that no tile wrote: the split-KV rows, and the padding rows after the batch.
///
/// # Safety
/// As [`run`], and `run_tiles` must have succeeded.
unsafe fn run_merges<S: Simd>(simd: S, params: &KernelParams, merges: &[Merge]) -> Result<()> {
    let PrefillArgs {
        kv_heads,
        value_dim,
        list,
        tokens,
        ..
    } = *params.args;
    let (head_count, padding_tokens) = (
        kv_heads * params.gqa_group_size.divisor(),
        list.tokens..tokens,
    );
    let row_count =
        params.partial_states.len() as u64 + padding_tokens.len() as u64 * u64::from(head_count);
    let thread_count = threads::choose_thread_count(
        row_count.saturating_mul((value_dim * ROW_OVERHEAD_IN_KEYS).into()),
    );

    threads::parallel_for(thread_count, merges.len() + padding_tokens.len(), |index| {
        simd.with_target_features(
            #[inline(always)]
            || {
                let Some(merge) = merges.get(index) else {
                    let token = padding_tokens.start + (index - merges.len()) as u32;
                    for head in 0..head_count {
                        // SAFETY: `token` is below `args.tokens`, and no other job writes its rows.
                        unsafe {
                            params.store_row(
                                simd.f32x8_ops(),
                                [token, head],
                                &RowBuffer::zeroed(),
                                0.0,
                                f64::NEG_INFINITY,
                            )
                        };
                    }
                    return;
                };
                for (kv_head, row) in
                    (0..kv_heads).flat_map(|head| (0..merge.rows).map(move |row| (head, row)))
                {
                    let mut accumulator = RowAccumulator::EMPTY;
                    for splits in merge.parts {
                        for split in 0..splits.count {
                            // SAFETY: all tiles have finished.
                            let (values, softmax) = unsafe {
                                params.read_partial(
                                    kv_head,
                                    splits.first + row + split * splits.stride,
                                )
                            };
                            accumulator.merge_partial(params.softmax_scale, values, softmax);
                        }
                    }
                    let (values, softmax) = accumulator.normalize_to_f32();
                    let [token, head] = params.unpack_gqa_row(merge.first_head + row, kv_head);
                    // SAFETY: the rows of a merge are in bounds, and no other job writes them.
                    unsafe {
                        params.finalize_row(
                            simd.f32x8_ops(),
                            [merge.first_token + token, head],
                            &values,
                            softmax,
                        )
                    };
                }
            },
        );
        Ok(())
    })
}
