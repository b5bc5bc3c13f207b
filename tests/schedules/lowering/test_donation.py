"""A scatter writes into a base that is read no more, and copies one that is."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import targets
import topi
from schedules import BoundsError, lower, schedule_auto, te
from topi.graph.runtime.plan import sample_plan

X = np.arange(240, dtype="float32").reshape(40, 6)
ROWS, VALUES = np.array([[7], [0], [7]]), -X[:3]


def with_rows(base, values=VALUES, rows=ROWS):
    changed = base.copy()
    changed[rows[:, 0]] = values
    return changed


def tensors():
    x, rows = te.placeholder(X.shape, name="x"), te.placeholder(ROWS.shape, "int64", "rows")
    values, k = te.placeholder(VALUES.shape, name="values"), te.reduce_axis((0, 2))
    doubled = te.compute(X.shape, lambda i, j: te.sum(x[i, j], k), "doubled")
    return [x, rows, values], doubled


def run(inputs, outputs, target):
    """The results, and how many temporaries of the base's size there are."""
    schedule, results = schedule_auto(outputs), [np.empty(out.shape, out.dtype) for out in outputs]
    targets.build(schedule, [*inputs, *outputs], target)(X, ROWS, VALUES, *results)
    temporaries = lower(schedule, [*inputs, *outputs]).temporaries
    return results, sum(buffer.length == X.size for buffer in temporaries)


def test_a_chain_of_scatters_shares_one_array_with_its_base(target):
    (_, rows, values), doubled = inputs, _ = tensors()
    twice = topi.scatter(topi.scatter(doubled, rows, values), topi.add(rows, 1), values)
    (found,), copies = run(inputs, [twice], target)
    assert_array_equal(found, with_rows(with_rows(2 * X), rows=ROWS + 1))
    assert copies == 0


def test_a_base_that_is_read_afterwards_is_copied(target):
    (_, rows, values), doubled = inputs, _ = tensors()
    (found,), copies = run(inputs, [topi.subtract(topi.scatter(doubled, rows, values), doubled)], target)
    assert_array_equal(found, with_rows(2 * X) - 2 * X)
    assert copies == 2


def test_values_that_come_from_the_base_are_taken_before_it_changes(target):
    (_, rows, values), doubled = inputs, _ = tensors()
    sums = topi.add(topi.take_along_axis(doubled, rows, 0), values)
    (found,), copies = run(inputs, [topi.scatter(doubled, rows, sums)], target)
    assert_array_equal(found, with_rows(2 * X, 2 * X[ROWS[:, 0]] + VALUES))
    assert copies == 0


def test_a_scatter_that_reads_its_base_as_it_goes_sees_the_old_elements(target):
    inputs, doubled = tensors()
    shifted = te.scatter(doubled, (39, 6), lambda i, j: ((i + 1, j), doubled[i, j]))
    (found,), _ = run(inputs, [shifted], target)
    assert_array_equal(found, 2 * X[[0, *range(39)]])


@pytest.mark.parametrize("is_output", [False, True])
def test_a_module_skips_the_copy_of_a_value_that_dies(target, is_output, tmp_path):
    def update(x, rows, values):
        y = x @ np.eye(6, dtype="float32")
        changed = topi.scatter(y, rows, values)
        return (changed if is_output else changed @ np.eye(6, dtype="float32"),)

    def launches(function):
        module = topi.compile(topi.capture(function, X, ROWS, VALUES), target)
        plan = sample_plan(module._body.program, {})
        return module, sum(len(own.steps) - len(own.executable.program.steps) for own in plan.plans.values())

    module, skipped = launches(update)
    assert_array_equal(module(X, ROWS, VALUES)[0], with_rows(X))
    assert skipped == (0 if target.kind.name == "reference" else -1)
    if target.kind.name == "cpu":
        module.save(tmp_path / "update.topi")
        assert_array_equal(topi.load(tmp_path / "update.topi")(X, ROWS, VALUES)[0], with_rows(X))


def test_a_module_leaves_its_input_and_a_value_that_lives_on_as_they_were(target):
    def update(x, rows, values):
        y = x @ np.eye(6, dtype="float32")
        return topi.scatter(x, rows, values), topi.scatter(y, rows, values), y @ np.eye(6, dtype="float32")

    given = X.copy()
    found = topi.compile(topi.capture(update, X, ROWS, VALUES), target)(given, ROWS, VALUES)
    for result, expected in zip((*found, given), (with_rows(X), with_rows(X), X, X), strict=True):
        assert_array_equal(result, expected)


def test_a_bad_index_leaves_a_base_that_is_also_the_out_as_it_was():
    given = X.copy()
    with pytest.raises(BoundsError):
        topi.scatter(given, np.array([[1], [40], [2]]), VALUES, out=given)
    assert_array_equal(given, X)


def test_a_long_sum_into_a_few_rows_of_a_large_base_keeps_its_digits(target):
    base, rows = np.ones((5000, 2), "float32"), np.full((1000, 1), 3)
    for _ in range(2):  # The second call finds the first's remainders in its scratch memory.
        found = topi.scatter(base, rows, np.full((1000, 2), 0.1, "float32"), reduce="sum")
        assert found[3].tolist() == [101, 101] and found.sum() == 10_200
