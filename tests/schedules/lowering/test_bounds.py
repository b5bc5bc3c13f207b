"""No read leaves its tensor: it is refused when its sizes are known, or caught in the kernel."""

import numpy as np
import pytest

import targets
from schedules import BoundsError, DefinitionError, lower, schedule_injective, te


def lowered(element, n=10):
    x = te.placeholder((n,), name="x")
    y = te.compute((n,), lambda i: element(x, i), name="y")
    return lower(te.create_schedule(y), [x, y])


def window(x, i, guard=None):
    k = te.reduce_axis((0, 3))
    return te.sum(x[i + k], axis=k, where=None if guard is None else i + k < guard)


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda x, i: x[i + 1], r"'y' uses `x\[i \+ 1\]`.*'x' of shape \(10,\): at i = 9, index 0 is 10"),
        (lambda x, i: x[i - 1], "at i = 0, index 0 is -1"),
        (lambda x, i: x[-1], "index 0 is -1"),
        (lambda x, i: x[i * (9 - i)], "at i = 2, index 0 is 14"),
        (lambda x, i: x[i * 3 % 11], "at i = 7, index 0 is 10"),
        (lambda x, i: x[te.minimum(i + 1, 10)], "index 0 is 10"),
        (lambda x, i: te.if_then_else(i > 0, x[i - 2], 0), "at i = 1, index 0 is -1"),
        (lambda x, i: te.if_then_else(i > 0, 0, x[i - 1]), "at i = 0"),
        (lambda x, i: te.if_then_else(i > 0, x[i - 1], 0) + x[i - 1], "at i = 0"),
        (lambda x, i: te.if_then_else(te.any(i < 9, i > 2), x[i + 1], 0), "at i = 9"),
        (lambda x, i: te.if_then_else(x[i] > 0, x[i + 1], 0), "at i = 9"),
        (window, "at i = 9, k = 2, index 0 is 11"),
        (lambda x, i: window(x, i, guard=11), "index 0 is 10"),
    ],
)
def test_with_fixed_sizes_a_read_outside_is_refused_with_a_point(element, message):
    with pytest.raises(BoundsError, match=message) as caught:
        lowered(element)
    assert isinstance(caught.value, IndexError)


@pytest.mark.parametrize("n", [10, te.var("n")], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(
    "element",
    [
        lambda x, i: x[x.shape[0] - 1 - i],
        lambda x, i: x[i // 2],
        lambda x, i: x[(i + 3) % x.shape[0]],
        lambda x, i: x[te.maximum(i - 1, 0)],
        lambda x, i: te.if_then_else(i > 0, x[i - 1], 0),
        lambda x, i: te.if_then_else(i == 0, 0, x[i - 1]),
        lambda x, i: te.if_then_else(te.any(i < 1, i >= x.shape[0] - 1), 0, x[i - 1] + x[i + 1]),
        lambda x, i: window(x, i, guard=x.shape[0]),
    ],
)
def test_a_guarded_or_clamped_read_needs_no_check(element, n):
    program = lowered(element, n)
    assert not program.accesses
    assert not program.faults


def test_an_index_from_data_that_is_clamped_to_a_fixed_size_needs_no_check():
    assert not lowered(lambda x, i: x[te.minimum(te.maximum(x[i].astype("int32"), 0), 9)]).faults


def test_each_index_is_held_to_its_own_axis():
    x = te.placeholder((4, 4), name="x")
    y = te.compute((3, 4), lambda i, j: x[i, j + 1])
    with pytest.raises(BoundsError, match="index 1 is 4"):
        lower(te.create_schedule(y), [x, y])


def test_a_read_of_an_inlined_tensor_is_held_to_that_tensors_shape():
    x = te.placeholder((10,), name="x")
    head = te.compute((5,), lambda i: x[i], name="head")
    y = te.compute((6,), lambda i: head[i])
    with pytest.raises(BoundsError, match="outside 'head'"):
        lower(schedule_injective(y), [x, y])


def test_an_empty_tensor_reads_nothing():
    lowered(lambda x, i: x[i + 1], n=0)


def test_symbolic_sizes_and_scalars_are_checked_for_each_call(target):
    shift, x = te.var("shift"), te.placeholder((te.var("n"),), name="x")
    y = te.compute((te.var("m"),), lambda i: x[2 * i + shift], name="y")
    kernel = targets.build(schedule_injective(y), [x, shift, y])
    data, out = np.arange(8, dtype="float32"), np.zeros(4, "float32")
    kernel(data, 1, out)
    for arguments in ((data, 2), (data, -1), (data[:7], 1), (data[:0], 0), (data, 2**63 - 1)):
        with pytest.raises(BoundsError, match="'x'"):
            kernel(*arguments, out)
    assert out.tolist() == [1, 3, 5, 7]
    kernel(data[:0], 5, out[:0])


@pytest.mark.parametrize("kind", ["cpu", "reference"])
def test_a_size_that_turns_out_negative_is_an_error(kind):
    x = te.placeholder((te.var("n"),), name="x")
    inner = te.compute((x.shape[0] - 2,), lambda i: x[i + 1], name="inner")
    k = te.reduce_axis((0, inner.shape[0]))
    y = te.compute((), lambda: te.sum(inner[k], axis=k))
    with pytest.raises(DefinitionError, match="'inner'"):
        targets.build(te.create_schedule(y), [x, y], kind)(np.zeros(1, "float32"), np.zeros((), "float32"))


def test_an_index_from_data_is_checked_in_the_kernel_only_where_it_is_used(target):
    x, places = te.placeholder((5,), name="x"), te.placeholder((37,), "int64", "places")
    y = te.compute((37,), lambda i: te.if_then_else(places[i] == -100, -1, x[places[i]]), name="y")
    kernel = targets.build(schedule_injective(y), [x, places, y])
    data, good, out = np.arange(5, dtype="float32"), np.arange(37) % 5, np.empty(37, "float32")
    good[3] = -100
    for at, bad in ((0, 5), (36, -1), (20, 2**32), (9, -(2**63))):
        with pytest.raises(BoundsError, match="outside 'x'"):
            kernel(data, np.where(np.arange(37) == at, bad, good), out)
    kernel(data, good, out)
    assert out.tolist() == good.clip(-1).tolist()


def test_a_range_from_data_is_checked_in_the_kernel(target):
    x, starts = te.placeholder((6,), name="x"), te.placeholder((4,), "int32", "starts")
    y = te.compute((3,), lambda i: te.sum(x[(k := te.reduce_axis((starts[i], starts[i + 1])))], axis=k))
    kernel = targets.build(schedule_injective(y), [x, starts, y])
    data, out = np.arange(6, dtype="float32"), np.empty(3, "float32")
    kernel(data, np.array([0, 2, 2, 6], "int32"), out)
    assert out.tolist() == [1, 0, 14]
    for bad in ([0, 2, 2, 7], [-1, 2, 2, 6]):
        with pytest.raises(BoundsError, match="outside 'x'"):
            kernel(data, np.array(bad, "int32"), out)


def test_a_bad_index_from_data_is_reported_with_the_sizes_of_the_call(target):
    rows, columns = te.var(), te.var()
    x, places = te.placeholder((rows, columns), name="x"), te.placeholder((1,), "int64", "places")
    y = te.compute((columns,), lambda j: x[places[0], j], name="y")
    kernel = targets.build(schedule_injective(y), [x, places, y])
    for height, width in ((7, 3), (2, 5)):
        with pytest.raises(BoundsError, match=rf"'x' of shape \({height}, {width}\)"):
            kernel(np.zeros((height, width), "float32"), np.array([9]), np.empty(width, "float32"))


def test_a_guarded_read_in_a_range_stays_masked_when_the_range_is_split():
    n = te.var("n")
    x, starts = te.placeholder((64,), name="x"), te.placeholder((n,), "int32", "starts")

    def row(i):
        k = te.reduce_axis((starts[i], te.if_then_else(i + 1 < n, starts[i + 1], 64)))
        return te.sum(x[k], k)

    y = te.compute((n,), row)
    s = te.create_schedule(y)
    s[y].split(y.op.reduce_axis[0], 4)
    s[y].parallel(y.op.axis[0])
    last_row = str(lower(s, [x, starts, y])).rpartition("else:")[2]
    assert "starts[i + 1]" not in last_row
    out = np.empty(2, "float32")
    targets.build(s, [x, starts, y], "cpu")(np.ones(64, "float32"), np.array([0, 10], "int32"), out)
    assert out.tolist() == [10, 54]
