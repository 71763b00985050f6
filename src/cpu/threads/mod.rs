//! The thread count, and the parallel loop of every CPU kernel.

pub mod interrupt;
mod pool;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use once_cell::race::OnceNonZeroUsize;

use crate::{Error, Result};

/// The number of FMAs that amortizes waking one more thread: some tens of microseconds.
const FMA_COUNT_PER_THREAD: u64 = 2 << 20;
const MAX_THREAD_COUNT: usize = 4096;

/// 0 until it is first read or set.
static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Sets the maximum number of threads that a CPU call uses, the calling thread included, for the
/// whole process. `count` is from 1 to 4096. Results do not depend on it.
pub fn set_num_threads(count: usize) -> Result<()> {
    if !(1..=MAX_THREAD_COUNT).contains(&count) {
        return Err(Error::Argument {
            name: "count",
            value: count.to_string(),
            expected: format!("it must be from 1 to {MAX_THREAD_COUNT}"),
        });
    }
    THREAD_COUNT.store(count, Ordering::Relaxed);
    pool::release_excess_threads();
    Ok(())
}

/// The maximum number of threads that a CPU call uses. The default is `OMP_NUM_THREADS` if that is a
/// positive integer, and otherwise the number of processors available to the process.
pub fn get_num_threads() -> usize {
    if THREAD_COUNT.load(Ordering::Relaxed) == 0 {
        // The variable lists one count for each nesting level.
        let list = std::env::var("OMP_NUM_THREADS").unwrap_or_default();
        let first_entry = list.split(',').next().unwrap_or_default().trim();
        let count = first_entry
            .parse()
            .map_or_else(|_| get_processor_count(), NonZeroUsize::get);
        let count = count.min(MAX_THREAD_COUNT);
        _ = THREAD_COUNT.compare_exchange(0, count, Ordering::Relaxed, Ordering::Relaxed);
    }
    THREAD_COUNT.load(Ordering::Relaxed)
}

/// The number of processors available to the process at the first call.
pub fn get_processor_count() -> usize {
    static COUNT: OnceNonZeroUsize = OnceNonZeroUsize::new();
    let query = || std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    COUNT.get_or_init(query).get()
}

/// The thread count for a compute-bound call.
pub fn choose_thread_count(fma_count: u64) -> usize {
    (fma_count / FMA_COUNT_PER_THREAD).clamp(1, get_num_threads() as u64) as usize
}

/// The thread count for a memory-bound call that reads and writes `element_count` elements.
pub fn choose_streaming_thread_count(element_count: u64) -> usize {
    /// The number of FMAs that take as long as streaming one element.
    const FMA_COUNT_PER_ELEMENT: u64 = 16;
    choose_thread_count(element_count.saturating_mul(FMA_COUNT_PER_ELEMENT))
}

/// Calls `job` for each index below `job_count` on at most `thread_count` threads, and stops at an error
/// or an interrupt. Jobs start in index order, so the most expensive should come first. A job must not
/// wait for a later one, as the calling thread may run all of them.
pub fn parallel_for(
    thread_count: usize,
    job_count: usize,
    job: impl Fn(usize) -> Result<()> + Sync,
) -> Result<()> {
    interrupt::reset_deadline();
    let run_job = |(iteration, index)| {
        interrupt::poll(iteration)?;
        job(index)
    };
    if thread_count.min(job_count) <= 1 {
        return (0..job_count).enumerate().try_for_each(run_job);
    }
    let (next_index, is_cancelled) = (AtomicUsize::new(0), AtomicBool::new(false));
    let run_jobs = || {
        std::iter::repeat_with(|| next_index.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < job_count && !is_cancelled.load(Ordering::Relaxed))
            .enumerate()
            .try_for_each(run_job)
    };
    let helper_error = OnceLock::new();
    let helper_work = || {
        if let Err(error) = interrupt::run_with_cancel_flag(&is_cancelled, run_jobs) {
            helper_error.get_or_init(|| error);
            is_cancelled.store(true, Ordering::Release);
        }
    };
    pool::run_with_helpers(thread_count.min(job_count) - 1, &helper_work, |task| {
        let result = run_jobs().and_then(|()| {
            while !task.join_with_timeout(interrupt::MIN_INTERVAL) {
                interrupt::poll_now()?;
            }
            Ok(())
        });
        result.inspect_err(|_| is_cancelled.store(true, Ordering::Release))
    })?;
    helper_error.into_inner().map_or(Ok(()), Err)
}
