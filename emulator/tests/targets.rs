//! Which code object each GPU loads, and the size of its register file.

#[allow(dead_code, reason = "these tests choose their own targets")]
mod common;

use common::{Fixture, compile_bundle_for};
use hiptile_emulator::{Check, LaunchConfig};

fn get_load_error(gpu: &str, image: &[u8]) -> Option<Check> {
    Fixture::new(gpu, image).err().map(|error| error.check)
}

fn compile_code_object(target: &str) -> Vec<u8> {
    let target = format!("--offload-arch={target}");
    let flags = [
        "-xhip",
        "--cuda-device-only",
        "-nogpulib",
        "-nogpuinc",
        "--no-gpu-bundle-output",
        &target,
    ];
    std::fs::read(common::run_clang("targets", &flags)).unwrap()
}

#[test]
fn generic_code_object_is_the_fallback() {
    let bundle = compile_bundle_for(
        "targets",
        &["gfx11-generic", "gfx12-generic", "gfx1100", "gfx1201"],
    );
    let cases = [
        ("gfx1100", 0),
        ("gfx1102", 1),
        ("gfx1151", 1),
        ("gfx1200", 1),
        ("gfx1201", 0),
    ];
    for (gpu, expected) in cases {
        let mut data = [2];
        let fixture = Fixture::new(gpu, &bundle).unwrap();
        fixture
            .run("is_generic", LaunchConfig::new(1, 1), &mut data, 0)
            .unwrap();
        assert_eq!(data, [expected], "on {gpu}");
    }
    for gpu in ["gfx1030", "gfx942"] {
        assert_eq!(get_load_error(gpu, &bundle), Some(Check::Image), "on {gpu}");
    }
}

#[test]
fn mismatched_or_truncated_image_is_rejected() {
    for image in [
        compile_bundle_for("targets", &["gfx1100"]),
        compile_code_object("gfx1100"),
    ] {
        assert_eq!(get_load_error("gfx1100", &image), None);
        assert_eq!(get_load_error("gfx1151", &image), Some(Check::Image));
        assert_eq!(
            get_load_error("gfx1100", &image[..image.len() / 2]),
            Some(Check::Image)
        );
    }
}

#[test]
fn workgroup_must_fit_in_the_register_file() {
    let mut image = compile_code_object("gfx1100");
    let get_launch_error = |gpu, image: &[u8], workgroup_size| {
        let fixture = Fixture::new(gpu, image).unwrap();
        let result = fixture.launch("use_192_vgprs", LaunchConfig::new(1, workgroup_size), 0, 0);
        result.err().map(|error| error.check)
    };
    assert_eq!(get_launch_error("gfx1100", &image, 1024), None);

    // Relabel the code in its metadata, as HSA_OVERRIDE_GFX_VERSION would make gfx1102 load it.
    let offset = image
        .array_windows()
        .position(|bytes| bytes == b"--gfx1100")
        .unwrap();
    image[offset..][..9].copy_from_slice(b"--gfx1102");
    assert_eq!(get_launch_error("gfx1102", &image, 640), None);
    assert_eq!(
        get_launch_error("gfx1102", &image, 641),
        Some(Check::Launch)
    );
}
