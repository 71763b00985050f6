//! Paged prefill. The public signatures are in `hiptile/_prefill.py`.

use hiptile::{Device, PrefillPlan, Shard, SharedPlan, prefill_into};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::Object;
use crate::attention::AttentionCall;
use crate::batch::Batch;
use crate::call::Call;
use crate::context::StreamContext;
use crate::error::to_exception;
use crate::framework::Framework;
use crate::options::{EntryPoint, ImportedOptions};

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "it mirrors the Python signature")]
pub fn prefill<'py>(
    q: &Object<'py>,
    k_cache: &Object<'py>,
    v_cache: &Object<'py>,
    qo_indptr: &Object<'py>,
    table: &Object<'py>,
    options: &Bound<'py, PyDict>,
    out: Option<&Object<'py>>,
    lse: &Object<'py>,
) -> PyResult<Object<'py>> {
    let attention = AttentionCall::begin(q, k_cache, v_cache)?;
    let batch = Batch::import(&attention.call, qo_indptr, table)?;
    let options = ImportedOptions::import(&attention.call, EntryPoint::Prefill, options)?;
    let (qo_indptr, table) = (batch.qo_indptr(), batch.table());
    let plan_options = options.to_plan_options()?;
    attention.run(
        Some(&batch),
        &options,
        out,
        lse,
        |qkv, run_options, out, lse| {
            prefill_into(qkv, qo_indptr, &table, &plan_options, run_options, out, lse)
        },
    )
}

/// Returns the plans of `rank` and the fields of its `BatchDigest`, for `hiptile.distributed`.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "it mirrors the Python signature")]
pub fn create_shard_plans<'py>(
    q: &Object<'py>,
    k_cache: &Object<'py>,
    v_cache: &Object<'py>,
    qo_indptr: &Object<'py>,
    table: &Object<'py>,
    options: &Bound<'py, PyDict>,
    owners: &Object<'py>,
    rank: u32,
    world_size: u32,
) -> PyResult<(Vec<Plan>, Bound<'py, PyDict>)> {
    let attention = AttentionCall::begin(q, k_cache, v_cache)?;
    let (call, qkv) = (&attention.call, attention.qkv());
    let batch = Batch::import(call, qo_indptr, table)?;
    let options = ImportedOptions::import(call, EntryPoint::PlanConstructor, options)?;
    let owners = call.import_indices("owners", owners)?;
    let (qo_indptr, table) = (batch.qo_indptr(), batch.table());
    let plan_options = options.to_plan_options()?;
    let shard = Shard {
        owners: *owners.view(),
        rank,
        ranks: world_size,
    };
    let (plans, digest) = call
        .py()
        .detach(|| shard.plan_with_digest(&qkv, qo_indptr, &table, &plan_options))
        .map_err(to_exception)?;

    let digest_fields = PyDict::new(call.py());
    digest_fields.set_item("token_count", digest.token_count)?;
    digest_fields.set_item("q_lengths", digest.q_lengths)?;
    digest_fields.set_item("kv_lengths", digest.kv_lengths)?;
    digest_fields.set_item("owners", digest.owners)?;
    digest_fields.set_item("mask", digest.mask)?;
    let plans = plans
        .into_iter()
        .map(|plan| Plan::from_plan(plan, &call.context));
    Ok((plans.collect(), digest_fields))
}

#[pyclass(frozen, module = "hiptile._core")]
pub struct Plan {
    /// Locked only without the GIL, since taking the two locks in both orders could deadlock.
    plan: SharedPlan,
    /// The framework and device of `q`, whose current stream `update` uses.
    framework: Py<Framework>,
    device: Device,
}

#[pymethods]
impl Plan {
    #[new]
    fn new<'py>(
        q: &Object<'py>,
        k_cache: &Object<'py>,
        v_cache: &Object<'py>,
        qo_indptr: &Object<'py>,
        table: &Object<'py>,
        options: &Bound<'py, PyDict>,
    ) -> PyResult<Self> {
        let attention = AttentionCall::begin(q, k_cache, v_cache)?;
        let (call, qkv) = (&attention.call, attention.qkv());
        let batch = Batch::import(call, qo_indptr, table)?;
        let options = ImportedOptions::import(call, EntryPoint::PlanConstructor, options)?;
        let (qo_indptr, table) = (batch.qo_indptr(), batch.table());
        let plan_options = options.to_plan_options()?;
        let plan = call
            .py()
            .detach(|| PrefillPlan::new(&qkv, qo_indptr, &table, &plan_options))
            .map_err(to_exception)?;
        call.finish(batch.arrays().chain(options.arrays()))?;
        Ok(Self::from_plan(plan, &call.context))
    }

    fn update<'py>(
        &self,
        py: Python<'py>,
        qo_indptr: &Object<'py>,
        table: &Object<'py>,
        mask: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let stream = self.framework.get().get_current_stream(py, self.device)?;
        let context = StreamContext {
            framework: self.framework.bind(py).clone(),
            stream: stream.into(),
        };
        let call = Call { context };
        let batch = Batch::import(&call, qo_indptr, table)?;
        let mask = mask
            .map(|mask| call.import_indices("mask", mask))
            .transpose()?;
        let (qo_indptr, table) = (batch.qo_indptr(), batch.table());
        let (mask_view, stream) = (
            mask.as_ref().map(|mask| *mask.view()),
            &*call.context.stream,
        );
        py.detach(|| self.plan.update(stream, qo_indptr, &table, mask_view))
            .map_err(to_exception)?;
        call.finish(batch.arrays().chain(&mask))
    }

    fn run<'py>(
        &self,
        q: &Object<'py>,
        k_cache: &Object<'py>,
        v_cache: &Object<'py>,
        options: &Bound<'py, PyDict>,
        out: Option<&Object<'py>>,
        lse: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let attention = AttentionCall::begin(q, k_cache, v_cache)?;
        let options = ImportedOptions::import(&attention.call, EntryPoint::PlanRun, options)?;
        attention.run(None, &options, out, lse, |qkv, run_options, out, lse| {
            self.plan.run(qkv, run_options, out, lse)
        })
    }
}

impl Plan {
    fn from_plan(plan: PrefillPlan, context: &StreamContext<'_>) -> Self {
        Self {
            plan: SharedPlan::new(plan),
            framework: context.framework.clone().unbind(),
            device: context.stream.device(),
        }
    }
}
