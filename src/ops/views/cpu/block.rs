//! Two-dimensional blocks of a view, and copies between them.

use std::ptr::with_exposed_provenance_mut;

use super::convert::convert_block;
use super::parallel::{BlockBuffer, MAX_BLOCK_ELEMENTS};
use super::reduce_loops::prevent_revectorization;
use crate::DType;
use crate::cpu::simd::F32x8Ops;
use crate::ops::views::plan::TensorRef;

/// Shorter rows are packed together, since the per-row overhead would dominate.
pub const MIN_ROW_LENGTH: usize = 32;
pub const PREFETCH_DISTANCE_BYTES: usize = 4096;

/// A 2-D strided view of host memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Block {
    pub address: usize,
    pub dtype: DType,
    /// `[row_count, column_count]`.
    pub shape: [usize; 2],
    pub strides: [i64; 2],
}

impl Block {
    /// The block that starts `offset` elements from the origin of `tensor`.
    pub fn from_tensor(
        tensor: &TensorRef,
        offset: i64,
        shape: [usize; 2],
        strides: [i64; 2],
    ) -> Self {
        let address = tensor
            .origin
            .wrapping_add_signed(offset * tensor.dtype.bytes() as i64);
        Self {
            address: address as usize,
            dtype: tensor.dtype,
            shape,
            strides,
        }
    }

    /// A packed block at the start of `buffer`.
    pub fn from_buffer(buffer: &mut BlockBuffer, dtype: DType, shape: [usize; 2]) -> Self {
        assert!(shape[0] * shape[1] <= MAX_BLOCK_ELEMENTS);
        let address = buffer.words.as_mut_ptr().expose_provenance();
        Self {
            address,
            dtype,
            shape,
            strides: [shape[1] as i64, 1],
        }
    }

    pub fn transposed(self) -> Self {
        let ([rows, columns], [row_stride, column_stride]) = (self.shape, self.strides);
        Self {
            shape: [columns, rows],
            strides: [column_stride, row_stride],
            ..self
        }
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.strides[1] == 1 || self.shape[1] == 1
    }

    pub fn is_packed(&self) -> bool {
        self.has_contiguous_rows()
            && (self.strides[0] == self.shape[1] as i64 || self.shape[0] == 1)
    }

    /// Reshapes a packed block to one row.
    pub fn flatten(self) -> Self {
        Self {
            shape: [1, self.shape[0] * self.shape[1]],
            strides: [0, 1],
            ..self
        }
    }

    /// `T` must have the size of the block's elements.
    #[inline(always)]
    pub fn get_pointer<T>(&self, row: usize, column: usize) -> *mut T {
        let [row_stride, column_stride] = self.strides.map(|stride| stride as usize);
        let offset = row
            .wrapping_mul(row_stride)
            .wrapping_add(column.wrapping_mul(column_stride));
        with_exposed_provenance_mut::<T>(self.address).wrapping_add(offset)
    }

    /// # Safety
    /// The block must have contiguous rows of `T`. `row` must be in bounds, and not be written during `'a`.
    #[inline(always)]
    pub unsafe fn get_row<'a, T>(&self, row: usize) -> &'a [T] {
        // SAFETY: the caller guarantees that the row is `shape[1]` contiguous, readable elements of `T`.
        unsafe { std::slice::from_raw_parts(self.get_pointer(row, 0), self.shape[1]) }
    }

    /// # Safety
    /// As [`get_row`](Self::get_row). The row must also be writable, and nothing else may read it during `'a`.
    #[inline(always)]
    pub unsafe fn get_row_mut<'a, T>(&self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller guarantees exclusive access to the row's `shape[1]` contiguous elements of `T`.
        unsafe { std::slice::from_raw_parts_mut(self.get_pointer(row, 0), self.shape[1]) }
    }

    /// Whether the block has contiguous rows of `dtype`, with no gaps between them if `must_be_packed`.
    pub fn is_directly_usable(&self, dtype: DType, must_be_packed: bool) -> bool {
        self.dtype == dtype
            && if must_be_packed {
                self.is_packed()
            } else {
                self.has_contiguous_rows()
            }
    }

    /// Returns `self` if it [`is_directly_usable`](Self::is_directly_usable), else a packed copy in `buffer`.
    ///
    /// # Safety
    /// The block must be readable.
    pub unsafe fn load(
        self,
        dtype: DType,
        must_be_packed: bool,
        buffer: &mut BlockBuffer,
        scratch: &mut BlockBuffer,
    ) -> Self {
        if self.is_directly_usable(dtype, must_be_packed) {
            return self;
        }
        let staged = Self::from_buffer(buffer, dtype, self.shape);
        // SAFETY: `self` is readable, and `staged` is packed and borrowed exclusively.
        unsafe { copy_and_convert(self, staged, scratch) };
        staged
    }
}

/// Prefetches `count` elements, `PREFETCH_DISTANCE_BYTES` ahead of `first`. The hardware prefetcher stops at
/// page boundaries.
#[inline(always)]
pub fn prefetch_stream<T>(simd: impl F32x8Ops, first: *const T, count: usize) {
    const CACHE_LINE_BYTES: usize = 64;

    for line in 0..(count * size_of::<T>()).div_ceil(CACHE_LINE_BYTES) {
        simd.prefetch(
            first
                .addr()
                .wrapping_add(PREFETCH_DISTANCE_BYTES + line * CACHE_LINE_BYTES),
        );
    }
}

/// Copies between blocks of one shape, converting the type.
///
/// # Safety
/// `source` must be readable and `destination` writable. They must be disjoint, and one must be packed.
pub unsafe fn copy_and_convert(source: Block, destination: Block, scratch: &mut BlockBuffer) {
    // SAFETY: each call is between `source`, `destination` and the exclusively borrowed `scratch`.
    unsafe {
        if source.dtype == destination.dtype {
            copy_block(source, destination);
        } else if source.is_packed() && destination.is_packed() {
            convert_block(source.flatten(), destination.flatten());
        } else if source.shape[1] >= MIN_ROW_LENGTH
            && source.has_contiguous_rows()
            && destination.has_contiguous_rows()
        {
            convert_block(source, destination);
        } else if destination.is_packed() {
            let gathered = Block::from_buffer(scratch, source.dtype, source.shape);
            copy_block(source, gathered);
            convert_block(gathered.flatten(), destination.flatten());
        } else {
            let converted = Block::from_buffer(scratch, destination.dtype, destination.shape);
            convert_block(source.flatten(), converted.flatten());
            copy_block(converted, destination);
        }
    }
}

/// Copies between blocks of one shape and type.
///
/// # Safety
/// `source` must be readable and `destination` writable, and they must be disjoint.
pub unsafe fn copy_block(mut source: Block, mut destination: Block) {
    if destination.strides[0] == 1 && destination.strides[1] != 1 {
        (source, destination) = (source.transposed(), destination.transposed());
    }
    // SAFETY: the caller guarantees that the blocks are valid and disjoint; the match selects their element size.
    unsafe {
        with_simd!(simd => match destination.dtype.bytes() {
            1 => copy_as::<u8>(simd, source, destination),
            2 => copy_as::<u16>(simd, source, destination),
            4 => copy_as::<u32>(simd, source, destination),
            _ => copy_as::<u64>(simd, source, destination),
        });
    }
}

/// # Safety
/// As [`copy_block`], and the elements must have the size of `T`.
#[inline(always)]
unsafe fn copy_as<T: Copy>(simd: impl F32x8Ops, source: Block, destination: Block) {
    let [rows, columns] = destination.shape;
    let is_row_wise = destination.strides[1] == 1 && columns >= 8;
    // SAFETY: every index is inside the blocks' shape.
    unsafe {
        match source.strides {
            [_, 1] if is_row_wise => {
                for row in 0..rows {
                    copy_row(source.get_row::<T>(row), destination.get_row_mut(row));
                }
            }
            [_, -1] if is_row_wise => {
                for row in 0..rows {
                    let reversed = std::slice::from_raw_parts(
                        source.get_pointer::<T>(row, columns - 1),
                        columns,
                    );
                    for (destination, source) in destination
                        .get_row_mut(row)
                        .iter_mut()
                        .zip(reversed.iter().rev())
                    {
                        *destination = *source;
                    }
                }
            }
            [_, 2] if is_row_wise => {
                for row in 0..rows {
                    let first = source.get_pointer::<T>(row, 0);
                    for (column, destination) in destination.get_row_mut(row).iter_mut().enumerate()
                    {
                        *destination = *first.add(2 * column);
                    }
                }
            }
            [_, 0] if is_row_wise => {
                for row in 0..rows {
                    destination
                        .get_row_mut::<T>(row)
                        .fill(*source.get_pointer(row, 0));
                }
            }
            [1, _] if is_row_wise && rows >= 8 => {
                // The last 8 x 8 tile in each dimension overlaps the previous one.
                for column in (0..columns).step_by(8).map(|first| first.min(columns - 8)) {
                    for row in (0..rows).step_by(8).map(|first| first.min(rows - 8)) {
                        transpose_8x8::<T>(simd, &source, &destination, [row, column], 8);
                    }
                }
            }
            _ => {
                // If short columns are packed, an 8-element load may extend into the following columns.
                let mut column = 0;
                if size_of::<T>() < 8 && is_row_wise && source.strides == [1, rows as i64] {
                    while column + 16 <= columns {
                        prefetch_stream(simd, source.get_pointer::<T>(0, column), 8 * rows);
                        transpose_8x8::<T>(simd, &source, &destination, [0, column], rows);
                        column += 8;
                    }
                }
                let [source, destination] = [source, destination].map(|block| Block {
                    address: block.get_pointer::<T>(0, column).addr(),
                    shape: [rows, columns - column],
                    ..block
                });
                let should_transpose = columns < 8 && rows > columns;
                let (source, destination) = if should_transpose {
                    (source.transposed(), destination.transposed())
                } else {
                    (source, destination)
                };
                for row in 0..destination.shape[0] {
                    for column in 0..destination.shape[1] {
                        *destination.get_pointer::<T>(row, column) =
                            *source.get_pointer(row, column);
                    }
                }
            }
        }
    }
}

/// Copies at least 8 elements. Below 16 KiB a loop is faster than `memcpy`, whose string instructions have a
/// high startup latency.
#[inline(always)]
fn copy_row<T: Copy>(source: &[T], destination: &mut [T]) {
    #[inline(always)]
    fn copy_chunks<T: Copy, const W: usize>(source: &[T], destination: &mut [T]) {
        for (destination, source) in destination
            .as_chunks_mut::<W>()
            .0
            .iter_mut()
            .zip(source.as_chunks().0)
        {
            *destination = *source;
            prevent_revectorization();
        }
        if let (Some(destination), Some(source)) =
            (destination.last_chunk_mut::<W>(), source.last_chunk())
        {
            *destination = *source;
        }
    }
    match size_of::<T>() {
        _ if size_of_val(destination) >= 1 << 14 => destination.copy_from_slice(source),
        1 if destination.len() >= 64 => copy_chunks::<T, 64>(source, destination),
        2 if destination.len() >= 32 => copy_chunks::<T, 32>(source, destination),
        _ => copy_chunks::<T, 8>(source, destination),
    }
}

/// Transposes 8 x 8 bytes, one line per word, by swapping off-diagonal blocks of size 4, 2 and 1.
#[inline(always)]
fn transpose_bytes(mut lines: [u64; 8]) -> [u64; 8] {
    for (half_size, mask) in [
        (4, 0xffff_ffff),
        (2, 0xffff_0000_ffff),
        (1, 0xff_00ff_00ff_00ff),
    ] {
        for pair in 0..4 {
            let upper = pair / half_size * 2 * half_size + pair % half_size;
            let difference = (lines[upper] >> (8 * half_size) ^ lines[upper + half_size]) & mask;
            lines[upper] ^= difference << (8 * half_size);
            lines[upper + half_size] ^= difference;
        }
    }
    lines
}

/// Copies `rows` x 8 elements from contiguous columns of `source` to contiguous rows of `destination`.
///
/// # Safety
/// As [`copy_as`], and 8 elements from the start of each column must lie in `source`. `rows` may be below 8
/// only for elements smaller than 8 bytes.
#[inline(always)]
unsafe fn transpose_8x8<T: Copy>(
    simd: impl F32x8Ops,
    source: &Block,
    destination: &Block,
    [row, column]: [usize; 2],
    rows: usize,
) {
    let get_source = |line: usize| source.get_pointer::<T>(row, column + line);
    let get_destination = |line: usize| destination.get_pointer::<T>(row + line, column);
    // SAFETY: each access is 8 contiguous elements inside its block, and only bit patterns are moved.
    unsafe {
        if size_of::<T>() == 1 {
            let lines = std::array::from_fn(|line| u64::from_le_bytes(*get_source(line).cast()));
            for (line, bytes) in transpose_bytes(lines).into_iter().enumerate().take(rows) {
                *get_destination(line).cast() = bytes.to_le_bytes();
            }
            return;
        } else if size_of::<T>() == 8 {
            for line in 0..8 {
                *get_destination(line).cast::<[T; 8]>() =
                    std::array::from_fn(|index| *get_source(index).add(line));
            }
            return;
        }
        let mut matrix = [[0.0; 8]; 8];
        for (line, words) in matrix.iter_mut().enumerate() {
            *words = match size_of::<T>() {
                2 => simd.upcast_bf16(*get_source(line).cast()),
                _ => *get_source(line).cast(),
            };
        }
        for (line, words) in simd.transpose(matrix).into_iter().enumerate() {
            match size_of::<T>() {
                _ if line >= rows => {}
                2 => *get_destination(line).cast() = simd.truncate_to_bf16(words),
                _ => *get_destination(line).cast() = words,
            }
        }
    }
}
