//! Imports a scale, which is a number or an array.

use hiptile::Scale;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyFloat;

use crate::Object;
use crate::array::Array;
use crate::call::Call;
use crate::intern::intern;

pub fn extract_float(name: &str, object: &Object<'_>) -> PyResult<f32> {
    object.extract().map_err(|_| {
        PyTypeError::new_err(format!("`{name}` is {object:?}, but it must be a number"))
    })
}

/// The owner of what a [`Scale`] borrows.
pub enum ImportedScale<'py> {
    Number(f32),
    Array(Array<'py>),
}

impl<'py> ImportedScale<'py> {
    pub fn import(call: &Call<'py>, name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        // A failed attribute lookup raises an exception, which takes a fifth of a small call.
        if !object.is_exact_instance_of::<PyFloat>()
            && object.hasattr(intern!(call.py(), "__dlpack__"))?
        {
            let array = call.import_input(name, object)?;
            // A 0-d host array is read as a number, so its dtype and device need not match the call's.
            if !array.view().device().is_cpu() || !array.view().lengths().is_empty() {
                return Ok(Self::Array(array));
            }
        }
        extract_float(name, object).map(Self::Number)
    }

    pub fn as_scale(&self) -> Scale<'_> {
        match self {
            Self::Number(value) => Scale::Value(*value),
            Self::Array(array) => Scale::Tensor(*array.view()),
        }
    }

    pub fn as_array(&self) -> Option<&Array<'py>> {
        match self {
            Self::Number(_) => None,
            Self::Array(array) => Some(array),
        }
    }
}
