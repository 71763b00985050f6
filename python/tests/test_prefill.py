"""`prefill` and `PrefillPlan` on the CPU."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hiptile
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from attention import Batch, create_indptr

BATCH = Batch()
TINY_BATCH = Batch([(1, 2)], head_counts=(1, 1), head_dim=8, page_size=2)


def to_jax_cpu(array, dtype=None):
    return jnp.asarray(array, dtype, device=jax.devices("cpu")[0])


CONVERTERS = {
    "numpy f32": np.asarray,
    "numpy f16": lambda array: array.astype(np.float16),
    "torch f32": torch.tensor,
    "torch bf16": lambda array: torch.tensor(array).bfloat16(),
    "jax f32": to_jax_cpu,
    "jax bf16": lambda array: to_jax_cpu(array, jnp.bfloat16),
}


@pytest.mark.parametrize("array_type", CONVERTERS)
def test_results_have_the_array_type_of_q(array_type):
    qkv = BATCH.get_qkv(CONVERTERS[array_type])
    out, lse = hiptile.prefill(*qkv, *BATCH.get_indices(), causal=True, return_lse=True)
    assert type(out) is type(lse) is type(qkv[0])
    assert out.dtype == qkv[0].dtype
    assert str(lse.dtype).endswith("float32")
    BATCH.check(out, lse, causal=True)


@pytest.mark.parametrize(
    "options", [{}, {"scale": -0.2}, {"window": (7, None)}, {"window": [0, 2**70]}]
)
def test_options(options):
    BATCH.check(
        hiptile.prefill(*BATCH.get_qkv(), *BATCH.get_indices(), **options), **options
    )


def test_every_table_format_with_mixed_frameworks():
    blocks = np.full((len(BATCH.pages), 200), -1)
    for row, pages in zip(blocks, BATCH.pages, strict=True):
        row[: len(pages)] = pages
    table = hiptile.PageTable.blocks(torch.tensor(blocks), to_jax_cpu(BATCH.kv_lens))
    BATCH.check(
        hiptile.prefill(
            BATCH.q, torch.tensor(BATCH.k), to_jax_cpu(BATCH.v), BATCH.qo_indptr, table
        )
    )

    k, v = (cache.reshape(-1, *cache.shape[2:]) for cache in (BATCH.k, BATCH.v))
    slots, kv_indptr = np.concatenate(BATCH.slots), create_indptr(BATCH.kv_lens)
    BATCH.check(
        hiptile.prefill(
            BATCH.q, k, v, BATCH.qo_indptr, hiptile.PageTable.csr(kv_indptr, slots)
        )
    )
    ragged = hiptile.PageTable.ragged(kv_indptr)
    BATCH.check(hiptile.prefill(BATCH.q, k[slots], v[slots], BATCH.qo_indptr, ragged))


def test_any_strides_and_read_only_inputs():
    def to_reversed_read_only_view(array):
        view = np.flip(np.asfortranarray(np.flip(array)))
        view.flags.writeable = False
        return view

    out = np.flip(np.zeros((*BATCH.q.shape, 2), np.float32)[..., 0])
    qkv, indices = (
        BATCH.get_qkv(to_reversed_read_only_view),
        BATCH.get_indices(to_reversed_read_only_view),
    )
    assert hiptile.prefill(*qkv, *indices, out=out) is out
    BATCH.check(out)


def test_a_broadcast_cache_of_terabytes_is_not_copied():
    cache = np.broadcast_to(np.float32(3), (2**31, 16, 2, 64))
    table = hiptile.PageTable.blocks(np.array([[2**31 - 1]]), np.array([16]))
    assert np.allclose(
        hiptile.prefill(BATCH.q[:2], cache, cache, np.array([0, 2]), table), 3
    )


def test_out_may_be_other_columns_of_a_fused_tensor():
    fused = np.concatenate([BATCH.q, BATCH.q], 1)
    hiptile.prefill(
        fused[:, :4], BATCH.k, BATCH.v, *BATCH.get_indices(), out=fused[:, 4:]
    )
    BATCH.check(fused[:, 4:])
    with pytest.raises(ValueError, match="`out` .* overlap `q`"):
        hiptile.prefill(
            fused[:, :4], BATCH.k, BATCH.v, *BATCH.get_indices(), out=fused[:, 3:7]
        )


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_an_empty_batch(convert):
    zero = np.array([0])
    qkv = (convert(array[:0]) for array in BATCH.get_qkv())
    table = hiptile.PageTable.csr(zero, zero[:0], zero[:0])
    assert hiptile.prefill(*qkv, zero, table).shape == (0, 4, 64)


def test_a_failed_update_leaves_the_plan_unchanged():
    first, second = (
        Batch(page_count=300),
        Batch([(9, 20), (2, 2)], page_count=300, seed=1),
    )
    plan = hiptile.PrefillPlan(*first.get_qkv(), *first.get_indices(), causal=True)
    first.check(
        *plan.run(*first.get_qkv(), scale=0.3, return_lse=True), causal=True, scale=0.3
    )
    plan.update(*second.get_indices())
    first.kv_indices[0] = 300
    with pytest.raises(ValueError, match="sequence 0: .* id 300"):
        plan.update(*first.get_indices())
    second.check(plan.run(*second.get_qkv()), causal=True)


class UnexportableArray:
    """An object whose DLPack export fails."""

    def __dlpack__(self, **_):
        raise BufferError("the buffer is not exportable")


@pytest.mark.parametrize(
    ("overrides", "error", "pattern"),
    [
        ({"q": [1.0]}, TypeError, "`q` is a .*list"),
        ({"q": BATCH.q.astype(float)}, TypeError, "`q` is f64"),
        ({"q": BATCH.q[0]}, ValueError, r"`q` has shape \[4, 64\]"),
        (
            {"q": torch.tensor(BATCH.q, requires_grad=True)},
            ValueError,
            "`q` requires a gradient",
        ),
        (
            {"q": torch.tensor(BATCH.q).cfloat().conj().imag},
            ValueError,
            "`q` is lazily negated",
        ),
        ({"q": torch.tensor(BATCH.q).to_sparse()}, TypeError, "`q`"),
        ({"q": torch.empty(BATCH.q.shape, device="meta")}, TypeError, "`q`"),
        ({"k_cache": UnexportableArray()}, TypeError, "`k_cache` .* not exportable"),
        ({"k_cache": BATCH.k.astype(np.float16)}, TypeError, "`k_cache` is f16"),
        (
            {"v_cache": np.ma.masked_invalid(BATCH.v)},
            ValueError,
            "`v_cache` has masked",
        ),
        (
            {"qo_indptr": BATCH.qo_indptr.astype(np.int16)},
            TypeError,
            "`qo_indptr` is i16",
        ),
        ({"table": BATCH.kv_indptr}, TypeError, "`table`"),
        (
            {"table": hiptile.PageTable.blocks(BATCH.kv_last_page_len, None)},
            TypeError,
            "`seq_lens`",
        ),
        ({"window": (-1, -1)}, ValueError, r"`window` is \(-1, -1\)"),
        ({"window": 128}, TypeError, "`window` is 128"),
        ({"scale": "1"}, TypeError, "`scale`"),
        ({"scale": float("nan")}, ValueError, "`scale` is NaN"),
        ({"out": BATCH.q}, ValueError, "`out` .* overlap `q`"),
        ({"out": np.zeros(3, np.float32)}, ValueError, r"`out` has shape \[3\]"),
        (
            {"out": np.broadcast_to(np.float32(0), BATCH.q.shape)},
            ValueError,
            "`out` is read-only",
        ),
        ({"out": to_jax_cpu(BATCH.q + 1)}, ValueError, "`out` is read-only"),
        ({"out": torch.zeros(64).expand(BATCH.q.shape)}, ValueError, "`out`: "),
    ],
)
def test_invalid_input_is_rejected_by_name(overrides, error, pattern):
    names, out = (
        ("q", "k_cache", "v_cache", "qo_indptr", "table"),
        np.full_like(BATCH.q, 7),
    )
    arguments = dict(
        zip(names, (*BATCH.get_qkv(), *BATCH.get_indices()), strict=True), out=out
    )
    with pytest.raises(error, match=pattern):
        hiptile.prefill(**arguments | overrides)
    assert (out == 7).all()


def test_autograd_is_respected():
    qkv = [torch.nn.Parameter(array) for array in BATCH.get_qkv(torch.tensor)]
    out = torch.ones_like(qkv[0])
    product = (qkv[0] * out).sum()
    with torch.no_grad():
        BATCH.check(hiptile.prefill(*qkv, *BATCH.get_indices(), out=out))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():
        BATCH.check(
            hiptile.prefill(*qkv, *BATCH.get_indices(), out=torch.empty_like(out))
        )


def test_threads_share_a_plan_with_bitwise_equal_results():
    plan = hiptile.PrefillPlan(*BATCH.get_qkv(), *BATCH.get_indices())
    calls = [
        lambda: plan.run(*BATCH.get_qkv()),
        lambda: hiptile.prefill(*BATCH.get_qkv(), *BATCH.get_indices()),
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call(), calls * 20))
    BATCH.check(results[0])
    assert all(np.array_equal(result, results[0]) for result in results)


def test_the_gil_is_released():
    # With a switch interval of 1000 s, the other thread runs only if this one releases the GIL.
    interval, start_event, completions = sys.getswitchinterval(), threading.Event(), []
    thread = threading.Thread(
        target=lambda: start_event.wait() and completions.append(True)
    )
    plan, out = (
        hiptile.PrefillPlan(*BATCH.get_qkv(), *BATCH.get_indices()),
        BATCH.q.copy(),
    )
    sys.setswitchinterval(1000)
    try:
        thread.start()
        start_event.set()
        deadline = time.monotonic() + 30
        while not completions and time.monotonic() < deadline:
            plan.run(*BATCH.get_qkv(), out=out)
        assert completions
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_ten_thousand_calls_leak_nothing(convert):
    qkv, indices = TINY_BATCH.get_qkv(convert), TINY_BATCH.get_indices(convert)

    def run_calls(count):
        for _ in range(count):
            hiptile.prefill(*qkv, *indices, return_lse=True)
            hiptile.PrefillPlan(*qkv, *indices).run(*qkv)
            try:
                hiptile.prefill(*qkv, *indices, out=qkv[0])
            except ValueError:
                pass

    def get_usage():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return [
            sys.getrefcount(array) for array in (*qkv, indices[0])
        ], pages * os.sysconf("SC_PAGESIZE")

    run_calls(1000)
    reference_counts, resident_bytes = get_usage()
    run_calls(10_000)
    assert get_usage()[0] == reference_counts
    assert get_usage()[1] - resident_bytes < 10_000 * 16


def test_no_framework_is_imported_and_a_forked_child_runs():
    script = """
import multiprocessing, sys, hiptile
assert not {"torch", "numpy", "jax"} & set(sys.modules)
from attention import Batch

def run(batch=Batch()):
    batch.check(hiptile.prefill(*batch.get_qkv(), *batch.get_indices()))

run()
child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, check=True
    )
