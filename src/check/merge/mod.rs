//! Checks of `merge_states` against an f64 reference.

mod extremes;

use fastrand::Rng;

use crate::check::floats::{read_floats, round_to_dtype};
use crate::check::periodic::{LARGE_TOKEN_COUNT, TOKEN_PERIOD, fill_periodic_input, sample_tokens};
use crate::check::random::{choose_one, sample_layout};
use crate::check::test_tensor::TestTensor;
use crate::check::{Check, Comparison, DeviceClass, Layout, Outcome, RowCoordinate};
use crate::{DType, Result, State, Stream, merge_states_into};

#[derive(Debug)]
struct Case {
    dtype: DType,
    lengths: [usize; 3],
    /// The layouts of the two input states and of the result.
    layouts: [Layout; 3],
    seed: u64,
}

pub(super) fn list_checks(device_class: DeviceClass, seed: u64) -> Vec<Check> {
    let make_case = move |lengths, layouts| Case {
        dtype: DType::BF16,
        lengths,
        layouts,
        seed,
    };
    let make_large_check = |name, layout| {
        Check::new_gpu_only(name, device_class, move |stream| {
            make_case(
                [LARGE_TOKEN_COUNT, 32, 128],
                [Layout::Packed, Layout::Packed, layout],
            )
            .check(stream)
        })
    };
    let sample_case = move |seed| {
        let rng = &mut Rng::with_seed(seed);
        Case {
            dtype: choose_one(rng, [DType::BF16, DType::F16, DType::F32]),
            lengths: [
                rng.usize(..device_class.select_size(TOKEN_PERIOD, 12)),
                rng.usize(1..6),
                choose_one(rng, [8, 40, 128, 576]),
            ],
            layouts: [(); 3].map(|()| sample_layout(rng)),
            seed,
        }
    };
    vec![
        Check::from_seeds(
            "merge/random",
            seed,
            device_class.select_size(200, 60),
            move |stream, seed| sample_case(seed).check(stream),
        ),
        Check::new("merge/token-stride-of-2^30", move |stream| {
            make_case([3, 2, 64], [Layout::CustomStride(0, 1 << 30); 3]).check(stream)
        }),
        extremes::make_check(),
        make_large_check("merge/2^32-elements", Layout::Packed),
        make_large_check("merge/2^32-unaligned-elements", Layout::Unaligned),
    ]
}

impl Case {
    /// A state's `out` and `lse`. Rows with an infinite LSE hold NaN.
    fn sample_state(&self, rng: &mut Rng) -> [Vec<f32>; 2] {
        let [token_count, head_count, head_dim] = self.lengths;
        let (mut out, mut lse) = (Vec::new(), Vec::new());
        for _ in 0..token_count.min(TOKEN_PERIOD) * head_count {
            let ordinary_lse = 6.0 * rng.f32();
            let row_lse = choose_one(
                rng,
                [
                    ordinary_lse,
                    ordinary_lse,
                    ordinary_lse,
                    ordinary_lse,
                    3.0,
                    ordinary_lse + 900.0,
                    -900.0 - ordinary_lse,
                    f32::NEG_INFINITY,
                    f32::INFINITY,
                ],
            );
            lse.push(row_lse);
            out.extend((0..head_dim).map(|_| {
                if row_lse.is_finite() {
                    4.0 * rng.f32() - 2.0
                } else {
                    f32::NAN
                }
            }));
        }
        round_to_dtype(self.dtype, &mut out);
        [out, lse]
    }

    fn check(&self, stream: &Stream) -> Result<Outcome> {
        let (rng, [token_count, head_count, head_dim]) =
            (&mut Rng::with_seed(self.seed), self.lengths);
        let (lengths, values) = (
            self.lengths.map(|length| length as i64),
            [self.sample_state(rng), self.sample_state(rng)],
        );
        let allocate_state =
            |state_index: usize,
             allocate: fn(&Stream, DType, &[i64], Layout) -> Result<TestTensor>|
             -> Result<_> {
                let layout = self.layouts[state_index];
                let lse_layout = match layout {
                    // This keeps the case under 20 GB.
                    Layout::CustomStride(dim, stride) => Layout::CustomStride(dim, stride / 4),
                    other => other,
                };
                Ok([
                    allocate(stream, self.dtype, &lengths, layout)?,
                    allocate(stream, DType::F32, &lengths[..2], lse_layout)?,
                ])
            };
        let (mut states, mut merged) = (
            [
                allocate_state(0, TestTensor::new_input)?,
                allocate_state(1, TestTensor::new_input)?,
            ],
            allocate_state(2, TestTensor::new_output)?,
        );
        for (input, values) in states.iter_mut().flatten().zip(values.iter().flatten()) {
            fill_periodic_input(input, token_count, values)?;
        }
        merged.iter_mut().try_for_each(TestTensor::fill_poison)?;
        let [out, lse] = &mut merged;
        merge_states_into(
            &view_state(&states[0])?,
            &view_state(&states[1])?,
            &mut out.view_mut()?,
            &mut lse.view_mut()?,
        )?;

        let mut comparison = Comparison::new(self.dtype);
        for token in sample_tokens(token_count) {
            let read_token = |tensor: &TestTensor| {
                read_floats(
                    tensor
                        .view()?
                        .map(|layout| layout.select(0, token as i64))?,
                )
            };
            let (out, lse) = (read_token(out)?, read_token(lse)?);
            for (head, (out, lse)) in out.chunks(head_dim).zip(lse).enumerate() {
                let row = token % TOKEN_PERIOD * head_count + head;
                let rows = values
                    .iter()
                    .map(|[out, lse]| (&out[row * head_dim..][..head_dim], f64::from(lse[row])));
                let (expected, expected_lse) = compute_reference(&Vec::from_iter(rows), head_dim);
                let coordinate = RowCoordinate {
                    sequence: 0,
                    token,
                    head,
                };
                comparison.add_out(coordinate, out, &expected);
                comparison.add_lse(coordinate, lse, expected_lse);
            }
        }
        let out_of_bounds_write = out
            .find_out_of_bounds_write()?
            .or(lse.find_out_of_bounds_write()?)
            .map(|offset| format!("out-of-bounds write at byte {offset}"));
        Ok(
            match comparison.find_strict_failure().or(out_of_bounds_write) {
                Some(failure) => Outcome::Failed(format!("{failure}\n{self:?}")),
                None => Outcome::Passed(comparison.to_string()),
            },
        )
    }
}

fn view_state([out, lse]: &[TestTensor; 2]) -> Result<State<'_>> {
    Ok(State {
        out: out.view()?,
        lse: lse.view()?,
    })
}

fn compute_reference(rows: &[(&[f32], f64)], head_dim: usize) -> (Vec<f64>, f64) {
    let rows = Vec::from_iter(rows.iter().copied().filter(|(_, lse)| lse.is_finite()));
    let max_lse = rows
        .iter()
        .fold(f64::MIN, |max_lse, &(_, lse)| max_lse.max(lse));
    let exp_sum: f64 = rows.iter().map(|&(_, lse)| (lse - max_lse).exp()).sum();
    let mut merged = vec![0.0; head_dim];
    for &(values, lse) in &rows {
        for (sum, &value) in merged.iter_mut().zip(values) {
            *sum += f64::from(value) * (lse - max_lse).exp() / exp_sum;
        }
    }
    (merged, max_lse + exp_sum.ln())
}
