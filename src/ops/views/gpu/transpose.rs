//! Transposing copies through an LDS tile.

use super::offset_calculator::{Dim, OffsetCalculator, make_divisor};
use super::{
    BLOCK_THREADS, DTypeClass, check_block_count, get_element_bytes, launch_kernel,
    make_kernel_operand,
};
use crate::abi::{self, hiptile_transpose_args, hiptile_transpose_side};
use crate::device::Grid;
use crate::ops::views::plan::TensorRef;
use crate::{Result, Stream};

/// `tensors` is `[x, out]`, and `inner_dims` holds the smallest-stride dimension of each. In every `Dim`,
/// `strides[0]` is that of `out` and `strides[1]` that of `x`.
///
/// # Safety
/// `tensors` must be views on `stream`, and `out` must be writable.
pub(super) unsafe fn launch_transpose(
    stream: &Stream,
    tensors: [&TensorRef; 2],
    inner_dims: [Dim; 2],
    batch_dims: &[Dim],
) -> Result<()> {
    let compute_units = u64::from(stream.device().compute_unit_count());
    let (element_bytes, fragment_length) = (
        get_element_bytes(tensors[0]) as u64,
        DTypeClass::from_dtype(tensors[0].dtype)
            .fragment_length
            .min(8),
    );
    let get_stride = |operand_index: usize, dim: &Dim| dim.strides[1 - operand_index];
    let element_count: u64 = inner_dims
        .iter()
        .chain(batch_dims)
        .map(|dim| dim.length)
        .product();
    // A small copy uses smaller tiles, so that every compute unit gets work.
    let max_tile_elements = u64::from(abi::HIPTILE_TRANSPOSE_BYTES) / element_bytes;
    let tile_elements = (element_count / (4 * compute_units))
        .next_power_of_two()
        .clamp(BLOCK_THREADS * fragment_length, max_tile_elements);

    let short_dim_index = usize::from(inner_dims[1].length < inner_dims[0].length);
    let (short_dim, long_dim) = (inner_dims[short_dim_index], inner_dims[1 - short_dim_index]);
    let square_tile_size = 1 << (tile_elements.ilog2() / 2);
    let is_tile_contiguous = short_dim.length < square_tile_size
        && get_stride(short_dim_index, &long_dim)
            == short_dim.length as i64 * get_stride(short_dim_index, &short_dim);
    let mut tile_shape = [0; 2];
    tile_shape[short_dim_index] = if is_tile_contiguous {
        short_dim.length
    } else {
        short_dim
            .length
            .next_multiple_of(fragment_length)
            .min(square_tile_size)
    };
    // A flat tile has long contiguous rows even at half the size, and smaller tiles increase occupancy.
    tile_shape[1 - short_dim_index] = ((tile_elements >> u32::from(is_tile_contiguous))
        / tile_shape[short_dim_index]
        / fragment_length
        * fragment_length)
        .min(long_dim.length.next_multiple_of(fragment_length));
    if tile_shape[1 - short_dim_index] > 64 {
        tile_shape[1 - short_dim_index] &= !31;
    }

    let mut calculator = OffsetCalculator::new();
    // Tiles that share memory sectors of `out` get consecutive workgroup indices.
    calculator.extend(&[1, 0].map(|operand_index| {
        let (dim, columns) = (&inner_dims[operand_index], tile_shape[operand_index] as i64);
        let mut strides = [
            get_stride(0, dim).wrapping_mul(columns),
            get_stride(1, dim).wrapping_mul(columns),
            0,
            0,
        ];
        strides[2 + operand_index] = columns;
        Dim {
            length: dim.length.div_ceil(tile_shape[operand_index]),
            strides,
        }
    }));
    for dim in batch_dims {
        calculator.extend(&[Dim {
            length: dim.length,
            strides: [get_stride(0, dim), get_stride(1, dim), 0, 0],
        }]);
    }

    let [x, out] = [0, 1].map(|operand_index| hiptile_transpose_side {
        tensor: make_kernel_operand(
            tensors[operand_index],
            [
                0,
                get_stride(operand_index, &inner_dims[operand_index]),
                get_stride(operand_index, &inner_dims[1 - operand_index]),
            ],
        ),
        length: inner_dims[operand_index].length,
        line: make_divisor(tile_shape[operand_index]),
        is_flat: (is_tile_contiguous && operand_index == short_dim_index).into(),
    });
    let mut args = hiptile_transpose_args {
        x,
        out,
        swizzle_shift: tile_shape[1].ilog2().max(3),
        elements: (tile_shape[0] * tile_shape[1]) as u32,
        walk: calculator.args,
    };
    let make_args = |first_block| {
        args.walk.first_block = first_block;
        args
    };
    let grid = Grid::new(
        check_block_count(calculator.item_count)?,
        BLOCK_THREADS as u32,
    );
    // SAFETY: the arguments have the kernel's parameter type, and address only `tensors`.
    unsafe {
        launch_kernel(
            stream,
            &format!("transpose{element_bytes}"),
            grid,
            make_args,
        )
    }
}
