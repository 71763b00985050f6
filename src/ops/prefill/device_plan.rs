//! Prefill with a GPU page table: a kernel plans the batch, with no host synchronization.

use super::args::make_divisor;
use super::features::Features;
use super::gpu::{PrefillKernels, make_merge_grid};
use super::mask::PackedMask;
use super::shape::ValidatedQkv;
use super::workspace::{BatchLimits, WorkspaceLayout, WorkspaceSizes};
use super::{PageTable, PlanOptions, RunOptions};
use crate::abi::{
    HIPTILE_PLANNER_LEAST_THREADS as MIN_THREADS, HIPTILE_PLANNER_MOST_BLOCKS as MAX_BLOCKS,
    HIPTILE_PLANNER_MOST_THREADS as MAX_THREADS, hiptile_planner_args as PlannerArgs,
    hiptile_planner_findings as ValidationResult,
};
use crate::device::{Grid, Module, Workspace};
use crate::kv_cache::device_table::DeviceTable;
use crate::{Error, Result, Stream, View, ViewMut};

static MODULE: Module = crate::include_module!("prefill_planner");

/// The planner kernel indexes the packed rows of a KV head in 32 bits.
const MAX_ROWS: u128 = 1 << 31;

/// [`prefill_into`](super::prefill_into) for index tensors that satisfy [`DeviceTable::is_applicable`].
pub(super) fn plan_and_run(
    validated: &ValidatedQkv<'_>,
    (qo_indptr, table): (&View<'_>, &PageTable<'_>),
    plan_options: &PlanOptions,
    run_options: &RunOptions,
    out: &mut ViewMut<'_>,
    lse: Option<&mut ViewMut<'_>>,
) -> Result<()> {
    let stream = validated.qkv.q.stream();
    let (shape, device) = (validated.shape, stream.device());
    let row_count = u128::from(validated.token_count) * u128::from(shape.gqa_group_size);
    Error::check_limit(
        "the number of tokens times heads in a group",
        row_count,
        MAX_ROWS,
    )?;
    let mut table = DeviceTable::new(
        qo_indptr,
        table,
        validated.get_cache_shape(),
        validated.token_count,
        stream,
    )?;

    let plan_features = plan_options.compute_features(&shape) | Features::STORED_WORK_LIST;
    let kernels = PrefillKernels::load(device, &shape, plan_features)?;
    let plan_kernel = MODULE.kernel(device, "hiptile_prefill_plan")?;
    let finish_kernel = MODULE.kernel(
        device,
        &format!("hiptile_prefill_finish_{}", shape.out_dtype),
    )?;
    let scheduler = validated.make_scheduler(plan_options, Some(&kernels));
    let (batch_size, entries_per_row) = (table.abi.sequences.into(), table.abi.entries.into());
    let is_block_table = table.abi.indptr.bytes == 0;
    let limits = BatchLimits {
        max_token_count: validated.token_count.into(),
        max_batch_size: batch_size,
        max_pages_per_sequence: entries_per_row,
        page_index_count: if is_block_table {
            batch_size * entries_per_row
        } else {
            entries_per_row
        },
    };
    let sizes = WorkspaceSizes::compute_worst_case(limits, &scheduler)?;
    let layout = WorkspaceLayout::new(&sizes, &scheduler);

    let mut mask_copy = Workspace::new(stream)?;
    let mask_element_count = plan_options
        .mask
        .map_or(-1, |mask| mask.descriptor().elements());
    let mask = plan_options
        .mask
        .map(|mask| PackedMask::from_view(mask, mask_element_count, stream));
    let mask_address = match mask.transpose()? {
        None => 0,
        Some(PackedMask::Device(view)) => view.span().start,
        Some(mask) => {
            mask_copy.reserve(mask_element_count as usize)?;
            mask.copy_to(&mut mask_copy, 0)?;
            mask_copy.address()
        }
    };
    let prefill_args = validated.build_args(
        run_options,
        plan_features,
        scheduler.window,
        mask_address,
        out,
        lse.as_deref(),
    )?;

    let mut scratch =
        Workspace::acquire_scratch(stream, layout.total_bytes + size_of::<ValidationResult>())?;
    let base_address = scratch.address();
    let mut prefill_args = sizes.bind_stored_list(
        base_address,
        table.abi.errors,
        layout.bind_arrays(base_address, prefill_args),
    );
    (prefill_args.list.tiles, prefill_args.list.merges) = (
        base_address + layout.tiles_offset as u64,
        base_address + layout.merges_offset as u64,
    );
    // One thread for each sequence or tile, and for each page id to copy, up to the launch limits.
    let thread_count = batch_size
        .max(sizes.tile_count - sizes.split_count)
        .next_power_of_two();
    let thread_count = thread_count.clamp(MIN_THREADS.into(), MAX_THREADS.into());
    let max_copy_block_count = (MAX_BLOCKS.min(device.compute_unit_count()) - 1).max(1);
    let traits = scheduler.traits;
    let planner_args = PlannerArgs {
        call: prefill_args,
        table: table.abi,
        findings: base_address + layout.total_bytes as u64,
        mask_elements: mask_element_count,
        tile_rows: make_divisor(traits.tile_rows),
        row_granule: make_divisor(traits.row_granule),
        step_keys: make_divisor(traits.step_keys),
        key_alignment: make_divisor(traits.key_alignment),
        streaming_rows: traits.streaming_rows,
        workers: scheduler.worker_count,
        most_parts: sizes.split_count as u32,
        batch_invariant: scheduler.batch_invariant.into(),
        blocks: 1 + limits
            .page_index_count
            .div_ceil(thread_count)
            .min(max_copy_block_count.into()) as u32,
        threads: thread_count as u32,
    };
    // SAFETY: the tensors are on this stream, and the outputs and `scratch` are exclusive. For any table
    // contents, the planner emits only validated tokens, page ids and mask offsets, within `sizes`.
    let launch = |stream: &Stream| unsafe {
        stream.launch(
            plan_kernel,
            Grid::new(planner_args.blocks, planner_args.threads),
            &planner_args,
        )?;
        kernels.launch_attention(stream, &prefill_args, scheduler.worker_count)?;
        stream.launch(
            finish_kernel,
            make_merge_grid(stream, &prefill_args),
            &planner_args,
        )
    };
    table.enqueue(|_| mask_copy.enqueue_use(|_| scratch.enqueue_use(launch)))
}
