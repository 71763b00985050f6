//! Loads and launches the GPU attention and merge kernels.

use std::sync::OnceLock;

use super::decode::DecodeLaunch;
use super::dispatch::{list_fallback_chain, select_plan_kernel, select_run_kernel};
use super::features::Features;
use super::kernel_table::{ArchFamily, KernelModule, KernelSpec};
use super::shape::ProblemShape;
use super::{amd, hopper};
use crate::abi::{
    HIPTILE_PREFILL_MERGE_BLOCKS_PER_UNIT as MERGE_BLOCKS_PER_UNIT,
    HIPTILE_PREFILL_MERGE_THREADS as MERGE_THREADS, hiptile_prefill_args as PrefillArgs,
    hiptile_prefill_geometry as KernelTraits,
};
use crate::device::{Grid, Kernel, Module};
use crate::{DType, Device, Result, Stream};

static BASIC_MODULE: Module = crate::include_module!("prefill");
static OPTIONS_MODULE: Module = crate::include_module!("prefill_options");

/// The kernels that a plan may launch on its GPU.
#[derive(Debug)]
pub(super) struct PrefillKernels {
    /// In order of preference.
    attention_kernels: Vec<LazyKernel>,
    merge_kernel: Kernel,
    pub traits: KernelTraits,
    /// Set by the plan for its current batch.
    pub decode_launch: Option<DecodeLaunch>,
}

#[derive(Debug)]
struct LazyKernel {
    spec: &'static KernelSpec,
    dtype: DType,
    kernel: OnceLock<Kernel>,
}

impl LazyKernel {
    fn get_or_load(&self, device: Device) -> Result<Kernel> {
        if let Some(&kernel) = self.kernel.get() {
            return Ok(kernel);
        }
        let module = match self.spec.module {
            Some(KernelModule::Options) => &OPTIONS_MODULE,
            _ => &BASIC_MODULE,
        };
        let kernel = module.kernel(device, &self.spec.format_kernel_symbol(self.dtype.name()))?;
        Ok(*self.kernel.get_or_init(|| kernel))
    }
}

impl PrefillKernels {
    pub fn load(device: Device, shape: &ProblemShape, plan_features: Features) -> Result<Self> {
        let plan_spec = select_plan_kernel(device.arch(), shape, plan_features)?;
        let dtype = shape.out_dtype;
        let attention_kernels: Vec<_> = list_fallback_chain(plan_spec)
            .map(|spec| LazyKernel {
                spec,
                dtype,
                kernel: OnceLock::new(),
            })
            .collect();
        for kernel in &attention_kernels {
            if kernel.spec.module == Some(KernelModule::Basic) {
                kernel.get_or_load(device)?;
            }
        }
        Ok(Self {
            attention_kernels,
            merge_kernel: BASIC_MODULE.kernel(device, &format!("hiptile_prefill_merge_{dtype}"))?,
            traits: BASIC_MODULE.constant(device, &plan_spec.format_traits_symbol())?,
            decode_launch: None,
        })
    }

    /// Launches attention, then the kernel that merges split-KV results and zeroes the rows past the batch.
    ///
    /// # Safety
    /// The work list of `args` must be scheduled for `self.traits`, and access only in-bounds elements of
    /// the tensors of `args`, which must belong to `stream`. The outputs must be exclusive.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        args: &PrefillArgs,
        worker_count: u32,
    ) -> Result<()> {
        // SAFETY: both kernels access only what the work list refers to, which is in bounds.
        unsafe {
            self.launch_attention(stream, args, worker_count)?;
            stream.launch(self.merge_kernel, make_merge_grid(stream, args), args)
        }
    }

    fn select_attention_kernel(&self, device: Device, args: &PrefillArgs) -> Result<&LazyKernel> {
        let select = |features| {
            let supported_sets = self
                .attention_kernels
                .iter()
                .map(|kernel| kernel.spec.supported_features);
            select_run_kernel(device.arch(), supported_sets, features)
                .map(|index| &self.attention_kernels[index])
        };
        let features = Features::from_bits_retain(args.features);
        let kernel = select(features)?;
        // `SCATTERED_KV` takes a loop over the cache's address range, so it is computed only if it matters.
        if kernel
            .spec
            .supported_features
            .contains(Features::SCATTERED_KV)
            || amd::can_load_pages_with_srds(args, self.traits.key_alignment)
        {
            return Ok(kernel);
        }
        select(features | Features::SCATTERED_KV)
    }

    /// [`launch`](Self::launch) without the merge kernel.
    ///
    /// # Safety
    /// As for `launch`.
    pub unsafe fn launch_attention(
        &self,
        stream: &Stream,
        args: &PrefillArgs,
        worker_count: u32,
    ) -> Result<()> {
        if let Some(decode) = &self.decode_launch
            && decode
                .supported_features
                .contains(Features::from_bits_retain(args.features))
        {
            // SAFETY: decode kernels take `PrefillArgs`. The grid has one workgroup per work item, and
            // every tile fits the kernel.
            return unsafe { stream.launch(decode.kernel, decode.grid, args) };
        }
        let (device, traits) = (stream.device(), self.traits);
        let selected = self.select_attention_kernel(device, args)?;
        let kernel = selected.get_or_load(device)?;
        let (thread_count, rows_per_launch) = match selected.spec.module {
            Some(KernelModule::Options) => (traits.options_threads, traits.options_rows),
            _ => (traits.threads, traits.tile_rows),
        };
        let work_count = args.list.work_count;
        let make_grid = |block_count| Grid {
            shared_bytes: traits.shared_bytes,
            programmatic_dependent_launch: args.stored_list != 0,
            ..Grid::new(block_count, thread_count)
        };
        match selected.spec.family {
            // Persistent workgroups claim the work items from a counter.
            ArchFamily::Sm90a => {
                let mut parameter =
                    hopper::KernelParameter(hopper::build_hopper_args(device, args)?);
                let grid = make_grid(worker_count.min(work_count));
                for first_row in (0..traits.tile_rows).step_by(rows_per_launch as usize) {
                    parameter.0.first_row = first_row;
                    // SAFETY: Hopper's kernels take `KernelParameter`, and the work list is in bounds.
                    unsafe { stream.launch(kernel, grid, &parameter)? };
                }
            }
            // One workgroup per work item.
            ArchFamily::Amd => {
                let max_block_count = Grid::max_block_count(thread_count);
                for first_work in (0..work_count).step_by(max_block_count as usize) {
                    let grid = make_grid(max_block_count.min(work_count - first_work));
                    let args = PrefillArgs {
                        first_work,
                        ..*args
                    };
                    // SAFETY: AMD's kernels take `PrefillArgs`, and the work list is in bounds.
                    unsafe { stream.launch(kernel, grid, &args)? };
                }
            }
        }
        Ok(())
    }
}

pub(super) fn make_merge_grid(stream: &Stream, args: &PrefillArgs) -> Grid {
    let merge_count = u64::from(args.list.merge_count) * u64::from(args.kv_heads);
    let block_count = if args.stored_list != 0 {
        // A stored list usually has far fewer merges than its capacity, so a small grid loops over them.
        (stream.device().compute_unit_count() * MERGE_BLOCKS_PER_UNIT).into()
    } else {
        merge_count.max((args.tokens - args.list.tokens).into())
    };
    let block_count = block_count.min(Grid::max_block_count(MERGE_THREADS).into()) as u32;
    Grid {
        programmatic_dependent_launch: args.list.work_count > 0,
        ..Grid::new(block_count, MERGE_THREADS)
    }
}
