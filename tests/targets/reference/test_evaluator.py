import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import genericfunc
from schedules import BoundsError, te
from targets.reference import chunks
from targets.reference.evaluator import evaluate

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[7, None], ids=["many chunks", "one chunk"])
def any_chunks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(chunks, "_MOST_POINTS", request.param)


def run(define, *arrays):
    inputs = [te.placeholder(a.shape, a.dtype, name) for a, name in zip(arrays, "xyzw", strict=False)]
    outputs = define(*inputs)
    several = isinstance(outputs, tuple | list)
    results = evaluate(outputs if several else [outputs], dict(zip(inputs, arrays, strict=True)), {})
    return results if several else results[0]


def each(function, *arrays):
    return run(lambda *xs: te.compute(xs[0].shape, lambda *i: function(*(x[i] for x in xs))), *arrays)


def reduced(reducer, array, **options):
    k = te.reduce_axis((0, len(array)))
    return run(lambda x: te.compute((), lambda: reducer(x[k], k, **options)), array)


def same(found, expected):
    assert_array_equal(found, expected, strict=True)


def integers(*shape, dtype="int32", below=9):
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


def matmul(x, y):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute((x.shape[0], y.shape[1]), lambda i, j: te.sum(x[i, k] * y[k, j], k))


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


argmax = te.comm_reducer(
    lambda a, b: tuple(te.if_then_else(a[1] >= b[1], left, right) for left, right in zip(a, b, strict=True)),
    lambda index, value: (-1, te.min_value(value)),
)


@pytest.mark.usefixtures("any_chunks")
class TestWhateverTheChunks:
    def test_inputs_may_have_any_strides_and_byte_order(self):
        x, y = integers(6, 10)[::-1, ::2], np.asfortranarray(integers(6, 5)).astype(">i4")
        same(each(lambda a, b: a * b + 1, x, y), x * y + 1)

    @pytest.mark.parametrize(("n", "k", "m"), [(5, 11, 3), (2, 0, 3), (0, 4, 3), (1, 1, 1)])
    def test_matmul(self, n, k, m):
        x, y = integers(n, k, dtype="float32"), integers(k, m, dtype="float32")
        same(run(matmul, x, y), x @ y)

    def test_a_padded_convolution_reads_only_the_chosen_side(self):
        def convolve(x, w):
            r, s = te.reduce_axis((-1, 2)), te.reduce_axis((-1, 2))

            def padded(i, j):
                return te.if_then_else(te.all(i >= 0, i < 4, j >= 0, j < 5), x[i, j], 0)

            return te.compute(x.shape, lambda i, j: te.sum(padded(i + r, j + s) * w[r + 1, s + 1], [r, s]))

        x, w = integers(4, 5), integers(3, 3)
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 3))
        same(run(convolve, x, w), np.einsum("ijrs,rs", windows, w))

    @pytest.mark.parametrize("length", [0, 4])
    def test_concatenation(self, length):
        def join(x, y):
            return te.compute((length + 9,), lambda i: te.if_then_else(i < length, x[i], y[i - length]))

        x, y = integers(length), integers(9)
        same(run(join, x, y), np.concatenate([x, y]))

    def test_where_masks_reads_and_init_starts_the_reduction(self):
        def window(x):
            k = te.reduce_axis((0, 4))
            return te.compute((12,), lambda i: te.max(x[i + k], k, where=i + k < 9, init=x[i % 9] - 1))

        x = integers(9)
        assert run(window, x).tolist() == [max([x[i % 9] - 1, *x[i : i + 4]]) for i in range(12)]

    def test_a_tuple_reducer_meets_points_in_row_major_order(self):
        def first_greatest(x):
            r, s = te.reduce_axis((0, 5)), te.reduce_axis((0, 7))
            return te.compute((3,), lambda i: argmax((r * 7 + s, x[i, r, s]), [r, s], where=s != 2))

        x = integers(3, 5, 7, below=4)
        masked = np.where(np.arange(7) != 2, x, -1).reshape(3, -1)
        index, value = run(first_greatest, x)
        same(index, masked.argmax(1))
        same(value, masked.max(1))

    def test_ranges_may_depend_on_other_axes(self):
        def triangle(x):
            def element(i):
                r = te.reduce_axis((1, i))
                s = te.reduce_axis((r, 2 * r - 1))
                return te.sum(x[r, s], [r, s])

            return te.compute((7,), element)

        x = integers(6, 9)
        expected = [sum(x[r, r : 2 * r - 1].sum() for r in range(1, i)) for i in range(7)]
        assert run(triangle, x).tolist() == expected

    def test_ranges_may_come_from_data(self):
        def sparse(starts, columns, vector):
            def row(i):
                k = te.reduce_axis((starts[i], starts[i + 1]))
                return te.sum(vector[columns[k]], k)

            return te.compute((4,), row)

        starts, columns, vector = np.array([0, 0, 17, 18, 20]), integers(20), integers(9)
        expected = [vector[columns[starts[i] : starts[i + 1]]].sum() for i in range(4)]
        assert run(sparse, starts, columns, vector).tolist() == expected
        with pytest.raises(BoundsError, match="outside 'y'"):
            run(sparse, np.array([0, 0, 2**60, 18, 20]), columns, vector)

    def test_a_scan_may_have_several_stages_and_a_reduction_in_its_step(self):
        def recur(x, w):
            state, k = te.placeholder(x.shape, x.dtype), te.reduce_axis((0, 9))
            mixed = te.compute(x.shape, lambda t, i: te.sum(state[t - 1, k] * w[k, i], k))
            update = te.compute(x.shape, lambda t, i: (mixed[t, i] + x[t, i]) % 11)
            return te.scan(te.compute((1, 9), lambda t, i: x[0, i]), update, state)

        x, w = integers(5, 9), integers(9, 9)
        expected = x.copy()
        for t in range(1, 5):
            expected[t] = (expected[t - 1] @ w + x[t]) % 11
        same(run(recur, x, w), expected)

    @pytest.mark.parametrize("length", [0, 1, 6])
    def test_a_scan_runs_along_any_axis(self, length):
        def cumulative(x):
            state = te.placeholder(x.shape, x.dtype)
            update = te.compute(x.shape, lambda i, t: state[i, t - 1] + x[i, t])
            return te.scan(te.compute((9, min(length, 1)), lambda i, t: x[i, t]), update, state, axis=1)

        x = integers(9, length)
        same(run(cumulative, x), x.cumsum(1, dtype="int32"))

    @pytest.mark.parametrize("dtype", ["int32", "float16"])
    @pytest.mark.parametrize(
        ("combine", "join"),
        [
            (None, lambda a, b: b),
            (te.sum, np.add),
            (te.max, np.maximum),
            (te.comm_reducer(lambda a, b: (2 * a + b) % 7, lambda dtype: 0), lambda a, b: (2 * a + b) % 7),
        ],
    )
    def test_scatter_takes_collisions_in_row_major_order(self, combine, join, dtype):
        base, values = integers(3, 4, dtype=dtype), integers(5, 3, 2, dtype=dtype)
        places = integers(5, 3, 2, below=4)[::-1]
        expected = base.copy()
        for i, j, k in np.ndindex(places.shape):
            expected[j, places[i, j, k]] = join(expected[j, places[i, j, k]], values[i, j, k])

        def scatter(x, y, z):
            return te.scatter(x, y.shape, lambda i, j, k: ((j, y[i, j, k]), z[i, j, k]), combine)

        same(run(scatter, base, places, values), expected)

    @pytest.mark.parametrize("index", [-1, 9, 2**40])
    def test_an_index_from_data_is_checked(self, index):
        x, y = integers(9), np.array([0] * 10 + [index])
        with pytest.raises(BoundsError, match=rf"'take' .* outside 'x' of shape \(9,\).*\[{index}\]"):
            run(lambda x, y: te.compute(y.shape, lambda i: x[y[i]], "take"), x, y)
        with pytest.raises(BoundsError, match=rf"outside 'put' .*\[{index}\]"):
            run(lambda x, y: te.scatter(x, y.shape, lambda i: (y[i], 1), name="put"), x, y)


@pytest.mark.parametrize(
    "element",
    [
        lambda x, i: x[i - 1],
        lambda x, i: x[i + 1],
        lambda x, i: x[4],
        lambda x, i: te.if_then_else(i > 0, x[i + 1], 0),
        lambda x, i: te.if_then_else(x[i + 1] > 0, 1, 0),
        lambda x, i: te.if_then_else(i < 3, x[i + 1], 0) + x[i + 1],
        lambda x, i: x[x[i + 1] * 0],
    ],
)
def test_a_read_outside_its_tensor_names_the_stage_and_the_tensor(element):
    with pytest.raises(BoundsError, match=r"'shifted' .* outside 'x'"):
        run(lambda x: te.compute((4,), lambda i: element(x, i), "shifted"), integers(4))


def test_a_scatter_without_collisions_is_checked_too():
    with pytest.raises(BoundsError):
        run(lambda x: te.scatter(x, (5,), lambda i: (i, 1)), integers(4))


def test_tensors_may_have_no_axes_or_the_most():
    same(each(lambda a: a + 1, np.array(2, "int8")), np.array(3, "int8"))
    same(run(lambda x: te.scatter(x, (3,), lambda i: ((), i), te.sum), np.array(2)), np.array(5))
    x, k = integers(2, *[1] * 30, 3), te.reduce_axis((0, 2))
    same(run(lambda x: te.compute(x.shape, lambda *i: te.sum(x[i], k, where=k > 0)), x), x)


def test_sizes_and_scalars_are_weak():
    n, scale = te.var("n"), te.Var("scale", "real")
    x = te.placeholder((n,))
    y = te.compute((n - 1,), lambda i: x[i + 1] * scale / n)
    data = integers(5, dtype="float32")
    same(evaluate([y], {x: data}, {n: 5, scale: 0.1})[0], data[1:] * 0.1 / 5)


def test_what_is_missing_or_mismatched_is_named():
    n = te.var("n")
    x = te.placeholder((n,), name="x")
    y = te.compute((n - 1,), lambda i: x[i], "y")
    for arrays, scalars, message in [
        ({}, {n: 2}, "placeholder 'x'"),
        ({x: np.ones(2, "float32")}, {}, "value for 'n'"),
        ({x: np.ones(3, "float32")}, {n: 2}, r"shape \(2,\), not"),
        ({x: np.ones(2)}, {n: 2}, "must be float32"),
        ({x: np.ones(0, "float32")}, {n: 0}, "'y' cannot have the shape"),
    ]:
        with pytest.raises(genericfunc.Error, match=message):
            evaluate([y], arrays, scalars)


def test_results_share_no_memory():
    data = integers(3)
    x = te.placeholder((3,), "int32")
    y = te.compute((3,), lambda i: x[i])
    copy, first, second = evaluate([x, y, y], {x: data}, {})
    assert not np.shares_memory(copy, data)
    assert not np.shares_memory(first, second)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_rounded_only_at_casts_and_stores(dtype):
    big, one = np.array([4096], dtype), np.ones(1, dtype)
    same(each(lambda a, b: a + b - a, big, one), one)
    same(each(lambda a, b: (a.astype("float32") + b).astype(dtype) - a, big, one), one - one)
    same(each(te.nextafter, one, big), np.nextafter(one, big))
    same(each(lambda a, b: te.reinterpret("uint16", a + b), big, one), big.view("uint16"))
    same(reduced(te.sum, np.ones(4096, dtype)), big.reshape(()))


def test_long_sums_of_floats_keep_their_digits():
    same(reduced(te.sum, np.full(10**6, 0.1, "float32")), np.array(100000, "float32"))
    assert_allclose(reduced(te.sum, np.full(10**6, 0.1)), 100000, rtol=1e-15)


def test_extremes_propagate_nan():
    for reducer in (te.min, te.max):
        assert np.isnan(reduced(reducer, np.array([1, np.nan, 3])))


def test_integers_wrap_and_never_trap():
    x, y = np.array([-128, -7, 7, 100], "int8"), np.array([-1, 2, 0, 100], "int8")
    assert each(lambda a, b: a // b, x, y).tolist() == [-128, -4, 0, 1]
    assert each(te.truncdiv, x, y).tolist() == [-128, -3, 0, 1]
    assert each(lambda a, b: a % b, x, y).tolist() == [0, 1, 0, 0]
    assert each(lambda a, b: a >> b, x, y).tolist() == [-1, -2, 7, 0]
    assert each(lambda a, b: a**b, x, y).tolist() == [0, 49, 1, 0]
    same(reduced(te.sum, np.full(3, 100, "int8")), np.array(300))


def test_no_warning_escapes():
    found = each(lambda a: (te.log(a) + 1 / a).astype("float16"), np.array([0, -1, 1e-30]))
    same(found, np.array([np.nan, np.nan, np.inf], "float16"))


def test_an_extern_gets_read_only_contiguous_inputs():
    def library(ins, outs):
        assert all(array.flags.c_contiguous and not array.flags.writeable for array in ins)
        outs[0][...], outs[1][...] = np.sort(ins[0]), ins[1] + 1

    x, y = integers(8)[::2], np.array(3, "int32")
    ordered, more = run(lambda x, y: te.extern([(4,), ()], [x, y], library), x, y)
    same(ordered, np.sort(x))
    same(more, np.array(4, "int32"))
    assert y.flags.writeable


def test_depth_needs_no_recursion():
    def deep(x):
        def element(i):
            value = x[i]
            for _ in range(1500):
                value = te.if_then_else(value >= 0, value + 1, value)
            return value

        tensor = te.compute((2,), element)
        for _ in range(1500):
            tensor = te.compute((2,), lambda i, last=tensor: last[i] + 1)
        return tensor

    assert run(deep, np.array([0, -5])).tolist() == [3000, 1495]


def test_memory_is_bounded_in_a_long_reduction():
    k = te.reduce_axis((0, 10**7))
    total = te.compute((), lambda: te.sum(k, k))
    assert peak_bytes(lambda: same(evaluate([total], {}, {})[0], np.array(49999995000000))) < 16e6


def test_dead_stages_are_freed():
    tensor = te.compute((1 << 17,), lambda i: i)
    for _ in range(40):
        tensor = te.compute(tensor.shape, lambda i, last=tensor: last[i] + 1)
    assert peak_bytes(lambda: evaluate([tensor], {}, {})) < 16e6
