//! The public handle of an open device.

use std::fmt;

use super::driver::{MemoryInfo, TensorMap, TensorMapDescriptor};
use super::gpu::Gpu;
use super::{Arch, Backend};
use crate::Result;

/// The CPU or one GPU.
///
/// It parses from `cpu`, `rocm`, `rocm:N`, `cuda`, `cuda:N` and `auto`, and prints the same way.
#[derive(Clone, Copy)]
pub struct Device {
    pub(super) gpu: Option<&'static Gpu>,
}

impl Device {
    /// The host CPU.
    pub const CPU: Self = Self { gpu: None };

    pub(super) fn from_gpu(gpu: &'static Gpu) -> Self {
        Self { gpu: Some(gpu) }
    }

    /// The device's back end.
    pub fn backend(self) -> Backend {
        self.gpu.map_or(Backend::Cpu, |gpu| gpu.backend)
    }

    /// The target that the device's kernels are compiled for.
    pub fn arch(self) -> Arch {
        self.gpu.map_or(Arch::Cpu, |gpu| gpu.arch)
    }

    /// Whether this is the host.
    pub fn is_cpu(self) -> bool {
        self.gpu.is_none()
    }

    /// The runtime's ordinal for the device.
    pub fn index(self) -> usize {
        self.gpu.map_or(0, |gpu| gpu.index)
    }

    /// A GPU's product name, or the CPU's instruction set architecture.
    pub fn name(self) -> &'static str {
        self.gpu.map_or(std::env::consts::ARCH, |gpu| &gpu.name)
    }

    /// The number of compute units (SMs) of a GPU, or of threads that the CPU back end uses.
    pub fn compute_unit_count(self) -> u32 {
        self.gpu.map_or_else(
            || crate::get_num_threads() as u32,
            |gpu| gpu.compute_unit_count,
        )
    }

    /// Waits for the work on all streams of the device.
    pub fn synchronize(self) -> Result<()> {
        self.gpu
            .map_or(Ok(()), |gpu| gpu.driver.synchronize_device())
    }

    /// Queries a GPU's free and total memory. Returns `None` for the CPU.
    pub fn get_memory_info(self) -> Result<Option<MemoryInfo>> {
        self.gpu.map(|gpu| gpu.driver.get_memory_info()).transpose()
    }

    /// `None` if the device has no TMA, or `descriptor` violates its alignment or size limits.
    pub(crate) fn encode_tensor_map(
        self,
        descriptor: &TensorMapDescriptor,
    ) -> Result<Option<TensorMap>> {
        match self.gpu {
            Some(gpu) if descriptor.is_addressable() => gpu.driver.encode_tensor_map(descriptor),
            _ => Ok(None),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        (self.backend(), self.index()) == (other.backend(), other.index())
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu {
            None => f.pad("cpu"),
            Some(gpu) => f.pad(&format!("{}:{}", gpu.backend, gpu.index)),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
