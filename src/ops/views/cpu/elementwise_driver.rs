//! Splits elementwise operations into blocks and distributes them over threads.

use std::array::from_fn;

use super::block::{Block, MIN_ROW_LENGTH, copy_and_convert, copy_block};
use super::compute_type::get_compute_dtype;
use super::convert::is_convertible;
use super::elementwise_kernel::{BROADCAST_BYTES, apply_op};
use super::parallel::{
    L1_BLOCK_ELEMENTS, MAX_BLOCK_ELEMENTS, ThreadBuffers, prepare_output_pages, run_in_parallel,
};
use crate::cpu::simd::with_f32x8_ops;
use crate::cpu::threads::interrupt;
use crate::descriptor::DynDescriptor;
use crate::ops::views::Elementwise;
use crate::ops::views::plan::{ElementwisePlan, PlannedInput, TensorRef};
use crate::{DType, Result};

/// The side length of a square tile that is read along one dimension and written along another.
const TRANSPOSE_TILE_SIZE: usize = MAX_BLOCK_ELEMENTS.isqrt();

/// The size of each operand's block when no operand is staged in a buffer.
const DIRECT_BLOCK_BYTES: usize = 1 << 15;
/// The size of a block in a copy without conversion.
const COPY_BLOCK_BYTES: usize = 1 << 18;

/// Returns `layout` without `dim`, and that dimension's length and stride: 1 and 0 if `dim` is `None`.
pub fn remove_dim(
    layout: &DynDescriptor,
    dim: Option<usize>,
) -> Result<(DynDescriptor, usize, i64)> {
    Ok(match dim {
        Some(dim) => (
            layout.select(dim, 0)?,
            layout.lengths()[dim] as usize,
            layout.strides()[dim],
        ),
        None => (*layout, 1, 0),
    })
}

/// [`remove_dim`] for the innermost dimension.
pub fn remove_last_dim(layout: &DynDescriptor) -> Result<(DynDescriptor, usize, i64)> {
    remove_dim(layout, layout.rank().checked_sub(1))
}

/// # Safety
/// The views in `plan` must be in host memory. `out` must be writable, and equal to or disjoint from each input.
pub unsafe fn run_elementwise(plan: &ElementwisePlan) -> Result<()> {
    let arity = plan.op.operand_names().len();
    let [a, b, c] = from_fn(|operand_index| match &plan.inputs[operand_index] {
        PlannedInput::Tensor(tensor) => tensor.clone(),
        PlannedInput::Scalar(bits, dtype) => {
            let origin = std::ptr::from_ref(bits).expose_provenance() as u64;
            TensorRef {
                origin,
                span: origin..origin + 8,
                dtype: *dtype,
            }
        }
    });
    let tensors = &[&plan.out, &a, &b, &c][..=arity];
    let in_place = tensors[1..]
        .iter()
        .any(|input| input.origin == plan.out.origin);

    // Split each layout into a batch of 2-D planes.
    let (mut batch_layouts, mut strides, mut plane_shape) = (plan.layouts, [[0; 2]; 4], [1; 2]);
    for (batch_layout, strides) in batch_layouts
        .iter_mut()
        .zip(&mut strides)
        .take(tensors.len())
    {
        (*batch_layout, plane_shape[1], strides[1]) = remove_last_dim(batch_layout)?;
        (*batch_layout, plane_shape[0], strides[0]) = remove_dim(
            batch_layout,
            plan.transposed_dim.or(batch_layout.rank().checked_sub(1)),
        )?;
    }
    // If no operand is staged repeatedly, larger blocks only reduce the per-block overhead.
    let is_direct = |(tensor, strides): (&&TensorRef, &[i64; 2])| {
        strides[1] == 0
            || strides[1] == 1 && (tensor.dtype == plan.dtype || plan.op == Elementwise::Copy)
    };
    let (max_block_elements, max_block_width) = match plan.transposed_dim {
        Some(_) => (
            MAX_BLOCK_ELEMENTS,
            TRANSPOSE_TILE_SIZE.max(L1_BLOCK_ELEMENTS / plane_shape[0]),
        ),
        None if !in_place && tensors.iter().zip(&strides).all(is_direct) => {
            let is_plain_copy = plan.op == Elementwise::Copy && plan.out.dtype == plan.dtype;
            let bytes = if is_plain_copy {
                COPY_BLOCK_BYTES
            } else {
                DIRECT_BLOCK_BYTES
            };
            let max_block_elements = bytes / plan.out.dtype.bytes().max(plan.dtype.bytes());
            let max_block_elements = if is_plain_copy {
                max_block_elements
            } else {
                max_block_elements.min(MAX_BLOCK_ELEMENTS)
            };
            (max_block_elements, max_block_elements)
        }
        None => (L1_BLOCK_ELEMENTS, L1_BLOCK_ELEMENTS),
    };
    let width = plane_shape[1].div_ceil(plane_shape[1].div_ceil(max_block_width));
    let tile_shape = [
        plane_shape[0].min(
            if width < 8 {
                L1_BLOCK_ELEMENTS
            } else {
                max_block_elements
            } / width,
        ),
        width,
    ];
    let [row_tile_count, column_tile_count] =
        [0, 1].map(|dim| plane_shape[dim].div_ceil(tile_shape[dim]));

    let element_count = plan.layouts[0].elements() as usize;
    prepare_output_pages(&plan.out, element_count);
    run_in_parallel(
        batch_layouts[0].elements() as usize * row_tile_count * column_tile_count,
        element_count,
        &|tiles, buffers| {
            let mut staging_cache = [None; 3];
            for index in tiles {
                interrupt::poll(index)?;
                let tile_origin = [
                    index / column_tile_count % row_tile_count * tile_shape[0],
                    index % column_tile_count * tile_shape[1],
                ];
                let shape =
                    [0, 1].map(|dim| tile_shape[dim].min(plane_shape[dim] - tile_origin[dim]));
                let mut blocks = [Block::from_tensor(&plan.out, 0, shape, [0; 2]); 4];
                for (operand_index, tensor) in tensors.iter().enumerate() {
                    let plane_offset = tile_origin[0] as i64 * strides[operand_index][0]
                        + tile_origin[1] as i64 * strides[operand_index][1];
                    let offset = batch_layouts[operand_index]
                        .offset_at((index / column_tile_count / row_tile_count) as i64)?
                        + plane_offset;
                    blocks[operand_index] =
                        Block::from_tensor(tensor, offset, shape, strides[operand_index]);
                }
                // SAFETY: the blocks lie in the views of `plan`, and no other job writes this block of `out`.
                unsafe { process_block(plan, blocks, in_place, buffers, &mut staging_cache) };
            }
            Ok(())
        },
    )
}

/// `staging_cache` records the source and the staged block of each input buffer, so that a scalar or a broadcast
/// input is staged only once.
///
/// # Safety
/// `blocks` holds a writable block of `out`, then readable blocks of the inputs. `out` must be disjoint from
/// the inputs unless `in_place`.
unsafe fn process_block(
    plan: &ElementwisePlan,
    blocks: [Block; 4],
    in_place: bool,
    buffers: &mut ThreadBuffers,
    staging_cache: &mut [Option<[Block; 2]>; 3],
) {
    let ([out, mut inputs @ ..], [result, scratch, buffers @ ..]) = (blocks, buffers);
    let (op, shape) = (plan.op, out.shape);
    let is_plain_copy = op == Elementwise::Copy && out.dtype == plan.dtype;
    let f32_scalars = plan.inputs.each_ref().map(|input| match *input {
        PlannedInput::Scalar(bits, DType::F32) => Some(f32::from_bits(bits as u32)),
        _ => None,
    });
    let storage_dtype = match out.dtype {
        _ if is_plain_copy => out.dtype,
        // Only the loops with several operands accept an f32 scalar with 16-bit floats.
        DType::F16 | DType::BF16 if op.operand_names().len() == 1 && f32_scalars[0].is_some() => {
            DType::F32
        }
        DType::F16 | DType::BF16 if matches!(op, Elementwise::Copy | Elementwise::Where) => {
            DType::F32
        }
        DType::F16 | DType::BF16 => out.dtype,
        _ => get_compute_dtype(plan.dtype),
    };
    let mut make_staging_block = || Block::from_buffer(result, storage_dtype, shape);
    // SAFETY: the caller guarantees that `blocks` are valid. With `in_place`, inputs are read before `out` is written.
    unsafe {
        // A square tile is staged in a buffer, since the rows of both tensors may map to the same cache sets.
        if is_plain_copy
            && !in_place
            && (plan.transposed_dim.is_none() || shape[0].min(shape[1]) < MIN_ROW_LENGTH)
        {
            return copy_block(inputs[0], out);
        } else if op == Elementwise::Copy {
            if !is_plain_copy
                && !in_place
                && out.is_packed()
                && is_convertible(plan.dtype, out.dtype)
            {
                return copy_and_convert(inputs[0], out, scratch);
            }
            let staged = make_staging_block();
            copy_and_convert(inputs[0], staged, scratch);
            return copy_and_convert(staged, out, scratch);
        }
        let must_be_packed = shape[1] < MIN_ROW_LENGTH;
        let input_buffers = buffers.iter_mut().zip(staging_cache);
        for (input, (buffer, staging_cache)) in inputs
            .iter_mut()
            .zip(input_buffers)
            .take(op.operand_names().len())
        {
            *input = match *staging_cache {
                Some([source, copy]) if source == *input => copy,
                _ if must_be_packed || input.strides[1] != 0 => staging_cache.insert([
                    *input,
                    input.load(storage_dtype, must_be_packed, buffer, scratch),
                ])[1],
                _ => {
                    let is_scalar = input.strides[0] == 0;
                    let shape = [
                        if is_scalar { 1 } else { shape[0] },
                        shape[1].min(BROADCAST_BYTES / storage_dtype.bytes()),
                    ];
                    let mut broadcast_block =
                        Block { shape, ..*input }.load(storage_dtype, true, buffer, scratch);
                    broadcast_block.strides = [
                        if is_scalar {
                            0
                        } else {
                            broadcast_block.strides[0]
                        },
                        0,
                    ];
                    staging_cache.insert([*input, broadcast_block])[1]
                }
            };
        }
        let is_direct = !in_place && out.is_directly_usable(storage_dtype, must_be_packed);
        let staged = make_staging_block();
        let mut target = if is_direct { out } else { staged };
        if must_be_packed {
            (inputs, target) = (inputs.map(Block::flatten), target.flatten());
        }
        with_f32x8_ops!(simd => apply_op(simd, op, &inputs, &f32_scalars, &target));
        if !is_direct {
            copy_and_convert(staged, out, scratch);
        }
    }
}
