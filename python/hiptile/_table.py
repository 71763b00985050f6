"""Page tables."""

from ._types import Array


class PageTable:
    """The pages and the KV length of each sequence. Create one with `csr`, `blocks` or `ragged`.

    Its arrays are int32, uint32 or int64. Host arrays are validated immediately. GPU arrays are
    validated on the device, without synchronization: see `check_errors`. Only a `PrefillPlan`
    copies them to the host, which synchronizes its stream.
    """

    # The extension reads both attributes by name.
    __slots__ = ("_arrays", "_format")

    def __init__(self, table_format: str, arrays: tuple[Array, ...]) -> None:
        self._format = table_format
        self._arrays = arrays

    @staticmethod
    def csr(
        kv_indptr: Array, kv_indices: Array, kv_last_page_len: Array | None = None
    ) -> "PageTable":
        """SGLang's and FlashInfer's format.

        Sequence i has the pages `kv_indices[kv_indptr[i]:kv_indptr[i + 1]]`, the last of which holds
        `kv_last_page_len[i]` keys. That array is optional at page size 1.
        """
        if kv_last_page_len is None:
            return PageTable("csr", (kv_indptr, kv_indices))
        return PageTable("csr", (kv_indptr, kv_indices, kv_last_page_len))

    @staticmethod
    def blocks(block_table: Array, seq_lens: Array) -> "PageTable":
        """vLLM's format: sequence i has `seq_lens[i]` keys, on the pages of `block_table[i]`."""
        return PageTable("blocks", (block_table, seq_lens))

    @staticmethod
    def ragged(kv_indptr: Array) -> "PageTable":
        """Unpaged K and V of [tokens, KV heads, d]: sequence i has `kv_indptr[i]:kv_indptr[i + 1]`."""
        return PageTable("ragged", (kv_indptr,))


def check_table(table: object) -> None:
    if not isinstance(table, PageTable):
        raise TypeError(
            f"`table` is a {type(table)}, but it must be a hiptile.PageTable"
        )
