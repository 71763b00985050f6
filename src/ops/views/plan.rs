//! Reorders and coalesces the dimensions of validated views for every back end, like PyTorch's `TensorIterator`.
//!
//! A planned layout has offset 0, strides in elements, the innermost dimension last, and no dimension
//! of length 1, so a single element has rank 0. No plan is empty.

use std::cmp::Reverse;
use std::ops::Range;

use super::{Elementwise, Reduction, Scan, ScanOptions};
use crate::descriptor::{DynDescriptor, MAX_RANK};
use crate::{DType, Result, View};

/// The address and element type of a planned tensor.
#[derive(Debug, Clone)]
pub(crate) struct TensorRef {
    /// The address of index (0, 0, ...) of the planned layout.
    pub origin: u64,
    /// The address range of the elements. Every access must be inside it.
    pub span: Range<u64>,
    pub dtype: DType,
}

/// An operand of an elementwise operation.
#[derive(Debug, Clone)]
pub(crate) enum PlannedInput {
    Tensor(TensorRef),
    /// The bits of one element, in the low bytes, and its type: the operand type, or f32 in arithmetic on
    /// 16-bit floats.
    Scalar(u64, DType),
}

#[derive(Debug)]
pub(crate) struct ElementwisePlan {
    pub op: Elementwise,
    /// The type of the value operands. `out` has the same type, except in a copy.
    pub dtype: DType,
    pub out: TensorRef,
    /// Entries past the operation's arity are unused scalars.
    pub inputs: [PlannedInput; 3],
    /// The layout of `out` (strides positive and descending), then of each input. A scalar's strides are 0.
    pub layouts: [DynDescriptor; 4],
    /// An outer dimension along which some input has a smaller stride than along the innermost one. That input
    /// is read in 2-D tiles over the two dimensions.
    pub transposed_dim: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct ReducePlan {
    pub op: Reduction,
    pub x: TensorRef,
    pub out: TensorRef,
    /// The layouts of `x` and `out` over the non-reduced dimensions. `x` has no negative stride.
    pub invariant_layouts: [DynDescriptor; 2],
    /// The layout of `x` over the reduced dimensions, sorted like `invariant_layouts`. For argmax and argmin they keep
    /// their order and signs instead, and the result is a row-major index into this layout.
    pub reduced_layout: DynDescriptor,
}

#[derive(Debug)]
pub(crate) struct ScanPlan {
    pub op: Scan,
    pub x: TensorRef,
    pub out: TensorRef,
    /// The layouts of `x` and `out` without the scanned axis. `out` has positive strides.
    pub invariant_layouts: [DynDescriptor; 2],
    /// The length of the scanned axis, at least 2.
    pub length: i64,
    /// The strides of `x` and `out` in scan order. A reverse scan negates them and starts at the last element.
    pub axis_strides: [i64; 2],
    pub inclusive: bool,
}

impl TensorRef {
    /// `origin_shift` is the offset in elements from the origin of `view` to that of the planned layout.
    fn new(view: &View<'_>, origin_shift: i64) -> Self {
        let offset = view.descriptor().offset() + origin_shift;
        Self {
            origin: view.base() + offset as u64 * view.dtype().bytes() as u64,
            span: view.span(),
            dtype: view.dtype(),
        }
    }
}

/// Coalesces the dimensions for which `is_selected` is true, wherever all `layouts` allow it. The layouts have
/// equal lengths. With `sort`, dimensions are first flipped and ordered so that the first layout's strides are
/// positive and descending. Also returns each layout's origin shift in elements.
fn coalesce_dims<const N: usize>(
    layouts: [&DynDescriptor; N],
    is_selected: impl Fn(usize) -> bool,
    sort: bool,
) -> Result<([DynDescriptor; N], [i64; N])> {
    let (mut dims, mut rank, mut origin_shifts) = ([(1, [0; N]); MAX_RANK], 0, [0; N]);
    for (dim, &length) in layouts[0].lengths().iter().enumerate() {
        if length == 1 || !is_selected(dim) {
            continue;
        }
        let mut strides = layouts.map(|layout| layout.strides()[dim]);
        if sort && strides[0] < 0 {
            for (origin_shift, stride) in origin_shifts.iter_mut().zip(&mut strides) {
                *origin_shift += (length - 1) * *stride;
                *stride = -*stride;
            }
        }
        dims[rank] = (length, strides);
        rank += 1;
    }
    if sort {
        // Stride 0 sorts outermost, so that the inner loop reads distinct elements.
        dims[..rank].sort_by_key(|(_, strides)| Reverse((strides[0] as u64).wrapping_sub(1)));
    }
    let (lengths, mut reordered) = (dims.map(|dim| dim.0), [*layouts[0]; N]);
    for (index, layout) in reordered.iter_mut().enumerate() {
        *layout = DynDescriptor::strided(&lengths[..rank], &dims.map(|dim| dim.1[index])[..rank])?;
    }
    Ok((DynDescriptor::coalesce_together(reordered)?, origin_shifts))
}

/// A view broadcast to the shape of `out`, or a scalar's bits and type.
#[derive(Clone, Copy)]
pub(super) enum ValidatedInput<'a> {
    View(View<'a>),
    Scalar(u64, DType),
}

impl ElementwisePlan {
    pub(super) fn new(
        op: Elementwise,
        dtype: DType,
        inputs: &[ValidatedInput<'_>; 3],
        out: &View<'_>,
    ) -> Result<Self> {
        let scalar_layout = DynDescriptor::packed(&[])?.broadcast(out.lengths())?;
        let [a, b, c] = inputs.each_ref().map(|input| match input {
            ValidatedInput::View(view) => view.descriptor(),
            ValidatedInput::Scalar(..) => &scalar_layout,
        });
        let (layouts, origin_shifts) = coalesce_dims([out.descriptor(), a, b, c], |_| true, true)?;
        let transposed_dim = layouts[1..].iter().find_map(|layout| {
            let (last_stride, outer_strides) = layout.strides().split_last()?;
            let strides = outer_strides.iter().map(|stride| stride.abs()).zip(0..);
            let (min_stride, dim) = strides.filter(|&(stride, _)| stride != 0).min()?;
            (min_stride < last_stride.abs()).then_some(dim)
        });
        Ok(Self {
            op,
            dtype,
            out: TensorRef::new(out, origin_shifts[0]),
            inputs: std::array::from_fn(|index| match &inputs[index] {
                ValidatedInput::View(view) => {
                    PlannedInput::Tensor(TensorRef::new(view, origin_shifts[index + 1]))
                }
                ValidatedInput::Scalar(bits, dtype) => PlannedInput::Scalar(*bits, *dtype),
            }),
            layouts,
            transposed_dim,
        })
    }
}

impl ReducePlan {
    /// `out` has the rank of `x`, with length 1 in each dimension for which `is_reduced` is set.
    pub(super) fn new(
        op: Reduction,
        x: &View<'_>,
        is_reduced: [bool; MAX_RANK],
        out: &View<'_>,
    ) -> Result<Self> {
        let (invariant_layouts, origin_shifts) = coalesce_dims(
            [x.descriptor(), out.descriptor()],
            |dim| !is_reduced[dim],
            true,
        )?;
        let ([reduced_layout], [reduced_shift]) =
            coalesce_dims([x.descriptor()], |dim| is_reduced[dim], !op.returns_index())?;
        Ok(Self {
            op,
            x: TensorRef::new(x, origin_shifts[0] + reduced_shift),
            out: TensorRef::new(out, origin_shifts[1]),
            invariant_layouts,
            reduced_layout,
        })
    }

    /// Whether the smallest stride of `x` is in a reduced dimension.
    pub fn is_inner(&self) -> bool {
        has_smaller_stride(
            self.reduced_layout.strides().last(),
            &self.invariant_layouts[0],
        )
    }
}

impl ScanPlan {
    pub(super) fn new(
        op: Scan,
        x: &View<'_>,
        axis: usize,
        options: ScanOptions,
        out: &View<'_>,
    ) -> Result<Self> {
        let layouts = [out.descriptor(), x.descriptor()];
        let ([out_invariant_layout, x_invariant_layout], origin_shifts) =
            coalesce_dims(layouts, |dim| dim != axis, true)?;
        let length = x.lengths()[axis];
        let (first_index, sign) = if options.reverse {
            (length - 1, -1)
        } else {
            (0, 1)
        };
        let [out_stride, x_stride] = layouts.map(|layout| layout.strides()[axis]);
        Ok(Self {
            op,
            x: TensorRef::new(x, origin_shifts[1] + first_index * x_stride),
            out: TensorRef::new(out, origin_shifts[0] + first_index * out_stride),
            invariant_layouts: [x_invariant_layout, out_invariant_layout],
            length,
            axis_strides: [sign * x_stride, sign * out_stride],
            inclusive: options.inclusive,
        })
    }

    /// Whether the smallest stride of `out` is along the scanned axis.
    pub fn is_inner(&self) -> bool {
        has_smaller_stride(Some(&self.axis_strides[1]), &self.invariant_layouts[1])
    }
}

/// Whether `stride` exists and is at most the innermost stride of `other` in magnitude. 0 counts as the largest.
fn has_smaller_stride(stride: Option<&i64>, other: &DynDescriptor) -> bool {
    let sort_key = |stride: &i64| stride.unsigned_abs().wrapping_sub(1);
    match (stride, other.strides().last()) {
        (Some(stride), Some(other)) => sort_key(stride) <= sort_key(other),
        (stride, _) => stride.is_some(),
    }
}
