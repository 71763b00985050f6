//! Views of tensors that another library describes by a pointer, lengths and strides.

use super::{DType, View, ViewMut};
use crate::descriptor::DynDescriptor;
use crate::device::Stream;
use crate::{Error, Result};

impl<'a> View<'a> {
    /// Views the tensor whose element (0, 0, ...) is at address `origin`, as in DLPack. `strides` are in
    /// elements and may be negative; `None` means row-major.
    ///
    /// # Safety
    /// As [`from_raw_parts`](Self::from_raw_parts), for the memory from the lowest element to the highest.
    #[inline(always)]
    pub unsafe fn from_origin(
        stream: &'a Stream,
        origin: u64,
        dtype: DType,
        lengths: &[i64],
        strides: Option<&[i64]>,
    ) -> Result<Self> {
        let packed;
        let strides = match strides {
            Some(strides) => strides,
            None => {
                packed = DynDescriptor::packed(lengths)?;
                packed.strides()
            }
        };
        let layout = DynDescriptor::strided(lengths, strides)?;
        let (base, bytes) = compute_byte_span(origin, dtype, &layout)?;
        let layout = layout.with_offset(-layout.lowest_offset())?;
        // SAFETY: the caller guarantees that the `bytes` bytes at `base` are one readable allocation.
        unsafe { Self::from_raw_parts(stream, base, bytes, dtype, layout) }
    }
}

impl<'a> ViewMut<'a> {
    /// As [`View::from_origin`], for writing.
    ///
    /// # Safety
    /// As [`from_raw_parts`](Self::from_raw_parts), for the memory from the lowest element to the highest.
    #[inline]
    pub unsafe fn from_origin(
        stream: &'a Stream,
        origin: u64,
        dtype: DType,
        lengths: &[i64],
        strides: Option<&[i64]>,
    ) -> Result<Self> {
        // SAFETY: this function's precondition includes that of `View::from_origin`.
        Self::from_exclusive_view(unsafe {
            View::from_origin(stream, origin, dtype, lengths, strides)?
        })
    }
}

/// Returns the address of the lowest element, and the byte count from there to the end of the highest.
#[inline]
fn compute_byte_span(origin: u64, dtype: DType, layout: &DynDescriptor) -> Result<(u64, usize)> {
    if layout.is_empty() {
        return Ok((origin, 0));
    }
    let (origin_offset, bytes) = (
        -layout.lowest_offset(),
        layout.byte_span(dtype.bytes())? as u64,
    );
    let base = origin.checked_sub(origin_offset as u64 * dtype.bytes() as u64);
    match base.filter(|&base| base != 0 && base.checked_add(bytes).is_some()) {
        Some(base) => Ok((base, bytes as usize)),
        None => Err(Error::Argument {
            name: "data",
            value: format!("{origin:#x}"),
            expected: format!("it must be an address inside a tensor of {bytes} bytes"),
        }),
    }
}
