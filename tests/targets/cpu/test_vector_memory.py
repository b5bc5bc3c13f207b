"""Lanes that are not side by side in memory: shuffles, gathers and interleaved stores, beside unreadable pages."""

import platform
import re

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import schedule_auto, schedule_injective, te
from tests.schedules.running import check
from tests.targets.cpu.test_snippets import fenced_page

NARROWER = ["cpu -mattr=-avx"] if platform.machine() == "x86_64" else []
SPECS = pytest.mark.parametrize("spec", ["cpu", *NARROWER])


def built(inputs, out, spec="cpu"):
    with Target(spec):
        return targets.build(schedule_injective(out), [*inputs, out])


def fenced(shape, dtype):
    """The same numbers at the start of a fenced page, and then at its end."""
    page, size = fenced_page().view(dtype), int(np.prod(shape))
    for part in (page[:size], page[-size:]):
        part[:] = (np.arange(size) * 37 - 99).astype(dtype)
        yield part.reshape(shape)


def result(kernel, expected, *arrays):
    found = np.zeros_like(expected, order="C")
    kernel(*arrays, found)
    return found


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("step", [2, 3, 4, -1])
def test_strided_loads_are_shuffles_that_read_nothing_beyond_their_array(step, dtype):
    x = te.placeholder((63 * abs(step) + 1,), dtype, "x")
    kernel = built([x], te.compute((64,), lambda i: x[i * step if step > 0 else 63 - i]))
    for array in fenced(x.shape, dtype):
        np.testing.assert_array_equal(result(kernel, array[::step], array), array[::step])
    assert "x_lanes" not in kernel.source or (dtype == "float64" and step > 0)


@SPECS
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "float32", "int64"])
@pytest.mark.parametrize("count", [5, te.var("count")], ids=["fixed", "symbolic"])
def test_a_gather_of_whole_pixels_reads_nothing_beyond_its_array(count, dtype, spec):
    x, picks = te.placeholder((count, 3), dtype, "x"), te.placeholder((43,), "int32", "picks")

    def pixel(i, c):
        inside = (picks[i] >= 0) & (picks[i] < count)
        return te.if_then_else(inside, x[picks[i], c].astype("float32"), -1)

    kernel = built([x, picks], te.compute((43, 3), pixel), spec)
    chosen = np.resize(np.int32([4, 0, 2**31 - 1, 3, -(2**31), 1, 5]), 43)
    for rows in (5,) if isinstance(count, int) else (5, 1):
        for array in fenced((rows, 3), dtype):
            inside = ((chosen >= 0) & (chosen < rows))[:, None]
            expected = np.where(inside, array[chosen.clip(0, rows - 1)].astype("float32"), np.float32(-1))
            np.testing.assert_array_equal(result(kernel, expected, array, chosen), expected)
    assert "gather_" in kernel.source


def test_bytes_are_gathered_from_a_cropped_array_and_widened_to_doubles():
    @topi.operator
    def halves(x, picks):
        return te.compute((len(chosen), 3), lambda i, c: (x[picks[i], c] * 0.5).astype("uint8"))

    chosen = np.arange(43, dtype="int32") % 9
    for array in fenced((9, 5), "uint8"):
        np.testing.assert_array_equal(halves(array[:, 2:], chosen), array[chosen, 2:] // 2)
    assert "gather_words" in halves.explain(array[:, 2:], chosen).source


def test_the_channels_of_a_pixel_share_one_gather():
    x, picks = te.placeholder((256, 3), "uint8", "x"), te.placeholder((16,), "uint8", "picks")
    source = built([x, picks], te.compute((16, 3), lambda i, c: x[picks[i], c])).source
    assert source.partition("void kernel")[2].count("gather_words") == 1


def test_a_bad_index_in_a_gather_of_bytes_is_an_error():
    x, picks = te.placeholder((9,), "uint8", "x"), te.placeholder((32,), "int32", "picks")
    kernel = built([x, picks], te.compute((32,), lambda i: x[picks[i]]))
    with pytest.raises(IndexError):
        kernel(np.zeros(9, "uint8"), np.arange(32, dtype="int32") * 10**6, np.zeros(32, "uint8"))


@SPECS
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_planes_are_interleaved_in_whole_vectors(channels, dtype, spec):
    x = te.placeholder((channels, 75), dtype, "x")
    kernel = built([x], te.compute((75, channels), lambda i, c: x[c, i]), spec)
    for array in fenced(x.shape, dtype):
        np.testing.assert_array_equal(result(kernel, array.T, array), array.T)
    assert "permute_" in kernel.source


@SPECS
@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_narrow_channels_are_parted_and_joined_around_work_in_floats(channels, dtype, spec):
    x = te.placeholder((40, channels), dtype, "x")
    halved = te.compute(x.shape, lambda i, c: (x[i, channels - 1 - c].astype("float32") / 2).astype(dtype))
    kernel = built([x], halved, spec)
    for array in fenced(x.shape, dtype):
        expected = (array[:, ::-1] / 2).astype(dtype)
        np.testing.assert_array_equal(result(kernel, expected, array), expected)


def test_bytes_under_a_mask_are_read_whole_only_within_their_array():
    x = te.placeholder((3, 41), "uint8", "x")
    kernel = built([x], te.compute((3, 45), lambda i, j: te.if_then_else((j > 1) & (j < 43), x[i, j - 2], 7)))
    for array in fenced(x.shape, "uint8"):
        expected = np.pad(array, ((0, 0), (2, 2)), constant_values=7)
        np.testing.assert_array_equal(result(kernel, expected, array), expected)


@pytest.mark.parametrize(("source", "dtype"), [("float32", "int64"), ("int64", "float32")])
def test_positions_too_large_for_32_bits_are_converted_exactly_among_small_ones(source, dtype):
    x = te.placeholder((40,), source, "x")
    kernel = built([x], te.compute(x.shape, lambda i: x[i].astype(dtype)))
    values = (np.arange(40) * 3.7 - 50).astype(source)
    values[[1, 10, 19, 28]] = 2**31, -(2**31), -(2**31) - 256, 2**62
    np.testing.assert_array_equal(result(kernel, values.astype(dtype), values), values.astype(dtype))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_elements_that_are_repeated_are_shuffled_from_part_of_a_vector(dtype):
    x = te.placeholder((3, 48), dtype, "x")
    kernel = built([x], te.compute((3, 96), lambda i, j: x[i, j // 2]))
    for array in fenced(x.shape, dtype):
        np.testing.assert_array_equal(result(kernel, array.repeat(2, 1), array), array.repeat(2, 1))
    assert "permute_" in kernel.source


def test_a_short_accumulator_stays_in_a_register():
    x, k = te.placeholder((500, 3), name="x"), te.reduce_axis((0, 500))
    sums = te.compute((3,), lambda j: te.sum(x[k, j], k), "sums")
    centred = te.compute(x.shape, lambda i, j: x[i, j] - sums[j], "centred")
    with Target("cpu"):
        source = check(schedule_auto(centred), [x, centred]).source
    assert "sums_total" in source and not re.search(r"store_masked_\w+\(&?sums_", source)
