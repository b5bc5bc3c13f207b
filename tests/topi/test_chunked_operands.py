"""Arrays and graphs beside Dask's arrays."""

import dask.array as da
import numpy as np
import pytest

import topi
from genericfunc import ArgumentError


def test_an_array_and_a_chunked_one_give_a_chunked_one(x):
    array, lazy = topi.asarray(x), da.from_array(2 * x, chunks=(1, 4))
    for result, expected in ((array - lazy, -x), (lazy - array, x), (np.add(array, lazy), 3 * x)):
        assert isinstance(result, da.Array) and np.array_equal(result.compute(scheduler="sync"), expected)
    with pytest.raises(ArgumentError, match="is lazy"):
        array += lazy


def test_a_graph_is_lazy_on_chunked_arrays_and_what_needs_data_says_so(x):
    graph, lazy = topi.capture(lambda a: a - x[0], x), da.from_array(x, chunks=(1, 4))
    assert np.array_equal(graph(lazy).compute(scheduler="sync"), x - x[0])
    with pytest.raises(ArgumentError, match="pass a chunk"):
        topi.graph.first_difference(graph, "cpu", "reference", lazy)
