"""A wrong call of an array API operator raises the error that a caller would catch, and says why."""

import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, Error
from topi import AxisError, ShapeError

X = np.arange(12, dtype=np.float32).reshape(3, 4)
INTS, EMPTY = X.astype(np.int8), X[:0]
AT = np.zeros((3, 1), np.int64)

MISTAKES = [
    (lambda: topi.add(X, X.T), ShapeError, r"\(3, 4\) and \(4, 3\)"),
    (lambda: topi.add(X, "1"), ArgumentError, "not str"),
    (lambda: topi.add(X, 1j), ArgumentError, "not complex"),
    (lambda: topi.add(INTS, 300), OverflowError, "300 does not fit in int8"),
    (lambda: topi.exp(X, X), ArgumentError, r"topi.exp\(x\)"),
    (lambda: topi.bitwise_and(X, 1), TypeError, "takes integers"),
    (lambda: topi.negative(X.astype(bool)), TypeError, "Booleans"),
    (lambda: topi.sign(X.astype(bool)), TypeError, "Booleans"),
    (lambda: topi.pow(INTS, -1), ValueError, "power -1"),
    (lambda: topi.astype(X, "float33"), TypeError, "Did you mean"),
    (lambda: topi.arange(0, 5, 0), ValueError, "cannot be 0"),
    (lambda: topi.arange(np.inf), ValueError, "no counting"),
    (lambda: topi.linspace(0, 1, -2), ValueError, "'num' cannot be negative"),
    (lambda: topi.zeros((2, -1)), ShapeError, "negative"),
    (lambda: topi.zeros((2, 1.5)), ArgumentError, "not float"),
    (lambda: topi.full(3, 300, "uint8"), OverflowError, "does not fit"),
    (lambda: topi.full(3, X), ShapeError, "does not broadcast"),
    (lambda: topi.meshgrid(X[0], indexing="yx"), ValueError, "ij, xy"),
    (lambda: topi.tril(X[0]), ShapeError, "takes a matrix"),
    (lambda: topi.sum(X, 2), AxisError, "axis 2"),
    (lambda: topi.sum(X, (0, -2)), ShapeError, "repeated"),
    (lambda: topi.sum(X, 0.5), ArgumentError, "An axis is an integer"),
    (lambda: topi.sum([1, 2]), ArgumentError, "must be an array"),
    (lambda: topi.sum(X, dim=0), ArgumentError, "axis.*'dim'"),
    (lambda: topi.mean(X, dtype="int32"), ArgumentError, "must be a float"),
    (lambda: topi.max(EMPTY), ShapeError, "no max of no elements"),
    (lambda: topi.argmin(EMPTY, 0), ShapeError, "no argmin of no elements"),
    (lambda: topi.argmax(X, (0, 1)), ArgumentError, "An axis is an integer"),
    (lambda: topi.cumulative_sum(X), ShapeError, "needs an axis"),
    (lambda: topi.reshape(X, (5, -1)), ShapeError, "cannot take the shape"),
    (lambda: topi.reshape(X, (-1, -1)), ShapeError, "cannot take the shape"),
    (lambda: topi.reshape(X, 11), ShapeError, "cannot take the shape"),
    (lambda: topi.reshape(EMPTY, (0, -1)), ShapeError, "cannot take the shape"),
    (lambda: topi.reshape(X.T, -1, copy=False), ValueError, "needs a copy"),
    (lambda: topi.permute_dims(X, (0,)), ShapeError, "each of 2 axes"),
    (lambda: topi.moveaxis(X, (0, 1), 0), ShapeError, "2 axes to move"),
    (lambda: topi.broadcast_to(X, (3, 1)), ShapeError, "does not broadcast"),
    (lambda: topi.expand_dims(X, 3), AxisError, "axis 3"),
    (lambda: topi.squeeze(X, 0), ShapeError, "size 1"),
    (lambda: topi.split(X, 2), ShapeError, "2 equal parts"),
    (lambda: topi.unstack(EMPTY), ShapeError, "above 0"),
    (lambda: topi.concat([]), ValueError, "at least one"),
    (lambda: topi.concat(X, X), ArgumentError, "a list or a tuple"),
    (lambda: topi.concat([X, X.T]), ShapeError, "only on the axis 0"),
    (lambda: topi.stack([X, X[0]]), ShapeError, "one shape"),
    (lambda: topi.pad(X, -1), ShapeError, "negative"),
    (lambda: topi.pad(X, [(1, 1)] * 3), ShapeError, "each of 2 axes"),
    (lambda: topi.pad(X, 1, "reflekt"), ValueError, "Did you mean 'reflect'"),
    (lambda: topi.pad(EMPTY, 1, "edge"), ShapeError, "empty axis"),
    (lambda: topi.pad(X, 1, "wrap", constant_values=1), ArgumentError, "takes no constant_values"),
    (lambda: topi.repeat(X, AT), ArgumentError, "not an array"),
    (lambda: topi.roll(X, (1, 2, 3), (0, 1)), ShapeError, "3 shifts for 2 axes"),
    (lambda: topi.slice(X, 3), IndexError, "index 3 is outside the axis 0"),
    (lambda: topi.slice(X, (0, -5)), IndexError, "index -5 is outside the axis 1"),
    (lambda: topi.slice(X, (0, 0, 0)), IndexError, "cannot take 3 indices"),
    (lambda: topi.slice(X, (..., ...)), IndexError, "only one"),
    (lambda: topi.slice(X, np.s_[::0]), ValueError, "step"),
    (lambda: topi.slice(X, True), ArgumentError, "not bool"),
    (lambda: topi.take(X, X), ArgumentError, "must hold integers"),
    (lambda: topi.take_along_axis(X, AT[0]), ShapeError, "as many axes"),
    (lambda: topi.take_along_axis(X, AT[:2]), ShapeError, "must broadcast"),
    (lambda: topi.scatter(X, AT, X[:2]), ShapeError, "does not broadcast"),
    (lambda: topi.scatter(X, AT, 1, reduce="add"), ValueError, "max, min, prod, sum"),
    (lambda: topi.sort(X, 2), AxisError, "axis 2"),
    (lambda: topi.topk(X, 5), ShapeError, "5 elements"),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_is_named(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, Error)


@pytest.mark.parametrize(
    "call",
    [
        lambda at: topi.take(X, at, 1),
        lambda at: topi.take_along_axis(X, at, 1),
        lambda at: topi.scatter(X, at, 1.0, axis=1),
    ],
    ids=["take", "take_along_axis", "scatter"],
)
def test_an_index_from_data_may_be_negative_but_not_outside(target, call):
    np.testing.assert_array_equal(call(AT - 4), call(AT))
    for outside in (4, -5, 2**32, -(2**63)):
        with pytest.raises(IndexError):
            call(AT + outside)


def test_a_huge_unsigned_index_is_not_taken_for_a_negative_one():
    with pytest.raises(IndexError):
        topi.take(X, np.array([2**64 - 1], np.uint64))


def test_a_size_is_still_checked_once_it_has_varied():
    for rows in (2, 4, 6):
        topi.max(np.ones((rows, 2)), 0), topi.split(np.ones(rows), 2), topi.slice(np.ones(rows), 1)
    for call in (lambda: topi.max(np.ones((0, 2)), 0), lambda: topi.split(np.ones(5), 2)):
        with pytest.raises(ShapeError):
            call()
    with pytest.raises(IndexError):
        topi.slice(np.ones(1), 1)
