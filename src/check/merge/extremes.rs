//! Checks of `merge_states` on non-finite and extreme LSEs and values.

use half::{bf16, f16};

use crate::check::floats::read_floats;
use crate::check::test_tensor::TestTensor;
use crate::check::{Check, Layout, Outcome};
use crate::{DType, Result, State, Stream, merge_states};

const HEAD_DIM: usize = 8;
const SPECIAL_LSES: [f32; 8] = [
    f32::NEG_INFINITY,
    f32::INFINITY,
    f32::NAN,
    f32::MIN,
    f32::MAX,
    -1e30,
    0.0,
    1.5,
];

pub(super) fn make_check() -> Check {
    Check::new("merge/extreme-values", |stream| {
        let mut lse_pairs = Vec::from_iter(
            SPECIAL_LSES
                .iter()
                .flat_map(|&lse_a| SPECIAL_LSES.map(|lse_b| [lse_a, lse_b])),
        );
        // For some of these differences the rounded weights sum to more than 1.
        lse_pairs.extend((-100..100).map(|index| [0.0, 0.0137 * index as f32]));
        let formats = [
            (DType::BF16, bf16::MAX.to_f32(), 4e-3),
            (DType::F16, f16::MAX.to_f32(), 6e-4),
            (DType::F32, f32::MAX, 1e-5),
        ];
        for (dtype, max_value, tolerance) in formats {
            for layout in [Layout::Packed, Layout::Unaligned] {
                let case = Case {
                    dtype,
                    max_value,
                    tolerance,
                    layout,
                };
                if let Some(failure) = case.find_failure(stream, &lse_pairs)? {
                    return Ok(Outcome::Failed(format!("{failure}\n{case:?}")));
                }
            }
        }
        Ok(Outcome::Passed(format!(
            "{} pairs of LSEs",
            lse_pairs.len()
        )))
    })
}

#[derive(Debug)]
struct Case {
    dtype: DType,
    max_value: f32,
    /// Relative to the larger magnitude of the two merged values.
    tolerance: f64,
    layout: Layout,
}

impl Case {
    fn make_row(&self, state_index: usize, lse: f32) -> [f32; HEAD_DIM] {
        let (max, infinity) = (self.max_value, f32::INFINITY);
        match state_index {
            _ if lse.is_infinite() => [
                f32::NAN,
                infinity,
                -infinity,
                max,
                -max,
                f32::NAN,
                7.0,
                f32::NAN,
            ],
            0 => [max, -max, max, 0.0, 1.0, -2.0, 0.0, 3.0],
            _ => [max, -max, -max, max, 4.0, 0.5, 0.0, 3.0],
        }
    }

    fn find_failure(&self, stream: &Stream, lse_pairs: &[[f32; 2]]) -> Result<Option<String>> {
        let (tokens, token_count) = (Vec::from_iter(0..lse_pairs.len()), lse_pairs.len() as i64);
        let make_state = |state_index: usize| -> Result<_> {
            let lses = Vec::from_iter(lse_pairs.iter().map(|pair| pair[state_index]));
            let values =
                Vec::from_iter(lses.iter().flat_map(|&lse| self.make_row(state_index, lse)));
            let mut out = TestTensor::new_input(
                stream,
                self.dtype,
                &[token_count, 1, HEAD_DIM as i64],
                self.layout,
            )?;
            let mut lse =
                TestTensor::new_input(stream, DType::F32, &[token_count, 1], self.layout)?;
            out.scatter_rows(&tokens, &values)?;
            lse.scatter_rows(&tokens, &lses)?;
            Ok((out, lse))
        };
        let ((out_a, lse_a), (out_b, lse_b)) = (make_state(0)?, make_state(1)?);
        let merged = merge_states(
            &State {
                out: out_a.view()?,
                lse: lse_a.view()?,
            },
            &State {
                out: out_b.view()?,
                lse: lse_b.view()?,
            },
        )?;
        let (out, lse) = (
            read_floats(merged.out.view())?,
            read_floats(merged.lse.view())?,
        );

        for ((pair, row), lse) in lse_pairs.iter().zip(out.chunks(HEAD_DIM)).zip(lse) {
            let nonempty_state_indices =
                Vec::from_iter((0..2).filter(|&index| !pair[index].is_infinite()));
            let max_lse = nonempty_state_indices
                .iter()
                .map(|&index| f64::from(pair[index]))
                .fold(f64::MIN, f64::max);
            let get_weight = |index: usize| (f64::from(pair[index]) - max_lse).exp();
            let weight_sum: f64 = nonempty_state_indices
                .iter()
                .map(|&index| get_weight(index))
                .sum();
            let expected_lse = max_lse + weight_sum.ln();
            if !is_close(lse, expected_lse, 1e-3 + 1e-5 * expected_lse.abs()) {
                return Ok(Some(format!(
                    "LSEs {pair:?} give {lse}, expected {expected_lse}"
                )));
            }
            for (column, &actual) in row.iter().enumerate() {
                let (mut expected, mut magnitude) = (0.0, 0f64);
                for &index in &nonempty_state_indices {
                    let value = f64::from(self.make_row(index, pair[index])[column]);
                    expected += value * get_weight(index) / weight_sum;
                    magnitude = magnitude.max(value.abs());
                }
                if !is_close(actual, expected, self.tolerance * magnitude) {
                    return Ok(Some(format!(
                        "LSEs {pair:?} give {actual:e} in column {column}, expected {expected:e}"
                    )));
                }
            }
        }
        Ok(None)
    }
}

fn is_close(actual: f32, expected: f64, tolerance: f64) -> bool {
    match expected {
        _ if expected.is_nan() => actual.is_nan(),
        _ if expected.is_infinite() => f64::from(actual) == expected,
        _ => (f64::from(actual) - expected).abs() <= tolerance,
    }
}
