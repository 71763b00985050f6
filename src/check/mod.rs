//! Seeded test cases and f64 references, shared by `hiptile check`, `hiptile bench` and the tests.
//! Requires the Cargo feature `check`, which `cli` implies.
//!
//! ```
//! use hiptile::check::{Case, Check, Outcome};
//! use hiptile::device::Stream;
//!
//! let case = Case { heads: (6, 2), window: (Some(9), None), ..Case::new(&[(5, 40), (1, 3)]) };
//! let outcome = Check::prefill("mine", case).run(Stream::cpu());
//! assert!(matches!(outcome, Outcome::Passed(_)), "{outcome:?}");
//! ```

mod append;
mod buffer;
mod compare;
mod floats;
mod fp8;
mod layout;
mod merge;
mod parallel;
mod periodic;
mod prefill;
mod random;
mod runner;
mod test_tensor;
mod views;

pub use compare::{Comparison, RowCoordinate};
pub use floats::read_floats;
pub use layout::Layout;
pub use prefill::{
    BatchIndices, Case, Fixture, IndexTensors, InputDistribution, MaskPattern, PagePlacement,
    ScaleGranularity, TableFormat, Verification,
};
pub use runner::{Check, Outcome, lock_error_record};
pub use views::{ViewCase, ViewFixture, ViewOp};

use crate::device::Device;

/// Pages in the 8.6 GB pool whose span overflowed in Composable Kernel: bf16, 8 heads of 64, page size 1.
const LARGE_POOL_PAGE_COUNT: usize = 8_401_239;

/// Whether `device` is the GPU emulator, which is fast enough only for small cases.
pub fn is_emulated(device: Device) -> bool {
    device.name().contains("emulated")
}

/// Every check, sized for `device` and named `group/name`. `seed` determines all values and the
/// `random_case_count` random cases.
pub fn list_checks(device: Device, seed: u64, random_case_count: u32) -> Vec<Check> {
    let device_class = DeviceClass::from_device(device);
    let mut checks = prefill::list_large_offset_checks(device_class, seed);
    checks.extend(buffer::list_checks(device_class, seed));
    checks.extend(views::list_checks(device_class, seed));
    checks.extend(merge::list_checks(device_class, seed));
    checks.extend(append::list_checks(device_class, seed));
    checks.extend(prefill::list_checks(device_class, seed, random_case_count));
    checks
}

/// Determines the problem sizes of the checks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum DeviceClass {
    Emulated,
    Cpu,
    Gpu,
}

impl DeviceClass {
    fn from_device(device: Device) -> Self {
        match device.is_cpu() {
            true => Self::Cpu,
            false if is_emulated(device) => Self::Emulated,
            false => Self::Gpu,
        }
    }

    /// `emulated` on the emulator, otherwise `full`.
    fn select_size<T>(self, full: T, emulated: T) -> T {
        if self == Self::Emulated {
            emulated
        } else {
            full
        }
    }
}
