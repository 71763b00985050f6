//! The instruction set that a device's kernels are compiled for.

use std::fmt;

use crate::descriptor::AmdArch;

/// The compilation target of the code that a device runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    /// The host CPU.
    Cpu,
    /// The target of the code object that the HIP runtime selects from a bundle.
    Amd(AmdArch),
    /// NVIDIA Hopper.
    Sm90a,
}

impl Arch {
    /// `cpu`, or the compiler's name for a GPU target.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Amd(arch) => arch.name(),
            Self::Sm90a => "sm_90a",
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The names of the GPU targets whose kernels this build contains, such as `gfx942` and `sm_90a`.
pub fn get_arch_list() -> Vec<&'static str> {
    env!("HIPTILE_BUILT_ARCHS").split_terminator(", ").collect()
}
