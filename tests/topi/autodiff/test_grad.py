"""`grad` itself: its arguments, how it composes, what it shows, and what it refuses."""

import gc
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, Target, trace
from schedules import te
from tests.conftest import GPUS

TARGETS = ["cpu", "reference", *GPUS]


def squares(x):
    return topi.sum(x * x)


def test_a_gradient_has_the_form_and_the_dtypes_of_its_argument(x):
    def loss(tree, power):
        return squares(tree["w"][0]) * tree["by"] ** power

    value, found = topi.value_and_grad(loss)({"w": [x], "by": 3.0, "unused": (x[0], None)}, power=2)
    assert value == 506 * 9
    assert found["by"] == 506 * 6
    np.testing.assert_array_equal(found["w"][0], 18 * x, strict=True)
    np.testing.assert_array_equal(found["unused"][0], 0 * x[0], strict=True)
    assert found["unused"][1] is None


def test_gradients_can_be_written_to_and_share_no_memory(x):
    for loss in (lambda a, b: topi.sum(a + b), lambda a, b: squares(a + topi.reshape(b, (3, 4)))):
        a, b = topi.grad(loss, (0, -1))(x, x)
        assert a.flags.writeable and b.flags.writeable and not np.shares_memory(a, b)


def test_nested_gradients_keep_their_arguments_apart():
    assert topi.grad(topi.grad(topi.grad(lambda x: x**4)))(2.0) == 48
    assert topi.grad(lambda x: x * topi.grad(lambda y: x + y)(1.0))(1.0) == 1


@pytest.mark.parametrize("wrapped", [lambda function: function, topi.jit])
def test_a_python_float_takes_the_dtype_of_the_floats_that_it_meets(wrapped, x):
    def loss(by, x):
        return topi.sum((1 - by**2) * x)

    with Target("reference"):
        for by, dtype in ((3.0, "float32"), (0.5, "float32"), (np.float64(3), "float64")):
            value, slope = wrapped(topi.value_and_grad(loss))(by, x)
            assert value.dtype == loss(by, x).dtype == dtype
            assert slope == -2 * by * 66
        assert wrapped(topi.grad(topi.grad(loss)))(3.0, x) == -2 * 66
        scaled = wrapped(topi.value_and_grad(lambda by, q: topi.sum(topi.dequantize(q, by))))
        assert scaled(0.5, x.astype("int8"))[0].dtype == "float32"


def test_resizing_a_long_axis_has_a_gradient():
    """As a matrix, its weights would take a terabyte."""

    def loss(x):
        return topi.sum(topi.adaptive_avg_pool1d(topi.interpolate(x, scale_factor=2, mode="linear"), 2))

    with Target("reference"):
        found = topi.grad(loss)(np.ones((1, 1, 2**18)))
    np.testing.assert_allclose(found, 2 / 2**18)


def test_a_pytorch_tensor_gets_a_pytorch_gradient(torch):
    assert torch.equal(topi.grad(squares)(torch.ones(3)), torch.full((3,), 2.0))


@pytest.mark.parametrize("target", TARGETS)
def test_grad_composes_with_jit_both_ways_as_sizes_and_scalars_vary(target, builds):
    def loss(w, x, rate):
        return topi.mean(topi.tanh(x[1:] @ w)) * rate

    compiled = topi.jit(topi.grad(loss, (0, 2)))
    for rows, rate in ((4, 0.5), (5, 0.25), (7, 2.0)):
        w, x = (
            np.float32([[0.1, 0.2], [0.3, -0.1], [0, 0.4]]),
            np.linspace(0, 1, rows * 3, dtype="f").reshape(-1, 3),
        )
        y, placed = np.tanh(x[1:] @ w), (topi.asarray(w, target), topi.asarray(x, target))
        with Target(target):
            found = [compiled(*placed, rate)]
            found += (
                [topi.grad(topi.jit(loss), (0, 2))(*placed, rate)] if rows == 4 and target != "opencl" else []
            )
        for of_w, of_rate in found:
            assert of_w.device is placed[0].device
            np.testing.assert_allclose(of_w, x[1:].T @ (1 - y * y) * rate / y.size, rtol=1e-5)
            np.testing.assert_allclose(of_rate, y.mean(), rtol=1e-5)
    assert len(compiled.reports()) == 2


def test_a_gradient_is_captured_with_a_symbolic_size(x):
    graph = topi.capture(topi.grad(lambda x: topi.mean(x * x)), te.placeholder((te.var("n"), 4)))
    np.testing.assert_allclose(topi.compile(graph, "reference")(x), x / 6, rtol=1e-6)


def test_the_key_says_whether_a_call_is_recorded(x):
    def loss(y):
        told.append(topi.exp.explain(y))
        return topi.sum(topi.exp(y) + topi.sin(x))

    told = [topi.exp.explain(x)]
    with Target("reference"), trace() as calls:
        topi.grad(loss)(x)
    assert [each.dispatch_key.recorded for each in told] == [False, True]
    assert "recorded" in str(told[1]) and "recorded" not in str(told[0])
    keys = [each.dispatch_key for each in calls if hasattr(each, "dispatch_key")]
    assert [each.operator for each in keys if each.recorded] == ["topi.exp", "topi.add", "topi.sum"]
    assert "topi.exp.gradient" in [each.name for each in calls]


def test_an_operator_has_no_gradient_until_it_is_given_a_rule(double, x):
    gradient = topi.grad(lambda x: topi.sum(double(x, by=3)))
    with pytest.raises(topi.GradientError, match=r"double has no gradient rule.*register_gradient"):
        gradient(x)
    double.register_gradient(lambda g, y, x, *, by: g * by)
    np.testing.assert_array_equal(gradient(x), np.full_like(x, 3))


def test_a_rule_computes_only_what_is_wanted(add, x):
    @add.register_gradient
    def rule(g, y, a, b):
        return lambda: pytest.fail("Nobody asked for it."), lambda: g

    np.testing.assert_array_equal(topi.grad(lambda b: topi.sum(add(b=b, a=x)))(x), np.ones_like(x))


@pytest.mark.parametrize("wrap", [lambda function: function, topi.jit])
@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_rule_under_a_key_overrides_on_that_target_alone(wrap, target, x):
    gradient = wrap(topi.grad(lambda x: topi.sum(topi.floor(x))))
    topi.floor.register_gradient(lambda g, y, x: g, key=target)
    try:
        with Target(target):
            assert np.all(gradient(x) == 1)
        placed = topi.asarray(x, target)
        assert np.all(gradient(placed).numpy() == (not placed.device.is_host))
    finally:
        topi.floor.unregister(target)
    with Target(target):
        assert not gradient(x).any()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, y, a, b: g, "gave 1 gradients"),
        (lambda g, y, a, b: (g[0], g), "gave the shape"),
        (lambda g, y, a, b: (1.0, g), "no array"),
        (lambda g, y, a, b: {"c": g}, "no parameter"),
        (lambda g, y, a, b: {"b": g}, "nothing for 'a'"),
    ],
)
def test_a_rule_that_gives_the_wrong_thing_is_named(add, x, rule, message):
    add.register_gradient(rule)
    with Target("reference"), pytest.raises(topi.GradientError, match=f"rule of .*add .*{message}"):
        topi.grad(lambda x: topi.sum(add(x, x)))(x)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (squares, 2, "holds int"),
        (squares, [np.arange(3)], "holds an array of int64"),
        (squares, "x", "holds str"),
        (topi.exp, np.ones(3), r"returned the shape \(3,\)"),
        (topi.argmax, np.ones(3), "returned an array of int64"),
        (lambda x: (x, x), 1.0, "returned tuple"),
    ],
)
def test_what_has_no_gradient_is_refused(function, argument, message):
    with Target("reference"), pytest.raises(topi.GradientError, match=message):
        topi.grad(function)(argument)


@pytest.mark.parametrize("argnums", [1, (0, -1), (), "x"])
def test_bad_argnums_are_refused(argnums, x):
    with pytest.raises(ArgumentError, match="argnums"):
        topi.grad(squares, argnums)(x)


def test_a_finished_tape_frees_its_arrays_and_refuses_its_tracers(x):
    def loss(x):
        kept.extend([x, weakref.ref((y := x * x).primal)])
        return topi.sum(y)

    kept = []
    gc.disable()
    try:
        topi.grad(loss)(x)
        assert kept[1]() is None
    finally:
        gc.enable()
    with pytest.raises(topi.GradientError, match="already taken"):
        topi.exp(kept[0])


@pytest.mark.parametrize("target", ["cpu", GPUS[0]])
def test_the_example_learns_the_digits(target):
    pytest.importorskip("sklearn")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "train_digits.py"))
    assert example["train"](target) > 0.95
