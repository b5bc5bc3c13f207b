"""What elementwise loops over large arrays get: prefetches, stores past the caches, pairs of vectors, short cuts."""

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import schedule_injective, te
from tests.schedules.running import check


def built(shape, formula, out_shape=None):
    x = te.placeholder(shape, name="x")
    y = te.compute(out_shape or shape, lambda *at: formula(x[at]), "y")
    with Target("cpu"):
        return targets.build(schedule_injective(y), [x, y])


def loops_of(kernel):
    return kernel.source.partition("void kernel")[2]


def test_only_large_arrays_are_prefetched():
    assert "prefetch_" in built((1 << 24,), abs).source
    assert "prefetch_" not in built((1 << 12,), abs).source


def test_rows_that_start_in_the_middle_of_a_vector_are_not_written_past_the_caches():
    assert "stream_" not in built((1 << 18, 1024), abs, (1 << 18, 1021)).source
    assert ("stream_" in built((1 << 18, 1024), abs, (1 << 18, 1008)).source) == (
        "avx" in targets.facts("cpu").features
    )


def test_vectors_go_in_pairs_when_they_are_written_past_the_caches_too():
    assert loops_of(built((1 << 28,), te.exp)).count("exp_f32x") == 2


@pytest.mark.parametrize("size", [0, 7, 16, 56, 4099])
def test_a_function_is_skipped_only_where_no_lane_needs_it(size):
    kernel = built((te.var("n"),), lambda value: te.if_then_else(value < 0, te.expm1(value), value))
    x, found = np.abs(np.random.default_rng(0).standard_normal(size, "float32")), np.zeros(size, "float32")
    x[5::23] *= -1
    x[6::50] = np.nan
    kernel(x, found)
    np.testing.assert_allclose(found, np.where(x < 0, np.expm1(x), x), rtol=1e-6)
    assert "any_" in loops_of(kernel)


def test_a_function_that_both_sides_need_is_not_tested_for():
    assert "any_" not in loops_of(built((4096,), te.sigmoid))


def test_each_part_of_a_concatenation_is_copied_by_a_loop_with_no_choice_in_it():
    parts = [te.placeholder((rows, 75), name="part") for rows in (2, 5, 1, 3)]
    with Target("cpu"):
        joined = topi.concat(parts)
        kernel = check(schedule_injective(joined), [*parts, joined])
    assert " ? " not in loops_of(kernel)


def test_rows_of_varying_length_are_whole_when_their_ends_are_written_past_the_caches():
    rows, columns = te.var("rows"), te.var("columns")
    x = te.placeholder((rows, columns), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, te.maximum(j - 1, 0)] + x[i, te.minimum(j + 1, columns - 1)])
    with Target("cpu"):
        kernel = targets.build(schedule_injective(y), [x, y])
    for length in (1024, 1021):
        data = np.resize(
            np.arange(999, dtype="float32"), (targets.facts("cpu").cache_bytes[-1] // 5000, length)
        )
        wide, found = np.pad(data, ((0, 0), (1, 1)), "edge"), topi.empty(data.shape, dtype="float32")
        kernel(data, found)
        assert np.array_equal(found, wide[:, :-2] + wide[:, 2:])
