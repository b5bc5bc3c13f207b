"""Hand-written kernels: what the simulator computes, against NumPy, and what it reports."""

import ml_dtypes
import numpy as np
import pytest

from genericfunc import Target
from targets.backend import ask, get_compiler
from tests.simulator.memory import Ranges


def run(body, x, dtype=None):
    """Gives y, after a kernel in which `i` is the thread's number in the grid."""
    import cupy

    x, y = cupy.asarray(x), cupy.empty(len(x), dtype or x.dtype)
    names = {
        "f4": "float",
        "f8": "double",
        "i4": "int",
        "u4": "unsigned",
        "i8": "long long",
        "u2": "unsigned short",
    }
    a, b = (names[array.dtype.str[1:]] for array in (x, y))
    source = f'extern "C" __global__ void run({a} *x, {b} *y) {{\n'
    source += f"int i = blockIdx.x * blockDim.x + threadIdx.x;\n{body}\n}}"
    module = cupy.cuda.Module()
    module.load(ask(get_compiler, Target("cuda")).compile(source))
    module.get_function("run")((len(x) // 32,), (32,), (x, y))
    return y.get()


WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, 64).astype("int32")
FLOATS = (np.random.default_rng(0).standard_normal(64) * 10.0 ** np.linspace(-42, 12, 64)).astype("float32")
LANES = np.arange(64)


# These are marked cuda, so that where there is a card they hold the simulator's reading of PTX against it.
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__mulhi(x[i], -77777)", WORDS.astype(int) * -77777 >> 32),
        (
            "x[i] / (i % 7 - 8) + x[i] % (i + 1)",
            np.trunc(WORDS / (LANES % 7 - 8)) + np.fmod(WORDS, LANES + 1),
        ),
        ("(x[i] >> i % 32) + (signed char)x[i]", (WORDS >> LANES % 32) + WORDS.astype("int8")),
        ("__byte_perm(x[i], 0, 0x0123)", WORDS.byteswap()),
        (
            "__popc(x[i]) + 100 * __clz(i)",
            np.bitwise_count(WORDS.view("u4")) + 100 * (32 - np.frexp(LANES)[1]),
        ),
        ("__shfl_xor_sync(~0u, x[i], 5)", WORDS[LANES ^ 5]),
        ("__shfl_up_sync(~0u, x[i], 3, 8)", WORDS[np.where(LANES % 8 < 3, LANES, LANES - 3)]),
        ("__shfl_down_sync(~0u, x[i], 3, 8)", WORDS[np.where(LANES % 8 > 4, LANES, LANES + 3)]),
        ("__shfl_sync(~0u, x[i], 2, 16)", WORDS[LANES // 16 * 16 + 2]),
        ("__ballot_sync(~0u, x[i] < 0)", np.packbits(WORDS < 0, bitorder="little").view("int32").repeat(32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_integers(expression, expected):
    np.testing.assert_array_equal(run(f"y[i] = {expression};", WORDS), expected.astype(int).astype("int32"))


@pytest.mark.cuda
@pytest.mark.parametrize(("spelling", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_narrowing_rounds_to_even_and_keeps_denormals(spelling, dtype):
    x = np.concatenate(
        [FLOATS, 1 + np.arange(32, dtype="float32") * ml_dtypes.finfo(dtype).eps.astype("f4") / 2]
    )
    found = run(f'asm("cvt.rn.{spelling}.f32 %0, %1;" : "=h"(y[i]) : "f"(x[i]));', x, "uint16")
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found, x.astype(dtype).view("uint16"))


@pytest.mark.cuda
def test_directed_rounding_brackets_the_exact_answer():
    low, high = (run(f"y[i] = __fmul_{way}(x[i], 0.1f);", FLOATS) for way in ("rd", "ru"))
    exact = FLOATS.astype(float) * float(np.float32(0.1))
    assert (low < exact).all() and (exact < high).all() and (np.nextafter(low, high) == high).all()


@pytest.mark.cuda
def test_a_float_becomes_an_integer_by_saturating():
    x = np.resize(np.float32([np.nan, np.inf, -np.inf, 3e9, -2.5, 2.5, 3.5, -0.0]), 32)
    expected = [0, 2**31 - 1, -(2**31), 2**31 - 1, -2, 2, 4, 0]
    assert run("y[i] = __float2int_rn(x[i]);", x, "int32")[:8].tolist() == expected


@pytest.mark.cuda
def test_the_maths_library_runs_with_its_tables_and_its_calls():
    x = FLOATS.astype(float) * 1e20
    np.testing.assert_allclose(run("y[i] = sin(x[i]);", x), np.sin(x), 1e-15)


@pytest.mark.cuda
def test_a_load_that_the_compiler_widens_past_the_end_is_no_fault():
    body = "__shared__ __align__(16) int s[3]; if (i < 3) s[i] = x[i]; __syncthreads(); y[i] = s[0] ^ s[1] ^ s[2];"
    assert (run(body, WORDS[:32]) == np.bitwise_xor.reduce(WORDS[:3])).all()


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = x[i - 1];", "outside every array"),
        ("y[i] = *(int *)((char *)x + 2);", "misaligned"),
        (
            "__shared__ int s[32]; s[threadIdx.x + x[0]] = 1; __syncthreads(); y[i] = s[0];",
            "outside shared memory",
        ),
        ("volatile int own[8]; own[i % 8] = 1; y[i] = own[8 + x[0]];", "outside local memory"),
        (
            "if (i % 2) { x[i] = 0; __syncthreads(); y[i] = 1; } else { y[i] = 2; __syncthreads(); }",
            "different barriers",
        ),
        ("if (i % 2) __syncthreads(); else y[i] = __shfl_sync(~0u, i, 0);", "never comes"),
    ],
)
def test_a_fault_is_reported_at_the_next_wait(body, message, capfd):
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        run(body, np.ones(64, "int32"))
    assert message in capfd.readouterr().err


@pytest.mark.simulator
@pytest.mark.parametrize("neighbour", ["threadIdx.x - (threadIdx.x > 0)", "threadIdx.x + (threadIdx.x < 31)"])
def test_a_missing_barrier_shows_whichever_way_the_data_flows(neighbour):
    body = "__shared__ volatile float s[32]; s[threadIdx.x] = x[i]; {} y[i] = s[{}];"
    assert not np.isnan(run(body.format("__syncthreads();", neighbour), FLOATS)).any()
    assert np.isnan(run(body.format("", neighbour), FLOATS)).any()


@pytest.mark.simulator
def test_memory_is_poisoned_each_time_that_the_pool_lends_it():
    import cupy

    for _ in range(2):
        array = cupy.empty(100, "float32")
        assert np.isnan(array.get()).all()
        array.fill(0)
        del array


@pytest.mark.simulator
def test_an_array_that_was_freed_before_the_launch_is_out_of_bounds(capfd):
    import cupy

    kept = cupy.zeros(1 << 20, "int32")
    address = cupy.zeros(1 << 20, "int32")[-1:].data.ptr  # Its start is soon lent again.
    assert not run("y[i] = *(int *)x[i];", np.full(32, kept.data.ptr), "int32").any()
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        run("y[i] = *(int *)x[i];", np.full(32, address), "int32")
    assert "outside every array" in capfd.readouterr().err


@pytest.mark.simulator
def test_an_unknown_instruction_is_named(capfd):
    with pytest.raises(RuntimeError):
        run('asm volatile("nanosleep.u32 5;");', WORDS)
    assert "no rule for the instruction `nanosleep.u32 5`" in capfd.readouterr().err


@pytest.mark.simulator
def test_it_gives_no_timing():
    import cupy

    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record(), end.record(), end.synchronize()
    with pytest.raises(RuntimeError, match="NotSupported"):
        cupy.cuda.get_elapsed_time(start, end)


def test_a_new_range_replaces_those_that_it_overlaps_and_not_its_neighbours():
    ranges = Ranges()
    for start in (10, 20, 30, 40):
        ranges.add(start, 10)
    ranges.add(25, 10)
    assert list(ranges.bounds) == [10, 20, 25, 35, 40, 50]
    assert ranges.holds(10, 10) and not ranges.holds(10, 11) and not ranges.holds(20)
