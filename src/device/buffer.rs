//! Device memory.

use std::alloc::{self, Layout};

use super::Stream;
use super::workspace::allocate_device_memory;
use crate::{Error, Result};

/// The largest alignment that `calloc` provides. Only `calloc` leaves untouched pages unmapped.
const HOST_ALIGNMENT: usize = 16;

/// An allocation that belongs to one stream, and is freed after the work enqueued on that stream.
#[derive(Debug)]
pub struct Buffer {
    stream: Stream,
    address: u64,
    bytes: usize,
}

impl Buffer {
    /// Allocates `bytes` bytes. The contents are zero on the CPU and unspecified on a GPU.
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        let address = match &stream.queue {
            _ if bytes == 0 => Some(0),
            Some(queue) => Some(allocate_device_memory(queue.gpu, bytes)?),
            None => Layout::from_size_align(bytes, HOST_ALIGNMENT)
                .ok()
                .and_then(|layout| {
                    // SAFETY: `layout` has a nonzero size.
                    let pointer = unsafe { alloc::alloc_zeroed(layout) };
                    (!pointer.is_null()).then(|| pointer.expose_provenance() as u64)
                }),
        };
        let address = address.ok_or(Error::OutOfMemory {
            device: stream.device(),
            bytes: bytes as u128,
        })?;
        Ok(Self {
            stream: stream.clone(),
            address,
            bytes,
        })
    }

    /// The stream that owns the buffer.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Sets every byte to `byte`, in stream order.
    pub fn fill(&mut self, byte: u8) -> Result<()> {
        match &self.stream.queue {
            _ if self.is_empty() => Ok(()),
            // SAFETY: the range is this buffer, on its own stream.
            Some(queue) => unsafe {
                queue
                    .gpu
                    .driver
                    .fill(queue.handle, self.address, byte, self.bytes)
            },
            None => {
                // SAFETY: the range is this buffer, which is borrowed exclusively.
                unsafe { self.host_pointer().write_bytes(byte, self.bytes) };
                Ok(())
            }
        }
    }

    /// Copies host `data` to the byte `offset`, and synchronizes the stream.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: the range is inside this buffer, which is borrowed exclusively.
        unsafe {
            self.stream
                .upload(data, self.get_range_address(offset, data.len())?)
        }
    }

    /// Copies the byte range `source` to the byte `offset`. The two ranges must be disjoint.
    #[cfg(feature = "check")]
    pub fn copy_within(&mut self, source: std::ops::Range<usize>, offset: usize) -> Result<()> {
        let bytes = source.len();
        let (source_address, destination_address) = (
            self.get_range_address(source.start, bytes)?,
            self.get_range_address(offset, bytes)?,
        );
        if source.start.abs_diff(offset) < bytes {
            let expected = format!("the copy would overlap its source {source:?}");
            return Err(Error::Argument {
                name: "offset",
                value: offset.to_string(),
                expected,
            });
        }
        // SAFETY: the ranges are disjoint and inside this buffer, which is borrowed exclusively.
        unsafe {
            self.stream.copy(
                super::driver::CopyDirection::DeviceToDevice,
                source_address,
                destination_address,
                bytes,
            )
        }
    }

    fn get_range_address(&self, offset: usize, bytes: usize) -> Result<u64> {
        Error::check_limit(
            "the end offset of a copy",
            offset as u128 + bytes as u128,
            self.bytes as u128,
        )?;
        Ok(self.address + offset as u64)
    }

    fn host_pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match &self.stream.queue {
            _ if self.is_empty() => {}
            // SAFETY: no view outlives the buffer.
            Some(queue) => unsafe { queue.synchronize_and_free(self.address) },
            // SAFETY: `new` allocated the memory with this layout, and CPU calls are synchronous.
            None => unsafe {
                let layout = Layout::from_size_align_unchecked(self.bytes, HOST_ALIGNMENT);
                alloc::dealloc(self.host_pointer(), layout);
            },
        }
    }
}
