//! What all HIP entry points share: initialization, error injection and out-parameters.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use super::config::Config;
use super::error::*;
use super::runtime::Runtime;

/// An out-parameter. It has the ABI of a pointer, and `None` is null.
pub type OutParam<'a, T> = Option<&'a mut MaybeUninit<T>>;

static RUNTIME: LazyLock<HipResult<Runtime>> = LazyLock::new(|| {
    let config =
        Config::from_environment().map_err(|error| hipErrorNoDevice.with_diagnostic(error));
    config.map(Runtime::new)
});

thread_local! {
    /// The name of the function whose next call fails, and its error.
    static INJECTED_ERROR: Cell<Option<(&'static CStr, HipError)>> = const { Cell::new(None) };
}

/// Fails if an environment variable is invalid.
pub fn get_runtime() -> HipResult<&'static Runtime> {
    RUNTIME.as_ref().map_err(|&error| error)
}

/// Runs `body`, which implements the function `name`, and converts its result to a `hipError_t`.
pub fn run_entry_point(name: &str, body: impl FnOnce(&'static Runtime) -> HipResult) -> c_int {
    let runtime = match get_runtime() {
        Ok(runtime) => runtime,
        Err(error) => return record_result(Err(error), true),
    };
    let result = match INJECTED_ERROR.get() {
        Some((function, error)) if function.to_bytes() == name.as_bytes() => {
            INJECTED_ERROR.set(None);
            Err(error)
        }
        _ => body(runtime),
    };
    record_result(result, runtime.config.version.has_sticky_error())
}

pub fn write_output<T>(out: OutParam<T>, value: T) -> HipResult {
    out.ok_or(hipErrorInvalidValue)?.write(value);
    Ok(())
}

/// Defines exported C functions. The first parameter binds the [`Runtime`], and the body returns a
/// [`HipResult`].
macro_rules! define_entry_points {
    ($(fn $name:ident($runtime:pat $(, $argument:tt: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            $crate::hip::entry_point::run_entry_point(stringify!($name), |$runtime| $body)
        }
    )*};
}

pub(super) use define_entry_points;

/// Makes this thread's next call of `function` return `code` and have no other effect.
#[unsafe(no_mangle)]
unsafe extern "C" fn hiptileEmulatorFailNext(function: *const c_char, code: c_int) {
    // SAFETY: the caller guarantees that `function` is NUL-terminated.
    let function = leak_c_string(unsafe { CStr::from_ptr(function) }.to_bytes());
    INJECTED_ERROR.set(Some((function, HipError::from_code(code))));
}
