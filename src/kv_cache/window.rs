//! The range of keys that a query attends to, which determines the pages in use.

use std::ops::Range;

use super::MAX_SEQUENCE_LENGTH;

/// Causal and sliding-window masking as one rule. An unbounded side is [`MAX_SEQUENCE_LENGTH`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct AttentionWindow {
    /// The number of leading keys that `window_left` does not mask.
    pub sink_token_count: i32,
    pub window_left: i32,
    pub window_right: i32,
}

impl AttentionWindow {
    pub fn new(
        is_causal: bool,
        (left, right): (Option<u64>, Option<u64>),
        sink_token_count: u64,
    ) -> Self {
        let clamp = |key_count: u64| key_count.min(MAX_SEQUENCE_LENGTH as u64) as i32;
        let clamp_side = |side: Option<u64>| clamp(side.unwrap_or(u64::MAX));
        Self {
            sink_token_count: left.map_or(0, |_| clamp(sink_token_count)),
            window_left: clamp_side(left),
            window_right: if is_causal { 0 } else { clamp_side(right) },
        }
    }

    /// The part of `keys` that any query in `first_position..=last_position` attends to, excluding sink tokens.
    #[inline]
    pub fn get_key_range(
        self,
        first_position: i32,
        last_position: i32,
        keys: Range<i32>,
    ) -> Range<i32> {
        let begin = (first_position - self.window_left)
            .max(keys.start)
            .min(keys.end);
        begin
            ..(last_position + self.window_right + 1)
                .max(begin)
                .min(keys.end)
    }
}
