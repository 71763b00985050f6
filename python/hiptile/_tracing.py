"""Detects PyTorch's tracers without importing torch, and names plans for the graphs they record."""

import importlib
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import _core
from ._frameworks import is_dispatch_subclass

_PLAIN_TYPES: set[type] = set()
"""The types that `is_traced` has classified, except dispatch subclasses."""

# PyTorch's state, which `_classify_type` binds: attribute look-ups would double the time of `is_traced`.
_is_jit_tracing: Callable[[], bool]
_python_dispatch: Any
_forward_ad: Any


def _classify_type(array_type: type) -> bool:
    """Whether `array_type` is a dispatch subclass. If not, it is added to `_PLAIN_TYPES`."""
    global _is_jit_tracing, _python_dispatch, _forward_ad
    if is_dispatch_subclass(array_type):
        return True
    import torch

    _is_jit_tracing = torch._C._is_tracing
    _python_dispatch = importlib.import_module("torch.utils._python_dispatch")
    _forward_ad = torch.autograd.forward_ad
    _PLAIN_TYPES.add(array_type)
    return False


def is_traced(array: Any) -> bool:
    """Whether a call with this first array must go through PyTorch's dispatcher.

    Tracers, dispatch modes, forward-mode AD and tensor subclasses do not observe a direct call of
    the extension. The tensors of vmap and torch.func need no test, since DLPack rejects them.
    """
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and (
        compiler.is_dynamo_compiling()
        or (type(array) not in _PLAIN_TYPES and _classify_type(type(array)))
        or _python_dispatch._is_in_torch_dispatch_mode
        or _is_jit_tracing()
        or _forward_ad._current_level >= 0
    )


def reject_recording(operation: str) -> None:
    """Raises if a tracer is active, since it would omit `operation`."""
    if not is_traced(None):
        return
    import torch
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    # Dynamo breaks its graph at the extension, and runs the call eagerly.
    if not torch.compiler.is_dynamo_compiling() and (
        torch.jit.is_tracing() or get_proxy_mode() is not None
    ):
        raise RuntimeError(
            f"hiptile cannot run {operation} under make_fx, torch.export or torch.jit.trace"
        )


# The random start prevents a graph saved by another process from matching a plan of this one.
_PLAN_KEYS = itertools.count(int.from_bytes(os.urandom(7), "little"))
PLAN_HANDLES: "weakref.WeakValueDictionary[int, PlanHandle]" = (
    weakref.WeakValueDictionary()
)
"""The live handles, by key."""


class PlanHandle:
    """Identifies a plan in an operator's arguments. It has a key only if `q` is a torch tensor."""

    key: int | None = None
    key_tensor: Any = None

    def __init__(self, plan: _core.Plan, q: Any) -> None:
        self.plan = plan
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(q, torch.Tensor):
            self.key = next(_PLAN_KEYS)
            PLAN_HANDLES[self.key] = self
            # Dynamo treats a tensor as a graph input, but would specialize on an integer.
            self.key_tensor = torch.full(
                (1,), self.key, dtype=torch.int64, device="cpu"
            )
