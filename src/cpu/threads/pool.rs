//! The pool of helper threads. A caller offers work to idle threads and withdraws the offer when it has
//! finished, so it never waits for a thread that is busy with another call or could not be created.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::get_num_threads;
use crate::fork::ProcessLocal;

/// How many times an idle thread yields before it sleeps. Back-to-back calls then need no wake-up.
const SPIN_COUNT: usize = 64;

static POOL: ProcessLocal<Pool> = ProcessLocal::new();

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    /// The sum of the tasks' `open_slot_count`. Written under the lock, and read by spinning threads.
    open_slot_count: AtomicUsize,
    task_submitted: Condvar,
    task_finished: Condvar,
}

#[derive(Default)]
struct State {
    tasks: Vec<Task>,
    next_task_id: u64,
    /// Includes the threads that are being created.
    thread_count: usize,
    sleeping_count: usize,
}

struct Task {
    id: u64,
    /// Valid until the task's [`TaskHandle`] is dropped.
    work: &'static (dyn Fn() + Sync),
    /// How many more threads may call `work`.
    open_slot_count: usize,
    /// How many threads are inside `work`.
    active_count: usize,
    panic: Option<Box<dyn Any + Send>>,
}

/// A submitted task. Dropping it waits for the threads that have started the task.
pub struct TaskHandle {
    pool: &'static Pool,
    id: u64,
}

/// Runs `caller_work` on this thread, while up to `helper_count` threads of the pool call `helper_work`.
/// Possibly none does. Returns after all of these calls have returned.
pub fn run_with_helpers<T>(
    helper_count: usize,
    helper_work: &(dyn Fn() + Sync),
    caller_work: impl FnOnce(&TaskHandle) -> T,
) -> T {
    // SAFETY: `handle` is dropped before this function returns or unwinds, which ends every use.
    let work = unsafe {
        std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(helper_work)
    };
    let handle = POOL.get().submit_task(helper_count, work);
    caller_work(&handle)
}

/// Makes the threads in excess of [`get_num_threads`] exit once they are idle.
pub fn release_excess_threads() {
    let pool = POOL.get();
    let _state = pool.lock_state();
    pool.task_submitted.notify_all();
}

impl Pool {
    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn submit_task(
        &'static self,
        helper_count: usize,
        work: &'static (dyn Fn() + Sync),
    ) -> TaskHandle {
        let mut state = self.lock_state();
        let id = state.next_task_id;
        state.next_task_id += 1;
        state.tasks.push(Task {
            id,
            work,
            open_slot_count: helper_count,
            active_count: 0,
            panic: None,
        });
        let open_slot_count = helper_count
            + self
                .open_slot_count
                .fetch_add(helper_count, Ordering::Relaxed);
        let busy_count: usize = state.tasks.iter().map(|task| task.active_count).sum();
        let (idle_count, sleeping_count) = (state.thread_count - busy_count, state.sleeping_count);
        let wake_count = open_slot_count.saturating_sub(idle_count - sleeping_count);
        let spawn_limit = (get_num_threads() - 1).saturating_sub(state.thread_count);
        let spawn_count = open_slot_count.saturating_sub(idle_count).min(spawn_limit);
        state.thread_count += spawn_count;
        drop(state);

        let handle = TaskHandle { pool: self, id };
        if wake_count < sleeping_count {
            (0..wake_count).for_each(|_| self.task_submitted.notify_one());
        } else if sleeping_count > 0 {
            self.task_submitted.notify_all();
        }
        for remaining_count in (1..=spawn_count).rev() {
            let builder = thread::Builder::new().name("hiptile".into());
            if builder.spawn(|| self.run_helper()).is_err() {
                // This call runs on the existing threads, and the next call tries again.
                self.lock_state().thread_count -= remaining_count;
                break;
            }
        }
        handle
    }

    fn run_helper(&self) {
        let (mut state, mut has_spun) = (self.lock_state(), false);
        while state.thread_count < get_num_threads() {
            if let Some(task) = state.tasks.iter_mut().find(|task| task.open_slot_count > 0) {
                task.open_slot_count -= 1;
                task.active_count += 1;
                self.open_slot_count.fetch_sub(1, Ordering::Relaxed);
                let (id, work) = (task.id, task.work);
                drop(state);
                let panic = catch_unwind(AssertUnwindSafe(work)).err();

                (state, has_spun) = (self.lock_state(), false);
                let task = state.find_task(id);
                task.active_count -= 1;
                task.panic = task.panic.take().or(panic);
                if task.active_count == 0 {
                    self.task_finished.notify_all();
                }
            } else if has_spun {
                state.sleeping_count += 1;
                state = self
                    .task_submitted
                    .wait(state)
                    .unwrap_or_else(PoisonError::into_inner);
                state.sleeping_count -= 1;
                has_spun = false;
            } else {
                drop(state);
                (0..SPIN_COUNT)
                    .take_while(|_| self.open_slot_count.load(Ordering::Relaxed) == 0)
                    .for_each(|_| thread::yield_now());
                (state, has_spun) = (self.lock_state(), true);
            }
        }
        state.thread_count -= 1;
    }
}

impl State {
    fn find_task(&mut self, id: u64) -> &mut Task {
        let task = self.tasks.iter_mut().find(|task| task.id == id);
        task.expect("a task is removed only after its last use")
    }
}

impl TaskHandle {
    /// Keeps further threads from starting the task, and waits for those that have started it.
    /// Returns whether they finished within `timeout`.
    pub fn join_with_timeout(&self, timeout: Duration) -> bool {
        let (pool, mut state) = (self.pool, self.pool.lock_state());
        let withdrawn_count = std::mem::take(&mut state.find_task(self.id).open_slot_count);
        pool.open_slot_count
            .fetch_sub(withdrawn_count, Ordering::Relaxed);
        let is_active = |state: &mut State| state.find_task(self.id).active_count > 0;
        let wait_result = pool
            .task_finished
            .wait_timeout_while(state, timeout, is_active);
        !wait_result
            .unwrap_or_else(PoisonError::into_inner)
            .1
            .timed_out()
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        while !self.join_with_timeout(Duration::MAX) {}
        let mut state = self.pool.lock_state();
        let panic = state.find_task(self.id).panic.take();
        state.tasks.retain(|task| task.id != self.id);
        drop(state);
        if let Some(payload) = panic.filter(|_| !thread::panicking()) {
            resume_unwind(payload);
        }
    }
}
