"""The functions of include/hiptile.h, called through ctypes with prebuilt arguments."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p, pointer
from typing import Any

import torch
from timing import DTYPES

_DTYPE_NAMES = [
    "bf16",
    "f16",
    "f32",
    "i32",
    "i64",
    "bool",
    "e4m3fn",
    "e4m3fnuz",
    "e5m2",
    "u8",
    "f64",
]
_DTYPE_CODES = {DTYPES[name]: code for code, name in enumerate(_DTYPE_NAMES, 1)}


def _define_struct(**fields: Any) -> Any:
    return type("struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Tensor = _define_struct(
    data=c_void_p,
    dtype=c_int32,
    rank=c_int32,
    lengths=POINTER(c_int64),
    strides=POINTER(c_int64),
    backend=c_int32,
    index=c_int32,
)
_TensorPointer = POINTER(_Tensor)
_BATCH_FIELDS = (
    "qo_indptr kv_indptr kv_indices kv_last_page_len block_table seq_lens mask"
)
_Batch = _define_struct(**dict.fromkeys(_BATCH_FIELDS.split(), _TensorPointer))
_PlanOptions = _define_struct(
    causal=c_int32,
    window_left=POINTER(c_int64),
    window_right=POINTER(c_int64),
    kept_tokens=c_int64,
    batch_invariant=c_int32,
    capacity=c_void_p,
)
_RunOptions = _define_struct(
    scale=c_void_p,
    soft_cap=POINTER(c_float),
    sinks=_TensorPointer,
    alibi_slopes=_TensorPointer,
    q_value=c_void_p,
    q_scale=_TensorPointer,
    k_value=c_void_p,
    k_scale=_TensorPointer,
    v_value=c_void_p,
    v_scale=_TensorPointer,
)
_Operand = _define_struct(tensor=_TensorPointer, real=c_void_p, integer=c_void_p)


def _to_int64_array(values: Sequence[int]) -> Any:
    return (c_int64 * len(values))(*values)


def _describe_tensor(tensor: Any, flipped_axes: Sequence[int] = ()) -> Any:
    """A pointer to a `hiptile_tensor`, which keeps `tensor` alive."""
    data, strides = tensor.data_ptr(), list(tensor.stride())
    for axis in flipped_axes:
        data += (tensor.shape[axis] - 1) * strides[axis] * tensor.element_size()
        strides[axis] *= -1
    backend = 0 if tensor.is_cpu else 1 if torch.version.hip else 2
    shape = tensor.ndim, _to_int64_array(tensor.shape), _to_int64_array(strides)
    descriptor = _Tensor(data, _DTYPE_CODES[tensor.dtype], *shape, backend, 0)
    descriptor.owner = tensor
    return pointer(descriptor)


class CApi:
    """A loaded libhiptile.so. Its calls run on the default stream."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.hiptile_last_error.restype = ctypes.c_char_p

    def _bind(self, name: str, result: Any, *arguments: Any) -> Callable[[], Any]:
        function = functools.partial(
            getattr(self._library, f"hiptile_{name}"), *arguments
        )

        def call() -> Any:
            if function():
                raise RuntimeError(self._library.hiptile_last_error().decode())
            return result

        return call

    def bind_prefill(
        self,
        qkv_tensors: list[Any],
        index_tensors: dict[str, Any],
        plan_options: dict[str, Any],
        run_options: dict[str, Any],
        out: Any,
        lse: Any,
    ) -> tuple[Callable[[], Callable[[], Any]], Callable[[], Any]]:
        """Returns a function that creates a plan and binds its run, and the one-shot call."""
        qkv = (_Tensor * 3)()
        qkv.owners = [_describe_tensor(tensor) for tensor in qkv_tensors]
        qkv[:] = [owner.contents for owner in qkv.owners]
        c_batch = pointer(
            _Batch(
                **{
                    name: _describe_tensor(tensor)
                    for name, tensor in index_tensors.items()
                }
            )
        )
        left, right = (
            None if side is None else _to_int64_array([side])
            for side in plan_options.pop("window")
        )
        c_plan_options = pointer(
            _PlanOptions(window_left=left, window_right=right, **plan_options)
        )
        soft_cap = (
            pointer(c_float(run_options.pop("soft_cap")))
            if "soft_cap" in run_options
            else None
        )
        tensors = {
            name: _describe_tensor(tensor) for name, tensor in run_options.items()
        }
        c_run_options = pointer(_RunOptions(soft_cap=soft_cap, **tensors))
        outputs = (
            _describe_tensor(out),
            None if lse is None else _describe_tensor(lse),
            None,
        )

        def create_plan() -> Callable[[], Any]:
            handle = c_void_p()
            self._bind(
                "prefill_plan_create",
                None,
                qkv,
                c_batch,
                c_plan_options,
                None,
                pointer(handle),
            )()
            run = self._bind(
                "prefill_plan_run", out, handle, qkv, c_run_options, *outputs
            )
            weakref.finalize(run, self._library.hiptile_prefill_plan_destroy, handle)
            return run

        return create_plan, self._bind(
            "prefill", out, qkv, c_batch, c_plan_options, c_run_options, *outputs
        )

    def bind_view_operation(
        self,
        op: str,
        tensors: list[Any],
        flipped_axes: list[list[int]],
        options: dict[str, Any],
        out: Any,
    ) -> Callable[[], Any]:
        """Binds a scan, a reduction or an elementwise call, as selected by the Python `options`."""
        operands, axis = (
            list(map(_describe_tensor, tensors, flipped_axes)),
            options.get("axis"),
        )
        arguments: tuple[Any, ...]
        if "inclusive" in options:
            scan = (c_int32 * 2)(not options["inclusive"], options["reverse"])
            family, arguments = "scan", (*operands, c_int64(options["axis"]), scan)
        elif "axis" in options:
            family, arguments = (
                "reduce",
                (*operands, axis and _to_int64_array(axis), len(axis or []), 0),
            )
        else:
            operand_array = (_Operand * len(operands))(*map(_Operand, operands))
            family, arguments = "elementwise", (operand_array, len(operands))
        return self._bind(
            family, out, op.encode(), *arguments, _describe_tensor(out), None
        )
