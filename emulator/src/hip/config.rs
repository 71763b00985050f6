//! The settings in the `HIPTILE_EMULATOR_*` environment variables.

use std::env;
use std::ffi::c_int;
use std::num::NonZeroU16;

use crate::{Check, Gpu};

/// A ROCm release: major, minor and patch.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct RocmVersion(u8, u8, u8);

impl RocmVersion {
    /// The first release whose `hipGraphExec_t` retains user objects.
    const MIN: Self = Self(6, 2, 0);

    fn parse(text: &str) -> Option<Self> {
        let numbers: Option<Vec<_>> = text.split('.').map(|part| part.parse().ok()).collect();
        match numbers?[..] {
            [major, minor] => Some(Self(major, minor, 0)),
            [major, minor, patch] => Some(Self(major, minor, patch)),
            _ => None,
        }
    }

    /// The value of `hipRuntimeGetVersion`.
    pub fn to_integer(self) -> c_int {
        10_000_000 * c_int::from(self.0) + 100_000 * c_int::from(self.1) + c_int::from(self.2)
    }

    /// Whether a bundle's generic code object is a fallback (`GenericTargetMapping`,
    /// hip_comgr_helper.cpp).
    fn loads_generic_targets(self) -> bool {
        self >= Self(6, 4, 0)
    }

    /// Whether a successful call preserves the last error (`HIP_RETURN`, hip_internal.hpp).
    pub fn has_sticky_error(self) -> bool {
        self >= Self(7, 0, 0)
    }

    /// Whether a bundle without code for the GPU is `hipErrorInvalidImage` instead of
    /// `hipErrorNoBinaryForGpu` (`FatBinaryInfo::ExtractFatBinaryUsingCOMGR`, hip_fatbin.cpp).
    pub fn reports_invalid_image(self) -> bool {
        self >= Self(7, 1, 0)
    }

    /// Whether an event that was recorded before its stream began a capture can be synchronized
    /// (`checkEventCaptureRestrictions`, hip_event.cpp; rocm-systems pull request 3169).
    pub fn can_synchronize_uncaptured_events(self) -> bool {
        self >= Self(7, 2, 1)
    }
}

pub struct Config {
    pub gpu: Gpu,
    pub disabled_checks: Vec<Check>,
    pub compute_unit_count: c_int,
    pub version: RocmVersion,
    /// Whether commands run only when the host waits for them.
    pub is_deferred: bool,
}

impl Config {
    pub fn from_environment() -> Result<Self, String> {
        let version = parse_variable("ROCM", "7.2.0", "a version of ROCm 6.2 to 7", |text| {
            RocmVersion::parse(text)
                .filter(|&version| version >= RocmVersion::MIN && version.0 <= 7)
        })?;
        let mut gpu: Gpu = (env::var("HIPTILE_EMULATOR_ARCH")
            .unwrap_or_default()
            .parse())
        .map_err(|error| format!("HIPTILE_EMULATOR_ARCH: {error}"))?;
        if !version.loads_generic_targets() {
            gpu.targets = gpu.targets.get(..1).unwrap_or_default();
        }
        let disabled_checks =
            parse_variable("ALLOW", "", "srd-extent, spill or waterfall", |text| {
                let parse_check = |name: &str| match name.parse() {
                    Ok(check @ (Check::SrdExtent | Check::Spill | Check::Waterfall)) => Some(check),
                    _ => None,
                };
                text.split_terminator(',').map(parse_check).collect()
            })?;
        // The small default keeps the plans for this device small.
        let compute_unit_count = parse_variable("COMPUTE_UNITS", "4", "1 to 65535", |text| {
            Some(text.parse::<NonZeroU16>().ok()?.get().into())
        })?;
        let is_deferred =
            parse_variable("EXECUTION", "deferred", "deferred or immediate", |text| {
                matches!(text, "deferred" | "immediate").then_some(text == "deferred")
            })?;
        Ok(Self {
            gpu,
            disabled_checks,
            compute_unit_count,
            version,
            is_deferred,
        })
    }
}

/// Parses `HIPTILE_EMULATOR_{suffix}`, or `default` if it is unset or empty.
fn parse_variable<T>(
    suffix: &str,
    default: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, String> {
    let name = format!("HIPTILE_EMULATOR_{suffix}");
    let value = env::var_os(&name).unwrap_or_default();
    let text = if value.is_empty() {
        default.into()
    } else {
        value.to_string_lossy()
    };
    parse(&text).ok_or_else(|| format!("{name}: expected {expected}, found {text:?}"))
}
