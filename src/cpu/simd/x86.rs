//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;
use half::{bf16, f16};

use super::amx::Amx;
use super::{F32x8Ops, Simd};
use crate::cpu::formats::Fp8;

/// AVX2 with FMA and F16C.
#[derive(Clone, Copy)]
pub struct Avx2(());

/// AVX-512 F, BW and VL; with AVX512_BF16 if `HAS_BF16_DOT`, and AMX-BF16 if `HAS_AMX`.
#[derive(Clone, Copy)]
pub struct Avx512<const HAS_BF16_DOT: bool, const HAS_AMX: bool = false>(Avx2);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let is_supported = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        is_supported.then_some(Self(()))
    }
}

impl<const HAS_BF16_DOT: bool, const HAS_AMX: bool> Avx512<HAS_BF16_DOT, HAS_AMX> {
    pub fn detect() -> Option<Self> {
        let is_supported = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!HAS_BF16_DOT || is_x86_feature_detected!("avx512bf16"))
            && (!HAS_AMX || Amx::is_usable());
        Avx2::detect().filter(|_| is_supported).map(Self)
    }
}

impl Avx512<true> {
    /// Whether one `vdpbf16ps` is faster than two FMAs: true on AMD cores, false on Intel cores.
    pub fn is_faster_than_f32(self) -> bool {
        // Lock-free, because another thread could hold a lock at a fork.
        static IS_AMD: once_cell::race::OnceBool = once_cell::race::OnceBool::new();
        IS_AMD.get_or_init(|| {
            let vendor = __cpuid(0);
            cast::<_, [u8; 12]>([vendor.ebx, vendor.edx, vendor.ecx]) == *b"AuthenticAMD"
        })
    }
}

/// Defines inlined methods whose bodies call only intrinsics of the instruction set of `self`.
macro_rules! intrinsic_methods {
    ($(
        fn $name:ident $(<const $generic:ident: usize>)? ($self:ident $(, $argument:ident: $type:ty)*)
            -> $result:ty $body:block
    )*) => {$(
        #[inline(always)]
        fn $name $(<const $generic: usize>)? ($self $(, $argument: $type)*) -> $result {
            // SAFETY: only `detect` constructs `self`, and memory is read only through references.
            unsafe { $body }
        }
    )*};
}

/// Defines a function that is compiled with the target features `$features` and calls its argument.
macro_rules! define_trampoline {
    ($name:ident, $features:literal) => {
        #[target_feature(enable = $features)]
        fn $name<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
    };
}

define_trampoline!(with_avx2, "avx2,fma,f16c");
define_trampoline!(with_avx512, "avx2,fma,f16c,avx512f,avx512bw,avx512vl");
define_trampoline!(
    with_avx512_bf16,
    "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512bf16"
);

#[inline]
#[target_feature(enable = "avx")]
fn fence_ymm_register(mut value: __m256) -> __m256 {
    // SAFETY: the assembly template is only a comment.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
}

/// Shuffle immediates that swap adjacent lanes, and adjacent pairs of lanes.
const SWAP_LANES: i32 = 0b10_11_00_01;
const SWAP_PAIRS: i32 = 0b01_00_11_10;

impl Simd for Avx2 {
    type Vector = __m256;
    type F32x8 = Self;
    type TileRegisters = Amx;

    const HAS_32_REGISTERS: bool = false;
    const HAS_BF16_DOT: bool = false;
    const HAS_AMX: bool = false;

    #[inline(never)]
    fn with_target_features<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` verified the target features.
        unsafe { with_avx2(work) }
    }

    #[inline(always)]
    fn f32x8_ops(self) -> Self {
        self
    }

    intrinsic_methods! {
        fn broadcast_group<const GROUP_SIZE: usize>(self, words: &[f32; GROUP_SIZE]) -> __m256 {
            match GROUP_SIZE {
                1 => _mm256_set1_ps(words[0]),
                2 => _mm256_castpd_ps(_mm256_set1_pd(cast(*words))),
                _ => _mm256_broadcast_ps(&cast(*words)),
            }
        }
        fn sum_lane_groups<const GROUP_SIZE: usize>(self, a: __m256) -> __m256 {
            let a = if GROUP_SIZE >= 2 { self.add(a, _mm256_permute_ps::<SWAP_LANES>(a)) } else { a };
            if GROUP_SIZE >= 4 { self.add(a, _mm256_permute_ps::<SWAP_PAIRS>(a)) } else { a }
        }
        fn add(self, a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(self, a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(self, a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn fence_register(self, value: __m256) -> __m256 { fence_ymm_register(value) }
        fn max(self, a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn shift_to_exponent(self, a: __m256) -> __m256 { cast(_mm256_slli_epi32::<23>(cast(a))) }
        fn min(self, a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn div(self, a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mask_by_bit(self, a: __m256, mask_words: __m256, bit: u32) -> __m256 {
            let signs = _mm256_sllv_epi32(cast(mask_words), _mm256_set1_epi32(31 - bit as i32));
            _mm256_blendv_ps(self.splat(f32::NEG_INFINITY), a, cast(signs))
        }
    }
}

impl F32x8Ops for Avx2 {
    const HAS_FMA: bool = true;

    intrinsic_methods! {
        fn transpose(self, rows: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
            let rows: [__m256; 8] = cast(rows);
            let mut columns = [_mm256_setzero_ps(); 8];
            for half in [0, 1] {
                let mut permuted = [rows[0]; 4];
                for (row, permuted) in permuted.iter_mut().enumerate() {
                    *permuted = match half {
                        0 => _mm256_permute2f128_ps::<0x20>(rows[row], rows[row + 4]),
                        _ => _mm256_permute2f128_ps::<0x31>(rows[row], rows[row + 4]),
                    };
                }
                let [a, b, c, d] = permuted;
                let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
                let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
                for (column, [ab, cd]) in [(4 * half, low), (4 * half + 2, high)] {
                    columns[column] = _mm256_shuffle_ps::<0b01_00_01_00>(ab, cd);
                    columns[column + 1] = _mm256_shuffle_ps::<0b11_10_11_10>(ab, cd);
                }
            }
            cast(columns)
        }
        fn mul_scalar(self, values: [f32; 8], factor: f32) -> [f32; 8] {
            cast(_mm256_mul_ps(cast(values), self.splat(factor)))
        }
        fn div_scalar(self, values: [f32; 8], divisor: f32) -> [f32; 8] {
            cast(_mm256_div_ps(cast(values), self.splat(divisor)))
        }
        fn add_f32x8(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] { cast(_mm256_add_ps(cast(a), cast(b))) }
        fn upcast_f16(self, values: [f16; 8]) -> [f32; 8] { cast(_mm256_cvtph_ps(cast(values))) }
        fn upcast_bf16(self, values: [bf16; 8]) -> [f32; 8] {
            cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(values))))
        }
        fn round_to_f16(self, values: [f32; 8]) -> [f16; 8] {
            cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)))
        }
        fn round_to_bf16(self, values: [f32; 8]) -> [bf16; 8] {
            let bits = cast(values);
            let tie_breaker = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(tie_breaker, _mm256_set1_epi32(0x7fff)));
            let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(cast(values), cast(values));
            self.truncate_to_bf16(cast(_mm256_or_si256(rounded, cast(is_nan))))
        }
        fn truncate_to_bf16(self, values: [f32; 8]) -> [bf16; 8] {
            let upper = _mm256_srli_epi32::<16>(cast(values));
            cast(_mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256::<1>(upper)))
        }
        fn expand_fp8_to_f16_bits(self, values: [u8; 8], format: Fp8) -> [f16; 8] {
            let (bytes, shift) = (_mm_cvtepi8_epi16(_mm_cvtsi64_si128(cast(values))), format.f16_shift());
            let shifted = _mm_mullo_epi16(bytes, _mm_set1_epi16(1 << shift));
            let fields = _mm_and_si128(shifted, _mm_set1_epi16(i16::MIN | 0x7f << shift));
            let nan_field = _mm_and_si128(bytes, _mm_set1_epi16(format.nan_mask.into()));
            cast(_mm_or_si128(fields, _mm_cmpeq_epi16(nan_field, _mm_set1_epi16(format.nan_bits.into()))))
        }
        fn round_to_fp8(self, values: [f32; 8], format: Fp8) -> [u8; 8] {
            // The algorithm of `Portable::round_to_fp8`.
            let splat = |bits: u32| cast::<_, __m256i>([bits; 8]);
            let (min_normal_bits, nan) = (splat(format.min_normal_bits()), splat(format.nan_bits.into()));
            let dropped_bit_count = format.dropped_bit_count();
            let abs_bits = _mm256_and_si256(cast(values), splat(u32::MAX >> 1));
            let is_nan = _mm256_cmpgt_epi32(abs_bits, splat(f32::INFINITY.to_bits()));
            let abs_bits = _mm256_min_epi32(abs_bits, splat(format.max_finite.to_bits()));
            let exponent_bits = _mm256_max_epi32(_mm256_and_si256(abs_bits, splat(f32::INFINITY.to_bits())), min_normal_bits);
            let rounding_bias = _mm256_add_epi32(exponent_bits, splat(dropped_bit_count << 23));
            let mantissa = _mm256_sub_epi32(cast(self.add(cast(abs_bits), cast(rounding_bias))), rounding_bias);
            let exponent_field = _mm256_srlv_epi32(_mm256_sub_epi32(exponent_bits, min_normal_bits), splat(dropped_bit_count));
            let magnitude = _mm256_add_epi32(exponent_field, mantissa);
            let bytes = _mm256_or_si256(magnitude, _mm256_and_si256(_mm256_srli_epi32::<24>(cast(values)), splat(0x80)));
            let bytes = _mm256_blendv_epi8(_mm256_andnot_si256(_mm256_cmpeq_epi32(bytes, nan), bytes), nan, is_nan);
            let packed_u16 = _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
            cast(_mm_cvtsi128_si64(_mm_packus_epi16(packed_u16, packed_u16)))
        }
        fn interleave_bf16(self, first: [bf16; 8], second: [bf16; 8]) -> [f32; 8] {
            cast(_mm256_or_si256(_mm256_cvtepu16_epi32(cast(first)), cast(self.upcast_bf16(second))))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: a prefetch never faults, and reads nothing into the program.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
        }
    }
}

impl<const HAS_BF16_DOT: bool, const HAS_AMX: bool> Simd for Avx512<HAS_BF16_DOT, HAS_AMX> {
    type Vector = __m512;
    type F32x8 = Avx2;
    type TileRegisters = Amx;

    const HAS_32_REGISTERS: bool = true;
    const HAS_BF16_DOT: bool = HAS_BF16_DOT;
    const HAS_AMX: bool = HAS_AMX;

    #[inline(never)]
    fn with_target_features<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` verified the target features.
        unsafe {
            if HAS_BF16_DOT {
                with_avx512_bf16(work)
            } else {
                with_avx512(work)
            }
        }
    }

    #[inline(always)]
    fn f32x8_ops(self) -> Avx2 {
        self.0
    }

    unsafe fn configure_tiles(self) -> Option<Amx> {
        // SAFETY: `detect` verified that AMX is usable, and the caller holds no other `Amx`.
        HAS_AMX.then(|| unsafe { Amx::configure() })
    }

    intrinsic_methods! {
        fn broadcast_group<const GROUP_SIZE: usize>(self, words: &[f32; GROUP_SIZE]) -> __m512 {
            match GROUP_SIZE {
                1 => _mm512_set1_ps(words[0]),
                2 => _mm512_castpd_ps(_mm512_set1_pd(cast(*words))),
                _ => _mm512_broadcast_f32x4(cast(*words)),
            }
        }
        fn sum_lane_groups<const GROUP_SIZE: usize>(self, a: __m512) -> __m512 {
            let a = if GROUP_SIZE >= 2 { self.add(a, _mm512_permute_ps::<SWAP_LANES>(a)) } else { a };
            if GROUP_SIZE >= 4 { self.add(a, _mm512_permute_ps::<SWAP_PAIRS>(a)) } else { a }
        }
        fn add(self, a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(self, a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(self, a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(self, a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn shift_to_exponent(self, a: __m512) -> __m512 { cast(_mm512_slli_epi32::<23>(cast(a))) }
        fn min(self, a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn div(self, a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mask_by_bit(self, a: __m512, mask_words: __m512, bit: u32) -> __m512 {
            let unmasked = _mm512_test_epi32_mask(cast(mask_words), _mm512_set1_epi32(1 << bit));
            _mm512_mask_blend_ps(unmasked, self.splat(f32::NEG_INFINITY), a)
        }
        fn dot(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
            if HAS_BF16_DOT {
                // Only the second operand can be a broadcast from memory.
                _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(b), transmute::<__m512, __m512bh>(a))
            } else {
                self.mul_add(a, b, sum)
            }
        }
        fn pack_bf16_pairs(self, first: __m512, second: __m512) -> __m512 {
            // Integer instructions leave the FMA ports free. Ties round away from zero.
            let half_ulp = _mm512_set1_epi32(0x8000);
            let first = _mm512_srli_epi32::<16>(_mm512_add_epi32(cast(first), half_ulp));
            cast(_mm512_mask_blend_epi16(0xAAAA_AAAA, first, _mm512_add_epi32(cast(second), half_ulp)))
        }
    }
}
