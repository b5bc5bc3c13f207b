"""Small random networks of every kind of convolution and pool, whole and in blocks, against `reference`."""

import os
import random

import attrs
import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import te
from targets.cpu import blocking
from tests.conftest import GPUS
from topi.graph.transforms import pipelines
from topi.overrides import winograd

COPIES = ("send", "fetch", "receive")
FIRST, COUNT = int(os.environ.get("RANDOM_LAYERS_FROM", "0")), 60 if os.environ.get("STRESS") else 6


class Network:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.rank = self.pick(1, 2, 2, 2, 3)
        sizes = [(23, 64, 70), (9, 14, 21, 26), (6, 7, 10)][self.rank - 1]
        self.x = self.array(self.pick(1, 2, 3), self.pick(3, 8, 16, 20), *self.each(*sizes))
        self.layers, y = [], self.x
        with Target("reference"):
            for _ in range(self.pick(1, 2, 3)):
                kinds = self.dense, self.dense, self.transposed, self.depthwise, self.pool, self.branches
                layer = self.pick(*kinds)(y.shape[1])
                try:
                    y = layer(y)
                except topi.ShapeError:  # The window does not fit.
                    continue
                self.layers.append(layer)

    def __call__(self, y):
        for layer in self.layers:
            y = layer(y)
        return y + 1

    def pick(self, *choices):
        return self.random.choice(choices)

    def each(self, *choices):
        return [self.pick(*choices) for _ in range(self.rank)]

    def array(self, *shape):
        return self.numbers.standard_normal(shape, "float32")

    def weight(self, *shape):
        return self.array(*shape) / float(np.sqrt(np.prod(shape[1:])))

    def call(self, name, *args, **kwargs):
        operator = getattr(topi, f"{name}{self.rank}d")
        finish = self.pick(topi.relu, topi.tanh, topi.positive)
        return lambda y: finish(operator(y, *args, **kwargs))

    def dense(self, channels):
        groups, filters = self.pick(1, 1, 1, 2 - channels % 2), self.pick(6, 16, 18, 40)
        weight = self.weight(filters, channels // groups, *self.each(1, 2, 3, 3, 3, 5))
        options = self.each(1, 1, 1, 2), self.each(0, 1, 1), self.each(1, 1, 1, 2), groups
        return self.call("conv", weight, self.pick(None, self.array(filters)), *options)

    def transposed(self, channels):
        groups, filters, stride = (
            self.pick(1, 1, 2 - channels % 2),
            self.pick(3, 8, 16),
            self.each(1, 2, 2, 3),
        )
        weight = self.weight(channels, filters, *self.each(1, 2, 3, 3, 4))
        options = stride, self.each(0, 1), [self.random.randrange(step) for step in stride], groups
        return self.call("conv_transpose", weight, self.array(filters * groups), *options, self.each(1, 1, 2))

    def depthwise(self, channels):
        weight = self.weight(channels, 1, *self.each(1, 3, 3, 5))
        return self.call(
            "conv", weight, self.array(channels), self.each(1, 1, 2), self.each(0, 1, 2), 1, channels
        )

    def pool(self, channels):
        size = self.each(2, 3)
        return self.call(self.pick("max_pool", "avg_pool"), size, self.each(1, 2), self.each(0, 1))

    def branches(self, channels):
        first = self.call("conv", self.weight(self.pick(5, 16), channels, *[1] * self.rank))
        second = self.call("conv", self.weight(16, channels, *[3] * self.rank), padding=1)
        keeps_input = self.pick(False, True)
        return lambda y: topi.concat([*[y][:keeps_input], first(y), second(y)], axis=1)


def check(seed):
    """In turn with this machine's vectors, and with the narrowest and the widest, in plain C."""
    network, facts = Network(seed), targets.facts("cpu")
    if seed % 3:
        facts = attrs.evolve(facts, vector_bytes=(16, 64)[seed % 2], features=frozenset())
    with targets.get_facts.scoped("cpu", lambda target: facts):
        module = topi.compile(topi.capture(network, network.x), "cpu")
    with Target("reference"):
        wanted = network(network.x)
    np.testing.assert_allclose(module(network.x), wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.fixture
def in_random_blocks(monkeypatch):
    """Cuts every pipeline however small, in blocks that need not divide it."""
    chosen, choose = [], random.Random(0)

    def lengths(pipeline):
        cuts, taken = {}, set()
        for axis in pipeline.consumer.op.axis:
            tried = (pipeline.cut(axis, length) for length in choose.sample(range(1, 13), 4))
            cut = next((cut for cut in tried if cut and taken.isdisjoint(cut.windows)), None)
            if cut and (axis.extent.variables or choose.random() < 0.7):
                cuts[axis] = cut.length
                taken.update(cut.windows)
        chosen.append(cuts)
        return cuts

    monkeypatch.setattr(blocking, "_stored_bytes", lambda pipeline: 1 << 40)
    monkeypatch.setattr(blocking, "_best_lengths", lengths)
    monkeypatch.setattr(winograd, "_WORTHWHILE", 100)
    return chosen


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
@pytest.mark.long
def test_a_random_network_agrees(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(FIRST + 1000, FIRST + 1000 + COUNT))
@pytest.mark.long
def test_a_random_network_agrees_in_any_blocks(seed, in_random_blocks):
    check(seed)


def test_a_large_convolution_keeps_its_temporaries_in_blocks(normal, checked):
    x, weight = normal(1, 16, 150, 142), normal(32, 16, 3, 3) / 12
    report = checked(lambda x: topi.relu(topi.conv2d(x, weight, padding=1)), x, tolerance=1e-4).report()
    assert report.choices[0].implementation == "winograd" and report.arena_bytes == 0


def test_blocks_serve_a_batch_of_any_size(normal, in_random_blocks):
    weight = normal(16, 8, 3, 3) / 8

    def network(x):
        return topi.conv_transpose2d(x, weight, stride=2)

    module = topi.compile(topi.capture(network, te.placeholder((te.var("n"), 16, 9, 7))), "cpu")
    for x in (normal(batch, 16, 9, 7) for batch in (1, 3, 0)):
        with Target("reference"):
            np.testing.assert_allclose(module(x), network(x), atol=1e-4)
    assert all(in_random_blocks) and in_random_blocks


@pytest.mark.parametrize(
    ("size", "stride", "chosen"), [(3, 1, "phases_by_winograd"), (3, 2, "phases_directly")]
)
@pytest.mark.long
def test_a_transposed_convolution_takes_the_fastest_algorithm_that_is_exact(normal, size, stride, chosen):
    x, weight = normal(1, 32, 24, 24), normal(32, 32, size, size)

    def compiled():
        return topi.compile(topi.capture(lambda x: topi.conv_transpose2d(x, weight, stride=stride), x), "cpu")

    assert compiled().report().choices[0].implementation == chosen
    weight[3, 4, 0, 0] = np.inf
    found = compiled()(abs(x))
    assert not np.isnan(found).any() and np.isinf(found).sum() == 24 * 24


def test_layers_with_a_large_value_between_them_share_one_kernel(normal, checked, monkeypatch):
    monkeypatch.setattr(pipelines, "_CACHES", 1)
    x, wide, depth, narrow = (
        normal(1, 8, 96, 90),
        normal(96, 8, 1, 1),
        normal(96, 1, 3, 3),
        normal(8, 96, 1, 1),
    )

    def inverted_residual(x):
        y = topi.relu(topi.conv2d(topi.relu(topi.conv2d(x, wide)), depth, padding=1, groups=96))
        return topi.conv2d(y, narrow) + x

    report = checked(inverted_residual, x, tolerance=1e-4).report()
    assert len(report.kernels) == 1 and report.arena_bytes == 0


@pytest.mark.parametrize("kind", ["cpu", *GPUS])
def test_the_parts_of_a_concatenation_are_computed_in_place(normal, checked, kind):
    x, weights = normal(2, 4, 5, 6), [normal(4, 4 * count, 1, 1) for count in (1, 2, 3)]

    def densely_connected(x):
        features = [x]
        for weight in weights:
            features.append(topi.conv2d(topi.relu(topi.concat(features, axis=1)), weight))
        return topi.concat(features, axis=1)

    def in_two_orders(x):
        first, second = topi.conv2d(x, weights[0]), topi.max_pool2d(x, 3, 1, 1)
        inner = topi.concat([first, x], axis=1)
        return topi.concat([inner, second], axis=1), topi.concat([second, first, second], axis=-1), first

    steps = [step.name for step in checked(densely_connected, x, target=kind).profile(x).steps]
    assert [name for name in steps if "conv" not in name and not name.startswith(COPIES)] == ["a copy of x"]
    checked(in_two_orders, x, target=kind)


def test_a_module_with_parts_in_place_saves_and_serves_any_batch(normal, agrees, tmp_path):
    weights = normal(5, 4, 1, 1), normal(3, 4, 3, 3), normal(2, 8, 1, 1)

    def fire(x):
        both = topi.concat([topi.conv2d(x, weights[0]), topi.conv2d(x, weights[1], padding=1)], axis=1)
        return topi.conv2d(both, weights[2])

    graph = topi.capture(fire, te.placeholder((te.var("n"), 4, te.var("h"), 6)))
    topi.compile(graph, "cpu").save(tmp_path / "fire.topi")
    module = topi.load(tmp_path / "fire.topi")
    assert not any("concat" in kernel.name for kernel in module.report().kernels)
    for shape in ((1, 4, 3, 6), (3, 4, 7, 6), (0, 4, 2, 6)):
        agrees(module, fire, normal(*shape))


def loops_of(operator, *args, **kwargs):
    with Target("cpu"):
        return str(operator.explain(*args, **kwargs).loops)


def test_a_padded_pool_reduces_whole_rows_first_and_makes_no_padded_copy(normal):
    x = normal(2, 3, 9, 40, 70)
    x[1, 2, 4, 7, 69] = np.nan
    for pool in (topi.avg_pool3d, topi.max_pool3d):
        assert ".rows" in (loops := loops_of(pool, x, 3, 2, 1)) and "temporary" not in loops
        with Target("reference"):
            wanted = pool(x, 3, 2, 1)
        np.testing.assert_allclose(pool(x, 3, 2, 1), wanted, atol=1e-6)


@pytest.mark.parametrize(("size", "stride", "is_separated"), [(9, 2, True), (8, 8, True), (40, 40, False)])
def test_a_large_window_is_separated_unless_its_results_are_too_few_for_a_vector(
    normal, size, stride, is_separated
):
    x = normal(2, 3, 45, 131)
    x[1, 2, 7, 69] = np.nan
    for pool in (topi.avg_pool2d, topi.max_pool2d):
        assert (".rows" in loops_of(pool, x, size, stride)) == is_separated
        with Target("reference"):
            wanted = pool(x, size, stride)
        np.testing.assert_allclose(pool(x, size, stride), wanted, atol=1e-6)


def test_a_depthwise_convolution_with_channels_last_reads_its_weights_as_vectors(normal):
    x, weight = normal(1, 9, 11, 24).transpose(0, 3, 1, 2), normal(24, 1, 3, 3)
    module = topi.compile(
        topi.capture(lambda x: topi.sum(topi.conv2d(x, weight, groups=24), (2, 3)), x), "cpu"
    )
    with Target("reference"):
        np.testing.assert_allclose(module(x), topi.sum(topi.conv2d(x, weight, groups=24), (2, 3)), atol=1e-4)
    (step, *_) = module._engine("a test").program.steps
    assert [array.shape[-1].value for array in step.executable.arrays if array.name == "weight.packed"] == [
        24
    ]


def test_the_statistics_of_a_group_norm_run_along_memory(normal):
    assert "total.fold" in loops_of(topi.group_norm, normal(40, 8, 500), 4)
