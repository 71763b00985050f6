"""Hooks for what DLPack does not cover: streams, allocation and lifetimes. The extension calls them.

A framework is imported only after one of its arrays has been passed in.
"""

import functools
import gc
import operator
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from . import _core

_DLPACK_VERSION = (1, 0)
_NO_STREAM = -1
DTYPE_NAMES = {
    "bool": "bool",
    "u8": "uint8",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "u32": "uint32",
    "i64": "int64",
    "e4m3fn": "float8_e4m3fn",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2": "float8_e5m2",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
}
"""The frameworks' name for each hiptile dtype."""

IN_OPERATOR = ContextVar("IN_OPERATOR", default=False)
"""Whether the call comes from a torch operator, whose caller manages the tensors' lifetimes."""


class FrameworkHooks:
    """The hooks of any array API library. It has no current stream, so GPU calls synchronize."""

    has_exchange_api = False
    """Whether to try DLPack's C functions, which are faster than `export_dlpack`."""
    has_allocator = False
    """Whether `allocate_workspace` is implemented."""
    has_graph_pools = False
    """Whether memory that is allocated and freed during a capture stays reserved for the graph."""

    def export_dlpack(self, array: Any) -> Any:
        """A DLPack capsule whose data is valid on the current stream."""
        try:
            return array.__dlpack__(max_version=_DLPACK_VERSION)
        except TypeError:
            return array.__dlpack__()

    def get_current_stream(self, device_index: int) -> int:
        """The handle of the stream on which the framework would queue work now."""
        return 0

    def get_prechecks(self, array_type: type) -> list[Callable[[Any], Any]]:
        """Cheap predicates on an array. `get_rejection_reason` is called only if one is true."""
        return []

    def get_rejection_reason(self, array: Any) -> str | None:
        """Why the DLPack export of `array` would misrepresent it, or None if it would not."""
        return None

    def prepare_write(self, array: Any) -> bool:
        """Notifies the framework of an in-place write. Returns whether `array` is mutable."""
        return True

    def allocate_array(
        self, like: Any, shape: tuple[int, ...], dtype: str | None
    ) -> Any:
        """A new array on the device of `like`, with its dtype if `dtype` is None."""
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(f"a result of {type(like)} cannot be allocated; pass `out`")
        namespace = like.__array_namespace__()
        framework_dtype = (
            getattr(namespace, DTYPE_NAMES[dtype]) if dtype else like.dtype
        )
        return namespace.empty(shape, dtype=framework_dtype, device=like.device)

    def record_stream(self, arrays: tuple[Any, ...], device_index: int) -> bool:
        """Prevents reuse of `arrays` until the current stream's work completes, or returns False."""
        return False

    def allocate_workspace(
        self, device_index: int, size: int
    ) -> tuple[int, Any] | None:
        """The address and owner of `size` bytes on the current stream, or None if out of memory."""
        raise NotImplementedError

    def get_graph_resources(self, device_index: int) -> list[Any] | None:
        """A list that lives as long as the graph that the current stream is capturing, if known."""
        return None


class JaxHooks(FrameworkHooks):
    def allocate_array(
        self, like: Any, shape: tuple[int, ...], dtype: str | None
    ) -> Any:
        import jax

        # By default JAX would create a 32-bit array instead of a 64-bit one.
        with jax.enable_x64(True):
            return super().allocate_array(like, shape, dtype)

    def prepare_write(self, array: Any) -> bool:
        return False


class NumPyHooks(FrameworkHooks):
    def __init__(self) -> None:
        import numpy

        self._numpy = numpy

    def get_prechecks(self, array_type: type) -> list[Callable[[Any], Any]]:
        return [] if array_type is self._numpy.ndarray else [self._numpy.ma.is_masked]

    def get_rejection_reason(self, array: Any) -> str | None:
        return "has masked elements"

    def allocate_array(
        self, like: Any, shape: tuple[int, ...], dtype: str | None
    ) -> Any:
        return self._numpy.empty(shape, DTYPE_NAMES[dtype] if dtype else like.dtype)


class CuPyHooks(FrameworkHooks):
    has_allocator = True

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def export_dlpack(self, array: Any) -> Any:
        return array.__dlpack__(stream=_NO_STREAM)

    def get_current_stream(self, device_index: int) -> int:
        with self._cupy.cuda.Device(device_index):
            return int(self._cupy.cuda.get_current_stream().ptr)

    def allocate_array(
        self, like: Any, shape: tuple[int, ...], dtype: str | None
    ) -> Any:
        with like.device:
            return self._cupy.empty(shape, DTYPE_NAMES[dtype] if dtype else like.dtype)

    def record_stream(self, arrays: tuple[Any, ...], device_index: int) -> bool:
        # Its pool reuses memory in the order of the stream that allocated it, as for its own kernels.
        return True

    def allocate_workspace(
        self, device_index: int, size: int
    ) -> tuple[int, Any] | None:
        cuda = self._cupy.cuda
        try:
            with cuda.Device(device_index):
                memory = cuda.alloc(size)
        except cuda.memory.OutOfMemoryError:
            return None
        return memory.ptr, memory


class TorchHooks(FrameworkHooks):
    has_exchange_api = True
    has_allocator = True
    has_graph_pools = True

    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._streams: dict[tuple[int, int], Any] = {}
        self._graph_resources = weakref.WeakKeyDictionary[Any, list[Any]]()

    def export_dlpack(self, array: Any) -> Any:
        return self._torch.utils.dlpack.to_dlpack(array.detach())

    def get_current_stream(self, device_index: int) -> int:
        # `torch.cuda.current_stream` takes as long as the rest of a call.
        return int(self._torch._C._cuda_getCurrentRawStream(device_index))

    def get_prechecks(self, array_type: type) -> list[Callable[[Any], Any]]:
        return [operator.attrgetter("requires_grad"), self._torch.Tensor.is_neg]

    def get_rejection_reason(self, array: Any) -> str | None:
        if array.requires_grad and self._torch.is_grad_enabled():
            return "requires a gradient, but hiptile has no backward pass; use torch.no_grad()"
        if array.is_neg():
            return "is lazily negated; call resolve_neg() first"
        return None

    def prepare_write(self, array: Any) -> bool:
        self._torch.autograd.graph.increment_version(array)
        return True

    def allocate_array(
        self, like: Any, shape: tuple[int, ...], dtype: str | None
    ) -> Any:
        # Separate lengths are parsed faster than a tuple.
        if dtype is None and shape:
            return like.new_empty(*shape)
        framework_dtype = (
            getattr(self._torch, DTYPE_NAMES[dtype]) if dtype else like.dtype
        )
        return like.new_empty(shape, dtype=framework_dtype)

    def record_stream(self, arrays: tuple[Any, ...], device_index: int) -> bool:
        key = device_index, self.get_current_stream(device_index)
        # Inductor's CUDA graphs fail on a tensor with a recorded stream, and their tensors also
        # reach calls on the default stream. Other memory is reused in the order of its own stream.
        if key[1] == 0 or IN_OPERATOR.get():
            return True
        if key not in self._streams:
            self._streams[key] = self._torch.cuda.current_stream(device_index)
        for array in arrays:
            array.record_stream(self._streams[key])
        return True

    def allocate_workspace(
        self, device_index: int, size: int
    ) -> tuple[int, Any] | None:
        # These are the calls behind `torch.cuda.caching_allocator_alloc`, without its overhead.
        torch_c = self._torch._C
        if torch_c._cuda_getDevice() != device_index:
            with self._torch.cuda.device(device_index):
                return self.allocate_workspace(device_index, size)
        stream = torch_c._cuda_getCurrentRawStream(device_index)
        try:
            address = torch_c._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        except self._torch.OutOfMemoryError:
            return None
        return address, _core.Deleter(
            torch_c._cuda_cudaCachingAllocator_raw_delete, address
        )

    def get_graph_resources(self, device_index: int) -> list[Any] | None:
        graph = self._find_capturing_graph(device_index)
        if not isinstance(graph, self._torch.cuda.CUDAGraph):
            return None
        return self._graph_resources.setdefault(graph, [])

    def _find_capturing_graph(self, device_index: int) -> Any:
        cuda = self._torch.cuda
        if hasattr(cuda.CUDAGraph, "get_currently_capturing_graph"):
            try:
                with cuda.device(device_index):
                    return cuda.CUDAGraph.get_currently_capturing_graph()
            except RuntimeError:
                return None
        # PyTorch 2.11 lacks that function, so find the active `with torch.cuda.graph(...)`.
        graphs = [
            context.cuda_graph
            for context in gc.get_referrers(cuda.graph)
            if type(context) is cuda.graph
            and getattr(context, "capture_stream", None)
            == cuda.current_stream(device_index)
            and not _has_finished_capture(context.cuda_graph)
        ]
        return graphs[0] if len(graphs) == 1 else None


def _has_finished_capture(graph: Any) -> bool:
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


class TorchDispatchSubclassHooks(TorchHooks):
    """FakeTensor, DTensor and the like, whose storage need not contain their values."""

    has_exchange_api = False

    def export_dlpack(self, array: Any) -> Any:
        raise TypeError("it overrides __torch_dispatch__; pass a plain tensor")


def is_dispatch_subclass(array_type: Any) -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and torch.Tensor in array_type.__mro__
        and array_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


_HOOKS_BY_PACKAGE = {
    "cupy": CuPyHooks,
    "jax": JaxHooks,
    "jaxlib": JaxHooks,
    "numpy": NumPyHooks,
    "torch": TorchHooks,
}


@functools.cache
def _get_hooks(hooks_type: type[FrameworkHooks]) -> FrameworkHooks:
    return hooks_type()


class _FrameworkRegistry(dict[type, _core.Framework]):
    def __missing__(self, array_type: type) -> _core.Framework:
        packages = (base.__module__.partition(".")[0] for base in array_type.__mro__)
        matching_hooks = (
            _HOOKS_BY_PACKAGE[package]
            for package in packages
            if package in _HOOKS_BY_PACKAGE
        )
        hooks = _get_hooks(
            TorchDispatchSubclassHooks
            if is_dispatch_subclass(array_type)
            else next(matching_hooks, FrameworkHooks)
        )
        exchange_api = (
            getattr(array_type, "__dlpack_c_exchange_api__", None)
            if hooks.has_exchange_api
            else None
        )
        return self.setdefault(
            array_type, _core.Framework(array_type, hooks, exchange_api)
        )


FRAMEWORKS_BY_TYPE = _FrameworkRegistry()
"""The framework of each array type. The extension looks it up by this name."""
