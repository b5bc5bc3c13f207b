"""Models with symbolic sizes take every size that is valid: in a general form, or else through a variant."""

import itertools
import pickle
import warnings

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import topi
from genericfunc import Target
from topi.onnx import load

END, SIZES = 2**63 - 1, (5, 0, 1, 2, 40)


def parsed(body, **constants):
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x, float[m] z) => (float[k] y)'
    proto = onnx.parser.parse_model(f"{header} {{ s = Shape(x) t = Shape(z) {body} }}")
    constants |= {"zero": [0], "one": [1], "two": [2], "back": [-1], "end": [END], "start": [-END]}
    proto.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in constants.items())
    return proto


def arrays(n, m):
    return np.arange(n, dtype="f") + 1, np.arange(m, dtype="f") * 10


CLAMPED = {
    "from the end": ("u = Neg(t) y = Slice(x, u, end)", lambda x, m: x[-m:]),
    "up to the end": ("u = Neg(t) y = Slice(x, zero, u)", lambda x, m: x[:-m]),
    "past the end": ("y = Slice(x, one, t)", lambda x, m: x[1:m]),
    "inner": ("y = Slice(x, one, back)", lambda x, m: x[1:-1]),
    "a difference": ("u = Sub(s, t) y = Slice(x, u, s)", lambda x, m: x[len(x) - m : len(x)]),
    "backward": ("y = Slice(x, t, start, zero, back)", lambda x, m: x[m::-1]),
    "every other": ("y = Slice(x, t, end, zero, two)", lambda x, m: x[m::2]),
    "chunk": (
        "u = Add(s, one) h = Div(u, two) w = Mul(h, two) y = Slice(x, h, w)",
        lambda x, m: np.array_split(x, 2)[1],
    ),
    "split": ("a, y = Split<num_outputs = 2>(x)", lambda x, m: np.array_split(x, 2)[1]),
    "range": (
        "r = Squeeze(t) q = Squeeze(s) d = Squeeze(one) i = Range(r, q, d) y = Cast<to = 1>(i)",
        lambda x, m: np.arange(m, len(x)),
    ),
}


@pytest.mark.parametrize("name", CLAMPED)
def test_bounds_are_clamped_so_that_even_a_copy_takes_every_size(name):
    body, expected = CLAMPED[name]
    with warnings.catch_warnings(action="error"):
        copy = pickle.loads(pickle.dumps(topi.compile(load(parsed(body)), "cpu")))
    for n, m in itertools.product(SIZES, SIZES):
        x, z = arrays(n, m)
        assert copy(x, z).tolist() == expected(x, m).tolist(), (n, m)


GUARDED = {
    "broadcast": "y = Add(x, z)",
    "expand": "y = Expand(x, t)",
    "a slice that broadcasts": "u = Slice(x, zero, t) y = Add(u, z)",
    "squeeze": "u = Unsqueeze(x, one) y = Squeeze(u)",
    "squeeze an axis": "y = Squeeze(x, zero)",
    "a computed 0 copies the axis": "y = Reshape(x, t)",
    "a computed 0 is empty": "u = Mul(s, t) y = Reshape<allowzero = 1>(x, u)",
    "a branch": "c = Less(s, t) y = If(c) <then_branch = a () => (float[k] p) { p = Neg(x) }, "
    "else_branch = b () => (float[k] q) { q = Abs(z) }>",
    "a maximum": "y = ReduceMax(x)",
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_size_that_breaks_a_guard_is_served_if_it_is_valid(name):
    proto = parsed(GUARDED[name])
    oracle, graph = ReferenceEvaluator(proto), load(proto)
    with Target("reference"):
        for call, (n, m) in itertools.product(
            (graph, topi.compile(graph)), itertools.product(SIZES[:4], repeat=2)
        ):
            x, z = arrays(n, m)
            try:
                (expected,) = oracle.run(None, {"x": x, "z": z})
            except (ValueError, TypeError):
                with pytest.raises(topi.ShapeError, match=r"cannot run with [nm] = \d"):
                    call(x, z)
            else:
                np.testing.assert_array_equal(call(x, z), expected, f"{n}, {m}", strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_a_pad_crops_or_grows_as_the_sizes_say(mode):
    graph = load(parsed(f'u = Sub(t, s) p = Concat<axis = 0>(zero, u) y = Pad<mode = "{mode}">(x, p)'))
    with Target("reference"):
        for call, (n, m) in itertools.product(
            (graph, topi.compile(graph)), [(5, 2), (2, 5), (1, 1), (3, 0), (1, 4)]
        ):
            x, z = arrays(n, m)
            assert call(x, z).tolist() == np.pad(x, (0, max(m - n, 0)), mode)[:m].tolist()


def test_a_slice_that_has_to_be_whole_is_a_guard_and_leaves_no_clamp():
    text = str(load(parsed("u = Slice(table, zero, s) y = Add(u, x)", table=np.ones(6, "f"))))
    assert "require n <= 6" in text and "min" not in text


def test_a_window_may_overhang_a_symbolic_axis():
    body = "u = Unsqueeze(x, axes) p = MaxPool<kernel_shape = [3], strides = [2]>(u) y = Reshape(p, back)"
    with Target("reference"):
        module = topi.compile(load(parsed(body, axes=[0, 1])))
        assert [module(*arrays(n, 1)).tolist() for n in (5, 2)] == [[3, 5], [2]]
