//! The process's device, streams and events, and the submission of commands.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::capture::Capture;
use super::command::{Command, Operation, StreamError, run_commands};
use super::config::Config;
use super::error::*;
use super::events::Event;
use crate::Device;

/// A `hipStream_t` or a `hipEvent_t`. Handles are never reused, so a use after destroy is detected.
pub type Handle = usize;

pub const NULL_STREAM: Handle = 0;
/// `hipStreamLegacy` is 1 and `hipStreamPerThread` is 2. Both are emulated as the null stream.
const FIRST_HANDLE: Handle = 3;

pub fn generate_handle() -> Handle {
    static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);
    NEXT_HANDLE.fetch_add(1, Ordering::Relaxed)
}

/// Maps the aliases of the null stream to [`NULL_STREAM`].
pub fn resolve_stream(stream: Handle) -> Handle {
    if stream < FIRST_HANDLE {
        NULL_STREAM
    } else {
        stream
    }
}

#[derive(Default)]
pub struct Stream {
    /// Whether it was created without `hipStreamNonBlocking`. False for the null stream.
    pub is_blocking: bool,
    pub capture: Option<Capture>,
    /// Always `None` with immediate execution, so that no thread waits for another's kernel.
    pub last_command: Option<Arc<Command>>,
    pub error: StreamError,
}

/// No command runs while this is locked.
pub struct State {
    pub streams: BTreeMap<Handle, Stream>,
    pub events: BTreeMap<Handle, Event>,
    is_deferred: bool,
}

impl State {
    pub fn get_stream(&mut self, stream: Handle) -> HipResult<&mut Stream> {
        self.streams
            .get_mut(&resolve_stream(stream))
            .ok_or_else(|| {
                hipErrorContextIsDestroyed.with_diagnostic(format!("stream {stream} was destroyed"))
            })
    }

    /// Appends a command to `stream`, even if that is capturing. It also follows `dependencies`.
    ///
    /// The null stream and the blocking streams wait for each other (`getStream`, hip_context.cpp;
    /// `Device::WaitActiveStreams`, hip_device.cpp).
    pub fn enqueue_command(
        &mut self,
        stream: Handle,
        operation: Option<Operation>,
        mut dependencies: Vec<Arc<Command>>,
    ) -> HipResult<Arc<Command>> {
        if resolve_stream(stream) == NULL_STREAM {
            let blocking_streams = self.streams.values().filter(|other| other.is_blocking);
            dependencies.extend(blocking_streams.filter_map(|other| other.last_command.clone()));
        } else if self.get_stream(stream)?.is_blocking {
            dependencies.extend(self.streams[&NULL_STREAM].last_command.clone());
        }
        let is_deferred = self.is_deferred;
        let stream = self.get_stream(stream)?;
        dependencies.extend(stream.last_command.take());
        let command = Command::new(operation, dependencies, stream.error.clone());
        stream.last_command = is_deferred.then(|| command.clone());
        Ok(command)
    }
}

pub struct Runtime {
    pub config: Config,
    pub device: Device,
    state: Mutex<State>,
}

impl Runtime {
    pub fn new(config: Config) -> Self {
        let mut device = Device::new(config.gpu);
        device.disabled_checks.clone_from(&config.disabled_checks);
        let state = Mutex::new(State {
            streams: BTreeMap::from([(NULL_STREAM, Stream::default())]),
            events: BTreeMap::new(),
            is_deferred: config.is_deferred,
        });
        Self {
            config,
            device,
            state,
        }
    }

    pub fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Calls `enqueue`. With immediate execution, then waits for the command that it returns.
    pub fn submit_command(
        &self,
        enqueue: impl FnOnce(&mut State) -> HipResult<Option<Arc<Command>>>,
    ) -> HipResult {
        let command = enqueue(&mut self.lock_state())?;
        let command = command.filter(|_| !self.config.is_deferred);
        command.map_or(Ok(()), |command| command.wait(&self.device))
    }

    /// Appends `operation` to `stream`, or to the graph that it is capturing (`STREAM_CAPTURE`,
    /// hip_internal.hpp).
    pub fn submit_operation(&self, stream: Handle, operation: Operation) -> HipResult {
        self.submit_command(|state| match &mut state.get_stream(stream)?.capture {
            Some(capture) => capture.add_node(operation).map(|()| None),
            None => state
                .enqueue_command(stream, Some(operation), Vec::new())
                .map(Some),
        })
    }

    /// Runs the commands of all streams (`Device::SyncAllStreams`, hip_device.cpp). An error
    /// remains with its stream.
    pub fn wait_for_all_streams(&self) {
        let state = self.lock_state();
        let commands = state
            .streams
            .values()
            .filter_map(|stream| stream.last_command.clone());
        let commands = commands.collect();
        drop(state);
        run_commands(&self.device, commands);
    }
}
