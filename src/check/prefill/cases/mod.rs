//! The prefill cases that `Check::prefill` runs. A new named case is one entry in a `list_cases`.

mod basic;
pub mod decode;
mod extremes;
pub mod large_offsets;
mod mainloop;
mod options;
pub mod random;

use crate::check::{Case, DeviceClass};

/// Each case with its `group/name`.
type NamedCases = Vec<(&'static str, Case)>;

pub(super) fn list_cases(device_class: DeviceClass) -> NamedCases {
    [
        large_offsets::list_cases(),
        basic::list_cases(device_class),
        extremes::list_cases(device_class),
        options::list_cases(),
        mainloop::list_cases(),
    ]
    .concat()
}
