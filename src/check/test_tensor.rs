//! A test tensor on a device, with NaN in all of its buffer outside its elements.

use std::ops::Range;

use super::floats::write_floats;
use super::fp8::get_nan_byte;
use super::{Layout, is_emulated};
use crate::Result;
use crate::descriptor::DynDescriptor;
use crate::device::{Buffer, Stream};
use crate::tensor::{DType, View, ViewMut};

/// Repeated, this byte encodes NaN in every output type.
const POISON_BYTE: u8 = 0xFF;
/// The size of the guard region on each side of an output. It preserves the alignment.
const GUARD_ELEMENT_COUNT: i64 = 256;
/// A buffer up to this size is staged entirely on the host. A larger one may be mapped lazily, so
/// only its elements are accessed.
const MAX_STAGED_BYTES: usize = 64 << 20;
const FOUR_GIB: u64 = 1 << 32;

#[derive(Debug)]
pub(super) struct TestTensor {
    buffer: Buffer,
    dtype: DType,
    descriptor: DynDescriptor,
    layout: Layout,
}

impl TestTensor {
    /// The input ends at the end of its allocation, so a memory checker detects an overrun.
    pub fn new_input(
        stream: &Stream,
        dtype: DType,
        lengths: &[i64],
        layout: Layout,
    ) -> Result<Self> {
        Self::new(stream, dtype, lengths, layout, 0)
    }

    /// The output has a guard region on each side.
    pub fn new_output(
        stream: &Stream,
        dtype: DType,
        lengths: &[i64],
        layout: Layout,
    ) -> Result<Self> {
        Self::new(stream, dtype, lengths, layout, GUARD_ELEMENT_COUNT)
    }

    fn new(
        stream: &Stream,
        dtype: DType,
        lengths: &[i64],
        layout: Layout,
        guard_element_count: i64,
    ) -> Result<Self> {
        let mut descriptor = layout.make_descriptor(lengths, dtype)?;
        let span_bytes = descriptor.byte_span(dtype.bytes())? as u64;
        let boundary_slack_bytes = if layout == Layout::Across4Gib {
            FOUR_GIB
        } else {
            0
        };
        let padding_bytes =
            (descriptor.lowest_offset() + 2 * guard_element_count) as u64 * dtype.bytes() as u64;
        let buffer = Buffer::new(
            stream,
            (span_bytes + padding_bytes + boundary_slack_bytes) as usize,
        )?;
        let middle_address = buffer.address() + (span_bytes / 2).next_multiple_of(256);
        let shift_bytes = if boundary_slack_bytes == 0 {
            0
        } else {
            middle_address.next_multiple_of(FOUR_GIB) - middle_address
        };
        let offset =
            descriptor.offset() + guard_element_count + (shift_bytes / dtype.bytes() as u64) as i64;
        descriptor = descriptor.with_offset(offset)?;
        Ok(Self {
            buffer,
            dtype,
            descriptor,
            layout,
        })
    }

    pub fn view(&self) -> Result<View<'_>> {
        self.buffer.view(
            self.dtype,
            self.layout.permute_to_argument_order(self.descriptor)?,
        )
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.buffer.view_mut(self.dtype, self.descriptor)
    }

    /// Whether filling the whole buffer would commit memory that is mapped lazily.
    pub fn is_lazily_mapped(&self) -> bool {
        let device = self.buffer.stream().device();
        self.buffer.len() > MAX_STAGED_BYTES && (device.is_cpu() || is_emulated(device))
    }

    /// Fills an output's elements and guard regions with NaN.
    pub fn fill_poison(&mut self) -> Result<()> {
        let element_count = self.descriptor.elements();
        if self.is_lazily_mapped() && !self.descriptor.is_packed() {
            for guard in self.get_guard_ranges() {
                self.buffer
                    .write(guard.start, &vec![POISON_BYTE; guard.len()])?;
            }
            return write_floats(
                &mut self.buffer,
                self.dtype,
                self.descriptor,
                &vec![f32::NAN; element_count as usize],
            );
        }
        self.buffer.fill(POISON_BYTE)
    }

    /// Writes the nth equal part of `values` at `row_indices[n]` of axis 0, and NaN elsewhere.
    pub fn scatter_rows(&mut self, row_indices: &[usize], values: &[f32]) -> Result<()> {
        let (dtype, descriptor) = (self.dtype, self.descriptor);
        let scatter = |buffer: &mut Buffer| {
            let rows = values.chunks((values.len() / row_indices.len().max(1)).max(1));
            row_indices
                .iter()
                .zip(rows)
                .try_for_each(|(&row_index, row)| {
                    write_floats(buffer, dtype, descriptor.select(0, row_index as i64)?, row)
                })
        };
        if self.buffer.len() > MAX_STAGED_BYTES {
            if !self.is_lazily_mapped() {
                self.buffer.fill(get_nan_byte(dtype))?;
            }
            return scatter(&mut self.buffer);
        }
        let mut staging = Buffer::new(Stream::cpu(), self.buffer.len())?;
        staging.fill(get_nan_byte(dtype))?;
        scatter(&mut staging)?;
        self.buffer
            .write(0, &download_bytes(&staging, 0..staging.len())?)
    }

    /// Fills the tensor in row-major order with copies of `block`, by doubling the filled range on the device.
    pub fn fill_repeating(&mut self, block: &[f32]) -> Result<()> {
        if self.layout != Layout::Packed {
            let (stream, lengths) = (self.buffer.stream(), self.descriptor.lengths());
            let mut packed = Self::new_input(stream, self.dtype, lengths, Layout::Packed)?;
            packed.fill_repeating(block)?;
            let bits = packed.view()?.as_bytes();
            let out = &mut self.buffer.view_mut(bits.dtype(), self.descriptor)?;
            return crate::views::Elementwise::Copy.run_into(&[bits.into()], out);
        }
        let block = &block[..block.len().min(self.descriptor.elements() as usize)];
        let block_layout = DynDescriptor::packed(&[block.len() as i64])?;
        write_floats(&mut self.buffer, self.dtype, block_layout, block)?;
        let mut filled_bytes = block.len() * self.dtype.bytes();
        while filled_bytes < self.buffer.len() {
            let byte_count = filled_bytes.min(self.buffer.len() - filled_bytes);
            self.buffer.copy_within(0..byte_count, filled_bytes)?;
            filled_bytes += byte_count;
        }
        Ok(())
    }

    /// After `fill_poison`, the offset of the first overwritten byte outside the tensor's elements.
    /// Above `MAX_STAGED_BYTES`, only the guard regions are read.
    pub fn find_out_of_bounds_write(&self) -> Result<Option<usize>> {
        let (element_bytes, buffer_bytes) = (self.dtype.bytes(), self.buffer.len());
        let find_written_byte = |bytes: &[u8]| bytes.iter().position(|&byte| byte != POISON_BYTE);
        if buffer_bytes <= MAX_STAGED_BYTES {
            let mut bytes = download_bytes(&self.buffer, 0..buffer_bytes)?;
            for offset in self.descriptor.offsets() {
                bytes[offset as usize * element_bytes..][..element_bytes].fill(POISON_BYTE);
            }
            return Ok(find_written_byte(&bytes));
        }
        for guard in self.get_guard_ranges() {
            if let Some(offset) = find_written_byte(&download_bytes(&self.buffer, guard.clone())?) {
                return Ok(Some(guard.start + offset));
            }
        }
        Ok(None)
    }

    fn get_guard_ranges(&self) -> [Range<usize>; 2] {
        let (guard_bytes, buffer_bytes) = (
            GUARD_ELEMENT_COUNT as usize * self.dtype.bytes(),
            self.buffer.len(),
        );
        [0..guard_bytes, buffer_bytes - guard_bytes..buffer_bytes]
    }
}

fn download_bytes(buffer: &Buffer, range: Range<usize>) -> Result<Vec<u8>> {
    let layout = DynDescriptor::packed(&[range.len() as i64])?.with_offset(range.start as i64)?;
    buffer.view(DType::U8, layout)?.to_vec()
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case::before(Layout::Packed, 511)]
    #[case::after(Layout::Packed, 512 + 32)]
    #[case::between_rows(Layout::Unaligned, 512 + 18)]
    #[case::after_a_large_span(Layout::CustomStride(0, 1 << 30), 512 + (1 << 31) + 16)]
    fn a_write_outside_the_elements_is_found(#[case] layout: Layout, #[case] offset: usize) {
        let mut out =
            TestTensor::new_output(Stream::cpu(), DType::BF16, &[2, 1, 8], layout).unwrap();
        out.fill_poison().unwrap();
        write_floats(&mut out.buffer, out.dtype, out.descriptor, &[1.0; 16]).unwrap();
        assert_eq!(out.find_out_of_bounds_write().unwrap(), None);
        out.buffer.write(offset, &[0]).unwrap();
        assert_eq!(out.find_out_of_bounds_write().unwrap(), Some(offset));
    }

    #[test]
    fn across_4_gib_centers_the_tensor_on_the_boundary() {
        let pool =
            TestTensor::new_input(Stream::cpu(), DType::BF16, &[4, 2, 64], Layout::Across4Gib)
                .unwrap();
        assert_eq!(pool.view().unwrap().span().end % FOUR_GIB, 512);
    }
}
