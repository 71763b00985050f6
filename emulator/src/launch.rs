//! The configuration of a kernel launch.

/// The grid, workgroup size and options of a launch.
#[derive(Clone, Copy, Debug)]
pub struct LaunchConfig {
    /// Workgroups in each dimension.
    pub grid: [u32; 3],
    /// Threads of a workgroup in each dimension.
    pub block: [u32; 3],
    /// LDS in addition to the kernel's static allocation.
    pub dynamic_lds_bytes: u32,
    /// Whether to return a [`LaunchReport`](crate::LaunchReport). Counting bank conflicts slows the
    /// launch.
    pub collect_performance_counters: bool,
}

impl LaunchConfig {
    /// Creates a one-dimensional configuration that collects no counts.
    pub fn new(workgroup_count: u32, workgroup_size: u32) -> Self {
        Self {
            grid: [workgroup_count, 1, 1],
            block: [workgroup_size, 1, 1],
            dynamic_lds_bytes: 0,
            collect_performance_counters: false,
        }
    }

    pub(crate) fn workgroup_size(&self) -> u64 {
        self.block
            .iter()
            .fold(1, |product, &extent| product.saturating_mul(extent.into()))
    }
}
