//! The page table formats, and validation of their shapes and dtypes.

use std::borrow::Cow;
use std::ops::Range;

use super::errors::make_table_error;
use crate::abi::{HIPTILE_FAULT_KV_INDPTR, HIPTILE_FAULT_QO_INDPTR};
use crate::{DType, Error, Result, View};

/// Maps each sequence's keys to cache pages. Index tensors are i32, u32 or i64, with any strides.
///
/// Every page id in use is validated and copied, so kernels never dereference an unchecked one.
/// Entries for pages that no query attends to are padding: they are neither validated nor dereferenced.
#[derive(Debug, Clone, Copy)]
pub struct PageTable<'a> {
    pub(crate) format: PageTableFormat<'a>,
}

#[derive(Debug, Clone, Copy)]
#[allow(
    clippy::large_enum_variant,
    reason = "one lives on the stack for a call"
)]
pub(crate) enum PageTableFormat<'a> {
    Csr {
        indptr: View<'a>,
        indices: View<'a>,
        last_page_len: Option<View<'a>>,
    },
    Blocks {
        table: View<'a>,
        seq_lens: View<'a>,
    },
    Ragged {
        indptr: View<'a>,
    },
}

impl<'a> PageTable<'a> {
    /// The format of SGLang and FlashInfer. Sequence `i` has the pages
    /// `kv_indices[kv_indptr[i]..kv_indptr[i + 1]]`, the last of which holds `kv_last_page_len[i]` keys.
    pub fn csr(
        kv_indptr: impl Into<View<'a>>,
        kv_indices: impl Into<View<'a>>,
        kv_last_page_len: impl Into<View<'a>>,
    ) -> Self {
        let last_page_len = Some(kv_last_page_len.into());
        Self {
            format: PageTableFormat::Csr {
                indptr: kv_indptr.into(),
                indices: kv_indices.into(),
                last_page_len,
            },
        }
    }

    /// [`csr`](Self::csr) at page size 1, where a last page is always full.
    pub fn csr_tokens(kv_indptr: impl Into<View<'a>>, kv_indices: impl Into<View<'a>>) -> Self {
        Self {
            format: PageTableFormat::Csr {
                indptr: kv_indptr.into(),
                indices: kv_indices.into(),
                last_page_len: None,
            },
        }
    }

    /// The format of vLLM and FlashAttention. Sequence `i` has `seq_lens[i]` keys, on the pages that
    /// row `i` of `block_table` lists.
    pub fn blocks(block_table: impl Into<View<'a>>, seq_lens: impl Into<View<'a>>) -> Self {
        Self {
            format: PageTableFormat::Blocks {
                table: block_table.into(),
                seq_lens: seq_lens.into(),
            },
        }
    }

    /// Unpaged K and V of [tokens, KV heads, head size]. Sequence `i` has the tokens from
    /// `kv_indptr[i]` to `kv_indptr[i + 1]`.
    pub fn ragged(kv_indptr: impl Into<View<'a>>) -> Self {
        Self {
            format: PageTableFormat::Ragged {
                indptr: kv_indptr.into(),
            },
        }
    }

    /// `kv_indices` or `block_table`; `None` for a ragged table.
    pub(crate) fn get_page_indices(&self) -> Option<&View<'a>> {
        match &self.format {
            PageTableFormat::Csr {
                indices: page_indices,
                ..
            }
            | PageTableFormat::Blocks {
                table: page_indices,
                ..
            } => Some(page_indices),
            PageTableFormat::Ragged { .. } => None,
        }
    }

    /// Replaces `kv_indices` or `block_table`.
    pub(crate) fn with_page_indices(mut self, page_indices: View<'a>) -> Self {
        if let PageTableFormat::Csr {
            indices: table_indices,
            ..
        }
        | PageTableFormat::Blocks {
            table: table_indices,
            ..
        } = &mut self.format
        {
            *table_indices = page_indices;
        }
        self
    }

    /// Validates the shapes and dtypes of a batch's index tensors, and returns the batch size.
    pub(crate) fn check_shapes(&self, qo_indptr: &View<'_>, page_size: u32) -> Result<usize> {
        let batch_size = match *qo_indptr.lengths() {
            [entry_count] if entry_count > 0 => entry_count - 1,
            _ => return Err(qo_indptr.make_shape_error("qo_indptr", "it must be [sequences + 1]")),
        };
        check_index_dtype("qo_indptr", qo_indptr)?;
        let check_vector = |name, view: &View<'_>, entry_count: i64| {
            if view.lengths() != [entry_count] {
                let expected =
                    format!("the {batch_size} sequences of `qo_indptr` need [{entry_count}]");
                return Err(view.make_shape_error(name, expected));
            }
            check_index_dtype(name, view)
        };
        let require_page_size_1 = |reason: &str| match page_size {
            1 => Ok(()),
            _ => Err(Error::Argument {
                name: "page size",
                value: page_size.to_string(),
                expected: reason.into(),
            }),
        };
        match &self.format {
            PageTableFormat::Csr {
                indptr,
                indices,
                last_page_len,
            } => {
                if indices.lengths().len() != 1 {
                    return Err(indices.make_shape_error("kv_indices", "it must be a vector"));
                }
                match last_page_len {
                    Some(view) => check_vector("kv_last_page_len", view, batch_size)?,
                    None => require_page_size_1(
                        "a table without `kv_last_page_len` requires page size 1",
                    )?,
                }
                check_index_dtype("kv_indices", indices)?;
                check_vector("kv_indptr", indptr, batch_size + 1)?;
            }
            PageTableFormat::Blocks { table, seq_lens } => {
                check_vector("seq_lens", seq_lens, batch_size)?;
                if !matches!(*table.lengths(), [row_count, _] if row_count == batch_size) {
                    let expected = format!("it must be [{batch_size} sequences, pages]");
                    return Err(table.make_shape_error("block_table", expected));
                }
                check_index_dtype("block_table", table)?;
            }
            PageTableFormat::Ragged { indptr } => {
                require_page_size_1(
                    "a ragged table needs K and V of [tokens, KV heads, head size]",
                )?;
                check_vector("kv_indptr", indptr, batch_size + 1)?;
            }
        }
        Ok(batch_size as usize)
    }
}

pub(crate) fn check_index_dtype(name: &'static str, view: &View<'_>) -> Result<()> {
    match view.dtype() {
        DType::I32 | DType::U32 | DType::I64 => Ok(()),
        _ => Err(view.make_dtype_error(name, "index tensors must be i32, u32 or i64")),
    }
}

/// An index tensor on the host in row-major order, borrowed if it needed no copy.
pub(crate) struct HostIndices<'a> {
    values: IndexValues<'a>,
}

enum IndexValues<'a> {
    I32(Cow<'a, [i32]>),
    U32(Cow<'a, [u32]>),
    I64(Cow<'a, [i64]>),
}

impl<'a> HostIndices<'a> {
    /// Reads a tensor of any shape.
    pub fn read(name: &'static str, view: &View<'a>) -> Result<Self> {
        check_index_dtype(name, view)?;
        let values = match view.dtype() {
            DType::I32 => IndexValues::I32(view.read_to_host()?),
            DType::U32 => IndexValues::U32(view.read_to_host()?),
            _ => IndexValues::I64(view.read_to_host()?),
        };
        Ok(Self { values })
    }

    #[inline]
    pub fn get(&self, index: usize) -> i64 {
        match &self.values {
            IndexValues::I32(values) => values[index].into(),
            IndexValues::U32(values) => values[index].into(),
            IndexValues::I64(values) => values[index],
        }
    }

    /// Validates and returns the token range of `sequence`. `self` must be `qo_indptr`.
    #[inline]
    pub fn get_token_range(&self, sequence: usize) -> Result<Range<i64>> {
        let (start, end) = (self.get(sequence), self.get(sequence + 1));
        if end < start || (sequence == 0 && start != 0) {
            return Err(make_table_error(
                HIPTILE_FAULT_QO_INDPTR,
                sequence,
                [start, end, 0],
            ));
        }
        Ok(start..end)
    }

    /// Validates and returns the entry range of `sequence`. `self` must be `kv_indptr`.
    #[inline]
    pub fn get_entry_range(&self, sequence: usize) -> Result<Range<i64>> {
        let (start, end) = (self.get(sequence), self.get(sequence + 1));
        if start < 0 || end < start {
            return Err(make_table_error(
                HIPTILE_FAULT_KV_INDPTR,
                sequence,
                [start, end, 0],
            ));
        }
        Ok(start..end)
    }
}
