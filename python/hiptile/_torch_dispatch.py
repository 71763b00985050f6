"""Defines torch operators, and decides whether a call's arguments can be passed to one.

A schema must have no `Tensor?[]` or `Scalar[]`, which torch.jit.trace cannot record.
"""

from collections.abc import Callable, Sequence
from numbers import Number
from types import NoneType
from typing import Any

import torch
from torch.autograd import forward_ad

from ._frameworks import IN_OPERATOR
from ._tracing import reject_recording


def define_operator(
    name: str, schema: str, mutated_names: tuple[str, ...], result_schema: str = "()"
) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        def run_operator(*arguments: Any) -> Any:
            token = IN_OPERATOR.set(True)
            try:
                return function(*arguments)
            finally:
                IN_OPERATOR.reset(token)

        return torch.library.custom_op(
            f"hiptile::{name}",
            run_operator,
            mutates_args=mutated_names,
            schema=f"({schema}) -> {result_schema}",
            # Inductor's graphs would replay a page table that the host has since changed.
            tags=(torch.Tag.cudagraph_unsafe,),
        )

    return decorate


def reject_gradients(**arrays: Any) -> None:
    for name, array in arrays.items():
        if not torch.is_tensor(array):
            continue
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"`{name}` requires a gradient, but hiptile has no backward pass"
            )
        if (
            forward_ad._current_level >= 0
            and forward_ad.unpack_dual(array).tangent is not None
        ):
            raise ValueError(
                f"`{name}` has a tangent, but hiptile has no forward-mode derivative"
            )


def can_dispatch(index_arrays: Sequence[Any] = (), **arguments: Any) -> bool:
    """Whether an operator accepts the arguments: tensors, numbers or None, and any `index_arrays`.

    If it does not, the caller calls the extension directly. This raises where that would drop
    a gradient or bypass a tracer.
    """
    reject_gradients(**arguments)
    has_tensor = False
    foreign_name = None
    for name, argument in arguments.items():
        if torch.is_tensor(argument):
            has_tensor = True
        elif not isinstance(argument, (Number, torch.SymInt, torch.SymFloat, NoneType)):
            foreign_name = name
    if foreign_name is None:
        return has_tensor
    if has_tensor or any(torch.is_tensor(array) for array in index_arrays):
        reject_recording(f"a call whose `{foreign_name}` is not a torch tensor")
    return False
