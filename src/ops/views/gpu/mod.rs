//! Converts plans to launches of the kernels in `hip/views.hip`.
//!
//! A *fragment* is the few elements, evenly spaced along one dimension, that a thread loads or stores at once:
//! one vector if they are contiguous and aligned. An *item* is one index of an `OffsetCalculator`.

mod elementwise;
mod offset_calculator;
mod reduce;
mod reduce_config;
mod scan;
mod transpose;

pub(super) use elementwise::launch_elementwise;
pub(super) use reduce::launch_reduction;
pub(super) use scan::launch_scan;
#[cfg(feature = "check")]
pub use scan::with_guarded_scans;

use super::plan::TensorRef;
use crate::abi::{self, hiptile_views_operand};
use crate::device::{Grid, Module};
use crate::{DType, Error, Result, Stream};

const BLOCK_THREADS: u64 = abi::HIPTILE_VIEWS_THREADS as u64;
const VECTOR_BYTES: u64 = 16;
/// The size of a partial product of floats: an f64 mantissa and an i64 exponent.
const SCALED_PRODUCT_BYTES: u64 = 16;

/// A group of element types that share kernels.
#[derive(Clone, Copy)]
struct DTypeClass {
    name: &'static str,
    /// Elements per fragment.
    fragment_length: u64,
    /// The accumulator type of scans, and the type of a reduction's partial results.
    compute_dtype: DType,
}

impl DTypeClass {
    fn from_dtype(dtype: DType) -> Self {
        let (name, compute_dtype) = match dtype {
            DType::F16 | DType::BF16 => ("float2", DType::F32),
            DType::F32 => ("float4", DType::F32),
            DType::F64 => ("float8", DType::F64),
            DType::I16 => ("integer2", DType::I64),
            DType::I32 | DType::U32 => ("integer4", DType::I64),
            DType::I64 => ("integer8", DType::I64),
            _ => ("integer1", DType::I64),
        };
        Self {
            name,
            fragment_length: VECTOR_BYTES / dtype.bytes() as u64,
            compute_dtype,
        }
    }
}

/// Builds the kernel argument for `tensor`. The strides are in bytes: between columns, between the elements
/// of a fragment, and along the axis.
fn make_kernel_operand(
    tensor: &TensorRef,
    [column_stride, fragment_stride, axis_stride]: [i64; 3],
) -> hiptile_views_operand {
    hiptile_views_operand {
        origin: tensor.origin,
        begin: tensor.span.start,
        end: tensor.span.end,
        column_stride,
        run_stride: fragment_stride,
        axis_stride,
        type_: match tensor.dtype {
            DType::Bool => abi::HIPTILE_ELEMENT_BOOL,
            DType::U8 => abi::HIPTILE_ELEMENT_U8,
            DType::I8 => abi::HIPTILE_ELEMENT_I8,
            DType::I16 => abi::HIPTILE_ELEMENT_I16,
            DType::I32 => abi::HIPTILE_ELEMENT_I32,
            DType::U32 => abi::HIPTILE_ELEMENT_U32,
            DType::I64 => abi::HIPTILE_ELEMENT_I64,
            DType::F16 => abi::HIPTILE_ELEMENT_F16,
            DType::BF16 => abi::HIPTILE_ELEMENT_BF16,
            DType::F32 => abi::HIPTILE_ELEMENT_F32,
            DType::F64 => abi::HIPTILE_ELEMENT_F64,
            other => unreachable!("validation rejects dtype {other}"),
        },
        size_shift: tensor.dtype.bytes().ilog2(),
    }
}

fn get_element_bytes(tensor: &TensorRef) -> i64 {
    tensor.dtype.bytes() as i64
}

/// Fails unless `blocks` fits an i32, since kernels index workgroups in 32 bits.
fn check_block_count(block_count: u128) -> Result<u32> {
    Error::check_limit("the number of workgroups", block_count, i32::MAX as u128)?;
    Ok(block_count as u32)
}

/// Enqueues the kernel `hiptile_{name}`, in several launches if `grid` exceeds the block limit. `make_args` is
/// called with the index of each launch's first workgroup.
///
/// # Safety
/// As [`Stream::launch`].
unsafe fn launch_kernel<A: Copy>(
    stream: &Stream,
    name: &str,
    grid: Grid,
    mut make_args: impl FnMut(u32) -> A,
) -> Result<()> {
    static MODULE: Module = crate::include_module!("views");

    let kernel = MODULE.kernel(stream.device(), &format!("hiptile_{name}"))?;
    let max_block_count = Grid::max_block_count(grid.threads_per_block);
    (0..grid.block_count)
        .step_by(max_block_count as usize)
        .try_for_each(|first_block| {
            let launch_block_count = max_block_count.min(grid.block_count - first_block);
            let grid = Grid {
                block_count: launch_block_count,
                ..grid
            };
            // SAFETY: the caller guarantees that `make_args` returns valid arguments for this kernel.
            unsafe { stream.launch(kernel, grid, &make_args(first_block)) }
        })
}
