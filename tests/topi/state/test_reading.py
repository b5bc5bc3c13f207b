"""A cached compilation gives what the function's Python would give now."""

import collections
import contextvars
import dataclasses
import functools
import gc
import logging
import math
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from schedules import te

X = np.arange(1, 5, dtype="float32")
GAIN = 2.0
settings = types.ModuleType("settings")


@pytest.fixture
def reference():
    with Target("reference"):
        yield


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


def global_gain():
    return GAIN


def in_cell(value):
    def put(new):
        nonlocal value
        value = new

    return (lambda: value), put


def in_global(value):
    globals()["GAIN"] = value
    return (lambda: global_gain()), lambda new: globals().update(GAIN=new)


def in_chain(value):
    model = Box(layers=[Box(config={"gain": value})])
    return (lambda: model.layers[0].config["gain"]), lambda new: model.layers[0].config.update(gain=new)


def in_replaced_holder(value):
    model = Box(block=Box(gain=value))
    return (lambda: model.block.gain), lambda new: setattr(model, "block", Box(gain=new))


def in_loop(value):
    layers = [Box(gain=value)]
    return (lambda: [each.gain for each in layers][-1]), lambda new: layers.append(Box(gain=new))


def in_base_class(value):
    base = type("Base", (), {"gain": value, "__module__": __name__})
    layer = type("Layer", (base,), {"__module__": __name__})()
    return (lambda: layer.gain), lambda new: setattr(base, "gain", new)


def in_shadowed_class(value):
    layer = type("Layer", (), {"gain": value, "__module__": __name__})()
    return (lambda: layer.gain), lambda new: setattr(layer, "gain", new)


def in_property_of_slots(value):
    class Layer:
        __slots__ = ("hidden",)
        gain = property(lambda self: self.hidden)

    layer = Layer()
    layer.hidden = value
    return (lambda: layer.gain), lambda new: setattr(layer, "hidden", new)


def in_module(value):
    settings.gain = value
    return (lambda: settings.gain), lambda new: setattr(settings, "gain", new)


def in_default(value):
    held = {"gain": value}
    return (lambda *, table=held: table.get("gain")), lambda new: held.update(gain=new)


def in_partial_of_method(value):
    class Layer(Box):
        def __call__(self, name):
            return getattr(self, "".join(name))

    layer = Layer(gain=value)
    return functools.partial(layer.__call__, ["ga", "in"]), lambda new: setattr(layer, "gain", new)


def in_named_tuple(value):
    pair = collections.namedtuple("Pair", "gain other")
    box = types.SimpleNamespace(pair=pair(value, None))
    return (lambda: box.pair.gain), lambda new: setattr(box, "pair", pair(new, None))


def in_library_mapping(value):
    table = collections.ChainMap({}, collections.OrderedDict(gain=value))
    return (lambda: table["gain"]), lambda new: table.update(gain=new)


def in_context_variable(value):
    (variable := contextvars.ContextVar("gain")).set(value)
    return (lambda: variable.get()), variable.set


def in_missing_attribute(value):
    box = Box(usual=value)
    return (lambda: getattr(box, "special", box.usual)), lambda new: setattr(box, "special", new)


def in_member_of_set(value):
    boxes = {box := Box(gain=value)}
    return (lambda: [each.gain for each in boxes][-1]), lambda new: setattr(box, "gain", new)


def in_generic_function(value):
    box = Box(gain=value)
    single = functools.singledispatch(lambda _: None)
    single.register(str, lambda _: box.gain)
    generic = genericfunc.GenericFunc(lambda: single("gain"))
    return (lambda: generic()), lambda new: setattr(box, "gain", new)


PLACES = [each for name, each in list(globals().items()) if name.startswith("in_")]


@pytest.mark.parametrize("place", PLACES)
def test_a_number_is_followed_wherever_it_is(place, reference):
    get, put = place(2.0)
    jitted = topi.jit(lambda x: x * get())
    operator = topi.operator(lambda x: te.compute(x.shape, lambda i: x[i] * get()))
    nested = topi.jit(lambda x: operator(x) + 0)
    for gain in (2.0, 3.0, 4.0, 5, 3.0):
        put(gain) if gain != 2.0 else None
        for function in (jitted, operator, nested):
            assert np.array_equal(function(X), X * gain)
        assert get() is gain or gain == 2.0


@pytest.mark.parametrize("place", PLACES)
def test_an_array_is_followed_wherever_it_is(place, reference):
    get, put = place(weights := X.copy())
    function = topi.jit(lambda x: x * get())
    assert np.array_equal(function(X), X * X) and get() is weights
    weights[:] = 5
    assert np.array_equal(function(X), X * 5)
    for new in (X + 1, np.ones((2, 4)), topi.asarray(X + 2)):
        put(new)
        assert np.array_equal(function(X), X * np.asarray(new))


DERIVED = {
    "view": lambda x, w: x @ w.T[::-1].reshape(4, 4) + w[0],
    "numpy": lambda x, w: x + w * 2 + np.exp(w) + np.concatenate([w, w])[:4],
    "reshaped": lambda x, w: x + (w * 2).reshape(4, 4) + np.sort(w),
    "converted": lambda x, w: x * float(np.asarray(w)[0, 0]) + np.array([w])[0],
    "element": lambda x, w: x * float(w[0, 1]),
    "branch": lambda x, w: x if w.sum() > 130 else -x,
    "operator": lambda x, w: x + topi.exp(w) * float(topi.sum(w)),
    "array": lambda x, w: x + topi.asarray(w, dtype="float64") + topi.asarray(w).numpy(),
    "both": lambda x, w: w @ x + max(w.tolist()[0]),
    "type": lambda x, w: x + w if type(w) is np.ndarray else x,
    "buffer": lambda x, w: x + memoryview(w)[0, 0],
    "rows": lambda x, w: sum(x * row for row in w),
    "gradient": lambda x, w: topi.grad(lambda w, x: topi.sum((x @ w) ** 2), (0, 1))(w, x)[1],
}


@pytest.mark.parametrize("name", DERIVED)
def test_what_is_derived_from_an_array_follows_its_elements(name, reference):
    w, derive = np.arange(16, dtype="float32").reshape(4, 4), DERIVED[name]
    function = topi.jit(lambda x: derive(x, w))
    for _ in range(3):
        np.testing.assert_allclose(function(X), derive(X, w), 1e-5)
        w[...] += 1
    assert function.reports()


def test_weights_that_change_are_neither_traced_nor_compiled_again(target, builds):
    w, traces = np.eye(4, dtype="float32"), []
    function = topi.jit(lambda x: traces.append(None) or x @ w.T + w[0])
    for step in range(6):
        assert np.array_equal(function(X), X @ w.T + w[0])
        if step % 2:
            w[0] += X
        else:
            w = w + 1
    assert len(traces) == 1


def test_arithmetic_on_outside_arrays_and_numbers_is_recorded(reference):
    def step(w, x):
        return x - box.rate * w + topi.exp(-w) + np.float32(2) * w

    box, w = Box(rate=0.0), X.copy()
    function = topi.jit(functools.partial(step, w))
    for box.rate in np.linspace(0, 1, 6).tolist():
        np.testing.assert_allclose(function(X), step(w, X), 1e-6, strict=True)
        w += 1
    assert len(function.reports()) == 2


def test_an_extern_holds_the_outside_numbers_and_arrays_of_its_own_call():
    box = Box(gain=1.0, table=X)

    @topi.operator
    def scaled(x):
        gain, table = box.gain * 2, box.table
        return te.extern(x.shape, [x], lambda ins, outs: np.copyto(outs[0], table * gain), dtype=x.dtype)

    function = topi.jit(lambda x: scaled(x) + 0)
    for box.gain, box.table in [(1.0, X), (2.0, X), (3.0, X), (3.0, X + 1)]:
        assert np.array_equal([scaled(X), function(X)], [box.table * box.gain * 2] * 2)


def test_two_hundred_rates_from_outside_cost_at_most_four_compiles(builds):
    config = {"rate": 0.0}
    function = topi.jit(lambda x: x - config["rate"] * x)
    operator = topi.operator(lambda x: te.compute(x.shape, lambda i: x[i] - config["rate"] * x[i]))
    for each in (function, operator, topi.jit(lambda x: -operator(-x))):
        before = builds()
        for rate in np.linspace(0, 1, 200).tolist():
            config["rate"] = rate
            np.testing.assert_allclose([each(X), each(X)], [X - rate * X] * 2, 1e-6, 1e-6)
        assert builds() - before <= 4


def test_python_may_branch_on_a_number_from_outside_and_pin_it(reference):
    box = Box(n=1)
    function = topi.jit(lambda x: x * math.sqrt(box.n) if box.n > 2 else x + box.n)
    for box.n in (1, 2, 3, 4, 0, 4):
        assert np.array_equal(function(X), X * math.sqrt(box.n) if box.n > 2 else X + box.n)


def test_only_an_array_that_nothing_can_write_to_is_a_constant(reference):
    base, frozen = X.copy(), X.copy()
    view = base[:]
    view.flags.writeable = frozen.flags.writeable = False
    function = topi.jit(lambda x: x + view + frozen)
    function(X)
    base[:] = 0
    assert np.array_equal(function(X), 2 * X) and len(function.reports()) == 1
    frozen.flags.writeable = True
    frozen[:] = 0
    assert np.array_equal(function(X), X)


def test_a_captured_graph_is_a_snapshot(reference):
    w = X.copy()
    module = topi.compile(topi.capture(lambda x: x * w, X))
    w[:] = 0
    assert np.array_equal(module(X), X * X)


def test_a_definition_follows_an_array_an_attribute_and_a_function_that_it_is_given():
    table, gain = np.array([1.0, 2.0]), 1.0

    @dataclasses.dataclass
    class Options:
        shift: float

    @topi.operator
    def mixed(x, options, then):
        return te.compute(x.shape, lambda i: then(x[i] * float(table[1]) + options.shift))

    def then(value):
        return value * gain

    options = Options(0.0)
    for step in range(4):
        assert np.array_equal(mixed(X, options, then), (X * table[1] + options.shift) * gain)
        table[1] += step == 0
        options.shift += step == 1
        gain += step == 2


def test_overrides_conditions_costs_and_schedules_are_followed():
    box = Box(gain=2.0, is_on=True, cost=0.5, split=2)
    same = topi.operator(lambda x: te.compute(x.shape, lambda i: x[i]))
    outer = topi.operator(lambda x: topi.positive(same(x)))
    callers = same, outer, topi.jit(lambda x: same(x) + 0), topi.jit(lambda x: x * 0 + same(X))

    @same.register("cpu", when=lambda x: box.is_on, cost=lambda x: box.cost)
    def scaled(x):
        return te.compute(x.shape, lambda i: x[i] * box.gain)

    for change, gain in [
        ({}, 2),
        ({"gain": 3.0}, 3),
        ({"is_on": False}, 1),
        ({"is_on": True}, 3),
        ({"cost": 2.0}, 1),
    ]:
        vars(box).update(change)
        assert [each(X)[0] for each in callers * 2] == [gain] * 8

    @same.register_schedule("cpu")
    def split(outputs):
        schedule = te.create_schedule(outputs)
        schedule[outputs[0]].split(outputs[0].op.axis[0], factor=box.split)
        return schedule

    sources = {same.explain(np.ones(24)).source for box.split in (2, 3)}
    assert len(sources) == 2


def test_an_override_stops_falling_back_when_what_it_read_changes():
    import targets

    box = Box(refuses=True)
    same = topi.operator(lambda x: te.compute(x.shape, lambda i: x[i]))

    @same.register("acme")
    def doubled(x):
        if box.refuses:
            raise targets.UnsupportedError("Not today.")
        return te.compute(x.shape, lambda i: x[i] * 2)

    function = topi.jit(lambda x: same(x))
    with Target("cpu -device=acme"), topi.fallback("allow"):
        assert [(same(X)[0], function(X)[0]) for box.refuses in (True, False)] == [(1, 1), (2, 2)]


@pytest.mark.parametrize("size", [None, 8])
def test_what_a_cached_function_gives_is_followed(size, reference):
    table = functools.lru_cache(size)(lambda: {"w": X.copy()})
    turned = functools.lru_cache(size)(lambda: w.T)
    w, function = X.copy(), topi.jit(lambda x: x * table()["w"] + turned())
    for _ in range(3):
        assert np.array_equal(function(X), X * table()["w"] + w)
        table()["w"][0] += 1
        assert np.array_equal(function(X), X * table()["w"] + w)
        w[1] += 1


def test_a_gradient_rule_is_followed(reference):
    box, same = Box(gain=2.0), topi.operator(lambda x: te.compute(x.shape, lambda i: x[i]))
    same.register_gradient(lambda gradient, result, x: gradient * box.gain)
    gradient = topi.jit(topi.grad(lambda x: topi.sum(same(x))))
    assert [gradient(X)[0] for box.gain in (2.0, 3.0, 4.0)] == [2, 3, 4]


def test_asking_for_the_type_of_a_container_pins_no_number(reference):
    def scaled(tree, by):
        if type(tree) in (list, tuple):
            return type(tree)(scaled(each, by) for each in tree)
        if not hasattr(tree, "shape"):
            raise TypeError(f"A {type(tree).__name__} is no array.")
        return tree * by

    function = topi.jit(scaled)
    assert [function([X], by)[0][0] for by in range(5)] == [*range(5)] and len(function.reports()) == 2


def test_a_reordered_dict_is_followed_in_its_own_order(reference):
    weights = collections.OrderedDict(a=X.copy(), b=X * 2)
    function = topi.jit(lambda x: x * next(iter(weights.values())))
    weights.move_to_end("a")
    assert all(np.array_equal(function(X), X * X * 2) for _ in range(3))
    assert len(function.reports()) == 1


def test_the_environment_is_followed(reference, monkeypatch):
    function = topi.jit(lambda x: x * int(os.environ.get("SOME_GAIN", "1")))
    assert function(X)[0] == 1
    monkeypatch.setenv("SOME_GAIN", "3")
    assert function(X)[0] == 3


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.long
def test_a_dropped_instance_is_freed_with_its_arrays(slots):
    inner = topi.operator(lambda x, layer: te.compute(x.shape, lambda i: x[i] * layer.gain))
    scaled = topi.operator(lambda x, layer: inner(x, layer))

    @dataclasses.dataclass(slots=slots)
    class Layer:
        w: np.ndarray
        gain: float

        @topi.jit
        def forward(self, x):
            return scaled(x * self.w, self) + self.w * 2, self.w

    for gain in (1.0, 2.0):
        layer = Layer(X * gain, gain)
        assert np.array_equal(layer.forward(X)[0], X * X * gain * gain + X * gain * 2)
        assert np.array_equal(scaled(X, layer), X * gain)
        array = weakref.ref(layer.w)
        del layer
        gc.collect()
        assert array() is None


def test_equal_frozen_options_share_a_compilation(reference):
    options = dataclasses.make_dataclass("Options", ["gain"], frozen=True, namespace={"__module__": __name__})
    options.__module__ = __name__
    function = topi.jit(lambda x, given: x * given.gain)
    assert [function(X, options(gain))[0] for gain in (-1, -1, -2, -1)] == [-1, -1, -2, -1]
    assert len(function.reports()) == 2


def test_a_function_that_reads_nothing_outside_runs_no_guard():
    operator = topi.operator(
        lambda x, by=2.0: te.compute(x.shape, lambda i: x[i] * math.sqrt(len(x.shape) * by))
    )
    function, called = topi.jit(lambda x: topi.relu(x) * np.float32(2)), []
    operator(X), function(X)
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_filename))
    try:
        operator(X), function(X)
    finally:
        sys.setprofile(None)
    assert "<guard>" not in called


def test_other_threads_compute_with_the_real_things_during_a_trace(reference):
    box, seen = Box(w=X.copy(), gain=1.0), []

    def meanwhile():
        seen.append((box.w * (box.gain + 1), topi.multiply(box.w, box.gain), np.array(box.w)))

    def function(x):
        thread = threading.Thread(target=meanwhile)
        thread.start(), thread.join()
        return x * box.w * box.gain

    jitted = topi.jit(function)
    for box.gain in (1.0, 2.0):
        assert np.array_equal(jitted(X), X * X * box.gain)
        assert np.array_equal(seen[-1], [X * (box.gain + 1), X * box.gain, X])


def is_int(n):
    return type(n) is int


def matches(n):
    match n:
        case bool():
            return False
        case int():
            return True
    return False


ONE, kind_of = 1, type
by_type = functools.singledispatch(lambda n: False)
by_type.register(int, lambda n: True)
QUESTIONS = {
    "helper": is_int,
    "class": lambda n: n.__class__ is int,
    "match": matches,
    "dispatch": by_type,
    "alias": lambda n: kind_of(n) in (int, bool),
    "mapped": lambda n: set(map(type, [n])) == {float},
    "name": lambda n: type(n).__name__ == "int",
    "is": lambda n: n is ONE,
    "table": lambda n: {int: True}.get(type(n), False),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_type_of_a_number_has_one_answer_in_every_call(name, reference):
    ask, box = QUESTIONS[name], Box(n=0)

    def factor(x, n):
        return 1 + ask(n) + 2 * ask(x.shape[0]) + 4 * ask(box.n)

    function = topi.jit(lambda x, n: x * factor(x, n))
    operator = topi.operator(lambda x, n: te.compute(x.shape, lambda i: x[i] * factor(x, n)))
    for size, box.n in zip((3, 2, 1, 4, 2, 3), (3, 2, 1, 0.5, 1.5, True), strict=True):
        x = np.ones(size)
        assert function(x, box.n)[0] == operator(x, box.n)[0] == factor(x, box.n)


def test_new_defaults_new_code_and_a_rebound_import_are_followed(reference):
    names = {"relu": topi.relu}
    exec("def helper(x, by=2.0, *, shift=0.0): return relu(x) * by + shift", names)
    helper = names["helper"]
    function = topi.jit(lambda x: helper(-x))
    for change in (
        lambda: names.update(relu=topi.abs),
        lambda: setattr(helper, "__defaults__", (3.0,)),
        lambda: helper.__kwdefaults__.update(shift=1.0),
        lambda: setattr(helper, "__code__", (lambda x, by=0, *, shift=0: x - by).__code__),
    ):
        function(X), change()
        assert np.array_equal(function(X), helper(-X))


def test_weak_references_and_arrays_of_objects_are_followed(reference):
    layer, rows = Box(w=X.copy()), np.array([None, None])
    held, gains, rows[0] = weakref.ref(layer), weakref.WeakKeyDictionary({layer: 2}), X.copy()
    function = topi.jit(lambda x: x * held().w * gains.get(layer, 0) + layer.w + rows[0])
    for changed in (X.copy(), layer.w, rows[0]):
        changed += 1
        assert np.array_equal(function(X), X * layer.w * 2 + layer.w + rows[0])


def test_the_parameters_of_pytorchs_own_modules_are_followed(reference):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(4, 4)).requires_grad_(False)
    function = topi.jit(lambda x: x * net[0].bias)
    for value in (2, 3):
        net[0].bias.fill_(value)
        assert np.array_equal(function(X), X * value)


def complain(message):
    raise TypeError(message)


def compares_tensors(x):
    y = x
    return x if x is y else None


def names_types_in_messages(x):
    if not hasattr(x, "shape"):
        message = "A {} is no array.".format(type(x).__name__)  # noqa: UP032
        complain(f"{type(x)!r}: {message}")
        raise TypeError(", ".join(type(each).__name__ for each in x))
    logging.getLogger(__name__).debug("It is a %s.", type(x))
    return x


def asks_for_a_class(x):
    return None if type(x) is Box or isinstance(x, type) else x


def may_draw(x, rng=np.random.default_rng(0), serials=iter(range(9)), is_training=False):  # noqa: B008
    return x * rng.random() + next(serials) if is_training else x


@pytest.mark.parametrize("helper", [compares_tensors, names_types_in_messages, asks_for_a_class, may_draw])
def test_ordinary_helpers_are_fused_once_for_all_sizes(helper, reference):
    function = topi.jit(lambda x: helper(x) * 2)
    assert all(np.array_equal(function(np.ones(size)), [2] * size) for size in range(2, 7))
    assert len(function.reports()) == 2


def test_an_object_may_be_an_argument_and_also_in_one(reference):
    layer = Box(w=X.copy())
    function = topi.jit(lambda x, first, rest: x * first.w + float(rest[0].w[0]))
    for _ in range(2):
        layer.w += 1
        assert np.array_equal(function(X, layer, [layer]), X * layer.w + layer.w[0])


def test_what_a_users_pass_reads_is_followed(reference):
    box, function = Box(negates=False), topi.jit(lambda x: topi.abs(x))

    def negated(graph):
        return graph.rewritten(lambda node: -node.inputs[0] if box.negates else None)

    with topi.graph.passes.scoped("reference", lambda: [negated]):
        assert [function(X)[0] for box.negates in (False, True, False)] == [1, -1, 1]


def test_a_log_gets_no_stand_in(reference):
    box, log = Box(w=X.copy(), rate=1.0), []
    scaled = topi.operator(lambda x: log.append((box.rate, box.w)) or te.compute(x.shape, lambda i: x[i]))
    function = topi.jit(lambda x: log.append((box.rate, box.w)) or x * box.rate)
    for box.rate in (1.0, 2.0):
        scaled(X), function(X)
    assert len(log) >= 4 and all(type(rate) is float and w is box.w for rate, w in log)
