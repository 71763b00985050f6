//! Tests of `hiptile::build`: compiler selection, the kernel cache and bundling.
#![cfg(unix)]

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use hiptile::build::{BuildError, Targets, compile, find_hip_include_dir};
use hiptile::descriptor::AmdArch::{self, Gfx11Generic, Gfx942};
use tempfile::TempDir;

const OLD_VERSION: &str = "AMD clang version 19.0.0git";
const RECENT_VERSION: &str = "AMD clang version 20.0.0git";

/// A build script's environment, in a temporary directory whose `bin` is first on the path.
struct Fixture {
    directory: TempDir,
    original_path: String,
    _environment_lock: MutexGuard<'static, ()>,
}

impl Fixture {
    fn new() -> Self {
        static ENVIRONMENT: Mutex<()> = Mutex::new(());
        let fixture = Self {
            _environment_lock: ENVIRONMENT.lock().unwrap_or_else(PoisonError::into_inner),
            directory: TempDir::new().unwrap(),
            original_path: env::var("PATH").unwrap(),
        };
        for (name, _) in env::vars() {
            if name.starts_with("HIPTILE_") || name == "HIP_PATH" || name == "ROCM_PATH" {
                fixture.set_variable(&name, "");
            }
        }
        let bin = fixture.get_path("bin");
        fixture.set_variable(
            "PATH",
            format!("{}:{}", bin.display(), fixture.original_path),
        );
        fixture.set_variable("OUT_DIR", fixture.directory.path());
        fixture.write_script("bin/hipconfig", "exit 1");
        for name in ["a", "b"] {
            fixture.write_file(&format!("{name}.hpp"), "constexpr int value = 1;");
            let source = format!(
                "#include <hiptile/platform.hpp>\n#include \"{name}.hpp\"\nHIPTILE_CONSTANT int {name} = value;"
            );
            fixture.write_file(&format!("{name}.hip"), &source);
        }
        fixture
    }

    fn set_variable(&self, name: &str, value: impl AsRef<OsStr>) {
        // SAFETY: every test holds `_environment_lock`, so no other thread reads the environment.
        unsafe { env::set_var(name, value) };
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write_file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.get_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    fn write_script(&self, name: &str, body: &str) -> PathBuf {
        let path = self.write_file(name, &format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// Writes a wrapper of clang 22 that reports `version`, and logs `name` and each image that it compiles.
    fn write_clang(&self, name: &str, version: &str) -> PathBuf {
        let log = self.write_file("log", "");
        let body = format!(
            r#"for last; do :; done
            case $last in
                --version) echo '{version}'; exit ;;
                *gfx*) echo "{name} ${{last##*/}}" >>'{}' ;;
            esac
            exec clang-22 "$@""#,
            log.display()
        );
        self.write_script(name, &body)
    }

    /// Compiles a.hip and b.hip, and returns the sorted log of the wrappers.
    fn compile(&self, archs: &[AmdArch]) -> Result<Vec<String>, BuildError> {
        let log = self.write_file("log", "");
        let targets = Targets {
            amd: archs.into(),
            hopper: false,
        };
        compile(
            &["a.hip", "b.hip"].map(|name| self.get_path(name)),
            &targets,
        )?;
        let mut lines: Vec<_> = fs::read_to_string(log)
            .unwrap()
            .lines()
            .map(String::from)
            .collect();
        lines.sort();
        Ok(lines)
    }

    fn read_file(&self, name: &str) -> Vec<u8> {
        fs::read(self.get_path(name)).unwrap()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.set_variable("PATH", &self.original_path);
    }
}

#[test]
fn old_clang_is_rejected_by_name_and_version() {
    let fixture = Fixture::new();
    let clang = fixture.write_clang("old-clang", OLD_VERSION);
    fixture.set_variable("HIPTILE_CLANG", &clang);
    let message = fixture.compile(&[Gfx942]).unwrap_err().to_string();
    let expected = format!("{}: clang 19.0.0git is older than 20", clang.display());
    assert!(message.contains(&expected), "{message}");
}

#[test]
#[ignore = "needs clang-22"]
fn clang_on_the_path_replaces_an_old_installed_one() {
    let fixture = Fixture::new();
    fixture.write_clang("sdk/llvm/bin/clang", OLD_VERSION);
    fixture.set_variable("ROCM_PATH", fixture.get_path("sdk"));
    let log = fixture.compile(&[Gfx942]).unwrap();
    assert!(log.is_empty(), "{log:?}");
    assert!(fixture.read_file("a.gfx942").starts_with(b"\x7fELF"));
}

#[test]
#[ignore = "needs clang-22"]
fn hipconfig_locates_clang_and_the_headers() {
    let fixture = Fixture::new();
    fixture.write_clang("sdk/lib/llvm/bin/clang", RECENT_VERSION);
    fixture.write_file("sdk/include/hip/hip_runtime_api.h", "");
    let root = fixture.get_path("sdk");
    fixture.write_script("bin/hipconfig", &format!("echo '{}'", root.display()));
    assert_eq!(find_hip_include_dir().unwrap(), root.join("include"));
    assert_eq!(
        fixture.compile(&[Gfx942]).unwrap()[0],
        "sdk/lib/llvm/bin/clang a.gfx942"
    );
}

#[test]
#[ignore = "needs clang-22"]
fn only_changed_sources_and_compilers_cause_recompilation() {
    let fixture = Fixture::new();
    fixture.set_variable(
        "HIPTILE_CLANG",
        fixture.write_clang("first", RECENT_VERSION),
    );
    let archs = [Gfx942, Gfx11Generic];
    assert_eq!(fixture.compile(&archs).unwrap().len(), 4);
    let [a_image, b_image] = ["a.rocm", "b.rocm"].map(|name| fixture.read_file(name));

    let header =
        "#ifdef __GFX9__\nconstexpr int value = 2;\n#else\nconstexpr int value = 1;\n#endif";
    fixture.write_file("b.hpp", header);
    fs::remove_file(fixture.get_path("a.gfx942")).unwrap();
    assert_eq!(fixture.compile(&archs).unwrap(), ["first b.gfx942"]);
    assert!(fixture.read_file("a.rocm") == a_image && fixture.read_file("b.rocm") != b_image);

    let second = fixture.write_clang("second", "clang version 23.1.0");
    fixture.set_variable("HIPTILE_CLANG_GFX11_GENERIC", second);
    assert_eq!(
        fixture.compile(&archs).unwrap(),
        ["second a.gfx11-generic", "second b.gfx11-generic"]
    );
}

#[test]
#[ignore = "needs clang-22"]
fn warnings_and_errors_are_not_cached() {
    let fixture = Fixture::new();
    fixture.set_variable(
        "HIPTILE_CLANG",
        fixture.write_clang("clang", RECENT_VERSION),
    );
    fixture.write_file("b.hpp", "constexpr int value = 1.5;");
    fixture.compile(&[Gfx942]).unwrap();
    assert_eq!(fixture.compile(&[Gfx942]).unwrap(), ["clang b.gfx942"]);

    fixture.write_file("a.hpp", "constexpr int value = undeclared_name;");
    for _ in 0..2 {
        let message = fixture.compile(&[Gfx942]).unwrap_err().to_string();
        assert!(message.contains("undeclared_name"), "{message}");
    }
}

#[test]
#[ignore = "needs clang-22"]
fn bundle_matches_clang_offload_bundler() {
    let fixture = Fixture::new();
    fixture.compile(&[Gfx942, Gfx11Generic]).unwrap();
    let status = Command::new("clang-offload-bundler-22")
        .current_dir(fixture.directory.path())
        .args(["-type=o", "-bundle-align=4096", "-output=expected"])
        .arg("-targets=host-x86_64-unknown-linux-gnu-,hipv4-amdgcn-amd-amdhsa--gfx942,hipv4-amdgcn-amd-amdhsa--gfx11-generic")
        .args(["-input=/dev/null", "-input=a.gfx942", "-input=a.gfx11-generic"])
        .status();
    assert!(status.unwrap().success());
    assert!(fixture.read_file("a.rocm") == fixture.read_file("expected"));
}

/// A kernel that selects its code by `__gfx1100__` does not compile for `gfx11-generic`.
#[test]
fn generic_targets_are_opt_in_for_other_crates() {
    let fixture = Fixture::new();
    fixture.set_variable("CARGO_FEATURE_ROCM", "1");
    let targets = Targets::from_env().unwrap();
    assert_eq!(
        targets.to_string(),
        "gfx90a, gfx942, gfx950, gfx1100, gfx1201"
    );
    assert_eq!(
        Targets::from_env_or(&AmdArch::ALL).unwrap().amd,
        AmdArch::ALL
    );
    fixture.set_variable("HIPTILE_ARCHS", "gfx11-generic");
    assert_eq!(Targets::from_env().unwrap().amd, [Gfx11Generic]);
}
