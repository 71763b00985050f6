//! The checks of `hiptile check`, with one test per group.

use std::collections::BTreeSet;

use hiptile::check::{Check, Outcome, is_emulated, list_checks};
use hiptile::{Backend, Device, Error, Stream};

use crate::create_stream;

const GPU_ONLY_CHECKS: [&str; 4] = [
    "address/q-of-2^31-elements",
    "merge/2^32-elements",
    "merge/2^32-unaligned-elements",
    "append/2^32-elements",
];

fn get_group(check: &Check) -> &str {
    check.name().split_once('/').unwrap().0
}

macro_rules! define_group_tests {
    ($($group:literal),*) => {
        on_every_backend! {
            fn group_passes(backend: Backend, #[values($($group),*)] group: &str) {
                run_group(&create_stream(backend), group);
            }
        }

        #[test]
        fn every_group_has_a_test() {
            let checks = list_checks(Device::CPU, 0, 1);
            let groups: BTreeSet<_> = checks.iter().map(get_group).collect();
            assert_eq!(groups, [$($group,)* "large"].into());
        }
    };
}

define_group_tests!(
    "founding",
    "buffer",
    "merge",
    "append",
    "views",
    "address",
    "mask",
    "table",
    "shape",
    "layout",
    "values",
    "split",
    "prefix",
    "fp8",
    "scale",
    "logit",
    "kept",
    "custom",
    "steps",
    "extreme",
    "invariant",
    "refuse",
    "capacity",
    "resident",
    "random"
);

#[rstest::rstest]
#[case::cpu(Backend::Cpu)]
#[case::rocm(Backend::Rocm)]
#[case::cuda(Backend::Cuda)]
#[ignore = "needs 15 GB of memory, on the CPU or a physical GPU"]
fn views_pass_at_full_size(#[case] backend: Backend) {
    run_group(&create_stream(backend), "large");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_decode_kernel_passes() {
    run_group(&create_stream(Backend::Cuda), "decode");
}

fn run_group(stream: &Stream, group: &str) {
    let device = stream.device();
    let is_real_gpu = !device.is_cpu() && !is_emulated(device);
    let mut checks = list_checks(device, 0, 100);
    checks.retain(|check| get_group(check) == group);
    checks.retain(|check| is_real_gpu || !GPU_ONLY_CHECKS.contains(&check.name()));
    assert!(!checks.is_empty());
    let failures = checks.iter().filter_map(|check| match check.run(stream) {
        Outcome::Passed(_) => None,
        Outcome::Failed(reason) | Outcome::Skipped(reason) => {
            Some(format!("{}: {reason}\n", check.name()))
        }
    });
    let failures: String = failures.collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn only_out_of_memory_skips_a_check() {
    let run_failing_check =
        |error: Error| Check::new("", move |_| Err(error.clone())).run(Stream::cpu());
    let out_of_memory = Error::OutOfMemory {
        device: Device::CPU,
        bytes: 1,
    };
    assert!(matches!(
        run_failing_check(out_of_memory),
        Outcome::Skipped(_)
    ));
    let driver_error = Error::Driver {
        call: "launch",
        message: "fault".into(),
    };
    assert!(matches!(
        run_failing_check(driver_error),
        Outcome::Failed(_)
    ));
    let panicking_check = Check::new("", |_| panic!("deliberate panic"));
    assert!(matches!(
        panicking_check.run(Stream::cpu()),
        Outcome::Failed(_)
    ));
}
