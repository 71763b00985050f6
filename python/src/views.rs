//! Elementwise operations, reductions and scans. The public signatures are in `hiptile/_views.py`.

use hiptile::views::{Elementwise, Operand, Reduction, Scalar, Scan, ScanOptions};
use hiptile::{DType, ViewMut};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt};

use crate::Object;
use crate::array::Array;
use crate::call::Call;
use crate::error::to_exception;
use crate::intern::intern;

/// Calls `operation` without the GIL, and returns `out`.
fn run_operation<'a, 'py: 'a>(
    call: &Call<'py>,
    inputs: impl IntoIterator<Item = &'a Array<'py>>,
    out: &'a mut Array<'py>,
    operation: impl Send + FnOnce(&mut ViewMut<'_>) -> hiptile::Result<()>,
) -> PyResult<Object<'py>> {
    // SAFETY: `out` was imported as a writable output, and `operation` checks for overlap by address.
    let mut view = unsafe { out.view_mut()? };
    call.py()
        .detach(|| operation(&mut view))
        .map_err(to_exception)?;
    call.finish(inputs.into_iter().chain([&*out]))?;
    Ok(out.object.clone())
}

/// Converts a Python or NumPy scalar. Returns `None` for any other object.
fn extract_scalar(object: &Object<'_>) -> PyResult<Option<Scalar>> {
    let py = object.py();
    Ok(if let Ok(boolean) = object.cast::<PyBool>() {
        Some(Scalar::Bool(boolean.is_true()))
    } else if object.is_instance_of::<PyInt>() {
        Some(
            object
                .extract()
                .map(Scalar::Int)
                .or_else(|_| object.extract().map(Scalar::Float))?,
        )
    } else if object.is_instance_of::<PyFloat>() {
        Some(Scalar::Float(object.extract()?))
    } else if !object.hasattr(intern!(py, "__dlpack__"))? && object.hasattr(intern!(py, "item"))? {
        let item = object.call_method0(intern!(py, "item"))?;
        if item.hasattr(intern!(py, "item"))? {
            None
        } else {
            extract_scalar(&item)?
        }
    } else {
        None
    })
}

/// `dtype` is the output type of `copy`.
#[pyfunction]
pub fn elementwise<'py>(
    name: &str,
    objects: Vec<Object<'py>>,
    out: Option<Object<'py>>,
    dtype: Option<&str>,
) -> PyResult<Object<'py>> {
    let op: Elementwise = name.parse().map_err(to_exception)?;
    let (mut call, mut arrays, mut scalars) =
        (None::<Call>, Vec::with_capacity(3), Vec::with_capacity(3));
    for (object, &name) in objects.iter().zip(op.operand_names()) {
        scalars.push(extract_scalar(object)?);
        match (&call, scalars[scalars.len() - 1]) {
            (_, Some(_)) => {}
            (Some(call), None) => arrays.push(call.import_input(name, object)?),
            (None, None) => {
                let (new_call, first_array) = Call::begin(name, object)?;
                call = Some(new_call);
                arrays.push(first_array);
            }
        }
    }
    let mut views = arrays.iter().map(|array| Operand::View(*array.view()));
    let operands = scalars
        .iter()
        .filter_map(|scalar| scalar.map(Operand::Scalar).or_else(|| views.next()));
    let operands: Vec<_> = operands.collect();
    let dtype = dtype
        .map(str::parse::<DType>)
        .transpose()
        .map_err(to_exception)?;

    let (mut out, call) = match (call, out) {
        (Some(call), None) => {
            let outline = op.outline(&operands).map_err(to_exception)?;
            (
                call.import_or_allocate_output(
                    "out",
                    None,
                    &arrays[0],
                    dtype.unwrap_or(outline.dtype),
                    outline.lengths(),
                )?,
                call,
            )
        }
        (Some(call), Some(out)) => (call.import_output("out", &out)?, call),
        (None, Some(out)) => {
            let (call, _) = Call::begin("out", &out)?;
            (call.import_output("out", &out)?, call)
        }
        (None, None) => {
            return Err(PyTypeError::new_err(format!(
                "{name} needs an array among its operands, or `out`"
            )));
        }
    };
    if let Some(dtype) = dtype.filter(|&dtype| dtype != out.view().dtype()) {
        return Err(PyTypeError::new_err(format!(
            "`out` is {}, but `dtype` is {dtype}",
            out.view().dtype()
        )));
    }
    run_operation(&call, &arrays, &mut out, |out| op.run_into(&operands, out))
}

fn create_axis_error(axis: &Object<'_>, expected: &str) -> PyErr {
    PyTypeError::new_err(format!("`axis` is {axis:?}, but it must be {expected}"))
}

#[pyfunction]
pub fn reduce<'py>(
    name: &str,
    x: &Object<'py>,
    axis: Option<Object<'py>>,
    keepdims: bool,
    out: Option<Object<'py>>,
) -> PyResult<Object<'py>> {
    let (op, (call, x)) = (
        name.parse::<Reduction>().map_err(to_exception)?,
        Call::begin("x", x)?,
    );
    let axes = axis.map(|axis| {
        let axes = axis
            .extract()
            .map(|axis: i64| vec![axis])
            .or_else(|_| axis.extract());
        axes.map_err(|_| create_axis_error(&axis, "an integer, a tuple of them or None"))
    });
    let (axes, view) = (axes.transpose()?, *x.view());
    let outline = op
        .outline(view, axes.as_deref(), keepdims)
        .map_err(to_exception)?;
    let mut out =
        call.import_or_allocate_output("out", out.as_ref(), &x, outline.dtype, outline.lengths())?;
    run_operation(&call, [&x], &mut out, |out| {
        op.run_into(view, axes.as_deref(), keepdims, out)
    })
}

#[pyfunction]
pub fn scan<'py>(
    name: &str,
    x: &Object<'py>,
    axis: &Object<'py>,
    inclusive: bool,
    reverse: bool,
    out: Option<Object<'py>>,
) -> PyResult<Object<'py>> {
    let (op, (call, x)) = (
        name.parse::<Scan>().map_err(to_exception)?,
        Call::begin("x", x)?,
    );
    let (axis, view) = (
        axis.extract()
            .map_err(|_| create_axis_error(axis, "an integer"))?,
        *x.view(),
    );
    let outline = op.outline(view, axis).map_err(to_exception)?;
    let mut out =
        call.import_or_allocate_output("out", out.as_ref(), &x, outline.dtype, outline.lengths())?;
    run_operation(&call, [&x], &mut out, |out| {
        op.run_into(view, axis, ScanOptions { inclusive, reverse }, out)
    })
}

/// The result type of the reduction or scan `name` for an input of type `dtype`.
#[pyfunction]
pub fn get_result_dtype(name: &str, dtype: &str) -> PyResult<&'static str> {
    let op = name
        .parse()
        .map(Scan::reduction)
        .or_else(|_| name.parse())
        .map_err(to_exception)?;
    Ok(op.result_type(dtype.parse().map_err(to_exception)?).name())
}
