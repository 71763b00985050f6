//! The split-KV heuristic: chooses the split size that minimizes the makespan.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The cost of a tile's prologue and epilogue, in KV blocks.
const TILE_OVERHEAD: u64 = 1;
const PARTIAL_ROW_COST: u64 = crate::abi::HIPTILE_PREFILL_PARTIAL_ROW_COST as u64;
/// Candidates for `max_split_cost`, in percent of the mean cost per worker. Values just above 100 / n
/// allow for rounding, so that the splits do not spill into another wave.
const SPLIT_COST_PERCENTAGES: [u64; 11] = [300, 190, 125, 112, 104, 100, 56, 52, 50, 35, 26];

/// The work of one tile, for one KV head.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TileCost {
    pub kv_block_count: u32,
    /// In units of one query row against one KV block.
    pub cost_per_block: u32,
    pub row_count: u32,
}

impl TileCost {
    pub fn total(self) -> u64 {
        (u64::from(self.kv_block_count) + TILE_OVERHEAD) * u64::from(self.cost_per_block)
    }

    /// The number of splits for which the KV blocks of each cost about `max_split_cost` at most.
    pub fn compute_num_splits(self, max_split_cost: u64) -> u32 {
        if self.total() <= max_split_cost {
            return 1;
        }
        u64::from(self.kv_block_count)
            .div_ceil(max_split_cost.div_ceil(self.cost_per_block.into()))
            .max(1) as u32
    }
}

/// The argument for [`TileCost::compute_num_splits`] that minimizes the makespan; `u64::MAX` for no split.
pub(super) fn choose_max_split_cost(
    tile_costs: impl Iterator<Item = TileCost> + Clone,
    kv_head_count: u32,
    worker_count: u32,
) -> u64 {
    let (head_count, worker_count) = (u64::from(kv_head_count), u64::from(worker_count));
    let total_cost = tile_costs.clone().fold(0u64, |total_cost, tile_cost| {
        total_cost.saturating_add(tile_cost.total() * head_count)
    });
    let cost_per_worker = total_cost.div_ceil(worker_count);
    // Small tiles only fill idle time, so the few large ones determine the makespan.
    let mut large_tiles: Vec<_> = tile_costs
        .filter(|tile_cost| tile_cost.total() > cost_per_worker / 8)
        .collect();
    if worker_count == 1
        || large_tiles.iter().all(|tile_cost| {
            tile_cost.kv_block_count < 2 || tile_cost.total() <= cost_per_worker / 4
        })
    {
        return u64::MAX;
    }
    large_tiles.sort_unstable();

    let (mut jobs, mut best) = (
        Vec::with_capacity(2 * large_tiles.len()),
        (u64::MAX, u64::MAX),
    );
    let max_tile_cost = large_tiles
        .iter()
        .map(|tile_cost| tile_cost.total())
        .max()
        .unwrap_or(0);
    let candidates =
        SPLIT_COST_PERCENTAGES.map(|percent| (cost_per_worker * percent).div_ceil(100));
    for max_split_cost in [u64::MAX].into_iter().chain(
        candidates
            .into_iter()
            .filter(|&max_split_cost| max_split_cost < max_tile_cost),
    ) {
        jobs.clear();
        let (mut total_cost, mut partial_row_count) = (total_cost, 0);
        for equal_tiles in large_tiles.chunk_by(TileCost::eq) {
            let (tile_cost, work_item_count) =
                (equal_tiles[0], equal_tiles.len() as u64 * head_count);
            let num_splits = tile_cost.compute_num_splits(max_split_cost);
            if num_splits > 1 {
                partial_row_count +=
                    u64::from(num_splits) * u64::from(tile_cost.row_count) * work_item_count;
            }
            let get_split_cost = |kv_block_count| {
                TileCost {
                    kv_block_count,
                    ..tile_cost
                }
                .total()
            };
            let (kv_block_count, longer_split_count) = (
                tile_cost.kv_block_count / num_splits,
                tile_cost.kv_block_count % num_splits,
            );
            for (cost, count) in [
                (get_split_cost(kv_block_count + 1), longer_split_count),
                (
                    get_split_cost(kv_block_count),
                    num_splits - longer_split_count,
                ),
            ] {
                jobs.extend((count > 0).then_some((cost, u64::from(count) * work_item_count)));
                total_cost += cost * u64::from(count) * work_item_count;
            }
            total_cost -= tile_cost.total() * work_item_count;
        }
        let (balanced_cost, merge_cost) = (
            total_cost / worker_count,
            partial_row_count * PARTIAL_ROW_COST / worker_count,
        );
        // The simulation dominates planning time, so skip it if the makespan's lower bound cannot win.
        let max_job_cost = jobs.iter().map(|&(cost, _)| cost).max().unwrap_or(0);
        if balanced_cost.max(max_job_cost) + merge_cost < best.0 {
            let makespan =
                compute_lpt_makespan(&mut jobs, worker_count).max(balanced_cost) + merge_cost;
            if makespan < best.0 {
                best = (makespan, max_split_cost);
            }
        }
    }
    best.1
}

/// Simulates longest-processing-time-first scheduling of `jobs`, given as (cost, count).
fn compute_lpt_makespan(jobs: &mut [(u64, u64)], worker_count: u64) -> u64 {
    jobs.sort_unstable_by_key(|&job| Reverse(job));
    // A min-heap of (time, number of workers that become idle then).
    let mut idle_times = BinaryHeap::from([Reverse((0, worker_count))]);
    let mut makespan = 0;
    for &mut (cost, mut count) in jobs {
        while count > 0 {
            let Reverse((time, idle_count)) =
                idle_times.pop().expect("every worker is in the heap");
            let assigned_count = idle_count.min(count);
            idle_times.push(Reverse((time + cost, assigned_count)));
            if idle_count > assigned_count {
                idle_times.push(Reverse((time, idle_count - assigned_count)));
            }
            makespan = makespan.max(time + cost);
            count -= assigned_count;
        }
    }
    makespan
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_splits_of_first_tile(
        kv_block_counts: &[u32],
        kv_head_count: u32,
        worker_count: u32,
    ) -> u32 {
        let tile_costs: Vec<_> = kv_block_counts
            .iter()
            .map(|&kv_block_count| TileCost {
                kv_block_count,
                cost_per_block: 128,
                row_count: 64,
            })
            .collect();
        tile_costs[0].compute_num_splits(choose_max_split_cost(
            tile_costs.iter().copied(),
            kv_head_count,
            worker_count,
        ))
    }

    #[test]
    fn long_kv_range_is_split_into_one_wave() {
        assert_eq!(count_splits_of_first_tile(&[1024], 8, 132), 16);
    }

    #[test]
    fn balanced_work_is_not_split() {
        assert_eq!(count_splits_of_first_tile(&[64; 33], 8, 132), 1);
        assert_eq!(count_splits_of_first_tile(&[64; 4096], 8, 132), 1);
        assert_eq!(count_splits_of_first_tile(&[1024], 8, 1), 1);
    }
}
