//! Device memory: allocations in an emulated address space, whose pages get host memory on their
//! first write.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, RwLock};

use crate::error::{Check, Result};
use crate::lanes::iter_lanes;

const PAGE_SIZE: usize = 1 << 16;
/// Disjoint from typical host mappings. Bit 31 is set to expose a sign-extended low dword.
const FIRST_ADDRESS: u64 = 0x2000_8000_0000;
/// Unmapped bytes between allocations. Addresses are never reused, so a use after free is detected.
const GUARD_BYTES: u64 = 16 << 20;
/// The minimum alignment that `hipMalloc` guarantees.
const ALIGNMENT: u64 = 256;

enum Page {
    Uninitialized,
    Filled(u8),
    /// `uninit_bits` is 0xFF for each of the `uninit_byte_count` uninitialized bytes, and is empty
    /// when that count is 0.
    Materialized {
        bytes: Box<[u8]>,
        uninit_bits: Box<[u8]>,
        uninit_byte_count: usize,
    },
}

/// The contents of one allocation.
pub(crate) struct Pages {
    size: usize,
    pages: Vec<Page>,
}

/// Splits `length` bytes at `offset` at page boundaries. Yields the page index, the byte range in
/// the page, and the corresponding range in `0..length`.
#[inline(always)]
fn split_by_page(
    offset: usize,
    length: usize,
) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let (page, start) = (
            (offset + position) / PAGE_SIZE,
            (offset + position) % PAGE_SIZE,
        );
        let chunk_length = (length - position).min(PAGE_SIZE - start);
        position += chunk_length;
        (chunk_length > 0).then(|| {
            (
                page,
                start..start + chunk_length,
                position - chunk_length..position,
            )
        })
    })
}

impl Pages {
    /// Copies from `offset` to `out`. In `out_uninit_bits`, which must be zeroed, sets the
    /// uninitialized bytes to 0xFF.
    #[inline(always)]
    pub fn read(&self, offset: usize, out: &mut [u8], mut out_uninit_bits: Option<&mut [u8]>) {
        for (page, page_range, data_range) in split_by_page(offset, out.len()) {
            let (out, out_uninit_bits) = (
                &mut out[data_range.clone()],
                out_uninit_bits.as_mut().map(|bits| &mut bits[data_range]),
            );
            match &self.pages[page] {
                Page::Uninitialized => [Some(out), out_uninit_bits]
                    .into_iter()
                    .flatten()
                    .for_each(|b| b.fill(0xFF)),
                Page::Filled(byte) => out.fill(*byte),
                Page::Materialized {
                    bytes, uninit_bits, ..
                } => {
                    out.copy_from_slice(&bytes[page_range.clone()]);
                    if let (Some(out_uninit_bits), Some(uninit_bits)) =
                        (out_uninit_bits, uninit_bits.get(page_range))
                    {
                        out_uninit_bits.copy_from_slice(uninit_bits);
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        for (page, page_range, data_range) in split_by_page(offset, data.len()) {
            self.materialize_range(page, page_range)
                .copy_from_slice(&data[data_range]);
        }
    }

    fn fill(&mut self, offset: usize, length: usize, byte: u8) {
        for (page, page_range, _) in split_by_page(offset, length) {
            match page_range.len() == self.page_size(page) {
                true => self.pages[page] = Page::Filled(byte),
                false => self.materialize_range(page, page_range).fill(byte),
            }
        }
    }

    fn page_size(&self, page: usize) -> usize {
        PAGE_SIZE.min(self.size - page * PAGE_SIZE)
    }

    /// Marks `page_range` of page `index` as initialized, and returns it for the caller to write.
    fn materialize_range(&mut self, index: usize, page_range: Range<usize>) -> &mut [u8] {
        let size = self.page_size(index);
        let page = &mut self.pages[index];
        let create_page = |byte, uninit_byte_count| Page::Materialized {
            bytes: vec![byte; size].into(),
            uninit_bits: vec![0xFF; uninit_byte_count].into(),
            uninit_byte_count,
        };
        match *page {
            Page::Uninitialized => *page = create_page(0xFF, size),
            Page::Filled(byte) => *page = create_page(byte, 0),
            Page::Materialized { .. } => {}
        }
        let Page::Materialized {
            bytes,
            uninit_bits,
            uninit_byte_count,
        } = page
        else {
            unreachable!("the page was materialized above")
        };
        if let Some(range_uninit_bits) = uninit_bits.get_mut(page_range.clone()) {
            *uninit_byte_count -= range_uninit_bits.iter().filter(|&&bits| bits != 0).count();
            range_uninit_bits.fill(0);
            if *uninit_byte_count == 0 {
                *uninit_bits = Box::default();
            }
        }
        &mut bytes[page_range]
    }
}

struct Allocation {
    range: Range<u64>,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Allocations {
    by_address: BTreeMap<u64, Allocation>,
    /// The offset of the next allocation from `FIRST_ADDRESS`.
    next_offset: u64,
    allocated_bytes: u64,
}

impl Allocations {
    fn find_containing(&self, address: u64, length: u64) -> Result<&Allocation> {
        let preceding = self
            .by_address
            .range(..=address)
            .next_back()
            .map(|(_, allocation)| allocation);
        match preceding {
            Some(allocation) if address.saturating_add(length) <= allocation.range.end => Ok(allocation),
            Some(Allocation { range, .. }) => Err(Check::Bounds.to_error(format!(
                "{length} bytes at {address:#x} are outside every allocation: they start at byte {} \
                 of the {} allocated at {:#x}",
                address - range.start,
                range.end - range.start,
                range.start
            ))),
            None => Err(Check::Bounds
                .to_error(format!("{length} bytes at {address:#x} are below every allocation"))),
        }
    }
}

/// A device's memory. It is thread-safe.
#[derive(Default)]
pub struct Memory(RwLock<Allocations>);

impl Memory {
    /// The maximum total size of the live allocations: the capacity of an MI300X.
    pub const CAPACITY: u64 = 192 << 30;

    /// Allocates `size` uninitialized bytes, at `fixed_address` if given. Returns `None` if they
    /// exceed the capacity or the 48-bit address space, or overlap an allocation.
    pub fn allocate(&self, size: u64, fixed_address: Option<u64>) -> Option<u64> {
        let mut allocations = self.0.write().unwrap();
        if size > Self::CAPACITY - allocations.allocated_bytes {
            return None;
        }
        let start = fixed_address.unwrap_or(FIRST_ADDRESS + allocations.next_offset);
        let range = start..start.checked_add(size).filter(|&end| end <= 1 << 48)?;
        let preceding = allocations
            .by_address
            .range(..range.end.max(start + 1))
            .next_back();
        if preceding.is_some_and(|(&preceding_start, preceding)| {
            preceding_start == start || preceding.range.end > start
        }) {
            return None;
        }
        if fixed_address.is_none() {
            allocations.next_offset += size.next_multiple_of(ALIGNMENT) + GUARD_BYTES;
        }
        allocations.allocated_bytes += size;
        let size = size as usize;
        let pages = (0..size.div_ceil(PAGE_SIZE))
            .map(|_| Page::Uninitialized)
            .collect();
        let pages = Mutex::new(Pages { size, pages });
        allocations
            .by_address
            .insert(start, Allocation { range, pages });
        Some(start)
    }

    /// Allocates a copy of `data`.
    pub fn upload(&self, data: &[u8]) -> Result<u64> {
        let address = self.allocate(data.len() as u64, None);
        let address = address.ok_or_else(|| Check::Bounds.to_error("out of device memory"))?;
        self.write(address, data).map(|()| address)
    }

    /// Frees the allocation that starts at `address`.
    pub fn free(&self, address: u64) -> Result {
        let mut allocations = self.0.write().unwrap();
        let to_bounds_error =
            || Check::Bounds.to_error(format!("no allocation starts at {address:#x}"));
        let range = allocations
            .by_address
            .remove(&address)
            .ok_or_else(to_bounds_error)?
            .range;
        allocations.allocated_bytes -= range.end - range.start;
        Ok(())
    }

    /// The capacity minus the size of the live allocations.
    pub fn available_bytes(&self) -> u64 {
        Self::CAPACITY - self.0.read().unwrap().allocated_bytes
    }

    /// Copies from `address` to `out`. Uninitialized bytes read as 0xFF.
    pub fn read(&self, address: u64, out: &mut [u8]) -> Result {
        self.access_range(address, out.len(), |pages, offset| {
            pages.read(offset, out, None)
        })
    }

    /// Copies `data` to `address`.
    pub fn write(&self, address: u64, data: &[u8]) -> Result {
        self.access_range(address, data.len(), |pages, offset| {
            pages.write(offset, data)
        })
    }

    /// Sets `length` bytes at `address` to `byte`. Fully covered pages need no host memory.
    pub fn fill(&self, address: u64, length: usize, byte: u8) -> Result {
        self.access_range(address, length, |pages, offset| {
            pages.fill(offset, length, byte)
        })
    }

    /// Copies `length` bytes from `source` to `destination`, which becomes initialized.
    pub fn copy(&self, destination: u64, source: u64, length: usize) -> Result {
        self.check_range(destination, length)?;
        self.check_range(source, length)?;
        let mut buffer = vec![0; PAGE_SIZE.min(length)];
        split_by_page(0, length).try_for_each(|(_, page_range, data_range)| {
            self.read(
                source + data_range.start as u64,
                &mut buffer[page_range.clone()],
            )?;
            self.write(destination + data_range.start as u64, &buffer[page_range])
        })
    }

    /// Fails unless one allocation contains `length` bytes at `address`.
    pub(crate) fn check_range(&self, address: u64, length: usize) -> Result {
        self.access_range(address, length, |_, _| ())
    }

    /// Calls `body` with the allocation that contains `length` bytes at `address`, and the offset
    /// of `address` in it. Does nothing if `length` is 0.
    pub(crate) fn access_range(
        &self,
        address: u64,
        length: usize,
        body: impl FnOnce(&mut Pages, usize),
    ) -> Result {
        if length > 0 {
            let allocations = self.0.read().unwrap();
            let allocation = allocations.find_containing(address, length as u64)?;
            body(
                &mut allocation.pages.lock().unwrap(),
                (address - allocation.range.start) as usize,
            );
        }
        Ok(())
    }

    /// Like [`Self::access_range`], for each lane in `lane_mask`. `get_range` returns a lane's
    /// address and length.
    #[inline(always)]
    pub(crate) fn access_lane_ranges(
        &self,
        lane_mask: u64,
        get_range: impl Fn(usize) -> (u64, usize),
        mut body: impl FnMut(usize, &mut Pages, usize),
    ) -> Result {
        let allocations = self.0.read().unwrap();
        let mut lanes = iter_lanes(lane_mask).peekable();
        while let Some(&first_lane) = lanes.peek() {
            let (address, length) = get_range(first_lane);
            let allocation = allocations.find_containing(address, length as u64);
            let Allocation { range, pages } =
                allocation.map_err(|error| error.check.to_lane_error(first_lane, error.message))?;
            let is_in_allocation = |&lane: &usize| {
                let (address, length) = get_range(lane);
                address >= range.start && address.saturating_add(length as u64) <= range.end
            };
            let mut pages = pages.lock().unwrap();
            while let Some(lane) = lanes.next_if(is_in_allocation) {
                body(lane, &mut pages, (get_range(lane).0 - range.start) as usize);
            }
        }
        Ok(())
    }
}
