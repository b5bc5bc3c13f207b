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


@pytest.mark.cuda
@pytest.mark.parametrize(("spelling", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_pair_has_its_first_operand_in_the_high_half(spelling, dtype):
    body = f'asm("cvt.rn.{spelling}x2.f32 %0, %1, %2;" : "=r"(y[i]) : "f"(x[i]), "f"(x[i ^ 1]));'
    with np.errstate(over="ignore"):
        expected = np.stack([FLOATS[LANES ^ 1], FLOATS], 1).astype(dtype)
    np.testing.assert_array_equal(run(body, FLOATS, "uint32"), expected.view("uint32").ravel())


@pytest.mark.cuda
def test_tf32_rounds_a_tie_away_from_zero():
    x = np.concatenate(
        [FLOATS[32:], np.float32(1 + np.arange(32) / 4096) * np.resize(np.float32([1, 1, -1]), 32)]
    )
    x[:2] = np.inf, np.nan
    body = 'unsigned r; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(x[i])); '
    body += "y[i] = __uint_as_float(r & ~0x1fff);"
    fraction, exponent = np.frexp(x.astype(float))
    expected = np.ldexp(np.trunc(fraction * 2048 + np.copysign(0.5, x)), exponent - 11)
    np.testing.assert_array_equal(run(body, x), expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("spelling", "function"),
    [("max.NaN", np.maximum), ("min.NaN", np.minimum), ("max", np.fmax), ("min", np.fmin)],
)
def test_a_nan_wins_only_where_that_is_asked_for(spelling, function):
    x = np.where(LANES % 5, FLOATS, np.nan)
    found = run(f'asm("{spelling}.f32 %0, %1, %2;" : "=f"(y[i]) : "f"(x[i]), "f"(x[i ^ 1]));', x)
    np.testing.assert_array_equal(found, function(x, x[LANES ^ 1]))


def fragments(matrix, lanes, values):
    """Each lane's elements. A layout is CuTe's: (size, stride) pairs, fastest first, into a column-major matrix."""

    def offsets(layout):
        places = np.unravel_index(np.arange(np.prod(layout, 0)[0]), np.transpose(layout)[0], order="F")
        return np.transpose(layout)[1] @ places

    return matrix.ravel("F")[offsets(lanes)[:, None] + offsets(values)]


# Those of A, as (M, K), and of B, as (N, K), for each K. The figures are those of CUTLASS's MMA_Traits for SM80, which
# says in another way than the PTX manual where each element is.
LAYOUTS = {
    8: (([(4, 16), (8, 1)], [(2, 8), (2, 64)]), ([(4, 8), (8, 1)], [(2, 32)])),
    16: (([(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)]), ([(4, 16), (8, 1)], [(2, 8), (2, 64)])),
    32: (([(4, 64), (8, 1)], [(4, 16), (2, 8), (2, 256)]), ([(4, 32), (8, 1)], [(4, 8), (2, 128)])),
}
SUMS = [(4, 32), (8, 1)], [(2, 16), (2, 8)]
FACTORS = {"f16": "float16", "bf16": ml_dtypes.bfloat16, "tf32": "float32", "s8": "int8", "u8": "uint8"}


@pytest.mark.cuda
@pytest.mark.parametrize("types", ["f16.f16", "bf16.bf16", "tf32.tf32", "s8.s8", "s8.u8", "u8.s8", "u8.u8"])
def test_mma_multiplies_the_fragments_of_a_warp(types):
    left, right = (np.dtype(FACTORS[name]) for name in types.split("."))
    depth, random = 32 // left.itemsize, np.random.default_rng(0)
    total, dtype, letter = ("s32", "int32", "r") if depth == 32 else ("f32", "float32", "f")
    a, b, c = (
        random.integers(-128, 128, shape).astype(kind)
        for shape, kind in (((16, depth), left), ((8, depth), right), ((16, 8), dtype))
    )
    if depth == 32:
        c[::2] += np.int32(2**31 - 128)  # Some of the sums wrap.
    expected = (a.astype(int) @ b.astype(int).T + c.astype(int)).astype(dtype)
    if depth == 8:
        a.view("uint32")[a != 0] |= 0x1FFF  # These bits are ignored.
    given = [fragments(a, *LAYOUTS[depth][0]), fragments(b, *LAYOUTS[depth][1]), fragments(c, *SUMS)]
    x = np.hstack([part.view(dtype) for part in given]).ravel()
    body = f"""
        if (i >= 32) return;
        auto *d = y + 4 * i, *c = x + 10 * i + 6;
        int *w = (int *)x + 10 * i;
        asm("mma.sync.aligned.m16n8k{depth}.row.col.{total}.{types}.{total} "
            "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%10, %11, %12, %13}};"
            : {", ".join(f'"={letter}"(d[{at}])' for at in range(4))}
            : {", ".join([f'"r"(w[{at}])' for at in range(6)] + [f'"{letter}"(c[{at}])' for at in range(4)])});"""
    np.testing.assert_array_equal(run(body, x)[:128].reshape(32, 4), fragments(expected, *SUMS))


SHARED = """
    __shared__ __align__(16) int s[128];
    unsigned start = __cvta_generic_to_shared(s);
    if (i >= 32) return;
"""
QUADS = np.random.default_rng(1).integers(0, 2**31, 128).astype("int32")


@pytest.mark.cuda
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("how", ["", ".trans"])
def test_ldmatrix_takes_a_row_from_each_lane_and_gives_each_a_pair(count, how):
    body = f"""{SHARED}
        ((int4 *)s)[i] = ((int4 *)x)[i];
        __syncthreads();
        asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{how}.shared.b16 "
            "{{{", ".join(f"%{at}" for at in range(count))}}}, [%{count}];"
            : {", ".join(f'"=r"(y[{32 * at} + i])' for at in range(count))}
            : "r"(start + i * 5 % 32 * 16) : "memory");"""
    matrices = QUADS.view("uint16").reshape(32, 8)[np.arange(32) * 5 % 32].reshape(4, 8, 8)[:count]
    found = run(body, QUADS)[: 32 * count].view("uint16").reshape(count, 8, 8)
    np.testing.assert_array_equal(found, matrices.mT if how else matrices)


def copy(to, source, size, read=None, level="ca"):
    return f"""asm volatile("cp.async.{level}.shared.global [%0], [%1], {size}{", %2" if read else ""};"
        :: "r"(start + 4 * ({to})), "l"({source}), "r"({read or 0}) : "memory");"""


def step(name):
    return f'asm volatile("cp.async.{name};" ::: "memory");'


@pytest.mark.cuda
@pytest.mark.parametrize(("level", "size"), [("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)])
def test_an_asynchronous_copy_fills_with_zeros_what_it_does_not_read(level, size):
    words, read = size // 4, f"i % {size + 1}"
    source = f"x + ({read} ? {words} * i : 1 << 28)"
    body = f"""{SHARED} {copy(f"{words} * i", source, size, read, level)} {step("wait_all")}
        __syncthreads();
        for (int at = i; at < {32 * words}; at += 32) y[at] = s[at];"""
    given = QUADS.view("uint8")[: 32 * size].reshape(32, size)
    expected = np.where(np.arange(size) < np.arange(32)[:, None] % (size + 1), given, 0)
    np.testing.assert_array_equal(run(body, QUADS)[: 32 * words].view("uint8").reshape(32, size), expected)


@pytest.mark.cuda
def test_a_wait_leaves_only_the_latest_groups_pending():
    copies = [copy(f"{at} + i", f"x + {at} + i", 4) + step("commit_group") for at in (0, 32)]
    body = f"""{SHARED} {"".join(copies)}
        {step("wait_group 1")} __syncthreads(); y[i ^ 1] = s[i ^ 1];
        {step("commit_group")} {step("wait_group 1")} __syncthreads(); y[32 + (i ^ 1)] = s[32 + (i ^ 1)];"""
    np.testing.assert_array_equal(run(body, QUADS)[:64], QUADS[:64])


@pytest.mark.simulator
@pytest.mark.parametrize(("wait", "landed"), [("wait_group 2", 1), ("wait_group 0", 3), ("wait_all", 4)])
def test_a_copy_spoils_its_destination_until_the_wait_that_covers_it(wait, landed):
    copies = [copy(f"{at} + i", f"x + {at} + i", 4) for at in range(0, 128, 32)]
    body = f"""{SHARED}
        for (int at = i; at < 128; at += 32) s[at] = x[at];
        {step("commit_group").join(copies)} {step(wait)}
        for (int at = i; at < 128; at += 32) y[at] = s[at];"""
    np.testing.assert_array_equal(run(body, QUADS), np.where(np.arange(128) < 32 * landed, QUADS, -1))


@pytest.mark.simulator
def test_a_wait_for_copies_is_no_barrier():
    body = f"{SHARED} {copy('i', 'x + i', 4)} {step('wait_all')} y[i ^ 1] = s[i ^ 1];"
    assert (run(body, QUADS)[:32] != QUADS[:32]).any()


@pytest.mark.simulator
def test_a_copy_does_not_land_under_a_later_one_that_is_pending():
    twice = (copy("i", "x + i", 4) + step("commit_group")) * 2
    assert (run(f"{SHARED} {twice} {step('wait_group 1')} y[i] = s[i];", QUADS)[:32] == -1).all()


LOAD = (
    'asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%%0}, [%%1];" : "=r"(y[i]) : "r"(start + %s));'
)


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
        (SHARED + copy("4 * i", "x + 2 * x[0]", 16), "misaligned"),
        (SHARED + copy("2 * x[0]", "x", 16), "misaligned"),
        (SHARED + copy("4 * i", "x + 4 * i", 16), "outside every array"),
        (SHARED + copy("i", "x", 4, "8 * x[0]"), "larger than its destination"),
        (SHARED + LOAD % "8 * i", "misaligned"),
        (SHARED + "if (i == 5) return;" + LOAD % "0", "without the whole warp"),
    ],
    ids=lambda value: value[-40:],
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
        run('asm volatile("pmevent 5;");', WORDS)
    assert "no rule for the instruction `pmevent 5`" in capfd.readouterr().err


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
