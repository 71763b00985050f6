//! A GPU allocation, and the ordering of the work that uses it.

use std::sync::{Arc, Mutex};

use bytemuck::{Pod, cast_slice};

use super::{cache, lock, release};
use crate::Result;
use crate::device::driver::{CopyDirection, DEFAULT_STREAM, Handle};
use crate::device::event::Event;
use crate::device::gpu::Gpu;
use crate::device::stream::Queue;
use crate::device::{Allocation, Stream};

/// Dropping a block waits for its uses where necessary, and frees the memory.
pub(super) struct Block {
    pub gpu: &'static Gpu,
    pub address: u64,
    pub bytes: usize,
    /// The latest epoch of [`Workspace::acquire_with_epoch`](super::Workspace::acquire_with_epoch), or 0.
    pub epoch: u32,
    /// Whether a graph has used the block since it left the cache.
    pub was_captured: bool,
    /// Memory of a caller's allocator, and the stream in whose order that allocator reuses it.
    external: Option<(Allocation, Handle)>,
    /// The stream of the last use outside a graph. `None` if all such uses are known to be complete.
    pending_stream: Option<Handle>,
    /// Follows all uses outside a graph, except those on `deferred_record_stream`.
    last_use_event: Event,
    /// A stream that the library owns can record the event later, which saves a call for each launch.
    deferred_record_stream: Option<Stream>,
}

impl Block {
    pub fn allocate(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let last_use_event = Event::new(&*gpu.driver, false)?;
        let address = cache::allocate_device_memory(gpu, bytes)?;
        Ok(Self::new(gpu, address, bytes, last_use_event))
    }

    pub fn from_allocation(queue: &Queue, allocation: Allocation, bytes: usize) -> Result<Self> {
        let last_use_event = Event::new(&*queue.gpu.driver, false)?;
        let mut block = Self::new(queue.gpu, allocation.address, bytes, last_use_event);
        block.external = Some((allocation, queue.handle));
        Ok(block)
    }

    fn new(gpu: &'static Gpu, address: u64, bytes: usize, last_use_event: Event) -> Self {
        Self {
            gpu,
            address,
            bytes,
            epoch: 0,
            was_captured: false,
            external: None,
            pending_stream: None,
            last_use_event,
            deferred_record_stream: None,
        }
    }

    pub fn into_shared(self) -> Arc<SharedBlock> {
        Arc::new(SharedBlock {
            address: self.address,
            bytes: self.bytes,
            block: Mutex::new(Some(self)),
        })
    }

    /// Whether a use on `stream` would have to wait for another stream.
    pub fn is_pending_on_other_stream(&self, stream: Handle) -> bool {
        self.pending_stream.is_some_and(|pending| pending != stream)
    }

    /// Copies `data` to `offset` after all earlier uses. The copy is never captured, because each replay
    /// would read `data` again after it was freed.
    #[allow(clippy::ptr_arg, reason = "a slice could be pinned memory")]
    pub fn upload<T: Pod>(&mut self, stream: &Stream, offset: usize, data: &Vec<T>) -> Result<()> {
        let data: &[u8] = cast_slice(data);
        assert!(offset + data.len() <= self.bytes);
        let source = data.as_ptr().expose_provenance() as u64;
        let destination = self.address + offset as u64;
        // SAFETY: the block is large enough. Both vendors have read pageable memory, such as the heap,
        // when the call returns.
        let copy = |stream: &Stream| unsafe {
            stream.copy(CopyDirection::HostToDevice, source, destination, data.len())
        };
        if !stream.is_capturing()? {
            let (gpu, was_captured) = (self.gpu, self.was_captured);
            return self.enqueue_use(stream, || {
                copy(stream)?;
                if was_captured {
                    // SAFETY: a stream is alive during each call that uses it.
                    unsafe { gpu.fence_upload(stream.get_queue().handle)? };
                }
                Ok(())
            });
        }
        self.synchronize()?;
        let side_stream = Stream::new(stream.device())?;
        copy(&side_stream).and_then(|()| side_stream.synchronize())
    }

    /// Calls `work`, which enqueues a use on `stream`, after all earlier uses. `stream` must not be capturing.
    pub fn enqueue_use(
        &mut self,
        stream: &Stream,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let queue = stream.get_queue();
        if self.deferred_record_stream.as_ref() != Some(stream) {
            self.record_last_use()?;
            // Any other equal handle may belong to a new stream.
            let is_ordered = |pending| (pending, queue.handle) == (DEFAULT_STREAM, DEFAULT_STREAM);
            if !self.pending_stream.is_none_or(is_ordered) {
                self.last_use_event.enqueue_wait(queue)?;
            }
            self.deferred_record_stream = Some(stream.clone());
            self.pending_stream = Some(queue.handle);
        }
        let result = work();
        // A foreign stream may be destroyed as soon as the call returns.
        if queue.is_external {
            result.and(self.record_last_use())
        } else {
            result
        }
    }

    /// Waits for earlier uses, because a graph cannot depend on work outside it.
    pub fn prepare_for_capture(&mut self) -> Result<()> {
        self.was_captured = true;
        self.synchronize()
    }

    fn record_last_use(&mut self) -> Result<()> {
        let Some(stream) = self.deferred_record_stream.take() else {
            return Ok(());
        };
        // If this fails the context is unusable, so no later work can reach the memory.
        self.last_use_event.record(stream.get_queue())
    }

    fn synchronize(&mut self) -> Result<()> {
        if self.pending_stream.is_some() {
            self.record_last_use()?;
            self.last_use_event.synchronize_detached()?;
            self.pending_stream = None;
        }
        Ok(())
    }

    /// Whether the caller's allocator could reuse the memory before its last use is complete.
    fn needs_wait_before_external_free(&self) -> bool {
        let stream = self.external.as_ref().map(|(_, stream)| *stream);
        stream.is_some_and(|stream| self.is_pending_on_other_stream(stream))
    }

    /// Returns the memory to the cache or to the caller's allocator.
    fn recycle(mut self) {
        if self.needs_wait_before_external_free() {
            release::drop_in_background(Box::new(self));
        } else if self.external.is_none() && self.record_last_use().is_ok() {
            cache::insert_block(self);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.needs_wait_before_external_free() {
            // If this fails the context is unusable, so no later work can reach the memory.
            let _ = self.synchronize();
        } else if self.external.is_none() && self.record_last_use().is_ok() {
            // SAFETY: the driver allocated it, no graph retains it, and the event follows all other uses.
            let _ = unsafe { self.last_use_event.free_after(self.address) };
        }
    }
}

/// A block that a workspace and any number of graphs own together. The last owner recycles it.
pub(super) struct SharedBlock {
    pub address: u64,
    pub bytes: usize,
    /// `None` only during the drop.
    block: Mutex<Option<Block>>,
}

impl SharedBlock {
    pub fn with_block<T>(&self, action: impl FnOnce(&mut Block) -> T) -> T {
        action(lock(&self.block).as_mut().expect("it is not being dropped"))
    }
}

impl Drop for SharedBlock {
    fn drop(&mut self) {
        if let Some(block) = lock(&self.block).take() {
            block.recycle();
        }
    }
}
