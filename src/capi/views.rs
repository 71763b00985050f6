//! `hiptile_elementwise`, `hiptile_reduce` and `hiptile_scan`. The operations check overlap by address.

use std::ffi::{c_char, c_void};
use std::str::FromStr;

use super::bindings::*;
use super::tensor::import_optional_tensor;
use super::{catch_errors, import_c_string, import_slice, invalid_argument, require_non_null};
use crate::views::{Elementwise, Operand, Reduction, Scan, ScanOptions};
use crate::{Error, Result, Stream, ViewMut};

/// Parses the operation `name`, imports `out` on `stream`, and calls `body` under `catch_errors`.
///
/// # Safety
/// `name` must be null or NUL-terminated, `out` a valid tensor, and `stream` null or a stream of its device.
unsafe fn with_op_and_output<Op: FromStr<Err = Error>>(
    name: *const c_char,
    out: Option<&hiptile_tensor>,
    stream: *mut c_void,
    body: impl FnOnce(Op, &Stream, &mut ViewMut<'_>) -> Result<()>,
) -> hiptile_status {
    // SAFETY: this function's precondition covers `name`, `out` and `stream`.
    catch_errors(|| unsafe {
        let name = import_c_string("operation", name)?;
        let out = require_non_null("out", out)?;
        let stream = &out.device.import_stream(stream)?;
        body(
            name.to_string_lossy().parse()?,
            stream,
            &mut out.view_mut("out", stream)?,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_elementwise(
    operation: *const c_char,
    operands: *const hiptile_operand,
    count: u32,
    out: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    // SAFETY: the header requires `count` operands, and every non-null pointer to be valid for the call.
    unsafe {
        with_op_and_output(operation, out, stream, |op: Elementwise, stream, out| {
            let names = op.operand_names();
            if count as usize != names.len() {
                return Err(invalid_argument(
                    "count",
                    count,
                    format!("{} takes {}", op.name(), names.join(", ")),
                ));
            }
            let mut imported = Vec::new();
            for (operand, &name) in require_non_null("operands", import_slice(operands, count))?
                .iter()
                .zip(names)
            {
                let tensor = import_optional_tensor(name, operand.tensor, stream)?;
                imported.push(
                    match (tensor, operand.real.as_ref(), operand.integer.as_ref()) {
                        (Some(view), None, None) => Operand::View(view),
                        (None, Some(&real), None) => real.into(),
                        (None, None, Some(&integer)) => integer.into(),
                        _ => {
                            return Err(invalid_argument(
                                name,
                                "ambiguous",
                                "exactly one of its pointers must be set",
                            ));
                        }
                    },
                );
            }
            op.run_into(&imported, out)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_reduce(
    operation: *const c_char,
    x: Option<&hiptile_tensor>,
    axes: *const i64,
    count: u32,
    keepdims: i32,
    out: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    // SAFETY: the header requires `count` axes, and every non-null pointer to be valid for the call.
    unsafe {
        with_op_and_output(operation, out, stream, |op: Reduction, stream, out| {
            op.run_into(
                require_non_null("x", x)?.view("x", stream)?,
                import_slice(axes, count),
                keepdims != 0,
                out,
            )
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_scan(
    operation: *const c_char,
    x: Option<&hiptile_tensor>,
    axis: i64,
    options: Option<&hiptile_scan_options>,
    out: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    let options = options.copied().unwrap_or_default();
    let options = ScanOptions {
        inclusive: options.exclusive == 0,
        reverse: options.reverse != 0,
    };
    // SAFETY: the header requires every non-null pointer to be valid for the call.
    unsafe {
        with_op_and_output(operation, out, stream, |op: Scan, stream, out| {
            op.run_into(
                require_non_null("x", x)?.view("x", stream)?,
                axis,
                options,
                out,
            )
        })
    }
}
