//! Parallel loops, per-thread staging buffers, and page preparation for outputs.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::Result;
use crate::cpu::{huge_pages, threads};
use crate::device::allocate_zeroed_vec;
use crate::ops::views::plan::TensorRef;

pub const MAX_BLOCK_ELEMENTS: usize = 1 << 14;
/// The size of a block that streams through the L1 cache.
pub const L1_BLOCK_ELEMENTS: usize = 1 << 11;
/// Several jobs per thread balance the load when one thread is slow.
const JOBS_PER_THREAD: usize = 8;

/// Storage for one block of any element type.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct BlockBuffer {
    pub words: [u64; MAX_BLOCK_ELEMENTS],
    /// Maps equal offsets in adjacent buffers to different cache sets.
    padding: [u64; 104],
}

pub type ThreadBuffers = [BlockBuffer; 5];

/// Calls `operation` with this thread's buffers, allocating them on first use.
pub fn with_buffers(operation: impl FnOnce(&mut ThreadBuffers) -> Result<()>) -> Result<()> {
    thread_local! {
        static CACHED_BUFFERS: Cell<Vec<ThreadBuffers>> = const { Cell::new(Vec::new()) };
    }
    let mut buffers = CACHED_BUFFERS.take();
    if buffers.is_empty() {
        buffers = allocate_zeroed_vec(1)?;
    }
    let result = operation(&mut buffers[0]);
    CACHED_BUFFERS.set(buffers);
    result
}

/// Distributes `0..item_count` over threads. `element_count`, the total size, determines the thread count.
pub fn run_in_parallel(
    item_count: usize,
    element_count: usize,
    operation: &(dyn Fn(Range<usize>, &mut ThreadBuffers) -> Result<()> + Sync),
) -> Result<()> {
    let thread_count = threads::choose_streaming_thread_count(element_count as u64);
    let items_per_job = item_count.div_ceil(if thread_count > 1 {
        thread_count * JOBS_PER_THREAD
    } else {
        1
    });
    threads::parallel_for(thread_count, item_count.div_ceil(items_per_job), |job| {
        with_buffers(|buffers| {
            operation(
                job * items_per_job..item_count.min((job + 1) * items_per_job),
                buffers,
            )
        })
    })
}

/// Requests huge pages for `out` where that pays, before its `element_count` elements are written.
pub fn prepare_output_pages(out: &TensorRef, element_count: usize) {
    huge_pages::advise_huge_pages(&out.span, element_count * out.dtype.bytes());
}
