//! Host-side validation of a batch's sequence lengths and page ids.

use std::iter::repeat;

use super::errors::make_table_error;
use super::page_indices::{PageIndices, PageRange};
use super::page_table::{HostIndices, PageTable, PageTableFormat};
use super::{AttentionWindow, MAX_PAGE_INDICES, MAX_SEQUENCE_LENGTH, MAX_TOKENS};
use crate::descriptor::MagicDivisor;
use crate::device::try_reserve;
use crate::{Error, Result, View, abi};

/// A sequence with `q_len > 0`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sequence {
    pub first_token: u32,
    pub q_len: u32,
    pub kv_len: i32,
    /// The first key to read. It is non-zero only for a shard, whose sequences may start inside a page.
    pub first_key: i32,
    /// Logical page `p` is `page_indices[page_offset + p]`. Valid only for pages that a query attends to.
    pub page_offset: i64,
    /// The offset of the sequence's [q_len, kv_len] block in the flattened mask.
    pub mask_offset: i64,
}

impl Sequence {
    /// The key position of query 0 (bottom-right alignment).
    pub fn get_first_query_position(&self) -> i32 {
        self.kv_len - self.q_len as i32
    }
}

/// Validated sequences, and the ids of the pages that they attend to.
#[derive(Debug, Clone, Default)]
pub(crate) struct Batch {
    pub sequences: Vec<Sequence>,
    pub page_indices: PageIndices,
    /// Whether sequences refer to overlapping ranges of `page_indices`, as in a shard.
    pub has_aliased_page_indices: bool,
    /// The page table entries that `page_indices` was copied from.
    pub page_ranges: Vec<PageRange>,
    /// Whether K and V are unpaged, so that each page id equals its token index.
    pub is_ragged: bool,
    /// The number of sequences, including those with `q_len == 0`.
    pub batch_size: usize,
    /// The minimum number of tokens in `q`.
    pub token_count: u32,
    /// The minimum number of pages in the caches.
    pub page_count: u32,
    /// The sum of `q_len * kv_len`.
    pub mask_element_count: i64,
}

/// The dimensions of the cache that a page table indexes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KvCacheShape {
    pub page_size: u32,
    pub page_count: u32,
}

impl Batch {
    pub fn from_page_table(
        qo_indptr: View<'_>,
        table: &PageTable<'_>,
        cache_shape: KvCacheShape,
        window: AttentionWindow,
    ) -> Result<Self> {
        let mut batch = Self::default();
        batch.load_page_table(&qo_indptr, table, cache_shape, window, u32::MAX)?;
        batch.fill_ragged_page_indices().map(|()| batch)
    }

    /// Replaces the contents, allocating memory proportional only to the index tensors. A ragged table has no
    /// page indices until [`fill_ragged_page_indices`](Self::fill_ragged_page_indices), and is rejected if
    /// `kv_indptr` exceeds `max_key_count`.
    pub fn load_page_table(
        &mut self,
        qo_indptr: &View<'_>,
        table: &PageTable<'_>,
        cache_shape: KvCacheShape,
        window: AttentionWindow,
        max_key_count: u32,
    ) -> Result<()> {
        self.sequences.clear();
        self.page_indices.clear();
        self.page_ranges.clear();
        (self.token_count, self.page_count, self.mask_element_count) = (0, 0, 0);
        (self.is_ragged, self.has_aliased_page_indices) =
            (table.get_page_indices().is_none(), false);
        self.batch_size = table.check_shapes(qo_indptr, cache_shape.page_size)?;
        let parse_result = self.parse_sequences(
            qo_indptr,
            table,
            cache_shape.page_size,
            window,
            max_key_count,
        );
        // An invalid page id takes precedence over an error in a later sequence.
        if let (Some(table_indices), Ok(()) | Err(Error::Sequence { .. })) =
            (table.get_page_indices(), &parse_result)
        {
            self.copy_page_indices(table_indices, cache_shape.page_count)?;
        }
        parse_result
    }

    /// Generates the identity page indices of a ragged table.
    pub fn fill_ragged_page_indices(&mut self) -> Result<()> {
        for page_range in self.page_ranges.iter().filter(|_| self.is_ragged) {
            let first_index = page_range.first_column as u32;
            self.page_indices.write_at(
                page_range.output_offset,
                first_index..first_index + page_range.page_count as u32,
            )?;
        }
        Ok(())
    }

    /// Fills `sequences` and `page_ranges`, stopping at the first invalid sequence.
    fn parse_sequences(
        &mut self,
        qo_indptr: &View<'_>,
        table: &PageTable<'_>,
        page_size: u32,
        window: AttentionWindow,
        max_key_count: u32,
    ) -> Result<()> {
        let qo_indptr = HostIndices::read("qo_indptr", qo_indptr)?;
        if self.batch_size == 0 && qo_indptr.get(0) != 0 {
            let values = [qo_indptr.get(0), 0, 0];
            return Err(make_table_error(abi::HIPTILE_FAULT_QO_INDPTR, 0, values));
        }
        let lengths = KvLengths::read(table)?;
        let page_divisor = MagicDivisor::new(page_size).expect("page_size is positive");
        let count_pages = |key_count: i32| {
            u32::try_from(key_count - 1).map_or(0, |key| page_divisor.divide(key) + 1)
        };

        try_reserve(&mut self.sequences, self.batch_size)?;
        try_reserve(
            &mut self.page_ranges,
            self.batch_size << u8::from(window.sink_token_count > 0),
        )?;
        let mut page_index_count = 0;
        for sequence_index in 0..self.batch_size {
            let token_range = qo_indptr.get_token_range(sequence_index)?;
            let (kv_len, first_column) =
                lengths.get_length_and_first_column(sequence_index, page_size.into())?;
            let kv_end = kv_len.saturating_add(first_column as i64);
            if self.is_ragged && kv_end > max_key_count.into() {
                let values = [kv_end, max_key_count.into(), 0];
                return Err(make_table_error(
                    abi::HIPTILE_FAULT_KEYS,
                    sequence_index,
                    values,
                ));
            }
            let q_len = token_range.end - token_range.start;
            if q_len.max(kv_len) > MAX_SEQUENCE_LENGTH {
                let values = [q_len.max(kv_len), 0, 0];
                return Err(make_table_error(
                    abi::HIPTILE_FAULT_TOO_LONG,
                    sequence_index,
                    values,
                ));
            }
            Error::check_limit(
                "the number of tokens",
                token_range.end as u128,
                MAX_TOKENS.into(),
            )?;
            self.token_count = token_range.end as u32;
            if q_len == 0 {
                continue;
            }

            let (position, kv_len) = ((kv_len - q_len) as i32, kv_len as i32);
            let key_range = window.get_key_range(position, kv_len - 1, 0..kv_len);
            let pages = page_divisor.divide(key_range.start as u32)..count_pages(key_range.end);
            let sink_page_count = count_pages(window.sink_token_count).min(pages.start);
            // Pages between the sink tokens and the window are skipped, but still occupy `page_indices`.
            let page_offset = page_index_count
                - if sink_page_count > 0 {
                    0
                } else {
                    pages.start.into()
                };
            page_index_count = page_offset + i64::from(pages.end);
            Error::check_limit(
                "the number of page ids in use",
                page_index_count as u128,
                MAX_PAGE_INDICES,
            )?;
            for pages in [0..sink_page_count, pages] {
                if !pages.is_empty() {
                    self.page_ranges.push(PageRange {
                        sequence_index,
                        first_logical_page: pages.start,
                        first_column: first_column + pages.start as usize,
                        output_offset: (page_offset + i64::from(pages.start)) as usize,
                        page_count: pages.len(),
                    });
                }
            }
            self.sequences.push(Sequence {
                first_token: token_range.start as u32,
                q_len: q_len as u32,
                kv_len,
                first_key: 0,
                page_offset,
                mask_offset: self.mask_element_count,
            });
            self.mask_element_count += q_len * i64::from(kv_len);
        }
        if let Some(last_range) = self.page_ranges.last().filter(|_| self.is_ragged) {
            self.page_count = (last_range.first_column + last_range.page_count) as u32;
        }
        Ok(())
    }

    /// Copies the page ids in use, then validates the copy, which the caller cannot modify.
    fn copy_page_indices(&mut self, table: &View<'_>, cache_page_count: u32) -> Result<()> {
        self.page_indices.gather(table, &self.page_ranges)?;
        self.page_count = match self.page_indices.find_max() {
            None => 0,
            Some(max_page_id) if max_page_id < cache_page_count => max_page_id + 1,
            Some(_) => {
                let mut entries = self
                    .page_ranges
                    .iter()
                    .flat_map(|page_range| page_range.get_output_range().zip(repeat(page_range)));
                let invalid_entry =
                    entries.find(|&(index, _)| self.page_indices[index] >= cache_page_count);
                let (index, page_range) =
                    invalid_entry.expect("the maximum page id is in a page range");
                return Err(page_range.make_page_id_error(table, index, cache_page_count));
            }
        };
        Ok(())
    }
}

/// A host copy of the page table tensors that determine each `kv_len`.
enum KvLengths<'a> {
    Csr {
        indptr: HostIndices<'a>,
        entry_count: i64,
        last_page_len: Option<HostIndices<'a>>,
    },
    Blocks {
        column_count: i64,
        seq_lens: HostIndices<'a>,
    },
    Ragged {
        indptr: HostIndices<'a>,
    },
}

impl<'a> KvLengths<'a> {
    /// `table` must have passed [`PageTable::check_shapes`].
    fn read(table: &PageTable<'a>) -> Result<Self> {
        Ok(match &table.format {
            PageTableFormat::Csr {
                indptr,
                indices,
                last_page_len,
            } => Self::Csr {
                indptr: HostIndices::read("kv_indptr", indptr)?,
                entry_count: indices.lengths()[0],
                last_page_len: last_page_len
                    .as_ref()
                    .map(|view| HostIndices::read("kv_last_page_len", view))
                    .transpose()?,
            },
            PageTableFormat::Blocks { table, seq_lens } => Self::Blocks {
                column_count: table.lengths()[1],
                seq_lens: HostIndices::read("seq_lens", seq_lens)?,
            },
            PageTableFormat::Ragged { indptr } => Self::Ragged {
                indptr: HostIndices::read("kv_indptr", indptr)?,
            },
        })
    }

    /// Returns the `kv_len` of `sequence`, and the table column of its first page.
    #[inline]
    fn get_length_and_first_column(&self, sequence: usize, page_size: i64) -> Result<(i64, usize)> {
        let reject = |error_code, values| Err(make_table_error(error_code, sequence, values));
        match self {
            Self::Csr {
                indptr,
                entry_count,
                last_page_len,
                ..
            } => {
                let pages = indptr.get_entry_range(sequence)?;
                if pages.end > *entry_count {
                    return reject(abi::HIPTILE_FAULT_ENTRIES, [pages.end, *entry_count, 0]);
                }
                let last_page_key_count = last_page_len
                    .as_ref()
                    .map_or(1, |lengths| lengths.get(sequence));
                // For a sequence without pages, engines write 0 or the page size to `kv_last_page_len`.
                let min_key_count = i64::from(!pages.is_empty());
                if !(min_key_count..=page_size).contains(&last_page_key_count) {
                    return reject(
                        abi::HIPTILE_FAULT_LAST_PAGE,
                        [last_page_key_count, min_key_count, page_size],
                    );
                }
                let kv_len = match pages.end - pages.start {
                    0 => 0,
                    page_count => (page_count - 1)
                        .saturating_mul(page_size)
                        .saturating_add(last_page_key_count),
                };
                Ok((kv_len, pages.start as usize))
            }
            Self::Blocks {
                column_count,
                seq_lens,
                ..
            } => {
                let (kv_len, max_kv_len) = (
                    seq_lens.get(sequence),
                    column_count.saturating_mul(page_size),
                );
                if !(0..=max_kv_len).contains(&kv_len) {
                    return reject(abi::HIPTILE_FAULT_SEQ_LENS, [kv_len, max_kv_len, 0]);
                }
                Ok((kv_len, 0))
            }
            Self::Ragged { indptr } => indptr
                .get_entry_range(sequence)
                .map(|keys| (keys.end - keys.start, keys.start as usize)),
        }
    }
}
