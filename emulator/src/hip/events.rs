//! Events. An event stores the stream that recorded it, and later calls test that stream's current
//! state (`hipEventRecord_common`, hip_event.cpp).

use std::sync::Arc;

use super::capture::{STATUS_ACTIVE, get_capture_status};
use super::command::Command;
use super::entry_point::{OutParam, define_entry_points, write_output};
use super::error::*;
use super::runtime::{Handle, NULL_STREAM, Runtime, State, generate_handle, resolve_stream};

/// `hipEventDisableTiming`.
const DISABLE_TIMING: u32 = 2;

#[derive(Clone, Default)]
pub struct Event {
    /// The stream of the last record, which may have been destroyed.
    pub stream: Handle,
    /// If the capture of `stream` recorded the event, the indices of the nodes that precede it.
    pub captured_nodes: Option<Vec<usize>>,
    /// The last record outside a capture.
    marker: Option<Arc<Command>>,
    has_timing: bool,
}

impl State {
    fn get_event(&mut self, event: Handle) -> HipResult<&mut Event> {
        self.events.get_mut(&event).ok_or_else(|| {
            hipErrorInvalidHandle.with_diagnostic(format!("event {event} is null or was destroyed"))
        })
    }
}

fn create_event(runtime: &Runtime, out: OutParam<Handle>, flags: u32) -> HipResult {
    let handle = generate_handle();
    write_output(out, handle)?;
    let event = Event {
        has_timing: flags & DISABLE_TIMING == 0,
        ..Event::default()
    };
    runtime.lock_state().events.insert(handle, event);
    Ok(())
}

/// Returns the marker of the event `handle`, if the host may wait for it now.
///
/// Follows `hipEventSynchronize` and, from ROCm 7.2.1, `checkEventCaptureRestrictions` (hip_event.cpp).
fn get_marker_for_host_wait(
    runtime: &Runtime,
    handle: Handle,
    function: &str,
) -> HipResult<Option<Arc<Command>>> {
    let mut state = runtime.lock_state();
    let Event {
        stream,
        captured_nodes,
        marker,
        ..
    } = state.get_event(handle)?.clone();
    if stream == NULL_STREAM {
        return Ok(marker);
    }
    let Some(recording_stream) = state.streams.get_mut(&stream) else {
        return Err(hipErrorContextIsDestroyed.with_diagnostic(format!(
            "{function} of event {handle} is a use after free: HIP dereferences stream {stream}, which was destroyed"
        )));
    };
    let allows_uncaptured = runtime.config.version.can_synchronize_uncaptured_events();
    if let Some(capture) = &mut recording_stream.capture
        && !capture.is_invalidated
        && (captured_nodes.is_some() || !allows_uncaptured)
    {
        capture.is_invalidated = true;
        return Err(hipErrorCapturedEvent.with_diagnostic(format!(
            "{function} of event {handle} invalidates the capture of stream {stream}, which recorded it"
        )));
    }
    match allows_uncaptured {
        true => state.check_capture_mode(function)?,
        false => state.check_can_synchronize(stream, function)?,
    }
    Ok(marker)
}

define_entry_points! {
    fn hipEventCreate(runtime, out: OutParam<Handle>) { create_event(runtime, out, 0) }
    fn hipEventCreateWithFlags(runtime, out: OutParam<Handle>, flags: u32) { create_event(runtime, out, flags) }

    fn hipEventDestroy(runtime, event: Handle) {
        let mut state = runtime.lock_state();
        state.get_event(event)?;
        state.events.remove(&event);
        Ok(())
    }

    fn hipEventRecord(runtime, event: Handle, stream: Handle) {
        runtime.submit_command(|state| {
            let capture = state.get_stream(stream)?.capture.as_ref().filter(|capture| !capture.is_invalidated);
            let captured_nodes = capture.map(|capture| capture.last_nodes.clone());
            let marker = match captured_nodes {
                Some(_) => None,
                None => Some(state.enqueue_command(stream, None, Vec::new())?),
            };
            let event = state.get_event(event)?;
            (event.stream, event.captured_nodes) = (resolve_stream(stream), captured_nodes);
            event.marker = marker.clone().or(event.marker.take());
            Ok(marker)
        })
    }

    // `hipStreamWaitEvent_common`, hip_stream.cpp.
    fn hipStreamWaitEvent(runtime, stream: Handle, event: Handle, flags: u32) {
        if flags != 0 {
            return Err(hipErrorInvalidValue.with_diagnostic(format!("flags {flags} are not emulated")));
        }
        runtime.submit_command(|state| {
            let event = state.get_event(event)?.clone();
            // The event of a destroyed stream is complete.
            let Some(recording_stream) = state.streams.get(&event.stream) else { return Ok(None) };
            if let Some(nodes) = &event.captured_nodes {
                return state.join_capture(stream, event.stream, nodes).map(|()| None);
            }
            // The capture remains valid.
            if get_capture_status(recording_stream.capture.as_ref()) == STATUS_ACTIVE {
                return Err(hipErrorStreamCaptureIsolation);
            }
            // If `stream` is capturing, its graph does not depend on the event.
            state.enqueue_command(stream, None, Vec::from_iter(event.marker)).map(Some)
        })
    }

    fn hipEventSynchronize(runtime, event: Handle) {
        let marker = get_marker_for_host_wait(runtime, event, "hipEventSynchronize")?;
        marker.map_or(Ok(()), |marker| marker.wait(&runtime.device))
    }

    fn hipEventQuery(runtime, event: Handle) {
        let marker = get_marker_for_host_wait(runtime, event, "hipEventQuery")?;
        marker.map_or(Ok(()), |marker| marker.query(&runtime.device))
    }

    // `Event::elapsedTime`, hip_event.cpp.
    fn hipEventElapsedTime(runtime, milliseconds: OutParam<f32>, start: Handle, end: Handle) {
        let get_time = |event| {
            let event = runtime.lock_state().get_event(event)?.clone();
            let marker = event.marker.filter(|_| event.has_timing).ok_or(hipErrorInvalidHandle)?;
            marker.get_completion_time().ok_or(hipErrorNotReady)
        };
        write_output(milliseconds, (get_time(end)? - get_time(start)?).as_secs_f32() * 1e3)
    }
}
