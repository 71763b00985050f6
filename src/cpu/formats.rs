//! Conversions between f32 and the storage formats, eight elements at a time.

use bytemuck::Pod;
use half::{bf16, f16};

use super::simd::F32x8Ops;
use crate::DType;

/// A floating-point storage format.
pub trait FloatFormat: Copy {
    type Element: Pod;

    fn upcast(self, ops: impl F32x8Ops, values: [Self::Element; 8]) -> [f32; 8];
    /// Rounds to nearest, ties to even.
    fn downcast(self, ops: impl F32x8Ops, values: [f32; 8]) -> [Self::Element; 8];

    /// Truncates to bf16, which is exact for bf16 and fp8.
    #[inline(always)]
    fn to_bf16(self, ops: impl F32x8Ops, values: [Self::Element; 8]) -> [bf16; 8] {
        ops.truncate_to_bf16(self.upcast(ops, values))
    }

    /// Packs `first[i]` and `second[i]`, as bf16, into the low and high half of 32-bit word `i`.
    #[inline(always)]
    fn pack_bf16_pairs(
        self,
        ops: impl F32x8Ops,
        first: [Self::Element; 8],
        second: [Self::Element; 8],
    ) -> [f32; 8] {
        ops.interleave_bf16(self.to_bf16(ops, first), self.to_bf16(ops, second))
    }

    /// Upcasts `vectors` into the start of `row`.
    #[inline(always)]
    fn upcast_row(self, ops: impl F32x8Ops, vectors: &[[Self::Element; 8]], row: &mut [[f32; 8]]) {
        for (destination, &vector) in row.iter_mut().zip(vectors) {
            *destination = self.upcast(ops, vector);
        }
    }
}

#[derive(Clone, Copy)]
pub struct F32;

impl FloatFormat for F32 {
    type Element = f32;

    #[inline(always)]
    fn upcast(self, _: impl F32x8Ops, values: [f32; 8]) -> [f32; 8] {
        values
    }

    #[inline(always)]
    fn downcast(self, _: impl F32x8Ops, values: [f32; 8]) -> [f32; 8] {
        values
    }
}

#[derive(Clone, Copy)]
pub struct F16;

impl FloatFormat for F16 {
    type Element = f16;

    #[inline(always)]
    fn upcast(self, ops: impl F32x8Ops, values: [f16; 8]) -> [f32; 8] {
        ops.upcast_f16(values)
    }

    #[inline(always)]
    fn downcast(self, ops: impl F32x8Ops, values: [f32; 8]) -> [f16; 8] {
        ops.round_to_f16(values)
    }
}

#[derive(Clone, Copy)]
pub struct Bf16;

impl FloatFormat for Bf16 {
    type Element = bf16;

    #[inline(always)]
    fn upcast(self, ops: impl F32x8Ops, values: [bf16; 8]) -> [f32; 8] {
        ops.upcast_bf16(values)
    }

    #[inline(always)]
    fn downcast(self, ops: impl F32x8Ops, values: [f32; 8]) -> [bf16; 8] {
        ops.round_to_bf16(values)
    }

    #[inline(always)]
    fn to_bf16(self, _: impl F32x8Ops, values: [bf16; 8]) -> [bf16; 8] {
        values
    }
}

/// The parameters of an fp8 format. They are run-time values, so that all formats share one code path.
#[derive(Clone, Copy)]
pub struct Fp8 {
    pub mantissa_bit_count: u32,
    pub exponent_bias: u32,
    pub max_finite: f32,
    /// A byte is NaN if `byte & nan_mask == nan_bits`. E5M2 also has the other NaN encodings of f16.
    pub nan_bits: u8,
    pub nan_mask: u8,
}

impl Fp8 {
    #[inline(always)]
    pub fn from_dtype(dtype: DType) -> Self {
        let (mantissa_bit_count, exponent_bias, max_finite, nan_bits, nan_mask) = match dtype {
            DType::F8E4M3Fn => (3, 7, 448.0, 0x7f, 0x7f),
            DType::F8E4M3Fnuz => (3, 8, 240.0, 0x80, 0xff),
            DType::F8E5M2 => (2, 15, 57344.0, 0x7f, 0x7f),
            other => unreachable!("validation rejects dtype {other}"),
        };
        Self {
            mantissa_bit_count,
            exponent_bias,
            max_finite,
            nan_bits,
            nan_mask,
        }
    }

    /// The left shift that aligns the mantissa with that of an f16.
    #[inline(always)]
    pub fn f16_shift(self) -> u32 {
        f16::MANTISSA_DIGITS - 1 - self.mantissa_bit_count
    }

    /// The f32 bit pattern of the smallest positive normal value.
    #[inline(always)]
    pub fn min_normal_bits(self) -> u32 {
        (128 - self.exponent_bias) << 23
    }

    /// The number of mantissa bits that rounding from f32 drops.
    #[inline(always)]
    pub fn dropped_bit_count(self) -> u32 {
        23 - self.mantissa_bit_count
    }
}

impl FloatFormat for Fp8 {
    type Element = u8;

    #[inline(always)]
    fn upcast(self, ops: impl F32x8Ops, values: [u8; 8]) -> [f32; 8] {
        // The f16 differs from the value only by its exponent bias, for subnormals too.
        let bias_correction = f32::from_bits((127 + 15 - self.exponent_bias) << 23);
        ops.mul_scalar(
            ops.upcast_f16(ops.expand_fp8_to_f16_bits(values, self)),
            bias_correction,
        )
    }

    /// Saturates to `max_finite`, infinities included.
    #[inline(always)]
    fn downcast(self, ops: impl F32x8Ops, values: [f32; 8]) -> [u8; 8] {
        ops.round_to_fp8(values, self)
    }
}

/// Evaluates `$body` with `$format` bound to the [`FloatFormat`] of `$dtype`. `non_fp8` omits fp8;
/// `bf16_dot if CONDITION, any` omits f16 and f32 when the constant `CONDITION` is true.
macro_rules! with_format {
    (non_fp8 $dtype:expr, $format:ident => $body:expr) => {
        match $dtype {
            $crate::DType::BF16 => {
                let $format = $crate::cpu::formats::Bf16;
                $body
            }
            $crate::DType::F16 => {
                let $format = $crate::cpu::formats::F16;
                $body
            }
            $crate::DType::F32 => {
                let $format = $crate::cpu::formats::F32;
                $body
            }
            other => unreachable!("validation rejects dtype {other}"),
        }
    };
    ($(bf16_dot if $has_bf16_dot:expr,)? any $dtype:expr, $format:ident => $body:expr) => {
        match $dtype {
            $crate::DType::BF16 => {
                let $format = $crate::cpu::formats::Bf16;
                $body
            }
            $crate::DType::F16 $(if !$has_bf16_dot)? => {
                let $format = $crate::cpu::formats::F16;
                $body
            }
            $crate::DType::F32 $(if !$has_bf16_dot)? => {
                let $format = $crate::cpu::formats::F32;
                $body
            }
            other => {
                let $format = $crate::cpu::formats::Fp8::from_dtype(other);
                $body
            }
        }
    };
}
pub(crate) use with_format;
