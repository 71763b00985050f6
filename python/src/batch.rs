//! Imports `qo_indptr` and the arrays of a `hiptile.PageTable`.

use hiptile::{PageTable, View};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::Object;
use crate::array::Array;
use crate::call::Call;
use crate::intern::intern;

enum TableArrays<'py> {
    Csr {
        kv_indptr: Array<'py>,
        kv_indices: Array<'py>,
        kv_last_page_len: Option<Array<'py>>,
    },
    Blocks {
        block_table: Array<'py>,
        seq_lens: Array<'py>,
    },
    Ragged {
        kv_indptr: Array<'py>,
    },
}

pub struct Batch<'py> {
    qo_indptr: Array<'py>,
    table: TableArrays<'py>,
}

impl<'py> Batch<'py> {
    pub fn import(
        call: &Call<'py>,
        qo_indptr: &Object<'py>,
        table: &Object<'py>,
    ) -> PyResult<Self> {
        let qo_indptr = call.import_indices("qo_indptr", qo_indptr)?;
        let format = table.getattr(intern!(call.py(), "_format"))?;
        let arrays = table.getattr(intern!(call.py(), "_arrays"))?;
        let arrays = arrays.cast::<PyTuple>()?;
        let import_array = |index, name| call.import_indices(name, &arrays.get_item(index)?);
        let table = match (format.extract()?, arrays.len()) {
            ("csr", array_count @ (2 | 3)) => TableArrays::Csr {
                kv_indptr: import_array(0, "kv_indptr")?,
                kv_indices: import_array(1, "kv_indices")?,
                kv_last_page_len: (array_count == 3)
                    .then(|| import_array(2, "kv_last_page_len"))
                    .transpose()?,
            },
            ("blocks", 2) => TableArrays::Blocks {
                block_table: import_array(0, "block_table")?,
                seq_lens: import_array(1, "seq_lens")?,
            },
            ("ragged", 1) => TableArrays::Ragged {
                kv_indptr: import_array(0, "kv_indptr")?,
            },
            (format, array_count) => {
                return Err(PyValueError::new_err(format!(
                    "`table` has format {format:?} and {array_count} arrays; create it with \
                     PageTable.csr, PageTable.blocks or PageTable.ragged"
                )));
            }
        };
        Ok(Self { qo_indptr, table })
    }

    pub fn qo_indptr(&self) -> View<'_> {
        *self.qo_indptr.view()
    }

    pub fn table(&self) -> PageTable<'_> {
        match &self.table {
            TableArrays::Csr {
                kv_indptr,
                kv_indices,
                kv_last_page_len,
            } => match kv_last_page_len {
                Some(lengths) => {
                    PageTable::csr(*kv_indptr.view(), *kv_indices.view(), *lengths.view())
                }
                None => PageTable::csr_tokens(*kv_indptr.view(), *kv_indices.view()),
            },
            TableArrays::Blocks {
                block_table,
                seq_lens,
            } => PageTable::blocks(*block_table.view(), *seq_lens.view()),
            TableArrays::Ragged { kv_indptr } => PageTable::ragged(*kv_indptr.view()),
        }
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array<'py>> {
        let table_arrays = match &self.table {
            TableArrays::Csr {
                kv_indptr,
                kv_indices,
                kv_last_page_len,
            } => [Some(kv_indptr), Some(kv_indices), kv_last_page_len.as_ref()],
            TableArrays::Blocks {
                block_table,
                seq_lens,
            } => [Some(block_table), Some(seq_lens), None],
            TableArrays::Ragged { kv_indptr } => [Some(kv_indptr), None, None],
        };
        table_arrays.into_iter().flatten().chain([&self.qo_indptr])
    }
}
