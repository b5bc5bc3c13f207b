"""The generic schedules are written once, and all that differs between targets is in one hook."""

import pytest

from genericfunc import GenericFunc, Target, trace
from schedules import lower, schedule_auto, schedule_extern, schedule_injective, te

HOOK = GenericFunc.get("schedule_injective_from_existing")


def definition(*, with_extern):
    x = te.placeholder((64,), name="x")
    middle = te.compute((64,), lambda i: x[i] + 1, name="before")
    if with_extern:
        middle = te.extern((64,), [middle], lambda ins, outs: None, name="call")
    first = te.compute((64,), lambda i: middle[i] * 2, name="first")
    return x, [first, te.compute((64,), lambda i: middle[i] * 3, name="second")]


@pytest.fixture
def seen():
    names = []

    def by_sevens(s, out):
        names.append(out.name)
        s[out].split(s[out].op.axis[0], 7)
        return s

    HOOK.register("sevens", by_sevens)
    with Target("cpu -keys=sevens,cpu"):
        yield names
    HOOK.unregister("sevens")


@pytest.mark.parametrize(
    ("schedule", "with_extern", "stored"),
    [
        (schedule_injective, False, ["first", "second"]),
        (schedule_auto, False, ["first", "second"]),
        (schedule_extern, True, ["before", "first", "second"]),
        (schedule_auto, True, ["before", "first", "second"]),
    ],
)
def test_an_override_for_a_new_key_arranges_every_stored_stage(seen, schedule, with_extern, stored):
    x, outputs = definition(with_extern=with_extern)
    text = str(lower(schedule(outputs), [x, *outputs]))
    assert seen == stored
    assert text.count("in range(9)") == len(stored)
    assert "vectorized" not in text


def test_an_extern_that_is_an_output_is_not_handed_to_the_hook(seen):
    schedule_extern(te.extern((4,), [te.placeholder((4,))], lambda ins, outs: None))
    assert seen == []


@pytest.mark.parametrize("schedule", [schedule_injective, schedule_extern])
@pytest.mark.parametrize(
    ("kind", "key", "loop"), [("cpu", "cpu", "vectorized"), ("cuda", "gpu", "threadIdx.x")]
)
def test_both_schedules_reach_the_targets_own_override(schedule, kind, key, loop):
    x, outputs = definition(with_extern=True)
    with Target(kind), trace() as calls:
        s = schedule(outputs)
    assert [call.key for call in calls if call.name == "schedule_injective_from_existing"] == [key] * 3
    assert str(lower(s, [x, *outputs])).count(loop) == 3


def test_only_the_hook_has_overrides():
    for kind in ("cpu", "cuda", "opencl", "reference"):
        Target(kind)
    assert set(HOOK.dispatch_dict) == {"cpu", "gpu"}
    assert not schedule_injective.dispatch_dict
    assert not schedule_extern.dispatch_dict


def test_a_leading_one_still_gets_threads():
    x = te.placeholder((1, 4096, 1024))
    y = te.compute(x.shape, lambda b, i, j: x[b, i, j] + x[b, 0, j])
    with Target("cpu"):
        assert "parallel(4096)" in str(lower(schedule_injective(y), [x, y]))
