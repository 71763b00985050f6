//! Validation and dispatch of elementwise operations.

use super::dispatch::{Plan, dispatch_plan};
use super::op::{DTYPES, is_float};
use super::operand::check_supported_dtype;
use super::plan::{ElementwisePlan, ValidatedInput};
use super::{Elementwise, Operand, Outline, Scalar};
use crate::descriptor::MAX_RANK;
use crate::tensor::overlap;
use crate::{DType, Error, Result, Stream, Tensor, View, ViewMut};

/// Copies `x` to a new row-major tensor of type `dtype`.
pub fn cast(x: View<'_>, dtype: DType) -> Result<Tensor> {
    let mut out = Tensor::empty(x.stream(), dtype, x.lengths())?;
    Elementwise::Copy.run_into(&[x.into()], &mut out.view_mut()?)?;
    Ok(out)
}

impl Elementwise {
    /// The type and the broadcast shape of the result.
    pub fn outline(self, operands: &[Operand<'_>]) -> Result<Outline> {
        let dtype = self.infer_value_dtype(operands, None)?;
        let (mut lengths, mut rank) = ([1; MAX_RANK], 0);
        for (name, view) in self.iter_view_operands(operands, None) {
            let previous_lengths = lengths;
            for (broadcast_length, &length) in
                lengths.iter_mut().rev().zip(view.lengths().iter().rev())
            {
                if *broadcast_length == 1 {
                    *broadcast_length = length;
                } else if length != 1 && length != *broadcast_length {
                    let other_lengths = &previous_lengths[MAX_RANK - rank..];
                    return Err(view.make_shape_error(
                        name,
                        format!("it must broadcast with {other_lengths:?}"),
                    ));
                }
            }
            rank = rank.max(view.lengths().len());
        }
        Outline::new(dtype, &lengths[MAX_RANK - rank..])
    }

    /// Returns the result as a new row-major tensor on the operands' stream.
    pub fn run(self, operands: &[Operand<'_>]) -> Result<Tensor> {
        let first = self.iter_view_operands(operands, None).next();
        let stream = first.map_or(Stream::cpu(), |(_, view)| view.stream());
        let mut out = self.outline(operands)?.allocate(stream)?;
        self.run_into(operands, &mut out.view_mut()?)?;
        Ok(out)
    }

    /// Writes the result to `out`. The operands must broadcast to its shape and have its type, except that
    /// `Copy` converts to any type.
    pub fn run_into(self, operands: &[Operand<'_>], out: &mut ViewMut<'_>) -> Result<()> {
        let out = out.view();
        let dtype = self.infer_value_dtype(operands, Some(&out))?;
        if self == Self::Copy {
            check_supported_dtype(self.name(), "out", out.dtype(), |dtype| {
                DTYPES.contains(&dtype)
            })?;
        } else {
            out.check_dtype("out", dtype)?;
        }
        let mut inputs = [ValidatedInput::Scalar(0, dtype); 3];
        for (index, (operand, &name)) in operands.iter().zip(self.operand_names()).enumerate() {
            inputs[index] = match operand {
                Operand::Scalar(scalar) if index < self.get_first_value_index() => {
                    ValidatedInput::Scalar(scalar.to_element_bits(name, DType::Bool)?, DType::Bool)
                }
                Operand::Scalar(scalar) if !self.selects_operand() && scalar.needs_f32(dtype) => {
                    ValidatedInput::Scalar(scalar.to_element_bits(name, DType::F32)?, DType::F32)
                }
                Operand::Scalar(scalar) => {
                    ValidatedInput::Scalar(scalar.to_element_bits(name, dtype)?, dtype)
                }
                Operand::View(view) => ValidatedInput::View(broadcast_input(name, view, &out)?),
                Operand::Out => ValidatedInput::View(out),
            };
        }
        if out.descriptor().is_empty() {
            return Ok(());
        }
        let plan = ElementwisePlan::new(self, dtype, &inputs, &out)?;
        // SAFETY: `out` is borrowed exclusively, and `broadcast_input` checked each input's stream and overlap.
        unsafe { dispatch_plan(out.stream(), Plan::Elementwise(&plan)) }
    }

    /// Whether the result is one of the operands. Rounding is monotonic, so rounding a scalar before such
    /// an operation gives the same value as rounding the result.
    fn selects_operand(self) -> bool {
        use Elementwise::*;
        matches!(self, Copy | Where | Maximum | Minimum | Clip)
    }

    /// The index of the first operand after the condition of `Where`; 0 for other operations.
    fn get_first_value_index(self) -> usize {
        usize::from(self == Self::Where)
    }

    fn iter_view_operands<'a, 'b>(
        self,
        operands: &'a [Operand<'b>],
        out: Option<&'a View<'b>>,
    ) -> impl Iterator<Item = (&'static str, &'a View<'b>)> {
        let named = self.operand_names().iter().zip(operands);
        named.filter_map(move |(&name, operand)| match operand {
            Operand::View(view) => Some((name, view)),
            Operand::Scalar(_) => None,
            Operand::Out => Some((name, out?)),
        })
    }

    /// The common type of the value operands: that of the views, else of `out`, else of the widest scalar.
    fn infer_value_dtype<'a>(
        self,
        operands: &[Operand<'a>],
        out: Option<&View<'a>>,
    ) -> Result<DType> {
        let names = self.operand_names();
        let make_error = |value: String, expected| Error::Argument {
            name: "operands",
            value,
            expected,
        };
        if operands.len() != names.len() {
            let expected = format!("{} takes {}", self.name(), names.join(", "));
            return Err(make_error(format!("{} long", operands.len()), expected));
        }
        if out.is_none()
            && operands
                .iter()
                .any(|operand| matches!(operand, Operand::Out))
        {
            return Err(make_error(
                "in place".into(),
                "the call has no `out`".into(),
            ));
        }
        let mut first: Option<(&'static str, DType)> = None;
        for (name, view) in self.iter_view_operands(operands, out) {
            if names[..self.get_first_value_index()].contains(&name) {
                view.check_dtype(name, DType::Bool)?;
                continue;
            }
            let (first_name, dtype) = *first.get_or_insert((name, view.dtype()));
            if view.dtype() != dtype {
                let expected = format!("`{first_name}` is {dtype}, and they must have one type");
                return Err(view.make_dtype_error(name, expected));
            }
        }
        let (name, dtype) = first
            .or(out.map(|out| ("out", out.dtype())))
            .unwrap_or_else(|| {
                let scalars = operands[self.get_first_value_index()..]
                    .iter()
                    .map(|operand| match operand {
                        Operand::Scalar(scalar) => Scalar::dtype(*scalar),
                        _ => DType::Bool,
                    });
                let widest = scalars.max_by_key(|&dtype| (is_float(dtype), dtype.bytes()));
                (
                    names[self.get_first_value_index()],
                    widest.unwrap_or(DType::F64),
                )
            });
        check_supported_dtype(self.name(), name, dtype, |dtype| self.supports_dtype(dtype))?;
        Ok(dtype)
    }
}

/// Broadcasts `view` to the shape of `out`. Fails if it is on another stream or partially overlaps `out`.
fn broadcast_input<'a>(name: &'static str, view: &View<'a>, out: &View<'_>) -> Result<View<'a>> {
    view.check_stream(name, out.stream())?;
    let lengths = out.lengths();
    let broadcast = view
        .map_within_elements(|layout| layout.broadcast(lengths))
        .map_err(|_| {
            view.make_shape_error(
                name,
                format!("it must broadcast to `out`, which has shape {lengths:?}"),
            )
        })?;
    if !out.descriptor().is_empty() {
        overlap::check_same_or_disjoint(name, &broadcast, out)?;
    }
    Ok(broadcast)
}
