"""The rows of the operators that rearrange, join and index arrays."""

import math

import numpy as np

import topi
from tests.topi.ops.rows import Row
from tests.topi.ops.table_elementwise import narrowed
from tests.topi.ops.table_reductions import any_axis

JOINS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def resized(shape, axis, size):
    return tuple(size if each == axis % len(shape) else old for each, old in enumerate(shape))


def some_axes(draw, rank, count=None):
    axes = draw.random.sample(range(rank), draw.random.randint(0, rank) if count is None else count)
    return tuple(axis - draw.random.choice((0, rank)) for axis in axes)


def regrouped(draw):
    shape = draw.shape()
    sizes, cut = draw.random.sample(shape, len(shape)), draw.random.randint(0, len(shape))
    first = -1 if all(shape) and draw.random.random() < 0.5 else math.prod(sizes[:cut])
    return (draw.array(shape), (first, *sizes[cut:])), {"copy": draw.random.choice([None, None, True])}


def permuted(draw):
    x = draw.array(draw.shape())
    return (x, draw.random.choice([None, *[some_axes(draw, x.ndim, x.ndim)] * 3])), {}


def moved(draw):
    x = draw.array(draw.shape(1, 4))
    count = draw.random.randint(1, x.ndim)
    return (x, some_axes(draw, x.ndim, count), some_axes(draw, x.ndim, count)), {}


def widened(draw):
    shape = draw.shape()
    return (draw.array(narrowed(draw, shape)), shape), {}


def unlike(draw):
    shape = draw.shape()
    return [draw.array(narrowed(draw, shape)) for _ in range(draw.random.randint(1, 3))], {}


def expanded(draw):
    x = draw.array(draw.shape())
    return (x, draw.random.choice([any_axis(draw, x.ndim + 1), some_axes(draw, x.ndim + 2, 2)])), {}


def squeezed(draw):
    (x, axis), _ = expanded(draw)
    return (np.expand_dims(x, axis), draw.random.choice([axis, None])), {}


def flipped(draw):
    x = draw.array(draw.shape())
    return (x, draw.random.choice([None, some_axes(draw, x.ndim)])), {}


def cut(draw):
    shape = draw.shape(1)
    axis, count = any_axis(draw, len(shape)), draw.random.randint(1, 3)
    cuts = [draw.random.randint(-4, 9) for _ in range(count)]
    return (
        draw.array(resized(shape, axis, shape[axis] * count)),
        draw.random.choice([count, cuts]),
        axis,
    ), {}


def stacked(draw):
    shape = draw.shape(1)
    axis = any_axis(draw, len(shape))
    return (draw.array(resized(shape, axis, draw.random.randint(1, 3))),), {"axis": axis}


def pieces(draw):
    shape = draw.shape(1)
    axis = any_axis(draw, len(shape))
    types = [draw.dtype, draw.random.choice([draw.dtype, "bool", "float32"]), draw.dtype]
    arrays = [
        draw.array(resized(shape, axis, size), t) for size, t in zip(draw.shape(1), types, strict=False)
    ]
    return (arrays, draw.random.choice([axis, axis, axis, None])), {}


def alike(draw):
    shape = draw.shape()
    return ([draw.array(shape) for _ in range(draw.random.randint(1, 4))], any_axis(draw, len(shape) + 1)), {}


def padded(mode):
    def example(draw):
        x = draw.array(draw.shape(1, least_size=int(mode != "constant")))
        pairs = [tuple(draw.random.choice((0, 1, 2, 9)) for _ in range(2)) for _ in x.shape]
        fills = draw.random.choice([3, (1, 0), [(axis, axis + 5) for axis in range(x.ndim)]])
        options = {"constant_values": fills} if mode == "constant" else {}
        return (x, draw.random.choice([pairs, pairs, pairs[0], 2]), mode), options

    return example


def tiled(draw):
    return (draw.array(draw.shape()), tuple(size % 4 for size in draw.shape())), {}


def repeated(draw):
    x = draw.array(draw.shape(1))
    return (x, draw.random.randint(0, 3), draw.random.choice([None, any_axis(draw, x.ndim)])), {}


def rolled(draw):
    x = draw.array(draw.shape(1))
    shifts, axes = [draw.random.randint(-9, 9) for _ in range(2)], [any_axis(draw, x.ndim) for _ in range(2)]
    return (x, *draw.random.choice([(shifts, axes), (shifts[0], axes), (shifts[0], axes[0]), shifts[:1]])), {}


def basic_key(draw, shape):
    def entry(size):
        bounds = (draw.random.choice([None, draw.random.randint(-size - 2, size + 2)]) for _ in range(2))
        part = slice(*bounds, draw.random.choice([None, None, 2, -1, -3]))
        return draw.random.randrange(-size, size) if size and draw.random.random() < 0.3 else part

    key = list(map(entry, shape))
    first = draw.random.randint(0, len(key))
    key[first : first + draw.random.randint(0, 1)] = [...]
    if draw.random.random() < 0.3:
        key.insert(draw.random.randint(0, len(key)), None)
    return tuple(key)


def sliced(draw):
    x = draw.array(draw.shape())
    return (x, basic_key(draw, x.shape)), {}


def indices_into(draw, size, shape):
    return draw.array(shape, draw.random.choice(["int64", "int32", "int8", "uint8"]), -size, size)


def taken(draw):
    x = draw.array(draw.shape(1, least_size=1))
    axis = draw.random.choice([None, *[any_axis(draw, x.ndim)] * 3])
    return (x, indices_into(draw, x.size if axis is None else x.shape[axis], draw.shape(0, 2)), axis), {}


def taken_along(draw):
    x = draw.array(draw.shape(1, least_size=1))
    axis = any_axis(draw, x.ndim)
    shape = resized([draw.random.choice((size, size, 1)) for size in x.shape], axis, *draw.shape(1, 1))
    return (x, indices_into(draw, x.shape[axis], shape)), {"axis": axis}


def scattered(reduce):
    def example(draw):
        (x, indices), options = taken_along(draw)
        values = draw.random.choice([draw.array(indices.shape)] * 3 + [True])
        return (x, indices, values), options | {"reduce": reduce}

    return example


def scatter(x, indices, values, axis, reduce):
    shape = resized(x.shape, axis, indices.shape[axis])
    place = list(np.indices(shape))
    place[axis], values = np.broadcast_to(indices, shape), np.broadcast_to(np.asarray(values, x.dtype), shape)
    if reduce is None:
        x[tuple(each.ravel() for each in place)] = values.ravel()
    else:
        wide = x.astype("float32") if x.dtype.name in ("float16", "bfloat16") else x
        JOINS[reduce].at(wide, tuple(each.ravel() for each in place), values.astype(wide.dtype).ravel())
        x[...] = wide
    return x


ROWS = [
    Row(topi.reshape, np.reshape, regrouped),
    Row(topi.permute_dims, np.permute_dims, permuted),
    Row(topi.matrix_transpose, np.matrix_transpose, lambda draw: ((draw.array(draw.shape(2)),), {})),
    Row(topi.moveaxis, np.moveaxis, moved),
    Row(topi.broadcast_to, np.broadcast_to, widened),
    Row(topi.broadcast_arrays, np.broadcast_arrays, unlike),
    Row(topi.expand_dims, np.expand_dims, expanded),
    Row(topi.squeeze, np.squeeze, squeezed),
    Row(topi.flip, np.flip, flipped),
    Row(topi.split, np.split, cut),
    Row(topi.unstack, np.unstack, stacked),
    Row(topi.concat, np.concat, pieces),
    Row(topi.stack, np.stack, alike),
    *(Row(topi.pad, np.pad, padded(mode)) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")),
    Row(topi.tile, np.tile, tiled),
    Row(topi.repeat, np.repeat, repeated),
    Row(topi.roll, np.roll, rolled),
    Row(topi.slice, lambda x, key: x[key], sliced),
    Row(topi.take, np.take, taken),
    Row(topi.take_along_axis, np.take_along_axis, taken_along),
    *(Row(topi.scatter, scatter, scattered(reduce)) for reduce in (None, *JOINS)),
]
