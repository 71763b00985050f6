//! Loading of the vendors' libraries, which are absent or replaced by the mocks in tests/c.

use std::path::Path;
use std::process::Command;

use rstest::rstest;
use tempfile::tempdir;

use crate::{CommandOutput, create_command, run_command};

/// Compiles `tests/c/{source}.c` with the macros `definitions` to the shared library `path`.
fn compile_library(source: &str, definitions: &[&str], path: &Path) {
    let source = format!("{}/tests/c/{source}.c", env!("CARGO_MANIFEST_DIR"));
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", &source, "-o"]).arg(path);
    compiler.args(
        definitions
            .iter()
            .map(|definition| format!("-D{definition}")),
    );
    assert!(compiler.status().unwrap().success());
}

/// Runs with no library path other than that in `environment`, and with any real GPU hidden.
fn run_isolated(args: &[&str], environment: &[(&str, &Path)]) -> CommandOutput {
    let mut command = create_command(args);
    command.env_clear().envs(environment.iter().copied());
    run_command(
        command.envs(["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"].map(|name| (name, "-1"))),
    )
}

/// Returns the line of `hiptile devices` that mentions `backend`, and the mocks' log.
fn describe_backend(backend: &str, environment: &[(&str, &Path)]) -> (String, String) {
    let output = run_isolated(&["devices"], environment);
    assert_eq!(output.exit_code, Some(0), "{output:#?}");
    let line = output.stdout.lines().find(|line| line.contains(backend));
    (line.unwrap().to_owned(), output.stderr)
}

#[cfg(feature = "rocm")]
mod rocm {
    use super::*;
    use crate::case_files::REAL_LAYER_PATH;

    #[test]
    fn hip_is_not_a_load_time_dependency() {
        let mut command = create_command(&[]);
        command.env_clear().env("LD_TRACE_LOADED_OBJECTS", "1");
        let libraries = run_command(&mut command).assert_success();
        assert!(
            libraries.contains("libc.so") && !libraries.contains("amdhip64"),
            "{libraries}"
        );
    }

    #[test]
    fn without_a_library_path_the_cpu_runs_the_real_layer() {
        let report = run_isolated(&["prefill", REAL_LAYER_PATH], &[]).assert_success();
        assert!(report.starts_with("device cpu ("), "{report}");
        // A machine with a system-wide ROCm finds the runtime, which reports no GPU.
        let (line, _) = describe_backend("rocm", &[]);
        assert!(line.starts_with("no rocm device: "), "{line}");
        assert!(
            line.contains("install ROCm 6 or 7") || line.contains("/dev/kfd"),
            "{line}"
        );
    }

    #[rstest]
    #[case::unsupported_gpu(
        70_125_424,
        "Mock GPU (gfx906:sramecc+:xnack-, HIP 7.1) cannot run kernels built for gfx",
        "loaded Mock GPU\ncleared the error\n"
    )]
    #[case::unknown_error_code(
        60_342_134,
        "hipModuleLoadData failed: hipErrorUnknown (unknown error, code 12345)",
        "loaded Mock GPU\ncleared the error\n"
    )]
    #[case::old_runtime(
        50_731_921,
        "is HIP 5.7, but 6.0 or later is required",
        "loaded Mock GPU\n"
    )]
    fn an_unusable_runtime_or_gpu_is_explained(
        #[case] version: i32,
        #[case] expected_message: &str,
        #[case] expected_log: &str,
    ) {
        let directory = tempdir().unwrap();
        let definitions = [r#"NAME="Mock GPU""#, &format!("VERSION={version}")];
        compile_library(
            "mock_hip",
            &definitions,
            &directory.path().join("libamdhip64.so.7"),
        );
        let (line, log) = describe_backend("rocm", &[("LD_LIBRARY_PATH", directory.path())]);
        assert!(line.contains(expected_message), "{line}");
        assert_eq!(log, expected_log);
    }

    #[test]
    fn a_locally_loaded_runtime_is_used_and_no_other_is_loaded() {
        let (system_directory, wheel_directory) = (tempdir().unwrap(), tempdir().unwrap());
        let system_runtime = system_directory.path().join("libamdhip64.so.7");
        let [wheel_runtime, loader] =
            ["libamdhip64.so", "loader.so"].map(|name| wheel_directory.path().join(name));
        compile_library(
            "mock_hip",
            &[r#"NAME="system""#, "VERSION=70125424"],
            &system_runtime,
        );
        compile_library(
            "mock_hip",
            &[r#"NAME="wheel""#, "VERSION=60443484"],
            &wheel_runtime,
        );
        compile_library(
            "load_locally",
            &[&format!("PATH={wheel_runtime:?}")],
            &loader,
        );

        let environment = [
            ("LD_LIBRARY_PATH", system_directory.path()),
            ("LD_PRELOAD", &loader),
        ];
        let (line, log) = describe_backend("rocm", &environment);
        assert!(
            line.contains("wheel (gfx906:sramecc+:xnack-, HIP 6.4)"),
            "{line}"
        );
        assert_eq!(log, "loaded wheel\ncleared the error\n");
    }
}

#[cfg(feature = "cuda")]
#[rstest]
#[case::old_driver(
    &["VERSION=12040", "COMPUTE_CAPABILITY_MAJOR=9"],
    "supports CUDA 12.4, but 12.8 or later is required",
    ""
)]
#[case::not_hopper(
    &["VERSION=13000", "COMPUTE_CAPABILITY_MAJOR=8"],
    "Mock GPU (sm_80, driver for CUDA 13.0) cannot run kernels built for sm_90a",
    ""
)]
#[case::unknown_error_code(
    &["VERSION=12080", "COMPUTE_CAPABILITY_MAJOR=9"],
    "cuModuleLoadData failed: unknown error (unknown error, code 12345)",
    "retained\nreleased\n"
)]
#[case::missing_function(
    &["VERSION=13000", "COMPUTE_CAPABILITY_MAJOR=9", "OMIT_MODULE_LOAD"],
    "cuModuleLoadData failed: the loaded library does not export this function",
    "retained\nreleased\n"
)]
fn an_unusable_cuda_driver_or_gpu_is_explained_and_keeps_no_context(
    #[case] definitions: &[&str],
    #[case] expected_message: &str,
    #[case] expected_log: &str,
) {
    let directory = tempdir().unwrap();
    compile_library(
        "mock_cuda",
        definitions,
        &directory.path().join("libcuda.so"),
    );
    let (line, log) = describe_backend("cuda", &[("LD_LIBRARY_PATH", directory.path())]);
    assert!(line.contains(expected_message), "{line}");
    assert_eq!(log, expected_log);
}
