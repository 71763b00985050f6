"""Type aliases of the public signatures."""

from typing import Any, Protocol, TypeAlias


class Array(Protocol):
    """A DLPack array with any strides: torch, NumPy, CuPy or JAX."""

    def __dlpack_device__(self) -> Any: ...


Window: TypeAlias = tuple[int | None, int | None]
Scale: TypeAlias = float | Array | None
