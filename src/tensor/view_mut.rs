//! Writable views.

use std::marker::PhantomData;

use super::{DType, Element, View};
use crate::Result;
use crate::descriptor::{DescriptorError, DynDescriptor};
use crate::device::Stream;

/// An exclusively borrowed tensor: a [`View`] in which no two indices share an element.
#[derive(Debug)]
pub struct ViewMut<'a> {
    view: View<'a>,
    exclusive: PhantomData<&'a mut [u8]>,
}

impl<'a> ViewMut<'a> {
    /// Views host memory through a descriptor.
    pub fn new<T: Element>(
        data: &'a mut [T],
        descriptor: impl Into<DynDescriptor>,
    ) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice_mut(data), T::DTYPE, descriptor)
    }

    /// Views `data` as a row-major tensor. The product of `lengths` must equal `data.len()`.
    pub fn packed<T: Element>(data: &'a mut [T], lengths: &[i64]) -> Result<Self> {
        let descriptor = *View::packed(data, lengths)?.descriptor();
        Self::new(data, descriptor)
    }

    /// Views untyped host memory.
    pub fn from_bytes(
        data: &'a mut [u8],
        dtype: DType,
        descriptor: impl Into<DynDescriptor>,
    ) -> Result<Self> {
        let base = data.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the slice is writable host memory, and is borrowed exclusively for `'a`.
        unsafe { Self::from_raw_parts(Stream::cpu(), base, data.len(), dtype, descriptor) }
    }

    /// Views externally allocated memory. The offsets of `descriptor` are relative to `base`.
    ///
    /// # Safety
    /// As [`View::from_raw_parts`]. The memory must also be writable, and nothing else may read the
    /// view's elements except in stream order.
    pub unsafe fn from_raw_parts(
        stream: &'a Stream,
        base: u64,
        capacity_bytes: usize,
        dtype: DType,
        descriptor: impl Into<DynDescriptor>,
    ) -> Result<Self> {
        // SAFETY: this function's precondition includes that of `View::from_raw_parts`.
        Self::from_exclusive_view(unsafe {
            View::from_raw_parts(stream, base, capacity_bytes, dtype, descriptor)?
        })
    }

    /// Makes `view` writable. Fails if its layout overlaps itself.
    ///
    /// # Safety
    /// The elements of `view` must be writable, and nothing else may read them except in stream order.
    #[inline]
    pub unsafe fn from_view(view: View<'a>) -> Result<Self> {
        Self::from_exclusive_view(view)
    }

    #[inline]
    pub(super) fn from_exclusive_view(view: View<'a>) -> Result<Self> {
        view.descriptor().check_no_overlap()?;
        Ok(Self {
            view,
            exclusive: PhantomData,
        })
    }

    /// Views the same allocation through a transformed descriptor, which must not overlap itself.
    pub fn map(
        self,
        transform: impl FnOnce(DynDescriptor) -> Result<DynDescriptor, DescriptorError>,
    ) -> Result<Self> {
        Self::from_exclusive_view(self.view.map(transform)?)
    }

    /// Selects indices 0 and 1 of `dim`, which must have length 2: K and V of a `[pages, 2, ...]` cache.
    /// Each result borrows only its own elements, so [`map`](Self::map) can only reshape it.
    pub fn split_pair(self, dim: usize) -> Result<[Self; 2]> {
        if self.view.lengths().get(dim) != Some(&2) {
            return Err(self
                .view
                .make_shape_error("view", format!("its dimension {dim} must have length 2")));
        }
        let select_half = |index| -> Result<Self> {
            let mut view = self
                .view
                .map_within_elements(|layout| layout.select(dim, index))?;
            view.borrows_whole_allocation = false;
            Self::from_exclusive_view(view)
        };
        Ok([select_half(0)?, select_half(1)?])
    }

    /// A read-only view of the same elements.
    #[inline]
    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// The same elements under a shorter borrow, so that `self` can be used again.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut {
            view: self.view,
            exclusive: PhantomData,
        }
    }

    /// Overwrites the elements, in row-major order, with host data.
    pub fn copy_from_slice<T: Element>(&mut self, values: &[T]) -> Result<()> {
        self.view.check_element_count::<T>(values.len())?;
        let (segment_bytes, addresses) = self.view.iter_contiguous_segments()?;
        for (segment, address) in bytemuck::cast_slice(values)
            .chunks_exact(segment_bytes)
            .zip(addresses)
        {
            // SAFETY: each segment consists of elements of this view, which is borrowed exclusively.
            unsafe { self.view.stream().upload(segment, address)? };
        }
        Ok(())
    }
}
