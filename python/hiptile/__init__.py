"""Paged attention on AMD GPUs, NVIDIA Hopper and the CPU, for any DLPack array."""

import importlib
from types import ModuleType

from ._cache import append_kv, merge_states
from ._core import __version__, get_arch_list, get_num_threads, set_num_threads
from ._errors import check_errors
from ._prefill import PrefillPlan, prefill
from ._table import PageTable
from ._views import (
    abs,
    add,
    all,
    any,
    argmax,
    argmin,
    clip,
    copy,
    cummax,
    cummin,
    cumprod,
    cumsum,
    div,
    exp,
    fma,
    geglu,
    gelu,
    log,
    logcumsumexp,
    logsumexp,
    max,
    maximum,
    mean,
    min,
    minimum,
    mul,
    neg,
    prod,
    sigmoid,
    silu,
    sqrt,
    sub,
    sum,
    swiglu,
    tanh,
    where,
)

__all__ = [
    "PageTable",
    "PrefillPlan",
    "__version__",
    "abs",
    "add",
    "all",
    "any",
    "append_kv",
    "argmax",
    "argmin",
    "check_errors",
    "clip",
    "copy",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "div",
    "exp",
    "fma",
    "geglu",
    "gelu",
    "get_arch_list",
    "get_num_threads",
    "log",
    "logcumsumexp",
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "merge_states",
    "min",
    "minimum",
    "mul",
    "neg",
    "prefill",
    "prod",
    "set_num_threads",
    "sigmoid",
    "silu",
    "sqrt",
    "sub",
    "sum",
    "swiglu",
    "tanh",
    "where",
]


def __getattr__(name: str) -> ModuleType:
    # These need torch, so they are loaded on first use.
    if name in ("aiter", "distributed", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
