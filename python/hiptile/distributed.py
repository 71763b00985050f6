"""Prefill over KV pages that are sharded over the ranks of a torch.distributed group."""

import functools
import hashlib
import json
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from . import _core
from ._cache import merge_states
from ._options import (
    DEFAULTS_BY_KIND,
    PREFILL_OPTION_KINDS,
    check_option_names,
    expand_signature,
)
from ._prefill import PrefillOptions
from ._table import PageTable, check_table
from ._tracing import is_traced, reject_recording
from ._types import Array
from ._views import copy

if TYPE_CHECKING:
    from typing_extensions import Unpack

AttentionState = tuple[Any, Any]
"""`(out, lse)`."""

# A rank's plans renumber the keys, so a run option that depends on key positions, such as
# `alibi_slopes`, would be wrong. A run option is rejected unless it is listed here.
_RUN_OPTIONS = ("scale", "soft_cap", "sinks", "q_scale", "k_scale", "v_scale")
# These describe a rank's own caches, and are not compared between ranks.
_RANK_LOCAL_OPTIONS = ("k_scale", "v_scale")
_OPTION_KINDS = {
    name: kind
    for name, kind in PREFILL_OPTION_KINDS.items()
    if name in _RUN_OPTIONS or name not in _core.RUN_OPTION_KINDS
}

# The size of the JSON summary that each rank sends. Its strings are truncated to fit.
_SUMMARY_BYTES = 1024 + 96 * len(_OPTION_KINDS)
_MAX_ERROR_BYTES = 300


@expand_signature(PrefillOptions, _OPTION_KINDS)
def prefill(
    q: Any,
    k_cache: Array,
    v_cache: Array,
    qo_indptr: Array,
    table: PageTable,
    owners: Array,
    *,
    group: Any = None,
    return_lse: bool = False,
    **options: "Unpack[PrefillOptions]",
) -> Any:
    """`hiptile.prefill` over all ranks' pages. Every rank calls it, and gets the whole result.

    Each rank passes its own `k_cache`, `v_cache`, `k_scale` and `v_scale`. The other arguments
    must be equal on all ranks, except for the ids of other ranks' pages, which are ignored.
    `alibi_slopes` and `out` are not supported.

    Args:
        q: A torch tensor on a device that the back end of `group` supports.
        table: A CSR or block table of the whole sequences. A page's id is its index in
            the caches of its owner.
        owners: The rank in `group` that stores each page, in the shape of `kv_indices` or
            `block_table`.
        group: By default, all processes.

    Raises:
        TypeError, ValueError: An argument is invalid on this rank, or differs between ranks.
        RuntimeError: Another rank has rejected its arguments, or has exited.
    """
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not a member of `group`")
    qkv = q, k_cache, v_cache
    try:
        check_option_names("distributed.prefill", options, _OPTION_KINDS)
        if not isinstance(q, torch.Tensor):
            raise TypeError(f"`q` is a {type(q)}, but it must be a torch tensor")
        reject_recording("distributed.prefill()")
        if is_traced(q):
            from ._torch_dispatch import reject_gradients

            reject_gradients(q=q, k_cache=k_cache, v_cache=v_cache, **options)
        check_table(table)
        plan_options = _select_options(options, _core.PLAN_OPTION_KINDS)
        run_options = _select_options(options, _core.RUN_OPTION_KINDS)
        plans, digest = _core.create_shard_plans(
            *qkv, qo_indptr, table, plan_options, owners, rank, world_size
        )
        states: list[AttentionState] = []
        for plan in plans:
            # Only the first run of rank 0 adds the sinks to the softmax denominator.
            if rank > 0 or states:
                run_options["sinks"] = None
            # Near 3e4, an f32 LSE would keep only 8 bits of the softmax denominator.
            lse = q.new_empty(q.shape[:2], dtype=torch.float64)
            states.append(plan.run(*qkv, run_options, None, lse))
        out_dtype = states[0][0].dtype
        summary: dict[str, Any] = {
            "the shape of `q`": list(q.shape),
            "the dtype of `q`": str(q.dtype),
            "the device type of `q`": q.device.type,
            # Rows past the last sequence are padding.
            "`q`": _hash_rows(q[: digest["token_count"]]),
            "the cache's (page size, KV heads, V head size)": _get_cache_shape(v_cache),
            "`qo_indptr`": _format_hash(digest["q_lengths"]),
            "the sequence lengths of `table`": _format_hash(digest["kv_lengths"]),
            "`owners`": _format_hash(digest["owners"]),
            "`mask`": digest["mask"] and _format_hash(digest["mask"]),
            "`return_lse`": bool(return_lse),
        }
        for name, kind in _OPTION_KINDS.items():
            if name not in _RANK_LOCAL_OPTIONS and f"`{name}`" not in summary:
                value = options.get(name, DEFAULTS_BY_KIND[kind])
                summary[f"`{name}`"] = _summarize_option(kind, value)
    except Exception as error:
        # The other ranks would wait for this rank's summary.
        message = f"{type(error).__name__}: {error}".encode("ascii", "replace")
        _gather_summaries({"error": message[:_MAX_ERROR_BYTES].decode()}, q, group)
        raise
    _check_agreement(_gather_summaries(summary, q, group))

    # Each rank merges a slice of the tokens, in f32 and in the order of the ranks.
    out, lse = _merge_all_states(states)
    token_count, head_count, head_dim_v = out.shape
    slices = out.new_zeros(
        world_size, -(-token_count // world_size), head_count, head_dim_v + 4
    )
    slice_outs, slice_lses = _split_rows(slices.flatten(0, 1)[:token_count])
    slice_outs.copy_(out)
    slice_lses.copy_(lse)
    received_slices = torch.empty_like(slices)
    dist.all_to_all_single(received_slices, slices, group=group)
    out, lse = _merge_all_states(
        [_split_rows(received_slice) for received_slice in received_slices]
    )

    out = _all_gather(out.to(out_dtype), group).flatten(0, 1)[:token_count]
    if not return_lse:
        return out
    return out, _all_gather(lse.float(), group).flatten(0, 1)[:token_count]


def _select_options(
    options: Mapping[str, Any], kinds: Mapping[str, str]
) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in kinds}


def _split_rows(rows: Any) -> AttentionState:
    """Views of f32 `rows`: the output, and an f64 LSE in its 16 bytes of padding."""
    return rows[..., :-4], rows.view(torch.float64)[..., -1]


def _merge_all_states(states: list[AttentionState]) -> AttentionState:
    """Merges states whose LSE is f64, as f32 differences from each row's largest LSE."""
    max_lse = torch.stack([lse for _, lse in states]).amax(0).nan_to_num(neginf=0.0)
    relative_states = ((out.float(), (lse - max_lse).float()) for out, lse in states)
    out, lse = functools.reduce(lambda a, b: merge_states(*a, *b), relative_states)
    return out, max_lse + lse


def _all_gather(local_tensor: Any, group: Any) -> Any:
    """Every rank's tensor, stacked."""
    stacked = local_tensor.new_empty(dist.get_world_size(group), *local_tensor.shape)
    dist.all_gather(list(stacked), local_tensor.contiguous(), group=group)
    return stacked


def _get_cache_shape(v_cache: Any) -> list[int]:
    """[page size, KV heads, V head size] of a 3-D, 4-D or 5-D `v_cache`."""
    shape = list(v_cache.shape[1:])
    if len(shape) == 4:
        kv_heads, vector_count, head_dim, vector_length = shape
        return [vector_count * vector_length, kv_heads, head_dim]
    return [1, *shape][-3:]


def _summarize_option(kind: str, value: Any) -> Any:
    """A short JSON value that is equal on two ranks if the option is equivalent on both."""
    if kind == "flag":
        return bool(value)
    if kind == "count":
        return _clamp_count(value)
    if kind == "window":
        return [None if side is None else _clamp_count(side) for side in value]
    return _summarize_floats(value)


def _clamp_count(count: Any) -> int:
    return min(operator.index(count), 2**63)


def _format_hash(value: Any) -> str:
    digest = hashlib.blake2b(repr(value).encode(), digest_size=8)
    return f"hash {digest.hexdigest()}"


def _summarize_floats(value: Any) -> str | None:
    """One number as its f32 value, and an array of different numbers as a hash."""
    if value is None:
        return None
    if hasattr(value, "__dlpack__"):
        # hiptile.copy accepts any framework's array, read-only or with negative strides.
        numbers = copy(value, dtype="f32").reshape(-1).tolist()
    else:
        numbers = [torch.tensor(float(value), dtype=torch.float32, device="cpu").item()]
    return f"{numbers[0]:.9g}" if len(set(numbers)) == 1 else _format_hash(numbers)


def _hash_rows(q: Any) -> str:
    """Hashes the bits of `q`. The device reduces each row to one random linear checksum."""
    row_bytes = q.detach().flatten(1).contiguous().view(torch.uint8)
    words = torch.nn.functional.pad(row_bytes, (0, -row_bytes.shape[1] % 4))
    words = words.view(torch.int32)
    generator = torch.Generator("cpu").manual_seed(0)
    coefficients = torch.randint(
        2**62, words.shape[1:], generator=generator, device="cpu"
    )
    return _format_hash((words * coefficients.to(q.device)).sum(1).tolist())


def _gather_summaries(summary: dict[str, Any], q: Any, group: Any) -> list[Any]:
    """Every rank's `summary`, in one collective. `q` may be any invalid argument."""
    # The configuration has the form "cpu:gloo,cuda:nccl".
    backends = dist.get_backend_config(group).split(",")
    device_types = [backend.partition(":")[0] for backend in backends]
    if "cpu" in device_types:
        device = "cpu"
    elif isinstance(q, torch.Tensor) and q.device.type in device_types:
        device = q.device
    else:
        device = device_types[0]
    encoded = bytearray(json.dumps(summary).encode().ljust(_SUMMARY_BYTES))
    gathered = _all_gather(
        torch.frombuffer(encoded, dtype=torch.uint8).to(device), group
    )
    return [json.loads(bytes(row)) for row in gathered.tolist()]


def _check_agreement(summaries: list[dict[str, Any]]) -> None:
    """Raises the same error on every rank if one has failed or the summaries differ."""
    for rank, summary in enumerate(summaries):
        if "error" in summary:
            raise RuntimeError(f"rank {rank} has failed with {summary['error']}")
    differences = []
    for name, expected in summaries[0].items():
        for rank, summary in enumerate(summaries):
            if summary[name] != expected:
                differences.append(
                    f"{name} ({expected} on rank 0, {summary[name]} on rank {rank})"
                )
                break
    if differences:
        raise ValueError(f"the ranks differ in {', '.join(differences)}")
