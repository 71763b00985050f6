//! A bounded cache of idle blocks, so that repeated calls neither allocate nor synchronize.

use std::sync::Mutex;

use super::block::Block;
use super::{SMALL_BLOCK_BYTES, lock, release};
use crate::device::Device;
use crate::device::gpu::Gpu;
use crate::device::stream::Queue;
use crate::{Error, Result};

const MAX_BLOCK_COUNT: usize = 16;
const MAX_CACHED_BYTES: usize = 256 << 20;
/// A cached block serves requests down to this fraction of its size, so that a small plan does not keep
/// a large block alive.
const MAX_OVERSIZE_FACTOR: usize = 4;

/// One GPU's idle blocks, oldest first.
#[derive(Default)]
pub(in crate::device) struct BlockCache(Mutex<Vec<Block>>);

fn sum_bytes(blocks: &[Block]) -> usize {
    blocks.iter().map(|block| block.bytes).sum()
}

/// Rounds up to 3/4 or 4/4 of a power of two, so that similar requests share a block.
fn round_to_size_class(bytes: usize) -> usize {
    if bytes > MAX_CACHED_BYTES {
        return bytes;
    }
    let bytes = bytes.max(256);
    bytes.next_multiple_of(bytes.next_power_of_two() / 4)
}

/// A cached block of at least `bytes`, or a new one.
pub(super) fn acquire_block(queue: &Queue, bytes: usize, has_epoch: bool) -> Result<Block> {
    let bytes = round_to_size_class(bytes);
    let max_bytes = SMALL_BLOCK_BYTES.max(bytes.saturating_mul(MAX_OVERSIZE_FACTOR));
    let mut blocks = lock(&queue.gpu.block_cache.0);
    // Another stream's block delays this stream, so it is taken only where a new one would evict a block.
    let is_full = blocks.len() == MAX_BLOCK_COUNT || bytes > MAX_CACHED_BYTES - sum_bytes(&blocks);
    let needs_wait = |block: &Block| block.is_pending_on_other_stream(queue.handle);
    let best_fit = (blocks.iter().enumerate())
        .filter(|(_, block)| (block.epoch != 0) == has_epoch)
        .filter(|(_, block)| (bytes..=max_bytes).contains(&block.bytes))
        .filter(|(_, block)| is_full || !needs_wait(block))
        .min_by_key(|(_, block)| (needs_wait(block), block.bytes));
    if let Some((index, _)) = best_fit {
        return Ok(blocks.remove(index));
    }
    drop(blocks);
    Block::allocate(queue.gpu, bytes)
}

/// Caches `block` or frees it, and frees the oldest blocks that exceed the limits.
pub(super) fn insert_block(mut block: Block) {
    // Destroying a graph must release its memory.
    let max_bytes = match std::mem::take(&mut block.was_captured) {
        true => SMALL_BLOCK_BYTES,
        false => MAX_CACHED_BYTES,
    };
    if block.bytes > max_bytes {
        return;
    }
    let mut evicted = Vec::new();
    let mut blocks = lock(&block.gpu.block_cache.0);
    blocks.push(block);
    while blocks.len() > MAX_BLOCK_COUNT || sum_bytes(&blocks) > MAX_CACHED_BYTES {
        evicted.push(blocks.remove(0));
    }
    // Freeing `evicted` synchronizes, which must not block other threads.
    drop(blocks);
}

pub(super) fn free_idle_blocks(gpu: &Gpu) {
    release::drop_pending();
    let blocks = std::mem::take(&mut *lock(&gpu.block_cache.0));
    drop(blocks);
}

/// Calls `allocate`, and again after freeing the idle blocks if it is out of memory.
pub(super) fn allocate_with_retry<T>(
    gpu: &'static Gpu,
    bytes: usize,
    allocate: impl Fn() -> Result<Option<T>>,
) -> Result<T> {
    if let Some(allocation) = allocate()? {
        return Ok(allocation);
    }
    free_idle_blocks(gpu);
    allocate()?.ok_or(Error::OutOfMemory {
        device: Device::from_gpu(gpu),
        bytes: bytes as u128,
    })
}

/// Allocates from the driver.
pub(in crate::device) fn allocate_device_memory(gpu: &'static Gpu, bytes: usize) -> Result<u64> {
    allocate_with_retry(gpu, bytes, || gpu.driver.allocate(bytes))
}
