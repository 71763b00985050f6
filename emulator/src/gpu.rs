//! The GPU models that can be emulated.

use std::str::FromStr;

use crate::arch::Arch;

/// A GPU model: its instruction set, the code objects that it loads, and its register file.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    /// The LLVM processor name, such as `gfx1151`.
    pub name: &'static str,
    /// What `hipDeviceGetName` returns after the word `emulated`.
    pub(crate) product_name: &'static str,
    /// The instruction set.
    pub arch: Arch,
    /// The code object targets that it loads, in order of preference: its own and then the generic
    /// one, as in `FatBinaryInfo::ExtractFatBinaryUsingCOMGR` (hip_fatbin.cpp).
    pub targets: &'static [&'static str],
    vgprs_per_simd: u32,
    /// A wave's VGPR count is rounded up to a multiple of this.
    vgpr_granule: u32,
}

impl Gpu {
    /// The GPUs that run kernels. The register files are those of LLVM's `getTotalNumVGPRs` and
    /// `getVGPRAllocGranule`.
    pub const ALL: [Self; 8] = [
        Self::new(Arch::Gfx90a, &["gfx90a"], 512, 8),
        Self::new(Arch::Gfx942, &["gfx942"], 512, 8),
        Self::new(Arch::Gfx950, &["gfx950"], 512, 8),
        Self::new(Arch::Gfx1100, &["gfx1100", "gfx11-generic"], 1536, 24),
        Self::new(Arch::Gfx1100, &["gfx1102", "gfx11-generic"], 1024, 16),
        Self::new(Arch::Gfx1100, &["gfx1151", "gfx11-generic"], 1536, 24),
        Self::new(Arch::Gfx1201, &["gfx1200", "gfx12-generic"], 1536, 24),
        Self::new(Arch::Gfx1201, &["gfx1201", "gfx12-generic"], 1536, 24),
    ];

    /// An RDNA 2 GPU. It loads no code object, so `arch` determines only its wave size. As on real
    /// hardware, its product name does not contain its processor name.
    const UNSUPPORTED: Self = Self {
        product_name: "Radeon RX 6800",
        targets: &[],
        ..Self::new(Arch::Gfx1100, &["gfx1030"], 1024, 16)
    };

    const fn new(
        arch: Arch,
        targets: &'static [&'static str],
        vgprs_per_simd: u32,
        vgpr_granule: u32,
    ) -> Self {
        Self {
            name: targets[0],
            product_name: targets[0],
            arch,
            targets,
            vgprs_per_simd,
            vgpr_granule,
        }
    }

    /// The number of waves of `vgpr_count` VGPRs that fit in one SIMD's register file.
    pub(crate) fn get_max_waves_per_simd(&self, vgpr_count: u32) -> u32 {
        self.vgprs_per_simd / vgpr_count.max(1).next_multiple_of(self.vgpr_granule)
    }
}

impl FromStr for Gpu {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let gpus = || Self::ALL.into_iter().chain([Self::UNSUPPORTED]);
        gpus().find(|gpu| gpu.name == name).ok_or_else(|| {
            let names: Vec<_> = gpus().map(|gpu| gpu.name).collect();
            format!("expected one of {}, found {name:?}", names.join(", "))
        })
    }
}
