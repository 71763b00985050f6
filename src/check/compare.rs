//! Compares results with a reference, at prefill's documented tolerances.

use std::collections::BTreeMap;
use std::fmt;

use half::{bf16, f16};

use crate::tensor::DType;

/// The position of one row of `out` or `lse`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RowCoordinate {
    /// The sequence index. Padding rows have the batch size as their index.
    pub sequence: usize,
    /// The query index within the sequence.
    pub token: usize,
    /// The query head.
    pub head: usize,
}

impl RowCoordinate {
    /// The coordinate of flat index `row` in a `[token_count, head_count]` result.
    pub fn from_row_index(qo_indptr: &[i64], head_count: usize, row: usize) -> Self {
        let (token, head) = (row / head_count, row % head_count);
        let sequence = qo_indptr
            .partition_point(|&start| start <= token as i64)
            .saturating_sub(1);
        let start = qo_indptr.get(sequence).map_or(0, |&start| start as usize);
        Self {
            sequence,
            token: token.saturating_sub(start),
            head,
        }
    }
}

impl fmt::Display for RowCoordinate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "sequence {}, token {}, head {}",
            self.sequence, self.token, self.head
        )
    }
}

/// One element's actual and expected values.
#[derive(Debug, Clone, Copy, Default)]
struct ElementError {
    coordinate: RowCoordinate,
    dimension: Option<usize>,
    actual: f32,
    expected: f64,
    /// The rounding error that `expected` may have, in the direction of `actual`.
    rounding_error: f64,
}

impl ElementError {
    /// 0 for equal infinities, and infinite if either value is NaN.
    fn compute_absolute_error(&self) -> f64 {
        match f64::from(self.actual) {
            actual if actual == self.expected => 0.0,
            actual if actual.is_nan() || self.expected.is_nan() => f64::INFINITY,
            actual => ((actual - self.expected).abs() - self.rounding_error).max(0.0),
        }
    }

    fn max_by_error(self, other: Self) -> Self {
        if other.compute_absolute_error() > self.compute_absolute_error() {
            other
        } else {
            self
        }
    }
}

impl fmt::Display for ElementError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dimension_suffix = self
            .dimension
            .map(|dimension| format!(", dimension {dimension}"))
            .unwrap_or_default();
        let Self {
            coordinate,
            actual,
            expected,
            ..
        } = self;
        write!(
            f,
            "{coordinate}{dimension_suffix}: got {actual:?}, expected {:?}",
            *expected as f32
        )
    }
}

/// Half the distance from `expected` to the next value of a 16-bit `dtype` towards `actual`; 0 for other types.
fn compute_rounding_error(dtype: DType, actual: f32, expected: f64) -> f64 {
    const EXPONENT_MASK: u64 = 0x7ff << 52;
    let (min_normal, epsilon) = match dtype {
        _ if !expected.is_finite() => return 0.0,
        DType::BF16 => (bf16::MIN_POSITIVE.to_f64(), bf16::EPSILON.to_f64()),
        DType::F16 => (f16::MIN_POSITIVE.to_f64(), f16::EPSILON.to_f64()),
        _ => return 0.0,
    };
    // The spacing differs on the two sides of a power of two.
    let neighbor = if f64::from(actual) > expected {
        expected.next_up()
    } else {
        expected.next_down()
    };
    f64::from_bits(neighbor.to_bits() & EXPONENT_MASK).max(min_normal) * epsilon / 2.0
}

/// Squared L2 norms of the error and of the expected values, over `element_count` elements.
#[derive(Debug, Clone, Copy, Default)]
struct SquaredNorms {
    error: f64,
    expected: f64,
    element_count: usize,
    worst_element: ElementError,
}

impl SquaredNorms {
    fn add(self, other: Self) -> Self {
        Self {
            error: self.error + other.error,
            expected: self.expected + other.expected,
            element_count: self.element_count + other.element_count,
            worst_element: self.worst_element.max_by_error(other.worst_element),
        }
    }

    fn compute_relative_error(&self) -> f64 {
        match self.error {
            0.0 => 0.0,
            f64::INFINITY => f64::INFINITY,
            error => (error / self.expected).sqrt(),
        }
    }
}

/// Accumulates the errors of the rows passed to `add_out` and `add_lse`.
#[derive(Debug, Clone)]
pub struct Comparison {
    tolerance: f64,
    /// The absolute error allowed near underflow, where no relative tolerance can be met.
    underflow_tolerance: f64,
    /// The types to which the expected `out` and `lse` were rounded.
    expected_dtypes: [DType; 2],
    sequence_norms: BTreeMap<usize, SquaredNorms>,
    worst_row: SquaredNorms,
    worst_lse: Option<ElementError>,
    worst_failing_lse: Option<ElementError>,
}

impl Comparison {
    /// An empty comparison with the tolerance for a `q` of type `dtype`.
    pub fn new(dtype: DType) -> Self {
        let tolerance = match dtype {
            DType::F32 => 1e-5,
            DType::F16 => 6e-4,
            _ if dtype.is_fp8() => 4e-2,
            _ => 4e-3,
        };
        let underflow_tolerance = if dtype == DType::F16 {
            2f64.powi(-24)
        } else {
            // Next to a dominant sink a probability can underflow f32, and |V| can exceed 1.
            2f64.powi(-120)
        };
        let (sequence_norms, worst_row) = Default::default();
        Self {
            tolerance,
            underflow_tolerance,
            expected_dtypes: [DType::F64; 2],
            sequence_norms,
            worst_row,
            worst_lse: None,
            worst_failing_lse: None,
        }
    }

    /// For expected values that were stored in these types, whose rounding is then not counted as error.
    #[must_use]
    pub fn with_expected_dtypes(self, out_dtype: DType, lse_dtype: DType) -> Self {
        Self {
            expected_dtypes: [out_dtype, lse_dtype],
            ..self
        }
    }

    /// Adds the row of `out` at `coordinate`.
    pub fn add_out(&mut self, coordinate: RowCoordinate, actual: &[f32], expected: &[f64]) {
        let element_norms =
            actual
                .iter()
                .zip(expected)
                .enumerate()
                .map(|(dimension, (&actual, &expected))| {
                    let element_error = ElementError {
                        coordinate,
                        dimension: Some(dimension),
                        actual,
                        expected,
                        rounding_error: compute_rounding_error(
                            self.expected_dtypes[0],
                            actual,
                            expected,
                        ),
                    };
                    let is_underflow = expected != 0.0
                        && expected.abs() < 1024.0 * self.underflow_tolerance
                        && element_error.compute_absolute_error() <= self.underflow_tolerance;
                    SquaredNorms {
                        error: if is_underflow {
                            0.0
                        } else {
                            element_error.compute_absolute_error().powi(2)
                        },
                        expected: expected.powi(2),
                        element_count: 1,
                        worst_element: element_error,
                    }
                });
        let row = element_norms.fold(SquaredNorms::default(), SquaredNorms::add);
        if row.compute_relative_error() > self.worst_row.compute_relative_error() {
            self.worst_row = row;
        }
        let sequence = self.sequence_norms.entry(coordinate.sequence).or_default();
        *sequence = sequence.add(row);
    }

    /// Adds the element of `lse` at `coordinate`.
    pub fn add_lse(&mut self, coordinate: RowCoordinate, actual: f32, expected: f64) {
        let element_error = ElementError {
            coordinate,
            dimension: None,
            actual,
            expected,
            rounding_error: compute_rounding_error(self.expected_dtypes[1], actual, expected),
        };
        self.worst_lse = Some(
            self.worst_lse
                .unwrap_or(element_error)
                .max_by_error(element_error),
        );
        if element_error.compute_absolute_error().is_infinite()
            || element_error.compute_absolute_error() > 1e-3 + 1e-5 * expected.abs()
        {
            self.worst_failing_lse = Some(
                self.worst_failing_lse
                    .unwrap_or(element_error)
                    .max_by_error(element_error),
            );
        }
    }

    /// The largest relative L2 error of any sequence's output.
    pub fn compute_max_out_error(&self) -> f64 {
        self.sequence_norms
            .values()
            .map(SquaredNorms::compute_relative_error)
            .fold(0.0, f64::max)
    }

    fn get_tolerance(&self, sequence: &SquaredNorms) -> f64 {
        self.tolerance
            * if sequence.element_count < 64 {
                2.0
            } else {
                1.0
            }
    }

    /// Describes the errors that exceed the tolerance; `None` if there are none.
    pub fn find_failure(&self) -> Option<String> {
        let failing: Vec<_> = self
            .sequence_norms
            .values()
            .filter(|norms| norms.compute_relative_error() > self.get_tolerance(norms))
            .collect();
        let out = failing.first().map(|first| {
            format!(
                "`out` exceeds the tolerance in {} of {} sequences; the first has error {:.1e} \
                 (tolerance {:.1e}), largest at {}",
                failing.len(),
                self.sequence_norms.len(),
                first.compute_relative_error(),
                self.get_tolerance(first),
                first.worst_element
            )
        });
        let lse = self
            .worst_failing_lse
            .map(|element_error| format!("`lse` exceeds the tolerance at {element_error}"));
        out.into_iter()
            .chain(lse)
            .reduce(|out, lse| format!("{out}; {lse}"))
    }

    /// As [`find_failure`](Self::find_failure), and also fails if one row exceeds 10 times the tolerance.
    /// This is stricter than prefill's guarantee, and valid only for inputs without cancellation.
    pub fn find_strict_failure(&self) -> Option<String> {
        let SquaredNorms {
            worst_element: element_error,
            ..
        } = self.worst_row;
        let error = self.worst_row.compute_relative_error();
        let describe_row =
            || format!("one row of `out` has error {error:.1e}, largest at {element_error}");
        self.find_failure()
            .or_else(|| (error > 10.0 * self.tolerance).then(describe_row))
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let compute_error_ratio =
            |norms: &&SquaredNorms| norms.compute_relative_error() / self.get_tolerance(norms);
        let worst_sequence = self
            .sequence_norms
            .values()
            .max_by(|a, b| compute_error_ratio(a).total_cmp(&compute_error_ratio(b)));
        let out = worst_sequence.map(|norms| {
            format!(
                "out error {:.1e} (tolerance {:.1e})",
                norms.compute_relative_error(),
                self.get_tolerance(norms)
            )
        });
        let lse = self.worst_lse.map(|element_error| {
            format!("lse error {:.1e}", element_error.compute_absolute_error())
        });
        let parts: Vec<_> = out.into_iter().chain(lse).collect();
        f.write_str(&if parts.is_empty() {
            "no rows".into()
        } else {
            parts.join(", ")
        })
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    fn make_coordinate(sequence: usize, token: usize) -> RowCoordinate {
        RowCoordinate {
            sequence,
            token,
            head: 1,
        }
    }

    #[rstest]
    #[case::close(1.003, 1.0, false)]
    #[case::past_tolerance(1.005, 1.0, true)]
    #[case::zeros(0.0, 1.0, true)]
    #[case::nan(f32::NAN, 1.0, true)]
    #[case::infinite(f32::INFINITY, 1.0, true)]
    #[case::expected_nan(1.0, f64::NAN, true)]
    #[case::expected_infinite(1.0, f64::INFINITY, true)]
    #[case::both_zero(0.0, 0.0, false)]
    #[case::should_be_zero(1e-9, 0.0, true)]
    fn tolerance_applies_to_each_sequence(
        #[case] actual: f32,
        #[case] expected: f64,
        #[case] should_fail: bool,
    ) {
        let mut comparison = Comparison::new(DType::BF16);
        comparison.add_out(make_coordinate(0, 0), &[1e6; 64], &[1e6; 64]);
        comparison.add_out(make_coordinate(1, 0), &[actual; 64], &[expected; 64]);
        assert_eq!(comparison.find_failure().is_some(), should_fail);
    }

    #[rstest]
    #[case(100.0019, 100.0, false)]
    #[case(100.0021, 100.0, true)]
    #[case(f32::NEG_INFINITY, f64::NEG_INFINITY, false)]
    #[case(-3e38, f64::NEG_INFINITY, true)]
    #[case(f32::NAN, 0.0, true)]
    fn tolerance_applies_to_each_lse(
        #[case] actual: f32,
        #[case] expected: f64,
        #[case] should_fail: bool,
    ) {
        let mut comparison = Comparison::new(DType::BF16);
        comparison.add_lse(make_coordinate(0, 0), actual, expected);
        assert_eq!(comparison.find_failure().is_some(), should_fail);
    }

    #[rstest]
    #[case(DType::BF16, 8.03, 8.0, false)]
    #[case(DType::BF16, 8.034, 8.0, true)]
    #[case(DType::BF16, 7.984, 8.0, false)]
    #[case(DType::BF16, 7.982, 8.0, true)]
    #[case(DType::BF16, -7.982, -8.0, true)]
    #[case(DType::F16, 10.004, 10.0, false)]
    #[case(DType::F16, 10.006, 10.0, true)]
    #[case(DType::F32, 10.004, 10.0, true)]
    #[case(DType::BF16, -3e38, f64::NEG_INFINITY, true)]
    #[case(DType::BF16, f32::NAN, 8.0, true)]
    fn a_rounded_expected_lse_allows_half_an_ulp_more(
        #[case] dtype: DType,
        #[case] actual: f32,
        #[case] expected: f64,
        #[case] should_fail: bool,
    ) {
        let mut comparison = Comparison::new(DType::BF16).with_expected_dtypes(DType::F64, dtype);
        comparison.add_lse(make_coordinate(0, 0), actual, expected);
        assert_eq!(comparison.find_failure().is_some(), should_fail);
    }

    #[test]
    fn strict_failure_reports_one_wrong_row_of_a_long_sequence() {
        let mut comparison = Comparison::new(DType::BF16);
        for token in 0..10_000 {
            let actual = [1.0, if token == 77 { 1.25 } else { 1.0 }];
            comparison.add_out(make_coordinate(3, token), &actual, &[1.0; 2]);
        }
        assert_eq!(comparison.find_failure(), None);
        let failure = comparison.find_strict_failure().unwrap();
        assert!(
            failure.ends_with("sequence 3, token 77, head 1, dimension 1: got 1.25, expected 1.0")
        );
    }

    #[test]
    fn row_coordinates_skip_empty_sequences() {
        assert_eq!(
            RowCoordinate::from_row_index(&[0, 2, 2, 5], 4, 9),
            make_coordinate(2, 0)
        );
        assert_eq!(
            RowCoordinate::from_row_index(&[0, 2, 2, 5], 4, 25),
            make_coordinate(3, 1)
        );
    }
}
