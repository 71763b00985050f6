//! The attention mask of a KV block: causality, the sliding window, sink tokens and the custom mask.

use std::ops::Range;
use std::ptr::with_exposed_provenance;

use super::job::Job;
use super::panel::BLOCK_N;
use super::panel_storage::PanelLayout;

/// One bit per key of a KV block.
pub type KeyBitset = u128;
/// The number of 32-bit words in a [`KeyBitset`].
pub const MASK_WORD_COUNT: usize = BLOCK_N / 32;

/// The mask of one query panel against one KV block.
pub struct BlockMask<'a, V> {
    /// The smallest range that contains every key that is unmasked for any row.
    pub unmasked_range: Range<usize>,
    /// The keys that are unmasked for every row.
    pub fully_unmasked: KeyBitset,
    /// Each lane's [`KeyBitset`], indexed by word, then by vector. Read only for keys outside `fully_unmasked`.
    pub lane_masks: &'a [V],
}

impl<'a, V: bytemuck::Pod> BlockMask<'a, V> {
    /// Returns `None` if every key is masked for every row.
    ///
    /// # Safety
    /// `job` must be valid, and contain the panel `layout` and `block`.
    #[inline(always)]
    pub unsafe fn new(
        job: &Job,
        layout: &PanelLayout,
        block: &Range<usize>,
        lane_masks: &'a mut [V],
    ) -> Option<Self> {
        let [first_window, last_window] = [layout.rows.start, layout.rows.end - 1]
            .map(|row| job.compute_window(job.get_token(row), block));
        if first_window.start >= last_window.end {
            return None;
        }
        // With an odd key count, the last bf16 pair includes one key past the block, which must be masked.
        let is_unmasked = (last_window.start..first_window.end)
            == (0..block.len().next_multiple_of(2))
            && job.params.args.options.mask == 0;
        let (any_unmasked, fully_unmasked) = if is_unmasked {
            (range_to_bitset(first_window), KeyBitset::MAX)
        } else {
            // SAFETY: the caller guarantees that the job is valid, and contains the rows and the keys.
            unsafe { fill_lane_masks(job, layout, block, bytemuck::cast_slice_mut(lane_masks)) }
        };
        (any_unmasked != 0).then(|| Self {
            unmasked_range: any_unmasked.trailing_zeros() as usize
                ..any_unmasked.ilog2() as usize + 1,
            fully_unmasked,
            lane_masks,
        })
    }
}

/// Writes each lane's mask to `words`. Returns the keys that are unmasked for any row, and for all rows.
///
/// # Safety
/// As [`BlockMask::new`].
unsafe fn fill_lane_masks(
    job: &Job,
    layout: &PanelLayout,
    block: &Range<usize>,
    words: &mut [u32],
) -> (KeyBitset, KeyBitset) {
    let (mut any_unmasked, mut fully_unmasked, mut row) = (0, KeyBitset::MAX, layout.rows.start);
    let find_first_lane = |row: u32| (row - layout.rows.start) as usize * layout.lanes_per_row;
    while row < layout.rows.end {
        let token = job.get_token(row);
        let end_row = layout
            .rows
            .end
            .min((token + 1) * job.params.gqa_group_size.divisor() - job.tile.first_head);
        // SAFETY: the caller guarantees that the job is valid, and contains the row and the keys.
        let unmasked = unsafe { job.compute_unmasked_keys(token, block) };
        for word in 0..MASK_WORD_COUNT {
            words[word * layout.lane_count..][find_first_lane(row)..find_first_lane(end_row)]
                .fill((unmasked >> (32 * word)) as u32);
        }
        (any_unmasked, fully_unmasked, row) =
            (any_unmasked | unmasked, fully_unmasked & unmasked, end_row);
    }
    (any_unmasked, fully_unmasked)
}

impl Job<'_> {
    /// The keys of `block` inside the causal and sliding window of `token`, relative to `block.start`.
    #[inline(always)]
    fn compute_window(&self, token: u32, block: &Range<usize>) -> Range<usize> {
        let args = self.params.args;
        let position = i64::from(self.tile.position) + i64::from(token) - block.start as i64;
        let clamp_to_block =
            |offset: i32| (position + i64::from(offset)).clamp(0, block.len() as i64) as usize;
        (if self.is_sink_block(block) {
            0
        } else {
            clamp_to_block(-args.left)
        })..clamp_to_block(args.right + 1)
    }

    /// The keys of `block` that `token` attends to.
    ///
    /// # Safety
    /// The job must be valid, and contain `token` and `block`.
    #[inline(always)]
    pub unsafe fn compute_unmasked_keys(&self, token: u32, block: &Range<usize>) -> KeyBitset {
        let (window, mask) = (
            self.compute_window(token, block),
            self.params.args.options.mask,
        );
        if mask == 0 || window.is_empty() {
            return range_to_bitset(window);
        }
        let row_offset = self.tile.first_mask + i64::from(token) * i64::from(self.tile.kv_len);
        let address =
            mask as usize + row_offset as usize + self.get_first_key_position(block) + window.start;
        // SAFETY: the mask has one byte for each of the sequence's `q_len * kv_len` pairs.
        let bytes =
            unsafe { std::slice::from_raw_parts(with_exposed_provenance(address), window.len()) };
        pack_nonzero_bytes(bytes) << window.start
    }
}

#[inline(always)]
fn range_to_bitset(keys: Range<usize>) -> KeyBitset {
    if keys.is_empty() {
        0
    } else {
        KeyBitset::MAX >> (BLOCK_N - keys.len()) << keys.start
    }
}

/// Sets bit `i` if `bytes[i] != 0`.
fn pack_nonzero_bytes(bytes: &[u8]) -> KeyBitset {
    const LOW_7_BITS: u64 = u64::from_le_bytes([0x7f; 8]);
    /// Moves the top bit of each byte into the top byte.
    const MOVEMASK_MULTIPLIER: u64 = 0x0002_0408_1020_4081;

    let (words, tail) = bytes.as_chunks();
    let tail_bits = tail
        .iter()
        .rfold(0, |bits, &byte| bits << 1 | KeyBitset::from(byte != 0));
    words.iter().rfold(tail_bits, |bits, &word| {
        let word = u64::from_le_bytes(word);
        let top_bits = (word | ((word & LOW_7_BITS) + LOW_7_BITS)) & !LOW_7_BITS;
        bits << 8 | KeyBitset::from(top_bits.wrapping_mul(MOVEMASK_MULTIPLIER) >> 56)
    })
}
