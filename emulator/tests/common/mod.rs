//! Compiles the kernels in `tests/kernels` and runs them.

use std::path::Path;
use std::process::Command;

use hiptile_emulator::{Device, EmulatorError, LaunchConfig, LaunchReport, Module};

/// One GPU for each instruction set.
const TARGETS: [&str; 5] = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"];

/// Compiles `tests/kernels/{name}.hip` with `flags`, and returns the path of the output file.
pub fn run_clang(name: &str, flags: &[&str]) -> tempfile::TempPath {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/kernels/{name}.hip"));
    let output = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let mut clang = Command::new("clang-22");
    clang.args([
        "-std=c++20",
        "-O3",
        "-Wall",
        "-Werror",
        "-fwrapv",
        "-ffp-contract=off",
    ]);
    clang.args(flags).arg(source).arg("-o").arg(&output);
    assert!(clang.status().expect("clang-22 is installed").success());
    output
}

/// Compiles `tests/kernels/{name}.hip` to an offload bundle for all targets.
pub fn compile_bundle(name: &str) -> Vec<u8> {
    compile_bundle_for(name, &TARGETS)
}

/// Compiles `tests/kernels/{name}.hip` to an offload bundle for `targets`, in that order.
pub fn compile_bundle_for(name: &str, targets: &[&str]) -> Vec<u8> {
    let archs = format!("--offload-arch={}", targets.join(","));
    // With this option, LLVM combines a wave's atomics with a scan that uses DPP and permlane.
    let dpp_scan_option = "-amdgpu-atomic-optimizer-strategy=DPP";
    let flags = [
        "-xhip",
        "--cuda-device-only",
        "-nogpulib",
        "-nogpuinc",
        &archs,
        "-mllvm",
        dpp_scan_option,
    ];
    std::fs::read(run_clang(name, &flags)).unwrap()
}

/// A device and a loaded module, whose kernels have the signature `(u32* data, u32 option)`.
pub struct Fixture {
    pub device: Device,
    pub module: Module,
}

impl Fixture {
    /// Creates one fixture per target.
    pub fn for_all_targets(bundle: &[u8]) -> impl Iterator<Item = Self> {
        TARGETS.into_iter().map(|gpu| {
            println!("on {gpu}");
            Self::new(gpu, bundle).unwrap()
        })
    }

    /// Loads `image` on the GPU with the processor name `gpu`.
    pub fn new(gpu: &str, image: &[u8]) -> Result<Self, Box<EmulatorError>> {
        let device = Device::new(gpu.parse().unwrap());
        let module = device.load_module(image)?;
        Ok(Self { device, module })
    }

    pub fn launch(
        &self,
        name: &str,
        config: LaunchConfig,
        address: u64,
        kernel_argument: u32,
    ) -> Result<Option<LaunchReport>, Box<EmulatorError>> {
        let kernel = self.module.find_kernel(name).expect("the kernel exists");
        self.device.launch(
            kernel,
            &config,
            &[&address.to_le_bytes(), &kernel_argument.to_le_bytes()],
        )
    }

    /// Uploads `data`, runs the kernel `name` on it, and copies the result back to `data`.
    pub fn run(
        &self,
        name: &str,
        config: LaunchConfig,
        data: &mut [u32],
        kernel_argument: u32,
    ) -> Result<Option<LaunchReport>, Box<EmulatorError>> {
        let memory = &self.device.memory;
        let address = memory.upload(bytemuck::cast_slice(data))?;
        let report = self.launch(name, config, address, kernel_argument)?;
        memory.read(address, bytemuck::cast_slice_mut(data))?;
        Ok(report)
    }
}
