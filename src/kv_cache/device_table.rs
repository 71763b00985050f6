//! A page table in GPU memory, whose values are validated by the kernels that read it.

use super::batch::KvCacheShape;
use super::page_table::{HostIndices, PageTable, PageTableFormat};
use super::{MAX_PAGE_INDICES, errors};
use crate::abi::{hiptile_indices, hiptile_table};
use crate::device::{Workspace, try_reserve};
use crate::{DType, Error, Result, Stream, View};

/// Keeps the indices of an indptr within 32 bits.
const MAX_SEQUENCES: u128 = 1 << 31;

/// A batch's index tensors on one stream. Only their shapes and dtypes have been validated.
#[derive(Debug)]
pub(crate) struct DeviceTable {
    pub abi: hiptile_table,
    /// Device copies of the index tensors that were on the host.
    uploads: Workspace,
}

impl DeviceTable {
    /// Whether at least one index tensor is on the GPU `stream`, and the rest are on it or on the host.
    pub fn is_applicable(qo_indptr: &View<'_>, table: &PageTable<'_>, stream: &Stream) -> bool {
        let views = list_index_tensors(qo_indptr, table).into_iter().flatten();
        let mut gpu_views = views.filter(|view| !view.device().is_cpu()).peekable();
        gpu_views.peek().is_some() && gpu_views.all(|view| view.stream() == stream)
    }

    /// The tensors must satisfy [`is_applicable`](Self::is_applicable). `token_count` is the length of `q`.
    pub fn new(
        qo_indptr: &View<'_>,
        table: &PageTable<'_>,
        cache_shape: KvCacheShape,
        token_count: u32,
        stream: &Stream,
    ) -> Result<Self> {
        let batch_size = table.check_shapes(qo_indptr, cache_shape.page_size)?;
        Error::check_limit("the number of sequences", batch_size as u128, MAX_SEQUENCES)?;
        if qo_indptr.device().is_cpu() {
            let host_indptr = HostIndices::read("qo_indptr", qo_indptr)?;
            (0..batch_size)
                .try_for_each(|sequence| host_indptr.get_token_range(sequence).map(drop))?;
        }
        let views @ [_, _, page_indices, _] = list_index_tensors(qo_indptr, table);
        let page_index_count = page_indices.map_or(cache_shape.page_count.into(), |page_indices| {
            page_indices.descriptor().elements()
        });
        Error::check_limit(
            "the number of page ids",
            page_index_count as u128,
            MAX_PAGE_INDICES,
        )?;
        let entries_per_row = page_indices.map_or(page_index_count, |page_indices| {
            page_indices.lengths()[page_indices.lengths().len() - 1]
        });

        let mut upload_bytes = Vec::new();
        let mut lowered = [hiptile_indices::default(); 4];
        for (lowered, view) in lowered.iter_mut().zip(views) {
            match view {
                Some(view) if view.device().is_cpu() => {
                    *lowered = stage_indices(*view, &mut upload_bytes)?
                }
                Some(view) => *lowered = lower_indices(*view),
                None => {}
            }
        }
        let mut uploads = Workspace::new(stream)?;
        if !upload_bytes.is_empty() {
            uploads.reserve_and_upload(&upload_bytes, 0)?;
        }
        for (lowered, view) in lowered.iter_mut().zip(views) {
            if view.is_some_and(|view| view.device().is_cpu()) {
                lowered.origin += uploads.address();
            }
        }
        let [qo_indptr, indptr, page_indices, lengths] = lowered;
        let abi = hiptile_table {
            qo_indptr,
            indptr,
            ids: page_indices,
            lengths,
            errors: errors::get_error_record_address(stream.device())?,
            // Only a block table with zero rows can exceed the limit.
            entries: entries_per_row.min(MAX_PAGE_INDICES as i64) as u32,
            sequences: batch_size as u32,
            tokens: token_count,
            pool_pages: cache_shape.page_count,
            page_size: cache_shape.page_size,
            unused: 0,
        };
        Ok(Self { abi, uploads })
    }

    /// Calls `launch`, which enqueues kernels that read the table.
    pub fn enqueue(&mut self, launch: impl FnOnce(&hiptile_table) -> Result<()>) -> Result<()> {
        self.uploads.enqueue_use(|_| launch(&self.abi))
    }
}

/// Returns the tensors in the field order of [`hiptile_table`].
fn list_index_tensors<'a>(
    qo_indptr: &'a View<'a>,
    table: &'a PageTable<'a>,
) -> [Option<&'a View<'a>>; 4] {
    let [indptr, page_indices, lengths] = match &table.format {
        PageTableFormat::Csr {
            indptr,
            indices,
            last_page_len,
        } => [Some(indptr), Some(indices), last_page_len.as_ref()],
        PageTableFormat::Blocks { table, seq_lens } => [None, Some(table), Some(seq_lens)],
        PageTableFormat::Ragged { indptr } => [Some(indptr), None, None],
    };
    [Some(qo_indptr), indptr, page_indices, lengths]
}

pub(crate) fn lower_indices(view: View<'_>) -> hiptile_indices {
    let lowered = view.make_strided4();
    let (row_stride, stride) = match view.lengths() {
        [_, _] => (lowered.strides[0], lowered.strides[1]),
        _ => (0, lowered.strides[0]),
    };
    hiptile_indices {
        origin: lowered.origin,
        row_stride,
        stride,
        bytes: view.dtype().bytes() as u32,
        is_unsigned: (view.dtype() == DType::U32).into(),
    }
}

/// Appends the host tensor `view` to `upload_bytes`. The result's `origin` is an offset into that buffer.
pub(crate) fn stage_indices(view: View<'_>, upload_bytes: &mut Vec<u8>) -> Result<hiptile_indices> {
    let origin = upload_bytes.len() as u64;
    let mut append = |bytes: &[u8]| {
        try_reserve(upload_bytes, bytes.len()).map(|()| upload_bytes.extend_from_slice(bytes))
    };
    match view.dtype() {
        DType::I32 => append(bytemuck::cast_slice(&view.read_to_host::<i32>()?))?,
        DType::U32 => append(bytemuck::cast_slice(&view.read_to_host::<u32>()?))?,
        _ => append(bytemuck::cast_slice(&view.read_to_host::<i64>()?))?,
    }
    let stride = view.dtype().bytes() as i64;
    Ok(hiptile_indices {
        origin,
        row_stride: match *view.lengths() {
            [row_count, column_count] if row_count > 1 => column_count * stride,
            _ => 0,
        },
        stride,
        ..lower_indices(view)
    })
}
