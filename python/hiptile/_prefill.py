"""Attention of ragged batches of queries against a paged KV cache."""

from typing import TYPE_CHECKING, Any, TypedDict

from . import _core
from ._options import PREFILL_OPTION_KINDS, expand_signature
from ._table import PageTable, check_table
from ._tracing import PlanHandle, is_traced, reject_recording
from ._types import Array, Scale, Window

if TYPE_CHECKING:
    from typing_extensions import Unpack


class PlanOptions(TypedDict, total=False):
    """The options that are fixed for a batch."""

    causal: bool
    window: Window
    kept_tokens: int
    mask: Array | None
    batch_invariant: bool


class RunOptions(TypedDict, total=False):
    """The options that may differ between layers."""

    scale: float | None
    soft_cap: float | None
    sinks: Array | None
    alibi_slopes: Array | None
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale


class PrefillOptions(PlanOptions, RunOptions, total=False):
    """The options of `prefill`."""


class ReusablePlanOptions(PlanOptions, total=False):
    """The options of `PrefillPlan`."""

    capacity: tuple[int, int, int] | None


@expand_signature(PrefillOptions, PREFILL_OPTION_KINDS)
def prefill(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    qo_indptr: Array,
    table: PageTable,
    *,
    return_lse: bool = False,
    out: Array | None = None,
    **options: "Unpack[PrefillOptions]",
) -> Any:
    """Plans and runs one batch. To run several layers of a batch, use `PrefillPlan`.

    Query i of a sequence is at position p = kv_len - q_len + i. The logit of key j is
    `scale` * q.k, then `soft_cap` * tanh(logit / `soft_cap`), minus slope * |p - j|.

    Args:
        q: [tokens, query heads, d] of bfloat16, float16 or fp8, or float32 on the CPU.
        k_cache: [pages, page size, KV heads, d], or without the page size if that is 1,
            or aiter's 5-D layout. Its dtype is that of `q`, or fp8.
        v_cache: As `k_cache`, but its d may differ.
        qo_indptr: The queries of sequence i are `q[qo_indptr[i]:qo_indptr[i + 1]]`.
        table: The pages and the KV length of each sequence.
        return_lse: Whether to also return each row's log-sum-exp: float32 [tokens, heads].
        out: The output array. It must not overlap an input.
        causal: Whether a query attends only to keys j <= p.
        window: (left, right): a query attends only to keys p - left <= j <= p + right.
            None is unbounded.
        kept_tokens: The number of leading keys (sink tokens) that the left side of
            `window` does not mask.
        mask: Each sequence's boolean [q_len, kv_len], flattened and concatenated. It is
            intersected with `causal` and `window`.
        batch_invariant: Whether a sequence's result must be bitwise independent of the
            rest of the batch.
        scale: The softmax scale; d ** -0.5 by default.
        soft_cap: The bound of the logits' magnitude.
        sinks: [query heads]: an extra logit that is added to the softmax denominator only.
        alibi_slopes: [query heads].
        q_scale: Multiplies `q`: a number, or an array with one value or one per head.
        k_scale: Multiplies `k_cache`: as `q_scale`, or [pages, KV heads].
        v_scale: Multiplies `v_cache`: as `k_scale`.

    Returns:
        `out`, or `(out, lse)`. `out` is [tokens, query heads, V's d] with the dtype of `q`
        (bfloat16 for fp8). Both have the framework and device of `q`, and are ordered on
        the current stream. A fully masked row is 0, and its LSE is -inf or its sink.

    Raises:
        TypeError, ValueError: An argument is invalid. Nothing has been written.
    """
    check_table(table)
    if is_traced(q):
        from . import _torch

        return _torch.prefill(
            q, k_cache, v_cache, qo_indptr, table, options, out, bool(return_lse)
        )
    return _core.prefill(
        q, k_cache, v_cache, qo_indptr, table, options, out, bool(return_lse)
    )


class PrefillPlan:
    """A batch that is validated and planned once, and run once per layer, on any stream.

    The arguments are those of `prefill`. Only the shapes, dtypes and device of `q`, `k_cache`
    and `v_cache` are used. `capacity` is the maximum (tokens, sequences, page ids) of any batch.
    With it the plan's buffers are never reallocated, and a larger batch is rejected.
    """

    @expand_signature(ReusablePlanOptions, _core.PLAN_OPTION_KINDS)
    def __init__(
        self,
        q: Array,
        k_cache: Array,
        v_cache: Array,
        qo_indptr: Array,
        table: PageTable,
        **options: "Unpack[ReusablePlanOptions]",
    ) -> None:
        reject_recording("PrefillPlan()")
        check_table(table)
        self._plan = _core.Plan(q, k_cache, v_cache, qo_indptr, table, options)
        self._handle = PlanHandle(self._plan, q)

    def update(
        self, qo_indptr: Array, table: PageTable, mask: Array | None = None
    ) -> None:
        """Plans the next batch with the same shapes and options. An error leaves the plan unchanged.

        A graph that has captured `run` replays the new batch if the plan has a `capacity`,
        and otherwise the batch that it captured.
        """
        reject_recording("PrefillPlan.update()")
        check_table(table)
        self._plan.update(qo_indptr, table, mask)

    @expand_signature(RunOptions, _core.RUN_OPTION_KINDS)
    def run(
        self,
        q: Array,
        k_cache: Array,
        v_cache: Array,
        *,
        return_lse: bool = False,
        out: Array | None = None,
        **options: "Unpack[RunOptions]",
    ) -> Any:
        """Computes one layer. The arguments and the result are those of `prefill`."""
        if is_traced(q):
            from . import _torch

            return _torch.run_plan(
                self._handle, q, k_cache, v_cache, options, out, bool(return_lse)
            )
        return self._plan.run(q, k_cache, v_cache, options, out, bool(return_lse))
