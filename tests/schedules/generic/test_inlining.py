"""A stage is inlined where recomputing it costs less than storing it."""

import pytest

from schedules import lower, schedule_extern, schedule_injective, te

N = 512


def stored(s):
    return [stage.op.name for stage in s.stages if not stage.is_inlined]


def each(tensor, function, name):
    return te.compute(tensor.shape, lambda *at: function(tensor(*at)), name)


def costly(value):
    return te.tanh(te.exp(value))


def blur(x, name):
    def element(i, j):
        return sum(x[(i + p) % N, (j + q) % N] for p in (-1, 0, 1) for q in (-1, 0, 1))

    return te.compute((N, N), element, name)


@pytest.fixture
def x():
    return te.placeholder((N, N), name="x")


def test_a_costly_stage_that_is_read_once_is_inlined(x):
    a = each(x, costly, "a")
    assert stored(schedule_injective(te.compute((N, N), lambda i, j: a[j, i], "y"))) == ["y"]


def test_reads_of_one_element_by_several_ways_count_once(x):
    a = each(x, costly, "a")
    b, c = each(a, te.abs, "b"), each(a, te.floor, "c")
    assert stored(schedule_injective(te.compute((N, N), lambda i, j: b[i, j] + c[i, j], "y"))) == ["y"]


def test_reads_of_one_element_through_a_transposition_and_back_count_once(x):
    a = each(x, costly, "a")
    b = te.compute((N, N), lambda i, j: a[j, i] + 1, "b")
    assert stored(schedule_injective(te.compute((N, N), lambda i, j: b[j, i] * a[i, j], "y"))) == ["y"]


def test_under_a_stencil_a_cheap_stage_is_inlined_and_a_costly_one_stored(x):
    assert stored(schedule_injective(blur(each(x, lambda value: value * 2, "a"), "y"))) == ["y"]
    assert stored(schedule_injective(blur(each(x, costly, "a"), "y"))) == ["a", "y"]


@pytest.mark.parametrize("n", [N, te.var("n")], ids=["fixed", "symbolic"])
def test_a_costly_stage_is_not_repeated_by_a_broadcast_or_a_reduction(n):
    row, k = each(te.placeholder((n,)), costly, "row"), te.reduce_axis((0, n))
    assert stored(schedule_injective(te.compute((n, n), lambda i, j: row[j] + i, "y"))) == ["row", "y"]
    sums = te.compute((n,), lambda i: te.sum(row[k] * i, axis=k), "y")
    assert stored(schedule_injective(sums)) == ["row", "y"]


def test_a_view_is_inlined_however_often_it_is_read(x):
    flipped = te.compute((N, N), lambda i, j: x[j, i], "flipped")
    assert stored(schedule_injective(te.compute((N, N, N), lambda b, i, j: flipped[i, j] + b, "y"))) == ["y"]


@pytest.mark.parametrize("length", [1, N])
def test_a_reduction_is_never_inlined_but_what_it_reads_is(x, length):
    squares, k = each(x, lambda value: value * value, "squares"), te.reduce_axis((0, length))
    sums = te.compute((N,), lambda i: te.sum(squares[i, k], axis=k), "sums")
    assert stored(schedule_injective(each(sums, te.sqrt, "y"))) == ["sums", "y"]


def test_outputs_and_the_inputs_of_an_extern_are_stored(x):
    a, b = each(x, te.abs, "a"), each(x, te.floor, "b")
    call = te.extern(x.shape, [a], lambda ins, outs: None, name="call")
    y = te.compute(x.shape, lambda i, j: call[i, j] + b[i, j], "y")
    assert stored(schedule_extern([y, b])) == ["a", "call", "b", "y"]


def test_a_chain_of_stencils_does_not_grow_without_bound(x):
    y = x
    for step in range(6):
        y = blur(y, f"step{step}")
    assert len(stored(schedule_injective(y))) == 6


def test_a_long_elementwise_chain_is_cut_into_a_few_kernels(x):
    y = x
    for step in range(150):
        y = each(y, costly, f"step{step}")
    assert 1 < len(lower(schedule_injective(y), [x, y]).kernels) < 10
