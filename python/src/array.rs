//! Imports Python arrays as views, through DLPack.

use std::rc::Rc;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use hiptile::{Backend, DType, Device, Stream, View, ViewMut};
use pyo3::exceptions::{PyException, PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::Object;
use crate::context::StreamContext;
use crate::error::to_argument_exception;
use crate::framework::Framework;

/// Boxed, because a call moves its arrays several times and a `View` is large.
pub type Array<'py> = Box<ImportedArray<'py>>;

/// An array argument. Its memory stays allocated until this is dropped.
pub struct ImportedArray<'py> {
    pub name: &'static str,
    pub object: Object<'py>,
    pub framework: Bound<'py, Framework>,
    /// Borrows from `object`, `stream` and `managed_tensor`.
    view: View<'static>,
    stream: Rc<Stream>,
    managed_tensor: Option<ImportedDlpack>,
}

impl<'py> ImportedArray<'py> {
    /// Imports `object`. If it is on the device of `context`, its view is ordered on `context.stream`.
    pub fn new(
        name: &'static str,
        object: &Object<'py>,
        context: Option<&StreamContext<'py>>,
    ) -> PyResult<Array<'py>> {
        let py = object.py();
        let framework = match context {
            Some(context) if context.framework.get().matches_type(object) => {
                context.framework.clone()
            }
            _ => Framework::from_array(object)?,
        };
        let to_export_error = |cause| create_export_error(name, object, cause);
        let mut managed_tensor = None;
        // SAFETY: `framework` was selected by the type of `object`.
        let tensor = if let Some(tensor) = unsafe { framework.get().borrow_dltensor(object) } {
            tensor.map_err(to_export_error)?
        } else {
            let capsule = framework.get().export_dlpack.bind(py).call1((object,));
            let owner = capsule.and_then(|capsule| from_dlpack(capsule.as_borrowed(), None, None));
            let owner = managed_tensor.insert(owner.map_err(to_export_error)?);
            // SAFETY: `managed_tensor` outlives every use of the copied `DLTensor`.
            unsafe {
                match owner {
                    ImportedDlpack::Legacy(owner) => *owner.tensor(),
                    ImportedDlpack::Versioned(owner) => *owner.tensor(),
                }
            }
        };
        let (device, dtype) = (
            convert_device(name, tensor.device)?,
            convert_dtype(name, tensor.dtype)?,
        );
        let origin = (tensor.data.expose_provenance() as u64).wrapping_add(tensor.byte_offset);
        let to_value_error = |error| PyValueError::new_err(format!("`{name}`: {error}"));
        // SAFETY: the framework has just initialized `tensor`, and no Python code has run since.
        let (lengths, strides) = unsafe { (tensor.shape(), tensor.strides()) };
        let (mut lengths, mut strides) = (
            lengths.map_err(to_value_error)?,
            strides.map_err(to_value_error)?,
        );

        let (signed_strides, owned_layout);
        if let Some(exported_strides) =
            strides.filter(|_| managed_tensor.is_some() && !device.is_cpu())
        {
            // CuPy divides a negative byte stride as unsigned. This restores the sign, and changes no other stride.
            let element_bytes = dtype.bytes() as i64;
            signed_strides = Vec::from_iter(
                exported_strides
                    .iter()
                    .map(|stride| stride.wrapping_mul(element_bytes) / element_bytes),
            );
            strides = Some(&signed_strides);
        }
        let stream = match context.filter(|context| context.stream.device() == device) {
            Some(context)
                if device.is_cpu() || context.framework.get().is_same_library(framework.get()) =>
            {
                context.stream.clone()
            }
            None if device.is_cpu() => Rc::new(Stream::cpu().clone()),
            context => {
                // The result of `borrow_dltensor` is invalidated by the Python calls below.
                owned_layout = (lengths.to_vec(), strides.map(<[i64]>::to_vec));
                (lengths, strides) = (&owned_layout.0, owned_layout.1.as_deref());
                let array_stream = framework.get().get_current_stream(py, device)?;
                match context {
                    Some(context) => {
                        context.wait_for_stream(&array_stream)?;
                        context.stream.clone()
                    }
                    None => Rc::new(array_stream),
                }
            }
        };
        // SAFETY: the array owns `stream`, which an `Rc` never moves, and `view()` limits the lifetime to a
        // borrow of the array. `object` keeps the memory allocated, and `Call::finish` extends that until
        // the queued work completes.
        let view =
            unsafe { View::from_origin(&*Rc::as_ptr(&stream), origin, dtype, lengths, strides) };
        match view {
            Ok(view) => Ok(Box::new(Self {
                name,
                object: object.clone(),
                framework,
                view,
                stream,
                managed_tensor,
            })),
            Err(error) => Err(to_argument_exception(name)(error)),
        }
    }

    /// The stream on which the array's data is valid.
    pub fn stream(&self) -> Rc<Stream> {
        self.stream.clone()
    }

    pub fn has_flag(&self, flag: DlpackFlags) -> bool {
        self.managed_tensor
            .as_ref()
            .is_some_and(|tensor| tensor.flags().contains(flag))
    }

    pub fn view(&self) -> &View<'_> {
        &self.view
    }

    /// # Safety
    /// The array must be writable, and must not be written while it overlaps another array of the call.
    pub unsafe fn view_mut(&mut self) -> PyResult<ViewMut<'_>> {
        // SAFETY: the caller guarantees that the array is writable and does not alias the others.
        unsafe { ViewMut::from_view(self.view) }.map_err(to_argument_exception(self.name))
    }
}

/// Wraps a DLPack export failure in a `TypeError` that names the argument.
fn create_export_error(name: &str, object: &Object<'_>, cause: PyErr) -> PyErr {
    let py = object.py();
    if !cause.is_instance_of::<PyException>(py) || cause.is_instance_of::<PyMemoryError>(py) {
        return cause;
    }
    let (array_type, reason) = (object.get_type(), cause.value(py).to_string());
    let reason = reason.lines().next().unwrap_or_default();
    let error = PyTypeError::new_err(format!(
        "`{name}` is a {array_type} that cannot be exported through DLPack: {reason}"
    ));
    error.set_cause(py, Some(cause));
    error
}

fn convert_device(name: &str, device: DLDevice) -> PyResult<Device> {
    let (backend, is_built) = match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => {
            return Ok(Device::CPU);
        }
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => (Backend::Cuda, cfg!(feature = "cuda")),
        DLDeviceType::ROCM => (Backend::Rocm, cfg!(feature = "rocm")),
        DLDeviceType(code) => {
            let message =
                format!("`{name}` is on DLPack device type {code}, not on the CPU, ROCm or CUDA");
            return Err(PyValueError::new_err(message));
        }
    };
    if !is_built {
        return Err(PyRuntimeError::new_err(format!(
            "`{name}` is on {backend}:{}, but this build of hiptile lacks that back end; in its source directory, run: \
             pip install --force-reinstall -C build-args='--features {backend}' .",
            device.device_id
        )));
    }
    backend
        .device(device.device_id as usize)
        .map_err(to_argument_exception(name))
}

fn convert_dtype(name: &str, dtype: DLDataType) -> PyResult<DType> {
    Ok(match (dtype.code, dtype.bits, dtype.lanes) {
        (Code::BOOL, 8, 1) => DType::Bool,
        (Code::UINT, 8, 1) => DType::U8,
        (Code::INT, 8, 1) => DType::I8,
        (Code::INT, 16, 1) => DType::I16,
        (Code::INT, 32, 1) => DType::I32,
        (Code::UINT, 32, 1) => DType::U32,
        (Code::INT, 64, 1) => DType::I64,
        (Code::FLOAT8_E4M3FN, 8, 1) => DType::F8E4M3Fn,
        (Code::FLOAT8_E4M3FNUZ, 8, 1) => DType::F8E4M3Fnuz,
        (Code::FLOAT8_E5M2, 8, 1) => DType::F8E5M2,
        (Code::FLOAT, 16, 1) => DType::F16,
        (Code::BFLOAT, 16, 1) => DType::BF16,
        (Code::FLOAT, 32, 1) => DType::F32,
        (Code::FLOAT, 64, 1) => DType::F64,
        (code, bits, _) => {
            let type_prefix = match code {
                Code::INT => "int",
                Code::UINT => "uint",
                Code::COMPLEX => "complex",
                _ => "a float of an unknown format, size ",
            };
            return Err(PyTypeError::new_err(format!(
                "`{name}` is {type_prefix}{bits}, a dtype that hiptile does not support"
            )));
        }
    })
}
