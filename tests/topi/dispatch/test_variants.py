"""Sizes and scalars that vary become arguments, and no definition can tell."""

import copy
import functools
import itertools
import math
import numbers
import random

import ml_dtypes
import numpy as np
import pytest

import topi
from schedules import te


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.mark.parametrize("first", [0, 1, 8])
def test_200_batch_sizes_take_two_compiles(add, builds, first):
    for _ in range(2):
        for n in range(first, first + 200):
            x = np.arange(n * 8, dtype="f").reshape(n, 8)
            assert np.array_equal(add(x, x), 2 * x)
        assert builds() == 2


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.long
def test_several_sizes_at_once_take_at_most_six(builds, first):
    @topi.operator(shapes="n k, k m")
    def product(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))

    draw = random.Random(first)
    sizes = [(first,) * 3, (2, 2, 2), (3, 3, 2), *(draw.choices(range(12), k=3) for _ in range(200))]
    counts = []
    for _ in range(2):
        for n, k, m in sizes:
            a, b = np.arange(n * k).reshape(n, k), np.arange(k * m).reshape(k, m)
            assert np.array_equal(product(a, b), a @ b)
        counts.append(builds())
    assert counts[0] == counts[1] <= 6


@pytest.mark.parametrize("kind", [int, float, np.float32, np.int16, ml_dtypes.bfloat16])
def test_200_values_of_a_scalar_take_two_compiles(double, x, builds, kind):
    for by in map(kind, [*range(200)] * 2):
        assert same_bits(double(x, by=by), x * by)
    assert builds() == 2


def test_scalars_are_told_apart_by_type_and_bits(target, double):
    class Subclass(float):
        pass

    x = np.array([1, -2], np.int32)
    floats = [0.0, -0.0, math.nan, math.inf, 1e300, 5e-324]
    for by in [1, 1.0, True, *floats, *floats, *map(np.float64, floats), Subclass(0.0), Subclass(-0.0)]:
        assert same_bits(double(x, by=by), x * by), by


def test_a_python_float_is_rounded_as_numpy_does(double):
    for dtype, by in itertools.product(("f2", "f4"), (0.1, 1 / 3, 1e-42, 1e39, -1e300, 2.0**60 + 2**36)):
        x = np.array([1, 3], dtype)
        with np.errstate(all="ignore"):
            assert same_bits(double(x, by=by), x * by), by


def test_integers_of_any_size_are_exact_or_refused(double):
    for by in (3, 2**53 + 1, 2**62 - 1, 2**63, 2**64 - 1):
        assert double(np.ones(1, np.uint64), by=by).tolist() == [by]
    assert double(np.ones(1), by=10**30).tolist() == [1e30]
    small = np.ones(1, np.int8)
    assert [double(small, by=by)[0] for by in (1, 2, 127, -128)] == [1, 2, 127, -128]
    for by in (128, -129, 2**70):
        with pytest.raises(OverflowError, match="does not fit in int8"):
            double(small, by=by)


USES = {
    "branch": lambda n: 7 if n % 2 else n,
    "truth": lambda n: 5 if n - 3 else 6,
    "hash": lambda n: {2: 20, 3: 30}.get(n, 1),
    "isinstance": lambda n: n if isinstance(n, int) and isinstance(n, numbers.Integral) else -1,
    "type": lambda n: n if type(n) is int else -1,
    "format": lambda n: int(f"{n:03d}1"),
    "repr": lambda n: int(repr((n,))[1]),
    "range": lambda n: sum(range(n)),
    "repeat": lambda n: len([0] * n),
    "bool": lambda n: 0.1 * (n // 2 + (n % 2 != 0)),
    "math": lambda n: math.sqrt(n) + math.ceil(n / 2) + math.floor(n / 3),
    "numpy": lambda n: float(np.sqrt(n)) + int(np.prod((n, 2))),
    "numpy scalar": lambda n: np.float32(0.5) * n + (np.int64(3) < n),
    "power": lambda n: n**-0.5 + 2**n + n**2,
    "divmod": lambda n: sum(divmod(-n, 3)) + max(n, 3) + abs(2 - n),
    "bits": lambda n: (n << 2) + n.bit_length(),
    "copy": copy.deepcopy,
}


@pytest.mark.parametrize("name", USES)
def test_a_definition_may_use_a_size_as_the_number_that_it_is(name):
    use = USES[name]

    def scaled(x):
        return te.compute(x.shape, lambda i: x[i] * use(x.shape[0]))

    def scaled_by_type(x):
        return te.compute(x.shape, lambda i: x[i] * (x.shape[0] if type(x.shape[0]) is int else -1))

    operator = topi.operator(scaled_by_type if name == "type" else scaled)
    for n in (2, 4, 3, 5, 4):
        x = np.ones(n, "f")
        assert same_bits(operator(x), x * use(n))


def test_a_definitions_own_cache_never_holds_a_symbol():
    @functools.cache
    def ramp(n):
        return te.compute((n,), lambda i: n - i)

    operator = topi.operator(lambda x: te.compute(x.shape, lambda i: x[i] + ramp(x.shape[0])[i]))
    for n in (2, 3, 4):
        assert operator(np.zeros(n, int)).tolist() == [*range(n, 0, -1)]


def test_a_pin_holds_only_its_own_number_and_only_in_its_branch(builds):
    @topi.operator
    def total(x, fill):
        n, d = x.shape
        if fill is None or fill == "none" or n < 2:
            return te.compute((d,), lambda j: sum(x[i, j] for i in range(n)) / math.sqrt(d))
        k = te.reduce_axis((0, n))
        return te.compute((d,), lambda j: te.sum(x[k, j], axis=k) / math.sqrt(d) + fill * 0)

    for d, n in [(1, 0), *((4, n) for n in range(1, 200))]:
        assert total(np.ones((n, d)), n + 0.5).tolist() == [n / math.sqrt(d)] * d
    assert builds() == 3


def test_sizes_that_a_definition_finds_equal_share_one_argument():
    @topi.operator
    def plus(a, b):
        return te.compute(a.shape, lambda i: a[i] + b[i if a.shape == b.shape else 0])

    plus(np.ones(2), np.ones(1)), plus(np.ones(3), np.ones(1))
    assert "b.size0" not in str(plus.explain(np.ones(4), np.ones(4)).loops)


def test_a_wrong_call_is_told_its_own_numbers_and_changes_nothing(add, builds):
    add(np.ones(2), np.ones(2)), add(np.ones(3), np.ones(3))
    with pytest.raises(topi.ShapeError, match=r"\(4,\) from 'a'; it has \(5,\)"):
        add(np.ones(4), np.ones(5))
    add(np.ones(6), np.ones(6))
    assert builds() == 2


def test_an_extern_holds_the_numbers_of_its_own_call(builds):
    @topi.operator
    def filled(x, step):
        (n,) = x.shape
        ramp = te.extern((n,), [x], lambda ins, outs: np.copyto(outs[0], np.arange(n) * step))
        return te.compute((n,), lambda i: ramp[i] + x[i])

    for n in [*range(1, 40), 5]:
        assert np.array_equal(filled(np.ones(n), 0.5 * n), np.arange(n) * 0.5 * n + 1)
    assert builds() == 2


def test_a_read_that_is_safe_only_for_some_sizes_is_checked_for_each():
    third = topi.operator(lambda x, at: te.compute((), lambda: x[at]))
    assert [third(np.arange(n), n // 2) for n in (4, 7, 9)] == [2, 3, 4]
    with pytest.raises(IndexError):
        third(np.arange(3), 3)


def test_varying_strides_take_few_compiles(double, builds):
    whole = np.arange(60.0 * 60).reshape(60, 60)
    for step, n in itertools.product((2, 3, 5, -1, -2), range(2, 12)):
        part = whole[:n, ::step][:, :n]
        assert np.array_equal(double(part), 2 * part)
    assert builds() <= 4


def test_a_failure_with_symbols_alone_is_logged_and_the_call_goes_on(caplog, symbolic_failures):
    @topi.operator
    def fussy(x):
        return te.compute(x.shape, lambda i: x[i] * int.bit_length(x.shape[0]))

    with caplog.at_level("INFO", "topi"):
        assert [fussy(np.ones(n, "f"))[0] for n in (3, 5)] == [2, 3]
    (record,) = caplog.records
    assert "x.size0" in record.getMessage() and record.exc_info[0] is TypeError
    symbolic_failures.clear()
