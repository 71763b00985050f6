//! Loading modules and launching their kernels.

use std::ffi::{CStr, c_char, c_void};
use std::slice;
use std::sync::Arc;

use super::counts::launch_with_counts;
use super::entry_point::{OutParam, define_entry_points, write_output};
use super::error::*;
use super::runtime::Handle;
use crate::{Kernel, LaunchConfig, Module};

define_entry_points! {
    fn hipModuleLoadData(runtime, out: OutParam<Box<Module>>, image: *const u8) {
        // SAFETY: the caller guarantees that `image` is a complete code object or bundle, and only
        // the ranges that its headers describe are read.
        let read = |start, length| Some(unsafe { slice::from_raw_parts(image.add(start), length) });
        let module = Module::load(&runtime.device.gpu, &runtime.device.memory, read);
        let hip_error = match runtime.config.version.reports_invalid_image() {
            true => hipErrorInvalidImage,
            false => hipErrorNoBinaryForGpu,
        };
        write_output(out, Box::new(module.map_err(|error| hip_error.with_diagnostic(error))?))
    }

    fn hipModuleUnload(runtime, module: *mut Module) {
        if module.is_null() {
            return Err(hipErrorInvalidHandle);
        }
        runtime.lock_state().check_capture_mode("hipModuleUnload")?;
        runtime.wait_for_all_streams();
        // SAFETY: the caller guarantees that `module` is loaded, and does not use it or its kernels again.
        let module = unsafe { Box::from_raw(module) };
        Ok(runtime.device.memory.free(module.base_address)?)
    }

    fn hipModuleGetFunction(_, out: OutParam<*const Kernel>, module: Option<&Module>, name: *const c_char) {
        // SAFETY: the caller guarantees that `name` is NUL-terminated.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        write_output(out, module.ok_or(hipErrorInvalidHandle)?.find_kernel(&name).ok_or(hipErrorNotFound)?)
    }

    fn hipModuleGetGlobal(_, address: OutParam<u64>, size: OutParam<u64>, module: Option<&Module>, name: *const c_char) {
        // SAFETY: the caller guarantees that `name` is NUL-terminated.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let module = module.ok_or(hipErrorInvalidHandle)?;
        let (global_address, global_size) = module.find_global(&name).ok_or(hipErrorNotFound)?;
        write_output(address, global_address).and(write_output(size, global_size))
    }

    fn hipModuleLaunchKernel(
        runtime, kernel: Option<&'static Kernel>, grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32, dynamic_lds_bytes: u32, stream: Handle,
        parameters: *const *const u8, extra: *const c_void
    ) {
        let kernel = kernel.ok_or(hipErrorInvalidHandle)?;
        if !extra.is_null() || parameters.is_null() && kernel.argument_sizes().next().is_some() {
            return Err(hipErrorInvalidValue.with_diagnostic("arguments must be passed in kernelParams, and extra must be null"));
        }
        // SAFETY: the caller guarantees that `parameters[index]` points to the `size` bytes of
        // argument `index`.
        let read_argument = |(index, size)| unsafe { slice::from_raw_parts(*parameters.add(index), size) };
        let arguments: Vec<_> = kernel.argument_sizes().enumerate().map(read_argument).collect();
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let config = LaunchConfig { grid, block, dynamic_lds_bytes, collect_performance_counters: false };
        runtime.device.validate_launch(kernel, &config, &arguments)?;
        let arguments: Vec<_> = arguments.into_iter().map(<[u8]>::to_vec).collect();
        runtime.submit_operation(stream, Arc::new(move |device, counts_buffer| {
            let arguments: Vec<_> = arguments.iter().map(Vec::as_slice).collect();
            launch_with_counts(device, kernel, config, &arguments, counts_buffer)
        }))
    }
}
