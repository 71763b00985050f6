//! The framework of an array type. The hooks of each framework are in `hiptile/_frameworks.py`.

use std::mem::MaybeUninit;
use std::sync::Arc;

use dlpark::ffi::{
    DLPACK_MAJOR_VERSION, DLPackDLTensorFromPyObjectNoSync, DLPackExchangeAPI, DLTensor,
};
use hiptile::device::Allocator;
use hiptile::{Device, Stream};
use once_cell::race::OnceBox;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyType};

use crate::allocator::FrameworkAllocator;
use crate::intern::intern;

/// The hooks and DLPack entry points for one array type.
#[pyclass(frozen, module = "hiptile._core")]
pub struct Framework {
    /// A `_frameworks.FrameworkHooks`.
    hooks: Py<PyAny>,
    get_dltensor: DLPackDLTensorFromPyObjectNoSync,
    array_type: Py<PyType>,
    allocator: Option<Arc<dyn Allocator>>,
    /// This hook and the next two are cached, because every call uses them.
    pub export_dlpack: Py<PyAny>,
    pub allocate_array: Py<PyAny>,
    pub prechecks: Vec<Py<PyAny>>,
}

#[pymethods]
impl Framework {
    /// `exchange_api` is `array_type.__dlpack_c_exchange_api__`, or `None` to use `export_dlpack`.
    #[new]
    fn new(
        array_type: Bound<'_, PyType>,
        hooks: Bound<'_, PyAny>,
        exchange_api: Option<&Bound<'_, PyCapsule>>,
    ) -> PyResult<Self> {
        let function_table = exchange_api
            .map(|capsule| capsule.pointer_checked(Some(c"dlpack_exchange_api")))
            .transpose()?;
        // SAFETY: a capsule of that name holds a static table, whose header is the same in every version.
        let get_dltensor = function_table.and_then(|function_table| unsafe {
            let function_table = function_table.cast::<DLPackExchangeAPI>().as_ptr();
            let is_compatible = (*function_table).header.version.major == DLPACK_MAJOR_VERSION;
            if is_compatible {
                (*function_table).dltensor_from_py_object_no_sync
            } else {
                None
            }
        });
        let get_hook = |name| hooks.getattr(name).map(Bound::unbind);
        Ok(Self {
            get_dltensor,
            allocator: FrameworkAllocator::from_hooks(&hooks)?,
            export_dlpack: get_hook("export_dlpack")?,
            allocate_array: get_hook("allocate_array")?,
            prechecks: hooks
                .call_method1("get_prechecks", (&array_type,))?
                .extract()?,
            array_type: array_type.unbind(),
            hooks: hooks.unbind(),
        })
    }
}

impl Framework {
    pub fn from_array<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        // Lock-free, because a child process could inherit a lock that another thread held at the fork.
        static FRAMEWORKS_BY_TYPE: OnceBox<Py<PyDict>> = OnceBox::new();
        let import = || -> PyResult<_> {
            let frameworks = array
                .py()
                .import("hiptile._frameworks")?
                .getattr("FRAMEWORKS_BY_TYPE")?;
            Ok(Box::new(frameworks.cast_into::<PyDict>()?.unbind()))
        };
        let frameworks = FRAMEWORKS_BY_TYPE.get_or_try_init(import)?.bind(array.py());
        let array_type = array.get_type();
        // `PyDict::get_item` is several times as fast as `__getitem__`, which alone calls `__missing__`.
        let cached = frameworks.get_item(&array_type)?;
        Ok(cached
            .map_or_else(|| frameworks.as_any().get_item(array_type), Ok)?
            .cast_into()?)
    }

    /// Whether the exact type of `array` is `array_type`.
    pub fn matches_type(&self, array: &Bound<'_, PyAny>) -> bool {
        self.array_type.as_ptr() == array.get_type_ptr().cast()
    }

    pub fn hooks<'a, 'py>(&'a self, py: Python<'py>) -> &'a Bound<'py, PyAny> {
        self.hooks.bind(py)
    }

    pub fn is_same_library(&self, other: &Self) -> bool {
        self.hooks.is(&other.hooks)
    }

    /// Reads `array` through the DLPack C exchange API, if any. The result is valid until Python code runs.
    ///
    /// # Safety
    /// `self` must be the framework of `array`.
    pub unsafe fn borrow_dltensor(&self, array: &Bound<'_, PyAny>) -> Option<PyResult<DLTensor>> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: `array` has type `array_type`. The function initializes `tensor` or sets an exception.
        Some(unsafe {
            match self.get_dltensor?(array.as_ptr().cast(), tensor.as_mut_ptr()) {
                0 => Ok(tensor.assume_init()),
                _ => Err(PyErr::fetch(array.py())),
            }
        })
    }

    pub fn get_current_stream(&self, py: Python<'_>, device: Device) -> PyResult<Stream> {
        if device.is_cpu() {
            return Ok(Stream::cpu().clone());
        }
        let handle = self
            .hooks(py)
            .call_method1(intern!(py, "get_current_stream"), (device.index(),))?
            .extract()?;
        let (handle, allocator) = (
            std::ptr::with_exposed_provenance_mut(handle),
            self.allocator.clone(),
        );
        // SAFETY: the current stream outlives the call, and each call queries it again. A framework's
        // allocations are ordered on its current stream.
        Ok(unsafe { Stream::from_raw_with_allocator(device, handle, allocator) })
    }
}
