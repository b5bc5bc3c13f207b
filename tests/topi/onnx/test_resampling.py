"""Resize and the samplers, beyond the standard's cases."""

import numpy as np
import onnx.parser
import pytest

import topi.onnx
from genericfunc import Target
from topi.onnx import InferenceError

X = np.random.default_rng(0).normal(size=(2, 2, 7, 10)).astype(np.float32)


def run(op_type, *inputs, opset=None, **attributes):
    with Target("reference"):
        return np.asarray(topi.onnx.dispatch(op_type, inputs, attributes, opset=opset)[0])


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_blending_is_pytorchs(torch, mode, antialias):
    options = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5} if antialias else {}
    found = run("Resize", X, None, None, np.array([2, 2, 11, 3]), mode=mode, **options)
    expected = torch.nn.functional.interpolate(
        torch.tensor(X), (11, 3), mode=f"bi{mode}", antialias=bool(antialias)
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_early_opsets_round_down_to_grow_and_up_to_shrink():
    x = np.arange(4, dtype=np.float32)
    assert run("Upsample", x, opset=7, scales=[1.5]).tolist() == [0, 0, 1, 2, 2, 3]
    assert run("Resize", x, np.float32([0.6]), opset=10).tolist() == [0, 2]
    assert run("Upsample", x[:2], np.float32([2]), opset=9, mode="linear").tolist() == [0, 0.5, 1, 1]


def test_a_scale_means_its_decimal():
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert run("Resize", np.arange(10), None, np.float32([0.6]), **options).tolist() == [0, 1, 3, 5, 6, 8]
    assert run("Resize", np.arange(10), None, np.float32([0.7])).shape == (7,)


def test_integers_round_and_saturate():
    x, scales = np.uint8([0, 0, 255, 255, 3]), np.float32([2])
    exact = run("Resize", x.astype(float), None, scales, mode="cubic")
    expected = exact.round().clip(0, 255).astype(np.uint8)
    np.testing.assert_array_equal(run("Resize", x, None, scales, mode="cubic"), expected, strict=True)


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 2.0), ("linear", 0.5), ("linear", 1.3)])
def test_sizes_stay_symbolic(torch, mode, scale):
    graph = topi.onnx.load(
        onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[n, 2, h, w] x) => (float[n, 2, a, b] y)
        <float[4] s = {{1, 1, {scale}, {scale}}}, int64[8] p = {{0, 0, 1, 1, 0, 0, 1, 1}}>
        {{ z = Pad<mode="reflect">(x, p)  y = Resize<mode="{mode}">(z, , s) }}""")
    )
    assert graph.nodes
    module = topi.compile(graph, "cpu" if scale == 1.3 else "reference")  # Its sizes come from floats.
    for x in (X, X[:1, :, :4, :5]):
        padded = torch.nn.functional.pad(torch.tensor(x), (1, 1, 1, 1), "reflect")
        expected = torch.nn.functional.interpolate(
            padded, scale_factor=scale, mode=mode.replace("linear", "bilinear")
        )
        np.testing.assert_allclose(module(x), expected, atol=1e-5)


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_grid_may_reach_far_outside(torch, mode, padding, align):
    grid = np.random.default_rng(1).uniform(-4, 4, (2, 5, 6, 2)).astype(np.float32)
    found = run("GridSample", X, grid, opset=16, mode=mode, padding_mode=padding, align_corners=align)
    expected = torch.nn.functional.grid_sample(
        torch.tensor(X), torch.tensor(grid), mode, padding, bool(align)
    )
    np.testing.assert_allclose(found, expected, atol=5e-5)


@pytest.mark.parametrize(("opset", "expected"), [(10, 2), (16, 1.5)])
def test_regions_shift_by_half_a_pixel_since_opset_16(opset, expected):
    ramp = np.tile(np.arange(5, dtype=np.float32), (1, 1, 5, 1))
    assert run("RoiAlign", ramp, np.float32([[1, 1, 3, 3]]), np.array([0]), opset=opset).item() == expected


def test_a_vast_region_costs_no_more_than_the_image():
    found = run("RoiAlign", np.ones((1, 1, 2, 2)), np.array([[-1e9, -1e9, 1e9, 1e9]]), np.array([0]))
    np.testing.assert_allclose(found, 16 / 4e18)


def test_region_pooling_takes_maxima_and_zero_outside(torch):
    rois = np.float32([[1, 2, 0, 14, 8], [0, 40, 40, 50, 50]])
    found = run("MaxRoiPool", X, rois, pooled_shape=[2, 3], spatial_scale=0.5)
    np.testing.assert_array_equal(
        found[0], torch.nn.functional.adaptive_max_pool2d(torch.tensor(X[1, :, :5, 1:8]), (2, 3))
    )
    assert not found[1].any()


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("Resize", [X], "exactly one"),
        ("Resize", [X, None, np.float32([2, 2])], "each of 4 axes"),
        ("Resize", [X, None, np.float32([1, 1, np.nan, 1])], "positive and finite"),
        ("Resize", [X[:0], None, None, np.array([1, 2, 7, 10])], "cannot take the size"),
        ("GridSample", [X, X], "a grid"),
        ("RoiAlign", [X, X[0, 0], np.array([0])], "regions"),
    ],
)
def test_mistakes_are_named(op_type, inputs, message):
    with pytest.raises(InferenceError, match=message):
        run(op_type, *inputs)
