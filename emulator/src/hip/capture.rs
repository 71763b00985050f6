//! Stream capture, and the calls that it prohibits.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::command::Operation;
use super::entry_point::{OutParam, define_entry_points, write_output};
use super::error::*;
use super::graphs::Graph;
use super::runtime::{Handle, NULL_STREAM, State, generate_handle, resolve_stream};

/// `hipStreamCaptureMode`.
#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(i32)]
enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

thread_local! {
    static THREAD_CAPTURE_MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) };
}

/// One stream's part in a capture.
pub struct Capture {
    id: u64,
    graph: Arc<Graph>,
    /// The mode and thread of `hipStreamBeginCapture`, or `None` if the stream joined by an event.
    origin: Option<(CaptureMode, ThreadId)>,
    pub is_invalidated: bool,
    /// The indices of the nodes on which the stream's next node depends.
    pub last_nodes: Vec<usize>,
}

impl Capture {
    pub fn add_node(&mut self, operation: Operation) -> HipResult {
        if self.is_invalidated {
            return Err(hipErrorStreamCaptureInvalidated);
        }
        self.last_nodes = vec![
            self.graph
                .add_node(operation, std::mem::take(&mut self.last_nodes)),
        ];
        Ok(())
    }
}

impl State {
    /// Fails if `is_conflicting` is true for any capture, and invalidates those captures.
    fn reject_captures(
        &mut self,
        operation: &str,
        is_conflicting: impl Fn(Handle, &Capture) -> bool,
    ) -> HipResult {
        let mut result = Ok(());
        for (&handle, stream) in &mut self.streams {
            if let Some(capture) = stream
                .capture
                .as_mut()
                .filter(|capture| is_conflicting(handle, capture))
            {
                capture.is_invalidated = true;
                let message = format!("{operation} invalidates the capture of stream {handle}");
                result = Err(hipErrorStreamCaptureUnsupported.with_diagnostic(message));
            }
        }
        result
    }

    /// Fails during any capture, in any mode (`CHECK_SUPPORTED_DURING_CAPTURE`, hip_internal.hpp).
    pub fn check_no_stream_is_capturing(&mut self, operation: &str) -> HipResult {
        self.reject_captures(operation, |_, _| true)
    }

    /// Fails if `stream` is capturing.
    pub fn check_not_capturing(&mut self, stream: Handle, operation: &str) -> HipResult {
        self.get_stream(stream)?;
        self.reject_captures(operation, |handle, _| handle == stream)
    }

    /// Fails if the thread's capture mode prohibits allocating, freeing and synchronizing now
    /// (`CHECK_STREAM_CAPTURE_SUPPORTED`, hip_internal.hpp).
    pub fn check_capture_mode(&mut self, operation: &str) -> HipResult {
        use CaptureMode::*;
        self.reject_captures(operation, |_, capture| {
            match (THREAD_CAPTURE_MODE.get(), capture.origin) {
                (Relaxed, _) | (_, None | Some((Relaxed, _))) => false,
                (Global, Some((Global, _))) => true,
                (_, Some((_, thread_id))) => thread_id == thread::current().id(),
            }
        })
    }

    /// Fails if a capture prohibits waiting for `stream` (`Stream::StreamCaptureOngoing`,
    /// hip_stream.cpp).
    pub fn check_can_synchronize(&mut self, stream: Handle, operation: &str) -> HipResult {
        if resolve_stream(stream) == NULL_STREAM {
            return Ok(());
        }
        self.check_not_capturing(stream, operation)?;
        self.check_capture_mode(operation)
    }

    /// Makes `stream` part of the capture of `source_stream`, after that capture's `nodes`
    /// (`hipStreamWaitEvent_common`, hip_stream.cpp).
    pub fn join_capture(
        &mut self,
        stream: Handle,
        source_stream: Handle,
        nodes: &[usize],
    ) -> HipResult {
        if resolve_stream(stream) == NULL_STREAM {
            return Err(hipErrorInvalidHandle);
        }
        let source = self.get_stream(source_stream)?.capture.as_ref();
        let source = source.expect("`end_capture` detaches the captured events");
        let (id, graph) = (source.id, source.graph.clone());
        let capture = self.get_stream(stream)?.capture.get_or_insert(Capture {
            id,
            graph,
            origin: None,
            is_invalidated: false,
            last_nodes: Vec::new(),
        });
        if capture.id != id {
            return Err(hipErrorStreamCaptureMerge);
        }
        capture.last_nodes.extend(nodes);
        Ok(())
    }

    /// Removes the capture of `stream`, and of all joined streams if it is the origin. Their
    /// captured events no longer refer to a stream (`Stream::EndCapture`, hip_stream.cpp).
    pub fn end_capture(&mut self, stream: Handle) -> Option<Capture> {
        let capture = self.streams.get_mut(&stream)?.capture.take()?;
        if capture.origin.is_some() {
            for other in self.streams.values_mut() {
                other.capture.take_if(|other| other.id == capture.id);
            }
        }
        for event in self.events.values_mut() {
            let stream = self.streams.get(&event.stream);
            if stream.is_some_and(|stream| stream.capture.is_none())
                && event.captured_nodes.take().is_some()
            {
                event.stream = NULL_STREAM;
            }
        }
        Some(capture)
    }

    /// The capture of `stream`. The null stream cannot be queried while a blocking stream is
    /// capturing (`hipStreamIsCapturing_common`, hip_graph.cpp).
    fn query_capture(&mut self, stream: Handle) -> HipResult<Option<&Capture>> {
        let mut blocking_streams = self.streams.values().filter(|other| other.is_blocking);
        if resolve_stream(stream) == NULL_STREAM
            && blocking_streams
                .any(|other| get_capture_status(other.capture.as_ref()) == STATUS_ACTIVE)
        {
            return Err(hipErrorStreamCaptureImplicit);
        }
        Ok(self.get_stream(stream)?.capture.as_ref())
    }
}

/// `hipStreamCaptureStatusActive`.
pub const STATUS_ACTIVE: c_int = 1;

/// The `hipStreamCaptureStatus`: none, active or invalidated.
pub fn get_capture_status(capture: Option<&Capture>) -> c_int {
    capture.map_or(0, |capture| {
        STATUS_ACTIVE + c_int::from(capture.is_invalidated)
    })
}

define_entry_points! {
    fn hipThreadExchangeStreamCaptureMode(_, mode: Option<&mut c_int>) {
        let mode = mode.ok_or(hipErrorInvalidValue)?;
        *mode = THREAD_CAPTURE_MODE.replace(CaptureMode::from_repr(*mode).ok_or(hipErrorInvalidValue)?) as c_int;
        Ok(())
    }

    // `hipStreamBeginCapture_common`, hip_graph.cpp.
    fn hipStreamBeginCapture(runtime, stream: Handle, mode: c_int) {
        if resolve_stream(stream) == NULL_STREAM {
            return Err(hipErrorStreamCaptureUnsupported);
        }
        let origin = Some((CaptureMode::from_repr(mode).ok_or(hipErrorInvalidValue)?, thread::current().id()));
        let mut state = runtime.lock_state();
        let capture = &mut state.get_stream(stream)?.capture;
        if capture.is_some() {
            return Err(hipErrorIllegalState);
        }
        let id = generate_handle() as u64;
        *capture = Some(Capture { id, graph: Arc::default(), origin, is_invalidated: false, last_nodes: Vec::new() });
        Ok(())
    }

    // `hipStreamEndCapture_common`, hip_graph.cpp.
    fn hipStreamEndCapture(runtime, stream: Handle, out: OutParam<*const Graph>) {
        let out = out.ok_or(hipErrorInvalidValue)?.write(std::ptr::null());
        let mut state = runtime.lock_state();
        let capture = state.get_stream(stream)?.capture.as_ref().ok_or(hipErrorIllegalState)?;
        let (mode, thread_id) = capture.origin.ok_or(hipErrorStreamCaptureUnmatched)?;
        if mode != CaptureMode::Relaxed && thread_id != thread::current().id() {
            return Err(hipErrorStreamCaptureWrongThread);
        }
        let capture = state.end_capture(stream).expect("the stream is capturing");
        // Dropping the graph calls the destructors of its user objects.
        drop(state);
        if capture.is_invalidated {
            return Err(hipErrorStreamCaptureInvalidated);
        }
        if capture.graph.find_leaf_nodes().iter().any(|leaf| !capture.last_nodes.contains(leaf)) {
            return Err(hipErrorStreamCaptureUnjoined);
        }
        *out = Arc::into_raw(capture.graph);
        Ok(())
    }

    fn hipStreamIsCapturing(runtime, stream: Handle, status: OutParam<c_int>) {
        write_output(status, get_capture_status(runtime.lock_state().query_capture(stream)?))
    }

    fn hipStreamGetCaptureInfo_v2(
        runtime, stream: Handle, status: OutParam<c_int>, id: OutParam<u64>, graph: OutParam<*const Graph>,
        dependencies: *mut c_void, dependency_count: *mut c_void
    ) {
        if !dependencies.is_null() || !dependency_count.is_null() {
            return Err(hipErrorInvalidValue.with_diagnostic("a capture's dependencies are not emulated"));
        }
        let mut state = runtime.lock_state();
        let capture = state.query_capture(stream)?;
        if let Some(capture) = capture.filter(|capture| !capture.is_invalidated) {
            // Both outputs are optional.
            let _ = (write_output(id, capture.id), write_output(graph, Arc::as_ptr(&capture.graph)));
        }
        write_output(status, get_capture_status(capture))
    }
}
