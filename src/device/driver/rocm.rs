//! AMD GPUs, through the HIP runtime.
//!
//! `hip-sys` binds HIP 5.4. Only functions and values that are unchanged since then are used:
//! `hip/runtime_abi.c` checks each against the installed headers. The functions are resolved at run time.

use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;
use std::ptr::{null, null_mut};

use hip_sys::hiprt::{self as sys, hipDeviceAttribute_t, hipError_t};
use static_assertions::{assert_eq_size, const_assert_eq};

use super::dynamic::{Status, Symbol, call_dynamic, make_status_error};
use super::hip_library::{find_symbol, get_library};
use super::{
    CopyDirection, Destructor, Driver, Grid, Handle, MemoryInfo, make_invalidated_capture_error,
};
use crate::descriptor::AmdArch;
use crate::device::{Arch, Backend};
use crate::{Error, Result};

// The same values as in `hip/runtime_abi.c`.
const_assert_eq!(hipError_t::hipSuccess as u32, 0);
const_assert_eq!(hipError_t::hipErrorOutOfMemory as u32, 2);
const_assert_eq!(
    hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount as u32,
    63
);
const_assert_eq!(sys::hipStreamNonBlocking, 1);
const_assert_eq!(sys::hipEventDisableTiming, 2);
const_assert_eq!(
    sys::hipStreamCaptureStatus::hipStreamCaptureStatusNone as u32,
    0
);
const_assert_eq!(
    sys::hipStreamCaptureMode::hipStreamCaptureModeRelaxed as u32,
    2
);
const_assert_eq!(
    sys::hipStreamCaptureStatus::hipStreamCaptureStatusActive as u32,
    1
);
const_assert_eq!(
    sys::hipUserObjectFlags::hipUserObjectNoDestructorSync as u32,
    1
);
const_assert_eq!(hipError_t::hipErrorStreamCaptureIsolation as u32, 905);
const_assert_eq!(size_of::<sys::hipDeviceProp_t>(), 792);
const_assert_eq!(offset_of!(sys::hipDeviceProp_t, gcnArchName), 396);
assert_eq_size!(hipError_t, hipDeviceAttribute_t, sys::hipDevice_t, i32);
assert_eq_size!(sys::hipDeviceptr_t, u64, Handle);

const OUT_OF_MEMORY: Status = Status(hipError_t::hipErrorOutOfMemory as u32);
const STREAM_CAPTURE_ISOLATION: Status = Status(hipError_t::hipErrorStreamCaptureIsolation as u32);

/// HIP 6.0, as `hipRuntimeGetVersion` encodes it.
const MIN_VERSION: i32 = 60_000_000;
/// HIP 6.2, the first version whose executables retain their graph's user objects (`Graph::clone`).
const MIN_USER_OBJECT_VERSION: i32 = 60_200_000;

/// Calls a HIP function, and evaluates to its `Result<Status>`.
macro_rules! hip_status {
    ($call:ident($($argument:expr),*)) => {
        call_dynamic!("C", find_symbol, sys::$call($($argument),*)).inspect(clear_last_error)
    };
}

/// Calls a HIP function, and converts its status to a `Result` that names the function.
macro_rules! hip {
    ($call:ident($($argument:expr),*)) => {
        hip_status!($call($($argument),*)).and_then(|status| check_status(stringify!($call), status))
    };
}

/// Since ROCm 7.0 the thread keeps an error until `hipGetLastError`, which PyTorch calls after each of
/// its launches. It would then raise an error that hiptile has already handled or reported.
fn clear_last_error(status: &Status) {
    if *status != Status::SUCCESS {
        // SAFETY: the call has no arguments.
        let _ = unsafe { call_dynamic!("C", find_symbol, sys::hipGetLastError()) };
    }
}

#[inline]
fn check_status(call: &'static str, status: Status) -> Result<()> {
    type DescribeStatus = unsafe extern "C" fn(Status) -> *const c_char;

    if status == Status::SUCCESS {
        return Ok(());
    }
    // SAFETY: both functions have the signature `DescribeStatus`, and return a static string for any status.
    Err(unsafe {
        let describe = |symbol| std::mem::transmute::<Symbol, DescribeStatus>(symbol)(status);
        let texts = ["hipGetErrorName", "hipGetErrorString"];
        make_status_error(
            call,
            status,
            texts.map(|name| find_symbol(name).map_or(null(), describe)),
        )
    })
}

fn get_runtime_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: `version` is a valid output.
    unsafe { hip!(hipRuntimeGetVersion(&mut version))? };
    Ok(version)
}

fn format_version(version: i32) -> String {
    format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100)
}

fn run_in_relaxed_mode<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = sys::hipStreamCaptureMode::hipStreamCaptureModeRelaxed;
    // SAFETY: `mode` is a valid input and output.
    let mut exchange = || unsafe { hip!(hipThreadExchangeStreamCaptureMode(&mut mode)) };
    exchange()?;
    let result = calls();
    exchange().and(result)
}

/// A GPU, identified by HIP's ordinal.
pub struct Rocm {
    index: i32,
}

impl Rocm {
    pub fn count_devices() -> Result<usize> {
        const ADVICE: &str =
            "check that the amdgpu driver is loaded and that this user may open /dev/kfd";
        let make_error = |reason: String| Backend::Rocm.make_no_device_error(reason);
        get_library().map_err(|reason| make_error(reason.into()))?;
        let mut count = 0;
        // SAFETY: `count` is a valid output. The call initializes the runtime.
        unsafe { hip!(hipGetDeviceCount(&mut count)) }
            .map_err(|error| make_error(format!("{error}; {ADVICE}")))?;
        if count <= 0 {
            return Err(make_error(format!(
                "the HIP runtime reports no GPU; {ADVICE}"
            )));
        }
        let version = get_runtime_version().map_err(|error| make_error(error.to_string()))?;
        if version < MIN_VERSION {
            let version = format_version(version);
            return Err(make_error(format!(
                "the loaded runtime is {version}, but 6.0 or later is required"
            )));
        }
        Ok(count as usize)
    }

    pub fn open(index: usize) -> Result<Self> {
        Ok(Self {
            index: index as i32,
        })
    }

    /// Runs `calls` with this GPU current.
    fn with_device<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut previous = 0;
        // SAFETY: `previous` is a valid output.
        unsafe { hip!(hipGetDevice(&mut previous))? };
        if previous == self.index {
            return run_in_relaxed_mode(calls);
        }
        // SAFETY: the runtime validates `index`.
        let set_device = |index| unsafe { hip!(hipSetDevice(index)) };
        let result = set_device(self.index).and_then(|()| run_in_relaxed_mode(calls));
        set_device(previous).and(result)
    }
}

impl Driver for Rocm {
    fn get_name(&self) -> Result<String> {
        let (mut device, mut name) = (0, [0u8; 256]);
        // SAFETY: `device` is a valid output, and the runtime writes at most 255 bytes to `name`.
        unsafe {
            hip!(hipDeviceGet(&mut device, self.index))?;
            hip!(hipDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        Ok(CStr::from_bytes_until_nul(&name)
            .unwrap_or_default()
            .to_string_lossy()
            .into())
    }

    fn describe_target(&self) -> Result<String> {
        // SAFETY: all fields are integers. The unversioned symbol keeps HIP 5's layout of the struct.
        let properties = unsafe {
            let mut properties: sys::hipDeviceProp_t = std::mem::zeroed();
            hip!(hipGetDeviceProperties(&mut properties, self.index))?;
            properties
        };
        let arch_name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&properties.gcnArchName));
        let version = format_version(get_runtime_version()?);
        Ok(format!(
            "{}, {version}",
            arch_name.unwrap_or_default().to_string_lossy()
        ))
    }

    fn get_compute_unit_count(&self) -> Result<u32> {
        let (mut count, attribute) = (
            0,
            hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount,
        );
        // SAFETY: `count` is a valid output.
        unsafe { hip!(hipDeviceGetAttribute(&mut count, attribute, self.index))? };
        Ok(count as u32)
    }

    fn get_memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outputs are valid.
        self.with_device(|| unsafe { hip!(hipMemGetInfo(&mut free, &mut total)) })?;
        Ok(MemoryInfo { free, total })
    }

    fn synchronize_device(&self) -> Result<()> {
        // SAFETY: the call has no arguments.
        self.with_device(|| unsafe { hip!(hipDeviceSynchronize()) })
    }

    fn allocate(&self, bytes: usize) -> Result<Option<u64>> {
        let mut address = null_mut();
        // SAFETY: `address` is a valid output.
        self.with_device(
            || match unsafe { hip_status!(hipMalloc(&mut address, bytes))? } {
                OUT_OF_MEMORY => Ok(None),
                status => check_status("hipMalloc", status).map(|()| Some(address as u64)),
            },
        )
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller guarantees that `address` is an allocation that is no longer used.
        self.with_device(|| unsafe { hip!(hipFree(address as _)) })
    }

    unsafe fn copy(
        &self,
        stream: Handle,
        direction: CopyDirection,
        source: u64,
        destination: u64,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` is alive and that both ranges are valid.
        self.with_device(|| unsafe {
            match direction {
                CopyDirection::HostToDevice => {
                    hip!(hipMemcpyHtoDAsync(
                        destination as _,
                        source as _,
                        bytes,
                        stream as _
                    ))
                }
                CopyDirection::DeviceToHost => {
                    hip!(hipMemcpyDtoHAsync(
                        destination as _,
                        source as _,
                        bytes,
                        stream as _
                    ))
                }
                CopyDirection::DeviceToDevice => {
                    hip!(hipMemcpyDtoDAsync(
                        destination as _,
                        source as _,
                        bytes,
                        stream as _
                    ))
                }
            }
        })
    }

    unsafe fn fill(&self, stream: Handle, address: u64, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` is alive and that the range is valid.
        self.with_device(|| unsafe {
            hip!(hipMemsetD8Async(address as _, byte, bytes, stream as _))
        })
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = null_mut();
        // SAFETY: `stream` is a valid output.
        self.with_device(|| unsafe {
            hip!(hipStreamCreateWithFlags(
                &mut stream,
                sys::hipStreamNonBlocking
            ))
        })?;
        Ok(stream as Handle)
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` is alive and is not used again.
        self.with_device(|| unsafe { hip!(hipStreamDestroy(stream as _)) })
    }

    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` is alive.
        self.with_device(|| unsafe { hip!(hipStreamSynchronize(stream as _)) })
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let none = sys::hipStreamCaptureStatus::hipStreamCaptureStatusNone;
        let mut status = none;
        // SAFETY: the caller guarantees that `stream` is alive.
        self.with_device(|| unsafe { hip!(hipStreamIsCapturing(stream as _, &mut status)) })?;
        Ok(status != none)
    }

    unsafe fn get_capture_id_and_graph(&self, stream: Handle) -> Result<(u64, Handle)> {
        let mut status = sys::hipStreamCaptureStatus::hipStreamCaptureStatusNone;
        let (mut id, mut graph) = (0, null_mut());
        // SAFETY: the caller guarantees that `stream` is alive. The null outputs are optional.
        self.with_device(|| unsafe {
            hip!(hipStreamGetCaptureInfo_v2(
                stream as _,
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut()
            ))
        })?;
        if status != sys::hipStreamCaptureStatus::hipStreamCaptureStatusActive {
            return Err(make_invalidated_capture_error("hipStreamGetCaptureInfo_v2"));
        }
        Ok((id, graph as Handle))
    }

    unsafe fn attach_user_object(
        &self,
        graph: Handle,
        payload: *mut c_void,
        destructor: Destructor,
    ) -> Result<()> {
        let version = get_runtime_version()?;
        if version < MIN_USER_OBJECT_VERSION {
            let version = format_version(version);
            return Err(Error::Driver {
                call: "hipGraphRetainUserObject",
                message: format!("capturing this call needs HIP 6.2, but the runtime is {version}"),
            });
        }
        let mut object = null_mut();
        let flags = sys::hipUserObjectFlags::hipUserObjectNoDestructorSync as u32;
        // SAFETY: the caller guarantees that `graph` is alive. It retains its own reference to `object`.
        self.with_device(|| unsafe {
            hip!(hipUserObjectCreate(
                &mut object,
                payload,
                Some(destructor),
                1,
                flags
            ))?;
            let retain_result = hip!(hipGraphRetainUserObject(graph as _, object, 1, 0));
            retain_result.and(hip!(hipUserObjectRelease(object, 1)))
        })
    }

    fn create_event(&self, enable_timing: bool) -> Result<Handle> {
        let (mut event, flags) = (
            null_mut(),
            if enable_timing {
                0
            } else {
                sys::hipEventDisableTiming
            },
        );
        // SAFETY: `event` is a valid output.
        self.with_device(|| unsafe { hip!(hipEventCreateWithFlags(&mut event, flags)) })?;
        Ok(event as Handle)
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `event` is alive and is not used again.
        self.with_device(|| unsafe { hip!(hipEventDestroy(event as _)) })
    }

    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` and `event` are alive.
        self.with_device(|| unsafe { hip!(hipEventRecord(event as _, stream as _)) })
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` and `event` are alive.
        let wait = || unsafe { hip_status!(hipStreamWaitEvent(stream as _, event as _, 0)) };
        match self.with_device(wait)? {
            // The event's stream began a capture after it was recorded. The capture remains valid.
            STREAM_CAPTURE_ISOLATION => self.drain_streams(),
            status => check_status("hipStreamWaitEvent", status),
        }
    }

    unsafe fn synchronize_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `event` is alive.
        self.with_device(|| unsafe { hip!(hipEventSynchronize(event as _)) })
    }

    unsafe fn synchronize_detached_event(&self, _: Handle) -> Result<()> {
        // `hipEventSynchronize` dereferences the event's stream, and may invalidate its capture.
        self.drain_streams()
    }

    unsafe fn free_after_event(&self, _: Handle, address: u64) -> Result<()> {
        // SAFETY: only enqueued work uses `address`, and `hipFree` first waits for all streams.
        unsafe { self.free(address) }
    }

    unsafe fn get_elapsed_milliseconds(&self, start: Handle, end: Handle) -> Result<f32> {
        let mut milliseconds = 0.0;
        // SAFETY: the caller guarantees that `start` and `end` are alive.
        self.with_device(|| unsafe {
            hip!(hipEventElapsedTime(&mut milliseconds, start as _, end as _))
        })?;
        Ok(milliseconds)
    }

    unsafe fn load_module(&self, image: &'static [u8]) -> Result<Handle> {
        let mut module = null_mut();
        // SAFETY: the caller guarantees that `image` is an offload bundle.
        self.with_device(|| unsafe {
            hip!(hipModuleLoadData(&mut module, image.as_ptr().cast()))
        })?;
        Ok(module as Handle)
    }

    unsafe fn get_function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        let mut function = null_mut();
        // SAFETY: the caller guarantees that `module` is loaded.
        self.with_device(|| unsafe {
            hip!(hipModuleGetFunction(
                &mut function,
                module as _,
                name.as_ptr()
            ))
        })?;
        Ok(function as Handle)
    }

    unsafe fn get_global(&self, module: Handle, name: &CStr) -> Result<(u64, usize)> {
        let (mut address, mut bytes) = (null_mut(), 0);
        // SAFETY: the caller guarantees that `module` is loaded.
        self.with_device(|| unsafe {
            hip!(hipModuleGetGlobal(
                &mut address,
                &mut bytes,
                module as _,
                name.as_ptr()
            ))
        })?;
        Ok((address as u64, bytes))
    }

    unsafe fn get_arch(&self, probe: Handle) -> Result<Arch> {
        // SAFETY: the caller guarantees that `probe` is loaded.
        let name = unsafe { self.read_global(probe, c"hiptile_arch_name")? };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        // `__amdgcn_processor__` spells gfx11-generic with an underscore.
        let arch = name.to_string_lossy().replace('_', "-").parse::<AmdArch>();
        arch.map(Arch::Amd)
            .map_err(|error| Backend::Rocm.make_no_device_error(error.to_string()))
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        function: Handle,
        grid: Grid,
        argument: *const u8,
    ) -> Result<()> {
        let Grid {
            block_count: blocks,
            threads_per_block: threads,
            shared_bytes,
            ..
        } = grid;
        let mut parameters = [argument as *mut c_void];
        let (function, stream, parameters) = (function as _, stream as _, parameters.as_mut_ptr());
        // SAFETY: the caller guarantees that the handles are alive and that `argument` is the kernel's
        // parameter, which the runtime copies before it returns.
        self.with_device(|| unsafe {
            hip!(hipModuleLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                parameters,
                null_mut()
            ))
        })
    }
}
