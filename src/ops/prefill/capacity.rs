//! Fixed-size workspaces, whose addresses stay valid in a captured graph across plan updates.

use super::schedule::{PlannerScratch, Scheduler};
use super::workspace::{BatchLimits, WorkspaceSizes};
use crate::kv_cache::batch::Batch;
use crate::kv_cache::{MAX_PAGE_INDICES, MAX_TOKENS};
use crate::{Error, Result};

/// The upper bound on the memory reserved for masks, unless the first batch's mask is larger.
const MAX_RESERVED_MASK_BYTES: u64 = 1 << 28;

/// The largest batch that a [`PrefillPlan`](super::PrefillPlan) will be updated to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    /// The total number of query tokens.
    pub tokens: u64,
    /// The number of sequences, including empty ones.
    pub sequences: u64,
    /// The total page count of the sequences that have queries; for unpaged K and V, their token count.
    pub pages: u64,
}

/// A [`Capacity`], and the workspace sizes reserved for it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Reservation {
    capacity: Capacity,
    pub sizes: WorkspaceSizes,
    has_mask: bool,
}

impl Reservation {
    pub fn new(
        capacity: Capacity,
        scheduler: &Scheduler,
        initial_mask_bytes: Option<u64>,
    ) -> Result<Self> {
        let Capacity {
            tokens,
            sequences,
            pages,
        } = capacity;
        Error::check_limit("the tokens of `capacity`", tokens.into(), MAX_TOKENS.into())?;
        Error::check_limit("the pages of `capacity`", pages.into(), MAX_PAGE_INDICES)?;
        let limits = BatchLimits {
            max_token_count: tokens,
            max_batch_size: sequences,
            max_pages_per_sequence: pages,
            // Shared-prefix tiles store an index and a position for each token.
            page_index_count: pages + 2 * tokens,
        };
        let worst_case_mask_bytes =
            tokens.saturating_mul(pages * u64::from(scheduler.shape.page_size));
        Ok(Self {
            capacity,
            sizes: WorkspaceSizes {
                mask_bytes: initial_mask_bytes.map_or(0, |first| {
                    worst_case_mask_bytes
                        .min(MAX_RESERVED_MASK_BYTES)
                        .max(first)
                }),
                ..WorkspaceSizes::compute_worst_case(limits, scheduler)?
            },
            has_mask: initial_mask_bytes.is_some(),
        })
    }

    /// Fails if `batch` or its mask exceeds the capacity.
    pub fn check_batch(&self, batch: &Batch, page_size: u32, has_mask: bool) -> Result<()> {
        let page_counts = batch
            .sequences
            .iter()
            .map(|sequence| (sequence.kv_len as u64).div_ceil(page_size.into()));
        let mask_bytes = if has_mask {
            batch.mask_element_count
        } else {
            0
        };
        if has_mask != self.has_mask {
            return Err(Error::Argument {
                name: "mask",
                value: if has_mask { "given" } else { "missing" }.into(),
                expected: "a plan with a `capacity` takes one for every batch or for none".into(),
            });
        }
        for (unit, limit, required) in [
            ("tokens", self.capacity.tokens, batch.token_count.into()),
            (
                "sequences",
                self.capacity.sequences,
                batch.batch_size as u64,
            ),
            ("pages", self.capacity.pages, page_counts.sum()),
            (
                "elements of `mask`",
                self.sizes.mask_bytes,
                mask_bytes as u64,
            ),
        ] {
            if required > limit {
                return Err(Error::Argument {
                    name: "capacity",
                    value: format!("{limit} {unit}"),
                    expected: format!("the batch has {required}"),
                });
            }
        }
        Ok(())
    }

    /// Builds the best schedule that fits `sizes`. It halves the worker count, which reduces split-KV, and
    /// then retries without shared prefixes. The batch must have passed [`check_batch`](Self::check_batch).
    pub fn build_schedule(
        &self,
        mut scheduler: Scheduler,
        scratch: &mut PlannerScratch,
    ) -> Result<()> {
        let (worker_count, mut allow_prefix_sharing) = (scheduler.worker_count, !self.has_mask);
        loop {
            scheduler.build_schedule(scratch, allow_prefix_sharing)?;
            if self.sizes.fits_schedule(&scratch.schedule) {
                return Ok(());
            }
            match (scheduler.worker_count, allow_prefix_sharing) {
                (2.., _) => scheduler.worker_count /= 2,
                (_, true) => (scheduler.worker_count, allow_prefix_sharing) = (worker_count, false),
                (_, false) => unreachable!("the worst-case sizes fit any unsplit batch"),
            }
        }
    }
}
