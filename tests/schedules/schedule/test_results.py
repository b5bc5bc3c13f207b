"""Factored reductions, tuple reducers, scans and scatters give the right numbers when they are built."""

import numpy as np
import pytest

import targets
from schedules import schedule_injective, schedule_injective_from_existing, te

DATA = np.random.default_rng(0).integers(-50, 50, (7, 37)).astype("float32")

argmax = te.comm_reducer(
    lambda a, b: tuple(
        te.if_then_else((a[1] > b[1]) | ((a[1] == b[1]) & (a[0] < b[0])), *pair)
        for pair in zip(a, b, strict=True)
    ),
    lambda index, value: (te.max_value(index), te.min_value(value)),
)


def results(s, inputs, outputs, shapes=None):
    shapes = shapes or [each.shape for each in outputs]
    arrays = [np.full(shape, 99, str(each.dtype)) for shape, each in zip(shapes, outputs, strict=True)]
    targets.build(s, [*inputs, *outputs])(*inputs.values(), *arrays)
    return [each.tolist() for each in arrays]


@pytest.mark.parametrize("part", [0, 1], ids=["outer", "inner"])
def test_rfactor_keeps_the_start_the_condition_and_the_init_and_counts_no_tail(part):
    n = te.var("n")
    x, k = te.placeholder((7, n)), te.reduce_axis((2, n))
    y = te.compute((7,), lambda i: te.sum(x[i, k], axis=k, where=x[i, k] > 0, init=1000))
    s = te.create_schedule(y)
    partial = s.rfactor(y, s[y].split(k, 8)[part], factor_axis=1)
    s[partial].vectorize(partial.op.axis[1])
    s[partial].parallel(partial.op.axis[0])
    assert results(s, {x: DATA}, [y]) == [(1000 + DATA[:, 2:].clip(0).sum(1)).tolist()]
    assert results(s, {x: DATA[:, :1]}, [y]) == [[1000] * 7]


def test_a_factored_reduction_can_be_factored_again_and_stays_wide():
    x, k = te.placeholder((4100,), "float16"), te.reduce_axis((0, 4100))
    y = te.compute((), lambda: te.sum(x[k], axis=k))
    s = te.create_schedule(y)
    partial = s.rfactor(y, s[y].split(k, 2049)[0])
    s.rfactor(partial, s[partial].split(partial.op.reduce_axis[0], 4)[1])
    s.rfactor(y, s[y].op.reduce_axis[0])
    assert results(s, {x: np.ones(4100, "float16")}, [y]) == [4100]


def test_a_factored_tuple_reducer_gives_argmax(target):
    x, k = te.placeholder(DATA.shape), te.reduce_axis((0, 37))
    place, value = te.compute((7,), lambda i: argmax((k, x[i, k]), axis=k))
    s = te.create_schedule(place)
    partial, _ = s.rfactor(place, s[place].split(k, 8)[1])
    for tensor in (partial, place):
        schedule_injective_from_existing(s, tensor)
    assert results(s, {x: DATA}, [place, value]) == [DATA.argmax(1).tolist(), DATA.max(1).tolist()]


def test_a_scan_runs_along_either_axis_and_may_read_its_neighbours(target):
    m, n = te.var("m"), te.var("n")
    x, down, along = (te.placeholder((m, n)) for _ in range(3))
    sums = te.scan(
        te.compute((m, 1), lambda i, t: x[i, 0]),
        te.compute((m, n), lambda i, t: along[i, t - 1] + x[i, t]),
        along,
        axis=1,
    )
    paths = te.scan(
        te.compute((1, n), lambda t, j: x[0, j]),
        te.compute((m, n), lambda t, j: te.maximum(down[t - 1, j], down[t - 1, (j + 1) % n]) + x[t, j]),
        down,
    )
    expected = DATA.copy()
    for t in range(1, 7):
        expected[t] += np.maximum(expected[t - 1], np.roll(expected[t - 1], -1))
    found = results(schedule_injective([sums, paths]), {x: DATA}, [sums, paths], [DATA.shape] * 2)
    assert found == [DATA.cumsum(1).tolist(), expected.tolist()]


def test_where_a_scatter_collides_the_last_wins_or_the_reducer_joins(target):
    rows = np.array([2, 0, 2, 2, 4, 0, 1], "int32")
    base, x, places = te.placeholder((5, 37)), te.placeholder((7, 37)), te.placeholder((7,), "int32")
    outputs = [
        te.scatter(base, x.shape, lambda i, j: ((places[i], j), x[i, j]), combine)
        for combine in (None, te.sum)
    ]
    last, summed = np.ones((2, 5, 37), "float32")
    inputs = {base: last.copy(), x: DATA, places: rows}
    for row, values in zip(rows, DATA, strict=True):
        last[row] = values
        summed[row] += values
    s = schedule_injective(outputs)
    assert results(s, inputs, outputs) == [last.tolist(), summed.tolist()]
    with pytest.raises(IndexError, match="scatter"):
        results(s, inputs | {places: rows + 1}, outputs)
