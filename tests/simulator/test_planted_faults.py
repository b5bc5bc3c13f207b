"""The simulator can fail: each case is right as the product has it, and wrong with one fault put in."""

import re
from unittest import mock

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import knobs, schedule_auto, te
from targets.cuda.compiler import CudaCompiler

pytestmark = pytest.mark.simulator


def built(function, reference, shapes, dtypes):
    """A function that builds the operator afresh, runs it, and says whether it is right."""

    def is_right():
        chance = np.random.default_rng(0)
        arrays = [
            chance.integers(0 if dtype == "uint8" else -4, 5, shape).astype(dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        with Target("cuda"):
            inputs = [
                te.placeholder(array.shape, array.dtype.name, f"x{at}") for at, array in enumerate(arrays)
            ]
            out = function(*inputs)
            kernel = targets.build(schedule_auto(out), [*inputs, out])
        expected = reference(*(array.astype(float) for array in arrays)).astype(out.dtype)
        kernel(*arrays, found := np.zeros_like(expected))
        return np.allclose(found.astype(float), expected.astype(float), 1e-5, 0)

    return is_right


def edited(old, new):
    generate = CudaCompiler.generate

    def with_the_edit(self, program):
        source, count = re.subn(old, new, generate(self, program))
        assert count, f"The generated source no longer has {old!r}."
        return source

    return mock.patch.object(CudaCompiler, "generate", with_the_edit)


def counting(size):
    def definition(x):
        return te.compute((size,), lambda i: x[0] + i.astype("float32"))

    return built(definition, lambda x: x + np.arange(size), [(1,)], ["float32"])


SIDES = [(70, 272), (272, 96)]
product = built(topi.matmul, np.matmul, SIDES, ["float32"] * 2)
product_of_halves = built(topi.matmul, np.matmul, SIDES, ["float16"] * 2)
product_of_bytes = built(lambda a, b: topi.matmul(a, b, dtype="int32"), np.matmul, SIDES, ["uint8", "int8"])
softmax = built(topi.softmax, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), [(9, 100)], ["float32"])
row_sums = built(lambda x: topi.sum(x, axis=1), lambda x: x.sum(1), [(40, 4000)], ["float32"])

WRONG_NUMBERS = {
    "no barrier before a tile is refilled": (product, r"(copies\d_u32\(\);\s*)__syncthreads\(\);", r"\1"),
    "no wait for an asynchronous copy": (product_of_halves, r"await_copies\d_u32\(\);", ""),
    "no barrier in a row's sum": (row_sums, r"__syncthreads\(\);", ""),
    "an element that is never written": (counting(1000), "< 1000", "< 999"),
    "another shuffle": (softmax, "__shfl_xor_sync", "__shfl_down_sync"),
    "the signs of mma swapped": (product_of_bytes, "s32.u8.s8.s32", "s32.s8.u8.s32"),
    "the fragments of mma swapped": (
        product_of_halves,
        r'"r"\(a\[1\]\), "r"\(a\[2\]\)',
        '"r"(a[2]), "r"(a[1])',
    ),
}


@pytest.mark.parametrize("fault", WRONG_NUMBERS)
def test_a_fault_in_a_kernel_gives_wrong_numbers(fault):
    is_right, old, new = WRONG_NUMBERS[fault]
    assert is_right()
    with edited(old, new):
        assert not is_right()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"publish_panels_u32\(\);", "", "no proxy fence"),
        (
            "wgmma.wait_group.sync.aligned 1",
            "wgmma.wait_group.sync.aligned 2",
            "changed under a pending wgmma",
        ),
    ],
    ids=["no fence", "a wait that is too short"],
)
def test_a_race_with_wgmma_is_reported(old, new, message, capfd, monkeypatch):
    monkeypatch.setattr("targets.gpu.tiling._SHORTEST_PART", 384)  # So that a block refills its slots.
    is_right = built(topi.matmul, np.matmul, [(128, 384), (384, 256)], ["float16"] * 2)
    with knobs.setting({"tile": "128x256x64 by 256"}, shares_names=True):
        assert is_right()
        with edited(old, new), pytest.raises(targets.DeviceError, match="IllegalAddress"):
            is_right()
    assert message in capfd.readouterr().err


def test_a_block_that_waits_for_a_later_one_is_reported(capfd):
    is_right = built(topi.cumulative_sum, np.cumsum, [(10_000,)], ["float32"])
    assert is_right()
    with edited("blockIdx.x", "gridDim.x - 1 - blockIdx.x"), pytest.raises(targets.DeviceError):
        is_right()
    assert "a wait for a block that comes later" in capfd.readouterr().err


@pytest.mark.parametrize("size", [1000, 1152], ids=["within a block of the pool", "at the end of one"])
def test_a_store_past_the_end_is_reported(size, capfd):
    assert counting(size)()
    with edited(r"\] = ", " + 1] = "), pytest.raises(targets.DeviceError, match="IllegalAddress"):
        counting(size)()
    assert "an address outside every array" in capfd.readouterr().err


def is_right_across_streams():
    import cupy

    x = topi.asarray(cupy.arange(1000, dtype="float32"))
    targets.synchronize("cuda")
    with cupy.cuda.Stream(non_blocking=True):
        y = topi.negative(x)
    with cupy.cuda.Stream(non_blocking=True):
        return np.array_equal(topi.negative(y).numpy(), np.arange(1000))


def test_a_missing_wait_between_streams_gives_wrong_numbers(monkeypatch):
    def move_without_waiting(self, memory, stream, key):
        memory.stream, memory.key = stream, key

    assert is_right_across_streams()
    monkeypatch.setattr("targets.cuda.streams.StreamTracker.move", move_without_waiting)
    assert not is_right_across_streams()


def is_right_after_its_input_is_dropped():
    import cupy

    x = topi.arange(1000, dtype="float32", device="cuda")
    targets.synchronize("cuda")
    with cupy.cuda.Stream(non_blocking=True):
        y = topi.negative(x)
    del x
    topi.zeros(1000, dtype="float32", device="cuda").numpy()
    return np.array_equal(y.numpy(), -np.arange(1000))


def test_memory_that_is_reused_too_early_gives_wrong_numbers(monkeypatch):
    assert is_right_after_its_input_is_dropped()
    monkeypatch.setattr("targets.cuda.streams.CudaBuffer.__del__", lambda self: None)
    assert not is_right_after_its_input_is_dropped()
