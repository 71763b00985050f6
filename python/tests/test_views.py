"""The view operations against NumPy, on random views."""

import math

import hiptile
import jax
import numpy as np
import pytest
import torch

INTEGERS = [np.uint8, np.int8, np.int16, np.int32, np.uint32, np.int64]
DTYPES = [np.bool_, *INTEGERS, np.float16, np.float32, np.float64]
TOLERANCE = {np.float16: 2e-3, np.float32: 1e-5, np.float64: 1e-12}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2


FLOAT_OPERATIONS = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "gelu": gelu,
    "silu": lambda x: x * sigmoid(x),
    "div": np.divide,
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
}
NUMERIC_OPERATIONS = {
    "copy": lambda x: x,
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "fma": lambda a, b, c: a * b + c,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
SCANS = {
    "cumsum": np.add,
    "cumprod": np.multiply,
    "cummax": np.maximum,
    "cummin": np.minimum,
    "logcumsumexp": np.logaddexp,
}


def generate_shape(rng, min_rank=0):
    return [
        int(n)
        for n in rng.choice(
            [0, 1, 2, 3, 5, 19],
            rng.integers(min_rank, 4),
            p=[0.04, 0.16, 0.2, 0.2, 0.2, 0.2],
        )
    ]


def generate_view(rng, shape, dtype, may_broadcast=True):
    """Sliced, reversed, transposed and broadcast."""
    storage_shape = [
        1 if may_broadcast and rng.random() < 0.15 else length for length in shape
    ]
    steps, order = rng.choice([1, 1, 2, -1], len(shape)), rng.permutation(len(shape))
    storage = rng.uniform(
        -2, 2, [storage_shape[axis] * abs(steps[axis]) for axis in order]
    )
    storage = np.asarray(storage if dtype in TOLERANCE else storage.astype(int)).astype(
        dtype
    )
    view = storage.transpose(np.argsort(order))[
        (*(slice(None, None, step) for step in steps), ...)
    ]
    return np.broadcast_to(view, shape) if may_broadcast else view


def upcast(x):
    return x.astype(float) if x.dtype.type in TOLERANCE else x


def assert_matches(actual, expected, dtype, magnitude=1):
    assert isinstance(actual, np.ndarray) and actual.dtype == dtype
    expected, tolerance = (
        np.asarray(expected).astype(dtype),
        TOLERANCE.get(np.dtype(dtype).type),
    )
    assert actual.shape == expected.shape
    if tolerance:
        np.testing.assert_allclose(
            actual, expected, rtol=tolerance, atol=tolerance * magnitude
        )
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", FLOAT_OPERATIONS | NUMERIC_OPERATIONS)
def test_elementwise(name):
    rng, reference = (
        np.random.default_rng(0),
        (FLOAT_OPERATIONS | NUMERIC_OPERATIONS)[name],
    )
    arity = (
        reference.nin
        if isinstance(reference, np.ufunc)
        else reference.__code__.co_argcount
    )
    for dtype in (list(TOLERANCE) if name in FLOAT_OPERATIONS else DTYPES[1:]) * 8:
        shape = generate_shape(rng)
        operands = [generate_view(rng, shape[index:], dtype) for index in range(arity)]
        expected = reference(*map(upcast, operands))
        assert_matches(getattr(hiptile, name)(*operands), expected, dtype)
        out = generate_view(rng, shape, dtype, may_broadcast=False)
        assert getattr(hiptile, name)(*operands, out=out) is out
        assert_matches(out, expected, dtype)


@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "prod",
        "mean",
        "max",
        "min",
        "any",
        "all",
        "logsumexp",
        "argmax",
        "argmin",
    ],
)
def test_reductions(name):
    rng = np.random.default_rng(1)
    for dtype in (list(TOLERANCE) if name == "logsumexp" else DTYPES) * 12:
        x = generate_view(rng, generate_shape(rng), dtype)
        axes = tuple(
            axis - x.ndim * (axis % 2) for axis in range(x.ndim) if rng.random() < 0.5
        )
        axis = None if rng.random() < 0.3 else axes
        if name.startswith("arg"):
            axis = axes[0] if axes else None
        options = {"axis": axis, "keepdims": bool(rng.integers(2))}
        try:
            if name == "logsumexp":
                expected = np.log(np.exp(upcast(x)).sum(**options))
            else:
                expected = getattr(np, name)(upcast(x), **options)
        except ValueError:
            with pytest.raises(ValueError, match="empty"):
                getattr(hiptile, name)(x, **options)
            continue
        result_dtype = expected.dtype if expected.dtype != np.uint64 else np.int64
        result_dtype = (
            dtype if dtype in TOLERANCE and result_dtype == np.float64 else result_dtype
        )
        assert_matches(
            getattr(hiptile, name)(x, **options), expected, result_dtype, x.size**0.5
        )


@pytest.mark.parametrize("name", SCANS)
def test_scans(name):
    rng = np.random.default_rng(2)
    for dtype in (list(TOLERANCE) if name == "logcumsumexp" else DTYPES) * 10:
        x = generate_view(rng, generate_shape(rng, 1), dtype)
        axis, reverse = int(rng.integers(-x.ndim, x.ndim)), bool(rng.integers(2))
        result_dtype = (
            np.int64
            if name in ("cumsum", "cumprod") and dtype not in TOLERANCE
            else dtype
        )
        flipped_axes = axis if reverse else ()
        expected = np.flip(
            SCANS[name].accumulate(
                np.flip(upcast(x.astype(result_dtype)), flipped_axes), axis
            ),
            flipped_axes,
        )
        assert_matches(
            getattr(hiptile, name)(x, axis, reverse=reverse), expected, result_dtype, 4
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("max_exponent", [31, 100])
def test_products_leave_the_range_of_f64_and_return(dtype, max_exponent):
    rng = np.random.default_rng(3)
    positive_exponents = rng.integers(0, max_exponent, (150, 301))
    exponents = np.concatenate(
        [positive_exponents, -rng.permuted(positive_exponents, axis=0)]
    )
    exponents[:, ::2] *= -1
    x = np.ldexp(-1.0, exponents).astype(dtype)
    signs = (-1.0) ** np.arange(1, 301)[:, None]
    expected = np.ldexp(signs, exponents.cumsum(0)).astype(dtype)
    for layout in x, np.asfortranarray(x):
        out = np.empty_like(layout)
        np.testing.assert_array_equal(hiptile.cumprod(layout, 0, out=out), expected)
        np.testing.assert_array_equal(hiptile.prod(layout, 0), expected[-1])


def test_an_exclusive_scan_in_place():
    x = np.arange(1, 5)
    assert hiptile.cumprod(x, 0, inclusive=False, reverse=True, out=x).tolist() == [
        24,
        12,
        4,
        1,
    ]


def test_scalars_adopt_the_type_of_the_arrays():
    x = np.float16([1, -2, 3])
    assert_matches(hiptile.where(x > 0, x, np.float32(0.5)), [1, 0.5, 3], np.float16)
    assert_matches(hiptile.clip(x, False, 10**30), [1, 0, 3], np.float16)
    assert_matches(hiptile.sub(2**62 + 1, np.array([1])), [2**62], np.int64)
    assert_matches(hiptile.where(x > 0, 1, 2.5), [1, 2.5, 1], np.float64)
    assert_matches(hiptile.copy(7, out=x), [7, 7, 7], np.float16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scalars_keep_f32_precision_with_16_bit_arrays(dtype):
    def compute(library, x):
        return library.mul(x, 0.1), library.div(x, 65600), library.sub(x, 1.003)

    x = torch.linspace(-3, 3, 1001).to(dtype)
    expected = [result.to(dtype) for result in compute(torch, x.float())]
    for function in (
        compute,
        torch.compile(compute, fullgraph=True, backend="aot_eager"),
    ):
        torch.testing.assert_close(function(hiptile, x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", INTEGERS[:-1])
def test_a_scalar_must_fit_the_integer_type(dtype):
    x, limits = np.zeros(1, dtype), np.iinfo(dtype)
    for limit, step in (limits.min, -1), (limits.max, 1):
        assert_matches(hiptile.add(x, limit), [limit], dtype)
        with pytest.raises(ValueError, match=f"`b` is {limit + step}"):
            hiptile.add(x, limit + step)


@pytest.mark.parametrize("name", ["int8", "int16", "uint32"])
def test_integer_types_in_other_frameworks(name):
    def compute(x):
        converted = hiptile.copy(x, dtype=name)
        return converted, hiptile.max(converted), hiptile.sum(converted)

    values = np.int32([-2, 70000, 100])
    converted = values.astype(name)
    expected = [converted.tolist(), converted.max(), converted.sum(dtype=np.int64)]
    for function in (
        compute,
        torch.compile(compute, fullgraph=True, backend="aot_eager"),
    ):
        results = function(torch.from_numpy(values))
        assert [result.tolist() for result in results] == expected
        assert results[0].dtype == results[1].dtype == getattr(torch, name)
    negated = hiptile.neg(jax.numpy.array(converted))
    assert negated.dtype == name and negated.tolist() == (-converted).tolist()


@pytest.mark.parametrize(
    "dtype", ["i32", "int32", np.int32, np.dtype("int32"), torch.int32, jax.numpy.int32]
)
def test_dtype_accepts_names_and_framework_types(dtype):
    assert_matches(hiptile.copy(np.array([1.0, -2.0]), dtype=dtype), [1, -2], np.int32)


def test_results_have_the_framework_of_the_input():
    x = torch.arange(6).bfloat16().view(2, 3).T
    assert hiptile.sum(x).shape == () and hiptile.sum(x).item() == 15
    assert torch.equal(hiptile.copy(x, dtype=torch.uint8), x.byte())
    indices = hiptile.argmax(jax.numpy.array([[1.0, 5.0], [7.0, 2.0]]), 1)
    assert isinstance(indices, jax.Array) and indices.tolist() == [1, 0]


def test_torch_compile_has_no_graph_break():
    def compute(x, out):
        gated = hiptile.swiglu(x[:, :4], x[:, 4:])
        hiptile.cumsum(hiptile.fma(gated, 2.5, 1), 0, reverse=True, out=out)
        integers = hiptile.copy(hiptile.abs(x), dtype=torch.int32)
        return (
            hiptile.mean(integers, (0,), keepdims=True),
            hiptile.argmin(x),
            hiptile.where(x > 0, 1, 0),
            hiptile.any(x, -1),
            out,
        )

    x = torch.randn(5, 8) * 3
    compiled = torch.compile(compute, fullgraph=True)
    torch.testing.assert_close(
        compiled(x, torch.empty(5, 4)), compute(x, torch.empty(5, 4)), rtol=0, atol=0
    )


X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: hiptile.add(X, X.astype(float)), TypeError, "`b` is f64"),
        (lambda: hiptile.add(X, "1"), TypeError, "`b`"),
        (lambda: hiptile.add(1, 2), TypeError, "needs an array"),
        (lambda: hiptile.add(X, X.T), ValueError, r"`b` has shape \[3, 2\]"),
        (lambda: hiptile.add(X.astype(np.uint8), 256), ValueError, "`b` is 256"),
        (lambda: hiptile.neg(X[:, :2], out=X[:, 1:]), ValueError, "overlaps `x`"),
        (lambda: hiptile.copy(X, dtype="complex64"), ValueError, "`dtype`"),
        (lambda: hiptile.copy(X, dtype=float, out=X.copy()), TypeError, "`out` is f32"),
        (lambda: hiptile.sum(X, 2), ValueError, "`axis` is 2"),
        (lambda: hiptile.sum(X, 0.5), TypeError, "`axis` is 0.5"),
        (lambda: hiptile.cumsum(X, None), TypeError, "`axis` is None"),
        (
            lambda: hiptile.exp(torch.ones(1, requires_grad=True)),
            ValueError,
            "gradient",
        ),
    ],
)
def test_invalid_input_is_rejected_by_name(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()
