//! Compute types, in which arithmetic is done, and the storage types that loops read.

use bytemuck::Pod;

use half::{bf16, f16};

use crate::cpu::formats::{Bf16, F16, FloatFormat};
use crate::cpu::math::FloatMath;
use crate::cpu::simd::F32x8Ops;
use crate::{DType, Element};

/// The compute type that represents every value of `dtype`.
pub fn get_compute_dtype(dtype: DType) -> DType {
    match dtype {
        DType::Bool => DType::U8,
        DType::F16 | DType::BF16 => DType::F32,
        _ => dtype,
    }
}

/// Evaluates `$body` with `$type` bound to the Rust type of a `DType`: a [`ComputeType`], or one of a given list.
macro_rules! dispatch_dtype {
    ($dtype:expr, $type:ident => $body:expr) => {
        dispatch_dtype!($dtype, $type => $body; U8 u8, I8 i8, I16 i16, I32 i32, U32 u32, I64 i64, F32 f32, F64 f64)
    };
    ($dtype:expr, $type:ident => $body:expr; $($name:ident $rust:ty),*) => {
        match $dtype {
            $(DType::$name => {
                type $type = $rust;
                $body
            })*
            other => unreachable!("validation rejects dtype {other}"),
        }
    };
}
pub(super) use dispatch_dtype;

/// Scalar arithmetic in which integers wrap and NaN propagates.
pub trait ComputeType: StorageType<Compute = Self> + PartialOrd {
    /// The type in which sums and products are accumulated.
    type Accumulator: ComputeType + From<Self>;
    /// The type in which sums and products are returned.
    type ResultType: ComputeType;

    const ZERO: Self;
    const ONE: Self;
    const MIN_VALUE: Self;
    const MAX_VALUE: Self;

    fn to_result(accumulator: Self::Accumulator) -> Self::ResultType;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn fma(self, factor: Self, term: Self) -> Self;
    fn negate(self) -> Self;
    fn absolute(self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    fn max_propagate_nan(self, other: Self) -> Self;
    fn min_propagate_nan(self, other: Self) -> Self;
}

/// A floating-point compute type.
pub trait FloatComputeType:
    ComputeType<Accumulator = f64> + FloatMath + std::ops::Div<Output = Self> + Into<f64>
{
}

impl FloatComputeType for f32 {}
impl FloatComputeType for f64 {}

/// A compute type, or a 16-bit float that loops upcast on load.
pub trait StorageType: Element + Pod {
    type Compute: ComputeType;

    const IS_HALF: bool = size_of::<Self>() < size_of::<Self::Compute>();

    fn upcast(self, simd: impl F32x8Ops) -> Self::Compute;
    /// For 16-bit floats, `W` must be a multiple of 8, here and in `downcast_all`.
    fn upcast_all<const W: usize>(simd: impl F32x8Ops, values: [Self; W]) -> [Self::Compute; W];
    fn downcast_all<const W: usize>(simd: impl F32x8Ops, values: [Self::Compute; W]) -> [Self; W];

    /// Sums four vectors elementwise, if the type has a faster way than upcasting each to `Accumulator`.
    #[inline(always)]
    fn sum_four_vectors<const W: usize>(
        _: impl F32x8Ops,
        _: [[Self; W]; 4],
    ) -> Option<[<Self::Compute as ComputeType>::Accumulator; W]> {
        None
    }
}

macro_rules! impl_half_storage_types {
    ($($type:ty: $format:ident),*) => {$(
        impl StorageType for $type {
            type Compute = f32;

            #[inline(always)]
            fn upcast(self, simd: impl F32x8Ops) -> f32 {
                match Self::DTYPE {
                    DType::BF16 => f32::from_bits(u32::from(self.to_bits()) << 16),
                    _ => $format.upcast(simd, [self; 8])[0],
                }
            }

            #[inline(always)]
            fn upcast_all<const W: usize>(simd: impl F32x8Ops, values: [Self; W]) -> [f32; W] {
                let mut upcast = [0.0; W];
                $format.upcast_row(simd, values.as_chunks().0, upcast.as_chunks_mut().0);
                upcast
            }

            #[inline(always)]
            fn downcast_all<const W: usize>(simd: impl F32x8Ops, values: [f32; W]) -> [Self; W] {
                let mut downcast = [Self::ZERO; W];
                for (downcast, &upcast) in downcast.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
                    *downcast = $format.downcast(simd, upcast);
                }
                downcast
            }

            /// Adds in f32, which has spare precision for four terms. bf16 terms are scaled by 1/4 against overflow.
            #[inline(always)]
            fn sum_four_vectors<const W: usize>(simd: impl F32x8Ops, vectors: [[Self; W]; 4]) -> Option<[f64; W]> {
                let scale = if Self::DTYPE == DType::BF16 { 0.25 } else { 1.0 };
                let (mut terms, mut sums) = ([[0.0; 8]; 4], [0.0; W]);
                for (term, vector) in terms.iter_mut().zip(vectors) {
                    *term = simd.mul_scalar($format.upcast(simd, vector[..].try_into().ok()?), scale);
                }
                let [a, b, c, d] = terms;
                let total = simd.add_f32x8(simd.add_f32x8(a, b), simd.add_f32x8(c, d));
                for (sum, term) in sums.iter_mut().zip(total) {
                    *sum = f64::from(term) / f64::from(scale);
                }
                Some(sums)
            }
        }
    )*};
}

impl_half_storage_types!(f16: F16, bf16: Bf16);

macro_rules! impl_compute_types {
    ($($type:ty),* => $accumulator:ty, $result:ty, $min:ident, $max:ident: $methods:tt) => {$(
        impl StorageType for $type {
            type Compute = Self;

            #[inline(always)]
            fn upcast_all<const W: usize>(_: impl F32x8Ops, values: [Self; W]) -> [Self; W] {
                values
            }

            #[inline(always)]
            fn upcast(self, _: impl F32x8Ops) -> Self {
                self
            }

            #[inline(always)]
            fn downcast_all<const W: usize>(_: impl F32x8Ops, values: [Self; W]) -> [Self; W] {
                values
            }
        }

        impl ComputeType for $type {
            type Accumulator = $accumulator;
            type ResultType = $result;

            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;
            const MIN_VALUE: Self = Self::$min;
            const MAX_VALUE: Self = Self::$max;

            #[inline(always)]
            fn to_result(accumulator: $accumulator) -> $result {
                accumulator as $result
            }

            impl_compute_types!($methods);
        }
    )*};
    ({ $($name:ident($self:ident $(, $argument:ident)*) = $body:expr;)* }) => {$(
        #[inline(always)]
        fn $name($self $(, $argument: Self)*) -> Self {
            $body
        }
    )*};
}

impl_compute_types!(u8, i8, i16, i32, u32, i64 => i64, i64, MIN, MAX: {
    add(self, other) = self.wrapping_add(other);
    sub(self, other) = self.wrapping_sub(other);
    mul(self, other) = self.wrapping_mul(other);
    fma(self, factor, term) = self.mul(factor).add(term);
    negate(self) = self.wrapping_neg();
    absolute(self) = if self > 0 { self } else { self.negate() };
    max_propagate_nan(self, other) = self.max(other);
    min_propagate_nan(self, other) = self.min(other);
});

/// NaN if `$first` is NaN, else `$second`. Setting every bit is cheaper than a select.
macro_rules! propagate_nan {
    ($first:expr, $second:expr) => {
        Self::from_bits(($second).to_bits() | if $first.is_nan() { !0 } else { 0 })
    };
}

impl_compute_types!(f32, f64 => f64, Self, NEG_INFINITY, INFINITY: {
    add(self, other) = self + other;
    sub(self, other) = self - other;
    mul(self, other) = self * other;
    fma(self, factor, term) = self.mul_add(factor, term);
    negate(self) = -self;
    absolute(self) = self.abs();
    max_propagate_nan(self, other) = propagate_nan!(self, if self > other { self } else { other });
    min_propagate_nan(self, other) = propagate_nan!(self, if self < other { self } else { other });
});
