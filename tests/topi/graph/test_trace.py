import inspect

import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, Target
from schedules import te


def test_a_graph_has_typed_nodes_for_built_in_and_users_operators(double, x):
    def model(x, w):
        return topi.sum(double(x @ w, by=3) > 0, axis=1)

    graph = topi.capture(model, x, x.T)
    assert [node.operator for node in graph.nodes] == [topi.matmul, double, topi.greater, topi.sum]
    assert graph.nodes[1].arguments["by"] == 3
    assert str(graph).splitlines()[0].endswith("model(x: float32[3, 4], w: float32[4, 3]):")
    assert "greater: bool[3, 3] = topi.greater(double, 0)" in str(graph)
    assert "sum: int64[3] = topi.sum(greater, axis=1)" in str(graph)
    with Target("reference"):
        np.testing.assert_array_equal(graph(x, w=-x.T), model(x, -x.T), strict=True)


def test_a_drawing_has_an_arrow_for_each_read_and_quotes_names(x):
    dot = topi.capture(lambda x: {'a"b': topi.exp(x) + x}, x).dot()
    assert dot.startswith("digraph") and dot.count("->") == 4
    assert 'label="a\\"b"' in dot and 'label="float32[3, 4]"' in dot


def test_arrays_in_lists_and_dicts_are_inputs_and_outputs(x):
    def model(parts, weights, scale):
        return {"joined": topi.concat(parts) * scale, "both": weights["a"] + weights["b"]}

    graph = topi.capture(model, [x, x], {"a": x, "b": x}, scale=2)
    assert [each.name for each in graph.inputs] == ["parts[0]", "parts[1]", "weights[0]", "weights[1]"]
    assert graph.output_names == ("joined", "both")
    joined, both = topi.compile(graph, "reference")(x, x + 1, x + 2, x + 3)
    assert np.array_equal(joined, np.concatenate([x, x + 1]) * 2) and np.array_equal(both, 2 * x + 5)


def test_symbolic_sizes_are_inferred_and_usable_as_numbers(normal, agrees):
    def model(x):
        flat = topi.reshape(topi.concat([x, x]), (-1,))
        return (
            x.shape[0] * flat / x.shape[0],
            topi.arange(x.shape[0]) + topi.ones((x.shape[0],), dtype="int64"),
            x[1:],
        )

    graph = topi.capture(model, te.placeholder((te.var("n"), 4)))
    assert "n" in repr(graph.outputs[0])
    module = topi.compile(graph)
    for n in (1, 2, 33):
        agrees(module, model, normal(n, 4))
        with Target("reference"):
            agrees(graph, model, normal(n, 4))


def test_what_an_operator_needs_of_symbolic_sizes_is_tested_in_each_call(normal):
    module = topi.compile(topi.capture(lambda x: x[2] * 2, te.placeholder((te.var("n"), 4))))
    assert module(normal(3, 4)).shape == (4,)
    with pytest.raises(topi.ShapeError, match="n = 2"):
        module(normal(2, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: topi.max(x, axis=0),
        lambda x: topi.argmax(x, axis=0),
        lambda x: topi.max_pool1d(x.T, 3),
        lambda x: topi.conv1d(x.T[None], np.ones((1, 4, 3), "float32")),
        lambda x: topi.take(x, np.array([0]), axis=0),
    ],
)
def test_a_size_that_an_eager_call_refuses_is_refused_by_a_module(function, normal):
    with Target("reference"), pytest.raises((ValueError, IndexError)):
        function(normal(0, 4))
    module = topi.compile(topi.capture(function, te.placeholder((te.var("n"), 4))))
    with pytest.raises((topi.ShapeError, IndexError)):
        module(normal(0, 4))


def test_a_size_that_no_input_gives_is_refused():
    graph = topi.capture(topi.negative, te.placeholder((te.var("n") * 2,)))
    with pytest.raises(topi.ShapeError, match="'n' is not the size of any input"):
        topi.compile(graph, "reference")


@pytest.mark.parametrize("record", [topi.capture, lambda function, x: topi.jit(function)(x)])
def test_branching_on_a_value_is_an_error_that_points_at_the_line(record, x):
    def model(x):
        if topi.sum(x) > 0:
            return x
        return -x

    with pytest.raises(topi.CaptureError, match=r"topi\.where") as caught:
        record(model, x)
    assert f"{__file__}, line {inspect.getsourcelines(model)[1] + 1}" in str(caught.value)
    assert "if topi.sum(x) > 0:" in str(caught.value)


@pytest.mark.parametrize(
    "use",
    [
        float,
        np.asarray,
        np.sum,
        np.add.reduce,
        lambda x: x.numpy(),
        lambda x: 1 in x,
    ],
)
def test_what_needs_data_is_refused(use, x):
    with pytest.raises(topi.CaptureError, match="is being recorded"):
        topi.capture(use, x)


@pytest.mark.parametrize("transform", [topi.jit, topi.grad])
@pytest.mark.parametrize("method", ["reshape", "sum", "astype", "transpose", "cumsum"])
def test_a_method_of_numpy_is_refused_with_the_operator_to_use(transform, method, x):
    def model(x):
        assert not hasattr(x, method)
        return getattr(x, method)()

    with pytest.raises(
        topi.CaptureError, match=rf"(?s)test_trace.py, line .* no method '{method}'"
    ) as caught:
        transform(model)(x)
    assert callable(getattr(topi, str(caught.value).rpartition("topi.")[2].partition("(")[0]))


@pytest.mark.parametrize("use", [len, lambda x: len(list(x))])
def test_a_symbolic_length_is_known_once_the_graph_is_called(use, x):
    graph = topi.capture(lambda x: x * use(x), te.placeholder((te.var("n"), 4)))
    assert "traced when it is called" in str(graph) and np.array_equal(graph(x), x * len(x))


def test_a_real_array_as_out_is_refused_and_not_ignored(x):
    with pytest.raises(topi.CaptureError, match="out"):
        topi.capture(lambda y: topi.exp(y, out=x), x)


def test_a_leaked_value_is_refused_outside_and_in_another_graph(x):
    leaked = []
    topi.capture(lambda x: leaked.append(x + 1) or x, x)
    with pytest.raises(topi.CaptureError, match="no longer being recorded"):
        topi.exp(leaked[0])
    for function in (lambda x: x + leaked[0], lambda x: leaked[0]):
        with pytest.raises(topi.CaptureError, match="another graph"):
            topi.capture(function, x)


def test_an_array_that_the_function_finds_is_copied_as_it_is_at_each_use(x):
    buffer = np.zeros(4, "float32")

    def model(x):
        for step in (1, 1, 10):
            buffer[:] = step
            x = x + buffer
        return x

    graph = topi.capture(model, x)
    buffer[:] = 0
    assert np.array_equal(topi.compile(graph, "reference")(x), x + 12)
    assert str(graph).count("= constant") == 2


def test_numpys_operators_and_graphs_are_recorded_inside_a_capture(x):
    inner = topi.capture(lambda x: np.exp(x), x)
    graph = topi.capture(lambda y: x * inner(y) + topi.jit(topi.negative)(y), x)
    assert [node.operator for node in graph.nodes] == [topi.exp, topi.multiply, topi.negative, topi.add]


def test_a_numpy_function_keeps_the_dtype_of_an_array_with_no_axes(x, checked):
    checked(lambda x: np.array(2.0) * x, x, target="reference")


def test_keys_that_print_alike_stay_apart(x):
    result = topi.jit(lambda x: {1: x + 1, "1": x + 2})(x)
    assert np.array_equal(result[1], x + 1) and np.array_equal(result["1"], x + 2)


def test_mistakes_are_named(x):
    with pytest.raises(topi.CaptureError, match="graph instead"):
        topi.capture(lambda x: topi.compile(topi.capture(topi.exp, x), "reference")(x), x)
    with pytest.raises(ArgumentError, match="function of arrays"):
        topi.capture(x)
    with pytest.raises(ArgumentError, match="must return arrays"):
        topi.capture(lambda x: None, x)
    with pytest.raises(ArgumentError, match="Expected a graph"):
        topi.compile(topi.exp)
    with pytest.raises(topi.ShapeError):
        topi.capture(lambda x: x @ x, x)


def test_a_list_that_changes_after_a_call_is_recorded_as_it_was(normal, checked):
    def growing(x):
        parts, axes = [x, x + 1], [0]
        first, total = topi.concat(parts), topi.sum(x, axes)
        parts.append(x + 2)
        axes[0] = 1
        return first, total, topi.concat(parts)

    checked(growing, normal(3, 3))
