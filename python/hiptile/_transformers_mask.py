"""The attention mask that a Hugging Face model receives: eager's, materialised only if it is read.

Model code may add to, slice or concatenate its mask, and every architecture is written for eager's
additive one. Most only pass it to the attention function, which uses its layout and never its elements.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from ._tracing import reject_recording
from ._transformers_layouts import (
    Layout,
    RowReader,
    Shape,
    UnpaddedLayout,
    analyze_mask,
    analyze_padding,
)


@dataclass
class _MaskStorage:
    """What a `_LazyMask` shares with its views."""

    read_rows: RowReader
    shape: Shape
    dtype: Any
    device: Any
    dense: Any = None

    def materialize(self) -> Any:
        if self.dense is None:
            with torch.inference_mode(False):
                batch_size, q_length, kv_length = self.shape
                self.dense = torch.full(
                    (batch_size, 1, q_length, kv_length),
                    torch.finfo(self.dtype).min,
                    dtype=self.dtype,
                    device=self.device,
                )
                unmasked = self.read_rows(0, q_length)[:, None].to(self.device)
                self.dense.masked_fill_(unmasked, 0)
        return self.dense


class _LazyMask(torch.Tensor):  # type: ignore[misc]
    """Query rows `rows` of an additive mask of [batch, 1, queries, keys]."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    mask_storage: _MaskStorage
    rows: range
    get_layout: Callable[[], Layout]

    @staticmethod
    def create(
        mask_storage: _MaskStorage,
        rows: range,
        get_layout: Callable[[], Layout] | None = None,
    ) -> Any:
        batch_size, q_length, kv_length = mask_storage.shape
        # An inference tensor has no version counter, which `get_layout` needs once it is dense.
        with torch.inference_mode(False):
            mask = torch.Tensor._make_wrapper_subclass(
                _LazyMask,
                (batch_size, 1, len(rows), kv_length),
                strides=(q_length * kv_length, q_length * kv_length, kv_length, 1),
                storage_offset=rows.start * kv_length,
                dtype=mask_storage.dtype,
                device=mask_storage.device,
            )

        def analyze_rows() -> Layout:
            reject_recording("attention with a windowed, packed or custom mask")
            return analyze_mask(
                lambda start, end: mask_storage.read_rows(
                    rows.start + start, rows.start + end
                ),
                (batch_size, len(rows), kv_length),
            )

        mask.mask_storage, mask.rows = mask_storage, rows
        mask.get_layout = functools.cache(get_layout or analyze_rows)
        return mask

    def materialize(self) -> Any:
        return self.mask_storage.materialize()[:, :, self.rows.start : self.rows.stop]

    def to(self, *arguments: Any, **options: Any) -> Any:
        """Stays lazy when a device map moves each layer's inputs."""
        source = torch.empty(0, dtype=self.dtype, device=self.device)
        target = source.to(*arguments, **options)
        if target is source:
            return self
        if target.dtype != self.dtype or self.mask_storage.dense is not None:
            return self.materialize().to(*arguments, **options)
        mask_storage = replace(self.mask_storage, device=target.device)
        return _LazyMask.create(mask_storage, self.rows, self.get_layout)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is torch.ops.aten.alias.default:
            mask = arguments[0]
            return cls.create(mask.mask_storage, mask.rows, mask.get_layout)
        if function is torch.ops.aten.slice.Tensor and not options:
            # The dispatcher omits trailing arguments that have their default values.
            defaults: Any = None, 0, None, None, 1
            mask, dim, *bounds = tuple(arguments) + defaults[len(arguments) :]
            selected = range(mask.shape[dim])[slice(*bounds)]
            if len(selected) == mask.shape[dim]:
                return cls.create(mask.mask_storage, mask.rows, mask.get_layout)
            if dim % 4 == 2 and selected and selected.step == 1:
                return cls.create(mask.mask_storage, mask.rows[slice(*bounds)])
        arguments, options = tree_map_only(
            cls, cls.materialize, (arguments, options or {})
        )
        return function(*arguments, **options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    dtype: Any = torch.float32,
    device: Any = "cpu",
    **options: Any,
) -> Any:
    """Takes the arguments of transformers' `eager_mask`, and returns an equal result."""
    # A static cache increments its offset tensor in place.
    q_offset, kv_offset = int(q_offset), int(kv_offset)
    # The skip flags guarantee a causal or bidirectional mask, except for padding and a window of `local_size`.
    is_global = local_size is None or kv_offset + kv_length < local_size
    is_causal = mask_function is causal_mask_function or (
        allow_is_causal_skip and local_size is not None and is_global
    )
    is_bidirectional = mask_function is bidirectional_mask_function

    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        reject_recording("attention with an `attention_mask`")
        padding = padding.clone()
    if (
        allow_is_bidirectional_skip
        and (local_size is None or kv_length < local_size)
        and (padding is None or padding.all())
    ):
        return None

    def read_rows(start: int, end: int) -> Any:
        return sdpa_mask(
            batch_size=batch_size,
            q_length=end - start,
            kv_length=kv_length,
            q_offset=q_offset + start,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=padding,
            allow_is_causal_skip=False,
            device=device,
            **options,
        )[:, 0]

    # The last query of a causal mask is at key `used_length - 1`.
    used_length = q_offset + q_length - kv_offset if is_causal else kv_length

    def analyze_plain_mask() -> Layout:
        if padding is not None:
            is_key_used = (
                padding[:batch_size, kv_offset : kv_offset + used_length].cpu().bool()
            )
            if not is_key_used.all():
                return analyze_padding(is_key_used, q_length, is_causal)
        return UnpaddedLayout(used_length, causal=is_causal and q_length > 1)

    is_plain = is_bidirectional or (is_causal and q_length <= used_length <= kv_length)
    mask_storage = _MaskStorage(
        read_rows, (batch_size, q_length, kv_length), dtype, device
    )
    return _LazyMask.create(
        mask_storage, range(q_length), analyze_plain_mask if is_plain else None
    )


_LAYOUT_CACHE = WeakIdKeyDictionary()
"""The shape, version and layout of each dense mask, since every layer passes the same one."""


def get_layout(mask: Any, indices: Any, shape: Shape) -> Layout:
    """The layout of the keys that `mask` permits and that `indices` lists. One may be None."""
    if (
        isinstance(mask, _LazyMask)
        and indices is None
        and mask.mask_storage.dense is None
        and mask.shape == (shape[0], 1, *shape[1:])
    ):
        return mask.get_layout()
    reject_recording("attention with a dense `attention_mask`")
    read_rows = None if mask is None else _create_row_reader(mask, shape)
    is_additive = mask is None or mask.dtype != torch.bool
    if read_rows is None or indices is not None:
        return analyze_mask(_select_keys(read_rows, indices, shape), shape, is_additive)
    if mask.is_inference():
        return analyze_mask(read_rows, shape, is_additive)
    state = shape, mask._version
    entry = _LAYOUT_CACHE.get(mask)
    if entry is None or entry[0] != state:
        entry = _LAYOUT_CACHE[mask] = state, analyze_mask(read_rows, shape, is_additive)
    layout: Layout = entry[1]
    return layout


def _create_row_reader(mask: Any, shape: Shape) -> RowReader:
    if not torch.is_tensor(mask) or mask.ndim != 4:
        actual = list(mask.shape) if torch.is_tensor(mask) else type(mask)
        raise ValueError(
            f"`attention_mask` is {actual}, but it must be [batch, 1, queries, keys]"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(
            f"`attention_mask` is {mask.dtype}, but it must be bool or a float"
        )
    if isinstance(mask, _LazyMask):
        mask = mask.materialize()
    batch_size, q_length, kv_length = shape
    mask = mask[..., :kv_length].expand(batch_size, -1, q_length, kv_length)

    def read_rows(start: int, end: int) -> Any:
        rows = mask[:, :, start:end]
        if rows.dtype != torch.bool:
            masked = rows <= torch.finfo(rows.dtype).min
            rows = rows == 0
            if not (rows | masked).all():
                raise ValueError("`attention_mask` adds a bias to the logits")
        if rows.shape[1] > 1 and (rows != rows[:, :1]).any():
            raise ValueError("`attention_mask` differs between heads")
        return rows[:, 0]

    return read_rows


def _select_keys(read_rows: RowReader | None, indices: Any, shape: Shape) -> RowReader:
    """Restricts a mask to the top-k `indices` of sparse attention. A negative index is padding."""
    if indices.ndim != 3 or indices.shape[:2] != shape[:2]:
        raise ValueError(
            f"`indices` has shape {list(indices.shape)}, but it must be [{shape[0]}, {shape[1]}, k]"
        )
    batch_size, _, kv_length = shape

    def read_selected_rows(start: int, end: int) -> Any:
        columns = indices[:, start:end].long()
        columns = columns.where((columns >= 0) & (columns < kv_length), kv_length)
        selected = columns.new_zeros(
            batch_size, end - start, kv_length + 1, dtype=torch.bool
        )
        selected = selected.scatter_(2, columns, True)[..., :kv_length]
        return selected if read_rows is None else selected & read_rows(start, end)

    return read_selected_rows
