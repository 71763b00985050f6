//! The functions of `include/hiptile.h`. The header states their preconditions.
//!
//! A pointer argument is an `Option<&_>`, which has a pointer's layout, so that a null one is an error.

mod arguments;
#[allow(non_camel_case_types, dead_code, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod bindings;
mod cache;
mod options;
mod prefill;
mod tensor;
mod views;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::bindings::*;
use crate::{Error, Result};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs `body`, and converts an error or a panic to a status and the thread's last error message.
fn catch_errors(body: impl FnOnce() -> Result<()>) -> hiptile_status {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return HIPTILE_OK as hiptile_status,
        Ok(Err(error)) => (to_status(&error), error.to_string()),
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let text = formatted
                .or_else(|| panic.downcast_ref().copied())
                .unwrap_or_default();
            (
                HIPTILE_INTERNAL_ERROR,
                format!("internal error in hiptile: {text}"),
            )
        }
    };
    // `LAST_ERROR` is already destroyed if the thread is exiting.
    let _ = LAST_ERROR
        .try_with(|last_error| last_error.replace(CString::new(message).unwrap_or_default()));
    status as hiptile_status
}

fn to_status(error: &Error) -> u32 {
    match error {
        Error::Sequence { .. } | Error::PageId { .. } => HIPTILE_INVALID_BATCH,
        Error::OutOfMemory { .. } => HIPTILE_OUT_OF_MEMORY,
        Error::NoDevice { .. } => HIPTILE_NO_DEVICE,
        Error::Driver { .. } => HIPTILE_DRIVER_ERROR,
        _ => HIPTILE_INVALID_ARGUMENT,
    }
}

fn invalid_argument(
    name: &'static str,
    value: impl ToString,
    expected: impl Into<String>,
) -> Error {
    Error::Argument {
        name,
        value: value.to_string(),
        expected: expected.into(),
    }
}

fn require_non_null<T>(name: &'static str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| invalid_argument(name, "NULL", "it is required"))
}

/// # Safety
/// `pointer` must be null or point to `count` elements.
unsafe fn import_slice<'a, T>(pointer: *const T, count: u32) -> Option<&'a [T]> {
    // SAFETY: a non-null `pointer` points to `count` elements.
    (!pointer.is_null()).then(|| unsafe { std::slice::from_raw_parts(pointer, count as usize) })
}

/// # Safety
/// `pointer` must be null or point to a NUL-terminated string.
unsafe fn import_c_string<'a>(name: &'static str, pointer: *const c_char) -> Result<&'a CStr> {
    // SAFETY: a non-null `pointer` points to a NUL-terminated string.
    require_non_null(
        name,
        (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }),
    )
}

#[unsafe(no_mangle)]
extern "C" fn hiptile_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn hiptile_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|last_error| last_error.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn hiptile_device_count(
    backend: hiptile_backend,
    count: Option<&mut MaybeUninit<i32>>,
) -> hiptile_status {
    catch_errors(|| {
        let count = require_non_null("count", count)?.write(0);
        *count = tensor::import_backend(backend)?.device_count()? as i32;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hiptile_set_num_threads(count: i32) -> hiptile_status {
    catch_errors(|| {
        let count = usize::try_from(count)
            .map_err(|_| invalid_argument("count", count, "it must be positive"))?;
        crate::set_num_threads(count)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hiptile_get_num_threads() -> i32 {
    crate::get_num_threads() as i32
}

#[unsafe(no_mangle)]
extern "C" fn hiptile_check_errors(device: Option<&hiptile_device>) -> hiptile_status {
    catch_errors(|| {
        device.map_or_else(crate::check_all_errors, |device| {
            crate::check_errors(device.to_device()?)
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(
            catch_errors(|| panic!("row {}", 7)),
            HIPTILE_INTERNAL_ERROR as i32
        );
        LAST_ERROR.with_borrow(|last_error| {
            assert_eq!(last_error.as_c_str(), c"internal error in hiptile: row 7")
        });
    }
}
