//! Element types.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::{Error, Result};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte, zero for false.
    Bool,
    /// 8-bit unsigned integer.
    U8,
    /// 8-bit signed integer.
    I8,
    /// 16-bit signed integer.
    I16,
    /// 32-bit signed integer.
    I32,
    /// 32-bit unsigned integer.
    U32,
    /// 64-bit signed integer.
    I64,
    /// 8-bit float with 4 exponent bits and no infinity.
    F8E4M3Fn,
    /// gfx942's 8-bit float with 4 exponent bits, no infinity and no negative zero.
    F8E4M3Fnuz,
    /// 8-bit float with 5 exponent bits.
    F8E5M2,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

impl DType {
    /// Every element type.
    pub const ALL: &[Self] = &[
        Self::Bool,
        Self::U8,
        Self::I8,
        Self::I16,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::F8E4M3Fn,
        Self::F8E4M3Fnuz,
        Self::F8E5M2,
        Self::F16,
        Self::BF16,
        Self::F32,
        Self::F64,
    ];

    /// The size of one element in bytes.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3Fn | Self::F8E4M3Fnuz | Self::F8E5M2 => {
                1
            }
            Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether the type is one of the 8-bit floats.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3Fn | Self::F8E4M3Fnuz | Self::F8E5M2)
    }

    /// The short name, as in `bf16`.
    pub const fn name(self) -> &'static str {
        self.get_short_and_torch_names().0
    }

    const fn get_short_and_torch_names(self) -> (&'static str, &'static str) {
        match self {
            Self::Bool => ("bool", "bool"),
            Self::U8 => ("u8", "uint8"),
            Self::I8 => ("i8", "int8"),
            Self::I16 => ("i16", "int16"),
            Self::I32 => ("i32", "int32"),
            Self::U32 => ("u32", "uint32"),
            Self::I64 => ("i64", "int64"),
            Self::F8E4M3Fn => ("e4m3fn", "float8_e4m3fn"),
            Self::F8E4M3Fnuz => ("e4m3fnuz", "float8_e4m3fnuz"),
            Self::F8E5M2 => ("e5m2", "float8_e5m2"),
            Self::F16 => ("f16", "float16"),
            Self::BF16 => ("bf16", "bfloat16"),
            Self::F32 => ("f32", "float32"),
            Self::F64 => ("f64", "float64"),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Parses a short name (`bf16`) or a PyTorch name (`bfloat16`), ignoring case.
    fn from_str(text: &str) -> Result<Self> {
        let matches_text = |dtype: &&Self| {
            let (short_name, torch_name) = dtype.get_short_and_torch_names();
            text.eq_ignore_ascii_case(short_name) || text.eq_ignore_ascii_case(torch_name)
        };
        Self::ALL.iter().find(matches_text).copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            Error::Argument {
                name: "dtype",
                value: format!("{text:?}"),
                expected: format!("it must be one of {}", names.join(", ")),
            }
        })
    }
}

/// A Rust type that tensors can hold.
pub trait Element: bytemuck::Pod + num_traits::NumCast + Send + Sync + sealed::Sealed {
    /// The corresponding run-time type.
    const DTYPE: DType;
}

mod sealed {
    /// Sealed because views rely on `size_of::<T>() == T::DTYPE.bytes()` for memory safety.
    pub trait Sealed {}
}

macro_rules! impl_element {
    ($($rust:ty => $dtype:ident),*) => {$(
        static_assertions::const_assert_eq!(size_of::<$rust>(), DType::$dtype.bytes());
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

impl_element!(u8 => U8, i8 => I8, i16 => I16, i32 => I32, u32 => U32, i64 => I64, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
