"""Index arithmetic gives what NumPy's int64 gives, where it overflows too."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import schedules
import targets
import topi
from schedules import te

K, BIG = 2654435761, 6364136223846793005

HASHES = [
    lambda i: (i * K + 1) * K % 1000,
    lambda i: (i * BIG * 1000 + i) % 1000,
    lambda i: i * BIG // 2**54 + 512,
    lambda i: (i * BIG >> 54) + 512,
    lambda i: ((i << 60) // 7 ^ i * BIG) % 1000,
    lambda i: abs(i * 2**62) % 997,
    lambda i: (i + 3) ** 19 % 1000,
    lambda i: (i * BIG < 0) * 5 + (i + (2**63 - 9) > i) * 7,
    lambda i: -(i * 2**61 * 4) // 2**61 + 4,
    lambda i: i * BIG // 2**40 // 2**40 + 1,
    lambda i: (i * BIG // 1000 < i * 2**56) * 1,
]


@topi.operator
def looked_up(table, x):
    return te.compute(x.shape, lambda i: tuple(table[each(i)] for each in HASHES))


def fenced_table():
    """Its elements are their own indices, and -1 lies around it."""
    return np.pad(np.arange(1024), 2048, constant_values=-1)[2048:-2048]


def test_a_hash_of_an_index_is_numpys_for_fixed_and_varying_lengths(target):
    for length in (21, 34, 55):
        wanted = [each(np.arange(length)) for each in HASHES]
        assert_array_equal(looked_up(fenced_table(), np.zeros(length)), wanted)


def test_a_product_that_fits_still_does_when_its_short_axis_is_split(target):
    @topi.operator
    def steep(table, x):
        return te.compute(x.shape, lambda i: table[i * 2**55 % 997] + (i * 2**56 < 2**57))

    for length in (2, 3, 100):
        i = np.arange(length)
        assert_array_equal(steep(fenced_table(), np.zeros(length)), i * 2**55 % 997 + (i < 2))


def test_a_hash_is_numpys_for_a_declared_size_and_in_a_saved_module(tmp_path):
    graph = topi.capture(looked_up, fenced_table(), te.placeholder((te.var("n"),)))
    topi.compile(graph, "cpu").save(tmp_path / "m.topi")
    found = topi.load(tmp_path / "m.topi")(fenced_table(), np.zeros(40, "float32"))
    assert_array_equal(found, [each(np.arange(40)) for each in HASHES])


def test_a_read_that_only_wrapping_takes_outside_is_refused(target):
    @topi.operator
    def clamped_above(table):
        return te.compute((8,), lambda i: table[te.minimum(i * BIG, 9)])

    with pytest.raises(schedules.BoundsError):
        clamped_above(np.zeros(10))


def test_scatters_ranges_and_conversions_wrap_too(target):
    @topi.operator
    def several(x):
        def counted(i):
            k = te.reduce_axis((0, i * BIG % 5))
            return te.sum(k + 1, k)

        spread = te.scatter(x, (9,), lambda i: (i * BIG * 3 % 9, 1.0), te.sum)
        return spread, te.compute((9,), counted), te.compute((9,), lambda i: (i * BIG).astype("float64"))

    i = np.arange(9)
    wanted = np.bincount(i * BIG * 3 % 9, minlength=9), (i * BIG % 5) * (i * BIG % 5 + 1) // 2, i * BIG * 1.0
    assert_array_equal(several(np.zeros(9)), wanted)


def test_an_index_compares_with_the_least_and_the_greatest_int64():
    @topi.operator
    def before(x):
        return te.compute(x.shape, lambda i, j: (j < i * 2**62, j - 5 < 2**63 - 1))

    for width in (19, 21):
        i, j = np.indices((5, width))
        assert_array_equal(before(i), [j < i * 2**62, j >= 0])


def test_reads_in_a_range_that_only_its_values_bound_are_checked_at_once():
    @topi.operator
    def prefixes(x):
        def prefix(i):
            k = te.reduce_axis((0, (i * BIG - i * BIG + i) * 2))
            return te.sum(x[k], k)

        return te.compute((5,), prefix)

    assert prefixes(np.ones(8)).tolist() == [0, 2, 4, 6, 8]


def test_a_variant_for_small_numbers_does_not_serve_those_that_overflow():
    @topi.operator
    def mixed(x, seed):
        return te.compute(x.shape, lambda i: ((i * seed * 10 + 3) % 10, i + seed * seed * seed % 1000))

    for seed in (3, 5, 7, 2**30, BIG, BIG + 2, 9):
        wanted = (np.arange(12) * seed * 10 + 3) % 10, np.arange(12) + seed**3 % 1000
        assert_array_equal(mixed(np.zeros(12), seed), wanted)


def test_a_scalar_argument_that_would_overflow_unforeseen_is_refused():
    shift, step = te.var("shift"), te.var("step")
    x = te.placeholder((te.var("n"),), "int64")
    out = te.compute(x.shape, lambda i: (i + shift * 10) % 10 + i * step * 10 % 10)
    kernel, found = targets.build(te.create_schedule(out.op), [x, out, shift, step]), np.empty(6, "int64")
    kernel(found.copy(), found, 5, BIG)
    assert_array_equal(found, np.arange(6) + np.arange(6) * BIG * 10 % 10)
    with pytest.raises(schedules.RangeError, match=f"shift = {BIG}"):
        kernel(found.copy(), found, BIG, 1)


def test_an_integer_past_64_bits_wraps_in_a_product_and_is_refused_as_a_divisor():
    golden = 0x9E3779B97F4A7C15

    @topi.operator
    def hashed(x, modulus):
        return te.compute(x.shape, lambda i: (i * golden % modulus, i * golden < 2**64))

    assert_array_equal(hashed(np.zeros(9), 11), [np.arange(9) * (golden - 2**64) % 11, [True] * 9])
    with pytest.raises(schedules.RangeError, match="uint64"):
        hashed(np.zeros(9), 2**64)


def test_ordinary_arithmetic_on_symbolic_sizes_stays_exact():
    n, m = te.var("n"), te.var("m")
    flat = te.placeholder((n * n * m,))
    cube = te.compute((n, n, m), lambda i, j, k: flat[(i * n + j) * m + k])
    program = schedules.lower(te.create_schedule(cube.op), [flat, cube])
    assert "int64" not in str(program) and not program.accesses
