//! Scalar reference implementations of the view operations, in f64 and i64.

use super::number::Number::{Float, Int};
use super::number::{ExpectedValue, Number};
use crate::DType;
use crate::views::{Elementwise, Reduction, is_float};

/// The maximum or the minimum, propagating NaN. Returns `a` on a tie.
fn select_extremum(a: Number, b: Number, is_maximum: bool) -> Number {
    let is_b_selected = if is_maximum { b > a } else { b < a };
    if !a.to_f64().is_nan() && (is_b_selected || b.to_f64().is_nan()) {
        b
    } else {
        a
    }
}

/// The expected result for operands of type `dtype`. Operands beyond the arity of `op` are ignored.
pub(super) fn compute_elementwise(
    op: Elementwise,
    dtype: DType,
    out_dtype: DType,
    [a, b, c]: [Number; 3],
) -> ExpectedValue {
    use Elementwise::*;

    let (x, y, z) = (a.to_f64(), b.to_f64(), c.to_f64());
    let compute_sigmoid = || 1.0 / (1.0 + (-x).exp());
    let compute_gelu = || x * libm::erfc(-x / 2_f64.sqrt()) / 2.0;
    let result = match op {
        // A 16-bit float may be rounded to f32 first.
        Copy if out_dtype.bytes() == 2 => return ExpectedValue(a, x.abs() * 1e-7),
        Copy => return ExpectedValue::exact(a),
        Maximum | Minimum => return ExpectedValue::exact(select_extremum(a, b, op == Maximum)),
        Where => return ExpectedValue::exact(if x != 0.0 { b } else { c }),
        Clip => {
            return ExpectedValue::exact(select_extremum(select_extremum(a, b, true), c, false));
        }
        _ if !is_float(dtype) => {
            let [a, b, c] = [a, b, c].map(|value| i128::from(value.to_i64()));
            let exact = match op {
                Neg => -a,
                Abs => a.abs(),
                Add => a + b,
                Sub => a - b,
                Mul => a * b,
                Fma => a * b + c,
                _ => unreachable!("{op:?} requires float operands"),
            };
            return ExpectedValue::exact(Int(exact as i64));
        }
        Neg => return ExpectedValue::exact(Float(-x)),
        Abs => return ExpectedValue::exact(Float(x.abs())),
        Exp => x.exp(),
        Log => x.ln(),
        Sqrt => x.sqrt(),
        Tanh => x.tanh(),
        Sigmoid => compute_sigmoid(),
        Silu => x * compute_sigmoid(),
        Gelu => compute_gelu(),
        Add => x + y,
        Sub => x - y,
        Mul => x * y,
        Div => x / y,
        Swiglu => x * compute_sigmoid() * y,
        Geglu => compute_gelu() * y,
        Fma => x.mul_add(y, z),
    };
    let (relative_tolerance, absolute_tolerance) = match dtype {
        DType::F64 => (1e-13, 1e-15),
        DType::F32 => (4e-6, 1e-6),
        DType::F16 => (5e-4, 1e-6),
        _ => (4e-3, 1e-6),
    };
    let min_tolerance = match op {
        Gelu | Tanh | Log => absolute_tolerance,
        Geglu => absolute_tolerance * y.abs(),
        _ => 1e-35,
    };
    ExpectedValue(
        Float(result),
        result.abs() * relative_tolerance + min_tolerance,
    )
}

/// The state of a sequential reduction.
pub(super) struct Accumulator {
    op: Reduction,
    dtype: DType,
    count: i64,
    value: Number,
    magnitude_sum: f64,
    extremum_index: i64,
    /// A product of floats is `value * 2^exponent`.
    exponent: i64,
}

impl Accumulator {
    pub fn new(op: Reduction, dtype: DType) -> Self {
        use Reduction::*;

        let (lowest, highest) = match dtype {
            DType::Bool => (Int(0), Int(1)),
            DType::U8 => (Int(0), Int(255)),
            DType::I8 => (Int(-128), Int(127)),
            DType::I16 => (Int(-32_768), Int(32_767)),
            DType::U32 => (Int(0), Int((1 << 32) - 1)),
            DType::I32 => (Int(-(1 << 31)), Int((1 << 31) - 1)),
            DType::I64 => (Int(i64::MIN), Int(i64::MAX)),
            _ => (Float(f64::NEG_INFINITY), Float(f64::INFINITY)),
        };
        let value = match op {
            Max | ArgMax | LogSumExp => lowest,
            Min | ArgMin => highest,
            Prod | All => Int(1),
            Sum | Mean | Any => Int(0),
        };
        Self {
            op,
            dtype,
            count: 0,
            value,
            magnitude_sum: 0.0,
            extremum_index: 0,
            exponent: 0,
        }
    }

    pub fn accumulate(&mut self, element: Number) {
        use Reduction::*;

        let (accumulated, x) = (self.value.to_f64(), element.to_f64());
        self.value = match (self.op, element) {
            (Sum, Int(x)) => Int(self.value.to_i64().wrapping_add(x)),
            (Prod, Int(x)) => Int(self.value.to_i64().wrapping_mul(x)),
            (Sum | Mean, _) => Float(accumulated + x),
            (Prod, _) => {
                let (factor, factor_exponent) = libm::frexp(x);
                let (mantissa, carry) = libm::frexp(accumulated * factor);
                self.exponent += i64::from(factor_exponent + carry);
                Float(mantissa)
            }
            (Any, _) => Int((accumulated != 0.0 || x != 0.0).into()),
            (All, _) => Int((accumulated != 0.0 && x != 0.0).into()),
            (LogSumExp, _) if accumulated == x => Float(x + 2_f64.ln()),
            (LogSumExp, _) => Float(accumulated.max(x) + (-(accumulated - x).abs()).exp().ln_1p()),
            (Max | Min | ArgMax | ArgMin, _) => {
                let extremum =
                    select_extremum(self.value, element, matches!(self.op, Max | ArgMax));
                if extremum != self.value && !accumulated.is_nan() {
                    self.extremum_index = self.count;
                }
                extremum
            }
        };
        self.magnitude_sum += x.abs();
        self.count += 1;
    }

    pub fn compute_result(&self) -> ExpectedValue {
        let is_double = self.op.result_type(self.dtype) == DType::F64;
        let (sum_tolerance, epsilon) = if is_double {
            (1e-12, 3e-16)
        } else {
            (1e-5, 1.2e-7)
        };
        let (value, count) = (self.value.to_f64(), self.count as f64);
        match self.op {
            Reduction::ArgMax | Reduction::ArgMin => ExpectedValue::exact(Int(self.extremum_index)),
            Reduction::Sum => ExpectedValue(self.value, sum_tolerance * self.magnitude_sum),
            Reduction::Mean => ExpectedValue(
                Float(value / count),
                sum_tolerance * self.magnitude_sum / count,
            ),
            Reduction::Prod if is_float(self.dtype) => {
                let product = libm::scalbn(value, self.exponent.clamp(-2000, 2000) as i32);
                ExpectedValue(Float(product), product.abs() * (count * epsilon))
            }
            Reduction::LogSumExp => ExpectedValue(self.value, sum_tolerance * (1.0 + value.abs())),
            _ => ExpectedValue::exact(self.value),
        }
    }
}

/// For each index of `lengths` in row-major order, the linear index of its element in a tensor of shape
/// `source_lengths` that is broadcast to `lengths`.
pub(super) fn get_broadcast_indices(source_lengths: &[i64], lengths: &[i64]) -> Vec<usize> {
    let mut source_indices = vec![0];
    for (dim, &length) in lengths.iter().enumerate() {
        let source_length = (dim + source_lengths.len())
            .checked_sub(lengths.len())
            .map_or(1, |dim| source_lengths[dim] as usize);
        let expand = |&source_index: &usize| {
            (0..length as usize)
                .map(move |index| source_index * source_length + index % source_length)
        };
        source_indices = source_indices.iter().flat_map(expand).collect();
    }
    source_indices
}
