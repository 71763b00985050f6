//! Loads and stores along `head_dim`, for any stride, in vectors of eight elements.

use std::mem::MaybeUninit;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use bytemuck::{Pod, cast_slice_mut};

use super::formats::FloatFormat;
use super::simd::F32x8Ops;
use crate::DType;

const CACHE_LINE_BYTES: usize = 64;
/// The size of the innermost dimension `x` of a five-dimensional KV cache.
const BLOCK_BYTES: usize = 16;

/// The maximum `head_dim` of any operation.
pub const MAX_HEAD_DIM: usize = 4096;

pub type MaxHeadBuffer = [[f32; 8]; MAX_HEAD_DIM / 8];

/// The type, length and strides of a tensor's `head_dim` dimension.
#[derive(Clone, Copy)]
pub struct HeadLayout {
    pub dtype: DType,
    /// `head_dim / 8`.
    vector_count: usize,
    byte_stride: isize,
    /// The additional offset per `BLOCK_BYTES` of elements. 0 except in a five-dimensional K cache.
    block_byte_stride: isize,
    is_contiguous: bool,
}

impl HeadLayout {
    #[inline(always)]
    pub fn new(dtype: DType, head_dim: u32, byte_stride: i64) -> Self {
        Self::with_block_stride(dtype, head_dim, byte_stride, 0)
    }

    #[inline(always)]
    pub fn with_block_stride(
        dtype: DType,
        head_dim: u32,
        byte_stride: i64,
        block_byte_stride: i64,
    ) -> Self {
        Self {
            dtype,
            vector_count: head_dim as usize / 8,
            byte_stride: byte_stride as isize,
            block_byte_stride: block_byte_stride as isize,
            is_contiguous: byte_stride == dtype.bytes() as i64 && block_byte_stride == 0,
        }
    }

    #[inline(always)]
    pub fn is_contiguous(&self) -> bool {
        self.is_contiguous
    }

    /// Returns the head at `address`: borrowed if it is contiguous, else gathered into `scratch`.
    ///
    /// # Safety
    /// `address` must be the start of a readable head of `F::Element` with this layout.
    #[inline(always)]
    pub unsafe fn read<'a, F: FloatFormat>(
        &self,
        _: F,
        address: u64,
        scratch: &'a mut [[f32; 8]],
    ) -> &'a [[F::Element; 8]] {
        let base = with_exposed_provenance::<F::Element>(address as usize);
        if self.is_contiguous {
            // SAFETY: the head is `vector_count` contiguous vectors of aligned elements.
            return unsafe { std::slice::from_raw_parts(base.cast(), self.vector_count) };
        }
        let gathered = &mut cast_slice_mut::<_, [F::Element; 8]>(scratch)[..self.vector_count];
        // SAFETY: `base` is the start of a readable head, and `gathered` has `vector_count` vectors.
        unsafe { self.gather(base, gathered) };
        gathered
    }

    /// # Safety
    /// `base` must be the start of a readable head with this layout, of `vectors.len()` vectors.
    #[inline(never)]
    unsafe fn gather<T: Pod>(&self, base: *const T, vectors: &mut [[T; 8]]) {
        let is_vector_contiguous = self.has_contiguous_vectors::<T>();
        for (index, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: each offset is that of an aligned element of the head.
            unsafe {
                let base = base.byte_offset(self.compute_byte_offset::<T>(8 * index));
                if is_vector_contiguous {
                    *vector = base.cast::<[T; 8]>().read();
                } else {
                    for (element_index, element) in vector.iter_mut().enumerate() {
                        *element = base
                            .byte_offset(self.compute_byte_offset::<T>(element_index))
                            .read();
                    }
                }
            }
        }
    }

    /// Upcasts into `rows` the eight interleaved heads that start at consecutive elements from `address`.
    ///
    /// # Safety
    /// All eight heads must meet the precondition of [`read`](Self::read).
    #[inline(always)]
    pub unsafe fn upcast_transposed<F: FloatFormat, const VECTOR_COUNT: usize>(
        &self,
        ops: impl F32x8Ops,
        format: F,
        address: u64,
        rows: &mut [[[f32; 8]; VECTOR_COUNT]],
    ) {
        let base = with_exposed_provenance::<[F::Element; 8]>(address as usize);
        for vector_index in 0..self.vector_count.min(VECTOR_COUNT) {
            let mut matrix = [[0.0; 8]; 8];
            for (element_index, vector) in matrix.iter_mut().enumerate() {
                let offset =
                    self.compute_byte_offset::<F::Element>(8 * vector_index + element_index);
                // SAFETY: the eight elements at `offset` are one element of each readable head.
                *vector = format.upcast(ops, unsafe { *base.byte_offset(offset) });
            }
            for (row, vector) in rows[..8].iter_mut().zip(ops.transpose(matrix)) {
                row[vector_index] = vector;
            }
        }
    }

    #[inline(always)]
    fn compute_byte_offset<T>(&self, element_index: usize) -> isize {
        element_index as isize * self.byte_stride
            + (element_index * size_of::<T>() / BLOCK_BYTES) as isize * self.block_byte_stride
    }

    /// Whether the eight elements of each vector are adjacent in memory.
    #[inline(always)]
    fn has_contiguous_vectors<T>(&self) -> bool {
        self.byte_stride == size_of::<T>() as isize
            && (self.block_byte_stride == 0 || size_of::<[T; 8]>() <= BLOCK_BYTES)
    }

    /// Prefetches the head at `address`. In a five-dimensional cache, adjacent heads share cache lines, so
    /// only the first head of a line issues prefetches.
    #[inline(always)]
    pub fn prefetch(&self, ops: impl F32x8Ops, address: u64) {
        let address = address as usize;
        if self.is_contiguous
            || (self.byte_stride == BLOCK_BYTES as isize && address.is_multiple_of(BLOCK_BYTES))
        {
            let end = address + 8 * self.vector_count * self.byte_stride as usize;
            let mut line_address = address / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
            while line_address < end {
                ops.prefetch(line_address);
                line_address += CACHE_LINE_BYTES;
            }
        } else if self.block_byte_stride != 0 && address % CACHE_LINE_BYTES < BLOCK_BYTES {
            for block in 0..8 * self.vector_count * self.dtype.bytes() / BLOCK_BYTES {
                ops.prefetch(address.wrapping_add_signed(
                    block as isize * (self.block_byte_stride + BLOCK_BYTES as isize),
                ));
            }
        }
    }

    /// Writes the head at `address`. `fill` must set every vector of its argument.
    ///
    /// # Safety
    /// `address` must be the start of a writable head of `T` with this layout, and nothing else may access
    /// that head during the call.
    #[inline(always)]
    pub unsafe fn write<T: Pod>(&self, address: u64, fill: impl FnOnce(&mut [[T; 8]])) {
        let (base, mut scratch) = (
            with_exposed_provenance_mut::<T>(address as usize),
            MaybeUninit::<MaxHeadBuffer>::uninit(),
        );
        // SAFETY: `vectors` points to the exclusive head, or to a zeroed prefix of `scratch`.
        unsafe {
            let mut vectors = base.cast::<[T; 8]>();
            if !self.is_contiguous {
                assert!(self.vector_count * size_of::<[T; 8]>() <= size_of::<MaxHeadBuffer>());
                vectors = scratch.as_mut_ptr().cast();
                vectors.write_bytes(0, self.vector_count);
            }
            let vectors = std::slice::from_raw_parts_mut(vectors, self.vector_count);
            fill(vectors);
            if !self.is_contiguous {
                self.scatter(vectors, base);
            }
        }
    }

    /// # Safety
    /// `base` must be the start of an exclusive, writable head with this layout, of `vectors.len()` vectors.
    #[inline(never)]
    unsafe fn scatter<T: Pod>(&self, vectors: &[[T; 8]], base: *mut T) {
        let is_vector_contiguous = self.has_contiguous_vectors::<T>();
        for (index, vector) in vectors.iter().enumerate() {
            // SAFETY: each offset is that of an aligned element of the head.
            unsafe {
                let base = base.byte_offset(self.compute_byte_offset::<T>(8 * index));
                if is_vector_contiguous {
                    base.cast::<[T; 8]>().write(*vector);
                } else {
                    for (element_index, &element) in vector.iter().enumerate() {
                        base.byte_offset(self.compute_byte_offset::<T>(element_index))
                            .write(element);
                    }
                }
            }
        }
    }

    /// Writes `factor` times the first `head_dim` elements of `row` to the head at `address`.
    ///
    /// # Safety
    /// As [`write`](Self::write), for elements of `format`.
    #[inline(always)]
    pub unsafe fn store_scaled(
        &self,
        ops: impl F32x8Ops,
        format: impl FloatFormat,
        row: &[[f32; 8]],
        factor: f32,
        address: u64,
    ) {
        // SAFETY: the caller guarantees that the head is writable and exclusive.
        unsafe {
            self.write(
                address,
                #[inline(always)]
                |vectors| {
                    for (vector, &values) in vectors.iter_mut().zip(row) {
                        *vector = format.downcast(ops, ops.mul_scalar(values, factor));
                    }
                },
            )
        };
    }
}
