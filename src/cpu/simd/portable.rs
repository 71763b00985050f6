//! The fallback on plain arrays, which the compiler auto-vectorizes for NEON or SSE.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::amx::EmulatedAmx;
use super::{F32x8Ops, Simd};
use crate::cpu::formats::Fp8;

/// Runs on any processor. Tests also use it to emulate 16 lanes, bf16 dot products and AMX.
#[derive(Clone, Copy)]
pub struct Portable<
    const LANE_COUNT: usize = 8,
    const HAS_BF16_DOT: bool = false,
    const HAS_AMX: bool = false,
>;

impl<const LANE_COUNT: usize, const HAS_BF16_DOT: bool, const HAS_AMX: bool> Simd
    for Portable<LANE_COUNT, HAS_BF16_DOT, HAS_AMX>
where
    [f32; LANE_COUNT]: bytemuck::Pod,
{
    type Vector = [f32; LANE_COUNT];
    type F32x8 = Portable;
    type TileRegisters = EmulatedAmx;

    const HAS_32_REGISTERS: bool = LANE_COUNT > 8;
    const HAS_BF16_DOT: bool = HAS_BF16_DOT;
    const HAS_AMX: bool = HAS_AMX;

    #[inline(never)]
    fn with_target_features<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn f32x8_ops(self) -> Portable {
        Portable
    }

    unsafe fn configure_tiles(self) -> Option<EmulatedAmx> {
        HAS_AMX.then_some(EmulatedAmx::UNINITIALIZED)
    }

    #[inline(always)]
    fn broadcast_group<const GROUP_SIZE: usize>(self, words: &[f32; GROUP_SIZE]) -> Self::Vector {
        from_fn(|i| words[i % GROUP_SIZE])
    }

    #[inline(always)]
    fn sum_lane_groups<const GROUP_SIZE: usize>(self, a: Self::Vector) -> Self::Vector {
        let a = if GROUP_SIZE >= 2 {
            from_fn(|i| a[i] + a[i ^ 1])
        } else {
            a
        };
        if GROUP_SIZE >= 4 {
            from_fn(|i| a[i] + a[i ^ 2])
        } else {
            a
        }
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|i| a[i] / b[i])
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        if Self::F32x8::HAS_FMA {
            from_fn(|i| a[i].mul_add(b[i], c[i]))
        } else {
            self.add(self.mul(a, b), c)
        }
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn shift_to_exponent(self, a: Self::Vector) -> Self::Vector {
        from_fn(|i| f32::from_bits(a[i].to_bits() << 23))
    }

    #[inline(always)]
    fn mask_by_bit(self, a: Self::Vector, mask_words: Self::Vector, bit: u32) -> Self::Vector {
        from_fn(|i| {
            if mask_words[i].to_bits() & 1 << bit != 0 {
                a[i]
            } else {
                f32::NEG_INFINITY
            }
        })
    }

    #[inline(always)]
    fn dot(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        if !HAS_BF16_DOT {
            return self.mul_add(a, b, sum);
        }
        // `vdpbf16ps` adds the product of the high halves first.
        let upcast_half = |pairs: Self::Vector, index: usize| {
            pairs.map(|word| upcast_bf16_scalar(bytemuck::cast::<_, [bf16; 2]>(word)[index]))
        };
        self.mul_add(
            upcast_half(a, 0),
            upcast_half(b, 0),
            self.mul_add(upcast_half(a, 1), upcast_half(b, 1), sum),
        )
    }
}

#[inline(always)]
fn upcast_bf16_scalar(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

impl F32x8Ops for Portable {
    const HAS_FMA: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));

    #[inline(always)]
    fn transpose(self, rows: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
        from_fn(|column| from_fn(|row| rows[row][column]))
    }

    #[inline(always)]
    fn mul_scalar(self, values: [f32; 8], factor: f32) -> [f32; 8] {
        self.mul(values, self.splat(factor))
    }

    #[inline(always)]
    fn div_scalar(self, values: [f32; 8], divisor: f32) -> [f32; 8] {
        self.div(values, self.splat(divisor))
    }

    #[inline(always)]
    fn add_f32x8(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
        self.add(a, b)
    }

    #[inline(always)]
    fn upcast_f16(self, values: [f16; 8]) -> [f32; 8] {
        let mut upcast = [0.0; 8];
        values.convert_to_f32_slice(&mut upcast);
        upcast
    }

    #[inline(always)]
    fn upcast_bf16(self, values: [bf16; 8]) -> [f32; 8] {
        values.map(upcast_bf16_scalar)
    }

    #[inline(always)]
    fn round_to_f16(self, values: [f32; 8]) -> [f16; 8] {
        let mut rounded = [f16::ZERO; 8];
        rounded.convert_from_f32_slice(&values);
        rounded
    }

    #[inline(always)]
    fn round_to_bf16(self, values: [f32; 8]) -> [bf16; 8] {
        values.map(bf16::from_f32)
    }

    #[inline(always)]
    fn truncate_to_bf16(self, values: [f32; 8]) -> [bf16; 8] {
        values.map(|value| bf16::from_bits((value.to_bits() >> 16) as u16))
    }

    #[inline(always)]
    fn expand_fp8_to_f16_bits(self, values: [u8; 8], format: Fp8) -> [f16; 8] {
        values.map(|byte| {
            let bits = u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << format.f16_shift();
            if byte & format.nan_mask == format.nan_bits {
                f16::NAN
            } else {
                f16::from_bits(bits)
            }
        })
    }

    #[inline(always)]
    fn round_to_fp8(self, values: [f32; 8], format: Fp8) -> [u8; 8] {
        let (min_normal_bits, dropped_bit_count) =
            (format.min_normal_bits(), format.dropped_bit_count());
        values.map(|value| {
            let abs_value = value.abs().min(format.max_finite);
            let exponent_bits =
                (abs_value.to_bits() & f32::INFINITY.to_bits()).max(min_normal_bits);
            // One ULP of `rounding_bias` is one ULP of the fp8 result, so the addition rounds to nearest even.
            let rounding_bias = exponent_bits + (dropped_bit_count << 23);
            let mantissa = (abs_value + f32::from_bits(rounding_bias)).to_bits() - rounding_bias;
            let magnitude =
                (((exponent_bits - min_normal_bits) >> dropped_bit_count) + mantissa) as u8;
            let byte = magnitude | u8::from(value.is_sign_negative()) << 7;
            match byte {
                _ if value.is_nan() => format.nan_bits,
                // In e4m3fnuz, the encoding of -0 is NaN.
                _ if byte == format.nan_bits => 0,
                _ => byte,
            }
        })
    }

    #[inline(always)]
    fn interleave_bf16(self, first: [bf16; 8], second: [bf16; 8]) -> [f32; 8] {
        from_fn(|i| bytemuck::cast([first[i], second[i]]))
    }

    #[inline(always)]
    fn prefetch(self, _address: usize) {}
}
