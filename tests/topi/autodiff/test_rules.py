"""Each built-in rule is held against finite differences, and those of networks and of kinks against PyTorch."""

import numpy as np
import pytest

import topi
from genericfunc import Target, trace
from topi.autodiff.rules import RULES

INDICES = np.array([[2, 0, 2], [-1, 1, 0]])
BYTES = INDICES.astype(np.int8)
SEEN = np.array([[True, False, True], [False, False, False]])
UNARY = """abs acos asin asinh atan atanh ceil cos cosh exp expm1 floor gelu leaky_relu log_softmax negative positive
    reciprocal relu round sigmoid sign silu sin sinh softmax softplus square tan tanh trunc empty_like ones_like
    zeros_like matrix_transpose permute_dims flip tril triu sort unstack sum prod max min mean var std logsumexp"""
BINARY = """add subtract multiply divide remainder floor_divide maximum minimum copysign hypot logaddexp atan2
    broadcast_arrays meshgrid"""


def call(name, *shapes, then=(), **options):
    label = f"{name}-{'-'.join('x'.join(map(str, each)) for each in shapes)}"
    return pytest.param(name, lambda *xs: getattr(topi, name)(*xs, *then, **options), shapes, id=label)


def case(name, function, *shapes):
    return pytest.param(name, function, shapes, id=name)


def of_positives(name, *shapes):
    return case(name, lambda *xs: getattr(topi, name)(*(x + 2 for x in xs)), *shapes)


def scattering(reduce):
    return case("scatter", lambda x, v: topi.scatter(x, INDICES, v, 1, reduce=reduce), (2, 4), (2, 3))


def quantized_matmul(a, b, bias):
    return topi.quantized_matmul(BYTES, BYTES.T, bias, a_scale=a + 1, b_scale=b + 1, activation="relu6")


def quantized_conv(rank):
    conv, x = getattr(topi, f"quantized_conv{rank}d"), BYTES.reshape(2, 1, 3, *[1] * (rank - 1))
    return lambda a, b, bias: conv(x, x, bias, input_scale=a + 1, weight_scale=b + 1, input_zero_point=1)


def windows(rank):
    x, small = (2, 2, *(5, 4, 3)[:rank]), (2,) * rank
    return [
        call(f"conv{rank}d", x, (4, 1, *small), (4,), stride=2, padding=1, groups=2),
        call(
            f"conv_transpose{rank}d", x, (2, 2, *small), (4,), stride=2, padding=1, output_padding=1, groups=2
        ),
        call(f"max_pool{rank}d", x, then=(3, 2, 1), ceil_mode=True),
        call(f"avg_pool{rank}d", x, then=(3, 2, 1, True, False)),
        call(f"adaptive_max_pool{rank}d", x, then=(2, True)),
        call(f"adaptive_avg_pool{rank}d", x[1:], then=(2,)),
    ]


CASES = [
    *(call(name, (2, 3)) for name in UNARY.split()),
    *(call(name, (2, 1), (3,)) for name in BINARY.split()),
    *(of_positives(name, (3,)) for name in ["acosh", "log", "log1p", "log2", "log10", "sqrt"]),
    *(call(name, (2, 3, 2), axis=(2, 0)) for name in ["sum", "prod", "max", "mean", "logsumexp"]),
    *(
        call("pad", (2, 3), then=([(1, 0), (4, 2)], mode))
        for mode in ["constant", "edge", "reflect", "symmetric", "wrap"]
    ),
    *map(scattering, [None, "sum", "prod", "max", "min"]),
    *windows(1),
    *windows(2),
    *windows(3),
    of_positives("pow", (2, 3), (3,)),
    case("pow", lambda x: x**3 + 2.0**x + x**0, (3,)),
    case("subtract", lambda x: 2 - topi.maximum(0.1, x) / 3, (3,)),
    call("nextafter", (3,), (3,)),
    call("astype", (3,), then=("float64",)),
    call("gelu", (3,), approximate="tanh"),
    call("std", (2, 3), axis=1, correction=1, keepdims=True),
    call("clip", (4, 3), (3,), (4, 1)),
    case("where", lambda a, b: topi.where(SEEN, a, b), (3,), (2, 1)),
    case("full", lambda x: topi.full((2, 3), x), (3,)),
    call("full_like", (2, 3), (3,)),
    call("broadcast_to", (3, 1), then=((2, 3, 2),)),
    call("reshape", (2, 3), then=((-1, 2),)),
    call("expand_dims", (2, 3), then=(1,)),
    call("squeeze", (2, 1)),
    call("permute_dims", (2, 3, 4), then=((1, -1, 0),)),
    call("moveaxis", (2, 3, 4), then=(0, -1)),
    call("roll", (2, 3), then=(2,)),
    call("tile", (2, 3), then=((2, 1, 2),)),
    call("repeat", (2, 3), then=(2, 1)),
    call("split", (4, 2), then=(2,)),
    case("split", lambda x: topi.split(x, [3, 1], -1)[::2], (2, 4)),
    case("concat", lambda a, b: topi.concat([a, np.ones((2, 1)), b], -1), (2, 3), (2, 2)),
    case("concat", lambda a, b: topi.concat([a, b], None), (2, 3), (2,)),
    case("stack", lambda a, b: topi.stack([a, b, a], -1), (2, 3), (2, 3)),
    call("slice", (3, 6, 4), then=(np.s_[-1, None, 4:0:-2, ..., 1::2],)),
    call("take", (2, 4, 2), then=(INDICES, 1)),
    call("take", (2, 4), then=(-3,)),
    call("take_along_axis", (1, 4), then=(INDICES,)),
    case("embedding", lambda w: topi.embedding(abs(INDICES), w), (4, 2)),
    call("topk", (4, 2), then=(2, 0)),
    call("unique_padded", (2, 3)),
    call("sort", (2, 3), axis=None, descending=True),
    call("cumulative_sum", (2, 3), axis=1, include_initial=True),
    call("cumulative_prod", (2, 4), axis=-1),
    call("matmul", (2, 1, 2, 3), (2, 3, 2)),
    call("matmul", (2, 2, 3), (3, 2)),
    call("matmul", (3,), (2, 3, 2)),
    call("matmul", (2, 2, 3), (3,)),
    call("matmul", (3,), (3,)),
    call("linear", (2, 2, 3), (4, 3), (4,)),
    call("linear", (3,), (3,)),
    call("vecdot", (3, 2), (3, 1), axis=0),
    call("tensordot", (2, 3, 4), (4, 2, 2), then=(([2, 0], [0, 1]),)),
    case("einsum", lambda *xs: topi.einsum("...ij,...jk,kl", *xs), (2, 2, 3), (1, 3, 2), (2, 2)),
    case("einsum", lambda *xs: topi.einsum("iji,jk->j", *xs), (2, 3, 2), (1, 2)),
    call("conv2d", (2, 5, 4), (3, 2, 2, 3), padding="same", dilation=(1, 2)),
    call("conv_transpose1d", (1, 2, 3), (2, 2, 2), output_padding=1, dilation=2),
    call("avg_pool2d", (1, 5, 5), then=(2,), divisor_override=3),
    call("avg_pool1d", (1, 8), then=(3, 2, 1, True, False), dilation=2),
    call("conv_transpose1d", (1, 2, 3), (2, 2, 3), stride=2, end_padding=2),
    call("interpolate", (3, 4), size=5, coordinates="asymmetric", axes=[0], rounding="ceil"),
    call("interpolate", (1, 1, 7), size=3, mode="cubic", antialias=True, coordinates="half_pixel"),
    call("interpolate", (1, 2, 3), scale_factor=1.7),
    call("interpolate", (1, 2, 3, 4), size=(5, 3), mode="bilinear", align_corners=True),
    call("interpolate", (1, 1, 3, 4), scale_factor=(1.5, 2), mode="bicubic"),
    call("interpolate", (1, 1, 5, 4), size=3, mode="area"),
    call("interpolate", (1, 1, 2, 5), size=(7, 3), mode="area"),
    call("interpolate", (1, 1, 2, 5), size=(2, 3), mode="nearest-exact"),
    case("dropout", lambda x: topi.dropout(x, 0.3, key=np.uint32([1, 2])), (3, 4)),
    case("dropout", lambda x: topi.dropout(x, training=False), (3,)),
    case("layer_norm", lambda x, w, b: topi.layer_norm(x, (2, 3), w, b), (2, 2, 3), (2, 3), (2, 3)),
    case("rms_norm", lambda x, w: topi.rms_norm(x, 3, w), (2, 3), (3,)),
    case("group_norm", lambda x, w, b: topi.group_norm(x, 2, w, b), (2, 4, 3), (4,), (4,)),
    case("batch_norm", lambda x, w, b: topi.batch_norm(x, None, None, w, b, True), (3, 2, 2), (2,), (2,)),
    case("batch_norm", lambda x, m, v, w: topi.batch_norm(x, m, v + 2, w), (3, 2, 2), (2,), (2,), (2,)),
    call("scaled_dot_product_attention", (2, 2, 3), (3, 3), (2, 3, 2), (2, 3), scale=0.7),
    call("scaled_dot_product_attention", (2, 3), (3, 3), (2, 3, 2), then=(SEEN,)),
    call("scaled_dot_product_attention", (4, 2, 3), (2, 3, 3), (2, 3, 2), is_causal=True, enable_gqa=True),
    case("dequantize", lambda s: topi.dequantize(BYTES, s + 2, axis=1), (3,)),
    case("dequantize", lambda s: topi.dequantize(BYTES, s + 2, 1, axis=1, block_size=2), (2, 2)),
    case("int8_matmul", lambda x, s: topi.int8_matmul(x, BYTES, s + 2, 1, block_size=2), (2, 2), (1, 3)),
    case("int4_matmul", lambda x, s: topi.int4_matmul(x, BYTES, s + 2, 1, block_size=2), (2, 2, 3), (2, 3)),
    case("int4_matmul", lambda x, s: topi.int4_matmul(x, BYTES.view("uint8"), s + 2), (4,), (3,)),
    case("quantized_matmul", quantized_matmul, (2,), (2,), (2,)),
    *(case(f"quantized_conv{rank}d", quantized_conv(rank), (), (2,), (2,)) for rank in (1, 2, 3)),
]


def random(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.uniform(-0.9, 0.9, shape) for shape in shapes]


def weighed(results, seed):
    """One number that depends on each float of the results in a way of its own."""
    listed = results if isinstance(results, tuple | list) else [results]
    floats = [each for each in listed if each.dtype.kind == "f"]
    weights = random(*(each.shape for each in floats), seed=seed)
    return sum(topi.sum(topi.multiply(*pair)) for pair in zip(floats, weights, strict=True))


def check_slope(function, arrays):
    steps = random(*(each.shape for each in arrays), seed=3)
    found = topi.grad(function)(arrays)
    assert [each.shape for each in found] == [each.shape for each in arrays]
    up, down = (
        [np.asarray(x + by * step) for x, step in zip(arrays, steps, strict=True)] for by in (1e-6, -1e-6)
    )
    slope = sum(np.sum(each * step) for each, step in zip(found, steps, strict=True))
    np.testing.assert_allclose(slope, (function(up) - function(down)) / 2e-6, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("name", "function", "shapes"), CASES)
def test_first_and_second_derivatives_are_the_slopes(name, function, shapes):
    def loss(arrays):
        return topi.sin(weighed(function(*arrays), 1))

    with Target("reference"):
        check_slope(loss, random(*shapes))
        check_slope(lambda arrays: weighed(topi.grad(loss)(arrays), 2), random(*shapes))


def test_every_public_operator_that_takes_and_gives_floats_has_a_rule_and_a_case():
    gives_no_floats = """all any argmax argmin argsort count_nonzero equal greater greater_equal isfinite isinf isnan
        less less_equal not_equal signbit quantize pack_int4 non_max_suppression_padded"""
    takes_no_arrays = "arange empty eye linspace ones zeros"
    exempt, tested = f"{gives_no_floats} {takes_no_arrays}".split(), {each.values[0] for each in CASES}
    names = [
        name
        for name in topi.__all__
        if isinstance(getattr(topi, name), topi.Operator)
        and name not in exempt
        and not name.startswith(("bitwise_", "logical_"))
    ]
    assert [name for name in names if getattr(topi, name) not in RULES or name not in tested] == []


KINKS = np.array([[0.0, 2.0, 2.0], [-1.0, 0.0, 0.0]])
IMAGE, FILTERS = random((2, 4, 5, 5), (4, 2, 3, 3))
BESIDE_PYTORCH = {
    "relu": (lambda xp, nn, x: nn.relu(x), KINKS),
    "abs": (lambda xp, nn, x: xp.abs(x), KINKS),
    "clip": (lambda xp, nn, x: xp.clip(x, 0, 2), KINKS),
    "max": (lambda xp, nn, x: xp.max(x), KINKS),
    "maximum": (lambda xp, nn, x: xp.maximum(x, x[:1]), KINKS),
    "prod": (lambda xp, nn, x: xp.prod(x, 1), KINKS),
    "cumprod": (lambda xp, nn, x: (topi.cumulative_prod if xp is topi else xp.cumprod)(x, 1), KINKS),
    "pow": (lambda xp, nn, x, y: abs(x) ** y, KINKS, abs(KINKS[::-1]) * 2),
    "max_pool": (lambda xp, nn, x: nn.max_pool1d(x, 2, 1), KINKS),
    "embedding": (lambda xp, nn, x: nn.embedding(xp.asarray([0, 1, 1]), x, -2), KINKS),
    "conv": (lambda xp, nn, x, w: nn.conv2d(x, w, None, 2, 1, 1, 2), IMAGE, FILTERS),
    "conv_transpose": (lambda xp, nn, x, w: nn.conv_transpose2d(x, w, None, 2, 1, 1, 2), IMAGE, FILTERS),
    "group_norm": (lambda xp, nn, x: nn.group_norm(nn.gelu(x), 2), IMAGE),
    "attention": (lambda xp, nn, x: nn.scaled_dot_product_attention(x, x * 2, -x, is_causal=True), IMAGE),
    "interpolate": (lambda xp, nn, x: nn.interpolate(x, (7, 3), mode="bicubic"), IMAGE),
}


@pytest.mark.parametrize("name", BESIDE_PYTORCH)
def test_a_gradient_is_pytorchs_at_ties_and_zeros_too(name, torch):
    function, *arrays = BESIDE_PYTORCH[name]
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    result = function(torch, torch.nn.functional, *tensors)
    result.backward(torch.tensor(random(result.shape, seed=1)[0]))
    with Target("reference"):
        found = topi.grad(lambda xs: weighed(function(topi, topi, *xs), 1))(arrays)
    for ours, theirs in zip(found, tensors, strict=True):
        np.testing.assert_allclose(ours, theirs.grad, rtol=1e-9, atol=1e-11)


def test_the_gradients_of_a_product_are_scheduled_as_contractions():
    x, w = random((32, 48), (40, 48))
    with trace() as calls:
        topi.grad(lambda x, w: topi.sum(topi.linear(x, w)), (0, 1))(x, w)
    products = [each for each in calls if each.name == "topi.matmul"]
    assert len(products) == 2
    assert all(any("contraction" in step.name for step in each.schedule) for each in products)
