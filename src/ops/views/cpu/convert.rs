//! Converting rows from one element type to another.

use bytemuck::Pod;
use half::{bf16, f16};

use super::block::Block;
use crate::DType;
use crate::cpu::simd::F32x8Ops;

/// The intermediate value of a cast. The variant is known at compile time, so it is optimized away.
#[derive(Clone, Copy)]
enum CastValue {
    Integer(i64),
    Float(f64),
}

trait Castable: Copy {
    const IS_FLOAT: bool = false;
    const IS_INTEGER: bool = false;

    fn to_cast_value(self) -> CastValue;
    fn from_cast_value(value: CastValue) -> Self;
}

/// A bool stored as a byte: any nonzero value is true.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct BoolByte(u8);

impl Castable for BoolByte {
    #[inline(always)]
    fn to_cast_value(self) -> CastValue {
        CastValue::Integer((self.0 != 0).into())
    }

    #[inline(always)]
    fn from_cast_value(value: CastValue) -> Self {
        Self(match value {
            CastValue::Integer(integer) => (integer != 0).into(),
            CastValue::Float(float) => (float != 0.0).into(),
        })
    }
}

macro_rules! impl_castable {
    ($kind:ident, $flag:ident, through $through:ty: $($type:ty),*) => {$(
        impl Castable for $type {
            const $flag: bool = true;

            #[inline(always)]
            fn to_cast_value(self) -> CastValue {
                CastValue::$kind(self.into())
            }

            #[inline(always)]
            fn from_cast_value(value: CastValue) -> Self {
                match value {
                    CastValue::Integer(integer) => integer as Self,
                    CastValue::Float(float) => float as $through as Self,
                }
            }
        }
    )*};
}

impl_castable!(Integer, IS_INTEGER, through i64: u8, i8, i16, i32, u32, i64);
impl_castable!(Float, IS_FLOAT, through f64: f32, f64);

macro_rules! dispatch_castable {
    (source $dtype:expr, $type:ident => $body:expr) => {
        dispatch_castable!($dtype, $type => $body;
            Bool BoolByte, U8 u8, I8 i8, I16 i16, I32 i32, U32 u32, I64 i64, F32 f32, F64 f64)
    };
    // Integers wrap, so signed and unsigned destinations of one size share a loop.
    (destination $dtype:expr, $type:ident => $body:expr) => {
        dispatch_castable!($dtype, $type => $body;
            Bool BoolByte, U8 u8, I8 u8, I16 i16, I32 i32, U32 i32, I64 i64, F32 f32, F64 f64)
    };
    ($dtype:expr, $type:ident => $body:expr; $($name:ident $rust:ty),*) => {
        match $dtype {
            $(DType::$name => {
                type $type = $rust;
                $body
            })*
            other => unreachable!("`convert_block` handles {other} separately"),
        }
    };
}

/// Whether `convert_block` supports the pair. A 16-bit float converts only to and from f32, and to bool.
pub fn is_convertible(from: DType, to: DType) -> bool {
    match (from, to) {
        (DType::F16 | DType::BF16, _) => matches!(to, DType::F32 | DType::Bool),
        (_, DType::F16 | DType::BF16) => from == DType::F32,
        _ => true,
    }
}

/// Converts between blocks of one shape with contiguous rows. The types must pass [`is_convertible`].
///
/// # Safety
/// `from` must be readable and `to` writable, and they must be disjoint.
pub unsafe fn convert_block(from: Block, to: Block) {
    // SAFETY: the caller guarantees that the blocks are valid and disjoint; the match selects their types.
    unsafe {
        match (from.dtype, to.dtype) {
            (DType::F16, DType::F32) => {
                with_simd!(simd => map_vectors::<f16, _>(from, to, #[inline(always)] |x| simd.upcast_f16(x)))
            }
            (DType::BF16, DType::F32) => {
                with_simd!(simd => map_vectors::<bf16, _>(from, to, #[inline(always)] |x| simd.upcast_bf16(x)))
            }
            (DType::F32, DType::F16) => {
                with_simd!(simd => map_vectors(from, to, #[inline(always)] |x| simd.round_to_f16(x)))
            }
            (DType::F32, DType::BF16) => {
                with_simd!(simd => map_vectors(from, to, #[inline(always)] |x| simd.round_to_bf16(x)))
            }
            (DType::F16 | DType::BF16, DType::Bool) => map_elements(
                from,
                to,
                #[inline(always)]
                |bits: u16| u8::from(bits << 1 != 0),
            ),
            _ => {
                dispatch_castable!(source from.dtype, A => dispatch_castable!(destination to.dtype, B => cast_elements::<A, B>(from, to)))
            }
        }
    }
}

/// # Safety
/// As [`convert_block`], with `from` of type `A` and `to` of type `B`.
unsafe fn cast_elements<A: Castable, B: Castable>(from: Block, to: Block) {
    // A vector instruction converts floats to integers only within the i32 range.
    let fits_i32 = |from: A| matches!(from.to_cast_value(), CastValue::Float(float) if float.abs() < -f64::from(i32::MIN));
    // SAFETY: the blocks have rows of `A` and `B`, and `to_int_unchecked` runs only if every value fits an i32.
    unsafe {
        let row_fits_i32 = |row| {
            with_simd!(
                from.get_row(row)
                    .iter()
                    .fold(true, |all, &from| all & fits_i32(from))
            )
        };
        if const { A::IS_FLOAT && B::IS_INTEGER } && (0..to.shape[0]).all(row_fits_i32) {
            return map_elements(
                from,
                to,
                #[inline(always)]
                |from: A| match from.to_cast_value() {
                    CastValue::Float(float) => B::from_cast_value(CastValue::Integer(
                        float.to_int_unchecked::<i32>().into(),
                    )),
                    integer => B::from_cast_value(integer),
                },
            );
        }
        map_elements(
            from,
            to,
            #[inline(always)]
            |from: A| B::from_cast_value(from.to_cast_value()),
        );
    }
}

/// # Safety
/// As [`convert_block`], with `from` of type `A` and `to` of type `B`.
unsafe fn map_elements<A: Copy, B>(from: Block, to: Block, convert: impl Fn(A) -> B) {
    with_simd!(for row in 0..to.shape[0] {
        // SAFETY: the caller guarantees that the blocks are disjoint, with contiguous rows of `A` and `B`.
        let (from, to) = unsafe { (from.get_row::<A>(row), to.get_row_mut::<B>(row)) };
        for (to, &from) in to.iter_mut().zip(from) {
            *to = convert(from);
        }
    });
}

/// # Safety
/// As [`convert_block`], with `from` of type `A` and `to` of type `B`.
#[inline(always)]
unsafe fn map_vectors<A: Pod, B: Pod>(from: Block, to: Block, convert: impl Fn([A; 8]) -> [B; 8]) {
    for row in 0..to.shape[0] {
        // SAFETY: the caller guarantees that the blocks are disjoint, with contiguous rows of `A` and `B`.
        let (from, to) = unsafe { (from.get_row::<A>(row), to.get_row_mut::<B>(row)) };
        let ((from, source_tail), (to, destination_tail)) = (from.as_chunks(), to.as_chunks_mut());
        for (to, from) in to.iter_mut().zip(from) {
            *to = convert(*from);
        }
        if !source_tail.is_empty() {
            destination_tail
                .copy_from_slice(&convert(pad_with_zeros(source_tail))[..source_tail.len()]);
        }
    }
}

/// `tail` must have at most `W` elements.
pub fn pad_with_zeros<T: Pod, const W: usize>(tail: &[T]) -> [T; W] {
    let mut padded = [T::zeroed(); W];
    padded[..tail.len()].copy_from_slice(tail);
    padded
}
