//! Devices, streams, memory and kernel launches, independent of any operation.
//!
//! Memory belongs to a [`Stream`]. Every use of it is enqueued on that stream, and it is freed only after
//! that work completes. So no guard has to outlive a kernel, and leaking a value cannot free memory in use.

mod allocator;
mod arch;
mod backend;
mod buffer;
mod discovery;
mod driver;
mod event;
mod gpu;
mod handle;
mod host;
mod kernel;
mod stream;
mod workspace;

pub use allocator::{Allocation, Allocator};
pub use arch::{Arch, get_arch_list};
pub use backend::Backend;
pub use buffer::Buffer;
pub(crate) use driver::TensorMapDescriptor;
pub use driver::{Grid, MemoryInfo};
pub use handle::Device;
pub(crate) use host::{allocate_zeroed_vec, try_reserve};
pub use kernel::{Aligned, Kernel, Module};
pub use stream::Stream;
pub(crate) use workspace::Workspace;
