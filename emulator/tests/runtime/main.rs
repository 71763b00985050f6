//! HIP's rules for execution order, captures, events and errors, through the C functions.

mod api;
mod capture;
#[path = "../common/child_process.rs"]
mod child_process;
#[allow(dead_code, reason = "only `compile_bundle_for` is used")]
#[path = "../common/mod.rs"]
mod common;
mod errors;
mod events;
mod ordering;
mod settings;

/// Runs `body` in a child process with gfx942 and `settings`.
fn run_with_settings(settings: &[(&str, &str)], body: impl FnOnce()) {
    child_process::run_in_child_process(&[&[("ARCH", "gfx942")], settings].concat(), body);
}
