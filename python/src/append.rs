//! `append_kv`. The public signature is in `hiptile/_cache.py`.

use hiptile::{AppendOptions, Slots};
use pyo3::prelude::*;

use crate::Object;
use crate::batch::Batch;
use crate::call::Call;
use crate::error::to_exception;
use crate::scale::ImportedScale;

/// `indices` is `qo_indptr` if there is a `table`, and otherwise `slots`.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "it mirrors the Python signature")]
pub fn append_kv<'py>(
    k: &Object<'py>,
    v: &Object<'py>,
    k_cache: &Object<'py>,
    v_cache: &Object<'py>,
    indices: &Object<'py>,
    table: Option<&Object<'py>>,
    k_scale: Option<&Object<'py>>,
    v_scale: Option<&Object<'py>>,
) -> PyResult<()> {
    let (call, k) = Call::begin("k", k)?;
    let v = call.import_input("v", v)?;
    let mut k_cache = call.import_output("k_cache", k_cache)?;
    let mut v_cache = call.import_output("v_cache", v_cache)?;
    let import_scale = |name, object: Option<_>| {
        object
            .map(|object| ImportedScale::import(&call, name, object))
            .transpose()
    };
    let k_scale = import_scale("k_scale", k_scale)?;
    let v_scale = import_scale("v_scale", v_scale)?;
    let mut options = AppendOptions::default();
    options.k_scale = k_scale.as_ref().map(ImportedScale::as_scale);
    options.v_scale = v_scale.as_ref().map(ImportedScale::as_scale);

    let batch = table
        .map(|table| Batch::import(&call, indices, table))
        .transpose()?;
    let mut slot_array = None;
    let slots = match &batch {
        Some(batch) => Slots::Last {
            qo_indptr: batch.qo_indptr(),
            table: batch.table(),
        },
        None => Slots::Listed(
            *slot_array
                .insert(call.import_indices("slots", indices)?)
                .view(),
        ),
    };

    let (k_view, v_view) = (k.view(), v.view());
    // SAFETY: `import_output` checked that both are writable, and nothing is written before the overlap check.
    let (mut k_cache_view, mut v_cache_view) =
        unsafe { (k_cache.view_mut()?, v_cache.view_mut()?) };
    options
        .check_apart(k_view, v_view, &k_cache_view, &v_cache_view)
        .map_err(to_exception)?;
    call.py()
        .detach(|| {
            hiptile::append_kv(
                k_view,
                v_view,
                &mut k_cache_view,
                &mut v_cache_view,
                &slots,
                &options,
            )
        })
        .map_err(to_exception)?;
    let index_arrays = batch.iter().flat_map(Batch::arrays).chain(&slot_array);
    let scale_arrays = k_scale
        .iter()
        .chain(&v_scale)
        .filter_map(ImportedScale::as_array);
    call.finish(
        index_arrays
            .chain(scale_arrays)
            .chain([&k, &v, &k_cache, &v_cache]),
    )
}
