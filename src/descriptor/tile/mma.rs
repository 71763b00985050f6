//! The lane layouts of matrix instructions on 16-bit operands with an f32 result.

use super::super::{AmdArch, DescriptorError, must};
use super::{Digit, Distribution};

const ROW: usize = 0;
const COLUMN: usize = 1;

/// The operand layouts of `C[m, n] += A[m, k] * B[n, k]`. B is indexed as `[n, k]` (K-major).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mma {
    /// The name in generated headers.
    pub name: &'static str,
    /// The A operand, `[m, k]`.
    pub a: Distribution<2>,
    /// The B operand, `[n, k]`.
    pub b: Distribution<2>,
    /// The accumulator, `[m, n]`.
    pub c: Distribution<2>,
}

impl Mma {
    /// `v_mfma_f32_32x32x8`, on all CDNA targets.
    pub const MFMA_32X32X8: Self = Self::new_square("Mfma32x32x8", 64, 32, 8, 4);
    /// `v_mfma_f32_16x16x16`, on all CDNA targets.
    pub const MFMA_16X16X16: Self = Self::new_square("Mfma16x16x16", 64, 16, 16, 4);
    /// `v_mfma_f32_32x32x16`, on gfx950. It is also the layout of 8-bit operands from gfx942 on.
    pub const MFMA_32X32X16: Self = Self::new_square("Mfma32x32x16", 64, 32, 16, 4);
    /// `v_mfma_f32_16x16x32`, on gfx950. It is also the layout of 8-bit operands from gfx942 on.
    pub const MFMA_16X16X32: Self = Self::new_square("Mfma16x16x32", 64, 16, 32, 4);
    /// `v_wmma_f32_16x16x16` on gfx1201. A and B use the same permutation of `k`, so a lane's 8
    /// values can be consecutive regardless of the hardware's accumulation order.
    pub const WMMA_GFX12: Self = Self::new_square("WmmaGfx12", 32, 16, 16, 8);
    /// `v_wmma_f32_16x16x16` on gfx1100, where both half waves hold each operand.
    pub const WMMA_GFX11: Self = {
        let lanes = [Digit::replicated(2), Digit::along(ROW, 16, 1)];
        let operand = must(Distribution::new(
            [16, 16],
            &[],
            &lanes,
            &[Digit::along(COLUMN, 16, 1)],
        ));
        let lanes = [Digit::along(ROW, 2, 1), Digit::along(COLUMN, 16, 1)];
        let c = must(Distribution::new(
            [16, 16],
            &[],
            &lanes,
            &[Digit::along(ROW, 8, 2)],
        ));
        Self {
            name: "WmmaGfx11",
            a: operand,
            b: operand,
            c,
        }
    };

    /// Every AMD instruction above.
    pub const ALL: [Self; 6] = [
        Self::MFMA_32X32X8,
        Self::MFMA_16X16X16,
        Self::MFMA_32X32X16,
        Self::MFMA_16X16X32,
        Self::WMMA_GFX11,
        Self::WMMA_GFX12,
    ];

    /// The instructions of `arch`, the one with the largest tile first.
    pub const fn of(arch: AmdArch) -> &'static [Self] {
        match arch {
            AmdArch::Gfx90a | AmdArch::Gfx942 => &[Self::MFMA_32X32X8, Self::MFMA_16X16X16],
            AmdArch::Gfx950 => &[
                Self::MFMA_32X32X16,
                Self::MFMA_32X32X8,
                Self::MFMA_16X16X32,
                Self::MFMA_16X16X16,
            ],
            AmdArch::Gfx1100 | AmdArch::Gfx11Generic => &[Self::WMMA_GFX11],
            AmdArch::Gfx1201 | AmdArch::Gfx12Generic => &[Self::WMMA_GFX12],
        }
    }

    /// The `[64, columns]` accumulator of Hopper's `wgmma.m64nNk16`, over a warpgroup's four
    /// warps. With 16 columns it is also the A operand in registers.
    pub const fn wgmma(columns: i64) -> Result<Distribution<2>, DescriptorError> {
        let lanes = [Digit::along(ROW, 8, 1), Digit::along(COLUMN, 4, 2)];
        let registers = [Digit::along(ROW, 2, 8), Digit::along(COLUMN, 2, 1)];
        const_try!(Distribution::new(
            [64, 8],
            &[Digit::along(ROW, 4, 16)],
            &lanes,
            &registers
        ))
        .repeat_to([64, columns])
    }

    /// An instruction with `m == n == size_mn`, whose wave is divided into groups of `size_mn`
    /// lanes. The groups partition `k` in the operands, and the accumulator's rows in blocks of
    /// `rows_per_group`.
    const fn new_square(
        name: &'static str,
        wave_size: i64,
        size_mn: i64,
        k: i64,
        rows_per_group: i64,
    ) -> Self {
        let group_count = wave_size / size_mn;
        let lanes = [
            Digit::along(COLUMN, group_count, k / group_count),
            Digit::along(ROW, size_mn, 1),
        ];
        let operand = must(Distribution::new(
            [size_mn, k],
            &[],
            &lanes,
            &[Digit::along(COLUMN, k / group_count, 1)],
        ));
        let lanes = [
            Digit::along(ROW, group_count, rows_per_group),
            Digit::along(COLUMN, size_mn, 1),
        ];
        let registers = [
            Digit::along(
                ROW,
                size_mn / (group_count * rows_per_group),
                group_count * rows_per_group,
            ),
            Digit::along(ROW, rows_per_group, 1),
        ];
        Self {
            name,
            a: operand,
            b: operand,
            c: must(Distribution::new(
                [size_mn, size_mn],
                &[],
                &lanes,
                &registers,
            )),
        }
    }
}
