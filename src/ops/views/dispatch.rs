//! Dispatches a plan to the back end of its stream.

use super::plan::{ElementwisePlan, ReducePlan, ScanPlan};
use super::{cpu, gpu};
use crate::{Result, Stream};

pub(super) enum Plan<'a> {
    Elementwise(&'a ElementwisePlan),
    Reduce(&'a ReducePlan),
    Scan(&'a ScanPlan),
}

/// # Safety
/// The views in `plan` must belong to `stream`. `out` must be writable, and each input must be either the
/// same view as `out` or disjoint from it.
pub(super) unsafe fn dispatch_plan(stream: &Stream, plan: Plan<'_>) -> Result<()> {
    // SAFETY: each back end's precondition is this function's, and the match selects the device of `stream`.
    unsafe {
        match (plan, stream.device().is_cpu()) {
            (Plan::Elementwise(plan), true) => cpu::run_elementwise(plan),
            (Plan::Reduce(plan), true) => cpu::run_reduction(plan),
            (Plan::Scan(plan), true) => cpu::run_scan(plan),
            (Plan::Elementwise(plan), false) => gpu::launch_elementwise(stream, plan),
            (Plan::Reduce(plan), false) => gpu::launch_reduction(stream, plan),
            (Plan::Scan(plan), false) => gpu::launch_scan(stream, plan),
        }
    }
}
