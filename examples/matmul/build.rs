//! Builds the kernel's tile layouts for each architecture, checks them for bank conflicts, and
//! compiles the kernel.

use hiptile::build::{Targets, compile, write_header};
use hiptile::descriptor::{
    Access, AmdArch, Banks, Chain, CppHeader, Descriptor, DescriptorError, Distribution, Mma,
    Swizzle,
};

/// The length of a workgroup's tile in m, n and k. Each of its four waves computes a quarter of C.
const TILE_SIZE: i64 = 64;

fn generate_tile_layouts(arch: AmdArch) -> Result<CppHeader, DescriptorError> {
    // On targets whose MFMA has k = 8, two instructions share one 16-byte read.
    let mma = if arch.is_cdna() {
        Mma::MFMA_32X32X16
    } else {
        Mma::of(arch)[0]
    };
    let a = mma
        .a
        .repeat_to([TILE_SIZE / 2, TILE_SIZE])?
        .copy_to_waves(2)?
        .across_waves(0, 2)?;
    let b = mma
        .b
        .repeat_to([TILE_SIZE / 2, TILE_SIZE])?
        .across_waves(0, 2)?
        .copy_to_waves(2)?;
    let c = mma
        .c
        .repeat_to([TILE_SIZE / 2, TILE_SIZE / 2])?
        .across_waves(1, 2)?
        .across_waves(0, 2)?;
    let copy = Distribution::row_major([TILE_SIZE, TILE_SIZE], 4, arch.wave_size().into(), 8)?;

    let banks = Banks::of(arch);
    let swizzle = Swizzle {
        vector: 8,
        rows_per_phase: banks.count(Access::Read) / 32,
        phases: 8,
    };
    let lds = Chain::new(Descriptor::packed([TILE_SIZE, TILE_SIZE])?).swizzle(0, 1, swizzle)?;
    for (access, distribution) in [(Access::Write, copy), (Access::Read, a), (Access::Read, b)] {
        banks.check_conflict_free(access, &lds, &distribution, 2)?;
    }

    Ok(CppHeader::new(arch.name())
        .constant("side", mma.c.lengths()[0])
        .chain("Lds", &lds)
        .distribution("Copy", &copy)
        .distribution("A", &a)
        .distribution("B", &b)
        .distribution("C", &c))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut header = CppHeader::new("tiles").constant("tile", TILE_SIZE);
    for arch in AmdArch::ALL {
        header =
            header.nest(&generate_tile_layouts(arch).map_err(|error| format!("{arch}: {error}"))?);
    }
    write_header("tiles.hpp", &header)?;
    let targets = Targets::from_env_or(&AmdArch::ALL)?;
    Ok(compile(&["hip/matmul.hip"], &targets)?)
}
