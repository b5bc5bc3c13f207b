"""The network operators, held against PyTorch.

What is summed is mostly positive, so that no result cancels and its error can be counted in its own last places.
"""

import functools

import numpy as np

import topi
from tests.topi.ops.drawing import LAYOUTS
from tests.topi.ops.pytorch import functional
from tests.topi.ops.rows import FLOATS, Row

RANKS = (1, 2, 3)
WIDE_ENOUGH = ("int32", "int64", *FLOATS)


def positive(draw, shape):
    return draw.array(shape, low=0.25, high=2) if draw.dtype in FLOATS else draw.array(shape, low=-9, high=9)


def signed(draw, shape):
    return draw.array(shape, low=-4, high=4)


def varied(draw, shape):
    """Never broadcast: a norm divides a constant row's rounding error by next to nothing."""
    layouts = [layout for layout in LAYOUTS if layout != "broadcast"]
    values = np.random.default_rng(draw.random.getrandbits(64)).uniform(-4, 4, shape)
    return draw.laid_out(values.astype(draw.dtype), layouts)


def perhaps(draw, value):
    return value if draw.random.random() < 0.6 else None


def some_of(draw, **choices):
    """Keyword arguments, of which some are left to their defaults."""
    return {name: draw.random.choice(each) for name, each in choices.items() if draw.random.random() < 0.7}


def counts(draw, rank, least, most):
    return tuple(draw.random.randint(least, most) for _ in range(rank))


def batch_of(draw):
    return draw.random.choice([(), (1,), (2,), (3,)])


def activation(low=-6, **choices):
    return lambda draw: ((draw.array(draw.shape(), low=low, high=6),), some_of(draw, **choices))


def logits(draw):
    shape = draw.shape(1, 3)
    return (signed(draw, shape),), {"axis": draw.random.randrange(-len(shape), len(shape))}


def normalised(parameters):
    def example(draw):
        last = draw.random.choice([(7,), (33,), (3, 5)])
        x = varied(draw, (*draw.shape(0, 2), *last))
        weights = {name: perhaps(draw, positive(draw, last)) for name in parameters}
        return (x, last), weights | {"eps": draw.random.choice([1e-5, 0.1])}

    return example


def grouped(draw):
    groups, members = counts(draw, 2, 1, 3)
    channels = groups * members
    x = varied(draw, (draw.random.randint(1, 3), channels, *draw.random.choice([(9,), (3, 5)])))
    weight = perhaps(draw, positive(draw, (channels,)))
    bias = None if weight is None else perhaps(draw, positive(draw, (channels,)))
    return (x, groups, weight, bias), some_of(draw, eps=[0.1])


def batched(draw):
    channels, training = draw.random.randint(1, 5), draw.random.random() < 0.5
    x = varied(draw, (7, channels, *counts(draw, draw.random.randint(0, 2), 1, 5)))
    running = [None if training else positive(draw, (channels,)) for _ in range(2)]
    weights = [perhaps(draw, positive(draw, (channels,))) for _ in range(2)]
    return (x, *running, *weights, training), some_of(draw, eps=[0.1])


def dense(draw):
    outputs, inputs = draw.shape(2, 2)
    x = positive(draw, (*draw.shape(0, 2), inputs))
    return (x, positive(draw, (outputs, inputs)), perhaps(draw, positive(draw, (outputs,)))), {}


def looked_up(draw):
    rows = draw.random.randint(1, 9)
    indices = draw.array(draw.shape(0, 2), draw.random.choice(["int32", "int64", "uint8"]), 0, 100)
    table = draw.array((rows, draw.random.choice([1, 5, 19])))
    return (np.asarray(indices % rows), table), some_of(draw, padding_idx=[0, -1])


def convolved(rank, draw):
    groups, members, filters = counts(draw, 3, 1, 3)
    kernel, dilation = counts(draw, rank, 1, 3), counts(draw, rank, 1, 2)
    padding = draw.random.choice(["same", "valid", 1, counts(draw, rank, 0, 2), counts(draw, rank, 0, 2)])
    stride = 1 if padding == "same" else counts(draw, rank, 1, 3)
    space = [d * (k - 1) + draw.random.randint(1, 18 // rank) for k, d in zip(kernel, dilation, strict=True)]
    x = positive(draw, (*batch_of(draw), groups * members, *space))
    weight = positive(draw, (groups * filters, members, *kernel))
    return (
        x,
        weight,
        perhaps(draw, positive(draw, (groups * filters,))),
        stride,
        padding,
        dilation,
        groups,
    ), {}


def transposed(rank, draw):
    groups, members, filters = counts(draw, 3, 1, 3)
    kernel, dilation, stride, padding = (
        counts(draw, rank, *each) for each in ((1, 3), (1, 2), (1, 3), (0, 2))
    )
    extra = tuple(draw.random.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    space = [2 * each + draw.random.randint(1, 9 // rank) for each in padding]
    x = positive(draw, (*batch_of(draw), groups * members, *space))
    weight = positive(draw, (groups * members, filters, *kernel))
    bias = perhaps(draw, positive(draw, (groups * filters,)))
    return (x, weight, bias, stride, padding, extra, groups, dilation), {}


def windows(rank, draw, dilation):
    kernel = counts(draw, rank, 1, 4)
    padding = tuple(draw.random.randint(0, size // 2) for size in kernel)
    space = [d * (k - 1) + draw.random.randint(1, 18 // rank) for k, d in zip(kernel, dilation, strict=True)]
    shape = (*batch_of(draw), draw.random.randint(1, 3), *space)
    return shape, (kernel, perhaps(draw, counts(draw, rank, 1, 3)), padding)


def max_pooled(rank, draw):
    dilation = counts(draw, rank, 1, 2)
    shape, geometry = windows(rank, draw, dilation)
    flags = some_of(draw, ceil_mode=[True], return_indices=[False, True])
    return (signed(draw, shape), *geometry, dilation), flags


def avg_pooled(rank, draw):
    shape, geometry = windows(rank, draw, (1,) * rank)
    options = some_of(draw, ceil_mode=[True], count_include_pad=[False])
    options |= some_of(draw, divisor_override=[None, 3]) if rank > 1 else {}
    return (positive(draw, shape), *geometry), options


def adapted(rank, draw, **choices):
    x = positive(draw, (*batch_of(draw), draw.random.randint(1, 3), *counts(draw, rank, 1, 21 // rank)))
    sizes = [size if rank == 1 or draw.random.random() < 0.8 else None for size in counts(draw, rank, 1, 6)]
    return (x, draw.random.choice([1, 3, sizes, sizes])), some_of(draw, **choices)


def resized(*modes):
    def example(draw):
        mode = draw.random.choice(modes)
        rank = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode)
        options = some_of(draw, align_corners=[False, True]) if rank else {}
        rank = rank or draw.random.choice(RANKS)
        x = positive(draw, (*counts(draw, 2, 1, 3), *counts(draw, rank, 2, 9)))
        if draw.random.random() < 0.5:
            return (x, counts(draw, rank, 1, 13)), options | {"mode": mode}
        factors = tuple(draw.random.choice([0.5, 0.7, 1.5, 2, 2.3]) for _ in range(rank))
        options |= some_of(draw, recompute_scale_factor=[False, True])
        return (x,), options | {"scale_factor": draw.random.choice([factors, factors[0]]), "mode": mode}

    return example


def attended(draw):
    batch, (heads, sharing) = batch_of(draw), counts(draw, 2, 1, 3)
    queries, keys, features, outputs = counts(draw, 4, 1, 9)
    query = draw.array((*batch, heads * sharing, queries, features), low=-1, high=1)
    key = draw.array((*batch, heads, keys, features), low=-1, high=1)
    value = positive(draw, (*batch, heads, keys, outputs))
    options = some_of(draw, scale=[0.3]) | {"enable_gqa": sharing > 1}
    shape = draw.random.choice([(queries, keys), (1, keys), (*batch, heads * sharing, queries, keys)])
    masks = [
        {},
        {"is_causal": True},
        {"attn_mask": draw.array(shape, "bool")},
        {"attn_mask": signed(draw, shape)},
    ]
    return (query, key, value), options | draw.random.choice(masks)


def exact(name, example, dtypes=FLOATS, ulps=0, **types):
    return Row(getattr(topi, name), functional(name, **types), example, dtypes, ulps)


def summed(name, example, ulps, dtypes=FLOATS):
    return Row(getattr(topi, name), functional(name), example, dtypes, ulps, accumulates=True)


def in_each_rank(name, example):
    return [(f"{name}{rank}d", functools.partial(example, rank)) for rank in RANKS]


ROWS = [
    exact("relu", lambda draw: ((draw.array(draw.shape()),), {}), ("int8", "uint8", *WIDE_ENOUGH)),
    exact("leaky_relu", activation(negative_slope=[0.2, -1.5]), ulps=1),
    # Further down, 1 + erf(x) cancels, in the oracle too.
    exact("gelu", activation(low=-1, approximate=["none", "tanh"]), ulps=16),
    exact("silu", activation(), ulps=8),
    exact("sigmoid", activation(), ulps=8),
    exact("softplus", activation(beta=[0.5, 2], threshold=[1.0]), ulps=8),
    summed("softmax", logits, 16),
    summed("log_softmax", lambda draw: ((varied(draw, (*draw.shape(0, 2), 9)),), {"axis": -1}), 8),
    summed("layer_norm", normalised(["weight", "bias"]), 16),
    summed("rms_norm", normalised(["weight"]), 16),
    summed("group_norm", grouped, 16),
    summed("batch_norm", batched, 16),
    summed("linear", dense, 8, WIDE_ENOUGH),
    exact("embedding", looked_up),
    *(summed(*each, 16) for each in in_each_rank("conv", convolved)),
    *(summed(*each, 16) for each in in_each_rank("conv_transpose", transposed)),
    *(
        exact(*each, ("int8", *WIDE_ENOUGH), integer="float64")
        for each in in_each_rank("max_pool", max_pooled)
    ),
    *(summed(*each, 8) for each in in_each_rank("avg_pool", avg_pooled)),
    *(
        exact(*each)
        for each in in_each_rank("adaptive_max_pool", functools.partial(adapted, return_indices=[True]))
    ),
    *(summed(*each, 16) for each in in_each_rank("adaptive_avg_pool", adapted)),
    exact(
        "interpolate", resized("nearest", "nearest-exact"), ("float16", "bfloat16", "float32"), real="float32"
    ),
    summed("interpolate", resized("linear", "bilinear", "trilinear", "bicubic", "area"), 32),
    summed("scaled_dot_product_attention", attended, 16),
]
