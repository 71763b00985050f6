//! Workspace memory from a framework's allocator.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use hiptile::device::{Allocation, Allocator};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::error::store_allocator_exception;

pub struct FrameworkAllocator {
    allocate_workspace: Py<PyAny>,
    get_graph_resources: Py<PyAny>,
    has_graph_pools: bool,
}

impl FrameworkAllocator {
    /// The allocator of a `_frameworks.FrameworkHooks`, if it has one.
    pub fn from_hooks(hooks: &Bound<'_, PyAny>) -> PyResult<Option<Arc<dyn Allocator>>> {
        if !hooks.getattr("has_allocator")?.is_truthy()? {
            return Ok(None);
        }
        Ok(Some(Arc::new(Self {
            allocate_workspace: hooks.getattr("allocate_workspace")?.unbind(),
            get_graph_resources: hooks.getattr("get_graph_resources")?.unbind(),
            has_graph_pools: hooks.getattr("has_graph_pools")?.is_truthy()?,
        })))
    }
}

// SAFETY: PyTorch and CuPy align to at least 256 bytes, keep memory while its owner is referenced, and
// reuse it only in the order of the stream that was current at the allocation. A graph object drops its
// resources only when it is collected.
unsafe impl Allocator for FrameworkAllocator {
    fn allocate(
        &self,
        device_index: usize,
        byte_count: usize,
    ) -> hiptile::Result<Option<Allocation>> {
        // The caller may hold a plan's mutex. No thread waits for that mutex with the GIL.
        let memory = Python::attach(|py| {
            let result = self
                .allocate_workspace
                .bind(py)
                .call1((device_index, byte_count))?;
            result.extract::<Option<(u64, Py<PyAny>)>>()
        });
        Ok(memory
            .map_err(store_allocator_exception)?
            .map(|(address, owner)| Allocation {
                address,
                owner: Box::new(DeferredReference(Some(owner))),
            }))
    }

    fn supports_capture(&self) -> bool {
        self.has_graph_pools
    }

    fn attach_to_graph(
        &self,
        device_index: usize,
        resources: Box<dyn Send>,
    ) -> hiptile::Result<bool> {
        let attach = |py: Python<'_>| {
            let list = self.get_graph_resources.bind(py).call1((device_index,))?;
            if list.is_none() {
                return Ok(false);
            }
            let resources = GraphResources {
                _resources: Mutex::new(resources),
            };
            list.cast::<PyList>()?.append(resources).map(|()| true)
        };
        Python::attach(attach).map_err(store_allocator_exception)
    }
}

#[pyclass(frozen, module = "hiptile._core")]
struct GraphResources {
    _resources: Mutex<Box<dyn Send>>,
}

/// Calls `free(address)` when it is collected, faster than a `__del__` method would.
#[pyclass(frozen, module = "hiptile._core")]
pub struct Deleter {
    free: Py<PyAny>,
    address: u64,
}

#[pymethods]
impl Deleter {
    #[new]
    fn new(free: Py<PyAny>, address: u64) -> Self {
        Self { free, address }
    }
}

impl Drop for Deleter {
    fn drop(&mut self) {
        Python::attach(|py| {
            // An object can be collected while an exception propagates.
            let pending_exception = PyErr::take(py);
            if let Err(exception) = self.free.call1(py, (self.address,)) {
                exception.write_unraisable(py, None);
            }
            if let Some(exception) = pending_exception {
                exception.restore(py);
            }
        });
    }
}

/// A reference that can be dropped without waiting for the GIL.
///
/// PyO3 defers such a drop until a call into this module next holds the GIL. On a Python thread that is
/// the current call. For the library's background thread it may be never, so the interpreter does it.
struct DeferredReference(Option<Py<PyAny>>);

impl Drop for DeferredReference {
    fn drop(&mut self) {
        extern "C" fn release_reference(object: *mut c_void) -> c_int {
            // SAFETY: a pending call holds the GIL, and this one owns a reference to `object`.
            unsafe { ffi::Py_DecRef(object.cast()) };
            0
        }

        let Some(object) = self.0.take() else { return };
        // SAFETY: none of these functions needs the GIL, and the last two run only while the interpreter
        // is initialized.
        let is_scheduled = unsafe {
            ffi::Py_IsInitialized() != 0
                && ffi::PyGILState_GetThisThreadState().is_null()
                && ffi::Py_AddPendingCall(Some(release_reference), object.as_ptr().cast()) == 0
        };
        if is_scheduled {
            std::mem::forget(object);
        }
    }
}
