//! Finding ROCm and the GPU compilers.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{BuildError, HOPPER, read_env_variable};
use crate::descriptor::AmdArch;

/// ROCm 7.0's. Older ones do not compile the kernels.
const MIN_CLANG_VERSION: u32 = 20;

/// A program, and the flags that make it turn a HIP source into a loadable image for one target.
pub(super) struct Compiler {
    pub program: PathBuf,
    /// The output of `--version`.
    pub version: String,
    pub target: &'static str,
    pub flags: Vec<String>,
    pub compile_flags: &'static [&'static str],
    /// Flags that print the preprocessed source without line markers, which contain paths.
    pub preprocess_flags: &'static [&'static str],
}

impl Compiler {
    pub fn make_command(&self, mode_flags: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.flags).args(["-std=c++20", "-O3"]);
        command.args(mode_flags);
        command
    }

    /// The program and the version line of its `--version`.
    pub fn describe(&self) -> String {
        let is_version_line = |line: &&str| line.contains("version") || line.contains("release");
        let line = self.version.lines().find(is_version_line);
        format!("{}: {}", self.program.display(), line.unwrap_or_default())
    }
}

/// The directories that may contain ROCm, in the order in which hip-sys searches them. AMD's Python
/// packages are only found through `hipconfig`.
fn list_rocm_roots() -> Vec<PathBuf> {
    let hipconfig_root = run_probe(Command::new("hipconfig").arg("-p"));
    let roots = hipconfig_root.map(|root| root.trim().to_owned());
    roots
        .into_iter()
        .filter(|root| !root.is_empty())
        .chain(
            ["HIP_PATH", "ROCM_PATH"]
                .into_iter()
                .filter_map(read_env_variable),
        )
        .chain(["/opt/rocm".into(), "/opt/rocm/hip".into()])
        .map(PathBuf::from)
        .collect()
}

/// The include directory that contains `hip/hip_runtime_api.h`, which the `rocm` feature needs.
pub fn find_hip_include_dir() -> Result<PathBuf, BuildError> {
    let roots = list_rocm_roots();
    let mut directories = roots.iter().map(|root| root.join("include"));
    directories
        .find(|directory| directory.join("hip/hip_runtime_api.h").is_file())
        .ok_or_else(|| {
            BuildError(format!(
                "include/hip/hip_runtime_api.h is in none of {roots:?}. \
                 Install ROCm, and set ROCM_PATH or put its hipconfig on the path."
            ))
        })
}

/// Finds a clang for each of `archs`: that of `HIPTILE_CLANG_<ARCH>` or `HIPTILE_CLANG`, else the first
/// of ROCm's and those on the path that is recent enough, and that compiles and links for the target.
pub(super) fn find_clangs(archs: &[AmdArch]) -> Result<Vec<Compiler>, BuildError> {
    if archs.is_empty() {
        return Ok(Vec::new());
    }
    let roots = list_rocm_roots().into_iter();
    let names = [
        "amdclang", "clang-22", "clang-23", "clang-21", "clang-20", "clang",
    ];
    let defaults: Vec<_> = roots
        .flat_map(|root| ["llvm/bin/clang", "lib/llvm/bin/clang"].map(|path| root.join(path)))
        .filter(|path| path.exists())
        .chain(names.map(PathBuf::from))
        .collect();
    let find_clang = |&arch: &AmdArch| {
        let suffix = arch.name().to_uppercase().replace('-', "_");
        let override_path = read_env_variable(&format!("HIPTILE_CLANG_{suffix}"))
            .or_else(|| read_env_variable("HIPTILE_CLANG"));
        let probe = |program: &Path| probe_clang(program, arch);
        find_compiler(override_path, &defaults, probe).map_err(|failures| {
            BuildError(format!(
                "the `rocm` feature needs clang {MIN_CLANG_VERSION} or later, with lld, to compile for {arch}. Tried:\n\
                 {failures}\
                 Install ROCm 7, or `apt install clang-22 lld-22`, or set HIPTILE_CLANG to such a clang."
            ))
        })
    };
    archs.iter().map(find_clang).collect()
}

fn probe_clang(program: &Path, arch: AmdArch) -> Result<Compiler, String> {
    let version = read_version(program)?;
    let (_, suffix) = version
        .split_once("clang version ")
        .ok_or("it is not clang")?;
    let number = suffix.split_whitespace().next().unwrap_or_default();
    let major = number
        .split('.')
        .next()
        .and_then(|major| major.parse().ok());
    if major < Some(MIN_CLANG_VERSION) {
        return Err(format!("clang {number} is older than {MIN_CLANG_VERSION}"));
    }

    let target = format!("--offload-arch={arch}");
    let mut flags = vec![
        "-x",
        "hip",
        "--cuda-device-only",
        "--no-gpu-bundle-output",
        "-nogpulib",
        "-nogpuinc",
        "-ffreestanding",
        // Packed f32 instructions do not run beside MFMA, and pairing their operands costs moves and
        // registers. The driver of clang 20 ignores the first flag for device code.
        "-fno-slp-vectorize",
        "-mllvm",
        "-vectorize-slp=false",
        "-Wall",
        &target,
    ];
    if arch.is_generic() {
        // Generic targets need this version. clang 20 defaults to 5, and its driver warns about 6.
        flags.extend(["-Xclang", "-mcode-object-version=6"]);
    }
    let compiler = Compiler {
        program: program.into(),
        version,
        target: arch.name(),
        flags: flags.into_iter().map(String::from).collect(),
        compile_flags: &[],
        preprocess_flags: &["-E", "-P"],
    };
    // Standard input is an empty source file.
    if !run_probe(&mut compiler.make_command(&["-o", "-", "-"]))?.starts_with("\x7fELF") {
        return Err("its output is not a code object".into());
    }
    Ok(compiler)
}

/// `HIPTILE_NVCC`, else the CUDA toolkit's nvcc, else one on the path.
pub(super) fn find_nvcc() -> Result<Compiler, BuildError> {
    let roots = ["CUDA_PATH", "CUDA_HOME"]
        .into_iter()
        .filter_map(read_env_variable);
    let defaults: Vec<_> = roots
        .map(|root| Path::new(&root).join("bin/nvcc"))
        .chain(["nvcc", "/usr/local/cuda/bin/nvcc"].map(PathBuf::from))
        .collect();
    find_compiler(read_env_variable("HIPTILE_NVCC"), &defaults, probe_nvcc).map_err(|failures| {
        BuildError(format!(
            "the `cuda` feature needs an nvcc that compiles for {HOPPER}. Tried:\n\
             {failures}\
             Install the CUDA 13 toolkit, or `pip install 'cuda-toolkit[nvcc,cccl]==13.0.*'` and set\n\
             HIPTILE_NVCC to its nvidia/cu13/bin/nvcc."
        ))
    })
}

fn probe_nvcc(program: &Path) -> Result<Compiler, String> {
    let target = format!("-gencode=arch=compute_90a,code={HOPPER}");
    let flags = ["-x", "cu", &target, "--expt-relaxed-constexpr"];
    let compiler = Compiler {
        program: program.into(),
        version: read_version(program)?,
        target: HOPPER,
        flags: flags.map(String::from).into(),
        compile_flags: &["-cubin", "-Xptxas=--warn-on-spills"],
        preprocess_flags: &["-E", "-Xcompiler=-P"],
    };
    // An empty source fails before CUDA 12, which brought sm_90a and C++20, and with an unsupported
    // host compiler.
    run_probe(compiler.make_command(compiler.preprocess_flags).arg("-"))?;
    Ok(compiler)
}

fn read_version(program: &Path) -> Result<String, String> {
    run_probe(Command::new(program).arg("--version"))
}

/// Returns the standard output of `command`, or the line of its first error.
fn run_probe(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| error.to_string())?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let message = String::from_utf8_lossy(&output.stderr);
    let first_error = message.lines().find(|line| line.contains("error"));
    let line = first_error.or(message.lines().next());
    Err(line.map_or_else(|| output.status.to_string(), String::from))
}

/// The compiler at `override_path`, or else the first of `defaults`, if `probe` accepts it. The error
/// has one line for each candidate, with the cause of its failure.
fn find_compiler(
    override_path: Option<String>,
    defaults: &[PathBuf],
    probe: impl Fn(&Path) -> Result<Compiler, String>,
) -> Result<Compiler, String> {
    let candidates = override_path.map_or_else(|| defaults.to_vec(), |path| vec![path.into()]);
    let mut failures = String::new();
    for program in candidates {
        match probe(&program) {
            Ok(compiler) => return Ok(compiler),
            Err(cause) => failures += &format!("  {}: {cause}\n", program.display()),
        }
    }
    Err(failures)
}
