"""An override is reached by every route. ``FULL_SWEEP=1`` takes each operator down each route, and not just one."""

import os
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import topi
from genericfunc import GenericFunc, Target
from schedules import BoundsError, te
from topi.core.arguments import Arguments
from topi.dispatch.select import Candidates
from topi.testing.examples import EXAMPLES

IS_FULL = os.environ.get("FULL_SWEEP", "0") not in ("", "0")


def normal(*shape, dtype="float32"):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


def first(result):
    return result[0] if isinstance(result, tuple | list) else result


def under_grad(function, *arrays):
    def loss(weight, *arrays):
        return topi.sum(weight * topi.astype(first(function(*arrays)), "float32"))

    floats = [place + 1 for place, array in enumerate(arrays) if array.dtype.kind == "f"]
    return topi.value_and_grad(loss, [0, *floats])(np.ones((), "float32"), *arrays)


def inside_an_operator(function, *arrays):
    return topi.operator(lambda unused, *tensors: function(*tensors))(np.ones(1), *arrays)


def in_a_module(function, *arrays):
    return topi.compile(topi.capture(lambda unused, *values: function(*values), np.ones(1), *arrays))(
        np.ones(1), *arrays
    )


ROUTES = {
    "eagerly": lambda function, *arrays: function(*arrays),
    "inside": inside_an_operator,
    "jit": lambda function, *arrays: topi.jit(lambda unused, *values: function(*values))(np.ones(1), *arrays),
    "grad": under_grad,
    "module": in_a_module,
}
SWEEP = [
    (name, route)
    for name in EXAMPLES
    for place, route in enumerate(ROUTES)
    if IS_FULL or zlib.crc32(name.encode()) % len(ROUTES) == place
]


@pytest.fixture
def spy():
    """Overrides an operator with a kernel that notes each run, and then calls what it shadows."""
    overridden = []

    def override(operator, key="reference", **filters):
        runs = []

        def kernel(*args, **kwargs):
            runs.append(args)
            return operator(*args, **kwargs)

        operator.register_kernel(key, kernel, name="spy", **filters)
        overridden.append((operator, key))
        return runs

    with Target("reference"):
        yield override
    for operator, key in overridden:
        operator.unregister(key, "spy")


def example_of(name, dtype="float32"):
    """The operator's first example, as a function of its arrays, and those arrays."""
    arguments = Arguments(*EXAMPLES[name][0].of("int32" if name.startswith("bitwise") else dtype))

    def function(*arrays):
        args, kwargs = arguments.rebuilt(arrays)
        return getattr(topi, name)(*args, **kwargs)

    return function, *arguments.arrays


def test_the_table_has_every_public_operator():
    assert set(EXAMPLES) == {name for name in topi.__all__ if isinstance(getattr(topi, name), topi.Operator)}


@pytest.mark.parametrize(("name", "route"), SWEEP)
def test_an_override_of_each_operator_runs(spy, name, route):
    runs = spy(getattr(topi, name))
    ROUTES[route](*example_of(name))
    assert runs


HOOKS = {
    "schedule_auto": topi.exp,
    "schedule_injective": topi.exp,
    "schedule_injective_from_existing": topi.exp,
    "schedule_reduce": topi.softmax,
    "schedule_reduce_from_existing": topi.softmax,
    "schedule_contraction": lambda x: topi.linear(x, x),
    "schedule_contraction_from_existing": lambda x: topi.linear(x, x),
    "schedule_extern": topi.sort,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", HOOKS)
def test_an_override_of_each_schedule_hook_runs(name, route):
    hook, calls = GenericFunc.get(name), []
    with Target("reference"):
        builtin = hook.resolve()
        with hook.scoped("reference", lambda *args: (calls.append(args), builtin(*args))[1]):
            ROUTES[route](HOOKS[name], normal(4, 5))
    assert calls


def attend(*arrays, **options):
    return topi.scaled_dot_product_attention(*arrays, **options)


PRODUCTS = {
    "linear": (topi.linear, [(2, 3, 4), (5, 4), (5,)], 1),
    "linear of vectors": (topi.linear, [(4,), (4,)], 1),
    "tensordot": (lambda a, b: topi.tensordot(a, b, ([0, 2], [1, 0])), [(2, 3, 4), (4, 2, 5)], 1),
    "vecdot": (topi.vecdot, [(3, 4), (2, 1, 4)], 1),
    "batches": (lambda a, b: topi.einsum("ibk,bjk->jbi", a, b), [(3, 2, 4), (1, 5, 4)], 1),
    "a summed 1": (lambda a, b: topi.einsum("ik,kj", a, b), [(3, 1), (4, 5)], 1),
    "a diagonal": (lambda a, b: topi.einsum("iik,kjl->ij", a, b), [(3, 3, 4), (4, 5, 2)], 1),
    "a chain": (lambda *xs: topi.einsum("ij,jk,kl->il", *xs), [(3, 4), (4, 5), (5, 2)], 2),
    "no terms": (topi.linear, [(2, 3, 0), (5, 0)], 1),
    "an outer product": (lambda a, b: topi.einsum("i,j", a, b), [(3,), (4,)], 0),
    "attention": (lambda *xs: attend(*xs, is_causal=True), [(2, 3, 4), (5, 4), (3, 1, 5, 2)], 2),
    "shared heads": (lambda *xs: attend(*xs, enable_gqa=True), [(2, 4, 3, 4), (2, 2, 5, 4), (1, 2, 5, 3)], 2),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("case", PRODUCTS)
def test_whatever_is_a_matrix_product_calls_matmul(spy, case, dtype):
    function, shapes, count = PRODUCTS[case]
    arrays = [normal(*shape, dtype=dtype) for shape in shapes]
    expected, runs = function(*arrays), spy(topi.matmul, dtype=dtype)
    for route in ("eagerly", "inside", "module"):
        runs.clear()
        slack = 1e-5 if dtype == "float32" else 2e-2
        np.testing.assert_allclose(ROUTES[route](function, *arrays), expected, slack, slack, strict=True)
        assert len(runs) == count and all(a.ndim == b.ndim >= 2 for a, b in runs)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("embedding", "take"),
        ("scaled_dot_product_attention", "softmax"),
        ("quantized_matmul", "matmul"),
        ("int4_matmul", "matmul"),
        ("int8_matmul", "matmul"),
    ],
)
def test_an_operator_that_means_another_calls_it(spy, outer, inner):
    function, *arrays = example_of(outer)
    expected, runs = function(*arrays), spy(getattr(topi, inner))
    np.testing.assert_allclose(function(*arrays), expected, 1e-5, 1e-5)
    assert len(runs) == 1


def test_an_override_inside_leaves_the_outer_operators_edge_cases_alone(spy):
    spy(topi.take), spy(topi.softmax)
    with pytest.raises(BoundsError):
        topi.embedding(np.array([-1]), normal(3, 2))
    assert not attend(normal(2, 4), normal(3, 4), normal(3, 2), np.zeros((2, 3), bool)).any()


def test_a_sparse_linear_calls_matmul(spy):
    weight, x = (
        scipy.sparse.random_array((5, 4), density=0.5, format="csr", rng=0),
        normal(2, 3, 4, dtype="d"),
    )
    runs = spy(topi.matmul, layout="csr")
    np.testing.assert_allclose(topi.linear(x, weight), x @ weight.toarray().T)
    assert len(runs) == 1


def test_a_plain_override_of_matmul_outranks_a_library_and_may_call_einsum():
    def plus_one(x1, x2):
        product = topi.einsum("ik,kj->ij", x1, x2)
        return te.compute(product.shape, lambda i, j: product[i, j] + 1)

    x, weight = normal(2, 3, 4), normal(5, 4)
    for spec in ("cpu", "cpu -libs=cblas"):
        with Target(spec), topi.matmul.scoped("cpu", plus_one):
            np.testing.assert_allclose(topi.linear(x, weight), x @ weight.T + 1, 1e-5, 1e-5)


@pytest.mark.parametrize("route", ["eagerly", "inside", "jit", "module"])
def test_a_new_definition_of_matmul_reaches_linear_and_may_call_einsum(route):
    def plus_one(x1, x2):
        product = topi.einsum("ik,kj->ij", x1, x2)
        return te.compute(product.shape, lambda i, j: product[i, j] + 1)

    x, weight, declared = normal(3, 4), normal(5, 4), topi.matmul.fdefault
    topi.matmul.set_default(plus_one)
    try:
        with Target("reference"):
            found = [ROUTES[route](topi.linear, x, weight), ROUTES[route](topi.matmul, x, weight.T)]
    finally:
        topi.matmul.set_default(declared)
    np.testing.assert_allclose(found, [x @ weight.T + 1] * 2, 1e-5, 1e-5)
    np.testing.assert_allclose(topi.linear(x, weight), x @ weight.T, 1e-5, 1e-5)


def folded_norm(x):
    return topi.batch_norm(topi.conv2d(x[None, None], normal(2, 1, 3, 3)), normal(2), np.ones(2, "f"))


def quantised_layer(x):
    weight = topi.dequantize(np.arange(-50, 50, dtype="int8").reshape(20, 5), 0.5)
    product = topi.linear(topi.dequantize(topi.quantize(x, 0.125), 0.125), weight)
    return topi.quantize(topi.relu(product + normal(20)), 2.0)


def spelled_log_sum(x):
    return topi.log(topi.sum(topi.exp(x - topi.max(x, axis=1, keepdims=True)), axis=1))


REWRITES = {
    folded_norm: ["conv2d", "batch_norm", "slice"],
    quantised_layer: ["matmul", "linear", "dequantize", "add", "relu"],
    spelled_log_sum: ["log", "exp", "sum", "subtract", "max"],
    (lambda x: x[0, 0] + topi.linear(topi.ones((2, 3), "float32"), normal(4, 3))): ["matmul"],
}


@pytest.mark.parametrize(
    ("function", "name"), [(function, name) for function, names in REWRITES.items() for name in names]
)
def test_no_pass_hides_an_override(spy, function, name):
    x = normal(4, 5)
    expected, runs = function(x), spy(getattr(topi, name))
    module = topi.compile(topi.capture(function, x))
    runs.clear()
    np.testing.assert_allclose(module(x), expected, 1e-5, 1e-5)
    assert runs


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("conv2d", "conv_transpose2d"),
        ("conv_transpose1d", "conv1d"),
        ("linear", "matmul"),
        ("einsum", "matmul"),
    ],
)
def test_a_gradient_calls_the_operator_that_it_means(spy, forward, backward):
    function, *arrays = example_of(forward)
    expected, runs = under_grad(function, *arrays)[1], spy(getattr(topi, backward))
    function(*arrays)
    in_forward = len(runs)
    for found, wanted in zip(under_grad(function, *arrays)[1], expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-4)
    assert len(runs) > 2 * in_forward


def test_matmul_is_reached_with_symbolic_sizes(spy):
    def block(x, keys):
        return attend(topi.linear(x, normal(4, 4)), keys, keys, enable_gqa=True)

    batch, shapes = te.var("batch"), [(4, te.var("n"), 4), (2, te.var("m"), 4)]
    graph = topi.capture(block, *(te.placeholder((batch, *shape)) for shape in shapes))
    calls = [(normal(size, 4, 3, 4), normal(size, 2, size + 1, 4)) for size in (2, 1, 3, 4)]
    expected, runs = [block(*arrays) for arrays in calls], spy(topi.matmul)
    for function in (topi.compile(graph), topi.jit(block), block):
        for arrays, wanted in zip(calls, expected, strict=True):
            runs.clear()
            np.testing.assert_allclose(function(*arrays), wanted, 1e-5, 1e-5)
            assert len(runs) == 3


@pytest.mark.parametrize(
    ("name", "args", "digest"),
    [
        ("linear", [(2, 32, 48), (64, 48), (64,)], "eac38da583d92b6c"),
        ("einsum", ["ij,jk,kl->il", (8, 16), (16, 32), (32, 8)], "8cde2cf5e0f6ac54"),
        ("scaled_dot_product_attention", [(2, 32, 16)] * 3, "c03510c5f907a9ac"),
        ("conv2d", [(1, 16, 8, 8), (16, 16, 3, 3)], "7565eafa746d342f"),
    ],
)
def test_the_first_releases_tuning_records_still_describe_these_operators(name, args, digest):
    tensors = [te.placeholder(given) if isinstance(given, tuple) else given for given in args]
    with Target("cpu") as target:
        assert Candidates(getattr(topi, name), target, tensors, {}).problem[0] == digest


def test_converters_and_gradient_rules_name_only_operators_that_exist():
    """They call them through `ops`, whose attributes mypy does not check."""
    root = Path(topi.__file__).parent
    files = [*root.glob("onnx/**/*.py"), *root.glob("autodiff/rules/*.py")]
    names = {name for file in files for name in re.findall(r"(?<![\w.])ops\.(\w+)", file.read_text())}
    assert len(names) > 50 and names <= set(topi.__all__)
