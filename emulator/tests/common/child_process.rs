//! Runs a test in its own process, because HIP's state and the emulator's settings are process-wide.

use std::process::Command;
use std::{env, thread};

const IS_CHILD: &str = "HIPTILE_TEST_IS_CHILD_PROCESS";

/// Runs the calling test again in a child process that calls `body`, and returns that process's
/// stderr. Each of `settings` is a suffix of `HIPTILE_EMULATOR_` and its value.
pub fn run_in_child_process(settings: &[(&str, &str)], body: impl FnOnce()) -> String {
    if env::var_os(IS_CHILD).is_some() {
        body();
        return String::new();
    }
    let thread = thread::current();
    let test_name = thread
        .name()
        .expect("the test harness names the thread after the test");
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([test_name, "--exact", "--include-ignored", "--no-capture"]);
    command
        .env(IS_CHILD, "1")
        .env_remove("HIPTILE_EMULATOR_EXECUTION");
    for (suffix, value) in settings {
        command.env(format!("HIPTILE_EMULATOR_{suffix}"), value);
    }
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    assert!(
        output.status.success() && stdout.contains(" 1 passed"),
        "{stdout}{stderr}"
    );
    stderr
}
