//! Converts between the library's errors and Python exceptions.

use std::cell::Cell;

use hiptile::Error;
use pyo3::exceptions::{
    PyKeyboardInterrupt, PyMemoryError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

const ALLOCATOR_CALL_NAME: &str = "the framework's allocator";

thread_local! {
    /// What a signal handler or an allocator hook raised, until the library returns the matching error.
    static CALLBACK_EXCEPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Saves `exception`, which [`to_exception`] returns for the next `Error::Interrupted`.
pub fn store_signal_exception(exception: PyErr) {
    CALLBACK_EXCEPTION.set(Some(exception));
}

/// Saves `exception`, and returns an error that [`to_exception`] converts back to it.
pub fn store_allocator_exception(exception: PyErr) -> Error {
    let message = exception.to_string();
    CALLBACK_EXCEPTION.set(Some(exception));
    Error::Driver {
        call: ALLOCATOR_CALL_NAME,
        message,
    }
}

pub fn to_exception(error: Error) -> PyErr {
    create_exception(&error, error.to_string())
}

/// As [`to_exception`], with the argument's `name` before the message.
pub fn to_argument_exception(name: &str) -> impl Fn(Error) -> PyErr {
    move |error| create_exception(&error, format!("`{name}`: {error}"))
}

fn create_exception(error: &Error, message: String) -> PyErr {
    match error {
        Error::Interrupted => CALLBACK_EXCEPTION
            .take()
            .unwrap_or_else(|| PyKeyboardInterrupt::new_err(())),
        Error::Driver {
            call: ALLOCATOR_CALL_NAME,
            ..
        } => CALLBACK_EXCEPTION
            .take()
            .unwrap_or_else(|| PyRuntimeError::new_err(message)),
        Error::Type { .. } => PyTypeError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        Error::NoDevice { .. } | Error::Driver { .. } => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

#[pyfunction]
pub fn check_errors(py: Python<'_>, device: Option<&str>) -> PyResult<()> {
    py.detach(|| {
        device.map_or_else(hiptile::check_all_errors, |name| {
            hiptile::check_errors(name.parse()?)
        })
    })
    .map_err(to_exception)
}
