//! Partitions a batch into segments: query rows that share one range of keys.

use std::ops::Range;

use super::shared_prefix::find_shared_prefixes;
use super::{MAX_WORK_ITEMS, Scheduler};
use crate::device::try_reserve;
use crate::kv_cache::batch::{Batch, Sequence};
use crate::kv_cache::page_indices::PageIndices;
use crate::{Error, Result};

/// A sequence, or the sequences that share a prefix.
pub(super) struct Segment {
    pub sequence: Sequence,
    pub key_range: Range<i32>,
    pub kind: SegmentKind,
    pub tile_count: u64,
}

#[derive(Clone, Copy)]
pub(super) enum SegmentKind {
    /// A sequence with all its keys.
    FullSequence,
    /// `page_indices` lists the token indices of all member sequences, then their positions.
    SharedPrefix,
    /// A sequence's keys after a shared prefix. Its rows start at `first_row` of the prefix's rows.
    Suffix { prefix_index: usize, first_row: u32 },
}

impl Scheduler {
    /// Fills `segments` with the shared prefixes, then the sequences. If there is a prefix, the segments index
    /// `page_indices`; otherwise that is left empty, and they index `batch.page_indices`.
    pub(super) fn build_segments(
        &self,
        batch: &Batch,
        allow_prefix_sharing: bool,
        segments: &mut Vec<Segment>,
        page_indices: &mut PageIndices,
    ) -> Result<()> {
        let prefixes = if allow_prefix_sharing {
            find_shared_prefixes(batch, &self.shape, self.window, &self.traits)
        } else {
            Vec::new()
        };
        let (gqa_group_size, block_m) =
            (u64::from(self.shape.gqa_group_size), self.traits.tile_rows);
        let count_tiles =
            |token_count: u32| (u64::from(token_count) * gqa_group_size).div_ceil(block_m.into());
        let make_full_segment = |&sequence: &Sequence| Segment {
            sequence,
            key_range: sequence.first_key..sequence.kv_len,
            kind: SegmentKind::FullSequence,
            tile_count: count_tiles(sequence.q_len),
        };
        segments.clear();
        page_indices.clear();
        try_reserve(segments, prefixes.len() + batch.sequences.len())?;
        let first_members = prefixes
            .iter()
            .map(|shared_prefix| shared_prefix.sequence_indices[0]);
        segments.extend(
            first_members.map(|first_member| make_full_segment(&batch.sequences[first_member])),
        );
        segments.extend(batch.sequences.iter().map(make_full_segment));
        if prefixes.is_empty() {
            return Ok(());
        }

        let (prefix_segments, sequence_segments) = segments.split_at_mut(prefixes.len());
        let mut duplicate_page_counts = vec![0; sequence_segments.len()];
        for shared_prefix in prefixes.iter().filter(|_| !batch.has_aliased_page_indices) {
            for &member in &shared_prefix.sequence_indices[1..] {
                duplicate_page_counts[member] =
                    shared_prefix.key_count as usize / self.shape.page_size as usize;
            }
        }
        copy_deduplicated_indices(
            &batch.page_indices,
            &duplicate_page_counts,
            sequence_segments,
            page_indices,
        )?;

        for (prefix_index, shared_prefix) in prefixes.iter().enumerate() {
            let first_token = page_indices.len() as u32;
            let mut q_len = 0;
            for &member in &shared_prefix.sequence_indices {
                let segment = &mut sequence_segments[member];
                let (first, token_count) = (segment.sequence.first_token, segment.sequence.q_len);
                segment.key_range.start = shared_prefix.key_count;
                segment.kind = SegmentKind::Suffix {
                    prefix_index,
                    first_row: q_len * self.shape.gqa_group_size,
                };
                page_indices.append(first..first + token_count)?;
                q_len += token_count;
                let row_count = u128::from(q_len) * u128::from(self.shape.gqa_group_size);
                Error::check_limit(
                    "the number of rows that share a prefix",
                    row_count,
                    MAX_WORK_ITEMS,
                )?;
            }
            for &member in &shared_prefix.sequence_indices {
                let sequence = sequence_segments[member].sequence;
                page_indices.append(
                    (sequence.get_first_query_position()..sequence.kv_len).map(i32::cast_unsigned),
                )?;
            }
            let sequence = Sequence {
                first_token,
                q_len,
                kv_len: shared_prefix.key_count,
                ..sequence_segments[shared_prefix.sequence_indices[0]].sequence
            };
            prefix_segments[prefix_index] = Segment {
                sequence,
                key_range: 0..shared_prefix.key_count,
                kind: SegmentKind::SharedPrefix,
                tile_count: count_tiles(q_len),
            };
        }
        Ok(())
    }
}

/// Copies `batch_indices` without each sequence's first `duplicate_page_counts` pages, which an earlier
/// sequence also has, and updates each segment's `page_offset`.
fn copy_deduplicated_indices(
    batch_indices: &[u32],
    duplicate_page_counts: &[usize],
    segments: &mut [Segment],
    page_indices: &mut PageIndices,
) -> Result<()> {
    let (mut next_index, mut dropped_count) = (0, 0);
    for (Segment { sequence, .. }, &page_count) in segments.iter_mut().zip(duplicate_page_counts) {
        if page_count > 0 {
            let first = sequence.page_offset as usize;
            page_indices.append(batch_indices[next_index..first].iter().copied())?;
            (next_index, dropped_count) = (first + page_count, dropped_count + page_count as i64);
        }
        sequence.page_offset -= dropped_count;
    }
    page_indices.append(batch_indices[next_index..].iter().copied())
}
