"""hiptile and its peers on a prefill batch."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import hiptile
import torch
from batch import TOLERANCES, Batch, create_indptr
from c_api import CApi
from timing import Candidate, CandidateFactories
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

GATHERED_ADVANTAGE = "K and V gathered"
AITER_INDEX_PADDING = 128
"""The number of zeros that aiter's own tests append to `kv_page_indices`."""
MAX_BIAS_ELEMENTS = 1 << 28
"""The maximum total size of a batch's masks for the `sdpa` peer."""


def list_candidates(
    batch: Batch, c_api: CApi | None, peers: list[str]
) -> CandidateFactories:
    factories: CandidateFactories = {"python": lambda: create_python_candidate(batch)}
    if c_api:
        factories["c"] = lambda: create_c_candidate(batch, c_api)
    return factories | {
        name: functools.partial(create_candidate, batch)
        for name, (package, create_candidate) in PEERS.items()
        if package in peers and (batch.device != "cpu" or name not in GPU_PEERS)
    }


def _collect_arguments(
    batch: Batch,
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The index tensors, the plan options and the run options."""
    index_tensors = {
        "qo_indptr": batch.qo_indptr,
        **batch.create_table(batch.workload.get("table", "csr")),
    }
    if batch.masks:
        index_tensors["mask"] = torch.cat([mask.flatten() for mask in batch.masks])
    table_device = batch.device if batch.workload.get("gpu_tables") else "cpu"
    plan_options = {
        key: batch.workload[key]
        for key in batch.workload.keys() & {"kept_tokens", "batch_invariant"}
    }
    run_options = {
        "soft_cap": batch.workload.get("soft_cap"),
        "sinks": batch.sinks,
        "alibi_slopes": batch.slopes,
        "k_scale": batch.scales[0],
        "v_scale": batch.scales[1],
    }
    return (
        {name: tensor.to(table_device) for name, tensor in index_tensors.items()},
        {"causal": batch.causal, "window": batch.window, **plan_options},
        {name: value for name, value in run_options.items() if value is not None},
    )


def _create_hiptile_candidate(
    batch: Batch, create_plan: Callable[[], Callable[[], Any]], call: Callable[[], Any]
) -> Candidate:
    """With tables on the GPU, every layer uses the one-shot call."""
    if batch.workload.get("gpu_tables"):
        return Candidate(call, batch.check, compute_error=batch.compute_error)
    return Candidate(
        create_plan(), batch.check, call, compute_error=batch.compute_error
    )


def create_python_candidate(batch: Batch) -> Candidate:
    index_tensors, plan_options, run_options = _collect_arguments(batch)
    plan_options["mask"], qo_indptr = (
        index_tensors.pop("mask", None),
        index_tensors.pop("qo_indptr"),
    )
    table = getattr(hiptile.PageTable, batch.workload.get("table", "csr"))(
        **index_tensors
    )
    q, (k, v) = batch.q, batch.caches

    def discard_lse(function: Callable[[], Any]) -> Callable[[], Any]:
        return (lambda: function()[0]) if batch.workload.get("lse") else function

    def create_plan() -> Callable[[], Any]:
        run = hiptile.PrefillPlan(q, k, v, qo_indptr, table, **plan_options).run
        return discard_lse(functools.partial(run, q, k, v, **run_options))

    run_options["return_lse"] = batch.workload.get("lse", False)
    call = functools.partial(
        hiptile.prefill, q, k, v, qo_indptr, table, **plan_options, **run_options
    )
    return _create_hiptile_candidate(batch, create_plan, discard_lse(call))


def create_c_candidate(batch: Batch, c_api: CApi) -> Candidate:
    rows = batch.q.shape[:2]
    out = batch.q.new_full((*rows, batch.v.shape[3]), torch.nan, dtype=batch.out_dtype)
    lse = (
        out.new_empty(rows, dtype=torch.float32) if batch.workload.get("lse") else None
    )
    return _create_hiptile_candidate(
        batch,
        *c_api.bind_prefill(
            [batch.q, *batch.caches], *_collect_arguments(batch), out, lse
        ),
    )


def _uses_any_option(batch: Batch, *options: str) -> bool:
    """Whether the workload has one of `options`, or a mask or bias, which no fused peer supports."""
    return any(
        key in batch.workload for key in (*options, "mask", "kept_tokens", "alibi")
    )


def _gather_varlen_arguments(batch: Batch, dtype: Any) -> tuple[tuple[Any, ...], str]:
    """The arguments of a `varlen` function, and their advantage over the paged workload."""
    pairs = [batch.gather_kv(sequence, dtype) for sequence in range(len(batch.q_lens))]
    k, v = (
        torch.cat([rows.view(torch.uint8) for rows in tensors]).view(dtype)
        for tensors in zip(*pairs, strict=True)
    )
    indptrs = (
        batch.qo_indptr.to(batch.device),
        create_indptr(batch.kv_lens).to(batch.device),
    )
    advantage = (
        GATHERED_ADVANTAGE
        if dtype == batch.k.dtype
        else f"{GATHERED_ADVANTAGE} and converted"
    )
    return (
        batch.q.to(dtype),
        k,
        v,
        *indptrs,
        max(batch.q_lens),
        max(batch.kv_lens),
    ), advantage


def create_fa3_candidate(batch: Batch) -> Candidate | None:
    """The `fa3-fwd` wheel is built without pages, windows and f16, for which bf16 is substituted."""
    if _uses_any_option(batch, "window_left", "window_right"):
        return None
    options = {
        "causal": batch.causal,
        "softcap": batch.workload.get("soft_cap", 0.0),
        "num_splits": 0,
    }
    is_fp8 = (
        batch.q.dtype == torch.float8_e4m3fn
        and batch.workload.get("kv_scales") != "page"
    )
    is_fp8 &= batch.q.shape[2] % 16 == 0
    if is_fp8 and batch.scales[0] is not None:
        for name, scale in zip(("k_descale", "v_descale"), batch.scales, strict=True):
            options[name] = scale.expand(
                len(batch.q_lens), batch.kv_head_count
            ).contiguous()
    arguments, advantage = _gather_varlen_arguments(
        batch, batch.q.dtype if is_fp8 else torch.bfloat16
    )
    compute_attention = importlib.import_module(
        "fa3_fwd_interface"
    ).flash_attn_varlen_func

    def run() -> Any:
        out, lse = compute_attention(*arguments, **options, return_attn_probs=True)
        if batch.sinks is not None:
            out *= (lse.T - batch.sinks).sigmoid()[..., None]
        return out

    tolerance = max(batch.tolerance, TOLERANCES["bf16"])
    return Candidate(run, lambda out: batch.check(out, tolerance), advantage=advantage)


def create_torch_flash_candidate(batch: Batch) -> Candidate | None:
    """PyTorch's FlashAttention-2."""
    if _uses_any_option(batch, "soft_cap", "sinks", "v_head_dim"):
        return None
    arguments, advantage = _gather_varlen_arguments(batch, batch.out_dtype)
    compute_attention = functools.partial(
        torch.ops.aten._flash_attention_forward,
        *(*arguments, 0.0, batch.causal, False),
        window_size_left=batch.window[0],
        window_size_right=0 if batch.causal else batch.window[1],
    )
    return Candidate(lambda: compute_attention()[0], batch.check, advantage=advantage)


def create_cudnn_candidate(batch: Batch) -> Candidate | None:
    (sequence_count, q_len, kv_len), *other_groups = batch.workload["seqs"]
    is_causal = batch.causal and q_len > 1
    if other_groups or (is_causal and q_len != kv_len):
        return None
    if _uses_any_option(batch, "soft_cap", "sinks", "window_left", "window_right"):
        return None
    arguments, advantage = _gather_varlen_arguments(batch, batch.out_dtype)
    q, k, v = (
        rows.unflatten(0, (sequence_count, -1)).transpose(1, 2)
        for rows in arguments[:3]
    )

    def run() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(
                q, k, v, is_causal=is_causal, enable_gqa=True
            )

    return Candidate(
        run,
        lambda out: batch.check(out.transpose(1, 2).flatten(0, 1)),
        advantage=advantage,
    )


def create_sdpa_candidate(batch: Batch) -> Candidate | None:
    """One call per sequence. On a GPU it runs only the rows that no fused peer supports."""
    is_cpu, dtype = batch.device == "cpu", batch.out_dtype
    lengths = list(zip(batch.q_lens, batch.kv_lens, strict=True))
    bias_element_count = sum(q * kv for q, kv in lengths) * (
        1 if batch.slopes is None else batch.head_count
    )
    if (
        batch.workload.keys() & {"soft_cap", "sinks"}
        or bias_element_count > MAX_BIAS_ELEMENTS
    ):
        return None
    if not (is_cpu or _uses_any_option(batch)):
        return None
    is_causal_or_unmasked = not _uses_any_option(batch, "window_left", "window_right")

    def get_mask_arguments(sequence: int, q_len: int, kv_len: int) -> dict[str, Any]:
        if is_causal_or_unmasked and (q_len in (1, kv_len) or not batch.causal):
            return {"is_causal": batch.causal and q_len > 1}
        bias = batch.compute_bias(
            sequence, torch.arange(q_len, device=batch.device), dtype
        )
        return {
            "attn_mask": bias.unflatten(0, (min(len(bias), batch.kv_head_count), -1))
        }

    masks = [
        get_mask_arguments(sequence, *pair) for sequence, pair in enumerate(lengths)
    ]
    queries = (
        batch.q.to(dtype).unflatten(1, (batch.kv_head_count, -1)).split(batch.q_lens)
    )
    gather = batch.gather_kv if is_cpu else functools.cache(batch.gather_kv)

    def compute_attention(sequence: int) -> Any:
        # KV heads are the batch, so that a group shares its K and V by a stride of 0.
        q = queries[sequence].permute(1, 2, 0, 3)
        k, v = (
            rows.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1)
            for rows in gather(sequence, dtype)
        )
        out = scaled_dot_product_attention(q, k, v, **masks[sequence])
        return out.permute(2, 0, 1, 3).flatten(1, 2)

    def run() -> Any:
        fused_backend = (
            SDPBackend.FLASH_ATTENTION if is_cpu else SDPBackend.EFFICIENT_ATTENTION
        )
        with sdpa_kernel([fused_backend, SDPBackend.MATH]):
            return torch.cat(
                [compute_attention(sequence) for sequence in range(len(queries))]
            )

    return Candidate(run, batch.check, advantage="" if is_cpu else GATHERED_ADVANTAGE)


@functools.cache
def _get_flashinfer_workspace() -> Any:
    return torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")


def create_flashinfer_candidate(backend: str, batch: Batch) -> Candidate | None:
    """With `FLASHINFER_DISABLE_JIT`, only the rows whose modules are compiled already."""
    if (
        _uses_any_option(batch, "sinks", "window_right", "kv_scales")
        or batch.workload.get("layout") == "blocked"
    ):
        return None
    if batch.q.shape[2] not in (64, 128, 256):
        return None
    library = importlib.import_module("flashinfer")
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(
        _get_flashinfer_workspace(), backend=backend
    )
    kv_indptr, pages, last_page_len = batch.create_table("csr").values()
    plan = functools.partial(
        wrapper.plan,
        *(batch.qo_indptr, kv_indptr, pages.to(batch.device), last_page_len),
        *(batch.head_count, batch.kv_head_count, batch.q.shape[2], batch.page_size),
        causal=batch.causal,
        window_left=batch.workload.get("window_left", -1),
        logits_soft_cap=batch.workload.get("soft_cap"),
        q_data_type=batch.q.dtype,
        kv_data_type=batch.k.dtype,
    )
    caches = (
        (batch.k, batch.v)
        if batch.workload.get("table") == "ragged"
        else tuple(batch.caches)
    )
    run = functools.partial(wrapper.run, batch.q, caches)
    try:
        plan()
    except library.jit.core.MissingJITCacheError:
        return None
    return Candidate(run, batch.check, lambda: (plan(), run())[1])


def _collect_aiter_options(batch: Batch) -> dict[str, Any] | None:
    """The options that aiter's two functions share, or None if the workload is unsupported."""
    is_16_bit = batch.q.element_size() == batch.k.element_size() == 2
    if _uses_any_option(batch, "kv_scales") or not is_16_bit:
        return None
    options = {
        "causal": batch.causal,
        "window_size": tuple(-1 if side is None else side for side in batch.window),
        "logits_soft_cap": float(batch.workload.get("soft_cap", 0)),
    }
    return options if batch.sinks is None else options | {"sink_ptr": batch.sinks}


def create_aiter_paged_candidate(batch: Batch) -> Candidate | None:
    """`mha_batch_prefill_func`, on the same caches as hiptile."""
    options = _collect_aiter_options(batch)
    if options is None or batch.workload.get("layout") == "hnd":
        return None
    kv_indptr, pages, last_page_lens = (
        tensor.to(batch.device) for tensor in batch.create_table("csr").values()
    )
    # SGLang's caches are 3-D at page size 1.
    k, v = (
        cache[:, 0] if cache.ndim == 4 and batch.page_size == 1 else cache
        for cache in batch.caches
    )
    run = functools.partial(
        importlib.import_module("aiter").mha_batch_prefill_func,
        *(batch.q, k, v, batch.qo_indptr.to(batch.device), kv_indptr),
        torch.nn.functional.pad(pages, (0, AITER_INDEX_PADDING)),
        *(max(batch.q_lens), max(batch.kv_lens)),
        kv_last_page_lens=last_page_lens,
        **options,
    )
    return Candidate(run, batch.check, compute_error=batch.compute_error)


def create_aiter_varlen_candidate(batch: Batch) -> Candidate | None:
    """`flash_attn_varlen_func`, which dispatches to aiter's assembly kernels."""
    if (options := _collect_aiter_options(batch)) is None:
        return None
    options["window_size"] += (0,)  # The number of sink tokens.
    (q, k, v, cu_seqlens_q, cu_seqlens_k, *max_lengths), advantage = (
        _gather_varlen_arguments(batch, batch.q.dtype)
    )
    if batch.q_lens == batch.kv_lens:
        # aiter's self-attention fast path needs the two to be one object.
        cu_seqlens_k = cu_seqlens_q
    run = functools.partial(
        importlib.import_module("aiter").flash_attn_varlen_func,
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, *max_lengths),
        **options,
    )
    return Candidate(
        run, batch.check, advantage=advantage, compute_error=batch.compute_error
    )


PEERS: dict[str, tuple[str, Callable[[Batch], Candidate | None]]] = {
    "fa3": ("fa3_fwd_interface", create_fa3_candidate),
    "torch-flash": ("torch", create_torch_flash_candidate),
    "cudnn": ("torch", create_cudnn_candidate),
    "sdpa": ("torch", create_sdpa_candidate),
    "fi-fa2": ("flashinfer", functools.partial(create_flashinfer_candidate, "fa2")),
    "fi-fa3": ("flashinfer", functools.partial(create_flashinfer_candidate, "fa3")),
    "aiter-paged": ("aiter", create_aiter_paged_candidate),
    "aiter-varlen": ("aiter", create_aiter_varlen_candidate),
}
"""The package and the factory of each peer."""
GPU_PEERS = ("fa3", "torch-flash", "cudnn", "fi-fa2", "fi-fa3")
"""The peers that are omitted on the CPU even if their package is selected."""
