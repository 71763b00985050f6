//! The state of an open GPU.

use super::driver::{Driver, Grid, Handle, ModuleCache};
use super::workspace::{BlockCache, GraphRegistry};
use super::{Arch, Backend};
use crate::Result;

/// An open GPU. It stays open, with its modules, until the process ends.
pub(super) struct Gpu {
    pub backend: Backend,
    pub index: usize,
    pub name: String,
    pub arch: Arch,
    pub compute_unit_count: u32,
    pub driver: Box<dyn Driver>,
    pub module_cache: ModuleCache,
    pub block_cache: BlockCache,
    pub graphs: GraphRegistry,
    /// An empty kernel, on the back end that needs [`fence_upload`](Self::fence_upload).
    fence_kernel: Option<Handle>,
}

impl Gpu {
    /// Fails if the runtime finds no code for the GPU in `probe_image`.
    ///
    /// # Safety
    /// `probe_image` must be `hip/probe.hip`, compiled for `backend`.
    pub unsafe fn open(
        backend: Backend,
        index: usize,
        driver: Box<dyn Driver>,
        probe_image: &'static [u8],
    ) -> Result<Self> {
        let name = driver.get_name()?;
        // SAFETY: the caller guarantees that `probe_image` is a compiler's output for `backend`.
        let probe = unsafe { driver.load_module(probe_image) }.map_err(|error| {
            let target = driver.describe_target();
            let target = target.as_deref().unwrap_or("unknown architecture");
            let built_targets = env!("HIPTILE_BUILT_ARCHS");
            backend.make_no_device_error(format!(
                "{name} ({target}) cannot run kernels built for {built_targets}: {error}"
            ))
        })?;
        // SAFETY: `probe` is loaded.
        let get_empty_kernel = || unsafe { driver.get_function(probe, c"hiptile_probe") };
        let fence_kernel = (backend == Backend::Rocm)
            .then(get_empty_kernel)
            .transpose()?;
        Ok(Self {
            backend,
            index,
            name,
            // SAFETY: `probe` is loaded.
            arch: unsafe { driver.get_arch(probe)? },
            compute_unit_count: driver.get_compute_unit_count()?,
            driver,
            module_cache: ModuleCache::default(),
            block_cache: BlockCache::default(),
            graphs: GraphRegistry::default(),
            fence_kernel,
        })
    }

    /// Makes the host-to-device copies on `stream` visible to a graph that is launched after them.
    ///
    /// HIP leaves the cache invalidation after such a copy to the stream's next dispatch
    /// (`VirtualGPU::addSystemScope`). When that is a graph's, it is reported to read stale data
    /// (ROCm/hip#3902, #3887), so this dispatches an empty kernel first.
    ///
    /// # Safety
    /// `stream` must be a live stream of this GPU.
    pub unsafe fn fence_upload(&self, stream: Handle) -> Result<()> {
        self.fence_kernel.map_or(Ok(()), |kernel| {
            // SAFETY: the kernel has no parameter, and the caller guarantees that `stream` is alive.
            unsafe {
                self.driver
                    .launch(stream, kernel, Grid::new(1, 1), std::ptr::null())
            }
        })
    }
}
