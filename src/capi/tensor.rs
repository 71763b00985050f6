//! Imports `hiptile_device`, `hiptile_tensor` and `hiptile_scale`.

use std::ffi::c_void;

use super::bindings::*;
use super::{import_slice, invalid_argument, require_non_null};
use crate::descriptor::MAX_RANK;
use crate::{Backend, DType, Device, Error, Result, Scale, Stream, View, ViewMut};

pub fn import_backend(code: hiptile_backend) -> Result<Backend> {
    match code as u32 {
        HIPTILE_CPU => Ok(Backend::Cpu),
        HIPTILE_ROCM => Ok(Backend::Rocm),
        HIPTILE_CUDA => Ok(Backend::Cuda),
        _ => Err(invalid_argument(
            "backend",
            code,
            "it must be HIPTILE_CPU, HIPTILE_ROCM or HIPTILE_CUDA",
        )),
    }
}

impl hiptile_device {
    pub(super) fn to_device(self) -> Result<Device> {
        let index = self
            .index
            .try_into()
            .map_err(|_| invalid_argument("device.index", self.index, "it must be at least 0"))?;
        import_backend(self.backend)?.device(index)
    }

    /// # Safety
    /// `handle` must be a stream of this device, or null.
    pub(super) unsafe fn import_stream(self, handle: *mut c_void) -> Result<Stream> {
        // SAFETY: `handle` is valid for this call, and each later call passes its own stream.
        Ok(unsafe { Stream::from_raw(self.to_device()?, handle) })
    }
}

/// # Safety
/// `tensor` must be null, or satisfy the precondition of `hiptile_tensor::view`.
pub(super) unsafe fn import_optional_tensor<'a>(
    name: &'static str,
    tensor: *const hiptile_tensor,
    stream: &'a Stream,
) -> Result<Option<View<'a>>> {
    // SAFETY: `tensor` is null or points to a valid tensor.
    unsafe {
        tensor
            .as_ref()
            .map(|tensor| tensor.view(name, stream))
            .transpose()
    }
}

impl hiptile_scale {
    /// # Safety
    /// `value` and `tensor` must each be null or valid for reads.
    pub(super) unsafe fn import<'a>(
        &self,
        name: &'static str,
        stream: &'a Stream,
    ) -> Result<Option<Scale<'a>>> {
        // SAFETY: `value` and `tensor` are each null or valid for reads.
        match unsafe {
            (
                self.value.as_ref(),
                import_optional_tensor(name, self.tensor, stream)?,
            )
        } {
            (Some(_), Some(_)) => Err(invalid_argument(
                name,
                "both a value and a tensor",
                "at most one of them may be set",
            )),
            (value, tensor) => Ok(value
                .copied()
                .map(Scale::Value)
                .or(tensor.map(Scale::Tensor))),
        }
    }
}

/// The signature of `View::from_origin` and `ViewMut::from_origin`.
type ViewConstructor<'a, V> =
    unsafe fn(&'a Stream, u64, DType, &[i64], Option<&[i64]>) -> Result<V>;

impl hiptile_tensor {
    /// Returns a view on the host, or on `stream` for a GPU tensor.
    ///
    /// # Safety
    /// `lengths` and `strides` must be null or have `rank` entries, and the elements that they address
    /// must be valid for `'a`.
    pub(super) unsafe fn view<'a>(
        &self,
        name: &'static str,
        stream: &'a Stream,
    ) -> Result<View<'a>> {
        // SAFETY: `import` has the same precondition.
        unsafe { self.import(name, stream, View::from_origin) }
    }

    /// # Safety
    /// As `view`. The caller must check that it is disjoint from the other tensors before writing to it.
    pub(super) unsafe fn view_mut<'a>(
        &self,
        name: &'static str,
        stream: &'a Stream,
    ) -> Result<ViewMut<'a>> {
        // SAFETY: `import` has the same precondition.
        unsafe { self.import(name, stream, ViewMut::from_origin) }
    }

    unsafe fn import<'a, V>(
        &self,
        name: &'static str,
        stream: &'a Stream,
        create_view: ViewConstructor<'a, V>,
    ) -> Result<V> {
        let (actual, expected) = (self.device.to_device()?, stream.device());
        if !actual.is_cpu() && actual != expected {
            return Err(Error::WrongDevice {
                name,
                found: actual,
                expected,
            });
        }
        let stream = if actual.is_cpu() {
            Stream::cpu()
        } else {
            stream
        };
        let dtype = match self.dtype as u32 {
            HIPTILE_BF16 => DType::BF16,
            HIPTILE_F16 => DType::F16,
            HIPTILE_F32 => DType::F32,
            HIPTILE_I32 => DType::I32,
            HIPTILE_I64 => DType::I64,
            HIPTILE_U8 => DType::U8,
            HIPTILE_I8 => DType::I8,
            HIPTILE_I16 => DType::I16,
            HIPTILE_U32 => DType::U32,
            HIPTILE_F64 => DType::F64,
            HIPTILE_BOOL => DType::Bool,
            HIPTILE_E4M3FN => DType::F8E4M3Fn,
            HIPTILE_E4M3FNUZ => DType::F8E4M3Fnuz,
            HIPTILE_E5M2 => DType::F8E5M2,
            _ => {
                return Err(invalid_argument(
                    name,
                    format!("of dtype {}", self.dtype),
                    "no hiptile_dtype has that value",
                ));
            }
        };
        if !(0..=MAX_RANK as i32).contains(&self.rank) {
            return Err(invalid_argument(
                name,
                format!("of rank {}", self.rank),
                format!("ranks are from 0 to {MAX_RANK}"),
            ));
        }
        let to_slice = |pointer: *const i64| match self.rank as u32 {
            0 => Some(&[][..]),
            // SAFETY: a non-null `lengths` or `strides` has `rank` entries.
            rank => unsafe { import_slice(pointer, rank) },
        };
        let origin = self.data.expose_provenance() as u64;
        require_non_null("lengths", to_slice(self.lengths))
            // SAFETY: the elements that `data`, `lengths` and `strides` address are valid for `'a`.
            .and_then(|lengths| unsafe {
                create_view(stream, origin, dtype, lengths, to_slice(self.strides))
            })
            .map_err(|cause| Error::Tensor {
                name,
                cause: cause.into(),
            })
    }
}
