"""Appending to a cache, and merging attention states."""

import hiptile
import numpy as np
import pytest
import torch
from attention import Batch

BATCH = Batch([(5, 5), (0, 9), (20, 77)])
NEW_SLOTS = np.concatenate([BATCH.slots[0], BATCH.slots[2][-20:]])


def compile_fullgraph(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def flatten_pages(cache):
    return cache.reshape(-1, *cache.shape[2:])


@pytest.mark.parametrize(
    "append", [hiptile.append_kv, compile_fullgraph(hiptile.append_kv)]
)
@pytest.mark.parametrize("use_slots", [False, True])
def test_append_writes_only_the_last_slots_of_each_sequence(append, use_slots):
    new_tokens, caches = [], []
    for cache in BATCH.k, BATCH.v:
        new_tokens.append(torch.tensor(flatten_pages(cache)[NEW_SLOTS]))
        caches.append(torch.tensor(cache))
        flatten_pages(caches[-1])[NEW_SLOTS] = 7
    if use_slots:
        append(*new_tokens, *caches, slots=torch.tensor(NEW_SLOTS))
    else:
        append(*new_tokens, *caches, *BATCH.get_indices(torch.tensor))
    np.testing.assert_array_equal(torch.stack(caches), [BATCH.k, BATCH.v])


@pytest.mark.parametrize("axis", [1, 2, 4])
def test_interleaved_fp8_caches_take_scaled_values(axis):
    shape = [3, 4, 2, 8]
    k_cache, v_cache = (
        torch.zeros(*shape[:axis], 2, *shape[axis:])
        .to(torch.float8_e4m3fn)
        .unbind(axis)
    )
    ones = torch.ones(1, 2, 8, dtype=torch.bfloat16)
    hiptile.append_kv(
        ones,
        3 * ones,
        k_cache,
        v_cache,
        slots=np.array([6]),
        k_scale=0.25,
        v_scale=torch.tensor([0.5]),
    )
    for cache, value in (k_cache, 4), (v_cache, 6):
        assert (
            cache[1, 2].float() == value
        ).all() and cache.float().sum() == 16 * value


@pytest.mark.parametrize(
    ("overrides", "error", "pattern"),
    [
        ({"slots": None}, TypeError, "`slots`"),
        ({"qo_indptr": BATCH.qo_indptr}, TypeError, "`slots`"),
        ({"slots": np.array([10**6])}, ValueError, "1000000"),
        (
            {"v_cache": np.broadcast_to(BATCH.v, BATCH.v.shape)},
            ValueError,
            "`v_cache` is read-only",
        ),
        ({"v_cache": BATCH.k}, ValueError, "`k_cache` .* overlap `v_cache`"),
        ({"v": BATCH.k[0, :1]}, ValueError, "`k_cache` .* overlap `v`"),
    ],
)
def test_append_rejects_invalid_arguments(overrides, error, pattern):
    new_tokens = np.ones((1, 2, 64), np.float32)
    arguments = {
        "k": new_tokens,
        "v": new_tokens,
        "k_cache": BATCH.k,
        "v_cache": BATCH.v,
        "slots": np.array([0]),
    }
    with pytest.raises(error, match=pattern):
        hiptile.append_kv(**arguments | overrides)


@pytest.mark.parametrize(
    ("convert", "merge"),
    [
        (np.asarray, hiptile.merge_states),
        (torch.tensor, compile_fullgraph(hiptile.merge_states)),
    ],
)
def test_merged_prefix_and_suffix_match_a_single_call(convert, merge):
    batch = Batch([(64, 3136)])
    q, k, v = batch.q, flatten_pages(batch.k), flatten_pages(batch.v)
    states = []
    for slots, causal in (batch.slots[0][:3072], False), (batch.slots[0][3072:], True):
        table = hiptile.PageTable.csr(np.array([0, len(slots)]), slots)
        states += hiptile.prefill(
            convert(q), k, v, batch.qo_indptr, table, causal=causal, return_lse=True
        )
    out, lse = merge(*states)
    assert type(out) is type(lse) is type(states[0])
    batch.check(out, lse, causal=True)
    with pytest.raises(ValueError, match="shape"):
        hiptile.merge_states(*states[:3], states[3][1:])


@pytest.mark.parametrize(
    "merge", [hiptile.merge_states, compile_fullgraph(hiptile.merge_states)]
)
@pytest.mark.parametrize("target", ["separate", "strided", "out_a", "out_b"])
def test_merge_writes_to_out(merge, target):
    torch.compiler.reset()
    generator = torch.Generator().manual_seed(0)
    out_a, out_b = (torch.randn(3, 2, 16, generator=generator) for _ in range(2))
    lse_a, lse_b = (torch.randn(3, 2, generator=generator) for _ in range(2))
    weight = torch.sigmoid(lse_a.double() - lse_b)[..., None]
    expected = weight * out_a + (1 - weight) * out_b
    out = {
        "separate": torch.empty(3, 2, 16),
        "strided": torch.empty(16, 2, 3).permute(2, 1, 0),
        "out_a": out_a,
        "out_b": out_b,
    }[target]
    result, lse = merge(out_a, lse_a, out_b, lse_b, out=out)
    assert result is out
    torch.testing.assert_close(out, expected.float())
    torch.testing.assert_close(lse, torch.logaddexp(lse_a, lse_b))


def test_merge_rejects_an_invalid_out_and_writes_nothing():
    values, lse = np.ones((4, 2, 8), np.float32), np.zeros((3, 2), np.float32)
    states = values[:3], lse, np.zeros((3, 2, 8), np.float32), lse
    for out, error, message in (
        (values[1:], ValueError, "overlaps `out_a`"),
        (np.ones((2, 2, 8), np.float32), ValueError, "`out` has shape"),
        (np.ones((3, 2, 8), np.float16), TypeError, "`out` is f16"),
    ):
        with pytest.raises(error, match=message):
            hiptile.merge_states(*states, out=out)
        assert (out == 1).all()
