//! Tensors surrounded by poison bytes and guard pages, to detect out-of-bounds accesses.

use super::number::{Number, encode_values};
use crate::descriptor::DynDescriptor;
use crate::device::{Buffer, Stream};
use crate::{DType, Result, View, ViewMut};

const POISON_BYTE: u8 = 0xFF;
/// Up to this size, every byte of an allocation is initialized and checked. Above it, only the elements are.
const MAX_FULLY_CHECKED_BYTES: usize = 64 << 20;

/// The values of a tensor, and its layout on a device.
#[derive(Clone)]
pub(super) struct HostTensor {
    pub dtype: DType,
    /// Must not overlap itself. The allocation has a margin of `lowest_offset` elements at both ends.
    pub layout: DynDescriptor,
    /// The shape to which `layout` is broadcast when the tensor is an input.
    pub broadcast_lengths: Vec<i64>,
    /// In the layout's row-major order.
    pub values: Vec<Number>,
}

impl HostTensor {
    pub fn new(
        dtype: DType,
        layout: DynDescriptor,
        generate_value: impl FnMut(i64) -> Number,
    ) -> Self {
        let values = (0..layout.elements())
            .map(generate_value)
            .map(|value| value.round_to(dtype))
            .collect();
        Self {
            dtype,
            layout,
            broadcast_lengths: layout.lengths().to_vec(),
            values,
        }
    }
}

/// Host memory has an inaccessible page at each end. An emulated GPU bounds-checks every access itself.
enum GuardedMemory {
    Device {
        _buffer: Buffer,
    },
    #[cfg(target_os = "linux")]
    Host {
        _map: memmap2::MmapMut,
    },
}

impl GuardedMemory {
    /// Also returns the address. The bytes adjoin the upper guard page if `align_to_end`, else the lower.
    #[cfg_attr(
        not(target_os = "linux"),
        allow(unused_variables, reason = "guard pages are only used on Linux")
    )]
    fn new(stream: &Stream, bytes: usize, align_to_end: bool) -> Result<(Self, u64)> {
        #[cfg(target_os = "linux")]
        if stream.device().is_cpu() {
            /// A multiple of every page size.
            const GUARD_BYTES: usize = 1 << 16;

            let (usable_bytes, device) = (bytes.next_multiple_of(GUARD_BYTES), stream.device());
            let out_of_memory = crate::Error::OutOfMemory {
                device,
                bytes: bytes as u128,
            };
            let map = memmap2::MmapOptions::new()
                .len(usable_bytes + 2 * GUARD_BYTES)
                .no_reserve_swap()
                .map_anon();
            let mut map = map.map_err(|_| out_of_memory.clone())?;
            let base = map.as_mut_ptr();
            for guard_offset in [0, GUARD_BYTES + usable_bytes] {
                // SAFETY: the page is part of the mapping, which is never used as a slice again.
                if unsafe {
                    libc::mprotect(base.add(guard_offset).cast(), GUARD_BYTES, libc::PROT_NONE)
                } != 0
                {
                    return Err(out_of_memory);
                }
            }
            let start = GUARD_BYTES
                + if align_to_end {
                    usable_bytes - bytes
                } else {
                    0
                };
            return Ok((
                Self::Host { _map: map },
                (base.expose_provenance() + start) as u64,
            ));
        }
        let buffer = Buffer::new(stream, bytes)?;
        let address = buffer.address();
        Ok((Self::Device { _buffer: buffer }, address))
    }
}

pub(super) struct GuardedTensor<'a> {
    stream: &'a Stream,
    host_tensor: &'a HostTensor,
    _memory: GuardedMemory,
    address: u64,
    bytes: usize,
}

impl<'a> GuardedTensor<'a> {
    /// Uploads the values, and fills the gaps with `POISON_BYTE`. Without values, the elements are `POISON_BYTE` too.
    pub fn new(
        stream: &'a Stream,
        host_tensor: &'a HostTensor,
        align_to_end: bool,
    ) -> Result<Self> {
        let (layout, element_bytes) = (host_tensor.layout, host_tensor.dtype.bytes());
        let bytes =
            (2 * layout.lowest_offset() + layout.element_space_size()) as usize * element_bytes;
        let (_memory, address) = GuardedMemory::new(stream, bytes, align_to_end)?;
        let mut tensor = Self {
            stream,
            host_tensor,
            _memory,
            address,
            bytes,
        };
        let mut elements = encode_values(host_tensor.dtype, &host_tensor.values);
        elements.resize(layout.elements() as usize * element_bytes, POISON_BYTE);
        let mut host_copy = vec![
            POISON_BYTE;
            if bytes <= MAX_FULLY_CHECKED_BYTES {
                bytes
            } else {
                0
            }
        ];
        for (offset, element) in layout.offsets().zip(elements.chunks(element_bytes)) {
            match host_copy.get_mut(offset as usize * element_bytes..) {
                Some(destination) if bytes <= MAX_FULLY_CHECKED_BYTES => {
                    destination[..element_bytes].copy_from_slice(element)
                }
                _ => tensor
                    .view_byte_range(offset * element_bytes as i64, element_bytes)?
                    .copy_from_slice(element)?,
            }
        }
        tensor
            .view_byte_range(0, host_copy.len())?
            .copy_from_slice(&host_copy)?;
        Ok(tensor)
    }

    fn view_byte_range(&mut self, start: i64, bytes: usize) -> Result<ViewMut<'_>> {
        self.view_with_layout(
            DType::U8,
            DynDescriptor::packed(&[bytes as i64])?.with_offset(start)?,
        )
    }

    fn view_with_layout(&mut self, dtype: DType, layout: DynDescriptor) -> Result<ViewMut<'_>> {
        // SAFETY: `self` owns the memory, and is borrowed exclusively.
        unsafe { ViewMut::from_raw_parts(self.stream, self.address, self.bytes, dtype, layout) }
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.view_with_layout(self.host_tensor.dtype, self.host_tensor.layout)
    }

    pub fn view(&self) -> Result<View<'_>> {
        let layout = self
            .host_tensor
            .layout
            .broadcast(&self.host_tensor.broadcast_lengths)?;
        // SAFETY: `self` owns the memory, and is borrowed.
        unsafe {
            View::from_raw_parts(
                self.stream,
                self.address,
                self.bytes,
                self.host_tensor.dtype,
                layout,
            )
        }
    }

    /// Returns the elements' bytes in row-major order, and the offset of the first overwritten poison byte.
    pub fn read_and_find_out_of_bounds_write(&mut self) -> Result<(Vec<u8>, Option<usize>)> {
        let (layout, element_bytes, mut elements) = (
            self.host_tensor.layout,
            self.host_tensor.dtype.bytes(),
            Vec::new(),
        );
        let host_copy_bytes = if self.bytes <= MAX_FULLY_CHECKED_BYTES {
            self.bytes
        } else {
            0
        };
        let mut host_copy = self
            .view_byte_range(0, host_copy_bytes)?
            .view()
            .to_vec::<u8>()?;
        for start in layout
            .offsets()
            .map(|offset| offset as usize * element_bytes)
        {
            if let Some(element) = host_copy.get_mut(start..start + element_bytes) {
                elements.extend_from_slice(element);
                element.fill(POISON_BYTE);
            } else {
                elements.extend(
                    self.view_byte_range(start as i64, element_bytes)?
                        .view()
                        .to_vec::<u8>()?,
                );
            }
        }
        Ok((
            elements,
            host_copy.iter().position(|&byte| byte != POISON_BYTE),
        ))
    }
}
