"""Operators on Dask's arrays, under its synchronous scheduler."""

import os

import dask
import dask.array as da
import numpy as np
import pytest

import genericfunc
import targets
import topi
from genericfunc import ArgumentError, Target
from schedules import te
from topi.cluster import ChunkError


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="synchronous"):
        yield


def drawn(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@topi.operator
def heat(u):
    n, m = u.shape

    def at_point(i, j):
        around = u[te.maximum(i - 1, 0), j] + u[te.minimum(i + 1, n - 1), j]
        return around + te.if_then_else(j >= 2, u[i, j - 2], 0.0) - 3 * u[i, j]

    return te.compute((n, m), at_point)


@topi.operator
def by_place_and_size(x):
    return te.compute(x.shape, lambda i, j: x[i, j] * i + j), te.compute(x.shape, lambda i, j: x[i, j] + 1)


@topi.operator
def by_size(x):
    return te.compute(x.shape, lambda i, j: x[i, j] / x.shape[0])


@topi.operator
def min_plus(a, b, start):
    k = te.reduce_axis((1, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.min(a[i, k] + b[k, j], axis=k, init=start[j]))


@topi.operator
def sum_from(x, start):
    k = te.reduce_axis((0, x.shape[0]))
    return te.compute(start.shape, lambda j: te.sum(x[k, j], axis=k, init=start[j], where=k % 2 == 0))


@topi.operator
def symmetric(x):
    return te.compute(x.shape, lambda i, j: x[i, j] + x[j, i])


@topi.operator
def running_total(x):
    def at_point(i, j):
        k = te.reduce_axis((0, j + 1))
        return te.sum(x[i, k], axis=k)

    return te.compute(x.shape, at_point)


GRID = ((12, 10), (5, 4))
ROWS = ((12, 10), (5, -1))
CALLS = {
    "broadcasting": (topi.add, [GRID, ((10,), 3)], {}),
    "a NumPy operand": (topi.multiply, [((12, 1), None), GRID], {}),
    "an operand with no axes": (topi.add, [GRID, ((), ())], {}),
    "empty chunks": (topi.add, [((6,), ((0, 4, 0, 2),)), ((6,), 3)], {}),
    "no elements": (topi.sum, [((6, 0), (2, -1))], {"axis": 1}),
    "a sum of all": (topi.sum, [GRID], {}),
    "a sum within chunks": (topi.sum, [ROWS], {"axis": 1}),
    "max": (topi.max, [GRID], {"axis": 0, "keepdims": True}),
    "mean": (topi.mean, [GRID], {"axis": 1}),
    "var": (topi.var, [GRID], {"axis": 0, "correction": 1}),
    "argmax": (topi.argmax, [GRID], {"axis": 0}),
    "matmul by blocks": (topi.matmul, [ROWS, ((10, 8), (-1, 4))], {}),
    "matmul across chunks": (topi.matmul, [GRID, ((10, 8), (6, 4))], {}),
    "softmax by rows": (topi.softmax, [ROWS], {"axis": 1}),
    "softmax across chunks": (topi.softmax, [GRID], {"axis": 1}),
    "layer norm by rows": (lambda x, w: topi.layer_norm(x, (10,), w), [ROWS, ((10,), None)], {}),
    "layer norm across chunks": (lambda x, w: topi.layer_norm(x, (10,), w), [GRID, ((10,), None)], {}),
    "conv2d": (
        topi.conv2d,
        [((2, 3, 9, 8), (1, 3, 4, 4)), ((4, 3, 3, 3), None), ((4,), None)],
        {"padding": 1},
    ),
    "a strided conv2d across channels": (
        topi.conv2d,
        [((1, 4, 13, 8), (1, 2, 5, 8)), ((2, 4, 3, 3), None)],
        {"padding": 2, "stride": 2, "dilation": 2},
    ),
    "a transposed convolution": (
        topi.conv_transpose1d,
        [((2, 4, 12), (1, 2, 5)), ((4, 2, 3), None)],
        {"padding": 1, "stride": 2},
    ),
    "pooling": (
        topi.max_pool2d,
        [((1, 2, 11, 8), (1, 2, 3, 8))],
        {"kernel_size": 3, "stride": 2, "padding": 1},
    ),
    "a stencil": (heat, [GRID], {}),
    "a halo wider than the chunks": (heat, [((4, 5), (4, 1))], {}),
    "indices as values": (by_place_and_size, [GRID], {}),
    "the whole's size as a value": (by_size, [GRID], {}),
    "a user's contraction": (min_plus, [GRID, ((10, 8), (4, 4)), ((8,), None)], {}),
    "an initial value and a condition": (sum_from, [ROWS, ((10,), None)], {}),
    "two reads far apart": (symmetric, [((8, 8), 4)], {}),
    "a varying range within chunks": (running_total, [ROWS], {}),
    "a reflected border": (topi.pad, [((40, 3), (5, 3)), [(2, 3), (0, 0)], "reflect"], {}),
    "a repeated border": (topi.pad, [((40, 3), (5, 3)), 2, "edge"], {}),
    "flip": (topi.flip, [GRID], {"axis": 0}),
    "a transposition": (topi.matrix_transpose, [GRID], {}),
    "reshape": (topi.reshape, [ROWS], {"shape": (120,)}),
    "concat": (lambda a, b: topi.concat([a, b]), [ROWS, ROWS], {}),
    "results of different shapes": (topi.split, [ROWS, [3]], {"axis": 1}),
    "a library call on one chunk": (topi.topk, [((12, 10), -1), 3], {}),
}

# How the work is parted is the same on every target, and the reference needs no compiler.
COMPILED = {"broadcasting", "argmax", "matmul across chunks", "a strided conv2d across channels"}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_chunks_gives_what_it_gives_on_whole_arrays(name):
    op, inputs, attributes = CALLS[name]
    whole = [drawn(*each[0]) if isinstance(each, tuple) else each for each in inputs]
    chunked = [
        da.from_array(array, each[1]) if isinstance(each, tuple) and each[1] is not None else array
        for array, each in zip(whole, inputs, strict=True)
    ]
    with Target("reference"):
        expected = op(*whole, **attributes)
    with Target("cpu" if name in COMPILED or os.environ.get("FULL_SWEEP") else "reference"):
        lazy = op(*chunked, **attributes)
    if not isinstance(expected, tuple | list):
        lazy, expected = [lazy], [expected]
    for ours, theirs in zip(lazy, expected, strict=True):
        assert (type(ours), ours.shape, ours.dtype) == (da.Array, theirs.shape, theirs.dtype)
        found = ours.compute()
        assert found.dtype == theirs.dtype
        np.testing.assert_allclose(found, theirs, rtol=1e-5, atol=1e-5)


def test_nothing_is_read_or_compiled_until_it_is_computed(builds):
    def refuse(chunk):
        raise AssertionError("A chunk was computed.")

    x = da.zeros((10**6, 10**4), chunks=(10**5, 5000)).map_blocks(refuse, meta=np.empty((0, 0)))
    assert topi.mean(heat(x), axis=0).shape == (10**4,)
    assert builds() == 0


def test_stencils_and_padded_convolutions_keep_the_chunks():
    x = da.zeros((2, 3, 30, 20), chunks=(1, 3, 8, 10), dtype="float32")
    assert topi.conv2d(x, drawn(3, 3, 5, 5), padding=2).chunks == x.chunks
    assert heat(x[0, 0]).chunks == x.chunks[2:]


def test_a_block_of_a_stencil_needs_only_its_neighbours():
    read = set()

    def noting(chunk, block_id):
        read.add(block_id[0])
        return chunk

    heat(da.ones((40, 4), chunks=(5, 4)).map_blocks(noting, meta=np.empty((0, 0)))).blocks[3].compute()
    assert read == {2, 3, 4}


def test_halves_are_rounded_once_however_many_chunks_are_summed():
    x = np.ones(2048 + 32, "float16")
    assert topi.sum(da.from_array(x, ((2048, *[1] * 32),))).compute() == 2080


def test_overrides_run_on_independent_blocks(double, x):
    shapes = []

    @double.register_kernel("cpu")
    def noting(x, *, by):
        shapes.append(x.shape)
        return x * by

    np.testing.assert_array_equal(double(da.from_array(x, (2, 4)), by=3), 3 * x)
    assert sorted(shapes) == [(1, 4), (2, 4)]


def test_the_target_is_that_of_the_call_and_not_of_the_computing(double, x):
    with Target("reference"):
        lazy = double(da.from_array(x, 2))
    assert lazy.name != double(da.from_array(x, 2)).name
    with Target("cpu"), genericfunc.trace() as calls:
        lazy.compute()
    assert {str(each.target) for each in calls if each.name == double.name} == {"reference"}


def test_the_fallback_policy_is_that_of_the_call_too(double, x):
    @double.register_kernel("cpu")
    def refusing(x, *, by):
        raise targets.UnsupportedError("It is closed.")

    with topi.fallback("raise"):
        lazy = double(da.from_array(x, 2))
    with pytest.raises(targets.UnsupportedError, match="It is closed"):
        lazy.compute()


@pytest.mark.opencl
def test_chunks_go_to_a_device_and_back():
    x = drawn(12, 10)
    with Target("opencl"):
        lazy = topi.sum(da.from_array(x, (6, -1)), axis=0)
    np.testing.assert_allclose(lazy, x.sum(axis=0), atol=1e-5)


def test_more_blocks_need_no_more_kernels(builds):
    x = np.arange(15_000, dtype="int32").reshape(5000, 3) % 7
    found = heat(da.from_array(x, (50, 3))).compute()
    assert builds() <= 5
    with Target("reference"):
        np.testing.assert_array_equal(found, heat(x))


def test_a_jitted_function_is_lazy_too(x):
    lazy = topi.jit(lambda x: topi.sum(topi.square(x), axis=0))(da.from_array(x, 2))
    np.testing.assert_array_equal(lazy.compute(), (x * x).sum(axis=0))


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda x: topi.take(x, np.array([3, 1]), axis=1), {1: -1}),
        (lambda x: topi.roll(x, 1, axis=0), {0: -1}),
        (lambda x: topi.reshape(x, (120,)), {1: -1}),
        (lambda x: topi.pad(x, ((1, 1), (0, 0)), "wrap"), {0: -1}),
        (running_total, {1: -1}),
        (lambda x: topi.sort(x, axis=1), {0: -1, 1: -1}),
    ],
)
def test_chunks_that_cannot_work_are_refused_with_advice_that_does(call, advice):
    whole = drawn(12, 10)
    x = da.from_array(whole, (5, 4))
    with pytest.raises(ChunkError) as caught:
        call(x)
    assert f"x.rechunk({advice})" in str(caught.value)
    with Target("reference"):
        np.testing.assert_allclose(call(x.rechunk(advice)), call(whole), atol=1e-5)


def test_no_block_quietly_reads_from_end_to_end():
    with pytest.raises(ChunkError, match="reads both ends of 'x'"):
        symmetric(da.zeros((100, 100), chunks=10))


def test_mistakes_are_found_at_the_call(x):
    lazy = da.from_array(x, 2)
    with pytest.raises(ChunkError, match=r"x\.compute_chunk_sizes"):
        topi.sum(lazy[lazy > 0])
    with pytest.raises(topi.ShapeError, match="do not broadcast"):
        topi.add(lazy, lazy.T)
    with pytest.raises(ArgumentError, match="no out="):
        topi.exp(lazy, out=x)
    with pytest.raises(ArgumentError, match="one chunk"):
        topi.exp.explain(lazy)
    with pytest.raises(ArgumentError, match="pass a chunk"):
        topi.tune(topi.exp, lazy)
    with pytest.raises(ArgumentError, match="only arrays on the host"):
        topi.capture(lambda y: topi.add(y, lazy), x)


def test_dask_is_not_imported_for_other_arrays(python):
    script = """
        import sys, numpy as np, topi
        x = np.ones(3, "float32")
        topi.astype(x, np.dtype("int32")), topi.compile(topi.capture(topi.exp, x))(topi.asarray(x))
        print("dask" in sys.modules, "topi.cluster" in sys.modules)
    """
    assert python(script) == ["False False"]
