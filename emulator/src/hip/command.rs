//! Deferred execution: commands form a dependency graph, and run when the host waits for them.

use std::collections::{BinaryHeap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::counts::{CountsBuffer, get_counts_buffer};
use super::error::{HipError, HipResult, hipErrorNotReady};
use crate::Device;

/// A kernel launch, a copy or a memset, with its arguments.
pub type Operation = Arc<dyn Fn(&Device, Option<CountsBuffer>) -> HipResult + Send + Sync>;
/// A stream's first error that no call has returned yet. While it is set, operations are skipped.
pub type StreamError = Arc<Mutex<Option<HipError>>>;

/// An operation in a stream, or a marker if it has no operation.
pub struct Command {
    /// Increases in submission order.
    id: u64,
    /// The operation and the dependencies. Both are dropped when the command runs.
    work: Mutex<(Option<Operation>, Vec<Arc<Command>>)>,
    counts_buffer: Option<CountsBuffer>,
    stream_error: StreamError,
    completion_time: OnceLock<Instant>,
    was_queried: AtomicBool,
}

impl Command {
    pub fn new(
        operation: Option<Operation>,
        dependencies: Vec<Arc<Self>>,
        stream_error: StreamError,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            work: Mutex::new((operation, dependencies)),
            counts_buffer: get_counts_buffer(),
            stream_error,
            completion_time: OnceLock::new(),
            was_queried: AtomicBool::new(false),
        })
    }

    pub fn get_completion_time(&self) -> Option<Instant> {
        self.completion_time.get().copied()
    }

    /// Runs the command after its dependencies, and takes its stream's error.
    pub fn wait(self: &Arc<Self>, device: &Device) -> HipResult {
        run_commands(device, vec![self.clone()]);
        self.stream_error.lock().unwrap().take().map_or(Ok(()), Err)
    }

    /// The first query of a pending command returns `hipErrorNotReady`. The second one runs the
    /// command, so that a polling loop terminates.
    pub fn query(self: &Arc<Self>, device: &Device) -> HipResult {
        if self.is_pending() && !self.was_queried.swap(true, Ordering::Relaxed) {
            return Err(hipErrorNotReady);
        }
        self.wait(device)
    }

    fn is_pending(&self) -> bool {
        self.completion_time.get().is_none()
    }

    fn get_pending_dependencies(&self) -> Vec<Arc<Self>> {
        let mut dependencies = self.work.lock().unwrap().1.clone();
        dependencies.retain(|dependency| dependency.is_pending());
        dependencies
    }

    /// The dependencies must be complete. Blocks if another thread is running the command.
    fn run(&self, device: &Device) {
        self.completion_time.get_or_init(|| {
            let (operation, _) = std::mem::take(&mut *self.work.lock().unwrap());
            let has_failed = self.stream_error.lock().unwrap().is_some();
            if let Some(operation) = operation.filter(|_| !has_failed)
                && let Err(error) = operation(device, self.counts_buffer)
            {
                self.stream_error.lock().unwrap().get_or_insert(error);
            }
            Instant::now()
        });
    }
}

/// Runs `commands` and their transitive dependencies on the calling thread, and no other command.
///
/// Of the commands whose dependencies are complete, the last one submitted runs first. Two commands
/// without a dependency between them therefore tend to run in the opposite of program order.
pub fn run_commands(device: &Device, mut commands: Vec<Arc<Command>>) {
    // By id: a command with the count of its pending dependencies, and the ids of its dependents.
    let (mut pending, mut dependents) = (HashMap::new(), HashMap::<u64, Vec<u64>>::new());
    let mut ready_ids = BinaryHeap::new();
    while let Some(command) = commands.pop() {
        if pending.contains_key(&command.id) {
            continue;
        }
        let dependencies = command.get_pending_dependencies();
        for dependency in &dependencies {
            dependents
                .entry(dependency.id)
                .or_default()
                .push(command.id);
        }
        ready_ids.extend(dependencies.is_empty().then_some(command.id));
        pending.insert(command.id, (command, dependencies.len()));
        commands.extend(dependencies);
    }
    while let Some(id) = ready_ids.pop() {
        pending[&id].0.run(device);
        for dependent_id in dependents.remove(&id).unwrap_or_default() {
            let (_, dependency_count) = pending.get_mut(&dependent_id).expect("it was visited");
            *dependency_count -= 1;
            ready_ids.extend((*dependency_count == 0).then_some(dependent_id));
        }
    }
}
