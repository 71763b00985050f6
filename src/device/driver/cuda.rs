//! NVIDIA GPUs, through the driver API.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{
    self, CUdevice_attribute as DeviceAttribute, CUfunction_attribute as FunctionAttribute,
    CUresult,
};

use super::dynamic::{Status, Symbol, call_dynamic, make_status_error};
use super::{
    CopyDirection, Destructor, Driver, Grid, Handle, MemoryInfo, TensorMap, TensorMapDescriptor,
    make_invalidated_capture_error,
};
use crate::Result;
use crate::device::{Arch, Backend};

const OUT_OF_MEMORY: Status = Status(CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32);

/// CUDA 12.8, which added `cuEventElapsedTime_v2`, as `cuDriverGetVersion` encodes it.
const MIN_VERSION: i32 = 12_080;
const HOPPER_COMPUTE_CAPABILITY: (i32, i32) = (9, 0);

/// Calls a driver function, and evaluates to its `Result<Status>`. `cudarc`'s own wrappers panic if the
/// driver lacks the function.
macro_rules! cu_status {
    ($call:ident($($argument:expr),*)) => {
        call_dynamic!("Rust", find_symbol, sys::$call($($argument),*))
    };
}

/// Calls a driver function, and converts its status to a `Result` that names the function.
macro_rules! cu {
    ($call:ident($($argument:expr),*)) => {
        cu_status!($call($($argument),*)).and_then(|status| check_status(stringify!($call), status))
    };
}

/// Panics unless `is_culib_present`, which `count_devices` checks first.
fn find_symbol(name: &str) -> Option<Symbol> {
    // SAFETY: `name` is a function, and a `Symbol` is cast to its signature before a call.
    unsafe { sys::culib().get::<Symbol>(name.as_bytes()) }
        .ok()
        .map(|symbol| *symbol)
}

#[inline]
fn check_status(call: &'static str, status: Status) -> Result<()> {
    type DescribeStatus = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;

    if status == Status::SUCCESS {
        return Ok(());
    }
    let texts = ["cuGetErrorName", "cuGetErrorString"].map(|name| {
        let mut text = null();
        if let Some(symbol) = find_symbol(name) {
            // SAFETY: both functions have the signature `DescribeStatus`, and `text` is a valid output.
            unsafe { std::mem::transmute::<Symbol, DescribeStatus>(symbol)(status, &mut text) };
        }
        text
    });
    // SAFETY: the driver returns a static string, or null for an unknown status.
    Err(unsafe { make_status_error(call, status, texts) })
}

fn get_driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: `version` is a valid output.
    unsafe { cu!(cuDriverGetVersion(&mut version))? };
    Ok(version)
}

fn format_version(version: i32) -> String {
    format!("CUDA {}.{}", version / 1000, version % 1000 / 10)
}

fn run_in_relaxed_mode<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is a valid input and output.
    let mut exchange = || unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    exchange()?;
    let result = calls();
    exchange().and(result)
}

/// A GPU and its primary context, which the CUDA runtime and the frameworks also use.
pub struct Cuda {
    device: sys::CUdevice,
    /// 0 until it is retained.
    context: Handle,
}

impl Cuda {
    pub fn count_devices() -> Result<usize> {
        const ADVICE: &str = "check that nvidia-smi lists a GPU";
        let make_error = |reason: String| Backend::Cuda.make_no_device_error(reason);
        // SAFETY: the library's initializers have no preconditions.
        if !unsafe { sys::is_culib_present() } {
            return Err(make_error(
                "libcuda.so.1 was not found; install NVIDIA's driver".into(),
            ));
        }
        let add_advice = |error| make_error(format!("{error}; {ADVICE}"));
        let version = get_driver_version().map_err(add_advice)?;
        if version < MIN_VERSION {
            let version = format_version(version);
            return Err(make_error(format!(
                "the driver supports {version}, but 12.8 or later is required; update NVIDIA's driver"
            )));
        }
        let mut count = 0;
        // SAFETY: `count` is a valid output.
        unsafe { cu!(cuInit(0)).and_then(|()| cu!(cuDeviceGetCount(&mut count))) }
            .map_err(add_advice)?;
        if count <= 0 {
            return Err(make_error(
                "the driver reports no GPU; check CUDA_VISIBLE_DEVICES".into(),
            ));
        }
        Ok(count as usize)
    }

    /// Must follow a successful `count_devices`.
    pub fn open(index: usize) -> Result<Self> {
        let mut cuda = Self {
            device: 0,
            context: 0,
        };
        // SAFETY: the driver is initialized, and `cuda.device` is a valid output.
        unsafe { cu!(cuDeviceGet(&mut cuda.device, index as i32))? };
        // This comes first, because creating a context takes time and device memory.
        if cuda.get_compute_capability()? != HOPPER_COMPUTE_CAPABILITY {
            let (name, target) = (cuda.get_name()?, cuda.describe_target()?);
            return Err(Backend::Cuda.make_no_device_error(format!(
                "{name} ({target}) cannot run kernels built for {}",
                Arch::Sm90a
            )));
        }
        let mut context = null_mut();
        // SAFETY: `context` is a valid output.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, cuda.device))? };
        cuda.context = context as Handle;
        Ok(cuda)
    }

    fn get_compute_capability(&self) -> Result<(i32, i32)> {
        Ok((
            self.get_attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            self.get_attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ))
    }

    /// Runs `calls` with this GPU's context current.
    fn with_context<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current_context = null_mut();
        // SAFETY: `current_context` is a valid output.
        unsafe { cu!(cuCtxGetCurrent(&mut current_context))? };
        if current_context as Handle == self.context {
            return run_in_relaxed_mode(calls);
        }
        // SAFETY: `self` retains the context.
        unsafe { cu!(cuCtxPushCurrent_v2(self.context as _))? };
        let result = run_in_relaxed_mode(calls);
        // SAFETY: this pops the context that was pushed above.
        let pop_result = unsafe { cu!(cuCtxPopCurrent_v2(&mut null_mut())) };
        result.and_then(|value| pop_result.map(|()| value))
    }

    fn get_attribute(&self, attribute: DeviceAttribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: `value` is a valid output.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.device))? };
        Ok(value)
    }
}

/// Only a GPU that fails to open is dropped.
impl Drop for Cuda {
    fn drop(&mut self) {
        if self.context != 0 {
            // SAFETY: `open` retained the context, and it is not used again.
            let _ = unsafe { cu!(cuDevicePrimaryCtxRelease_v2(self.device)) };
        }
    }
}

impl Driver for Cuda {
    fn get_name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most 255 bytes to `name`.
        unsafe { cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device))? };
        Ok(CStr::from_bytes_until_nul(&name)
            .unwrap_or_default()
            .to_string_lossy()
            .into())
    }

    fn describe_target(&self) -> Result<String> {
        let (major, minor) = self.get_compute_capability()?;
        let version = format_version(get_driver_version()?);
        Ok(format!("sm_{major}{minor}, driver for {version}"))
    }

    fn get_compute_unit_count(&self) -> Result<u32> {
        Ok(self.get_attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32)
    }

    fn get_memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outputs are valid.
        self.with_context(|| unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok(MemoryInfo { free, total })
    }

    fn synchronize_device(&self) -> Result<()> {
        // SAFETY: the call has no arguments.
        self.with_context(|| unsafe { cu!(cuCtxSynchronize()) })
    }

    fn allocate(&self, bytes: usize) -> Result<Option<u64>> {
        let mut address = 0;
        // SAFETY: `address` is a valid output.
        self.with_context(
            || match unsafe { cu_status!(cuMemAlloc_v2(&mut address, bytes))? } {
                OUT_OF_MEMORY => Ok(None),
                status => check_status("cuMemAlloc", status).map(|()| Some(address)),
            },
        )
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller guarantees that `address` is an allocation that is no longer used.
        self.with_context(|| unsafe { cu!(cuMemFree_v2(address)) })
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
        self.with_context(|| unsafe {
            match direction {
                CopyDirection::HostToDevice => cu!(cuMemcpyHtoDAsync_v2(
                    destination,
                    source as _,
                    bytes,
                    stream as _
                )),
                CopyDirection::DeviceToHost => cu!(cuMemcpyDtoHAsync_v2(
                    destination as _,
                    source,
                    bytes,
                    stream as _
                )),
                CopyDirection::DeviceToDevice => cu!(cuMemcpyDtoDAsync_v2(
                    destination,
                    source,
                    bytes,
                    stream as _
                )),
            }
        })
    }

    unsafe fn fill(&self, stream: Handle, address: u64, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` is alive and that the range is valid.
        self.with_context(|| unsafe { cu!(cuMemsetD8Async(address, byte, bytes, stream as _)) })
    }

    fn create_stream(&self) -> Result<Handle> {
        let (mut stream, flags) = (
            null_mut(),
            sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
        );
        // SAFETY: `stream` is a valid output.
        self.with_context(|| unsafe { cu!(cuStreamCreate(&mut stream, flags)) })?;
        Ok(stream as Handle)
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` is alive and is not used again.
        self.with_context(|| unsafe { cu!(cuStreamDestroy_v2(stream as _)) })
    }

    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` is alive.
        self.with_context(|| unsafe { cu!(cuStreamSynchronize(stream as _)) })
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the caller guarantees that `stream` is alive.
        self.with_context(|| unsafe { cu!(cuStreamIsCapturing(stream as _, &mut status)) })?;
        Ok(status != none)
    }

    unsafe fn get_capture_id_and_graph(&self, stream: Handle) -> Result<(u64, Handle)> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut id, mut graph) = (0, null_mut());
        // SAFETY: the caller guarantees that `stream` is alive. The null outputs are optional.
        self.with_context(|| unsafe {
            cu!(cuStreamGetCaptureInfo_v3(
                stream as _,
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut(),
                null_mut()
            ))
        })?;
        if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
            return Err(make_invalidated_capture_error("cuStreamGetCaptureInfo"));
        }
        Ok((id, graph as Handle))
    }

    unsafe fn attach_user_object(
        &self,
        graph: Handle,
        payload: *mut c_void,
        destructor: Destructor,
    ) -> Result<()> {
        let mut object = null_mut();
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: the caller guarantees that `graph` is alive. It retains its own reference to `object`.
        self.with_context(|| unsafe {
            cu!(cuUserObjectCreate(
                &mut object,
                payload,
                Some(destructor),
                1,
                flags
            ))?;
            let retain_result = cu!(cuGraphRetainUserObject(graph as _, object, 1, 0));
            retain_result.and(cu!(cuUserObjectRelease(object, 1)))
        })
    }

    fn create_event(&self, enable_timing: bool) -> Result<Handle> {
        let (mut event, disable_timing) = (
            null_mut(),
            sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32,
        );
        // SAFETY: `event` is a valid output.
        self.with_context(|| unsafe {
            cu!(cuEventCreate(
                &mut event,
                if enable_timing { 0 } else { disable_timing }
            ))
        })?;
        Ok(event as Handle)
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `event` is alive and is not used again.
        self.with_context(|| unsafe { cu!(cuEventDestroy_v2(event as _)) })
    }

    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` and `event` are alive.
        self.with_context(|| unsafe { cu!(cuEventRecord(event as _, stream as _)) })
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `stream` and `event` are alive.
        self.with_context(|| unsafe { cu!(cuStreamWaitEvent(stream as _, event as _, 0)) })
    }

    unsafe fn synchronize_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller guarantees that `event` is alive.
        self.with_context(|| unsafe { cu!(cuEventSynchronize(event as _)) })
    }

    unsafe fn get_elapsed_milliseconds(&self, start: Handle, end: Handle) -> Result<f32> {
        let mut milliseconds = 0.0;
        // SAFETY: the caller guarantees that `start` and `end` are alive.
        self.with_context(|| unsafe {
            cu!(cuEventElapsedTime_v2(
                &mut milliseconds,
                start as _,
                end as _
            ))
        })?;
        Ok(milliseconds)
    }

    unsafe fn load_module(&self, image: &'static [u8]) -> Result<Handle> {
        let mut module = null_mut();
        // SAFETY: the caller guarantees that `image` is a cubin.
        self.with_context(|| unsafe { cu!(cuModuleLoadData(&mut module, image.as_ptr().cast())) })?;
        Ok(module as Handle)
    }

    unsafe fn get_function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        let max_shared_bytes = self.get_attribute(
            DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        )?;
        let (mut function, mut static_shared_bytes) = (null_mut(), 0);
        // SAFETY: the caller guarantees that `module` is loaded.
        self.with_context(|| unsafe {
            cu!(cuModuleGetFunction(
                &mut function,
                module as _,
                name.as_ptr()
            ))?;
            cu!(cuFuncGetAttribute(
                &mut static_shared_bytes,
                FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                function
            ))?;
            let dynamic = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cu!(cuFuncSetAttribute(
                function,
                dynamic,
                max_shared_bytes - static_shared_bytes
            ))
        })?;
        Ok(function as Handle)
    }

    unsafe fn get_global(&self, module: Handle, name: &CStr) -> Result<(u64, usize)> {
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: the caller guarantees that `module` is loaded.
        self.with_context(|| unsafe {
            cu!(cuModuleGetGlobal_v2(
                &mut address,
                &mut bytes,
                module as _,
                name.as_ptr()
            ))
        })?;
        Ok((address, bytes))
    }

    unsafe fn get_arch(&self, _: Handle) -> Result<Arch> {
        // A cubin has one target.
        Ok(Arch::Sm90a)
    }

    fn encode_tensor_map(&self, descriptor: &TensorMapDescriptor) -> Result<Option<TensorMap>> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the arrays have the lengths that rank 4 requires, and the tensor is not accessed.
        self.with_context(|| unsafe {
            cu!(cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                descriptor.base_address as _,
                descriptor.lengths.map(u64::from).as_ptr(),
                descriptor.byte_strides.map(i64::cast_unsigned).as_ptr(),
                [64, descriptor.box_row_count, 1, 1].as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
            ))
        })?;
        Ok(Some(map.opaque))
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        function: Handle,
        grid: Grid,
        argument: *const u8,
    ) -> Result<()> {
        let mut dependent_launch = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue {
                programmaticStreamSerializationAllowed: 1,
            },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.block_count,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads_per_block,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: stream as _,
            attrs: &mut dependent_launch,
            numAttrs: grid.programmatic_dependent_launch.into(),
        };
        let mut parameters = [argument as *mut c_void];
        // SAFETY: the caller guarantees that the handles are alive and that `argument` is the kernel's
        // parameter, which the driver copies before it returns.
        self.with_context(|| unsafe {
            cu!(cuLaunchKernelEx(
                &config,
                function as _,
                parameters.as_mut_ptr(),
                null_mut()
            ))
        })
    }
}
