//! The thread count, and Ctrl-C during a CPU call.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{store_signal_exception, to_exception};

/// Sets the maximum number of threads that a CPU call uses, from 1 to 4096, for the whole process.
///
/// Results do not depend on it.
#[pyfunction]
pub fn set_num_threads(count: i64) -> PyResult<()> {
    let count = usize::try_from(count).map_err(|_| {
        PyValueError::new_err(format!("`count` is {count}, but it must be positive"))
    })?;
    hiptile::set_num_threads(count).map_err(to_exception)
}

/// The maximum number of threads that a CPU call uses.
///
/// The default is `OMP_NUM_THREADS` if that is set, and otherwise the number of available processors.
#[pyfunction]
pub fn get_num_threads() -> usize {
    hiptile::get_num_threads()
}

/// The interrupt hook: runs the pending signal handlers, and returns whether one of them raised.
pub fn run_signal_handlers() -> bool {
    // Python runs handlers only on the main thread, so the others need not wait for the GIL.
    #[cfg(target_os = "linux")]
    // SAFETY: `gettid` takes no arguments and cannot fail.
    if unsafe { libc::syscall(libc::SYS_gettid) } as u32 != std::process::id() {
        return false;
    }
    let exception = Python::try_attach(|py| py.check_signals().err()).flatten();
    exception.map(store_signal_exception).is_some()
}
