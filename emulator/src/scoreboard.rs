//! Tracks a wave's pending memory operations, as the hardware's wait counters do.
//!
//! The emulator executes an operation when it is issued. Until a wait instruction retires it, an
//! access to its destination registers is an error, and a barrier does not order its LDS accesses.

use std::collections::VecDeque;
use std::ops::Range;

use crate::error::{Check, EmulatorError, Result};
use crate::lds::{Lds, LdsAccess, LdsAccessKind};
use crate::registers::RegisterSet;

/// The maximum value of a wait counter. The hardware stalls instead of exceeding it.
const MAX_WAIT_COUNT: usize = 63;

/// A class of memory operations. `Vmem` and `Lds` operations complete in order, `Smem` operations
/// in any order.
#[derive(Clone, Copy, PartialEq)]
pub enum WaitQueue {
    Vmem,
    Lds,
    Smem,
}

/// A memory operation that was issued and is not yet retired.
#[derive(Default)]
pub struct PendingOperation {
    pub destinations: RegisterSet,
    pub lds_accesses: Vec<LdsAccess>,
    /// The value of `Scoreboard::matrix_instruction_count` at issue.
    issue_time: u64,
}

impl PendingOperation {
    /// Creates a load into `registers`, which are [`RegisterSet`] indices.
    pub fn new_load(registers: Range<usize>) -> Self {
        let mut operation = Self::default();
        operation.destinations.insert(registers);
        operation
    }
}

/// The pending memory operations of one wave.
#[derive(Default)]
pub struct Scoreboard {
    /// The matrix instructions executed so far: the unit of load-to-wait distances.
    pub matrix_instruction_count: u64,
    queues: [VecDeque<PendingOperation>; 3],
    pending_destinations: [RegisterSet; 3],
    all_pending_destinations: RegisterSet,
    /// The LDS accesses that the next barrier does not order. `None` until the wave signals it.
    accesses_pending_at_barrier: Option<Vec<LdsAccess>>,
}

impl Scoreboard {
    /// Fails if any of `registers` is the destination of a pending load.
    #[inline(always)]
    pub fn check_no_pending_load(&self, registers: &RegisterSet) -> Result {
        match self.all_pending_destinations.intersects(registers) {
            true => Err(describe_missing_wait(
                &self.all_pending_destinations,
                registers,
            )),
            false => Ok(()),
        }
    }

    pub fn issue(
        &mut self,
        queue: WaitQueue,
        mut operation: PendingOperation,
        wave_index: usize,
        lds: &mut Lds,
    ) -> Result {
        for (other_queue, pending_destinations) in self.pending_destinations.iter().enumerate() {
            let completes_in_order = other_queue == queue as usize && queue != WaitQueue::Smem;
            if !completes_in_order && pending_destinations.intersects(&operation.destinations) {
                return Err(describe_missing_wait(
                    pending_destinations,
                    &operation.destinations,
                ));
            }
        }
        if let Some(accesses_pending_at_barrier) = &mut self.accesses_pending_at_barrier {
            accesses_pending_at_barrier.extend_from_slice(&operation.lds_accesses);
        }
        self.pending_destinations[queue as usize] =
            self.pending_destinations[queue as usize].union(&operation.destinations);
        self.all_pending_destinations =
            self.all_pending_destinations.union(&operation.destinations);
        operation.issue_time = self.matrix_instruction_count;
        self.queues[queue as usize].push_back(operation);
        if queue != WaitQueue::Smem {
            self.retire_until(queue, MAX_WAIT_COUNT, wave_index, lds);
        }
        Ok(())
    }

    /// For each vector load that a wait for `max_pending` would retire, yields the number of matrix
    /// instructions executed since its issue.
    pub fn load_to_wait_distances(&self, max_pending: usize) -> impl Iterator<Item = u64> {
        let retired = self.queues[WaitQueue::Vmem as usize]
            .iter()
            .rev()
            .skip(max_pending);
        let vector_loads =
            retired.filter(|operation| operation.destinations.iter().next().is_some());
        vector_loads.map(|load| self.matrix_instruction_count - load.issue_time)
    }

    /// Retires the oldest operations of `queue` until at most `max_pending` remain.
    pub fn retire_until(
        &mut self,
        queue: WaitQueue,
        max_pending: usize,
        wave_index: usize,
        lds: &mut Lds,
    ) {
        let operations = &mut self.queues[queue as usize];
        if operations.len() <= max_pending || queue == WaitQueue::Smem && max_pending > 0 {
            return;
        }
        let retired = operations.drain(..operations.len() - max_pending);
        for access in retired.flat_map(|operation| operation.lds_accesses) {
            if access.kind == LdsAccessKind::AsyncWrite {
                let kind = LdsAccessKind::Write;
                lds.record_access(wave_index, &LdsAccess { kind, ..access });
            }
        }
        let empty = RegisterSet::default();
        self.pending_destinations[queue as usize] = operations
            .iter()
            .fold(empty, |set, operation| set.union(&operation.destinations));
        self.all_pending_destinations = self
            .pending_destinations
            .iter()
            .fold(empty, RegisterSet::union);
    }

    /// Records the wave's arrival at a barrier.
    pub fn signal_barrier(&mut self) {
        let pending_accesses = self
            .queues
            .iter()
            .flatten()
            .flat_map(|operation| &operation.lds_accesses);
        self.accesses_pending_at_barrier = Some(pending_accesses.cloned().collect());
    }

    pub fn has_signalled_barrier(&self) -> bool {
        self.accesses_pending_at_barrier.is_some()
    }

    /// Tags `accesses_pending_at_barrier` in `lds` again after a barrier, so that they still conflict with
    /// other waves' accesses.
    pub fn complete_barrier(&mut self, wave_index: usize, lds: &mut Lds) {
        for access in self.accesses_pending_at_barrier.take().iter().flatten() {
            lds.record_access(wave_index, access);
        }
    }
}

#[cold]
fn describe_missing_wait(
    pending_destinations: &RegisterSet,
    used: &RegisterSet,
) -> Box<EmulatorError> {
    let register = used
        .iter()
        .find(|&used| pending_destinations.iter().any(|other| other == used));
    let name = RegisterSet::format_name(register.expect("the sets intersect"));
    Check::Wait.to_error(format!(
        "{name} is used before the wait for the load into it"
    ))
}
