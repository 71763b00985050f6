//! Distributes reductions and scans over threads. If there are too few tiles, the reduced axis is split too.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, OnceLock};

use super::block::{Block, copy_and_convert, copy_block};
use super::compute_type::get_compute_dtype;
use super::line_tiling::{LineTile, LineTiling};
use super::parallel::{BlockBuffer, prepare_output_pages, run_in_parallel, with_buffers};
use super::reduce_kernel::ReduceKernel;
use super::reduce_op::{get_overflow_kernel, select_reduce_kernel};
use crate::cpu::threads::{self, interrupt};
use crate::descriptor::DynDescriptor;
use crate::ops::views::is_float;
use crate::ops::views::plan::{ReducePlan, ScanPlan};
use crate::{DType, Result};

/// A large reduction is divided into at least this many jobs.
const MIN_REDUCE_JOBS: usize = 128;
/// A scan with fewer tiles is split along its axis.
const MIN_UNSPLIT_SCAN_TILES: usize = 8;
/// The elements in one split of a tile. A scan reads them twice, the second time from the cache.
const SPLIT_ELEMENTS: usize = 1 << 16;

/// # Safety
/// The views in `plan` must be in host memory. `out` must be writable, and either equal to `x` or disjoint from it.
pub unsafe fn run_reduction(plan: &ReducePlan) -> Result<()> {
    let (kernel, load_dtype) = select_reduce_kernel(plan.op, plan.x.dtype);
    let overflow_kernel = get_overflow_kernel(plan.op, plan.x.dtype);
    let has_overflowed = AtomicBool::new(false);
    let inspect_states = |states: &[u64]| {
        if overflow_kernel.is_some() && !are_finite(states) {
            has_overflowed.store(true, Ordering::Relaxed);
        }
    };
    // SAFETY: `plan` is valid by this function's precondition. If `out` is `x`, each line has one element,
    // which the first reduction leaves unchanged.
    unsafe {
        reduce_with_kernel(plan, kernel, load_dtype, &inspect_states)?;
        match overflow_kernel.filter(|_| has_overflowed.load(Ordering::Relaxed)) {
            Some(kernel) => reduce_with_kernel(plan, kernel, load_dtype, &|_| {}),
            None => Ok(()),
        }
    }
}

/// Whether `states`, which are f64 sums, are all finite.
fn are_finite(states: &[u64]) -> bool {
    let sums = states.iter().map(|&bits| f64::from_bits(bits));
    with_simd!(sums.fold(true, |all, sum| all & sum.is_finite()))
}

/// `kernel` reads elements of `load_dtype`. `inspect_states` is called with the final states of each tile.
///
/// # Safety
/// As [`run_reduction`].
unsafe fn reduce_with_kernel(
    plan: &ReducePlan,
    kernel: &dyn ReduceKernel,
    load_dtype: DType,
    inspect_states: &(dyn Fn(&[u64]) + Sync),
) -> Result<()> {
    let length = plan.reduced_layout.elements() as usize;
    let tiling = LineTiling::for_reduction(plan, kernel, load_dtype)?;
    let (tile_count, state_words, output_count) = (
        tiling.count_tiles(),
        kernel.count_state_words(tiling.lines_per_tile),
        plan.invariant_layouts[0].elements() as usize,
    );
    let split_length = length
        .div_ceil(MIN_REDUCE_JOBS.div_ceil(tile_count))
        .max(SPLIT_ELEMENTS / tiling.lines_per_tile);
    let (split_count, element_count) = (length.div_ceil(split_length), output_count * length);
    let write_results =
        |tile: &LineTile, states: &[u64], [buffer, scratch]: [&mut BlockBuffer; 2]| {
            inspect_states(states);
            let shape = [1, tile.line_count];
            let out = Block::from_tensor(
                &plan.out,
                tile.offsets[1],
                shape,
                [0, tiling.line_strides[1]],
            );
            // SAFETY: `buffer` is borrowed exclusively, and no other tile writes these elements of `out`.
            unsafe {
                if out.is_directly_usable(kernel.output_dtype(), false) {
                    return kernel.finalize(states, length, &out);
                }
                let staged = Block::from_buffer(buffer, kernel.output_dtype(), shape);
                kernel.finalize(states, length, &staged);
                copy_and_convert(staged, out, scratch);
            }
        };

    prepare_output_pages(&plan.out, output_count);
    let partials = Vec::from_iter(
        (0..if split_count > 1 {
            tile_count * split_count
        } else {
            0
        })
            .map(|_| OnceLock::new()),
    );
    run_in_parallel(
        tile_count * split_count,
        element_count,
        &|work_items, buffers| {
            let [states, buffer, scratch, ..] = buffers;
            let states = &mut states.words[..state_words];
            for work_item in work_items {
                interrupt::poll(work_item)?;
                let (tile, first) = (
                    tiling.get_tile(work_item / split_count)?,
                    work_item % split_count * split_length,
                );
                let tile_range = (
                    &tile,
                    &plan.reduced_layout,
                    first..length.min(first + split_length),
                );
                // SAFETY: `tile` and `plan.reduced` address elements of `x`, which is readable.
                unsafe {
                    tiling.reduce_range(
                        (kernel, load_dtype),
                        tile_range,
                        states,
                        [buffer, scratch],
                    )?
                };
                match partials.get(work_item) {
                    Some(partial) => _ = partial.set(states.to_vec()),
                    None => write_results(&tile, states, [buffer, scratch]),
                }
            }
            Ok(())
        },
    )?;
    with_buffers(|[states, buffer, scratch, ..]| {
        let states = &mut states.words[..state_words];
        for (index, partials) in partials.chunks(split_count).enumerate() {
            kernel.reset_states(states);
            partials
                .iter()
                .for_each(|partial| kernel.combine_states(states, partial.wait()));
            write_results(&tiling.get_tile(index)?, states, [buffer, scratch]);
        }
        Ok(())
    })
}

/// # Safety
/// As [`run_reduction`].
pub unsafe fn run_scan(plan: &ScanPlan) -> Result<()> {
    // Scans upcast 16-bit floats in a staging buffer.
    let dtype = if is_float(plan.x.dtype) {
        get_compute_dtype(plan.x.dtype)
    } else {
        plan.x.dtype
    };
    let ((kernel, load_dtype), length) = (
        select_reduce_kernel(plan.op.reduction(), dtype),
        plan.length as usize,
    );
    let tiling = LineTiling::for_scan(plan)?;
    let (tile_count, state_words, output_dtype) = (
        tiling.count_tiles(),
        kernel.count_state_words(tiling.lines_per_tile),
        kernel.output_dtype(),
    );
    let element_count = plan.invariant_layouts[0].elements() as usize * length;
    let identity = plan
        .op
        .reduction()
        .get_identity(plan.out.dtype)
        .to_element_bits("x", plan.out.dtype)?;
    let scan_range = |tile: &LineTile,
                      axis_range: Range<usize>,
                      states: &mut [u64],
                      buffers: [&mut BlockBuffer; 3]| {
        let [buffer, result, scratch] = buffers;
        let make_block = |operand_index: usize, axis_index: usize, count| {
            tiling.make_block(
                tile,
                operand_index,
                axis_index as i64 * plan.axis_strides[operand_index],
                count,
                plan.axis_strides[operand_index],
            )
        };
        // SAFETY: the blocks lie in the views of `plan`, and no other job writes these elements of `out`.
        // An in-place scan stages its results in a buffer.
        unsafe {
            for (iteration, axis_index) in axis_range
                .clone()
                .step_by(tiling.block_axis_length)
                .enumerate()
            {
                interrupt::poll(iteration)?;
                let [x, out] = [0, 1].map(|operand_index| {
                    make_block(
                        operand_index,
                        axis_index,
                        tiling.block_axis_length.min(axis_range.end - axis_index),
                    )
                });
                let is_direct =
                    x.address != out.address && out.is_directly_usable(output_dtype, false);
                let target = if is_direct {
                    out
                } else {
                    Block::from_buffer(result, output_dtype, out.shape)
                };
                kernel.scan(
                    states,
                    &x.load(load_dtype, false, buffer, scratch),
                    tiling.is_row_wise,
                    plan.inclusive,
                    &target,
                );
                if !is_direct {
                    copy_and_convert(target, out, scratch);
                }
            }
            // The kernel's identity for max and min is a limit of the compute type, not of a narrower `out`.
            if !plan.inclusive && axis_range.start == 0 {
                let (out, address) = (
                    make_block(1, 0, 1),
                    std::ptr::from_ref(&identity).expose_provenance(),
                );
                copy_block(
                    Block {
                        address,
                        strides: [0; 2],
                        ..out
                    },
                    out,
                );
            }
        }
        Ok::<_, crate::Error>(())
    };

    prepare_output_pages(&plan.out, element_count);
    let split_length = SPLIT_ELEMENTS / tiling.lines_per_tile;
    if tile_count >= MIN_UNSPLIT_SCAN_TILES || length < 8 * split_length {
        return run_in_parallel(tile_count, element_count, &|indices, buffers| {
            let [states, buffer, result, scratch, _] = buffers;
            for index in indices {
                interrupt::poll(index)?;
                kernel.reset_states(&mut states.words[..state_words]);
                scan_range(
                    &tiling.get_tile(index)?,
                    0..length,
                    &mut states.words[..state_words],
                    [buffer, result, scratch],
                )?;
            }
            Ok(())
        });
    }

    // Chained scan: a job reduces its split, exchanges that aggregate for the exclusive prefix, and scans from it.
    let line_layout = DynDescriptor::strided(&[plan.length], &plan.axis_strides[..1])?;
    let carry_chains = (0..tile_count).map(|index| {
        Ok((
            tiling.get_tile(index)?,
            ScanCarryChain::new(kernel, state_words),
        ))
    });
    let carry_chains = carry_chains.collect::<Result<Vec<_>>>()?;
    let split_count = length.div_ceil(split_length);
    let may_overflow = get_overflow_kernel(plan.op.reduction(), dtype).is_some();
    let next_job = AtomicUsize::new(0);
    let thread_count = threads::choose_streaming_thread_count(element_count as u64);
    // A thread acquires its buffers before it claims a job, so that a job which others wait for cannot fail.
    threads::parallel_for(thread_count, thread_count, |_| {
        with_buffers(|[states, aggregate, buffer, result, scratch]| {
            let (states, aggregate) = (
                &mut states.words[..state_words],
                &mut aggregate.words[..state_words],
            );
            let job_indices = std::iter::repeat_with(|| next_job.fetch_add(1, Ordering::Relaxed));
            for (iteration, job) in job_indices
                .take_while(|&job| job < tile_count * split_count)
                .enumerate()
            {
                let ((tile, carry_chain), split_index) =
                    (&carry_chains[job % tile_count], job / tile_count);
                let axis_range =
                    split_index * split_length..length.min((split_index + 1) * split_length);
                // SAFETY: `tile` and `line_layout` address elements of `x`, which is readable.
                let reduce_status = unsafe {
                    tiling.reduce_range(
                        (kernel, load_dtype),
                        (tile, &line_layout, axis_range.clone()),
                        aggregate,
                        [buffer, scratch],
                    )
                };
                // Later splits wait for this one, so it updates the carry even after an interrupt.
                let mut status = reduce_status.and_then(|()| interrupt::poll(iteration));
                let buffers = [&mut *buffer, &mut *result, &mut *scratch];
                if status.is_ok() && may_overflow && !are_finite(aggregate) {
                    // The split's aggregate may have overflowed although no running sum does.
                    carry_chain.update_carry(split_index, |carry| {
                        status = scan_range(tile, axis_range, carry, buffers);
                    });
                    status?;
                    continue;
                }
                carry_chain.update_carry(split_index, |carry| {
                    states.copy_from_slice(carry);
                    kernel.combine_states(carry, aggregate);
                });
                status?;
                scan_range(tile, axis_range, states, buffers)?;
            }
            Ok(())
        })
    })
}

/// Passes a tile's prefix states from each split to the next.
struct ScanCarryChain {
    /// The number of completed splits, and their combined states.
    prefix: Mutex<(usize, Vec<u64>)>,
    prefix_updated: Condvar,
}

impl ScanCarryChain {
    fn new(kernel: &dyn ReduceKernel, state_words: usize) -> Self {
        let mut states = vec![0; state_words];
        kernel.reset_states(&mut states);
        Self {
            prefix: Mutex::new((0, states)),
            prefix_updated: Condvar::new(),
        }
    }

    /// Waits for all splits before `split_index`, then calls `update` to add that split to the prefix states.
    fn update_carry(&self, split_index: usize, update: impl FnOnce(&mut [u64])) {
        let result = self.prefix.lock().and_then(|guard| {
            self.prefix_updated
                .wait_while(guard, |(completed_split_count, _)| {
                    *completed_split_count < split_index
                })
        });
        let (completed_split_count, states) = &mut *result.expect("the prefix mutex is poisoned");
        update(states);
        *completed_split_count += 1;
        self.prefix_updated.notify_all();
    }
}
