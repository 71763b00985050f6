//! Attention of ragged batches of queries against a paged KV cache.

mod amd;
mod args;
mod capacity;
mod cpu;
mod decode;
mod device_plan;
mod dispatch;
mod features;
mod gpu;
mod hopper;
mod kernel_table;
mod mask;
mod option_fields;
mod options;
mod plan;
mod schedule;
mod shape;
mod shard;
mod shared_plan;
mod workspace;

pub use capacity::Capacity;
pub use option_fields::{OptionField, OptionKind, OptionValue};
pub use options::{PlanOptions, RunOptions, Scale};
pub use plan::PrefillPlan;
pub use shape::Qkv;
pub use shard::{BatchDigest, Shard};
pub use shared_plan::SharedPlan;

use crate::kv_cache::PageTable;
use crate::kv_cache::device_table::DeviceTable;
use crate::{DType, Result, Tensor, View, ViewMut};

/// The outputs of [`prefill`].
#[derive(Debug)]
pub struct Attention {
    /// [tokens, query heads, V's head size], with dtype [`Qkv::out_dtype`].
    pub out: Tensor,
    /// The natural log of each row's softmax denominator: f32 [tokens, query heads].
    pub lse: Tensor,
}

/// Plans and runs one batch on the stream of `qkv`. To reuse a plan across layers, use [`PrefillPlan`].
///
/// Sequence `i` owns the tokens from `qo_indptr[i]` to `qo_indptr[i + 1]` of `q`. Index tensors
/// may be on the host or the GPU: see [`prefill_into`].
///
/// ```
/// use hiptile::{PageTable, PlanOptions, Qkv, RunOptions, View, prefill};
///
/// // Two tokens and one head. The keys are in pages 2 and 0 of a cache with page size 1.
/// let (q, k) = ([0f32; 2 * 8], [0f32; 3 * 8]);
/// let v = [[3f32; 8], [f32::NAN; 8], [1.0; 8]];
/// let qkv = Qkv {
///     q: View::packed(&q, &[2, 1, 8])?,
///     k_cache: View::packed(&k, &[3, 1, 1, 8])?,
///     v_cache: View::packed(v.as_flattened(), &[3, 1, 1, 8])?,
/// };
/// let table = PageTable::csr(&[0, 2], &[2, 0], &[1]);
/// let causal = PlanOptions::default().causal(true);
/// let attention = prefill(&qkv, &[0, 2], &table, &causal, &RunOptions::default())?;
/// assert_eq!(attention.out.to_vec::<f32>()?, [[1.0; 8], [2.0; 8]].as_flattened());
/// # Ok::<(), hiptile::Error>(())
/// ```
pub fn prefill<'a>(
    qkv: &Qkv<'_>,
    qo_indptr: impl Into<View<'a>>,
    table: &PageTable<'_>,
    plan_options: &PlanOptions,
    run_options: &RunOptions,
) -> Result<Attention> {
    let out_lengths = qkv.out_lengths()?;
    let mut out = Tensor::empty(qkv.q.stream(), qkv.out_dtype(), &out_lengths)?;
    let mut lse = Tensor::empty(qkv.q.stream(), DType::F32, &out_lengths[..2])?;
    prefill_into(
        qkv,
        qo_indptr,
        table,
        plan_options,
        run_options,
        &mut out.view_mut()?,
        Some(&mut lse.view_mut()?),
    )?;
    Ok(Attention { out, lse })
}

/// [`prefill`] into preallocated `out` and `lse`, as described at [`PrefillPlan::run`].
///
/// If an index tensor is on the GPU stream of `q`, and the others are on that stream or the host, the
/// batch is planned on the GPU. The call then does not synchronize, unless `mask` is a non-contiguous GPU
/// tensor, and a graph that captures it rereads the GPU index tensors at each replay. Shared prefixes are
/// not detected. An invalid table does not fail the call, but produces NaN rows: those of each invalid
/// sequence, all rows from an invalid `qo_indptr` entry on, or all rows if `mask` has the wrong size.
/// [`check_errors`](crate::check_errors) reports the first error.
pub fn prefill_into<'a>(
    qkv: &Qkv<'_>,
    qo_indptr: impl Into<View<'a>>,
    table: &PageTable<'_>,
    plan_options: &PlanOptions,
    run_options: &RunOptions,
    out: &mut ViewMut<'_>,
    lse: Option<&mut ViewMut<'_>>,
) -> Result<()> {
    let qo_indptr = qo_indptr.into();
    let validated = qkv.validate()?;
    if DeviceTable::is_applicable(&qo_indptr, table, qkv.q.stream()) {
        return device_plan::plan_and_run(
            &validated,
            (&qo_indptr, table),
            plan_options,
            run_options,
            out,
            lse,
        );
    }
    PrefillPlan::from_page_table(&validated, &qo_indptr, table, plan_options)?.run_validated(
        &validated,
        run_options,
        out,
        lse,
    )
}
