//! One call of a view operation, and its comparison with the reference.

use std::fmt;

use super::guarded_tensor::{GuardedTensor, HostTensor};
use super::number::{ExpectedValue, Number, find_first_mismatch};
use super::reference::{self, Accumulator, get_broadcast_indices};
use crate::descriptor::DynDescriptor;
use crate::views::{Elementwise, Operand, Reduction, Scalar, Scan, ScanOptions};
use crate::{DType, Result, Stream, ViewMut};

#[derive(Debug, Clone)]
pub(super) enum Op {
    /// The operation, the output's type and shape, and whether each operand is passed as a scalar.
    Elementwise(Elementwise, DType, Vec<i64>, [bool; 3]),
    /// The operation, its axes and `keepdims`.
    Reduce(Reduction, Option<Vec<i64>>, bool),
    Scan(Scan, i64, ScanOptions),
}

pub(super) struct OpCall {
    pub op: Op,
    pub inputs: Vec<HostTensor>,
    /// The layout of `out`, or `None` if the call overwrites its last input.
    pub out: Option<DynDescriptor>,
}

impl Op {
    /// The output's type and shape, for the first input `x`.
    pub fn infer_output(&self, x: &HostTensor) -> (DType, Vec<i64>) {
        match self {
            Self::Elementwise(_, dtype, lengths, _) => (*dtype, lengths.clone()),
            Self::Reduce(op, axes, keepdims) => {
                let lengths =
                    get_unreduced_lengths(&x.broadcast_lengths, axes.as_deref()).into_iter();
                let lengths = lengths.filter_map(|length| length.or(keepdims.then_some(1)));
                (op.result_type(x.dtype), lengths.collect())
            }
            Self::Scan(op, ..) => (
                op.reduction().result_type(x.dtype),
                x.broadcast_lengths.clone(),
            ),
        }
    }

    /// The reference's output, in row-major order.
    pub fn compute_expected(&self, inputs: &[HostTensor]) -> Vec<ExpectedValue> {
        let broadcast_values = |tensor: &HostTensor, lengths: &[i64]| -> Vec<_> {
            let indices = get_broadcast_indices(tensor.layout.lengths(), lengths).into_iter();
            indices.map(|index| tensor.values[index]).collect()
        };
        let x = &inputs[0];
        match self {
            Self::Elementwise(op, out_dtype, lengths, _) => {
                // A scalar's type may be wider than the compute type, which is the output's except in a copy.
                let dtype = if *op == Elementwise::Copy {
                    x.dtype
                } else {
                    *out_dtype
                };
                let operands: Vec<_> = inputs
                    .iter()
                    .map(|input| broadcast_values(input, lengths))
                    .collect();
                let get_operand_values = |index: usize| {
                    [0, 1, 2].map(|operand| operands[operand % operands.len()][index])
                };
                (0..operands[0].len())
                    .map(|index| {
                        reference::compute_elementwise(
                            *op,
                            dtype,
                            *out_dtype,
                            get_operand_values(index),
                        )
                    })
                    .collect()
            }
            Self::Reduce(op, axes, _) => {
                let (mut accumulators, line_indices) =
                    create_line_accumulators(*op, x, axes.as_deref());
                for (line, value) in line_indices
                    .into_iter()
                    .zip(broadcast_values(x, &x.broadcast_lengths))
                {
                    accumulators[line].accumulate(value);
                }
                accumulators
                    .iter()
                    .map(Accumulator::compute_result)
                    .collect()
            }
            Self::Scan(op, axis, options) => {
                let (mut accumulators, line_indices) =
                    create_line_accumulators(op.reduction(), x, Some(&[*axis]));
                let (values, count) = (
                    broadcast_values(x, &x.broadcast_lengths),
                    line_indices.len(),
                );
                let mut results = vec![ExpectedValue::exact(Number::Int(0)); count];
                for index in (0..count).map(|index| {
                    if options.reverse {
                        count - 1 - index
                    } else {
                        index
                    }
                }) {
                    let accumulator = &mut accumulators[line_indices[index]];
                    let exclusive_result = accumulator.compute_result();
                    accumulator.accumulate(values[index]);
                    results[index] = if options.inclusive {
                        accumulator.compute_result()
                    } else {
                        exclusive_result
                    };
                }
                results
            }
        }
    }
}

/// The length of each dimension, or `None` for those in `axes`.
fn get_unreduced_lengths(lengths: &[i64], axes: Option<&[i64]>) -> Vec<Option<i64>> {
    let rank = lengths.len() as i64;
    let is_unreduced =
        |dim| axes.is_some_and(|axes| !axes.contains(&dim) && !axes.contains(&(dim - rank)));
    (0..)
        .zip(lengths)
        .map(|(dim, &length)| is_unreduced(dim).then_some(length))
        .collect()
}

/// An accumulator for each line of `x` along `axes`, and the line index of each element.
fn create_line_accumulators(
    op: Reduction,
    x: &HostTensor,
    axes: Option<&[i64]>,
) -> (Vec<Accumulator>, Vec<usize>) {
    let lengths: Vec<_> = get_unreduced_lengths(&x.broadcast_lengths, axes)
        .iter()
        .map(|length| length.unwrap_or(1))
        .collect();
    let accumulators = (0..lengths.iter().product::<i64>()).map(|_| Accumulator::new(op, x.dtype));
    (
        accumulators.collect(),
        get_broadcast_indices(&lengths, &x.broadcast_lengths),
    )
}

impl OpCall {
    /// A call whose `out` is row-major, with a margin of 64 elements.
    pub fn new(op: Op, inputs: Vec<HostTensor>) -> Result<Self> {
        let out = DynDescriptor::packed(&op.infer_output(&inputs[0]).1)?.with_offset(64)?;
        Ok(Self {
            op,
            inputs,
            out: Some(out),
        })
    }

    /// Runs the call twice. Returns a message if the output differs from `expected` or between the runs,
    /// or if a byte outside `out` was written.
    pub fn check_against_expected(
        &self,
        stream: &Stream,
        expected: &[ExpectedValue],
    ) -> Result<Option<String>> {
        let (dtype, lengths) = self.op.infer_output(&self.inputs[0]);
        let poisoned_out = self.out.map(|layout| HostTensor {
            dtype,
            layout,
            broadcast_lengths: lengths,
            values: Vec::new(),
        });
        let [first, second] = [false, true].map(|align_to_end| {
            let tensors = self
                .inputs
                .iter()
                .chain(&poisoned_out)
                .map(|tensor| GuardedTensor::new(stream, tensor, align_to_end));
            let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
            let (out, inputs) = tensors.split_last_mut().expect("there is an input");
            self.run(inputs, &mut out.view_mut()?)?;
            out.read_and_find_out_of_bounds_write()
        });
        let ((first, out_of_bounds_write), (second, second_out_of_bounds_write)) =
            (first?, second?);
        let out_of_bounds_write = out_of_bounds_write
            .or(second_out_of_bounds_write)
            .map(|index| format!("byte {index}, outside `out`, was written"));
        let nondeterminism =
            (first != second).then(|| "a second call returned different bits".into());
        let failure = find_first_mismatch(dtype, &first, expected)
            .or(out_of_bounds_write)
            .or(nondeterminism);
        Ok(failure.map(|failure| format!("{failure}\n{self}")))
    }

    /// Calls [`check_against_expected`](Self::check_against_expected) with the reference's output.
    pub fn check_against_reference(&self, stream: &Stream) -> Result<Option<String>> {
        self.check_against_expected(stream, &self.op.compute_expected(&self.inputs))
    }

    /// `tensors` omits the last input if the call overwrites it.
    fn run(&self, tensors: &[GuardedTensor<'_>], out: &mut ViewMut<'_>) -> Result<()> {
        let views = tensors
            .iter()
            .map(GuardedTensor::view)
            .collect::<Result<Vec<_>>>()?;
        match (&self.op, views.first()) {
            (Op::Elementwise(op, _, _, is_scalar), _) => {
                let operands =
                    self.inputs
                        .iter()
                        .enumerate()
                        .map(|(index, tensor)| match views.get(index) {
                            None => Operand::Out,
                            Some(_) if is_scalar[index] => {
                                Operand::Scalar(match tensor.values[0] {
                                    Number::Int(value) => Scalar::Int(value),
                                    Number::Float(value) => Scalar::Float(value),
                                })
                            }
                            Some(view) => Operand::View(*view),
                        });
                op.run_into(&operands.collect::<Vec<_>>(), out)
            }
            (Op::Reduce(op, axes, keepdims), _) => {
                op.run_into(views[0], axes.as_deref(), *keepdims, out)
            }
            (Op::Scan(op, axis, options), Some(x)) => op.run_into(*x, *axis, *options, out),
            (Op::Scan(op, axis, options), None) => op.run_in_place(out, *axis, *options),
        }
    }
}

impl fmt::Display for OpCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |layout: &DynDescriptor| {
            format!(
                "{:?}, strides {:?}, offset {}",
                layout.lengths(),
                layout.strides(),
                layout.offset()
            )
        };
        writeln!(f, "{:?}", self.op)?;
        for HostTensor {
            dtype,
            layout,
            broadcast_lengths: lengths,
            ..
        } in &self.inputs
        {
            writeln!(f, "{dtype} {}, as {lengths:?}", describe(layout))?;
        }
        write!(
            f,
            "out: {}",
            self.out.as_ref().map_or("the last input".into(), describe)
        )
    }
}
