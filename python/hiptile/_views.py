"""Elementwise operations, reductions and scans on arrays with any strides, at any size."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from . import _core
from ._tracing import is_traced
from ._types import Array

Operand: TypeAlias = Array | float
Axes: TypeAlias = int | Sequence[int] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])

_DOCSTRING_SUFFIX = """

    The result has the framework of the first array. `out` may be a strided view, or exactly an input.
    """


class _Unary(Protocol):
    def __call__(self, x: Array, *, out: Array | None = None) -> Any: ...


class _Binary(Protocol):
    def __call__(self, a: Operand, b: Operand, *, out: Array | None = None) -> Any: ...


class _Reduction(Protocol):
    def __call__(
        self,
        x: Array,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        out: Array | None = None,
    ) -> Any: ...


class _Scan(Protocol):
    def __call__(
        self,
        x: Array,
        axis: int,
        *,
        inclusive: bool = True,
        reverse: bool = False,
        out: Array | None = None,
    ) -> Any: ...


def _set_name_and_docstring(function: _Function, name: str, summary: str) -> _Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary + _DOCSTRING_SUFFIX
    return function


def _run_elementwise(
    name: str, operands: tuple[Any, ...], out: Any, dtype: str | None = None
) -> Any:
    if is_traced(operands[0]):
        from . import _torch_views

        return _torch_views.elementwise(name, operands, out, dtype)
    return _core.elementwise(name, operands, out, dtype)


def _define_unary(name: str, summary: str) -> _Unary:
    def function(x: Array, *, out: Array | None = None) -> Any:
        return _run_elementwise(name, (x,), out)

    return _set_name_and_docstring(function, name, summary)


def _define_binary(name: str, summary: str) -> _Binary:
    def function(a: Operand, b: Operand, *, out: Array | None = None) -> Any:
        return _run_elementwise(name, (a, b), out)

    return _set_name_and_docstring(function, name, summary)


def _define_reduction(name: str, summary: str) -> _Reduction:
    def function(
        x: Array, axis: Axes = None, *, keepdims: bool = False, out: Array | None = None
    ) -> Any:
        if is_traced(x):
            from . import _torch_views

            return _torch_views.reduce(name, x, axis, bool(keepdims), out)
        return _core.reduce(name, x, axis, bool(keepdims), out)

    return _set_name_and_docstring(
        function, name, f"{summary} over `axis`; None is every axis."
    )


def _define_scan(name: str, summary: str) -> _Scan:
    def function(
        x: Array,
        axis: int,
        *,
        inclusive: bool = True,
        reverse: bool = False,
        out: Array | None = None,
    ) -> Any:
        if is_traced(x):
            from . import _torch_views

            return _torch_views.scan(name, x, axis, bool(inclusive), bool(reverse), out)
        return _core.scan(name, x, axis, bool(inclusive), bool(reverse), out)

    return _set_name_and_docstring(
        function,
        name,
        f"{summary} along `axis`. An exclusive scan starts at the identity.",
    )


def copy(x: Operand, *, dtype: Any = None, out: Array | None = None) -> Any:
    """A row-major copy, converted to `dtype`: a name, or a type of any framework."""
    if isinstance(dtype, type):
        dtype = {"float": "f64", "int": "i64", "bool_": "bool"}.get(
            dtype.__name__, dtype.__name__
        )
    return _run_elementwise(
        "copy", (x,), out, None if dtype is None else str(dtype).removeprefix("torch.")
    )


def swiglu(gate: Operand, up: Operand, *, out: Array | None = None) -> Any:
    """`silu(gate) * up`, in one pass."""
    return _run_elementwise("swiglu", (gate, up), out)


def geglu(gate: Operand, up: Operand, *, out: Array | None = None) -> Any:
    """`gelu(gate) * up`, in one pass."""
    return _run_elementwise("geglu", (gate, up), out)


def where(
    condition: Operand, a: Operand, b: Operand, *, out: Array | None = None
) -> Any:
    """`a` where the boolean `condition` is true, and else `b`."""
    return _run_elementwise("where", (condition, a, b), out)


def fma(a: Operand, b: Operand, c: Operand, *, out: Array | None = None) -> Any:
    """`a * b + c`, rounded once."""
    return _run_elementwise("fma", (a, b, c), out)


def clip(x: Operand, low: Operand, high: Operand, *, out: Array | None = None) -> Any:
    """`minimum(maximum(x, low), high)`."""
    return _run_elementwise("clip", (x, low, high), out)


neg = _define_unary("neg", "`-x`.")
abs = _define_unary("abs", "The absolute value of `x`.")
exp = _define_unary("exp", "e to the power `x`.")
log = _define_unary("log", "The natural logarithm.")
sqrt = _define_unary("sqrt", "The square root.")
tanh = _define_unary("tanh", "The hyperbolic tangent.")
sigmoid = _define_unary("sigmoid", "`1 / (1 + exp(-x))`.")
silu = _define_unary("silu", "`x * sigmoid(x)`.")
gelu = _define_unary("gelu", "`x * (1 + erf(x / sqrt(2))) / 2`.")

add = _define_binary("add", "`a + b`.")
sub = _define_binary("sub", "`a - b`.")
mul = _define_binary("mul", "`a * b`.")
div = _define_binary("div", "`a / b`, of floats.")
maximum = _define_binary("maximum", "The elementwise maximum; NaN if either is NaN.")
minimum = _define_binary("minimum", "The elementwise minimum; NaN if either is NaN.")

sum = _define_reduction("sum", "The sum, int64 for integers,")
prod = _define_reduction("prod", "The product, int64 for integers,")
mean = _define_reduction("mean", "The mean, float64 for integers,")
max = _define_reduction("max", "The maximum, or NaN if there is one,")
min = _define_reduction("min", "The minimum, or NaN if there is one,")
any = _define_reduction("any", "Whether any element is nonzero")
all = _define_reduction("all", "Whether all elements are nonzero")
logsumexp = _define_reduction("logsumexp", "`log(sum(exp(x)))` without overflow")
argmax = _define_reduction("argmax", "The index of the first maximum")
argmin = _define_reduction("argmin", "The index of the first minimum")

cumsum = _define_scan("cumsum", "The cumulative sum, int64 for integers,")
cumprod = _define_scan("cumprod", "The cumulative product, int64 for integers,")
cummax = _define_scan("cummax", "The cumulative maximum")
cummin = _define_scan("cummin", "The cumulative minimum")
logcumsumexp = _define_scan("logcumsumexp", "The cumulative `log(sum(exp(x)))`")
