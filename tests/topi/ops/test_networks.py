import itertools

import numpy as np
import pytest

import targets
import topi
from genericfunc import ArgumentError, InvalidValueError, Target
from schedules import te
from tests.topi.ops.pytorch import functional
from topi import AxisError, ShapeError

attention = topi.scaled_dot_product_attention


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_softmax_is_stable(target):
    row = np.float32([-np.inf] * 2048 + [0, 0])
    rows = np.stack([row, row + 1e30, row - 1e30])
    assert topi.softmax(rows).tolist() == [[0] * 2048 + [0.5, 0.5]] * 3


def test_log_softmax_keeps_the_digits_of_a_probability_near_one():
    found = topi.log_softmax(np.float32([[0, -20, -20], [3, 3, -np.inf]]))
    np.testing.assert_allclose(found[:, 0], [-2 * np.exp(-20), -np.log(2)], rtol=1e-6)


def test_log_softmax_stays_finite_where_softmax_underflows():
    assert topi.log_softmax(np.float32([1000, 0, -np.inf])).tolist() == [0, -1000, -np.inf]


def test_softmax_of_no_axes_is_one():
    assert topi.softmax(np.array(7.0)) == 1


def test_softmax_converts_to_its_dtype_first():
    np.testing.assert_array_equal(topi.softmax(np.int8([3, 3]), dtype="float32"), ones(2) / 2, strict=True)


def test_layer_norm_is_stable_about_a_large_mean(target):
    x = np.float32([[-1, 1] * 32]) + 1e5
    np.testing.assert_allclose(topi.layer_norm(x, 64, eps=0.0), x - 1e5, rtol=1e-6)


def test_the_squares_of_halves_do_not_overflow():
    x = np.full((2, 4096), 60000, np.float16)
    np.testing.assert_array_equal(topi.rms_norm(x, [4096]), np.ones_like(x), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rms_norm_has_pytorchs_default_eps(dtype):
    x = noise(2, 5).astype(dtype) * np.finfo(dtype).eps ** 0.5
    np.testing.assert_allclose(topi.rms_norm(x, [5]), functional("rms_norm", real=dtype)(x, [5]), rtol=1e-6)


def test_a_norm_keeps_the_type_of_its_input():
    result = topi.layer_norm(ones(2, 3, dtype="float16"), 3, ones(3), ones(3), np.float64(1e-3))
    assert result.dtype == np.float16


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "gelu", "silu", "sigmoid", "softplus"])
def test_an_activation_is_right_far_from_zero_and_keeps_nan(name):
    x = np.float32([-1e30, -200, 0, 200, 1e30, np.nan])
    np.testing.assert_allclose(getattr(topi, name)(x), functional(name)(x), rtol=1e-6)


def test_max_pool_keeps_nan_and_never_picks_its_padding():
    values, indices = topi.max_pool1d(np.float32([[-np.inf, 1, np.nan, -5]]), 2, 2, 1, return_indices=True)
    np.testing.assert_array_equal(values, [[-np.inf, np.nan, -5]])
    assert indices.tolist() == [[0, 2, 3]]


@pytest.mark.parametrize("name", ["max_pool1d", "avg_pool1d"])
def test_ceil_mode_keeps_the_windows_that_pytorch_keeps(name):
    for size, kernel, stride, padding in itertools.product(range(1, 7), range(1, 5), range(1, 4), range(3)):
        if 2 * padding <= kernel < size + 2 * padding + stride:
            call = noise(1, size), kernel, stride, padding
            with Target("reference"):
                result = getattr(topi, name)(*call, ceil_mode=True)
            np.testing.assert_allclose(
                result, functional(name)(*call, ceil_mode=True), atol=1e-6, strict=True
            )


def test_a_query_that_sees_no_key_gives_zeros(target):
    mask = np.array([[True, False], [False, False]])
    assert attention(ones(2, 3), ones(2, 3), ones(2, 1) * 5, mask).tolist() == [[5], [0]]


def test_attention_broadcasts_batches():
    call = noise(2, 1, 3, 4), noise(3, 5, 4), noise(1, 1, 5, 2)
    np.testing.assert_allclose(attention(*call), functional("scaled_dot_product_attention")(*call), atol=1e-6)


def test_softcap_bounds_the_scores_before_the_mask_is_added():
    q, k, v, mask = 4 * noise(3, 4), noise(5, 4), noise(5, 2), noise(3, 5)
    powers = np.exp(1.5 * np.tanh(q @ k.T / 2 / 1.5) + mask)
    expected = powers / powers.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(attention(q, k, v, mask, softcap=1.5), expected, atol=1e-6)
    with pytest.raises(ValueError, match="'softcap' must be positive"):
        attention(q, k, v, softcap=0)


def test_the_shared_convolution_pads_each_end_on_its_own():
    x, weight = te.placeholder((1, 4)), te.placeholder((1, 1, 2))
    y = topi.conv1d(x, weight, padding=[(2, 0)])
    out = np.empty((1, 5), np.float32)
    targets.build(te.create_schedule(y.op), [x, weight, y], "reference")(ones(1, 4), ones(1, 1, 2), out)
    assert out.tolist() == [[0, 1, 2, 2, 2]]


@pytest.mark.parametrize("index", [-1, 3])
def test_embedding_refuses_a_row_that_does_not_exist(target, index):
    with pytest.raises(IndexError):
        topi.embedding(np.array([0, index]), ones(3, 2))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: topi.softmax(ones(3, 0)), ones(3, 0)),
        (lambda: topi.layer_norm(ones(3, 0), 0), ones(3, 0)),
        (lambda: topi.group_norm(ones(0, 4, 3), 2), ones(0, 4, 3)),
        (lambda: topi.batch_norm(ones(0, 4), None, None, training=True), ones(0, 4)),
        (lambda: topi.linear(ones(2, 0), ones(3, 0), ones(3)), ones(2, 3)),
        (lambda: topi.embedding(ones(0, dtype=int), ones(0, 2)), ones(0, 2)),
        (lambda: topi.conv2d(ones(0, 2, 5, 5), ones(4, 1, 3, 3), groups=2), ones(0, 4, 3, 3)),
        (lambda: topi.conv1d(ones(1, 0, 5), ones(4, 0, 3), ones(4), padding=1), ones(1, 4, 5)),
        (lambda: topi.conv_transpose1d(ones(0, 2, 5), ones(2, 1, 3), stride=2), ones(0, 1, 11)),
        (lambda: topi.max_pool2d(ones(0, 2, 4, 4), 2), ones(0, 2, 2, 2)),
        (lambda: topi.adaptive_avg_pool1d(ones(2, 4), 0), ones(2, 0)),
        (lambda: topi.interpolate(ones(0, 2, 4), 7, mode="linear"), ones(0, 2, 7)),
        (lambda: attention(ones(2, 3), ones(0, 3), ones(0, 4)), ones(2, 4) * 0),
        (lambda: attention(ones(2, 0), ones(4, 0), ones(4, 3)), ones(2, 3)),
    ],
)
def test_empty_arrays_work(call, expected):
    np.testing.assert_array_equal(call(), expected, strict=True)


VARYING = {
    "linear": lambda n: (noise(n, 6), noise(5, 6), noise(5)),
    "softmax": lambda n: (noise(n, 6), -1),
    "layer_norm": lambda n: (noise(n, 6), (6,), noise(6)),
    "layer_norm, eps": lambda n: (noise(3, 7), (7,), None, None, n / 100),
    "conv2d": lambda n: (noise(n, 2, 5, 5), noise(4, 2, 3, 3), None, 2, 1),
    "max_pool2d": lambda n: (noise(n, 2, 5, 5), 3, 2, 1),
    "avg_pool1d, length": lambda n: (noise(2, n), 3, 2, 1, True),
    "adaptive_avg_pool1d, length": lambda n: (noise(2, n), 3),
    "interpolate, factor": lambda n: (noise(1, 2, 7), None, 1.5 + n / 64, "linear"),
    "scaled_dot_product_attention": lambda n: (noise(n, 2, 3, 4),) * 3,
    "scaled_dot_product_attention, length": lambda n: (*(noise(2, n, 4),) * 3, None, 0.0, True),
}


@pytest.mark.parametrize("case", VARYING)
def test_200_sizes_or_scalars_cost_at_most_4_compiles(case, builds):
    name = case.partition(",")[0]
    # Without the history of other tests, in which more has varied.
    operator = topi.operator(getattr(topi, name).fdefault, name=f"fresh.{case}")
    calls = [VARYING[case](n) for n in range(1, 201)]
    results = [operator(*call) for call in calls]
    assert builds() <= 4
    for call, result in list(zip(calls, results, strict=True))[::13]:
        np.testing.assert_allclose(result, functional(name)(*call), atol=1e-5, strict=True)


def test_a_network_builds_once_for_symbolic_sizes():
    def network(ops, x, weight):
        y = ops("max_pool2d")(ops("conv2d")(x, weight, padding=1, groups=2), 3, 2, ceil_mode=True)
        y = ops("interpolate")(ops("group_norm")(y, 2), scale_factor=1.5, mode="bilinear")
        y = ops("adaptive_avg_pool2d")(ops("conv_transpose2d")(y, weight, stride=2), (2, 3))
        return ops("scaled_dot_product_attention")(y, y, y)

    x, weight = te.placeholder((te.var("n"), 2, te.var("h"), 6)), te.placeholder((4, 1, 3, 3))
    y = network(lambda name: getattr(topi, name), x, weight)
    kernel = targets.build(te.create_schedule(y.op), [x, weight, y], "cpu")
    for n, height in (1, 5), (3, 8):
        arrays, out = (noise(n, 2, height, 6), noise(4, 1, 3, 3)), np.empty((n, 1, 2, 3), np.float32)
        kernel(*arrays, out)
        np.testing.assert_allclose(out, network(functional, *arrays), atol=1e-5)


IMAGE, FILTER, ROWS = ones(1, 4, 5, 5), ones(6, 4, 3, 3), ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: topi.relu(2.0), ArgumentError, "must be an array"),
        (lambda: topi.gelu(ROWS, "tan"), InvalidValueError, "Did you mean 'tanh'"),
        (lambda: topi.silu(ones(2, dtype=int)), ArgumentError, "must hold floats, not int64"),
        (lambda: topi.leaky_relu(ROWS, "steep"), ArgumentError, "'negative_slope' must be a real number"),
        (lambda: topi.softmax(ROWS, axis=2), AxisError, "axis 2"),
        (lambda: topi.softmax(ROWS, dim=1), ArgumentError, "axis"),
        (lambda: topi.softmax(ROWS, dtype="int32"), ArgumentError, "type of floats"),
        (lambda: topi.layer_norm(ROWS, (2,)), ShapeError, "last sizes"),
        (lambda: topi.layer_norm(ROWS, ()), ShapeError, "last sizes"),
        (lambda: topi.rms_norm(ROWS, ones(3)), ArgumentError, "'normalized_shape' must be an integer"),
        (lambda: topi.layer_norm(ROWS, 3, ones(1)), ShapeError, r"'weight' must have the shape \(3,\)"),
        (lambda: topi.group_norm(IMAGE, 3), ShapeError, "do not divide into 3 groups"),
        (lambda: topi.group_norm(ones(3), 1), ShapeError, "batch, channels"),
        (lambda: topi.batch_norm(ROWS, ones(3), ones(3), training=True), ArgumentError, "never changes"),
        (lambda: topi.batch_norm(ROWS, None, None), ArgumentError, "needs 'running_mean'"),
        (lambda: topi.batch_norm(ROWS, ones(3), ones(2)), ShapeError, "'running_var'"),
        (lambda: topi.batch_norm(ones(1, 3), None, None, training=True), ShapeError, "more than one value"),
        (lambda: topi.linear(ROWS, ones(3, 4)), ShapeError, r"\(outputs, inputs\)"),
        (lambda: topi.linear(ROWS, ones(4, 3), ones(3)), ShapeError, "bias"),
        (lambda: topi.embedding(ROWS, ROWS), ArgumentError, "integers"),
        (lambda: topi.embedding(ones(1, dtype=int), ones(3)), ShapeError, "rows, features"),
        (lambda: topi.embedding(ones(1, dtype=int), ROWS, 2), InvalidValueError, "has 2 rows"),
        (lambda: topi.conv2d(ROWS, FILTER), ShapeError, "must have 4 axes"),
        (lambda: topi.conv2d(IMAGE, ones(6, 4, 3)), ShapeError, "'weight'"),
        (lambda: topi.conv2d(IMAGE, FILTER, groups=2), ShapeError, "takes 8 channels"),
        (lambda: topi.conv2d(IMAGE, ones(6, 1, 3, 3), groups=4), ShapeError, "into 4 groups"),
        (lambda: topi.conv2d(IMAGE, FILTER, ones(7)), ShapeError, r"shape \(6,\)"),
        (lambda: topi.conv2d(IMAGE, FILTER, dilation=3), ShapeError, r"spans \(7, 7\) does not fit"),
        (lambda: topi.conv2d(IMAGE, FILTER, stride=0), InvalidValueError, "'stride' must be at least 1"),
        (lambda: topi.conv2d(IMAGE, FILTER, stride=1.5), ArgumentError, "'stride' must be an integer"),
        (lambda: topi.conv2d(IMAGE, FILTER, padding=(1, 1, 1)), InvalidValueError, "each of the 2"),
        (lambda: topi.conv2d(IMAGE, FILTER, padding="full"), InvalidValueError, "same, valid"),
        (lambda: topi.conv2d(IMAGE, FILTER, None, 2, "same"), InvalidValueError, "stride of 1"),
        (lambda: topi.conv_transpose2d(IMAGE, FILTER), ShapeError, "takes 6 channels"),
        (lambda: topi.conv_transpose2d(IMAGE, FILTER[:4], padding=4), ShapeError, "cropped"),
        (lambda: topi.conv_transpose2d(IMAGE, FILTER[:4], output_padding=1), InvalidValueError, "less than"),
        (lambda: topi.max_pool2d(IMAGE, 6), ShapeError, "does not fit"),
        (lambda: topi.max_pool2d(IMAGE, 3, padding=2), InvalidValueError, "at most half"),
        (lambda: topi.avg_pool2d(IMAGE, 2, divisor_override=0), InvalidValueError, "cannot be 0"),
        (lambda: topi.adaptive_max_pool1d(ones(2, 0), 1), ShapeError, "nothing to pool"),
        (lambda: topi.adaptive_avg_pool2d(IMAGE, -1), InvalidValueError, "'output_size'"),
        (lambda: topi.interpolate(IMAGE), ArgumentError, "exactly one"),
        (lambda: topi.interpolate(IMAGE, 3, 2.0), ArgumentError, "exactly one"),
        (lambda: topi.interpolate(IMAGE, 3, mode="linear"), ShapeError, "Use 'bilinear' or 'bicubic'"),
        (lambda: topi.interpolate(IMAGE, 3, mode="cubic"), InvalidValueError, "Did you mean 'bicubic'"),
        (lambda: topi.interpolate(IMAGE, 3, align_corners=True), InvalidValueError, "not for 'nearest'"),
        (lambda: topi.interpolate(IMAGE, 3, antialias=True), InvalidValueError, "not supported"),
        (lambda: topi.interpolate(IMAGE, scale_factor=0.1), ShapeError, "at least 1"),
        (lambda: topi.interpolate(IMAGE, scale_factor=np.nan), InvalidValueError, "positive"),
        (lambda: attention(ROWS, ROWS, ROWS, dropout_p=0.1), InvalidValueError, "must be 0"),
        (lambda: attention(ROWS, ones(2, 4), ROWS), ShapeError, "queries, features"),
        (lambda: attention(ROWS, ROWS, ROWS, ones(3, 2, 2)), ShapeError, "mask"),
        (lambda: attention(ROWS, ROWS, ROWS, ones(2, 2, dtype=int)), ArgumentError, "bools"),
        (lambda: attention(IMAGE, IMAGE[:, :2], IMAGE[:, :2]), ShapeError, "enable_gqa=True"),
        (lambda: attention(IMAGE, IMAGE[:, :3], IMAGE[:, :3], enable_gqa=True), ShapeError, "a multiple"),
    ],
)
def test_a_mistake_says_what_is_wrong(call, error, words):
    with pytest.raises(error, match=words):
        call()
