//! Memory that operations allocate internally, with uses on several streams and in captured graphs.

mod block;
mod cache;
mod graph;
mod release;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::{Pod, cast_slice};

use self::block::{Block, SharedBlock};
pub(super) use self::cache::{BlockCache, allocate_device_memory};
pub(super) use self::graph::GraphRegistry;
use super::stream::Queue;
use super::{Allocation, Allocator, Buffer, Device, Stream};
use crate::{Error, Result};

/// Uncaptured calls take up to this much from the [`BlockCache`], which is faster than a caller's allocator.
const MAX_INTERNAL_BYTES: usize = 16 << 20;
/// Blocks up to this size are too small to justify sharing between graphs, or the synchronization of a free.
const SMALL_BLOCK_BYTES: usize = 1 << 20;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Memory whose uses execute in the order in which they are enqueued, on any streams of one device.
pub(crate) struct Workspace {
    stream: Stream,
    storage: Storage,
    /// Whether a graph has captured a use of `storage`, and may replay it at any time.
    is_captured: bool,
}

enum Storage {
    Empty,
    Host(Buffer),
    Block(Arc<SharedBlock>),
    /// Scratch from the caller's allocator, with its size. One stream uses it, so it needs no event.
    StreamOrdered(Allocation, usize),
}

impl Workspace {
    /// A workspace of 0 bytes.
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self::with_storage(stream, Storage::Empty))
    }

    fn with_storage(stream: &Stream, storage: Storage) -> Self {
        Self {
            stream: stream.clone(),
            storage,
            is_captured: false,
        }
    }

    /// GPU memory whose contents last for one [`enqueue_use`](Self::enqueue_use). The calls that a graph
    /// captures on one stream run in order, so they reuse the same memory. Other graphs do not, unless the
    /// caller's allocator gives them one pool.
    pub fn acquire_scratch(stream: &Stream, bytes: usize) -> Result<Self> {
        let queue = stream.get_queue();
        let is_capturing = queue.is_capturing()?;
        let allocator = match is_capturing {
            true if bytes > SMALL_BLOCK_BYTES => graph::get_pool_allocator(queue)?,
            true => None,
            false => select_allocator(queue, bytes),
        };
        let storage = match allocator {
            Some(allocator) => {
                Storage::StreamOrdered(allocate_external(queue, allocator, bytes)?, bytes)
            }
            None if is_capturing => Storage::Block(graph::acquire_scratch(queue, bytes)?),
            None => Storage::Block(cache::acquire_block(queue, bytes, false)?.into_shared()),
        };
        Ok(Self::with_storage(stream, storage))
    }

    /// GPU memory for one [`enqueue_use`](Self::enqueue_use), and an epoch that differs from the upper half
    /// of each of its 64-bit words. The kernel must leave each word 0 or tagged with an epoch, so that the
    /// next use need not clear the memory.
    pub fn acquire_with_epoch(stream: &Stream, bytes: usize) -> Result<(Self, u32)> {
        let queue = stream.get_queue();
        // SAFETY: both callers pass the range of an allocation, in order with its other uses.
        let clear =
            |address, bytes| unsafe { queue.gpu.driver.fill(queue.handle, address, 0, bytes) };
        let is_external = select_allocator(queue, bytes).is_some();
        // Every replay of a graph has the same epoch, so the graph must clear the memory.
        if is_external || queue.is_capturing()? {
            let mut workspace = Self::acquire_scratch(stream, bytes)?;
            let address = workspace.address();
            workspace.enqueue_use(|_| clear(address, bytes))?;
            return Ok((workspace, 1));
        }
        let mut block = cache::acquire_block(queue, bytes, true)?;
        let epoch = block.epoch % u32::MAX + 1;
        if epoch == 1 {
            let (address, bytes) = (block.address, block.bytes);
            block.enqueue_use(stream, || clear(address, bytes))?;
        }
        block.epoch = epoch;
        let storage = Storage::Block(block.into_shared());
        Ok((Self::with_storage(stream, storage), epoch))
    }

    /// The address of a `u32` for the kernels that `stream` is capturing, which no other graph or stream
    /// uses. It is 0 before the first replay, and each kernel must leave it 0.
    pub fn acquire_graph_counter(stream: &Stream) -> Result<u64> {
        graph::acquire_counter(stream)
    }

    /// The stream of the next use.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Changes the stream of the next use to `stream`, on the same device. Errors name the argument `name`.
    pub fn set_stream(&mut self, name: &'static str, stream: &Stream) -> Result<()> {
        let (found, expected) = (stream.device(), self.stream.device());
        if found != expected {
            return Err(Error::WrongDevice {
                name,
                found,
                expected,
            });
        }
        self.stream = stream.clone();
        Ok(())
    }

    pub fn address(&self) -> u64 {
        match &self.storage {
            Storage::Empty => 0,
            Storage::Host(buffer) => buffer.address(),
            Storage::Block(block) => block.address,
            Storage::StreamOrdered(allocation, _) => allocation.address,
        }
    }

    pub fn len(&self) -> usize {
        match &self.storage {
            Storage::Empty => 0,
            Storage::Host(buffer) => buffer.len(),
            Storage::Block(block) => block.bytes,
            Storage::StreamOrdered(_, bytes) => *bytes,
        }
    }

    /// [`reserve_and_upload`](Self::reserve_and_upload) with no data.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        self.reserve_and_upload(&Vec::<u8>::new(), bytes)
    }

    /// Ensures a capacity of `bytes`, and uploads `data` to offset 0. The memory is reallocated if it is too
    /// small, or if a graph has captured it.
    #[allow(clippy::ptr_arg, reason = "a slice could be pinned memory")]
    pub fn reserve_and_upload<T: Pod>(&mut self, data: &Vec<T>, bytes: usize) -> Result<()> {
        let bytes = bytes.max(size_of_val(&data[..]));
        let is_reusable = !self.is_captured && !matches!(self.storage, Storage::Empty);
        if is_reusable && bytes <= self.len() {
            return self.overwrite(0, data);
        }
        let storage = match self.stream.queue.as_deref() {
            None => Storage::Host(Buffer::new(&self.stream, bytes)?),
            Some(queue) => Storage::Block(allocate_persistent(queue, bytes)?.into_shared()),
        };
        let mut replacement = Self::with_storage(&self.stream, storage);
        replacement.overwrite(0, data)?;
        *self = replacement;
        Ok(())
    }

    /// Writes `data` at `offset`, for later uses and for the graphs that have captured it.
    #[allow(clippy::ptr_arg, reason = "a slice could be pinned memory")]
    pub fn overwrite<T: Pod>(&mut self, offset: usize, data: &Vec<T>) -> Result<()> {
        if self.is_captured && self.stream.is_capturing()? {
            return Err(Error::Argument {
                name: "stream",
                value: "being captured".into(),
                expected: "an update from the host cannot be captured; call it between replays"
                    .into(),
            });
        }
        match &mut self.storage {
            Storage::Host(buffer) => buffer.write(offset, cast_slice(data)),
            Storage::Block(block) => {
                block.with_block(|block| block.upload(&self.stream, offset, data))
            }
            Storage::Empty | Storage::StreamOrdered(..) => {
                assert!(
                    data.is_empty(),
                    "`overwrite` must follow `reserve_and_upload`"
                );
                Ok(())
            }
        }
    }

    /// Calls `work`, which enqueues a use of the memory on the stream, ordered after all earlier uses.
    pub fn enqueue_use(&mut self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let stream = &self.stream;
        let Storage::Block(block) = &self.storage else {
            return work(stream);
        };
        if !stream.is_capturing()? {
            return block.with_block(|block| block.enqueue_use(stream, || work(stream)));
        }
        block.with_block(Block::prepare_for_capture)?;
        graph::retain_block(stream.get_queue(), block)?;
        self.is_captured = true;
        work(stream)
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes on {:?}", self.len(), self.stream)
    }
}

/// The caller's allocator, if an uncaptured request of `bytes` should go to it.
fn select_allocator(queue: &Queue, bytes: usize) -> Option<&dyn Allocator> {
    let allocator = queue.allocator.as_deref();
    allocator.filter(|_| bytes > MAX_INTERNAL_BYTES)
}

/// Allocates a block whose contents persist between uses.
fn allocate_persistent(queue: &Queue, bytes: usize) -> Result<Block> {
    match select_allocator(queue, bytes) {
        // During a capture, the caller's allocator may return memory that earlier nodes of the graph use
        // as a temporary. Each replay would then overwrite the contents.
        Some(allocator) if !queue.is_capturing()? => {
            Block::from_allocation(queue, allocate_external(queue, allocator, bytes)?, bytes)
        }
        _ => cache::acquire_block(queue, bytes, false),
    }
}

fn allocate_external(queue: &Queue, allocator: &dyn Allocator, bytes: usize) -> Result<Allocation> {
    let device = Device::from_gpu(queue.gpu);
    cache::allocate_with_retry(queue.gpu, bytes, || {
        allocator.allocate(device.index(), bytes)
    })
}

impl Device {
    /// Frees the workspace memory that is cached for later calls, after the work that used it completes.
    /// An allocation that runs out of memory does this too.
    pub fn empty_cache(self) {
        if let Some(gpu) = self.gpu {
            cache::free_idle_blocks(gpu);
        }
    }
}
