//! A thread-safe plan, for the C and Python bindings.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::{PageTable, PrefillPlan, Qkv, RunOptions};
use crate::fork::ProcessLocal;
use crate::{Device, Error, Result, Stream, View, ViewMut};

/// A [`PrefillPlan`] whose calls are serialized, and may be on any stream of its device. Unlike a
/// `Mutex`, it does not deadlock in a forked child or in an [interrupt hook](crate::set_interrupt_hook).
pub struct SharedPlan {
    plan: UnsafeCell<ManuallyDrop<PrefillPlan>>,
    device: Device,
    lock: ProcessLocal<OwnedLock>,
    /// Set while the batch is being replaced. It stays set in a child that is forked meanwhile.
    is_inconsistent: AtomicBool,
}

#[derive(Default)]
struct OwnedLock {
    mutex: Mutex<()>,
    /// The [`get_thread_id`] of the thread that holds `mutex`, or 0.
    owner: AtomicUsize,
}

// SAFETY: `plan` is accessed only under `lock`.
unsafe impl Sync for SharedPlan where PrefillPlan: Send {}

impl SharedPlan {
    /// Wraps a plan.
    pub fn new(plan: PrefillPlan) -> Self {
        Self {
            device: plan.stream().device(),
            plan: UnsafeCell::new(ManuallyDrop::new(plan)),
            lock: ProcessLocal::new(),
            is_inconsistent: AtomicBool::new(false),
        }
    }

    /// The device of the plan's tensors.
    pub fn device(&self) -> Device {
        self.device
    }

    /// [`PrefillPlan::update_masked`] on `stream`.
    pub fn update(
        &self,
        stream: &Stream,
        qo_indptr: View<'_>,
        table: &PageTable<'_>,
        mask: Option<View<'_>>,
    ) -> Result<()> {
        self.run_locked(stream, |plan| {
            self.replace_batch(|| plan.update_masked(qo_indptr, table, mask))
        })
    }

    /// [`PrefillPlan::run`] on the stream of `q`.
    pub fn run(
        &self,
        qkv: &Qkv<'_>,
        options: &RunOptions,
        out: &mut ViewMut<'_>,
        lse: Option<&mut ViewMut<'_>>,
    ) -> Result<()> {
        self.run_locked(qkv.q.stream(), |plan| {
            if plan.has_deferred_batch() {
                self.replace_batch(|| plan.schedule_deferred_batch(&qkv.validate()?))?;
            }
            plan.run(qkv, options, out, lse)
        })
    }

    fn replace_batch(&self, replace: impl FnOnce() -> Result<()>) -> Result<()> {
        self.is_inconsistent.swap(true, Ordering::Acquire);
        let result = replace();
        self.is_inconsistent.store(false, Ordering::Release);
        result
    }

    fn run_locked(
        &self,
        stream: &Stream,
        operation: impl FnOnce(&mut PrefillPlan) -> Result<()>,
    ) -> Result<()> {
        struct OwnerGuard<'a>(&'a AtomicUsize);
        impl Drop for OwnerGuard<'_> {
            fn drop(&mut self) {
                self.0.store(0, Ordering::Relaxed);
            }
        }
        let reject = |state: &str, expected: &str| Error::Argument {
            name: "plan",
            value: state.into(),
            expected: expected.into(),
        };

        let (OwnedLock { mutex, owner }, thread_id) = (self.lock.get(), get_thread_id());
        if owner.load(Ordering::Relaxed) == thread_id {
            return Err(reject(
                "running on this thread",
                "a signal handler or interrupt hook cannot use the plan that it interrupts",
            ));
        }
        let _mutex_guard = mutex.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_inconsistent.load(Ordering::Relaxed) {
            return Err(reject(
                "partly updated",
                "the process was forked during that update; create a new plan",
            ));
        }
        owner.store(thread_id, Ordering::Relaxed);
        let _owner_guard = OwnerGuard(owner);
        // SAFETY: this thread holds the lock of this process.
        let plan = unsafe { &mut *self.plan.get() };
        plan.set_stream(stream)?;
        operation(plan)
    }
}

impl Drop for SharedPlan {
    fn drop(&mut self) {
        if !*self.is_inconsistent.get_mut() {
            // SAFETY: the plan is valid, and is not used again.
            unsafe { ManuallyDrop::drop(self.plan.get_mut()) };
        }
    }
}

/// A non-zero number that no other live thread has.
fn get_thread_id() -> usize {
    thread_local! {
        static MARKER: u8 = const { 0 };
    }
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}
