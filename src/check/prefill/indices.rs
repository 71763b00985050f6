//! The page table and mask of a batch: as vectors that a check can corrupt, and as tensors.

use fastrand::Rng;

use crate::check::{Case, TableFormat};
use crate::descriptor::DynDescriptor;
use crate::{DType, Element, PageTable, Result, Stream, Tensor, View};

/// The indices and masks of a batch, for every table format.
#[derive(Debug, Clone, Default)]
pub struct BatchIndices {
    /// Prefix sums of `q_len`, `[batch_size + 1]`.
    pub qo_indptr: Vec<i64>,
    /// Offsets of the sequences in `kv_indices`, `[batch_size + 1]`.
    pub kv_indptr: Vec<i64>,
    /// Page ids. A page that no query attends to has an out-of-range id.
    pub kv_indices: Vec<i64>,
    /// The token count of each sequence's last page.
    pub kv_last_page_len: Vec<i64>,
    /// Each sequence's `kv_len`.
    pub seq_lens: Vec<i64>,
    /// Each sequence's mask, if the case has one.
    pub masks: Option<Vec<Vec<u8>>>,
}

impl BatchIndices {
    /// `page_ids` yields the physical pages of each sequence, with `None` for an unattended page.
    pub(super) fn new(
        case: &Case,
        page_ids: impl Iterator<Item = Vec<Option<usize>>>,
        pool_page_count: usize,
    ) -> Self {
        let padding_ids = [-1, pool_page_count as i64, i32::MAX.into(), i32::MIN.into()];
        let mut indices = Self {
            qo_indptr: vec![0],
            kv_indptr: vec![0],
            ..Self::default()
        };
        for (sequence, (&(q_len, kv_len), page_ids)) in
            case.sequences.iter().zip(page_ids).enumerate()
        {
            let get_entry = |(index, id): (usize, &Option<usize>)| {
                id.map_or(padding_ids[index % 4], |id| id as i64)
            };
            indices
                .kv_indices
                .extend(page_ids.iter().enumerate().map(get_entry));
            indices.kv_indptr.push(indices.kv_indices.len() as i64);
            indices
                .qo_indptr
                .push(indices.qo_indptr[sequence] + q_len as i64);
            let full_page_count = page_ids.len().saturating_sub(1);
            indices
                .kv_last_page_len
                .push((kv_len - full_page_count * case.page_size) as i64);
            indices.seq_lens.push(kv_len as i64);
        }
        indices
    }

    /// A batch of only `sequence`, with its queries starting at token 0.
    pub(super) fn select_sequence(&self, sequence: usize) -> Self {
        Self {
            qo_indptr: vec![0, self.qo_indptr[sequence + 1] - self.qo_indptr[sequence]],
            kv_indptr: self.kv_indptr[sequence..][..2].to_vec(),
            kv_indices: self.kv_indices.clone(),
            kv_last_page_len: vec![self.kv_last_page_len[sequence]],
            seq_lens: vec![self.seq_lens[sequence]],
            masks: self
                .masks
                .as_ref()
                .map(|masks| vec![masks[sequence].clone()]),
        }
    }
}

/// [`BatchIndices`] as tensors, with the format, index type and device that the case specifies.
#[derive(Debug)]
pub struct IndexTensors {
    format: TableFormat,
    qo_indptr: Tensor,
    table_tensors: Vec<Tensor>,
    mask: Option<Tensor>,
}

impl IndexTensors {
    pub(super) fn new(stream: &Stream, case: &Case, indices: &BatchIndices) -> Result<Self> {
        let stream = if case.tables_on_device {
            stream
        } else {
            Stream::cpu()
        };
        let upload_tensor = |values: &[i64], lengths: &[i64]| match case.has_i64_indices {
            true => Tensor::from_slice(stream, values, lengths),
            false => {
                let i32_values: Vec<_> = values.iter().map(|&value| value as i32).collect();
                Tensor::from_slice(stream, &i32_values, lengths)
            }
        };
        let upload_vector = |values: &[i64]| upload_tensor(values, &[values.len() as i64]);
        let BatchIndices {
            qo_indptr,
            kv_indptr,
            kv_indices,
            kv_last_page_len,
            seq_lens,
            masks,
        } = indices;
        let table_tensors = match case.table_format {
            TableFormat::Ragged => vec![upload_vector(kv_indptr)?],
            TableFormat::Csr if case.page_size == 1 => {
                vec![upload_vector(kv_indptr)?, upload_vector(kv_indices)?]
            }
            TableFormat::Csr => vec![
                upload_vector(kv_indptr)?,
                upload_vector(kv_indices)?,
                upload_vector(kv_last_page_len)?,
            ],
            TableFormat::Blocks => {
                let rows = kv_indptr
                    .windows(2)
                    .map(|range| &kv_indices[range[0] as usize..range[1] as usize]);
                let column_count = rows.clone().map(<[_]>::len).max().unwrap_or(0) + 1;
                let padded = rows.flat_map(|row| {
                    row.iter()
                        .copied()
                        .chain(std::iter::repeat(-1))
                        .take(column_count)
                });
                let lengths = [seq_lens.len() as i64, column_count as i64];
                vec![
                    upload_tensor(&padded.collect::<Vec<_>>(), &lengths)?,
                    upload_vector(seq_lens)?,
                ]
            }
        };
        let mask = masks
            .as_ref()
            .map(|masks| Tensor::upload(stream, (&masks.concat()).into()));
        Ok(Self {
            format: case.table_format,
            qo_indptr: upload_vector(qo_indptr)?,
            table_tensors,
            mask: mask.transpose()?,
        })
    }

    /// Copies the index tensors to non-contiguous layouts with negative strides. One stays on its stream;
    /// each of the others, and the mask, moves to the host with probability 1/2.
    pub(super) fn into_strided(mut self, rng: &mut Rng) -> Result<Self> {
        let same_device_index = rng.usize(..=self.table_tensors.len());
        let tensors = [&mut self.qo_indptr]
            .into_iter()
            .chain(&mut self.table_tensors);
        for (index, tensor) in tensors.enumerate() {
            let view = tensor.view();
            let stream = if index == same_device_index || rng.bool() {
                view.stream()
            } else {
                Stream::cpu()
            };
            *tensor = match view.dtype() {
                DType::I32 => upload_reversed_column_major::<i32>(stream, view)?,
                _ => upload_reversed_column_major::<i64>(stream, view)?,
            };
        }
        if let Some(mask) = self.mask.as_mut().filter(|_| rng.bool()) {
            *mask = Tensor::upload(Stream::cpu(), (&mask.to_vec::<u8>()?).into())?;
        }
        Ok(self)
    }

    /// Prefix sums of `q_len`.
    pub fn qo_indptr(&self) -> View<'_> {
        self.qo_indptr.view()
    }

    /// The page table.
    pub fn page_table(&self) -> PageTable<'_> {
        let view_tensor = |index: usize| self.table_tensors[index].view();
        match self.format {
            TableFormat::Csr if self.table_tensors.len() == 2 => {
                PageTable::csr_tokens(view_tensor(0), view_tensor(1))
            }
            TableFormat::Csr => PageTable::csr(view_tensor(0), view_tensor(1), view_tensor(2)),
            TableFormat::Blocks => PageTable::blocks(view_tensor(0), view_tensor(1)),
            TableFormat::Ragged => PageTable::ragged(view_tensor(0)),
        }
    }

    /// The mask, if the case has one.
    pub fn mask(&self) -> Option<View<'_>> {
        self.mask.as_ref().map(Tensor::view)
    }
}

/// Copies a vector or matrix to a reversed column-major layout with an element stride of -2.
fn upload_reversed_column_major<T: Element>(stream: &Stream, view: View<'_>) -> Result<Tensor> {
    let (values, lengths) = (view.to_vec::<T>()?, view.lengths());
    let strides = [-2, -2 * lengths[0]];
    let last_offset = 2 * values.len().saturating_sub(1);
    let layout = DynDescriptor::strided(lengths, &strides[..lengths.len()])?
        .with_offset(last_offset as i64)?;
    let mut memory = vec![T::zeroed(); last_offset + 1];
    for (offset, value) in layout.offsets().zip(values) {
        memory[offset as usize] = value;
    }
    Tensor::upload(stream, View::new(&memory, layout)?)
}
