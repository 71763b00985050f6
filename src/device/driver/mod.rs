//! The interface to a GPU vendor's runtime, in terms of raw handles and addresses. Streams, buffers and
//! workspaces are built on this layer, which uses none of them.

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod dynamic;
mod grid;
#[cfg(feature = "rocm")]
mod hip_library;
mod module_cache;
#[cfg(feature = "rocm")]
pub mod rocm;
mod tensor_map;

use std::ffi::{CStr, c_void};

pub use grid::Grid;
pub use module_cache::{ModuleCache, Symbol};
pub(crate) use tensor_map::{TensorMap, TensorMapDescriptor};

use super::Arch;
use super::host::allocate_zeroed_vec;
use crate::{Error, Result};

/// An opaque handle of a stream, an event, a graph, a module or a function.
pub type Handle = usize;

/// The null stream, which is never destroyed and cannot be captured.
pub const DEFAULT_STREAM: Handle = 0;

/// The destructor of a user object, which takes its payload.
pub type Destructor = unsafe extern "C" fn(*mut c_void);

/// The error for a capture that an earlier call has invalidated.
#[cfg_attr(not(any(feature = "cuda", feature = "rocm")), expect(dead_code))]
fn make_invalidated_capture_error(call: &'static str) -> Error {
    Error::Driver {
        call,
        message: "an earlier error invalidated the stream's capture".into(),
    }
}

/// The free and total memory of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryInfo {
    /// The bytes that can still be allocated.
    pub free: usize,
    /// The capacity in bytes.
    pub total: usize,
}

#[derive(Clone, Copy)]
pub enum CopyDirection {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
}

/// The runtime calls for one GPU. Each restores the thread's current device, and runs in the relaxed
/// capture mode, so that an allocation or a module load does not invalidate a caller's capture.
///
/// # Safety
/// The caller of an `unsafe` method guarantees that each handle came from this driver and is not yet
/// destroyed, and that each address stays valid for the given size until the enqueued work completes.
pub(crate) trait Driver: Send + Sync {
    fn get_name(&self) -> Result<String>;
    /// The GPU's own architecture and the runtime's version, for an error message.
    fn describe_target(&self) -> Result<String>;
    fn get_compute_unit_count(&self) -> Result<u32>;
    fn get_memory_info(&self) -> Result<MemoryInfo>;
    fn synchronize_device(&self) -> Result<()>;
    /// Waits for all streams without invalidating a capture, as `synchronize_device` would. Freeing
    /// memory also waits for the device, and is allowed in the relaxed mode.
    fn drain_streams(&self) -> Result<()> {
        let address = self.allocate(1)?.ok_or_else(|| Error::Driver {
            call: "drain_streams",
            message: "could not allocate 1 byte".into(),
        })?;
        // SAFETY: nothing uses the allocation.
        unsafe { self.free(address) }
    }

    /// `None` if the device is out of memory.
    fn allocate(&self, bytes: usize) -> Result<Option<u64>>;
    unsafe fn free(&self, address: u64) -> Result<()>;
    unsafe fn copy(
        &self,
        stream: Handle,
        direction: CopyDirection,
        source: u64,
        destination: u64,
        bytes: usize,
    ) -> Result<()>;
    unsafe fn fill(&self, stream: Handle, address: u64, byte: u8, bytes: usize) -> Result<()>;

    fn create_stream(&self) -> Result<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()>;
    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()>;
    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool>;
    /// The capture's id, which is unique in the process, and its graph. Fails unless the capture is active.
    unsafe fn get_capture_id_and_graph(&self, stream: Handle) -> Result<(u64, Handle)>;
    /// Makes the runtime call `destructor(payload)` once, on any thread, when `graph`, its clones and its
    /// executables are destroyed and their launches are complete.
    unsafe fn attach_user_object(
        &self,
        graph: Handle,
        payload: *mut c_void,
        destructor: Destructor,
    ) -> Result<()>;

    fn create_event(&self, enable_timing: bool) -> Result<Handle>;
    unsafe fn destroy_event(&self, event: Handle) -> Result<()>;
    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()>;
    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()>;
    unsafe fn synchronize_event(&self, event: Handle) -> Result<()>;
    /// As `synchronize_event`, for an event whose stream may have been destroyed or may be capturing.
    unsafe fn synchronize_detached_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `event` is alive.
        unsafe { self.synchronize_event(event) }
    }
    /// `synchronize_detached_event`, then `free`.
    unsafe fn free_after_event(&self, event: Handle, address: u64) -> Result<()> {
        // SAFETY: the caller guarantees that `event` is alive and follows all uses of `address`.
        unsafe {
            self.synchronize_detached_event(event)?;
            self.free(address)
        }
    }
    /// `start` and `end` must be complete.
    unsafe fn get_elapsed_milliseconds(&self, start: Handle, end: Handle) -> Result<f32>;

    /// `image` must be a compiler's output for this vendor.
    unsafe fn load_module(&self, image: &'static [u8]) -> Result<Handle>;
    /// Looks up a kernel, and raises its dynamic shared memory limit to the device's maximum.
    unsafe fn get_function(&self, module: Handle, name: &CStr) -> Result<Handle>;
    /// The address and the size in bytes of a global variable.
    unsafe fn get_global(&self, module: Handle, name: &CStr) -> Result<(u64, usize)>;
    /// Copies a global variable to the host, on a temporary stream because the caller's may be capturing.
    unsafe fn read_global(&self, module: Handle, name: &CStr) -> Result<Vec<u8>> {
        // SAFETY: the caller guarantees that `module` is loaded.
        let (address, size) = unsafe { self.get_global(module, name)? };
        let mut bytes = allocate_zeroed_vec::<u8>(size)?;
        let destination = bytes.as_mut_ptr().expose_provenance() as u64;
        let stream = self.create_stream()?;
        // SAFETY: both ranges have `size` bytes, and `stream` is not used after it is destroyed.
        unsafe {
            let result = self
                .copy(
                    stream,
                    CopyDirection::DeviceToHost,
                    address,
                    destination,
                    size,
                )
                .and_then(|()| self.synchronize_stream(stream));
            result.and(self.destroy_stream(stream))?;
        }
        Ok(bytes)
    }
    /// The target of the code that the runtime selected for `probe`, the module of `hip/probe.hip`.
    unsafe fn get_arch(&self, probe: Handle) -> Result<Arch>;
    /// `None` if the device has no TMA.
    fn encode_tensor_map(&self, _: &TensorMapDescriptor) -> Result<Option<TensorMap>> {
        Ok(None)
    }
    /// `argument` points to the kernel's only parameter.
    unsafe fn launch(
        &self,
        stream: Handle,
        function: Handle,
        grid: Grid,
        argument: *const u8,
    ) -> Result<()>;
}
