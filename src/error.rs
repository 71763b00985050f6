//! The crate's error type.

use crate::descriptor::DescriptorError;
use crate::device::{Backend, Device};
use crate::tensor::DType;

/// The result type of hiptile's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of a rejected or failed call. Each message names the argument and its value.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each field is explained by its variant's message"
)]
pub enum Error {
    /// A descriptor is invalid, exceeds its allocation or overlaps itself.
    #[error(transparent)]
    Descriptor(#[from] DescriptorError),
    /// A tensor has the wrong rank or lengths.
    #[error("`{name}` has shape {lengths:?}, but {expected}")]
    Shape {
        name: &'static str,
        lengths: Vec<i64>,
        expected: String,
    },
    /// A tensor has the wrong element type.
    #[error("`{name}` is {dtype}, but {expected}")]
    Type {
        name: &'static str,
        dtype: DType,
        expected: String,
    },
    /// A tensor's address is not a multiple of its element size.
    #[error("{dtype} data at address {address:#x} is not aligned to {} bytes", dtype.bytes())]
    Misaligned { address: u64, dtype: DType },
    /// The tensors of one call are on different devices.
    #[error("`{name}` is on {found}, but the call runs on {expected}")]
    WrongDevice {
        name: &'static str,
        found: Device,
        expected: Device,
    },
    /// The tensors of one call belong to different streams of a device.
    #[error("`{name}` belongs to another stream of {device} than the call runs on")]
    WrongStream { name: &'static str, device: Device },
    /// One sequence's entries in `qo_indptr` or the page table are invalid.
    #[error("sequence {sequence}: {message}")]
    Sequence { sequence: usize, message: String },
    /// Entry `page` of a sequence's page list is an `id` outside `0..page_count`.
    #[error(
        "sequence {sequence}: its page {page} has id {id}, but the pool has {page_count} pages"
    )]
    PageId {
        sequence: usize,
        page: i64,
        id: i64,
        page_count: i64,
    },
    /// A scalar argument has an invalid value.
    #[error("`{name}` is {value}, but {expected}")]
    Argument {
        name: &'static str,
        value: String,
        expected: String,
    },
    /// Adds the name of a tensor argument to a `cause` whose message lacks it.
    #[error("`{name}`: {cause}")]
    Tensor {
        name: &'static str,
        cause: Box<Error>,
    },
    /// A size exceeds a documented limit.
    #[error("{quantity} is {value}, past the limit of {limit}")]
    Limit {
        quantity: &'static str,
        value: u128,
        limit: u128,
    },
    /// An allocation failed.
    #[error("could not allocate {bytes} bytes on {device}")]
    OutOfMemory { device: Device, bytes: u128 },
    /// A back end is disabled in this build, has no driver, or has no such device.
    #[error("no {backend} device: {reason}")]
    NoDevice { backend: Backend, reason: String },
    /// A call to the GPU's driver or runtime failed.
    #[error("{call} failed: {message}")]
    Driver { call: &'static str, message: String },
    /// The [interrupt hook](crate::set_interrupt_hook) stopped a CPU call.
    #[error("the call was interrupted, and its outputs hold unspecified values")]
    Interrupted,
}

impl Error {
    /// Returns [`Error::Limit`] if `value` exceeds `limit`.
    pub(crate) fn check_limit(quantity: &'static str, value: u128, limit: u128) -> Result<()> {
        if value > limit {
            Err(Self::Limit {
                quantity,
                value,
                limit,
            })
        } else {
            Ok(())
        }
    }
}
