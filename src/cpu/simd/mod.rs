//! The SIMD operations of the CPU kernels, and run-time dispatch on the instruction set.

mod amx;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::Pod;
use half::{bf16, f16};

use super::formats::Fp8;
pub use amx::{AMX_TILE_SIZE, TileRegisters};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};

use crate::DType;

/// An instruction set that the processor supports.
#[derive(Clone, Copy)]
pub enum InstructionSet {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    /// Only for bf16.
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true>),
    /// Only for bf16.
    #[cfg(target_arch = "x86_64")]
    Amx(Avx512<true, true>),
    /// Emulates the lane count and arithmetic of `Avx512Bf16` on any processor.
    #[cfg(test)]
    EmulatedAvx512Bf16(Portable<16, true>),
    /// Emulates `Amx` on any processor.
    #[cfg(test)]
    EmulatedAmx(Portable<16, true, true>),
}

#[cfg(test)]
thread_local! {
    /// Overrides [`InstructionSet::select_fastest`] for calls from this thread.
    pub static FORCED_INSTRUCTION_SET: std::cell::Cell<Option<InstructionSet>> = const { std::cell::Cell::new(None) };
}

impl InstructionSet {
    /// The fastest instruction set for matrix products of `dtype`.
    #[cfg_attr(
        not(target_arch = "x86_64"),
        allow(unused_variables, reason = "there is only one instruction set")
    )]
    pub fn select_fastest(dtype: DType) -> Self {
        #[cfg(test)]
        if let Some(instruction_set) = FORCED_INSTRUCTION_SET.get() {
            fn has_bf16_dot<S: Simd>(_: S) -> bool {
                S::HAS_BF16_DOT
            }
            if dtype == DType::BF16
                || !with_instruction_set!(instruction_set, simd => has_bf16_dot(simd))
            {
                return instruction_set;
            }
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = Avx2::detect() {
            if dtype == DType::BF16 {
                if let Some(amx) = Avx512::detect() {
                    return Self::Amx(amx);
                }
                if let Some(avx512_bf16) =
                    Avx512::detect().filter(|simd: &Avx512<true>| simd.is_faster_than_f32())
                {
                    return Self::Avx512Bf16(avx512_bf16);
                }
            }
            return Avx512::detect().map_or(Self::Avx2(avx2), Self::Avx512);
        }
        Self::Portable(Portable)
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] implementation of an [`InstructionSet`].
macro_rules! with_instruction_set {
    ($instruction_set:expr, $simd:ident => $body:expr) => {
        match $instruction_set {
            InstructionSet::Portable($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Amx($simd) => $body,
            #[cfg(test)]
            InstructionSet::EmulatedAvx512Bf16($simd) => $body,
            #[cfg(test)]
            InstructionSet::EmulatedAmx($simd) => $body,
        }
    };
}
pub(crate) use with_instruction_set;

/// Evaluates `$body` with `$simd` bound to the fastest type that implements [`Simd`] and [`F32x8Ops`].
macro_rules! with_f32x8_ops {
    ($simd:ident => $body:expr) => {
        'dispatch: {
            #[cfg(target_arch = "x86_64")]
            if let Some($simd) = $crate::cpu::simd::Avx2::detect() {
                break 'dispatch $body;
            }
            let $simd: $crate::cpu::simd::Portable = $crate::cpu::simd::Portable;
            $body
        }
    };
}
pub(crate) use with_f32x8_ops;

/// The largest [`Simd::LANE_COUNT`].
pub const MAX_LANE_COUNT: usize = 16;

/// Operations on vectors of 32-bit lanes. A value of the type proves that the processor supports them.
pub trait Simd: Copy + Send + Sync {
    /// A vector of f32, or of packed bf16 pairs where a method says so.
    type Vector: Pod;
    /// The eight-lane operations that this instruction set implies.
    type F32x8: F32x8Ops;
    type TileRegisters: TileRegisters;

    const LANE_COUNT: usize = size_of::<Self::Vector>() / 4;
    /// Whether an 8 x 3 block of accumulators and its operands fit in registers. A 4 x 3 block always does.
    const HAS_32_REGISTERS: bool;
    /// Whether the operands of [`dot`](Self::dot) are packed bf16 pairs instead of f32.
    const HAS_BF16_DOT: bool;
    /// Whether matrix products run on AMX, which needs bf16 pairs and [`AMX_TILE_SIZE`] lanes.
    const HAS_AMX: bool;

    /// Calls `work` in a separate function that is compiled with this instruction set's target features.
    /// All code that uses the instructions must be inlined into `work`.
    fn with_target_features<R>(self, work: impl FnOnce() -> R) -> R;
    fn f32x8_ops(self) -> Self::F32x8;

    /// Configures the tile registers. `None` unless [`HAS_AMX`](Self::HAS_AMX).
    ///
    /// # Safety
    /// The calling thread must hold no other `TileRegisters` value.
    unsafe fn configure_tiles(self) -> Option<Self::TileRegisters> {
        None
    }

    /// Repeats `words` across the vector. `GROUP_SIZE` is 1, 2 or 4.
    fn broadcast_group<const GROUP_SIZE: usize>(self, words: &[f32; GROUP_SIZE]) -> Self::Vector;
    /// Replaces each lane with the sum of its aligned group of `GROUP_SIZE` lanes.
    fn sum_lane_groups<const GROUP_SIZE: usize>(self, a: Self::Vector) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Returns `b` if either operand is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Returns `b` if either operand is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts each lane's bits left by 23, so that its low bits become the f32 exponent field.
    fn shift_to_exponent(self, a: Self::Vector) -> Self::Vector;
    /// `a` in the lanes whose `mask_words` has `bit` set, and -inf in the others.
    fn mask_by_bit(self, a: Self::Vector, mask_words: Self::Vector, bit: u32) -> Self::Vector;

    /// `sum + a * b` per lane; with `HAS_BF16_DOT`, `sum` plus the dot product of each lane's pairs.
    #[inline(always)]
    fn dot(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        self.mul_add(a, b, sum)
    }

    /// A compiler barrier that orders later loads after `value`. Where accumulators fill the register file,
    /// LLVM otherwise spills one to hoist the next load, which halves the throughput.
    #[inline(always)]
    fn fence_register(self, value: Self::Vector) -> Self::Vector {
        value
    }

    /// Rounds to bf16, and packs `first` and `second` into the low and high half of each lane.
    #[inline(always)]
    fn pack_bf16_pairs(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let mut packed = first;
        let lanes: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut packed));
        for (lane, &second) in lanes.iter_mut().zip(bytemuck::cast_slice(&[second])) {
            *lane = bytemuck::cast([bf16::from_f32(*lane), bf16::from_f32(second)]);
        }
        packed
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        self.broadcast_group(&[value])
    }
}

/// Operations on eight elements. Every `head_dim` is a multiple of eight.
pub trait F32x8Ops: Copy {
    /// Whether `f32::mul_add` compiles to one instruction instead of a library call.
    const HAS_FMA: bool;

    fn transpose(self, rows: [[f32; 8]; 8]) -> [[f32; 8]; 8];
    fn mul_scalar(self, values: [f32; 8], factor: f32) -> [f32; 8];
    fn div_scalar(self, values: [f32; 8], divisor: f32) -> [f32; 8];
    fn add_f32x8(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8];
    fn upcast_f16(self, values: [f16; 8]) -> [f32; 8];
    fn upcast_bf16(self, values: [bf16; 8]) -> [f32; 8];
    fn round_to_f16(self, values: [f32; 8]) -> [f16; 8];
    fn round_to_bf16(self, values: [f32; 8]) -> [bf16; 8];
    fn truncate_to_bf16(self, values: [f32; 8]) -> [bf16; 8];
    /// Shifts sign, exponent and mantissa to their f16 positions without rebiasing. Preserves NaN.
    fn expand_fp8_to_f16_bits(self, values: [u8; 8], format: Fp8) -> [f16; 8];
    /// Rounds to nearest, ties to even, and saturates.
    fn round_to_fp8(self, values: [f32; 8], format: Fp8) -> [u8; 8];
    /// Packs `first[i]` and `second[i]` into the low and high half of 32-bit word `i`.
    fn interleave_bf16(self, first: [bf16; 8], second: [bf16; 8]) -> [f32; 8];
    /// Prefetches the cache line at `address`, which need not be valid.
    fn prefetch(self, address: usize);
}
