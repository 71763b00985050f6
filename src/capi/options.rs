//! Imports prefill's options, from the frozen structs or from an array of `hiptile_option`.

use std::ffi::CStr;

use super::bindings::*;
use super::tensor::import_optional_tensor;
use super::{import_c_string, import_slice, invalid_argument, require_non_null};
use crate::options::{OptionField, OptionValue};
use crate::{Capacity, PlanOptions, Result, RunOptions, Stream};

/// A C function's option arguments.
#[derive(Clone, Copy)]
pub enum OptionArguments<'c> {
    Structs(
        Option<&'c hiptile_plan_options>,
        Option<&'c hiptile_run_options>,
    ),
    Named {
        options: *const hiptile_option,
        option_count: u32,
        /// The `FIELDS` that the function accepts.
        accepted_fields: &'static [&'static [OptionField]],
    },
}

impl OptionArguments<'_> {
    /// # Safety
    /// `options` must be null or point to `option_count` elements, each with the union member that its
    /// `type` selects. Every pointer in an option or struct must be null or valid for `'a`.
    pub unsafe fn import<'a>(
        self,
        stream: &'a Stream,
    ) -> Result<(PlanOptions<'a>, RunOptions<'a>)> {
        let (mut plan_options, mut run_options) = (PlanOptions::default(), RunOptions::default());
        // SAFETY: each call below has a part of this function's precondition.
        unsafe {
            match self {
                Self::Structs(plan_struct, run_struct) => {
                    if let Some(source) = plan_struct {
                        import_plan_struct(source, &mut plan_options)?;
                    }
                    if let Some(source) = run_struct {
                        import_run_struct(source, stream, &mut run_options)?;
                    }
                }
                Self::Named {
                    option_count: 0, ..
                } => {}
                Self::Named {
                    options,
                    option_count,
                    accepted_fields: fields,
                } => {
                    let options = require_non_null("options", import_slice(options, option_count))?;
                    for (index, option) in options.iter().enumerate() {
                        let c_name = import_c_string("option.name", option.name)?;
                        let name = find_option_name(c_name, fields)?;
                        // Earlier iterations have checked that these names are not null.
                        if options[..index]
                            .iter()
                            .any(|earlier| CStr::from_ptr(earlier.name) == c_name)
                        {
                            return Err(invalid_argument(
                                name,
                                "repeated",
                                "an option may be given only once",
                            ));
                        }
                        let value = import_value(name, option, stream)?;
                        if PlanOptions::FIELDS.iter().any(|field| field.name == name) {
                            plan_options.set(name, value)?;
                        } else {
                            run_options.set(name, value)?;
                        }
                    }
                }
            }
        }
        Ok((plan_options, run_options))
    }
}

fn find_option_name(name: &CStr, fields: &[&[OptionField]]) -> Result<&'static str> {
    let names = fields.iter().copied().flatten().map(|field| field.name);
    let known_name = names
        .clone()
        .find(|known_name| known_name.as_bytes() == name.to_bytes());
    known_name.ok_or_else(|| {
        let (version, names) = (env!("CARGO_PKG_VERSION"), Vec::from_iter(names).join(", "));
        let expected = format!("in hiptile {version} this function accepts only {names}");
        invalid_argument("option.name", format!("{name:?}"), expected)
    })
}

/// # Safety
/// The union member that `option.type_` selects must be initialized, and if a pointer, null or valid for `'a`.
unsafe fn import_value<'a>(
    name: &'static str,
    option: &hiptile_option,
    stream: &'a Stream,
) -> Result<OptionValue<'a>> {
    let import_bound = |bound: i64| match bound {
        -1 => Ok(None),
        0.. => Ok(Some(bound as u64)),
        _ => Err(invalid_argument(
            name,
            bound,
            "each bound must be at least 0, or -1 for unbounded",
        )),
    };
    let value = &option.value;
    // SAFETY: each arm reads only the member that `type_` selects.
    unsafe {
        Ok(match option.type_ as u32 {
            HIPTILE_OPTION_FLAG => OptionValue::Flag(value.flag != 0),
            HIPTILE_OPTION_COUNT => OptionValue::Count(import_count(name, value.count)?),
            HIPTILE_OPTION_FLOAT => OptionValue::Float(value.real),
            HIPTILE_OPTION_WINDOW => {
                let [left, right] = value.window.map(import_bound);
                OptionValue::Window(left?, right?)
            }
            HIPTILE_OPTION_TENSOR => {
                let tensor = import_optional_tensor(name, value.tensor, stream)?;
                OptionValue::Tensor(require_non_null(name, tensor)?)
            }
            HIPTILE_OPTION_CAPACITY => {
                let capacity = require_non_null(name, value.capacity.as_ref())?;
                OptionValue::Capacity(import_capacity(capacity))
            }
            _ => {
                let value = format!("of type {}", option.type_);
                return Err(invalid_argument(
                    name,
                    value,
                    "no hiptile_option_type has that value",
                ));
            }
        })
    }
}

/// # Safety
/// Each pointer in `source` must be null or valid for reads.
unsafe fn import_plan_struct(
    source: &hiptile_plan_options,
    options: &mut PlanOptions<'_>,
) -> Result<()> {
    let import_bound = |name, bound: Option<&i64>| {
        let create_error =
            |bound| invalid_argument(name, bound, "it must be at least 0, or NULL for unbounded");
        bound
            .map(|&bound| u64::try_from(bound).map_err(|_| create_error(bound)))
            .transpose()
    };
    // SAFETY: each pointer is null or valid for reads.
    let (window_left, window_right, capacity) = unsafe {
        (
            source.window_left.as_ref(),
            source.window_right.as_ref(),
            source.capacity.as_ref(),
        )
    };
    options.causal = source.causal != 0;
    options.window = (
        import_bound("window_left", window_left)?,
        import_bound("window_right", window_right)?,
    );
    options.kept_tokens = import_count("kept_tokens", source.kept_tokens)?;
    options.batch_invariant = source.batch_invariant != 0;
    options.capacity = capacity.map(import_capacity);
    Ok(())
}

/// # Safety
/// Each pointer in `source` must be null or valid for `'a`.
unsafe fn import_run_struct<'a>(
    source: &hiptile_run_options,
    stream: &'a Stream,
    options: &mut RunOptions<'a>,
) -> Result<()> {
    // SAFETY: each pointer is null or valid for `'a`.
    unsafe {
        options.scale = source.scale.as_ref().copied();
        options.soft_cap = source.soft_cap.as_ref().copied();
        options.sinks = import_optional_tensor("sinks", source.sinks, stream)?;
        options.alibi_slopes = import_optional_tensor("alibi_slopes", source.alibi_slopes, stream)?;
        options.q_scale = source.q_scale.import("q_scale", stream)?;
        options.k_scale = source.k_scale.import("k_scale", stream)?;
        options.v_scale = source.v_scale.import("v_scale", stream)?;
    }
    Ok(())
}

fn import_count(name: &'static str, count: i64) -> Result<u64> {
    u64::try_from(count).map_err(|_| invalid_argument(name, count, "it must be at least 0"))
}

fn import_capacity(capacity: &hiptile_capacity) -> Capacity {
    Capacity {
        tokens: capacity.tokens,
        sequences: capacity.sequences,
        pages: capacity.pages,
    }
}
