//! The cache slots of a case's tokens, and the index tensors that specify them.

use crate::check::TableFormat;
use crate::{PageTable, Result, Slots, Stream, Tensor};

#[derive(Debug)]
pub(super) enum SlotMapping {
    Explicit(Vec<i64>),
    FromPageTable(TableFormat, Vec<Sequence>),
}

#[derive(Debug)]
pub(super) struct Sequence {
    pub new_token_count: usize,
    pub kv_len: usize,
    pub page_ids: Vec<usize>,
}

impl Sequence {
    /// The sequence's page ids, with -1 for pages that receive no new token.
    fn get_table_row(&self, page_size: usize, column_count: usize) -> impl Iterator<Item = i64> {
        let first_written_page = (self.kv_len - self.new_token_count) / page_size;
        (0..column_count).map(move |page| {
            self.page_ids
                .get(page)
                .filter(|_| page >= first_written_page)
                .map_or(-1, |&id| id as i64)
        })
    }
}

impl SlotMapping {
    pub fn compute_slots(&self, page_size: usize) -> Vec<i64> {
        let get_sequence_slots = |sequence: &Sequence| {
            let get_slot = |key: usize| {
                (sequence.page_ids[key / page_size] * page_size + key % page_size) as i64
            };
            Vec::from_iter(
                (sequence.kv_len - sequence.new_token_count..sequence.kv_len).map(get_slot),
            )
        };
        match self {
            Self::Explicit(slots) => slots.clone(),
            Self::FromPageTable(_, sequences) => {
                sequences.iter().flat_map(get_sequence_slots).collect()
            }
        }
    }

    /// `[slots]` for `Explicit`; for `FromPageTable`, `qo_indptr` followed by the page table's tensors.
    pub fn upload_indices(
        &self,
        stream: &Stream,
        page_size: usize,
        has_i64_indices: bool,
    ) -> Result<Vec<Tensor>> {
        let upload_tensor = |values: &[i64], lengths: &[i64]| match has_i64_indices {
            true => Tensor::from_slice(stream, values, lengths),
            false => Tensor::from_slice(
                stream,
                &Vec::from_iter(values.iter().map(|&value| value as i32)),
                lengths,
            ),
        };
        let upload_vector = |values: Vec<i64>| upload_tensor(&values, &[values.len() as i64]);
        let (table_format, sequences) = match self {
            Self::Explicit(slots) => return Ok(vec![upload_vector(slots.clone())?]),
            Self::FromPageTable(table_format, sequences) => (table_format, sequences),
        };
        let map_sequences = |get_value: &dyn Fn(&Sequence) -> usize| {
            Vec::from_iter(sequences.iter().map(|sequence| get_value(sequence) as i64))
        };
        let upload_prefix_sums = |counts: &[i64]| {
            upload_vector(
                (0..=counts.len())
                    .map(|index| counts[..index].iter().sum())
                    .collect(),
            )
        };
        let (qo_indptr, page_counts) = (
            upload_prefix_sums(&map_sequences(&|sequence| sequence.new_token_count))?,
            map_sequences(&|sequence| sequence.page_ids.len()),
        );
        Ok(match table_format {
            TableFormat::Ragged => vec![qo_indptr, upload_prefix_sums(&page_counts)?],
            TableFormat::Csr => {
                let page_ids = sequences.iter().flat_map(|sequence| {
                    sequence.get_table_row(page_size, sequence.page_ids.len())
                });
                let kv_last_page_len =
                    map_sequences(&|sequence| (sequence.kv_len + page_size - 1) % page_size + 1);
                vec![
                    qo_indptr,
                    upload_prefix_sums(&page_counts)?,
                    upload_vector(page_ids.collect())?,
                    upload_vector(kv_last_page_len)?,
                ]
            }
            TableFormat::Blocks => {
                let column_count = page_counts.iter().max().unwrap_or(&0) + 1;
                let page_ids = sequences
                    .iter()
                    .flat_map(|sequence| sequence.get_table_row(page_size, column_count as usize));
                let block_table = upload_tensor(
                    &Vec::from_iter(page_ids),
                    &[sequences.len() as i64, column_count],
                )?;
                vec![
                    qo_indptr,
                    block_table,
                    upload_vector(map_sequences(&|sequence| sequence.kv_len))?,
                ]
            }
        })
    }
}

/// The `Slots` argument for the result of [`SlotMapping::upload_indices`].
pub(super) fn as_slots(tensors: &[Tensor]) -> Slots<'_> {
    let table = match &tensors[1..] {
        [kv_indptr] => PageTable::ragged(kv_indptr),
        [block_table, seq_lens] => PageTable::blocks(block_table, seq_lens),
        [kv_indptr, kv_indices, kv_last_page_len] => {
            PageTable::csr(kv_indptr, kv_indices, kv_last_page_len)
        }
        _ => return Slots::Listed(tensors[0].view()),
    };
    Slots::Last {
        qo_indptr: tensors[0].view(),
        table,
    }
}
