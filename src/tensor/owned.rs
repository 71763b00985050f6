//! Tensors that own their memory.

use super::{DType, Element, View, ViewMut};
use crate::Result;
use crate::descriptor::DynDescriptor;
use crate::device::{Buffer, Stream, allocate_zeroed_vec};

/// A tensor that owns a [`Buffer`]. Its layout lies inside the buffer.
#[derive(Debug)]
pub struct Tensor {
    buffer: Buffer,
    dtype: DType,
    descriptor: DynDescriptor,
}

impl Tensor {
    /// Allocates a row-major tensor with unspecified values. Host pages are committed on first access.
    pub fn empty(stream: &Stream, dtype: DType, lengths: &[i64]) -> Result<Self> {
        let descriptor = DynDescriptor::packed(lengths)?;
        let buffer = Buffer::new(stream, descriptor.byte_span(dtype.bytes())? as usize)?;
        Ok(Self {
            buffer,
            dtype,
            descriptor,
        })
    }

    /// Allocates a row-major tensor of zeros. Host pages are committed on first access.
    pub fn zeros(stream: &Stream, dtype: DType, lengths: &[i64]) -> Result<Self> {
        let mut tensor = Self::empty(stream, dtype, lengths)?;
        // New host buffers are zero already, and writing would commit their pages.
        if !stream.device().is_cpu() {
            tensor.buffer.fill(0)?;
        }
        Ok(tensor)
    }

    /// Copies `values` to a new row-major tensor on `stream`.
    pub fn from_slice<T: Element>(stream: &Stream, values: &[T], lengths: &[i64]) -> Result<Self> {
        Self::upload(stream, View::packed(values, lengths)?)
    }

    /// Copies the span of the view `host` to a new tensor on `stream`, keeping its strides.
    pub fn upload(stream: &Stream, host: View<'_>) -> Result<Self> {
        host.check_stream("host", Stream::cpu())?;
        let (layout, span) = (host.descriptor(), host.span());
        let offset = if layout.is_empty() {
            0
        } else {
            layout.offset() - layout.lowest_offset()
        };
        let descriptor = layout.with_offset(offset)?;
        let mut buffer = Buffer::new(stream, (span.end - span.start) as usize)?;
        if !host.borrows_whole_allocation && !buffer.is_empty() {
            let (mut staging, (segment_bytes, addresses)) = (
                allocate_zeroed_vec(buffer.len())?,
                host.iter_contiguous_segments()?,
            );
            for address in addresses {
                let segment = &mut staging[(address - span.start) as usize..][..segment_bytes];
                // SAFETY: each segment consists of elements of `host`.
                unsafe { host.stream().download(address, segment)? };
            }
            buffer.write(0, &staging)?;
        } else if !buffer.is_empty() {
            let pointer = std::ptr::with_exposed_provenance(span.start as usize);
            // SAFETY: a view's span lies in its allocation, which is borrowed host memory.
            buffer.write(0, unsafe {
                std::slice::from_raw_parts(pointer, buffer.len())
            })?;
        }
        Ok(Self {
            buffer,
            dtype: host.dtype(),
            descriptor,
        })
    }

    /// Takes ownership of `buffer`. Fails unless `descriptor` fits inside it.
    pub fn from_buffer(
        buffer: Buffer,
        dtype: DType,
        descriptor: impl Into<DynDescriptor>,
    ) -> Result<Self> {
        let descriptor = *buffer.view(dtype, descriptor)?.descriptor();
        Ok(Self {
            buffer,
            dtype,
            descriptor,
        })
    }

    /// Returns the underlying untyped buffer.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    /// A read-only view of the tensor.
    pub fn view(&self) -> View<'_> {
        self.buffer
            .view(self.dtype, self.descriptor)
            .expect("the layout was checked against the buffer")
    }

    /// A writable view of the tensor. Fails if the layout overlaps itself.
    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.buffer.view_mut(self.dtype, self.descriptor)
    }

    /// Copies the elements to the host in row-major order, after the work queued on the stream.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl Buffer {
    /// Views the buffer through `descriptor`, which must fit inside it.
    pub fn view(&self, dtype: DType, descriptor: impl Into<DynDescriptor>) -> Result<View<'_>> {
        // SAFETY: the buffer is borrowed for as long as the view lives, and is freed in stream order.
        unsafe {
            View::from_raw_parts(self.stream(), self.address(), self.len(), dtype, descriptor)
        }
    }

    /// A writable view through `descriptor`, which must fit inside the buffer and not overlap itself.
    pub fn view_mut(
        &mut self,
        dtype: DType,
        descriptor: impl Into<DynDescriptor>,
    ) -> Result<ViewMut<'_>> {
        // SAFETY: as in `view`, and the borrow is exclusive.
        unsafe {
            ViewMut::from_raw_parts(self.stream(), self.address(), self.len(), dtype, descriptor)
        }
    }
}
