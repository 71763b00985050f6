//! Fallible allocation of host vectors whose length depends on the caller's input.

use super::Device;
use crate::{Error, Result};

pub(crate) fn allocate_zeroed_vec<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| make_out_of_memory_error::<T>(count))
}

/// Reserves capacity for `count` more elements.
pub(crate) fn try_reserve<T>(vector: &mut Vec<T>, count: usize) -> Result<()> {
    vector
        .try_reserve(count)
        .map_err(|_| make_out_of_memory_error::<T>(count))
}

fn make_out_of_memory_error<T>(count: usize) -> Error {
    Error::OutOfMemory {
        device: Device::CPU,
        bytes: count as u128 * size_of::<T>() as u128,
    }
}
