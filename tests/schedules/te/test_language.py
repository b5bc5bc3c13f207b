import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from schedules import te
from targets.reference.evaluator import evaluate

DATA = np.arange(12, dtype="float32").reshape(3, 4) % 5
x, k = te.placeholder((3, 4), name="x"), te.reduce_axis((0, 4), "k")


def value_of(tensor):
    return evaluate([tensor], {x: DATA}, {})[0]


def test_axes_are_named_after_the_parameters():
    y = te.compute((3, 4, 5), lambda row, *rest: 0, tag="mine")
    assert [axis.name for axis in y.op.axis] == ["row", "i1", "i2"]
    assert (y.dtype, y.op.tag) == ("int64", "mine")


def test_the_same_expression_is_one_object():
    assert x[1][k] + 1 is x[1, k] + 1
    assert te.const(0.0) is not te.const(-0.0)


def test_shapes_are_in_normal_form():
    n = te.var()
    size, fixed = te.placeholder((n + 2 - 1, n - n + 3)).shape
    assert size is n + 1
    assert type(fixed) is int


def test_a_tuple_gives_several_tensors_of_one_operation():
    a, b = te.compute((3,), lambda i: (x[i, 0], x[i, 1] > 0))
    assert a.op is b.op
    assert (a.dtype, b.dtype, a.op.input_tensors) == ("float32", "bool", [x])


def test_a_reduction_inside_an_expression_becomes_one_tensor():
    y = te.compute((3, 4), lambda i, j: (x[i, j] - te.max(x[i, k], k)) * te.max(x[i, k], k))
    assert [tensor.shape for tensor in y.op.input_tensors] == [(3, 4), (3,)]
    assert_array_equal(value_of(y), (DATA - DATA.max(1)[:, None]) * DATA.max(1)[:, None])


def test_reductions_nest():
    r = te.reduce_axis((1, 3))
    assert value_of(te.compute((), lambda: te.min(te.sum(x[r, k], k), r))) == DATA[1:].sum(1).min()


@pytest.mark.parametrize(("reducer", "empty"), [(te.sum, 0), (te.prod, 1), (te.max, -np.inf)])
def test_a_backward_range_is_empty(reducer, empty):
    r = te.reduce_axis((3, 1))
    assert value_of(te.compute((), lambda: reducer(x[r, 0], r))) == empty


def test_a_sum_of_conditions_counts():
    assert_array_equal(value_of(te.compute((3,), lambda i: te.sum(x[i, k] > 1, k))), (DATA > 1).sum(1))


def test_options_may_be_given_by_position_or_name():
    for total in (te.sum(x[0, k], k, k > 1, 10), te.sum(expr=x[0, k], axis=[k], where=k > 1, init=10)):
        assert value_of(te.compute((), lambda total=total: total)) == 15


def test_min_and_max_also_join_values_as_in_tvm():
    assert te.max(x[0, 0], 0) is te.maximum(x[0, 0], 0)
    assert te.min(5, 4, 3, 2, 1, 6).value == 1


def test_all_and_any_of_nothing():
    assert (te.all().value, te.any().value) == (True, False)


def test_a_scan_may_have_several_states_and_look_further_back():
    a, b = te.placeholder((8,), "int64"), te.placeholder((8,), "int64")
    ones = te.compute((2,), lambda t: 1)
    next_a = te.compute((8,), lambda t: a[t - 1] + a[t - 2])
    next_b = te.compute((8,), lambda t: b[t - 1] + next_a[t])
    fibonacci, totals = te.scan([ones, ones], [next_a, next_b], [a, b])
    assert fibonacci.op.input_tensors == [ones]
    assert value_of(fibonacci).tolist() == [1, 1, 2, 3, 5, 8, 13, 21]
    assert value_of(totals).tolist() == [1, 1, 3, 6, 11, 19, 32, 53]


def test_only_axes_that_cannot_collide_are_spatial_in_a_scatter():
    y = te.scatter(x, (3, 4), lambda row, column: ((row, column // 2), 1), te.sum)
    write = y.op.parts[-1]
    assert [[axis.name for axis in axes] for axes in (write.axis, write.reduce_axis)] == [["row"], ["column"]]
    assert_array_equal(value_of(y) - DATA, [[2, 2, 0, 0]] * 3)


def test_fmod_and_nearbyint_are_those_of_c():
    y = te.compute(x.shape, lambda i, j: te.fmod(-x[i, j], 3) + te.nearbyint(x[i, j] / 2))
    assert_array_equal(value_of(y), np.fmod(-DATA, 3) + np.rint(DATA / 2))


def test_functions_go_by_the_names_that_they_are_exported_under():
    for function in (te.power, te.floordiv, te.floormod, te.truncdiv, te.truncmod):
        assert pickle.loads(pickle.dumps(function)) is function


def test_tvms_other_spellings_mean_the_same():
    n = te.size_var("n")
    assert te.indexdiv(n, 4) is n // 4 and te.indexmod(n, 4) is n % 4
    assert te.thread_axis((0, 8), "threadIdx.x", name="tx").tag == "threadIdx.x"
