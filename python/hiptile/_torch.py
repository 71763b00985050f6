"""The torch operators of attention, which replace direct calls of `_core` when `is_traced` is true.

Most write into tensors that the traced code allocates, and so need no fake kernel.
Each public function takes the arguments of the `_core` function that it replaces.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _core
from ._core import RUN_OPTION_KINDS
from ._options import PREFILL_OPTION_KINDS, check_option_names
from ._table import PageTable
from ._torch_dispatch import can_dispatch, define_operator
from ._torch_options import flatten_options, format_schema, unflatten_options
from ._tracing import PLAN_HANDLES, PlanHandle, reject_recording

_QKV_SCHEMA = "Tensor q, Tensor k_cache, Tensor v_cache"
_OUTPUTS_SCHEMA = "Tensor(a!) out, Tensor(b!)? lse"
_BATCH_SCHEMA = "Tensor qo_indptr, str table_format, Tensor[] table_arrays"
_APPEND_OPTION_KINDS = {"k_scale": "scale", "v_scale": "scale"}


def _flatten_batch(qo_indptr: Any, table: PageTable) -> tuple[Any, str, list[Any]]:
    """The arguments of `_BATCH_SCHEMA`."""
    table_arrays = [torch.as_tensor(array) for array in table._arrays]
    return torch.as_tensor(qo_indptr), table._format, table_arrays


def _can_dispatch_attention(
    qkv: tuple[Any, Any, Any],
    options: Mapping[str, Any],
    out: Any,
    batch_arrays: Sequence[Any] = (),
) -> bool:
    """The arrays among the plan options count as index arrays, which are converted to tensors."""
    q, k_cache, v_cache = qkv
    values = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "out": out}
    index_arrays = list(batch_arrays)
    for name, value in options.items():
        if name not in RUN_OPTION_KINDS:
            index_arrays.append(value)
        elif RUN_OPTION_KINDS[name] in ("float", "tensor", "scale"):
            values[name] = value
    return can_dispatch(index_arrays, **values)


def _allocate_outputs(
    q: Any, v_cache: Any, out: Any, return_lse: bool
) -> tuple[Any, Any]:
    """`out`, allocated if it is None, and the LSE or None."""
    if out is None:
        head_dim_v = v_cache.shape[-2 if v_cache.ndim == 5 else -1]
        dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
        out = q.new_empty((*q.shape[:2], head_dim_v), dtype=dtype)
    return out, q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None


@define_operator(
    "prefill",
    f"{_QKV_SCHEMA}, {_OUTPUTS_SCHEMA}, {_BATCH_SCHEMA}, {format_schema(PREFILL_OPTION_KINDS)}",
    ("out", "lse"),
)
def _prefill_operator(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    out: Any,
    lse: Any,
    qo_indptr: Any,
    table_format: str,
    table_arrays: list[Any],
    *option_arguments: Any,
) -> None:
    table = PageTable(table_format, tuple(table_arrays))
    options = unflatten_options(PREFILL_OPTION_KINDS, option_arguments)
    lse = False if lse is None else lse
    _core.prefill(q, k_cache, v_cache, qo_indptr, table, options, out, lse)


def prefill(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    qo_indptr: Any,
    table: PageTable,
    options: Mapping[str, Any],
    out: Any,
    return_lse: bool,
) -> Any:
    check_option_names("prefill", options, PREFILL_OPTION_KINDS)
    qkv = q, k_cache, v_cache
    if not _can_dispatch_attention(qkv, options, out, (qo_indptr, *table._arrays)):
        return _core.prefill(*qkv, qo_indptr, table, options, out, return_lse)
    out, lse = _allocate_outputs(q, v_cache, out, return_lse)
    torch.ops.hiptile.prefill(
        *qkv,
        out,
        lse,
        *_flatten_batch(qo_indptr, table),
        *flatten_options(PREFILL_OPTION_KINDS, options),
    )
    return (out, lse) if return_lse else out


@define_operator(
    "run_plan",
    f"Tensor plan_key, {_QKV_SCHEMA}, {_OUTPUTS_SCHEMA}, {format_schema(RUN_OPTION_KINDS)}",
    ("out", "lse"),
)
def _run_plan_operator(
    plan_key: Any,
    q: Any,
    k_cache: Any,
    v_cache: Any,
    out: Any,
    lse: Any,
    *option_arguments: Any,
) -> None:
    handle = PLAN_HANDLES.get(plan_key.item())
    if handle is None:
        raise RuntimeError("the PrefillPlan that this graph runs no longer exists")
    options = unflatten_options(RUN_OPTION_KINDS, option_arguments)
    handle.plan.run(q, k_cache, v_cache, options, out, False if lse is None else lse)


def run_plan(
    handle: PlanHandle,
    q: Any,
    k_cache: Any,
    v_cache: Any,
    options: Mapping[str, Any],
    out: Any,
    return_lse: bool,
) -> Any:
    check_option_names("PrefillPlan.run", options, RUN_OPTION_KINDS)
    qkv = q, k_cache, v_cache
    if not _can_dispatch_attention(qkv, options, out):
        return handle.plan.run(*qkv, options, out, return_lse)
    if handle.key_tensor is None:
        reject_recording("a PrefillPlan whose `q` was not a torch tensor")
        return handle.plan.run(*qkv, options, out, return_lse)
    # FakeTensorMode rejects a real tensor that was created outside it.
    plan_key = (
        handle.key_tensor
        if torch.compiler.is_dynamo_compiling()
        else torch.full((1,), handle.key, dtype=torch.int64, device="cpu")
    )
    out, lse = _allocate_outputs(q, v_cache, out, return_lse)
    torch.ops.hiptile.run_plan(
        plan_key, *qkv, out, lse, *flatten_options(RUN_OPTION_KINDS, options)
    )
    return (out, lse) if return_lse else out


@define_operator(
    "append_kv",
    "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, "
    f"Tensor indices, str? table_format, Tensor[] table_arrays, {format_schema(_APPEND_OPTION_KINDS)}",
    ("k_cache", "v_cache"),
)
def _append_kv_operator(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    indices: Any,
    table_format: str | None,
    table_arrays: list[Any],
    *option_arguments: Any,
) -> None:
    table = PageTable(table_format, tuple(table_arrays)) if table_format else None
    scales = unflatten_options(_APPEND_OPTION_KINDS, option_arguments)
    _core.append_kv(k, v, k_cache, v_cache, indices, table, **scales)


def append_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    indices: Any,
    table: PageTable | None,
    k_scale: Any,
    v_scale: Any,
) -> None:
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    index_arrays = (indices,) if table is None else (indices, *table._arrays)
    if not can_dispatch(
        index_arrays, k=k, v=v, k_cache=k_cache, v_cache=v_cache, **scales
    ):
        _core.append_kv(k, v, k_cache, v_cache, indices, table, k_scale, v_scale)
        return
    batch_arguments: tuple[Any, ...] = (
        (torch.as_tensor(indices), None, [])
        if table is None
        else _flatten_batch(indices, table)
    )
    option_arguments = flatten_options(_APPEND_OPTION_KINDS, scales)
    torch.ops.hiptile.append_kv(
        k, v, k_cache, v_cache, *batch_arguments, *option_arguments
    )


_STATES_SCHEMA = "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"


@define_operator("merge_states", _STATES_SCHEMA, (), "(Tensor, Tensor)")
def _merge_states_operator(
    out_a: Any, lse_a: Any, out_b: Any, lse_b: Any
) -> tuple[Any, Any]:
    return _core.merge_states(out_a, lse_a, out_b, lse_b, None)


_merge_states_operator.register_fake(
    lambda out, lse, *_: (out.new_empty(out.shape), lse.new_empty(lse.shape))
)


@define_operator(
    "merge_states_into", f"{_STATES_SCHEMA}, Tensor(a!) out", ("out",), "Tensor"
)
def _merge_states_into_operator(*arguments: Any) -> Any:
    return _core.merge_states(*arguments)[1]


_merge_states_into_operator.register_fake(lambda _, lse, *__: lse.new_empty(lse.shape))


def merge_states(
    out_a: Any, lse_a: Any, out_b: Any, lse_b: Any, out: Any
) -> tuple[Any, Any]:
    states = out_a, lse_a, out_b, lse_b
    if not can_dispatch(out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b, out=out):
        return _core.merge_states(*states, out)
    if out is not None:
        return out, torch.ops.hiptile.merge_states_into(*states, out)
    out, lse = torch.ops.hiptile.merge_states(*states)
    return out, lse
