//! `merge_states`. The public signature is in `hiptile/_cache.py`.

use hiptile::{DType, State, merge_states_into};
use pyo3::prelude::*;

use crate::Object;
use crate::call::Call;
use crate::error::to_exception;

#[pyfunction]
pub fn merge_states<'py>(
    out_a: &Object<'py>,
    lse_a: &Object<'py>,
    out_b: &Object<'py>,
    lse_b: &Object<'py>,
    out: Option<&Object<'py>>,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let (call, out_a) = Call::begin("out_a", out_a)?;
    let lse_a = call.import_input("lse_a", lse_a)?;
    let (out_b, lse_b) = (
        call.import_input("out_b", out_b)?,
        call.import_input("lse_b", lse_b)?,
    );
    let state_a = State {
        out: *out_a.view(),
        lse: *lse_a.view(),
    };
    let state_b = State {
        out: *out_b.view(),
        lse: *lse_b.view(),
    };
    let may_overlap = out.is_some();
    let mut out = call.import_or_allocate_output(
        "out",
        out,
        &out_a,
        state_a.out.dtype(),
        state_a.out.lengths(),
    )?;
    let mut lse =
        call.import_or_allocate_output("lse", None, &out_a, DType::F32, state_a.lse.lengths())?;

    // SAFETY: both outputs are writable, and nothing is written before the overlap check.
    let (mut out_view, mut lse_view) = unsafe { (out.view_mut()?, lse.view_mut()?) };
    if may_overlap {
        state_a
            .check_overlap(&state_b, &out_view, &lse_view)
            .map_err(to_exception)?;
    }
    call.py()
        .detach(|| merge_states_into(&state_a, &state_b, &mut out_view, &mut lse_view))
        .map_err(to_exception)?;
    call.finish([&out_a, &lse_a, &out_b, &lse_b, &out, &lse])?;
    Ok((out.object, lse.object))
}
