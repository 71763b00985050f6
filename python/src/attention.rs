//! The part of an attention call that `prefill` and a plan share: Q, K, V and the outputs.

use hiptile::{DType, Qkv, RunOptions, ViewMut};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple};

use crate::Object;
use crate::array::Array;
use crate::batch::Batch;
use crate::call::Call;
use crate::error::to_exception;
use crate::options::ImportedOptions;

pub struct AttentionCall<'py> {
    pub call: Call<'py>,
    q: Array<'py>,
    k_cache: Array<'py>,
    v_cache: Array<'py>,
}

impl<'py> AttentionCall<'py> {
    pub fn begin(q: &Object<'py>, k_cache: &Object<'py>, v_cache: &Object<'py>) -> PyResult<Self> {
        let (call, q) = Call::begin("q", q)?;
        Ok(Self {
            q,
            k_cache: call.import_input("k_cache", k_cache)?,
            v_cache: call.import_input("v_cache", v_cache)?,
            call,
        })
    }

    pub fn qkv(&self) -> Qkv<'_> {
        Qkv {
            q: *self.q.view(),
            k_cache: *self.k_cache.view(),
            v_cache: *self.v_cache.view(),
        }
    }

    /// Imports or allocates the outputs, calls `compute` without the GIL, and returns `out` or `(out, lse)`.
    ///
    /// `lse` is the array that receives the LSE, or a bool that says whether to allocate one.
    pub fn run(
        &self,
        batch: Option<&Batch<'py>>,
        options: &ImportedOptions<'py>,
        out: Option<&Object<'py>>,
        lse: &Object<'py>,
        compute: impl Send
        + FnOnce(
            &Qkv<'_>,
            &RunOptions,
            &mut ViewMut<'_>,
            Option<&mut ViewMut<'_>>,
        ) -> hiptile::Result<()>,
    ) -> PyResult<Object<'py>> {
        let (call, q, qkv) = (&self.call, &self.q, self.qkv());
        let run_options = options.to_run_options()?;
        let lengths = qkv.out_lengths().map_err(to_exception)?;
        let mut out = call.import_or_allocate_output("out", out, q, qkv.out_dtype(), &lengths)?;
        let import_lse =
            |object| call.import_or_allocate_output("lse", object, q, DType::F32, &lengths[..2]);
        let mut lse = match lse.cast::<PyBool>() {
            Ok(return_lse) => return_lse.is_true().then(|| import_lse(None)),
            Err(_) => Some(import_lse(Some(lse))),
        }
        .transpose()?;

        // SAFETY: both outputs are writable, and nothing is written before the overlap check.
        let (mut out_view, mut lse_view) = unsafe {
            (
                out.view_mut()?,
                lse.as_mut().map(|lse| lse.view_mut()).transpose()?,
            )
        };
        qkv.check_apart(&run_options, &out_view, lse_view.as_ref())
            .map_err(to_exception)?;
        call.py()
            .detach(|| compute(&qkv, &run_options, &mut out_view, lse_view.as_mut()))
            .map_err(to_exception)?;
        let arrays = [q, &self.k_cache, &self.v_cache, &out]
            .into_iter()
            .chain(&lse)
            .chain(options.arrays())
            .chain(batch.into_iter().flat_map(Batch::arrays));
        call.finish(arrays)?;
        match lse {
            Some(lse) => Ok(PyTuple::new(call.py(), [out.object, lse.object])?.into_any()),
            None => Ok(out.object),
        }
    }
}
