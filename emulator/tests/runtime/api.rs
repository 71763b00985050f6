//! The C functions under test, and wrappers that assert success.

use std::ffi::{CStr, c_char};

// Links the library that defines the functions.
use hiptile_emulator as _;

/// A stream, event, graph, user object or address.
pub type Handle = usize;

pub const NULL_STREAM: Handle = 0;
pub const GLOBAL: i32 = 0;
pub const THREAD_LOCAL: i32 = 1;
pub const RELAXED: i32 = 2;

pub const OUT_OF_MEMORY: i32 = 2;
pub const NO_DEVICE: i32 = 100;
pub const INVALID_HANDLE: i32 = 400;
pub const NOT_READY: i32 = 600;
pub const CONTEXT_IS_DESTROYED: i32 = 709;
pub const LAUNCH_FAILURE: i32 = 719;
pub const CAPTURE_UNSUPPORTED: i32 = 900;
pub const CAPTURE_INVALIDATED: i32 = 901;
pub const CAPTURE_UNMATCHED: i32 = 903;
pub const CAPTURE_UNJOINED: i32 = 904;
pub const CAPTURE_ISOLATION: i32 = 905;
pub const CAPTURE_IMPLICIT: i32 = 906;
pub const CAPTURED_EVENT: i32 = 907;
pub const CAPTURE_WRONG_THREAD: i32 = 908;

// The emulator validates stream and event handles and device addresses, so the functions that take
// only those are safe.
unsafe extern "C" {
    pub safe fn hipGetLastError() -> i32;
    pub safe fn hipPeekAtLastError() -> i32;
    safe fn hipGetErrorString(code: i32) -> *const c_char;
    pub safe fn hipRuntimeGetVersion(version: &mut i32) -> i32;
    pub safe fn hipDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32) -> i32;
    pub safe fn hipGetDeviceProperties(properties: &mut [u8; 792], device: i32) -> i32;
    pub safe fn hipDeviceSynchronize() -> i32;
    pub safe fn hipMalloc(address: &mut Handle, size: usize) -> i32;
    pub safe fn hipFree(address: Handle) -> i32;
    safe fn hipHostMalloc(address: &mut Handle, size: usize, flags: u32) -> i32;
    pub fn hipHostFree(address: *mut u8) -> i32;
    pub safe fn hipMemsetD8Async(address: Handle, byte: u8, length: usize, stream: Handle) -> i32;
    pub safe fn hipMemcpyDtoDAsync(
        destination: Handle,
        source: Handle,
        length: usize,
        stream: Handle,
    ) -> i32;
    pub fn hipMemcpyHtoDAsync(
        destination: Handle,
        source: *const u8,
        length: usize,
        stream: Handle,
    ) -> i32;
    pub fn hipMemcpyDtoHAsync(
        destination: *mut u8,
        source: Handle,
        length: usize,
        stream: Handle,
    ) -> i32;
    pub fn hipModuleLoadData(module: &mut Handle, image: *const u8) -> i32;
    safe fn hipStreamCreate(stream: &mut Handle) -> i32;
    safe fn hipStreamCreateWithFlags(stream: &mut Handle, flags: u32) -> i32;
    pub safe fn hipStreamDestroy(stream: Handle) -> i32;
    pub safe fn hipStreamSynchronize(stream: Handle) -> i32;
    pub safe fn hipStreamQuery(stream: Handle) -> i32;
    pub safe fn hipStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> i32;
    safe fn hipEventCreate(event: &mut Handle) -> i32;
    pub safe fn hipEventDestroy(event: Handle) -> i32;
    safe fn hipEventRecord(event: Handle, stream: Handle) -> i32;
    pub safe fn hipEventSynchronize(event: Handle) -> i32;
    pub safe fn hipEventQuery(event: Handle) -> i32;
    pub safe fn hipEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) -> i32;
    pub safe fn hipThreadExchangeStreamCaptureMode(mode: &mut i32) -> i32;
    pub safe fn hipStreamBeginCapture(stream: Handle, mode: i32) -> i32;
    pub safe fn hipStreamEndCapture(stream: Handle, graph: &mut Handle) -> i32;
    pub safe fn hipStreamIsCapturing(stream: Handle, status: &mut i32) -> i32;
    fn hipGraphInstantiate(
        executable: &mut Handle,
        graph: Handle,
        node: usize,
        log: usize,
        log_size: usize,
    ) -> i32;
    fn hipGraphDestroy(graph: Handle) -> i32;
    fn hipGraphExecDestroy(executable: Handle) -> i32;
    fn hipGraphLaunch(executable: Handle, stream: Handle) -> i32;
    pub safe fn hipUserObjectCreate(
        object: &mut Handle,
        payload: usize,
        destructor: extern "C" fn(usize),
        reference_count: u32,
        flags: u32,
    ) -> i32;
    pub fn hipGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) -> i32;
    pub fn hiptileEmulatorFailNext(function: *const c_char, code: i32);
}

pub fn get_error_string(code: i32) -> &'static str {
    // SAFETY: the function returns a static C string for any code.
    unsafe { CStr::from_ptr(hipGetErrorString(code)) }
        .to_str()
        .unwrap()
}

/// Returns the handle that `create` writes.
#[track_caller]
pub fn create_handle(create: impl FnOnce(&mut Handle) -> i32) -> Handle {
    let mut handle = 0;
    assert_eq!(create(&mut handle), 0);
    handle
}

/// Creates a non-blocking stream.
pub fn create_stream() -> Handle {
    create_handle(|stream| hipStreamCreateWithFlags(stream, 1))
}

pub fn create_blocking_stream() -> Handle {
    create_handle(|stream| hipStreamCreate(stream))
}

pub fn record_new_event(stream: Handle) -> Handle {
    let event = create_handle(|event| hipEventCreate(event));
    assert_eq!(hipEventRecord(event, stream), 0);
    event
}

/// Allocates one byte of device memory, and sets it to 0.
pub fn allocate_byte() -> Handle {
    let address = create_handle(|address| hipMalloc(address, 1));
    write_byte(address, 0, NULL_STREAM);
    assert_eq!(hipStreamSynchronize(NULL_STREAM), 0);
    address
}

pub fn allocate_pinned_byte() -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(create_handle(|address| hipHostMalloc(address, 1, 0)))
}

pub fn write_byte(address: Handle, value: u8, stream: Handle) {
    assert_eq!(hipMemsetD8Async(address, value, 1, stream), 0);
}

/// Returns the byte at `address` after the commands of `stream`.
pub fn read_byte(address: Handle, stream: Handle) -> u8 {
    let mut value = 0xAA;
    // SAFETY: `value` is pageable, so it is written before the call returns.
    let status = unsafe { hipMemcpyDtoHAsync(&mut value, address, 1, stream) };
    assert_eq!(status, 0);
    value
}

/// A `hipGraphExec_t`.
pub struct Executable(Handle);

impl Executable {
    /// Ends the capture of `stream`, passes its graph to `modify`, instantiates it and destroys it.
    pub fn from_capture(stream: Handle, modify: impl FnOnce(Handle)) -> Self {
        let graph = create_handle(|graph| hipStreamEndCapture(stream, graph));
        modify(graph);
        // SAFETY: `graph` is live until it is destroyed here.
        unsafe {
            let executable =
                create_handle(|executable| hipGraphInstantiate(executable, graph, 0, 0, 0));
            assert_eq!(hipGraphDestroy(graph), 0);
            Self(executable)
        }
    }

    pub fn launch(&self, stream: Handle) {
        // SAFETY: the executable is live.
        assert_eq!(unsafe { hipGraphLaunch(self.0, stream) }, 0);
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: the executable is live, and is not used again.
        unsafe { hipGraphExecDestroy(self.0) };
    }
}
