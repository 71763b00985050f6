"""Compares hiptile with eager attention on a tiny random model of each transformers architecture."""

# ruff: noqa: BLE001 (any exception is a recorded outcome)

import contextlib
import copy
import gc
import inspect
import re
import warnings
from unittest import mock

import hiptile.transformers
import huggingface_hub
import torch
import transformers
from hiptile import _transformers_layouts, _transformers_mask
from torch.nn.modules.module import (
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)
from torch.utils._pytree import keystr, tree_leaves_with_path
from transformers.models.auto import configuration_auto, modeling_auto

MAX_PARAMETER_COUNT = 6_000_000
MAX_ACTIVATION_SIZE = 1_000_000
SEQUENCE_LENGTH = 12
# The small value of each integer configuration field, by a pattern of its name. The first match wins.
SMALL_SIZES = {
    r"(.*_)?vocab_size(_.*)?": 128,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_ssm": 128,
    r"(num|n)_(key_value|kv|query)_(heads|groups)": 2,
    r"(.*_)?(n|num|attention)_(attention_)?heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?head_(dim|size)|d_kv|d_head|kv_channels|dim_head|mamba_d_head": 16,
    r"(.*_)?(hidden_(size|dim)|embed(ding)?_(dim|size))(_.*)?|d_model|n_embd|dim|emb_dim": 64,
    r".*(intermediate|ffn|mlp|proj(ection)?)_(size|dim)(_.*)?|d_ff|dff|d_inner|n_inner": 32,
    r"(.*_)?(hidden_sizes|conv_dim|channels_list)|num_filters|lru_width": 16,
    r"depths": 1,
    r".*_rank": 16,
    r".*experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(moe_)?(n|num)_((routed|local|zero)_)?experts|zero_expert_num": 4,
    r"n_groups?|mamba_n_groups|num_expert_groups|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 6,
    r"index_topk": 8,
    r"(mamba_)?(chunk_size|d_state)|(ssm_)?state_size": 8,
    r"num_kv_shared_layers": 0,
}
LAYER_COUNT_PATTERN = r"(.*_)?(num|n)_(\w+_)?layers?|(encoder|decoder)_layers|depth"

# Fields whose default is None although some architectures need a value.
REQUIRED_FIELDS = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
}
# Fields that the patterns cannot infer, such as a layer of each type in a hybrid.
OVERRIDES = {
    "bailing_hybrid": {"num_experts": 16},
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


def shrink_field(name, value):
    if isinstance(value, list | tuple) and re.search(
        "hidden_sizes|conv_dim|depths", name
    ):
        return [shrink_field(name, item) for item in value]
    if type(value) is not int or value <= 0:
        return value
    if re.search(r"token_(id|index)$", name):
        return value if value < 128 else 100 + value % 28
    for pattern, size in SMALL_SIZES.items():
        if re.fullmatch(pattern, name):
            return size
    return min(value, 2) if re.fullmatch(LAYER_COUNT_PATTERN, name) else value


def shrink_config(config, keep_derived_fields):
    """The constructor arguments of a tiny `config`, with one layer of each type."""
    fields = config.to_dict()
    if not keep_derived_fields:
        parameters = inspect.signature(type(config)).parameters
        fields = {
            name: value
            for name, value in fields.items()
            if name == "model_type"
            or (name in parameters and parameters[name].default is not None)
        }
    small_fields = {name: shrink_field(name, value) for name, value in fields.items()}
    if not keep_derived_fields:
        small_fields |= {
            name: value
            for name, value in REQUIRED_FIELDS.items()
            if name in parameters and small_fields.get(name) is None
        }
    if (
        type(fields.get("patch_size")) is int
        and fields["patch_size"] > 8
        and type(fields.get("image_size")) is int
    ):
        small_fields["image_size"] = 4 * fields["patch_size"]
    if fields.get("num_key_value_heads", 0) == fields.get("num_attention_heads", -1):
        small_fields["num_key_value_heads"] = small_fields["num_attention_heads"]
    if "qk_rope_head_dim" in fields and "head_dim" in fields:
        small_fields["head_dim"] = small_fields["qk_rope_head_dim"]

    layer_count = fields.get("num_hidden_layers")
    per_layer = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list) and len(value) == layer_count
    }
    layer_types = per_layer.get("layer_types") or per_layer.get("layers_block_type")
    indices = [0, 1]
    if layer_types:
        indices = sorted({0, layer_count - 1, *map(layer_types.index, layer_types)})
        small_fields["num_hidden_layers"] = len(indices)
    if per_layer and layer_count > 1:
        for name, values in per_layer.items():
            small_fields[name] = [
                shrink_field(name, values[index]) for index in indices
            ]

    if fields.get("per_layer_config"):
        overrides = {
            int(index): values for index, values in fields["per_layer_config"].items()
        }
        small_fields["per_layer_config"] = {
            new_index: {
                name: shrink_field(name, value)
                for name, value in overrides[index].items()
            }
            for new_index, index in enumerate(indices)
            if index in overrides
        }

    rope = copy.deepcopy(fields.get("rope_parameters"))
    if isinstance(rope, dict) and keep_derived_fields:
        pair_count = int(8 * rope.get("partial_rotary_factor", 1))
        if "mrope_section" in rope or re.search(
            "vl|omni|ocr|v_|qwen[34]", config.model_type
        ):
            rope["mrope_section"] = [
                pair_count // 4,
                pair_count // 4,
                pair_count - pair_count // 4 * 2,
            ]
            small_fields["rope_parameters"] = rope
    for name in config.sub_configs:
        if isinstance(getattr(config, name, None), transformers.PreTrainedConfig):
            small_fields[name] = shrink_config(
                getattr(config, name), keep_derived_fields
            )
    return small_fields | OVERRIDES.get(config.model_type, {})


def build_model(model_class, config, implementation):
    parameter_count = 0

    def count_parameters(module, name, parameter):
        nonlocal parameter_count
        parameter_count += parameter.numel()
        if parameter_count > MAX_PARAMETER_COUNT:
            raise MemoryError(
                f"{name} of {list(parameter.shape)} makes the model too large"
            )

    torch.manual_seed(0)
    with register_module_parameter_registration_hook(count_parameters):
        model = model_class._from_config(
            copy.deepcopy(config),
            attn_implementation=implementation,
            dtype=torch.float32,
        )
    # The default initialisation makes attention nearly uniform, and sets gates to 0.
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            if parameter.ndim >= 2:
                parameter.normal_(
                    0,
                    max(
                        parameter.shape[-1],
                        parameter[0].numel() if parameter.ndim > 3 else 0,
                    )
                    ** -0.5,
                )
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def limit_activations(module, inputs):
    if any(torch.is_tensor(x) and x.numel() > MAX_ACTIVATION_SIZE for x in inputs):
        raise MemoryError(f"the input of {type(module).__name__} is too large")


def list_input_candidates(model):
    """Keyword arguments to try, since no interface describes a model's inputs."""
    torch.manual_seed(1)
    parameters = inspect.signature(model.forward).parameters
    vision = getattr(model.config, "vision_config", None) or model.config
    size = getattr(vision, "image_size", None) or 64
    size = [size, size] if isinstance(size, int) else list(size)
    channel_count = getattr(vision, "num_channels", 3)
    mel_count = getattr(model.config, "num_mel_bins", 80)
    frame_count = 2 * getattr(model.config, "max_source_positions", 32)
    token_ids = torch.randint(5, 20, (2, SEQUENCE_LENGTH))
    text = {"input_ids": token_ids} if "input_ids" in parameters else {}
    decoder = (
        {"decoder_input_ids": token_ids[:, :7]}
        if "decoder_input_ids" in parameters
        else {}
    )
    if text:
        yield text | decoder
    if "grid_thw" in parameters:
        patch_size = getattr(vision, "patch_size", 14)
        width = 3 * getattr(vision, "temporal_patch_size", 1) * patch_size**2
        name = next(iter(parameters))
        yield {
            name: torch.randn(24, width),
            "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]]),
        }
    shapes = [
        ("pixel_values", (2, channel_count, *size)),
        ("input_values", (2, 4000)),
        ("input_features", (2, mel_count, frame_count)),
        ("input_features", (2, 64, mel_count)),
    ]
    for name, shape in shapes:
        if name in parameters:
            yield {name: torch.randn(shape)} | text | decoder


def list_scenarios(model, inputs):
    """Functions of a model, by name."""
    scenarios = {"unpadded": lambda model: model(**inputs)}
    if "input_ids" not in inputs:
        return scenarios
    mask = torch.ones(2, SEQUENCE_LENGTH, dtype=torch.int64)
    mask[0, :4] = 0
    both_sides = mask.clone()
    both_sides[1, -3:] = 0
    scenarios["padded"] = lambda model: model(**inputs, attention_mask=both_sides)

    def generate(model):
        return model.generate(
            inputs["input_ids"],
            attention_mask=mask,
            max_new_tokens=3,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            eos_token_id=None,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits

    if model.can_generate():
        scenarios["cached"] = generate
    return scenarios


def run_scenario(scenario, model):
    torch.manual_seed(2)
    leaves = {
        keystr(path): leaf for path, leaf in tree_leaves_with_path(scenario(model))
    }
    # Some models always return eager's attention probabilities, which no fused kernel has.
    return {
        path: leaf
        for path, leaf in leaves.items()
        if torch.is_tensor(leaf)
        and leaf.is_floating_point()
        and leaf.numel()
        and "attentions" not in path
    }


def run_eager(model_type, model_class):
    """A configuration that works, and each scenario with its eager outputs."""
    default = configuration_auto.CONFIG_MAPPING[model_type]()
    failures = []
    for keep_derived_fields in True, False:
        try:
            arguments = shrink_config(default, keep_derived_fields)
            arguments.pop("model_type", None)
            config = type(default)(**arguments)
            if model_class.config_class is not type(config):
                config = (
                    config.get_text_config()
                    if isinstance(config.get_text_config(), model_class.config_class)
                    else config
                )
            model = build_model(model_class, config, "eager")
        except Exception as error:
            failures.append(repr(error)[:200])
            continue
        for inputs in list_input_candidates(model):
            references = {}
            for name, scenario in list_scenarios(model, inputs).items():
                try:
                    with register_module_forward_pre_hook(limit_activations):
                        expected = run_scenario(scenario, model)
                    if not expected or any(
                        tensor.isnan().any() for tensor in expected.values()
                    ):
                        raise ValueError("no output, or NaN")
                    references[name] = scenario, expected
                except Exception as error:
                    failures.append(repr(error)[:200])
                    if not references:
                        break
            if references:
                return config, references
    raise RuntimeError("; ".join(dict.fromkeys(failures)))


def compute_error(actual, expected):
    """The largest difference relative to the largest finite value."""
    scale = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-6)
    difference = (actual - expected).where(actual != expected, 0).abs().max()
    return float((difference / scale).nan_to_num(1))


def count_calls(counts, key, owner, name):
    """A patch of `owner.name` that increments `counts[key]`, and keeps no arguments alive."""
    function = getattr(owner, name)

    def count_call(*arguments, **options):
        counts[key] += 1
        return function(*arguments, **options)

    return mock.patch.object(owner, name, count_call)


def compare_architecture(model_type, class_name, counts):
    try:
        model_class = getattr(transformers, class_name)
        config, references = run_eager(model_type, model_class)
    except Exception as error:
        return {"skipped": repr(error)[:500]}
    results, model = {}, None
    for name, (scenario, expected) in references.items():
        counts.update(call_count=0, dense_mask_count=0)
        try:
            model = model or build_model(model_class, config, "hiptile")
            actual = run_scenario(scenario, model)
        except Exception as error:
            results[name] = {"raised": f"{type(error).__name__}: {error}"}
            continue
        results[name] = {
            "error": max(
                compute_error(actual[path], expected[path]) if path in actual else 1
                for path in expected
            ),
            **counts,
        }
    return {"scenarios": results}


def compare_architectures(model_types=None):
    """The result of each model type: why it was skipped, or the outcome of each scenario."""
    hiptile.transformers.register()
    classes = (
        modeling_auto.MODEL_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )
    counts, results = {}, {}
    with contextlib.ExitStack() as stack:
        for context in (
            # Some default configurations query the hub.
            mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
            mock.patch("socket.socket.connect", side_effect=OSError("no network")),
            mock.patch("socket.getaddrinfo", side_effect=OSError("no network")),
            count_calls(counts, "call_count", _transformers_layouts, "prefill"),
            count_calls(counts, "call_count", hiptile.PrefillPlan, "run"),
            count_calls(
                counts, "dense_mask_count", _transformers_mask, "_create_row_reader"
            ),
            count_calls(
                counts,
                "dense_mask_count",
                _transformers_mask._MaskStorage,
                "materialize",
            ),
            warnings.catch_warnings(),
            torch.no_grad(),
        ):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        stack.callback(gc.unfreeze)
        for model_type in model_types or sorted(classes):
            # Otherwise each full collection scans every module imported so far.
            gc.collect()
            gc.freeze()
            names = classes[model_type]
            class_name = names if isinstance(names, str) else names[0]
            results[model_type] = compare_architecture(model_type, class_name, counts)
    return results
