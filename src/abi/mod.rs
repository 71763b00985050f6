//! The C structs of `include/hiptile/abi.h`, for the arguments of a kernel that uses the tile library.
//!
//! Each is created with `From`: from a [`View`](crate::View), a descriptor, a chain or a magic divisor.

// `tests/bindings.rs` generates this file, which is committed so that users need no libclang. It also has
// the argument structs of the kernels in `hip/`, which are private.
#[allow(dead_code, non_camel_case_types, missing_docs, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod bindings;
mod layouts;

pub(crate) use bindings::*;
pub use bindings::{
    hiptile_chain, hiptile_divisor, hiptile_divisor64, hiptile_memory, hiptile_step,
    hiptile_strided,
};

use crate::descriptor::{MagicDivisor, MagicDivisor64};

impl From<MagicDivisor> for hiptile_divisor {
    fn from(magic: MagicDivisor) -> Self {
        Self {
            divisor: magic.divisor(),
            multiplier: magic.multiplier(),
            shift: magic.shift(),
        }
    }
}

impl From<MagicDivisor64> for hiptile_divisor64 {
    fn from(magic: MagicDivisor64) -> Self {
        Self {
            divisor: magic.divisor(),
            multiplier: magic.multiplier(),
            shift: magic.shift().into(),
        }
    }
}

impl crate::DType {
    /// The kernels' code for this type. `None` unless it is f32, a 16-bit float or fp8.
    pub(crate) const fn to_abi_format(self) -> Option<hiptile_format> {
        Some(match self {
            Self::F32 => HIPTILE_FORMAT_F32,
            Self::BF16 => HIPTILE_FORMAT_BF16,
            Self::F16 => HIPTILE_FORMAT_F16,
            Self::F8E4M3Fn => HIPTILE_FORMAT_E4M3FN,
            Self::F8E4M3Fnuz => HIPTILE_FORMAT_E4M3FNUZ,
            Self::F8E5M2 => HIPTILE_FORMAT_E5M2,
            _ => return None,
        })
    }
}

impl hiptile_strided4 {
    /// The address of the element with the leading coordinates `index`, which must be in bounds.
    #[inline]
    pub(crate) fn compute_address<const N: usize>(&self, index: [u32; N]) -> u64 {
        let offset = index
            .iter()
            .zip(self.strides)
            .map(|(&coordinate, stride)| i64::from(coordinate) * stride)
            .sum();
        self.origin.wrapping_add_signed(offset)
    }
}

impl hiptile_prefill_factors {
    /// Reads the element for `page` and `head` as f32.
    ///
    /// # Safety
    /// `address` must point to a host tensor for which `page` and `head` are in bounds.
    #[inline]
    pub(crate) unsafe fn read(&self, page: u32, head: u32) -> f32 {
        let offset = i64::from(page) * self.page_stride + i64::from(head) * self.head_stride;
        let pointer = std::ptr::with_exposed_provenance::<u8>(
            self.address.wrapping_add_signed(offset) as usize,
        );
        // SAFETY: the caller guarantees that the element is in bounds, and its type is `self.format`.
        unsafe {
            match self.format {
                HIPTILE_FORMAT_F32 => pointer.cast::<f32>().read(),
                HIPTILE_FORMAT_BF16 => pointer.cast::<half::bf16>().read().into(),
                _ => pointer.cast::<half::f16>().read().into(),
            }
        }
    }

    /// As [`read`](Self::read), but returns `default` if `address` is null.
    ///
    /// # Safety
    /// As `read`, unless `address` is null.
    #[inline]
    pub(crate) unsafe fn read_or(&self, page: u32, head: u32, default: f32) -> f32 {
        if self.address == 0 {
            return default;
        }
        // SAFETY: `address` is not null, so the caller guarantees that `page` and `head` are in bounds.
        unsafe { self.read(page, head) }
    }
}
