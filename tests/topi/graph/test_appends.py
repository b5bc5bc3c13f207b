"""A cache grows in place however its append is spelled, and a session's steady calls are like its first."""

import numpy as np
import pytest

import genericfunc
import topi
from schedules import te
from topi.graph.runtime.session import Session

RANDOM = np.random.default_rng(0)
EMPTY = np.zeros((2, 0, 3), "float32")


def turned(x):
    return topi.permute_dims(x, (1, -1, 0))


def turned_back(x):
    return topi.permute_dims(x, (2, 0, 1))


SPELLINGS = {
    "casts": lambda past, new: topi.astype(topi.concat([topi.astype(past, "float32"), new], 1), "float32"),
    "one part": lambda past, new: topi.concat([topi.concat([topi.concat([past], 1), new], 1)], 0),
    "an empty part": lambda past, new: topi.concat([topi.concat([EMPTY, past], 1), EMPTY, new], 1),
    "in two goes": lambda past, new: topi.concat([topi.concat([past, new], 1), 2 * new], 1),
    "transposed": lambda past, new: topi.concat([past.mT, new.mT], 2).mT,
    "permuted": lambda past, new: turned_back(topi.concat([turned(past), turned(new)], 0)),
}


def decoder(append):
    def step(past, new):
        present = append(past, new)
        return topi.sum(present, 1), present

    return topi.capture(step, *(te.placeholder((2, te.var(name), 3)) for name in ("past", "new")))


def started(module):
    return module.start({module.output_names[1]: "past"})


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_append_is_carried_in_place_however_it_is_spelled(spelling):
    module = topi.compile(
        decoder(append := SPELLINGS[spelling]), "cpu" if spelling == "permuted" else "reference"
    )
    assert [(carry.input, carry.axis) for carry in module._body.program.carries] == [("past", 1)]
    session, past = started(module), EMPTY
    for count in (3, 1, 2):
        new = RANDOM.integers(-9, 9, (2, count, 3)).astype("float32")
        with genericfunc.Target("reference"):
            past = np.asarray(append(topi.asarray(past), topi.asarray(new)))
        np.testing.assert_array_equal(session(new), past.sum(1))
    np.testing.assert_array_equal(session.state["past"], past)


def test_a_cast_that_rounds_the_cache_is_kept():
    def append(past, new):
        return topi.concat([topi.astype(topi.astype(past, "float16"), "float32"), new], 1)

    module, third = topi.compile(decoder(append), "reference"), np.full((2, 1, 3), 1 / 3, "float32")
    np.testing.assert_array_equal(module(third, third)[1], np.hstack([third.astype("float16"), third]))


def test_steady_calls_grow_the_state_survive_mistakes_and_skip_the_general_path(monkeypatch):
    def step(keys, values, other, rows):
        new = topi.take(np.arange(30, dtype="float32").reshape(10, 3), rows, 0)
        grown = topi.concat([keys, new]), topi.concat([values, -new]), topi.concat([other, rows, rows])
        return topi.sum(grown[0] * grown[1]) + topi.astype(topi.sum(grown[2]), "float32"), *grown

    cache = te.placeholder((te.var("past"), 3))
    others = (te.placeholder((te.var(name),), "int64") for name in ("other", "new"))
    module = topi.compile(topi.capture(step, cache, cache, *others), "cpu")
    session = module.start(dict(zip(module.output_names[1:], module.input_names, strict=False)))
    general, calls = Session._general_call, []
    monkeypatch.setattr(Session, "_general_call", lambda *args: calls.append(1) or general(*args))
    state = [np.zeros((0, 3), "float32")] * 2 + [np.zeros(0, "int64")]
    for turn in range(100):
        rows = RANDOM.integers(0, 10, 2 * (turn % 3))[::2]
        total, *state = module(*state, rows)
        assert session(rows) == total
        if turn == 50:
            for wrong, error in ((np.array([10]), IndexError), (np.ones((1, 1), "int64"), topi.ShapeError)):
                with pytest.raises(error):
                    session(wrong)
            with pytest.raises(TypeError, match="int64"):
                session(np.ones(1))
    for name, expected in zip(module.input_names, state, strict=False):
        np.testing.assert_array_equal(session.state[name], expected)
    assert len(calls) < 10
