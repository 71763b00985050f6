//! Merges a row's partial results in f64, so that rounding error does not grow with their number.

use bytemuck::Zeroable;

use super::job::SoftmaxState;
use super::panel::{MAX_HEAD_F32X8_COUNT, RowBuffer, SoftmaxScale};

/// One row's unnormalized output and online softmax state, in f64.
#[derive(Clone, Zeroable)]
pub struct RowAccumulator {
    row_max: f64,
    row_sum: f64,
    values: [f64; 8 * MAX_HEAD_F32X8_COUNT],
}

impl RowAccumulator {
    /// The state of a row that has no keys.
    pub const EMPTY: Self = Self {
        row_max: f32::MIN as f64,
        row_sum: 0.0,
        values: [0.0; 8 * MAX_HEAD_F32X8_COUNT],
    };

    /// Merges the row's result over another, disjoint set of keys.
    #[inline(always)]
    pub fn merge_partial(&mut self, scale: SoftmaxScale, values: &[f32], softmax: SoftmaxState) {
        let sum = f64::from(softmax.row_sum);
        let factor = if sum == 0.0 {
            1.0
        } else {
            sum / f64::from(softmax.normalizer)
        };
        self.merge_scaled(scale, values, factor, softmax.row_max, sum);
    }

    /// Merges keys whose maximum score is `partial_max`, whose probabilities relative to it add up to `sum`, and
    /// whose probability-weighted sum of V is `factor * values`.
    #[inline(always)]
    pub fn merge_scaled(
        &mut self,
        scale: SoftmaxScale,
        values: &[f32],
        factor: f64,
        partial_max: f64,
        sum: f64,
    ) {
        let row_max = self.row_max.max(partial_max);
        let compute_rescale_factor =
            |previous_max: f64| ((previous_max - row_max) * f64::from(scale.scale_log2)).exp2();
        let (accumulator_factor, partial_factor) = (
            compute_rescale_factor(self.row_max),
            compute_rescale_factor(partial_max),
        );
        (self.row_max, self.row_sum) = (
            row_max,
            self.row_sum * accumulator_factor + sum * partial_factor,
        );
        for (accumulated, &value) in self.values.iter_mut().zip(values) {
            *accumulated =
                *accumulated * accumulator_factor + f64::from(value) * (partial_factor * factor);
        }
    }

    /// Normalizes before rounding, because the weighted sum may overflow f32 where the mean does not.
    #[inline(always)]
    pub fn normalize_to_f32(&self) -> (RowBuffer, SoftmaxState) {
        let inverse_sum = if self.row_sum == 0.0 {
            0.0
        } else {
            self.row_sum.recip()
        };
        let mut row = RowBuffer::zeroed();
        for (rounded, &value) in row.as_flattened_mut().iter_mut().zip(&self.values) {
            *rounded = (value * inverse_sum) as f32;
        }
        let softmax = SoftmaxState {
            row_max: self.row_max,
            row_sum: self.row_sum as f32,
            normalizer: 1.0,
        };
        (row, softmax)
    }
}
