//! Validation of ranks, dimensions, indices and lengths.

use super::{DescriptorError, Index, MAX_RANK};

#[inline]
pub(super) const fn check_max_rank(rank: usize) -> Result<(), DescriptorError> {
    if rank > MAX_RANK {
        return Err(DescriptorError::RankTooHigh {
            rank,
            limit: MAX_RANK,
        });
    }
    Ok(())
}

#[inline]
pub(super) const fn check_rank_matches(given: usize, rank: usize) -> Result<(), DescriptorError> {
    if given != rank {
        return Err(DescriptorError::RankMismatch { given, rank });
    }
    Ok(())
}

pub(super) const fn check_dim(dim: usize, rank: usize) -> Result<(), DescriptorError> {
    if dim >= rank {
        return Err(DescriptorError::DimensionOutOfRange { dim, rank });
    }
    Ok(())
}

/// Checks that `dims` are distinct dimensions of a layout of `rank`.
pub(super) const fn check_distinct_dims(
    dims: &[usize],
    rank: usize,
) -> Result<(), DescriptorError> {
    let mut is_used = [false; MAX_RANK];
    const_for!(i in 0, dims.len() => {
        let dim = dims[i];
        const_try!(check_dim(dim, rank));
        if is_used[dim] {
            return Err(DescriptorError::RepeatedDimension { dim });
        }
        is_used[dim] = true;
    });
    Ok(())
}

/// Checks that `index` lies within `lengths`.
#[inline]
pub(super) const fn check_index(index: &[i64], lengths: &[i64]) -> Result<(), DescriptorError> {
    const_try!(check_rank_matches(index.len(), lengths.len()));
    const_for!(dim in 0, lengths.len() => {
        let (index, length) = (index[dim], lengths[dim]);
        if index < 0 || index >= length {
            return Err(DescriptorError::IndexOutOfRange { index, dim, length });
        }
    });
    Ok(())
}

/// Computes the product of `lengths`. Fails on a negative length or on overflow.
#[inline]
pub(super) const fn count_elements(lengths: &[i64]) -> Result<i64, DescriptorError> {
    let mut count: i64 = 1;
    const_for!(dim in 0, lengths.len() => {
        match lengths[dim] {
            length @ ..0 => return Err(DescriptorError::NegativeLength { dim, length }),
            0 => count = 0,
            _ => {}
        }
    });
    const_for!(dim in 0, lengths.len() => {
        let length = lengths[dim];
        count = match count.checked_mul(length) {
            Some(count) => count,
            None => return Err(DescriptorError::TooManyElements { dim, length }),
        };
    });
    Ok(count)
}

/// Checks that `lengths` equals `other_lengths`.
pub(super) const fn check_same_lengths(
    lengths: &[i64],
    other_lengths: &[i64],
) -> Result<(), DescriptorError> {
    const_try!(check_rank_matches(other_lengths.len(), lengths.len()));
    const_for!(dim in 0, lengths.len() => {
        let (length, other) = (lengths[dim], other_lengths[dim]);
        if length != other {
            return Err(DescriptorError::LengthMismatch { dim, length, other });
        }
    });
    Ok(())
}

/// Divides each of `lengths` by the corresponding length of `tile`. Fails on a remainder.
pub(super) const fn count_tiles(lengths: &[i64], tile: &[i64]) -> Result<Index, DescriptorError> {
    const_try!(check_rank_matches(tile.len(), lengths.len()));
    let mut tile_counts = const_try!(Index::new(lengths));
    const_for!(dim in 0, lengths.len() => {
        let (length, tile) = (lengths[dim], tile[dim]);
        if tile <= 0 || length % tile != 0 {
            return Err(DescriptorError::TileDoesNotDivide { tile, dim, length });
        }
        tile_counts.values[dim] /= tile;
    });
    Ok(tile_counts)
}

pub(super) const fn check_positive(value: i64) -> Result<(), DescriptorError> {
    if value <= 0 {
        return Err(DescriptorError::NotPositive { value });
    }
    Ok(())
}
