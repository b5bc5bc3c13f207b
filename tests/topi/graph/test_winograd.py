import numpy as np
import pytest

import topi
from genericfunc import Target
from topi.graph import winograd


def operators(graph):
    with Target("cpu"):
        return [node.operator.__name__ for node in winograd.use_winograd(graph).nodes]


@pytest.mark.parametrize(("side", "error"), [(2, 2e-6), (4, 2e-5)])
@pytest.mark.parametrize(("shape", "padding"), [((2, 16, 13, 10), 1), ((1, 19, 8, 9), ((0, 2), (3, 1)))])
def test_it_keeps_to_its_stated_error(normal, monkeypatch, side, error, shape, padding):
    monkeypatch.setattr(winograd, "_best_side", lambda *_: side)
    x, weight, bias = normal(*shape), normal(21, shape[1], 3, 3), normal(21)
    graph = topi.capture(lambda x: topi.relu(topi.conv2d(x, weight, bias, padding=padding)), x)
    assert "conv2d" not in operators(graph)
    with Target("reference"):
        wanted = topi.relu(topi.conv2d(*(each.astype(float) for each in (x, weight, bias)), padding=padding))
    assert np.abs(topi.compile(graph, "cpu")(x) - wanted).max() <= error * wanted.max()


def test_it_is_chosen_only_where_it_gains(normal):
    def is_direct(channels, size, dtype="float32", **options):
        x, weight = normal(1, channels, size, size), normal(channels, channels, 3, 3)
        graph = topi.capture(lambda x: topi.conv2d(x, weight.astype(dtype), **options), x.astype(dtype))
        return "conv2d" in operators(graph)

    assert not is_direct(64, 56)
    assert is_direct(256, 4) and is_direct(8, 56) and is_direct(64, 56, stride=2) and is_direct(64, 56, "f8")


def test_an_overridden_convolution_keeps_its_override(normal):
    x, weight = normal(1, 64, 56, 56), normal(64, 64, 3, 3)
    graph = topi.capture(lambda x: topi.conv2d(x, weight), x)
    with topi.conv2d.scoped("cpu", lambda *args, **kwargs: topi.conv2d.fdefault(*args, **kwargs)):
        assert operators(graph) == ["conv2d"]
