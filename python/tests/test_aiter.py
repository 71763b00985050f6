"""The calls that SGLang and vLLM make of aiter."""

import numpy as np
import pytest
import torch
from attention import Batch, create_indptr
from hiptile.aiter import flash_attn_varlen_func, mha_batch_prefill_func

BATCH = Batch([(5, 5), (0, 9), (20, 77)], value_denominator=2)
SINKS, SLOPES = np.float32([0, 1, 2, -1]), np.float32([0.5, 0.25, 0.125, 0])
SLOTS = torch.tensor(np.concatenate(BATCH.slots)).int()
QO_INDPTR, TOKEN_INDPTR = (
    torch.tensor(BATCH.qo_indptr),
    torch.tensor(create_indptr(BATCH.kv_lens)),
)
CSR = torch.tensor(BATCH.kv_indptr), torch.tensor(BATCH.kv_indices)
KV_LAST_PAGE_LEN = torch.tensor(BATCH.kv_last_page_len)
BLOCK_TABLE = torch.nn.utils.rnn.pad_sequence(
    [torch.tensor(pages) for pages in BATCH.pages], True
)
Q, K, V = BATCH.get_qkv(lambda array: torch.tensor(array).bfloat16())


def run_paged(q=Q, k=K, v=V, **options):
    return mha_batch_prefill_func(
        q, k, v, QO_INDPTR, *CSR, 20, 77, kv_last_page_lens=KV_LAST_PAGE_LEN, **options
    )


def run_ragged(**options):
    k, v = K.flatten(0, 1)[SLOTS], V.flatten(0, 1)[SLOTS]
    lengths = {"max_seqlen_q": 20, "max_seqlen_k": 77, "min_seqlen_q": 1}
    return flash_attn_varlen_func(
        q=Q,
        k=k,
        v=v,
        cu_seqlens_q=QO_INDPTR,
        cu_seqlens_k=TOKEN_INDPTR,
        **lengths,
        **options,
    )


@pytest.mark.parametrize("soft_cap", [0.0, 2.0])
def test_sglang_on_pages_of_one_token(soft_cap):
    # SGLang's `kv_indices` is longer than the batch needs, and its tail is uninitialized.
    kv_indices = torch.cat([SLOTS, torch.full((256,), -7).int()])
    out = mha_batch_prefill_func(
        Q,
        K.flatten(0, 1),
        V.flatten(0, 1),
        QO_INDPTR,
        TOKEN_INDPTR,
        kv_indices,
        20,
        77,
        causal=True,
        logits_soft_cap=soft_cap,
        alibi_slopes=None,
        return_lse=False,
        return_attn_probs=False,
        window_size=(9, -1),
        sink_ptr=torch.tensor(SINKS).bfloat16(),
    )
    assert out.is_contiguous()
    BATCH.check(
        out, causal=True, soft_cap=soft_cap or None, window=(9, None), sinks=SINKS
    )


def test_sglang_in_fp8_with_the_5d_layout():
    q, k, v = (array.to(torch.float8_e4m3fnuz) for array in (Q, K, V))
    k = k.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4).contiguous()
    v = v.unflatten(1, (-1, 16)).permute(0, 3, 1, 4, 2).contiguous()
    descales = {
        f"{name}_descale": torch.tensor([value])
        for name, value in zip("qkv", (0.5, 0.25, 2.0), strict=True)
    }
    out = run_paged(q, k, v, softmax_scale=0.3, causal=True, **descales)
    assert out.dtype == torch.bfloat16
    BATCH.check(out, causal=True, scale=0.3, q_scale=0.5, k_scale=0.25, v_scale=2)


def test_a_block_table_with_page_scales_and_kept_tokens():
    scales = 2.0 ** torch.randint(-2, 1, (len(K), 2, 2), generator=torch.manual_seed(0))
    table = {"block_table": BLOCK_TABLE, "seqlen_k": TOKEN_INDPTR.diff()}
    out, lse = run_paged(
        kv_block_descale=scales,
        window_size=(4, 2),
        sink_size=3,
        return_lse=True,
        **table,
    )
    k_scale, v_scale = scales.permute(2, 0, 1).numpy()
    BATCH.check(
        out, lse.T, window=(4, 2), kept_tokens=3, k_scale=k_scale, v_scale=v_scale
    )


@pytest.mark.parametrize(
    ("window_size", "expected_options"),
    [
        (None, {}),
        ((-1, -1), {}),
        ((9, 0), {"window": (9, 0)}),
        ((9, 0, 2), {"window": (9, 0), "kept_tokens": 2}),
        (torch.tensor([9, -1]), {"window": (9, None)}),
        (torch.tensor([9, 0, 2]), {"window": (9, 0), "kept_tokens": 2}),
    ],
)
def test_vllm_writes_into_a_slice_of_its_output(window_size, expected_options):
    out = torch.empty(len(Q) + 3, *Q.shape[1:], dtype=Q.dtype)[3:]
    options = {
        "dropout_p": 0.0,
        "softmax_scale": 0.2,
        "causal": True,
        "alibi_slopes": torch.tensor(SLOPES),
    }
    assert run_ragged(window_size=window_size, out=out, **options) is out
    BATCH.check(out, scale=0.2, causal=True, alibi_slopes=SLOPES, **expected_options)


def test_vllm_gets_a_packed_lse_by_head():
    out, lse = run_ragged(causal=False, return_lse=True)
    assert lse.shape == (4, 25) and lse.is_contiguous()
    BATCH.check(out, lse.T)


@pytest.mark.parametrize("call", [run_paged, run_ragged])
def test_scalars_may_be_tensors(call):
    scalars = {
        "softmax_scale": 0.25,
        "logits_soft_cap": 2.0,
        "causal": True,
        "dropout_p": 0.0,
    }
    tensors = {name: torch.tensor(value) for name, value in scalars.items()}
    out = call(window_size=(torch.tensor(9), torch.tensor(-1)), **tensors)
    BATCH.check(out, scale=0.25, soft_cap=2.0, causal=True, window=(9, None))


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize("values", [0.5, [0.5, 2.0]])
def test_a_descale_may_be_expanded_over_sequences(name, values):
    descale = torch.tensor(values).expand(3, 2)
    scale = descale[0].numpy().repeat(2 if name == "q" else 1)
    BATCH.check(run_paged(**{f"{name}_descale": descale}), **{f"{name}_scale": scale})


def test_descales_are_indexed_by_sequence_even_with_as_many_pages():
    batch = Batch([(2, 9), (3, 16), (1, 4)], page_count=3, seed=3)
    assert batch.kv_indices.tolist() != [0, 1, 2]
    descale = torch.tensor([[0.5, 1], [2, 0.25], [1, 4]])
    out = mha_batch_prefill_func(
        *batch.get_qkv(torch.tensor),
        *map(torch.tensor, (batch.qo_indptr, batch.kv_indptr, batch.kv_indices)),
        3,
        16,
        kv_last_page_lens=torch.tensor(batch.kv_last_page_len),
        q_descale=descale / 2,
        k_descale=descale,
        v_descale=descale,
    )
    page_scale = descale.numpy()[np.argsort(batch.kv_indices)]
    k_scale = page_scale * page_scale / 2
    batch.check(out, k_scale=k_scale, v_scale=page_scale)


def run_varlen_with_block_table(**options):
    return flash_attn_varlen_func(
        Q, K, V, QO_INDPTR, TOKEN_INDPTR, 20, 77, block_table=BLOCK_TABLE, **options
    )


@pytest.mark.parametrize("call", [run_paged, run_ragged, run_varlen_with_block_table])
def test_each_sequence_may_have_its_own_slopes(call):
    slopes = np.stack([SLOPES, SLOPES, SLOPES[::-1]])
    out, lse = call(alibi_slopes=torch.tensor(slopes), return_lse=True)
    BATCH.check(out, lse.T, alibi_slopes=slopes)


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (run_paged, "dropout_p", 0.1),
        (run_paged, "return_attn_probs", True),
        (run_paged, "block_table", BLOCK_TABLE),
        (run_paged, "kv_block_descale", torch.ones(len(K), 2)),
        (run_paged, "k_descale", torch.ones(len(K), 2)),
        (run_paged, "window_size", (1, 2, 3, 4)),
        (run_ragged, "dropout_p", 0.1),
        (run_ragged, "bias", torch.zeros(25, 77)),
        (run_ragged, "cu_seqlens_k_padded", TOKEN_INDPTR),
        (run_ragged, "alibi_slopes", torch.zeros(2, 4)),
    ],
)
def test_unsupported_arguments_are_rejected_by_name(call, name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        call(**{name: value})
