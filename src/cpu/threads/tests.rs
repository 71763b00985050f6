//! The ordering guarantees of [`parallel_for`]. A timeout only turns a hang into a failure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use super::*;

const THREAD_COUNT: usize = 3;

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "timeout");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs one job on each of `THREAD_COUNT` threads, all at the same time.
fn run_concurrent_jobs(job: impl Fn() -> Result<()> + Sync) -> Result<()> {
    set_num_threads(THREAD_COUNT)?;
    let started_count = AtomicUsize::new(0);
    parallel_for(THREAD_COUNT, THREAD_COUNT, |_| {
        started_count.fetch_add(1, Ordering::SeqCst);
        wait_until(|| started_count.load(Ordering::SeqCst) == THREAD_COUNT);
        job()
    })
}

fn check_each_job_runs_once(job_count: usize) {
    let run_counts = Vec::from_iter((0..job_count).map(|_| AtomicUsize::new(0)));
    let job = |index: usize| {
        run_counts[index].fetch_add(1, Ordering::Relaxed);
        Ok(())
    };
    parallel_for(THREAD_COUNT, job_count, job).unwrap();
    assert!(run_counts.into_iter().all(|count| count.into_inner() == 1));
}

#[test]
fn concurrent_callers_run_each_job_once() {
    set_num_threads(THREAD_COUNT).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..300).for_each(check_each_job_runs_once));
        }
    });
}

#[test]
fn a_call_does_not_wait_for_busy_helpers() {
    let (blocked_count, is_released) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            run_concurrent_jobs(|| {
                blocked_count.fetch_add(1, Ordering::SeqCst);
                wait_until(|| is_released.load(Ordering::SeqCst));
                Ok(())
            })
            .unwrap();
        });
        wait_until(|| blocked_count.load(Ordering::SeqCst) == THREAD_COUNT);
        check_each_job_runs_once(100);
        is_released.store(true, Ordering::SeqCst);
    });
}

#[test]
fn an_error_on_the_calling_thread_cancels_running_helpers() {
    let (caller, error) = (thread::current().id(), set_num_threads(0).unwrap_err());
    let result = run_concurrent_jobs(|| {
        if thread::current().id() == caller {
            return Err(error.clone());
        }
        wait_until(|| interrupt::poll_now().is_err());
        interrupt::poll_now()
    });
    assert_eq!(result, Err(error));
}

#[test]
fn a_helper_error_or_panic_reaches_the_caller() {
    let (caller, error) = (thread::current().id(), set_num_threads(0).unwrap_err());
    let is_caller = || thread::current().id() == caller;
    let panic = catch_unwind(AssertUnwindSafe(|| {
        run_concurrent_jobs(|| {
            if is_caller() {
                Ok(())
            } else {
                panic!("helper panic")
            }
        })
    }));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"helper panic"));
    let result = run_concurrent_jobs(|| {
        if is_caller() {
            Ok(())
        } else {
            Err(error.clone())
        }
    });
    assert_eq!(result, Err(error));
}
