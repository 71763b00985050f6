//! Inputs on which other libraries failed. Those from huge tensors keep their strides but have few elements.

use fastrand::Rng;

use super::call::{Op, OpCall};
use super::guarded_tensor::HostTensor;
use super::number::ExpectedValue;
use super::number::Number::{Float, Int};
use crate::check::{Check, Outcome};
use crate::descriptor::DynDescriptor;
use crate::views::{Elementwise, Reduction, Scan, ScanOptions};
use crate::{DType, Result, Stream};

/// A unary, a binary, a ternary and a fused operation, for the two halves of a split tensor.
pub(super) const SPLIT_VIEW_OPS: [Elementwise; 4] = [
    Elementwise::Neg,
    Elementwise::Add,
    Elementwise::Fma,
    Elementwise::Swiglu,
];

pub(super) fn make_reduce_op(op: Reduction, axes: Option<&[i64]>) -> Op {
    Op::Reduce(op, axes.map(<[_]>::to_vec), false)
}

pub(super) fn make_scan_op(op: Scan, axis: i64) -> Op {
    Op::Scan(op, axis, ScanOptions::default())
}

/// A check of one call whose output must equal `expected_values` exactly.
fn make_exact_check(
    name: &str,
    expected_values: &'static [f64],
    make_input: fn() -> Result<(Op, HostTensor)>,
) -> Check {
    Check::new(name, move |stream| {
        let (op, x) = make_input()?;
        let expected: Vec<_> = expected_values
            .iter()
            .map(|&value| ExpectedValue::exact(Float(value)))
            .collect();
        let failure = OpCall::new(op, vec![x])?.check_against_expected(stream, &expected)?;
        Ok(failure.map_or(Outcome::Passed("exact".into()), Outcome::Failed))
    })
}

/// A check that compares each call of `make_calls` with the reference.
fn make_reference_check(
    name: &str,
    seed: u64,
    make_calls: fn(&mut Rng) -> Result<Vec<OpCall>>,
) -> Check {
    Check::new(name, move |stream| {
        check_calls(stream, &make_calls(&mut Rng::with_seed(seed))?)
    })
}

pub(super) fn check_calls(stream: &Stream, calls: &[OpCall]) -> Result<Outcome> {
    for call in calls {
        if let Some(failure) = call.check_against_reference(stream)? {
            return Ok(Outcome::Failed(failure));
        }
    }
    Ok(Outcome::Passed(format!("{} calls", calls.len())))
}

fn make_arange_tensor(dtype: DType, layout: DynDescriptor, first: i64) -> HostTensor {
    HostTensor::new(dtype, layout, |index| Int(first + index))
}

pub(super) fn list_checks(seed: u64) -> Vec<Check> {
    const NAN: f64 = f64::NAN;
    const EXPECTED_MEANS: &[f64] = [[1.0, 2.0, 3.0]; 5].as_flattened();
    vec![
        make_reference_check(
            "founding/split-view-past-2^31-elements",
            seed,
            make_split_view_calls,
        ),
        make_reference_check(
            "founding/reductions-of-a-slice-past-2^31",
            seed,
            make_sliced_reduction_calls,
        ),
        make_exact_check("founding/scan-of-the-last-column", &[64.0], || {
            // Like the last column of a [1, 64] tensor, the view ends at the end of its allocation.
            let x = make_arange_tensor(DType::F32, DynDescriptor::strided(&[1, 1], &[64, 1])?, 64);
            Ok((make_scan_op(Scan::Sum, 0), x))
        }),
        make_reference_check("views/scans-of-the-last-columns", seed, |_| {
            let calls = [1, 3, 33].map(|column_count| {
                let x = make_arange_tensor(
                    DType::F32,
                    DynDescriptor::strided(&[5, column_count], &[64, 1])?,
                    1,
                );
                OpCall::new(make_scan_op(Scan::Sum, 0), vec![x])
            });
            calls.into_iter().collect()
        }),
        make_exact_check("views/sum-of-reversed-rows", &[6370.0, 2145.0], || {
            let layout = DynDescriptor::packed(&[2, 65])?.step(0, -1)?;
            let x = HostTensor::new(DType::F32, layout, |index| Int((index + 65) % 130 + 1));
            Ok((make_reduce_op(Reduction::Sum, Some(&[-1])), x))
        }),
        make_exact_check("views/mean-of-a-broadcast", EXPECTED_MEANS, || {
            let x = make_arange_tensor(DType::F32, DynDescriptor::packed(&[3, 1])?, 1);
            Ok((
                make_reduce_op(Reduction::Mean, Some(&[0, -1])),
                HostTensor {
                    broadcast_lengths: vec![7, 5, 3, 2],
                    ..x
                },
            ))
        }),
        make_exact_check("views/sum-of-4096-f16-ones", &[4096.0], || {
            let x = HostTensor::new(DType::F16, DynDescriptor::packed(&[4096])?, |_| Int(1));
            Ok((make_reduce_op(Reduction::Sum, None), x))
        }),
        make_exact_check("views/cummax-keeps-nan", &[1.0, 3.0, NAN, NAN, NAN], || {
            let get_value = |index: i64| Float([1.0, 3.0, NAN, 5.0, 4.0][index as usize]);
            Ok((
                make_scan_op(Scan::Max, 0),
                HostTensor::new(DType::F32, DynDescriptor::packed(&[5])?, get_value),
            ))
        }),
        make_reference_check(
            "views/scans-past-2^32-elements",
            seed,
            make_large_offset_scan_calls,
        ),
    ]
}

/// Six rows spanning a `[78166, 28672]` tensor, and the first 72 columns of each half.
fn make_split_view_calls(rng: &mut Rng) -> Result<Vec<OpCall>> {
    let rows = DynDescriptor::strided(&[6, 72], &[28_672 * 15_633, 1])?;
    let mut make_half = |offset| -> Result<_> {
        Ok(HostTensor::new(
            DType::BF16,
            rows.with_offset(offset)?,
            |_| Float(rng.f64() * 8.0 - 4.0),
        ))
    };
    let (gate, up) = (make_half(0)?, make_half(14_336)?);
    let mut calls = Vec::new();
    for op in SPLIT_VIEW_OPS {
        let inputs = [gate.clone(), up.clone(), gate.clone()][..op.operand_names().len()].to_vec();
        let op = Op::Elementwise(op, DType::BF16, rows.lengths().to_vec(), [false; 3]);
        calls.push(OpCall {
            op: op.clone(),
            inputs: inputs.clone(),
            out: Some(rows),
        });
        calls.push(OpCall::new(op, inputs)?);
    }
    Ok(calls)
}

/// Every 4096th row and columns 7..107 of a u8 `[32769, 65536]` tensor.
fn make_sliced_reduction_calls(_: &mut Rng) -> Result<Vec<OpCall>> {
    let layout = DynDescriptor::strided(&[9, 100], &[4096 * 65_536, 1])?.with_offset(7)?;
    let x = HostTensor::new(DType::U8, layout, |index| Int(index / 100 * 4096 % 251));
    let axes: [Option<&[i64]>; 3] = [Some(&[0]), Some(&[1]), None];
    let ops = axes.map(|axes| [Reduction::Max, Reduction::Sum].map(|op| make_reduce_op(op, axes)));
    ops.into_iter()
        .flatten()
        .map(|op| OpCall::new(op, vec![x.clone()]))
        .collect()
}

/// Four rows spanning a `[309504, 1, 16384]` tensor, scanned out of place and in place.
fn make_large_offset_scan_calls(rng: &mut Rng) -> Result<Vec<OpCall>> {
    let layout = DynDescriptor::strided(&[4, 1, 40], &[103_167 * 16_384, 16_384, 1])?;
    let x = HostTensor::new(DType::F16, layout, |_| Int(rng.i64(-9..10)));
    let make_calls = |axis| {
        [Some(layout), None].map(|out| OpCall {
            op: make_scan_op(Scan::Sum, axis),
            inputs: vec![x.clone()],
            out,
        })
    };
    Ok((0..3).flat_map(make_calls).collect())
}
