//! The `hiptile` command, run as a user runs it.
#![cfg(feature = "cli")]

#[macro_use]
#[path = "../common/mod.rs"]
mod common;
mod bench;
mod case_files;
mod describe;
mod invalid_files;
mod prefill;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod runtimes;

use std::process::Command;

use hiptile::Backend;
use rstest::rstest;

#[derive(Debug)]
struct CommandOutput {
    exit_code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl CommandOutput {
    /// Asserts exit code 0 and an empty stderr. Returns stdout.
    #[track_caller]
    fn assert_success(self) -> String {
        assert_eq!(
            (self.exit_code, &*self.stderr),
            (Some(0), ""),
            "{}",
            self.stdout
        );
        self.stdout
    }

    /// Asserts the exit code, and that stderr contains `expected_message`.
    #[track_caller]
    fn assert_failure(&self, exit_code: i32, expected_message: &str) {
        assert!(
            self.exit_code == Some(exit_code) && self.stderr.contains(expected_message),
            "{self:#?}"
        );
    }
}

fn create_command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hiptile"));
    command.args(args);
    command
}

fn run_command(command: &mut Command) -> CommandOutput {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    CommandOutput {
        exit_code: output.status.code(),
        stdout,
        stderr,
    }
}

fn run_hiptile(args: &[&str]) -> CommandOutput {
    run_command(&mut create_command(args))
}

#[rstest]
#[case::no_command(&[], "Usage")]
#[case::no_case_file(&["prefill"], "CASE.safetensors")]
#[case::unknown_option(&["prefill", "x", "--dropout", "0.1"], "--dropout")]
#[case::one_sided_window(&["prefill", "x", "--window", "128"], "LEFT,RIGHT")]
#[case::unknown_device(&["check", "--device", "gpu"], "auto, cpu, rocm[:N] or cuda[:N]")]
#[case::unknown_check(&["check", "--device", "cpu", "--only", "nothing"], "--list")]
#[case::unknown_workload(&["bench", "--device", "cpu", "--only", "long"], "long-bf16")]
#[case::no_runs(&["bench", "--runs", "0"], "--runs")]
fn usage_errors_exit_with_code_2(#[case] args: &[&str], #[case] expected_message: &str) {
    run_hiptile(args).assert_failure(2, expected_message);
}

#[rstest]
#[case(&["devices"])]
#[case(&["check", "--device", "cpu"])]
#[case(&["bench", "--device", "cpu"])]
#[case(&["prefill", case_files::REAL_LAYER_PATH, "--device", "cpu"])]
fn a_broken_pipe_exits_without_a_message(#[case] args: &[&str]) {
    let (_, writer) = std::io::pipe().unwrap();
    let output = run_command(create_command(args).stdout(writer));
    assert_eq!((output.exit_code, &*output.stderr), (Some(1), ""));
}

/// With `--features rocm`, the real HIP runtime reports no device, even on a machine with a GPU.
#[test]
fn missing_gpus_are_explained_and_auto_falls_back_to_the_cpu() {
    let run_without_gpus = |args: &[&str]| {
        let environment = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"].map(|name| (name, "-1"));
        run_command(create_command(args).envs(environment))
    };
    let listing = run_without_gpus(&["devices"]).assert_success();
    let rocm_hint = if cfg!(feature = "rocm") {
        "/dev/kfd"
    } else {
        "--features rocm"
    };
    let lines: Vec<_> = listing.lines().collect();
    assert!(lines[0].starts_with("cpu ("), "{listing}");
    assert!(
        lines[1].starts_with("no rocm device: ") && lines[1].contains(rocm_hint),
        "{listing}"
    );
    assert!(lines[2].starts_with("no cuda device: "), "{listing}");
    assert_eq!(
        lines[2].contains("--features cuda"),
        !cfg!(feature = "cuda")
    );

    run_without_gpus(&["prefill", case_files::REAL_LAYER_PATH, "--device", "rocm"])
        .assert_failure(1, rocm_hint);
    run_without_gpus(&["check", "--device", "cuda:0"]).assert_failure(1, "no cuda device");
    assert!(
        run_without_gpus(&["prefill", case_files::REAL_LAYER_PATH])
            .assert_success()
            .starts_with("device cpu (")
    );
}

#[test]
fn a_random_check_is_reproduced_by_its_seed() {
    let run_check = |args: &[&str]| {
        let report =
            run_hiptile(&[&["check", "--device", "cpu", "--only", "random/3"], args].concat())
                .assert_success();
        report
            .lines()
            .nth(1)
            .unwrap()
            .split_once(" s  ")
            .unwrap()
            .1
            .to_owned()
    };
    assert_eq!(
        run_check(&["--random", "4"]),
        run_check(&["--seed", "3", "--random", "1"])
    );
}

#[test]
fn a_check_that_cannot_run_is_not_counted_as_passed() {
    let report = run_hiptile(&["check", "--device", "cpu", "--only", "q-of-2^31"]).assert_success();
    assert!(report.contains("0 passed, 0 failed, 1 skipped"), "{report}");
}

on_every_backend! {
    fn a_device_is_listed_and_checked(backend: Backend) {
        let device = backend.device(0).unwrap();
        let line = format!("{device} ({},", device.name());
        assert!(run_hiptile(&["devices"]).assert_success().contains(&line));
        let only = "mask/q-34,pool-span,refuse/page-id";
        let report = run_hiptile(&["check", "--device", backend.name(), "--only", only, "--skip", "minus"]).assert_success();
        assert!(report.contains(&line) && report.contains("3 passed, 0 failed, 0 skipped"), "{report}");
    }
}
