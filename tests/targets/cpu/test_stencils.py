"""The stages of an image pipeline share one kernel, and its rows run in whole vectors whatever their edges."""

import itertools
import re

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import lower, schedule_auto, te
from tests.random_programs.pipelines import EDGES, stencil
from tests.schedules.running import allocated, check

SPELLINGS = pytest.mark.parametrize("is_reduction", [False, True], ids=["written_out", "summed"])
HEIGHT, WIDTH = te.var("height"), te.var("width")


def blurs(shape, edge, is_reduction, count=3, dtype="float32"):
    x = y = te.placeholder(shape, dtype, "x")
    for _ in range(count):
        y = stencil(y, {0: 1, 1: 1}, edge, is_reduction=is_reduction)
    return [x, y]


def lowered(args):
    with Target("cpu"):
        return lower(schedule_auto(args[-1]), args, vector_bytes=32)


@SPELLINGS
@pytest.mark.parametrize(
    ("shape", "edge"),
    [
        ((500, 701), "padded"),
        *itertools.product([(500, 701), (HEIGHT, WIDTH, 3)], ["clamped", "reflected", "mirrored", "zero"]),
    ],
    ids=str,
)
def test_a_chain_of_blurs_is_one_kernel_that_keeps_a_few_rows(shape, edge, is_reduction):
    program = lowered(blurs(shape, edge, is_reduction, count=2))
    assert len(program.kernels) == 1 and not program.temporaries
    assert all(int(buffer.shape[0]) < 10 for buffer in allocated(program).values())


@pytest.mark.parametrize("edge", [*EDGES, "zero"])
def test_the_interior_of_an_rgb_row_fills_vectors_and_tests_nothing_in_them(edge):
    text = str(lowered(blurs((90, 700, 3), edge, False, count=1, dtype="uint8")))
    interior = re.search(
        r"fused.vector in range\(1, .*\n +for lane in lanes\(32\):\n((?: +\S+ = .*\n| +\S+\[.*\n)+)", text
    )
    assert interior and not re.search(r"lane[^\[\]]*\) // 3|\bif ", interior[1])


@SPELLINGS
def test_a_volume_is_cut_into_tiles_whose_planes_fit_the_cache(is_reduction):
    x = y = te.placeholder((40, 300, 512), name="x")
    for _ in range(2):
        y = stencil(y, {0: 1, 1: 1, 2: 1}, "clamped", is_reduction=is_reduction)
    (window,) = allocated(lowered([x, y])).values()
    assert int(window.shape[0]) == 3 and int(window.shape[1]) < 300


def summed(x):
    return stencil(x, {0: 1, 1: 1}, "clamped", is_reduction=True)


def sliced(x):
    wide = topi.pad(x, 1, mode="edge")
    return topi.add(topi.add(wide[:-2, 1:-1], wide[2:, 1:-1]), topi.subtract(wide[1:-1, :-2], wide[1:-1, 2:]))


@pytest.mark.parametrize("step", [topi.operator(summed), sliced], ids=["operators", "slices"])
def test_the_filters_of_a_graph_share_a_kernel(step):
    x = np.random.default_rng(0).integers(-3, 4, (200, 301)).astype("float32")
    module = topi.compile(topi.capture(lambda x: step(step(step(x))), x), "cpu")
    assert len(module.report().kernels) == 1 and not module.report().arena_bytes
    np.testing.assert_array_equal(module(x), step(step(step(x))))


def test_a_stage_that_is_also_a_result_is_stored():
    x, first = blurs((40, 50), "clamped", True, count=2)
    second = stencil(first, {0: 1}, "clamped", is_reduction=True)
    with Target("cpu"):
        kernel = check(schedule_auto([first, second]), [x, first, second])
    assert kernel.source.count("(const argument *arguments, parallel_for_t") == 2


def test_a_colour_matrix_is_applied_pixel_by_pixel_with_no_packing():
    x, matrix, k = (
        te.placeholder((40, 51, 3), "int8", "x"),
        te.placeholder((3, 3), name="m"),
        te.reduce_axis((0, 3)),
    )
    mixed = te.compute(x.shape, lambda i, j, c: te.sum(x[i, j, k] * matrix[c, k], k))
    args = [x, matrix, te.compute(x.shape, lambda *at: te.maximum(mixed[at], 0).astype("uint8"))]
    program = lowered(args)
    assert len(program.kernels) == 1 and not program.temporaries and not allocated(program)
    with Target("cpu"):
        check(schedule_auto(args[-1]), args)


def test_a_window_too_long_to_write_out_still_shares_the_kernel():
    x = te.placeholder((70, 90, 3), name="x")
    rows = stencil(x, {1: 18}, "clamped", is_reduction=True)
    args = [x, stencil(rows, {0: 18}, "clamped", is_reduction=True)]
    assert len(lowered(args).kernels) == 1
    with Target("cpu"):
        check(schedule_auto(args[-1]), args)


def test_a_result_depends_only_on_the_pixels_in_its_windows():
    @topi.operator
    def twice(x):
        k, m = te.reduce_axis((-1, 2)), te.reduce_axis((-1, 2))
        clamp, (h, w) = EDGES["clamped"], x.shape
        down = te.compute(x.shape, lambda i, j: te.sum(x[clamp(i + k, h), j] * 0.5, k))
        return te.compute(x.shape, lambda i, j: te.sum(down[i, clamp(j + m, w)], m, where=m != 0, init=1))

    x, expected = np.zeros((30, 37), "float32"), np.ones((30, 37), "float32")
    x[8, 20], expected[7:10, [19, 21]] = np.inf, np.inf
    np.testing.assert_array_equal(twice(x), expected)
