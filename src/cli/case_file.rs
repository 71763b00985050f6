//! Reads memory-mapped safetensors files, and serializes tensors to that format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use hiptile::descriptor::DynDescriptor;
use hiptile::device::Buffer;
use hiptile::{DType, Error, Stream, Tensor, View};
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::Result;

/// The safetensors dtype of each `DType`.
const DTYPES: [(DType, Dtype); 14] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::U32, Dtype::U32),
    (DType::I64, Dtype::I64),
    (DType::F8E4M3Fn, Dtype::F8_E4M3),
    (DType::F8E4M3Fnuz, Dtype::F8_E4M3FNUZ),
    (DType::F8E5M2, Dtype::F8_E5M2),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// A safetensors file whose header has been validated against the file size.
pub struct CaseFile {
    mmap: Mmap,
    header: Metadata,
}

/// A file's tensor on a device.
pub enum LoadedTensor<'a> {
    /// A view of the mapping, so that unused KV pages are never read from disk.
    Mapped(View<'a>),
    /// A copy, for a GPU or because the mapped data is misaligned.
    Copied(Tensor),
}

impl LoadedTensor<'_> {
    pub fn view(&self) -> View<'_> {
        match self {
            Self::Mapped(view) => *view,
            Self::Copied(tensor) => tensor.view(),
        }
    }
}

impl CaseFile {
    pub fn open(path: &Path) -> Result<Self> {
        if !fs::metadata(path)?.is_file() {
            return Err("it is not a regular file, so it cannot be memory-mapped".into());
        }
        // SAFETY: any bytes are valid elements, and plans validate their own copy of the page ids. As
        // with any mapped file, another process must not truncate it while it is mapped.
        let mmap = unsafe { Mmap::map(&File::open(path)?)? };
        let (_, header) =
            SafeTensors::read_metadata(&mmap).map_err(|error| format_parse_error(error, &mmap))?;
        Ok(Self { mmap, header })
    }

    pub fn list_tensor_names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn read_metadata(&self) -> BTreeMap<String, String> {
        self.header
            .metadata()
            .clone()
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    pub fn load_tensor(&self, name: &str, stream: &Stream) -> Result<LoadedTensor<'_>> {
        let info = self
            .header
            .info(name)
            .ok_or_else(|| format!("it has no tensor `{name}`"))?;
        let Some(&(dtype, _)) = DTYPES.iter().find(|pair| pair.1 == info.dtype) else {
            return Err(format!("`{name}` is {}, which hiptile does not read", info.dtype).into());
        };
        let data = &self.mmap[self.mmap.len() - self.header.data_len()..];
        let bytes = &data[info.data_offsets.0..info.data_offsets.1];
        let create_tensor = || -> Result<_, Error> {
            let lengths: Vec<_> = info.shape.iter().map(|&length| length as i64).collect();
            let descriptor = DynDescriptor::packed(&lengths)?;
            if stream.device().is_cpu() && bytes.as_ptr().addr().is_multiple_of(dtype.bytes()) {
                return View::from_bytes(bytes, dtype, descriptor).map(LoadedTensor::Mapped);
            }
            let mut buffer = Buffer::new(stream, bytes.len())?;
            buffer.write(0, bytes)?;
            Tensor::from_buffer(buffer, dtype, descriptor).map(LoadedTensor::Copied)
        };
        Ok(create_tensor().map_err(|error| format!("`{name}`: {error}"))?)
    }
}

/// Serializes packed `tensors` as a safetensors file.
pub fn serialize_tensors<const N: usize>(tensors: [(&str, Tensor); N]) -> Result<Vec<u8>> {
    let mut host_tensors = Vec::new();
    for (name, tensor) in tensors {
        let view = tensor.view();
        let dtype = DTYPES
            .iter()
            .find(|pair| pair.0 == view.dtype())
            .ok_or_else(|| {
                format!(
                    "`{name}` is {}, which safetensors does not support",
                    view.dtype()
                )
            })?
            .1;
        let shape: Vec<_> = view
            .lengths()
            .iter()
            .map(|&length| length as usize)
            .collect();
        let buffer = tensor.into_buffer();
        let bytes = buffer
            .view(DType::U8, DynDescriptor::packed(&[buffer.len() as i64])?)?
            .to_vec::<u8>()?;
        host_tensors.push((name, dtype, shape, bytes));
    }
    let views = host_tensors.iter().map(|(name, dtype, shape, bytes)| {
        TensorView::new(*dtype, shape.clone(), bytes).map(|view| (name, view))
    });
    Ok(safetensors::serialize(
        views.collect::<Result<Vec<_>, _>>()?,
        None,
    )?)
}

/// Formats `error` with its likely cause, such as truncation. `bytes` is the whole file.
fn format_parse_error(error: SafeTensorError, bytes: &[u8]) -> String {
    let file_size = bytes.len();
    match error {
        SafeTensorError::HeaderTooSmall => {
            format!("it has only {file_size} bytes, too few for a safetensors file")
        }
        SafeTensorError::HeaderTooLarge => {
            let first_bytes = bytes[..file_size.min(24)].escape_ascii();
            format!(
                "it is not a safetensors file: it starts with \"{first_bytes}\", not with a header's length"
            )
        }
        SafeTensorError::InvalidHeaderLength => {
            format!("it is truncated: it ends inside its header, after {file_size} bytes")
        }
        SafeTensorError::MetadataIncompleteBuffer => {
            format!(
                "it is truncated or has bytes appended: its header describes another size than its {file_size} bytes"
            )
        }
        error => format!("its header is invalid: {error}"),
    }
}
