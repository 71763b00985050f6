"""The commands that the report runs, and the interpretation of their output."""

import argparse
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

from . import REPOSITORY_ROOT, system
from .document import Report
from .process import Step, run_process

COMPILE_TIMEOUT_FACTOR = 6
"""The multiple of `--timeout` for the build, and for a workload on which aiter compiles its kernels."""
BUILD_COMMAND = (
    "cargo build --release --locked --keep-going --message-format json-render-diagnostics"
    " --package hiptile --package hiptile-python --features rocm --lib --bin hiptile --test hip_rules"
)
DEVICE_ARGUMENTS = ("--device", "rocm")


class Runner:
    """Runs the steps, and rewrites the report before each."""

    def __init__(
        self, options: argparse.Namespace, report: Report, temporary_directory: Path
    ) -> None:
        self._options, self._report = options, report
        self._temporary_directory = temporary_directory
        self._environment = os.environ | {"PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}
        self._artifacts: dict[str, str] = {}
        self._has_gpu = False

    def run_all(self) -> None:
        self._build()
        self._list_devices()
        self._run_checks()
        self._run_rust_tests()
        self._run_python_tests()
        self._run_benchmarks()

    def _run_step(
        self,
        name: str,
        *command: object,
        timeout_factor: float = 1,
        stdout: IO[str] | None = None,
    ) -> Step:
        step = Step(name)
        self._report.steps.append(step)
        self._report.write_file()
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        timeout_seconds = self._options.timeout * timeout_factor
        arguments = list(map(str, command))
        run_process(step, arguments, self._environment, timeout_seconds, stdout)
        return step

    def _run_step_for_stdout(
        self, name: str, *command: object, timeout_factor: float = 1
    ) -> tuple[Step, str]:
        with tempfile.TemporaryFile("w+", errors="replace") as file:
            step = self._run_step(
                name, *command, timeout_factor=timeout_factor, stdout=file
            )
            file.seek(0)
            return step, file.read()

    def _skip_step(self, name: str, reason: str) -> None:
        self._report.steps.append(Step(name, "skipped", reason))
        print(f"{name}: skipped: {reason}", file=sys.stderr)

    def _find_skip_reason(self, artifact: str, *packages: str) -> str | None:
        if artifact not in self._artifacts:
            return f"`{artifact}` was not built"
        if not self._has_gpu:
            return "there is no usable AMD GPU"
        missing = [name for name in packages if not importlib.util.find_spec(name)]
        return f"not installed: {', '.join(missing)}" if missing else None

    def _build(self) -> None:
        targets = system.select_targets(system.list_gpu_archs())
        targets = self._environment.setdefault("HIPTILE_ARCHS", targets)
        self._report.versions["Targets"] = targets or "all"
        step, messages = self._run_step_for_stdout(
            "build", *BUILD_COMMAND.split(), timeout_factor=COMPILE_TIMEOUT_FACTOR
        )
        for line in re.findall(r'(?m)^\{"reason": ?"compiler-artifact".*\}$', messages):
            message = json.loads(line)
            name = message["target"]["name"]
            if message["executable"]:
                self._artifacts[name] = message["executable"]
            elif name == "_core":
                self._artifacts[name] = message["filenames"][0]
                self._stage_python_package()
        if program := self._artifacts.get("hiptile"):
            self._report.versions["clang"] = system.read_clang_versions(Path(program))
        _print_result(step)

    def _stage_python_package(self) -> None:
        """Makes this build importable, ahead of any installed hiptile."""
        site = self._temporary_directory / "site"
        shutil.copytree(
            REPOSITORY_ROOT / "python/hiptile",
            site / "hiptile",
            ignore=shutil.ignore_patterns("*.so", "__pycache__"),
        )
        shutil.copy(self._artifacts["_core"], site / "hiptile/_core.abi3.so")
        paths = [str(site), os.environ.get("PYTHONPATH")]
        self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def _list_devices(self) -> None:
        if "hiptile" not in self._artifacts:
            return self._skip_step("devices", "`hiptile` was not built")
        step = self._run_step("devices", self._artifacts["hiptile"], "devices")
        if match := re.search(r"(?m)^rocm:0 \(.*", step.output):
            self._has_gpu, self._report.versions["GPU"] = True, match[0]
            self._report.is_emulated = "(emulated " in match[0]
        elif not step.has_failed():
            step.status = "failed"
            step.summary = _find_last_line(r"(no )?rocm", step.output)
        _print_result(step)

    def _run_checks(self) -> None:
        if reason := self._find_skip_reason("hiptile"):
            return self._skip_step("check", reason)
        command = [self._artifacts["hiptile"], "check", *DEVICE_ARGUMENTS]
        selections = self._options.checks
        if not selections:
            step, names = self._run_step_for_stdout("check --list", *command, "--list")
            _print_result(step)
            selections = dict.fromkeys(re.findall(r"(?m)^[\w-]+/", names))
        # A GPU memory fault aborts the process, so each group has its own.
        for selection in selections:
            step = self._run_step(f"check {selection}", *command, "--only", selection)
            _summarize_tests(step, r"\d+ passed, ")
            _print_result(step)

    def _run_rust_tests(self) -> None:
        name = "tests/hip_rules.rs"
        if reason := self._find_skip_reason("hip_rules"):
            return self._skip_step(name, reason)
        flags = ["--ignored", "--skip", "emulated", "--test-threads=1"]
        program = self._artifacts["hip_rules"]
        step = self._run_step(name, program, *flags, self._options.tests)
        _summarize_tests(step, "test result: ")
        _print_result(step)

    def _run_python_tests(self) -> None:
        reason = self._find_skip_reason("_core", "torch", "numpy", "pytest")
        reason = reason or _check_torch_has_rocm()
        flags = ["-v", "-ra", "-p", "no:cacheprovider", "-k", self._options.tests]
        for path in sorted(REPOSITORY_ROOT.glob("python/tests/test_gpu*.py")):
            name = str(path.relative_to(REPOSITORY_ROOT))
            if reason:
                self._skip_step(name, reason)
                continue
            step = self._run_step(name, sys.executable, "-m", "pytest", *flags, name)
            _summarize_tests(step, r"=+ .* in \d")
            _print_result(step)

    def _run_benchmarks(self) -> None:
        if reason := self._find_skip_reason("hiptile"):
            self._skip_step("bench", reason)
            return self._skip_step("comparison with aiter", reason)
        file_name = "emulated.json" if self._report.is_emulated else "gpu.json"
        path = self._options.workloads
        path = path or REPOSITORY_ROOT / "src/cli/workloads" / file_name
        for name in read_workload_names(path):
            self._run_bench(path, name)
        self._compare_with_aiter(path)

    def _run_bench(self, workload_path: Path, name: str) -> None:
        command = [self._artifacts["hiptile"], "bench", *DEVICE_ARGUMENTS, "--json"]
        step, stdout = self._run_step_for_stdout(
            f"bench {name}", *command, workload_path, "--only", name
        )
        # The runtime may print to stdout too.
        if match := re.search(r"(?ms)^\{$.*^\}$", stdout):
            (row,) = json.loads(match[0])["workloads"]
            if "time_us" in row:
                self._report.bench_rows.append(row)
            elif "could not allocate" in row["failure"]:
                step.status = "skipped"
            step.summary = row["failure"] or step.summary
        if step.has_failed():
            step.output = stdout + step.output
        _print_result(step)

    def _compare_with_aiter(self, workload_path: Path) -> None:
        name, is_emulated = "comparison with aiter", self._report.is_emulated
        workload_names = [row["name"] for row in self._report.bench_rows]
        reason = self._find_skip_reason("_core", "torch", "aiter")
        reason = reason or (None if is_emulated else _check_torch_has_rocm())
        if reason or not workload_names:
            return self._skip_step(name, reason or "no workload ran")
        output_directory = self._temporary_directory / "sweep"
        step = self._run_step(
            name,
            *(sys.executable, "benches/sweep", "--family", "prefill"),
            *("--device", "cpu" if is_emulated else "rocm", "--peers", "aiter"),
            *("--workloads", workload_path, "--only", ",".join(workload_names)),
            *("--command", self._artifacts["hiptile"], "--out", output_directory),
            *("--timeout", self._options.timeout * COMPILE_TIMEOUT_FACTOR),
            # The sweep's own timeout comes first. A hang takes two: with all candidates, then alone.
            timeout_factor=COMPILE_TIMEOUT_FACTOR * 2 + len(workload_names),
        )
        for path in output_directory.glob("*-results.jsonl"):
            # The last element is empty or incomplete.
            lines = path.read_text().split("\n")[:-1]
            self._report.sweep_rows += map(json.loads, lines)
        _print_result(step)


def read_workload_names(path: Path) -> list[str]:
    return [workload["name"] for workload in json.loads(path.read_text())]


def _print_result(step: Step) -> None:
    print(": ".join(filter(None, [step.status, step.summary])), file=sys.stderr)


def _check_torch_has_rocm() -> str | None:
    has_rocm = system.read_torch_versions().get("hip")
    return None if has_rocm else "the installed torch is not a ROCm build"


def _find_last_line(prefix_pattern: str, output: str) -> str:
    lines = [line for line in output.splitlines() if re.match(prefix_pattern, line)]
    return lines[-1].strip("= ") if lines else ""


def _summarize_tests(step: Step, prefix_pattern: str) -> None:
    """Uses the test runner's totals as the summary. A step in which no test ran is skipped."""
    totals = _find_last_line(prefix_pattern, step.output)
    if not totals or step.status not in ("passed", "failed"):
        return
    step.summary = totals
    # pytest fails if its filter selects no test.
    is_deselected = re.fullmatch(r"\d+ deselected in .*", totals)
    if is_deselected or not (
        step.has_failed() or re.search(r"[1-9]\d* passed", totals)
    ):
        reason = _find_last_line(r"SKIPPED|\S+ +skipped ", step.output)
        step.status, step.summary = "skipped", f"{totals}. {reason}".strip()
