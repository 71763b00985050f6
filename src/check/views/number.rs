//! The reference's scalar type, and comparisons with a tolerance.

use half::{bf16, f16};

use crate::DType;

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Number {
    Int(i64),
    Float(f64),
}

use Number::{Float, Int};

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Int(value) => value as f64,
            Float(value) => value,
        }
    }

    pub fn to_i64(self) -> i64 {
        match self {
            Int(value) => value,
            Float(value) => value as i64,
        }
    }

    /// The little-endian encoding as `dtype`. Only the first `dtype.bytes()` bytes are meaningful.
    pub fn encode(self, dtype: DType) -> [u8; 8] {
        let bits = match dtype {
            DType::Bool => (self.to_f64() != 0.0).into(),
            DType::F16 => f16::from_f32(self.to_f64() as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(self.to_f64() as f32).to_bits().into(),
            DType::F32 => (self.to_f64() as f32).to_bits().into(),
            DType::F64 => self.to_f64().to_bits(),
            _ => self.to_i64() as u64,
        };
        bits.to_le_bytes()
    }

    pub fn decode(dtype: DType, bytes: &[u8]) -> Self {
        let bytes = bytes[..dtype.bytes()].iter();
        let bits = bytes.rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match dtype {
            DType::F16 => Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Float(f64::from_bits(bits)),
            DType::I8 => Int((bits as i8).into()),
            DType::I16 => Int((bits as i16).into()),
            DType::I32 => Int((bits as i32).into()),
            _ => Int(bits as i64),
        }
    }

    /// The value after a round trip through `dtype`.
    pub fn round_to(self, dtype: DType) -> Self {
        Self::decode(dtype, &self.encode(dtype))
    }
}

pub(super) fn encode_values(dtype: DType, values: &[Number]) -> Vec<u8> {
    let elements = values.iter().map(|value| value.encode(dtype));
    elements
        .flat_map(|bytes| bytes.into_iter().take(dtype.bytes()))
        .collect()
}

/// A reference value, and the absolute tolerance of a result before it is rounded to the output type.
#[derive(Debug, Clone, Copy)]
pub(super) struct ExpectedValue(pub Number, pub f64);

impl ExpectedValue {
    pub fn exact(value: Number) -> Self {
        Self(value, 0.0)
    }

    pub fn is_within_tolerance(self, dtype: DType, actual: Number) -> bool {
        let Self(expected_value, tolerance) = self;
        match actual {
            Float(actual) if expected_value.to_f64().is_nan() => actual.is_nan(),
            Float(actual) if expected_value.to_f64().is_finite() => {
                let [low, high] = [-tolerance, tolerance].map(|error| {
                    Float(expected_value.to_f64() + error)
                        .round_to(dtype)
                        .to_f64()
                });
                (low..=high).contains(&actual)
            }
            _ => actual == expected_value.round_to(dtype),
        }
    }
}

/// Describes the first element of `bytes` that is outside its tolerance.
pub(super) fn find_first_mismatch(
    dtype: DType,
    bytes: &[u8],
    expected: &[ExpectedValue],
) -> Option<String> {
    assert_eq!(bytes.len(), expected.len() * dtype.bytes());
    let actual = bytes
        .chunks(dtype.bytes())
        .map(|bytes| Number::decode(dtype, bytes));
    let mut pairs = actual.zip(expected).enumerate();
    let (index, (actual, ExpectedValue(expected_value, tolerance))) =
        pairs.find(|(_, (actual, expected_value))| {
            !expected_value.is_within_tolerance(dtype, *actual)
        })?;
    Some(format!(
        "element {index} is {actual:?}, not {expected_value:?} within {tolerance:.1e}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `bf16::from_f64` truncates the low bits first, and so treats this value as a tie.
    #[test]
    fn value_just_above_tie_rounds_up() {
        let value = Float(0.368_164_241_313_934_3);
        assert_eq!(value.round_to(DType::BF16), Float(0.369_140_625));
    }

    #[test]
    fn value_outside_tolerance_is_rejected() {
        let is_within_tolerance = |expected_value, tolerance, actual| {
            ExpectedValue(Float(expected_value), tolerance)
                .is_within_tolerance(DType::F32, Float(actual))
        };
        assert!(
            is_within_tolerance(1.0, 0.5, 1.25) && is_within_tolerance(f64::NAN, 0.0, f64::NAN)
        );
        assert!(
            !is_within_tolerance(1.0, 0.1, 1.25)
                && !is_within_tolerance(1.0, 0.1, f64::NAN)
                && !is_within_tolerance(f64::NAN, 0.0, 1.0)
        );
        assert!(!is_within_tolerance(f64::INFINITY, f64::INFINITY, 1.0));
        assert!(
            !ExpectedValue::exact(Int(1 << 60)).is_within_tolerance(DType::I64, Int((1 << 60) + 1))
        );
    }
}
