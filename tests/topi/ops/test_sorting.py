"""The sorts' kernels against the reference, at the lengths where each method takes over."""

import ml_dtypes
import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from schedules import te

TARGETS = ["cpu", *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("opencl", "cuda"))]


def awkward(dtype, *shape):
    """With many ties, and with the type's extremes. Floats get both zeros, and NaNs of both signs."""
    random, dtype = np.random.default_rng(shape[-1]), np.dtype(dtype)
    pool = random.integers(0, 2 if dtype.kind == "b" else 256, 200 * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind in "iu":
        pool[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind != "b":
        pool[pool != pool] = 1
        pool[:6] = 0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan
    return pool[random.integers(0, len(pool), shape) // random.choice([1, 30], shape)]


def orderings(x):
    return topi.argsort(x, descending=True), *topi.topk(x, 7, largest=False)


def check(module, function, *arrays):
    with Target("reference"):
        expected = function(*arrays)
    for found, wanted in zip(module(*arrays), expected, strict=True):
        assert (found.shape, found.dtype, found.tobytes()) == (wanted.shape, wanted.dtype, wanted.tobytes())


@pytest.mark.parametrize("target", TARGETS)
def test_a_saved_module_sorts_rows_of_any_length(target, tmp_path):
    graph = topi.capture(orderings, te.placeholder((te.var("rows"), te.var("n"))))
    with topi.fallback("raise"):
        topi.compile(graph, target).save(tmp_path / "sorts.gfm")
    module = topi.load(tmp_path / "sorts.gfm")
    for shape in (0, 9), (35, 7), (3, 33), (2, 512), (2, 513), (2, 8192 + 65):
        check(module, orderings, awkward("float32", *shape))


@pytest.mark.parametrize(
    "dtype", [bool, "uint8", "int16", "float16", ml_dtypes.bfloat16, "uint64", "float64"]
)
def test_long_rows_keep_the_order_of_ties_in_every_width(dtype):
    def function(x):
        return topi.sort(x, descending=True), topi.argsort(x), *topi.topk(x, 40)

    check(topi.jit(function), function, awkward(dtype, 2, 9001))


def test_top_k_takes_rows_that_are_already_in_order_and_any_axis():
    x = np.arange(3000, dtype="int32").reshape(1000, 3)
    for k in (0, 1, 63, 64, 1000):
        assert np.array_equal(topi.topk(x, k, 0).values, x[::-1][:k])


def test_top_k_has_no_scratch_memory_for_whole_rows():
    x = np.zeros((4, 50_000), "float32")
    assert all(buffer.length <= 4 * 50 for buffer in topi.topk.explain(x, 50).loops.temporaries)


@pytest.mark.parametrize("target", TARGETS)
def test_unique_and_suppression_are_saved_with_their_counts(target, tmp_path):
    def function(boxes, scores):
        return *topi.non_max_suppression_padded(boxes, scores, 9, 0.25, 2), *topi.unique_padded(scores)

    random = np.random.default_rng(0)
    boxes, scores = (random.integers(0, 8, shape).astype("float32") for shape in ((30, 4), (2, 30)))
    graph = topi.capture(function, boxes, scores)
    with topi.fallback("raise"):
        topi.compile(graph, target).save(tmp_path / "selects.gfm")
    check(topi.load(tmp_path / "selects.gfm"), function, boxes, scores)


@pytest.mark.cuda
def test_a_module_for_cuda_calls_cupy_only_if_its_target_names_thrust():
    graph = topi.capture(topi.sort, np.zeros(4, "float32"))
    assert "cupy_sort" in str(topi.compile(graph, "cuda -libs=thrust").report())
    assert "cupy_sort" not in str(topi.compile(graph, "cuda").report())


@pytest.mark.cuda
@pytest.mark.parametrize("target", ["cuda", "cuda -libs=thrust"])
def test_an_eager_call_leaves_several_rows_to_cupy_only_if_its_target_names_thrust(target):
    def function(x):
        return topi.sort(x, 0, descending=True), *orderings(x)

    x = awkward("float32", 3, 20)
    with Target(target):
        check(function, function, x)
        with genericfunc.trace() as calls:
            function(x)
    assert {bool(call.externs) for call in calls if hasattr(call, "externs")} == {"thrust" in target}
