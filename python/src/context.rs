//! The framework and the stream on which a call orders its work.

use std::rc::Rc;

use hiptile::Stream;
use pyo3::prelude::*;

use crate::error::to_exception;
use crate::framework::Framework;

pub struct StreamContext<'py> {
    pub framework: Bound<'py, Framework>,
    pub stream: Rc<Stream>,
}

impl StreamContext<'_> {
    /// Orders later work on `self.stream` after the queued work of `producer`, a stream of the same device.
    pub fn wait_for_stream(&self, producer: &Stream) -> PyResult<()> {
        if *producer == *self.stream {
            return Ok(());
        }
        synchronize_stream(self.framework.py(), producer)
    }
}

/// Blocks, without the GIL, until `stream` is idle.
pub fn synchronize_stream(py: Python<'_>, stream: &Stream) -> PyResult<()> {
    py.detach(|| stream.synchronize()).map_err(to_exception)
}
