//! The `hiptile` command.

mod cli;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Tensor descriptors that cannot overflow, and the HIP kernels built on them.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 success, 1 failure, 2 usage error."
)]
enum Command {
    /// Run paged prefill attention on a case file
    Prefill(cli::prefill::Args),
    /// Describe a layout: its span, its SRD range, and the first index that overflows 32 bits
    Describe(cli::describe::Args),
    /// List each back end's devices, or why it has none
    Devices,
    /// Check every operation on a device against the f64 reference
    Check(cli::check::Args),
    /// Time prefill or view workloads on a device, and check their results
    Bench(cli::bench::Args),
    /// Print random workloads for `bench`
    Draw(cli::draw::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Prefill(args) => cli::prefill::run_prefill(args),
        Command::Describe(args) => cli::describe::run_describe(args),
        Command::Devices => cli::devices::print_devices(),
        Command::Check(args) => cli::check::run_checks(args),
        Command::Bench(args) => cli::bench::run_bench(args),
        Command::Draw(args) => cli::draw::print_random_workloads(args),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    if !error.downcast_ref().is_some_and(is_broken_pipe) {
        // If stderr is closed too, only the exit code reports the error.
        let _ = writeln!(io::stderr(), "error: {error}");
    }
    ExitCode::from(if error.is::<cli::UsageError>() { 2 } else { 1 })
}
