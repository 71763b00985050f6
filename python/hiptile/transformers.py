"""Hugging Face models on hiptile: call `register()`, then use `attn_implementation="hiptile"`.

The reference is eager attention, which every architecture implements. A model receives eager's mask
(see `_transformers_mask.py`), and the attention function gives each argument eager's meaning.
"""

import dis
import functools
import inspect
import re
import sys
import weakref
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ._transformers_layouts import UnpaddedLayout
from ._transformers_mask import create_mask, get_layout

__all__ = ["register"]

_NAME = "hiptile"

# Arguments that hiptile does not support unless they are false or 0.
_UNSUPPORTED_OPTIONS = ("dropout", "output_attentions")
# Model inputs that reach every layer and that eager attention ignores. Any other tensor is rejected,
# because a model may pass it instead of the mask that it builds for eager attention.
_IGNORED_TENSORS = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "input_ids",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "position_ids",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
    }
)

_CALLING_MODULES: weakref.WeakSet[Any] = weakref.WeakSet()
"""The attention modules that have called hiptile."""


@functools.cache
def register() -> None:
    """Makes "hiptile" an `attn_implementation`."""
    AttentionInterface.register(_NAME, _compute_attention)
    AttentionMaskInterface.register(_NAME, create_mask)

    # transformers accepts a registered name for every model, and has no hook to reject it.
    post_init = PreTrainedModel.post_init
    set_implementation = PreTrainedModel.set_attn_implementation

    @functools.wraps(post_init)
    def post_init_with_check(self: Any) -> None:
        post_init(self)
        _install_usage_check(self)

    @functools.wraps(set_implementation)
    def set_implementation_with_check(
        self: Any, attn_implementation: Any, *arguments: Any, **options: Any
    ) -> None:
        set_implementation(self, attn_implementation, *arguments, **options)
        if attn_implementation == _NAME and not _is_selected(self):
            raise ValueError(
                f"{type(self).__name__} cannot switch its attention implementation to hiptile"
            )
        _install_usage_check(self)

    PreTrainedModel.post_init = post_init_with_check
    PreTrainedModel.set_attn_implementation = set_implementation_with_check


def _list_submodels(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _is_selected(model: Any) -> bool:
    submodels = _list_submodels(model)
    return any(submodel.config._attn_implementation == _NAME for submodel in submodels)


def _install_usage_check(model: Any) -> None:
    """Makes the forward pass of `model` raise if it has selected hiptile and does not call it."""
    if not _is_selected(model):
        return
    # Only the outermost model is checked: a convolutional backbone has no attention to replace.
    for submodel in _list_submodels(model):
        submodel._hiptile_check_pending = submodel is model
    if _check_usage not in model._forward_hooks.values():
        model.register_forward_hook(_check_usage)


def _check_usage(model: Any, inputs: Any, output: Any) -> None:
    if model._hiptile_check_pending:
        _check_attention_was_called(model)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _check_attention_was_called(model: Any) -> None:
    if _is_selected(model) and _CALLING_MODULES.isdisjoint(model.modules()):
        raise ValueError(
            f"{type(model).__name__} does not support hiptile: its forward pass never called "
            "transformers' attention interface. Use another `attn_implementation`"
        )
    model._hiptile_check_pending = False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _compute_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    indices: Any = None,
    **options: Any,
) -> tuple[Any, None]:
    """Takes [batch, heads, tokens, d] and returns [batch, tokens, heads, d]."""
    if module is not None:
        _CALLING_MODULES.add(module)
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    query = query.expand(key.shape[0], -1, -1, -1)
    batch_size, _, q_length, _ = query.shape
    kv_length = key.shape[2]
    try:
        _check_options(type(module), options)
        if attention_mask is None and indices is None:
            _check_unmasked(q_length, kv_length, options)
            layout: Any = UnpaddedLayout(kv_length, causal=False)
        else:
            shape = batch_size, q_length, kv_length
            layout = get_layout(attention_mask, indices, shape)
        q = query.transpose(1, 2).flatten(0, 1)
        run_options = {"scale": scaling, "soft_cap": softcap or None, "sinks": s_aux}
        out = layout.compute_attention(q, key, value, run_options)
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(
            f"hiptile cannot run {type(module).__name__}: {error}"
        ) from error
    return out.unflatten(0, (batch_size, q_length)), None


def _check_options(module_type: type, options: dict[str, Any]) -> None:
    for name, option in options.items():
        if option is None or name in _IGNORED_TENSORS:
            continue
        if name in _UNSUPPORTED_OPTIONS:
            is_rejected = bool(option)
        else:
            is_rejected = (
                torch.is_tensor(option)
                or name == "cache"
                or name in _find_eager_options(module_type)
            )
        if is_rejected:
            raise ValueError(f"the argument `{name}` is not supported")


@functools.cache
def _find_eager_options(module_type: type) -> frozenset[str]:
    """The variables and `kwargs` keys that the eager functions in the module of `module_type` read."""
    names: set[str] = set()
    for base in module_type.__mro__:
        namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, function in namespace.items():
            if name.endswith("eager_attention_forward"):
                for instruction in dis.get_instructions(inspect.unwrap(function)):
                    if re.search("LOAD_(FAST|DEREF|CONST)", instruction.opname):
                        # From Python 3.13 one instruction may load two variables.
                        operand = instruction.argval
                        names.update(
                            operand if isinstance(operand, tuple) else [operand]
                        )
    return frozenset(names)


def _check_unmasked(q_length: int, kv_length: int, options: dict[str, Any]) -> None:
    """Without a mask eager attends to every key. Rejects arguments that contradict that."""
    if options.get("is_causal") and q_length > 1:
        raise ValueError("`is_causal` is True, but `attention_mask` is None")
    window = options.get("sliding_window")
    if window is not None and 0 < window < kv_length:
        raise ValueError(f"`sliding_window` is {window}, but `attention_mask` is None")
