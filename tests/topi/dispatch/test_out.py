import numpy as np
import pytest

import genericfunc
import topi
from schedules import te
from tests.conftest import GPUS


@pytest.fixture
def both():
    @topi.operator
    def both(a, b):
        return te.compute(a.shape, lambda *at: a[at] + b[at]), te.compute(a.shape, lambda *at: a[at] - b[at])

    return both


def square():
    return np.arange(37 * 37, dtype=np.float32).reshape(37, 37)


OVERLAPS = {
    "in place": lambda x: (x, x, x),
    "transposed": lambda x: (x, x.T, x),
    "shifted": lambda x: (x[:-1], x[:-1], x[1:]),
    "reversed": lambda x: (x, x[::-1], x),
    "broadcast": lambda x: (x, np.broadcast_to(x[0], x.shape), x),
    "strided": lambda x: (x[:, :18], x[:, 1:19], x[:, 1::2]),
    "column-major": lambda x: (x.T, x.T, x.T),
}


@pytest.mark.parametrize("pick", OVERLAPS.values(), ids=OVERLAPS)
def test_out_may_overlap_the_inputs(target, add, pick):
    ours, numpys = square(), square()
    for _ in range(2):
        *inputs, out = pick(ours)
        assert add(*inputs, out=out) is out
        np.add(*pick(numpys))
        assert np.array_equal(ours, numpys)


@pytest.mark.parametrize(
    "kind",
    ["cpu", *GPUS],
)
def test_out_may_overlap_on_a_device_too(add, kind):
    array, expected = topi.asarray(square(), kind), square()
    (
        add(array, array.T, out=array),
        add(array, array, out=array),
        add(array[1:], array[1:], out=array[:-1][::-1]),
    )
    expected = 2 * (expected + expected.T)
    expected[:-1][::-1] = 2 * expected[1:]
    assert np.array_equal(array.numpy(), expected)


def test_a_call_that_was_learnt_without_overlap_notices_it_later():
    flipped, x = topi.operator(lambda a: te.compute(a.shape, lambda i, j: a[j, i])), square()
    flipped(x, out=np.empty_like(x))
    assert np.array_equal(flipped(x, out=x), square().T)


def test_a_schedule_that_accumulates_in_the_output_is_not_run_in_place():
    @topi.operator
    def spread(x, w):
        k = te.reduce_axis((0, w.shape[0]))
        return te.compute(x.shape, lambda i: te.sum(x[i] * w[k], axis=k))

    @spread.register_schedule("cpu")
    def reduction_outermost(outs):
        s = te.create_schedule(outs)
        s[outs[0]].reorder(*outs[0].op.reduce_axis, *outs[0].op.axis)
        return s

    x = np.arange(5.0)
    assert np.array_equal(spread(x, np.ones(3), out=x), 3 * np.arange(5.0))


def test_several_outputs_may_be_each_others_inputs(target, both, x):
    a, b = x.copy(), 3 * x
    first, second = both(a, b, out=(b, a))
    assert first is b and second is a and np.array_equal(b, 4 * x) and np.array_equal(a, -2 * x)


def test_out_comes_back_as_the_operator_gives_its_results(double, both, x):
    a, b = np.empty_like(x), np.empty_like(x)
    for _ in range(2):
        assert double(x, out=(a,)) is a and type(both(x, x, out=[a, b])) is tuple


def test_a_byte_swapped_out_is_written(double, x):
    assert np.array_equal(double(x, out=np.zeros(x.shape, ">f4")), 2 * x)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (lambda: [np.zeros((4, 3), "f")], ValueError, r"shape \(3, 4\), and out= has \(4, 3\)"),
        (lambda: [np.zeros((3, 4), "d")], TypeError, "gives float32, and out= is float64"),
        (lambda: [read_only(np.zeros((3, 4), "f"))], ValueError, "read-only"),
        (
            lambda: [np.lib.stride_tricks.as_strided(np.zeros(4, "f"), (3, 4), (0, 4))],
            ValueError,
            "broadcast",
        ),
        (lambda: [np.float32(0)], TypeError, "out= is an array"),
        (list, TypeError, "2 outputs, and out= has 1"),
    ],
)
def test_a_wrong_out_is_refused_before_anything_is_written(both, x, second, error, message):
    both(x, x, out=(np.empty_like(x), np.empty_like(x)))
    first = np.zeros_like(x)
    with pytest.raises(error, match=message) as caught:
        both(x, x, out=(first, *second()))
    assert isinstance(caught.value, genericfunc.Error) and not first.any()


def test_a_kernel_with_one_wrong_result_writes_none(both, x):
    both.register_kernel("cpu", lambda a, b: (a + b, a[0]))
    outs = np.zeros_like(x), np.zeros_like(x)
    with pytest.raises(
        genericfunc.Error, match=r"returned float32\[4\], where the operator gives float32\[3, 4\]"
    ):
        both(x, x, out=outs)
    assert not np.any(outs)


def test_a_bad_index_from_data_raises_on_every_call(target):
    gather = topi.operator(lambda table, at: te.compute(at.shape, lambda i: table[at[i]]))
    for size in (3, 4, 4):
        assert gather(np.arange(size), np.array([size - 1])).tolist() == [size - 1]
        with pytest.raises(IndexError, match="'table'"):
            gather(np.arange(size), np.array([size]))
