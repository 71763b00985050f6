"""The functions that run in the subprocess of isolation.py."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attention
import torch
import views
from batch import Batch
from c_api import CApi
from results import Measurement
from timing import CandidateFactories, measure_candidates

_load_c_api = functools.cache(CApi)


def measure_workload(
    workload: dict[str, Any],
    device: str,
    library_path: str | None,
    peers: list[str],
    only: str | None = None,
) -> dict[str, Measurement]:
    """Measures `workload` through the Python and C bindings and with each peer, or with the candidate `only`."""
    factories = _list_candidates(workload, device, library_path, peers)
    return measure_candidates({only: factories[only]} if only else factories, device)


def list_candidate_names(*arguments: Any) -> list[str]:
    return list(_list_candidates(*arguments))


def _list_candidates(
    workload: dict[str, Any], device: str, library_path: str | None, peers: list[str]
) -> CandidateFactories:
    torch.manual_seed(0)
    c_api = _load_c_api(library_path) if library_path else None
    if "op" in workload:
        return views.list_candidates(views.ViewWorkload(workload, device), c_api, peers)
    return attention.list_candidates(Batch(workload, device), c_api, peers)


def warm_up(workloads: list[dict[str, Any]], device: str, peers: list[str]) -> None:
    """Compiles the CuPy and PyTorch kernels of `workloads` in parallel, since each takes about a second."""

    def compile_kernels(workload: dict[str, Any]) -> None:
        # `measure_workload` encounters the same error, and reports it.
        with contextlib.suppress(Exception):
            factories = views.list_candidates(
                views.ViewWorkload(workload, device), None, peers
            )
            for name in factories.keys() & {"torch", "cupy"}:
                factories[name]()

    with ThreadPoolExecutor(12) as threads:
        threads.map(compile_kernels, workloads)
    torch.cuda.empty_cache()
