//! Decides whether a scheduled batch runs on a decode kernel, and with how many warps per tile.

use super::dispatch::select_decode_kernel;
use super::features::Features;
use super::schedule::{Schedule, Scheduler};
use crate::abi::{
    HIPTILE_PREFILL_DECODE_ROWS as MAX_DECODE_ROWS, hiptile_prefill_geometry as KernelTraits,
};
use crate::device::{Grid, Kernel, Module};
use crate::{Device, Result};

static MODULE: Module = crate::include_module!("decode");

const WARP_SIZE: u32 = 32;
/// With fewer KV blocks per tile, the prologues and epilogues of more warps cost more than they overlap.
const MIN_BLOCKS_FOR_FULL_OCCUPANCY: u64 = 32;

/// The launch that replaces the prefill kernel's, in each run whose features it supports.
#[derive(Debug, Clone, Copy)]
pub(super) struct DecodeLaunch {
    pub kernel: Kernel,
    pub grid: Grid,
    pub supported_features: Features,
}

impl DecodeLaunch {
    /// Returns `None` unless a decode kernel supports `plan_features` and fits every tile of `schedule`.
    pub fn new(
        device: Device,
        scheduler: &Scheduler,
        plan_features: Features,
        schedule: &Schedule,
    ) -> Result<Option<Self>> {
        let (shape, tiles) = (&scheduler.shape, &schedule.tiles);
        let is_decode = !tiles.is_empty() && tiles.iter().all(|tile| tile.rows <= MAX_DECODE_ROWS);
        let spec = is_decode
            .then(|| select_decode_kernel(device.arch(), shape, plan_features))
            .flatten();
        let Some(spec) = spec else {
            return Ok(None);
        };
        let traits: KernelTraits = MODULE.constant(device, &spec.format_traits_symbol())?;
        let block_counts = tiles.iter().map(|tile| {
            let key_count = (tile.key_end - tile.key_begin).max(1) as u32;
            u64::from(key_count.div_ceil(traits.step_keys))
        });
        let max_warp_count = traits.threads / WARP_SIZE;
        let work_count = tiles.len() as u32 * shape.kv_head_count;
        let max_block_count = block_counts.clone().max().unwrap_or(1);
        let occupancy = match max_block_count {
            ..MIN_BLOCKS_FOR_FULL_OCCUPANCY => 1,
            _ => traits.blocks_per_unit,
        };
        let warp_count = choose_warp_count(
            max_block_count,
            block_counts.sum::<u64>() * u64::from(shape.kv_head_count),
            work_count,
            max_warp_count * occupancy * device.compute_unit_count(),
        )
        .min(max_warp_count);
        Ok(Some(Self {
            kernel: MODULE.kernel(device, &spec.format_kernel_symbol(shape.out_dtype.name()))?,
            grid: Grid {
                shared_bytes: traits.shared_bytes / max_warp_count * warp_count,
                ..Grid::new(work_count, warp_count * WARP_SIZE)
            },
            supported_features: spec.supported_features,
        }))
    }
}

/// The warps per work item, a power of two, on a device that runs `resident_warp_count` warps at once.
/// `max_block_count` and `total_block_count` are the KV blocks of the longest work item and of all.
fn choose_warp_count(
    max_block_count: u64,
    total_block_count: u64,
    work_count: u32,
    resident_warp_count: u32,
) -> u32 {
    // In a second wave of equal tiles, all workgroups would run their prologues together and idle the memory.
    let single_wave_count = 1 << (resident_warp_count / work_count).max(1).ilog2();
    // One warp can read at least 1.5 times its share of the bandwidth.
    let blocks_per_warp = (3 * total_block_count).div_ceil(2 * u64::from(resident_warp_count));
    let balanced_count = max_block_count.div_ceil(blocks_per_warp);
    let warp_count = balanced_count.max(single_wave_count).min(max_block_count);
    warp_count.next_power_of_two() as u32
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    #[rstest]
    #[case::equal_tiles_fit_one_wave(256, 512 * 256, 512, 2)]
    #[case::one_tile_is_much_longer(256, 132 * 256, 512, 8)]
    #[case::more_tiles_than_warps(10, 2048 * 10, 2048, 1)]
    #[case::no_more_warps_than_blocks(2, 8 * 2, 8, 2)]
    fn warp_count_balances_the_work(
        #[case] max_block_count: u64,
        #[case] total_block_count: u64,
        #[case] work_count: u32,
        #[case] expected: u32,
    ) {
        let warp_count =
            super::choose_warp_count(max_block_count, total_block_count, work_count, 132 * 8);
        assert_eq!(warp_count, expected);
    }
}
