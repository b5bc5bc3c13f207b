import numpy as np
import pytest

import topi
from genericfunc import Target
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.test_windows import close, normal
from topi.onnx import InferenceError, dispatch, load


@pytest.fixture(autouse=True)
def _on_reference():
    with Target("reference"):
        yield


def standard(x, axes, eps=1e-5):
    x = x.astype(float)
    return ((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)).astype("f")


@pytest.mark.parametrize("shape", [(4,), (1,), (2, 1, 4), ()])
def test_a_layer_norm_broadcasts_its_scale_and_survives_a_large_mean(shape):
    x, scale = np.arange(24, dtype="f").reshape(2, 3, 4) + 1e5, np.asarray(normal(*shape, 1)[..., 0])
    y, mean, inverse = dispatch("LayerNormalization", [x, scale, scale], num_outputs=3)
    close(y, standard(x, -1) * scale + scale)
    close(mean, x.mean(-1, keepdims=True))
    close(inverse, np.full((2, 3, 1), 1.25**-0.5, "f"))


def test_norms_keep_symbolic_sizes():
    nodes = [
        node("InstanceNormalization", ["x", "s", "s"], ["y"]),
        node("RMSNormalization", ["x", "t"], ["z"]),
    ]
    inputs = [typed("x", ["n", "c", "w"]), typed("s", ["c"]), typed("t", ["w"])]
    module = topi.compile(load(model(nodes, inputs, ["y", "z"], opset=23)), "reference")
    for shape in [(2, 3, 4), (1, 2, 5)]:
        x, s, t = normal(*shape), normal(shape[1]), normal(shape[2])
        y, z = module(x, s, t)
        close(y, (standard(x, 2) + 1) * s[:, None])
        close(z, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * t)


def test_an_rms_norm_has_the_type_of_its_scale():
    (y,) = dispatch("RMSNormalization", [np.full(4, 300, "float16"), np.full(4, 1e6, "f")])
    close(y, np.full(4, 1e6, "f"))


def test_a_batch_norm_of_opset_7_may_have_statistics_for_each_element():
    x, p = normal(2, 3, 4), normal(3, 4)
    (y,) = dispatch("BatchNormalization", [x, p, p, p, p * p], {"spatial": 0, "epsilon": 1.0}, opset=7)
    close(y, (x - p) / np.sqrt(p * p + 1) * p + p)


def test_training_a_batch_norm_updates_its_statistics():
    x, one = normal(5), np.ones(1, "f")
    y, _, variance = dispatch("BatchNormalization", [x, *[one] * 4], {"training_mode": 1}, num_outputs=3)
    close(y, standard(x, 0) + 1)
    close(variance, 0.9 * one + 0.1 * x.var())


def test_a_group_norm_of_opset_18_scales_each_group():
    x, scale = normal(2, 6, 3), normal(2)
    (y,) = dispatch("GroupNormalization", [x, scale, scale], {"num_groups": 2}, opset=18)
    close(y, ((standard(x.reshape(2, 2, 9), 2) + 1) * scale[:, None]).reshape(x.shape))
    with pytest.raises(InferenceError, match="must have the shape"):
        dispatch("GroupNormalization", [x, scale, scale], {"num_groups": 2}, opset=21)


def test_an_even_local_response_reaches_further_up():
    x = np.array([[1, 2, 3]], "f")
    (y,) = dispatch("LRN", [x], {"size": 2, "alpha": 2.0, "beta": 1.0, "bias": 0.0})
    close(y, x / np.array([5, 13, 9], "f"))


@pytest.mark.parametrize(("opset", "dtype"), [(7, "float32"), (10, "bool"), (13, "bool")])
def test_dropout_keeps_everything(opset, dtype):
    y, mask = dispatch("Dropout", [x := normal(3)], opset=opset, num_outputs=2)
    assert np.array_equal(y, x) and y is not x and mask.dtype == dtype
    assert mask.tolist() == [opset >= 12] * 3  # Before that, ONNX Runtime's mask is zeros.
