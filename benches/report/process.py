"""Runs one step in its own process group, with a timeout."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from typing import IO, Literal

from . import REPOSITORY_ROOT

KILL_TIMEOUT_SECONDS = 10
"""A process that is blocked in the GPU driver may not exit even after SIGKILL."""

Status = Literal["passed", "skipped", "failed", "crashed", "timed out", "interrupted"]


@dataclass
class Step:
    """One row of the report. Its status is `interrupted` until its process ends."""

    name: str
    status: Status = "interrupted"
    summary: str = ""
    command_line: str = ""
    seconds: float | None = None
    output: str = ""

    def has_failed(self) -> bool:
        return self.status not in ("passed", "skipped")


def run_process(
    step: Step,
    command: list[str],
    environment: dict[str, str],
    timeout_seconds: float,
    stdout: IO[str] | None = None,
) -> None:
    """Records the result of `command` in `step`. Its output includes stdout unless `stdout` is given."""
    step.command_line, start = shlex.join(command), time.monotonic()
    # A pipe would stay open as long as any descendant lives.
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout or log,
                stderr=log,
                cwd=REPOSITORY_ROOT,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            step.status, step.summary = "failed", str(error)
            return
        try:
            step.status, step.summary = _classify_exit(process.wait(timeout_seconds))
        except subprocess.TimeoutExpired:
            step.status, step.summary = "timed out", f"after {timeout_seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(KILL_TIMEOUT_SECONDS)
            step.seconds = time.monotonic() - start
            log.seek(0)
            step.output = log.read().decode(errors="replace")


def _classify_exit(exit_code: int) -> tuple[Status, str]:
    if exit_code < 0:
        return "crashed", f"signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return ("failed", f"exit code {exit_code}") if exit_code else ("passed", "")
