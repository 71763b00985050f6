//! The GPU launch of `append_kv`. It never synchronizes to read index tensors in GPU memory.

use super::{Slots, slots};
use crate::abi::{
    HIPTILE_APPEND_BATCH as VECTORS_PER_THREAD,
    HIPTILE_APPEND_MAX_GROUP_SHIFT as MAX_TOKENS_PER_BLOCK_LOG2,
    HIPTILE_APPEND_THREADS as THREADS_PER_BLOCK, hiptile_append_args as AppendArgs,
    hiptile_indices, hiptile_table,
};
use crate::device::{Grid, Module, Workspace};
use crate::kv_cache::batch::KvCacheShape;
use crate::kv_cache::device_table::{self, DeviceTable};
use crate::kv_cache::errors;
use crate::{Result, Stream, View};

/// # Safety
/// `args` must describe tensors of `stream`: inputs of `token_count` tokens, and exclusive caches.
pub(super) unsafe fn append(
    stream: &Stream,
    args: AppendArgs,
    slots: &Slots<'_>,
    token_count: u32,
    cache_shape: KvCacheShape,
) -> Result<()> {
    let launch_with_slot_mapping = |slots: hiptile_indices, token_count| {
        let error_record = errors::get_error_record_address(stream.device())?;
        let table = hiptile_table {
            errors: error_record,
            tokens: token_count,
            pool_pages: cache_shape.page_count,
            ..Default::default()
        };
        // SAFETY: the tensors belong to `stream`, and so does `slots` at both call sites below.
        unsafe {
            launch(
                stream,
                AppendArgs {
                    slots,
                    table,
                    ..args
                },
            )
        }
    };
    match *slots {
        Slots::Listed(view) if !view.device().is_cpu() => {
            view.check_stream("slots", stream)?;
            launch_with_slot_mapping(
                device_table::lower_indices(view),
                slots::validate_slot_mapping_shape(&view, token_count)?,
            )
        }
        Slots::Last { qo_indptr, table }
            if DeviceTable::is_applicable(&qo_indptr, &table, stream) =>
        {
            // SAFETY: the tensors and the page table belong to `stream`, and the caches are exclusive.
            DeviceTable::new(&qo_indptr, &table, cache_shape, token_count, stream)?
                .enqueue(|&table| unsafe { launch(stream, AppendArgs { table, ..args }) })
        }
        _ => {
            let (slots, mut staging_buffer) =
                (slots.resolve_on_host(token_count, cache_shape)?, Vec::new());
            if slots.is_empty() {
                return Ok(());
            }
            let staged = device_table::stage_indices(View::from(&slots), &mut staging_buffer)?;
            let mut workspace = Workspace::new(stream)?;
            workspace.reserve_and_upload(&staging_buffer, 0)?;
            let origin = workspace.address();
            workspace.enqueue_use(|_| {
                launch_with_slot_mapping(hiptile_indices { origin, ..staged }, slots.len() as u32)
            })
        }
    }
}

/// # Safety
/// As [`append`], and the index tensors must belong to `stream` and have the lengths given in `args`.
unsafe fn launch(stream: &Stream, mut args: AppendArgs) -> Result<()> {
    static MODULE: Module = crate::include_module!("append");

    let (device, token_count) = (stream.device(), args.table.tokens);
    let is_blocked = args
        .sides
        .iter()
        .any(|operand| (operand.column_block_stride, operand.slot_block_stride) != (0, 0));
    // A workgroup takes enough tokens to give each thread `VECTORS_PER_THREAD` vectors, or to fill the
    // 16-byte blocks of a five-dimensional cache, unless that leaves fewer than two workgroups per compute unit.
    let saturating_token_count = if is_blocked {
        u32::MAX
    } else {
        VECTORS_PER_THREAD * THREADS_PER_BLOCK / args.sides[0].token_chunks.divisor
    };
    let tokens_per_block =
        saturating_token_count.min(token_count / (2 * device.compute_unit_count()));
    args.group_shift = tokens_per_block
        .clamp(1, 1 << MAX_TOKENS_PER_BLOCK_LOG2)
        .ilog2();
    let block_count = token_count
        .div_ceil(1 << args.group_shift)
        .max(args.table.sequences.div_ceil(THREADS_PER_BLOCK));
    let grid = Grid::new(
        block_count.min(Grid::max_block_count(THREADS_PER_BLOCK)),
        THREADS_PER_BLOCK,
    );
    // SAFETY: `args` is the kernel's parameter type, and the kernel bounds-checks every index that it reads.
    unsafe { stream.launch(MODULE.kernel(device, "hiptile_append_kv")?, grid, &args) }
}
