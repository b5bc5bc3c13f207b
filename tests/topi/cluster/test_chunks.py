"""Chunks that are not what their Dask array declares."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from dask.task_spec import DataNode

import topi
from genericfunc import Target
from schedules import te
from topi.cluster import ChunkError

X = np.arange(16, dtype="float32").reshape(4, 4)


def batched(x):
    graph = topi.capture(lambda x: x + 1, te.placeholder((te.var("n"), 4)))
    return topi.compile(graph, "reference")(x)


# Each way that a chunk reaches a kernel, with NumPy's answer.
PATHS = {
    "blocks": (lambda x: topi.add(x, x), X + X),
    "reduction": (lambda x: topi.sum(x, axis=0), X.sum(axis=0)),
    "contraction": (lambda x: topi.matmul(X, x), X @ X),
    "piece": (topi.tril, np.tril(X)),
    "halo": (lambda x: topi.slice(x, slice(1, 3)), X[1:3]),
    "other chunks": (lambda x: topi.add(x, da.from_array(X, (3, 4))), X + X),
    "module": (batched, X + 1),
}


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="synchronous"), Target("reference"):
        yield


def declared(*chunks, shape=(2, 4), dtype="float32"):
    name = f"given-{dask.base.tokenize(chunks)}"
    graph = {(name, at, 0): DataNode((name, at, 0), each) for at, each in enumerate(chunks)}
    return da.Array(graph, name, ((shape[0],) * len(chunks), shape[1:]), dtype)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("chunk", "said"),
    [
        (X[2:].astype("float64") * 1e300, "is float64, and its Dask array declares float32"),
        (X[2:].astype("int32") + 2**30, "is int32, and"),
        (X[2:].astype("complex64"), "complex64 is not supported"),
        (X[1:], r"has the shape \(3, 4\), and its Dask array declares \(2, 4\)"),
        (X[3:], r"has the shape \(1, 4\)"),
        (X[2:, :1], r"has the shape \(2, 1\)"),
        (X[2], r"has the shape \(4,\)"),
        (X[None, 2:], r"has the shape \(1, 2, 4\)"),
        (1.0, r"has the shape \(\)"),
        (X[2:].tolist(), "is a list"),
        (None, "is a NoneType"),
        (scipy.sparse.csr_array(X[2:]), "is a csr_array"),
        (np.ma.masked_less(X[2:], 9), "mask"),
    ],
)
def test_a_chunk_that_is_not_as_declared_is_refused_by_name(path, chunk, said):
    lazy = PATHS[path][0](declared(X[:2], chunk))
    with pytest.raises(ChunkError, match=rf"The chunk \[1, 0\] of 'x\d?' in .*{said}"):
        lazy.compute()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "convert", [np.float16, np.int8, np.float64, np.int64, lambda x: x.astype(">f4"), topi.asarray]
)
def test_a_chunk_that_loses_nothing_is_converted(path, convert):
    call, expected = PATHS[path]
    np.testing.assert_array_equal(call(declared(convert(X[:2]), X[2:])).compute(), expected, strict=True)


def test_an_array_of_one_chunk_is_checked_too():
    with pytest.raises(ChunkError, match="is float64"):
        topi.sum(declared(X.astype("float64") * 1e300, shape=(4, 4))).compute()


def test_a_python_number_is_a_chunk_with_no_axes_of_any_dtype_of_its_kind():
    def negated(number, dtype):
        return topi.negative(da.from_delayed(dask.delayed(number), (), dtype)).compute()

    np.testing.assert_array_equal(negated(1.5, "float32"), np.float32(-1.5), strict=True)
    for number in (1.5, 300):
        with pytest.raises(ChunkError):
            negated(number, "int8")


def test_wider_floats_are_rounded_to_the_declared_dtype_for_a_compiled_reduction():
    wide = declared(*np.ones((2, 2, 4096)), shape=(2, 4096))
    with Target("cpu"):
        assert (topi.sum(wide, axis=0).compute() == 4).all()
        assert topi.negative(da.percentile(da.from_array(X[0] / 3, 4), [50])).compute() == np.float32(-0.5)


def test_the_cure_that_the_error_names_works():
    halves = declared(X[:2] + 0.5, X[2:] + 0.5, dtype="int32")
    with pytest.raises(ChunkError, match=r"map_blocks\(lambda chunk: chunk.astype\('int32'\)\)"):
        topi.sum(halves).compute()
    assert topi.sum(halves.map_blocks(lambda chunk: chunk.astype("int32"))).compute() == X.sum()


def test_operators_and_modules_work_under_query_planning(python):
    source = """
        import dask, dask.array as da, numpy as np, topi
        from genericfunc import Target
        from schedules import te

        assert da.Array is not da.core.Array
        x = np.arange(40, dtype="float32").reshape(10, 4)
        lazy = (da.from_array(x, (4, 2)) + np.float32(1))[1:].rechunk((3, 4))
        module = topi.compile(topi.capture(lambda x: (x + 1, -x), te.placeholder((te.var("n"), 4))), "reference")
        with Target("reference"):
            results = [topi.sum(topi.add(lazy, 1) * 2, axis=0), *module(lazy), topi.abs(da.core.from_array(x, 3))]
        for result, expected in zip(results, [2 * (x[1:] + 2).sum(axis=0), x[1:] + 2, -x[1:] - 1, x]):
            print(type(result) is da.Array and np.array_equal(result.compute(), expected))
    """
    assert python(source, DASK_ARRAY__QUERY_PLANNING="True") == ["True"] * 4
