"""A decoder's step: a few rows by narrow weights, and a few queries over a cache. One module serves any number."""

import numpy as np
import pytest

import schedules
import targets
import topi
from genericfunc import Target
from schedules import te
from schedules.ir.expr import evaluate
from tests.conftest import require
from tests.targets.cpu import emulation

rng = np.random.default_rng(0)
ROWS = te.var("rows")


def normal(*shape):
    return rng.standard_normal(shape, "float32")


def module_of(function, *shapes, target="cpu"):
    """Its inputs are float32, and all else that `function` reads is a constant."""
    return topi.compile(topi.capture(function, *(te.placeholder(shape) for shape in shapes)), target)


def sources(module):
    return "\n".join(f"{kernel.symbol}\n{kernel.source}" for kernel in module.report().kernels)


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max(initial=0) <= 2e-6 * np.abs(expected).max(initial=1)


class Weights:
    def __init__(self, depth, width, block=32, bits=4):
        self.levels = rng.integers(0, 2**bits, (depth, width), "uint8")
        self.scales = rng.uniform(0.5, 2, (-(-depth // block), width)).astype("float32")
        self.zeros, self.block = rng.integers(0, 2**bits, self.scales.shape, "uint8"), block
        self.packed = np.asarray(topi.pack_int4(self.levels)) if bits == 4 else None

    def real(self, zeros):
        zeros, scales = (
            np.broadcast_to(x, self.scales.shape).repeat(self.block, 0) for x in (zeros, self.scales)
        )
        return (self.levels.astype(float) - zeros[: len(self.levels)]) * scales[: len(self.levels)]

    def times(self, x, zeros):
        operator, weight = (
            (topi.int8_matmul, self.levels) if self.packed is None else (topi.int4_matmul, self.packed)
        )
        return operator(x, weight, self.scales, zeros, block_size=self.block)


@topi.operator
def by_rows_of_bytes(x, packed, scales):
    """The weight has a row for each output."""
    k = te.reduce_axis((0, x.shape[1]))

    def element(i, j):
        byte = packed[j, k // 2].astype("int32")
        level = te.if_then_else(k % 2 == 0, byte % 16, byte // 16)
        return te.sum(scales[j, k // 32] * x[i, k] * (level.astype("float32") - 8), k)

    return te.compute((x.shape[0], packed.shape[0]), element)


@topi.operator
def by_halves_of_blocks(x, packed, scales):
    """A byte holds the terms i and i + 16 of its block. The weight is a stage, and the sum has two axes."""

    def decoded(j, block, i):
        level = packed[j, block, i % 16] >> (i // 16 * 4).astype("uint8") & 15
        return (level.astype("int32") - 8).astype("float32") * scales[j, block]

    weight = te.compute((*scales.shape, 32), decoded)
    block, i = te.reduce_axis((0, scales.shape[1])), te.reduce_axis((0, 32))
    return te.compute(
        (x.shape[0], scales.shape[0]),
        lambda m, j: te.sum(weight[j, block, i] * x[m, 32 * block + i], [block, i]),
    )


def spelled(name, w):
    halves = w.levels.T.reshape(len(w.levels.T), -1, 2, 16)
    return {
        "the operator": lambda x: w.times(x, 8),
        "rows of bytes": lambda x: by_rows_of_bytes(x, w.packed.T.copy(), w.scales.T.copy()),
        "halves of blocks": lambda x: by_halves_of_blocks(
            x, halves[:, :, 0] | halves[:, :, 1] << 4, w.scales.T.copy()
        ),
    }[name]


@pytest.mark.parametrize(
    ("spelling", "rows"),
    [
        ("the operator", 1),
        ("rows of bytes", ROWS),
        pytest.param("rows of bytes", 1, marks=pytest.mark.long),
        pytest.param("the operator", ROWS, marks=pytest.mark.long),
        pytest.param("halves of blocks", ROWS, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_four_bits_are_streamed_however_they_are_spelled(spelling, rows):
    w = Weights(256, 192)
    module = module_of(spelled(spelling, w), (rows, 256))
    for count in (1, 3, 4, 29, 0) if rows is ROWS else (1,):
        assert_close(module(x := normal(count, 256)), x @ w.real(8))
    report = module.report()
    assert "few_rows" in sources(module) and report.weight_bytes + report.arena_bytes < w.levels.size


def check_layer(target, depth, width, block, bits, counts=(1, 2, 19)):
    w, bias = Weights(depth, width, block, bits), normal(width)
    module = module_of(lambda x: topi.relu(w.times(x * 2, w.zeros) + bias), (ROWS, depth), target=target)
    for count in counts:
        x = normal(count, depth)
        assert_close(np.asarray(module(x)), np.maximum(2 * x @ w.real(w.zeros) + bias, 0))
    return module


def test_ragged_edges_with_zero_points_and_an_epilogue(target):
    module = check_layer(target, 101, 70, 32, 4)
    assert module.report().weight_bytes < 101 * 70 * 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("depth", "width", "block", "bits"),
    [(96, 130, 16, 8), (4200, 80, 128, 4), (100, 3, 24, 4), (7, 40, 8, 8), (90, 40, 90, 8)],
)
def test_other_blocks_and_sizes(depth, width, block, bits):
    check_layer("cpu", depth, width, block, bits, (1, 3, 300))


@pytest.mark.long
def test_a_vector_halves_and_a_transposed_result():
    w, x = Weights(64, 40), normal(5, 64)
    assert_close(module_of(lambda x: w.times(x, 8), (64,))(x[0]), x[0] @ w.real(8))
    flipped = module_of(lambda x: topi.exp(w.times(x.mT, 8).mT * 0), (64, ROWS))
    assert [flipped(x[:count].T.copy()).tolist() for count in (1, 5)] == [
        [[1] * count] * 40 for count in (1, 5)
    ]
    halves = module_of(lambda x: w.times(topi.astype(x, "float16"), 8), (ROWS, 64))
    for count in (1, 5):
        np.testing.assert_allclose(
            halves(x[:count]), x[:count].astype("float16") @ w.real(8), rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize(("depth", "width"), [(75, 70), pytest.param(5000, 130, marks=pytest.mark.long)])
def test_a_few_rows_stream_float_weights_too(depth, width):
    w, bias = normal(width, depth), normal(width)
    module = module_of(lambda x: topi.linear(x, w, bias), (te.var("batch"), ROWS, depth))
    for rows in ((1, 1), (2, 1), (1, 2), (3, 5), (0, 1)):
        assert_close(module(x := normal(*rows, depth)), x.astype(float) @ w.T + bias)
    assert "few_rows" in sources(module)


def test_what_serves_only_the_other_kernel_is_not_launched():
    x = te.placeholder((ROWS,), name="x")
    doubled = te.compute(x.shape, lambda i: x[i] * 2, name="doubled")
    y = te.compute(x.shape, lambda i: doubled[i] + 1, name="y")

    def write(b):
        with b.kernel("few", ROWS) as i:
            b.store([b.element(x, [i]) * 2 + 1], {y.op.axis[0]: i})

    s = te.create_schedule(y)
    s[y].write_kernels(write, when=ROWS < 3)
    kernels = schedules.lower(s, [x, y]).kernels
    for rows, labels in ((2, ["y.few"]), (3, ["doubled", "y"])):
        assert [k.label for k in kernels if all(evaluate(n, {ROWS: rows}) > 0 for n in k.extents)] == labels


def repeated(x, times):
    batch, heads, *rest = x.shape
    return topi.reshape(
        topi.broadcast_to(x[:, :, None], (batch, heads, times, *rest)), (batch, heads * times, *rest)
    )


ATTENTIONS = {
    "the operator": lambda q, k, v, m: topi.scaled_dot_product_attention(
        q, k, v, m, scale=0.25, enable_gqa=True
    ),
    "written out": lambda q, k, v, m: (
        topi.softmax((q * 0.5) @ (repeated(k, 3).mT * 0.5) + m) @ repeated(v, 3)
    ),
}


def check_attention(spelling, features, target="cpu", sizes=((1, 1), (1, 37), (3, 200), (9, 20))):
    keys = te.var("keys")
    shapes = (2, 6, ROWS, features), (2, 2, keys, features), (2, 2, keys, features), (ROWS, keys)
    module = module_of(ATTENTIONS[spelling], *shapes, target=target)
    for rows, count in sizes:
        q, (k, v), mask = normal(2, 6, rows, features), normal(2, 2, 2, count, features), normal(rows, count)
        mask[:, 1::3] = -np.inf
        powers = np.exp(q.astype(float) @ k.repeat(3, 1).mT / 4 + mask)
        assert_close(
            np.asarray(module(q, k, v, mask)), powers / powers.sum(-1, keepdims=True) @ v.repeat(3, 1)
        )
    return module


@pytest.mark.parametrize(
    ("spelling", "features"), [("written out", 32), pytest.param("the operator", 20, marks=pytest.mark.long)]
)
def test_a_few_queries_read_shared_keys_where_they_lie(spelling, features):
    module = check_attention(spelling, features)
    assert "few_queries" in sources(module) and len({kernel.name for kernel in module.report().kernels}) == 1


@pytest.mark.long
def test_repeated_heads_are_right_on_every_target(target):
    check_attention("written out", 32, target, ((1, 37), (9, 20)))


@pytest.mark.long
def test_a_query_that_sees_no_key_gives_zeros():
    keys = te.var("keys")
    shapes = (2, ROWS, 16), (2, keys, 16), (ROWS, keys)
    module = module_of(lambda q, k, m: topi.scaled_dot_product_attention(q, k, k, m > 0), *shapes)
    k = normal(2, 5, 16)
    found = module(normal(2, 2, 16), k, np.float32([[0] * 5, [0, 0, 1, 0, 0]]))
    assert "few_queries" in sources(module) and not found[:, 0].any() and np.array_equal(found[:, 1], k[:, 2])
    assert not module(normal(2, 1, 16), k[:, :0], normal(1, 0)).any()


@pytest.mark.long
@pytest.mark.parametrize("spec", ["cpu -mcpu=haswell", pytest.param(emulation.PLAIN, marks=pytest.mark.arm)])
def test_narrower_vectors(spec, monkeypatch):
    if spec == emulation.PLAIN:
        require(emulation.obstacle(), in_ci=True)
        monkeypatch.delenv("CC", raising=False)
        emulation.register()
    else:
        require(None if "avx2" in targets.facts("cpu").features else "This CPU lacks AVX2.", in_ci=False)
    assert "few_rows" in sources(check_layer(Target(spec), 101, 70, 32, 4))
    assert "few_queries" in sources(check_attention("written out", 20, Target(spec)))
