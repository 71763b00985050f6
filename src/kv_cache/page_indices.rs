//! A host copy of the page ids that a batch uses.

use std::ops::{Deref, Range};

use super::page_table::HostIndices;
use crate::cpu::simd::{Simd, with_f32x8_ops};
use crate::descriptor::DynDescriptor;
use crate::device::try_reserve;
use crate::{DType, Element, Error, Result, View};

/// Downloading this many unused entries from a GPU costs about as much as issuing another copy.
const MAX_COALESCED_GAP: i64 = 1 << 14;
const HEADER_WORDS: usize = PageIndices::HEADER_BYTES / size_of::<u32>();

/// Page ids, preceded by space for a workspace header, so that they are uploaded without another copy.
#[derive(Debug, Clone, Default)]
pub(crate) struct PageIndices {
    /// Either empty, or `HEADER_WORDS` words followed by the page ids.
    words: Vec<u32>,
}

/// A non-empty range of consecutive logical pages of one sequence.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PageRange {
    pub sequence_index: usize,
    pub first_logical_page: u32,
    pub first_column: usize,
    pub output_offset: usize,
    pub page_count: usize,
}

impl Deref for PageIndices {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        self.words.get(HEADER_WORDS..).unwrap_or_default()
    }
}

impl PageIndices {
    /// The offset of the page ids in a workspace image.
    pub const HEADER_BYTES: usize = 256;

    pub fn allocated_bytes(&self) -> usize {
        self.words.capacity() * size_of::<u32>()
    }

    pub fn clear(&mut self) {
        self.words.clear();
    }

    /// Appends `page_ids` at `offset`, zero-filling any gap before it.
    pub fn write_at(
        &mut self,
        offset: usize,
        page_ids: impl ExactSizeIterator<Item = u32>,
    ) -> Result<()> {
        let added_count = HEADER_WORDS + offset + page_ids.len() - self.words.len();
        try_reserve(&mut self.words, added_count)?;
        self.words.resize(HEADER_WORDS + offset, 0);
        self.words.extend(page_ids);
        Ok(())
    }

    pub fn append(&mut self, page_ids: impl ExactSizeIterator<Item = u32>) -> Result<()> {
        self.write_at(self.len(), page_ids)
    }

    /// Adds `arrays`, as (byte offset, words), and returns the workspace contents to upload. Each array lies
    /// in the header, or after the page ids in ascending order.
    pub fn build_workspace_image(&mut self, arrays: &[(usize, &[u32])]) -> Result<&Vec<u32>> {
        self.write_at(self.len(), std::iter::empty())?;
        for &(offset, words) in arrays {
            match (offset / size_of::<u32>()).overflowing_sub(HEADER_WORDS) {
                (index, false) => self.write_at(index, words.iter().copied())?,
                _ => self.words[offset / size_of::<u32>()..][..words.len()].copy_from_slice(words),
            }
        }
        Ok(&self.words)
    }

    pub fn find_max(&self) -> Option<u32> {
        let max_id = with_f32x8_ops!(simd => simd.with_target_features(
            #[inline(always)]
            || self.iter().fold(0, |max_id, &id| id.max(max_id))
        ));
        (!self.is_empty()).then_some(max_id)
    }

    /// Copies `page_ranges` from a 1-D or 2-D index `table`. Ids outside `u32` become `u32::MAX`, which is invalid.
    pub fn gather(&mut self, table: &View<'_>, page_ranges: &[PageRange]) -> Result<()> {
        let total_count = page_ranges
            .last()
            .map_or(0, |last| last.output_offset + last.page_count);
        try_reserve(&mut self.words, HEADER_WORDS + total_count)?;
        match table.dtype() {
            DType::I32 => self.gather_as::<i32>(table, page_ranges),
            DType::U32 => self.gather_as::<u32>(table, page_ranges),
            _ => self.gather_as::<i64>(table, page_ranges),
        }
    }

    /// Coalesces nearby ranges into one read that includes the gaps between them.
    fn gather_as<T>(&mut self, table: &View<'_>, mut page_ranges: &[PageRange]) -> Result<()>
    where
        T: Element + TryInto<u32>,
    {
        let layout = table.descriptor();
        let stride = layout.strides()[layout.rank() - 1];
        // A host view does not borrow the gaps between its elements, so only a GPU copy may read them.
        let max_gap = match (table.device().is_cpu(), layout.is_packed(), stride) {
            (false, ..) => Some(MAX_COALESCED_GAP),
            (_, true, _) => Some(layout.elements()),
            (_, _, 1) => Some(0),
            _ => None,
        };
        let saturate_to_u32 = |id: T| id.try_into().unwrap_or(u32::MAX);
        while let [first, remaining @ ..] = page_ranges {
            let (mut range_count, mut merged_span) = (1, first.get_table_span(layout));
            for next_span in remaining
                .iter()
                .map(|page_range| page_range.get_table_span(layout))
            {
                let gap =
                    (next_span.start - merged_span.end).max(merged_span.start - next_span.end);
                if max_gap.is_none_or(|max_gap| gap > max_gap) {
                    break;
                }
                merged_span =
                    merged_span.start.min(next_span.start)..merged_span.end.max(next_span.end);
                range_count += 1;
            }
            let (length, read_stride, origin) = match range_count {
                1 => (
                    first.page_count as i64,
                    stride,
                    first.get_table_offset(layout),
                ),
                _ => (merged_span.end - merged_span.start, 1, merged_span.start),
            };
            let entries =
                make_strided_view(table, length, read_stride, origin)?.read_to_host::<T>()?;
            let stride = if range_count == 1 { 1 } else { stride };
            for page_range in page_ranges
                .split_off(..range_count)
                .expect("range_count is at most the slice length")
            {
                let start = page_range.get_table_offset(layout) - origin;
                if stride == 1 {
                    let range_entries = &entries[start as usize..][..page_range.page_count];
                    self.write_at(
                        page_range.output_offset,
                        range_entries.iter().copied().map(saturate_to_u32),
                    )?;
                } else {
                    let get_entry = |index| entries[(start + index as i64 * stride) as usize];
                    self.write_at(
                        page_range.output_offset,
                        (0..page_range.page_count)
                            .map(get_entry)
                            .map(saturate_to_u32),
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// A 1-D view of `length` entries of `table`, starting at element `offset`.
fn make_strided_view<'a>(
    table: &View<'a>,
    length: i64,
    stride: i64,
    offset: i64,
) -> Result<View<'a>> {
    table.map_within_elements(|_| DynDescriptor::strided(&[length], &[stride])?.with_offset(offset))
}

impl PageRange {
    pub fn get_output_range(&self) -> Range<usize> {
        self.output_offset..self.output_offset + self.page_count
    }

    /// The error for the out-of-range page id at `output_index`, with its original value from `table`.
    pub fn make_page_id_error(
        &self,
        table: &View<'_>,
        output_index: usize,
        cache_page_count: u32,
    ) -> Error {
        let index = output_index - self.output_offset;
        let column = self.first_column + index;
        let entry = make_strided_view(
            table,
            1,
            1,
            Self {
                first_column: column,
                ..*self
            }
            .get_table_offset(table.descriptor()),
        );
        match entry.and_then(|entry| HostIndices::read("table", &entry)) {
            Ok(entry) => Error::PageId {
                sequence: self.sequence_index,
                page: i64::from(self.first_logical_page) + index as i64,
                id: entry.get(0),
                page_count: cache_page_count.into(),
            },
            Err(error) => error,
        }
    }

    /// The element offset of the range's first entry.
    fn get_table_offset(&self, layout: &DynDescriptor) -> i64 {
        let (row_stride, stride) = match *layout.strides() {
            [row_stride, stride] => (row_stride, stride),
            ref strides => (0, strides[0]),
        };
        layout.offset()
            + self.sequence_index as i64 * row_stride
            + self.first_column as i64 * stride
    }

    /// The smallest range of element offsets that contains all of its entries.
    fn get_table_span(&self, layout: &DynDescriptor) -> Range<i64> {
        let column = self.first_column + self.page_count - 1;
        let (first, last) = (
            self.get_table_offset(layout),
            Self {
                first_column: column,
                ..*self
            }
            .get_table_offset(layout),
        );
        first.min(last)..first.max(last) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gather_matches_table_entries_for_any_strides() {
        let (memory, mut rng) = (Vec::from_iter(0..4000), fastrand::Rng::with_seed(0));
        for _ in 0..2000 {
            let (row_count, column_count) = (rng.i64(1..6), rng.i64(1..9));
            let strides =
                [column_count, 1].map(|packed| [packed, rng.i64(-40..40)][rng.usize(..2)]);
            let layout = DynDescriptor::strided(&[row_count, column_count], &strides).unwrap();
            let table = View::new::<i32>(&memory, layout.with_offset(2000).unwrap()).unwrap();
            let (mut page_ranges, mut expected) = (Vec::new(), Vec::new());
            for row in 0..row_count {
                let first = rng.i64(0..column_count);
                let used_columns = first..rng.i64(first..column_count) + 1;
                expected.resize(expected.len() + rng.usize(..2), 0);
                page_ranges.push(PageRange {
                    sequence_index: row as usize,
                    first_logical_page: 0,
                    first_column: first as usize,
                    output_offset: expected.len(),
                    page_count: used_columns.clone().count(),
                });
                expected.extend(
                    used_columns
                        .map(|column| (2000 + row * strides[0] + column * strides[1]) as u32),
                );
            }
            let mut page_indices = PageIndices::default();
            page_indices.gather(&table, &page_ranges).unwrap();
            assert_eq!(*page_indices, expected, "{table:?}");
        }
    }
}
