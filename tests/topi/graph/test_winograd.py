import re

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import te
from topi.graph.transforms.binding import binding_of
from topi.overrides import winograd


def uses_winograd(graph):
    with Target("cpu"):
        return any(binding_of(node).chosen.name == "winograd" for node in graph.nodes)


@pytest.mark.parametrize(("side", "error"), [(2, 2e-6), (4, 2e-5)])
@pytest.mark.parametrize(("shape", "padding"), [((2, 16, 13, 10), 1), ((1, 19, 8, 9), ((0, 2), (2, 1)))])
def test_it_keeps_to_its_stated_error(normal, monkeypatch, side, error, shape, padding):
    monkeypatch.setattr(winograd, "_best_points", lambda *_: side + 2)
    x, weight, bias = normal(*shape), normal(21, shape[1], 3, 3), normal(21)
    graph = topi.capture(lambda x: topi.relu(topi.conv2d(x, weight, bias, padding=padding)), x)
    assert uses_winograd(graph)
    with Target("reference"):
        wanted = topi.relu(topi.conv2d(*(each.astype(float) for each in (x, weight, bias)), padding=padding))
    assert np.abs(topi.compile(graph, "cpu")(x) - wanted).max() <= error * wanted.max()


@pytest.mark.parametrize(
    ("space", "window", "options"),
    [
        ((41,), (2,), {}),
        ((12, 13), (5, 4), {}),
        ((7, 9, 11), (3, 2, 3), {}),
        ((13, 12), (3, 3), {"stride": (2, 1)}),
    ],
)
@pytest.mark.long
def test_other_ranks_and_filters_keep_to_that_error(normal, monkeypatch, space, window, options):
    monkeypatch.setattr(winograd, "_best_points", lambda *_: 6)
    x, weight, conv = normal(2, 16, *space), normal(17, 16, *window), getattr(topi, f"conv{len(space)}d")
    x[1, 3].flat[20] = np.inf
    graph = topi.capture(lambda x: conv(x, weight, padding=1, **options), x)
    assert uses_winograd(graph)
    with Target("reference"):
        wanted = conv(x.astype(float), weight.astype(float), padding=1, **options)
    np.testing.assert_allclose(topi.compile(graph, "cpu")(x), wanted, rtol=0, atol=2e-5 * wanted[0].max())


def in_float64(x, weight):
    wide = np.pad(x.astype(float), ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(wide, (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        return np.einsum("nchwij,fcij->nfhw", windows, weight.astype(float))


@pytest.mark.parametrize("side", [2, 4])
def test_an_output_depends_only_on_the_pixels_that_it_reads(normal, monkeypatch, side):
    monkeypatch.setattr(winograd, "_best_points", lambda *_: side + 2)
    plain, weight = normal(2, 16, 11, 13), normal(19, 16, 3, 3) / 12
    graph = topi.capture(lambda x: topi.conv2d(x, weight, padding=1), plain)
    assert uses_winograd(graph)
    module = topi.compile(graph, "cpu")

    def check(x):
        found, wanted = module(x), in_float64(x, weight)
        is_finite = np.isfinite(wanted)
        np.testing.assert_array_equal(found[~is_finite], wanted[~is_finite])
        assert (
            abs(found[is_finite] - wanted[is_finite]) <= 2e-5 * in_float64(abs(x), abs(weight))[is_finite]
        ).all()

    for value in (np.inf, -np.inf, np.nan, 3e38, 1e8, 1e4, 100, 30):
        for row, column in ((5, 6), (4, 4), (0, 0), (10, 12)):
            (x := plain.copy())[1, 3, row, column] = value
            check(x)
    check(plain * 1e37)
    check(plain * (np.arange(13) > 5))
    check(plain * 10 ** -np.arange(11, dtype="float32")[:, None])


def test_weights_for_which_the_direct_method_is_exact_or_safer_keep_it(normal):
    x, dense = normal(1, 32, 28, 28), normal(32, 32, 3, 3)
    in_blocks = dense * (np.arange(32)[:, None] // 16 == np.arange(32) // 16)[..., None, None]
    one_mask = np.concatenate([np.ones_like(dense[:1]), dense[1:]])

    def is_direct(weight, padding=1):
        return not uses_winograd(topi.capture(lambda x: topi.conv2d(x, weight, padding=padding), x))

    assert not is_direct(dense) and not is_direct(np.concatenate([dense[:1] * 0, dense[1:]]))
    assert all(map(is_direct, [np.rint(dense * 1e4), np.rint(dense * 4) / 16, one_mask, in_blocks]))
    causal, lopsided = np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]]), np.float32([1e6, 1, 1])
    assert is_direct(dense * causal) and is_direct(dense * lopsided)
    assert is_direct(dense * 1e30) and is_direct(dense * np.inf) and is_direct(dense, padding=3)


def test_it_is_chosen_only_where_it_gains(normal):
    def is_direct(channels, size, dtype="float32", **options):
        x, weight = normal(1, channels, size, size), normal(channels, channels, 3, 3)
        graph = topi.capture(lambda x: topi.conv2d(x, weight.astype(dtype), **options), x.astype(dtype))
        return not uses_winograd(graph)

    assert not is_direct(64, 56)
    assert is_direct(256, 4) and is_direct(8, 56) and is_direct(64, 56, stride=2) and is_direct(64, 56, "f8")


def test_an_overridden_convolution_keeps_its_override(normal):
    x, weight = normal(1, 64, 56, 56), normal(64, 64, 3, 3)
    graph = topi.capture(lambda x: topi.conv2d(x, weight), x)
    with topi.conv2d.scoped("cpu", lambda *args, **kwargs: topi.conv2d.fdefault(*args, **kwargs)):
        assert not uses_winograd(graph)
    topi.conv2d.register_schedule("cpu", te.create_schedule)
    try:
        assert not uses_winograd(graph)
    finally:
        topi.conv2d.unregister("cpu", "create_schedule")


def test_explain_says_why_an_eager_call_does_without_it(normal):
    (passed_over,) = topi.conv2d.explain(normal(1, 2, 3, 3), normal(2, 2, 3, 3)).rejected
    assert passed_over.name == "winograd" and "constants of a module" in passed_over.reason


def test_layers_of_one_shape_are_judged_by_their_own_weights_after_folding(normal, monkeypatch, checked):
    monkeypatch.setattr(winograd, "_best_points", lambda *_: 4)
    weights = [normal(16, 16, 3, 3) / 12, np.rint(normal(16, 16, 3, 3)) / 16, normal(16, 16, 3, 3) / 12]
    mean, variance = normal(16), 1 + normal(16) ** 2

    def network(x):
        for weight in weights:
            x = topi.conv2d(x, weight, padding=1)
        return topi.batch_norm(x, mean, variance)

    choices = checked(network, normal(1, 16, 4, 4), tolerance=1e-4).report().choices
    assert [choice.implementation for choice in choices] == ["winograd", "conv2d", "winograd"]


def test_its_last_kernel_takes_the_epilogue_and_its_temporaries_share_memory(normal, monkeypatch, checked):
    monkeypatch.setattr(winograd, "_best_points", lambda *_: 4)
    x, weight, bias = normal(1, 16, 15, 16), normal(16, 16, 3, 3) / 12, normal(16)
    module = checked(lambda x: topi.relu(topi.conv2d(x, weight, bias, padding=1) + x), x, tolerance=1e-4)
    assert re.search(r"_tiles_\d+\n.* kernel_conv2d_add_relu_relu_\d+\n", str(module.report()))
    points = 4 * (8 * 8) * (4 * 4) * 16  # The transformed input has these bytes, and so have the products.
    assert module.report().arena_bytes < 2.5 * points
