"""aiter's attention functions, with its signatures and conventions, for torch tensors.

`max_seqlen_q`, `max_seqlen_k`, `min_seqlen_q`, `deterministic` and `how_v3_bf16_cvt` are
hints to aiter's kernels, and hiptile ignores them.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from ._prefill import prefill
from ._table import PageTable
from ._tracing import reject_recording

__all__ = ["flash_attn_varlen_func", "mha_batch_prefill_func"]

# aiter's arguments that may have a row for each sequence, and their names in `prefill`.
_PER_HEAD_OPTIONS = {
    "alibi_slopes": "alibi_slopes",
    "q_descale": "q_scale",
    "k_descale": "k_scale",
    "v_descale": "v_scale",
}


def mha_batch_prefill_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    kv_indptr: Any,
    kv_page_indices: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    out: Any = None,
    kv_last_page_lens: Any = None,
    block_table: Any = None,
    seqlen_k: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    kv_block_descale: Any = None,
    sink_ptr: Any = None,
    sink_size: int = 0,
) -> Any:
    """Prefill on a paged cache, as SGLang calls it. The LSE is [query heads, tokens].

    `block_table` and `seqlen_k` replace the CSR arrays if given. A 2-D `q_descale`,
    `k_descale` or `v_descale` is [sequences, KV heads].
    """
    _reject_unsupported(dropout_p=dropout_p != 0, return_attn_probs=return_attn_probs)
    if block_table is None:
        table = PageTable.csr(kv_indptr, kv_page_indices, kv_last_page_lens)
    elif seqlen_k is None:
        raise ValueError("`seqlen_k` is None, but `block_table` needs it")
    else:
        table = PageTable.blocks(block_table, seqlen_k)
    options = _convert_options(
        softmax_scale, logits_soft_cap, causal, window_size, sink_ptr
    )
    options.update(kept_tokens=sink_size)
    per_head_options = {
        "alibi_slopes": alibi_slopes,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
    }
    if kv_block_descale is not None:
        if k_descale is not None or v_descale is not None:
            raise ValueError("`kv_block_descale` excludes `k_descale` and `v_descale`")
        if kv_block_descale.shape[2:] != (2,):
            shape = list(kv_block_descale.shape)
            raise ValueError(
                f"`kv_block_descale` has shape {shape}, but it must be [pages, KV heads, 2]"
            )
        options["k_scale"], options["v_scale"] = kv_block_descale.unbind(2)
    return _run_prefill(
        (q, k, v), cu_seqlens_q, table, per_head_options, return_lse, out, options
    )


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int | None = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1, 0),
    bias: Any = None,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: Any = None,
    out: Any = None,
    cu_seqlens_q_padded: Any = None,
    cu_seqlens_k_padded: Any = None,
    sink_ptr: Any = None,
) -> Any:
    """Attention of ragged batches, as vLLM calls it. The LSE is [query heads, tokens].

    K and V are [tokens, KV heads, d], or paged if `block_table` is given. A third entry of
    `window_size` is the number of sink tokens (`kept_tokens`).
    """
    _reject_unsupported(
        dropout_p=dropout_p != 0,
        return_attn_probs=return_attn_probs,
        bias=bias is not None,
        cu_seqlens_q_padded=cu_seqlens_q_padded is not None,
        cu_seqlens_k_padded=cu_seqlens_k_padded is not None,
    )
    if block_table is None:
        table = PageTable.ragged(cu_seqlens_k)
    else:
        table = PageTable.blocks(block_table, cu_seqlens_k.diff())
    options = _convert_options(
        softmax_scale, logits_soft_cap, causal, window_size, sink_ptr
    )
    per_head_options = {"alibi_slopes": alibi_slopes}
    return _run_prefill(
        (q, k, v), cu_seqlens_q, table, per_head_options, return_lse, out, options
    )


def _reject_unsupported(**is_set_by_name: bool) -> None:
    for name, is_set in is_set_by_name.items():
        if is_set:
            raise ValueError(f"hiptile's attention does not support `{name}`")


def _parse_window(window_size: Sequence[int] | None) -> tuple[int, int, int]:
    """(left, right, sink size) from None, a sequence or a tensor."""
    match [-1, -1] if window_size is None else list(window_size):
        case [left, right]:
            return operator.index(left), operator.index(right), 0
        case [left, right, sink_size]:
            return (
                operator.index(left),
                operator.index(right),
                operator.index(sink_size),
            )
    raise ValueError(
        f"`window_size` is {window_size}, but it must be (left, right) or (left, right, sink size)"
    )


def _convert_options(
    scale: float | None,
    soft_cap: float | None,
    causal: bool,
    window_size: Sequence[int] | None,
    sinks: Any,
) -> dict[str, Any]:
    left, right, kept_tokens = _parse_window(window_size)
    return {
        "scale": scale,
        "soft_cap": soft_cap or None,
        "causal": causal,
        "window": (None if left < 0 else left, None if right < 0 else right),
        "kept_tokens": kept_tokens,
        "sinks": sinks,
    }


def _run_prefill(
    qkv: tuple[Any, Any, Any],
    qo_indptr: Any,
    table: PageTable,
    per_head_options: dict[str, Any],
    return_lse: bool,
    out: Any,
    options: dict[str, Any],
) -> Any:
    per_sequence_options = {}
    for name, value in per_head_options.items():
        if value is None:
            continue
        option_name = _PER_HEAD_OPTIONS[name]
        # `prefill` would index the rows of a 2-D scale by page.
        if getattr(value, "ndim", 0) != 2:
            options[option_name] = value
        elif len(value) == 1 or (len(value) > 1 and value.stride(0) == 0):
            options[option_name] = value[0]
        elif len(value) == len(qo_indptr) - 1:
            per_sequence_options[option_name] = value
        else:
            raise ValueError(
                f"`{name}` has {len(value)} rows, but there are {len(qo_indptr) - 1} sequences"
            )
    if per_sequence_options:
        out, lse = _run_prefill_per_sequence(
            qkv, qo_indptr, table, per_sequence_options, out, options
        )
    else:
        options.update(return_lse=return_lse, out=out)
        result = prefill(*qkv, qo_indptr, table, **options)
        out, lse = result if return_lse else (result, None)
    return (out, lse.T.contiguous()) if return_lse else out


def _run_prefill_per_sequence(
    qkv: tuple[Any, Any, Any],
    qo_indptr: Any,
    table: PageTable,
    per_sequence_options: dict[str, Any],
    out: Any,
    options: dict[str, Any],
) -> tuple[Any, Any]:
    """One call for each sequence, with its row of each tensor in `per_sequence_options`."""
    reject_recording("a call with slopes or descales that differ by sequence")
    q, k, v = qkv
    host_indptr = qo_indptr.cpu()
    if (
        host_indptr[0] != 0
        or (host_indptr.diff() < 0).any()
        or host_indptr[-1] > len(q)
    ):
        raise ValueError(
            f"`cu_seqlens_q` is {host_indptr.tolist()}, but it must be non-decreasing from 0 to at most {len(q)}"
        )
    # An empty batch allocates the outputs, and zeroes the rows that belong to no sequence.
    out, lse = prefill(
        q,
        k,
        v,
        host_indptr[:1],
        _slice_table(table, 0, 0),
        return_lse=True,
        out=out,
        **options,
    )
    for i, (start, end) in enumerate(itertools.pairwise(host_indptr.tolist())):
        batch = host_indptr[i : i + 2] - start, _slice_table(table, i, i + 1)
        options.update({name: rows[i] for name, rows in per_sequence_options.items()})
        options.update(out=out[start:end])
        lse[start:end] = prefill(
            q[start:end], k, v, *batch, return_lse=True, **options
        )[1]
    return out, lse


def _slice_table(table: PageTable, start: int, end: int) -> PageTable:
    arrays: Any = table._arrays
    if table._format == "blocks":
        return PageTable.blocks(arrays[0][start:end], arrays[1][start:end])
    last_page_lengths = [lengths[start:end] for lengths in arrays[2:]]
    return PageTable(
        table._format, (arrays[0][start : end + 1], *arrays[1:2], *last_page_lengths)
    )
