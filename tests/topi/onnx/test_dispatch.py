import concurrent.futures

import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from topi.onnx import InferenceError, MissingKernelError, MixedDevicesError, dispatch


def test_it_gives_a_list_on_every_target(target, x):
    (y,) = outputs = dispatch("Add", [x, x[:1]])
    assert type(outputs) is list and np.array_equal(y, x + x[:1])


def test_strided_inputs_and_other_libraries_work(x, torch):
    assert np.array_equal(dispatch("Mul", [x.T, x.T[::-1]])[0], x.T * x.T[::-1])
    (y,) = dispatch("Add", [torch.from_numpy(x)] * 2)
    assert isinstance(y, torch.Tensor) and np.array_equal(y, 2 * x)


def test_attributes_and_values_that_decide_a_shape_are_in_the_key(x):
    for _ in range(2):
        for perm in ([0, 1], [1, 0]):
            assert np.array_equal(dispatch("Transpose", [x], {"perm": perm})[0], x.transpose(perm))
        shape = np.array([2, 6])
        assert dispatch("Reshape", [x, shape])[0].shape == (2, 6)
        shape[:] = 6, 2
        assert dispatch("Reshape", [x, shape])[0].shape == (6, 2)
        for fill in (1, 2):
            assert dispatch("ConstantOfShape", [shape], {"value": np.array([fill])})[0].sum() == 12 * fill


def test_changing_sizes_cost_few_compiles(builds):
    for n in range(1, 60):
        x = np.arange(2 * n, dtype="float64")
        assert np.array_equal(dispatch("Sub", [x, x[::-1].copy()])[0], x - x[::-1])
        assert np.array_equal(dispatch("Reshape", [x, np.array([n, 2])])[0], x.reshape(n, 2))
    assert builds() <= 8


def test_the_opset_is_the_calls_else_the_default(x):
    cube = x.reshape(2, 3, 2)
    whole, along = (dispatch("Softmax", [cube], {"axis": 1}, opset=opset)[0] for opset in (11, 13))
    assert np.allclose(whole.sum((1, 2)), 1) and np.allclose(along.sum(1), 1)
    assert np.array_equal(dispatch("Softmax", [cube], {"axis": 1})[0], along)
    topi.onnx.set_default_opset(11)
    try:
        assert np.array_equal(dispatch("Softmax", [cube], {"axis": 1})[0], whole)
    finally:
        topi.onnx.set_default_opset(None)
    with pytest.raises(ValueError, match="newer"):
        topi.onnx.set_default_opset(1000)


def test_several_outputs(x):
    assert [part.shape for part in dispatch("Split", [x, np.array([1, 2])])] == [(1, 4), (2, 4)]
    assert len(dispatch("Split", [x], {"axis": 1}, opset=13, num_outputs=4)) == 4
    assert len(dispatch("TopK", [x, np.array([2])])) == 2
    image, attributes = x[None, None], {"kernel_shape": [2, 2]}
    assert [len(dispatch("MaxPool", [image], attributes, num_outputs=count)) for count in (None, 2)] == [1, 2]
    with pytest.raises(InferenceError, match="num_outputs"):
        dispatch("Split", [x], opset=13)


def test_a_shape_may_depend_on_data(target):
    for data in ([0, 3, 0, 5], [1, 1, 1, 0], [0, 0, 0, 0]):
        assert np.array_equal(dispatch("NonZero", [np.array(data)])[0], np.nonzero(data))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda x: dispatch("Nope", [x], opset=17),
            MissingKernelError,
            r"Nope \(domain ai.onnx, opset 17, on cpu",
        ),
        (lambda x: dispatch("Add", [x, x], domain="a.b"), MissingKernelError, "domain a.b, opset 1,"),
        (lambda x: dispatch("Add", [x, x], opset=999), MissingKernelError, "newer"),
        (lambda x: dispatch("Add", [x, x], opset=6), MissingKernelError, "before opset 7"),
        (lambda x: dispatch("Gelu", [x], opset=13), MissingKernelError, "later opset"),
        (lambda x: dispatch("Cast", [x], {"to": 8}), MissingKernelError, "string"),
        (lambda x: dispatch("Add", [x, x.T], opset=14), InferenceError, r"Add .*opset 14, on cpu.*broadcast"),
        (lambda x: dispatch("Add", [x, x.astype(int)]), InferenceError, "one type"),
        (lambda x: dispatch("Add", [x]), InferenceError, "2 inputs"),
        (lambda x: dispatch("Add", [x, None, x]), InferenceError, "2 inputs"),
        (lambda x: dispatch("Transpose", [x], {"prem": [1, 0]}), InferenceError, "'perm'"),
        (lambda x: dispatch("Transpose", [x], {"perm": 1}), InferenceError, "INTS"),
        (lambda x: dispatch("Concat", [x]), InferenceError, "needs the attribute 'axis'"),
        (lambda x: dispatch("Reshape", [x, np.array([5, 5])]), InferenceError, "cannot take"),
        (lambda x: dispatch("Add", x), TypeError, "list"),
        (lambda x: dispatch("Add", [x, 1.0]), TypeError, "array"),
        (lambda x: dispatch("Gather", [x, np.array([3])]), IndexError, "outside"),
    ],
)
def test_mistakes(x, call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(x)
    assert isinstance(caught.value, genericfunc.Error)


@pytest.mark.opencl
def test_outputs_stay_on_the_device_and_mixing_devices_is_an_error(x):
    there = topi.asarray(x, "opencl")
    (y,) = dispatch("Reshape", [there, topi.asarray([4, 3], "opencl")])
    assert y.device is there.device and np.array_equal(y.numpy(), x.reshape(4, 3))
    with pytest.raises(MixedDevicesError, match=r"Add .*ai.onnx, opset 14, on opencl:0 and cpu"):
        dispatch("Add", [there, x], opset=14)


def test_a_plugin_adds_a_domain_and_replaces_a_converter_on_its_target(x):
    topi.onnx.register("Scale", domain="test.scaling")(lambda x, *, by=2.0: x * by)
    topi.onnx.register("Scale", domain="test.scaling", since=3)(lambda x, *, by=3.0: x * by)
    assert [
        dispatch("Scale", [x], domain="test.scaling", opset=opset)[0][0, 1] for opset in (2, 3, None)
    ] == [
        2,
        3,
        3,
    ]
    with pytest.raises(MissingKernelError, match="does not take"):
        dispatch("Scale", [x], {"times": 2}, domain="test.scaling")
    topi.onnx.register("Identity", key="negating")(lambda x: -x)
    with Target("cpu -device=negating"):
        assert np.array_equal(dispatch("Identity", [x])[0], -x)
    (y,) = dispatch("Identity", [x])
    assert np.array_equal(y, x) and not np.shares_memory(x, y)


def test_an_operators_override_reaches_a_warm_call_and_the_trace(x):
    dispatch("Add", [x, x])
    with topi.add.scoped("cpu", lambda a, b: topi.multiply(a, b)), genericfunc.trace() as calls:
        assert np.array_equal(dispatch("Add", [x, x])[0], x * x)
    assert (calls[-1].name, calls[-1].key) == ("topi.add", "cpu")


def test_many_threads_at_once():
    def work(n):
        x = np.arange(12 * (n % 3 + 1), dtype="int16")
        return np.array_equal(
            dispatch("Reshape", [dispatch("Add", [x, x])[0], np.array([-1, n % 4 + 1])])[0].ravel(), 2 * x
        )

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(200)))


def test_the_product_calls_no_other_runtime(python):
    script = """
        import sys, numpy as np, topi
        topi.onnx.dispatch("Mish", [np.ones(3, "f")])
        print([name for name in sys.modules if name.startswith(("onnxruntime", "onnx.reference"))])
    """
    assert python(script) == ["[]"]


def test_an_opset_that_only_the_installed_onnx_lacks_asks_for_a_later_one(x, monkeypatch):
    monkeypatch.setattr("onnx.defs.C.schema_version_map", lambda: {"": (1, 23)})
    with pytest.raises(MissingKernelError, match=r"24 .* newer than 23.*pip install --upgrade onnx"):
        dispatch("Neg", [x], opset=24)
