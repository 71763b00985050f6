//! Detects shared prefixes, so that their keys are read once for all sequences (cascade attention).

use std::cmp::Reverse;

use crate::abi::hiptile_prefill_geometry as KernelTraits;
use crate::kv_cache::AttentionWindow;
use crate::kv_cache::batch::{Batch, Sequence};
use crate::ops::prefill::shape::ProblemShape;

/// In keys. A shorter prefix saves less than merging its partial results costs.
const MIN_PREFIX_LENGTH: u32 = 512;
/// Keeps planning time linear in the batch size.
const MAX_PREFIXES_PER_BUCKET: usize = 4;

/// Leading keys that several sequences have in common, and that all their queries attend to.
#[derive(Debug, PartialEq)]
pub(super) struct SharedPrefix {
    pub key_count: i32,
    /// Ascending indices into `Batch::sequences`.
    pub sequence_indices: Vec<usize>,
}

/// Considers only memory-bound sequences, with fewer than `streaming_rows` rows. Each joins at most one prefix.
pub(super) fn find_shared_prefixes(
    batch: &Batch,
    shape: &ProblemShape,
    window: AttentionWindow,
    traits: &KernelTraits,
) -> Vec<SharedPrefix> {
    let get_shareable_pages = |sequence: &Sequence| {
        let row_count = u64::from(sequence.q_len) * u64::from(shape.gqa_group_size);
        // A prefix tile's rows get positions up to `block_m` past the prefix, where the window must not mask.
        let is_window_limited = sequence.kv_len + traits.tile_rows as i32 > window.window_left;
        if row_count >= traits.streaming_rows.into() || is_window_limited || sequence.first_key > 0
        {
            return &[][..];
        }
        let common_key_range = window.get_key_range(
            sequence.get_first_query_position(),
            sequence.get_first_query_position(),
            0..sequence.kv_len,
        );
        &batch.page_indices[sequence.page_offset as usize..]
            [..(common_key_range.end as u32 / shape.page_size) as usize]
    };
    let min_page_count = MIN_PREFIX_LENGTH.div_ceil(shape.page_size) as usize;
    let mut candidates: Vec<_> = (batch.sequences.iter().map(get_shareable_pages).enumerate())
        .filter(|(_, pages)| pages.len() >= min_page_count)
        .map(|(sequence_index, pages)| Candidate {
            sequence_index,
            pages,
            common_page_count: 0,
        })
        .collect();
    let bucket_key = |candidate: &Candidate<'_>| candidate.pages[min_page_count - 1];
    candidates.sort_by_key(bucket_key);

    let mut prefixes = Vec::new();
    for mut bucket in candidates.chunk_by_mut(|a, b| bucket_key(a) == bucket_key(b)) {
        for _ in 0..MAX_PREFIXES_PER_BUCKET {
            if bucket.len() < 2 {
                break;
            }
            let (member_count, page_count) = find_best_shared_prefix(bucket, min_page_count);
            let (members, rest) = bucket.split_at_mut(member_count);
            if member_count > 1 {
                let mut sequence_indices: Vec<_> =
                    members.iter().map(|member| member.sequence_index).collect();
                sequence_indices.sort_unstable();
                prefixes.push(SharedPrefix {
                    key_count: (page_count as u32 * shape.page_size) as i32,
                    sequence_indices,
                });
            }
            bucket = rest;
        }
    }
    prefixes
}

struct Candidate<'a> {
    sequence_index: usize,
    pages: &'a [u32],
    /// The length of the prefix in common with the bucket's first candidate.
    common_page_count: usize,
}

/// Finds the prefix of `candidates[0]` that saves the most page reads, and moves its members to the
/// front. Returns (member count, page count), or (1, 0) if there is none.
fn find_best_shared_prefix(
    candidates: &mut [Candidate<'_>],
    min_page_count: usize,
) -> (usize, usize) {
    let (first, others) = candidates
        .split_first_mut()
        .expect("a bucket has at least two candidates");
    for other in others.iter_mut() {
        other.common_page_count = count_common_prefix(first.pages, other.pages);
    }
    others.sort_by_key(|other| Reverse(other.common_page_count));
    let choices = (1..)
        .zip(others.iter().map(|other| other.common_page_count))
        .filter(|&(_, page_count)| page_count >= min_page_count);
    choices
        .max_by_key(|&(other_count, page_count)| other_count * page_count)
        .map_or((1, 0), |(other_count, page_count)| {
            (other_count + 1, page_count)
        })
}

fn count_common_prefix(a: &[u32], b: &[u32]) -> usize {
    /// Whole blocks compare at the speed of `memcmp`.
    const BLOCK_LENGTH: usize = 64;
    let block_count = std::iter::zip(
        a.as_chunks::<BLOCK_LENGTH>().0,
        b.as_chunks::<BLOCK_LENGTH>().0,
    )
    .take_while(|(a, b)| a == b)
    .count();
    let (a, b) = (
        &a[block_count * BLOCK_LENGTH..],
        &b[block_count * BLOCK_LENGTH..],
    );
    block_count * BLOCK_LENGTH + a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
