"""Convolutions and pools."""

import numpy as np
import pytest

import topi
from genericfunc import Target
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import since
from topi.onnx import InferenceError, dispatch, load


@pytest.fixture(autouse=True)
def _on_reference():
    with Target("reference"):
        yield


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def close(ours, theirs):
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-4, atol=1e-5, strict=True)


def test_a_network_records_the_public_operators():
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[0, 1, 1, 0]),
        node("BatchNormalization", ["a", "s", "s", "s", "s"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[3, 3], pads=[1] * 4),
        node("AveragePool", ["c"], ["y"], kernel_shape=[2, 2]),
    ]
    graph = load(model(nodes, [typed("x", ["n", 2, "h", "w"])], w=normal(3, 2, 3, 3), s=np.ones(3, "f")))
    names = [call.operator.name for call in graph.nodes]
    assert names == ["topi.conv2d", "topi.batch_norm", "topi.max_pool2d", "topi.avg_pool2d"]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (2, 3), (4, 1)])
def test_same_padding_follows_a_symbolic_length(torch, auto_pad, taps, stride):
    functional, w = torch.nn.functional, normal(1, 1, taps)
    window = {"auto_pad": auto_pad, "strides": [stride], "kernel_shape": [taps]}
    nodes = [
        node("Conv", ["x", "w"], ["y"], **window),
        node("MaxPool", ["x"], ["greatest"], **window),
        node("AveragePool", ["x"], ["mean"], **window),
    ]
    proto = model(nodes, [typed("x", ["n", 1, "length"])], ["y", "greatest", "mean"], w=w)
    module = topi.compile(load(proto), "reference")
    for length in (6, 7, 8):
        x, total = normal(2, 1, length), max((-(-length // stride) - 1) * stride + taps - length, 0)
        ends = (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]
        windows = functional.pad(torch.from_numpy(x), ends, value=np.nan).unfold(2, taps, stride).numpy()
        expected = np.nansum(windows * w[0], -1), np.nanmax(windows, -1), np.nanmean(windows, -1)
        for ours, theirs in zip(module(x), expected, strict=True):
            close(ours, theirs)


def test_a_convolution_may_have_four_axes():
    x, w = normal(1, 1, 3, 3, 3, 3), normal(1, 1, 2, 2, 2, 2)
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3, 4, 5))
    close(dispatch("Conv", [x, w])[0], (windows * w[0, 0]).sum((-1, -2, -3, -4)))


def test_a_transposed_convolution_is_cropped_to_its_output_shape(torch):
    x, w = normal(1, 2, 4), normal(2, 3, 3)
    whole = torch.conv_transpose1d(torch.from_numpy(x), torch.from_numpy(w), stride=2).numpy()
    for attributes, part in [
        ({"output_shape": [8]}, slice(1, None)),
        ({"auto_pad": "SAME_UPPER"}, slice(8)),
        ({"pads": [0, 3]}, slice(6)),
    ]:
        close(dispatch("ConvTranspose", [x, w], {"strides": [2], **attributes})[0], whole[..., part])


def test_valid_pooling_has_the_same_size_with_ceil_mode():
    window = {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1}
    assert dispatch("MaxPool", [normal(1, 1, 5)], window)[0].shape == (1, 1, 2)


def test_an_overhang_is_counted_as_padding_only_when_dilated():
    x = np.ones((1, 1, 8), "f")
    window = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    close(dispatch("AveragePool", [x], window)[0], x[..., :4])
    close(dispatch("AveragePool", [x], {**window, "dilations": [2]})[0], np.array([[[1, 1, 2 / 3]]], "f"))


def test_unpooling_undoes_pooling_in_every_sample_and_channel():
    x, window = normal(2, 3, 5, 4), {"kernel_shape": [2, 2], "strides": [2, 2]}
    greatest, places = dispatch("MaxPool", [x], window, num_outputs=2)
    assert np.array_equal(x.ravel()[places], greatest)
    (y,) = dispatch("MaxUnpool", [greatest, places, np.array(x.shape)], window)
    assert np.array_equal(y, np.where(np.isin(x, greatest), x, 0))
    with pytest.raises(IndexError):
        dispatch("MaxUnpool", [greatest, places + x.size], window)


def test_lp_pools_of_halves_do_not_overflow():
    x = np.full((1, 1, 4), -300, "float16")
    assert dispatch("GlobalLpPool", [x])[0].tolist() == [[[600]]]
    assert dispatch("LpPool", [x], {"kernel_shape": [4]})[0].tolist() == [[[600]]]


def test_deforming_by_whole_steps_shifts_the_input(torch):
    x, w, offset = normal(1, 4, 7), normal(2, 2, 3), np.ones((1, 6, 5), "f")
    shifted = torch.from_numpy(np.pad(x[..., 1:], [(0, 0), (0, 0), (0, 1)]))
    groups = {"group": 2, "offset_group": 2}
    close(
        dispatch("DeformConv", [x, w, offset], groups)[0],
        torch.conv1d(shifted, torch.from_numpy(w), groups=2),
    )
    assert not dispatch("DeformConv", [x, w, offset * 1e30], groups)[0].any()


@since(27)
def test_a_causal_convolution_in_chunks_is_the_whole():
    x, w, state, parts = normal(1, 2, 7), normal(2, 1, 3), None, []
    for chunk in np.split(x, [1, 1, 5], axis=2):
        y, state = dispatch("CausalConvWithState", [chunk, w, None, state], {"dilation": 2})
        parts.append(y)
    close(np.concatenate(parts, 2), dispatch("CausalConvWithState", [x, w], {"dilation": 2})[0])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"pads": [1]}, "'pads' takes 2"),
        ({"strides": [0]}, "'strides' takes"),
        ({"auto_pad": "SAME"}, "SAME_UPPER"),
        ({"auto_pad": "VALID", "pads": [1, 1]}, "together"),
        ({"kernel_shape": [2]}, "kernel_shape"),
        ({"dilations": [9]}, "does not fit"),
    ],
)
def test_bad_windows_are_named(attributes, message):
    with pytest.raises(InferenceError, match=message):
        dispatch("Conv", [normal(1, 1, 5), normal(1, 1, 3)], attributes)
