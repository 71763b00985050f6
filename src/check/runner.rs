//! A named check and its outcome.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::DeviceClass;
use crate::device::Stream;
use crate::{Error, Result};

/// The result of a check.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    /// Passed; the message has the measured error.
    Passed(String),
    /// Failed; the message has the wrong value and its location.
    Failed(String),
    /// Did not run; the message has the reason.
    Skipped(String),
}

type CheckFn = dyn Fn(&Stream) -> Result<Outcome>;

/// A named test that must pass on every device.
pub struct Check {
    name: String,
    body: Box<CheckFn>,
}

impl Check {
    /// A check that runs `body`.
    pub fn new(
        name: impl Into<String>,
        body: impl Fn(&Stream) -> Result<Outcome> + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            body: Box::new(body),
        }
    }

    /// A check that is skipped except on a physical GPU, because it writes 8.6 GB or more.
    pub(super) fn new_gpu_only(
        name: &str,
        device_class: DeviceClass,
        body: impl Fn(&Stream) -> Result<Outcome> + 'static,
    ) -> Self {
        Self::new(name, move |stream| match device_class {
            DeviceClass::Gpu => body(stream),
            _ => Ok(Outcome::Skipped(
                "requires a physical GPU: it writes 8.6 GB or more".into(),
            )),
        })
    }

    /// Runs `body` for `seed_count` seeds from `first_seed`, and stops at the first that does not pass.
    pub(super) fn from_seeds(
        name: &str,
        first_seed: u64,
        seed_count: u64,
        body: impl Fn(&Stream, u64) -> Result<Outcome> + 'static,
    ) -> Self {
        Self::new(name, move |stream| {
            for index in 0..seed_count {
                match body(stream, first_seed.wrapping_add(index))? {
                    Outcome::Passed(_) => {}
                    outcome => return Ok(outcome),
                }
            }
            Ok(Outcome::Passed(format!("{seed_count} cases")))
        })
    }

    /// `group/name`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs the check. `Error::OutOfMemory` skips it; any other error, or a panic, fails it.
    pub fn run(&self, stream: &Stream) -> Outcome {
        match panic::catch_unwind(AssertUnwindSafe(|| (self.body)(stream))) {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(error @ Error::OutOfMemory { .. })) => Outcome::Skipped(error.to_string()),
            Ok(Err(error)) => Outcome::Failed(error.to_string()),
            Err(_) => Outcome::Failed("the check panicked".into()),
        }
    }
}

impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Serializes the checks that use a device's error record, of which there is one per device.
pub fn lock_error_record() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}
