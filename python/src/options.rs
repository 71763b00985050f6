//! Resolves keyword arguments through `PlanOptions::FIELDS` and `RunOptions::FIELDS`.

use hiptile::options::{OptionField, OptionKind, OptionValue};
use hiptile::{Capacity, PlanOptions, RunOptions};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::Object;
use crate::array::Array;
use crate::call::Call;
use crate::error::to_exception;
use crate::scale::{ImportedScale, extract_float};

const PLAN_FIELD_COUNT: usize = PlanOptions::FIELDS.len();
const FIELD_COUNT: usize = PLAN_FIELD_COUNT + RunOptions::FIELDS.len();

/// Maps the name of each of `fields` to its kind, for `hiptile/_options.py`.
pub fn export_kinds<'py>(py: Python<'py>, fields: &[OptionField]) -> PyResult<Bound<'py, PyDict>> {
    let entries = fields.iter().map(|field| {
        let kind = match field.kind {
            OptionKind::Flag => "flag",
            OptionKind::Count => "count",
            OptionKind::Float => "float",
            OptionKind::Window => "window",
            OptionKind::Tensor => "tensor",
            OptionKind::Scale => "scale",
            OptionKind::Capacity => "capacity",
        };
        (field.name, kind)
    });
    entries.into_py_dict(py)
}

/// The public function that received the keywords, which determines the valid ones.
#[derive(Clone, Copy)]
pub enum EntryPoint {
    Prefill,
    PlanConstructor,
    PlanRun,
}

impl EntryPoint {
    /// Returns the field for `keyword`, and its index among the plan fields followed by the run fields.
    fn find_field(self, keyword: &str) -> PyResult<(usize, &'static OptionField)> {
        let (function_name, indices) = match self {
            Self::Prefill => ("prefill", 0..FIELD_COUNT),
            Self::PlanConstructor => ("PrefillPlan", 0..PLAN_FIELD_COUNT),
            Self::PlanRun => ("PrefillPlan.run", PLAN_FIELD_COUNT..FIELD_COUNT),
        };
        let fields = PlanOptions::FIELDS.iter().chain(RunOptions::FIELDS);
        fields
            .enumerate()
            .find(|(index, field)| field.name == keyword && indices.contains(index))
            .filter(|(_, field)| {
                field.kind != OptionKind::Capacity || matches!(self, Self::PlanConstructor)
            })
            .ok_or_else(|| {
                PyTypeError::new_err(format!(
                    "{function_name}() got an unexpected keyword argument '{keyword}'"
                ))
            })
    }
}

/// An [`OptionValue`] that owns its array.
enum ImportedValue<'py> {
    Flag(bool),
    Count(u64),
    Float(f32),
    Window(Option<u64>, Option<u64>),
    Array(Array<'py>),
    Capacity(Capacity),
}

impl ImportedValue<'_> {
    fn as_option_value(&self) -> OptionValue<'_> {
        match *self {
            Self::Flag(flag) => OptionValue::Flag(flag),
            Self::Count(count) => OptionValue::Count(count),
            Self::Float(value) => OptionValue::Float(value),
            Self::Window(left, right) => OptionValue::Window(left, right),
            Self::Array(ref array) => OptionValue::Tensor(*array.view()),
            Self::Capacity(capacity) => OptionValue::Capacity(capacity),
        }
    }
}

/// The options that a call passed. [`PlanOptions`] and [`RunOptions`] borrow its arrays.
pub struct ImportedOptions<'py> {
    /// Indexed as in [`EntryPoint::find_field`]. `None` is the default.
    values: [Option<ImportedValue<'py>>; FIELD_COUNT],
}

impl<'py> ImportedOptions<'py> {
    pub fn import(
        call: &Call<'py>,
        entry_point: EntryPoint,
        keywords: &Bound<'py, PyDict>,
    ) -> PyResult<Self> {
        let mut values = [const { None }; FIELD_COUNT];
        for (keyword, object) in keywords {
            let (index, &OptionField { name, kind, .. }) =
                entry_point.find_field(keyword.extract()?)?;
            values[index] = Some(match kind {
                OptionKind::Flag => ImportedValue::Flag(object.is_truthy()?),
                OptionKind::Count => ImportedValue::Count(extract_count(&object, || {
                    format!("`{name}` is {object:?}, but it must be an integer of at least 0")
                })?),
                OptionKind::Window => extract_window(name, &object)?,
                _ if object.is_none() => continue,
                OptionKind::Float => ImportedValue::Float(extract_float(name, &object)?),
                // A plan's tensors describe the batch, and are integer or boolean.
                OptionKind::Tensor if index < PLAN_FIELD_COUNT => {
                    ImportedValue::Array(call.import_indices(name, &object)?)
                }
                OptionKind::Tensor => ImportedValue::Array(call.import_input(name, &object)?),
                OptionKind::Scale => match ImportedScale::import(call, name, &object)? {
                    ImportedScale::Number(value) => ImportedValue::Float(value),
                    ImportedScale::Array(array) => ImportedValue::Array(array),
                },
                OptionKind::Capacity => ImportedValue::Capacity(extract_capacity(name, &object)?),
            });
        }
        Ok(Self { values })
    }

    pub fn to_plan_options(&self) -> PyResult<PlanOptions<'_>> {
        let mut options = PlanOptions::default();
        for (field, value) in PlanOptions::FIELDS.iter().zip(&self.values) {
            if let Some(value) = value {
                options
                    .set(field.name, value.as_option_value())
                    .map_err(to_exception)?;
            }
        }
        Ok(options)
    }

    pub fn to_run_options(&self) -> PyResult<RunOptions<'_>> {
        let mut options = RunOptions::default();
        let run_values = &self.values[PLAN_FIELD_COUNT..];
        for (field, value) in RunOptions::FIELDS.iter().zip(run_values) {
            if let Some(value) = value {
                options
                    .set(field.name, value.as_option_value())
                    .map_err(to_exception)?;
            }
        }
        Ok(options)
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array<'py>> {
        self.values.iter().filter_map(|value| match value {
            Some(ImportedValue::Array(array)) => Some(array),
            _ => None,
        })
    }
}

fn extract_window<'py>(name: &str, object: &Object<'py>) -> PyResult<ImportedValue<'py>> {
    let format_message = || {
        format!(
            "`{name}` is {object:?}, but it must be (left, right), each at least 0, or None for no bound"
        )
    };
    let sides: [Option<Object<'_>>; 2] = object
        .extract()
        .map_err(|_| PyTypeError::new_err(format_message()))?;
    let [left, right] = sides.map(|side| {
        side.map(|side| extract_count(&side, format_message))
            .transpose()
    });
    Ok(ImportedValue::Window(left?, right?))
}

fn extract_capacity(name: &str, object: &Object<'_>) -> PyResult<Capacity> {
    let format_message = || {
        format!(
            "`{name}` is {object:?}, but it must be (tokens, sequences, pages), each at least 0"
        )
    };
    let sizes: [Object<'_>; 3] = object
        .extract()
        .map_err(|_| PyTypeError::new_err(format_message()))?;
    let [tokens, sequences, pages] = sizes.map(|size| extract_count(&size, format_message));
    Ok(Capacity {
        tokens: tokens?,
        sequences: sequences?,
        pages: pages?,
    })
}

/// Extracts a non-negative integer, saturated to `u64::MAX`.
fn extract_count(object: &Object<'_>, format_message: impl Fn() -> String) -> PyResult<u64> {
    object
        .extract()
        .or_else(|_| match object.extract::<i128>() {
            Ok(0..) => Ok(u64::MAX),
            Ok(_) => Err(PyValueError::new_err(format_message())),
            Err(_) => Err(PyTypeError::new_err(format_message())),
        })
}
