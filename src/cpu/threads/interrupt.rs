//! Cooperative interruption of long CPU calls.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// The minimum time before a call first runs the hook, and between two runs.
pub const MIN_INTERVAL: Duration = Duration::from_millis(50);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
/// The interval as a multiple of the hook's duration, which may include a wait for Python's GIL.
const INTERVAL_PER_HOOK_DURATION: u32 = 100;
/// The loop iterations per clock read. A tiny call has fewer, and never reads the clock.
const POLL_PERIOD: usize = 16;

/// Null or a `fn() -> bool`.
static HOOK: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// When a calling thread next runs the hook. `None` until its first poll.
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
    /// On a helper thread, the cancellation flag of its current call. Otherwise null.
    static CANCEL_FLAG: Cell<*const AtomicBool> = const { Cell::new(ptr::null()) };
}

/// Sets the process-wide function with which long CPU calls are interrupted, or removes it.
///
/// A call runs `hook` on its calling thread about every 50 ms, so a shorter call never does. If `hook`
/// returns `true`, the call stops its threads and returns [`Error::Interrupted`]. Its outputs then
/// hold unspecified values, and its plan stays valid.
pub fn set_interrupt_hook(hook: Option<fn() -> bool>) {
    HOOK.store(
        hook.map_or(ptr::null_mut(), |hook| hook as *mut ()),
        Ordering::Release,
    );
}

/// Starts a new interval on the calling thread.
#[inline]
pub fn reset_deadline() {
    DEADLINE.set(None);
}

/// Runs `work` on a helper thread, whose polls fail once `flag` is set.
pub fn run_with_cancel_flag<T>(flag: &AtomicBool, work: impl FnOnce() -> T) -> T {
    struct ResetOnDrop;
    impl Drop for ResetOnDrop {
        fn drop(&mut self) {
            CANCEL_FLAG.set(ptr::null());
        }
    }
    let _reset = ResetOnDrop;
    CANCEL_FLAG.set(flag);
    work()
}

/// Whether [`poll`] does anything in this iteration of a loop.
#[inline(always)]
pub fn is_poll_due(iteration: usize) -> bool {
    iteration % POLL_PERIOD == POLL_PERIOD - 1
}

/// Fails if the current call is interrupted. `iteration` must count consecutively on this thread.
#[inline(always)]
pub fn poll(iteration: usize) -> Result<()> {
    if is_poll_due(iteration) {
        poll_now()
    } else {
        Ok(())
    }
}

/// [`poll`], whatever the iteration. It may run arbitrary code, including another operation.
#[cold]
pub fn poll_now() -> Result<()> {
    // SAFETY: a non-null pointer is borrowed by an enclosing `run_with_cancel_flag`.
    let cancel_flag = unsafe { CANCEL_FLAG.get().as_ref() };
    if cancel_flag.map_or_else(run_hook_if_due, |flag| flag.load(Ordering::Acquire)) {
        return Err(Error::Interrupted);
    }
    Ok(())
}

fn run_hook_if_due() -> bool {
    let hook = HOOK.load(Ordering::Acquire);
    if hook.is_null() {
        return false;
    }
    let now = Instant::now();
    let deadline = DEADLINE.get().unwrap_or(now + MIN_INTERVAL);
    DEADLINE.set(Some(deadline));
    if now < deadline {
        return false;
    }
    // SAFETY: a non-null `HOOK` is a function pointer of this type.
    let is_interrupted = unsafe { std::mem::transmute::<*mut (), fn() -> bool>(hook) }();
    let interval = (now.elapsed() * INTERVAL_PER_HOOK_DURATION).clamp(MIN_INTERVAL, MAX_INTERVAL);
    DEADLINE.set(Some(Instant::now() + interval));
    is_interrupted
}
