"""Times random prefill batches and views through Rust, C and Python, and the peer libraries.

See docs/sweep.md.
"""

import argparse
import csv
import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import traceback
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from isolation import Worker
from results import (
    Measurement,
    Result,
    create_chart_rows,
    format_header,
    format_scaling_table,
    format_table,
)

PACKAGES = ("torch", "numpy", "cupy", "fa3_fwd_interface", "flashinfer", "aiter")
FAMILIES = {"prefill": [], "views": ["--views"]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/sweep", description=__doc__)
    add_argument = parser.add_argument
    add_argument("--device", choices=["cpu", "cuda", "rocm"], default="cpu")
    add_argument("--seed", type=int, default=0, help="the seed of the random rows")
    add_argument("--count", type=int, default=50, help="rows of each family")
    add_argument(
        "--size", choices=["gpu", "cpu", "tiny"], help="by default, the device's"
    )
    add_argument("--family", choices=list(FAMILIES), help="by default, both")
    add_argument("--only", metavar="NAME,...", help="only these rows of a --family")
    add_argument(
        "--workloads", type=Path, help="a --family's rows, instead of random ones"
    )
    add_argument(
        "--peers",
        nargs="+",
        choices=PACKAGES,
        help="by default, all that are installed",
    )
    add_argument(
        "--timeout",
        type=float,
        default=1800,
        help="seconds for a row's Python, C and peers",
    )
    add_argument(
        "--command", default="hiptile", help="the hiptile command, for the Rust API"
    )
    add_argument("--library", type=os.path.abspath, help="libhiptile.so, for the C API")
    add_argument(
        "--compile",
        action="store_true",
        help="let torch.compile and FlashInfer compile",
    )
    add_argument(
        "--out", type=Path, default=Path("target/sweep"), help="the output directory"
    )
    options = parser.parse_args()
    if (options.only or options.workloads) and not options.family:
        parser.error("--only and --workloads need --family")
    if options.workloads and not options.workloads.is_file():
        parser.error(f"there is no file {options.workloads}")
    if not options.timeout > 0:
        parser.error(f"--timeout is {options.timeout}, but it must be positive")
    for package in ("hiptile", "torch", *(options.peers or [])):
        if not importlib.util.find_spec(package):
            parser.error(f"the Python package {package} is not installed")
    if not shutil.which(options.command):
        parser.error(f"there is no command {options.command}; name it with --command")
    if options.library and not os.path.isfile(options.library):
        parser.error(f"there is no library {options.library}")
    return options


def measure_rust_api(options: argparse.Namespace, family: str) -> list[Result]:
    """Draws or reads a family's rows, and times them with `hiptile bench`."""

    def run_hiptile(command: str, *arguments: Any) -> str:
        command_line = [
            options.command,
            command,
            *FAMILIES[family],
            *map(str, arguments),
        ]
        # If a row fails, the command exits with 1 and still prints every row.
        output = subprocess.run(
            command_line, stdout=subprocess.PIPE, text=True, check=False
        ).stdout
        return output or sys.exit(f"`hiptile {command}` gave no result")

    size = options.size or ("cpu" if options.device == "cpu" else "gpu")
    if options.workloads:
        workloads_json = options.workloads.read_text()
    else:
        workloads_json = run_hiptile(
            "draw", "--seed", options.seed, "--count", options.count, "--size", size
        )
    workload_path = options.out / f"{family}.json"
    workload_path.write_text(workloads_json)
    filter_arguments = ["--only", options.only] if options.only else []
    results_json = run_hiptile(
        "bench",
        workload_path,
        "--json",
        "--runs",
        9,
        "--device",
        options.device,
        *filter_arguments,
    )
    workloads = {workload["name"]: workload for workload in json.loads(workloads_json)}
    return [
        Result(workloads[bench_result["name"]], bench_result)
        for bench_result in json.loads(results_json)["workloads"]
    ]


def measure_in_worker(worker: Worker, *arguments: Any) -> dict[str, Measurement]:
    """Calls `measure_workload`. If that fails, it measures each candidate alone, to find which one failed."""

    def record_failure(error: Exception) -> Measurement:
        if isinstance(error, BrokenProcessPool):
            return Measurement(error="crashed or timed out")
        traceback.print_exception(error)
        return Measurement(error=f"failed with {error!r:.200}")

    try:
        return dict(worker.call("measure_workload", *arguments))
    except Exception as error:  # noqa: BLE001 (a peer may raise anything)
        row_failure = record_failure(error)
    try:
        names = worker.call("list_candidate_names", *arguments)
    except Exception as error:  # noqa: BLE001
        return {"python": record_failure(error)}
    measurements: dict[str, Measurement] = {}
    has_reproduced = False
    for name in names:
        try:
            measurements |= worker.call("measure_workload", *arguments, name)
        except Exception as error:  # noqa: BLE001
            measurements[name], has_reproduced = record_failure(error), True
    if not has_reproduced:
        # An intermittent failure may be hiptile's, so it must not be dropped.
        measurements["python"].error = f"or a peer {row_failure.error}, but not alone"
    return measurements


def main() -> int:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    peers = options.peers or [
        name
        for name in PACKAGES
        if importlib.util.find_spec(name)
        and (name != "aiter" or options.device == "rocm")
    ]
    if options.compile:
        peers.append("compile")
    else:
        os.environ["FLASHINFER_DISABLE_JIT"] = "1"
    # PyTorch calls an AMD GPU "cuda" too.
    device = "cpu" if options.device == "cpu" else "cuda"
    source = options.workloads.name if options.workloads else f"seed {options.seed}"
    print(
        f"{source} on {options.device}, compared with {', '.join(peers)}",
        flush=True,
    )

    worker = Worker(preload=device != "cpu", timeout_seconds=options.timeout)
    tables, failed_names = [], []
    for family in [options.family] if options.family else FAMILIES:
        results = measure_rust_api(options, family)
        compared_results = [
            result for result in results if result.workload.get("group") != "scaling"
        ]
        if family == "views" and device != "cpu":
            worker.call(
                "warm_up",
                [result.workload for result in compared_results],
                device,
                peers,
            )
        print(format_header(), file=sys.stderr)
        with open(options.out / f"{family}-results.jsonl", "w") as file:
            for result in results:
                if result in compared_results:
                    result.measurements |= measure_in_worker(
                        worker, result.workload, device, options.library, peers
                    )
                print(json.dumps(dataclasses.asdict(result)), file=file, flush=True)
                print(result.format_row(), file=sys.stderr)
        with open(options.out / f"sweep-{family}.csv", "w", newline="") as file:
            title = f"{'' if options.workloads else 'Random '}{family} on {options.device}, {source}"
            csv.writer(file, lineterminator="\n").writerows(
                create_chart_rows(compared_results, title)
            )
        tables.append(format_table(compared_results))
        if len(compared_results) < len(results):
            tables.append(format_scaling_table(results))
        failed_names += [
            result.bench_result["name"] for result in results if result.has_failed()
        ]
    print("", *tables, sep="\n\n")
    if failed_names:
        print(f"failed: {', '.join(failed_names)}", file=sys.stderr)
    return 1 if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())
