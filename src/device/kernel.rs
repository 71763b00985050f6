//! Compiled modules, their kernels, and launches.

use std::ffi::{CStr, CString};

use bytemuck::Pod;

use super::driver::{Driver, Handle, Symbol};
use super::{Backend, Device, Grid, Stream};
use crate::{Error, Result};

/// Embeds the [`Module`](crate::device::Module) that a build script compiled under this name with
/// [`build::compile`](crate::build::compile).
#[macro_export]
macro_rules! include_module {
    ($name:literal) => {{
        static ROCM: &$crate::device::Aligned<[u8]> = &$crate::device::Aligned(*include_bytes!(
            concat!(env!("OUT_DIR"), "/", $name, ".rocm")
        ));
        static CUDA: &$crate::device::Aligned<[u8]> = &$crate::device::Aligned(*include_bytes!(
            concat!(env!("OUT_DIR"), "/", $name, ".cuda")
        ));
        // SAFETY: the build script's compilers wrote both images.
        unsafe { $crate::device::Module::from_images(&ROCM.0, &CUDA.0) }
    }};
}

/// Aligns an embedded image, so that a driver can read its ELF headers without a copy.
#[doc(hidden)]
#[repr(C, align(64))]
pub struct Aligned<T: ?Sized>(pub T);

/// One HIP source, compiled for both vendors. Each GPU loads it on first use.
pub struct Module {
    rocm: &'static [u8],
    cuda: &'static [u8],
}

/// A kernel that is loaded on a GPU.
#[derive(Debug, Clone, Copy)]
pub struct Kernel {
    device: Device,
    function: Handle,
}

impl Module {
    /// A module from a clang offload bundle and a cubin. An image that was not built is empty.
    ///
    /// # Safety
    /// Each image must be empty or a compiler's complete output, because drivers do not validate its headers.
    pub const unsafe fn from_images(rocm: &'static [u8], cuda: &'static [u8]) -> Self {
        Self { rocm, cuda }
    }

    /// The machine code for a back end; empty if it was not built.
    pub fn image(&self, backend: Backend) -> &'static [u8] {
        match backend {
            Backend::Cpu => &[],
            Backend::Rocm => self.rocm,
            Backend::Cuda => self.cuda,
        }
    }

    /// Looks up the `extern "C"` kernel `name`.
    pub fn kernel(&self, device: Device, name: &str) -> Result<Kernel> {
        let resolve = |driver: &dyn Driver, module, name: &CStr| {
            // SAFETY: `get_symbol` passes a module that `driver` has loaded.
            unsafe { driver.get_function(module, name) }.map(Symbol::Kernel)
        };
        match self.get_symbol(device, name, resolve)? {
            Symbol::Kernel(function) => Ok(Kernel { device, function }),
            Symbol::Constant(_) => Err(make_symbol_error(name, "it is not a kernel")),
        }
    }

    /// Reads the `extern "C"` constant `name`, such as a launch configuration that depends on the target.
    pub fn constant<T: Pod>(&self, device: Device, name: &str) -> Result<T> {
        let read_constant = |driver: &dyn Driver, module, name: &CStr| {
            // SAFETY: `get_symbol` passes a module that `driver` has loaded.
            unsafe { driver.read_global(module, name) }.map(Symbol::Constant)
        };
        match self.get_symbol(device, name, read_constant)? {
            Symbol::Constant(bytes) if bytes.len() == size_of::<T>() => {
                Ok(bytemuck::pod_read_unaligned(&bytes))
            }
            _ => Err(make_symbol_error(
                name,
                &format!("it is not a constant of {} bytes", size_of::<T>()),
            )),
        }
    }

    fn get_symbol(
        &self,
        device: Device,
        name: &str,
        resolve: impl FnOnce(&dyn Driver, Handle, &CStr) -> Result<Symbol>,
    ) -> Result<Symbol> {
        let gpu = device
            .gpu
            .ok_or_else(|| make_symbol_error(name, "the CPU cannot load a module"))?;
        let name =
            CString::new(name).map_err(|_| make_symbol_error(name, "it contains a NUL byte"))?;
        let image = self.image(gpu.backend);
        if image.is_empty() {
            return Err(gpu
                .backend
                .make_no_device_error("the module was not compiled for this back end"));
        }
        // SAFETY: the caller of `from_images` guarantees that `image` is a compiler's output.
        unsafe {
            gpu.module_cache
                .get_symbol(&*gpu.driver, image, name, resolve)
        }
    }
}

fn make_symbol_error(name: &str, expected: &str) -> Error {
    Error::Argument {
        name: "name",
        value: format!("{name:?}"),
        expected: expected.into(),
    }
}

impl Stream {
    /// Enqueues `kernel`, whose only parameter is `argument`. An empty grid launches nothing.
    ///
    /// # Safety
    /// `A` must have the layout of the kernel's parameter. With this grid and argument, the kernel
    /// must read only views of this stream, and write only writable ones.
    pub unsafe fn launch<A: Copy>(&self, kernel: Kernel, grid: Grid, argument: &A) -> Result<()> {
        let (found, expected) = (kernel.device, self.device());
        let Some(queue) = self.queue.as_ref().filter(|_| found == expected) else {
            return Err(Error::WrongDevice {
                name: "kernel",
                found,
                expected,
            });
        };
        let limit = Grid::max_block_count(grid.threads_per_block);
        Error::check_limit(
            "the number of workgroups",
            grid.block_count.into(),
            limit.into(),
        )?;
        if grid.block_count == 0 {
            return Ok(());
        }
        let argument = std::ptr::from_ref(argument).cast();
        // SAFETY: the stream and the kernel belong to this driver. The caller guarantees the layout of
        // `argument` and the validity of the kernel's accesses.
        unsafe {
            queue
                .gpu
                .driver
                .launch(queue.handle, kernel.function, grid, argument)
        }
    }
}
