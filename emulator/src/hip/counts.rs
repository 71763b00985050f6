//! The destinations of a launch's counts: a thread's buffer, and the file `HIPTILE_EMULATOR_COUNTS`.

use std::cell::Cell;
use std::ffi::c_char;
use std::io::Write;
use std::sync::Mutex;
use std::{env, fs, mem, ptr};

use super::entry_point::get_runtime;
use super::error::*;
use crate::{Device, Kernel, LaunchConfig};

/// One line of JSON for each launch that a thread submitted since `hiptileEmulatorStartCounts`.
pub type CountsBuffer = &'static Mutex<String>;

thread_local! {
    static COUNTS_BUFFER: Cell<Option<CountsBuffer>> = const { Cell::new(None) };
}

pub fn get_counts_buffer() -> Option<CountsBuffer> {
    COUNTS_BUFFER.get()
}

/// Runs `kernel`, and appends its counts to `buffer` and to the file if those are set.
pub fn launch_with_counts(
    device: &Device,
    kernel: &Kernel,
    mut config: LaunchConfig,
    arguments: &[&[u8]],
    buffer: Option<CountsBuffer>,
) -> HipResult {
    let path = env::var_os("HIPTILE_EMULATOR_COUNTS");
    config.collect_performance_counters = path.is_some() || buffer.is_some();
    let Some(report) = device.launch(kernel, &config, arguments)? else {
        return Ok(());
    };
    let line =
        serde_json::to_string(&report).expect("a report has only serializable fields") + "\n";
    if let Some(buffer) = buffer {
        buffer.lock().unwrap().push_str(&line);
    }
    let Some(path) = path else { return Ok(()) };
    let file = fs::File::options().create(true).append(true).open(&path);
    file.and_then(|mut file| file.write_all(line.as_bytes()))
        .map_err(|error| {
            hipErrorLaunchFailure.with_diagnostic(format!("{}: {error}", path.display()))
        })
}

/// Starts collecting the counts of this thread's launches.
#[unsafe(no_mangle)]
extern "C" fn hiptileEmulatorStartCounts() {
    COUNTS_BUFFER.set(Some(Box::leak(Box::default())));
}

/// Waits for all streams, stops collecting counts, and returns one line of JSON per launch, or null
/// if collection was not started.
#[unsafe(no_mangle)]
extern "C" fn hiptileEmulatorTakeCounts() -> *const c_char {
    let (Ok(runtime), Some(buffer)) = (get_runtime(), COUNTS_BUFFER.take()) else {
        return ptr::null();
    };
    runtime.wait_for_all_streams();
    leak_c_string(mem::take(&mut *buffer.lock().unwrap())).as_ptr()
}
