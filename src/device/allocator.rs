//! Workspace memory from a caller's allocator.

use crate::Result;

/// A stream-ordered GPU allocator, such as a framework's. See
/// [`Stream::from_raw_with_allocator`](super::Stream::from_raw_with_allocator).
///
/// # Safety
/// An [`Allocation`] must be aligned to 256 bytes. It must be exclusive to the work that is enqueued on
/// the stream between `allocate` and the drop of its `owner`, until that work completes. A graph must not
/// be launched after it has dropped the `resources` of `attach_to_graph`.
pub unsafe trait Allocator: Send + Sync {
    /// Allocates for the stream of the current call, on the GPU with `device_index`. Returns `None` if
    /// that GPU is out of memory. It runs on the calling thread.
    fn allocate(&self, device_index: usize, bytes: usize) -> Result<Option<Allocation>>;

    /// Whether memory that is allocated and freed during a capture stays reserved for the graph's replays.
    /// If not, `allocate` is never called during a capture.
    fn supports_capture(&self) -> bool;

    /// Keeps `resources` until the graph that the current call's stream is capturing is destroyed. Returns
    /// `false` if the allocator does not manage that graph. `allocate` is then not called for it, and the
    /// graph gets a user object instead, which adds over a microsecond to each launch on NVIDIA.
    fn attach_to_graph(&self, device_index: usize, resources: Box<dyn Send>) -> Result<bool>;
}

/// Memory from an [`Allocator`].
pub struct Allocation {
    /// The device address of the first byte.
    pub address: u64,
    /// Frees the memory when it is dropped, which may happen on any thread.
    pub owner: Box<dyn Send>,
}
