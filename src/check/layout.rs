//! Memory layouts for test tensors.

use crate::DType;
use crate::descriptor::{DescriptorError, DynDescriptor};

/// The memory layout of a tensor of shape `[..., tokens, heads, head_dim]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Row-major.
    Packed,
    /// The token and head axes swapped, as in an HND cache.
    HeadsFirst,
    /// Tokens innermost, so that `head_dim` is not contiguous.
    TokensLast,
    /// A slice of the heads of a fused QKV tensor, with these head counts before and after it.
    FusedQkv(i64, i64),
    /// Index 0 (K) or 1 (V) of axis 1 in `[pages, 2, ...]`.
    InterleavedKv(i64),
    /// One element of padding before each row.
    Unaligned,
    /// Negative strides on every axis but the last.
    RowsReversed,
    /// Negative strides on every axis.
    Reversed,
    /// Row-major, except for one `(axis, stride)`.
    CustomStride(usize, i64),
    /// Row-major, centered on an address that is a multiple of 4 GiB.
    Across4Gib,
    /// aiter's K: `[pages, heads, head size / x, page size, x]`, where x elements are 16 bytes.
    BlockedKeys,
    /// aiter's V: `[pages, heads, page size / x, head size, x]`.
    BlockedValues,
}

impl Layout {
    /// Permutes the result of [`make_descriptor`](Self::make_descriptor) to the axis order of prefill's arguments.
    pub(super) fn permute_to_argument_order(
        self,
        layout: DynDescriptor,
    ) -> Result<DynDescriptor, DescriptorError> {
        match self {
            Self::BlockedKeys => layout.permute(&[0, 2, 3, 1, 4]),
            Self::BlockedValues => layout.permute(&[0, 3, 1, 4, 2]),
            _ => Ok(layout),
        }
    }

    /// The descriptor of a tensor of `lengths`. No offset is negative, and its row-major order is the
    /// tensor's logical order.
    pub(super) fn make_descriptor(
        self,
        lengths: &[i64],
        dtype: DType,
    ) -> Result<DynDescriptor, DescriptorError> {
        let (packed, rank) = (DynDescriptor::packed(lengths)?, lengths.len());
        let (token_axis, head_axis, last_axis) =
            (rank.saturating_sub(3), rank.saturating_sub(2), rank - 1);
        let vector_length = 16 / dtype.bytes() as i64;
        let swap_dims = |a: usize, b: usize| {
            let mut order: Vec<_> = (0..rank).collect();
            order.swap(a, b);
            DynDescriptor::packed(packed.permute(&order)?.lengths())?.permute(&order)
        };
        let pad_dim = |dim: usize, before: i64, after: i64| {
            let mut padded_lengths = lengths.to_vec();
            padded_lengths[dim] += before + after;
            DynDescriptor::packed(&padded_lengths)?.slice(dim, before, before + lengths[dim])
        };
        let reverse_dims =
            |dim_count| (0..dim_count).try_fold(packed, |layout, dim| layout.step(dim, -1));
        match self {
            Self::Packed | Self::Across4Gib => Ok(packed),
            Self::HeadsFirst => swap_dims(token_axis, head_axis),
            Self::TokensLast => swap_dims(token_axis, last_axis),
            Self::FusedQkv(before, after) => pad_dim(head_axis, before, after),
            Self::InterleavedKv(kv_index) => {
                DynDescriptor::packed(&[&[lengths[0], 2], &lengths[1..]].concat())?
                    .select(1, kv_index)
            }
            Self::Unaligned => pad_dim(last_axis, 1, 0),
            Self::RowsReversed => reverse_dims(last_axis),
            Self::Reversed => reverse_dims(rank),
            Self::BlockedKeys => DynDescriptor::packed(&[
                lengths[0],
                lengths[2],
                lengths[3] / vector_length,
                lengths[1],
                vector_length,
            ])?
            .permute(&[0, 3, 1, 2, 4]),
            Self::BlockedValues => DynDescriptor::packed(&[
                lengths[0],
                lengths[2],
                lengths[1] / vector_length,
                lengths[3],
                vector_length,
            ])?
            .permute(&[0, 2, 4, 1, 3]),
            Self::CustomStride(dim, stride) => {
                let mut strides = packed.strides().to_vec();
                strides[dim] = stride;
                DynDescriptor::strided(lengths, &strides)
            }
        }
    }
}
