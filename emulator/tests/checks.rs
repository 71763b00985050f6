//! Each check fails on a kernel that violates it, and passes on the corrected kernel.

mod common;

use std::sync::LazyLock;

use common::Fixture;
use hiptile_emulator::{Arch, Check, EmulatorError, LaunchConfig};
use rstest::rstest;

static BUNDLE: LazyLock<Vec<u8>> = LazyLock::new(|| common::compile_bundle("broken"));

fn run_and_verify(
    fixture: &Fixture,
    kernel: &str,
    enable_bug: bool,
) -> Result<(), Box<EmulatorError>> {
    let mut data: Vec<u32> = (0..256).collect();
    fixture.run(
        kernel,
        LaunchConfig::new(1, 128),
        &mut data,
        enable_bug.into(),
    )?;
    assert_eq!(data[..128], Vec::from_iter(128..256));
    Ok(())
}

/// Asserts that `kernel` passes with its bug disabled, and returns the error with the bug enabled.
fn expect_kernel_error(fixture: &Fixture, kernel: &str) -> Box<EmulatorError> {
    run_and_verify(fixture, kernel, false).unwrap();
    run_and_verify(fixture, kernel, true).expect_err("expected an error with the bug enabled")
}

#[rstest]
#[case("load_past_allocation", Check::Bounds, "`global_load", Some(5))]
#[case("store_before_allocation", Check::Bounds, "`global_store", Some(5))]
#[case("store_past_lds", Check::Bounds, "`ds_", Some(5))]
#[case("load_past_scratch", Check::Bounds, "_load", Some(5))]
#[case("srd_past_allocation", Check::SrdExtent, "`buffer_load", None)]
#[case(
    "soffset_past_range",
    Check::UndefinedBehavior,
    "`buffer_load",
    Some(5)
)]
#[case("early_global_load", Check::Wait, "`v_mov_b32", None)]
#[case("early_lds_load", Check::Wait, "`v_mov_b32", None)]
#[case("early_scalar_load", Check::Wait, "`v_mov_b32", None)]
#[case("unwritten_stored", Check::Uninitialized, "`global_store", Some(5))]
#[case("unwritten_address", Check::Uninitialized, "`global_store", Some(5))]
#[case("unwritten_exec", Check::Uninitialized, "EXEC depends on", Some(5))]
#[case("unwritten_branch", Check::Uninitialized, "`s_cbranch", None)]
#[case("unwritten_times_zero", Check::Uninitialized, "`global_store", Some(5))]
#[case("unwritten_lds", Check::Uninitialized, "`global_store", Some(5))]
#[case("unwritten_scratch", Check::Uninitialized, "`global_store", Some(5))]
#[case("race_read_after_write", Check::Race, "written by wave 0", Some(0))]
#[case("race_write_after_read", Check::Race, "read by wave 0", Some(0))]
#[case("race_write_after_write", Check::Race, "written by wave 0", Some(0))]
#[case("race_barrier_without_wait", Check::Race, "written by wave", Some(0))]
#[case("scratch_in_main_loop", Check::Spill, "main loop", None)]
#[case("waterfall_in_main_loop", Check::Waterfall, "main loop", None)]
#[case("trap", Check::Trap, "`s_trap", None)]
#[case("unknown_opcode", Check::Unsupported, "`v_cubeid_f32", None)]
fn invalid_kernel_fails_its_check(
    #[case] kernel: &str,
    #[case] expected_check: Check,
    #[case] expected_text: &str,
    #[case] expected_lane: Option<usize>,
) {
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        let error = expect_kernel_error(&fixture, kernel);
        let message = error.to_string();
        assert_eq!(
            (error.check, error.lane),
            (expected_check, expected_lane),
            "{message}"
        );
        assert!(
            message.contains(kernel) && message.contains(expected_text),
            "{message}"
        );
    }
}

#[test]
fn lds_read_during_pending_load_is_rejected() {
    for fixture in
        Fixture::for_all_targets(&BUNDLE).filter(|fixture| fixture.device.gpu.arch.is_cdna())
    {
        let error = expect_kernel_error(&fixture, "early_load_to_lds");
        assert_eq!((error.check, error.lane), (Check::Wait, Some(0)), "{error}");
    }
}

#[test]
fn rdna3_wmma_requires_operands_duplicated_in_both_half_waves() {
    let fixture = Fixture::for_all_targets(&BUNDLE)
        .find(|fixture| fixture.device.gpu.arch == Arch::Gfx1100)
        .unwrap();
    let error = expect_kernel_error(&fixture, "wmma_halves_differ");
    assert_eq!(
        (error.check, error.lane),
        (Check::UndefinedBehavior, Some(21)),
        "{error}"
    );
}

#[rstest]
#[case("srd_past_allocation", Check::SrdExtent)]
#[case("scratch_in_main_loop", Check::Spill)]
#[case("waterfall_in_main_loop", Check::Waterfall)]
fn kernel_is_correct_with_optional_check_disabled(#[case] kernel: &str, #[case] check: Check) {
    for mut fixture in Fixture::for_all_targets(&BUNDLE) {
        fixture.device.disabled_checks.push(check);
        run_and_verify(&fixture, kernel, true).unwrap();
    }
}

#[test]
fn uninitialized_read_and_use_after_free_are_rejected() {
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        let memory = &fixture.device.memory;
        let address = memory.allocate(1024, None).unwrap();
        let run_copy = || {
            fixture.launch(
                "load_past_allocation",
                LaunchConfig::new(1, 128),
                address,
                0,
            )
        };
        memory.fill(address + 512, 4 * 7 + 3, 1).unwrap();
        let error = run_copy().unwrap_err();
        assert_eq!(
            (error.check, error.lane),
            (Check::Uninitialized, Some(7)),
            "{error}"
        );
        memory.fill(address + 512, 512, 1).unwrap();
        run_copy().unwrap();
        memory.free(address).unwrap();
        assert_eq!(run_copy().unwrap_err().check, Check::Bounds);
    }
}

#[test]
fn invalid_launch_config_is_rejected() {
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        let valid_config = LaunchConfig::new(1, 128);
        // The kernel has 512 bytes of static LDS.
        let max_dynamic_lds_bytes = fixture.device.gpu.arch.max_lds_bytes() - 512;
        let run = |config| fixture.run("store_past_lds", config, &mut [0; 256], 0);
        run(LaunchConfig {
            dynamic_lds_bytes: max_dynamic_lds_bytes,
            ..valid_config
        })
        .unwrap();
        for config in [
            LaunchConfig::new(0, 128),
            LaunchConfig::new(1, 0),
            LaunchConfig::new(1, 129),
            LaunchConfig::new(1 << 25, 128),
            LaunchConfig {
                block: [64, 1, 3],
                ..valid_config
            },
            LaunchConfig {
                dynamic_lds_bytes: max_dynamic_lds_bytes + 1,
                ..valid_config
            },
        ] {
            assert_eq!(run(config).unwrap_err().check, Check::Launch, "{config:?}");
        }
    }
}
