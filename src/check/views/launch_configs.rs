//! Calls that random sampling rarely produces, with sizes proportional to the number of compute units.

use fastrand::Rng;

use super::call::{Op, OpCall};
use super::guarded_tensor::HostTensor;
use super::number::Number::{self, Int};
use super::regressions::check_calls;
use crate::check::Check;
use crate::descriptor::DynDescriptor;
use crate::views::{Elementwise, Scan, ScanOptions};
use crate::{DType, Result};

pub(super) fn list_checks(seed: u64) -> [Check; 3] {
    let make_check = |name: &str, make_calls: fn(&mut Rng, i64) -> Result<Vec<OpCall>>| {
        Check::new(name, move |stream| {
            let compute_unit_count = stream.device().compute_unit_count().into();
            check_calls(
                stream,
                &make_calls(&mut Rng::with_seed(seed), compute_unit_count)?,
            )
        })
    };
    [
        make_check("views/scans-of-packed-tensors", make_packed_scan_calls),
        make_check(
            "views/elementwise-several-vectors-per-thread",
            make_multi_vector_calls,
        ),
        make_check(
            "views/functions-of-16-bit-floats",
            make_unary_function_calls,
        ),
    ]
}

/// Small integers, whose sums are exact, so that a missing or repeated term is detected.
fn make_random_tensor(rng: &mut Rng, dtype: DType, layout: DynDescriptor) -> HostTensor {
    HostTensor::new(dtype, layout, |_| Int(rng.i64(-9..10)))
}

/// One shape for each of the scan's launch configurations for vectorized and short rows.
fn make_packed_scan_calls(rng: &mut Rng, compute_unit_count: i64) -> Result<Vec<OpCall>> {
    let shapes = [
        ([3, 11_000 * compute_unit_count], 1),
        ([32 * compute_unit_count, 1048], 1),
        ([2, 17_000], 1),
        ([33, 72], 1),
        ([700 * compute_unit_count, 24], 0),
        ([700 * compute_unit_count, 36], 0),
        ([70, 120 * compute_unit_count], 0),
        ([5, 264], 0),
        ([700 * compute_unit_count, 5], 1),
        ([100 * compute_unit_count, 16], 1),
        ([90, 70], 1),
    ];
    let mut calls = Vec::new();
    for (lengths, axis) in shapes {
        let half_dtype = if rng.bool() { DType::BF16 } else { DType::F16 };
        let reverse = rng.bool();
        for (dtype, reverse) in [(DType::F32, reverse), (half_dtype, !reverse)] {
            let (x, inclusive) = (
                make_random_tensor(rng, dtype, DynDescriptor::packed(&lengths)?),
                rng.bool(),
            );
            let op = Op::Scan(Scan::Sum, axis, ScanOptions { inclusive, reverse });
            calls.push(OpCall::new(op, vec![x])?);
        }
    }
    Ok(calls)
}

/// Subtractions with several vectors per thread, on long, short and transposed rows.
fn make_multi_vector_calls(rng: &mut Rng, compute_unit_count: i64) -> Result<Vec<OpCall>> {
    let element_count = 17_000 * compute_unit_count;
    let make_row_layout = |length: i64, padding| {
        DynDescriptor::strided(
            &[element_count / length / 2 * 2, length],
            &[length + padding, 1],
        )
    };
    let transposed = DynDescriptor::packed(&[300, element_count / 1200 * 4])?.permute(&[1, 0])?;
    let make_call = |layout: DynDescriptor| {
        let lengths = layout.lengths().to_vec();
        let inputs = [layout, DynDescriptor::packed(&lengths[1..])?]
            .map(|layout| make_random_tensor(rng, DType::F64, layout));
        OpCall::new(
            Op::Elementwise(Elementwise::Sub, DType::F64, lengths, [false; 3]),
            inputs.into(),
        )
    };
    [
        make_row_layout(1501, 2)?,
        make_row_layout(6, 2)?,
        make_row_layout(3, 0)?,
        transposed,
    ]
    .into_iter()
    .map(make_call)
    .collect()
}

/// Each function on every exponent of f16 and bf16, and on every value with 64 or more compute units.
fn make_unary_function_calls(rng: &mut Rng, compute_unit_count: i64) -> Result<Vec<OpCall>> {
    use Elementwise::*;

    let count = (1024 * compute_unit_count).min(1 << 16);
    let mut calls = Vec::new();
    for dtype in [DType::F16, DType::BF16] {
        let sample_bits = |index: i64| rng.i64((index << 16) / count..((index + 1) << 16) / count);
        let values: Vec<_> = (0..count).map(sample_bits).collect();
        let decode_value =
            |index: i64| Number::decode(dtype, &values[index as usize].to_le_bytes());
        let x = HostTensor::new(dtype, DynDescriptor::packed(&[count])?, decode_value);
        for op in [Exp, Log, Sqrt, Tanh, Sigmoid, Silu, Gelu] {
            calls.push(OpCall::new(
                Op::Elementwise(op, dtype, vec![count], [false; 3]),
                vec![x.clone()],
            )?);
        }
    }
    Ok(calls)
}
