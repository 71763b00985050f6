//! Imports a call's inputs, allocates its outputs, and keeps both alive until its work completes.

use dlpark::DlpackFlags;
use hiptile::DType;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Array, ImportedArray};
use crate::context::{StreamContext, synchronize_stream};
use crate::intern::intern;

pub struct Call<'py> {
    pub context: StreamContext<'py>,
}

impl<'py> Call<'py> {
    /// Imports the first array, which determines the call's framework and stream.
    pub fn begin(
        name: &'static str,
        first_array: &Bound<'py, PyAny>,
    ) -> PyResult<(Self, Array<'py>)> {
        let first_array = ImportedArray::new(name, first_array, None)?;
        run_prechecks(&first_array)?;
        let context = StreamContext {
            framework: first_array.framework.clone(),
            stream: first_array.stream(),
        };
        Ok((Self { context }, first_array))
    }

    pub fn py(&self) -> Python<'py> {
        self.context.framework.py()
    }

    /// Imports an array that the call reads.
    pub fn import_input(
        &self,
        name: &'static str,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Array<'py>> {
        let array = self.import_indices(name, object)?;
        run_prechecks(&array).map(|()| array)
    }

    /// As `import_input` without `run_prechecks`: integer arrays have no gradient or negation bit.
    pub fn import_indices(
        &self,
        name: &'static str,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Array<'py>> {
        ImportedArray::new(name, object, Some(&self.context))
    }

    /// Imports an array that the call writes.
    pub fn import_output(
        &self,
        name: &'static str,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Array<'py>> {
        let (array, py) = (self.import_input(name, object)?, self.py());
        let prepare_write = || {
            array
                .framework
                .get()
                .hooks(py)
                .call_method1(intern!(py, "prepare_write"), (object,))?
                .is_truthy()
        };
        if array.has_flag(DlpackFlags::IS_COPIED) {
            return Err(PyValueError::new_err(format!(
                "`{name}` cannot be written, because its `__dlpack__` exports a copy"
            )));
        }
        if array.has_flag(DlpackFlags::READ_ONLY) || !prepare_write()? {
            return Err(PyValueError::new_err(format!("`{name}` is read-only")));
        }
        Ok(array)
    }

    /// Imports `object` as an output. If it is `None`, allocates one with the framework and device of `like`.
    pub fn import_or_allocate_output(
        &self,
        name: &'static str,
        object: Option<&Bound<'py, PyAny>>,
        like: &Array<'py>,
        dtype: DType,
        lengths: &[i64],
    ) -> PyResult<Array<'py>> {
        if let Some(object) = object {
            return self.import_output(name, object);
        }
        let (py, other_dtype) = (
            self.py(),
            (dtype != like.view().dtype()).then(|| dtype.name()),
        );
        let arguments = (&like.object, PyTuple::new(py, lengths)?, other_dtype);
        let allocated = like
            .framework
            .get()
            .allocate_array
            .bind(py)
            .call1(arguments)?;
        ImportedArray::new(name, &allocated, Some(&self.context))
    }

    /// Prevents reuse of the memory of `arrays` until the queued work completes. If their framework
    /// cannot guarantee that, synchronizes the stream.
    pub fn finish<'a>(&self, arrays: impl IntoIterator<Item = &'a Array<'py>>) -> PyResult<()>
    where
        'py: 'a,
    {
        let (framework, device, py) = (
            self.context.framework.get(),
            self.context.stream.device(),
            self.py(),
        );
        if device.is_cpu() {
            return Ok(());
        }
        let arrays: Vec<_> = arrays
            .into_iter()
            .filter(|array| array.view().device() == device)
            .collect();
        let record_stream = || {
            let objects = PyTuple::new(py, arrays.iter().map(|array| &array.object))?;
            framework
                .hooks(py)
                .call_method1(intern!(py, "record_stream"), (objects, device.index()))?
                .is_truthy()
        };
        if arrays.is_empty()
            || (arrays
                .iter()
                .all(|array| array.framework.get().is_same_library(framework))
                && record_stream()?)
        {
            return Ok(());
        }
        synchronize_stream(py, &self.context.stream)
    }
}

/// Rejects an array with state that DLPack does not export: a gradient, a negation bit or a mask.
fn run_prechecks(array: &Array<'_>) -> PyResult<()> {
    let (py, framework) = (array.object.py(), array.framework.get());
    for precheck in &framework.prechecks {
        if !precheck.bind(py).call1((&array.object,))?.is_truthy()? {
            continue;
        }
        let hooks = framework.hooks(py);
        let reason = hooks.call_method1(intern!(py, "get_rejection_reason"), (&array.object,))?;
        if !reason.is_none() {
            return Err(PyValueError::new_err(format!("`{}` {reason}", array.name)));
        }
    }
    Ok(())
}
