//! Ordered queues of work.

use std::fmt;
use std::sync::Arc;

use super::driver::{CopyDirection, DEFAULT_STREAM, Handle};
use super::gpu::Gpu;
use super::{Allocator, Device};
use crate::{Error, Result};

/// An ordered queue of work on a device. Clones refer to the same queue. The CPU's is synchronous.
#[derive(Clone)]
pub struct Stream {
    pub(super) queue: Option<Arc<Queue>>,
}

/// The state of a GPU stream.
pub(super) struct Queue {
    pub gpu: &'static Gpu,
    pub handle: Handle,
    /// Whether the caller created the stream and is responsible for destroying it.
    pub is_external: bool,
    pub allocator: Option<Arc<dyn Allocator>>,
}

impl Stream {
    /// The CPU's only stream.
    pub fn cpu() -> &'static Self {
        static CPU: Stream = Stream { queue: None };
        &CPU
    }

    /// Creates a non-blocking stream: it does not synchronize with the default stream.
    pub fn new(device: Device) -> Result<Self> {
        let Some(gpu) = device.gpu else {
            return Ok(Self::cpu().clone());
        };
        let handle = gpu.driver.create_stream()?;
        Ok(Self {
            queue: Some(Arc::new(Queue {
                gpu,
                handle,
                is_external: false,
                allocator: None,
            })),
        })
    }

    /// Wraps a `hipStream_t` or `cudaStream_t` that the caller owns. Null is the default stream. The CPU
    /// has only one stream, and ignores `handle`.
    ///
    /// # Safety
    /// `handle` must be a stream of `device` whenever work is enqueued on it or waited for, which includes
    /// dropping a [`Buffer`](super::Buffer) or a [`Tensor`](crate::Tensor) of it. On NVIDIA it must
    /// belong to the primary context.
    pub unsafe fn from_raw(device: Device, handle: *mut std::ffi::c_void) -> Self {
        // SAFETY: the caller guarantees that `handle` is a stream of `device`.
        unsafe { Self::from_raw_with_allocator(device, handle, None) }
    }

    /// As [`from_raw`](Self::from_raw), with an allocator for the large workspaces that operations on
    /// this stream need. Tensors and buffers still come from the driver.
    ///
    /// # Safety
    /// As `from_raw`, and `allocator` must order its reuse of memory by this stream.
    pub unsafe fn from_raw_with_allocator(
        device: Device,
        handle: *mut std::ffi::c_void,
        allocator: Option<Arc<dyn Allocator>>,
    ) -> Self {
        let create_queue = |gpu| {
            Arc::new(Queue {
                gpu,
                handle: handle.expose_provenance(),
                is_external: true,
                allocator,
            })
        };
        Self {
            queue: device.gpu.map(create_queue),
        }
    }

    /// The device that runs the work.
    pub fn device(&self) -> Device {
        Device {
            gpu: self.queue.as_ref().map(|queue| queue.gpu),
        }
    }

    /// Waits for all enqueued work.
    pub fn synchronize(&self) -> Result<()> {
        self.queue
            .as_ref()
            .map_or(Ok(()), |queue| queue.synchronize())
    }

    /// Copies host `data` to `address` in stream order, and synchronizes the stream.
    ///
    /// # Safety
    /// `address` must be writable for `data.len()` bytes on this stream.
    pub(crate) unsafe fn upload(&self, data: &[u8], address: u64) -> Result<()> {
        self.check_not_capturing()?;
        let source = data.as_ptr().expose_provenance() as u64;
        // SAFETY: `data` stays borrowed until the stream is idle. The caller guarantees that `address` is
        // writable.
        unsafe { self.copy(CopyDirection::HostToDevice, source, address, data.len())? };
        self.synchronize()
    }

    /// Copies from `address` to host `data` in stream order, and synchronizes the stream.
    ///
    /// # Safety
    /// `address` must be readable for `data.len()` bytes on this stream.
    pub(crate) unsafe fn download(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.check_not_capturing()?;
        let destination = data.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: `data` stays borrowed until the stream is idle. The caller guarantees that `address` is
        // readable.
        unsafe {
            self.copy(
                CopyDirection::DeviceToHost,
                address,
                destination,
                data.len(),
            )?
        };
        self.synchronize()
    }

    /// Copies within the device, in stream order.
    ///
    /// # Safety
    /// Both ranges must be valid until the copy completes, and must be disjoint.
    pub(crate) unsafe fn copy_on_device(
        &self,
        source: u64,
        destination: u64,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller guarantees that the ranges are valid and disjoint.
        unsafe { self.copy(CopyDirection::DeviceToDevice, source, destination, bytes) }
    }

    /// Whether the stream is being captured into a graph.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        self.queue.as_deref().map_or(Ok(false), Queue::is_capturing)
    }

    /// Panics on the CPU.
    pub(super) fn get_queue(&self) -> &Queue {
        self.queue.as_deref().expect("the stream belongs to a GPU")
    }

    /// Fails during a capture, which synchronizing the stream would invalidate.
    fn check_not_capturing(&self) -> Result<()> {
        match &self.queue {
            Some(queue) if queue.is_capturing()? => Err(Error::Argument {
                name: "stream",
                value: "being captured".into(),
                expected: "a copy to or from the host must synchronize the stream; keep index tensors on the host, or plan before the capture".into(),
            }),
            _ => Ok(()),
        }
    }

    /// # Safety
    /// Both ranges must be valid until the copy completes, and must be disjoint.
    pub(super) unsafe fn copy(
        &self,
        direction: CopyDirection,
        source: u64,
        destination: u64,
        bytes: usize,
    ) -> Result<()> {
        match &self.queue {
            _ if bytes == 0 => Ok(()),
            // SAFETY: the stream is alive. The caller guarantees that the ranges are valid and disjoint.
            Some(queue) => unsafe {
                queue
                    .gpu
                    .driver
                    .copy(queue.handle, direction, source, destination, bytes)
            },
            None => {
                let source = std::ptr::with_exposed_provenance::<u8>(source as usize);
                let destination = std::ptr::with_exposed_provenance_mut(destination as usize);
                // SAFETY: on the CPU both are host ranges, and the caller guarantees that they are valid
                // and disjoint.
                unsafe { source.copy_to_nonoverlapping(destination, bytes) };
                Ok(())
            }
        }
    }
}

impl Queue {
    /// Whether the stream is being captured into a graph.
    pub fn is_capturing(&self) -> Result<bool> {
        let can_capture = self.is_external && self.handle != DEFAULT_STREAM;
        // SAFETY: the caller of `from_raw` guarantees that the stream is alive while it is used.
        Ok(can_capture && unsafe { self.gpu.driver.is_capturing(self.handle)? })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { self.gpu.driver.synchronize_stream(self.handle) }
    }

    /// Leaks `address` if the synchronization fails, because the memory may still be in use.
    ///
    /// # Safety
    /// `address` must be an allocation of this stream that nothing will use again.
    pub unsafe fn synchronize_and_free(&self, address: u64) {
        // SAFETY: only this stream has used the memory, and it is idle.
        let _ = self
            .synchronize()
            .and_then(|()| unsafe { self.gpu.driver.free(address) });
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !self.is_external {
            // SAFETY: this was the last reference. Both vendors let enqueued work complete.
            let _ = unsafe { self.gpu.driver.destroy_stream(self.handle) };
        }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        let get_handle = |stream: &Self| stream.queue.as_ref().map(|queue| queue.handle);
        self.device() == other.device() && get_handle(self) == get_handle(other)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a stream of {}", self.device())
    }
}

static_assertions::assert_impl_all!(Stream: Send, Sync);
