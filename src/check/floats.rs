//! Reads and writes bf16, f16, f32 and fp8 tensors through f32 values.

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use super::fp8;
use crate::descriptor::DynDescriptor;
use crate::device::Buffer;
use crate::{DType, Result, View};

/// Rounds each value to the nearest that is representable in `dtype`.
pub(super) fn round_to_dtype(dtype: DType, values: &mut [f32]) {
    match dtype {
        DType::BF16 => Vec::<bf16>::from_f32_slice(values).convert_to_f32_slice(values),
        DType::F16 => Vec::<f16>::from_f32_slice(values).convert_to_f32_slice(values),
        DType::F32 => {}
        _ => {
            let decoded: [_; 256] = std::array::from_fn(|code| fp8::decode(dtype, code as u8));
            let codes = fp8::encode(dtype, values);
            values
                .iter_mut()
                .zip(codes)
                .for_each(|(value, code)| *value = decoded[usize::from(code)]);
        }
    }
}

/// The elements of a bf16, f16 or f32 view, in row-major order.
pub fn read_floats(view: View<'_>) -> Result<Vec<f32>> {
    match view.dtype() {
        DType::BF16 => Ok(view.to_vec::<bf16>()?.to_f32_vec()),
        DType::F16 => Ok(view.to_vec::<f16>()?.to_f32_vec()),
        _ => view.to_vec(),
    }
}

/// Writes `values` in row-major order to the tensor at `layout` in `buffer`.
pub(super) fn write_floats(
    buffer: &mut Buffer,
    dtype: DType,
    layout: DynDescriptor,
    values: &[f32],
) -> Result<()> {
    let mut view = buffer.view_mut(if dtype.is_fp8() { DType::U8 } else { dtype }, layout)?;
    match dtype {
        DType::BF16 => view.copy_from_slice(&Vec::<bf16>::from_f32_slice(values)),
        DType::F16 => view.copy_from_slice(&Vec::<f16>::from_f32_slice(values)),
        DType::F32 => view.copy_from_slice(values),
        _ => view.copy_from_slice(&fp8::encode(dtype, values)),
    }
}
