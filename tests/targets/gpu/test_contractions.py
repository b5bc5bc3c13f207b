"""Tiled contractions: every tile, layout and instruction, against the reference."""

import functools

import attrs
import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import knobs, schedule_auto, te
from tests.schedules.running import check, matmul
from tests.simulator.counting import count

M, N, K = te.var("m"), te.var("n"), te.var("depth")


def product(m, n, depth, first="float32", second=None, layout="ik,kj"):
    sizes, (left, right) = {"i": m, "j": n, "k": depth}, layout.split(",")
    a = te.placeholder([sizes[axis] for axis in left], first, "a")
    b = te.placeholder([sizes[axis] for axis in right], second or first, "b")
    k, wide = te.reduce_axis((0, depth), "k"), "int32" if "int8" in first else "float32"

    def element(i, j):
        at = {"i": i, "j": j, "k": k}
        return te.sum(a(*map(at.get, left)).astype(wide) * b(*map(at.get, right)).astype(wide), k)

    return [a, b, te.compute((m, n), element, "c")]


def right(args, *sizes):
    return check(schedule_auto(args[-1]), args, None, *sizes)


def launches(kernel, sizes=None):
    return [
        kernel._executable.program.kernels[step.kernel].label
        for step in kernel._executable.plan(sizes or {}).steps
    ]


@pytest.mark.parametrize("layout", ["ik,kj", "ki,jk"])
@pytest.mark.parametrize("types", [("float32",), ("float16",), ("int8", "uint8")], ids="-".join)
def test_either_layout_of_each_operand(gpu, layout, types):
    right(product(48, 80, 112, *types, layout=layout))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("sizes", [(4096, 4096), (16, 4096), (512, 512), (4096, 24)], ids=str)
def test_the_tile_of_a_large_product_serves_a_small_one(sizes, dtype):
    with Target("cuda"):
        with knobs.setting({}) as large:
            schedule_auto(product(*sizes, 4096, dtype)[-1])
        args, wanted = product(M, N, 304, dtype), large.chosen["tile"]
        with knobs.setting({"tile": wanted}) as small:
            schedule = schedule_auto(args[-1])
        assert small.chosen["tile"] == wanted
        check(schedule, args, None, {M: 131, N: 144})


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["ik,kj", "ki,jk"])
@pytest.mark.parametrize("tile", ["128x256x64 by 256", "128x128x64 by 256", "64x64x64 by 128"])
def test_hoppers_warpgroups_take_either_layout_and_any_sizes(tile, layout):
    if "wgmma" not in targets.facts("cuda").features:
        pytest.skip("Only Hopper has wgmma.")
    with Target("cuda"), knobs.setting({"tile": tile}):
        args, sizes = product(M, N, K, "float16", layout=layout), ((136, 264, 328), (67, 35, 41), (8, 8, 0))
        kernel = right(args, *(dict(zip((M, N, K), each, strict=True)) for each in sizes))
    assert "wgmma" in kernel.source


def test_sizes_choose_the_tile_when_it_is_called(gpu):
    kernel = right(product(M, 384, 96), {M: 1}, {M: 130}, {M: 0})
    few, many = (launches(kernel, {M: rows}) for rows in (8, 1 << 16))
    assert len(few) == len(many) == 1 and few != many


def test_a_deep_product_is_cut_into_parts_that_are_joined_in_order(gpu):
    assert launches(right(product(20, 24, 5000)))[-1].endswith("parts")
    a, b = (te.placeholder(shape, "int32") for shape in ((16, 4000), (4000, 17)))
    k = te.reduce_axis((0, 4000))
    earliest = te.comm_reducer(
        lambda x, y: tuple(te.if_then_else(y[0] > x[0], new, old) for old, new in zip(x, y, strict=True)),
        lambda value, index: (te.min_value(value), te.const(-1, index)),
    )
    best, place = te.compute((16, 17), lambda i, j: earliest((a[i, k] + b[k, j], k.astype("int32")), k))
    assert launches(check(schedule_auto([best, place]), [a, b, best, place]))[-1].endswith("parts")


def test_a_side_may_have_three_operands(gpu):
    *rows, b = (te.placeholder(shape) for shape in (*[(40, 100)] * 3, (100, 36)))
    k = te.reduce_axis((0, 100))

    def element(i, j):
        return te.sum(functools.reduce(te.maximum, (a[i, k] for a in rows), b[k, j]), k)

    right([*rows, b, te.compute((40, 36), element)])


def test_each_of_several_long_sums_is_compensated(gpu):
    depth, tenth = 1 << 15, np.float32(0.1)
    a, b, k = te.placeholder((16, depth)), te.placeholder((depth, 16)), te.reduce_axis((0, depth))
    both = te.comm_reducer(
        lambda x, y: (x[0] + y[0], x[1] + y[1]), lambda *types: tuple(te.const(0, each) for each in types)
    )
    sums = te.compute((16, 16), lambda i, j: both((a[i, k] * b[k, j], a[i, k] + b[k, j]), k))
    small = attrs.evolve(targets.facts(), cores=2)  # So that the parts are long.
    with targets.get_facts.scoped(gpu.kind.name, lambda _: small):
        kernel = targets.build(schedule_auto(sums), [a, b, *sums])
    kernel(np.full(a.shape, tenth), np.full(b.shape, tenth), *(found := np.empty((2, 16, 16), "float32")))
    for total, term in zip(found, (float(tenth) ** 2, 2 * float(tenth)), strict=True):
        np.testing.assert_allclose(total, depth * term, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_arrays_may_start_anywhere_and_have_rows_of_any_length(gpu, dtype):
    args = product(M, N, K, dtype)
    kernel, chance = targets.build(schedule_auto(args[-1]), args), np.random.default_rng(0)
    for (m, n, depth), start in (((24, 32, 40), 0), ((24, 32, 40), 1), ((19, 35, 41), 0), ((17, 16, 0), 0)):
        a, b = (chance.integers(-3, 4, size + start).astype(dtype) for size in (m * depth, depth * n))
        x, y, out = (topi.asarray(each, device=gpu) for each in (a, b, np.zeros(m * n + start, "float32")))
        kernel(*map(topi.reshape, (x[start:], y[start:], out[start:]), ((m, depth), (depth, n), (m, n))))
        expected = a[start:].reshape(m, depth).astype(float) @ b[start:].reshape(depth, n)
        assert np.array_equal(out.numpy()[start:], expected.ravel())


def test_an_images_channels_are_put_last_once(gpu):
    x, w = te.placeholder((1, 32, 23, 23), "float16", "x"), te.placeholder((128, 32, 3, 3), "float16", "w")
    kernel = right([x, w, topi.relu(topi.conv2d(x, w, padding=1))])
    assert sum("transposed" in label for label in launches(kernel)) == 2
    assert not any("padded" in label for label in launches(kernel))


@pytest.mark.cuda
def test_tf32_is_used_only_when_asked_for():
    a, b = np.random.default_rng(0).random((2, 64, 64), "float32")
    errors = {}
    for spec in ("cuda", "cuda -tf32"):
        with Target(spec):
            errors[spec] = abs(topi.matmul(a, b) / (a.astype(float) @ b) - 1).max()
    assert errors["cuda"] < 1e-6 < errors["cuda -tf32"] < 1e-3


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_skinny_product_fills_the_card_and_wastes_no_traffic(dtype):
    import cupy

    args = product(16, 2048, 2048, dtype)
    with Target("cuda"):
        kernel = targets.build(schedule_auto(args[-1]), args)
    arrays = [cupy.empty(each.shape, each.dtype) for each in args]
    launch = count(lambda: kernel(*arrays)).launches[0]
    assert launch.blocks >= 66 and max(launch.sectors.ratio, launch.passes.ratio) <= 1.1
    assert launch.resources.spill_bytes == 0
    assert launch.instructions == {"cp.async", *(() if dtype == "float32" else ("mma", "ldmatrix"))}


@pytest.mark.opencl
def test_no_thread_races_another(oclgrind):
    script = """
from genericfunc import Target
from tests.targets.gpu.test_contractions import product, right
with Target("opencl"):
    right(product(20, 36, 70, layout="ki,kj"))
"""
    assert oclgrind(script) == ""


def test_a_target_with_little_room_still_gets_it_right(gpu):
    with Target(f"{gpu.kind.name} -max_num_threads=32 -max_shared_memory_per_block=4096"):
        right(matmul(33, 40, 50))
