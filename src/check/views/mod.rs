//! Checks of the view operations against a scalar reference.

mod call;
mod extremes;
mod fixture;
mod guarded_tensor;
mod large;
mod launch_configs;
mod number;
mod random;
mod reference;
mod regressions;

pub use fixture::{ViewCase, ViewFixture, ViewOp};

use super::{Check, DeviceClass};

/// The checks in the group `views` need little memory, and those in `large` write gigabytes.
pub(super) fn list_checks(device_class: DeviceClass, seed: u64) -> Vec<Check> {
    let groups = [
        regressions::list_checks(seed),
        launch_configs::list_checks(seed).into(),
        extremes::list_checks(device_class),
        random::list_checks(device_class, seed),
        large::list_checks(device_class, seed),
    ];
    groups.into_iter().flatten().collect()
}
