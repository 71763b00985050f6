"""Each option reaches the library under its own name, through every entry point."""

import inspect

import hiptile
import numpy as np
import pytest
import torch
from attention import Batch
from hiptile import _core, _prefill
from torch.fx.experimental.proxy_tensor import make_fx

BATCH = Batch([(5, 5), (0, 9), (3, 0), (20, 77)])
RNG = np.random.default_rng(0)


def generate_positive_values(*shape):
    return RNG.uniform(0.25, 1, shape).astype(np.float32)


PLAN_OPTIONS = {
    "causal": True,
    "window": (9, None),
    "kept_tokens": 3,
    "mask": RNG.random(5 * 5 + 20 * 77) < 0.7,
    "batch_invariant": True,
}
RUN_OPTIONS = {
    "scale": 0.4,
    "soft_cap": 3.0,
    "sinks": generate_positive_values(4),
    "alibi_slopes": generate_positive_values(4) / 8,
    "q_scale": generate_positive_values(4),
    "k_scale": generate_positive_values(len(BATCH.k), 2),
    "v_scale": 0.5,
}


def convert_to_tensors(options):
    return {
        name: torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }


def run_one_shot(qkv, indices, plan_options, run_options):
    return hiptile.prefill(
        *qkv, *indices, **plan_options, **run_options, return_lse=True
    )


def run_planned(qkv, indices, plan_options, run_options):
    plan = hiptile.PrefillPlan(*qkv, *indices, **plan_options | {"mask": None})
    plan.update(*indices, mask=plan_options["mask"])
    return plan.run(*qkv, **run_options, return_lse=True)


@pytest.mark.parametrize(
    "call",
    [
        run_one_shot,
        run_planned,
        torch.compile(run_one_shot, fullgraph=True, backend="aot_eager"),
    ],
)
def test_all_options_together(call):
    results = call(
        BATCH.get_qkv(torch.tensor),
        BATCH.get_indices(torch.tensor),
        convert_to_tensors(PLAN_OPTIONS),
        convert_to_tensors(RUN_OPTIONS),
    )
    BATCH.check(*results, **PLAN_OPTIONS, **RUN_OPTIONS)


@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
def test_tracers_record_every_option(tracer, is_planned):
    qkv, indices = BATCH.get_qkv(torch.tensor), BATCH.get_indices(torch.tensor)
    plan_options, run_options = map(convert_to_tensors, (PLAN_OPTIONS, RUN_OPTIONS))
    plan = hiptile.PrefillPlan(*qkv, *indices, **plan_options)

    def run(q, k, v):
        if is_planned:
            return plan.run(q, k, v, **run_options, return_lse=True)
        return run_one_shot((q, k, v), indices, plan_options, run_options)

    zeros = tuple(map(torch.zeros_like, qkv))
    if tracer == "make_fx":
        traced = make_fx(run)(*zeros)
    else:
        traced = torch.jit._trace.trace(run, zeros, check_trace=False)
    BATCH.check(*traced(*qkv), **PLAN_OPTIONS, **RUN_OPTIONS)


@pytest.mark.parametrize(
    ("function", "option_types", "names"),
    [
        (hiptile.prefill, _prefill.PrefillOptions, PLAN_OPTIONS | RUN_OPTIONS),
        (hiptile.PrefillPlan, _prefill.ReusablePlanOptions, _core.PLAN_OPTION_KINDS),
        (hiptile.PrefillPlan.run, _prefill.RunOptions, _core.RUN_OPTION_KINDS),
    ],
)
def test_every_option_is_typed_and_documented(function, option_types, names):
    assert option_types.__annotations__.keys() == names.keys()
    assert inspect.signature(function).parameters.keys() >= names.keys()
    for name in names.keys() - {"capacity"}:
        assert f"{name}: " in hiptile.prefill.__doc__


@pytest.mark.parametrize("call", [run_one_shot, run_planned])
def test_the_defaults_in_the_signature_change_nothing(call):
    parameters = inspect.signature(hiptile.prefill).parameters
    plan_options, run_options = (
        {name: parameters[name].default for name in options}
        for options in (PLAN_OPTIONS, RUN_OPTIONS)
    )
    BATCH.check(*call(BATCH.get_qkv(), BATCH.get_indices(), plan_options, run_options))


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    ("function_name", "keyword"),
    [
        ("prefill", "softcap"),
        ("prefill", "capacity"),
        ("PrefillPlan.run", "causal"),
        ("PrefillPlan.run", "mask"),
    ],
)
def test_an_unknown_or_misplaced_keyword_is_rejected(function_name, keyword, is_traced):
    qkv, indices = BATCH.get_qkv(torch.tensor), BATCH.get_indices(torch.tensor)
    plan = hiptile.PrefillPlan(*qkv, *indices)

    def run(q, k, v):
        if function_name == "prefill":
            return hiptile.prefill(q, k, v, *indices, **{keyword: None})
        return plan.run(q, k, v, **{keyword: None})

    message = rf"^{function_name}\(\) got an unexpected keyword argument '{keyword}'"
    with pytest.raises(TypeError, match=message):
        (make_fx(run) if is_traced else run)(*qkv)


@pytest.mark.parametrize("keyword", ["scale", "return_lse"])
def test_a_plan_rejects_the_keywords_of_a_run(keyword):
    with pytest.raises(TypeError, match=f"^PrefillPlan.*keyword argument '{keyword}'"):
        hiptile.PrefillPlan(*BATCH.get_qkv(), *BATCH.get_indices(), **{keyword: 1})


@pytest.mark.parametrize(
    "scale", [2, np.float64(2), np.array(2.0), np.float32([2]), torch.tensor(2.0)]
)
def test_a_scale_may_be_any_scalar(scale):
    BATCH.check(
        hiptile.prefill(*BATCH.get_qkv(), *BATCH.get_indices(), v_scale=scale),
        v_scale=2,
    )


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]
)
@pytest.mark.parametrize(
    "call",
    [run_one_shot, torch.compile(run_one_shot, fullgraph=True, backend="aot_eager")],
)
def test_fp8_gives_bfloat16(dtype, call):
    batch = Batch([(20, 77)], value_denominator=2)
    out, lse = call(
        batch.get_qkv(lambda array: torch.tensor(array).to(dtype)),
        batch.get_indices(torch.tensor),
        {},
        {},
    )
    assert out.dtype == torch.bfloat16
    batch.check(out, lse)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("soft_cap", 0, ValueError),
        ("sinks", generate_positive_values(3), ValueError),
        ("sinks", torch.ones(4, requires_grad=True), ValueError),
        ("alibi_slopes", [0.5] * 4, TypeError),
        ("k_scale", "half", TypeError),
        ("kept_tokens", -1, ValueError),
        ("mask", np.ones(3, bool), ValueError),
    ],
)
def test_an_invalid_option_is_rejected_by_name(name, value, error):
    with pytest.raises(error, match=f"`{name}`"):
        hiptile.prefill(*BATCH.get_qkv(), *BATCH.get_indices(), **{name: value})


def test_a_batch_that_exceeds_the_capacity_is_rejected():
    small_batch, capacity = Batch([(5, 5)], page_count=len(BATCH.k)), (27, 4, 100)
    plan = hiptile.PrefillPlan(
        *small_batch.get_qkv(), *small_batch.get_indices(), capacity=capacity
    )
    with pytest.raises(ValueError, match="`capacity` is 27 tokens.* 28"):
        plan.update(*BATCH.get_indices())
    small_batch.check(plan.run(*small_batch.get_qkv()))
    with pytest.raises(TypeError, match="`capacity`"):
        hiptile.PrefillPlan(
            *small_batch.get_qkv(), *small_batch.get_indices(), capacity=27
        )


@pytest.mark.parametrize("device", [None, "cpu", torch.device("cpu")])
def test_the_cpu_has_no_errors_to_report(device):
    assert hiptile.check_errors(device) is None


def test_check_errors_rejects_an_unknown_device():
    with pytest.raises(ValueError, match="`device`"):
        hiptile.check_errors("tpu")


@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale"])
@pytest.mark.parametrize(
    ("values", "shape"), [(0.5, (7,)), (0.5, (7, 5)), ([0.5, 2], (7, 2))]
)
def test_a_scale_dimension_of_stride_0_is_a_broadcast(name, values, shape):
    batch = Batch([(5, 5), (3, 40)])
    scale = np.broadcast_to(np.float32(values), shape)
    out = hiptile.prefill(*batch.get_qkv(), *batch.get_indices(), **{name: scale})
    per_head = np.broadcast_to(values, 2).repeat(2 if name == "q_scale" else 1)
    batch.check(out, **{name: per_head})


def test_an_invalid_broadcast_scale_is_reported_with_its_own_shape():
    batch = Batch([(5, 5)])
    scale = np.broadcast_to(np.float32([1, 2, 3]), (7, 3))
    with pytest.raises(ValueError, match=r"`k_scale`.*\[7, 3\]"):
        hiptile.prefill(*batch.get_qkv(), *batch.get_indices(), k_scale=scale)
