"""A prefill workload as torch tensors, and its float64 reference."""

import functools
import itertools
from typing import Any

import torch
from timing import DTYPES, check_relative_error, compute_relative_error

# The tolerances of docs/testing.md, which double for fewer than MIN_ELEMENTS_FOR_STRICT_TOLERANCE values.
TOLERANCES = {"f32": 1e-5, "f16": 6e-4, "bf16": 4e-3}
FP8_TOLERANCE = 4e-2
MIN_ELEMENTS_FOR_STRICT_TOLERANCE = 64


def create_indptr(counts: list[int]) -> Any:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


class Batch:
    """The tensors of a workload of `hiptile draw`."""

    def __init__(self, workload: dict[str, Any], device: str) -> None:
        self.workload, self.device = workload, device
        self.head_count, self.kv_head_count = workload["q_heads"], workload["kv_heads"]
        self.page_size = workload["page_size"]
        self.causal = workload.get("causal", True)
        self.window = workload.get("window_left"), workload.get("window_right")
        self.q_lens = [q for count, q, _ in workload["seqs"] for _ in range(count)]
        self.kv_lens = [kv for count, _, kv in workload["seqs"] for _ in range(count)]
        self.qo_indptr = create_indptr(self.q_lens)

        shared_page_count = workload.get("shared_prefix", 0) // self.page_size
        page_counts = [
            shared_page_count,
            *(-(-kv // self.page_size) - shared_page_count for kv in self.kv_lens),
        ]
        pool_page_count = workload.get("pool_pages", sum(page_counts))
        create_page_order = (
            torch.arange if workload.get("table") == "ragged" else torch.randperm
        )
        prefix_pages, *suffixes = create_page_order(pool_page_count, dtype=torch.int32)[
            : sum(page_counts)
        ].split(page_counts)
        self.pages = [torch.cat([prefix_pages, pages]) for pages in suffixes]

        dtype, head_dim = workload.get("dtype", "bf16"), workload["head_dim"]
        self.tolerance = TOLERANCES.get(dtype, FP8_TOLERANCE)
        self.out_dtype = DTYPES[dtype if dtype in TOLERANCES else "bf16"]
        self.q = self._create_random_tensor(
            dtype, sum(self.q_lens), self.head_count, head_dim
        )
        cache_arguments = (
            workload.get("kv_dtype", dtype),
            pool_page_count,
            self.page_size,
            self.kv_head_count,
        )
        self.k = self._create_random_tensor(*cache_arguments, head_dim)
        self.v = self._create_random_tensor(
            *cache_arguments, workload.get("v_head_dim", head_dim)
        )

        shapes = {
            "tensor": [1],
            "head": [self.kv_head_count],
            "page": [pool_page_count, self.kv_head_count],
        }
        shape = shapes.get(workload.get("kv_scales", ""))
        self.scales: list[Any] = [
            shape and torch.rand(shape, device=device) + 0.5 for _ in "kv"
        ]
        head_fractions = (
            torch.arange(1, self.head_count + 1, device=device) / self.head_count
        )
        self.sinks = head_fractions if workload.get("sinks") else None
        self.slopes = (-8 * head_fractions).exp2() if workload.get("alibi") else None
        lengths = zip(self.q_lens, self.kv_lens, strict=True)
        self.masks = [
            self._create_mask(*pair) for pair in lengths if "mask" in workload
        ]

    def _create_random_tensor(self, dtype: str, *shape: int) -> Any:
        generated_dtype = DTYPES[dtype if dtype in TOLERANCES else "bf16"]
        return torch.randn(shape, dtype=generated_dtype, device=self.device).to(
            DTYPES[dtype]
        )

    def _create_mask(self, q_len: int, kv_len: int) -> Any:
        mask = torch.rand(q_len, kv_len, device=self.device) < 0.67
        if self.workload["mask"] == "tree":
            mask[:, : kv_len - q_len] = True
        mask.diagonal(kv_len - q_len).fill_(True)
        return mask

    @functools.cached_property
    def caches(self) -> list[Any]:
        """K and V in the memory layout of the workload."""
        k, v = self.k, self.v
        match self.workload.get("layout"):
            case "hnd":
                k, v = (
                    cache.transpose(1, 2).contiguous().transpose(1, 2)
                    for cache in (k, v)
                )
            case "interleaved":
                k, v = (
                    cache[:, None].expand(-1, 2, -1, -1, -1).contiguous()
                    for cache in (k, v)
                )
                k, v = k[:, 0], v[:, 1]
            case "blocked":
                vector_length = 16 // k.element_size()
                k = (
                    k.unflatten(3, (-1, vector_length))
                    .permute(0, 2, 3, 1, 4)
                    .contiguous()
                )
                v = (
                    v.unflatten(1, (-1, vector_length))
                    .permute(0, 3, 1, 4, 2)
                    .contiguous()
                )
        return [
            cache[:, 0] if self.workload.get("table") == "ragged" else cache
            for cache in (k, v)
        ]

    def create_table(self, table_format: str) -> dict[str, Any]:
        """The index tensors on the host, by their names in the API."""
        kv_lens = torch.tensor(self.kv_lens, dtype=torch.int32)
        if table_format == "blocks":
            blocks = torch.nn.utils.rnn.pad_sequence(self.pages, batch_first=True)
            return {"block_table": blocks, "seq_lens": kv_lens}
        table = {"kv_indptr": create_indptr([len(pages) for pages in self.pages])}
        if table_format == "csr":
            table["kv_indices"] = torch.cat(self.pages)
            table["kv_last_page_len"] = (kv_lens - 1) % self.page_size + 1
        return table

    def gather_kv(self, sequence: int, dtype: Any) -> list[Any]:
        """A sequence's K and V as [keys, heads, d]; descaled, unless `dtype` is the cache's dtype."""
        pages, gathered = self.pages[sequence].to(self.device), []
        for cache, scale in zip((self.k, self.v), self.scales, strict=True):
            rows = cache.view(torch.uint8).index_select(0, pages).view(cache.dtype)
            rows = rows.to(dtype)
            if scale is not None and dtype != cache.dtype:
                rows *= (scale[pages, None] if scale.ndim == 2 else scale)[..., None]
            gathered.append(rows.flatten(0, 1)[: self.kv_lens[sequence]])
        return gathered

    def compute_bias(self, sequence: int, queries: Any, dtype: Any) -> Any:
        """The additive mask and ALiBi bias of `queries`: [heads or 1, queries, keys]."""
        keys = torch.arange(self.kv_lens[sequence], device=self.device)
        key_offsets = keys - (queries + len(keys) - self.q_lens[sequence])[:, None]
        left, right = (len(keys) if side is None else side for side in self.window)
        is_unmasked = (key_offsets >= -left) | (
            keys < self.workload.get("kept_tokens", 0)
        )
        is_unmasked &= key_offsets <= (0 if self.causal else right)
        if self.masks:
            is_unmasked &= self.masks[sequence][queries]
        bias = torch.zeros(1, 1, 1, device=self.device)
        if self.slopes is not None:
            bias = -self.slopes[:, None, None] * key_offsets.abs()
        return torch.where(is_unmasked, bias.to(dtype), -torch.inf)

    @functools.cached_property
    def _reference_samples(self) -> list[tuple[Any, Any]]:
        """Sampled token indices of the first, longest and last sequence, with their expected outputs."""
        tokens, results = [], []
        longest = self.kv_lens.index(max(self.kv_lens))
        for sequence in {0, longest, len(self.q_lens) - 1}:
            last_query = self.q_lens[sequence] - 1
            queries = torch.tensor(
                sorted({last_query // 2, last_query}), device=self.device
            )
            tokens.append(queries + int(self.qo_indptr[sequence]))
            q = self.q.view(torch.uint8)[tokens[-1]].view(self.q.dtype).double()
            k, v = self.gather_kv(sequence, torch.float64)
            grouped = q.unflatten(1, (self.kv_head_count, -1)) * q.shape[2] ** -0.5
            logits = torch.einsum("qhgd,khd->hgqk", grouped, k).flatten(0, 1)
            if soft_cap := self.workload.get("soft_cap"):
                logits = soft_cap * (logits / soft_cap).tanh()
            logits = logits + self.compute_bias(sequence, queries, torch.float64)
            lse = logits.logsumexp(2, keepdim=True)
            if self.sinks is not None:
                lse = lse.logaddexp(self.sinks.double()[:, None, None])
            probabilities = (logits - lse).exp().unflatten(0, (self.kv_head_count, -1))
            results.append(
                torch.einsum("hgqk,khd->qhgd", probabilities, v).flatten(1, 2)
            )
        return list(zip(tokens, results, strict=True))

    def compute_error(self, out: Any) -> float:
        """The largest relative error of the sampled sequences, or NaN if one is NaN."""
        errors = [
            compute_relative_error(out[tokens], expected)
            for tokens, expected in self._reference_samples
        ]
        return float(torch.tensor(errors).max())

    def check(self, out: Any, tolerance: float | None = None) -> str | None:
        """Returns an error message if `out` is incorrect."""
        if not out.isfinite().all():
            return "is not finite"
        for tokens, expected in self._reference_samples:
            factor = 2 if expected.numel() < MIN_ELEMENTS_FOR_STRICT_TOLERANCE else 1
            if message := check_relative_error(
                out[tokens], expected, factor * (tolerance or self.tolerance)
            ):
                return message
        return None
