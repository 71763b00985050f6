"""The torch operators of the view operations, as in `_torch.py`."""

from typing import Any

import torch

from . import _core
from ._frameworks import DTYPE_NAMES
from ._torch_dispatch import can_dispatch, define_operator
from ._tracing import reject_recording


def _get_torch_dtype(name: str) -> Any:
    return getattr(torch, DTYPE_NAMES.get(name, name))


def _get_dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _copy_to_out(result: Any, out: Any, may_broadcast: bool = False) -> Any:
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"`out` is {out.dtype}, but it must be {result.dtype}")
    if out.shape != result.shape and not may_broadcast:
        raise ValueError(
            f"`out` has shape {out.shape}, but it must have {result.shape}"
        )
    return out.copy_(result)


_MAX_OPERANDS = 3


@define_operator(
    "elementwise",
    "str name, int operand_count, str? dtype, "
    "Tensor? a, Tensor? b, Tensor? c, Scalar a_number, Scalar b_number, Scalar c_number",
    (),
    "Tensor",
)
def _elementwise_operator(
    name: str, operand_count: int, dtype: str | None, *values: Any
) -> Any:
    pairs = zip(*_split_operands(operand_count, values), strict=True)
    operands = tuple(number if tensor is None else tensor for tensor, number in pairs)
    return _core.elementwise(name, operands, None, dtype)


def _split_operands(count: int, values: tuple[Any, ...]) -> tuple[Any, Any]:
    """The first `count` tensors and numbers among an operator's arguments."""
    return values[:count], values[_MAX_OPERANDS:][:count]


def _fake_elementwise(
    name: str, operand_count: int, dtype: str | None, *values: Any
) -> Any:
    tensors, numbers = _split_operands(operand_count, values)
    present_tensors = [tensor for tensor in tensors if tensor is not None]
    # The condition of `where` does not affect the result's dtype.
    first_value_index = int(name == "where")
    value_dtypes = [
        tensor.dtype for tensor in tensors[first_value_index:] if tensor is not None
    ]
    if dtype is not None:
        result_dtype = _get_torch_dtype(dtype)
    elif value_dtypes:
        result_dtype = value_dtypes[0]
    elif any(
        isinstance(number, float | torch.SymFloat)
        for number in numbers[first_value_index:]
    ):
        result_dtype = torch.float64
    else:
        result_dtype = (
            torch.bool
            if all(isinstance(number, bool) for number in numbers[first_value_index:])
            else torch.int64
        )
    return present_tensors[0].new_empty(
        torch.broadcast_shapes(*(tensor.shape for tensor in present_tensors)),
        dtype=result_dtype,
    )


def elementwise(
    name: str, operands: tuple[Any, ...], out: Any, dtype: str | None
) -> Any:
    padded = (*operands, 0, 0)[:_MAX_OPERANDS]
    if not can_dispatch(a=padded[0], b=padded[1], c=padded[2], out=out):
        return _core.elementwise(name, operands, out, dtype)
    tensors = [operand if torch.is_tensor(operand) else None for operand in padded]
    numbers = [0 if torch.is_tensor(operand) else operand for operand in padded]
    if all(tensor is None for tensor in tensors):
        reject_recording(f"`{name}` without a tensor operand")
        return _core.elementwise(name, operands, out, dtype)
    if name == "copy" and dtype is None and out is not None:
        dtype = _get_dtype_name(out.dtype)
    result = torch.ops.hiptile.elementwise(
        name, len(operands), dtype, *tensors, *numbers
    )
    return _copy_to_out(result, out, may_broadcast=True)


@define_operator(
    "reduce", "str name, Tensor x, int[]? axes, bool keepdims", (), "Tensor"
)
def _reduce_operator(name: str, x: Any, axes: list[int] | None, keepdims: bool) -> Any:
    return _core.reduce(name, x, axes, keepdims, None)


def _fake_reduce(name: str, x: Any, axes: list[int] | None, keepdims: bool) -> Any:
    shape = []
    for axis, length in enumerate(x.shape):
        if axes is not None and axis not in axes and axis - x.ndim not in axes:
            shape.append(length)
        elif keepdims:
            shape.append(1)
    return x.new_empty(
        shape,
        dtype=_get_torch_dtype(_core.get_result_dtype(name, _get_dtype_name(x.dtype))),
    )


def reduce(name: str, x: Any, axis: Any, keepdims: bool, out: Any) -> Any:
    if not can_dispatch(x=x, out=out):
        return _core.reduce(name, x, axis, keepdims, out)
    axes = [axis] if isinstance(axis, int) else axis
    return _copy_to_out(torch.ops.hiptile.reduce(name, x, axes, keepdims), out)


@define_operator(
    "scan", "str name, Tensor x, int axis, bool inclusive, bool reverse", (), "Tensor"
)
def _scan_operator(name: str, x: Any, axis: int, inclusive: bool, reverse: bool) -> Any:
    return _core.scan(name, x, axis, inclusive, reverse, None)


def _fake_scan(name: str, x: Any, *_: Any) -> Any:
    return _fake_reduce(name, x, [], False)


def scan(name: str, x: Any, axis: int, inclusive: bool, reverse: bool, out: Any) -> Any:
    if not can_dispatch(x=x, out=out):
        return _core.scan(name, x, axis, inclusive, reverse, out)
    return _copy_to_out(torch.ops.hiptile.scan(name, x, axis, inclusive, reverse), out)


_elementwise_operator.register_fake(_fake_elementwise)
_reduce_operator.register_fake(_fake_reduce)
_scan_operator.register_fake(_fake_scan)
