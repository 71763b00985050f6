//! Validation and dispatch of reductions and scans.

use super::dispatch::{Plan, dispatch_plan};
use super::operand::{check_supported_dtype, get_dtype_limit};
use super::plan::{ReducePlan, ScanPlan};
use super::{Elementwise, Operand, Outline, Reduction, Scalar, Scan, axes};
use crate::descriptor::MAX_RANK;
use crate::tensor::overlap;
use crate::{DType, Error, Result, Tensor, View, ViewMut};

/// The variant and direction of a scan.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ScanOptions {
    /// Whether result `i` includes element `i` (the default). If false, the first result is the identity.
    pub inclusive: bool,
    /// Whether to scan from the end of the axis to its start.
    pub reverse: bool,
}

impl Default for ScanOptions {
    fn default() -> Self {
        Self {
            inclusive: true,
            reverse: false,
        }
    }
}

impl Reduction {
    /// The type and shape of the result. `axes` may be negative, and `None` reduces all. With `keepdims`
    /// the reduced axes remain, with length 1.
    pub fn outline(self, x: View<'_>, axes: Option<&[i64]>, keepdims: bool) -> Result<Outline> {
        check_supported_dtype(self.name(), "x", x.dtype(), |dtype| {
            self.supports_dtype(dtype)
        })?;
        if let Some(axes) = axes.filter(|axes| self.returns_index() && axes.len() != 1) {
            return Err(Error::Argument {
                name: "axis",
                value: format!("{axes:?}"),
                expected: format!("{} takes one axis, or none for all", self.name()),
            });
        }
        let requires_nonempty_axis = self.returns_index() || matches!(self, Self::Max | Self::Min);
        let (mut lengths, mut rank) = ([1; MAX_RANK], 0);
        for (&length, is_reduced) in x.lengths().iter().zip(axes::make_axis_mask(&x, axes)?) {
            if !is_reduced {
                lengths[rank] = length;
            } else if length == 0 && requires_nonempty_axis {
                return Err(
                    x.make_shape_error("x", format!("an empty axis has no {}", self.name()))
                );
            }
            rank += usize::from(keepdims || !is_reduced);
        }
        Outline::new(self.result_type(x.dtype()), &lengths[..rank])
    }

    /// Returns the result as a new row-major tensor on the stream of `x`.
    pub fn run(self, x: View<'_>, axes: Option<&[i64]>, keepdims: bool) -> Result<Tensor> {
        let mut out = self.outline(x, axes, keepdims)?.allocate(x.stream())?;
        self.run_into(x, axes, keepdims, &mut out.view_mut()?)?;
        Ok(out)
    }

    /// Writes the result to `out`, which has the type and shape of the [`outline`](Self::outline).
    pub fn run_into(
        self,
        x: View<'_>,
        axes: Option<&[i64]>,
        keepdims: bool,
        out: &mut ViewMut<'_>,
    ) -> Result<()> {
        self.outline(x, axes, keepdims)?
            .check_output(&out.view(), x.stream())?;
        if x.descriptor().is_empty() {
            return self.fill_with_identity(out);
        }
        let (is_reduced, mut out) = (axes::make_axis_mask(&x, axes)?, out.view());
        for dim in (0..x.lengths().len()).filter(|&dim| is_reduced[dim] && !keepdims) {
            out = out.map_within_elements(|layout| layout.insert(dim))?;
        }
        overlap::check_same_or_disjoint("x", &x, &out)?;
        let plan = ReducePlan::new(self, &x, is_reduced, &out)?;
        // SAFETY: `out` is borrowed exclusively, and its stream and overlap with `x` were checked.
        unsafe { dispatch_plan(x.stream(), Plan::Reduce(&plan)) }
    }

    fn fill_with_identity(self, out: &mut ViewMut<'_>) -> Result<()> {
        let identity = self.get_identity(out.view().dtype());
        Elementwise::Copy.run_into(&[Operand::Scalar(identity)], out)
    }

    /// The result of reducing zero elements, for a result of type `dtype`.
    pub(super) fn get_identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Max | Self::LogSumExp => get_dtype_limit(dtype, false),
            Self::Min => get_dtype_limit(dtype, true),
            Self::Mean => Scalar::Float(f64::NAN),
            _ => Scalar::Bool(matches!(self, Self::Prod | Self::All)),
        }
    }
}

impl Scan {
    /// The type and shape of the result. `axis` may be negative.
    pub fn outline(self, x: View<'_>, axis: i64) -> Result<Outline> {
        check_supported_dtype(self.name(), "x", x.dtype(), |dtype| {
            self.reduction().supports_dtype(dtype)
        })?;
        axes::normalize_axis(&x, axis)?;
        Outline::new(self.reduction().result_type(x.dtype()), x.lengths())
    }

    /// Returns the result as a new row-major tensor on the stream of `x`.
    pub fn run(self, x: View<'_>, axis: i64, options: ScanOptions) -> Result<Tensor> {
        let mut out = self.outline(x, axis)?.allocate(x.stream())?;
        self.run_into(x, axis, options, &mut out.view_mut()?)?;
        Ok(out)
    }

    /// Writes the result to `out`, which has the type and shape of the [`outline`](Self::outline).
    pub fn run_into(
        self,
        x: View<'_>,
        axis: i64,
        options: ScanOptions,
        out: &mut ViewMut<'_>,
    ) -> Result<()> {
        self.run_scan(Some(x), axis, options, out)
    }

    /// Overwrites `x` with the result, which must have the type of `x`.
    pub fn run_in_place(self, x: &mut ViewMut<'_>, axis: i64, options: ScanOptions) -> Result<()> {
        self.run_scan(None, axis, options, x)
    }

    fn run_scan(
        self,
        input: Option<View<'_>>,
        axis: i64,
        options: ScanOptions,
        out: &mut ViewMut<'_>,
    ) -> Result<()> {
        let out_view = out.view();
        let x = input.unwrap_or(out_view);
        self.outline(x, axis)?.check_output(&out_view, x.stream())?;
        if x.descriptor().is_empty() {
            return Ok(());
        }
        overlap::check_same_or_disjoint("x", &x, &out_view)?;
        let dim = axes::normalize_axis(&x, axis)?;
        match (x.lengths()[dim], options.inclusive) {
            (1, true) => {
                Elementwise::Copy.run_into(&[input.map_or(Operand::Out, Operand::View)], out)
            }
            (1, false) => self.reduction().fill_with_identity(out),
            _ => {
                let plan = ScanPlan::new(self, &x, dim, options, &out_view)?;
                // SAFETY: `out` is borrowed exclusively, and its stream and overlap with `x` were checked.
                unsafe { dispatch_plan(x.stream(), Plan::Scan(&plan)) }
            }
        }
    }
}
