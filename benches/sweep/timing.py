"""Times several implementations of one workload in interleaved rounds, and checks their results."""

import functools
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from results import Measurement

ROUND_COUNT, RUNS_PER_ROUND = 3, 3
SINGLE_RUN_THRESHOLD_US = {"cpu": 2e5, "cuda": 1e4}
"""A candidate that takes longer than this is run only once."""
THREAD_POOL_IDLE_WAIT_SECONDS = 0.01
"""How long the previous candidate's idle threads may spin."""

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "u32": torch.uint32,
    "i64": torch.int64,
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}


@dataclass
class Candidate:
    """One implementation of a workload."""

    run: Callable[[], Any]
    """Enqueues the work, with any planning done in advance, and returns the result."""
    check: Callable[[Any], str | None]
    """Returns an error message if a result is incorrect."""
    call_with_planning: Callable[[], Any] | None = None
    """As `run`, including planning, if `run` excludes it."""
    advantage: str = ""
    """How the candidate's workload is cheaper than the row specifies."""
    compute_error: Callable[[Any], float] | None = None
    """Returns a result's relative error against float64."""


CandidateFactories = dict[str, Callable[[], Candidate | None]]
"""The factory of each candidate. It returns None if the candidate does not support the workload."""


def compute_relative_error(actual: Any, expected: Any) -> float:
    """The relative L2 error."""
    expected = expected.double()
    return float((actual.double() - expected).norm() / expected.norm().clamp(min=1e-30))


def check_relative_error(actual: Any, expected: Any, tolerance: float) -> str | None:
    """Returns an error message if the relative L2 error exceeds `tolerance` or is NaN."""
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    error = compute_relative_error(actual, expected)
    return None if error <= tolerance else f"has an error of {error:.0e}"


def synchronize_device(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def measure_host_us(function: Callable[[], Any], device: str) -> float:
    """The wall-clock time of `function`, with the device synchronized before and after."""
    synchronize_device(device)
    start = time.perf_counter()
    function()
    synchronize_device(device)
    return (time.perf_counter() - start) * 1e6


@functools.cache
def _get_cache_flush_buffer() -> Any:
    return torch.zeros(128 << 20, dtype=torch.int32, device="cuda")


def measure_device_us(function: Callable[[], Any], device: str) -> float:
    """The device time of `function`. On a GPU it is enqueued behind a kernel that flushes the caches."""
    if device == "cpu":
        return measure_host_us(function, device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _get_cache_flush_buffer().max()
    start.record()
    function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def measure_candidates(
    factories: CandidateFactories, device: str
) -> dict[str, Measurement]:
    """Measures each candidate. An error that leaves the device unusable is raised, not recorded."""
    measurements: dict[str, Measurement] = {}
    candidates: dict[str, Candidate] = {}
    for name, create_candidate in factories.items():
        try:
            if candidate := create_candidate():
                out = candidate.run()
                message = candidate.check(out)
                relative_error = (
                    candidate.compute_error(out) if candidate.compute_error else None
                )
                del out
                if candidate.call_with_planning:
                    message = message or candidate.check(candidate.call_with_planning())
                measurements[name] = Measurement(
                    error=message,
                    advantage=candidate.advantage,
                    relative_error=relative_error,
                )
                candidates[name] = candidate
        except Exception as error:  # noqa: BLE001 (a peer may raise anything)
            traceback.print_exc()
            measurements[name] = Measurement(error=f"raised {error!r:.200}")
            synchronize_device(device)

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in candidates}
    for _ in range(ROUND_COUNT):
        for name, candidate in candidates.items():
            if device == "cpu":
                time.sleep(THREAD_POOL_IDLE_WAIT_SECONDS)
            for _ in range(RUNS_PER_ROUND):
                if any(
                    run_us > SINGLE_RUN_THRESHOLD_US[device]
                    for run_us, _ in times[name]
                ):
                    break
                run_us = call_us = measure_device_us(candidate.run, device)
                if candidate.call_with_planning or device != "cpu":
                    call_us = measure_host_us(
                        candidate.call_with_planning or candidate.run, device
                    )
                times[name].append((run_us, call_us))
    for name, pairs in times.items():
        medians = map(statistics.median, zip(*pairs, strict=True))
        measurements[name].run_us, measurements[name].call_us = medians
    return measurements
