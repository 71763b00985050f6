//! Tests the fast paths of the CPU loops on their boundary values.

use half::bf16;

use crate::views::{Reduction, Scan, ScanOptions, cast};
use crate::{DType, View};

#[test]
fn the_largest_bf16_values_do_not_overflow_their_mean() {
    for axis in [0, 1] {
        let x = View::packed(&[bf16::MAX; 64 * 64], &[64, 64]).unwrap();
        let means = Reduction::Mean.run(x, Some(&[axis]), false).unwrap();
        assert_eq!(means.to_vec::<bf16>().unwrap(), [bf16::MAX; 64]);
    }
}

#[test]
fn split_cumsum_is_finite_where_the_sequential_sum_is() {
    let values = [1e308, -1e308].repeat(300_000);
    let x = View::packed(&values, &[600_000]).unwrap();
    let sums = Scan::Sum.run(x, 0, ScanOptions::default()).unwrap();
    assert!(sums.to_vec::<f64>().unwrap() == [1e308, 0.0].repeat(300_000));
}

#[test]
fn split_cumprod_is_finite_where_the_sequential_product_is() {
    let large = 2f64.powi(1000);
    let values = [large, large.recip()].repeat(300_000);
    let x = View::packed(&values, &[600_000]).unwrap();
    let products = Scan::Prod.run(x, 0, ScanOptions::default()).unwrap();
    assert!(products.to_vec::<f64>().unwrap() == [large, 1.0].repeat(300_000));
}

#[test]
fn any_and_all_short_circuit_only_when_every_row_has_an_absorbing_value() {
    for (op, absorbing_value) in [(Reduction::Any, 7u8), (Reduction::All, 0)] {
        // Row 0 is decided by its first element, row 1 by its last, and row 2 has no deciding element.
        let mut values = vec![7 - absorbing_value; 3 * 50_000];
        (values[0], values[99_999]) = (absorbing_value, absorbing_value);
        let actual = op.run(
            View::packed(&values, &[3, 50_000]).unwrap(),
            Some(&[1]),
            false,
        );
        let actual = cast(actual.unwrap().view(), DType::U8).unwrap();
        let short_circuit_result = absorbing_value.min(1);
        assert_eq!(
            actual.to_vec::<u8>().unwrap(),
            [
                short_circuit_result,
                short_circuit_result,
                1 - short_circuit_result
            ]
        );
    }
}

#[test]
fn cast_to_i64_is_exact_for_one_float_outside_the_i32_range() {
    let i32_limit = 2f32.powi(31);
    for (last, expected) in [
        (i32_limit, 1 << 31),
        (-3.0 * i32_limit, -3 << 31),
        (f32::NAN, 0i64),
    ] {
        let mut values = [-2.5; 100];
        values[99] = last;
        let actual = cast(View::packed(&values, &[100]).unwrap(), DType::I64).unwrap();
        assert_eq!(actual.to_vec::<i64>().unwrap()[98..], [-2, expected]);
    }
}
