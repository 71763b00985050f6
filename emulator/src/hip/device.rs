//! The version, the device's properties, and device synchronization.

use std::ffi::c_int;

use super::entry_point::{OutParam, define_entry_points, write_output};
use super::error::*;
use super::runtime::Runtime;
use crate::Memory;

/// `hipDeviceAttributeMultiprocessorCount`.
const ATTRIBUTE_COMPUTE_UNITS: c_int = 63;
/// `hipDeviceAttributeWarpSize`.
const ATTRIBUTE_WAVE_SIZE: c_int = 87;

/// The byte offsets of `totalGlobalMem`, `warpSize`, `multiProcessorCount` and `gcnArchName` in the two
/// versions of `hipDeviceProp_t`. `name` is at offset 0.
const PROPERTY_OFFSETS_R0000: [usize; 4] = [256, 276, 336, 396];
const PROPERTY_OFFSETS_R0600: [usize; 4] = [288, 308, 388, 1160];

fn check_device_ordinal(ordinal: c_int) -> HipResult {
    if ordinal == 0 {
        Ok(())
    } else {
        Err(hipErrorInvalidDevice)
    }
}

fn get_device_name(runtime: &Runtime) -> Vec<u8> {
    format!("emulated {}", runtime.device.gpu.product_name).into_bytes()
}

/// Writes the fields at `offsets`, and zeroes the others.
fn write_properties<const SIZE: usize>(
    runtime: &Runtime,
    out: OutParam<[u8; SIZE]>,
    ordinal: c_int,
    offsets: [usize; 4],
) -> HipResult {
    check_device_ordinal(ordinal)?;
    let gpu = &runtime.device.gpu;
    let target_features = if gpu.arch.is_cdna() {
        ":sramecc+:xnack-"
    } else {
        ""
    };
    let target_id = format!("{}{target_features}", gpu.name);
    let fields: [&[u8]; 5] = [
        &get_device_name(runtime),
        &Memory::CAPACITY.to_ne_bytes(),
        &gpu.arch.wave_size().to_ne_bytes(),
        &runtime.config.compute_unit_count.to_ne_bytes(),
        target_id.as_bytes(),
    ];
    let mut properties = [0; SIZE];
    for (offset, field) in [0].into_iter().chain(offsets).zip(fields) {
        properties[offset..][..field.len()].copy_from_slice(field);
    }
    write_output(out, properties)
}

define_entry_points! {
    fn hipInit(_, flags: u32) { if flags == 0 { Ok(()) } else { Err(hipErrorInvalidValue) } }
    fn hipRuntimeGetVersion(runtime, out: OutParam<c_int>) { write_output(out, runtime.config.version.to_integer()) }
    fn hipDriverGetVersion(runtime, out: OutParam<c_int>) { write_output(out, runtime.config.version.to_integer()) }
    fn hipGetDeviceCount(_, count: OutParam<c_int>) { write_output(count, 1) }
    fn hipGetDevice(_, ordinal: OutParam<c_int>) { write_output(ordinal, 0) }
    fn hipSetDevice(_, ordinal: c_int) { check_device_ordinal(ordinal) }
    fn hipDeviceGet(_, out: OutParam<c_int>, ordinal: c_int) { check_device_ordinal(ordinal).and(write_output(out, 0)) }

    // hip_device_runtime.cpp.
    fn hipDeviceSynchronize(runtime) {
        runtime.lock_state().check_no_stream_is_capturing("hipDeviceSynchronize")?;
        runtime.wait_for_all_streams();
        let error = runtime.lock_state().streams.values().find_map(|stream| stream.error.lock().unwrap().take());
        error.map_or(Ok(()), Err)
    }

    fn hipDeviceGetName(runtime, out: *mut u8, capacity: c_int, ordinal: c_int) {
        check_device_ordinal(ordinal)?;
        let mut name = get_device_name(runtime);
        name.truncate(usize::try_from(capacity - 1).map_err(|_| hipErrorInvalidValue)?);
        name.push(0);
        // SAFETY: the caller guarantees that `out` is writable for `capacity` bytes.
        unsafe { out.copy_from(name.as_ptr(), name.len()) };
        Ok(())
    }

    fn hipDeviceGetAttribute(runtime, out: OutParam<c_int>, attribute: c_int, ordinal: c_int) {
        check_device_ordinal(ordinal)?;
        match attribute {
            ATTRIBUTE_COMPUTE_UNITS => write_output(out, runtime.config.compute_unit_count),
            ATTRIBUTE_WAVE_SIZE => write_output(out, runtime.device.gpu.arch.lane_count() as c_int),
            _ => Err(hipErrorInvalidValue.with_diagnostic(format!("attribute {attribute} is not emulated"))),
        }
    }

    // The unversioned symbol has the layout of ROCm 5 (hip_device.cpp).
    fn hipGetDeviceProperties(runtime, out: OutParam<[u8; 792]>, ordinal: c_int) {
        write_properties(runtime, out, ordinal, PROPERTY_OFFSETS_R0000)
    }

    fn hipGetDevicePropertiesR0000(runtime, out: OutParam<[u8; 792]>, ordinal: c_int) {
        write_properties(runtime, out, ordinal, PROPERTY_OFFSETS_R0000)
    }

    fn hipGetDevicePropertiesR0600(runtime, out: OutParam<[u8; 1472]>, ordinal: c_int) {
        write_properties(runtime, out, ordinal, PROPERTY_OFFSETS_R0600)
    }
}
