"""Runs schedules on small whole numbers, on which every order of summing gives the same bits."""

import numpy as np

import targets
from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import evaluate
from schedules.ir.loops import Allocate, statements
from schedules.ir.promotion import convert


def shape_of(tensor, sizes):
    return [evaluate(convert(size), sizes) for size in tensor.shape]


def run(kernel, args, sizes=None):
    """The inputs that it drew, then the outputs."""
    chance, arrays = np.random.default_rng(0), []
    for each in args:
        shape, dtype = shape_of(each, sizes or {}), dtypes.to_numpy(each.dtype)
        is_input = isinstance(each.op, te.PlaceholderOp)
        arrays.append(np.asarray(chance.integers(-3, 4, shape) if is_input else np.full(shape, 77), dtype))
    kernel(*arrays)
    return arrays


def check(s, args, target=None, *sizes):
    """Holds the schedule against the unscheduled definition, for each mapping of sizes. Gives its kernel."""
    kernel = targets.build(s, args, target)
    outputs = [each for each in args if not isinstance(each.op, te.PlaceholderOp)]
    plain = targets.build(te.create_schedule(outputs), args, "reference")
    for each in sizes or [{}]:
        for found, expected in zip(run(kernel, args, each), run(plain, args, each), strict=True):
            np.testing.assert_array_equal(found.astype("float64"), expected.astype("float64"))
    return kernel


def allocated(program):
    """The local and shared buffers, by name."""
    found = (each for kernel in program.kernels for each in statements(kernel.body))
    return {each.buffer.name: each.buffer for each in found if isinstance(each, Allocate)}


def matmul(m, n, depth, dtype="float32"):
    a, b = te.placeholder((m, depth), dtype, "a"), te.placeholder((depth, n), dtype, "b")
    k = te.reduce_axis((0, depth), "k")
    return [a, b, te.compute((m, n), lambda i, j: te.sum(a[i, k] * b[k, j], k), "c")]
