//! The operation enums, with their input and result types.

use crate::abi;
use crate::{DType, Error, Result};

/// Declares an operation enum, with each variant's name and its opcode in the kernels.
macro_rules! define_operations {
    ($(#[$doc:meta])* $family:ident {
        $($(#[$variant_doc:meta])* $variant:ident = $name:literal, $code:ident;)*
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u32)]
        pub enum $family {
            $($(#[$variant_doc])* $variant = abi::$code,)*
        }

        impl $family {
            /// Every operation of the family.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The operation's name in Python and C.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl std::str::FromStr for $family {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let found = Self::ALL.iter().find(|op| op.name() == text);
                found.copied().ok_or_else(|| Error::Argument {
                    name: "operation",
                    value: format!("{text:?}"),
                    expected: format!("it must be one of {}", [$($name),*].join(", ")),
                })
            }
        }
    };
}

define_operations! {
    /// An operation on each element of operands that broadcast together.
    Elementwise {
        /// `x`, converted to the type of `out`.
        Copy = "copy", HIPTILE_MAP_COPY;
        /// `-x`.
        Neg = "neg", HIPTILE_MAP_NEG;
        /// `|x|`.
        Abs = "abs", HIPTILE_MAP_ABS;
        /// `e` to the power `x`.
        Exp = "exp", HIPTILE_MAP_EXP;
        /// The natural logarithm.
        Log = "log", HIPTILE_MAP_LOG;
        /// The square root.
        Sqrt = "sqrt", HIPTILE_MAP_SQRT;
        /// The hyperbolic tangent.
        Tanh = "tanh", HIPTILE_MAP_TANH;
        /// `1 / (1 + exp(-x))`.
        Sigmoid = "sigmoid", HIPTILE_MAP_SIGMOID;
        /// `x * sigmoid(x)`.
        Silu = "silu", HIPTILE_MAP_SILU;
        /// `x * (1 + erf(x / sqrt(2))) / 2`.
        Gelu = "gelu", HIPTILE_MAP_GELU;
        /// `a + b`.
        Add = "add", HIPTILE_MAP_ADD;
        /// `a - b`.
        Sub = "sub", HIPTILE_MAP_SUB;
        /// `a * b`.
        Mul = "mul", HIPTILE_MAP_MUL;
        /// `a / b`.
        Div = "div", HIPTILE_MAP_DIV;
        /// The larger of `a` and `b`; NaN if either is NaN.
        Maximum = "maximum", HIPTILE_MAP_MAXIMUM;
        /// The smaller of `a` and `b`; NaN if either is NaN.
        Minimum = "minimum", HIPTILE_MAP_MINIMUM;
        /// `silu(gate) * up`.
        Swiglu = "swiglu", HIPTILE_MAP_SWIGLU;
        /// `gelu(gate) * up`.
        Geglu = "geglu", HIPTILE_MAP_GEGLU;
        /// `a` where `condition`, which is bool, is true; else `b`.
        Where = "where", HIPTILE_MAP_WHERE;
        /// `a * b + c`, rounded once.
        Fma = "fma", HIPTILE_MAP_FMA;
        /// `minimum(maximum(x, low), high)`.
        Clip = "clip", HIPTILE_MAP_CLIP;
    }
}

define_operations! {
    /// An operation that reduces one or more axes.
    Reduction {
        /// The sum; i64 for integers.
        Sum = "sum", HIPTILE_FOLD_SUM;
        /// The product; i64 for integers.
        Prod = "prod", HIPTILE_FOLD_PROD;
        /// The maximum; NaN if any element is NaN.
        Max = "max", HIPTILE_FOLD_MAX;
        /// The minimum; NaN if any element is NaN.
        Min = "min", HIPTILE_FOLD_MIN;
        /// `log(sum(exp(x)))`, without overflow.
        LogSumExp = "logsumexp", HIPTILE_FOLD_LOGSUMEXP;
        /// The mean; f64 for integers.
        Mean = "mean", HIPTILE_FOLD_MEAN;
        /// Whether any element is not zero.
        Any = "any", HIPTILE_FOLD_ANY;
        /// Whether no element is zero.
        All = "all", HIPTILE_FOLD_ALL;
        /// The i64 index of the first NaN, or else of the first maximum.
        ArgMax = "argmax", HIPTILE_FOLD_ARGMAX;
        /// The i64 index of the first NaN, or else of the first minimum.
        ArgMin = "argmin", HIPTILE_FOLD_ARGMIN;
    }
}

define_operations! {
    /// A cumulative reduction (prefix scan) along one axis.
    Scan {
        /// The running sum; i64 for integers.
        Sum = "cumsum", HIPTILE_FOLD_SUM;
        /// The running product; i64 for integers.
        Prod = "cumprod", HIPTILE_FOLD_PROD;
        /// The running maximum; NaN from the first NaN on.
        Max = "cummax", HIPTILE_FOLD_MAX;
        /// The running minimum; NaN from the first NaN on.
        Min = "cummin", HIPTILE_FOLD_MIN;
        /// The running `log(sum(exp(x)))`.
        LogSumExp = "logcumsumexp", HIPTILE_FOLD_LOGSUMEXP;
    }
}

/// The element types that the operations support.
pub const DTYPES: &[DType] = {
    use DType::*;
    &[Bool, U8, I8, I16, I32, U32, I64, F16, BF16, F32, F64]
};

pub(crate) const fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

impl Elementwise {
    /// The name of each operand. The slice's length is the operation's arity.
    pub const fn operand_names(self) -> &'static [&'static str] {
        use Elementwise::*;
        match self {
            Copy | Neg | Abs | Exp | Log | Sqrt | Tanh | Sigmoid | Silu | Gelu => &["x"],
            Add | Sub | Mul | Div | Maximum | Minimum => &["a", "b"],
            Swiglu | Geglu => &["gate", "up"],
            Where => &["condition", "a", "b"],
            Fma => &["a", "b", "c"],
            Clip => &["x", "low", "high"],
        }
    }

    /// Whether the value operands may have type `dtype`.
    pub fn supports_dtype(self, dtype: DType) -> bool {
        use Elementwise::*;
        match self {
            Exp | Log | Sqrt | Tanh | Sigmoid | Silu | Gelu | Div | Swiglu | Geglu => {
                is_float(dtype)
            }
            Neg | Sub if dtype == DType::Bool => false,
            _ => DTYPES.contains(&dtype),
        }
    }
}

impl Reduction {
    /// Whether the input may have type `dtype`.
    pub fn supports_dtype(self, dtype: DType) -> bool {
        is_float(dtype) || self != Self::LogSumExp && DTYPES.contains(&dtype)
    }

    /// The result type for an input of type `dtype`.
    pub const fn result_type(self, dtype: DType) -> DType {
        match self {
            Self::Any | Self::All => DType::Bool,
            Self::ArgMax | Self::ArgMin => DType::I64,
            Self::Sum | Self::Prod if !is_float(dtype) => DType::I64,
            Self::Mean if !is_float(dtype) => DType::F64,
            _ => dtype,
        }
    }

    /// Whether the result is an index, along one axis or into the flattened input.
    pub const fn returns_index(self) -> bool {
        matches!(self, Self::ArgMax | Self::ArgMin)
    }
}

impl Scan {
    /// The reduction that this scan accumulates. Both have the same input and result types.
    pub const fn reduction(self) -> Reduction {
        match self {
            Self::Sum => Reduction::Sum,
            Self::Prod => Reduction::Prod,
            Self::Max => Reduction::Max,
            Self::Min => Reduction::Min,
            Self::LogSumExp => Reduction::LogSumExp,
        }
    }
}
