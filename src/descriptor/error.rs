//! Descriptor errors, whose messages can be formatted during constant evaluation.

use std::{error::Error, fmt};

/// Declares each variant with its message template. The fields fill the `{}` placeholders in order.
macro_rules! define_errors {
    ($($name:ident { $($field:ident: $type:ty),* } => $message:literal,)*) => {
        /// The reason why a layout was rejected. Each variant is documented by its message
        /// template, whose `{}` placeholders are its fields in order.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum DescriptorError {
            $(#[doc = $message] $name {
                $(#[doc = concat!("The message's `", stringify!($field), "`.")] $field: $type),*
            },)*
        }

        impl DescriptorError {
            const fn format_message(&self) -> ConstString {
                match *self {
                    $(Self::$name { $($field),* } => ConstString::new($message, &[$($field as i128),*]),)*
                }
            }
        }
    };
}

define_errors! {
    RankTooHigh { rank: usize, limit: usize } => "rank {} exceeds the limit of {}",
    RankMismatch { given: usize, rank: usize } => "{} values were given for {} dimensions",
    NegativeLength { dim: usize, length: i64 } => "dimension {} has the negative length {}",
    TooManyElements { dim: usize, length: i64 }
        => "the element count exceeds 2^63 - 1 at dimension {}, of length {}",
    SpanOverflow { dim: usize, length: i64, stride: i64 }
        => "the span exceeds 2^63 - 1 elements at dimension {}, of length {} and stride {}",
    OffsetOverflow { offset: i64, span: i64 }
        => "at offset {}, a span of {} elements overflows i64",
    ByteSpanOverflow { span: i64, element_bytes: usize }
        => "a span of {} elements of {} bytes exceeds 2^63 - 1 bytes",
    BadAlignment { alignment: i64 } => "the alignment must be positive, not {}",
    DimensionOutOfRange { dim: usize, rank: usize } => "dimension {} is out of range for a layout of rank {}",
    RepeatedDimension { dim: usize } => "dimension {} is specified twice",
    IndexOutOfRange { index: i64, dim: usize, length: i64 }
        => "index {} is out of bounds for dimension {}, of length {}",
    BadSlice { start: i64, end: i64, dim: usize, length: i64 }
        => "{}..{} is not a range within dimension {}, of length {}",
    ZeroStep { dim: usize } => "the step of dimension {} is 0",
    BroadcastToLowerRank { rank: usize, target: usize } => "cannot broadcast rank {} to rank {}",
    BadBroadcast { dim: usize, length: i64, target: i64 }
        => "cannot broadcast dimension {} from length {} to {}",
    BadSplit { dim: usize, length: i64, product: i64 }
        => "cannot split dimension {}, of length {}, into parts whose product is {}",
    EmptyMerge {} => "a merge needs at least one dimension",
    NotAdjacent { first: usize, second: usize }
        => "cannot merge dimensions {} and {}, which are not adjacent: permute first",
    NotMergeable { dim: usize, stride: i64, inner_length: i64, inner_stride: i64 }
        => "cannot merge dimension {}: its stride is {}, and the inner dimensions have length {} and stride {}",
    BufferOutOfBounds { lowest: i64, highest: i64, capacity: i64 }
        => "the view accesses offsets {} to {}, out of bounds for a buffer of {} elements",
    Overlap { offset: i64 }
        => "a writable view must not overlap itself, but two indices share the element at offset {}",
    OverlapUndecided { steps: i64 }
        => "a writable view must not overlap itself, and the overlap search was inconclusive after {} steps",
    MayOverlap { elements: i64 }
        => "a writable view must not overlap itself, and this chain of {} elements is too large to check exhaustively and is not provably injective",
    NotPositive { value: i64 } => "a count or a step must be positive, not {}",
    NegativeStride { dim: usize, stride: i64 } => "dimension {} has stride {}, but this operation requires non-negative strides",
    BadPad { dim: usize, length: i64, left: i64, right: i64 }
        => "cannot pad dimension {}, of length {}, by {} and {}",
    BadEmbed { dim: usize, length: i64, highest: i64 }
        => "dimension {} has length {}, but the embedding's maximum index is {}: pad the dimension first",
    BadModulus { modulus: i64, dim: usize, length: i64 }
        => "the modulus {} must be between 1 and the length of dimension {}, {}",
    NotPowerOfTwo { value: i64 } => "{} is not a power of two",
    XorOutOfBounds { group: i64, dim: usize, length: i64 }
        => "the xor permutes groups of {}, which do not divide dimension {}, of length {}",
    ChainTooLong { limit: usize } => "a chain has at most {} steps",
    LengthMismatch { dim: usize, length: i64, other: i64 }
        => "dimension {} has length {} in one layout and {} in the other",
    TableTooShort { given: usize, needed: i64 } => "the gather table has {} entries, but the chain requires {}",
    NotComposable { dim: usize, length: i64, stride: i64 }
        => "the composition is not strided: dimension {}, of length {} and stride {}, is not aligned with the outer layout's modes",
    NotNested { dim: usize, stride: i64, inner: i64 }
        => "the stride of dimension {}, {}, is not a positive multiple of {}, the span of the inner dimensions",
    NonZeroOffset { offset: i64 } => "this operation requires a layout at offset 0, not {}",
    TileDoesNotDivide { tile: i64, dim: usize, length: i64 }
        => "a tile of {} does not divide dimension {}, of length {}",
    TooManyDigits { limit: usize } => "a distribution has at most {} digits",
    NotCovered { index: i64, dim: usize } => "no register holds index {} of the tile's dimension {}",
    CoveredTwice { index: i64, dim: usize } => "two registers hold index {} of the tile's dimension {}",
    TileOutOfBounds { index: i64, dim: usize, length: i64 }
        => "a register holds index {} of the tile's dimension {}, of length {}",
    WrongWaveSize { lanes: i64, wave_size: i64 } => "the distribution has {} lanes, but the wave size is {}",
    BadAccessWidth { bytes: usize } => "an LDS access is 1, 2, 4, 8 or 16 bytes, not {}",
    BankConflict { ways: u32, bytes: usize, lane: usize, other_lane: usize, bank: i64 }
        => "{}-way LDS bank conflict in {}-byte accesses: lanes {} and {} both access bank {}",
    AddressTooHigh { address: u64, bytes: u64 }
        => "the range at address {} of {} bytes exceeds an SRD's 48-bit address space",
    WindowOutsideAllocation { start: u64, bytes: u64 }
        => "a window cannot start at byte {} of an allocation of {} bytes",
}

impl fmt::Display for DescriptorError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.format_message().as_str())
    }
}

impl Error for DescriptorError {}

/// Unwraps `result`. In a `const`, an `Err` fails the build with the error's message.
///
/// ```
/// use hiptile::descriptor::{Descriptor, must};
///
/// const POOL: Descriptor<3> = must(Descriptor::packed([8_401_239, 8, 64]));
/// assert_eq!(POOL.element_space_size(), 4_301_434_368);
/// ```
///
/// # Panics
/// If `result` is an `Err`. For lengths known only at run time, use `?`.
#[track_caller]
pub const fn must<T: Copy>(result: Result<T, DescriptorError>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{}", error.format_message().as_str()),
    }
}

/// A fixed-capacity string, because `format!` is not `const`.
struct ConstString {
    bytes: [u8; 320],
    len: usize,
}

impl ConstString {
    const fn new(template: &str, values: &[i128]) -> Self {
        let mut message = Self {
            bytes: [0; 320],
            len: 0,
        };
        let mut value_index = 0;
        const_for!(i in 0, template.len() => {
            match template.as_bytes()[i] {
                b'{' => message.push_integer(values[value_index]),
                b'}' => value_index += 1,
                byte => message.push(byte),
            }
        });
        message
    }

    const fn push(&mut self, byte: u8) {
        self.bytes[self.len] = byte;
        self.len += 1;
    }

    const fn push_integer(&mut self, value: i128) {
        if value < 0 {
            self.push(b'-');
        }
        if value.abs() >= 10 {
            self.push_integer(value.abs() / 10);
        }
        self.push(b'0' + (value.abs() % 10) as u8);
    }

    const fn as_str(&self) -> &str {
        match str::from_utf8(self.bytes.split_at(self.len).0) {
            Ok(text) => text,
            Err(_) => panic!("templates are UTF-8 and digits are ASCII"),
        }
    }
}
