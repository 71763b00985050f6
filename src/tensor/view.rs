//! Read-only views.

use std::borrow::Cow;
use std::fmt;

use super::{DType, Element};
use crate::abi::hiptile_strided4;
use crate::descriptor::{DescriptorError, DynDescriptor};
use crate::device::{Device, Stream, allocate_zeroed_vec};
use crate::{Error, Result};

/// A borrowed tensor: an allocation on a stream, an element type and a descriptor.
///
/// Every element that the descriptor addresses is aligned and lies inside the allocation.
#[derive(Clone, Copy)]
pub struct View<'a> {
    stream: &'a Stream,
    base: u64,
    capacity_bytes: usize,
    dtype: DType,
    descriptor: DynDescriptor,
    /// If false, the borrow covers only the view's elements, and not the memory between them.
    pub(super) borrows_whole_allocation: bool,
}

impl<'a> View<'a> {
    /// Views host memory through a descriptor.
    pub fn new<T: Element>(data: &'a [T], descriptor: impl Into<DynDescriptor>) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(data), T::DTYPE, descriptor)
    }

    /// Views `data` as a row-major tensor. The product of `lengths` must equal `data.len()`.
    pub fn packed<T: Element>(data: &'a [T], lengths: &[i64]) -> Result<Self> {
        let view = Self::new(data, DynDescriptor::packed(lengths)?)?;
        view.check_element_count::<T>(data.len())?;
        Ok(view)
    }

    /// Views untyped host memory, such as a mapped file.
    pub fn from_bytes(
        data: &'a [u8],
        dtype: DType,
        descriptor: impl Into<DynDescriptor>,
    ) -> Result<Self> {
        let base = data.as_ptr().expose_provenance() as u64;
        // SAFETY: the slice is readable host memory, and is borrowed for `'a`.
        unsafe { Self::from_raw_parts(Stream::cpu(), base, data.len(), dtype, descriptor) }
    }

    /// Views externally allocated memory. The offsets of `descriptor` are relative to `base`.
    ///
    /// # Safety
    /// `capacity_bytes` bytes at `base` must be one allocation that the stream's device can read. It
    /// must stay allocated, and the view's elements must be written only in stream order, until `'a`
    /// has ended and all work queued on the view is done.
    #[inline]
    pub unsafe fn from_raw_parts(
        stream: &'a Stream,
        base: u64,
        capacity_bytes: usize,
        dtype: DType,
        descriptor: impl Into<DynDescriptor>,
    ) -> Result<Self> {
        let descriptor = descriptor.into();
        if capacity_bytes > 0 && !base.is_multiple_of(dtype.bytes() as u64) {
            return Err(Error::Misaligned {
                address: base,
                dtype,
            });
        }
        Error::check_limit(
            "an allocation's size in bytes",
            capacity_bytes as u128,
            i64::MAX as u128,
        )?;
        descriptor.check_inside((capacity_bytes / dtype.bytes()) as i64)?;
        Ok(Self {
            stream,
            base,
            capacity_bytes,
            dtype,
            descriptor,
            borrows_whole_allocation: true,
        })
    }

    /// Views the same allocation through a transformed descriptor, as in `view.map(|d| d.slice(1, 0, 16))`.
    pub fn map(
        self,
        transform: impl FnOnce(DynDescriptor) -> Result<DynDescriptor, DescriptorError>,
    ) -> Result<Self> {
        let view = self.map_within_elements(transform)?;
        if !self.borrows_whole_allocation
            && view.descriptor.coalesce() != self.descriptor.coalesce()
        {
            return Err(self.make_shape_error(
                "view",
                "it borrows only its elements, so it can only be reshaped",
            ));
        }
        Ok(view)
    }

    /// Like [`map`](Self::map), for a `transform` whose result addresses only elements of `self`.
    pub(crate) fn map_within_elements(
        self,
        transform: impl FnOnce(DynDescriptor) -> Result<DynDescriptor, DescriptorError>,
    ) -> Result<Self> {
        let descriptor = transform(self.descriptor)?;
        let borrows_whole_allocation = self.borrows_whole_allocation;
        // SAFETY: the allocation, its stream and the borrow are those of `self`.
        let view = unsafe {
            Self::from_raw_parts(
                self.stream,
                self.base,
                self.capacity_bytes,
                self.dtype,
                descriptor,
            )?
        };
        Ok(Self {
            borrows_whole_allocation,
            ..view
        })
    }

    /// The stream that the allocation belongs to.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The device that holds the elements.
    #[inline]
    pub fn device(&self) -> Device {
        self.stream.device()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The layout, in elements from the allocation's start.
    pub fn descriptor(&self) -> &DynDescriptor {
        &self.descriptor
    }

    /// The length of each dimension.
    #[inline]
    pub fn lengths(&self) -> &[i64] {
        self.descriptor.lengths()
    }

    /// The address of the allocation. The descriptor's offsets are relative to it.
    pub fn base(&self) -> u64 {
        self.base
    }

    /// The addresses from the lowest element's first byte to just past the highest element.
    #[inline]
    pub fn span(&self) -> std::ops::Range<u64> {
        let begin = self.get_address(self.descriptor.lowest_offset());
        begin..begin + self.descriptor.element_space_size() as u64 * self.dtype.bytes() as u64
    }

    /// Copies the elements to the host in row-major order, after the work queued on the stream.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        /// A GPU view whose span exceeds this multiple of its element count is copied segment by segment.
        const MAX_SPAN_PER_ELEMENT: i64 = 16;

        let (element_count, span) = (
            self.descriptor.elements(),
            self.descriptor.element_space_size(),
        );
        self.check_element_count::<T>(element_count as usize)?;
        let mut values = allocate_zeroed_vec::<T>(element_count as usize)?;
        if self.device().is_cpu()
            || self.descriptor.is_packed()
            || span / MAX_SPAN_PER_ELEMENT > element_count
        {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
            let (segment_bytes, addresses) = self.iter_contiguous_segments()?;
            for (segment, address) in bytes.chunks_exact_mut(segment_bytes).zip(addresses) {
                // SAFETY: each segment consists of elements of this view.
                unsafe { self.stream.download(address, segment)? };
            }
        } else {
            let lowest = self.descriptor.lowest_offset();
            // Download the whole span in stream order, then gather the elements on the host.
            let span_data =
                self.map_within_elements(|_| DynDescriptor::packed(&[span])?.with_offset(lowest))?;
            let span_data = span_data.to_vec::<T>()?;
            for (value, offset) in values.iter_mut().zip(self.descriptor.offsets()) {
                *value = span_data[(offset - lowest) as usize];
            }
        }
        Ok(values)
    }

    /// Reinterprets a one-byte type, such as bool or fp8, as u8. Other types are unchanged.
    #[must_use]
    pub fn as_bytes(self) -> Self {
        let dtype = if self.dtype.bytes() == 1 {
            DType::U8
        } else {
            self.dtype
        };
        Self { dtype, ..self }
    }

    /// Returns the elements in row-major order in host memory. Borrows a packed host view, copies any other.
    pub(crate) fn read_to_host<T: Element>(&self) -> Result<Cow<'a, [T]>> {
        if !self.device().is_cpu() || !self.descriptor.is_packed() || self.descriptor.is_empty() {
            return self.to_vec().map(Cow::Owned);
        }
        self.check_dtype("tensor", T::DTYPE)?;
        let pointer = std::ptr::with_exposed_provenance(self.span().start as usize);
        // SAFETY: a packed host view is `elements()` contiguous, aligned values of `T`, borrowed for `'a`.
        Ok(Cow::Borrowed(unsafe {
            std::slice::from_raw_parts(pointer, self.descriptor.elements() as usize)
        }))
    }

    /// Splits the view into equal contiguous segments in row-major order. Returns the size of one in bytes
    /// and their addresses.
    pub(super) fn iter_contiguous_segments(
        &self,
    ) -> Result<(usize, impl Iterator<Item = u64> + use<'a>)> {
        let coalesced = self.descriptor.coalesce();
        let (outer, segment_length) = match (coalesced.lengths().last(), coalesced.strides().last())
        {
            (Some(&length), Some(1)) if !coalesced.is_empty() => {
                (coalesced.select(coalesced.rank() - 1, 0)?, length)
            }
            _ => (coalesced, 1),
        };
        let view = *self;
        let addresses = outer.offsets().map(move |offset| view.get_address(offset));
        Ok((segment_length as usize * self.dtype.bytes(), addresses))
    }

    #[inline]
    fn get_address(&self, offset: i64) -> u64 {
        // The offset of an empty view is not validated, and is never dereferenced.
        let offset = if self.descriptor.is_empty() {
            0
        } else {
            offset
        };
        self.base + offset as u64 * self.dtype.bytes() as u64
    }

    /// Fails unless the view has exactly `count` elements of type `T`.
    pub(super) fn check_element_count<T: Element>(&self, count: usize) -> Result<()> {
        self.check_dtype("tensor", T::DTYPE)?;
        if self.descriptor.elements() as usize != count {
            return Err(self.make_shape_error("tensor", format!("the data has {count} elements")));
        }
        Ok(())
    }

    /// Fails unless the elements are of type `dtype`.
    pub(crate) fn check_dtype(&self, name: &'static str, dtype: DType) -> Result<()> {
        if self.dtype == dtype {
            Ok(())
        } else {
            Err(self.make_dtype_error(name, format!("it must be {dtype}")))
        }
    }

    /// Fails unless the view has exactly these lengths.
    pub(crate) fn check_lengths(&self, name: &'static str, lengths: &[i64]) -> Result<()> {
        if self.lengths() == lengths {
            return Ok(());
        }
        Err(self.make_shape_error(name, format!("it must have shape {lengths:?}")))
    }

    /// Fails unless the view belongs to `stream`. Memory is freed in stream order, so no other stream may use it.
    pub(crate) fn check_stream(&self, name: &'static str, stream: &Stream) -> Result<()> {
        let (found, expected) = (self.device(), stream.device());
        if found != expected {
            Err(Error::WrongDevice {
                name,
                found,
                expected,
            })
        } else if self.stream != stream {
            Err(Error::WrongStream {
                name,
                device: found,
            })
        } else {
            Ok(())
        }
    }

    pub(crate) fn make_shape_error(
        &self,
        name: &'static str,
        expected: impl Into<String>,
    ) -> Error {
        Error::Shape {
            name,
            lengths: self.lengths().to_vec(),
            expected: expected.into(),
        }
    }

    pub(crate) fn make_dtype_error(
        &self,
        name: &'static str,
        expected: impl Into<String>,
    ) -> Error {
        Error::Type {
            name,
            dtype: self.dtype,
            expected: expected.into(),
        }
    }

    /// The address of index (0, 0, ...).
    #[inline]
    pub(crate) fn origin_address(&self) -> u64 {
        self.get_address(self.descriptor.offset())
    }

    /// The stride of `dim` in bytes; 0 if the view is empty, or `dim` has length 1 or is not below the rank.
    #[inline]
    pub(crate) fn byte_stride(&self, dim: usize) -> i64 {
        match self.lengths().get(dim) {
            Some(2..) if !self.descriptor.is_empty() => {
                self.descriptor.strides()[dim] * self.dtype.bytes() as i64
            }
            _ => 0,
        }
    }

    /// Converts a view of rank 4 or less to its kernel argument.
    #[inline]
    pub(crate) fn make_strided4(&self) -> hiptile_strided4 {
        let span = self.span();
        hiptile_strided4 {
            origin: self.origin_address(),
            begin: span.start,
            end: span.end,
            strides: std::array::from_fn(|dim| self.byte_stride(dim)),
        }
    }
}

impl<'a, T: Element> From<&'a [T]> for View<'a> {
    fn from(data: &'a [T]) -> Self {
        Self::packed(data, &[data.len() as i64])
            .expect("a slice is aligned and holds its own length")
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for View<'a> {
    fn from(data: &'a [T; N]) -> Self {
        data.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for View<'a> {
    fn from(data: &'a Vec<T>) -> Self {
        data.as_slice().into()
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lengths, strides) = (self.lengths(), self.descriptor.strides());
        write!(
            f,
            "{} {lengths:?} with strides {strides:?} on {}",
            self.dtype,
            self.device()
        )
    }
}
