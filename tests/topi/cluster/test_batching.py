"""Modules on Dask's arrays."""

import attrs
import dask.array as da
import numpy as np
import pytest

import topi
from genericfunc import ArgumentError
from schedules import te
from topi.cluster import ChunkError
from topi.graph.runtime.engine import Engine

X = np.arange(40, dtype="float32").reshape(10, 4)


def module_of(function, *shapes):
    return topi.compile(topi.capture(function, *map(te.placeholder, shapes)), "reference")


def test_each_output_is_put_together_along_its_own_batch_axis():
    n = te.var("n")
    module = module_of(
        lambda x, y, b: (topi.sum(x + y, axis=1), topi.matrix_transpose(x * b)), (n, 4), (n, 4), (4,)
    )
    sums, scaled = module(da.from_array(X, (4, 4)), b=X[0], y=2 * X)
    assert (sums.chunks, scaled.chunks) == (((4, 4, 2),), ((4,), (4, 4, 2)))
    np.testing.assert_array_equal(sums, 3 * X.sum(axis=1))
    np.testing.assert_array_equal(scaled, (X * X[0]).T)


def test_a_module_of_a_fixed_size_takes_chunks_of_that_size():
    module = module_of(lambda x, y: x + y, (5, 4), (5, 4))
    np.testing.assert_array_equal(module(da.from_array(X, (5, 4)), X[:5]), X + np.tile(X[:5], (2, 1)))
    np.testing.assert_array_equal(module(da.from_array(X, (5, 4)), X), 2 * X)
    with pytest.raises(ChunkError, match=r"batches of 5\. Pass x\.rechunk\(\{0: 5\}\)"):
        module(da.from_array(X, (4, 4)), X)
    with pytest.raises(ChunkError, match="Pad the last batch"):
        module(da.from_array(X[:9], (5, 4)), X[:9])
    with pytest.raises(ChunkError, match=r"x\.rechunk\(-1\)"):
        module(da.from_array(X[:5], (2, 4)), X[:5])


def test_an_output_with_no_batch_axis_needs_one_chunk():
    module = module_of(lambda x: topi.sum(x, axis=0), (te.var("n"), 4))
    with pytest.raises(ChunkError, match=r"no one axis for the batch.*x\.rechunk\(-1\)"):
        module(da.from_array(X, (4, 4)))
    np.testing.assert_array_equal(module(da.from_array(X, -1)), X.sum(axis=0))


def test_inputs_that_do_not_fit_are_refused_at_the_call():
    n = te.var("n")
    module = module_of(lambda x, y: x + y, (n, 4), (n, 4))
    with pytest.raises(ChunkError, match=r"x\.rechunk\(\{1: -1\}\)"):
        module(da.from_array(X, 2), X)
    with pytest.raises(ChunkError, match="'x' has 10, 'y' has 9"):
        module(da.from_array(X, (2, 4)), X[:9])
    with pytest.raises(ArgumentError, match="must be float32"):
        module(da.from_array(X, (2, 4)), X.astype("float64"))


def test_a_loaded_module_keeps_its_proof_and_one_without_a_proof_is_refused(tmp_path):
    def reloaded(function):
        topi.compile(topi.capture(function, te.placeholder((te.var("n"), 4))), "cpu").save(
            tmp_path / "m.topi"
        )
        return topi.load(tmp_path / "m.topi")

    with pytest.raises(ChunkError, match="the node 'flip'"):
        reloaded(lambda x: topi.flip(x, axis=0))(da.from_array(X, (4, 4)))
    module = reloaded(topi.negative)
    np.testing.assert_array_equal(module(da.from_array(X, (4, 4))), -X)
    earlier = topi.graph.Module(Engine(attrs.evolve(module._body.program, batchings=tuple), (), []))
    with pytest.raises(ChunkError, match="compile it again"):
        earlier(da.from_array(X, (4, 4)))


def test_a_module_that_writes_to_an_input_is_refused():
    def doubled(x):
        x *= 2
        return x + 1

    with pytest.raises(ChunkError, match="writes to an input"):
        module_of(doubled, (te.var("n"), 4))(da.from_array(X, (4, 4)))
