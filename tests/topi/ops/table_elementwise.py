"""The rows of the elementwise operators."""

import numpy as np

import topi
from tests.topi.ops.rows import EVERY, FLOATS, INTEGERS, NUMBERS, Row

BITS = ("bool", *INTEGERS)


def retyped(args, old, new):
    return [
        each.astype(new) if isinstance(each, np.ndarray) and each.dtype.name in old else each for each in args
    ]


def dtype_from(function, args):
    """NumPy's, with bfloat16 following the rules of float16."""
    dtype = function(*retyped(args, ["bfloat16"], "float16")).dtype
    has_bfloat = any(getattr(each, "dtype", None) == "bfloat16" for each in args)
    return "bfloat16" if has_bfloat and dtype == "float16" else dtype


def exact(function):
    return lambda *args: function(*retyped(args, ["bfloat16"], "float32")).astype(dtype_from(function, args))


def rounded(function):
    """Computed in float64, since NumPy's own narrower functions are some places off."""
    return lambda *args: function(*retyped(args, EVERY, "float64")).astype(dtype_from(function, args))


def narrowed(draw, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draw.random.choice((0, 0, 1)) :]
    return tuple(draw.random.choice((size, size, 1)) for size in kept)


def scalar(draw):
    return draw.random.choice((2.5, -0.75, 3) if draw.dtype in FLOATS else (1, 3, 5))


def one(draw):
    return (draw.array(draw.shape()),), {}


def within(low, high):
    return lambda draw: (
        ((draw.array(draw.shape(), low=low, high=high),), {}) if draw.random.random() < 0.5 else one(draw)
    )


def two(draw):
    shape = draw.shape()
    other = scalar(draw) if draw.random.random() < 0.25 else draw.array(narrowed(draw, shape))
    return draw.random.sample([draw.array(shape), other], 2), {}


def mixed(draw):
    shape = draw.shape()
    other = draw.random.choice([each for each in NUMBERS if each != "bfloat16"])
    return draw.random.sample([draw.array(shape), draw.array(narrowed(draw, shape), other)], 2), {}


def power(draw):
    shape = draw.shape()
    if draw.dtype in FLOATS:
        return (draw.array(shape), draw.random.choice([draw.array(shape), 2, 3, -1, 2.5])), {}
    return (draw.array(shape), draw.random.choice([draw.array(shape, low=0, high=9), 0, 3, 7])), {}


def moderate_pair(draw):
    """Far from where the result is near 0, and its last places are those of the operands."""
    shape = draw.shape()
    return (draw.array(shape, low=1, high=100), draw.array(narrowed(draw, shape))), {}


def choice(draw):
    (x1, x2), _ = two(draw)
    shape = narrowed(draw, np.broadcast_shapes(np.shape(x1), np.shape(x2)))
    return (draw.array(shape, draw.random.choice(("bool", "bool", "int8"))), x1, x2), {}


def bounded(draw):
    shape = draw.shape()
    low, high = (draw.random.choice([scalar(draw), draw.array(narrowed(draw, shape))]) for _ in range(2))
    return (draw.array(shape), *draw.random.choice([(low, high), (low, high), (None, high), (low, None)])), {}


def conversion(draw):
    dtype = draw.random.choice(EVERY)
    # C does not say what a float becomes in an integer type that cannot hold it.
    limits = {"low": 0, "high": 120} if draw.dtype in FLOATS and dtype in INTEGERS else {}
    return (draw.array(draw.shape(), **limits), dtype), {}


def next_after(x1, x2):
    x1, x2 = (np.asarray(each, dtype_from(np.nextafter, (x1, x2))) for each in (x1, x2))
    return np.where(x1 == x2, x2, np.nextafter(x1, x2))


def rows(names, oracle, example, dtypes=EVERY, ulps=0):
    return [
        Row(getattr(topi, name), oracle(getattr(np, name)), example, dtypes, ulps) for name in names.split()
    ]


ROWS = [
    *rows("abs square ceil floor trunc signbit isnan isinf isfinite logical_not", exact, one),
    *rows("negative positive sign round", exact, one, NUMBERS),
    *rows("reciprocal", exact, one, FLOATS),
    Row(topi.reciprocal, np.reciprocal, lambda draw: ((draw.array(draw.shape(), low=1, high=4),), {}), BITS),
    *rows("sqrt", rounded, one),
    *rows("exp expm1 sin cos tan atan sinh cosh tanh asinh", rounded, one, ulps=4),
    *rows("log log1p log2 log10 acosh", rounded, within(1, 100), ulps=4),
    *rows("asin acos atanh", rounded, within(-1, 1), ulps=4),
    *rows("add multiply divide floor_divide remainder maximum minimum copysign", exact, two),
    *rows("subtract", exact, two, NUMBERS),
    *rows("equal not_equal less less_equal greater greater_equal", exact, two),
    *rows("logical_and logical_or logical_xor", exact, two),
    *rows("add divide less", exact, mixed, tuple(each for each in EVERY if each != "bfloat16")),
    *rows("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", exact, two, BITS),
    *rows("bitwise_invert", exact, one, BITS),
    *rows("atan2 hypot", rounded, two, ulps=4),
    *rows("logaddexp", rounded, moderate_pair, ulps=4),
    *rows("pow", exact, power, INTEGERS),
    *rows("pow", rounded, power, FLOATS, ulps=4),
    Row(topi.nextafter, next_after, two),
    Row(topi.where, exact(np.where), choice),
    Row(topi.clip, exact(np.clip), bounded),
    Row(topi.astype, np.astype, conversion),
]
