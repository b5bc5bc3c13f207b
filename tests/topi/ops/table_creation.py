"""The rows of the operators that make arrays."""

import numpy as np

import topi
from tests.topi.ops.rows import FLOATS, NUMBERS, Row


def whole_range(draw):
    start, stop = draw.random.randrange(40), draw.random.randrange(100)
    args = draw.random.choice([(stop,), (start, stop), (start, stop, 3), (stop, start, -7)])
    return args, {"dtype": draw.random.choice([draw.dtype, None])}


def real_range(draw):
    step = draw.random.choice([0.1, 0.25, -0.3])
    return (draw.random.uniform(-2, 2), draw.random.uniform(1, 9) * step * 9, step), {"dtype": draw.dtype}


def spaced(draw):
    ends = draw.random.sample([0, draw.random.choice([7, 33.5, 100])], 2)
    options = {"endpoint": draw.random.random() < 0.7, "dtype": draw.dtype}
    return (*(ends if draw.dtype in FLOATS else sorted(ends)), draw.random.choice([0, 1, 2, 7, 50])), options


def in_float64(function):
    return lambda *args, dtype, **options: function(*args, **options)


def diagonal(draw):
    rows, columns = draw.shape(2, 2)
    return (rows, draw.random.choice([columns, None])), {"k": draw.random.randint(-2, 2), "dtype": draw.dtype}


def shaped(draw):
    return (draw.shape(),), draw.random.choice([{"dtype": draw.dtype}] * 3 + [{}])


def filled(draw):
    shape = draw.shape()
    value = draw.random.choice([True, 7, 2.5, draw.array(())[()], draw.array(shape[1:])])
    return (shape, value), draw.random.choice([{"dtype": draw.dtype}, {}])


def like(*values):
    return lambda draw: ((draw.array(draw.shape()), *values), draw.random.choice([{}, {"dtype": "int16"}]))


def vectors(draw):
    return [draw.array((size,)) for size in draw.shape(1)], {"indexing": draw.random.choice(["xy", "ij"])}


def matrices(draw):
    return (draw.array(draw.shape(2)),), {"k": draw.random.randint(-3, 3)}


ROWS = [
    Row(topi.arange, np.arange, whole_range, NUMBERS),
    Row(topi.arange, in_float64(np.arange), real_range, FLOATS, ulps=2, accumulates=True),
    Row(topi.linspace, in_float64(np.linspace), spaced, FLOATS, ulps=2, accumulates=True),
    Row(topi.linspace, np.linspace, spaced, ("uint8", "int32")),
    Row(topi.eye, np.eye, diagonal),
    Row(topi.full, np.full, filled),
    Row(topi.zeros, np.zeros, shaped),
    Row(topi.ones, np.ones, shaped),
    Row(topi.empty, np.zeros, shaped),
    Row(topi.full_like, np.full_like, like(2.5)),
    Row(topi.zeros_like, np.zeros_like, like()),
    Row(topi.ones_like, np.ones_like, like()),
    Row(topi.empty_like, np.zeros_like, like()),
    Row(topi.meshgrid, np.meshgrid, vectors),
    Row(topi.tril, np.tril, matrices),
    Row(topi.triu, np.triu, matrices),
]
