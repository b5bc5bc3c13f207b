import pickle

import pytest

import genericfunc
from genericfunc.errors import close_names


@pytest.mark.parametrize(
    ("name", "built_in"),
    [
        ("ArgumentError", TypeError),
        ("InvalidValueError", ValueError),
        ("UnknownNameError", LookupError),
        ("TargetError", ValueError),
        ("RegistrationError", ValueError),
        ("PluginError", ImportError),
        ("UnavailableError", RuntimeError),
    ],
)
def test_errors_extend_a_built_in_and_survive_pickling(name, built_in):
    error = pickle.loads(pickle.dumps(getattr(genericfunc, name)("the cause")))
    assert isinstance(error, genericfunc.Error)
    assert isinstance(error, built_in)
    assert (type(error).__name__, str(error)) == (name, "the cause")


@pytest.mark.parametrize(
    ("name", "choices", "sentence"),
    [
        ("CUDA", ["cpu", "cuda"], "Did you mean 'cuda'? The choices are cpu, cuda."),
        ("zzz", ["b", "a"], "The choices are a, b."),
        ("add", ["long.module.add", *map(str, range(50))], "Did you mean 'long.module.add'?"),
        ("zzz", [], "There are none to choose from."),
    ],
)
def test_close_names_offers_the_nearest_and_a_short_list(name, choices, sentence):
    assert close_names(name, choices) == sentence


def test_a_long_list_of_choices_is_cut():
    assert close_names("zzz", map(str, range(50))).endswith(" and 34 more.")
