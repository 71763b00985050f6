//! Compiles the kernels for the GPU targets that the `rocm` and `cuda` features enable.

#[allow(dead_code, reason = "only part of the library is needed here")]
#[path = "src/build/mod.rs"]
mod build;
#[allow(
    dead_code,
    unused_imports,
    reason = "only part of the library is needed here"
)]
#[path = "src/descriptor/mod.rs"]
mod descriptor;
#[path = "src/ops/prefill/features.rs"]
mod features;
#[path = "hip/prefill/instantiations.rs"]
mod instantiations;
#[allow(dead_code, reason = "some columns are only for the library's dispatch")]
#[path = "src/ops/prefill/kernel_table.rs"]
mod kernel_table;
#[path = "hip/layouts/mod.rs"]
mod layouts;

use kernel_table::KernelModule;

fn main() -> Result<(), build::BuildError> {
    println!("cargo:rerun-if-changed=include");
    cc::Build::new()
        .file("hip/abi.c")
        .include("include")
        .compile("hiptile_abi");

    build::write_header("layouts.hpp", &layouts::generate_header())?;
    for (name, module) in [
        ("prefill_kernels.inc", KernelModule::Basic),
        ("prefill_options_kernels.inc", KernelModule::Options),
        ("decode_kernels.inc", KernelModule::Decode),
    ] {
        build::write_header(name, &instantiations::generate_source(module))?;
    }
    let targets = build::Targets::from_env_or(&descriptor::AmdArch::ALL)?;
    if !targets.amd.is_empty() {
        // Checks the hip-sys declarations in use against the installed HIP headers.
        cc::Build::new()
            .file("hip/runtime_abi.c")
            .include(build::find_hip_include_dir()?)
            .compile_intermediates();
    }
    println!("cargo:rustc-env=HIPTILE_BUILT_ARCHS={targets}");
    build::compile(
        &[
            "hip/probe.hip",
            "hip/append.hip",
            "hip/buffer.hip",
            "hip/decode.hip",
            "hip/merge.hip",
            "hip/flush.hip",
            "hip/prefill.hip",
            "hip/prefill_options.hip",
            "hip/prefill_planner.hip",
            "hip/views.hip",
        ],
        &targets,
    )
}
