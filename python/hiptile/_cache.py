"""Appending to a KV cache, and merging attention states."""

from typing import Any

from . import _core
from ._table import PageTable, check_table
from ._tracing import is_traced
from ._types import Array, Scale


def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    qo_indptr: Array | None = None,
    table: PageTable | None = None,
    *,
    slots: Array | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Writes new tokens into the caches, rounding and saturating them if those are fp8.

    Args:
        k: [tokens, KV heads, d].
        v: As `k`, but its d may differ.
        k_cache: In any layout that `prefill` accepts, with the dtype of `k` or fp8.
        v_cache: As `k_cache`.
        qo_indptr: Sequence i's new tokens are `qo_indptr[i]:qo_indptr[i + 1]`.
        table: The page table, whose lengths include the new tokens at the end of each sequence.
        slots: Instead of `qo_indptr` and `table`, each token's page * page size + offset, as
            in vLLM. A token with a negative slot is skipped.
        k_scale: The scale that `prefill` will apply to `k_cache`; `k` is divided by it. Where
            a scale tensor is 0, `k` must be 0.
        v_scale: As `k_scale`.
    """
    if qo_indptr is not None and table is not None and slots is None:
        check_table(table)
        indices = qo_indptr
    elif qo_indptr is None and table is None and slots is not None:
        indices = slots
    else:
        raise TypeError("append_kv takes either `qo_indptr` and `table`, or `slots`")
    arguments = k, v, k_cache, v_cache, indices, table, k_scale, v_scale
    if is_traced(k):
        from . import _torch

        _torch.append_kv(*arguments)
    else:
        _core.append_kv(*arguments)


def merge_states(
    out_a: Array, lse_a: Array, out_b: Array, lse_b: Array, out: Array | None = None
) -> tuple[Any, Any]:
    """Merges the attention states of two disjoint key sets, and returns `(out, lse)`.

    Outputs are [tokens, heads, d], and LSEs are float32 [tokens, heads]. An LSE of -inf or +inf
    marks an empty row, whose output is ignored. `out` may be exactly `out_a` or `out_b`.
    """
    if is_traced(out_a):
        from . import _torch

        return _torch.merge_states(out_a, lse_a, out_b, lse_b, out)
    return _core.merge_states(out_a, lse_a, out_b, lse_b, out)
