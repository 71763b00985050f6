"""Hugging Face models give the same results through hiptile as through PyTorch's attention."""

import copy
import itertools

import hiptile
import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    masking_utils,
)

hiptile.transformers.register()
SMALL_CONFIG = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@pytest.fixture(autouse=True)
def disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def run_reference_and_hiptile(model, run, reference="sdpa"):
    results = []
    for name in reference, "hiptile":
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(run())
    return results


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
)
def test_a_left_padded_batch_generates_the_same_tokens(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [
        "The capital of France is",
        "Hello",
        "A tensor descriptor maps each index to an offset, and",
    ]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="hiptile", dtype=torch.float32
    )
    options = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12}
    assert torch.equal(
        *run_reference_and_hiptile(model, lambda: model.generate(**inputs, **options))
    )


MASKS = {
    "none": [[1] * 9] * 2,
    "left": [[0, 0, 0, 1, 1, 1, 1, 1, 1], [1] * 9],
    "right and holes": [[1, 1, 1, 1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 0, 1, 1, 1]],
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_windows_and_caches(mask, window, cache):
    config = transformers.MistralConfig(
        **SMALL_CONFIG,
        num_key_value_heads=2,
        sliding_window=window,
        initializer_range=0.3,
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    inputs = {
        "input_ids": torch.randint(3, 50, (2, 9)),
        "attention_mask": torch.tensor(MASKS[mask]),
    }
    options = {
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    torch.testing.assert_close(
        *run_reference_and_hiptile(
            model,
            lambda: (
                model.generate(**inputs, **options, cache_implementation=cache).logits
            ),
        ),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("mask", MASKS)
def test_an_encoder_in_inference_mode(mask):
    model = AutoModel.from_config(
        transformers.BertConfig(**SMALL_CONFIG, initializer_range=0.3)
    ).eval()
    inputs = torch.randint(50, (2, 9)), torch.tensor(MASKS[mask])
    with torch.inference_mode():
        torch.testing.assert_close(
            *run_reference_and_hiptile(model, lambda: model(*inputs)[0]),
            atol=1e-4,
            rtol=1e-4,
        )


@pytest.mark.parametrize(
    ("config_name", "options"),
    [
        ("Gemma2Config", {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}),
        ("GptOssConfig", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_soft_caps_and_sinks(config_name, options):
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4}
    config = getattr(transformers, config_name)(
        **SMALL_CONFIG, **sizes, **options, initializer_range=0.3
    )
    model = AutoModel.from_config(config).eval()
    token_ids, mask = torch.randint(50, (2, 9)), torch.tensor(MASKS["left"])
    results = run_reference_and_hiptile(
        model, lambda: model(token_ids, mask)[0][mask.bool()], "eager"
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def assert_matches_sdpa(mask=None, **options):
    q, k, v = torch.randn(3, 2, 2, 6, 8)
    out, _ = AttentionInterface()["hiptile"](None, q, k, v, mask, **options)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_any_mask_even_if_it_is_refilled():
    mask = torch.empty(2, 1, 6, 6, dtype=torch.bool)
    for _ in range(200):
        # Increments of 0 or 1 produce every kind of query group, and fully masked rows.
        first, end = torch.randint(2, (2, 2, 1, 6, 1)).cumsum(3) + torch.randint(
            -2, 4, (2, 2, 1, 1, 1)
        )
        assert_matches_sdpa(
            mask.copy_((first <= torch.arange(6)) & (torch.arange(6) < end))
        )
    assert_matches_sdpa(torch.full((1, 1, 6, 6), -torch.inf).triu(2))
    assert_matches_sdpa(torch.rand(2, 1, 6, 6) < 0.6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dropout", 0.1),
        ("output_attentions", True),
        ("position_bias", torch.zeros(1, 2, 6, 6)),
        ("block_indices", torch.zeros(2, 2, 6, 1).long()),
        ("is_causal", True),
        ("sliding_window", 3),
    ],
)
def test_unsupported_options_are_rejected(name, value):
    with pytest.raises(ValueError, match=f"hiptile.*`{name}`"):
        assert_matches_sdpa(**{name: value})


@pytest.mark.parametrize(
    "mask", [torch.ones(2, 1, 6, 6), torch.eye(2).bool()[..., None, None]]
)
def test_unsupported_masks_are_rejected(mask):
    with pytest.raises(ValueError, match="`attention_mask`"):
        assert_matches_sdpa(mask)


def test_arguments_that_eager_ignores_are_accepted():
    bounds = torch.tensor([0, 6, 12])
    assert_matches_sdpa(
        cu_seq_lens_q=bounds,
        cu_seq_lens_k=bounds,
        max_length_q=6,
        seq_idx=torch.zeros(2, 6),
        use_cache=True,
    )


def eager_attention_forward(
    module, query, key, value, attention_mask, temperature=1, **kwargs
):
    """Simulates a future architecture's function, with options that hiptile does not support."""
    return value * temperature + kwargs.get("offset", 0), None


class FutureAttention(torch.nn.Module):
    pass


@pytest.mark.parametrize("name", ["temperature", "offset"])
def test_a_scalar_that_the_models_eager_function_reads_is_rejected(name):
    with pytest.raises(ValueError, match=f"hiptile.*`{name}`"):
        AttentionInterface()["hiptile"](
            FutureAttention(), *torch.randn(3, 2, 2, 6, 8), None, **{name: 2}
        )


@pytest.mark.parametrize("has_mask", [False, True])
def test_top_k_indices_restrict_the_mask(has_mask):
    q, k, v = torch.randn(3, 2, 2, 6, 8)
    indices = torch.cat(
        [torch.randint(-1, 6, (2, 6, 2)), torch.zeros(2, 6, 1).long()], 2
    )
    mask = torch.ones(2, 1, 6, 6).bool().tril(0 if has_mask else 6)
    out, _ = AttentionInterface()["hiptile"](
        None, q, k, v, mask if has_mask else None, indices=indices
    )
    selected = (indices[..., None] == torch.arange(6)).any(2)[:, None]
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask & selected
    )
    torch.testing.assert_close(out, expected.transpose(1, 2))


def create_masks(**arguments):
    """hiptile's mask and eager's."""
    return [
        masking_utils.AttentionMaskInterface()[name](**arguments)
        for name in ("hiptile", "eager")
    ]


def assert_matches_eager(mask, eager_mask):
    batch_size, _, q_length, kv_length = eager_mask.shape
    q, (k, v) = (
        torch.randn(batch_size, 4, q_length, 8),
        torch.randn(2, batch_size, 2, kv_length, 8),
    )
    out, _ = AttentionInterface()["hiptile"](None, q, k, v, mask)
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    expected = (q.double() @ k.mT / 8**0.5 + eager_mask).softmax(3) @ v
    torch.testing.assert_close(out, expected.transpose(1, 2).float())


PATTERNS = {
    "causal": {},
    "bidirectional": {
        "mask_function": masking_utils.bidirectional_mask_function,
        "allow_is_causal_skip": False,
    },
    "window": {
        "mask_function": masking_utils.sliding_window_causal_mask_function(3),
        "local_size": 3,
    },
    "wide window": {
        "mask_function": masking_utils.sliding_window_causal_mask_function(30),
        "local_size": 30,
    },
    "strided": {
        "mask_function": lambda b, h, i, j: (i - j) % 3 == 0,
        "allow_is_causal_skip": False,
    },
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_masks_match_eager_for_any_padding_and_cache_offset(pattern, monkeypatch):
    monkeypatch.setattr(hiptile._transformers_layouts, "_MIN_CHUNK_ELEMENTS", 40)
    sizes = itertools.product([1, 5], [(0, 0), (4, 0), (4, 2)], [0, 3], [0, 0.6, 1])
    for q_length, (q_offset, kv_offset), unused_slots, density in sizes:
        mask, eager_mask = create_masks(
            batch_size=2,
            q_length=q_length,
            kv_length=q_offset + q_length - kv_offset + unused_slots,
            q_offset=q_offset,
            kv_offset=kv_offset,
            attention_mask=torch.rand(2, q_offset + q_length) < density,
            **PATTERNS[pattern],
        )
        assert_matches_eager(mask, eager_mask)
        assert_matches_eager(mask[:, :, -2:], eager_mask[:, :, -2:])
        assert torch.equal(mask, eager_mask)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_write_through_a_view_of_the_mask_takes_effect(context):
    with context():
        masks = create_masks(batch_size=2, q_length=6, kv_length=6)
        for row in 1, 3:
            assert_matches_eager(*masks)
            for mask in masks:
                mask[:, :, row : row + 1][..., 4] = 0
        assert_matches_eager(*masks)


class AllocationRecorder(TorchDispatchMode):
    largest_bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor:
                self.largest_bytes = max(
                    self.largest_bytes, tensor.untyped_storage().nbytes()
                )
        return result


@pytest.mark.parametrize("pattern", ["causal", "window"])
def test_a_padded_batch_allocates_less_than_its_boolean_mask(pattern):
    length = 2048
    padding = torch.arange(length) >= torch.tensor([[0], [100]])
    q = torch.randn(2, 1, length, 8)
    with AllocationRecorder() as recorder:
        mask = masking_utils.AttentionMaskInterface()["hiptile"](
            batch_size=2,
            q_length=length,
            kv_length=length,
            attention_mask=padding,
            **PATTERNS[pattern],
        )
        AttentionInterface()["hiptile"](
            None, q, q, q, mask.to("cpu", copy=True).contiguous()
        )
    assert 0 < recorder.largest_bytes <= 2 * length * length / 4


def test_gemma_4_with_shared_kv_layers_drops_queries():
    config = transformers.Gemma4TextConfig(
        **SMALL_CONFIG | {"num_hidden_layers": 4},
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        head_dim=16,
        global_head_dim=32,
        num_key_value_heads=2,
        sliding_window=4,
        vocab_size_per_layer_input=50,
        hidden_size_per_layer_input=16,
        initializer_range=0.2,
    )
    model, token_ids = (
        AutoModelForCausalLM.from_config(config).eval(),
        torch.randint(50, (2, 9)),
    )
    results = run_reference_and_hiptile(
        model, lambda: model(token_ids, logits_to_keep=4).logits, "eager"
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_model_that_never_calls_hiptile_raises():
    config = transformers.BloomConfig(vocab_size=50, hidden_size=32)
    with pytest.raises(ValueError, match="cannot switch .* to hiptile"):
        AutoModel.from_config(config).set_attn_implementation("hiptile")
    model = copy.deepcopy(AutoModel.from_config(config, attn_implementation="hiptile"))
    for _ in range(2):
        with pytest.raises(ValueError, match="BloomModel does not support hiptile"):
            model(torch.randint(50, (2, 9)))


def create_llama():
    config = transformers.LlamaConfig(**SMALL_CONFIG, initializer_range=0.3)
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="hiptile"
    ).eval()


def test_a_compiled_model_with_a_static_cache():
    torch.compiler.reset()
    model, token_ids = create_llama(), torch.randint(3, 50, (2, 9))
    options = {
        "attention_mask": torch.tensor(MASKS["left"]),
        "max_new_tokens": 6,
        "eos_token_id": None,
        "pad_token_id": 0,
        "cache_implementation": "static",
    }
    expected = model.generate(token_ids, **options)
    model.forward = torch.compile(model.forward, backend="eager")
    assert torch.equal(model.generate(token_ids, **options), expected)


def test_a_trace_does_not_freeze_the_padding():
    model = create_llama()
    with pytest.raises(RuntimeError, match="hiptile cannot run.*`attention_mask`"):
        make_fx(lambda *inputs: model(*inputs).logits)(
            torch.randint(50, (2, 9)), torch.tensor(MASKS["left"])
        )
