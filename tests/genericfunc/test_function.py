import copy
import functools
import inspect

import pytest

import genericfunc
from genericfunc import (
    ArgumentError,
    GenericFunc,
    InvalidValueError,
    RegistrationError,
    Target,
    UnknownNameError,
    generic_func,
)


def says(word):
    return lambda *args, **kwargs: word


def call(function, spec, *args, **kwargs):
    with Target(spec):
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("cuda,gpu", "cuda"),
        ("rocm,gpu", "rocm"),
        ("metal,gpu", "cuda"),
        ("arm_cpu,cpu", "cpu"),
        ("foo", "default"),
    ],
)
def test_the_first_key_with_an_override_wins(f, keys, expected):
    f.register(["cuda", "gpu"], says("cuda"))
    f.register("rocm", says("rocm"))
    f.register("cpu", says("cpu"))
    assert call(f, f"reference -keys={keys}") == expected
    assert f() == "default"


def test_an_earlier_key_beats_a_higher_priority(f):
    f.register("gpu", says("gpu"), priority=100)
    f.register("cuda", says("cuda"), priority=-100)
    assert call(f, "cuda") == "cuda"


def test_conditions_are_tested_on_every_call_by_falling_priority(f):
    f.register("cuda", says("big"), when=lambda n: n > 10)
    f.register("cuda", says("huge"), when=lambda n: n > 100, priority=1)
    f.register("gpu", says("positive"), when=lambda n: n > 0)
    assert [call(f, "cuda", n=n) for n in (1000, 50, 5, 0)] == ["huge", "big", "positive", "default"]


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_ties_go_by_name_whatever_the_order_of_registration(f, names):
    for name in names:
        f.register("cpu", says(name), when=lambda: True, name=name)
    assert call(f, "cpu") == "a"


@pytest.mark.parametrize("alias", ["llvm", "c"])
def test_llvm_and_c_are_the_key_cpu(f, alias):
    override = f.register(alias, says("cpu"))
    assert call(f, "cpu") == call(f, alias) == "cpu"
    assert f.dispatch_dict == {"cpu": override}


def test_an_override_keeps_its_own_argument_defaults():
    f = generic_func(lambda x, tile=1: tile)
    f.register("cpu", lambda x, tile=8: tile)
    assert (f(0), call(f, "cpu", 0)) == (1, 8)


def test_any_keyword_and_any_exception_pass_through(f):
    problem = KeyError("mine")

    @f.register("cpu")
    def override(**kwargs):
        if not kwargs:
            raise problem
        return kwargs

    assert call(f, "cpu", self=1, target=2) == {"self": 1, "target": 2}
    with pytest.raises(KeyError) as raised:
        call(f, "cpu")
    assert raised.value is problem


def test_signature_docstring_and_name_survive():
    def scale(x: float, *, by: int = 2) -> float:
        """Scale."""

    f = generic_func(scale)
    assert inspect.signature(f) == inspect.signature(scale)
    assert (f.__name__, f.__doc__, f.__annotations__) == ("scale", "Scale.", scale.__annotations__)
    assert f.name == f"{__name__}.{scale.__qualname__}"
    assert f.fdefault is scale
    assert copy.copy(f) is copy.deepcopy(f) is f


def test_it_works_as_a_method():
    class Model:
        @generic_func
        def step(self, x):
            return self, x

        @step.register("cpu")
        def step_on_cpu(self, x):
            return self, -x

    model = Model()
    assert model.step(1) == Model.step(model, 1) == (model, 1)
    assert call(model.step, "cpu", 1) == (model, -1)


def test_callables_without_source_serve_as_default_and_override():
    f = generic_func(functools.partial(max, 0))
    f.register("cpu", abs)
    assert (f(-3), call(f, "cpu", -3)) == (0, 3)
    with Target("cpu"):
        assert f.explain(1).chosen.location.file == __file__


def test_get_returns_the_one_function_of_a_name(unique):
    f = generic_func(f"{unique}.blur")(says("default"))
    assert GenericFunc.get(f"{unique}.blur") is f
    with pytest.raises(UnknownNameError, match=rf"Did you mean '{unique}\.blur'"):
        GenericFunc.get(f"{unique}.blurr")


def test_two_functions_cannot_share_a_name(unique):
    @generic_func(unique)
    def first(): ...

    with pytest.raises(RegistrationError, match=r"(?s)first at .*second at "):

        @generic_func(unique)
        def second(): ...

    assert GenericFunc.get(unique) is first


def test_functions_made_by_one_factory_keep_their_overrides_apart():
    def make():
        return generic_func(lambda: "default")

    first = make()
    first.register("cpu", says("first"))
    second = make()
    second.register("cuda", says("second"))
    assert [call(g, spec) for g in (first, second) for spec in ("cpu", "cuda")] == [
        *("first", "default"),
        *("default", "second"),
    ]


def test_registering_by_name_may_come_before_or_after_the_definition(unique):
    genericfunc.register(unique, "cpu", says("early"))
    with pytest.raises(UnknownNameError, match="has not been imported"):
        GenericFunc.get(unique)
    f = generic_func(unique)(says("default"))
    genericfunc.register(unique, "cuda")(says("late"))
    assert (call(f, "cpu"), call(f, "cuda")) == ("early", "late")


def test_set_default_reaches_a_warm_call(f):
    assert call(f, "cpu") == f() == "default"
    new = f.set_default(says("new"))
    assert call(f, "cpu") == f() == "new"
    assert f.fdefault is new
    with pytest.raises(RegistrationError, match="already has"):
        f.set_default(says("newer"), allow_override=False)


def test_the_dispatch_dict_is_read_only_and_holds_the_best_of_each_key(f):
    best = f.register("cpu", says("best"), priority=1)
    f.register("cpu", says("other"))
    assert f.dispatch_dict == {"cpu": best}
    with pytest.raises(TypeError):
        f.dispatch_dict["gpu"] = best


def test_resolve_gives_a_callable_that_still_tests_conditions(f):
    plain = f.register("gpu", says("gpu"))
    f.register("cuda", says("even"), when=lambda n: n % 2 == 0)
    assert f.resolve() is f.fdefault
    assert f.resolve("opencl") is plain
    assert [f.resolve(Target("cuda"))(n) for n in (1, 2)] == ["gpu", "even"]


def test_resolve_after_hands_a_call_down_the_chain_once(f):
    @f.register(["cuda", "gpu"], priority=1)
    def outer():
        return "outer " + f.resolve(after=outer)()

    @f.register("cuda")
    def inner():
        return "inner " + f.resolve(after=inner)()

    assert call(f, "cuda") == "outer inner default"
    with pytest.raises(UnknownNameError, match="inner is no override"):
        f.resolve("cpu", after=inner)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda f: f.register(len), ArgumentError, "needs its key"),
        (lambda f: f.register(Target("cpu"), len), ArgumentError, "A key is a string"),
        (lambda f: f.register("cuda -arch=sm_90", len), InvalidValueError, "one word"),
        (lambda f: f.register([], len), InvalidValueError, "At least one key"),
        (lambda f: f.register("cuda", "gpu"), ArgumentError, "as a list"),
        (lambda f: f.register("cpu", len, when=True), ArgumentError, "when="),
        (lambda f: f.register("cpu", len, priority="high"), ArgumentError, "priority="),
        (lambda f: f.register("cpu", len, name=3), ArgumentError, "name="),
        (lambda f: f.set_default(None), ArgumentError, "callable"),
        (lambda f: genericfunc.register(f, "cpu", len), ArgumentError, "is a string"),
        (lambda f: generic_func(3), ArgumentError, "callable"),
        (lambda f: GenericFunc.get(f), ArgumentError, "by its name"),
    ],
)
def test_a_mistaken_argument_is_named_and_registers_nothing(f, mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(f)
    assert not f.dispatch_dict
