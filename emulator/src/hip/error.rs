//! Error codes, their messages, and each thread's last error.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;

use crate::{Check, EmulatorError};

/// A `hipError_t` other than `hipSuccess`, and its text for `hipGetErrorString`.
#[derive(Clone, Copy)]
pub struct HipError {
    code: c_int,
    message: Option<&'static CStr>,
}

pub type HipResult<T = ()> = Result<T, HipError>;

macro_rules! define_error_codes {
    ($($name:ident = $code:literal,)*) => {
        $(#[allow(non_upper_case_globals)]
        pub const $name: HipError = HipError::from_code($code);)*

        const ERROR_NAMES: &[(c_int, &str)] = &[(0, "hipSuccess"), $(($name.code, stringify!($name))),*];
    };
}

define_error_codes! {
    hipErrorInvalidValue = 1,
    hipErrorOutOfMemory = 2,
    hipErrorInvalidConfiguration = 9,
    hipErrorNoDevice = 100,
    hipErrorInvalidDevice = 101,
    hipErrorInvalidImage = 200,
    hipErrorNoBinaryForGpu = 209,
    hipErrorInvalidHandle = 400,
    hipErrorIllegalState = 401,
    hipErrorNotFound = 500,
    hipErrorNotReady = 600,
    hipErrorContextIsDestroyed = 709,
    hipErrorLaunchFailure = 719,
    hipErrorStreamCaptureUnsupported = 900,
    hipErrorStreamCaptureInvalidated = 901,
    hipErrorStreamCaptureMerge = 902,
    hipErrorStreamCaptureUnmatched = 903,
    hipErrorStreamCaptureUnjoined = 904,
    hipErrorStreamCaptureIsolation = 905,
    hipErrorStreamCaptureImplicit = 906,
    hipErrorCapturedEvent = 907,
    hipErrorStreamCaptureWrongThread = 908,
    hipErrorInvalidChannelDescriptor = 911,
    hipErrorInvalidTexture = 912,
}

thread_local! {
    /// The value of `hipGetLastError`.
    static LAST_ERROR_CODE: Cell<c_int> = const { Cell::new(0) };
    /// The result of the last call that failed, for `hipGetErrorString`.
    static LAST_FAILURE: Cell<Option<HipError>> = const { Cell::new(None) };
}

/// Returns `text` as a C string with a static lifetime, like the strings that HIP returns.
pub fn leak_c_string(text: impl Into<Vec<u8>>) -> &'static CStr {
    Box::leak(CString::new(text).unwrap_or_default().into_boxed_c_str())
}

impl HipError {
    pub const fn from_code(code: c_int) -> Self {
        Self {
            code,
            message: None,
        }
    }

    /// Attaches `message`, and prints it in case the caller ignores the error.
    pub fn with_diagnostic(self, message: impl Display) -> Self {
        eprintln!("emulator: {message}");
        Self {
            message: Some(leak_c_string(message.to_string())),
            ..self
        }
    }
}

impl From<Box<EmulatorError>> for HipError {
    fn from(error: Box<EmulatorError>) -> Self {
        let hip_error = match error.check {
            Check::Launch => hipErrorInvalidConfiguration,
            Check::Bounds if error.location.is_none() => hipErrorInvalidValue,
            _ => hipErrorLaunchFailure,
        };
        hip_error.with_diagnostic(error)
    }
}

/// Updates the thread's last error with the `result` of a call, and returns its code.
///
/// With `is_sticky`, success and `hipErrorNotReady` preserve an earlier error (`HIP_RETURN`,
/// hip_internal.hpp).
pub fn record_result(result: HipResult, is_sticky: bool) -> c_int {
    let code = result.map_or_else(|error| error.code, |()| 0);
    if !is_sticky || code != 0 && code != hipErrorNotReady.code {
        LAST_ERROR_CODE.set(code);
    }
    if result.is_err() {
        LAST_FAILURE.set(result.err());
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> c_int {
    LAST_ERROR_CODE.take()
}

#[unsafe(no_mangle)]
extern "C" fn hipPeekAtLastError() -> c_int {
    LAST_ERROR_CODE.get()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: c_int) -> *const c_char {
    let entry = ERROR_NAMES.iter().find(|entry| entry.0 == code);
    leak_c_string(entry.map_or("hipErrorUnknown", |entry| entry.1)).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(code: c_int) -> *const c_char {
    let failure = LAST_FAILURE.get().filter(|error| error.code == code);
    let message = failure.and_then(|error| error.message);
    message.map_or_else(|| hipGetErrorName(code), CStr::as_ptr)
}
