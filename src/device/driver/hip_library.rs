//! Locates and loads `libamdhip64`.
//!
//! A second copy of the runtime would know none of the streams and allocations of the first, so a copy
//! that the process has already loaded always takes precedence.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, error};

use libloading::os::unix::{Library, RTLD_LAZY};

use super::dynamic::Symbol;

/// The SONAMEs of ROCm 7 and ROCm 6, then the link to any other version.
const FILE_NAMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

/// The runtime, which is never unloaded, or the reason why it could not be loaded.
pub(super) fn get_library() -> Result<&'static Library, &'static str> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    let library =
        LIBRARY.get_or_init(|| open_loaded_library().unwrap_or_else(load_installed_library));
    library.as_ref().map_err(String::as_str)
}

pub(super) fn find_symbol(name: &str) -> Option<Symbol> {
    find_symbol_in(get_library().ok()?, name)
}

fn find_symbol_in(library: &Library, name: &str) -> Option<Symbol> {
    // SAFETY: `name` is a function, and a `Symbol` is cast to its signature before a call.
    unsafe { library.get::<Symbol>(name) }
        .ok()
        .map(|symbol| *symbol)
}

/// Returns `None` if the process has not loaded HIP.
fn open_loaded_library() -> Option<Result<Library, String>> {
    // The global scope has a linked or preloaded runtime, and the wrappers of a profiler.
    let global_scope = Library::this();
    if find_symbol_in(&global_scope, "hipRuntimeGetVersion").is_some() {
        return Some(Ok(global_scope));
    }
    // A Python package loads its copy with `RTLD_LOCAL`.
    find_loaded_path().map(|path| open_library(&path, libc::RTLD_NOLOAD))
}

/// The path of the first loaded object whose file name starts with `libamdhip64`.
fn find_loaded_path() -> Option<PathBuf> {
    unsafe extern "C" fn visit_object(
        object: *mut libc::dl_phdr_info,
        _: usize,
        result: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid `object`, whose name is a C string.
        let path = unsafe { CStr::from_ptr((*object).dlpi_name) };
        let path = Path::new(OsStr::from_bytes(path.to_bytes()));
        let file_name = path.file_name().unwrap_or_default();
        let is_match = file_name.as_bytes().starts_with(b"libamdhip64");
        if is_match {
            // SAFETY: `result` points to `loaded_path` below.
            unsafe { *result.cast() = Some(path.to_owned()) };
        }
        is_match.into()
    }

    let mut loaded_path: Option<PathBuf> = None;
    // SAFETY: `loaded_path` outlives the call, and has the type that `visit_object` writes.
    unsafe { libc::dl_iterate_phdr(Some(visit_object), (&raw mut loaded_path).cast()) };
    loaded_path
}

/// Tries the loader's search path, then `$ROCM_PATH/lib`, `$HIP_PATH/lib` and `/opt/rocm/lib`.
fn load_installed_library() -> Result<Library, String> {
    let roots = ["ROCM_PATH", "HIP_PATH"]
        .into_iter()
        .filter_map(env::var_os);
    let roots = roots
        .filter(|root| !root.is_empty())
        .chain(["/opt/rocm".into()]);
    let directories = roots.map(|root| Path::new(&root).join("lib"));
    let mut failures = Vec::new();
    for directory in [PathBuf::new()].into_iter().chain(directories) {
        for path in FILE_NAMES.map(|name| directory.join(name)) {
            match open_library(&path, 0) {
                Ok(library) => return Ok(library),
                // A runtime that is absent needs no message. One that lacks a dependency does.
                Err(message)
                    if message.starts_with(&format!("{}: cannot open", path.display())) => {}
                Err(message) => failures.push(message),
            }
        }
    }
    Err(match failures.first() {
        Some(failure) => format!("the HIP runtime could not be loaded: {failure}"),
        None => "libamdhip64 was not found; install ROCm 6 or 7, and set ROCM_PATH unless it is in /opt/rocm".into(),
    })
}

/// The error is the message of `dlerror`.
fn open_library(path: &Path, flags: c_int) -> Result<Library, String> {
    // SAFETY: HIP's initializers have no preconditions.
    unsafe { Library::open(Some(path), RTLD_LAZY | flags) }
        .map_err(|error| error::Error::source(&error).unwrap_or(&error).to_string())
}
