"""hiptile and its peers on a view operation."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import hiptile
import torch
from c_api import CApi
from timing import DTYPES, Candidate, CandidateFactories
from torch.nn.functional import gelu, silu

# The tolerances of docs/views.md, before the result is rounded to its type.
SUM_TOLERANCE, FUNCTION_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-5, 4e-6, 1e-6
F64_TOLERANCE_FACTOR = 1e-7
REDUCTIONS = {
    "sum",
    "prod",
    "max",
    "min",
    "logsumexp",
    "mean",
    "any",
    "all",
    "argmax",
    "argmin",
}

TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "silu": silu,
    "gelu": gelu,
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "max": torch.amax,
    "min": torch.amin,
    "mean": lambda x, axes: x.mean(
        axes, dtype=None if x.is_floating_point() else torch.float64
    ),
    "prod": lambda x, axes: functools.reduce(torch.prod, sorted(axes, reverse=True), x),
    "cummax": lambda x, axis: x.cummax(axis).values,
    "cummin": lambda x, axis: x.cummin(axis).values,
}
"""Operations that are not `torch.NAME`."""
NUMPY_NAMES = {"neg": "negative", "sub": "subtract", "mul": "multiply", "div": "divide"}
"""Operations that have another name in NumPy and CuPy."""


class ViewWorkload:
    """The operands of a workload of `hiptile draw --views`."""

    def __init__(self, spec: dict[str, Any], device: str) -> None:
        self.spec, self.device, self.op = spec, device, spec["op"]
        self.dtype = DTYPES[spec["dtype"]]
        self.out_dtype = DTYPES[spec.get("out_dtype", spec["dtype"])]
        self.is_scan = "cum" in self.op
        self.axes: Any = spec.get("axes")
        # torch has no negative strides, so each operand is a tensor and the axes to flip.
        self.flipped_axes = [
            [axis for axis, stride in enumerate(view["strides"]) if stride < 0]
            for view in spec["inputs"]
        ]
        dtypes = [
            torch.bool if self.op == "where" else self.dtype,
            self.dtype,
            self.dtype,
        ]
        self.tensors = list(map(self._create_operand, spec["inputs"], dtypes))

    def _create_operand(self, view: dict[str, Any], dtype: Any) -> Any:
        lengths, strides = view["lengths"], view["strides"]
        extents = [
            (length - 1) * stride
            for length, stride in zip(lengths, strides, strict=True)
        ]
        storage_offset = (
            view.get("offset", 0) + sum(min(0, extent) for extent in extents)
        ) % 256
        values = torch.rand(
            storage_offset + sum(map(abs, extents)) + 1, device=self.device
        )
        if self.op in ("prod", "cumprod"):
            values = (values - 0.5).sign_()
        elif self.op in ("any", "all"):
            values = (values < 2**-16) == (self.op == "any")
        elif dtype == torch.bool:
            values = values < 0.5
        elif not dtype.is_floating_point:
            values = values.mul_(100)
        else:
            values = values.mul_(8).add_(
                0.1 if self.op in ("div", "log", "sqrt") else -4
            )
        if dtype == torch.uint8:
            values = values.to(torch.int8)
        return values.to(dtype).as_strided(
            lengths, list(map(abs, strides)), storage_offset
        )

    def convert_operands(self, library: Any) -> list[Any]:
        """The operands in NumPy or CuPy."""
        pairs = zip(self.tensors, self.flipped_axes, strict=True)
        return [library.flip(library.from_dlpack(x), tuple(axes)) for x, axes in pairs]

    def compute_with_torch(self, *tensors: Any) -> Any:
        """The operation in PyTorch. A scan is always inclusive."""
        pairs = zip(tensors, self.flipped_axes, strict=True)
        x, *others = (x.flip(axes) if axes else x for x, axes in pairs)
        if self.op == "copy":
            return x.to(
                self.out_dtype, copy=True, memory_format=torch.contiguous_format
            )
        function = TORCH_FUNCTIONS.get(self.op) or getattr(torch, self.op)
        if self.is_scan and self.spec.get("reverse"):
            return function(x.flip(self.axes), *self.axes).flip(self.axes)
        if self.is_scan or self.op.startswith("arg"):
            return function(x, *(self.axes or []))
        if self.op == "prod" and self.axes is None:
            return x.prod()
        if self.op in REDUCTIONS:
            return function(x, self.axes or list(range(x.ndim)))
        return function(x, *others)

    @functools.cached_property
    def expected(self) -> Any:
        """The result of `compute_with_torch` in float64."""
        return self.compute_with_torch(
            *(x.double() if x.is_floating_point() else x for x in self.tensors)
        )

    @functools.cached_property
    def tolerance(self) -> Any:
        """The absolute error that each element of a float result may have before rounding."""
        magnitude = self.expected.double().abs()
        if self.op in ("sum", "mean", "cumsum"):
            return SUM_TOLERANCE * self.compute_with_torch(
                self.tensors[0].double().abs()
            )
        if self.op in ("logsumexp", "logcumsumexp"):
            return SUM_TOLERANCE * (1 + magnitude)
        tolerance = FUNCTION_TOLERANCE * magnitude
        if self.op in ("gelu", "tanh", "log"):
            tolerance += ABSOLUTE_TOLERANCE
        elif self.op == "geglu":
            up = self.tensors[1].flip(self.flipped_axes[1])
            tolerance += ABSOLUTE_TOLERANCE * up.double().abs()
        return tolerance

    def check(self, actual: Any, is_exclusive: bool = False) -> str | None:
        """Returns an error message if `actual` is incorrect."""
        expected = self.expected
        if not isinstance(actual, torch.Tensor):
            # NumPy gives scalars, negative strides and unsigned sums, which torch does not take.
            torch_compatible_dtype = (
                "int64" if actual.dtype.name == "uint64" else actual.dtype
            )
            actual = torch.from_dlpack(
                actual[...].astype(torch_compatible_dtype, order="C")
            )
        if actual.shape != expected.shape:
            return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        tolerance = torch.zeros((), device=expected.device).expand(expected.shape)
        if actual.is_floating_point():
            limits = torch.finfo(actual.dtype)
            factor = F64_TOLERANCE_FACTOR if actual.dtype == torch.float64 else 1
            expected = expected.double()
            magnitude = expected.abs() + factor * self.tolerance
            rounding = limits.eps / 2 * magnitude.clamp(min=limits.smallest_normal)
            tolerance = factor * self.tolerance + rounding
        if is_exclusive:
            (axis,), is_reverse = self.axes, self.spec.get("reverse", False)
            length = actual.shape[axis] - 1
            actual = actual.narrow(axis, 1 - is_reverse, length)
            expected, tolerance = (
                x.narrow(axis, int(is_reverse), length) for x in (expected, tolerance)
            )
        error = (actual.double() - expected.double()).abs()
        # A value past the range of its type is stored as infinity.
        is_wrong = ~(error <= tolerance) & (actual != expected.to(actual.dtype))
        return (
            f"has an error of {error[is_wrong].max():.0e}" if is_wrong.any() else None
        )

    def create_hiptile_candidate(self, run: Callable[[], Any]) -> Candidate:
        return Candidate(run, lambda out: self.check(out, "exclusive" in self.spec))

    def create_peer_candidate(self, run: Callable[[], Any]) -> Candidate:
        out = run()
        advantages = ["an inclusive scan"] if "exclusive" in self.spec else []
        if not (
            out.is_contiguous() if torch.is_tensor(out) else out.flags.c_contiguous
        ):
            advantages.append("a result that is not row-major")
        return Candidate(run, self.check, advantage=", ".join(advantages))


def list_candidates(
    workload: ViewWorkload, c_api: CApi | None, peers: list[str]
) -> CandidateFactories:
    package = "numpy" if workload.device == "cpu" else "cupy"
    library = importlib.import_module(package) if package in peers else None
    factories: CandidateFactories = {
        "python": lambda: create_python_candidate(workload, library)
    }
    if c_api:
        factories["c"] = lambda: create_c_candidate(workload, c_api)
    factories["torch"] = lambda: workload.create_peer_candidate(
        functools.partial(workload.compute_with_torch, *workload.tensors)
    )
    if library and workload.dtype != torch.bfloat16:
        factories[package] = lambda: create_array_library_candidate(workload, library)
    if "compile" in peers:
        factories["compile"] = lambda: create_compiled_candidate(workload)
    return factories


def _get_options(workload: ViewWorkload) -> dict[str, Any]:
    """The keyword arguments of hiptile's function."""
    if workload.is_scan:
        inclusive, reverse = (
            "exclusive" not in workload.spec,
            "reverse" in workload.spec,
        )
        return {"axis": workload.axes[0], "inclusive": inclusive, "reverse": reverse}
    if workload.op in REDUCTIONS:
        return {"axis": workload.axes}
    return {"dtype": workload.spec["out_dtype"]} if "out_dtype" in workload.spec else {}


def create_python_candidate(workload: ViewWorkload, library: Any) -> Candidate | None:
    if any(workload.flipped_axes) and not library:
        return None
    operands = (
        workload.convert_operands(library)
        if any(workload.flipped_axes)
        else workload.tensors
    )
    return workload.create_hiptile_candidate(
        functools.partial(
            getattr(hiptile, workload.op), *operands, **_get_options(workload)
        )
    )


def create_c_candidate(workload: ViewWorkload, c_api: CApi) -> Candidate:
    is_float = (
        workload.expected.is_floating_point() and workload.dtype.is_floating_point
    )
    dtype = workload.out_dtype if is_float else workload.expected.dtype
    out = torch.full(workload.expected.shape, 77, device=workload.device).to(dtype)
    return workload.create_hiptile_candidate(
        c_api.bind_view_operation(
            workload.op,
            workload.tensors,
            workload.flipped_axes,
            _get_options(workload),
            out,
        )
    )


def create_array_library_candidate(
    workload: ViewWorkload, library: Any
) -> Candidate | None:
    """NumPy or CuPy, where it has the operation as one function."""
    function = getattr(library, NUMPY_NAMES.get(workload.op, workload.op), None)
    if workload.op in ("cummax", "cummin") and workload.device == "cpu":
        function = getattr(library, f"{workload.op[3:]}imum").accumulate
    if function is None:
        return None
    x, *others = workload.convert_operands(library)
    if workload.op == "copy":
        dtype = str(workload.out_dtype).removeprefix("torch.")
        return workload.create_peer_candidate(lambda: x.astype(dtype, order="C"))
    if not (workload.is_scan or workload.op in REDUCTIONS):
        return workload.create_peer_candidate(lambda: function(x, *others))
    axis = workload.axes and (
        tuple(workload.axes) if len(workload.axes) > 1 else workload.axes[0]
    )
    if workload.spec.get("reverse"):
        return workload.create_peer_candidate(
            lambda: library.flip(function(library.flip(x, axis), axis), axis)
        )
    return workload.create_peer_candidate(lambda: function(x, axis))


def create_compiled_candidate(workload: ViewWorkload) -> Candidate:
    torch.compiler.reset()
    function = torch.compile(workload.compute_with_torch, dynamic=False)
    return workload.create_peer_candidate(
        functools.partial(function, *workload.tensors)
    )
