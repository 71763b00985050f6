//! Tensor maps for Hopper's Tensor Memory Accelerator (TMA).

/// A 4-D tensor of 16-bit elements, which TMA loads in boxes of 64 columns with the 128-byte swizzle.
/// Out-of-bounds elements of a box are filled with zeros.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct TensorMapDescriptor {
    pub base_address: u64,
    /// Innermost first: columns, which are contiguous, then rows, then two outer dimensions.
    pub lengths: [u32; 4],
    /// The strides of the dimensions of `lengths[1..]`.
    pub byte_strides: [i64; 3],
    pub box_row_count: u32,
}

/// The opaque `CUtensorMap` that the driver encodes from a [`TensorMapDescriptor`].
pub(crate) type TensorMap = [u64; 16];

impl TensorMapDescriptor {
    /// Whether the tensor satisfies TMA's alignment and size limits.
    pub(in crate::device) fn is_addressable(&self) -> bool {
        let is_valid_stride = |stride: i64| (0..1 << 40).contains(&stride) && stride % 16 == 0;
        // TMA coordinates are i32.
        let is_valid_length = |length: u32| (1..1 << 31).contains(&length);
        self.base_address.is_multiple_of(16)
            && self.byte_strides.into_iter().all(is_valid_stride)
            && self.lengths.into_iter().all(is_valid_length)
    }
}
