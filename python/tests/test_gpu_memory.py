"""Workspace memory and overlapping replays, on a real GPU that PyTorch can use."""

import gc
import time

import hiptile
import numpy as np
import pytest
import torch
from attention import Batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MIB = 1 << 20
RELEASE_TIMEOUT_SECONDS = 20
# The driver allocates in chunks, and keeps some memory of its own for graphs.
DRIVER_SLACK_BYTES = 16 * MIB
# Its keys are split, and the partial results take several MiB.
SPLIT_BATCH = Batch([(32, 16000)], head_counts=(8, 2), head_dim=128)
MASKED_BATCH = Batch([(1200, 16384)], head_counts=(1, 1))
MASK = np.random.default_rng(0).random(1200 * 16384) < 0.5


def to_gpu(array):
    return torch.tensor(array, device="cuda", dtype=torch.bfloat16)


def indices_to_gpu(array):
    return torch.tensor(array, device="cuda")


def capture_graph(function, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = function()
    return graph, result


def get_used_bytes():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return total_bytes - free_bytes


def wait_until(condition):
    deadline = time.monotonic() + RELEASE_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the memory was not released"
        time.sleep(0.01)


def create_call(kind, k, v):
    """A function of `q` that computes SPLIT_BATCH."""
    indices = SPLIT_BATCH.get_indices(
        indices_to_gpu if kind == "gpu_table" else np.asarray
    )
    if kind.endswith("table"):
        return lambda q: hiptile.prefill(q, k, v, *indices)
    capacity = (32, 1, 1000) if kind == "capacity" else None
    plan = hiptile.PrefillPlan(to_gpu(SPLIT_BATCH.q), k, v, *indices, capacity=capacity)
    return lambda q: plan.run(q, k, v)


for_each_call_kind = pytest.mark.parametrize(
    "kind", ["plan", "capacity", "host_table", "gpu_table"]
)


def assert_overlapping_runs_match(function, inputs):
    """Replays two graphs and makes an uncaptured call, on three streams that start together."""
    expected = [function(x) for x in inputs]
    graphs, outs = zip(
        *(
            capture_graph(lambda x=x: [function(x) for _ in range(8)])
            for x in inputs[:2]
        )
    )
    streams = [torch.cuda.Stream() for _ in inputs]
    for _ in range(20):
        for out in outs[0] + outs[1]:
            out.fill_(torch.nan)
        torch.cuda._sleep(4_000_000)
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for graph, stream in zip(graphs, streams):
            with torch.cuda.stream(stream):
                graph.replay()
        with torch.cuda.stream(streams[2]):
            uncaptured = [function(inputs[2]) for _ in range(8)]
        torch.cuda.synchronize()
        for results, reference in zip((*outs, uncaptured), expected, strict=True):
            assert all(torch.equal(result, reference) for result in results)


@for_each_call_kind
def test_overlapping_attention_replays_are_correct(kind):
    q, k, v = SPLIT_BATCH.get_qkv(to_gpu)
    attend = create_call(kind, k, v)
    SPLIT_BATCH.check(attend(q))
    assert_overlapping_runs_match(attend, [q, -q, q / 2])


@pytest.mark.parametrize("function", [hiptile.sum, lambda x: hiptile.cumsum(x, 0)])
def test_overlapping_reduction_and_scan_replays_are_correct(function):
    inputs = torch.rand(3, 1 << 20, device="cuda")
    assert_overlapping_runs_match(function, list(inputs))


@for_each_call_kind
def test_graphs_in_one_pool_share_scratch_and_release_it(kind):
    q, k, v = SPLIT_BATCH.get_qkv(to_gpu)
    attend, pool = create_call(kind, k, v), torch.cuda.graph_pool_handle()
    capture_graph(lambda: attend(q))[0].replay()
    initial_bytes = get_used_bytes()
    graphs = [capture_graph(lambda: attend(q), pool=pool)]
    one_graph_bytes = get_used_bytes()
    graphs += [capture_graph(lambda: attend(q), pool=pool) for _ in range(20)]
    assert get_used_bytes() - one_graph_bytes < DRIVER_SLACK_BYTES
    graphs += [capture_graph(lambda: attend(q)) for _ in range(20)]
    for graph, out in graphs:
        graph.replay()
    SPLIT_BATCH.check(out)
    del graphs, graph, out
    wait_until(lambda: get_used_bytes() - initial_bytes < DRIVER_SLACK_BYTES)


def test_a_graph_keeps_the_torch_memory_of_its_dropped_plan():
    qkv = MASKED_BATCH.get_qkv(to_gpu)
    out = torch.empty_like(qkv[0])
    capture_graph(out.zero_)
    gc.collect()
    initial_bytes = torch.cuda.memory_allocated()
    plans = [hiptile.PrefillPlan(*qkv, *MASKED_BATCH.get_indices(), mask=MASK)]
    assert torch.cuda.memory_allocated() - initial_bytes >= MASK.size
    graph, _ = capture_graph(lambda: plans.pop().run(*qkv, out=out))
    assert torch.cuda.memory_allocated() - initial_bytes >= MASK.size
    torch.cuda._sleep(1_000_000_000)
    graph.replay()
    replayed = torch.cuda.current_stream().record_event()
    del graph
    wait_until(lambda: torch.cuda.memory_allocated() - initial_bytes < MIB)
    assert replayed.query()
    MASKED_BATCH.check(out, mask=MASK)


def test_a_plan_made_in_a_capture_is_not_overwritten_by_temporaries():
    qkv = MASKED_BATCH.get_qkv(to_gpu)

    def attend():
        torch.zeros(4 * MASK.size, dtype=torch.uint8, device="cuda")
        return hiptile.prefill(*qkv, *MASKED_BATCH.get_indices(), mask=MASK)

    attend()
    initial_bytes = get_used_bytes()
    for _ in range(20):
        graph, out = capture_graph(attend)
        graph.replay()
    MASKED_BATCH.check(out, mask=MASK)
    del graph, out
    wait_until(lambda: get_used_bytes() - initial_bytes < DRIVER_SLACK_BYTES)


def test_a_graph_that_is_captured_without_the_context_manager():
    q, k, v = SPLIT_BATCH.get_qkv(to_gpu)
    attend, graph = create_call("plan", k, v), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        out = attend(q)
        graph.capture_end()
    del attend
    create_call("plan", v, k)(-q)
    graph.replay()
    SPLIT_BATCH.check(out)


def test_releasing_a_graph_does_not_invalidate_another_capture():
    qkv = MASKED_BATCH.get_qkv(to_gpu)
    plan = hiptile.PrefillPlan(*qkv, *MASKED_BATCH.get_indices(), mask=MASK)
    old_graph, out = capture_graph(lambda: plan.run(*qkv))
    # Clearing the list simulates destroying the graph, which PyTorch cannot do during a capture.
    hooks = hiptile._frameworks._get_hooks(hiptile._frameworks.TorchHooks)
    resources = hooks._graph_resources[old_graph]
    plan.update(*MASKED_BATCH.get_indices())
    del old_graph
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        allocated_bytes = torch.cuda.memory_allocated()
        resources.clear()
        wait_until(lambda: torch.cuda.memory_allocated() <= allocated_bytes - MASK.size)
        plan.run(*qkv, out=out)
    graph.replay()
    MASKED_BATCH.check(out)


def test_a_dropped_plan_outlives_its_run_on_another_stream():
    qkv = MASKED_BATCH.get_qkv(to_gpu)
    plan = hiptile.PrefillPlan(*qkv, *MASKED_BATCH.get_indices(), mask=MASK)
    with torch.cuda.stream(torch.cuda.Stream()):
        plan.run(*qkv)
        torch.cuda._sleep(400_000_000)
        out = plan.run(*qkv)
    allocated_bytes = torch.cuda.memory_allocated()
    del plan
    assert torch.cuda.memory_allocated() == allocated_bytes
    wait_until(lambda: torch.cuda.memory_allocated() <= allocated_bytes - MASK.size)
    torch.cuda.synchronize()
    MASKED_BATCH.check(out, mask=MASK)


def test_out_of_memory_in_torch_raises_memory_error():
    qkv, indices = MASKED_BATCH.get_qkv(to_gpu), MASKED_BATCH.get_indices()
    out = torch.empty_like(qkv[0])
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        # A new stream has no cached segments.
        with (
            torch.cuda.stream(torch.cuda.Stream(priority=-1)),
            pytest.raises(MemoryError),
        ):
            hiptile.prefill(*qkv, *indices, mask=MASK, out=out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    hiptile.prefill(*qkv, *indices, mask=MASK, out=out)
    MASKED_BATCH.check(out, mask=MASK)


def test_cupy_provides_workspace_except_in_a_capture():
    cupy = pytest.importorskip("cupy")
    pool, stream = cupy.get_default_memory_pool(), cupy.cuda.Stream(non_blocking=True)
    with stream:
        qkv = SPLIT_BATCH.get_qkv(lambda array: cupy.asarray(array.astype(np.float16)))
        out, initial_pool_bytes = cupy.empty_like(qkv[0]), pool.used_bytes()
        plan = hiptile.PrefillPlan(
            *qkv, *SPLIT_BATCH.get_indices(), capacity=(32, 1, 5 << 20)
        )
        assert pool.used_bytes() - initial_pool_bytes > 20 * MIB
        plan.run(*qkv, out=out)
        initial_bytes = get_used_bytes()
        for _ in range(20):
            stream.begin_capture()
            plan.run(*qkv, out=out)
            graph = stream.end_capture()
            out.fill(np.nan)
            graph.launch(stream)
        SPLIT_BATCH.check(out)
    del graph
    wait_until(lambda: get_used_bytes() - initial_bytes < DRIVER_SLACK_BYTES)
