//! Tile distributions: the map from (wave, lane, register) to an index in a tile.

use super::super::DescriptorError;
use super::super::math::gcd;
use super::super::validation::{
    check_dim, check_distinct_dims, check_index, check_positive, count_elements, count_tiles,
};

const MAX_DIGITS: usize = 16;
const WAVE: usize = 0;
const LANE: usize = 1;
const REGISTER: usize = 2;

/// One mixed-radix digit of a wave, lane or register id, and its stride in the tile. It corresponds
/// to one mode of a CuTe thread-value layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digit {
    /// The tile dimension, or `None` for a replicated digit.
    pub(crate) dim: Option<usize>,
    pub(crate) length: i64,
    pub(crate) tile_stride: i64,
    /// The id that contains this digit: `WAVE`, `LANE` or `REGISTER`.
    pub(crate) level: usize,
    /// The digit's value is `id / id_stride % length`.
    pub(crate) id_stride: i64,
}

impl Digit {
    /// A digit of `length` values, with stride `step` along tile dimension `dim`.
    pub const fn along(dim: usize, length: i64, step: i64) -> Self {
        Self {
            dim: Some(dim),
            length,
            tile_stride: step,
            level: WAVE,
            id_stride: 1,
        }
    }

    /// A replicated digit: its `length` values hold the same elements, like RDNA 3's half waves.
    pub const fn replicated(length: i64) -> Self {
        Self {
            dim: None,
            ..Self::along(0, length, 1)
        }
    }

    const fn is_along(&self, dim: usize) -> bool {
        matches!(self.dim, Some(digit_dim) if digit_dim == dim)
    }
}

/// A (wave, lane, register) coordinate. A register here holds one element of any width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    /// The wave within the workgroup.
    pub wave: i64,
    /// The lane within the wave.
    pub lane: i64,
    /// The element within the lane's fragment.
    pub register: i64,
}

/// The distribution of a tile over waves, lanes and registers.
///
/// Invariant: every element is held exactly once, except for declared [copies](Digit::replicated).
///
/// ```
/// use hiptile::descriptor::{Digit, Distribution, Holder};
///
/// // 16 rows of 32: four lanes share a row, and each holds 8 consecutive elements.
/// let lanes = [Digit::along(0, 16, 1), Digit::along(1, 4, 8)];
/// let rows = Distribution::new([16, 32], &[], &lanes, &[Digit::along(1, 8, 1)])?;
/// assert_eq!(rows.element(Holder { wave: 0, lane: 6, register: 3 }), Some([1, 19]));
/// # Ok::<(), hiptile::descriptor::DescriptorError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Distribution<const R: usize> {
    lengths: [i64; R],
    digits: [Digit; MAX_DIGITS],
    digit_count: usize,
    /// The numbers of waves, lanes and registers.
    id_counts: [i64; 3],
}

impl<const R: usize> Distribution<R> {
    /// Builds a distribution from the digits of the wave, lane and register ids, most significant
    /// first. Fails unless they cover `lengths` exactly once.
    pub const fn new(
        lengths: [i64; R],
        waves: &[Digit],
        lanes: &[Digit],
        registers: &[Digit],
    ) -> Result<Self, DescriptorError> {
        const_try!(check_positive(const_try!(count_elements(&lengths))));
        let mut tile = Self {
            lengths,
            ..Self::new_scalar()
        };
        const_for!(level in WAVE, REGISTER + 1 => {
            let digits = [waves, lanes, registers][level];
            const_for!(i in 0, digits.len() => {
                const_try!(tile.push_digit(level, digits[digits.len() - 1 - i]));
            });
        });
        const_for!(dim in 0, R => { const_try!(tile.check_exact_cover(dim)) });
        Ok(tile)
    }

    /// The distribution for copying a row-major tile. Each lane holds `vector` consecutive
    /// elements, consecutive vectors go to `lanes` lanes and then to `waves` waves, and additional
    /// registers cover the rest of `lengths`.
    pub const fn row_major(
        lengths: [i64; R],
        waves: i64,
        lanes: i64,
        vector: i64,
    ) -> Result<Self, DescriptorError> {
        const_try!(check_positive(const_try!(count_elements(&lengths))));
        let mut tile = Self::new_scalar();
        const_for!(pass in 0, 3 => {
            let (level, mut remaining_count) =
                [(REGISTER, vector), (LANE, lanes), (WAVE, waves)][pass];
            const_try!(check_positive(remaining_count));
            const_for!(reverse_dim in 0, R => {
                let dim = R - 1 - reverse_dim;
                let factor = gcd(remaining_count, lengths[dim] / tile.lengths[dim]);
                tile = const_try!(tile.extend_dim(level, dim, factor));
                remaining_count /= factor;
            });
            if remaining_count > 1 {
                let covered_count = const_try!(count_elements(&tile.lengths));
                let tile = covered_count.saturating_mul(remaining_count);
                let length = const_try!(count_elements(&lengths));
                return Err(DescriptorError::TileDoesNotDivide { tile, dim: 0, length });
            }
        });
        tile.repeat_to(lengths)
    }

    /// Extends `dim` by a factor of `count`, using additional registers.
    pub const fn repeat(&self, dim: usize, count: i64) -> Result<Self, DescriptorError> {
        self.extend_dim(REGISTER, dim, count)
    }

    /// Applies [`repeat`](Self::repeat) until the tile has `lengths`, last dimension first.
    pub const fn repeat_to(&self, lengths: [i64; R]) -> Result<Self, DescriptorError> {
        let (repeat_counts, mut tile) = (const_try!(count_tiles(&lengths, &self.lengths)), *self);
        const_for!(reverse_dim in 0, R => {
            let dim = R - 1 - reverse_dim;
            tile = const_try!(tile.repeat(dim, repeat_counts.as_slice()[dim]));
        });
        Ok(tile)
    }

    /// Extends `dim` by a factor of `count`, using additional waves.
    pub const fn across_waves(&self, dim: usize, count: i64) -> Result<Self, DescriptorError> {
        self.extend_dim(WAVE, dim, count)
    }

    /// Replicates the tile over `count` times as many waves.
    pub const fn copy_to_waves(&self, count: i64) -> Result<Self, DescriptorError> {
        let mut tile = *self;
        const_try!(tile.push_digit(WAVE, Digit::replicated(count)));
        Ok(tile)
    }

    /// Reorders the tile's dimensions: the new `i` is the old `order[i]`.
    pub const fn permute(&self, order: [usize; R]) -> Result<Self, DescriptorError> {
        const_try!(check_distinct_dims(&order, R));
        let mut tile = *self;
        const_for!(dim in 0, R => {
            tile.lengths[dim] = self.lengths[order[dim]];
            const_for!(i in 0, self.digit_count => {
                if self.digits[i].is_along(order[dim]) {
                    tile.digits[i].dim = Some(dim);
                }
            });
        });
        Ok(tile)
    }

    /// The tile's lengths.
    pub const fn lengths(&self) -> [i64; R] {
        self.lengths
    }

    /// The number of waves.
    pub const fn waves(&self) -> i64 {
        self.id_counts[WAVE]
    }

    /// The number of lanes per wave.
    pub const fn lanes(&self) -> i64 {
        self.id_counts[LANE]
    }

    /// The number of elements per lane.
    pub const fn registers(&self) -> i64 {
        self.id_counts[REGISTER]
    }

    /// The number of registers that hold each element: 1 unless copies were declared.
    pub const fn replica_count(&self) -> i64 {
        let mut replica_count = self.waves() * self.lanes() * self.registers();
        const_for!(dim in 0, R => { replica_count /= self.lengths[dim] });
        replica_count
    }

    /// The maximum `v` such that each aligned group of `v` registers holds consecutive elements
    /// along `dim`.
    pub const fn vector_length(&self, dim: usize) -> i64 {
        let mut vector_length = 1;
        const_for!(i in 0, self.digit_count => {
            let digit = self.digits[i];
            if digit.level == REGISTER
                && digit.is_along(dim)
                && digit.id_stride == vector_length
                && digit.tile_stride == vector_length
            {
                vector_length *= digit.length;
            }
        });
        vector_length
    }

    /// The index of the element in `holder`, or `None` if `holder` is out of range.
    pub const fn element(&self, holder: Holder) -> Option<[i64; R]> {
        let ids = [holder.wave, holder.lane, holder.register];
        const_for!(level in WAVE, REGISTER + 1 => {
            if ids[level] as u64 >= self.id_counts[level] as u64 {
                return None;
            }
        });
        let mut index = [0; R];
        const_for!(i in 0, self.digit_count => {
            let digit = &self.digits[i];
            if let Some(dim) = digit.dim {
                index[dim] += ids[digit.level] / digit.id_stride % digit.length * digit.tile_stride;
            }
        });
        Some(index)
    }

    /// The first holder of the element at `index`, or `None` if `index` is out of bounds.
    pub const fn holder(&self, index: [i64; R]) -> Option<Holder> {
        if check_index(&index, &self.lengths).is_err() {
            return None;
        }
        let mut ids = [0; 3];
        const_for!(i in 0, self.digit_count => {
            let digit = &self.digits[i];
            if let Some(dim) = digit.dim {
                ids[digit.level] += index[dim] / digit.tile_stride % digit.length * digit.id_stride;
            }
        });
        Some(Holder {
            wave: ids[WAVE],
            lane: ids[LANE],
            register: ids[REGISTER],
        })
    }

    /// Every holder with its element's index, ordered by wave, then lane, then register.
    pub fn assignments(&self) -> impl Iterator<Item = (Holder, [i64; R])> {
        let [waves, lanes, registers] = self.id_counts;
        (0..waves * lanes * registers).filter_map(move |linear_index| {
            let holder = Holder {
                wave: linear_index / registers / lanes,
                lane: linear_index / registers % lanes,
                register: linear_index % registers,
            };
            Some((holder, self.element(holder)?))
        })
    }

    pub(crate) const fn digits(&self) -> &[Digit] {
        self.digits.split_at(self.digit_count).0
    }

    const fn new_scalar() -> Self {
        Self {
            lengths: [1; R],
            digits: [Digit::replicated(1); MAX_DIGITS],
            digit_count: 0,
            id_counts: [1; 3],
        }
    }

    const fn extend_dim(
        &self,
        level: usize,
        dim: usize,
        count: i64,
    ) -> Result<Self, DescriptorError> {
        const_try!(check_dim(dim, R));
        let mut tile = *self;
        const_try!(tile.push_digit(level, Digit::along(dim, count, self.lengths[dim])));
        tile.lengths[dim] *= count;
        Ok(tile)
    }

    /// Adds `digit` as the most significant digit of the id `level`.
    const fn push_digit(&mut self, level: usize, digit: Digit) -> Result<(), DescriptorError> {
        const_try!(check_positive(digit.length));
        const_try!(check_positive(digit.tile_stride));
        if let Some(dim) = digit.dim {
            const_try!(check_dim(dim, R));
        }
        const_try!(count_elements(&[
            self.waves(),
            self.lanes(),
            self.registers(),
            digit.length
        ]));
        if digit.length == 1 {
            return Ok(());
        }
        if self.digit_count == MAX_DIGITS {
            return Err(DescriptorError::TooManyDigits { limit: MAX_DIGITS });
        }
        self.digits[self.digit_count] = Digit {
            level,
            id_stride: self.id_counts[level],
            ..digit
        };
        self.digit_count += 1;
        self.id_counts[level] *= digit.length;
        Ok(())
    }

    /// Checks that the digits along `dim` cover its length exactly once, which holds if and only if
    /// their strides form a mixed radix.
    const fn check_exact_cover(&self, dim: usize) -> Result<(), DescriptorError> {
        let (mut covered_length, mut is_used) = (1, [false; MAX_DIGITS]);
        loop {
            let mut next_digit: Option<usize> = None;
            const_for!(i in 0, self.digit_count => {
                let has_min_stride = !matches!(
                    next_digit,
                    Some(best) if self.digits[best].tile_stride <= self.digits[i].tile_stride
                );
                if self.digits[i].is_along(dim) && !is_used[i] && has_min_stride {
                    next_digit = Some(i);
                }
            });
            let Some(i) = next_digit else { break };
            let (
                Digit {
                    tile_stride,
                    length,
                    ..
                },
                tile_length,
            ) = (self.digits[i], self.lengths[dim]);
            if tile_stride < covered_length {
                return Err(DescriptorError::CoveredTwice {
                    index: tile_stride,
                    dim,
                });
            }
            if tile_stride > covered_length && covered_length < tile_length {
                break;
            }
            if tile_stride.saturating_mul(length) > tile_length {
                let index = tile_stride
                    .saturating_mul(length - 1)
                    .saturating_add(covered_length - 1);
                return Err(DescriptorError::TileOutOfBounds {
                    index,
                    dim,
                    length: tile_length,
                });
            }
            (covered_length, is_used[i]) = (tile_stride * length, true);
        }
        if covered_length < self.lengths[dim] {
            return Err(DescriptorError::NotCovered {
                index: covered_length,
                dim,
            });
        }
        Ok(())
    }
}
