"""Comparisons of a captured graph's symbolic sizes are guards, and a call that breaks one gets a variant."""

import math
import numbers
import pickle
import pprint
import warnings

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import ExpressionTypeError, te
from targets.errors import UnsupportedError


def captured(function, *names):
    return topi.capture(function, *(te.placeholder((te.var(name), 2), "float64") for name in names or "n"))


def rows(count):
    return np.arange(2.0 * count).reshape(count, 2) + 1


def only_short(x):
    assert x.shape[0] <= 7
    return x + 1


def only_alike(a, b):
    assert a.shape == b.shape
    return a - b


@topi.operator
def branching(x):
    return te.compute(x.shape, lambda i, j: x[i, j] * (2 if x.shape[0] > 1 else 3))


@topi.operator
def unrolled(x):
    return te.compute((2,), lambda j: sum((x[i, j] for i in range(x.shape[0])), te.const(0.0)))


@topi.operator
def by_type(x, count):
    factor = sum(isinstance(size, int) for size in (x.shape[0], topi.exp(x).size, count))
    return te.compute(x.shape, lambda i, j: x[i, j] * factor)


@topi.operator
def looked_up(x):
    return te.compute(x.shape, lambda i, j: x[i, j] * {1: 5, 4: 7}.get(x.shape[0], 1))


special = topi.operator(lambda x: topi.negative(x), name="special")
special.register("reference", lambda x: x, when=lambda x: x.shape[0] in {1, 4})


by_count = topi.operator(lambda x, count: topi.negative(x), name="by_count")
by_count.register("reference", lambda x, count: x, when=lambda x, count: count in {1, 4})
of_type = topi.operator(lambda x: topi.negative(x), name="of_type")
of_type.register("reference", lambda x: x, when=lambda x: type(x.shape[0]) is int)
around_special = topi.operator(lambda x: topi.exp(special(x)), name="around_special")


@topi.operator
def typed(x):
    return te.compute(x.shape, lambda i, j: x[i, j] * (2 if type(x.shape[0]) is int else 3))


def forgiving(x):
    try:
        return x * {1: 5, 4: 7}[x.shape[0]]
    except Exception:
        return x


FUNCTIONS = {
    "if": lambda x: x * 2 if x.shape[0] > 1 else -x,
    "if equal": lambda x: x * 2 if x.shape[0] == 2 else -x,
    "max": lambda x: x / max(x.shape[0], 1),
    "min": lambda x: x[: min(x.shape[0], 3)],
    "remainder": lambda x: x[1:] if x.shape[0] % 2 else x * 5,
    "truth": lambda x: x + 1 if x.shape[0] else topi.zeros((1,)),
    "assert": only_short,
    "definition": branching,
    "range in a definition": unrolled,
    "len": lambda x: x * len(x),
    "math": lambda x: x * math.sqrt(x.shape[0]),
    "numpy": lambda x: x * float(np.sqrt(x.shape[0])),
    "isinstance": lambda x: x * [None, x.shape[0]][isinstance(x.shape[0], int)],
    "branch on isinstance": lambda x: x * 2 if isinstance(x.shape[0] + 1, numbers.Integral) else -x,
    "type": lambda x: x * 2 if type(x.shape[0]) is int else -x,
    "set": lambda x: x * 2 if x.shape[0] in {1, 4} else -x,
    "dict": lambda x: x * {2: 5, 8: 7}.get(x.size, 1),
    "text": lambda x: x * len(f"{x.shape[0] * 3}"),
    "difference": lambda x: x * ((x.shape[0] + 3) - x.shape[0]) / (x.shape[0] + 0.5),
    "set under grad": topi.grad(lambda x: topi.sum(x * (2 if x.shape[0] in {1, 4} else 3))),
    "isinstance in a definition": lambda x: by_type(x, x.shape[0]),
    "dict in a definition": looked_up,
    "set in a condition": special,
    "set in an inner operator's condition": around_special,
    "attribute in a condition": lambda x: by_count(x, x.shape[0]),
    "type in a condition": of_type,
    "type in a definition": typed,
    "text of a shape": lambda x: x * 2 if f"{x.shape}" == "(4, 2)" else -x,
    "a library's text of a shape": lambda x: x * 2 if pprint.pformat(x.shape) == "(4, 2)" else -x,
    "caught look-up": forgiving,
    "bits": lambda x: x[x.shape[0] >> 1 :] * (3 & x.shape[0]),
    "squeeze": topi.squeeze,
    "reshape": lambda x: topi.reshape(x, (-1, 2)),
    "halves": lambda x: topi.concat([x[(x.shape[0] + 1) // 2 :], x[: x.shape[0] // 2]]),
    "from the end": lambda x: x[-(x.shape[0] // 2) :],
    "all but the last": lambda x: x[: x.shape[0] - 2],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_runs_eagerly_runs_captured_with_a_symbolic_size(name):
    with Target("reference"):
        graph = captured(FUNCTIONS[name])
        for call in (graph, topi.compile(graph)):
            for count in (7, 0, 1, 2, 4, 1):
                np.testing.assert_allclose(call(rows(count)), FUNCTIONS[name](rows(count)), strict=True)


def test_symbolic_sizes_broadcast_either_way_and_refuse_in_the_users_terms():
    graph = captured(lambda a, b: topi.reshape(a + b, ((a + b).shape[0] * 2,)), "n", "m")
    for call in (graph, topi.compile(graph, "cpu")):
        for n, m in [(3, 3), (1, 4), (4, 1), (1, 5), (0, 1), (1, 4)]:
            assert np.array_equal(call(rows(n), b=rows(m)), (rows(n) + rows(m)).ravel())
        with pytest.raises(topi.ShapeError, match=r"n = 2, m = 3.*do not broadcast"):
            call(rows(2), rows(3))


def test_an_assertion_becomes_a_guard_whose_breach_is_a_shape_error():
    graph = captured(only_alike, "n", "m")
    assert "require n == m" in str(graph)
    with pytest.raises(topi.ShapeError, match="n = 2, m = 1"):
        topi.compile(graph, "reference")(rows(2), rows(1))


def test_a_function_that_is_wrong_for_every_size_fails_when_it_is_captured():
    with pytest.raises(topi.ShapeError, match="cannot take the shape"):
        captured(lambda x: topi.reshape(x, (x.shape[0], 3)))


def test_many_sizes_that_break_one_guard_share_a_variant():
    compiled = []
    module = topi.compile(captured(FUNCTIONS["remainder"]), "reference")
    prepare = module._variants._prepare
    module._variants._prepare = lambda graph: compiled.append(graph) or prepare(graph)
    for count in range(3, 41, 2):
        assert np.array_equal(module(rows(count)), rows(count)[1:])
    assert len(compiled) == 2


def test_the_variants_of_a_module_share_their_scratch_memory():
    module = topi.compile(captured(lambda x: topi.sort(FUNCTIONS["if"](x), axis=0) + 1), "reference")
    for count in (5, 1, 0, 5):
        assert np.array_equal(module(rows(count)), np.sort(FUNCTIONS["if"](rows(count)), axis=0) + 1)
    variant, _ = module._variants.for_call([rows(1)], {})
    assert variant is not module and variant._body._spares is module._body._spares
    assert len(module._body._spares) == 1


class Layer:
    def __init__(self):
        self.weights, self.scale, self.noise = {"w": np.ones(2)}, 2.0, np.random.default_rng(0)

    def __call__(self, x):
        noise = self.noise.random(2)
        return (x if x.shape[0] > 1 else -x) * (self.weights["w"] * self.scale) + noise


OFFSET = np.ones(2)


def test_a_variant_sees_the_state_that_was_captured(monkeypatch):
    layer, bias = Layer(), np.ones(2)
    graph = captured(lambda x: layer(x) + bias + OFFSET)
    layer.weights["w"][:], layer.scale, bias[:] = 7, 9.0, 5
    monkeypatch.setitem(globals(), "OFFSET", np.zeros(2))
    with Target("reference"):
        for call in (graph, topi.compile(graph)):
            for count in (1, 3):
                np.testing.assert_allclose(call(rows(count)), Layer()(rows(count)) + 2)
    assert layer.scale == 9 and (bias == 5).all()


def test_a_variant_is_refused_if_state_that_cannot_be_copied_has_changed():
    class Settings:
        scale = 2.0

    graphs = [
        captured(lambda x: x * Settings.scale if x.shape[0] > 1 else x * -Settings.scale),
        captured(lambda x: x * np.random.random(2) if x.shape[0] > 1 else x),
    ]
    Settings.scale = 3.0
    for graph in graphs:
        with pytest.raises(topi.ShapeError, match="Capture it again"):
            graph(rows(1))


def test_a_graph_with_guards_is_called_under_jit_capture_and_grad():
    function = FUNCTIONS["if"]
    graph = captured(function)
    with Target("reference"):
        for call in (topi.jit(lambda x: graph(x[1:])), captured(lambda x: graph(x[1:]))):
            for count in (4, 5, 2, 1, 6):
                assert np.array_equal(call(rows(count)), function(rows(count)[1:]))
        assert (topi.grad(lambda x: topi.sum(graph(x)))(rows(1)) == -1).all()


def test_a_variant_is_reported_profiled_and_exported(tmp_path):
    module = topi.compile(captured(FUNCTIONS["if"]), "cpu")
    assert [kernel.name for kernel in module.report({"n": 1}).kernels] == ["negative"]
    assert [step.name for step in module.profile(rows(1)).steps] == ["negative"]
    module.export_c(tmp_path, {"n": 1}, name="one")
    assert any("negative" in file.read_text() for file in tmp_path.glob("*.c"))


def test_saving_names_the_guards_that_turn_valid_sizes_away(tmp_path):
    with pytest.warns(UserWarning, match="only sizes with 1 < n"):
        topi.compile(captured(FUNCTIONS["if"]), "cpu").save(tmp_path / "m.topi")
    with pytest.raises(topi.ShapeError, match=r"n = 1: .* needs 1 < n"):
        topi.load(tmp_path / "m.topi")(rows(1))
    with pytest.raises(UnsupportedError, match="needs the values of its sizes"):
        topi.compile(captured(FUNCTIONS["len"])).save(tmp_path / "m.topi")


def test_saving_is_silent_about_guards_that_only_invalid_sizes_break():
    with warnings.catch_warnings(action="error"):
        copy = pickle.loads(pickle.dumps(topi.compile(captured(only_short), "cpu")))
    assert np.array_equal(copy(rows(7)), rows(7) + 1)


def test_asking_for_the_type_of_a_size_or_naming_it_in_an_error_keeps_the_graph_general():
    def checked(x):
        if not isinstance(x.shape[0], int) or x.shape[0] > 7:
            raise ValueError(f"{x.shape[0]} rows are too many.")
        return topi.reshape(x[: x.shape[0] - 1], (-1,))

    graph = captured(checked)
    assert graph.nodes and "require n <= 7" in str(graph)


def test_printing_a_shape_keeps_the_graph_general(capsys):
    def chatty(x):
        print(f"shape: {x.shape}")
        return -x

    assert captured(chatty).nodes
    assert capsys.readouterr().out == "shape: (n, 2)\n"


def test_saving_names_a_guard_against_an_empty_input_that_has_an_answer():
    graph = captured(lambda new, past: new + topi.sum(past) if past.shape[0] else new, "n", "m")
    with pytest.warns(UserWarning, match="only sizes with m != 0"):
        pickle.dumps(topi.compile(graph, "cpu"))


def test_the_bits_of_a_size_need_no_guard():
    graph = captured(lambda x: x * ((x.shape[0] >> 1) & 3))
    assert graph.nodes and not graph.guards


def test_a_plain_program_still_cannot_branch_on_a_size():
    with pytest.raises(ExpressionTypeError, match="truth value"):
        branching(te.placeholder((te.var("n"), 2)))


def test_an_override_that_needs_the_value_of_a_size_is_compiled_for_each():
    doubled = topi.operator(lambda x: te.compute(x.shape, lambda i, j: x[i, j] * 2))
    doubled.register("reference", lambda x: te.compute(x.shape, lambda i, j: x[i, j] * int(x.shape[0])))
    module = topi.compile(captured(lambda x: doubled(x[1:]) + 1), "reference")
    for count in (3, 5, 6):
        assert np.array_equal(module(rows(count)), rows(count)[1:] * (count - 1) + 1)


def test_channels_that_do_not_divide_into_groups_are_refused():
    graph = topi.capture(lambda x: topi.group_norm(x, 2), te.placeholder((1, te.var("c"), 3)))
    with pytest.raises(topi.ShapeError, match=r"c = 5.*do not divide"):
        topi.compile(graph, "reference")(np.ones((1, 5, 3), "float32"))


def test_a_report_is_for_sizes_that_meet_the_guards():
    weight = np.ones((5, 3), "float32")
    module = topi.compile(topi.capture(lambda x: topi.linear(x, weight), te.placeholder((4, te.var("n")))))
    assert module.report().kernels == module.report({"n": 3}).kernels
    with topi.matmul.scoped("cpu", lambda a, b: topi.matmul(a, b)):
        graph = topi.capture(lambda x: topi.linear(x, weight), te.placeholder((te.var("m"), te.var("n"))))
        assert topi.compile(graph).report({"m": 2}).choices[0].is_overridden
