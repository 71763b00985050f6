//! The back ends.

use std::fmt;

use crate::Error;

/// A class of devices that share a runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Backend {
    /// The host CPU.
    Cpu,
    /// AMD GPUs, through HIP.
    Rocm,
    /// NVIDIA Hopper GPUs.
    Cuda,
}

impl Backend {
    /// Every back end, including those that are disabled in this build.
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Rocm, Self::Cuda];

    /// The name in `--device` and, for GPUs, of the Cargo feature.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Rocm => "rocm",
            Self::Cuda => "cuda",
        }
    }

    pub(super) fn make_no_device_error(self, reason: impl Into<String>) -> Error {
        Error::NoDevice {
            backend: self,
            reason: reason.into(),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
