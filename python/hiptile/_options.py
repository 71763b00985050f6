"""The option tables of the Rust library, which map each keyword to its kind."""

import inspect
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeVar

from ._core import PLAN_OPTION_KINDS, RUN_OPTION_KINDS

_Function = TypeVar("_Function", bound=Callable[..., Any])

PREFILL_OPTION_KINDS = {
    name: kind
    for name, kind in (PLAN_OPTION_KINDS | RUN_OPTION_KINDS).items()
    if kind != "capacity"
}
"""The options of a call that both plans and runs."""

DEFAULTS_BY_KIND: dict[str, Any] = {
    "flag": False,
    "count": 0,
    "float": None,
    "window": (None, None),
    "tensor": None,
    "scale": None,
    "capacity": None,
}


def check_option_names(
    function_name: str, names: Iterable[str], supported_names: Container[str]
) -> None:
    """Raises Python's `TypeError` for an unexpected keyword, as the extension does."""
    for name in names:
        if name not in supported_names:
            raise TypeError(
                f"{function_name}() got an unexpected keyword argument '{name}'"
            )


def expand_signature(
    option_types: type, kinds: Mapping[str, str]
) -> Callable[[_Function], _Function]:
    """Makes `help` and `inspect.signature` list each option of `kinds` instead of `**options`.

    The function keeps `**options`, so that a call pays only for the keywords that it passes.
    `option_types` is the `TypedDict` that annotates them.
    """

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=DEFAULTS_BY_KIND[kind],
                annotation=option_types.__annotations__[name],
            )
            for name, kind in kinds.items()
        ]
        function.__dict__["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate
