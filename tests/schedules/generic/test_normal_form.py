"""However a contraction is spelled, it gets the schedule of the plain one, and still means what was written."""

import functools
import operator
import random

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import BoundsError, lower, schedule_auto, te
from schedules.ir.loops import For, find
from tests.schedules.running import allocated, shape_of

KINDS = [
    "cpu",
    pytest.param("opencl", marks=pytest.mark.opencl),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
SIZES = {te.var("m"): 37, te.var("n"): 41, te.var("depth"): 45}
MASKS = [
    lambda m, i, j, k: k <= i,
    lambda m, i, j, k: i - k < 9,
    lambda m, i, j, k: 2 * k >= j,
    lambda m, i, j, k: j <= i,
    lambda m, i, j, k: k < i + j,
    lambda m, i, j, k: i // 8 == k // 8,
    lambda m, i, j, k: m[i, k] > 0,
    lambda m, i, j, k: m[k, j] > 0,
    lambda m, i, j, k: m[0, k] > 0,
    lambda m, i, j, k: m[i, j] > 0,
]


def respelled(seed):
    """The arguments of a product of `a` and `b`, with a few changes of spelling that are drawn at random."""
    chance = random.Random(seed)
    m, n, depth = SIZES if chance.random() < 0.2 else SIZES.values()
    dtype = chance.choice(["float32", "float32", "float32", "float64", "int32"])
    a, b, c = (te.placeholder((50, 50), dtype, name) for name in "abc")
    mask, picks = te.placeholder((50, 50), "int32", "mask"), te.placeholder((50,), "int64", "picks")
    is_sum = chance.random() < 0.8

    def sometimes(value, otherwise, rate=0.25):
        return value if chance.random() < rate else otherwise

    def element(i, j):
        k = te.reduce_axis((sometimes(j // 2, 0), sometimes(i + 1, depth)), "k")
        row, column, term = (sometimes(picks[index], index, 0.15) for index in (i, j, k))
        factors = [sometimes(a[k, row], a[row, k]), sometimes(b[column, term], b[term, column])]
        factors += [factor for factor in (c[i, j], c[i, k], c[k, j], c[0, k], 2) if chance.random() < 0.2]
        chance.shuffle(factors)
        value = functools.reduce(operator.mul if is_sum else operator.add, factors)
        conditions = [each(mask, i, j, k) for each in chance.sample(MASKS, chance.choice([0, 1, 1, 2]))]
        if conditions and is_sum and chance.random() < 0.3:
            value = te.if_then_else(conditions.pop(), value, 0)
        where = te.all(*conditions) if conditions else None
        return (te.sum if is_sum else te.max)(value, k, where=where, init=sometimes(c[j, i], None))

    out = te.compute((m, n), element, "out")
    sized = te.placeholder((m, n, depth), "bool", "sized")
    return [a, b, c, mask, picks, sized, out]


def results(args, kind, arrays):
    with Target(kind):
        kernel = targets.build(schedule_auto(args[-1]), args)
    kernel(*arrays, out := np.full(shape_of(args[-1], SIZES), 77, args[-1].dtype))
    return out


@pytest.mark.parametrize("spec", ["cpu", "cuda -arch=sm_80"])
@pytest.mark.parametrize("seed", range(16))
def test_any_respelling_of_a_product_is_tiled(seed, spec):
    args = respelled(seed)
    with Target(spec):
        schedule = schedule_auto(args[-1])
    assert sum(stage.op.name.endswith(".tile") for stage in schedule.stages) == 1
    assert not any(stage.refusals for stage in schedule.stages)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long
def test_any_respelling_of_a_product_keeps_its_meaning(seed, kind):
    args, chance = respelled(seed), np.random.default_rng(seed)
    arrays = [chance.integers(-3, 4, shape_of(each, SIZES)).astype(each.dtype) for each in args[:-1]]
    arrays[4] = chance.permutation(50)
    np.testing.assert_array_equal(results(args, kind, arrays), results(args, "reference", arrays))
    if args[0].dtype != "int32":
        arrays[0][5, 20] = arrays[1][30, 7] = np.nan
        np.testing.assert_array_equal(results(args, kind, arrays), results(args, "reference", arrays))


def product(term):
    """An operator whose element is ``term(a, b, c, i, j, k)``."""

    def defined(a, b, c):
        k = te.reduce_axis((0, a.shape[1]), "k")
        return te.compute((a.shape[0], b.shape[1]), lambda i, j: term(a, b, c, i, j, k), "out")

    return topi.operator(defined)


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize("kind", KINDS)
def test_a_masked_term_leaks_no_infinity(kind):
    a, b = ones(40, 40), ones(40, 24)
    a[np.triu_indices(40, 1)], b[33, 2] = np.nan, np.inf
    with Target(kind):
        found = product(lambda a, b, c, i, j, k: te.sum(a[i, k] * b[k, j], k, where=k <= i))(a, b, b)
    expected = np.arange(1.0, 41)[:, None].repeat(24, 1)
    expected[33:, 2] = np.inf
    np.testing.assert_array_equal(found, expected)


def test_a_zero_that_is_written_as_a_factor_still_meets_an_infinity():
    b = ones(40, 24)
    triangle = product(lambda a, b, c, i, j, k: te.sum(te.if_then_else(k <= i, a[i, k], 0) * b[k, j], k))
    assert (triangle(ones(40, 40), b, b)[:, 2] == np.arange(1, 41)).all()
    b[33, 2] = np.inf
    found = triangle(ones(40, 40), b, b)[:, 2]
    assert np.isnan(found[:33]).all() and np.isinf(found[33:]).all()


def test_a_factor_of_no_terms_is_not_used():
    scaled = product(lambda a, b, c, i, j, k: te.sum(a[i, k] * b[k, j] * c[i, j], k, where=k < i))
    found = scaled(ones(20, 20), ones(20, 20), ones(20, 20) * np.nan)
    assert (found[0] == 0).all() and np.isnan(found[1:]).all()


def test_a_read_that_only_the_mask_keeps_in_bounds_is_safe():
    lagged = product(lambda a, b, c, i, j, k: te.sum(c[i - k] * b[k, j], k, where=k <= i))
    assert (lagged(ones(40, 40), ones(40, 24), ones(40)) == np.arange(1, 41)[:, None]).all()
    with pytest.raises(BoundsError, match=r"c\[i - k\]"):
        lagged(ones(40, 40), ones(40, 24), ones(39))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_a_bad_gathered_index_is_reported_unless_it_is_masked(kind):
    gathered = product(lambda a, b, c, i, j, k: te.sum(a[i, k] * b[c[k], j], k, where=k <= i))
    picks = np.arange(40)
    picks[30] = 2**32
    with Target(kind):
        assert np.asarray(gathered(ones(30, 40), ones(40, 24), picks))[-1, 0] == 30
        with pytest.raises(IndexError, match=r"outside 'b' of shape \(40, 24\): `b\[c\[k\]"):
            np.asarray(gathered(ones(31, 40), ones(40, 24), picks))


@pytest.mark.parametrize("spec", ["cpu", "cuda -arch=sm_80"])
@pytest.mark.parametrize(
    "element",
    [
        lambda a, i, j, k: te.sum(a[i, k] * a[k, j], k, where=k <= i),
        lambda a, i, j, k: te.min(a[i, k] + a[k, j], k, where=k >= j),
        lambda a, i, j, k: te.sum(te.if_then_else(k <= i, a[i, k], 0) * a[k, j], k),
        lambda a, i, j, k: te.if_then_else(j <= i, te.sum(a[i, k] * a[k, j], k), 0),
    ],
)
def test_tiles_that_are_wholly_masked_are_skipped(element, spec):
    a, k = te.placeholder((256, 256)), te.reduce_axis((0, 256), "k")
    out = te.compute(a.shape, lambda i, j: element(a, i, j, k))
    with Target(spec):
        program = lower(schedule_auto(out), [a, out])
    assert any(loop.start.reads or loop.stop.reads for loop in find(For, program.kernels[-1].body))


@pytest.mark.parametrize("kind", KINDS)
def test_a_range_from_data_is_tiled_and_still_checked(kind):
    def between(a, b, c, i, j, _):
        k = te.reduce_axis((c[i, 0], c[i, 1]), "k")
        return te.sum(a[i, k] * b[k, j], k)

    ends, arrays = np.array([[3, 40], [70, -5], [0, 9], [5, 5]] * 6), (ones(24, 40), ones(40, 24))
    with Target(kind):
        ragged = product(between)
        assert "out.tile" in allocated(ragged.explain(*arrays, ends).loops)
        assert (np.asarray(ragged(*arrays, ends)).T == [37, 0, 9, 0] * 6).all()
        for ends[0] in ([3, 41], [-1, 40]):
            with pytest.raises(IndexError, match="an index that comes from data is outside"):
                np.asarray(ragged(*arrays, ends))


def test_a_mask_can_be_an_operand():
    gathering = product(lambda a, b, c, i, j, k: te.sum(b[k, j], k, where=a[i, k] > 0))
    a, b = np.tri(20, 30, dtype="float32"), ones(30, 24)
    b[25] = np.nan
    assert "out.tile" in allocated(gathering.explain(a, b, b).loops)
    assert (np.arange(1, 21) == gathering(a, b, b).T).all()


def test_a_chain_of_three_matrices_is_two_products():
    def chain(a, b, c, i, j, k):
        m = te.reduce_axis((0, c.shape[0]))
        return te.sum(a[i, k] * c[m, j] * b[k, m], [k, m])

    a, b, c = np.random.default_rng(0).integers(-3, 4, (3, 24, 24)).astype("float32")
    assert sum(name.endswith(".tile") for name in allocated(product(chain).explain(a, b, c).loops)) == 2
    np.testing.assert_array_equal(product(chain)(a, b, c), a @ b @ c)


def test_the_greatest_magnitude_keeps_a_nan():
    a, b = ones(20, 30), ones(30, 24) * 3
    a[4, 7], a[5, 0] = -np.nan, -np.inf
    found = product(lambda a, b, c, i, j, k: te.max(abs(a[i, k] - b[k, j]), k))(a, b, b)
    np.testing.assert_array_equal(found, abs(a[:, :, None] - b).max(1))


@pytest.mark.parametrize(
    ("term", "told"),
    [
        (
            lambda a, b, c, i, j, k: te.sum(a[i, r := te.reduce_axis((0, c[i]), "r")] * b[2 * r, j], r),
            "the range of 'r' comes from data",
        ),
        (
            lambda a, b, c, i, j, k: te.sum(a[i, k] * b[k, j] * a[(i + j) % 160, k], k),
            "`a[(i + j) % 160, k]` moves with both 'i' and 'j'",
        ),
    ],
)
def test_explain_says_why_a_product_is_not_tiled(term, told):
    assert told in str(product(term).explain(ones(160, 160), ones(160, 160), np.arange(160)))


def test_a_gather_whose_other_index_needs_its_guard_is_not_refused():
    @topi.operator
    def shifted(a, b, rows):
        k = te.reduce_axis((0, 8))
        return te.compute(
            (9, 7),
            lambda i, j: te.sum(a[rows[k], k - 1] * b[k, j] * a[i, k], k, where=(k > 0) & (b[k, j] > 0)),
        )

    a, b = np.arange(72, dtype="float32").reshape(9, 8) % 5, np.arange(56, dtype="float32").reshape(8, 7) % 3
    with Target("reference"):
        wanted = shifted(a, b, np.arange(8)[::-1])
    assert np.array_equal(shifted(a, b, np.arange(8)[::-1]), wanted)
