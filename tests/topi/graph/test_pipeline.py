import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, Target
from schedules import te
from topi.graph import passes
from topi.graph.transforms.cse import share_common_subexpressions
from topi.graph.transforms.dce import remove_dead_code
from topi.graph.transforms.fold import fold_constants
from topi.graph.transforms.layout import choose_layouts
from topi.graph.transforms.peephole import fold_batch_norms


def operators(graph):
    return [node.operator.__name__ for node in graph.nodes]


def test_dead_code_is_dropped(x):
    assert operators(remove_dead_code(topi.capture(lambda x: [topi.exp(x) + 1, -x][1], x))) == ["negative"]


def test_equal_calls_are_shared_and_those_that_only_compare_equal_are_not(x):
    def model(x):
        return topi.exp(x) + 1, topi.exp(x) + 1, x * 0.0, x * -0.0, x * 0, x * False

    graph = share_common_subexpressions(topi.capture(model, x))
    assert operators(graph) == ["exp", "add", *["multiply"] * 4]


def test_constants_are_folded_as_kernels_compute_them():
    a, b, zeros = np.array([-7, 7, -7, 1]), np.array([2, -2, -2, 0]), np.zeros(4, "int64")
    inner = topi.capture(lambda a, b: a // b, a, b)
    graph = topi.capture(lambda a, b, x: a // b + x, a, b, zeros)
    known = dict(zip(graph.inputs, (a, b), strict=False))
    graph = graph.rewritten(
        lambda node: node.reading(
            {each: topi.graph.Value("c", (4,), "int64", None, known[each]) for each in known}
        )
    )
    assert operators(folded := fold_constants(graph)) == ["add"]
    assert folded.nodes[0].inputs[0].constant.tolist() == topi.compile(inner)(a, b).tolist() == [-4, -4, 3, 0]


def convolution_and_norm(normal, *, also=lambda y: (), variance=1.0):
    weight, bias, mean, scale = normal(16, 3, 3, 3), normal(16), normal(16), normal(16)
    variances = np.full(16, variance, "float32")

    def model(x):
        y = topi.conv2d(x, weight, bias)
        return topi.relu(topi.batch_norm(y, mean, variances, scale, bias, eps=1e-3)), *also(y)

    return model


def test_a_batch_norm_is_folded_into_a_convolution_that_nothing_else_reads(normal, agrees):
    x = normal(1, 3, 5, 5)
    for also, left in [(lambda y: (), 0), (lambda y: (y,), 1), (lambda y: (-y,), 1)]:
        model = convolution_and_norm(normal, also=also)
        graph = fold_batch_norms(topi.capture(model, x))
        assert operators(graph).count("batch_norm") == left
        agrees(topi.compile(graph, "reference"), model, x)


def test_convolution_norm_and_relu_are_one_kernel_under_all_their_names(normal, checked):
    (kernel,) = checked(convolution_and_norm(normal), normal(1, 3, 8, 8)).report().kernels
    assert kernel.name == "conv2d + batch_norm + relu"


def test_channels_are_last_between_convolutions_and_no_kernel_converts_or_packs(normal, checked):
    first, second, x = normal(32, 3, 3, 3) / 4, normal(32, 32, 3, 3) / 16, normal(1, 3, 16, 16)

    def model(x):
        return topi.conv2d(topi.relu(topi.conv2d(x, first)), second)

    graph = topi.capture(model, x)
    with Target("cpu"):
        for each in passes():
            graph = each(graph)
    assert graph.orders[graph.nodes[0].outputs[0]] == (0, 2, 3, 1) and graph.outputs[0] not in graph.orders
    module = checked(model, x)
    assert len(module.report().kernels) == 2 and module(x).flags.c_contiguous


def test_a_layout_follows_its_axes_through_an_operator_that_permutes_them(normal):
    @topi.operator
    def doubled_with_channels_second_last(x):
        n, c, h, w = x.shape
        return te.compute((n, h, c, w), lambda b, y, k, z: 2 * x[b, k, y, z])

    channels_last = normal(2, 5, 6, 3).transpose(0, 3, 1, 2)
    graph = topi.capture(lambda x: -doubled_with_channels_second_last(x), channels_last)
    with Target("cpu"):
        assert choose_layouts(graph).orders[graph.nodes[0].outputs[0]] == (0, 1, 3, 2)


def test_a_plugin_adds_a_pass_for_its_target(x):
    def to_products(graph):
        return graph.rewritten(
            lambda node: node.inputs[0] * node.inputs[0] if node.operator is topi.square else None
        )

    graph = topi.capture(lambda x: topi.square(x) + 1, x)
    with passes.scoped("cpu", lambda: [to_products, *passes.fdefault()]):
        module, other = topi.compile(graph, "cpu"), topi.compile(graph, "reference")
    assert [(each.node, each.operator) for each in module.report().choices] == [
        ("square", "topi.multiply"),
        ("add", "topi.add"),
    ]
    assert other.report().choices[0].operator == "topi.square"
    assert np.array_equal(module(x), x * x + 1)


def test_a_pass_that_changes_a_type_or_gives_no_graph_is_refused(x):
    graph = topi.capture(topi.exp, x)
    for rule in (lambda node: node.inputs[0] > 0, lambda node: node.inputs[0].T):
        with pytest.raises(ArgumentError, match="types must be the same"):
            graph.rewritten(rule)
    with (
        passes.scoped("cpu", lambda: [lambda graph: None]),
        pytest.raises(ArgumentError, match="must return"),
    ):
        topi.compile(graph)


def test_a_pass_cannot_change_a_symbolic_size_unseen(normal):
    graph = topi.capture(topi.exp, te.placeholder((te.var("n"),)))
    with pytest.raises((ArgumentError, topi.ShapeError)):
        topi.compile(graph.rewritten(lambda node: topi.concat([node.inputs[0]] * 2)), "reference")(normal(3))


def test_three_thousand_nodes_meet_no_recursion_limit():
    def model(x):
        for _ in range(1000):
            x = topi.flip(x + 1) ^ 5
        return x

    x = np.arange(6)
    graph, expected = topi.capture(model, x), x
    for _ in range(1000):
        expected = (expected + 1)[::-1] ^ 5
    module = topi.compile(graph)
    assert len(graph.nodes) == 3000 and np.array_equal(module(x), expected)
    assert len(str(graph).splitlines()) > 3000 and graph.dot() and module.report().dot()


def test_a_spelled_out_log_softmax_keeps_the_digits_of_a_probability_near_one():
    def log_softmax(x):
        shifted = x - topi.max(x, 1, keepdims=True)
        return shifted - topi.log(topi.sum(topi.exp(shifted), 1, keepdims=True))

    x = np.array([[0, -30, -31], [2, 2, -np.inf], [np.nan, 0, 1]], "float32")
    expected = [[-np.exp(-30) - np.exp(-31), -30, -31], [-np.log(2), -np.log(2), -np.inf], [np.nan] * 3]
    np.testing.assert_allclose(topi.jit(log_softmax)(x), expected, rtol=1e-6)


def test_a_pass_can_ask_whether_an_override_runs_inside_a_node(x):
    (node,) = topi.capture(topi.linear, x, x).nodes
    with Target("cpu"):
        assert not topi.graph.is_overridden(node)
        with topi.matmul.scoped("cpu", lambda a, b: topi.matmul(a, b)):
            assert topi.graph.is_overridden(node)
