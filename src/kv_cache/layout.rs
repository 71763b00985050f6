//! The 3-D, 4-D and 5-D layouts of a K or V cache.

use crate::abi::hiptile_strided4;
use crate::{Result, View};

/// The size of the innermost dimension of a 5-D cache.
const BLOCK_BYTES: usize = 16;

/// A cache of any supported layout, normalized to four strided dimensions.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KvCacheLayout {
    /// [pages, page size, KV heads, head size].
    pub lengths: [i64; 4],
    pub lowered: hiptile_strided4,
    /// The byte offset that each x-element block of K's columns or V's slots adds to the strided address.
    pub block_stride: i64,
    pub is_vectorizable: bool,
}

impl KvCacheLayout {
    /// The 5-D layout of K is [pages, KV heads, head size / x, page size, x].
    pub fn from_k_cache(view: &View<'_>) -> Result<Self> {
        Self::new("k_cache", view, "head size / x, page size", [0, 3, 1, 4], 3)
    }

    /// The 5-D layout of V is [pages, KV heads, page size / x, head size, x].
    pub fn from_v_cache(view: &View<'_>) -> Result<Self> {
        Self::new("v_cache", view, "page size / x, head size", [0, 4, 1, 3], 1)
    }

    /// Fails unless this K layout and `v` have the same page count, page size and head count.
    pub fn check_matches_v(&self, v: &Self, k_cache: &View<'_>, v_cache: &View<'_>) -> Result<()> {
        let ([page_count, page_size, kv_head_count, _], [v_outer_lengths @ .., _]) =
            (self.lengths, v.lengths);
        if v_outer_lengths != [page_count, page_size, kv_head_count] {
            let expected = format!(
                "`k_cache` has {page_count} pages of size {page_size} with {kv_head_count} heads"
            );
            return Err(v_cache.make_shape_error("v_cache", expected));
        }
        if page_size == 0 || kv_head_count == 0 {
            return Err(k_cache
                .make_shape_error("k_cache", "its page size and head count must be positive"));
        }
        Ok(())
    }

    /// Returns log2(x), where x is the number of elements in a 5-D cache's innermost dimension.
    pub fn compute_block_shift(element_bytes: usize) -> u32 {
        (BLOCK_BYTES / element_bytes).ilog2()
    }

    /// `dim_order` selects the four dimensions of the first block of a 5-D view; `blocked_dim` then has length x.
    fn new(
        name: &'static str,
        view: &View<'_>,
        middle_dim_names: &str,
        dim_order: [usize; 4],
        blocked_dim: usize,
    ) -> Result<Self> {
        const MISSING_DIM: usize = usize::MAX;
        let x = 1 << Self::compute_block_shift(view.dtype().bytes());
        let (dims, block_count) = match *view.lengths() {
            [_, _, _] => ([0, MISSING_DIM, 1, 2], 1),
            [_, _, _, _] => ([0, 1, 2, 3], 1),
            [_, _, block_count @ (1..), _, inner_length] if inner_length == x => {
                (dim_order, block_count)
            }
            _ => {
                let expected_shapes = format!(
                    "it must be [pages, page size, KV heads, head size], [pages, KV heads, head size] \
                     or [pages, KV heads, {middle_dim_names}, x] with x = {x}"
                );
                return Err(view.make_shape_error(name, expected_shapes));
            }
        };
        let mut lengths = dims.map(|dim| *view.lengths().get(dim).unwrap_or(&1));
        lengths[blocked_dim] = lengths[blocked_dim].saturating_mul(block_count);
        let lowered = hiptile_strided4 {
            strides: dims.map(|dim| view.byte_stride(dim)),
            ..view.make_strided4()
        };
        let block_stride = if block_count > 1 {
            view.byte_stride(2) - x * lowered.strides[blocked_dim]
        } else {
            0
        };
        Ok(Self {
            lengths,
            lowered,
            block_stride,
            is_vectorizable: is_vectorizable(view, dims[3]),
        })
    }
}

/// Whether `view` can be accessed in aligned 8-element vectors along `column_dim`.
pub(crate) fn is_vectorizable(view: &View<'_>, column_dim: usize) -> bool {
    const VECTOR_WIDTH: i64 = 8;
    let (lengths, strides) = (view.lengths(), view.descriptor().strides());
    let is_stride_aligned =
        |dim| dim == column_dim || lengths[dim] == 1 || strides[dim] % VECTOR_WIDTH == 0;
    view.descriptor().is_empty()
        || (strides.get(column_dim) == Some(&1)
            && lengths[column_dim] % VECTOR_WIDTH == 0
            && (0..lengths.len()).all(is_stride_aligned)
            && view
                .origin_address()
                .is_multiple_of(VECTOR_WIDTH as u64 * view.dtype().bytes() as u64))
}
