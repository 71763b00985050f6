//! Validates a custom boolean mask and copies it into a plan's workspace.

use std::borrow::Cow;

use crate::device::{Workspace, try_reserve};
use crate::{DType, Result, Stream, View};

/// A mask's bytes in row-major order.
pub(super) enum PackedMask<'a> {
    Host(Cow<'a, [u8]>),
    /// Contiguous, on the plan's stream.
    Device(View<'a>),
}

impl<'a> PackedMask<'a> {
    pub fn from_view(view: View<'a>, element_count: i64, stream: &Stream) -> Result<Self> {
        if !matches!(view.dtype(), DType::Bool | DType::U8) {
            return Err(view.make_dtype_error("mask", "it must be bool or u8"));
        }
        if view.descriptor().elements() != element_count {
            let expected =
                format!("the sequences' q_len * kv_len add up to {element_count} elements");
            return Err(view.make_shape_error("mask", expected));
        }
        if !view.device().is_cpu() {
            view.check_stream("mask", stream)?;
            if view.descriptor().is_packed() {
                return Ok(Self::Device(view));
            }
        }
        view.as_bytes().read_to_host().map(Self::Host)
    }

    /// Enqueues a copy to `offset` in `workspace`, which must be on the same stream and large enough.
    pub fn copy_to(self, workspace: &mut Workspace, offset: usize) -> Result<()> {
        match self {
            Self::Host(Cow::Owned(bytes)) => workspace.overwrite(offset, &bytes),
            Self::Host(Cow::Borrowed(bytes)) => {
                let mut staged = Vec::new();
                try_reserve(&mut staged, bytes.len())?;
                staged.extend_from_slice(bytes);
                workspace.overwrite(offset, &staged)
            }
            Self::Device(view) => {
                let (source, destination) =
                    (view.span().start, workspace.address() + offset as u64);
                let byte_count = view.descriptor().elements() as usize;
                // SAFETY: `view` is contiguous and on this stream, and `workspace` has `byte_count` bytes at `offset`.
                workspace.enqueue_use(|stream| unsafe {
                    stream.copy_on_device(source, destination, byte_count)
                })
            }
        }
    }
}
