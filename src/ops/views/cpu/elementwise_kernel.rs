//! The arithmetic and inner loops of elementwise operations.

use std::array::from_fn;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::{bf16, f16};

use super::block::Block;
use super::compute_type::{ComputeType, StorageType, dispatch_dtype};
use super::convert::pad_with_zeros;
use super::reduce_loops::prevent_revectorization;
use crate::DType;
use crate::cpu::math::FloatMath;
use crate::cpu::simd::{F32x8Ops, Simd};
use crate::ops::views::Elementwise;

/// A broadcast row of any length is represented by this many bytes of copies of its element.
pub const BROADCAST_BYTES: usize = 1 << 10;
/// The number of 16-bit floats upcast at a time. The compiler vectorizes smaller counts badly.
const UPCAST_LENGTH: usize = 32;

/// In an operation on several 16-bit float operands, `f32_scalars` override the rounded values in `inputs`.
///
/// # Safety
/// `out` and the operation's inputs must be contiguous rows of one [`StorageType`] and shape, with `out`
/// disjoint from the inputs. An input row with stride 0 must hold copies of its element for
/// [`BROADCAST_BYTES`] or for the whole row.
pub unsafe fn apply_op<S: Simd + F32x8Ops>(
    simd: S,
    op: Elementwise,
    inputs: &[Block; 3],
    f32_scalars: &[Option<f32>; 3],
    out: &Block,
) {
    use Elementwise::*;

    /// Instantiates the loop for each listed type, with `L` bound to its compute type.
    macro_rules! dispatch_op {
        (float $($rest:tt)*) => { dispatch_op!(@[; F16 f16, BF16 bf16, F32 f32, F64 f64] $($rest)*) };
        (compute $($rest:tt)*) => { dispatch_op!(@[] $($rest)*) };
        (|$($x:ident),*| $body:expr) => {
            dispatch_op!(@[; U8 u8, I8 i8, I16 i16, I32 i32, U32 u32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64] |$($x),*| $body)
        };
        (@[$($types:tt)*] |$($x:ident),*| $body:expr) => {
            // SAFETY: the blocks satisfy the precondition of `apply_op`, and `T` is their type.
            dispatch_dtype!(out.dtype, T => unsafe {
                type L = <T as StorageType>::Compute;
                const N: usize = [$(stringify!($x)),*].len();
                apply_to_rows::<T, N>(simd, inputs, f32_scalars, out, #[inline(always)] |[$($x),*]: [L; N]| $body)
            } $($types)*)
        };
    }

    match op {
        Copy => unreachable!("`process_block` performs copies without calling `apply_op`"),
        Neg => dispatch_op!(|x| x.negate()),
        Abs => dispatch_op!(|x| x.absolute()),
        Exp => dispatch_op!(float | x | x.fast_exp::<S>()),
        Log => dispatch_op!(float | x | x.fast_ln::<S>()),
        Sqrt => dispatch_op!(float | x | x.sqrt()),
        Tanh => dispatch_op!(float | x | x.fast_tanh::<S>()),
        Sigmoid => dispatch_op!(float | x | x.scale_sigmoid::<S>(1.0)),
        Silu => dispatch_op!(float | x | x.scale_sigmoid::<S>(x)),
        Gelu => dispatch_op!(float | x | x * x.normal_cdf::<S>()),
        Add => dispatch_op!(|a, b| a.add(b)),
        Sub => dispatch_op!(|a, b| a.sub(b)),
        Mul => dispatch_op!(|a, b| a.mul(b)),
        Div => dispatch_op!(float | a, b | a / b),
        Maximum => dispatch_op!(|a, b| a.max_propagate_nan(b)),
        Minimum => dispatch_op!(|a, b| a.min_propagate_nan(b)),
        Swiglu => dispatch_op!(float | gate, up | gate.scale_sigmoid::<S>(gate) * up),
        Geglu => dispatch_op!(float | gate, up | gate * gate.normal_cdf::<S>() * up),
        Where => dispatch_op!(
            compute | condition,
            a,
            b | if condition != L::ZERO { a } else { b }
        ),
        Fma => dispatch_op!(|a, b, c| a.fma(b, c)),
        Clip => dispatch_op!(|x, low, high| x.max_propagate_nan(low).min_propagate_nan(high)),
    }
}

/// # Safety
/// As [`apply_op`], with `N` inputs of type `T`.
unsafe fn apply_to_rows<T: StorageType, const N: usize>(
    simd: impl Simd + F32x8Ops,
    inputs: &[Block; 3],
    f32_scalars: &[Option<f32>; 3],
    out: &Block,
    op: impl Fn([T::Compute; N]) -> T::Compute,
) {
    let has_f32_scalar = f32_scalars.iter().any(Option::is_some);
    let apply_to_segment = |sources: [*const T; N], destination: *mut T, count: usize| {
        if const { T::IS_HALF && N > 1 } && has_f32_scalar {
            // SAFETY: each pointer addresses `count` elements, a multiple of `UPCAST_LENGTH`.
            return unsafe {
                apply_with_f32_scalars(
                    simd,
                    sources,
                    f32_scalars,
                    from_raw_parts_mut(destination, count),
                    &op,
                )
            };
        }
        simd.with_target_features(
            #[inline(always)]
            // SAFETY: each pointer addresses `count` elements, for 16-bit floats a multiple of `UPCAST_LENGTH`.
            || unsafe {
                // Copied to locals, so that the compiler knows that no store aliases them.
                let (sources, destination, count) = (sources, destination, count);
                if const { !T::IS_HALF } {
                    return apply_to_elements(
                        sources.map(|source| source.cast()),
                        from_raw_parts_mut(destination.cast(), count),
                        &op,
                    );
                }
                for (chunk_index, results) in
                    from_raw_parts_mut(destination.cast(), count / UPCAST_LENGTH)
                        .iter_mut()
                        .enumerate()
                {
                    let (mut operands, mut values) = (
                        [[T::Compute::ZERO; UPCAST_LENGTH]; N],
                        [T::Compute::ZERO; UPCAST_LENGTH],
                    );
                    for index in 0..N {
                        operands[index] = T::upcast_all(
                            simd,
                            *sources[index].add(UPCAST_LENGTH * chunk_index).cast(),
                        );
                    }
                    apply_to_elements(from_fn(|index| operands[index].as_ptr()), &mut values, &op);
                    *results = T::downcast_all(simd, values);
                    prevent_revectorization();
                }
            },
        )
    };
    let columns = out.shape[1];
    let tail_length = if T::IS_HALF {
        columns % UPCAST_LENGTH
    } else {
        0
    };
    let has_broadcast = inputs[..N].iter().any(|input| input.strides[1] == 0);
    let (body_length, segment_length) = (
        columns - tail_length,
        if has_broadcast {
            BROADCAST_BYTES / size_of::<T>()
        } else {
            columns
        },
    );
    for row in 0..out.shape[0] {
        let get_operand_pointers = |column| -> [_; N] {
            from_fn(|index| inputs[index].get_pointer::<T>(row, column).cast_const())
        };
        let mut start = 0;
        while start < body_length {
            apply_to_segment(
                get_operand_pointers(start),
                out.get_pointer(row, start),
                segment_length.min(body_length - start),
            );
            start += segment_length;
        }
        if tail_length > 0 {
            // SAFETY: each input row has `tail_length` elements after `body_length`.
            let tails: [[T; UPCAST_LENGTH]; N] = get_operand_pointers(body_length)
                .map(|pointer| pad_with_zeros(unsafe { from_raw_parts(pointer, tail_length) }));
            let mut results = [T::zeroed(); UPCAST_LENGTH];
            apply_to_segment(
                from_fn(|index| tails[index].as_ptr()),
                results.as_mut_ptr(),
                UPCAST_LENGTH,
            );
            // SAFETY: `row` is a writable row of `out`, which is disjoint from the inputs.
            unsafe { out.get_row_mut(row)[body_length..].copy_from_slice(&results[..tail_length]) };
        }
    }
}

/// The loop for 16-bit floats in which `f32_scalars` replace some of the `operands`.
///
/// # Safety
/// Each operand must have `results.len()` elements, a multiple of [`UPCAST_LENGTH`].
unsafe fn apply_with_f32_scalars<T: StorageType, const N: usize>(
    simd: impl Simd + F32x8Ops,
    operands: [*const T; N],
    f32_scalars: &[Option<f32>; 3],
    results: &mut [T],
    op: &impl Fn([T::Compute; N]) -> T::Compute,
) {
    simd.with_target_features(
        #[inline(always)]
        || {
            let mut upcast: [[T::Compute; UPCAST_LENGTH]; N] =
                from_fn(|index| [bytemuck::cast(f32_scalars[index].unwrap_or(0.0)); UPCAST_LENGTH]);
            // Kept in memory, since the compiler would split conditionally assigned arrays into scalars.
            let upcast = std::hint::black_box(&mut upcast);
            for (chunk_index, results) in results
                .as_chunks_mut::<UPCAST_LENGTH>()
                .0
                .iter_mut()
                .enumerate()
            {
                let mut values = [T::Compute::ZERO; UPCAST_LENGTH];
                // SAFETY: each operand has `UPCAST_LENGTH` elements at this step, as has each row of `upcast`.
                unsafe {
                    for index in 0..N {
                        if f32_scalars[index].is_none() {
                            upcast[index] = T::upcast_all(
                                simd,
                                *operands[index].add(UPCAST_LENGTH * chunk_index).cast(),
                            );
                        }
                    }
                    apply_to_elements(from_fn(|index| upcast[index].as_ptr()), &mut values, op);
                }
                *results = T::downcast_all(simd, values);
                prevent_revectorization();
            }
        },
    );
}

/// # Safety
/// Each operand must have as many elements as `results`.
#[inline(always)]
unsafe fn apply_to_elements<L: ComputeType, const N: usize>(
    operands: [*const L; N],
    results: &mut [L],
    op: &impl Fn([L; N]) -> L,
) {
    for (column, result) in results.iter_mut().enumerate() {
        let mut values = [L::ZERO; N];
        for index in 0..N {
            // SAFETY: `column < results.len()`, and each operand has that many elements.
            values[index] = unsafe { *operands[index].add(column) };
        }
        *result = (*op)(values);
    }
}
