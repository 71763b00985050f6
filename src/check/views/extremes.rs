//! Values at the limits of each type, where a partial result or a rounded scalar would overflow or underflow.

use super::call::{Op, OpCall};
use super::guarded_tensor::HostTensor;
use super::number::Number::{Float, Int};
use super::number::{ExpectedValue, Number};
use super::regressions::{check_calls, make_reduce_op, make_scan_op};
use crate::check::{Check, DeviceClass, Outcome};
use crate::descriptor::DynDescriptor;
use crate::views::{DTYPES, Elementwise, Reduction, Scan, ScanOptions, is_float};
use crate::{DType, Result, Stream};

/// Each float type, and the exponents of its smallest subnormal and of its largest power of two.
const FLOAT_RANGES: [(DType, i32, i32); 4] = [
    (DType::F16, -24, 15),
    (DType::BF16, -133, 127),
    (DType::F32, -149, 127),
    (DType::F64, -1074, 1023),
];

/// The number of lines, their length, and the axis of the reduction or scan.
type LineShape = (i64, i64, usize);

pub(super) fn list_checks(device_class: DeviceClass) -> Vec<Check> {
    let long_length = if device_class == DeviceClass::Gpu {
        100_000
    } else {
        9000
    };
    // Lines within one thread, one wave and one workgroup, and lines that take several passes or slices.
    let shapes = [
        (8, 6, 1),
        (8, 120, 1),
        (8, 120, 0),
        (8, long_length, 1),
        (24, long_length / 5, 0),
    ];
    vec![
        Check::new("views/products-of-extreme-values", move |stream| {
            check_products(stream, &shapes)
        }),
        Check::new("views/sums-of-extreme-values", move |stream| {
            check_sums(stream, &shapes)
        }),
        Check::new("views/extreme-values-in-several-passes", |stream| {
            check_calls(stream, &make_multi_pass_calls()?)
        }),
        Check::new("views/cumsum-of-cancelling-values", move |stream| {
            check_calls(stream, &make_cumsum_calls(&shapes)?)
        }),
        Check::new("views/scalars-beside-16-bit-floats", |stream| {
            check_calls(stream, &make_scalar_calls()?)
        }),
        Check::new("views/integers-at-their-limits", |stream| {
            check_calls(stream, &make_integer_calls()?)
        }),
    ]
}

/// A matrix whose elements are `get_value(line, index)`.
fn make_matrix(
    dtype: DType,
    (line_count, length, axis): LineShape,
    get_value: impl Fn(i64, i64) -> Number,
) -> Result<HostTensor> {
    Ok(match axis {
        0 => HostTensor::new(
            dtype,
            DynDescriptor::packed(&[length, line_count])?,
            |index| get_value(index % line_count, index / line_count),
        ),
        _ => HostTensor::new(
            dtype,
            DynDescriptor::packed(&[line_count, length])?,
            |index| get_value(index / length, index % length),
        ),
    })
}

fn check_products(stream: &Stream, shapes: &[LineShape]) -> Result<Outcome> {
    let mut call_count = 0;
    for (type_index, (dtype, min_exponent, max_exponent)) in FLOAT_RANGES.into_iter().enumerate() {
        let [large, small, subnormal, complement] = [
            max_exponent - 1,
            1 - max_exponent,
            min_exponent,
            1 - min_exponent - max_exponent,
        ]
        .map(|exponent| libm::scalbn(1.0, exponent));
        for (shape_index, &shape @ (_, length, axis)) in shapes.iter().enumerate() {
            let x = make_matrix(dtype, shape, |line, index| {
                let select_cyclic_factor =
                    |factors: &[f64]| factors[index as usize % factors.len()];
                Float(match line % 8 {
                    0 if index == 0 => -1.5 * large,
                    0 => select_cyclic_factor(&[large, small]),
                    1 => select_cyclic_factor(&[small, -large, large, small]),
                    2 => select_cyclic_factor(&[large, subnormal, complement]),
                    3 if index == 0 => 0.0,
                    4 if index == length - 1 => 0.0,
                    3 | 4 => large,
                    5 if index == 1 => f64::INFINITY,
                    5 if index == length - 1 && axis == 0 => 0.0,
                    5 => small,
                    6 if index == length / 2 => f64::NAN,
                    6 => select_cyclic_factor(&[small, large]),
                    _ if index < length / 2 => small,
                    _ => large,
                })
            })?;
            let variant = type_index + shape_index;
            let options = ScanOptions {
                inclusive: variant & 1 == 0,
                reverse: variant & 2 != 0,
            };
            let axis = axis as i64;
            for op in [
                make_reduce_op(Reduction::Prod, Some(&[axis])),
                Op::Scan(Scan::Prod, axis, options),
            ] {
                if let Some(failure) =
                    OpCall::new(op, vec![x.clone()])?.check_against_reference(stream)?
                {
                    return Ok(Outcome::Failed(failure));
                }
                call_count += 1;
            }
        }
    }
    Ok(Outcome::Passed(format!("{call_count} calls")))
}

/// Sums are linear, so the reference adds small integers and its results are then scaled like the input.
fn check_sums(stream: &Stream, shapes: &[LineShape]) -> Result<Outcome> {
    let mut call_count = 0;
    // Sums of f16 values are computed in f32, where they can neither overflow nor underflow.
    for (dtype, min_exponent, max_exponent) in FLOAT_RANGES.into_iter().skip(1) {
        for &shape @ (_, length, axis) in shapes {
            let unscaled = make_matrix(dtype, shape, |line, index| {
                Float(match line % 8 {
                    0 => 3.0,
                    1 => [3.0, -3.0][index as usize % 2],
                    2 if index < length / 2 => 3.0,
                    2 => -2.0,
                    3 => f64::from(index == 2),
                    4 if index == length - 1 => f64::INFINITY,
                    5 if index == 1 => f64::NAN,
                    6 if index > 1 => 0.0,
                    _ => -1.0 - (index % 3) as f64,
                })
            })?;
            for (op, exponent) in [
                (Reduction::Mean, max_exponent - 1),
                (Reduction::Sum, max_exponent - 1),
                (Reduction::Mean, min_exponent),
            ] {
                let op = make_reduce_op(op, Some(&[axis as i64]));
                let apply_scale = |value: f64| libm::scalbn(value, exponent);
                let expected = op
                    .compute_expected(std::slice::from_ref(&unscaled))
                    .into_iter();
                let expected: Vec<_> = expected
                    .map(|ExpectedValue(value, tolerance)| {
                        ExpectedValue(Float(apply_scale(value.to_f64())), apply_scale(tolerance))
                    })
                    .collect();
                let mut x = unscaled.clone();
                x.values
                    .iter_mut()
                    .for_each(|value| *value = Float(apply_scale(value.to_f64())));
                if let Some(failure) =
                    OpCall::new(op, vec![x])?.check_against_expected(stream, &expected)?
                {
                    return Ok(Outcome::Failed(failure));
                }
                call_count += 1;
            }
        }
    }
    Ok(Outcome::Passed(format!("{call_count} calls")))
}

/// Reductions over three axes that cannot be coalesced, so that a GPU's middle pass reads and writes
/// partial results that are out of range. Only the last pass combines the factors that cancel.
fn make_multi_pass_calls() -> Result<Vec<OpCall>> {
    let layout = DynDescriptor::packed(&[2, 2, 5, 2, 40])?;
    let mut calls = Vec::new();
    for dtype in [DType::BF16, DType::F32] {
        for (op, values) in [
            (Reduction::Mean, [3e38, -1e38]),
            (Reduction::Prod, [2f64.powi(100), 2f64.powi(-100)]),
        ] {
            let x = HostTensor::new(dtype, layout, |index| {
                Float(values[(2 * index / layout.elements()) as usize])
            });
            calls.push(OpCall::new(make_reduce_op(op, Some(&[0, 2, 4])), vec![x])?);
        }
    }
    Ok(calls)
}

/// Prefix sums of terms that alternate in sign. The sum of any two terms of one sign overflows.
fn make_cumsum_calls(shapes: &[LineShape]) -> Result<Vec<OpCall>> {
    let make_call = |&shape @ (_, _, axis): &LineShape| {
        let x = make_matrix(DType::F32, shape, |_, index| {
            Float([3e38, -3e38][index as usize % 2])
        })?;
        OpCall::new(make_scan_op(Scan::Sum, axis as i64), vec![x])
    };
    shapes.iter().map(make_call).collect()
}

/// Each operand of each operation as a scalar that overflows, underflows or is inexact in 16 bits.
fn make_scalar_calls() -> Result<Vec<OpCall>> {
    const LENGTH: i64 = 75;
    let (vector_layout, rank_0_layout) = (
        DynDescriptor::packed(&[LENGTH])?,
        DynDescriptor::packed(&[])?,
    );
    let mut calls = Vec::new();
    for (dtype, scalar) in [
        (DType::F16, 65_600.0),
        (DType::F16, 1e-8),
        (DType::BF16, 1.003),
        (DType::BF16, -20.06),
    ] {
        let x = HostTensor::new(dtype, vector_layout, |index| {
            Float([-1.0, 0.0, 0.02, -60_000.0, 1.0, 20.0][index as usize % 6])
        });
        let condition = HostTensor::new(DType::Bool, vector_layout, |index| Int(index % 2));
        let scalar = HostTensor::new(DType::F32, rank_0_layout, |_| Float(scalar));
        for &op in Elementwise::ALL {
            let (arity, first_value_index) = (
                op.operand_names().len(),
                usize::from(op == Elementwise::Where),
            );
            for scalar_index in first_value_index..arity {
                let inputs = (0..arity).map(|index| match index {
                    _ if index < first_value_index => condition.clone(),
                    _ if index == scalar_index => scalar.clone(),
                    _ => x.clone(),
                });
                let is_scalar = [0, 1, 2].map(|index| index == scalar_index);
                calls.push(OpCall::new(
                    Op::Elementwise(op, dtype, vec![LENGTH], is_scalar),
                    inputs.collect(),
                )?);
            }
        }
    }
    Ok(calls)
}

/// Every operation and conversion on each integer type, with values on both sides of its sign bit.
fn make_integer_calls() -> Result<Vec<OpCall>> {
    const LENGTH: i64 = 150;
    let mut calls = Vec::new();
    for &dtype in DTYPES
        .iter()
        .filter(|&&dtype| !is_float(dtype) && dtype != DType::Bool)
    {
        let sign_bit = 1_i64 << (8 * dtype.bytes() - 1);
        let values = [
            3,
            sign_bit | 1,
            -1,
            !sign_bit,
            1,
            sign_bit,
            sign_bit.wrapping_sub(1),
        ];
        let make_vector = |step: i64| -> Result<HostTensor> {
            Ok(HostTensor::new(
                dtype,
                DynDescriptor::packed(&[LENGTH])?,
                |index| Int(values[(index * step) as usize % values.len()]),
            ))
        };
        let inputs = [make_vector(1)?, make_vector(2)?, make_vector(3)?];
        let mut ops = Vec::new();
        for &op in Elementwise::ALL
            .iter()
            .filter(|&&op| op.supports_dtype(dtype) && op != Elementwise::Where)
        {
            let out_types = if op == Elementwise::Copy {
                DTYPES
            } else {
                &[dtype]
            };
            ops.extend(out_types.iter().map(|&out| {
                (
                    Op::Elementwise(op, out, vec![LENGTH], [false; 3]),
                    op.operand_names().len(),
                )
            }));
        }
        let reductions = Reduction::ALL.iter().filter(|op| op.supports_dtype(dtype));
        ops.extend(reductions.map(|&op| (make_reduce_op(op, None), 1)));
        let exclusive = ScanOptions {
            inclusive: false,
            reverse: false,
        };
        let scans = Scan::ALL
            .iter()
            .filter(|op| op.reduction().supports_dtype(dtype));
        ops.extend(scans.map(|&op| (Op::Scan(op, 0, exclusive), 1)));
        for (op, arity) in ops {
            calls.push(OpCall::new(op, inputs[..arity].to_vec())?);
        }
    }
    Ok(calls)
}
