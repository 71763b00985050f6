//! Enumerates the devices of each back end, and opens them on first use.

use std::str::FromStr;
use std::sync::OnceLock;

use super::driver::Driver;
use super::gpu::Gpu;
use super::{Backend, Device, Module};
use crate::{Error, Result};

static PROBE: Module = crate::include_module!("probe");

impl Backend {
    /// The number of devices. If it is 0, returns [`Error::NoDevice`] with the cause and a remedy.
    pub fn device_count(self) -> Result<usize> {
        if self == Self::Cpu {
            Ok(1)
        } else {
            Ok(self.get_gpu_slots()?.len())
        }
    }

    /// Opens the device with the runtime's ordinal `index`. Fails if the build has no kernels for it.
    pub fn device(self, index: usize) -> Result<Device> {
        let count = self.device_count()?;
        if index >= count {
            return Err(self.make_no_device_error(format!(
                "device index {index} is out of range; the last index is {}",
                count - 1
            )));
        }
        if self == Self::Cpu {
            return Ok(Device::CPU);
        }
        // SAFETY: the build script compiled the image for this back end.
        let open_gpu =
            || unsafe { Gpu::open(self, index, self.open_driver(index)?, PROBE.image(self)) };
        let gpu = self.get_gpu_slots()?[index].get_or_init(open_gpu);
        gpu.as_ref().map(Device::from_gpu).map_err(Error::clone)
    }

    /// One slot per GPU, initialized on first use because opening a GPU costs time and device memory.
    fn get_gpu_slots(self) -> Result<&'static [OnceLock<Result<Gpu>>]> {
        type Slots = Result<Vec<OnceLock<Result<Gpu>>>>;
        static GPUS: [OnceLock<Slots>; 3] = [const { OnceLock::new() }; 3];
        let create_slots = || Ok((0..self.count_gpus()?).map(|_| OnceLock::new()).collect());
        GPUS[self as usize]
            .get_or_init(create_slots)
            .as_deref()
            .map_err(Error::clone)
    }

    fn count_gpus(self) -> Result<usize> {
        match self {
            #[cfg(feature = "rocm")]
            Self::Rocm => super::driver::rocm::Rocm::count_devices(),
            #[cfg(feature = "cuda")]
            Self::Cuda => super::driver::cuda::Cuda::count_devices(),
            _ => Err(self.make_disabled_error()),
        }
    }

    fn open_driver(self, index: usize) -> Result<Box<dyn Driver>> {
        match (self, index) {
            #[cfg(feature = "rocm")]
            (Self::Rocm, index) => Ok(Box::new(super::driver::rocm::Rocm::open(index)?)),
            #[cfg(feature = "cuda")]
            (Self::Cuda, index) => Ok(Box::new(super::driver::cuda::Cuda::open(index)?)),
            _ => Err(self.make_disabled_error()),
        }
    }

    fn make_disabled_error(self) -> Error {
        self.make_no_device_error(format!(
            "the back end is disabled in this build; build with `--features {self}`"
        ))
    }
}

impl Device {
    /// The first usable GPU, else the CPU.
    pub fn auto() -> Self {
        let find_usable_device = |backend: Backend| {
            (0..backend.device_count().ok()?).find_map(|index| backend.device(index).ok())
        };
        find_usable_device(Backend::Rocm)
            .or_else(|| find_usable_device(Backend::Cuda))
            .unwrap_or(Self::CPU)
    }
}

impl FromStr for Device {
    type Err = Error;

    /// A malformed name is [`Error::Argument`], and an unavailable device is [`Error::NoDevice`].
    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Self::auto());
        }
        let (name, index) = text.split_once(':').unwrap_or((text, "0"));
        let backend = Backend::ALL
            .into_iter()
            .find(|backend| name.eq_ignore_ascii_case(backend.name()));
        match (backend, index.parse()) {
            (Some(backend), Ok(index)) => backend.device(index),
            _ => Err(Error::Argument {
                name: "device",
                value: format!("{text:?}"),
                expected: "it must be auto, cpu, rocm[:N] or cuda[:N]".into(),
            }),
        }
    }
}
