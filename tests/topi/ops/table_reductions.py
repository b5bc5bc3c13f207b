"""The rows of the reductions, the running totals and the sorts."""

import numpy as np

import topi
from tests.topi.ops.rows import FLOATS, Row


def any_axis(draw, rank):
    return draw.random.randrange(-rank, rank)


def over_axes(least_size=0, **limits):
    def example(draw):
        shape = draw.shape(least_size=least_size)
        several = tuple(draw.random.sample(range(len(shape)), draw.random.randint(0, len(shape))))
        axis = draw.random.choice([None, several, *([any_axis(draw, len(shape))] * 2 if shape else [])])
        return (draw.array(shape, **limits), axis), {"keepdims": draw.random.random() < 0.4}

    return example


def over_one_axis(draw):
    shape = draw.shape(least_size=1)
    axis = any_axis(draw, len(shape)) if shape and draw.random.random() < 0.7 else None
    return (draw.array(shape), axis), {"keepdims": draw.random.random() < 0.4}


def of_one_sign(draw):
    """A sum that cancels has an error of the size of its terms, which its own last place does not measure."""
    (x, axis), options = over_axes()(draw)
    is_float = draw.dtype in FLOATS
    return (draw.laid_out(np.asarray(np.abs(x))) if is_float else x, axis), options


def factors(draw):
    """Few, since each float adds a rounding of its own to a product."""
    shape = tuple(min(size, 3) for size in draw.shape(1, 2))
    limits = {"low": -2, "high": 2} if draw.dtype in FLOATS else {}
    return (draw.array(shape, **limits),), {"axis": any_axis(draw, len(shape))}


def in_dtype(draw):
    args, options = over_axes(low=0, high=100)(draw)
    return args, options | {"dtype": draw.random.choice(["bool", "uint8", "int32"])}


def corrected(draw):
    args, options = over_axes(low=0, high=100)(draw)
    return args, options | {"correction": draw.random.choice([0, 1, 1.5])}


def running(draw):
    shape = draw.shape(1)
    x = draw.array(shape, **({"low": 0, "high": 9} if draw.dtype in FLOATS else {}))
    return (x,), {"axis": any_axis(draw, len(shape)), "include_initial": draw.random.random() < 0.5}


def in_long_double(function):
    """NumPy adds one by one along all but the last axis, which in float64 errs by more than is allowed here."""
    return lambda x, axis, **options: np.asarray(
        function(x.astype(np.longdouble), axis, **options), np.float64
    )


def total(x, axis, **options):
    return (in_long_double(np.sum) if x.dtype.kind == "f" else np.sum)(x, axis, **options)


def log_sum_exp(x, axis, keepdims):
    return np.log(np.sum(np.exp(x), axis, keepdims=keepdims))


def comparable(x):
    return x.astype(np.float32) if x.dtype.name == "bfloat16" else x


def by_value(function):
    return lambda x, *args, **options: function(comparable(x), *args, **options)


def order(x, axis, descending):
    """By Python's sort, which keeps equal elements in their order in both directions."""
    lines = np.moveaxis(comparable(x), axis, -1)
    result = np.empty(lines.shape, np.int64)
    for at in np.ndindex(lines.shape[:-1]):
        keys = [(True, 0) if each != each else (False, each) for each in lines[at].tolist()]
        result[at] = sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)
    return np.moveaxis(result, -1, axis)


def in_order(x, axis, descending):
    return np.take_along_axis(x, order(x, axis, descending), axis)


def top(x, k, axis, largest):
    indices = np.take(order(x, axis, largest), np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def unsorted(draw):
    shape = draw.shape(1)
    return (draw.array(shape), any_axis(draw, len(shape))), {"descending": draw.random.random() < 0.5}


def contest(draw):
    (x, axis), options = unsorted(draw)
    return (x, draw.random.randint(0, x.shape[axis]), axis, options["descending"]), {}


def distinct(x):
    values, firsts, inverse, counts = np.unique(comparable(x).ravel(), True, True, True)
    firsts, counts = (np.pad(each, (0, x.size - len(values))) for each in (firsts, counts))
    return x.ravel()[firsts], firsts, inverse, counts, np.int64(len(values))


def suppressed(boxes, scores, most, limit, least):
    def overlap(a, b):
        sides = np.maximum(np.minimum(a[1], b[1]) - np.maximum(a[0], b[0]), 0)
        return sides.prod() / ((a[1] - a[0]).prod() + (b[1] - b[0]).prod() - sides.prod())

    corners = np.sort(boxes.astype(np.float64).reshape(-1, 2, 2), axis=1)
    indices = np.full((len(scores), most), -1)
    for line, ranking, out in zip(scores, order(scores, -1, True), indices, strict=True):
        kept = []
        for at in (at for at in ranking if line[at] > least):
            if len(kept) < most and not any(overlap(corners[at], corners[other]) > limit for other in kept):
                kept.append(at)
        out[: len(kept)] = kept
    return indices, (indices >= 0).sum(axis=1)


def detections(draw):
    count, most = draw.random.randint(0, 40), draw.random.randint(0, 12)
    scores = draw.array((3, count))
    boxes = np.reshape([draw.random.randint(0, 6) for _ in range(4 * count)], (count, 4)).astype(scores.dtype)
    return (boxes, scores, most, 0.125, 0), {}


ROWS = [
    Row(topi.sum, total, of_one_sign, ulps=8, accumulates=True),
    Row(topi.sum, np.sum, in_dtype, ("bool", "int8", "uint16", "float32")),
    Row(topi.prod, np.prod, factors, ulps=4, accumulates=True),
    Row(topi.mean, in_long_double(np.mean), over_axes(low=0, high=100), ulps=8, accumulates=True),
    Row(topi.var, in_long_double(np.var), corrected, ulps=16, accumulates=True),
    Row(topi.std, in_long_double(np.std), corrected, ulps=16, accumulates=True),
    Row(topi.logsumexp, in_long_double(log_sum_exp), over_axes(low=1, high=120), ulps=8, accumulates=True),
    Row(topi.max, np.max, over_axes(1)),
    Row(topi.min, np.min, over_axes(1)),
    Row(topi.argmax, by_value(np.argmax), over_one_axis),
    Row(topi.argmin, by_value(np.argmin), over_one_axis),
    Row(topi.any, by_value(np.any), over_axes()),
    Row(topi.all, by_value(np.all), over_axes()),
    Row(topi.count_nonzero, by_value(np.count_nonzero), over_axes()),
    Row(topi.cumulative_sum, np.cumulative_sum, running, ulps=8, accumulates=True),
    Row(topi.cumulative_prod, np.cumulative_prod, factors, ulps=4, accumulates=True),
    Row(topi.sort, in_order, unsorted),
    Row(topi.argsort, order, unsorted),
    Row(topi.topk, top, contest),
    Row(topi.unique_padded, distinct, lambda draw: ((draw.array(draw.shape()),), {})),
    Row(topi.non_max_suppression_padded, suppressed, detections, FLOATS),
]
