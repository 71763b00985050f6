//! The blocks that each captured graph owns until it is destroyed.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, Weak};

use super::block::{Block, SharedBlock};
use super::{cache, lock, release};
use crate::Result;
use crate::device::driver::Handle;
use crate::device::gpu::Gpu;
use crate::device::stream::Queue;
use crate::device::{Allocator, Device, Stream};

/// One GPU's live graphs, by capture id.
#[derive(Default)]
pub(in crate::device) struct GraphRegistry(Mutex<HashMap<u64, Weak<Graph>>>);

type GraphBlocks = Vec<(BlockRole, Arc<SharedBlock>)>;

struct Graph {
    gpu: &'static Gpu,
    blocks: Mutex<GraphBlocks>,
    /// Whether the caller's allocator keeps this alive, instead of a user object.
    is_owned_by_allocator: bool,
}

/// The streams of one capture become concurrent branches, so each has mutable state of its own.
#[derive(Clone, Copy, PartialEq)]
enum BlockRole {
    /// The block of a workspace, which may be dropped before the graph.
    Retained,
    Scratch(Handle),
    Counter(Handle),
}

impl Drop for Graph {
    /// This may run in a user object's destructor, which must neither call the runtime nor block.
    fn drop(&mut self) {
        let blocks = std::mem::take(&mut *lock(&self.blocks));
        if !blocks.is_empty() {
            // Only a user object is guaranteed to outlive the graph's launches.
            let gpu_to_synchronize = self.is_owned_by_allocator.then_some(self.gpu);
            release::drop_in_background(Box::new(RetiredBlocks {
                blocks,
                gpu_to_synchronize,
            }));
        }
    }
}

/// The blocks of a destroyed graph.
struct RetiredBlocks {
    blocks: GraphBlocks,
    /// The GPU on which a launch may still use them.
    gpu_to_synchronize: Option<&'static Gpu>,
}

impl Drop for RetiredBlocks {
    fn drop(&mut self) {
        if self
            .gpu_to_synchronize
            .is_some_and(|gpu| gpu.driver.drain_streams().is_err())
        {
            std::mem::forget(std::mem::take(&mut self.blocks));
        }
    }
}

/// # Safety
/// `payload` must come from `Arc::<Graph>::into_raw`, and must not be used again.
unsafe extern "C" fn destroy_user_object(payload: *mut c_void) {
    // SAFETY: the caller guarantees that `payload` owns a reference to a `Graph`.
    drop(unsafe { Arc::from_raw(payload.cast::<Graph>()) });
}

/// The graph that `queue` is capturing.
fn get_graph(queue: &Queue) -> Result<Arc<Graph>> {
    let gpu = queue.gpu;
    // SAFETY: a stream is alive during each call that uses it.
    let (capture_id, handle) = unsafe { gpu.driver.get_capture_id_and_graph(queue.handle)? };
    if let Some(graph) = lock(&gpu.graphs.0).get(&capture_id).and_then(Weak::upgrade) {
        return Ok(graph);
    }
    let graph = attach_graph(queue, handle)?;
    let mut graphs = lock(&gpu.graphs.0);
    graphs.retain(|_, graph| graph.strong_count() > 0);
    graphs.insert(capture_id, Arc::downgrade(&graph));
    Ok(graph)
}

/// Creates a `Graph` that lives as long as the runtime's graph `handle`, which `queue` is capturing.
fn attach_graph(queue: &Queue, handle: Handle) -> Result<Arc<Graph>> {
    let gpu = queue.gpu;
    let create_graph = |is_owned_by_allocator| {
        Arc::new(Graph {
            gpu,
            blocks: Mutex::default(),
            is_owned_by_allocator,
        })
    };
    if let Some(allocator) = &queue.allocator {
        let graph = create_graph(true);
        if allocator.attach_to_graph(Device::from_gpu(gpu).index(), Box::new(graph.clone()))? {
            return Ok(graph);
        }
    }
    let graph = create_graph(false);
    let payload = Arc::into_raw(graph.clone()).cast_mut().cast();
    // SAFETY: `handle` is alive during its capture, and the destructor takes this payload.
    unsafe {
        gpu.driver
            .attach_user_object(handle, payload, destroy_user_object)?
    };
    Ok(graph)
}

fn access_blocks<T>(queue: &Queue, action: impl FnOnce(&mut GraphBlocks) -> T) -> Result<T> {
    let graph = get_graph(queue)?;
    Ok(action(&mut lock(&graph.blocks)))
}

/// The caller's allocator, if it has a memory pool for the graph that `queue` is capturing.
pub(super) fn get_pool_allocator(queue: &Queue) -> Result<Option<&dyn Allocator>> {
    let is_owned_by_allocator = get_graph(queue)?.is_owned_by_allocator;
    let allocator = queue.allocator.as_deref();
    Ok(allocator.filter(|allocator| is_owned_by_allocator && allocator.supports_capture()))
}

/// The graph's first block with `role` that satisfies `is_usable`, or else one from `create`.
fn acquire_block(
    queue: &Queue,
    role: BlockRole,
    is_usable: impl Fn(&Arc<SharedBlock>) -> bool,
    create: impl FnOnce() -> Result<Block>,
) -> Result<Arc<SharedBlock>> {
    let existing = access_blocks(queue, |blocks| {
        let entry = (blocks.iter()).find(|entry| entry.0 == role && is_usable(&entry.1));
        entry.map(|(_, block)| block.clone())
    })?;
    if let Some(block) = existing {
        return Ok(block);
    }
    let block = create()?.into_shared();
    access_blocks(queue, |blocks| blocks.push((role, block.clone())))?;
    Ok(block)
}

/// Keeps `block` alive as long as the graph that `queue` is capturing.
pub(super) fn retain_block(queue: &Queue, block: &Arc<SharedBlock>) -> Result<()> {
    access_blocks(queue, |blocks| {
        if !blocks.iter().any(|(_, other)| Arc::ptr_eq(other, block)) {
            blocks.push((BlockRole::Retained, block.clone()));
        }
    })
}

pub(super) fn acquire_scratch(queue: &Queue, bytes: usize) -> Result<Arc<SharedBlock>> {
    // A second owner is a call that has not enqueued all its kernels yet.
    let is_usable =
        |block: &Arc<SharedBlock>| block.bytes >= bytes && Arc::strong_count(block) == 1;
    acquire_block(queue, BlockRole::Scratch(queue.handle), is_usable, || {
        cache::acquire_block(queue, bytes, false)
    })
}

pub(super) fn acquire_counter(stream: &Stream) -> Result<u64> {
    let queue = stream.get_queue();
    let create = || {
        let mut block = cache::acquire_block(queue, size_of::<u32>(), false)?;
        block.upload(stream, 0, &vec![0u32]).map(|()| block)
    };
    Ok(acquire_block(queue, BlockRole::Counter(queue.handle), |_| true, create)?.address)
}
