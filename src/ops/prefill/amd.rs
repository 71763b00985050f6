//! The preconditions of the AMD kernels that load K and V pages through SRDs.

use crate::abi::{hiptile_prefill_args as PrefillArgs, hiptile_strided4};
use crate::descriptor::Srd;

const ELEMENT_BYTES: u64 = 2;
const FOUR_GIB: u64 = 1 << 32;

/// Whether each aligned group of `keys_per_load` keys of one head is addressable by a single SRD.
pub(super) fn can_load_pages_with_srds(args: &PrefillArgs, keys_per_load: u32) -> bool {
    let page_size = args.page_size.divisor;
    let fits_srd = |cache: &hiptile_strided4, head_dim: u32| {
        let [page_stride, slot_stride, head_stride, _] = cache.strides;
        let row_bytes = u64::from(head_dim) * ELEMENT_BYTES;
        // Rows must ascend without overlap, so that reducing `num_records` excludes whole keys.
        (row_bytes as i64..=(Srd::WINDOW_BYTES / keys_per_load).into()).contains(&slot_stride) && {
            let slot_span_bytes = u64::from(page_size - 1) * slot_stride as u64;
            let head_span_bytes = u64::from(args.kv_heads - 1) * head_stride.unsigned_abs();
            !any_page_crosses_4gib(
                cache.begin..cache.end,
                page_stride.unsigned_abs(),
                slot_span_bytes + head_span_bytes + row_bytes,
            )
        }
    };
    page_size.is_multiple_of(keys_per_load)
        && fits_srd(&args.k, args.head_dim)
        && fits_srd(&args.v, args.value_dim)
}

/// Whether a page straddles a multiple of 4 GiB. Pages start every `page_stride` bytes of `cache_range`.
fn any_page_crosses_4gib(
    cache_range: std::ops::Range<u64>,
    page_stride: u64,
    page_bytes: u64,
) -> bool {
    let first_boundary = (cache_range.start + 1).next_multiple_of(FOUR_GIB);
    (first_boundary..cache_range.end)
        .step_by(FOUR_GIB as usize)
        .any(|boundary| {
            let last_byte_offset = (boundary - cache_range.start - 1).checked_rem(page_stride);
            last_byte_offset.is_none_or(|offset_in_page| offset_in_page + 1 < page_bytes)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn page_crossing_check_matches_brute_force() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut crossing_count = 0;
        for _ in 0..2000 {
            let [page_stride, page_bytes] = [rng.u64(0..9) << 28, rng.u64(1..9) << 28];
            let (begin, page_count) = (rng.u64(0..32) << 28, rng.u64(1..12));
            let mut page_starts = (0..page_count).map(|page| begin + page * page_stride);
            let expected =
                page_starts.any(|start| start / FOUR_GIB != (start + page_bytes - 1) / FOUR_GIB);
            let cache_range = begin..begin + (page_count - 1) * page_stride + page_bytes;
            assert_eq!(
                any_page_crosses_4gib(cache_range, page_stride, page_bytes),
                expected
            );
            crossing_count += u32::from(expected);
        }
        assert!((200..1800).contains(&crossing_count));
    }
}
