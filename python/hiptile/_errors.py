"""Errors that a GPU detects asynchronously."""

from typing import Any

from . import _core


def check_errors(device: Any = None) -> None:
    """Synchronizes a GPU, and raises `ValueError` for the first invalid input since the last check.

    The input is a page table, or a slot or scale of `append_kv`.

    Args:
        device: "rocm:N", "cuda:N" or a `torch.device`; by default every GPU that has validated one.
    """
    if type(device).__module__ == "torch" and device.type == "cuda":
        import torch

        index = torch.cuda.current_device() if device.index is None else device.index
        device = f"{'rocm' if torch.version.hip else 'cuda'}:{index}"
    _core.check_errors(None if device is None else str(device))
