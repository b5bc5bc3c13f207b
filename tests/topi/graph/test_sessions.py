"""State that a module carries from call to call."""

import copy

import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, UnknownNameError
from schedules import te

TABLE = np.random.default_rng(0).standard_normal((10, 2, 4), "float32")
CARRY = {"present": "past"}


def decoder(ids, past):
    new = topi.moveaxis(topi.take(TABLE, ids, axis=0), 0, 1)
    present = topi.concat([past, topi.tanh(new)], axis=1)
    return {"scores": topi.sum(topi.softmax(new @ present.mT) @ present, axis=(0, 2)), "present": present}


def compiled(target=None):
    types = te.placeholder((te.var("new"),), "int64"), te.placeholder((2, te.var("old"), 4))
    return topi.compile(topi.capture(decoder, *types), target)


def in_places(at, value, first, second, count):
    first, second = topi.scatter(first, at, value), topi.asarray(second, copy=True)
    second[at] += value
    return {"total": topi.sum(first) + topi.sum(second), "a": first, "b": second, "c": count + 1}


@pytest.fixture(scope="module")
def module():
    return compiled("cpu")


def test_a_session_gives_what_plain_calls_do(target):
    module, past = compiled(), np.zeros((2, 0, 4), "float32")
    session = module.start(CARRY)
    for length in (3, 1, 70, 1):
        expected, past = module(ids := np.arange(length) % 10, past)
        np.testing.assert_allclose(session(ids), expected, rtol=1e-5, atol=1e-5)
    state = session.state["past"]
    assert np.allclose(state, past) and state.device.is_host == (target.kind.name in ("cpu", "reference"))


def test_a_cache_grows_where_it_is(module, monkeypatch):
    session = module.start(CARRY)
    session(np.arange(10))
    monkeypatch.setattr("targets.runtime.transfers.copy", None)
    for _ in range(20):
        session(np.array([1]))
    monkeypatch.undo()
    assert session.state["past"].shape == (2, 30, 4)


def test_conversations_share_a_module_and_can_fork(module, tmp_path):
    module.save(tmp_path / "decoder.topi")
    first, other = module.start(CARRY), module.start(CARRY)
    first(np.array([1, 2]))
    other(np.array([7]))
    fork = topi.load(tmp_path / "decoder.topi").start(CARRY, **first.state)
    assert np.array_equal(first(ids=np.array([3])), fork(np.array([3])))
    assert [each.state["past"].shape[1] for each in (first, other, fork)] == [3, 1, 3]


def test_a_first_value_is_copied_and_an_error_changes_nothing(module):
    past = np.ones((2, 3, 4), "float32")
    session, expected = module.start(CARRY, past=past), module(np.array([1]), past)[0]
    past[...] = 0
    for bad, error in (
        (np.array([1, 99]), IndexError),
        (np.ones(1), ArgumentError),
        (np.ones((1, 1), int), ValueError),
    ):
        with pytest.raises(error):
            session(bad)
    assert np.allclose(session(np.array([1])), expected) and session.state["past"].shape == (2, 4, 4)


def test_a_write_past_the_end_leaves_every_array_as_it_was(target):
    graph = topi.capture(in_places, np.zeros(2, int), np.zeros(2), np.zeros(9), np.zeros(5), np.array(0))
    module = topi.compile(graph)
    assert {carry.output for carry in module._body.program.carries} == (
        {"a", "b"} if target.kind.name != "reference" else set()
    )
    session = module.start({"a": "first", "b": "second", "c": "count"})
    assert session(np.array([0, 1]), np.ones(2)) == 4
    before = session.state
    for at in ([2, 7], [2, 9]):
        with pytest.raises(IndexError):
            session(np.array(at), np.ones(2))
        assert all(np.array_equal(array, before[name]) for name, array in session.state.items())
    assert session(np.array([1, 4]), np.ones(2)) == 7 and int(session.state["count"]) == 2


def test_a_size_that_breaks_a_guard_is_served_by_a_variant():
    def step(x, past):
        present = topi.concat([past, x])
        return {"y": topi.max(past) if past.shape[0] else x[0] * 0, "present": present}

    session = topi.compile(topi.capture(step, te.placeholder((1,)), te.placeholder((te.var("n"),)))).start(
        CARRY
    )
    assert [float(session(np.float32([x]))) for x in (5, 3, 8, 1)] == [0, 5, 5, 8]


@pytest.mark.parametrize(
    ("carry", "first", "error", "message"),
    [
        ({"presents": "past"}, {}, UnknownNameError, "'present'"),
        ({"present": "ids"}, {}, topi.ShapeError, "cannot be carried"),
        (["present"], {}, ArgumentError, "a dict"),
        (CARRY, {"keys": TABLE}, UnknownNameError, "no carried input"),
        (CARRY, {"past": TABLE}, topi.ShapeError, r"must be float32\[2, old, 4\]"),
        (CARRY, {"past": np.zeros((2, 1, 4))}, ArgumentError, "must be float32"),
    ],
)
def test_a_mistake_or_another_modules_state_is_refused_at_the_start(module, carry, first, error, message):
    with pytest.raises(error, match=message):
        module.start(carry, **first)


def test_a_carried_input_is_not_passed(module):
    with pytest.raises(ArgumentError, match="is carried"):
        module.start(CARRY)(np.array([1]), past=np.zeros((2, 0, 4), "float32"))


def replaced_state(x, state):
    return {"y": topi.sum(state), "new": topi.tanh(state + x)}


def written_state(x, state):
    state[topi.argmax(x)] += x[0]
    return {"y": topi.sum(state), "new": state}


def state_written_in_places(x, state):
    return {"y": topi.sum(state), "new": topi.scatter(state, topi.argmax(x, keepdims=True), x[:1])}


@pytest.mark.parametrize("step", [replaced_state, written_state, state_written_in_places])
@pytest.mark.parametrize("length", [5, 20_000])
@pytest.mark.long
def test_many_calls_with_a_state_of_one_size_give_what_plain_calls_do(target, step, length):
    state, inputs = np.zeros(length, "float32"), np.random.default_rng(0).random((6, 2 * length), "float32")
    module = topi.compile(topi.capture(step, state.copy(), state))
    session = module.start({"new": "state"})
    for at, row in enumerate(inputs):
        expected, state = module(x := row[::2] if at == 3 else row[:length], state)
        assert session(x) == expected
        if at == 2:
            with pytest.raises(topi.ShapeError):
                session(row)
    assert np.array_equal(session.state["state"], state)


def test_a_write_at_a_position_that_the_function_then_advances():
    def step(x, position, rows):
        (rows := rows.copy())[position] = x
        position += 1
        return {"new": rows, "next": position}

    module = topi.compile(topi.capture(step, np.zeros(()), np.array(0), np.zeros(4)))
    session = module.start({"new": "rows", "next": "position"})
    for x in (1.0, 2.0, 3.0):
        session(np.array(x))
    assert np.array_equal(session.state["rows"], [1, 2, 3, 0])


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_session_goes_on_by_itself(module, fork):
    (first := module.start(CARRY))(np.array([1, 2]))
    (second := fork(first))(np.array([3]))
    first(np.array([4, 5]))
    assert [each.state["past"].shape[1] for each in (first, second)] == [4, 3]
    assert np.array_equal(second.state["past"][:, 2], topi.tanh(TABLE[3]))
