//! Random calls on random views: sliced, stepped, reversed, transposed, broadcast and empty.

use fastrand::Rng;

use super::call::{Op, OpCall};
use super::guarded_tensor::HostTensor;
use super::number::Number::{Float, Int};
use crate::check::{Check, DeviceClass, Outcome};
use crate::descriptor::{DynDescriptor, MAX_RANK};
use crate::views::{DTYPES, Elementwise, Reduction, Scan, ScanOptions, is_float};
use crate::{DType, Result};

type CallGenerator = fn(&mut Rng, usize, Vec<i64>) -> Result<OpCall>;

pub(super) fn list_checks(device_class: DeviceClass, seed: u64) -> Vec<Check> {
    let families: [(_, CallGenerator); 3] = [
        ("elementwise", sample_elementwise_call),
        ("reductions", sample_reduce_call),
        ("scans", sample_scan_call),
    ];
    let long_call_count = if device_class == DeviceClass::Gpu {
        42
    } else {
        device_class.select_size(10, 4)
    };
    // The name, the call count and the maximum element count. Long axes are split across workgroups.
    let sizes = [
        (
            "random",
            device_class.select_size(1500, 126),
            device_class.select_size(8000.0, 3000.0),
        ),
        (
            "random-long",
            long_call_count,
            device_class.select_size(1.2e6, 8e4),
        ),
    ];
    let make_check =
        |(family, make_call): (&str, CallGenerator),
         (kind, count, max_element_count): (&'static str, usize, f64)| {
            Check::new(format!("views/{kind}-{family}"), move |stream| {
                for index in 0..count {
                    let rng =
                        &mut Rng::with_seed(seed.wrapping_mul(1 << 16).wrapping_add(index as u64));
                    let lengths = if kind == "random-long" {
                        sample_long_shape(rng, max_element_count)
                    } else {
                        sample_shape(rng, max_element_count)
                    };
                    if let Some(failure) =
                        make_call(rng, index, lengths)?.check_against_reference(stream)?
                    {
                        return Ok(Outcome::Failed(format!("call {index}: {failure}")));
                    }
                }
                Ok(Outcome::Passed(format!("{count} calls")))
            })
        };
    sizes
        .into_iter()
        .flat_map(|limits| families.map(|family| make_check(family, limits)))
        .collect()
}

fn sample_one_in(rng: &mut Rng, count: u32) -> bool {
    rng.u32(..count) == 0
}

fn sample_shape(rng: &mut Rng, max_element_count: f64) -> Vec<i64> {
    let rank = if sample_one_in(rng, 5) {
        rng.usize(..=MAX_RANK)
    } else {
        rng.usize(1..=3)
    };
    let mut remaining_element_count = max_element_count;
    let mut lengths = Vec::from_iter((0..rank).map(|_| {
        let length =
            remaining_element_count.powf(rng.f64() * if rank > 3 { 0.4 } else { 1.0 }) as i64;
        let length = if sample_one_in(rng, 3) {
            1 << length.ilog2()
        } else {
            length
        };
        remaining_element_count /= length as f64;
        if sample_one_in(rng, 60) { 0 } else { length }
    }));
    rng.shuffle(&mut lengths);
    lengths
}

fn sample_long_shape(rng: &mut Rng, max_element_count: f64) -> Vec<i64> {
    let short_length = rng.choice([1, 1, 3, 5, 64, 200, 2500]).unwrap_or(1);
    let mut lengths = vec![
        short_length,
        (max_element_count * (1.0 - rng.f64() / 2.0)) as i64 / short_length,
    ];
    rng.shuffle(&mut lengths);
    lengths
}

/// A random layout of shape `lengths` that does not overlap itself.
fn sample_layout(rng: &mut Rng, lengths: &[i64]) -> Result<DynDescriptor> {
    let (mut order, is_packed) = (
        Vec::from_iter((0..lengths.len()).rev()),
        sample_one_in(rng, 3),
    );
    if !is_packed && rng.bool() {
        rng.shuffle(&mut order);
    }
    let (mut strides, mut stride, mut remaining_gap_count) = (vec![0; lengths.len()], 1, 2);
    for dim in order {
        if !is_packed && remaining_gap_count > 0 && sample_one_in(rng, 3) {
            stride = if stride > 1 {
                stride + rng.i64(1..9)
            } else {
                rng.i64(2..4)
            };
            remaining_gap_count -= 1;
        }
        strides[dim] = if !is_packed && sample_one_in(rng, 5) {
            -stride
        } else {
            stride
        };
        stride *= lengths[dim].max(1);
    }
    let layout = DynDescriptor::strided(lengths, &strides)?;
    let margin = rng.choice([0, 0, 0, 1, 7, 64]).unwrap_or(0);
    Ok(layout.with_offset(margin - layout.lowest_offset())?)
}

/// A random tensor of shape `lengths`. With `is_for_product`, float products stay in range.
fn sample_tensor(
    rng: &mut Rng,
    dtype: DType,
    lengths: &[i64],
    may_broadcast: bool,
    is_for_product: bool,
) -> Result<HostTensor> {
    let may_broadcast = may_broadcast && sample_one_in(rng, 3);
    let stored_lengths: Vec<_> = lengths
        .iter()
        .map(|&length| {
            if may_broadcast && sample_one_in(rng, 3) {
                1
            } else {
                length
            }
        })
        .collect();
    let layout = sample_layout(rng, &stored_lengths)?;
    // About half of the lines contain a rare value, so that both outcomes of `any` or of a NaN occur.
    let rare_value_interval = lengths
        .iter()
        .max()
        .map_or(2, |&length| 2 * length.max(1) as u32);
    let (distribution, scale) = (
        rng.u32(..6),
        rng.choice([0.01, 1.0, 4.0, 30.0]).unwrap_or(1.0),
    );
    let log_factor_range = 1.0 / (lengths.iter().product::<i64>().max(100) as f64).sqrt();
    let tensor = HostTensor::new(dtype, layout, |_| match distribution {
        0 if is_float(dtype) && sample_one_in(rng, rare_value_interval) => Float(
            rng.choice([f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0])
                .unwrap_or(0.0),
        ),
        _ if is_float(dtype) && is_for_product => Float(
            ((rng.f64() - 0.5) * log_factor_range).exp() * if rng.bool() { 1.0 } else { -1.0 },
        ),
        1 => Int(sample_one_in(rng, rare_value_interval).into()),
        2 => Int((!sample_one_in(rng, rare_value_interval)).into()),
        3 if is_float(dtype) => Float(rng.f64() * scale),
        _ if is_float(dtype) => Float((rng.f64() * 2.0 - 1.0) * scale),
        3 => Int(rng.i64(..) | i64::from(is_for_product)),
        _ => Int(rng.i64(-3..4)),
    });
    Ok(HostTensor {
        broadcast_lengths: lengths.to_vec(),
        ..tensor
    })
}

fn sample_dtype(rng: &mut Rng, is_supported: impl Fn(DType) -> bool) -> DType {
    let supported_dtypes =
        Vec::from_iter(DTYPES.iter().copied().filter(|&dtype| is_supported(dtype)));
    supported_dtypes[rng.usize(..supported_dtypes.len())]
}

fn randomize_axis_sign(rng: &mut Rng, dim: usize, rank: usize) -> i64 {
    dim as i64 - if rng.bool() { rank as i64 } else { 0 }
}

fn make_call_with_random_output(
    rng: &mut Rng,
    op: Op,
    inputs: Vec<HostTensor>,
    in_place: bool,
) -> Result<OpCall> {
    let out = sample_layout(rng, &op.infer_output(&inputs[0]).1)?;
    Ok(OpCall {
        op,
        inputs,
        out: (!in_place).then_some(out),
    })
}

fn sample_elementwise_call(rng: &mut Rng, index: usize, lengths: Vec<i64>) -> Result<OpCall> {
    let op = match sample_one_in(rng, 5) {
        true => Elementwise::Copy,
        false => Elementwise::ALL[index % Elementwise::ALL.len()],
    };
    let (value_dtype, arity) = (
        sample_dtype(rng, |dtype| op.supports_dtype(dtype)),
        op.operand_names().len(),
    );
    let out_dtype = if op == Elementwise::Copy && rng.bool() {
        sample_dtype(rng, |_| true)
    } else {
        value_dtype
    };
    let (in_place, mut is_scalar) = (
        out_dtype == value_dtype && sample_one_in(rng, 5),
        [false; 3],
    );
    let inputs = (0..arity).map(|index| {
        let dtype = if op == Elementwise::Where && index == 0 {
            DType::Bool
        } else {
            value_dtype
        };
        let is_out = in_place && index == arity - 1;
        is_scalar[index] = !is_out && out_dtype == value_dtype && sample_one_in(rng, 8);
        let dropped_dim_count = match is_scalar[index] {
            true => lengths.len(),
            false if !is_out && sample_one_in(rng, 6) => rng.usize(..=lengths.len()),
            false => 0,
        };
        sample_tensor(rng, dtype, &lengths[dropped_dim_count..], !is_out, false)
    });
    let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
    if matches!(op, Elementwise::Swiglu | Elementwise::Geglu) {
        // If `gate` underflows to 0 in f32 but not in f64, an infinite `up` gives NaN only in f32.
        let infinite_values = inputs[1]
            .values
            .iter_mut()
            .filter(|up| up.to_f64().is_infinite());
        infinite_values.for_each(|up| *up = Float(1.0));
    }
    make_call_with_random_output(
        rng,
        Op::Elementwise(op, out_dtype, lengths, is_scalar),
        inputs,
        in_place,
    )
}

fn sample_reduce_call(rng: &mut Rng, index: usize, mut lengths: Vec<i64>) -> Result<OpCall> {
    let (op, rank) = (Reduction::ALL[index % Reduction::ALL.len()], lengths.len());
    let dims = match op.returns_index() {
        _ if rank == 0 || sample_one_in(rng, 5) => None,
        false if rng.bool() => Some(Vec::from_iter((0..rank).filter(|_| rng.bool()))),
        _ => Some(vec![rng.usize(..rank)]),
    };
    if op.returns_index() || matches!(op, Reduction::Max | Reduction::Min) {
        for dim in dims.clone().unwrap_or_else(|| (0..rank).collect()) {
            lengths[dim] = lengths[dim].max(1);
        }
    }
    let axes = dims.map(|dims| {
        dims.into_iter()
            .map(|dim| randomize_axis_sign(rng, dim, rank))
            .collect()
    });
    let (dtype, keepdims) = (
        sample_dtype(rng, |dtype| op.supports_dtype(dtype)),
        rng.bool(),
    );
    let x = sample_tensor(rng, dtype, &lengths, true, op == Reduction::Prod)?;
    make_call_with_random_output(rng, Op::Reduce(op, axes, keepdims), vec![x], false)
}

fn sample_scan_call(rng: &mut Rng, index: usize, mut lengths: Vec<i64>) -> Result<OpCall> {
    if lengths.is_empty() {
        lengths.push(1);
    }
    let (op, dim) = (
        Scan::ALL[index % Scan::ALL.len()],
        rng.usize(..lengths.len()),
    );
    let dtype = sample_dtype(rng, |dtype| op.reduction().supports_dtype(dtype));
    let in_place = op.reduction().result_type(dtype) == dtype && sample_one_in(rng, 4);
    let x = sample_tensor(rng, dtype, &lengths, !in_place, op == Scan::Prod)?;
    let options = ScanOptions {
        inclusive: rng.bool(),
        reverse: sample_one_in(rng, 3),
    };
    let op = Op::Scan(op, randomize_axis_sign(rng, dim, lengths.len()), options);
    make_call_with_random_output(rng, op, vec![x], in_place)
}
