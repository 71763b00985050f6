//! Launch configuration of the elementwise kernels.

use super::offset_calculator::{ColumnTiling, Dim, OffsetCalculator, compute_align_mask};
use super::transpose::launch_transpose;
use super::{
    BLOCK_THREADS, DTypeClass, check_block_count, get_element_bytes, launch_kernel,
    make_kernel_operand,
};
use crate::abi::{self, hiptile_map_args};
use crate::device::Grid;
use crate::ops::views::Elementwise;
use crate::ops::views::plan::{ElementwisePlan, PlannedInput, TensorRef};
use crate::{DType, Result, Stream};

const TRANSPOSED_ITERATIONS: u64 = abi::HIPTILE_TRANSPOSED_TURNS as u64;

/// # Safety
/// The views in `plan` must belong to `stream`, and `out` must be writable.
pub(in crate::ops::views) unsafe fn launch_elementwise(
    stream: &Stream,
    plan: &ElementwisePlan,
) -> Result<()> {
    let inputs: [TensorRef; 3] = std::array::from_fn(|index| match &plan.inputs[index] {
        PlannedInput::Tensor(tensor) => tensor.clone(),
        // A scalar is encoded as an empty span, with its bits in `origin`.
        PlannedInput::Scalar(bits, dtype) => TensorRef {
            origin: *bits,
            span: 0..0,
            dtype: *dtype,
        },
    });
    let tensors = [&plan.out, &inputs[0], &inputs[1], &inputs[2]];
    let mut dims = Dim::from_layouts(&plan.layouts, tensors.map(get_element_bytes));
    let transposed_dim = plan
        .transposed_dim
        .map(|dim| dims.remove(dims.len() - 1 - dim));

    let class = DTypeClass::from_dtype(plan.dtype);
    let is_copy = plan.op == Elementwise::Copy && plan.dtype == plan.out.dtype;
    if let Some(transposed_dim) =
        transposed_dim.filter(|dim| is_copy && dim.length * dims[0].length >= 1024)
    {
        // SAFETY: the tensors and dimensions are those of `plan`.
        return unsafe {
            launch_transpose(
                stream,
                [&inputs[0], &plan.out],
                [transposed_dim, dims[0]],
                &dims[1..],
            )
        };
    }
    // Unlike the reduction kernels, these are instantiated separately for unsigned integers.
    let class_name = match plan.dtype {
        DType::Bool | DType::U8 => "unsigned1",
        DType::U32 => "unsigned4",
        _ => class.name,
    };
    let (name, fragment_length) = match plan.op {
        _ if is_copy => (format!("copy{}", plan.dtype.bytes()), class.fragment_length),
        Elementwise::Copy => (
            format!("cast_{class_name}"),
            class.fragment_length.clamp(4, 8),
        ),
        _ => (format!("map_{class_name}"), class.fragment_length),
    };
    let lane_dim = transposed_dim
        .is_none()
        .then(|| Dim::remove_short_dim(&mut dims, fragment_length, 32))
        .flatten();
    let column_dim = if dims.is_empty() {
        Dim::UNIT
    } else {
        dims.remove(0)
    };
    let problem = ElementwiseProblem {
        plan,
        tensors,
        fragment_length,
        lane_dim,
        column_dim,
        transposed_dim,
        row_dims: dims,
    };
    let (mut args, thread_count) = problem.build_args(stream.device().compute_unit_count().into());
    // LDS holds the fragments of every input up to the last transposed one.
    let staged_fragment_count = u64::from(u32::BITS - args.transposes.leading_zeros())
        * TRANSPOSED_ITERATIONS
        * BLOCK_THREADS;
    let make_args = |first_block| {
        args.walk.first_block = first_block;
        args
    };
    let mut grid = Grid::new(
        check_block_count(thread_count.div_ceil(BLOCK_THREADS.into()))?,
        BLOCK_THREADS as u32,
    );
    grid.shared_bytes =
        (staged_fragment_count * fragment_length) as u32 * plan.dtype.bytes() as u32;
    // SAFETY: the arguments have the kernel's parameter type, and address only the views in `plan`.
    unsafe { launch_kernel(stream, &name, grid, make_args) }
}

/// A `ElementwisePlan` with byte strides. In `tensors` and in each `Dim`, index 0 is `out` and 1 to 3 are the inputs.
struct ElementwiseProblem<'a> {
    plan: &'a ElementwisePlan,
    tensors: [&'a TensorRef; 4],
    /// Elements per fragment.
    fragment_length: u64,
    /// A short innermost dimension that is distributed over adjacent lanes.
    lane_dim: Option<Dim>,
    /// The dimension along which fragments lie.
    column_dim: Dim,
    /// The smallest-stride dimension of a transposed input.
    transposed_dim: Option<Dim>,
    row_dims: Vec<Dim>,
}

/// Sets bit `index - 1` for each input `index` in 1..4 for which `predicate` is true.
fn make_input_mask(predicate: impl Fn(usize) -> bool) -> u32 {
    (1..4)
        .map(|index| u32::from(predicate(index)) << (index - 1))
        .sum()
}

impl ElementwiseProblem<'_> {
    fn iter_dims(&self) -> impl Iterator<Item = &Dim> {
        self.lane_dim
            .iter()
            .chain([&self.column_dim])
            .chain(&self.transposed_dim)
            .chain(&self.row_dims)
    }

    fn is_cast(&self) -> bool {
        self.plan.dtype != self.plan.out.dtype
    }

    /// Whether input `index` has no broadcast dimension, so that it is read from memory and not from the cache.
    fn has_no_broadcast_dims(&self, index: usize) -> bool {
        self.iter_dims().all(|dim| dim.strides[index] != 0)
    }

    /// Whether adjacent lanes read adjacent elements of input `index`, which makes prefetching worthwhile.
    fn is_contiguous(&self, index: usize) -> bool {
        let (element_bytes, stride) = (
            get_element_bytes(self.tensors[index]),
            self.column_dim.strides[index],
        );
        match self.lane_dim {
            Some(short_dim) => {
                (short_dim.strides[index], stride)
                    == (element_bytes, element_bytes * short_dim.length as i64)
            }
            None => stride == element_bytes,
        }
    }

    /// Whether `TRANSPOSED_ITERATIONS` elements of input `index` along `transposed_dim` form one aligned vector.
    fn has_transposed_vectors(&self, index: usize) -> bool {
        let tensor = self.tensors[index];
        let other_strides = self
            .row_dims
            .iter()
            .chain([&self.column_dim])
            .map(|dim| dim.strides[index]);
        let has_unit_stride = |dim: Dim| {
            dim.strides[index] == get_element_bytes(tensor)
                && dim.length.is_multiple_of(TRANSPOSED_ITERATIONS)
        };
        tensor.dtype == self.plan.dtype
            && self.transposed_dim.is_some_and(has_unit_stride)
            && compute_align_mask(tensor, other_strides, TRANSPOSED_ITERATIONS) == 0
    }

    /// Chooses how fragments tile the columns, with `iteration_count` 1.
    fn choose_column_tiling(&self) -> ColumnTiling {
        let (column_dim, fragment_length, out) =
            (self.column_dim, self.fragment_length, &self.plan.out);
        let has_unit_stride = |index: usize| {
            [0, get_element_bytes(self.tensors[index])].contains(&column_dim.strides[index])
        };
        // In a cast to an 8-byte type, contiguous fragments would leave the lanes' stores uncoalesced.
        let is_contiguous = has_unit_stride(0)
            && (self.transposed_dim.is_some() || (1..4).all(has_unit_stride))
            && !(self.is_cast() && get_element_bytes(out) == 8);
        let row_strides = self
            .row_dims
            .iter()
            .chain(&self.transposed_dim)
            .map(|dim| dim.strides[0]);
        ColumnTiling {
            column_count: column_dim.length,
            fragment_length,
            is_contiguous,
            // Align stores to a vector in rows of 4 to 255 fragments, and to a cache line in longer rows.
            align_mask: match column_dim.length / fragment_length {
                _ if !is_contiguous => 0,
                0..4 => 0,
                4..256 => compute_align_mask(out, row_strides, fragment_length),
                _ => compute_align_mask(out, row_strides, 8 * fragment_length),
            },
            // A transposed input is read in blocks that use each of its cache lines fully.
            max_lanes: match (self.transposed_dim, self.lane_dim) {
                (Some(_), _) => 4,
                (_, Some(short_dim)) => (BLOCK_THREADS / short_dim.length).next_power_of_two(),
                _ => BLOCK_THREADS,
            },
            iteration_count: 1,
        }
    }

    /// Fragments per thread. More of them amortize the offset calculation once the device is full, but
    /// bandwidth-bound operations are faster with few.
    fn choose_iteration_count(&self, compute_units: u64) -> u64 {
        let ElementwisePlan { op, dtype, out, .. } = self.plan;
        let is_transcendental = op.operand_names().len() == 1 && !op.supports_dtype(DType::I32);
        let has_non_broadcast_input =
            self.lane_dim.is_none() && (1..4).any(|index| self.has_no_broadcast_dims(index));
        let max_iterations = match has_non_broadcast_input && !is_transcendental {
            true if out.dtype.bytes() > dtype.bytes() => 1,
            true => 2,
            false => 4,
        };
        let element_count: u64 = self.iter_dims().map(|dim| dim.length).product();
        (element_count / (self.fragment_length * compute_units * 4096)).clamp(1, max_iterations)
    }

    /// Returns the kernel's arguments and the total thread count.
    fn build_args(mut self, compute_units: u64) -> (hiptile_map_args, u128) {
        let (mut tiling, target_iterations, op) = (
            self.choose_column_tiling(),
            self.choose_iteration_count(compute_units),
            self.plan.op,
        );
        let prefetch_mask =
            make_input_mask(|index| self.has_no_broadcast_dims(index) && self.is_contiguous(index));
        let are_rows_aligned = tiling.align_mask == 0;
        // Iterating along `transposed_dim` would break a contiguous input into short segments.
        let can_stage_fragments =
            are_rows_aligned && prefetch_mask == 0 && (op != Elementwise::Copy || self.is_cast());
        let transpose_mask =
            make_input_mask(|index| can_stage_fragments && self.has_transposed_vectors(index));

        // A thread iterates along the columns, unless `row_iterations` gives a count and strides across rows.
        let column_iterations = (tiling.column_count
            / (self.fragment_length * tiling.max_lanes.min(8)))
        .clamp(1, target_iterations);
        let even_dim = self
            .row_dims
            .iter_mut()
            .rfind(|dim| dim.length.is_multiple_of(2));
        let row_iterations = match (&mut self.transposed_dim, even_dim) {
            (Some(dim), _) if transpose_mask != 0 => {
                let strides = dim.strides;
                dim.length /= TRANSPOSED_ITERATIONS;
                dim.strides =
                    strides.map(|stride| stride.wrapping_mul(TRANSPOSED_ITERATIONS as i64));
                Some((TRANSPOSED_ITERATIONS, strides))
            }
            // A thread processes two short rows, one from each half of `dim`.
            (_, Some(dim)) if are_rows_aligned && column_iterations < target_iterations.min(2) => {
                dim.length /= 2;
                Some((2, dim.strides.map(|stride| stride * dim.length as i64)))
            }
            _ => None,
        };
        tiling.iteration_count = row_iterations.map_or(column_iterations, |_| 1);

        let mut calculator = OffsetCalculator::new();
        calculator.extend(self.lane_dim.as_slice());
        let columns_per_iteration = calculator.push_columns(tiling, self.transposed_dim.as_slice());
        calculator.extend(&self.row_dims);
        let strides = self.column_dim.strides;
        let (iteration_count, iteration_strides) = row_iterations.unwrap_or((
            column_iterations,
            strides.map(|stride| stride.wrapping_mul(columns_per_iteration as i64)),
        ));
        let [out, inputs @ ..] = std::array::from_fn::<_, 4, _>(|index| {
            let [column_stride, fragment_stride] = calculator.get_column_strides(strides[index]);
            make_kernel_operand(
                self.tensors[index],
                [column_stride, fragment_stride, iteration_strides[index]],
            )
        });
        let args = hiptile_map_args {
            ops: 1 << op as u32,
            arity: op.operand_names().len() as u32,
            turns: iteration_count as u32,
            turn_columns: row_iterations.map_or(columns_per_iteration as u32, |_| 0),
            prefetches: prefetch_mask,
            transposes: transpose_mask,
            out,
            inputs,
            walk: calculator.args,
        };
        (args, calculator.item_count)
    }
}
