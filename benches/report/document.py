"""The contents of the report, and their Markdown."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .process import Step
from .redaction import redact_text

AITER_PEERS = ("aiter-paged", "aiter-varlen")
COMPARISON_LEGEND = """\
Device times in microseconds, and relative errors against f64 on sampled rows, from Python on the same tensors.
`aiter-paged` is `mha_batch_prefill_func`. `aiter-varlen` is `flash_attn_varlen_func`, on K and V that were gathered beforehand.
The speedup is the time of aiter's fastest correct result divided by hiptile's."""


@dataclass
class Report:
    path: Path
    versions: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    bench_rows: list[dict[str, Any]] = field(default_factory=list)
    """The rows of `hiptile bench --json`."""
    sweep_rows: list[dict[str, Any]] = field(default_factory=list)
    """The lines of the sweep's `prefill-results.jsonl`."""
    is_emulated: bool = False
    is_complete: bool = False

    def has_failed(self) -> bool:
        return not self.is_complete or any(step.has_failed() for step in self.steps)

    def write_file(self) -> None:
        """Replaces the file atomically and durably, since a GPU hang may need a reboot."""
        temporary_path = self.path.with_name(f".{self.path.name}.{os.getpid()}")
        try:
            with open(temporary_path, "w", encoding="utf-8") as file:
                file.write(redact_text("\n\n".join(self._list_blocks())) + "\n")
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self.path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def format_summary(self) -> str:
        counts = Counter(step.status for step in self.steps)
        verdict = "Failed" if self.has_failed() else "Passed"
        totals = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{verdict if self.is_complete else 'Incomplete'}. Steps: {totals}."

    def _list_blocks(self) -> list[str]:
        blocks = ["# hiptile on an AMD GPU", f"**{self.format_summary()}**"]
        if self.is_emulated:
            blocks.append(
                "The GPU is emulated, and PyTorch runs on the CPU. No time below is a GPU's."
            )
        blocks += [
            _format_table(["Component", "Version"], self.versions.items()),
            "## Steps",
            _format_table(
                ["Step", "Result", "Seconds", "Summary"],
                map(_list_step_cells, self.steps),
            ),
        ]
        if self.bench_rows:
            header = [
                "Workload",
                "us",
                "TFLOP/s",
                "GB/s",
                "Plan us",
                "Call us",
                "Error",
            ]
            table = _format_table(header, map(_list_bench_cells, self.bench_rows))
            blocks += ["## hiptile bench", table]
        if self.sweep_rows:
            header = ["Workload"]
            for name in ("hiptile", *AITER_PEERS):
                header += [f"{name} us", "Error"]
            table = _format_table(
                [*header, "Speedup", "Notes"], map(_list_sweep_cells, self.sweep_rows)
            )
            blocks += ["## Comparison with aiter", COMPARISON_LEGEND, table]
        if failed_steps := [step for step in self.steps if step.has_failed()]:
            blocks.append("## Failures")
            for step in failed_steps:
                blocks += [f"### {step.name}: {step.status}", _format_output(step)]
        blocks.append("## Other output")
        return blocks + [
            f"<details><summary>{step.name}</summary>\n\n{_format_output(step)}\n\n</details>"
            for step in self.steps
            if step.output and not step.has_failed()
        ]


def _format_table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    def escape_cell(cell: str) -> str:
        return re.sub(r"[|<\\]", r"\\\g<0>", " ".join(cell.split()))

    return "\n".join(
        f"| {' | '.join(map(escape_cell, row))} |"
        for row in (header, ["---"] * len(header), *rows)
    )


def _format_output(step: Step) -> str:
    text = f"$ {step.command_line}\n{step.output}".rstrip()
    fence = "`" + max(["``", *re.findall("`+", text)], key=len)
    return f"{fence}\n{text}\n{fence}"


def _format_number(value: float | None, number_format: str = ".1f") -> str:
    return "-" if value is None else format(value, number_format)


def _list_step_cells(step: Step) -> list[str]:
    status = f"**{step.status}**" if step.has_failed() else step.status
    return [step.name, status, _format_number(step.seconds), step.summary]


def _list_bench_cells(row: dict[str, Any]) -> list[str]:
    keys = ("time_us", "tflops", "gbps", "plan_us", "call_us")
    error = _format_number(row.get("error"), ".1e")
    return [
        row["name"],
        *(_format_number(row.get(key)) for key in keys),
        f"**{error}, failed**" if row["failure"] else error,
    ]


def _list_sweep_cells(row: dict[str, Any]) -> list[str]:
    cells, notes, correct_times = [row["workload"]["name"]], [], {}
    for name in ("hiptile", *AITER_PEERS):
        measurement = row["measurements"].get("python" if name == "hiptile" else name)
        measurement = measurement or {"error": "was not run on these options"}
        cells += [
            _format_number(measurement.get("run_us")),
            _format_number(measurement.get("relative_error"), ".1e"),
        ]
        if measurement["error"]:
            notes.append(f"{name} {measurement['error']}")
        else:
            correct_times[name] = measurement["run_us"]
    hiptile_us, speedup = correct_times.pop("hiptile", None), None
    if hiptile_us and correct_times:
        speedup = min(correct_times.values()) / hiptile_us
    return [*cells, _format_number(speedup, ".2f"), "; ".join(notes)]
