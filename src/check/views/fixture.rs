//! Benchmark fixtures for view operations: periodic inputs of any size, and a check of sampled outputs.

use fastrand::Rng;

use super::number::Number::{self, Float, Int};
use super::number::{ExpectedValue, encode_values};
use super::reference::{self, Accumulator};
use crate::check::parallel::parallel_map;
use crate::descriptor::DynDescriptor;
use crate::device::Buffer;
use crate::views::{Elementwise, Operand, Reduction, Scan, ScanOptions, is_float};
use crate::{DType, Result, Stream, Tensor, View};

/// The period of the inputs in elements. It is prime, so that rows differ.
const PATTERN_LENGTH: usize = 262_139;
const MAX_SAMPLE_COUNT: i64 = 64;
/// Verification stops when its samples have read this many input elements.
const MAX_CHECKED_ELEMENT_COUNT: i64 = 1 << 22;

/// An elementwise operation, a reduction or a scan, with its options.
#[derive(Debug, Clone)]
pub enum ViewOp {
    /// An elementwise operation and its output type.
    Elementwise(Elementwise, DType),
    /// A reduction and its axes. `None` reduces all axes.
    Reduce(Reduction, Option<Vec<i64>>),
    /// A scan, its axis and its options.
    Scan(Scan, i64, ScanOptions),
}

/// An operation on views of one buffer. The condition of `where` has a separate buffer.
#[derive(Debug, Clone)]
pub struct ViewCase {
    /// The operation.
    pub op: ViewOp,
    /// The type of the value operands.
    pub dtype: DType,
    /// The layout of each operand.
    pub inputs: Vec<DynDescriptor>,
}

/// A [`ViewCase`] on a device, with a row-major output.
#[derive(Debug)]
pub struct ViewFixture {
    case: ViewCase,
    values: PeriodicBuffer,
    condition: Option<PeriodicBuffer>,
    out: Tensor,
}

/// A buffer filled with repetitions of `pattern`.
#[derive(Debug)]
struct PeriodicBuffer {
    dtype: DType,
    pattern: Vec<Number>,
    buffer: Buffer,
}

impl PeriodicBuffer {
    fn new(stream: &Stream, dtype: DType, op: &ViewOp, views: &[DynDescriptor]) -> Result<Self> {
        let mut rng = Rng::with_seed(1);
        let pattern: Vec<_> = (0..PATTERN_LENGTH)
            .map(|_| sample_value(&mut rng, dtype, op))
            .collect();
        let get_end_offset =
            |view: &DynDescriptor| view.lowest_offset() + view.element_space_size();
        let buffer_layout =
            DynDescriptor::packed(&[views.iter().map(get_end_offset).fold(0, i64::max)])?;
        let bytes = buffer_layout.byte_span(dtype.bytes())? as usize;
        let (mut buffer, pattern_bytes) =
            (Buffer::new(stream, bytes)?, encode_values(dtype, &pattern));
        let mut filled_bytes = pattern_bytes.len().min(bytes);
        buffer.write(0, &pattern_bytes[..filled_bytes])?;
        while filled_bytes < bytes {
            buffer.copy_within(0..filled_bytes.min(bytes - filled_bytes), filled_bytes)?;
            filled_bytes *= 2;
        }
        Ok(Self {
            dtype,
            pattern,
            buffer,
        })
    }

    fn get_value(&self, offset: i64) -> Number {
        self.pattern[offset as usize % PATTERN_LENGTH]
    }
}

/// A value that is exact in `dtype`, and on which `op` neither overflows nor short-circuits.
fn sample_value(rng: &mut Rng, dtype: DType, op: &ViewOp) -> Number {
    use Elementwise::{Div, Log, Sqrt};

    let value = match op {
        ViewOp::Reduce(Reduction::Prod, _) | ViewOp::Scan(Scan::Prod, ..) => {
            [-1.0, 1.0][rng.usize(..2)]
        }
        ViewOp::Reduce(Reduction::Any, _) => f64::from(rng.u16(..) == 0),
        ViewOp::Reduce(Reduction::All, _) => f64::from(rng.u16(..) != 0),
        ViewOp::Elementwise(Div | Log | Sqrt, _) => f64::from(rng.u8(1..)) / 32.0,
        _ if is_float(dtype) => f64::from(rng.i8(..)) / 32.0,
        _ if dtype == DType::Bool => f64::from(rng.bool()),
        _ => f64::from(rng.i8(..)),
    };
    Float(value).round_to(dtype)
}

impl ViewFixture {
    /// Allocates the output, and fills the inputs.
    pub fn new(stream: &Stream, case: &ViewCase) -> Result<Self> {
        let has_condition = matches!(case.op, ViewOp::Elementwise(Elementwise::Where, _));
        let (condition, values) = case.inputs.split_at(has_condition.into());
        let create_buffer = |dtype, views| PeriodicBuffer::new(stream, dtype, &case.op, views);
        let mut fixture = Self {
            case: case.clone(),
            values: create_buffer(case.dtype, values)?,
            condition: (has_condition.then(|| create_buffer(DType::Bool, condition)))
                .transpose()?,
            out: Tensor::empty(stream, case.dtype, &[0])?,
        };
        let views = make_input_views(case, &fixture.values, &fixture.condition)?;
        let (dtype, output_spec) = match &case.op {
            ViewOp::Elementwise(op, dtype) => (Some(*dtype), op.outline(&make_operands(&views))?),
            ViewOp::Reduce(op, axes) => (None, op.outline(views[0], axes.as_deref(), true)?),
            ViewOp::Scan(op, axis, _) => (None, op.outline(views[0], *axis)?),
        };
        fixture.out = Tensor::empty(
            stream,
            dtype.unwrap_or(output_spec.dtype),
            output_spec.lengths(),
        )?;
        Ok(fixture)
    }

    /// Enqueues the operation.
    pub fn run(&mut self) -> Result<()> {
        let views = make_input_views(&self.case, &self.values, &self.condition)?;
        let out = &mut self.out.view_mut()?;
        match &self.case.op {
            ViewOp::Elementwise(op, _) => op.run_into(&make_operands(&views), out),
            ViewOp::Reduce(op, axes) => op.run_into(views[0], axes.as_deref(), true, out),
            ViewOp::Scan(op, axis, options) => op.run_into(views[0], *axis, *options, out),
        }
    }

    /// Fills the output with 77, so that `verify` detects a run that does not write it.
    pub fn poison_output(&mut self) -> Result<()> {
        let poison = Tensor::from_slice(self.out.view().stream(), &[77_i32], &[])?;
        Elementwise::Copy.run_into(&[poison.view().into()], &mut self.out.view_mut()?)
    }

    /// The size in bytes of the output and the inputs. A broadcast element counts once.
    pub fn count_bytes(&self) -> Result<f64> {
        let count_view_bytes = |view: &View| {
            let dims = view.lengths().iter().zip(view.descriptor().strides());
            let distinct = dims.filter(|(_, stride)| **stride != 0).map(|dim| dim.0);
            distinct.product::<i64>() as f64 * view.dtype().bytes() as f64
        };
        let views = make_input_views(&self.case, &self.values, &self.condition)?;
        Ok(views
            .iter()
            .chain([&self.out.view()])
            .map(count_view_bytes)
            .sum())
    }

    /// Compares sampled outputs with the reference. Returns the maximum of
    /// `|actual - expected| / max(|expected|, 1)`, and a message if an output is outside its tolerance.
    pub fn verify(&self) -> Result<(f64, Option<String>)> {
        let (out, mut rng) = (self.out.view(), Rng::with_seed(1));
        let last_index = out.lengths().iter().map(|length| length - 1);
        let mut index: Vec<_> = last_index.collect();
        let (mut error, mut checked_element_count) = (0.0_f64, 0);
        while checked_element_count < MAX_CHECKED_ELEMENT_COUNT && !out.descriptor().is_empty() {
            let element = out.map(|layout| {
                index.iter().try_fold(layout, |sublayout, &coordinate| {
                    sublayout.select(0, coordinate)
                })
            })?;
            let (dtype, (expected, term_count)) = (out.dtype(), self.compute_expected(&index)?);
            let actual = match is_float(dtype) {
                true => Float(crate::views::cast(element, DType::F64)?.to_vec()?[0]),
                false => Int(crate::views::cast(element, DType::I64)?.to_vec()?[0]),
            };
            let expected_value = expected.0.round_to(dtype).to_f64();
            error =
                error.max((actual.to_f64() - expected_value).abs() / expected_value.abs().max(1.0));
            if !expected.is_within_tolerance(dtype, actual) {
                let failure = format!(
                    "element {index:?} is {}, not {expected_value}",
                    actual.to_f64()
                );
                return Ok((error, Some(failure)));
            }
            checked_element_count += term_count.max(MAX_CHECKED_ELEMENT_COUNT / MAX_SAMPLE_COUNT);
            index = out
                .lengths()
                .iter()
                .map(|&length| rng.i64(0..length))
                .collect();
        }
        Ok((error, None))
    }

    /// The expected output at `index`, and the number of input elements that it depends on.
    fn compute_expected(&self, index: &[i64]) -> Result<(ExpectedValue, i64)> {
        let (case, out) = (&self.case, self.out.view());
        // Selects the elements that match `index` in every dimension other than those of the line.
        let select_line = |is_line_dim: &dyn Fn(usize) -> bool| {
            let mut other_dims = (0..index.len()).filter(|&dim| !is_line_dim(dim));
            other_dims.try_fold(case.inputs[0], |x, dim| {
                x.slice(dim, index[dim], index[dim] + 1)
            })
        };
        let (op, line) = match case.op {
            ViewOp::Elementwise(op, dtype) => {
                let mut values = [Int(0); 3];
                for (operand_index, input) in case.inputs.iter().enumerate() {
                    let offset = input.broadcast(out.lengths())?.offset_of(index)?;
                    values[operand_index] =
                        select_buffer(operand_index, &self.values, &self.condition)
                            .get_value(offset);
                }
                return Ok((
                    reference::compute_elementwise(op, case.dtype, dtype, values),
                    1,
                ));
            }
            ViewOp::Reduce(op, _) => (op, select_line(&|dim| out.lengths()[dim] == 1)?),
            ViewOp::Scan(op, axis, ScanOptions { inclusive, reverse }) => {
                let axis = axis.rem_euclid(index.len() as i64) as usize;
                let (start, end) = match reverse {
                    true => (index[axis] + i64::from(!inclusive), out.lengths()[axis]),
                    false => (0, index[axis] + i64::from(inclusive)),
                };
                (
                    op.reduction(),
                    select_line(&|dim| dim == axis)?.slice(axis, start, end)?,
                )
            }
        };
        Ok((self.reduce_line(op, line)?, line.elements()))
    }

    fn reduce_line(&self, op: Reduction, line: DynDescriptor) -> Result<ExpectedValue> {
        let reduce_chunk = |chunk: DynDescriptor| {
            let mut accumulator = Accumulator::new(op, self.case.dtype);
            chunk
                .offsets()
                .for_each(|offset| accumulator.accumulate(self.values.get_value(offset)));
            accumulator.compute_result()
        };
        if op != Reduction::Sum
            || !is_float(self.case.dtype)
            || line.elements() < MAX_CHECKED_ELEMENT_COUNT
        {
            return Ok(reduce_chunk(line));
        }
        // A long sum is computed in parallel chunks. Both the partial sums and their tolerances add.
        let (length, chunk_length) = (line.lengths()[0], line.lengths()[0] / 64 + 1);
        let chunk_count = (length + chunk_length - 1) / chunk_length;
        let partial_sums = parallel_map(chunk_count as usize, |chunk_index| {
            let start = chunk_index as i64 * chunk_length;
            Ok(reduce_chunk(line.slice(
                0,
                start,
                length.min(start + chunk_length),
            )?))
        })?;
        let sum = partial_sums
            .iter()
            .map(|ExpectedValue(sum, _)| sum.to_f64())
            .sum();
        let tolerance = partial_sums
            .iter()
            .map(|ExpectedValue(_, tolerance)| tolerance)
            .sum();
        Ok(ExpectedValue(Float(sum), tolerance))
    }
}

fn select_buffer<'a>(
    operand_index: usize,
    values: &'a PeriodicBuffer,
    condition: &'a Option<PeriodicBuffer>,
) -> &'a PeriodicBuffer {
    condition
        .as_ref()
        .filter(|_| operand_index == 0)
        .unwrap_or(values)
}

fn make_input_views<'a>(
    case: &ViewCase,
    values: &'a PeriodicBuffer,
    condition: &'a Option<PeriodicBuffer>,
) -> Result<Vec<View<'a>>> {
    let make_view = |(operand_index, layout): (usize, &DynDescriptor)| {
        let source = select_buffer(operand_index, values, condition);
        source.buffer.view(source.dtype, *layout)
    };
    case.inputs.iter().enumerate().map(make_view).collect()
}

fn make_operands<'a>(views: &[View<'a>]) -> Vec<Operand<'a>> {
    views.iter().map(|&view| view.into()).collect()
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case(ViewOp::Elementwise(Elementwise::Neg, DType::F32))]
    #[case(ViewOp::Reduce(Reduction::ArgMax, Some(vec![0])))]
    #[case(ViewOp::Scan(Scan::Sum, -1, ScanOptions { inclusive: false, reverse: true }))]
    fn verify_accepts_result_and_rejects_poison(#[case] op: ViewOp) {
        let inputs = vec![DynDescriptor::strided(&[9, 5], &[1, 10]).unwrap()];
        let dtype = DType::F32;
        let mut fixture = ViewFixture::new(Stream::cpu(), &ViewCase { op, dtype, inputs }).unwrap();
        fixture.run().unwrap();
        assert_eq!(fixture.verify().unwrap(), (0.0, None));
        fixture.poison_output().unwrap();
        assert!(fixture.verify().unwrap().1.unwrap().contains("is 77, not"));
    }
}
