//! Context parallelism: one rank's part of a batch whose KV pages are distributed over several ranks.
//!
//! A rank's pages of a sequence concatenate to a shorter sequence whose indices are not key positions, so
//! causal and window masking cannot apply directly. Queries are therefore split into chunks, and each
//! chunk's keys into regions: interior keys need no mask, and keys at a window edge get an explicit one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::mask::PackedMask;
use super::schedule::PlannerScratch;
use super::{PageTable, PlanOptions, PrefillPlan, Qkv};
use crate::device::try_reserve;
use crate::kv_cache::AttentionWindow;
use crate::kv_cache::batch::{Batch, KvCacheShape, Sequence};
use crate::kv_cache::page_indices::PageIndices;
use crate::kv_cache::page_table::check_index_dtype;
use crate::{Error, Result, View};

/// Also bounds the number of keys in an edge region.
const QUERY_CHUNK_SIZE: u32 = 256;

/// The assignment of a page table's pages to ranks, and the local rank.
#[derive(Debug, Clone, Copy)]
pub struct Shard<'a> {
    /// The rank that owns each page, in the shape of `kv_indices` or `block_table`. A page's id indexes
    /// that rank's caches, and other ranks ignore it.
    pub owners: View<'a>,
    /// The local rank.
    pub rank: u32,
    /// The number of ranks (world size).
    pub ranks: u32,
}

/// A summary of the index data that all ranks must agree on. It is comparable within one build.
///
/// Padding entries, page ids, index types and the format of the page table do not affect it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchDigest {
    /// The rows of `q` that belong to a sequence.
    pub token_count: i64,
    /// The hash of each sequence's `q_len`.
    pub q_lengths: u64,
    /// The hash of each sequence's `kv_len`.
    pub kv_lengths: u64,
    /// The hash of the owner of each page that a query attends to.
    pub owners: u64,
    /// The hash of the mask's bytes, if there is a mask.
    pub mask: Option<u64>,
}

fn compute_hash(values: impl IntoIterator<Item: Hash>) -> u64 {
    let mut hasher = DefaultHasher::new();
    for value in values {
        value.hash(&mut hasher);
    }
    hasher.finish()
}

#[derive(Clone, Copy)]
enum KeyRegion {
    Interior,
    SinkTokens,
    LeftEdge,
    RightEdge,
}

impl KeyRegion {
    /// The keys in this region for the queries at `positions`.
    fn get_key_range(
        self,
        window: AttentionWindow,
        positions: &Range<i32>,
        kv_len: i32,
    ) -> Range<i32> {
        let [first_query_keys, last_query_keys] = [positions.start, positions.end - 1]
            .map(|position| window.get_key_range(position, position, 0..kv_len));
        let interior_end = first_query_keys.end.max(last_query_keys.start);
        match self {
            Self::SinkTokens => 0..window.sink_token_count.min(first_query_keys.start),
            Self::LeftEdge => first_query_keys.start..last_query_keys.start,
            Self::Interior => last_query_keys.start..interior_end,
            Self::RightEdge => interior_end..last_query_keys.end,
        }
    }
}

/// The global batch, and the pages of it that this rank owns.
struct LocalBatch {
    global_batch: Batch,
    window: AttentionWindow,
    page_size: u32,
    /// The ids of the local pages. `logical_pages` has the index of each within its sequence.
    page_indices: PageIndices,
    logical_pages: Vec<u32>,
    /// Each sequence's range of `page_indices` and `logical_pages`.
    sequence_ranges: Vec<Range<usize>>,
}

impl Shard<'_> {
    /// Plans the attention of all queries over the local keys, as up to four plans over disjoint keys.
    /// [`merge_states`](crate::merge_states) combines the outputs of all plans on all ranks into the
    /// full result.
    ///
    /// Pass `sinks` to exactly one of those runs. Pass `alibi_slopes` to none, since the plans do not
    /// have the global key positions. `options.capacity` is ignored.
    pub fn plans<'a>(
        &self,
        qkv: &Qkv<'_>,
        qo_indptr: impl Into<View<'a>>,
        table: &PageTable<'_>,
        options: &PlanOptions,
    ) -> Result<Vec<PrefillPlan>> {
        Ok(self.plan_with_digest(qkv, qo_indptr, table, options)?.0)
    }

    /// [`plans`](Self::plans), and a digest for the caller to compare between ranks.
    pub fn plan_with_digest<'a>(
        &self,
        qkv: &Qkv<'_>,
        qo_indptr: impl Into<View<'a>>,
        table: &PageTable<'_>,
        options: &PlanOptions,
    ) -> Result<(Vec<PrefillPlan>, BatchDigest)> {
        // Exhaustive, so that a new option has to be forwarded to the regions' plans or rejected.
        let PlanOptions {
            causal: _,
            window: _,
            kept_tokens: _,
            mask,
            batch_invariant,
            capacity: _,
        } = *options;
        let validated = qkv.validate()?;
        let local_batch = self.select_local_pages(
            qo_indptr.into(),
            table,
            validated.get_cache_shape(),
            options.get_attention_window(),
        )?;
        let user_mask = mask.map(|mask| {
            PackedMask::from_view(
                mask,
                local_batch.global_batch.mask_element_count,
                qkv.q.stream(),
            )?;
            mask.as_bytes().read_to_host::<u8>()
        });
        let user_mask = user_mask.transpose()?;
        let mut plans = Vec::new();
        for region in [
            KeyRegion::SinkTokens,
            KeyRegion::LeftEdge,
            KeyRegion::RightEdge,
            KeyRegion::Interior,
        ] {
            let has_mask =
                user_mask.is_some() || matches!(region, KeyRegion::LeftEdge | KeyRegion::RightEdge);
            let (batch, mask) =
                local_batch.build_region_batch(region, has_mask, user_mask.as_deref())?;
            let has_keys = |chunk: &Sequence| chunk.first_key < chunk.kv_len;
            // A rank without keys still needs one plan, to produce an output and to apply `sinks`.
            let needs_empty_plan = matches!(region, KeyRegion::Interior) && plans.is_empty();
            if needs_empty_plan || batch.sequences.iter().any(has_keys) {
                let options = PlanOptions {
                    mask: has_mask.then(|| View::from(&mask)),
                    batch_invariant,
                    ..PlanOptions::default()
                };
                plans.push(PlannerScratch::with_thread_local(|scratch| {
                    scratch.batch = batch;
                    PrefillPlan::from_scratch_batch(&validated, scratch, &options)
                })?);
            }
        }
        Ok((plans, local_batch.compute_digest(user_mask.as_deref())))
    }

    fn select_local_pages(
        &self,
        qo_indptr: View<'_>,
        table: &PageTable<'_>,
        cache_shape: KvCacheShape,
        window: AttentionWindow,
    ) -> Result<LocalBatch> {
        if self.rank >= self.ranks {
            return Err(Error::Argument {
                name: "rank",
                value: self.rank.to_string(),
                expected: format!("there are {} ranks", self.ranks),
            });
        }
        let table_indices = table.get_page_indices().ok_or_else(|| Error::Argument {
            name: "table",
            value: "ragged".into(),
            expected: "only a paged table can be sharded".into(),
        })?;
        self.owners
            .check_lengths("owners", table_indices.lengths())?;
        check_index_dtype("owners", &self.owners)?;
        table.check_shapes(&qo_indptr, cache_shape.page_size)?;

        // Parsing `owners` as page ids validates exactly the entries that queries attend to.
        let owner_table_shape = KvCacheShape {
            page_count: self.ranks,
            ..cache_shape
        };
        let global_batch = Batch::from_page_table(
            qo_indptr,
            &table.with_page_indices(self.owners),
            owner_table_shape,
            window,
        );
        let global_batch = global_batch.map_err(|error| match error {
            Error::PageId {
                sequence,
                page,
                id,
                page_count: rank_count,
            } => Error::Sequence {
                sequence,
                message: format!(
                    "its page {page} is on rank {id}, but there are {rank_count} ranks"
                ),
            },
            error => error,
        })?;
        let mut global_page_indices = PageIndices::default();
        global_page_indices.gather(table_indices, &global_batch.page_ranges)?;

        let (mut page_indices, mut logical_pages, mut sequence_ranges) =
            (PageIndices::default(), Vec::new(), Vec::new());
        let mut ranges_by_sequence = global_batch
            .page_ranges
            .chunk_by(|a, b| a.sequence_index == b.sequence_index);
        for sequence in &global_batch.sequences {
            let start = page_indices.len();
            // The last query attends to its own key, so a sequence has page ranges if `kv_len > 0`.
            let page_ranges = (sequence.kv_len > 0)
                .then(|| ranges_by_sequence.next())
                .flatten();
            for page_range in page_ranges.unwrap_or_default() {
                for (index, logical_page) in page_range
                    .get_output_range()
                    .zip(page_range.first_logical_page..)
                {
                    if global_batch.page_indices[index] != self.rank {
                        continue;
                    }
                    if global_page_indices[index] >= cache_shape.page_count {
                        return Err(page_range.make_page_id_error(
                            table_indices,
                            index,
                            cache_shape.page_count,
                        ));
                    }
                    page_indices.append([global_page_indices[index]].into_iter())?;
                    logical_pages.push(logical_page);
                }
            }
            sequence_ranges.push(start..page_indices.len());
        }
        Ok(LocalBatch {
            global_batch,
            window,
            page_size: cache_shape.page_size,
            page_indices,
            logical_pages,
            sequence_ranges,
        })
    }
}

impl LocalBatch {
    fn compute_digest(&self, mask: Option<&[u8]>) -> BatchDigest {
        // `select_local_pages` parsed `owners` as the page ids of `global_batch`.
        let (sequences, owners) = (
            &self.global_batch.sequences,
            &self.global_batch.page_indices,
        );
        let used_indices = self
            .global_batch
            .page_ranges
            .iter()
            .flat_map(|page_range| page_range.get_output_range());
        BatchDigest {
            token_count: self.global_batch.token_count.into(),
            q_lengths: compute_hash(sequences.iter().map(|sequence| sequence.q_len)),
            kv_lengths: compute_hash(sequences.iter().map(|sequence| sequence.kv_len)),
            owners: compute_hash(used_indices.map(|index| owners[index])),
            mask: mask.map(|bytes| compute_hash([bytes])),
        }
    }

    /// Builds a non-causal batch with one sequence for `region` of each query chunk, and its mask if `has_mask`.
    fn build_region_batch(
        &self,
        region: KeyRegion,
        has_mask: bool,
        user_mask: Option<&[u8]>,
    ) -> Result<(Batch, Vec<u8>)> {
        let (window, page_size) = (self.window, self.page_size);
        let (mut chunks, mut mask) = (Vec::new(), Vec::new());
        for (sequence, sequence_range) in self
            .global_batch
            .sequences
            .iter()
            .zip(&self.sequence_ranges)
        {
            let logical_pages = &self.logical_pages[sequence_range.clone()];
            // The local slot index of the first local key at or after `key`.
            let find_local_slot = |key: i32| {
                let (page, slot) = (key as u32 / page_size, key as u32 % page_size);
                match logical_pages.binary_search(&page) {
                    Ok(index) => index as u32 * page_size + slot,
                    Err(index) => index as u32 * page_size,
                }
            };
            for token in (0..sequence.q_len).step_by(QUERY_CHUNK_SIZE as usize) {
                let q_len = QUERY_CHUNK_SIZE.min(sequence.q_len - token);
                let first_position = sequence.get_first_query_position() + token as i32;
                let positions = first_position..first_position + q_len as i32;
                let keys = region.get_key_range(window, &positions, sequence.kv_len);
                let (begin, end) = (find_local_slot(keys.start), find_local_slot(keys.end));
                let page = begin / page_size;
                let slots = page * page_size..if begin < end { end } else { page * page_size };
                chunks.push(Sequence {
                    first_token: sequence.first_token + token,
                    q_len,
                    first_key: (begin.min(slots.end) - slots.start) as i32,
                    kv_len: slots.len() as i32,
                    page_offset: (sequence_range.start + page as usize) as i64,
                    mask_offset: mask.len() as i64,
                });
                if !has_mask {
                    continue;
                }
                try_reserve(&mut mask, slots.len() * positions.len())?;
                let get_key_index = |slot: u32| {
                    (logical_pages[(slot / page_size) as usize] * page_size + slot % page_size)
                        as i32
                };
                let keys: Vec<_> = slots.map(get_key_index).collect();
                for (position, token) in positions.zip(i64::from(token)..) {
                    let key_range = window.get_key_range(position, position, 0..sequence.kv_len);
                    let mask_row = user_mask.map(|mask_bytes| {
                        &mask_bytes
                            [(sequence.mask_offset + token * i64::from(sequence.kv_len)) as usize..]
                    });
                    mask.extend(keys.iter().map(|&key| {
                        let is_in_window = key < key_range.end
                            && (key >= key_range.start || key < window.sink_token_count);
                        u8::from(
                            is_in_window
                                && mask_row.is_none_or(|mask_row| mask_row[key as usize] != 0),
                        )
                    }));
                }
            }
        }
        let batch = Batch {
            batch_size: chunks.len(),
            sequences: chunks,
            page_indices: self.page_indices.clone(),
            has_aliased_page_indices: true,
            token_count: self.global_batch.token_count,
            page_count: self.page_indices.find_max().map_or(0, |id| id + 1),
            mask_element_count: mask.len() as i64,
            ..Batch::default()
        };
        Ok((batch, mask))
    }
}
