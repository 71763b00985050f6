//! Reference conversions for the three fp8 formats, independent of the kernels' bit manipulation.

use crate::DType;

/// The value of `code`. `dtype` must be an fp8 type.
pub(super) fn decode(dtype: DType, code: u8) -> f32 {
    let (mantissa_bits, bias) = match (dtype, code & 0x7F) {
        (DType::F8E4M3Fn, 0x7F) | (DType::F8E5M2, 0x7D..) => return f32::NAN,
        (DType::F8E4M3Fnuz, _) if code == 0x80 => return f32::NAN,
        (DType::F8E5M2, 0x7C) => return f32::INFINITY.copysign(f32::from(code as i8)),
        (DType::F8E5M2, _) => (2, 15),
        (DType::F8E4M3Fn, _) => (3, 7),
        _ => (3, 8),
    };
    let exponent = i32::from((code & 0x7F) >> mantissa_bits);
    let fraction = f32::from(code % (1 << mantissa_bits)) / f32::from(1u8 << mantissa_bits);
    let magnitude = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - bias);
    magnitude.copysign(f32::from(code as i8))
}

/// A byte that, repeated to the size of `dtype`, encodes NaN.
pub(super) fn get_nan_byte(dtype: DType) -> u8 {
    if dtype == DType::F8E4M3Fnuz {
        0x80
    } else {
        0xFF
    }
}

/// Rounds to the nearest finite code, with ties towards zero. NaN stays NaN.
pub(super) fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let finite: Vec<_> = (0..0x80)
        .map(|code| decode(dtype, code))
        .take_while(|value| value.is_finite())
        .collect();
    let midpoints: Vec<_> = finite
        .windows(2)
        .map(|pair| pair[0].midpoint(pair[1]))
        .collect();
    let encode_value =
        |&value: &f32| match midpoints.partition_point(|&midpoint| midpoint < value.abs()) as u8 {
            _ if value.is_nan() => get_nan_byte(dtype),
            magnitude if magnitude > 0 && value < 0.0 => magnitude | 0x80,
            magnitude => magnitude,
        };
    values.iter().map(encode_value).collect()
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case(DType::F8E4M3Fn, 0x38, 0x7E, 448.0, -9)]
    #[case(DType::F8E4M3Fnuz, 0x40, 0x7F, 240.0, -10)]
    #[case(DType::F8E5M2, 0x3C, 0x7B, 57344.0, -16)]
    fn each_format_has_its_known_range(
        #[case] dtype: DType,
        #[case] one_code: u8,
        #[case] max_code: u8,
        #[case] max_value: f32,
        #[case] min_exponent: i32,
    ) {
        let values = [1.0, -max_value, 2f32.powi(min_exponent), 0.0];
        assert_eq!(
            [one_code, max_code | 0x80, 1, 0].map(|code| decode(dtype, code)),
            values
        );
        assert_eq!(
            encode(dtype, &[1.01, -1e9, values[2], -1e-9]),
            [one_code, max_code | 0x80, 1, 0]
        );
        assert!(decode(dtype, encode(dtype, &[f32::NAN])[0]).is_nan());
    }
}
