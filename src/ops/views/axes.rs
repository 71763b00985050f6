//! NumPy-style axis arguments, and splitting a view along an axis.

use crate::descriptor::MAX_RANK;
use crate::{Error, Result, View};

fn make_axis_error(value: impl std::fmt::Debug, expected: impl Into<String>) -> Error {
    Error::Argument {
        name: "axis",
        value: format!("{value:?}"),
        expected: expected.into(),
    }
}

/// Converts `axis` to a dimension index of `x`. A negative `axis` counts from the end.
pub(super) fn normalize_axis(x: &View<'_>, axis: i64) -> Result<usize> {
    let (lengths, rank) = (x.lengths(), x.lengths().len() as i64);
    if (-rank..rank).contains(&axis) {
        return Ok(axis.rem_euclid(rank) as usize);
    }
    let expected = format!("`x` has shape {lengths:?}, which has {rank} axes");
    Err(make_axis_error(axis, expected))
}

/// Returns whether each dimension of `x` is in `axes`; `None` selects all.
pub(super) fn make_axis_mask(x: &View<'_>, axes: Option<&[i64]>) -> Result<[bool; MAX_RANK]> {
    let mut mask = [axes.is_none(); MAX_RANK];
    for &axis in axes.unwrap_or_default() {
        if std::mem::replace(&mut mask[normalize_axis(x, axis)?], true) {
            let expected = "it must not name an axis twice";
            return Err(make_axis_error(axes.unwrap_or_default(), expected));
        }
    }
    Ok(mask)
}

/// Splits `x` into `N` equal views along `axis`, without copying. Each view's span covers only its own part.
pub fn split<const N: usize>(x: View<'_>, axis: i64) -> Result<[View<'_>; N]> {
    let length = x.lengths()[normalize_axis(&x, axis)?];
    if N == 0 || length % N as i64 != 0 {
        return Err(x.make_shape_error("x", format!("axis {axis} must have {N} equal parts")));
    }
    let parts = split_sizes(x, axis, &[length / N as i64; N])?;
    Ok(std::array::from_fn(|part| parts[part]))
}

/// Splits `x` along `axis` into views of lengths `sizes`, which must sum to the length of the axis.
pub fn split_sizes<'a>(x: View<'a>, axis: i64, sizes: &[i64]) -> Result<Vec<View<'a>>> {
    let dim = normalize_axis(&x, axis)?;
    let total: i128 = sizes.iter().copied().map(i128::from).sum();
    if total != x.lengths()[dim].into() || sizes.iter().any(|&size| size < 0) {
        return Err(x.make_shape_error("x", format!("axis {axis} must have parts of {sizes:?}")));
    }
    let mut end = 0;
    let parts = sizes.iter().map(|&size| {
        end += size;
        x.map_within_elements(|layout| layout.slice(dim, end - size, end))
    });
    parts.collect()
}
