//! The subcommands and their shared arguments and errors.

pub mod bench;
mod case_file;
pub mod check;
pub mod describe;
pub mod devices;
pub mod draw;
mod options;
mod output;
pub mod prefill;
mod timing;
mod workloads;

use std::fmt::Display;
use std::path::Path;

use hiptile::{Device, Error, Stream};

type Result<T = (), E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// An invalid command-line argument that is detected after parsing. The exit code is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(String);

#[derive(clap::Args)]
struct DeviceArg {
    /// auto (a GPU if one is usable, else the CPU), cpu, rocm[:N] or cuda[:N]
    #[arg(long, default_value = "auto")]
    device: String,
}

impl DeviceArg {
    fn is_auto(&self) -> bool {
        self.device.eq_ignore_ascii_case("auto")
    }

    fn create_stream(&self) -> Result<Stream> {
        match self.device.parse() {
            Err(error @ Error::Argument { .. }) => Err(UsageError(error.to_string()).into()),
            device => Ok(Stream::new(device?)?),
        }
    }
}

/// Formats `device` as its `--device` name, its model and its compute unit count.
fn format_device(device: Device) -> String {
    let unit = if device.is_cpu() {
        "threads"
    } else {
        "compute units"
    };
    format!(
        "{device} ({}, {} {unit})",
        device.name(),
        device.compute_unit_count()
    )
}

/// Returns a `map_err` closure that prefixes the message with `path`.
fn prefix_with_path<E: Display>(path: &Path) -> impl Fn(E) -> String {
    move |error| format!("{}: {error}", path.display())
}
