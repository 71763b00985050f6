//! The environment variables that describe the device and the runtime.

use std::ffi::CStr;

use rstest::rstest;

use crate::api::*;
use crate::common::compile_bundle_for;
use crate::run_with_settings;

#[rstest]
#[case("gfx942", "emulated gfx942", "gfx942:sramecc+:xnack-")]
#[case("gfx1030", "emulated Radeon RX 6800", "gfx1030")]
fn device_reports_its_settings(
    #[case] gpu: &str,
    #[case] expected_name: &str,
    #[case] expected_target: &str,
) {
    run_with_settings(
        &[("ARCH", gpu), ("COMPUTE_UNITS", "304"), ("ROCM", "6.4.2")],
        || {
            let (mut version, mut compute_unit_count, mut properties) = (0, 0, [0xFF; 792]);
            assert_eq!(hipRuntimeGetVersion(&mut version), 0);
            assert_eq!(hipDeviceGetAttribute(&mut compute_unit_count, 63, 0), 0);
            assert_eq!((version, compute_unit_count), (60_400_002, 304));
            assert_eq!(hipGetDeviceProperties(&mut properties, 0), 0);
            let read_string = |offset| {
                CStr::from_bytes_until_nul(&properties[offset..])
                    .unwrap()
                    .to_str()
                    .unwrap()
            };
            assert_eq!([0, 396].map(read_string), [expected_name, expected_target]);
        },
    );
}

#[rstest]
#[case("gfx1151", "6.3", 209)]
#[case("gfx1151", "6.4", 0)]
#[case("gfx1030", "7.0", 209)]
#[case("gfx1030", "7.1", 200)]
fn loading_a_generic_bundle_depends_on_the_version(
    #[case] gpu: &str,
    #[case] version: &str,
    #[case] expected: i32,
) {
    run_with_settings(&[("ARCH", gpu), ("ROCM", version)], || {
        let bundle = compile_bundle_for("targets", &["gfx11-generic"]);
        // SAFETY: the bundle is complete.
        let status = unsafe { hipModuleLoadData(&mut 0, bundle.as_ptr()) };
        assert_eq!(status, expected);
    });
}

#[rstest]
#[case("ARCH", "gfx803")]
#[case("ROCM", "6.1")]
#[case("ROCM", "7")]
#[case("COMPUTE_UNITS", "0")]
#[case("EXECUTION", "lazy")]
#[case("ALLOW", "bounds")]
fn invalid_setting_is_named_in_the_error(#[case] suffix: &str, #[case] value: &str) {
    run_with_settings(&[(suffix, value)], || {
        assert_eq!(hipRuntimeGetVersion(&mut 0), NO_DEVICE);
        let message = get_error_string(NO_DEVICE);
        assert!(
            message.starts_with(&format!("HIPTILE_EMULATOR_{suffix}: expected")),
            "{message}"
        );
        assert!(message.ends_with(&format!("found {value:?}")), "{message}");
    });
}
