//! Transparent huge pages for output tensors.

use std::ops::Range;

/// Requests huge pages for a large output that is dense: whose `byte_count` equals the length of `span`.
/// Every page is about to be written, so this costs no memory, and 4 KiB page faults can take longer than
/// the operation itself.
#[cfg(target_os = "linux")]
pub fn advise_huge_pages(span: &Range<u64>, byte_count: usize) {
    const HUGE_PAGE_BYTES: u64 = 2 << 20;

    let Range { start, end } = *span;
    let (aligned_start, aligned_end) = (
        start.next_multiple_of(HUGE_PAGE_BYTES),
        end - end % HUGE_PAGE_BYTES,
    );
    if end - start == byte_count as u64 && aligned_start + HUGE_PAGE_BYTES < aligned_end {
        let address = std::ptr::with_exposed_provenance_mut(aligned_start as usize);
        // SAFETY: `MADV_HUGEPAGE` changes no memory contents, and a failure is harmless.
        unsafe {
            libc::madvise(
                address,
                (aligned_end - aligned_start) as usize,
                libc::MADV_HUGEPAGE,
            )
        };
    }
}

#[cfg(not(target_os = "linux"))]
pub fn advise_huge_pages(_: &Range<u64>, _: usize) {}
