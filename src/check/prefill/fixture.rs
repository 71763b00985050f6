//! The tensors of a `Case` on a device, and the library calls that use them.

use super::host_batch::HostBatch;
use super::option_tensors::OptionTensors;
use super::verify::OutputViews;
use crate::check::test_tensor::TestTensor;
use crate::check::{
    BatchIndices, Case, IndexTensors, InputDistribution, Layout, TableFormat, Verification,
    read_floats,
};
use crate::descriptor::DynDescriptor;
use crate::{DType, PlanOptions, PrefillPlan, Qkv, Result, Stream, prefill, prefill_into};

/// A case's tensors on a device. `out` and `lse` start as NaN.
#[derive(Debug)]
pub struct Fixture {
    batch: HostBatch,
    inputs: [TestTensor; 3],
    option_tensors: OptionTensors,
    out: TestTensor,
    lse: Option<TestTensor>,
}

impl Fixture {
    /// Allocates and fills the tensors.
    pub fn new(stream: &Stream, case: &Case) -> Result<Self> {
        let batch = HostBatch::new(case);
        let [q_layout, k_layout, v_layout, out_layout] = case.layouts;
        let [_, cache_dtype, _, out_dtype] = case.get_dtypes();
        let lse_lengths = [case.count_tokens(), case.heads.0].map(|length| length as i64);
        let get_lengths = |head_dim: usize| [lse_lengths[0], lse_lengths[1], head_dim as i64];
        let allocate_cache = |head_dim: usize, layout| {
            let lengths = [
                batch.pool_page_count,
                case.page_size,
                case.heads.1,
                head_dim,
            ];
            let mut lengths = lengths.map(|length| length as i64).to_vec();
            if case.page_size == 1
                && case.table_format != TableFormat::Blocks
                && layout != Layout::BlockedKeys
            {
                lengths.remove(1);
            }
            TestTensor::new_input(stream, cache_dtype, &lengths, layout)
        };
        let mut inputs = [
            TestTensor::new_input(stream, case.dtype, &get_lengths(case.head_dims.0), q_layout)?,
            allocate_cache(case.head_dims.0, k_layout)?,
            allocate_cache(case.head_dims.1, v_layout)?,
        ];
        let out = TestTensor::new_output(
            stream,
            out_dtype,
            &get_lengths(case.head_dims.1),
            out_layout,
        )?;

        let lse = case
            .return_lse
            .then(|| {
                TestTensor::new_output(
                    stream,
                    DType::F32,
                    &lse_lengths,
                    case.get_lse_and_option_layout(),
                )
            })
            .transpose()?;
        let is_sparse = batch.physical_page_ids.len() < batch.pool_page_count / 2;
        for (index, (input, rows)) in inputs.iter_mut().zip(&batch.qkv).enumerate() {
            match case.distribution {
                InputDistribution::Repeating
                    if index > 0 && input.is_lazily_mapped() && is_sparse =>
                {
                    let rows_per_page = case.page_size * case.heads.1;
                    for &id in &batch.physical_page_ids {
                        let page = (id * rows_per_page..(id + 1) * rows_per_page)
                            .flat_map(|row| rows.get_row(row));
                        input.scatter_rows(&[id], &page.copied().collect::<Vec<_>>())?;
                    }
                }
                InputDistribution::Repeating => input.fill_repeating(rows.values())?,
                _ if index == 0 => {
                    input.scatter_rows(&Vec::from_iter(0..case.count_tokens()), rows.values())?
                }
                _ => input.scatter_rows(&batch.physical_page_ids, rows.values())?,
            }
        }
        let option_tensors = OptionTensors::new(
            stream,
            case,
            &batch.option_values,
            &batch.physical_page_ids,
            batch.pool_page_count,
        )?;
        let mut fixture = Self {
            option_tensors,
            batch,
            inputs,
            out,
            lse,
        };
        fixture.poison_outputs()?;
        Ok(fixture)
    }

    /// Views of `q`, K and V.
    pub fn view_qkv(&self) -> Result<Qkv<'_>> {
        view_qkv(&self.inputs)
    }

    /// The valid indices generated for the case.
    pub fn indices(&self) -> &BatchIndices {
        &self.batch.indices
    }

    /// Uploads `indices`, which may be a modified copy of [`indices`](Self::indices), in the case's format.
    pub fn upload_indices(&self, indices: &BatchIndices) -> Result<IndexTensors> {
        IndexTensors::new(self.view_qkv()?.q.stream(), &self.batch.case, indices)
    }

    /// The case's plan options, with the mask of `tables`.
    pub fn get_plan_options<'a>(&self, tables: &'a IndexTensors) -> PlanOptions<'a> {
        self.batch.case.to_plan_options(tables.mask())
    }

    /// Plans the case for `tables`.
    pub fn create_plan(&self, tables: &IndexTensors) -> Result<PrefillPlan> {
        PrefillPlan::new(
            &self.view_qkv()?,
            tables.qo_indptr(),
            &tables.page_table(),
            &self.get_plan_options(tables),
        )
    }

    /// Enqueues one run of `plan`.
    pub fn run(&mut self, plan: &mut PrefillPlan) -> Result<()> {
        let options = self.batch.case.to_run_options(&self.option_tensors)?;
        let mut lse = self.lse.as_mut().map(TestTensor::view_mut).transpose()?;
        plan.run(
            &view_qkv(&self.inputs)?,
            &options,
            &mut self.out.view_mut()?,
            lse.as_mut(),
        )
    }

    /// Enqueues `prefill_into` for `tables`.
    pub fn run_one_shot(&mut self, tables: &IndexTensors) -> Result<()> {
        let (plan_options, run_options) = (
            self.get_plan_options(tables),
            self.batch.case.to_run_options(&self.option_tensors)?,
        );
        let mut lse = self.lse.as_mut().map(TestTensor::view_mut).transpose()?;
        prefill_into(
            &view_qkv(&self.inputs)?,
            tables.qo_indptr(),
            &tables.page_table(),
            &plan_options,
            &run_options,
            &mut self.out.view_mut()?,
            lse.as_mut(),
        )
    }

    /// The rows of `out` for `token`, followed by their LSEs.
    pub(super) fn read_token_results(&self, token: usize) -> Result<Vec<f32>> {
        let OutputViews { out, lse } = self.view_results()?;
        let mut values = Vec::new();
        for view in [out].into_iter().chain(lse) {
            values.extend(read_floats(
                view.map(|layout| layout.select(0, token as i64))?,
            )?);
        }
        Ok(values)
    }

    /// Whether `sequence`, run as a batch of one, is bitwise equal to its rows in the last results.
    pub(super) fn is_batch_invariant(&self, sequence: usize) -> Result<bool> {
        let [start, end] = [sequence, sequence + 1].map(|index| self.indices().qo_indptr[index]);
        let slice_sequence = |layout: DynDescriptor| layout.slice(0, start, end);
        let (mut qkv, tables) = (
            self.view_qkv()?,
            self.upload_indices(&self.indices().select_sequence(sequence))?,
        );
        qkv.q = qkv.q.map(slice_sequence)?;
        let (plan_options, run_options) = (
            self.get_plan_options(&tables),
            self.batch.case.to_run_options(&self.option_tensors)?,
        );
        let unbatched = prefill(
            &qkv,
            tables.qo_indptr(),
            &tables.page_table(),
            &plan_options,
            &run_options,
        )?;
        let OutputViews { out, lse } = self.view_results()?;
        let batched = OutputViews {
            out: out.map(slice_sequence)?,
            lse: lse.map(|lse| lse.map(slice_sequence)).transpose()?,
        };
        let unbatched = OutputViews {
            out: unbatched.out.view(),
            lse: lse.map(|_| unbatched.lse.view()),
        };
        Ok(unbatched.compute_hash()? == batched.compute_hash()?)
    }

    /// Fills `out`, `lse` and their guard regions with NaN.
    pub fn poison_outputs(&mut self) -> Result<()> {
        [&mut self.out]
            .into_iter()
            .chain(&mut self.lse)
            .try_for_each(TestTensor::fill_poison)
    }

    /// Compares the results with the f64 reference, and checks for out-of-bounds writes.
    pub fn verify(&self) -> Result<Verification> {
        let mut verification = self.view_results()?.verify(&self.batch)?;
        verification.failure = verification.failure.or(self.find_out_of_bounds_write()?);
        Ok(verification)
    }

    /// Describes the first write to the buffer of `out` or `lse` that is outside its elements.
    pub(super) fn find_out_of_bounds_write(&self) -> Result<Option<String>> {
        for (name, output) in ["out", "lse"]
            .into_iter()
            .zip([&self.out].into_iter().chain(&self.lse))
        {
            if let Some(offset) = output.find_out_of_bounds_write()? {
                return Ok(Some(format!(
                    "out-of-bounds write at byte {offset} of the buffer of `{name}`"
                )));
            }
        }
        Ok(None)
    }

    /// The hash of the results, as in [`Verification::result_hash`].
    pub fn hash_results(&self) -> Result<u64> {
        self.view_results()?.compute_hash()
    }

    fn view_results(&self) -> Result<OutputViews<'_>> {
        Ok(OutputViews {
            out: self.out.view()?,
            lse: self.lse.as_ref().map(TestTensor::view).transpose()?,
        })
    }
}

fn view_qkv([q, k, v]: &[TestTensor; 3]) -> Result<Qkv<'_>> {
    Ok(Qkv {
        q: q.view()?,
        k_cache: k.view()?,
        v_cache: v.view()?,
    })
}
