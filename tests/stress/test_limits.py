"""What is within a stated limit works, however large, and what is past one is refused."""

import functools
import re

import numpy as np
import pytest

import genericfunc
import schedules
import targets
import topi
from genericfunc import Target
from schedules import te
from tests.stress.mutating import IS_LONG
from topi.ops import manipulation

X = np.arange(8, dtype="float32")
DEEP = 3000 if IS_LONG else 300


def repeated(step, first, count):
    return functools.reduce(lambda last, _: step(last), range(count), first)


def nested(value):
    return repeated(lambda each: [each], value, 5000)


def split(count):
    x = te.placeholder((8,))
    y = te.compute((8,), lambda i: x[i] + 1)
    s = te.create_schedule(y.op)
    repeated(lambda axis: s[y].split(axis, 8)[1], y.op.axis[0], count)
    return targets.build(s, [x, y], "cpu")


PAST = {
    "axes of an input": (schedules.DefinitionError, lambda: topi.negative(np.ones((1,) * 33))),
    "axes of a view": (schedules.DefinitionError, lambda: topi.reshape(X, (8,) + (1,) * 70)),
    "an axis": (schedules.DefinitionError, lambda: topi.tile(X, (2**62,))),
    "bytes": (targets.OutOfMemoryError, lambda: topi.zeros((2**62, 2**62))),
    "bytes beside an empty axis": (targets.OutOfMemoryError, lambda: topi.zeros((2**62, 2**62, 0))),
    "bytes of a view": (targets.OutOfMemoryError, lambda: topi.broadcast_to(X, (2**62, 2**62, 8))),
    "nesting of an argument": (genericfunc.ArgumentError, lambda: topi.sum(X, axis=nested(0))),
    "nesting under jit": (genericfunc.ArgumentError, lambda: topi.jit(lambda x: X)(nested(X))),
    "operands": (genericfunc.ArgumentError, lambda: topi.einsum(",".join("i" * 65), *[X] * 65)),
    "loops": (schedules.ScheduleError, lambda: split(128)),
    "a target's string": (genericfunc.TargetError, lambda: Target("cpu -model=" + "a" * 10**7)),
    "a target's dict": (genericfunc.TargetError, lambda: Target({"kind": "cpu", "model": "a" * 2**16})),
    "nesting of an option": (genericfunc.TargetError, lambda: Target({"kind": "cpu", "libs": nested("a")})),
}


@pytest.mark.parametrize(("error", "attempt"), PAST.values(), ids=PAST)
def test_what_is_past_a_limit_is_refused(error, attempt):
    with pytest.raises(error):
        attempt()


def test_what_is_at_a_limit_works():
    x = np.arange(16.0).reshape((1, 1, 2, 1, 1, 1, 1, 1) * 4)
    np.testing.assert_array_equal(topi.sum(x.T, axis=(0, 5)), x.T.sum((0, 5)), strict=True)
    split(127)(X, y := np.empty_like(X))
    np.testing.assert_array_equal(y, X + 1)


DEEPLY = {
    "terms": topi.operator(lambda x: te.compute((8,), lambda i: repeated(lambda e: e + x[i], x[i], DEEP))),
    "stages": topi.operator(lambda x: repeated(lambda y: te.compute((8,), lambda i: y[i] + x[i]), x, DEEP)),
    "nodes": topi.jit(lambda x: repeated(lambda y: y + x, x, DEEP)),
    "gradients": topi.grad(lambda x: topi.sum(x * repeated(lambda y: y + x, x, DEEP)) / 2),
}


@pytest.mark.parametrize("kind", ["cpu", "reference"])
@pytest.mark.parametrize("function", DEEPLY.values(), ids=DEEPLY)
def test_depth_has_no_limit(function, kind):
    with Target(kind):
        np.testing.assert_array_equal(function(X), X * (DEEP + 1))


@pytest.mark.parametrize(("name", "axis"), [("concat", 0), ("stack", 1)])
def test_many_arrays_are_joined_by_kernels_that_each_take_few(name, axis, monkeypatch):
    if not IS_LONG:
        monkeypatch.setattr(manipulation, "_MOST_PARTS", 3)
        monkeypatch.setattr(manipulation, "_GROUP", 3)
    types = ["int8", "uint8", "int8", "float16"]
    parts = [(X[:3] + at % 100).astype(types[at % 4]) for at in range(1000 if IS_LONG else 11)]
    join, expected = getattr(topi, name), getattr(np, name)(parts, axis=axis)
    np.testing.assert_array_equal(join(parts, axis=axis), expected, strict=True)
    module = topi.compile(topi.capture(lambda *parts: join(parts, axis=axis), *parts))
    np.testing.assert_array_equal(module(*parts), expected, strict=True)
    for source in (join.explain(parts, axis=axis).source, *(each.source for each in module.report().kernels)):
        assert max(map(int, re.findall(r"arguments\[(\d+)\]", source))) <= manipulation._MOST_PARTS + 4


def test_of_many_overrides_each_is_found_in_its_order():
    function = genericfunc.generic_func(lambda x: None)
    for number in np.random.default_rng(0).permutation(DEEP).tolist():
        function.register(
            "cpu", lambda x, n=number: n, when=number.__ge__, priority=-number, name=f"n{number}"
        )
    with Target("cpu"):
        assert [function(each) for each in range(DEEP + 1)] == [*range(DEEP), None]
