import ml_dtypes
import numpy as np
import pytest

import topi
from schedules import te


def layer_norm(x, y):
    centred = x - topi.mean(x, axis=-1, keepdims=True)
    return centred / topi.sqrt(topi.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * y[0] + y[1]


def softmax(x, y):
    powers = topi.exp(x - topi.max(x, axis=-1, keepdims=True))
    return powers / topi.sum(powers, axis=-1, keepdims=True)


ONE_KERNEL = {
    "bias, GELU and residual": lambda x, y: topi.gelu(x + y[0]) + y,
    "a diamond": lambda x, y: (z := topi.exp(x)) * topi.tanh(z),
    "views in a chain": lambda x, y: topi.reshape((x + y).T, (-1,))[::2] * 2,
    "into a reduction": lambda x, y: topi.sum((x - y) ** 2, axis=1),
    "out of a reduction": lambda x, y: topi.sqrt(topi.abs(topi.sum(x, axis=1))) + 1,
    "into and out of columns": lambda x, y: topi.tanh(topi.max(x * y, axis=0)),
    "a layer norm": layer_norm,
    "a softmax": softmax,
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel(name, normal, checked):
    assert len(checked(ONE_KERNEL[name], normal(24, 64), normal(24, 64)).report().kernels) == 1


def test_an_epilogue_joins_its_product_and_the_weights_are_packed_beforehand(normal, checked):
    first, second, bias = normal(64, 96) / 8, normal(64, 96) / 8, normal(96)
    module = checked(lambda x: topi.linear(topi.gelu(x @ first + bias), second) + x, normal(48, 64))
    assert [each.name for each in module.report().kernels] == ["matmul + add + gelu", "linear + add_1"]


def test_a_product_shallower_than_its_tile_serves_any_batch(target, normal, agrees):
    weight = normal(4, 64)
    module = topi.compile(topi.capture(lambda x: x @ weight, te.placeholder((te.var("n"), 34, 4))))
    agrees(module, lambda x: x @ weight, normal(3, 34, 4))


def test_a_value_that_is_also_an_output_is_stored(normal, checked):
    weight = normal(8, 8)
    checked(lambda x: (y := x @ weight, z := topi.relu(y), z + y), normal(4, 8))


@pytest.mark.parametrize("half", ["float16", ml_dtypes.bfloat16])
def test_a_cast_that_the_user_wrote_survives(half, target):
    x = np.float32([1.0001, 70000, 1e-9, 257.3])
    function = topi.jit(lambda x: topi.astype(topi.astype(x * 1, half), "float32") - x)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(function(x), x.astype(half).astype("float32") - x, strict=True)


def test_half_types_stay_narrow_and_are_summed_wide():
    result = topi.jit(lambda x: topi.sum(x * 2.0 - 1) * 0.5)(np.ones(4096, "float16"))
    assert result.dtype == "float16" and result == 2048


def test_narrow_integers_wrap_between_fused_operators(checked):
    x = np.int8([127, -128, 100, -7])
    checked(lambda x: topi.astype((x + x) // 2, "int32") + topi.astype(abs(x) > 0, "int32") + -x % 3, x)


def test_nan_and_infinity_pass_through(checked):
    x = np.float32([[np.nan, 3, 5], [-np.inf, 0, 0], [np.inf, 1, -0.0]])
    checked(
        lambda x: (topi.max(topi.maximum(x, 2), axis=1), topi.softmax(x - 1) + 0, topi.divide(1, x * 1)), x
    )


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0)])
def test_empty_arrays_and_those_with_no_axes_work(shape, checked, normal):
    checked(
        lambda x: (topi.sum(topi.add(x, 1)), topi.multiply(x, 2), *([x @ x.T + 1] if shape else [])),
        normal(*shape),
    )


def test_an_index_from_data_is_checked_and_the_module_works_afterwards(target, x):
    module = topi.compile(topi.capture(lambda x, at: topi.exp(x)[at + 1] * 0 + 1, x, np.array([0, 1])))
    for _ in range(2):
        with pytest.raises(IndexError, match="take"):
            module(x, np.array([0, 2]))
        assert (module(x, np.array([0, -4])) == 1).all()


def test_names_are_only_text(x):
    @topi.operator(name="a*/b größe")
    def odd(kernel, int):
        return te.compute(kernel.shape, lambda *at: kernel[at] + int[at])

    module = topi.compile(topi.capture(lambda größe, out: odd(größe, out) * 2, x, x))
    for _ in range(2):
        assert np.array_equal(module(out=x, größe=x + 1), 4 * x + 2)


@pytest.mark.opencl
def test_fused_kernels_that_share_an_arena_are_clean_on_the_simulator(oclgrind):
    log = oclgrind("""
import numpy as np, topi
from genericfunc import Target
numbers = np.random.default_rng(0)
x, w = (numbers.standard_normal(shape).astype("float32") for shape in [(5, 19), (19, 19)])
def model(x):
    y = topi.relu(x @ w + w[0])
    z = topi.exp(y - topi.max(y, axis=1, keepdims=True))
    return (z / topi.sum(z, axis=1, keepdims=True))[1:] @ w.T + y[:-1]
with Target("reference"):
    expected = model(x)
np.testing.assert_allclose(topi.compile(topi.capture(model, x), "opencl")(x), expected, 1e-4, 1e-4)
""")
    assert log == ""
