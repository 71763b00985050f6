//! Tensor views and tile windows on host memory. They mirror `hiptile/window.hpp`, so that a
//! kernel's data movement can be tested without a GPU.

use std::ops::Deref;

use super::super::validation::check_same_lengths;
use super::super::{Chain, DescriptorError};
use super::{Distribution, Holder};

/// A slice indexed through a [`Chain`]. An invalid index reads as zero, and writes to it are
/// dropped.
#[derive(Clone, Copy, Debug)]
pub struct TensorView<'t, Data, const R: usize> {
    data: Data,
    chain: Chain<R>,
    table: &'t [i64],
}

impl<'a, 't, T, const R: usize> TensorView<'t, &'a [T], R> {
    /// A read-only view. Fails if `chain` is out of bounds for `data`, or if the gather `table` is
    /// too short.
    pub fn new(data: &'a [T], chain: Chain<R>, table: &'t [i64]) -> Result<Self, DescriptorError> {
        chain.check_inside(data.len() as i64)?;
        chain.check_table(table)?;
        Ok(Self { data, chain, table })
    }
}

impl<'a, 't, T, const R: usize> TensorView<'t, &'a mut [T], R> {
    /// A writable view. Fails as [`new`](TensorView::new) does, and also if `chain` overlaps
    /// itself.
    pub fn new_mut(
        data: &'a mut [T],
        chain: Chain<R>,
        table: &'t [i64],
    ) -> Result<Self, DescriptorError> {
        chain.check_inside(data.len() as i64)?;
        chain.check_no_overlap_with_table(table)?;
        Ok(Self { data, chain, table })
    }

    /// Writes `value` at `index`, unless `index` is invalid.
    pub fn set(&mut self, index: [i64; R], value: T) {
        if let Some(offset) = self.chain.locate_with_table(index, self.table) {
            self.data[offset as usize] = value;
        }
    }
}

impl<T: Copy + Default, Data: Deref<Target = [T]>, const R: usize> TensorView<'_, Data, R> {
    /// The element at `index`, or zero if `index` is invalid.
    pub fn get(&self, index: [i64; R]) -> T {
        let offset = self.chain.locate_with_table(index, self.table);
        offset.map_or_else(T::default, |offset| self.data[offset as usize])
    }
}

/// The registers of a whole workgroup: ck_tile's distributed tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Tile<T, const R: usize> {
    distribution: Distribution<R>,
    /// In the order of [`Distribution::assignments`].
    values: Vec<T>,
}

impl<T, const R: usize> Tile<T, R> {
    /// The tile whose element at each index is `value(index)`.
    pub fn from_fn(distribution: Distribution<R>, value: impl FnMut([i64; R]) -> T) -> Self {
        let values = distribution
            .assignments()
            .map(|(_, index)| index)
            .map(value)
            .collect();
        Self {
            distribution,
            values,
        }
    }

    /// The value in `holder`, or `None` if `holder` is out of range.
    pub fn get(&self, holder: Holder) -> Option<&T> {
        self.distribution.element(holder)?;
        let thread = holder.wave * self.distribution.lanes() + holder.lane;
        self.values
            .get((thread * self.distribution.registers() + holder.register) as usize)
    }

    /// Every register's value: by wave, then lane, then register.
    pub fn values(&self) -> &[T] {
        &self.values
    }
}

/// A tile-sized window into a view. It may extend beyond the view's bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileWindow<const R: usize> {
    distribution: Distribution<R>,
    origin: [i64; R],
}

impl<const R: usize> TileWindow<R> {
    /// The window whose first element is at `origin`.
    pub const fn new(distribution: Distribution<R>, origin: [i64; R]) -> Self {
        Self {
            distribution,
            origin,
        }
    }

    /// The index of the first element.
    pub const fn origin(&self) -> [i64; R] {
        self.origin
    }

    /// Adds `step` to the origin.
    pub fn move_by(&mut self, step: [i64; R]) {
        self.origin = self.add_origin(step);
    }

    /// Loads the window from `view` into a tile.
    pub fn load<T: Copy + Default>(
        &self,
        view: &TensorView<'_, impl Deref<Target = [T]>, R>,
    ) -> Tile<T, R> {
        Tile::from_fn(self.distribution, |index| view.get(self.add_origin(index)))
    }

    /// Stores `tile` to `view`. Fails unless `tile` has the window's lengths.
    pub fn store<T: Copy>(
        &self,
        view: &mut TensorView<'_, &mut [T], R>,
        tile: &Tile<T, R>,
    ) -> Result<(), DescriptorError> {
        check_same_lengths(&self.distribution.lengths(), &tile.distribution.lengths())?;
        for ((_, index), &value) in tile.distribution.assignments().zip(&tile.values) {
            view.set(self.add_origin(index), value);
        }
        Ok(())
    }

    fn add_origin(&self, index: [i64; R]) -> [i64; R] {
        std::array::from_fn(|dim| self.origin[dim].saturating_add(index[dim]))
    }
}
