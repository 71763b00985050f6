"""Captured graphs whose batch changes, and page tables that stay on a real GPU."""

import hiptile
import numpy as np
import pytest
import torch
from attention import Batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MAX_TOKEN_COUNT, MAX_BATCH_SIZE, PAGE_COUNT = 64, 6, 400
BATCHES = [
    Batch(sequences, page_count=PAGE_COUNT, seed=seed)
    for seed, sequences in enumerate(
        [
            [(5, 5), (3, 20)],
            [(2, 2500), (45, 45), (0, 9), (2, 700), (3, 0), (12, 3000)],
            [(1, 6000)],
        ]
    )
]


def to_gpu(array):
    return torch.tensor(array, device="cuda", dtype=torch.bfloat16)


def indices_to_gpu(array):
    return torch.tensor(array, device="cuda")


def load_batch(qkv, batch):
    """Copies `batch` into the tensors that a graph has captured."""
    for target, source in zip(qkv, batch.get_qkv(to_gpu), strict=True):
        target.fill_(torch.nan)[: len(source)] = source
    return qkv


def allocate_qkv():
    q, k, v = BATCHES[0].get_qkv(to_gpu)
    return load_batch((q.new_empty(MAX_TOKEN_COUNT, *q.shape[1:]), k, v), BATCHES[0])


def capture_graph(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def create_random_mask(batch):
    return (
        np.random.default_rng(0).random(np.diff(batch.qo_indptr) @ batch.kv_lens) < 0.5
    )


@pytest.mark.parametrize("create_mask", [lambda _: None, create_random_mask])
def test_a_graph_replayed_after_an_update_equals_the_uncaptured_call(create_mask):
    qkv, first = allocate_qkv(), BATCHES[0]
    plan = hiptile.PrefillPlan(
        *qkv,
        *first.get_indices(),
        causal=True,
        mask=create_mask(first),
        capacity=(MAX_TOKEN_COUNT, MAX_BATCH_SIZE, PAGE_COUNT),
    )
    graph, (out, lse) = capture_graph(lambda: plan.run(*qkv, return_lse=True))
    for batch in BATCHES * 2:
        plan.update(*batch.get_indices(), mask=create_mask(batch))
        load_batch(qkv, batch)
        graph.replay()
        token_count = len(batch.q)
        batch.check(
            out[:token_count], lse[:token_count], causal=True, mask=create_mask(batch)
        )
        assert not out[token_count:].any()
        assert torch.equal(out, plan.run(*qkv))
    with pytest.raises(ValueError, match="`capacity` is 64 tokens"):
        larger = Batch([(65, 65)])
        plan.update(*larger.get_indices(), mask=create_mask(larger))
    hiptile.check_errors()


def test_a_replay_with_tensors_too_small_for_the_batch_gives_nan_and_an_error():
    qkv = BATCHES[0].get_qkv(to_gpu)
    plan = hiptile.PrefillPlan(
        *qkv,
        *BATCHES[0].get_indices(),
        capacity=(MAX_TOKEN_COUNT, MAX_BATCH_SIZE, PAGE_COUNT),
    )
    graph, out = capture_graph(lambda: plan.run(*qkv))
    plan.update(*BATCHES[1].get_indices())
    graph.replay()
    assert out.isnan().all()
    with pytest.raises(ValueError, match="captured with 8 tokens.* has 64"):
        hiptile.check_errors()


def test_a_captured_call_follows_its_gpu_table():
    qkv = allocate_qkv()
    qo_indptr, seq_lens, block_table = (
        torch.zeros(shape, dtype=torch.int32, device="cuda")
        for shape in (MAX_BATCH_SIZE + 1, MAX_BATCH_SIZE, (MAX_BATCH_SIZE, PAGE_COUNT))
    )
    table = hiptile.PageTable.blocks(block_table, seq_lens)
    graph, outs = capture_graph(
        lambda: [
            hiptile.prefill(*qkv, qo_indptr, table, causal=causal)
            for causal in (False, True)
        ]
    )
    for batch in BATCHES:
        load_batch(qkv, batch)
        batch_size, token_count = len(batch.kv_lens), len(batch.q)
        qo_indptr.fill_(token_count)[: batch_size + 1] = indices_to_gpu(batch.qo_indptr)
        seq_lens.zero_()[:batch_size] = indices_to_gpu(batch.kv_lens)
        for row, pages in zip(block_table.fill_(-1), batch.pages, strict=False):
            row[: len(pages)] = indices_to_gpu(pages)
        graph.replay()
        for out, causal in zip(outs, (False, True), strict=True):
            batch.check(out[:token_count], causal=causal)
    hiptile.check_errors()


def test_the_calls_in_a_graph_share_their_scratch():
    qkv, indices = BATCHES[1].get_qkv(to_gpu), BATCHES[1].get_indices(indices_to_gpu)
    out = hiptile.prefill(*qkv, *indices)
    initial_free_bytes = torch.cuda.mem_get_info()[0]
    graph, _ = capture_graph(
        lambda: [hiptile.prefill(*qkv, *indices, out=out) for _ in range(200)]
    )
    out.zero_()
    graph.replay()
    BATCHES[1].check(out)
    assert initial_free_bytes - torch.cuda.mem_get_info()[0] < 256 << 20


def test_an_invalid_table_gives_nan_asynchronously_and_check_errors_reports_it():
    batch = BATCHES[1]
    qkv, page_ids = batch.get_qkv(to_gpu), batch.kv_indices.copy()
    expected = hiptile.prefill(*qkv, *batch.get_indices(indices_to_gpu))
    page_ids[batch.kv_indptr[1] + 2] = PAGE_COUNT
    qo_indptr, *table = map(
        indices_to_gpu,
        (batch.qo_indptr, batch.kv_indptr, page_ids, batch.kv_last_page_len),
    )
    out = torch.zeros_like(expected)
    torch.cuda._sleep(400_000_000)
    hiptile.prefill(*qkv, qo_indptr, hiptile.PageTable.csr(*table), out=out)
    assert not torch.cuda.current_stream().query()
    with pytest.raises(ValueError, match="sequence 1: its page 2 has id 400"):
        hiptile.check_errors()
    hiptile.check_errors()
    assert out[2:47].isnan().all()
    assert torch.equal(out[:2], expected[:2]) and torch.equal(out[47:], expected[47:])
