"""Branches, loops, and sizes that come from data."""

import numpy as np
import onnx.parser
import pytest

import topi
from topi.onnx import MissingKernelError, load


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')


def compiled(text, target=None):
    return topi.compile(load(parsed(text)), target)


def saved(module, folder):
    module.save(folder / "model.topi")
    return topi.load(folder / "model.topi")


HALVING = """halving (float[n] x, int64 most, bool go) => (float[n] y, float[t] peaks)
    <float one = {1}, float two = {2}> {
    y, peaks = Loop(most, go, x) <body = step (int64 i, bool c, float[n] v) => (bool more, float[n] w, float peak) {
        w = Div(v, two)
        peak = ReduceMax<keepdims = 0>(w)
        more = Greater(peak, one)
    }>
}"""
GROWING = """growing (float[n] x, int64 most) => (float[m] y) {
    y = Loop(most, , x) <body = step (int64 i, bool c, float[k] v) => (bool more, float[l] w) {
        more = Identity(c)
        total = ReduceSum(v)
        w = Concat<axis = 0>(v, total)
    }>
}"""
POSITIVE = """positive (float[n] x) => (float[m] y) <float zero = {0}> {
    marks = Greater(x, zero)
    kept = Compress(x, marks)
    y = Sqrt(kept)
}"""
X = np.float32([4, -1, 9])


def test_a_loop_ends_by_its_count_or_its_condition_or_never_starts(target):
    module = compiled(HALVING)
    for most, go, peaks in (
        (9, True, [4.5, 2.25, 1.125, 0.5625]),
        (2, True, [4.5, 2.25]),
        (0, True, []),
        (9, False, []),
    ):
        y, found = module(X, np.array(most), np.array(go))
        assert found.tolist() == peaks and np.array_equal(y, X / 2 ** len(peaks))
    assert module(X, np.array(-3), np.array(True))[1].shape == (0,)


def test_a_loop_may_have_many_trips_and_saves(tmp_path):
    module = saved(compiled(HALVING), tmp_path)
    assert module(np.float32([np.inf]), np.array(20_000), np.array(True))[1].shape == (20_000,)


def test_the_state_of_a_loop_may_grow(target):
    module = compiled(GROWING)
    assert module(X, np.array(3)).tolist() == [4, -1, 9, 12, 24, 48]
    assert module(X[:1], np.array(0)).tolist() == [4]


@pytest.mark.long
def test_a_size_from_data_is_symbolic(target):
    graph = load(parsed(POSITIVE))
    module = topi.compile(graph)
    for x, y in ((X, [2, 3]), (-abs(X), []), (X[:0], [])):
        assert module(x).tolist() == graph(x).tolist() == y
    assert len(graph.produced) == 1


def test_a_body_slices_by_its_counter_and_measures_its_own_data(tmp_path):
    module = compiled("""counts (float[n] x) => (int64[n] y) <int64[1] front = {0}, int64 zero = {0}> {
        shape = Shape(x)
        n = Gather(shape, zero)
        y = Loop(n, ) <body = step (int64 i, bool c) => (bool more, int64 count) {
            more = Identity(c)
            end = Unsqueeze(i, front)
            earlier = Slice(x, front, end)
            places = NonZero(earlier)
            count = Size(places)
        }>
    }""")
    assert saved(module, tmp_path)(np.float32([1, 0] * 400)).tolist() == [(at + 1) // 2 for at in range(800)]


def test_a_list_that_a_loop_adds_to_is_stacked(tmp_path):
    module = compiled("""powers (float[2] x, int64 most) => (float[m] y, seq(float[2]) list) {
        first = SequenceConstruct(x)
        last, list = Loop(most, , x, first) <body = step (int64 i, bool c, float[2] v, seq(float[2]) s)
            => (bool more, float[2] w, seq(float[2]) t) {
            more = Identity(c)
            w = Mul(v, x)
            t = SequenceInsert(s, w)
        }>
        y = ConcatFromSequence<axis = 0>(list)
    }""")
    y, listed = saved(module, tmp_path)(np.float32([1, -1]), np.array(600))
    assert y.tolist() == [1, -1, 1, 1] * 300 + [1, -1] and [each.tolist() for each in listed[:2]] == [
        [1, -1],
        [1, 1],
    ]


def test_branches_of_different_ranks_get_a_variant_each():
    module = compiled(
        """choice (float[n] x, bool c) => (float[] y) {
        y = If(c) <then_branch = a () => (float p) { p = ReduceSum<keepdims = 0>(x) },
            else_branch = b () => (float[n] q) { q = Neg(x) }>
    }"""
    )
    for c, y in ((True, 12), (False, [-4, 1, -9])) * 2:
        assert module(X, np.array(c)).tolist() == y


def test_a_branch_that_is_not_taken_may_not_fit():
    module = compiled("""choice (float[n] x, bool c) => (float[m] y) <float[2] pair = {1, 2}> {
        y = If(c) <then_branch = a () => (float[2] p) { p = Add(x, pair) },
            else_branch = b () => (float[n] q) { q = Neg(x) }>
    }""")
    assert module(X, np.array(False)).tolist() == [-4, 1, -9]
    assert module(X[:2], np.array(True)).tolist() == [5, 1] and module(X[:1], np.array(True)).tolist() == [
        5,
        6,
    ]
    with pytest.raises(topi.onnx.InferenceError, match="broadcast"):
        module(X, np.array(True))


@pytest.mark.long
def test_a_size_from_data_that_breaks_a_guard_gets_a_variant(tmp_path):
    module = compiled("""sums (float[n] x, bool[n] a, bool[n] b) => (float[m] y) {
        first = Compress(x, a)
        second = Compress(x, b)
        y = Add(first, second)
    }""")
    cases = (
        ([1, 1, 0], [0, 1, 1], [3, 8]),
        ([1, 1, 1], [1, 0, 0], [8, 3, 13]),
        ([0, 1, 1], [0, 1, 0], [-2, 8]),
    )
    for a, b, y in cases * 2:
        assert module(X, np.bool_(a), np.bool_(b)).tolist() == y
    with pytest.raises(topi.ShapeError, match="needs size"):
        saved(module, tmp_path)(X, np.bool_([1, 1, 1]), np.bool_([1, 0, 0]))
    with pytest.raises(topi.onnx.InferenceError, match="broadcast"):
        module(X, np.bool_([1, 1, 1]), np.bool_([1, 1, 0]))


def test_a_shape_that_is_an_input_is_read_in_each_call(tmp_path):
    module = compiled("g (float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    x = np.arange(12, dtype="float32")
    for shape in ([3, 4], [-1, 2], [2, -1], [6, 2], [-1, 3]):
        assert np.array_equal(module(x, np.array(shape)), x.reshape(shape))
    assert saved(module, tmp_path)(x, np.array([1, 12])).shape == (1, 12)


def test_a_vast_size_from_data_is_an_error():
    module = compiled("g (int64[3] shape) => (float[a, b, c] y) { y = ConstantOfShape(shape) }")
    with pytest.raises(MemoryError):
        module(np.array([2**30] * 3))
    assert module(np.array([2, 0, 1])).shape == (2, 0, 1)


def test_a_loop_that_has_to_be_unrolled_has_a_limit():
    module = compiled("""g (float[1] x, int64 most) => (float[] y) <int64[1] front = {0}> {
        y = Loop(most, , x) <body = step (int64 i, bool c, float[] v) => (bool more, float[] w) {
            more = Identity(c)
            w = Flatten<axis = 0>(v)
        }>
    }""")
    assert module(X[:1], np.array(2)).shape == (1, 1)
    with pytest.raises(MissingKernelError, match="at most 512 trips"):
        module(X[:1], np.array(600))


def test_random_numbers_are_new_in_each_call_and_each_trip(tmp_path):
    module = compiled("""g (int64 most) => (float[t, 4] y) {
        y = Loop(most, ) <body = step (int64 i, bool c) => (bool more, float[4] drawn) {
            more = Identity(c)
            drawn = RandomUniform<shape = [4], seed = 1.0>()
        }>
    }""")
    loaded, drawn = saved(module, tmp_path), np.concat([module(np.array(3)) for _ in range(2)])
    assert len(np.unique(drawn)) == 24 and np.array_equal(loaded(np.array(6)), drawn)


def test_lists_and_none_are_inputs_and_results():
    module = compiled("""g (optional(seq(float[n])) given) => (bool has, optional(seq(float[n])) same) {
        has = OptionalHasElement(given)
        same = Identity(given)
    }""")
    has, same = module([X, X[:1]])
    assert has and [each.tolist() for each in same] == [X.tolist(), [4]]
    assert module(None) == (False, None) and module.output_names == ("has", "same")
