//! A batch that is planned once and run for each layer.

use bytemuck::cast_slice;

use super::args::make_divisor;
use super::capacity::Reservation;
use super::decode::DecodeLaunch;
use super::dispatch::check_cpu_features;
use super::features::Features;
use super::gpu::PrefillKernels;
use super::mask::PackedMask;
use super::schedule::{PlannerScratch, Schedule, Scheduler};
use super::shape::ValidatedQkv;
use super::workspace::{WorkspaceLayout, WorkspaceSizes};
use super::{PageTable, PlanOptions, Qkv, RunOptions, cpu};
use crate::abi::{hiptile_prefill_args as PrefillArgs, hiptile_prefill_list as WorkList};
use crate::cpu::threads::get_processor_count;
use crate::device::Workspace;
use crate::kv_cache::batch::{Batch, KvCacheShape};
use crate::kv_cache::errors;
use crate::{Result, Stream, View, ViewMut};

/// `update` has no tensors to validate against, so a corrupt indptr could make it allocate gigabytes. A batch
/// with more tokens or unpaged keys than this is scheduled by the first `run` whose tensors fit it.
const MAX_UNCHECKED_LENGTH: u32 = 1 << 22;

/// The validated page table and the work list of one batch, on the stream of its tensors.
#[derive(Debug)]
pub struct PrefillPlan {
    scheduler: Scheduler,
    plan_features: Features,
    cache_shape: KvCacheShape,
    /// `None` on the CPU.
    kernels: Option<PrefillKernels>,
    reservation: Option<Reservation>,
    /// Empty on a GPU.
    schedule: Schedule,
    /// A batch that the next run must schedule; see [`MAX_UNCHECKED_LENGTH`].
    deferred_batch: Option<Box<Batch>>,
    work_list: WorkList,
    has_mask: bool,
    /// Contains the GPU copy of the schedule, the mask, and the partial results of uncaptured runs.
    workspace: Workspace,
    layout: WorkspaceLayout,
}

impl ValidatedQkv<'_> {
    pub(super) fn get_cache_shape(&self) -> KvCacheShape {
        KvCacheShape {
            page_size: self.shape.page_size,
            page_count: self.page_count,
        }
    }

    /// `kernels` is `None` on the CPU.
    pub(super) fn make_scheduler(
        &self,
        options: &PlanOptions,
        kernels: Option<&PrefillKernels>,
    ) -> Scheduler {
        let traits = kernels.map_or_else(cpu::get_kernel_traits, |gpu_kernels| gpu_kernels.traits);
        // Split-KV changes rounding, so the worker count must not depend on `set_num_threads`.
        let compute_unit_count = match kernels {
            Some(_) => self.qkv.q.device().compute_unit_count(),
            None => get_processor_count() as u32,
        };
        Scheduler {
            shape: self.shape,
            window: options.get_attention_window(),
            traits,
            worker_count: compute_unit_count * traits.blocks_per_unit,
            batch_invariant: options.batch_invariant,
        }
    }
}

impl PrefillPlan {
    /// Validates and plans a batch. Only the stream, shapes and dtypes of `qkv` are used, not its data.
    ///
    /// Sequence `i` owns the tokens from `qo_indptr[i]` to `qo_indptr[i + 1]` of `q`. Index tensors
    /// should be on the host. A GPU tensor is downloaded, which synchronizes its stream; so an invalid
    /// table is always rejected here, and shared prefixes are always detected.
    pub fn new<'a>(
        qkv: &Qkv<'_>,
        qo_indptr: impl Into<View<'a>>,
        table: &PageTable<'_>,
        options: &PlanOptions,
    ) -> Result<Self> {
        Self::from_page_table(&qkv.validate()?, &qo_indptr.into(), table, options)
    }

    pub(super) fn from_page_table(
        validated: &ValidatedQkv<'_>,
        qo_indptr: &View<'_>,
        table: &PageTable<'_>,
        options: &PlanOptions,
    ) -> Result<Self> {
        let (cache_shape, window) = (validated.get_cache_shape(), options.get_attention_window());
        PlannerScratch::with_thread_local(|scratch| {
            scratch.batch.load_page_table(
                qo_indptr,
                table,
                cache_shape,
                window,
                cache_shape.page_count,
            )?;
            Self::from_scratch_batch(validated, scratch, options)
        })
    }

    /// Plans `scratch.batch`.
    pub(super) fn from_scratch_batch(
        validated: &ValidatedQkv<'_>,
        scratch: &mut PlannerScratch,
        options: &PlanOptions,
    ) -> Result<Self> {
        validated.check_batch_fits(scratch.batch.token_count, scratch.batch.page_count)?;
        let (cache_shape, stream) = (validated.get_cache_shape(), validated.qkv.q.stream());
        let device = stream.device();
        let plan_features = options.compute_features(&validated.shape);
        let kernels = (!device.is_cpu())
            .then(|| PrefillKernels::load(device, &validated.shape, plan_features))
            .transpose()?;
        let scheduler = validated.make_scheduler(options, kernels.as_ref());
        let mask_bytes = options
            .mask
            .as_ref()
            .map(|mask| mask.descriptor().elements() as u64);
        let reservation = options
            .capacity
            .map(|capacity| Reservation::new(capacity, &scheduler, mask_bytes));
        let mut plan = Self {
            scheduler,
            plan_features,
            cache_shape,
            kernels,
            reservation: reservation.transpose()?,
            schedule: Schedule::default(),
            deferred_batch: None,
            work_list: WorkList::default(),
            has_mask: false,
            workspace: Workspace::new(stream)?,
            layout: WorkspaceLayout::default(),
        };
        plan.commit_batch(scratch, options.mask.as_ref())?;
        Ok(plan)
    }

    /// Plans the next batch, for the same shapes and options. On an error the plan is unchanged.
    ///
    /// With a [capacity](field@PlanOptions::capacity), a larger batch is rejected, and captured graphs replay
    /// the new batch. A graph whose tensors are too small for it reads none of them: its results are NaN,
    /// and [`check_errors`](crate::check_errors) reports the sizes.
    pub fn update<'a>(
        &mut self,
        qo_indptr: impl Into<View<'a>>,
        table: &PageTable<'_>,
    ) -> Result<()> {
        self.update_masked(qo_indptr, table, None)
    }

    /// [`update`](Self::update), with the batch's [mask](field@PlanOptions::mask) if it has one.
    pub fn update_masked<'a>(
        &mut self,
        qo_indptr: impl Into<View<'a>>,
        table: &PageTable<'_>,
        mask: Option<View<'_>>,
    ) -> Result<()> {
        let (qo_indptr, window) = (qo_indptr.into(), self.scheduler.window);
        PlannerScratch::with_thread_local(|scratch| {
            let batch = &mut scratch.batch;
            // The length of unpaged K and V varies between batches, so `run` validates the key count.
            batch.load_page_table(&qo_indptr, table, self.cache_shape, window, u32::MAX)?;
            let ragged_key_count = if batch.is_ragged { batch.page_count } else { 0 };
            let is_size_bounded = self.reservation.is_some() || mask.is_some();
            if is_size_bounded || batch.token_count.max(ragged_key_count) <= MAX_UNCHECKED_LENGTH {
                return self.commit_batch(scratch, mask.as_ref());
            }
            self.deferred_batch = Some(std::mem::take(batch).into());
            Ok(())
        })
    }

    fn commit_batch(
        &mut self,
        scratch: &mut PlannerScratch,
        mask: Option<&View<'_>>,
    ) -> Result<()> {
        let batch = &mut scratch.batch;
        let (token_count, page_count, has_mask) =
            (batch.token_count, batch.page_count, mask.is_some());
        if let Some(reservation) = &self.reservation {
            reservation.check_batch(batch, self.cache_shape.page_size, has_mask)?;
        }
        let mask_bytes = if has_mask {
            batch.mask_element_count
        } else {
            0
        };
        let mask = mask
            .map(|view| PackedMask::from_view(*view, mask_bytes, self.stream()))
            .transpose()?;
        batch.fill_ragged_page_indices()?;
        let gpu_reservation = self.get_gpu_reservation().copied();
        match &gpu_reservation {
            Some(reservation) => reservation.build_schedule(self.scheduler, scratch)?,
            None => self.scheduler.build_schedule(scratch, !has_mask)?,
        }
        let schedule = scratch.finish_schedule();
        // The work list stores its array addresses, so the arrays are packed and no unused capacity is uploaded.
        let used_sizes = WorkspaceSizes {
            mask_bytes: mask_bytes as u64,
            ..WorkspaceSizes::from_schedule(schedule)
        };
        let packed_layout = WorkspaceLayout::new(&used_sizes, &self.scheduler);
        let layout = gpu_reservation.map_or(packed_layout, |reservation| {
            WorkspaceLayout::new(&reservation.sizes, &self.scheduler)
        });
        let (tile_count, kv_head_count) = (
            schedule.tiles.len() as u32,
            self.scheduler.shape.kv_head_count,
        );
        let work_list = WorkList {
            pass_work: make_divisor(tile_count * schedule.heads_per_pass),
            pass_heads: make_divisor(schedule.heads_per_pass),
            work_count: tile_count * kv_head_count,
            merge_count: schedule.merges.len() as u32,
            tokens: token_count,
            pages: page_count,
            ..WorkList::default()
        };
        let make_list_at = |base_address: u64| WorkList {
            tiles: base_address + packed_layout.tiles_offset as u64,
            merges: base_address + packed_layout.merges_offset as u64,
            ..work_list
        };

        let decode_launch = DecodeLaunch::new(
            self.stream().device(),
            &self.scheduler,
            self.plan_features,
            schedule,
        )?;
        if self.kernels.is_none() {
            if has_mask || schedule.partial_row_count > 0 {
                self.workspace.reserve(layout.total_bytes)?;
            }
            self.schedule.clone_from(schedule);
        } else {
            // Captured runs keep their partial results in the graph's scratch.
            let workspace_bytes = match self.stream().is_capturing()? {
                true => layout.partial_out_offset,
                false => layout.total_bytes,
            };
            if gpu_reservation.is_some() && self.workspace.len() == 0 {
                self.workspace.reserve(workspace_bytes)?;
            }
            let stored_list = make_list_at(self.workspace.address());
            let image = schedule.page_indices.build_workspace_image(&[
                (
                    WorkspaceLayout::WORK_LIST_OFFSET,
                    cast_slice(&[stored_list]),
                ),
                (packed_layout.tiles_offset, cast_slice(&schedule.tiles)),
                (packed_layout.merges_offset, cast_slice(&schedule.merges)),
            ])?;
            match gpu_reservation {
                Some(_) => self.workspace.overwrite(0, image)?,
                None => self.workspace.reserve_and_upload(image, workspace_bytes)?,
            }
        }
        if let Some(mask) = mask {
            mask.copy_to(&mut self.workspace, layout.mask_offset)?;
        }
        if let Some(kernels) = &mut self.kernels {
            kernels.decode_launch = decode_launch;
        }
        self.work_list = make_list_at(self.workspace.address());
        (self.layout, self.has_mask, self.deferred_batch) = (layout, has_mask, None);
        Ok(())
    }

    /// `Some` for a GPU plan with a capacity, whose kernels read the work list from the workspace.
    fn get_gpu_reservation(&self) -> Option<&Reservation> {
        self.kernels.as_ref().and(self.reservation.as_ref())
    }

    /// The stream that the plan and its tensors belong to.
    pub fn stream(&self) -> &Stream {
        self.workspace.stream()
    }

    /// Moves the plan to another stream of its device, ordered after its work on the previous stream.
    ///
    /// A graph that captures a run replays the batch that was current at capture, or with a
    /// [capacity](field@PlanOptions::capacity) the latest one. It keeps the plan's memory alive until it is
    /// destroyed. Each graph has its own work counter and partial results, so its replays may overlap other
    /// graphs' replays and uncaptured runs. An update with a capacity must be ordered with the replays.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        self.workspace.set_stream("q", stream)
    }

    /// The device memory that the plan needs. The allocated block may be larger.
    pub fn workspace_bytes(&self) -> usize {
        self.layout.total_bytes
    }

    /// The address of the plan's memory, which graphs capture.
    #[cfg(feature = "check")]
    pub(crate) fn get_workspace_address(&self) -> u64 {
        self.workspace.address()
    }

    /// Enqueues the attention of one layer.
    ///
    /// `out` is [tokens, query heads, V's head size] of [`Qkv::out_dtype`], and `lse` is f32 or f64
    /// [tokens, query heads]. A fully masked row, or a row past the batch, gets 0 and an LSE of -inf.
    pub fn run(
        &mut self,
        qkv: &Qkv<'_>,
        options: &RunOptions,
        out: &mut ViewMut<'_>,
        lse: Option<&mut ViewMut<'_>>,
    ) -> Result<()> {
        qkv.q.check_stream("q", self.stream())?;
        let validated = qkv.validate()?;
        validated.check_matches_plan(&self.scheduler.shape)?;
        self.schedule_deferred_batch(&validated)?;
        self.run_validated(&validated, options, out, lse)
    }

    pub(super) fn has_deferred_batch(&self) -> bool {
        self.deferred_batch.is_some()
    }

    /// Schedules the batch that an update deferred, if any. Fails if it does not fit `validated`.
    #[inline]
    pub(super) fn schedule_deferred_batch(&mut self, validated: &ValidatedQkv<'_>) -> Result<()> {
        if let Some(batch) = &self.deferred_batch {
            validated.check_batch_fits(batch.token_count, batch.page_count)?;
            let mut scratch = PlannerScratch::default();
            scratch.batch.clone_from(batch);
            self.commit_batch(&mut scratch, None)?;
        }
        Ok(())
    }

    /// `validated` must match the plan's stream and [`ProblemShape`](super::shape::ProblemShape).
    pub(super) fn run_validated(
        &mut self,
        validated: &ValidatedQkv<'_>,
        options: &RunOptions,
        out: &mut ViewMut<'_>,
        lse: Option<&mut ViewMut<'_>>,
    ) -> Result<()> {
        validated.check_batch_fits(self.work_list.tokens, self.work_list.pages)?;
        let base_address = self.workspace.address();
        let mask_address = if self.has_mask {
            base_address + self.layout.mask_offset as u64
        } else {
            0
        };
        let args = validated.build_args(
            options,
            self.plan_features,
            self.scheduler.window,
            mask_address,
            out,
            lse.as_deref(),
        )?;
        let args = self.layout.bind_arrays(base_address, args);
        let mut args = match self.get_gpu_reservation() {
            Some(gpu_reservation) => gpu_reservation.sizes.bind_stored_list(
                base_address,
                errors::get_error_record_address(self.stream().device())?,
                args,
            ),
            None => PrefillArgs {
                list: self.work_list,
                ..args
            },
        };

        let mut scratch = self.isolate_mutable_state(&mut args)?;

        // SAFETY: the schedule accesses only the tokens and pages that `check_batch_fits` verified, in tensors
        // of the planned shape on the plan's stream; kernels repeat that check for a stored work list. The
        // outputs, the work counter and the partial results are exclusive.
        let launch = |stream: &Stream| unsafe {
            match &self.kernels {
                Some(kernels) => kernels.launch(stream, &args, self.scheduler.worker_count),
                None => {
                    check_cpu_features(Features::from_bits_retain(args.features))?;
                    cpu::run(&args, &validated.shape, &self.schedule)
                }
            }
        };
        self.workspace.enqueue_use(|stream| match &mut scratch {
            Some(scratch) => scratch.enqueue_use(launch),
            None => launch(stream),
        })
    }

    /// Gives a captured run the work counter and partial results of its graph, since a replay is not ordered
    /// with the plan's other uses. Returns the scratch that holds the partial results, if the plan does not.
    fn isolate_mutable_state(&self, args: &mut PrefillArgs) -> Result<Option<Workspace>> {
        let stream = self.stream();
        let is_capturing = stream.is_capturing()?;
        if is_capturing {
            args.next_work = Workspace::acquire_graph_counter(stream)?;
        }
        let partial_bytes = self.layout.total_bytes - self.layout.partial_out_offset;
        // A plan that was made during a capture may have no memory for partial results.
        if partial_bytes == 0 || (!is_capturing && self.layout.total_bytes <= self.workspace.len())
        {
            return Ok(None);
        }
        let scratch = Workspace::acquire_scratch(stream, partial_bytes)?;
        self.layout.relocate_partials(scratch.address(), args);
        Ok(Some(scratch))
    }
}
