//! Allocations, copies and memsets.
//!
//! A copy accesses pinned host memory when it runs, and pageable host memory before the call returns
//! (`ihipMemcpy`, hip_memory.cpp; `DmaBlitManager::hsaCopyStagedOrPinned`, rocclr/device/rocm/rocblit.cpp).

use std::cell::Cell;
use std::collections::BTreeMap;
use std::slice;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapMut, MmapRaw};

use super::command::Operation;
use super::entry_point::{OutParam, define_entry_points, write_output};
use super::error::*;
use super::runtime::{Handle, Runtime};
use crate::Memory;

thread_local! {
    static NEXT_ALLOCATION_ADDRESS: Cell<Option<u64>> = const { Cell::new(None) };
}

/// The memory from `hipHostMalloc`, by address.
static PINNED_MEMORY: Mutex<BTreeMap<usize, Arc<MmapRaw>>> = Mutex::new(BTreeMap::new());

/// The host side of a copy.
struct HostRange {
    address: usize,
    length: usize,
    /// The pinned allocation that contains the range, or `None` for pageable memory.
    allocation: Option<Weak<MmapRaw>>,
}

impl HostRange {
    fn new(pointer: *const u8, length: usize) -> HipResult<Self> {
        let address = pointer.expose_provenance();
        let pinned_memory = PINNED_MEMORY.lock().unwrap();
        let preceding = pinned_memory.range(..=address).next_back();
        let allocation =
            preceding.filter(|&(start, allocation)| address - start < allocation.len());
        if pointer.is_null()
            || allocation
                .is_some_and(|(start, allocation)| length > allocation.len() - (address - start))
        {
            let message = format!("{length} bytes at host address {address:#x} are out of bounds");
            return Err(hipErrorInvalidValue.with_diagnostic(message));
        }
        let allocation = allocation.map(|(_, allocation)| Arc::downgrade(allocation));
        Ok(Self {
            address,
            length,
            allocation,
        })
    }

    fn is_pinned(&self) -> bool {
        self.allocation.is_some()
    }

    /// Returns the start of the range. Fails if it was pinned and has been freed.
    fn get_pointer(&self) -> HipResult<*mut u8> {
        if self
            .allocation
            .as_ref()
            .is_some_and(|allocation| allocation.strong_count() == 0)
        {
            let message = format!(
                "a graph copies the freed host memory at {:#x}",
                self.address
            );
            return Err(hipErrorLaunchFailure.with_diagnostic(message));
        }
        Ok(std::ptr::with_exposed_provenance_mut(self.address))
    }
}

/// HIP captures the address of pageable memory, and each replay accesses it. That is rejected here,
/// because a use after free could not be detected.
const PAGEABLE_COPY: &str = "a copy of pageable host memory";

/// Waits for all streams, as `hipFree` and `hipHostFree` do (`ihipFree`, hip_memory.cpp).
fn prepare_free(runtime: &Runtime, function: &str, is_null: bool) -> HipResult {
    runtime.lock_state().check_capture_mode(function)?;
    if !is_null {
        runtime.wait_for_all_streams();
    }
    Ok(())
}

define_entry_points! {
    fn hipMemGetInfo(runtime, free: OutParam<u64>, total: OutParam<u64>) {
        write_output(free, runtime.device.memory.available_bytes()).and(write_output(total, Memory::CAPACITY))
    }

    fn hipMalloc(runtime, out: OutParam<u64>, size: u64) {
        runtime.lock_state().check_capture_mode("hipMalloc")?;
        let address = match size {
            0 => Some(0),
            _ => runtime.device.memory.allocate(size, NEXT_ALLOCATION_ADDRESS.take()),
        };
        write_output(out, address.ok_or(hipErrorOutOfMemory)?)
    }

    fn hipFree(runtime, address: u64) {
        prepare_free(runtime, "hipFree", address == 0)?;
        if address == 0 { Ok(()) } else { Ok(runtime.device.memory.free(address)?) }
    }

    fn hipHostMalloc(runtime, out: OutParam<*mut u8>, size: usize, _: u32) {
        runtime.lock_state().check_capture_mode("hipHostMalloc")?;
        let allocation = MmapRaw::from(MmapMut::map_anon(size).map_err(|_| hipErrorOutOfMemory)?);
        write_output(out, allocation.as_mut_ptr())?;
        PINNED_MEMORY.lock().unwrap().insert(allocation.as_ptr().addr(), Arc::new(allocation));
        Ok(())
    }

    fn hipHostFree(runtime, address: usize) {
        prepare_free(runtime, "hipHostFree", address == 0)?;
        let allocation = PINNED_MEMORY.lock().unwrap().remove(&address);
        if address == 0 || allocation.is_some() { Ok(()) } else { Err(hipErrorInvalidValue) }
    }

    fn hipMemcpyHtoDAsync(runtime, destination: u64, source: *const u8, length: usize, stream: Handle) {
        if length == 0 {
            return Ok(());
        }
        runtime.device.memory.check_range(destination, length)?;
        let source = HostRange::new(source, length)?;
        let mut staging_buffer = None;
        if !source.is_pinned() {
            runtime.lock_state().check_not_capturing(stream, PAGEABLE_COPY)?;
            // SAFETY: the caller guarantees that `source` is readable for `length` bytes.
            let data = unsafe { slice::from_raw_parts(source.get_pointer()?, length) };
            staging_buffer = runtime.config.is_deferred.then(|| data.to_vec());
        }
        runtime.submit_operation(stream, Arc::new(move |device, _| {
            let data = match &staging_buffer {
                Some(data) => data,
                // SAFETY: `source` is live pinned memory, or the call has not returned yet.
                None => unsafe { slice::from_raw_parts(source.get_pointer()?, source.length) },
            };
            Ok(device.memory.write(destination, data)?)
        }))
    }

    fn hipMemcpyDtoHAsync(runtime, destination: *mut u8, source: u64, length: usize, stream: Handle) {
        if length == 0 {
            return Ok(());
        }
        runtime.device.memory.check_range(source, length)?;
        let destination = HostRange::new(destination, length)?;
        let is_pinned = destination.is_pinned();
        let operation: Operation = Arc::new(move |device, _| {
            // SAFETY: `destination` is live pinned memory, or the call has not returned yet and its caller
            // guarantees that it is writable.
            let out = unsafe { slice::from_raw_parts_mut(destination.get_pointer()?, destination.length) };
            Ok(device.memory.read(source, out)?)
        });
        if is_pinned {
            return runtime.submit_operation(stream, operation);
        }
        runtime.lock_state().check_not_capturing(stream, PAGEABLE_COPY)?;
        let command = runtime.lock_state().enqueue_command(stream, Some(operation), Vec::new())?;
        command.wait(&runtime.device)
    }

    fn hipMemcpyDtoDAsync(runtime, destination: u64, source: u64, length: usize, stream: Handle) {
        runtime.device.memory.check_range(destination, length)?;
        runtime.device.memory.check_range(source, length)?;
        runtime.submit_operation(stream, Arc::new(move |device, _| Ok(device.memory.copy(destination, source, length)?)))
    }

    fn hipMemsetD8Async(runtime, destination: u64, byte: u8, length: usize, stream: Handle) {
        runtime.device.memory.check_range(destination, length)?;
        runtime.submit_operation(stream, Arc::new(move |device, _| Ok(device.memory.fill(destination, length, byte)?)))
    }
}

/// Makes this thread's next `hipMalloc` return `address`.
#[unsafe(no_mangle)]
extern "C" fn hiptileEmulatorPlaceNext(address: u64) {
    NEXT_ALLOCATION_ADDRESS.set(Some(address));
}
