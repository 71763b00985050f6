"""The measurements of a sweep, and their tables."""

import statistics
from dataclasses import dataclass, field
from typing import Any, Literal

BINDINGS = ("rust", "c", "python")
SLOWDOWN_THRESHOLD = 1.1
"""The time ratio above which a row counts as slower."""
Metric = Literal["run_us", "call_us"]
METRICS: tuple[Metric, ...] = ("run_us", "call_us")


@dataclass
class Measurement:
    """The result of one candidate on one row."""

    run_us: float | None = None
    call_us: float | None = None
    error: str | None = None
    advantage: str = ""
    relative_error: float | None = None


@dataclass
class Result:
    """The measurements of one row."""

    workload: dict[str, Any]
    bench_result: dict[str, Any]
    """The row's entry in `hiptile bench --json`."""
    measurements: dict[str, Measurement] = field(default_factory=dict)

    def __post_init__(self) -> None:
        times = self.bench_result.get("time_us"), self.bench_result.get("call_us")
        self.measurements["rust"] = Measurement(
            *times, error=self.bench_result["failure"]
        )

    def get_times(self, metric: Metric) -> dict[str, float]:
        all_times = {
            name: getattr(measurement, metric)
            for name, measurement in self.measurements.items()
        }
        return {name: time for name, time in all_times.items() if time is not None}

    def find_fastest_peer(self, metric: Metric) -> str | None:
        times = self.get_times(metric)
        return min(times.keys() - BINDINGS, key=times.__getitem__, default=None)

    def compute_gap(self, metric: Metric) -> float | None:
        """The time of hiptile's slowest binding divided by that of the fastest peer."""
        times, peer = self.get_times(metric), self.find_fastest_peer(metric)
        binding_times = [times[binding] for binding in BINDINGS if binding in times]
        return max(binding_times) / times[peer] if peer and binding_times else None

    def has_failed(self) -> bool:
        return any(
            self.measurements[binding].error
            for binding in self.measurements.keys() & BINDINGS
        )

    def format_row(self) -> str:
        cells = [f"{self.bench_result['name']:32}"]
        for metric in METRICS:
            times, peer = self.get_times(metric), self.find_fastest_peer(metric)
            cells += [
                _format_cell(times.get(name), 8, 1) for name in (*BINDINGS, peer or "")
            ]
            cells += [
                f"{peer or '-':12}",
                _format_cell(self.compute_gap(metric), 5, 2),
                "|",
            ]
        cells += [
            _format_cell(self.bench_result.get(rate), 7, 1)
            for rate in ("tflops", "gbps")
        ]
        notes = [
            f"{name} {measurement.error}"
            for name, measurement in self.measurements.items()
            if measurement.error
        ]
        if (peer := self.find_fastest_peer("run_us")) and self.measurements[
            peer
        ].advantage:
            notes.append(f"peer's advantage: {self.measurements[peer].advantage}")
        return " ".join([*cells, "; ".join(notes)]).rstrip()


def _format_cell(value: float | None, width: int, decimals: int) -> str:
    return f"{'-' if value is None else format(value, f'.{decimals}f'):>{width}}"


def format_header() -> str:
    times = " ".join(f"{name:>8}" for name in (*BINDINGS, "peer")) + f" {'':12}   gap |"
    titles = f"{'':32} {'run, in us':{len(times)}} one-shot call, in us"
    return f"{titles}\n{'workload':32} {times} {times} TFLOP/s    GB/s"


def sort_by_gap(results: list[Result]) -> list[Result]:
    return sorted(results, key=lambda result: -(result.compute_gap("run_us") or 0))


def format_table(results: list[Result]) -> str:
    """The rows, largest gap first, and summary statistics."""
    lines = [format_header(), *(result.format_row() for result in sort_by_gap(results))]
    for metric in METRICS:
        if gaps := [gap for result in results if (gap := result.compute_gap(metric))]:
            lines.append(
                f"{metric.removesuffix('_us')}: of {len(gaps)} rows with a peer,"
                f" {sum(gap > SLOWDOWN_THRESHOLD for gap in gaps)} are over {SLOWDOWN_THRESHOLD - 1:.0%} slower;"
                f" the gaps' median is {statistics.median(gaps):.2f},"
                f" and their geometric mean {statistics.geometric_mean(gaps):.2f}"
            )
    return "\n".join(lines)


def format_scaling_table(results: list[Result]) -> str:
    """The time ratios of each `-batch-x10` and `-pool-x10` row to its base row."""
    rows = {result.bench_result["name"]: result.bench_result for result in results}
    lines = [f"{'growth':32}  work   run  plan  call"]
    for name, base in rows.items():
        for suffix, work_ratio in (("-batch-x10", 10), ("-pool-x10", 1)):
            scaled = rows.get(name + suffix)
            if scaled and not (base["failure"] or scaled["failure"]):
                ratios = [
                    scaled[key] / base[key] for key in ("time_us", "plan_us", "call_us")
                ]
                cells = " ".join(_format_cell(ratio, 5, 2) for ratio in ratios)
                note = (
                    "  more than the work"
                    if max(ratios) > SLOWDOWN_THRESHOLD * work_ratio
                    else ""
                )
                lines.append(f"{name + suffix:32} {work_ratio:5} {cells}{note}")
    return "\n".join(lines)


def create_chart_rows(results: list[Result], title: str) -> list[list[Any]]:
    """The run times of the rows that have a peer, in the format of benches/chart.py."""
    charted_results = [
        result
        for result in sort_by_gap(results)
        if result.compute_gap("run_us") and not result.has_failed()
    ]
    peers = sorted(
        {name for result in charted_results for name in result.get_times("run_us")}
        - set(BINDINGS)
    )
    rows: list[list[Any]] = [[title, "hiptile", *peers]]
    for result in charted_results:
        times = {
            name: round(time_us, 1)
            for name, time_us in result.get_times("run_us").items()
        }
        slowest_binding_us = max(times.get(binding, 0) for binding in BINDINGS)
        rows.append(
            [result.bench_result["name"], slowest_binding_us, *map(times.get, peers)]
        )
    return rows
