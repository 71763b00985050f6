"""Streams, graphs, compilation and threads on a real GPU that PyTorch can use."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import hiptile
import numpy as np
import pytest
import torch
from attention import Batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

FIRST = Batch(page_count=300)
# As many tokens as the first, so that the two can share tensors.
SECOND = Batch([(2, 2500), (45, 45), (2, 700)], page_count=300, seed=1)


def to_gpu(array):
    return torch.tensor(array, device="cuda", dtype=torch.bfloat16)


def enqueue_delay():
    """Blocks the current stream for about 0.2 s."""
    torch.cuda._sleep(400_000_000)


def create_nan_like(qkv):
    return [torch.full_like(array, torch.nan) for array in qkv]


def copy_all(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@pytest.mark.parametrize(
    "indices", [np.asarray, lambda array: torch.tensor(array, device="cuda")]
)
def test_results_are_on_the_device_of_q(indices):
    out, lse = hiptile.prefill(
        *FIRST.get_qkv(to_gpu),
        *FIRST.get_indices(indices),
        causal=True,
        return_lse=True,
    )
    assert out.is_cuda and lse.is_cuda
    FIRST.check(out, lse, causal=True)


def test_a_tensor_on_another_device_is_rejected():
    q, k, v = FIRST.get_qkv(to_gpu)
    with pytest.raises(ValueError, match="`k_cache` is on cpu"):
        hiptile.prefill(q, k.cpu(), v, *FIRST.get_indices())


@pytest.mark.parametrize("is_planned", [True, False])
def test_a_call_is_stream_ordered_and_asynchronous(is_planned):
    valid_qkv = FIRST.get_qkv(to_gpu)
    # HIP synchronizes the stream when it uploads a table, so there the table starts on the GPU.
    to_indices = (
        (lambda array: torch.tensor(array).cuda()) if torch.version.hip else np.asarray
    )
    indices = FIRST.get_indices(to_indices)
    plan = hiptile.PrefillPlan(*valid_qkv, *indices)

    def attend(*qkv):
        return plan.run(*qkv) if is_planned else hiptile.prefill(*qkv, *indices)

    qkv, stream = create_nan_like(valid_qkv), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Warm up, since module loading and allocator growth may synchronize.
        enqueue_delay()
        copy_all(create_nan_like(valid_qkv), valid_qkv)
        attend(*valid_qkv)
        stream.synchronize()

        enqueue_delay()
        copy_all(qkv, valid_qkv)
        out = attend(*qkv)
        was_queued = not stream.query()
    stream.synchronize()
    FIRST.check(out)
    assert was_queued


def test_inputs_outlive_the_kernel_on_another_stream():
    qkv, stream = FIRST.get_qkv(to_gpu), torch.cuda.Stream()
    shapes = [array.shape for array in qkv]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        out = hiptile.prefill(*qkv, *FIRST.get_indices())
        out.fill_(torch.nan)
        enqueue_delay()
        hiptile.prefill(*qkv, *FIRST.get_indices(), out=out)
    del qkv
    reallocations = [
        torch.full(shape, torch.nan, device="cuda", dtype=out.dtype)
        for shape in shapes * 4
    ]
    torch.cuda.synchronize()
    FIRST.check(out)
    del reallocations


def test_a_plan_keeps_its_order_across_streams():
    first, second = FIRST.get_qkv(to_gpu), SECOND.get_qkv(to_gpu)
    outs = create_nan_like([first[0], second[0]])
    plan = hiptile.PrefillPlan(*first, *FIRST.get_indices())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        enqueue_delay()
        plan.run(*first, out=outs[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        plan.update(*SECOND.get_indices())
    with torch.cuda.stream(torch.cuda.Stream()):
        plan.run(*second, out=outs[1])
    del plan
    torch.cuda.synchronize()
    FIRST.check(outs[0])
    SECOND.check(outs[1])


@pytest.mark.parametrize("is_planned", [True, False])
def test_a_graph_replays_its_batch_after_the_plan_is_updated_and_dropped(is_planned):
    valid_qkv, second = FIRST.get_qkv(to_gpu), SECOND.get_qkv(to_gpu)
    qkv, graph = create_nan_like(valid_qkv), torch.cuda.CUDAGraph()
    plan = hiptile.PrefillPlan(*qkv, *FIRST.get_indices(), causal=True)
    with torch.cuda.graph(graph):
        if is_planned:
            out, lse = plan.run(*qkv, return_lse=True)
        else:
            out, lse = hiptile.prefill(
                *qkv, *FIRST.get_indices(), causal=True, return_lse=True
            )

    plan.update(*SECOND.get_indices())
    SECOND.check(plan.run(*second), causal=True)
    del plan
    gc.collect()
    SECOND.check(hiptile.prefill(*second, *SECOND.get_indices()))
    copy_all(qkv, valid_qkv)
    for _ in range(3):
        out.fill_(torch.nan)
        graph.replay()
        FIRST.check(out, lse, causal=True)


def test_planning_a_gpu_table_in_a_capture_raises_and_keeps_the_capture_valid():
    qkv = FIRST.get_qkv(to_gpu)
    indices = FIRST.get_indices(lambda array: torch.tensor(array, device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="being captured"):
            hiptile.PrefillPlan(*qkv, *indices)
        out = hiptile.prefill(*qkv, *FIRST.get_indices())
    graph.replay()
    FIRST.check(out)


def test_options_on_the_gpu_and_aiter():
    slopes, mask = np.float32([0.5, 0.25, 0, 0.125]), np.arange(6105) % 3 > 0
    options = {
        "sinks": slopes * 4,
        "alibi_slopes": slopes / 8,
        "k_scale": slopes[:2],
        "mask": mask,
    }
    tensors = {
        name: torch.tensor(array, device="cuda") for name, array in options.items()
    }
    qkv = FIRST.get_qkv(to_gpu)
    FIRST.check(hiptile.prefill(*qkv, *FIRST.get_indices(), **tensors), **options)

    arrays = FIRST.qo_indptr, FIRST.kv_indptr, FIRST.kv_indices, FIRST.kv_last_page_len
    *indices, kv_last_page_len = (
        torch.tensor(array, device="cuda") for array in arrays
    )
    out, lse = hiptile.aiter.mha_batch_prefill_func(
        *qkv,
        *indices,
        40,
        3000,
        causal=True,
        return_lse=True,
        kv_last_page_lens=kv_last_page_len,
    )
    hiptile.check_errors(out.device)
    FIRST.check(out, lse.T, causal=True)


def test_append_and_merge_are_captured():
    q, k, v = FIRST.get_qkv(to_gpu)
    slots = torch.tensor(np.concatenate(FIRST.slots), device="cuda")
    new_tokens, caches = (
        [cache.flatten(0, 1)[slots] for cache in (k, v)],
        create_nan_like([k, v]),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hiptile.append_kv(*new_tokens, *caches, slots=slots)
        state = hiptile.prefill(q, *caches, *FIRST.get_indices(), return_lse=True)
        out, lse = hiptile.merge_states(*state, *state)
    graph.replay()
    FIRST.check(out, lse - np.log(2))


def test_view_operations_are_captured():
    x, graph = torch.zeros(300, 70, device="cuda")[:, 7:], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = hiptile.sum(x), hiptile.cumsum(x, 0), hiptile.fma(x, 2, x)
    x.random_(5)
    graph.replay()
    assert all(map(torch.equal, results, (x.sum(), x.cumsum(0), 3 * x)))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(mode):
    @torch.compile(fullgraph=True, mode=mode)
    def attend(plan, q, k, v, qo_indptr, table):
        planned_out = plan.run(q * 2, k, v, scale=0.1)
        return -planned_out, -hiptile.prefill(q * 2, k, v, qo_indptr, table, scale=0.1)

    torch.compiler.reset()
    plan = hiptile.PrefillPlan(*FIRST.get_qkv(to_gpu), *FIRST.get_indices())
    # One shape with different pages, repeated until CUDA graphs are recorded and replayed.
    for seed in range(4):
        batch = Batch(page_count=300, seed=seed)
        plan.update(*batch.get_indices())
        for out in attend(
            plan, *batch.get_qkv(to_gpu), *batch.get_indices(torch.tensor)
        ):
            batch.check(-out, scale=0.2)


def test_threads_with_their_own_streams_share_a_plan():
    first, second = FIRST.get_qkv(to_gpu), SECOND.get_qkv(to_gpu)
    plan = hiptile.PrefillPlan(*first, *FIRST.get_indices())
    expected = plan.run(*first), hiptile.prefill(*second, *SECOND.get_indices())
    FIRST.check(expected[0])
    SECOND.check(expected[1])

    def run_on_new_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            pairs = [
                (plan.run(*first), hiptile.prefill(*second, *SECOND.get_indices()))
                for _ in range(50)
            ]
            return all(all(map(torch.equal, pair, expected)) for pair in pairs)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run_on_new_stream, range(24)))


def test_ten_thousand_calls_leak_no_gpu_memory():
    qkv, indices = FIRST.get_qkv(to_gpu), FIRST.get_indices()

    def get_free_bytes_after(call_count):
        for _ in range(call_count):
            hiptile.prefill(*qkv, *indices, return_lse=True)
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]

    assert get_free_bytes_after(100) <= get_free_bytes_after(10_000)


def test_cupy_on_a_stream_that_is_then_destroyed():
    cupy = pytest.importorskip("cupy")
    valid_qkv = FIRST.get_qkv(lambda array: cupy.asarray(array.astype(np.float16)))
    qkv = [cupy.full_like(array, np.nan) for array in valid_qkv]
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        enqueue_delay()
        for target, source in zip(qkv, valid_qkv, strict=True):
            cupy.copyto(target, source)
        plan = hiptile.PrefillPlan(*qkv, *FIRST.get_indices(), causal=True)
        out, lse = plan.run(*qkv, return_lse=True)
    stream.synchronize()
    del stream
    gc.collect()
    assert isinstance(out, cupy.ndarray)
    FIRST.check(out, lse, causal=True)
    FIRST.check(plan.run(*valid_qkv), causal=True)


def test_frameworks_with_different_streams_mix():
    cupy = pytest.importorskip("cupy")
    q, k, valid_v = FIRST.get_qkv(lambda array: to_gpu(array).half())
    q, (v,) = cupy.from_dlpack(q), create_nan_like([valid_v])
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        enqueue_delay()
        v.copy_(valid_v)
        FIRST.check(hiptile.prefill(q, k, v, *FIRST.get_indices(cupy.asarray)))


def test_jax():
    pytest.importorskip("jax")
    # Once JAX has opened the GPU, its threads invalidate later captures in the global mode.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        if not pool.submit(check_jax_on_gpu).result():
            pytest.skip("needs JAX with a GPU")


def check_jax_on_gpu():
    """Returns whether JAX has a GPU."""
    import jax

    if jax.default_backend() == "cpu":
        return False
    qkv = FIRST.get_qkv(lambda array: jax.numpy.asarray(array, "bfloat16") * 1)
    out, lse = hiptile.prefill(
        *qkv, *FIRST.get_indices(jax.numpy.asarray), causal=True, return_lse=True
    )
    assert isinstance(out, jax.Array) and out.device == qkv[0].device
    FIRST.check(out * 1, lse, causal=True)
    return True


def test_a_transformers_model_on_a_padded_batch():
    transformers = pytest.importorskip("transformers")
    hiptile.transformers.register()
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model = transformers.AutoModel.from_config(config).to("cuda", torch.float16).eval()
    token_ids = torch.randint(50, (2, 90), device="cuda")
    mask = torch.arange(90, device="cuda") >= torch.tensor([[0], [37]], device="cuda")
    results = []
    for name in "sdpa", "hiptile":
        model.set_attn_implementation(name)
        with torch.no_grad():
            results.append(
                torch.cat(
                    [model(token_ids, mask)[0][mask], model(token_ids)[0].flatten(0, 1)]
                ).float()
            )
    assert (results[0] - results[1]).norm() < 5e-3 * results[0].norm()
