//! Compiles HIP sources ahead of time, for hiptile's build script and for other crates'.
//!
//! ```no_run
//! // build.rs
//! use hiptile::build::{Targets, compile};
//!
//! compile(&["hip/matmul.hip"], &Targets::from_env()?)?;
//! # Ok::<(), hiptile::build::BuildError>(())
//! ```
//!
//! [`include_module!("matmul")`](crate::include_module) then embeds the result.

mod bundle;
mod compilers;
mod job;

use std::path::{Path, PathBuf};
use std::{env, fmt, fs, io};

use self::compilers::Compiler;
pub use self::compilers::find_hip_include_dir;
use self::job::Job;
use crate::descriptor::AmdArch;

/// The only NVIDIA target.
const HOPPER: &str = "sm_90a";

/// A kernel build failure. `Debug` prints the plain message, for a build script's `main` to return.
pub struct BuildError(String);

impl fmt::Display for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BuildError {}

fn make_io_error(path: &Path) -> impl Fn(io::Error) -> BuildError {
    move |error| BuildError(format!("{}: {error}", path.display()))
}

/// The GPUs to compile for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Targets {
    /// AMD architectures, all in one bundle.
    pub amd: Vec<AmdArch>,
    /// Whether to build for NVIDIA's sm_90a.
    pub hopper: bool,
}

impl Targets {
    /// The targets enabled by the calling crate's `rocm` and `cuda` features. The AMD architectures
    /// are those of `HIPTILE_ARCHS`, or else all that are not [generic](AmdArch::is_generic).
    pub fn from_env() -> Result<Self, BuildError> {
        let mut default_archs = AmdArch::ALL.to_vec();
        default_archs.retain(|arch| !arch.is_generic());
        Self::from_env_or(&default_archs)
    }

    /// Like [`from_env`](Self::from_env), with `default_archs` unless `HIPTILE_ARCHS` is set.
    pub fn from_env_or(default_archs: &[AmdArch]) -> Result<Self, BuildError> {
        let has_feature = |name| env::var_os(format!("CARGO_FEATURE_{name}")).is_some();
        let mut amd = Vec::new();
        if has_feature("ROCM") {
            amd = read_amd_archs(default_archs)?;
        }
        Ok(Self {
            amd,
            hopper: has_feature("CUDA"),
        })
    }

    /// Lists the compilers that [`compile`] would use: one line for each, with its targets, path and
    /// version.
    pub fn describe_compilers(&self) -> Result<String, BuildError> {
        let compilers = self.find_compilers()?;
        let lines = compilers
            .chunk_by(|a, b| a.program == b.program)
            .map(|group| {
                let targets: Vec<_> = group.iter().map(|compiler| compiler.target).collect();
                format!("  {}: {}", targets.join(", "), group[0].describe())
            });
        Ok(lines.collect::<Vec<_>>().join("\n"))
    }

    /// One compiler for each target. nvcc is first, because its jobs are the longest.
    fn find_compilers(&self) -> Result<Vec<Compiler>, BuildError> {
        let nvcc = self.hopper.then(compilers::find_nvcc).transpose()?;
        let clangs = compilers::find_clangs(&self.amd)?;
        Ok(nvcc.into_iter().chain(clangs).collect())
    }
}

impl fmt::Display for Targets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self
            .amd
            .iter()
            .map(|arch| arch.name())
            .chain(self.hopper.then_some(HOPPER));
        f.write_str(&names.collect::<Vec<_>>().join(", "))
    }
}

/// The architectures of `HIPTILE_ARCHS`, or `default_archs` if it names none.
pub(crate) fn read_amd_archs(default_archs: &[AmdArch]) -> Result<Vec<AmdArch>, BuildError> {
    let mut archs = parse_amd_archs(&read_env_variable("HIPTILE_ARCHS").unwrap_or_default())?;
    if archs.is_empty() {
        archs.extend(default_archs);
    }
    Ok(archs)
}

/// Parses a `list` such as `gfx942,gfx950`.
fn parse_amd_archs(list: &str) -> Result<Vec<AmdArch>, BuildError> {
    let names = list
        .split([',', ';', ' '])
        .filter(|name| !name.is_empty() && *name != HOPPER);
    let requested_archs = names.map(str::parse).collect::<Result<Vec<AmdArch>, _>>();
    let requested_archs =
        requested_archs.map_err(|error| BuildError(format!("HIPTILE_ARCHS: {error}")))?;
    Ok(AmdArch::ALL
        .into_iter()
        .filter(|arch| requested_archs.contains(arch))
        .collect())
}

/// Reads the environment variable `name`, and tells Cargo to rerun the build script if it changes.
fn read_env_variable(name: &str) -> Option<String> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The include directory that contains `hiptile/*.hpp`.
pub fn include_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("include")
}

fn get_out_dir() -> Result<PathBuf, BuildError> {
    let make_error = || BuildError("OUT_DIR is not set: call this from a build script".into());
    env::var_os("OUT_DIR")
        .map(PathBuf::from)
        .ok_or_else(make_error)
}

/// Writes `header`, such as a [`CppHeader`](crate::descriptor::CppHeader), to `$OUT_DIR/name`, so that
/// sources passed to [`compile`] can `#include <name>`.
pub fn write_header(name: &str, header: &impl fmt::Display) -> Result<(), BuildError> {
    let path = get_out_dir()?.join(name);
    fs::write(&path, header.to_string()).map_err(make_io_error(&path))
}

/// Compiles each of `sources` for `targets` into a module named after its file stem, with hiptile's
/// headers on the include path.
///
/// Cargo reruns the build script when any file in a source's directory changes. A source is then
/// compiled again only for the targets on which its preprocessed text differs.
pub fn compile(sources: &[impl AsRef<Path>], targets: &Targets) -> Result<(), BuildError> {
    let out_dir = get_out_dir()?;
    let cache_dir = read_env_variable("HIPTILE_KERNEL_CACHE")
        .map_or_else(|| out_dir.join("kernel_cache"), PathBuf::from);
    let mut compilers = targets.find_compilers()?;
    // Clippy runs build scripts separately from real builds, and needs no machine code.
    if cfg!(clippy) {
        compilers.clear();
    }
    let mut jobs = Vec::new();
    for compiler in &compilers {
        jobs.extend(sources.iter().map(|source| Job {
            compiler,
            source: source.as_ref(),
            out_dir: &out_dir,
            cache_dir: &cache_dir,
        }));
    }
    job::run_jobs(&jobs)?;

    for source in sources.iter().map(AsRef::as_ref) {
        let directory = source
            .parent()
            .filter(|directory| !directory.as_os_str().is_empty());
        println!(
            "cargo:rerun-if-changed={}",
            directory.unwrap_or(source).display()
        );
        write_module(source, &jobs, &out_dir)?;
    }
    Ok(())
}

/// Writes the images that `include_module!` embeds for `source`. An empty one marks a back end that
/// is not built.
fn write_module(source: &Path, jobs: &[Job<'_>], out_dir: &Path) -> Result<(), BuildError> {
    let (mut code_objects, mut rocm_image, mut cuda_image) = (Vec::new(), Vec::new(), Vec::new());
    for job in jobs.iter().filter(|job| job.source == source) {
        match job.compiler.target {
            HOPPER => cuda_image = job.read_image()?,
            target => code_objects.push((target, job.read_image()?)),
        }
    }
    if !code_objects.is_empty() {
        rocm_image = bundle::bundle_code_objects(&code_objects);
    }
    let name = source.file_stem().unwrap_or_default().display();
    for (backend, image) in [("rocm", rocm_image), ("cuda", cuda_image)] {
        let path = out_dir.join(format!("{name}.{backend}"));
        fs::write(&path, image).map_err(make_io_error(&path))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arch_list_restricts_the_amd_targets() {
        use AmdArch::{Gfx942, Gfx950};
        assert_eq!(
            parse_amd_archs("gfx950, gfx942;gfx942,sm_90a").unwrap(),
            [Gfx942, Gfx950]
        );
        assert_eq!(parse_amd_archs("").unwrap(), []);
        assert!(
            parse_amd_archs("gfx942,gfx803")
                .unwrap_err()
                .to_string()
                .contains("gfx803")
        );
    }
}
