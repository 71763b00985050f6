//! GPU events, and timing with them.

use std::time::{Duration, Instant};

use super::driver::{Driver, Handle};
use super::stream::{Queue, Stream};
use crate::Result;

/// Completes when the work that preceded its last `record` does. A new event is complete.
pub(super) struct Event {
    driver: &'static dyn Driver,
    handle: Handle,
}

impl Event {
    /// An event without `enable_timing` is cheaper to record.
    pub fn new(driver: &'static dyn Driver, enable_timing: bool) -> Result<Self> {
        let handle = driver.create_event(enable_timing)?;
        Ok(Self { driver, handle })
    }

    pub fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        unsafe { self.driver.record_event(queue.handle, self.handle) }
    }

    /// Makes later work on `queue` wait for the recorded work.
    pub fn enqueue_wait(&self, queue: &Queue) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        unsafe { self.driver.wait_event(queue.handle, self.handle) }
    }

    /// Waits for the recorded work.
    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.driver.synchronize_event(self.handle) }
    }

    /// As `synchronize`, for an event whose stream may have been destroyed or may have begun a capture
    /// since `record`.
    pub fn synchronize_detached(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.driver.synchronize_detached_event(self.handle) }
    }

    /// Frees `address` after the recorded work, with the guarantees of `synchronize_detached`.
    ///
    /// # Safety
    /// `address` must be an allocation of this event's driver, which no other work uses.
    pub unsafe fn free_after(&self, address: u64) -> Result<()> {
        // SAFETY: the event is alive, and the caller guarantees that it follows all uses of `address`.
        unsafe { self.driver.free_after_event(self.handle, address) }
    }

    /// Synchronizes `self`. Both events must have timing enabled.
    fn measure_milliseconds_since(&self, start: &Self) -> Result<f32> {
        self.synchronize()?;
        // SAFETY: both events are alive, and `self`, the later one, is complete.
        unsafe {
            self.driver
                .get_elapsed_milliseconds(start.handle, self.handle)
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, which is not used again.
        let _ = unsafe { self.driver.destroy_event(self.handle) };
    }
}

impl Stream {
    /// Measures the execution time of what `work` enqueues, with GPU events or the host's clock.
    pub fn measure_time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let Some(queue) = &self.queue else {
            let start = Instant::now();
            return work().map(|()| start.elapsed());
        };
        let driver = &*queue.gpu.driver;
        let (start, end) = (Event::new(driver, true)?, Event::new(driver, true)?);
        start
            .record(queue)
            .and_then(|()| work())
            .and_then(|()| end.record(queue))?;
        let milliseconds = end.measure_milliseconds_since(&start)?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}
