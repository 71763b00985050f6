"""Attention masks as batches for `prefill`, with a model's own K and V as the pages.

Each layout's `compute_attention` takes `q` as [batch * queries, heads, d], and `key` and `value` as
[batch, KV heads, keys, d].
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from ._prefill import PrefillPlan, prefill
from ._table import PageTable

Shape: TypeAlias = tuple[int, int, int]
"""Batch size, query count and key count."""
RowReader: TypeAlias = Callable[[int, int], Any]
"""Returns the mask of queries `start:end` as booleans of [batch, end - start, keys]."""

# A mask is analysed in chunks of queries, so that temporaries are a fraction of its size.
_MAX_CHUNK_COUNT = 32
_MIN_CHUNK_ELEMENTS = 1 << 20


@dataclass
class UnpaddedLayout:
    """Each batch row is one sequence on one page. A static cache has slots past `kv_length`."""

    kv_length: int
    causal: bool
    mask: Any = None

    def compute_attention(
        self, q: Any, key: Any, value: Any, run_options: dict[str, Any]
    ) -> Any:
        batch_size = len(key)
        rows = torch.arange(batch_size + 1, device="cpu")
        lengths = rows.new_full((batch_size,), self.kv_length)
        return prefill(
            q,
            key.transpose(1, 2),
            value.transpose(1, 2),
            rows * (len(q) // batch_size),
            PageTable.blocks(rows[:-1, None], lengths),
            causal=self.causal,
            mask=self.mask,
            **run_options,
        )


@dataclass
class RaggedLayout:
    """Groups of consecutive queries, each with a list of keys on pages of one token."""

    qo_indptr: Any
    kv_indptr: Any
    key_rows: Any
    key_columns: Any
    causal: bool
    window_left: int | None
    plans: dict[Any, PrefillPlan] = field(default_factory=dict)

    def compute_attention(
        self, q: Any, key: Any, value: Any, run_options: dict[str, Any]
    ) -> Any:
        batch_size, kv_head_count, kv_length, _ = key.shape

        def view_as_pages(cache: Any) -> Any:
            """Token j of batch row b is page b * kv_head_count * kv_length + j."""
            d = cache.shape[-1]
            shape = ((batch_size - 1) * kv_head_count + 1) * kv_length, kv_head_count, d
            return cache.contiguous().as_strided(shape, (d, kv_length * d, 1))

        qkv = q, view_as_pages(key), view_as_pages(value)
        plan_key = q.shape, key.shape, value.shape, q.dtype, q.device
        if plan_key not in self.plans:
            pages = self.key_rows * (kv_head_count * kv_length) + self.key_columns
            self.plans[plan_key] = PrefillPlan(
                *qkv,
                self.qo_indptr,
                PageTable.csr(self.kv_indptr, pages),
                causal=self.causal,
                window=(self.window_left, None),
            )
        return self.plans[plan_key].run(*qkv, **run_options)


@dataclass
class EmptyRowLayout:
    """A layout with fully masked rows, such as left padding.

    Eager adds the same finite minimum to all logits of such a row, and so averages V. Models that
    mix positions outside attention pass that value on to unpadded tokens.
    """

    inner: UnpaddedLayout | RaggedLayout
    token_indices: Any
    batch_indices: Any

    def compute_attention(
        self, q: Any, key: Any, value: Any, run_options: dict[str, Any]
    ) -> Any:
        out = self.inner.compute_attention(q, key, value, run_options)
        if run_options["sinks"] is None:
            self.token_indices = self.token_indices.to(q.device)
            self.batch_indices = self.batch_indices.to(q.device)
            means = value.mean(2)[self.batch_indices, :, None]
            out.unflatten(1, (value.shape[1], -1))[self.token_indices] = means
        return out


Layout: TypeAlias = UnpaddedLayout | RaggedLayout | EmptyRowLayout


def analyze_mask(
    read_rows: RowReader, shape: Shape, is_additive: bool = True
) -> Layout:
    """The layout of any mask. It is dense only if a query's keys are not a range of the used keys.

    A fully masked row of a boolean mask gives 0, as in SDPA; see `EmptyRowLayout` for an additive one.
    """
    batch_size, q_length, kv_length = shape
    chunk_length = max(
        -(-q_length // _MAX_CHUNK_COUNT),
        _MIN_CHUNK_ELEMENTS // (batch_size * kv_length),
    )
    chunks = [
        (start, min(start + chunk_length, q_length))
        for start in range(0, q_length, chunk_length)
    ]
    is_key_used: Any = None
    statistics = []
    for chunk in chunks:
        rows = read_rows(*chunk)
        is_key_used = rows.any(1) if is_key_used is None else is_key_used | rows.any(1)
        as_bytes = rows.view(torch.uint8)
        last_key = kv_length - 1 - as_bytes.flip(2).argmax(2)
        key_count = as_bytes.sum(2, dtype=torch.int32)
        statistics.append(torch.stack([as_bytes.argmax(2), last_key, key_count]))
    first_key, last_key, key_count = torch.cat(statistics, 2).cpu()
    is_key_used = is_key_used.cpu()
    key_indices = _index_used_keys(is_key_used)
    first_key, end = (
        key_indices.gather(1, first_key),
        key_indices.gather(1, last_key) + 1,
    )
    if torch.equal((end - first_key) * (key_count > 0), key_count):
        layout: Any = _build_ragged_layout(is_key_used, first_key, key_count)
    else:
        mask = rows.new_empty(shape)
        for start, stop in chunks:
            mask[:, start:stop] = rows if len(chunks) == 1 else read_rows(start, stop)
        layout = UnpaddedLayout(kv_length, causal=False, mask=mask)
    return _add_empty_rows(layout, key_count) if is_additive else layout


def analyze_padding(is_key_used: Any, q_length: int, causal: bool) -> Layout:
    """The layout of a padded batch, in linear time.

    Args:
        is_key_used: Host booleans of [batch, keys], false for padding.
        causal: If true, the queries are at the last `q_length` keys.
    """
    cumulative_key_count = is_key_used.cumsum(1)
    key_count = (
        cumulative_key_count[:, -q_length:]
        if causal
        else cumulative_key_count[:, -1:].expand(-1, q_length)
    )
    first_key = cumulative_key_count[:, -1:].cumsum(0) - cumulative_key_count[:, -1:]
    layout = _build_ragged_layout(
        is_key_used, first_key.expand_as(key_count), key_count
    )
    return _add_empty_rows(layout, key_count)


def _index_used_keys(is_key_used: Any) -> Any:
    """Each key's index in the list of the whole batch's used keys."""
    return is_key_used.flatten().cumsum(0).view_as(is_key_used) - 1


def _add_empty_rows(layout: UnpaddedLayout | RaggedLayout, key_count: Any) -> Layout:
    token_indices = (key_count.flatten() == 0).nonzero()[:, 0]
    if len(token_indices) == 0:
        return layout
    return EmptyRowLayout(layout, token_indices, token_indices // key_count.shape[1])


def _build_ragged_layout(
    is_key_used: Any, first_key: Any, key_count: Any
) -> RaggedLayout:
    """Each query attends to `key_count` keys from index `first_key` in the list of used keys."""
    key_count = key_count.flatten()
    has_keys = key_count > 0
    first_key = first_key.flatten() * has_keys
    end = first_key + key_count

    # A query joins the previous group if one mask rule covers both. A group of one query is always valid.
    window = max(int(key_count.max()), 1)
    window_advances = (end[1:] == end[:-1] + 1) & (
        first_key[1:] == first_key[:-1].maximum(end[1:] - window)
    )
    window_repeats = (end[1:] == end[:-1]) & (first_key[1:] == first_key[:-1])
    has_keys = has_keys[1:]
    causal = bool(
        (window_advances & has_keys).sum() >= (window_repeats & has_keys).sum()
    )
    joins_previous = (
        window_advances | (window_repeats & ~has_keys) if causal else window_repeats
    )
    zero = key_count.new_zeros(1)
    qo_indptr = torch.cat(
        [zero, (~joins_previous).nonzero()[:, 0] + 1, zero + len(key_count)]
    )

    starts = first_key[qo_indptr[:-1]]
    lengths = end[qo_indptr[1:] - 1] - starts
    kv_indptr = torch.cat([zero, lengths.cumsum(0)])
    offsets = (starts - kv_indptr[:-1]).repeat_interleave(lengths)
    key_indices = offsets + torch.arange(len(offsets), device="cpu")
    rows, columns = is_key_used.nonzero()[key_indices].unbind(1)
    return RaggedLayout(
        qo_indptr, kv_indptr, rows, columns, causal, window - 1 if causal else None
    )
