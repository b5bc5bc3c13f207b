import numpy as np
import pytest
from scipy import stats

import topi
from genericfunc import ArgumentError, InvalidValueError, Target
from schedules import te
from tests.topi import philox as oracle
from tests.topi.graph.test_exporting import assert_agrees, build
from topi import random
from topi.ops import variates
from topi.ops.philox import philox

KEY = np.uint32([2027, 7])
LOGITS = np.float32([[0, 1, -np.inf, 2, -1], [3, 0, 0, 0, 0]])
# From the known-answer file of Random123: a counter, a key and their block.
PUBLISHED = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.fixture
def reference():
    with Target("reference"):
        yield


def test_the_generator_gives_the_published_blocks(target):
    @topi.operator
    def blocks(rows):
        return te.compute(
            (3,), lambda i: tuple(philox([rows[i, 4], rows[i, 5]], [rows[i, j] for j in range(4)]))
        )

    rows = np.uint32([[int(word, 16) for word in line.split()] for line in PUBLISHED])
    assert np.array_equal(np.stack(blocks(rows), 1), rows[:, 6:])
    assert [oracle.block(row[4:6], row[:4]) for row in rows] == rows[:, 6:].tolist()


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (9, 13)])
def test_bits_are_the_stream_in_row_major_order(shape, reference):
    words = oracle.stream(KEY, 2 * int(np.prod(shape)))
    assert np.array_equal(random.bits(KEY, shape), words[: words.size // 2].reshape(shape))
    assert np.array_equal(random.bits(KEY, shape, "uint64"), words.view("uint64").reshape(shape))
    assert np.array_equal(random.bits(KEY, shape, "uint8"), random.bits(KEY, shape).astype("uint8"))


def test_a_seed_is_any_integer_of_64_bits():
    for seed in (
        0,
        1,
        2,
        2**31,
        2**40 + 5,
        2**64 - 1,
        -1,
        -(2**63),
        np.int8(-3),
        np.array(2**63 + 1, "uint64"),
    ):
        assert random.key(seed).tolist() == [int(seed) % 2**32, int(seed) % 2**64 >> 32]


def test_new_keys_come_from_counters_that_no_draw_uses(reference):
    assert random.split(KEY, (2, 3)).reshape(6, 2).tolist() == [
        oracle.block(KEY, (n, 0, 0, 1))[:2] for n in range(6)
    ]
    assert random.fold_in(KEY, 2**32 + 5).tolist() == oracle.block(KEY, (5, 1, 0, 2))[:2]
    assert np.array_equal(random.fold_in(KEY, np.array(9, "int32")), random.fold_in(KEY, 9))


def few_draws(key, x):
    first, second = random.split(key)
    return random.normal(first, x.shape), topi.dropout(x, 0.3, key=second)


def every_draw(key, x):
    key = random.fold_in(random.split(key, 3)[2], 5)
    shaped = random.uniform, random.normal, random.exponential, random.gumbel
    return (
        *(draw(key, x.shape, dtype) for draw in shaped for dtype in ("float16", "float32", "float64")),
        random.uniform(key, x.shape, "bfloat16", -3, x + 9),
        random.uniform(key, x.shape, "float32", -0.1, 0.7),
        random.randint(key, x.shape, -5, 1000),
        random.randint(key, x.shape, -(2**62), 2**62 + 12345, "int64"),
        random.bernoulli(key, x),
        random.categorical(key, x),
    )


@pytest.mark.parametrize("draws", [few_draws, pytest.param(every_draw, marks=pytest.mark.long)])
def test_every_target_gives_the_same_bits(target, draws):
    x = np.linspace(0, 1, 3 * 1001, dtype="float32").reshape(3, 1001)
    with Target("reference"):
        expected = [each.tobytes() for each in draws(KEY, x)]
    for way in (draws, topi.jit(draws))[draws is few_draws :]:
        assert [np.asarray(each).tobytes() for each in way(KEY, x)] == expected


@pytest.mark.long
def test_a_module_of_symbolic_sizes_draws_the_same_when_saved_and_exported(tmp_path):
    module = topi.compile(topi.capture(few_draws, KEY, te.placeholder((te.var("n"), 3))), "cpu")
    module.save(tmp_path / "draws.topi")
    for rows in 0, 1, 67:
        x = np.ones((rows, 3), "float32")
        with Target("reference"):
            expected = few_draws(KEY, x)
        assert all(map(np.array_equal, topi.load(tmp_path / "draws.topi")(KEY, x), expected))
    module.export_c(tmp_path / "c", {"n": 67})
    build(tmp_path / "c")
    assert_agrees(tmp_path / "c", module, KEY, x)


def test_a_block_is_computed_once_and_its_readers_fuse():
    def noisy(key, x):
        return topi.relu(topi.add(x, random.normal(key, x.shape)))

    source = topi.operator(noisy).explain(KEY, np.ones((64, 64), "float32")).source
    assert source.count("* 3528531795u") == 10 and source.count("\nvoid kernel_") == 2
    assert "store_f32x" in source


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "law"),
    [("uniform", "uniform"), ("normal", "norm"), ("exponential", "expon"), ("gumbel", "gumbel_r")],
)
def test_floats_have_their_distribution_and_neighbours_are_unrelated(name, law, dtype, reference):
    drawn = getattr(random, name)(KEY, 40_000, dtype)
    assert drawn.dtype == dtype and stats.kstest(drawn, law).pvalue > 0.001
    for values in drawn, abs(drawn):
        assert all(abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 0.02 for lag in (1, 2, 4))


@pytest.mark.parametrize("bits", [32, 64])
def test_the_logarithm_the_root_and_the_sine_keep_their_digits_to_the_ends(bits, reference):
    @topi.operator
    def shaped(words):
        def at_point(i):
            return (
                variates.exponential(words[i]),
                variates.gumbel(words[i]),
                *variates.normals([words[i]] * 2),
            )

        return te.compute(words.shape, at_point)

    ends = [1 << power for power in range(bits)] + [2**bits - (1 << power) for power in range(bits)] + [0]
    words = np.concatenate([np.array(ends, f"uint{bits}"), random.bits(KEY, 2000, f"uint{bits}")])
    u, rest = ((each >> 1 | 1).astype(float) * 2.0 ** (1 - bits) for each in (words, ~words))
    expected = np.where(u < 0.5, -np.log(u), -np.log1p(-np.minimum(rest, 0.5)))
    exponential, gumbel, x, y = shaped(words)
    tolerance = 6 * np.finfo(x.dtype).eps
    np.testing.assert_allclose(exponential, expected, rtol=tolerance)
    np.testing.assert_allclose(gumbel, -np.log(expected), rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(np.hypot(x, y), np.sqrt(2 * expected), rtol=tolerance)
    angle = (words >> 2 << 2 | 2).view(f"int{bits}") * (np.pi / 2 * 2.0**-bits)
    np.testing.assert_allclose(
        np.minimum(abs(x), abs(y)) / np.hypot(x, y), abs(np.sin(angle)), rtol=tolerance
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_uniform_never_reaches_its_end(dtype, reference):
    low = np.array([[0], [2**7], [2**22 if dtype == "float32" else -1]], "float32")
    drawn = random.uniform(KEY, (3, 5000), dtype, low, low + 1).astype("float32")
    assert (drawn >= low).all() and (drawn < low + 1).all()


def test_uniform_has_a_gradient_in_its_bounds(reference):
    def total(low, high):
        return topi.sum(random.uniform(KEY, 5, None, low, high))

    of_low, of_high = topi.grad(total, (0, 1))(np.ones((), "float32"), np.full(5, 3, "float32"))
    np.testing.assert_allclose(of_high, random.uniform(KEY, 5), rtol=1e-6)
    np.testing.assert_allclose(of_low, 5 - of_high.sum(), rtol=1e-6)


@pytest.mark.long
def test_numbers_and_sizes_that_vary_between_calls_draw_the_same():
    def draws(key, logits, n, p):
        key = random.fold_in(key, n)
        return (
            random.randint(key, (n, 3), -n, 5 * n),
            random.uniform(key, n, minval=p, maxval=n),
            random.bernoulli(key, p, (2, n)),
            topi.dropout(logits, p, key=key),
            random.categorical(key, logits),
            random.split(random.key(n), n),
        )

    jitted = topi.jit(draws)
    for n in 3, 70, 9, 133:
        logits = np.ones((n % 4, n), "float32")
        with Target("reference"):
            expected = draws(KEY, logits, n, 3 / n)
        for way in draws, jitted:
            assert all(map(np.array_equal, way(KEY, logits, n, 3 / n), expected))
    captured = topi.capture(random.categorical, KEY, te.placeholder((te.var("rows"), te.var("classes"))))
    assert np.array_equal(topi.compile(captured)(KEY, LOGITS), random.categorical(KEY, LOGITS))


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("int8", -128, 128),
        ("int32", -3, 4),
        ("uint32", 0, 2**32),
        ("int64", -(2**63), 2**62),
        ("uint64", 7, 2**64 - 1),
    ],
)
def test_randint_scales_the_stream_exactly(dtype, low, high, reference):
    width = 2 if "64" in dtype else 1
    words = random.bits(KEY, (50, width), "uint64").tolist()
    fractions = [row[0] << 64 | row[1] if width == 2 else row[0] for row in words]
    drawn = random.randint(KEY, 50, low, high, dtype)
    assert drawn.dtype == dtype
    assert drawn.tolist() == [low + (each * (high - low) >> 64 * width) for each in fractions]


def test_randint_clips_arrays_of_bounds_to_its_dtype(reference):
    drawn = random.randint(KEY, (3000, 3), np.array([-900, 5, 900]), np.array([900, 2, 999]), "uint8")
    assert [set(column) for column in drawn.T.tolist()] == [set(range(256)), {5}, {255}]


def test_bernoulli_and_categorical_have_their_probabilities(reference):
    p = np.float32([0, 0.1, 0.9, 1])
    shares = random.bernoulli(KEY, p, (20_000, 4)).mean(0)
    assert shares[[0, 3]].tolist() == [0, 1] and abs(shares - p).max() < 0.01
    drawn = random.categorical(KEY, LOGITS, shape=(10_000, 2))
    shares = (drawn[..., None] == np.arange(5)).mean(0)
    assert drawn.dtype == "int32" and shares[0, 2] == 0 and abs(shares - topi.softmax(LOGITS)).max() < 0.02
    assert np.array_equal(random.categorical(KEY, LOGITS.T, 0, (10_000, 2)), drawn)


def test_dropout_zeroes_where_bernoulli_says_even_an_infinity(reference):
    x = np.full(100, np.inf, "float32")
    assert np.array_equal(topi.dropout(x, 0.3, key=KEY), np.where(random.bernoulli(KEY, 0.3, 100), 0, x))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: random.normal(0, (3,)), ArgumentError, "topi.random.key"),
        (lambda: random.normal(np.zeros((2, 2), "uint32")), ArgumentError, "two uint32"),
        (lambda: random.normal(KEY, (-1,)), topi.ShapeError, "negative"),
        (lambda: random.normal(KEY, 3, "int32"), ArgumentError, "a float"),
        (lambda: random.bits(KEY, 3, "int32"), ArgumentError, "unsigned"),
        (lambda: random.key(1.5), ArgumentError, "integer"),
        (lambda: random.key(2**64), InvalidValueError, "64 bits"),
        (lambda: random.fold_in(KEY, np.arange(3)), topi.ShapeError, "one integer"),
        (lambda: random.uniform(KEY, 3, minval=np.zeros(4)), topi.ShapeError, "broadcast"),
        (lambda: random.randint(KEY, 3, 5, 5), InvalidValueError, "no integer"),
        (lambda: random.randint(KEY, 3, 0, 300, "uint8"), InvalidValueError, "0 to 256"),
        (lambda: random.randint(KEY, 3, 0, 2.5), ArgumentError, "integer"),
        (lambda: random.bernoulli(KEY, 1.5), InvalidValueError, "probability"),
        (lambda: random.categorical(KEY, LOGITS[:, :0]), topi.ShapeError, "nothing to choose"),
        (lambda: topi.dropout(LOGITS), ArgumentError, "key="),
        (lambda: topi.dropout(LOGITS, float("nan"), key=KEY), InvalidValueError, "probability"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
