"""Builds, tests and benchmarks hiptile on this machine's AMD GPU, and writes one Markdown report."""

import argparse
import math
import signal
import sys
import tempfile
from pathlib import Path

from . import REPOSITORY_ROOT
from .document import Report
from .steps import COMPILE_TIMEOUT_FACTOR, Runner, read_workload_names
from .system import collect_versions


def parse_arguments() -> argparse.Namespace:
    def resolve_path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser("scripts/report", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--out",
        type=resolve_path,
        default=REPOSITORY_ROOT / "target/report.md",
        metavar="FILE",
        help="by default, target/report.md",
    )
    add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help=f"for each step, 600 by default; compilation gets {COMPILE_TIMEOUT_FACTOR} times as long",
    )
    add_argument(
        "--checks",
        type=lambda text: text.split(","),
        metavar="TEXT,...",
        help="only the checks whose names contain one of these",
    )
    add_argument(
        "--tests",
        default="",
        metavar="TEXT",
        help="only the tests whose names contain this",
    )
    add_argument(
        "--workloads",
        type=resolve_path,
        metavar="FILE",
        help="prefill workloads, instead of those of `hiptile bench`",
    )
    options = parser.parse_args()
    if not 0 < options.timeout < math.inf:
        parser.error(
            f"--timeout is {options.timeout}, but it must be positive and finite"
        )
    if options.out.exists() and not options.out.is_file():
        parser.error(f"--out is {options.out}, which is not a regular file")
    if options.workloads:
        try:
            read_workload_names(options.workloads)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(
                f"{options.workloads} is not a list of named workloads: {error!r}"
            )
    return options


def main() -> int:
    options = parse_arguments()
    report = Report(options.out, collect_versions())
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        # nohup ignores SIGHUP.
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory() as directory:
                Runner(options, report, Path(directory)).run_all()
            report.is_complete = True
        finally:
            report.write_file()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"{report.format_summary()} The report is {options.out}")
    return 1 if report.has_failed() else 0
