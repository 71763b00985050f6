//! Launch configurations.

/// The configuration of a one-dimensional launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    /// The number of workgroups.
    pub block_count: u32,
    /// The workgroup size.
    pub threads_per_block: u32,
    /// Dynamic shared memory (LDS) per workgroup.
    pub shared_bytes: u32,
    /// Whether the kernel may start before the stream's previous kernel completes. It must then call
    /// `hiptile::wait_for_previous_kernel()` before it accesses memory. AMD GPUs ignore this.
    pub programmatic_dependent_launch: bool,
}

impl Grid {
    /// A launch with no dynamic shared memory.
    pub const fn new(block_count: u32, threads_per_block: u32) -> Self {
        Self {
            block_count,
            threads_per_block,
            shared_bytes: 0,
            programmatic_dependent_launch: false,
        }
    }

    /// The largest `block_count` that both vendors accept: HIP counts a grid's threads in 32 bits.
    pub const fn max_block_count(threads_per_block: u32) -> u32 {
        u32::MAX
            / if threads_per_block < 2 {
                2
            } else {
                threads_per_block
            }
    }
}
