//! The emulated GPU: loads modules, and validates and runs launches.

use crate::arch::Arch;
use crate::counts::LaunchReport;
use crate::dispatch::{self, Dispatch};
use crate::error::{Check, Result};
use crate::gpu::Gpu;
use crate::launch::LaunchConfig;
use crate::memory::Memory;
use crate::module::{Kernel, Module};

const MAX_WORKGROUP_SIZE: u64 = 1024;

/// An emulated GPU. It is thread-safe, and a launch runs on the calling thread.
pub struct Device {
    /// The GPU model.
    pub gpu: Gpu,
    /// The device memory.
    pub memory: Memory,
    /// Only `SrdExtent`, `Spill` and `Waterfall` have an effect here: after any other check fails,
    /// the kernel's result is undefined.
    pub disabled_checks: Vec<Check>,
}

impl Device {
    /// Creates a device with all checks enabled.
    pub fn new(gpu: Gpu) -> Self {
        Self {
            gpu,
            memory: Memory::default(),
            disabled_checks: Vec::new(),
        }
    }

    /// Loads `image`: an ELF code object, or a clang offload bundle with an entry for `gpu`.
    pub fn load_module(&self, image: &[u8]) -> Result<Module> {
        Module::load(&self.gpu, &self.memory, |offset, length| {
            image.get(offset..)?.get(..length)
        })
    }

    /// Runs `kernel` to completion. Returns a report if `config.collect_performance_counters` is set.
    pub fn launch(
        &self,
        kernel: &Kernel,
        config: &LaunchConfig,
        arguments: &[&[u8]],
    ) -> Result<Option<LaunchReport>> {
        self.validate_launch(kernel, config, arguments)?;
        let program = kernel.get_or_decode_program(self.gpu.arch)?;
        let dispatch = Dispatch {
            arch: self.gpu.arch,
            memory: &self.memory,
            checks_srd_extent: !self.disabled_checks.contains(&Check::SrdExtent),
            kernel,
            program,
            config,
        };
        let stats = dispatch.run(arguments)?;
        let has_scratch_or_waterfall = program.instructions.iter().zip(&stats.instructions).any(
            |(instruction, instruction_stats)| {
                instruction_stats.scratch_access_count > 0
                    || instruction.is_waterfall_back_edge && instruction_stats.execution_count > 0
            },
        );
        if !config.collect_performance_counters && !has_scratch_or_waterfall {
            return Ok(None);
        }
        let report = LaunchReport::new(self.gpu.arch, kernel, program, &stats);
        let main_loop = report.main_loop.clone().unwrap_or_default();
        for (check, count, description) in [
            (Check::Spill, main_loop.scratch, "scratch instructions"),
            (
                Check::Waterfall,
                main_loop.waterfall_iterations,
                "waterfall loop iterations",
            ),
        ] {
            if count > 0 && !self.disabled_checks.contains(&check) {
                let name = &kernel.metadata.name;
                return Err(check.to_error(format!(
                    "the main loop of {name} executed {count} {description}"
                )));
            }
        }
        Ok(config.collect_performance_counters.then_some(report))
    }

    /// Rejects the launches that `hipModuleLaunchKernel` rejects or that the GPU cannot schedule, and
    /// modes that are not emulated.
    pub(crate) fn validate_launch(
        &self,
        kernel: &Kernel,
        config: &LaunchConfig,
        arguments: &[&[u8]],
    ) -> Result {
        let LaunchConfig {
            grid,
            block,
            dynamic_lds_bytes,
            ..
        } = *config;
        let metadata = &kernel.metadata;
        let reject = |check: Check, reason: String| {
            Err(check.to_error(format!(
                "{} on a grid of {grid:?} x {block:?}: {reason}",
                metadata.name
            )))
        };
        let max_workgroup_size = metadata.max_workgroup_size.min(MAX_WORKGROUP_SIZE);
        let total_lds_bytes =
            u64::from(metadata.resources.lds_bytes) + u64::from(dynamic_lds_bytes);
        let expected_sizes: Vec<_> = kernel.argument_sizes().collect();
        let vgpr_count = metadata.resources.vgprs;
        let max_wave_count = dispatch::get_simd_count(kernel, self.gpu.arch)
            * self.gpu.get_max_waves_per_simd(vgpr_count);
        if grid.contains(&0) || block.contains(&0) {
            reject(Check::Launch, "a dimension is 0".into())
        } else if config.workgroup_size() > max_workgroup_size {
            reject(
                Check::Launch,
                format!("the workgroup size exceeds the maximum of {max_workgroup_size} threads"),
            )
        } else if (0..3).any(|axis| grid[axis].checked_mul(block[axis]).is_none()) {
            reject(Check::Launch, "a dimension has 2^32 threads or more".into())
        } else if self.gpu.arch == Arch::Gfx1201 && grid[1].max(grid[2]) > 1 << 16 {
            reject(
                Check::Launch,
                "grid y or z exceeds 65536, the range of 16-bit workgroup IDs".into(),
            )
        } else if total_lds_bytes > self.gpu.arch.max_lds_bytes().into() {
            reject(
                Check::Launch,
                format!(
                    "{total_lds_bytes} bytes of LDS exceed the maximum of {}",
                    self.gpu.arch.max_lds_bytes()
                ),
            )
        } else if config.workgroup_size() > u64::from(max_wave_count) * metadata.wave_size as u64 {
            reject(
                Check::Launch,
                format!(
                    "a workgroup of {} has registers for only {max_wave_count} waves of {vgpr_count} VGPRs",
                    self.gpu.name
                ),
            )
        } else if !arguments
            .iter()
            .map(|argument| argument.len())
            .eq(expected_sizes.iter().copied())
        {
            reject(
                Check::Launch,
                format!("expected arguments of {expected_sizes:?} bytes"),
            )
        } else if metadata.wave_size != self.gpu.arch.lane_count() {
            reject(
                Check::Unsupported,
                format!("wave size {} is not emulated", metadata.wave_size),
            )
        } else if !dispatch::has_default_float_mode(kernel) {
            reject(
                Check::Unsupported,
                "only round-to-nearest-even with denormals enabled is emulated".into(),
            )
        } else {
            Ok(())
        }
    }
}
