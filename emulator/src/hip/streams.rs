//! Creating, destroying and waiting for streams.

use super::entry_point::{OutParam, define_entry_points, write_output};
use super::error::*;
use super::runtime::{Handle, NULL_STREAM, Runtime, Stream, generate_handle, resolve_stream};

/// `hipStreamNonBlocking`.
const NON_BLOCKING: u32 = 1;

fn create_stream(runtime: &Runtime, out: OutParam<Handle>, flags: u32) -> HipResult {
    if flags > NON_BLOCKING {
        return Err(hipErrorInvalidValue);
    }
    let handle = generate_handle();
    write_output(out, handle)?;
    let stream = Stream {
        is_blocking: flags != NON_BLOCKING,
        ..Stream::default()
    };
    runtime.lock_state().streams.insert(handle, stream);
    Ok(())
}

define_entry_points! {
    fn hipStreamCreate(runtime, out: OutParam<Handle>) { create_stream(runtime, out, 0) }
    fn hipStreamCreateWithFlags(runtime, out: OutParam<Handle>, flags: u32) { create_stream(runtime, out, flags) }

    // It ends a capture (hip_stream.cpp), and waits for the last command (`HostQueue::terminate`,
    // rocclr/platform/commandqueue.cpp).
    fn hipStreamDestroy(runtime, stream: Handle) {
        if resolve_stream(stream) == NULL_STREAM {
            return Err(hipErrorInvalidHandle);
        }
        // The stream exists until its commands are complete, so that other threads wait for them too.
        let last_command = runtime.lock_state().get_stream(stream)?.last_command.clone();
        let result = last_command.map_or(Ok(()), |command| command.wait(&runtime.device));
        let _capture = runtime.lock_state().end_capture(stream);
        runtime.lock_state().streams.remove(&stream);
        result
    }

    // `hipStreamSynchronize_common`, hip_stream.cpp.
    fn hipStreamSynchronize(runtime, stream: Handle) {
        runtime.lock_state().check_can_synchronize(stream, "hipStreamSynchronize")?;
        let command = match resolve_stream(stream) {
            // The marker follows the commands of the blocking streams.
            NULL_STREAM => Some(runtime.lock_state().enqueue_command(stream, None, Vec::new())?),
            _ => runtime.lock_state().get_stream(stream)?.last_command.clone(),
        };
        command.map_or(Ok(()), |command| command.wait(&runtime.device))
    }

    // `hipStreamQuery_common`, hip_stream.cpp.
    fn hipStreamQuery(runtime, stream: Handle) {
        runtime.lock_state().check_can_synchronize(stream, "hipStreamQuery")?;
        let command = runtime.lock_state().get_stream(stream)?.last_command.clone();
        command.map_or(Ok(()), |command| command.query(&runtime.device))
    }
}
