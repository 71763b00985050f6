//! Views of `ndarray` arrays.

use ndarray::{ArrayView, ArrayViewMut, Dimension};

use super::{Element, View, ViewMut};
use crate::device::Stream;
use crate::{Error, Result};

/// # Safety
/// `origin`, `lengths` and `strides` must describe an array that is borrowed for `'a`.
unsafe fn make_view<'a, T: Element>(
    origin: *const T,
    lengths: &[usize],
    strides: &[isize],
) -> Result<View<'a>> {
    let lengths: Vec<_> = lengths.iter().map(|&length| length as i64).collect();
    let strides: Vec<_> = strides.iter().map(|&stride| stride as i64).collect();
    let origin = origin.expose_provenance() as u64;
    // SAFETY: an array's elements lie in one allocation.
    let mut view =
        unsafe { View::from_origin(Stream::cpu(), origin, T::DTYPE, &lengths, Some(&strides))? };
    // The memory between the elements of a strided array may be borrowed by another view.
    let layout = view.descriptor();
    view.borrows_whole_allocation =
        layout.element_space_size() == layout.elements() && layout.check_no_overlap().is_ok();
    Ok(view)
}

/// Converts an array with any strides, without copying.
///
/// ```
/// use hiptile::View;
/// use ndarray::{array, s};
///
/// let matrix = array![[1, 2, 3], [4, 5, 6]];
/// let view = View::try_from(matrix.slice(s![..;-1, 1..]))?;
/// assert_eq!(view.to_vec::<i32>()?, [5, 6, 2, 3]);
/// # Ok::<(), hiptile::Error>(())
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for View<'a> {
    type Error = Error;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self> {
        // SAFETY: the array is borrowed for `'a`.
        unsafe { make_view(array.as_ptr(), array.shape(), array.strides()) }
    }
}

impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for ViewMut<'a> {
    type Error = Error;

    fn try_from(mut array: ArrayViewMut<'a, T, D>) -> Result<Self> {
        // SAFETY: the array is borrowed exclusively for `'a`.
        Self::from_exclusive_view(unsafe {
            make_view(array.as_mut_ptr(), array.shape(), array.strides())?
        })
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{array, s};

    use super::*;
    use crate::Tensor;

    #[test]
    fn strided_slice_accesses_only_its_own_elements() {
        let mut matrix = array![[1, 2, 3], [4, 5, 6]];
        let mut column = ViewMut::try_from(matrix.slice_mut(s![..;-1, 1])).unwrap();
        column.copy_from_slice(&[50, 20]).unwrap();
        let copy = Tensor::upload(Stream::cpu(), column.view()).unwrap();
        assert_eq!(copy.to_vec::<i32>().unwrap(), [50, 20]);
        assert!(column.view().map(|layout| layout.insert(0)).is_ok());
        assert!(
            column
                .map(|layout| layout.select(0, 0)?.with_offset(1))
                .is_err()
        );
        assert_eq!(matrix, array![[1, 20, 3], [4, 50, 6]]);
    }
}
