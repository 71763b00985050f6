"""Converts options to and from operator arguments. A schema has no union or tuple types."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ._options import DEFAULTS_BY_KIND

_SCHEMAS_BY_KIND = {
    "flag": "bool {name}",
    "count": "SymInt {name}",
    "float": "float? {name}",
    "window": "SymInt? {name}_left, SymInt? {name}_right",
    "tensor": "Tensor? {name}",
    "scale": "Tensor? {name}, float? {name}_value",
}


def format_schema(kinds: Mapping[str, str]) -> str:
    """The schema of the arguments that `flatten_options` returns."""
    return ", ".join(
        _SCHEMAS_BY_KIND[kind].format(name=name) for name, kind in kinds.items()
    )


def flatten_options(kinds: Mapping[str, str], options: Mapping[str, Any]) -> list[Any]:
    """One or two arguments for each option of `kinds`, with defaults for those not in `options`."""
    arguments: list[Any] = []
    for name, kind in kinds.items():
        value = options.get(name, DEFAULTS_BY_KIND[kind])
        if kind == "flag":
            arguments.append(bool(value))
        elif kind == "window":
            left, right = value
            arguments += [left, right]
        elif kind == "tensor" and value is not None:
            arguments.append(torch.as_tensor(value))
        elif kind == "scale":
            is_number = value is not None and not torch.is_tensor(value)
            arguments += [None, float(value)] if is_number else [value, None]
        else:
            arguments.append(value)
    return arguments


def unflatten_options(
    kinds: Mapping[str, str], arguments: Sequence[Any]
) -> dict[str, Any]:
    """The inverse of `flatten_options`."""
    options = {}
    remaining = iter(arguments)
    for name, kind in kinds.items():
        value = next(remaining)
        if kind == "window":
            value = value, next(remaining)
        elif kind == "scale":
            number = next(remaining)
            value = number if value is None else value
        options[name] = value
    return options
