"""No index or count is cut to 32 bits. The same checks run on small arrays unless STRESS=1."""

import numpy as np
import pytest

import topi
from schedules import te
from tests.stress.mutating import IS_LONG

ROWS, COLUMNS = (2**16 + 3, 2**15 + 1) if IS_LONG else (67, 33)
COUNT = ROWS * COLUMNS
MARKS = {5: 1, COUNT // 2: 2, COUNT - COLUMNS - 1: 3, COUNT - 2: 9}


@pytest.fixture(scope="module")
def x():
    """Its untouched pages take no memory."""
    flat = np.zeros(COUNT, "int8")
    flat[list(MARKS)] = list(MARKS.values())
    return flat.reshape(ROWS, COLUMNS)


def holds_only(array, marks):
    return np.count_nonzero(array) == len(marks) and all(array.flat[at] == marks[at] for at in marks)


def test_elementwise(x):
    assert holds_only(topi.negative(x.ravel()), {at: -value for at, value in MARKS.items()})
    assert holds_only(
        topi.multiply(x[::-1, ::-1], x[-1:, -2:-1]), {COUNT - 1 - k: 9 * v for k, v in MARKS.items()}
    )


def test_reductions(x):
    assert topi.sum(x) == 15 and topi.max(x.ravel()) == 9
    assert holds_only(topi.max(x, axis=1), {at // COLUMNS: value for at, value in MARKS.items()})
    assert topi.sum(x, axis=0)[-2:].tolist() == [9, 3]
    assert topi.sum(np.broadcast_to(np.int8(1), (COUNT,))) == COUNT


def test_argmax(x):
    assert topi.argmax(x) == topi.argmax(x.ravel(), axis=0) == COUNT - 2
    assert topi.argmax(x, axis=0)[-2] == ROWS - 1


def test_take(x):
    assert topi.take(x.ravel(), np.array([*MARKS, -2])).tolist() == [*MARKS.values(), 9]
    np.testing.assert_array_equal(topi.take(x, np.array([ROWS - 1, 0], "int32"), axis=0), x[[-1, 0]])


def test_a_transposition(x):
    transposed = topi.operator(lambda x: te.compute(x.shape[::-1], lambda i, j: x[j, i]))(x)
    moved = {at % COLUMNS * ROWS + at // COLUMNS: value for at, value in MARKS.items()}
    assert holds_only(transposed, moved)


def test_a_module_that_was_compiled_for_any_size_and_saved(x, tmp_path):
    def model(x):
        doubled = x + x
        return doubled, topi.argmax(doubled), doubled[-1] + x[-2]

    graph = topi.capture(model, te.placeholder((te.var("n"), COLUMNS), "int8"))
    topi.compile(graph, "cpu").save(tmp_path / "model.topi")
    doubled, place, last = topi.load(tmp_path / "model.topi")(x)
    assert holds_only(doubled, {at: 2 * value for at, value in MARKS.items()})
    assert place == COUNT - 2 and last[-2:].tolist() == [18, 3]
