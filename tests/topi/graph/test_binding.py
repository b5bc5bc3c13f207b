"""Static dispatch. Overrides here give wrong answers on purpose, so that a result tells which one ran."""

import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import ArgumentError, Target
from schedules import te
from targets.tuning import records
from topi.dispatch.select import Candidates
from topi.graph import Earlier, compound


def filled(value):
    def implementation(x, **attributes):
        return te.compute(x.shape, lambda *at: x[at] * 0 + value)

    implementation.__name__ = implementation.__qualname__ = f"filled_{value}"
    return implementation


def compiled(function, *inputs):
    return topi.compile(topi.capture(function, *inputs), "cpu")


def test_a_module_makes_the_choices_of_eager_calls(double, normal):
    double.register("cpu", filled(1), dtype="float64", priority=4)
    double.register("cpu", filled(2), layout="strided", priority=3)
    double.register("cpu", filled(3), when=lambda x, by=2: by == 5, priority=2)
    double.register("cpu", filled(4), cost=lambda x, by=2: 0.5 if x.shape[0] > 8 else 2, priority=1)
    double.register_schedule("cpu", lambda outs: te.create_schedule(outs), dtype="int32")
    cases = [
        (lambda x: x + 1, 2, normal(3, 4)),
        (lambda x: x + 1, 2, normal(3, 4, dtype="float64")),
        (lambda x: (x + 1)[:, ::2], 2, normal(3, 4)),
        (lambda x: x.T + 1, 2, normal(3, 4)),
        (lambda x: x, 2, normal(3, 4).T),
        (lambda x: x + 1, 5, normal(3, 4)),
        (lambda x: x + 1, 2, normal(9, 4)),
        (lambda x: x + 1, 2, normal(3, 4, dtype="int32")),
    ]
    seen = set()
    for before, by, x in cases:
        argument = np.asarray(before(topi.asarray(x)))
        function = lambda x, before=before, by=by: -double(before(x), by=by)  # noqa: E731
        eager, module = double.explain(argument, by=by), compiled(function, x)
        (choice,) = (each for each in module.report().choices if each.operator == double.name)
        assert choice.key == eager.chosen.key and choice.call.implementation is eager.chosen.function
        assert (choice.schedule_key == "cpu") == (x.dtype == "int32")
        assert np.array_equal(module(x), -double(argument, by=by))
        seen.add(choice.implementation)
    assert len(seen) == 5


def test_an_input_with_gaps_is_copied_and_so_dispatched_as_row_major(double, normal):
    double.register("cpu", filled(2), layout="strided")
    x = normal(3, 8)[:, ::2]
    assert (double(x) == 2).all() and np.array_equal(topi.jit(double)(x), double(x.copy()))


def test_a_tuning_record_chooses_for_both(double, x, monkeypatch, tmp_path):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))
    double.register("cpu", filled(7), cost=3)
    function = topi.jit(lambda x: double(x) + 1)
    assert np.array_equal(function(x), 2 * x + 1)
    contest = Candidates(double, Target("cpu"), [te.placeholder(x.shape)], {})
    (structure, shapes), labels = contest.problem, list(contest.labels.values())
    fields = {"structure": structure, "shapes": shapes, "measured": labels, "implementation": labels[0]}
    records.keep(
        records.Record(operator=double.name, hardware=contest.hardware(), knobs={}, seconds=1, **fields)
    )
    choice = compiled(function, x).report().choices[0]
    assert choice.is_tuned and choice.key == double.explain(x).chosen.key == "cpu"
    assert (function(x) == 8).all()


def test_an_expression_keeps_its_override_inside_one_kernel(double, x):
    double.register("cpu", filled(7))
    module = compiled(lambda x: -double(x + 1), x)
    assert (module(x) == -7).all() and len(module.report().kernels) == 1
    assert "filled_7" in str(module.report())


def test_a_kernel_and_a_schedule_are_kept_and_stand_alone(double, x):
    double.register_kernel("cpu", lambda x: x * 10, dtype="float32")
    double.register_schedule("cpu", lambda outs: te.create_schedule(outs), dtype="float64")
    for dtype, factor in (("float32", 10), ("float64", 2)):
        module = compiled(lambda x: -double(x + 1), x := x.astype(dtype))
        assert np.array_equal(module(x), -(x + 1) * factor)
        assert [each.name for each in module.report().kernels] == ["add", "double", "negative"]


def test_an_override_inside_a_users_operator_is_kept(double, x):
    twice = topi.operator(lambda x: double(double(x)))
    double.register("cpu", filled(7))
    assert (compiled(lambda x: twice(x) + 1, x)(x) == twice(x) + 1).all()


def test_a_condition_on_a_symbolic_size_is_decided_for_each_size(double, normal):
    double.register("cpu", filled(7), when=lambda x: x.shape[0] > 8)
    function = topi.jit(lambda x: double(x) + 1)
    for call in (function, compiled(function, te.placeholder((te.var("n"),)))):
        for n in (3, 4, 9, 20, 5, 8):
            x = normal(n)
            assert np.array_equal(call(x), double(x) + 1)


def test_a_module_is_a_snapshot_and_jit_follows_registrations(double, x):
    function = topi.jit(lambda x: double(x) + 1)
    module, plain = compiled(function, x), 2 * x + 1
    assert np.array_equal(function(x), plain) and np.array_equal(function(x), plain)
    double.register("cpu", filled(7))
    assert (function(x) == 8).all() and np.array_equal(module(x), plain)
    with double.scoped("cpu", filled(3)):
        assert (function(x) == 4).all() and np.array_equal(module(x), plain)
    assert (function(x) == 8).all()
    double.unregister("cpu")
    assert np.array_equal(function(x), plain)


def test_a_module_with_symbolic_externs_is_a_snapshot_too(double, normal):
    @topi.operator
    def outer(x):
        return te.extern(x.shape, [double(x)], lambda ins, outs: np.copyto(outs[0], ins[0]), dtype=x.dtype)

    module = compiled(outer, te.placeholder((te.var("n"),)))
    double.register("cpu", filled(7))
    assert np.array_equal(module(x := normal(3)), 2 * x)


@pytest.fixture
def block(normal):
    weight, mean, variance = normal(4, 3, 3, 3), normal(4), np.ones(4, "float32")
    return lambda x: topi.relu(topi.batch_norm(topi.conv2d(x + 1, weight, padding=1), mean, variance)) * 2


@pytest.fixture
def pattern():
    yield (operator := compound(topi.conv2d, topi.batch_norm, topi.relu))
    if len(operator.candidates(Target("cpu"))[0]) > 1:
        operator.unregister("cpu")


def vendors(conv, norm, relu):
    assert (conv.operator, norm.arguments["input"], conv.arguments["padding"]) == (topi.conv2d, Earlier(0), 1)
    return filled(7)(topi.conv2d(**conv.arguments))


def vendors_kernel(conv, norm, relu, out):
    assert type(conv.arguments["weight"]) is np.ndarray and conv.arguments["input"].flags.c_contiguous
    out[...] = 7


@pytest.mark.parametrize("way", ["register", "register_kernel", "by name", "scoped"])
def test_a_vendor_claims_a_pattern(way, pattern, block, normal):
    x = normal(1, 3, 5, 5)
    if way == "scoped":
        with pattern.scoped("cpu", vendors):
            module = compiled(block, x)
    else:
        {
            "register": lambda: pattern.register("cpu", vendors),
            "register_kernel": lambda: pattern.register_kernel("cpu", vendors_kernel),
            "by name": lambda: genericfunc.register("topi.conv2d+topi.batch_norm+topi.relu", "cpu", vendors),
        }[way]()
        module = compiled(block, x)
    assert (module(x) == 14).all()
    assert [(each.operator, each.key) for each in module.report().choices][1] == (pattern.name, "cpu")


def test_a_pattern_that_is_declined_or_read_in_the_middle_is_left_to_fusion(pattern, block, normal, checked):
    pattern.register("cpu", vendors, when=lambda conv, norm, relu: conv.arguments["input"].shape[0] > 1)
    checked(block, normal(1, 3, 5, 5))
    weight, ones = normal(4, 3, 1, 1), np.ones(4, "float32")
    checked(
        lambda x: (y := topi.conv2d(x, weight), topi.relu(topi.batch_norm(y, ones, ones))), normal(2, 3, 2, 2)
    )


def test_a_compound_of_users_operators_is_claimed_before_it_was_ever_named(double, add, x):
    genericfunc.register(f"{double.name}+{add.name}", "cpu", lambda a, b: filled(7)(a.arguments["x"]))
    try:
        assert (compiled(lambda x: add(double(x), x), x)(x) == 7).all()
    finally:
        compound(double, add).unregister("cpu")
    with pytest.raises(ArgumentError, match="two or more"):
        compound(double)
