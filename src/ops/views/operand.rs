//! Operands, scalars and result shapes.

use std::ops::RangeInclusive;

use half::{bf16, f16};

use super::op::{DTYPES, is_float};
use crate::descriptor::DynDescriptor;
use crate::{DType, Error, Result, Stream, Tensor, View};

/// A number that is converted to the compute type of the tensor operands.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scalar {
    /// Valid with every type.
    Bool(bool),
    /// Valid with floats, and with integer types whose range contains it.
    Int(i64),
    /// Valid with floats. Rounded to f32 unless the operands are f64.
    Float(f64),
}

/// An input of an elementwise operation.
#[derive(Debug, Clone, Copy)]
pub enum Operand<'a> {
    /// A tensor, which broadcasts to the result's shape.
    View(View<'a>),
    /// The same number for every element.
    Scalar(Scalar),
    /// The contents of `out` before the call, for in-place operation.
    Out,
}

/// The type and shape of a result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Outline {
    /// The element type.
    pub dtype: DType,
    layout: DynDescriptor,
}

impl Outline {
    pub(super) fn new(dtype: DType, lengths: &[i64]) -> Result<Self> {
        let layout = DynDescriptor::packed(lengths)?;
        Ok(Self { dtype, layout })
    }

    /// The length of each dimension.
    pub fn lengths(&self) -> &[i64] {
        self.layout.lengths()
    }

    pub(super) fn allocate(&self, stream: &Stream) -> Result<Tensor> {
        Tensor::empty(stream, self.dtype, self.lengths())
    }

    /// Fails unless `out` has this type and shape and belongs to `stream`.
    pub(super) fn check_output(&self, out: &View<'_>, stream: &Stream) -> Result<()> {
        out.check_stream("out", stream)?;
        out.check_dtype("out", self.dtype)?;
        out.check_lengths("out", self.lengths())
    }
}

impl Scalar {
    /// The type of the scalar when no tensor operand determines one.
    pub(super) fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F64,
        }
    }

    /// Whether rounding to the 16-bit float `dtype` would change its value as an f32.
    pub(super) fn needs_f32(self, dtype: DType) -> bool {
        let value = match self {
            Self::Bool(_) => return false,
            Self::Int(value) => value as f32,
            Self::Float(value) => value as f32,
        };
        match dtype {
            DType::F16 => f16::from_f32(value).to_f32() != value,
            DType::BF16 => bf16::from_f32(value).to_f32() != value,
            _ => false,
        }
    }

    /// Converts the scalar to `dtype` and returns its bit pattern. `name` is the argument's, for errors.
    pub(super) fn to_element_bits(self, name: &'static str, dtype: DType) -> Result<u64> {
        let (integer, float) = match self {
            Self::Bool(value) => (Some(value.into()), value.into()),
            Self::Int(value) => (Some(value), value as f64),
            Self::Float(value) => (None, value),
        };
        let bits = match dtype {
            DType::F16 => Some(f16::from_f32(float as f32).to_bits().into()),
            DType::BF16 => Some(bf16::from_f32(float as f32).to_bits().into()),
            DType::F32 => Some((float as f32).to_bits().into()),
            DType::F64 => Some(float.to_bits()),
            _ => integer
                .filter(|integer| get_integer_range(dtype).contains(integer))
                .map(|integer| integer.cast_unsigned() & u64::MAX >> (64 - 8 * dtype.bytes())),
        };
        bits.ok_or_else(|| Error::Argument {
            name,
            value: integer.map_or_else(|| format!("{float:?}"), |integer| integer.to_string()),
            expected: format!("it must be a value of type {dtype}"),
        })
    }
}

/// Fails unless `is_supported(dtype)`, where `dtype` is the type of the argument `name` of `operation`.
pub(super) fn check_supported_dtype(
    operation: &str,
    name: &'static str,
    dtype: DType,
    is_supported: impl Fn(DType) -> bool,
) -> Result<()> {
    if is_supported(dtype) {
        return Ok(());
    }
    let supported = DTYPES.iter().filter(|&&dtype| is_supported(dtype));
    let names: Vec<_> = supported.map(|dtype| dtype.name()).collect();
    let expected = format!("{operation} takes {}", names.join(", "));
    Err(Error::Type {
        name,
        dtype,
        expected,
    })
}

/// The range of bool or of an integer type.
fn get_integer_range(dtype: DType) -> RangeInclusive<i64> {
    let unused_bits = 64 - 8 * dtype.bytes();
    match dtype {
        DType::Bool => 0..=1,
        DType::U8 | DType::U32 => 0..=(u64::MAX >> unused_bits).cast_signed(),
        _ => i64::MIN >> unused_bits..=i64::MAX >> unused_bits,
    }
}

/// The maximum of `dtype` if `is_max`, else its minimum; infinite for floats.
pub(super) fn get_dtype_limit(dtype: DType, is_max: bool) -> Scalar {
    let [low, high] = match dtype {
        _ if is_float(dtype) => [f64::NEG_INFINITY, f64::INFINITY].map(Scalar::Float),
        DType::Bool => [false, true].map(Scalar::Bool),
        _ => <[_; 2]>::from(get_integer_range(dtype).into_inner()).map(Scalar::Int),
    };
    if is_max { high } else { low }
}

impl<'a> From<View<'a>> for Operand<'a> {
    fn from(view: View<'a>) -> Self {
        Self::View(view)
    }
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::View(tensor.view())
    }
}

macro_rules! impl_from_scalar {
    ($($rust:ty => $variant:ident),*) => {$(
        impl From<$rust> for Operand<'_> {
            fn from(value: $rust) -> Self {
                Self::Scalar(Scalar::$variant(value.into()))
            }
        }
    )*};
}

impl_from_scalar!(bool => Bool, i32 => Int, i64 => Int, f32 => Float, f64 => Float);
