"""One of the three ranks of test_distributed.py. It writes each step's outcome to a JSON file."""

import datetime
import json
import os
import sys
import time
from pathlib import Path

import hiptile
import numpy as np
import torch
import torch.distributed as dist
from attention import Batch

BATCH = Batch([(5, 5), (0, 9), (3, 0), (300, 420), (1, 3000), (20, 7)])
PAGES = np.arange(len(BATCH.kv_indices))
MASK = np.random.default_rng(0).random(np.diff(BATCH.qo_indptr) @ BATCH.kv_lens) < 0.7
SINKS = np.array([-1, 0, 2, 5], np.float32)
CASES = {
    "round robin": (PAGES % 3, {"causal": True}),
    "page ranges": (PAGES // 9 % 3, {"causal": True, "sinks": SINKS, "soft_cap": 2.0}),
    "window": (PAGES % 3, {"window": (40, 7), "kept_tokens": 4}),
    "mask": (PAGES // 2 % 3, {"causal": True, "mask": MASK}),
    "none on rank 0": (PAGES % 2 + 1, {"sinks": SINKS, "v_scale": 0.5}),
}


def to_bf16(array):
    return torch.tensor(array, dtype=torch.bfloat16)


def create_shard_arguments(owners):
    """This rank's arguments. Its caches contain only its own pages."""
    is_local_page = owners == dist.get_rank()
    page_ids = np.where(is_local_page, np.cumsum(is_local_page) - 1, -1)
    k, v = (
        to_bf16(cache[BATCH.kv_indices[is_local_page]]) for cache in (BATCH.k, BATCH.v)
    )
    table = hiptile.PageTable.csr(BATCH.kv_indptr, page_ids, BATCH.kv_last_page_len)
    return [to_bf16(BATCH.q), k, v, BATCH.qo_indptr, table, owners]


def compare_with_reference(owners, options):
    out, lse = hiptile.distributed.prefill(
        *create_shard_arguments(owners), return_lse=True, **options
    )
    BATCH.check(out, lse, **options)
    single_process_out = hiptile.prefill(
        *BATCH.get_qkv(to_bf16), *BATCH.get_indices(), **options
    )
    torch.testing.assert_close(out, single_process_out, rtol=2e-2, atol=2e-2)


def create_arguments():
    names = "q", "k_cache", "v_cache", "qo_indptr", "table", "owners"
    return dict(zip(names, create_shard_arguments(PAGES % 3), strict=True))


def run_with_changes(rank, changes):
    """`rank` alone replaces arguments with `changes(arguments)`."""
    arguments = create_arguments() | {"sinks": SINKS, "mask": MASK}
    if dist.get_rank() == rank:
        arguments |= changes(arguments)
    hiptile.distributed.prefill(**arguments)


def shorten_last_sequence(arguments):
    kv_indptr, page_ids, kv_last_page_len = arguments["table"]._arrays
    table = hiptile.PageTable.csr(
        kv_indptr, page_ids, kv_last_page_len - np.int32([0, 0, 0, 0, 0, 1])
    )
    return {"table": table, "mask": MASK[:-20]}


def swap_owners(arguments):
    """Exchanges ranks 0 and 1, which leaves rank 2's own pages valid."""
    return {"owners": np.array([1, 0, 2])[arguments["owners"]]}


def change_one_value(arguments):
    q = arguments["q"].clone()
    q[200, 1, 7] += 1
    return {"q": q}


# A substring of the expected error, and the change on rank 2.
MISMATCHES = {
    "the shape of `q`": lambda arguments: {"q": arguments["q"].repeat(2, 1, 1)},
    "in `q`": change_one_value,
    "`q` (hash": lambda arguments: {"q": arguments["q"].flip(0)},
    "`qo_indptr`": lambda _: {
        "qo_indptr": BATCH.qo_indptr - np.int32([0, 1, 1, 1, 1, 1, 1]),
        "mask": None,
    },
    "the sequence lengths of `table`": shorten_last_sequence,
    "`owners`": swap_owners,
    "`mask`": lambda _: {"mask": ~MASK},
    "`causal` (False on rank 0, True on rank 2)": lambda _: {"causal": True},
    "`window`": lambda _: {"window": (5000, None)},
    "`kept_tokens`": lambda _: {"kept_tokens": 3},
    "`batch_invariant`": lambda _: {"batch_invariant": True},
    "`scale` (None on rank 0, 0.5 on rank 2)": lambda _: {"scale": 0.5},
    "`soft_cap`": lambda _: {"soft_cap": 3.0},
    "`sinks`": lambda _: {"sinks": SINKS[::-1]},
    "`q_scale`": lambda _: {"q_scale": torch.full((4,), 2.0)},
    "`return_lse`": lambda _: {"return_lse": True},
}
UNEXPECTED_KEYWORD = (
    "TypeError: distributed.prefill() got an unexpected keyword argument"
)
# The start of the error on rank 1, and its change.
INVALID_ARGUMENTS = {
    "ValueError: sequence 0: its page 0 is on rank 3": lambda arguments: {
        "owners": arguments["owners"] + 3
    },
    "TypeError: `q` is a <class 'NoneType'>": lambda _: {"q": None},
    "TypeError: `table` is a": lambda _: {"table": None},
    "TypeError: `scale`": lambda _: {"scale": "none"},
    f"{UNEXPECTED_KEYWORD} 'softcap'": lambda _: {"softcap": 3.0},
    f"{UNEXPECTED_KEYWORD} 'alibi_slopes'": lambda _: {"alibi_slopes": SINKS},
    f"{UNEXPECTED_KEYWORD} 'capacity'": lambda _: {"capacity": (400, 6, 400)},
}


def compare_with_different_padding():
    """Padding rows of `q`, padding entries of `owners`, and index types may differ."""
    rank, arguments = dist.get_rank(), create_arguments()
    kv_indptr, page_ids, kv_last_page_len = arguments["table"]._arrays
    arguments["q"] = torch.cat([arguments["q"], to_bf16(np.full((2, 4, 64), rank))])
    arguments["owners"] = np.append(arguments["owners"], rank - 5)
    arguments["table"] = hiptile.PageTable.csr(
        kv_indptr, np.append(page_ids, -1), kv_last_page_len
    )
    arguments["qo_indptr"] = BATCH.qo_indptr.astype(np.int64 if rank else np.int32)
    scale = torch.tensor(0.1) if rank else 0.1
    BATCH.check(hiptile.distributed.prefill(**arguments, scale=scale)[:-2], scale=0.1)


def compare_at_equal_logits():
    """With logits of 1e8 the result is the mean of V, whatever each rank's share of the keys."""
    owners = np.array([0] * 6 + [1, 2])
    is_local_page = torch.tensor(owners == dist.get_rank())
    q, k = to_bf16(np.full((3, 2, 64), 4096)), to_bf16(np.full((8, 16, 2, 64), 4096))
    v = to_bf16(np.random.default_rng(1).normal(size=k.shape))
    table = hiptile.PageTable.blocks(
        (is_local_page.cumsum(0) - 1)[None], torch.tensor([128])
    )
    out = hiptile.distributed.prefill(
        q, k[is_local_page], v[is_local_page], np.array([0, 3]), table, owners[None]
    )
    expected = v.double().mean((0, 1)).expand(3, 2, 64)
    assert (out - expected).norm() <= 4e-3 * expected.norm()


def run_empty_batch():
    arguments = create_arguments()
    empty, zero = np.zeros(0, np.int32), np.zeros(1, np.int32)
    table = hiptile.PageTable.csr(zero, empty, empty)
    arguments |= {
        "q": arguments["q"][:0],
        "qo_indptr": zero,
        "table": table,
        "owners": empty,
    }
    assert hiptile.distributed.prefill(**arguments).shape == (0, 4, 64)


def run_step(step, *arguments):
    try:
        step(*arguments)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "ok"


def main():
    dist.init_process_group(
        "gloo",
        Path(sys.argv[1], "store").as_uri(),
        timeout=datetime.timedelta(seconds=100),
        world_size=3,
        rank=int(sys.argv[2]),
    )
    outcomes = {
        name: run_step(run_with_changes, rank, changes)
        for rank, cases in ((1, INVALID_ARGUMENTS), (2, MISMATCHES))
        for name, changes in cases.items()
    }
    outcomes["padding"] = run_step(compare_with_different_padding)
    outcomes["equal logits"] = run_step(compare_at_equal_logits)
    outcomes["empty batch"] = run_step(run_empty_batch)
    outcomes |= {
        name: run_step(compare_with_reference, *case) for name, case in CASES.items()
    }
    dist.barrier()
    path = Path(sys.argv[1], f"{dist.get_rank()}.json")
    if dist.get_rank() < 2:
        start = time.monotonic()
        outcomes["death"] = run_step(compare_with_reference, *CASES["round robin"])
        outcomes["timed out"] = time.monotonic() - start >= 100
    path.write_text(json.dumps(outcomes))
    # Exits without destroying the group, as a crashed rank would.
    os._exit(0)


if __name__ == "__main__":
    main()
