//! Single-pass scans with decoupled look-back: kernel selection, and the tile state that slices publish to.

mod guarded;
mod vectorized;

use std::cell::Cell;

use super::offset_calculator::{BlockPartition, Dim, OffsetCalculator};
use super::{
    DTypeClass, SCALED_PRODUCT_BYTES, get_element_bytes, launch_kernel, make_kernel_operand,
};
use crate::abi::{hiptile_scan_args, hiptile_scan_board};
use crate::device::{Grid, Workspace};
use crate::ops::views::plan::{ScanPlan, TensorRef};
use crate::ops::views::{Scan, is_float};
use crate::{DType, Result, Stream};

/// The offset of the aggregates in the tile state, after the tile counter.
const TILE_STATE_HEADER_BYTES: u64 = 128;
/// The distance by which `x` is prefetched ahead of the running workgroups, so that memory stays busy during
/// the look-back.
const PREFETCH_BYTES: u64 = 4 << 20;
const CACHE_LINE_BYTES: u64 = 128;

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Calls `operation` with the vectorized GPU scan disabled on this thread, to benchmark the guarded kernel.
#[cfg(feature = "check")]
pub fn with_guarded_scans<R>(operation: impl FnOnce() -> R) -> R {
    let was_guarded = IS_GUARDED.replace(true);
    let result = operation();
    IS_GUARDED.set(was_guarded);
    result
}

/// A `ScanPlan` with byte strides. In `tensors` and in each `Dim`, index 0 is `x` and 1 is `out`.
struct ScanProblem {
    tensors: [TensorRef; 2],
    axis: Dim,
    dims: Vec<Dim>,
    class: DTypeClass,
    /// Whether the accumulators are `ScaledProduct`s instead of `class.compute_dtype`.
    is_float_product: bool,
    compute_units: u64,
}

struct ScanKernelConfig {
    kernel_name: String,
    block_threads: u64,
    calculator: OffsetCalculator,
    partition: BlockPartition,
    columns_per_item: u64,
    /// The kernel-specific arguments. `launch_scan` sets the common ones.
    args: hiptile_scan_args,
}

/// # Safety
/// The views in `plan` must belong to `stream`, and `out` must be writable.
pub(in crate::ops::views) unsafe fn launch_scan(stream: &Stream, plan: &ScanPlan) -> Result<()> {
    let element_bytes = [&plan.x, &plan.out].map(get_element_bytes);
    let mut problem = ScanProblem {
        tensors: [plan.x.clone(), plan.out.clone()],
        axis: Dim {
            length: plan.length as u64,
            strides: [
                plan.axis_strides[0] * element_bytes[0],
                plan.axis_strides[1] * element_bytes[1],
                0,
                0,
            ],
        },
        dims: Dim::from_layouts(&plan.invariant_layouts, element_bytes),
        class: DTypeClass::from_dtype(plan.x.dtype),
        is_float_product: plan.op == Scan::Prod && is_float(plan.x.dtype),
        compute_units: stream.device().compute_unit_count().into(),
    };
    let is_float_sum = (plan.op, problem.class.compute_dtype) == (Scan::Sum, DType::F32);
    let vector_config =
        (is_float_sum && !IS_GUARDED.get()).then(|| problem.plan_vectorized_scan(plan.is_inner()));
    let config = vector_config
        .flatten()
        .unwrap_or_else(|| problem.plan_guarded_scan());

    let (partition, length) = (config.partition, problem.axis.length);
    let (axis, block_count) = partition.make_axis_args(length, &config.calculator)?;
    let aggregate_count =
        u64::from(axis.groups.divisor) * partition.items_per_block * config.columns_per_item;
    let slice_bytes = aggregate_count * partition.slice_length * element_bytes[0] as u64;
    let should_prefetch = slice_bytes * partition.slice_count > 8 * PREFETCH_BYTES;
    // A larger radix shortens the look-back but reads more entries, which pays only if entries are narrow.
    let radix_bits = match partition.items_per_block * config.columns_per_item {
        _ if slice_bytes > 2 * PREFETCH_BYTES => 2,
        ..=2 => 8,
        3..=8 => 6,
        _ => 4,
    };
    let level_count = partition
        .slice_count
        .next_power_of_two()
        .ilog2()
        .div_ceil(radix_bits);
    let [x, out] = [0, 1].map(|operand_index| {
        make_kernel_operand(
            &problem.tensors[operand_index],
            [0, 0, problem.axis.strides[operand_index]],
        )
    });
    let mut args = hiptile_scan_args {
        op: plan.op as u32,
        is_inclusive: plan.inclusive.into(),
        ahead: u64::from(should_prefetch) * (PREFETCH_BYTES / slice_bytes) * partition.slice_length,
        board: hiptile_scan_board {
            slices: partition.slice_count as u32,
            levels: level_count,
            radix_bits,
            ..Default::default()
        },
        axis,
        x,
        out,
        walk: config.calculator.args,
        ..config.args
    };
    let mut launch_with_tile_state = |address: u64, epoch: u32| {
        (args.board.address, args.board.stamp) = (address, epoch);
        let make_args = |first_block| {
            args.walk.first_block = first_block;
            args
        };
        // SAFETY: the arguments have the kernel's parameter type, and address only the views and the tile state.
        unsafe {
            launch_kernel(
                stream,
                &config.kernel_name,
                Grid::new(block_count, config.block_threads as u32),
                make_args,
            )
        }
    };
    if level_count == 0 {
        return launch_with_tile_state(0, 0);
    }
    let entry_count: u64 = (0..level_count)
        .map(|level| partition.slice_count >> (level * radix_bits))
        .sum();
    // The vectorized kernel indexes the tile state as if every group had `MAX_ITEMS_PER_BLOCK` items.
    let items_per_block = match config.columns_per_item {
        1 => partition.items_per_block,
        _ => vectorized::MAX_ITEMS_PER_BLOCK,
    };
    let aggregate_count = aggregate_count / partition.items_per_block * items_per_block;
    let state_bytes = match problem.is_float_product {
        true => SCALED_PRODUCT_BYTES,
        false => problem.class.compute_dtype.bytes() as u64,
    };
    let tile_state_bytes =
        TILE_STATE_HEADER_BYTES + entry_count * aggregate_count * 2 * state_bytes;
    let (mut workspace, epoch) = Workspace::acquire_with_epoch(stream, tile_state_bytes as usize)?;
    let address = workspace.address();
    workspace.enqueue_use(|_| launch_with_tile_state(address, epoch))
}
