//! The supported AMD architectures.

use std::{error::Error, fmt, str::FromStr};

/// An AMD GPU architecture. Parsing rejects all others, because their SRD formats differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AmdArch {
    /// CDNA 2: MI200.
    Gfx90a,
    /// CDNA 3: MI300.
    Gfx942,
    /// CDNA 4: MI350.
    Gfx950,
    /// RDNA 3: Radeon RX 7900.
    Gfx1100,
    /// RDNA 4: Radeon RX 9070.
    Gfx1201,
    /// Any RDNA 3 or 3.5 GPU: Radeon RX 7000, Strix Halo.
    Gfx11Generic,
    /// Any RDNA 4 GPU: Radeon RX 9000.
    Gfx12Generic,
}

impl AmdArch {
    /// Every supported architecture.
    pub const ALL: [Self; 7] = [
        Self::Gfx90a,
        Self::Gfx942,
        Self::Gfx950,
        Self::Gfx1100,
        Self::Gfx1201,
        Self::Gfx11Generic,
        Self::Gfx12Generic,
    ];

    /// The value of clang's `--offload-arch`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Gfx90a => "gfx90a",
            Self::Gfx942 => "gfx942",
            Self::Gfx950 => "gfx950",
            Self::Gfx1100 => "gfx1100",
            Self::Gfx1201 => "gfx1201",
            Self::Gfx11Generic => "gfx11-generic",
            Self::Gfx12Generic => "gfx12-generic",
        }
    }

    /// Whether the target is a family of GPUs. HIP 6.4 and later load its code on a GPU of that
    /// family that has no code object of its own.
    pub const fn is_generic(self) -> bool {
        matches!(self, Self::Gfx11Generic | Self::Gfx12Generic)
    }

    /// Whether the architecture is CDNA (MFMA) rather than RDNA (WMMA).
    pub const fn is_cdna(self) -> bool {
        matches!(self, Self::Gfx90a | Self::Gfx942 | Self::Gfx950)
    }

    /// The number of lanes per wave in a HIP kernel.
    pub const fn wave_size(self) -> u32 {
        if self.is_cdna() { 64 } else { 32 }
    }

    /// The fourth word of a raw SRD.
    pub const fn srd_config(self) -> u32 {
        if self.is_cdna() {
            0x0002_0000
        } else {
            0x3100_4000
        }
    }
}

impl fmt::Display for AmdArch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for AmdArch {
    type Err = UnknownArch;

    /// Parses an architecture name, or a target id such as `gfx942:sramecc+:xnack-`.
    fn from_str(text: &str) -> Result<Self, UnknownArch> {
        let name = text.split_once(':').map_or(text, |(name, _)| name).trim();
        Self::ALL
            .into_iter()
            .find(|arch| arch.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| UnknownArch(text.to_owned()))
    }
}

/// The error for a name that is not in [`AmdArch::ALL`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownArch(String);

impl fmt::Display for UnknownArch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let supported = AmdArch::ALL.map(AmdArch::name).join(", ");
        write!(
            f,
            "{:?} is not a supported AMD architecture ({supported})",
            self.0
        )
    }
}

impl Error for UnknownArch {}
