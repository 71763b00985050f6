//! Multi-pass reductions. Each pass reduces one dimension, or slices of it, to partial results.

use super::offset_calculator::Dim;
use super::reduce_config::{ReduceConfig, get_stride_sort_key};
use super::{
    BLOCK_THREADS, DTypeClass, SCALED_PRODUCT_BYTES, get_element_bytes, launch_kernel,
    make_kernel_operand,
};
use crate::abi::{HIPTILE_ELEMENT_SCALED_PRODUCT, hiptile_reduce_args};
use crate::device::{Grid, Workspace};
use crate::ops::views::plan::{ReducePlan, TensorRef};
use crate::ops::views::{Reduction, is_float};
use crate::{DType, Result, Stream};

/// The input of a pass. In each `Dim`, `strides` holds those of `x`, of `out`, and of argmax's flat index.
/// A reduced dimension has stride 0 in `out`.
struct ReduceProblem {
    op: Reduction,
    x: TensorRef,
    /// Whether `x` holds the partial results of an earlier pass. For a float product these are
    /// `ScaledProduct`s, and `x` describes their mantissas.
    is_partial: bool,
    /// The workspace offset of an array parallel to the partial results: argmax's indices, or the downscaled
    /// values of the float sums that overflowed.
    auxiliary_offset: Option<u64>,
    dims: Vec<Dim>,
}

/// One launch. In `args`, the addresses of partial results are offsets until the workspace is acquired.
struct ReducePass {
    class: DTypeClass,
    block_count: u32,
    args: hiptile_reduce_args,
}

/// # Safety
/// The views in `plan` must belong to `stream`, and `out` must be writable.
pub(in crate::ops::views) unsafe fn launch_reduction(
    stream: &Stream,
    plan: &ReducePlan,
) -> Result<()> {
    let mut dims = Dim::from_layouts(
        &plan.invariant_layouts,
        [get_element_bytes(&plan.x), get_element_bytes(&plan.out)],
    );
    let mut reduced_count = 1;
    for mut dim in Dim::from_layouts(&[plan.reduced_layout], [get_element_bytes(&plan.x)]) {
        dim.strides[2] = reduced_count;
        reduced_count *= dim.length as i64;
        dims.push(dim);
    }
    let op = if plan.op == Reduction::Mean {
        Reduction::Sum
    } else {
        plan.op
    };
    let mut problem = Some(ReduceProblem {
        op,
        x: plan.x.clone(),
        is_partial: false,
        auxiliary_offset: None,
        dims,
    });
    let (mut passes, mut workspace_bytes) = (Vec::new(), 0);
    while let Some(current) = problem {
        let (pass, remaining) = current.plan_next_pass(
            plan,
            stream.device().compute_unit_count().into(),
            &mut workspace_bytes,
        )?;
        passes.push(pass);
        problem = remaining;
    }

    let kernel_family = if op.returns_index() {
        "find"
    } else if op == Reduction::Prod && is_float(plan.x.dtype) {
        "product"
    } else {
        "reduce"
    };
    let launch_passes = |workspace_address: u64| {
        let last_index = passes.len() - 1;
        passes.iter().enumerate().try_for_each(|(index, pass)| {
            let mut args = pass.args;
            if index > 0 {
                for address in [
                    &mut args.x.origin,
                    &mut args.x.begin,
                    &mut args.x.end,
                    &mut args.x_auxiliary,
                ] {
                    *address += workspace_address;
                }
            }
            if index < last_index {
                args.out.origin += workspace_address;
                args.out_auxiliary += workspace_address;
            } else if plan.op == Reduction::Mean {
                args.count = reduced_count as f64;
            }
            let make_args = |first_block| {
                args.walk.first_block = first_block;
                args
            };
            let name = &format!("{kernel_family}_{}", pass.class.name);
            let mut grid = Grid::new(pass.block_count, BLOCK_THREADS as u32);
            grid.programmatic_dependent_launch = index > 0;
            // SAFETY: the arguments have the kernel's parameter type, and address only the views and the
            // workspace. The kernel waits for the previous pass before it reads that pass's results.
            unsafe { launch_kernel(stream, name, grid, make_args) }
        })
    };
    if workspace_bytes == 0 {
        return launch_passes(0);
    }
    let mut workspace = Workspace::acquire_scratch(stream, workspace_bytes as usize)?;
    let address = workspace.address();
    workspace.enqueue_use(|_| launch_passes(address))
}

fn is_reduced(dim: &Dim) -> bool {
    dim.strides[1] == 0
}

impl ReduceProblem {
    /// Returns the next pass and the remaining problem, if any. Adds its partial results to `workspace_bytes`.
    fn plan_next_pass(
        mut self,
        plan: &ReducePlan,
        compute_units: u64,
        workspace_bytes: &mut u64,
    ) -> Result<(ReducePass, Option<Self>)> {
        self.dims.sort_by_key(get_stride_sort_key);
        // Reduce the long dimension with the smallest stride: few partial results, and coalesced loads.
        let reduced_indices = (0..self.dims.len()).filter(|&index| is_reduced(&self.dims[index]));
        let axis = reduced_indices
            .rev()
            .max_by_key(|&index| self.dims[index].length.min(256));
        let axis = axis.map_or(Dim::UNIT, |index| self.dims.remove(index));
        let is_integer_mean = plan.op == Reduction::Mean && plan.out.dtype == DType::F64;
        let class = self.select_dtype_class(is_integer_mean);
        let make_config = |problem: &Self| {
            // Indices loaded from partial results do not ascend along the axis, so each thread takes one item.
            let can_iterate = !(problem.is_partial && problem.op.returns_index());
            ReduceConfig::new(
                &problem.x,
                axis,
                &problem.dims,
                class.fragment_length,
                can_iterate,
                compute_units,
            )
        };
        let partition = make_config(&self).partition;

        let (mut out, mut slice_stride, mut remaining) = (plan.out.clone(), 0, None);
        if partition.slice_count > 1 || self.dims.iter().any(is_reduced) {
            let dtype = if is_integer_mean || self.is_float_product() {
                DType::F64
            } else {
                class.compute_dtype
            };
            let next =
                self.reserve_partial_results(dtype, partition.slice_count, workspace_bytes)?;
            out = next.x.clone();
            let results_per_slice: u64 = self.dims.iter().map(|dim| dim.length).product();
            slice_stride = (results_per_slice * self.get_partial_bytes(dtype)) as i64;
            remaining = Some(next);
        }
        // Recomputed, since `reserve_partial_results` changes the strides of `out`.
        let ReduceConfig {
            calculator,
            column_dim: columns,
            is_vectorized: is_vector,
            ..
        } = make_config(&self);
        let (axis_args, block_count) = partition.make_axis_args(axis.length, &calculator)?;
        let [x_column_stride, x_fragment_stride] =
            calculator.get_column_strides(if partition.is_fragment_along_axis {
                axis.strides[0]
            } else {
                columns.strides[0]
            });
        let [out_column_stride, out_fragment_stride] =
            calculator.get_column_strides(columns.strides[1]);
        let step_length = if partition.is_fragment_along_axis {
            class.fragment_length
        } else {
            1
        };
        let iteration_step = partition.axis_threads * step_length;
        let mut args = hiptile_reduce_args {
            op: self.op as u32,
            is_vector: is_vector.into(),
            thread_step: if is_vector { step_length as u32 } else { 1 },
            turn_step: iteration_step as u32,
            turn_stride: axis.strides[0].wrapping_mul(iteration_step as i64),
            axis: axis_args,
            x: make_kernel_operand(
                &self.x,
                [x_column_stride, x_fragment_stride, axis.strides[0]],
            ),
            out: make_kernel_operand(&out, [out_column_stride, out_fragment_stride, slice_stride]),
            count: 0.0,
            axis_weight: axis.strides[2],
            column_weight: columns.strides[2],
            x_auxiliary: self.auxiliary_offset.unwrap_or(0),
            out_auxiliary: remaining
                .as_ref()
                .and_then(|remaining| remaining.auxiliary_offset)
                .unwrap_or(0),
            walk: calculator.args,
        };
        if self.is_float_product() && remaining.is_some() {
            args.out.type_ = HIPTILE_ELEMENT_SCALED_PRODUCT;
        }
        Ok((
            ReducePass {
                class,
                block_count,
                args,
            },
            remaining,
        ))
    }

    fn is_float_product(&self) -> bool {
        self.op == Reduction::Prod && is_float(self.x.dtype)
    }

    /// The size in bytes of a partial result of type `dtype`.
    fn get_partial_bytes(&self, dtype: DType) -> u64 {
        match self.is_float_product() {
            true => SCALED_PRODUCT_BYTES,
            false => dtype.bytes() as u64,
        }
    }

    fn select_dtype_class(&self, is_integer_mean: bool) -> DTypeClass {
        let class = DTypeClass::from_dtype(self.x.dtype);
        let compute_dtype = match self.x.dtype {
            DType::Bool | DType::U8 | DType::I8 | DType::I16 | DType::I32 | DType::U32 => {
                DType::I32
            }
            _ => class.compute_dtype,
        };
        match self.x.dtype {
            _ if self.op.returns_index() => DTypeClass {
                fragment_length: class.fragment_length.min(8),
                compute_dtype,
                ..class
            },
            _ if self.is_partial && self.is_float_product() => DTypeClass {
                name: "partials",
                fragment_length: 1,
                ..class
            },
            // Narrower integers cannot overflow within one pass.
            DType::I64 if is_integer_mean => DTypeClass::from_dtype(DType::F64),
            DType::Bool | DType::U8 | DType::I8 if self.op == Reduction::Prod => DTypeClass {
                name: "byte_product",
                fragment_length: 4,
                ..class
            },
            DType::Bool | DType::U8 | DType::I8 => DTypeClass {
                compute_dtype,
                ..class
            },
            _ => class,
        }
    }

    /// Redirects this pass's results to the workspace, packed with the slice index outermost, and returns the
    /// problem of reducing them.
    fn reserve_partial_results(
        &mut self,
        dtype: DType,
        slice_count: u64,
        workspace_bytes: &mut u64,
    ) -> Result<Self> {
        let element_bytes = self.get_partial_bytes(dtype);
        let partial_count = self
            .dims
            .iter()
            .map(|dim| u128::from(dim.length))
            .product::<u128>()
            * u128::from(slice_count);
        crate::Error::check_limit("the number of partial results", partial_count, 1 << 40)?;
        let mut reserve = |element_bytes: u64| {
            let start = *workspace_bytes;
            *workspace_bytes += (partial_count as u64 * element_bytes).next_multiple_of(256);
            start..start + partial_count as u64 * element_bytes
        };
        let span = reserve(element_bytes);
        let auxiliary_offset = match self.op {
            Reduction::ArgMax | Reduction::ArgMin => Some(reserve(8).start),
            Reduction::Sum if is_float(dtype) => Some(reserve(element_bytes).start),
            _ => None,
        };

        let (mut dims, mut stride) = (Vec::<Dim>::new(), element_bytes as i64);
        for dim in self.dims.iter_mut().chain([&mut Dim {
            length: slice_count,
            ..Dim::UNIT
        }]) {
            match dims.last_mut() {
                _ if dim.length == 1 => {}
                Some(last) if is_reduced(last) && is_reduced(dim) => last.length *= dim.length,
                _ => dims.push(Dim {
                    length: dim.length,
                    strides: [stride, dim.strides[1], 0, 0],
                }),
            }
            dim.strides[1] = stride;
            stride *= dim.length as i64;
        }
        Ok(Self {
            // Argmin stores its partial values with their order inverted, so later passes are argmax.
            op: if self.op.returns_index() {
                Reduction::ArgMax
            } else {
                self.op
            },
            x: TensorRef {
                origin: span.start,
                span,
                dtype,
            },
            is_partial: true,
            auxiliary_offset,
            dims,
        })
    }
}
