//! The emulator's extensions to the HIP API: the device name, fixed-address allocation, counts and
//! error messages.

#[allow(dead_code, reason = "only `compile_bundle_for` is used")]
mod common;

use std::ffi::{CStr, c_char};
use std::ptr::null;

unsafe extern "C" {
    fn hipDeviceGetName(name: *mut c_char, length: i32, device: i32) -> i32;
    fn hipMalloc(address: &mut u64, bytes: usize) -> i32;
    fn hipMemsetD8Async(address: u64, byte: u8, bytes: usize, stream: usize) -> i32;
    fn hipModuleLoadData(module: &mut usize, image: *const u8) -> i32;
    fn hipModuleGetFunction(function: &mut usize, module: usize, name: *const c_char) -> i32;
    #[rustfmt::skip]
    fn hipModuleLaunchKernel(
        function: usize,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        lds_bytes: u32,
        stream: usize,
        parameters: *const &u64,
        extra: *const u8,
    ) -> i32;
    fn hipStreamSynchronize(stream: usize) -> i32;
    fn hipGetErrorString(status: i32) -> *const c_char;
    fn hiptileEmulatorPlaceNext(address: u64);
    fn hiptileEmulatorStartCounts();
    fn hiptileEmulatorTakeCounts() -> *const c_char;
}

#[test]
fn c_api_provides_fixed_addresses_counts_and_error_messages() {
    const FIXED_ADDRESS: u64 = (5 << 32) - 256;
    let image = common::compile_bundle_for("behaviour", &["gfx950"]);
    // SAFETY: no other thread accesses the environment, since this is the only test in the process,
    // and each call satisfies its contract in `hip_runtime_api.h`.
    unsafe {
        std::env::set_var("HIPTILE_EMULATOR_ARCH", "gfx950");
        std::env::remove_var("HIPTILE_EMULATOR_EXECUTION");
        let to_string_slice = |pointer| CStr::from_ptr(pointer).to_str().unwrap();
        let mut name = [0; 64];
        assert_eq!(hipDeviceGetName(name.as_mut_ptr(), 64, 0), 0);
        assert_eq!(to_string_slice(name.as_ptr()), "emulated gfx950");

        let (mut address, mut module, mut kernel) = (0, 0, 0);
        hiptileEmulatorPlaceNext(FIXED_ADDRESS);
        assert_eq!(hipMalloc(&mut address, 512), 0);
        assert_eq!(address, FIXED_ADDRESS);
        assert_eq!(hipMemsetD8Async(address, 1, 512, 0), 0);
        assert_eq!(hipModuleLoadData(&mut module, image.as_ptr()), 0);
        assert_eq!(
            hipModuleGetFunction(&mut kernel, module, c"buffer_load".as_ptr()),
            0
        );
        let launch_kernel = |thread_count| {
            let parameters = [&address, &40];
            hipModuleLaunchKernel(
                kernel,
                1,
                1,
                1,
                thread_count,
                1,
                1,
                0,
                0,
                parameters.as_ptr(),
                null(),
            )
        };

        hiptileEmulatorStartCounts();
        assert_eq!(launch_kernel(16), 0);
        let counts: serde_json::Value = to_string_slice(hiptileEmulatorTakeCounts())
            .parse()
            .unwrap();
        assert_eq!(counts["kernel"], "buffer_load");
        assert_eq!(counts["total"]["bytes_loaded"], 40);
        assert_eq!(counts["total"]["bytes_stored"], 256);

        assert_eq!(
            launch_kernel(1025),
            9,
            "the configuration is validated by the call"
        );
        assert_eq!(launch_kernel(17), 0, "the kernel has not run yet");
        let message = to_string_slice(hipGetErrorString(hipStreamSynchronize(0)));
        assert_eq!(hipStreamSynchronize(0), 0, "an error is returned once");
        assert!(
            message.starts_with("[bounds] 16 bytes at 0x500000100"),
            "{message}"
        );
        assert!(
            message.contains("`global_store_dwordx4") && message.ends_with("lane 16"),
            "{message}"
        );
    }
}
