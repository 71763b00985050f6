"""torch.compile keeps hiptile's calls in its graph."""

import hiptile
import pytest
import torch
from attention import Batch

FIRST, SECOND = Batch(page_count=300), Batch([(9, 20), (2, 2)], page_count=300, seed=1)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def test_prefill_has_no_graph_break():
    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def attend(q, k, v, qo_indptr, table):
        return hiptile.prefill(
            q / 2,
            k,
            v,
            qo_indptr,
            table,
            causal=True,
            scale=0.5,
            window=(30, None),
            return_lse=True,
        )

    for batch in FIRST, SECOND:
        results = attend(*batch.get_qkv(torch.tensor), *batch.get_indices(torch.tensor))
        batch.check(*results, causal=True, scale=0.25, window=(30, None))


def test_new_and_updated_plans_cause_no_recompilation():
    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def attend(plan, q, k, v, out):
        plan.run(q, k, v, out=out)

    def check_plan(plan, batch):
        out = torch.empty(batch.q.shape)
        attend(plan, *batch.get_qkv(torch.tensor), out)
        batch.check(out)

    plans = [
        hiptile.PrefillPlan(*FIRST.get_qkv(torch.tensor), *FIRST.get_indices())
        for _ in range(2)
    ]
    check_plan(plans[0], FIRST)
    with torch.compiler.set_stance("fail_on_recompile"):
        plans[1].update(*SECOND.get_indices())
        check_plan(plans[1], SECOND)
        check_plan(plans[0], FIRST)


def test_inductor_runs_the_operator():
    def attend(q, k, v, qo_indptr, table):
        return hiptile.prefill(q, k, v, qo_indptr, table)

    FIRST.check(
        torch.compile(attend, fullgraph=True)(
            *FIRST.get_qkv(torch.tensor), *FIRST.get_indices()
        )
    )


def test_gradients_are_rejected():
    q, k, v = FIRST.get_qkv(torch.tensor)
    attend = torch.compile(hiptile.prefill, backend="aot_eager")
    with pytest.raises(ValueError, match="`q` requires a gradient"):
        attend(q.requires_grad_(), k, v, *FIRST.get_indices(torch.tensor))
