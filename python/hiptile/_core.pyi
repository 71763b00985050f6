from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict, final, type_check_only

from ._table import PageTable
from ._types import Array, Scale

__version__: str

# The name and kind of each field of Rust's `PlanOptions` and `RunOptions`.
PLAN_OPTION_KINDS: dict[str, str]
RUN_OPTION_KINDS: dict[str, str]

# At run time it must be a dict. A TypedDict is only assignable to Mapping.
_Options: TypeAlias = Mapping[str, object]
# The array that receives the LSE, or whether to allocate one.
_Lse: TypeAlias = Array | bool

@type_check_only
class _BatchDigest(TypedDict):
    token_count: int
    q_lengths: int
    kv_lengths: int
    owners: int
    mask: int | None

def prefill(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    qo_indptr: Array,
    table: PageTable,
    options: _Options,
    out: Array | None,
    lse: _Lse,
) -> Any: ...
def create_shard_plans(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    qo_indptr: Array,
    table: PageTable,
    options: _Options,
    owners: Array,
    rank: int,
    world_size: int,
) -> tuple[list[Plan], _BatchDigest]: ...
def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    indices: Array,
    table: PageTable | None,
    k_scale: Scale,
    v_scale: Scale,
) -> None: ...
def merge_states(
    out_a: Array, lse_a: Array, out_b: Array, lse_b: Array, out: Array | None
) -> tuple[Any, Any]: ...
def elementwise(
    name: str, objects: tuple[Any, ...], out: Any, dtype: str | None
) -> Any: ...
def reduce(name: str, x: Any, axis: Any, keepdims: bool, out: Any) -> Any: ...
def scan(
    name: str, x: Any, axis: int, inclusive: bool, reverse: bool, out: Any
) -> Any: ...
def get_result_dtype(name: str, dtype: str) -> str: ...
def check_errors(device: str | None) -> None: ...
def set_num_threads(count: int) -> None: ...
def get_arch_list() -> list[str]: ...
def get_num_threads() -> int: ...

@final
class Plan:
    def __new__(
        cls,
        q: Array,
        k_cache: Array,
        v_cache: Array,
        qo_indptr: Array,
        table: PageTable,
        options: _Options,
    ) -> Plan: ...
    def update(
        self, qo_indptr: Array, table: PageTable, mask: Array | None
    ) -> None: ...
    def run(
        self,
        q: Array,
        k_cache: Array,
        v_cache: Array,
        options: _Options,
        out: Array | None,
        lse: _Lse,
    ) -> Any: ...

@final
class Deleter:
    def __new__(cls, free: Any, address: int) -> Deleter: ...

@final
class Framework:
    def __new__(cls, array_type: type, hooks: Any, exchange_api: Any) -> Framework: ...
