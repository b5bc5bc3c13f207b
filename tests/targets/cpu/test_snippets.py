"""The CPU's vector snippets, compiled in each of their forms and held against NumPy and mpmath."""

import ctypes
import functools
import math
import mmap
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from string import Template

import ml_dtypes
import mpmath
import numpy as np
import pytest

import targets.cpu
from targets.codegen.snippets import Snippets

FILES = tuple(sorted((Path(targets.cpu.__file__).parent / "snippets").glob("*.h")))
DTYPES = {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "iu" for bits in (8, 16, 32, 64)}
C_TYPES = {scalar: f"{dtype}_t" for scalar, dtype in DTYPES.items()} | {"f32": "float", "f64": "double"}
DTYPES |= {"f32": np.dtype("f4"), "f64": np.dtype("f8")}
X86_FEATURES = ["sse4_1", "avx", "avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw", "avx512dq"]
FEATURE_MACROS = {feature: f"__{feature.upper()}__" for feature in X86_FEATURES} | {"neon": "__aarch64__"}
FLAGS = [
    "-O2",
    "-march=native",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-Wall",
    "-Werror",
]
SAMPLE_SIZE = 8192

FLOATS = ["f32", "f64"]
SIGNED = ["i8", "i16", "i32", "i64"]
ORDERED = [*FLOATS, "i32", "u32", "i8", "u8"]
MOVED = [*FLOATS, "u8", "i16"]
ROUNDINGS = ["sqrt", "floor", "ceil", "trunc", "rint"]
MATHS = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "sin", "cos", "tan"]
MATHS += ["sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"]

HALVES = {"half": np.float16, "bfloat": ml_dtypes.bfloat16}

# What each kernel does for one vector, and the lane types that it is compiled for.
STORE = "store_$t(out + i, {})".format
KERNELS = {
    **{name: (STORE(f"{name}_$t($a)"), FLOATS) for name in MATHS + ROUNDINGS},
    **{name: (STORE(f"{name}_$t($a, $b)"), FLOATS) for name in ("atan2", "copysign")},
    **{name: (STORE(f"{name}_$t($a, $b)"), ORDERED) for name in ("minimum", "maximum")},
    **{f"widen_{h}": (STORE(f"widen_{h}_$t(load_u16x$N((uint16_t *)a + i))"), ["f32"]) for h in HALVES},
    **{f"narrow_{h}": (f"store_u16x$N((uint16_t *)out + i, narrow_{h}_$t($a))", ["f32"]) for h in HALVES},
    "pow": (STORE("pow_$t($a, $b)"), ["f32"]),
    "abs": (STORE("abs_$t($a)"), [*FLOATS, "i8"]),
    "splat": (STORE("splat_$t(*a)"), FLOATS),
    "select": (STORE("select_$t($mask, $a, iota_$t())"), MOVED),
    "any": ("*out = any_$t($a)", SIGNED),
    "load_masked": (STORE("load_masked_$t(a, $mask)"), MOVED),
    "store_masked": ("store_masked_$t(out, $a, $mask)", MOVED),
}


def kernel_source(name: str, scalar: str, lanes: int) -> str:
    suffix, c_type = f"{scalar}x{lanes}", C_TYPES[scalar]
    a, b = f"load_{suffix}(a + i)", f"load_{suffix}(b + i)"
    statement = Template(KERNELS[name][0]).substitute(t=suffix, N=lanes, a=a, b=b, mask=f"(i{suffix[1:]}){b}")
    return (
        f"void run_{name}_{suffix}({c_type} *out, {c_type} *a, {c_type} *b, long size)"
        f" {{ for (long i = 0; i < size; i += {lanes}) {statement}; }}"
    )


class Build:
    """Every kernel, compiled one way."""

    def __init__(self, folder: Path, compiler: str, *, special: bool, every_width: bool) -> None:
        probe = [compiler, "-march=native", "-dM", "-E", "-x", "c", "-"]
        macros = subprocess.run(probe, input="", capture_output=True, text=True, check=True).stdout.split()
        features = frozenset(feature for feature, macro in FEATURE_MACROS.items() if macro in macros)
        self.register_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
        self.every_width = every_width
        kernels = "\n".join(
            kernel_source(name, scalar, lanes)
            for name, (_, scalars) in KERNELS.items()
            for scalar in scalars
            for lanes in self.widths(scalar)
        )
        snippets = Snippets(
            FILES,
            C_TYPES,
            features=features if special else frozenset(),
            library=("__builtin_{}f", "__builtin_{}"),
        )
        source = "\n".join(["#include <stdint.h>", *snippets.used_by(kernels), kernels])
        library = folder / "kernels.so"
        command = [compiler, *FLAGS, "-shared", "-fPIC", "-x", "c", "-", "-o", library, "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        self.library = ctypes.CDLL(str(library))

    def widths(self, scalar: str) -> list[int]:
        widest = self.register_bytes // DTYPES[scalar].itemsize
        return [lanes for lanes in (2, 4, 8, 16, 32, 64) if lanes <= widest] if self.every_width else [widest]

    def run(
        self, kernel: str, size: int, out: np.ndarray, a: np.ndarray, b: np.ndarray | None = None
    ) -> None:
        pointers = [ctypes.c_void_p(None if each is None else each.ctypes.data) for each in (out, a, b)]
        self.library[f"run_{kernel}"](*pointers, ctypes.c_long(size))

    def results(self, name: str, scalar: str, *inputs: np.ndarray, dtype=None) -> Iterator[np.ndarray]:
        """What an elementwise kernel gives, at each width."""
        size = len(inputs[0])
        padded = [np.resize(each, size + 64) for each in inputs]
        for lanes in self.widths(scalar):
            out = np.empty(size + 64, dtype or DTYPES[scalar])
            self.run(f"{name}_{scalar}x{lanes}", size, out, *padded)
            yield out[:size]


BUILDS = {
    "special": ("cc", {"special": True, "every_width": True}),
    "special-clang": ("clang", {"special": True, "every_width": False}),
    "portable": ("cc", {"special": False, "every_width": False}),
}


@pytest.fixture(scope="module", params=BUILDS)
def build(request, tmp_path_factory) -> Build:
    compiler, options = BUILDS[request.param]
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    return Build(tmp_path_factory.mktemp("snippets"), compiler, **options)


@pytest.fixture(autouse=True)
def quiet_numpy() -> Iterator[None]:
    with np.errstate(all="ignore"):
        yield


@functools.cache
def fenced_page() -> np.ndarray:
    """The bytes of a page whose neighbours cannot be read or written."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8).reshape(3, -1)
    for fence in pages[::2]:
        address, size = ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(fence.size)
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
    return pages[1]


def counting_page(scalar: str) -> np.ndarray:
    page = fenced_page().view(DTYPES[scalar])
    page[:] = np.arange(page.size) % 255 + 1
    return page


def mask_of(on: np.ndarray, scalar: str) -> np.ndarray:
    return -on.astype(DTYPES["i" + scalar[1:]])


def special_values(scalar: str) -> np.ndarray:
    info = np.finfo(DTYPES[scalar])
    edges = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 2.5, 3, info.max, np.inf, np.nan]
    return np.array([*edges, *np.negative(edges)], info.dtype)


@functools.cache
def sample(scalar: str, seed: int = 0) -> np.ndarray:
    """Random bits and, for floats, the special values and the ranges where the functions do their work."""
    rng, dtype = np.random.default_rng(seed), DTYPES[scalar]
    bits = np.frombuffer(rng.bytes(SAMPLE_SIZE * dtype.itemsize), dtype)
    if dtype.kind != "f":
        return bits
    info = np.finfo(dtype)
    limits = np.log([info.max, info.tiny, info.smallest_subnormal])
    parts = [
        2 ** rng.uniform(-8, 11, SAMPLE_SIZE),
        1 + rng.uniform(-1, 1, SAMPLE_SIZE) ** 3,
        rng.uniform(-1, 1, 256) * info.tiny,
        rng.integers(1, 100_000, 512) * (np.pi / 2),
        np.add.outer([*limits, *limits / np.log(2)], rng.uniform(-1, 1, 64)).ravel(),
    ]
    values = np.concatenate(parts).astype(dtype)
    return np.concatenate(
        [special_values(scalar), bits, values * rng.choice(np.array([-1, 1], dtype), values.size)]
    )


def pairs(scalar: str) -> tuple[np.ndarray, np.ndarray]:
    """Two samples, after every pair of special values."""
    specials = special_values(scalar) if scalar in FLOATS else sample(scalar)[:4]
    grids = np.meshgrid(specials, specials)
    first, second = (np.concatenate([grid.ravel(), sample(scalar, seed)]) for seed, grid in enumerate(grids))
    return first, second


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64 if x.dtype == np.float32 else np.longdouble)


def long_erf(x: float) -> np.longdouble:
    rough = math.erf(x)
    if not 0 < abs(x) < 7:
        return np.longdouble(rough)
    with mpmath.workprec(70):
        return np.longdouble(rough) + float(mpmath.erf(x) - rough)


@functools.cache
def exact(name: str, scalar: str) -> np.ndarray:
    if name == "erf":
        return np.array(list(map(math.erf if scalar == "f32" else long_erf, sample(scalar).tolist())))
    return getattr(np, name)(widened(sample(scalar)))


def ulp_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Infinite where a NaN, an infinity or a sign is wrong."""
    info, rounded = np.finfo(actual.dtype), expected.astype(actual.dtype)
    exponent = np.frexp(np.maximum(np.abs(expected), info.tiny))[1]
    errors = np.ldexp(np.abs(actual - expected), info.nmant + 1 - exponent)
    errors = np.where(np.isfinite(rounded) & (expected != 0), errors, np.where(actual == rounded, 0, np.inf))
    errors[np.isnan(actual) | (np.signbit(actual) != np.signbit(rounded))] = np.inf
    errors[np.isnan(actual) & np.isnan(expected)] = 0
    return errors


def assert_within(ulps: int, actual: np.ndarray, expected: np.ndarray, *inputs: np.ndarray) -> None:
    errors = ulp_errors(actual, expected)
    worst = errors.argmax()
    assert errors[worst] <= ulps, f"{[x[worst] for x in inputs]} gave {actual[worst]}, not {expected[worst]}"


@pytest.mark.parametrize("scalar", FLOATS)
@pytest.mark.parametrize("name", MATHS)
def test_maths_is_within_four_ulp_and_right_at_the_edges(build, name, scalar):
    for actual in build.results(name, scalar, sample(scalar)):
        assert_within(4, actual, exact(name, scalar), sample(scalar))


@pytest.mark.parametrize(("name", "scalar"), [("atan2", "f32"), ("atan2", "f64"), ("pow", "f32")])
def test_maths_of_two_arguments_is_within_four_ulp_and_right_at_the_edges(build, name, scalar):
    a, b = (x * 1 for x in pairs(scalar))  # quiets signalling NaNs, as widening does for the oracle
    spanning_all_results = np.linspace(-155, 130, a.size, dtype=a.dtype) / np.log2(np.abs(a))
    for second in (b, np.rint(b), spanning_all_results):
        for actual in build.results(name, scalar, a, second):
            assert_within(4, actual, getattr(np, name)(widened(a), widened(second)), a, second)


@pytest.mark.parametrize("scalar", FLOATS)
@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_sigmoid_curves_reach_one_and_never_pass_it(build, name, scalar):
    x = np.linspace(-30, 30, 100_000, dtype=DTYPES[scalar])
    for actual in build.results(name, scalar, x):
        assert np.abs(actual).max() == 1
        np.testing.assert_array_equal(actual[np.abs(x) >= 20], np.sign(x[np.abs(x) >= 20]))


@pytest.mark.parametrize("scalar", FLOATS)
def test_results_that_are_whole_numbers_are_exact(build, scalar):
    n = np.arange(11, dtype=DTYPES[scalar])
    cases = [("exp", [n[:1]], 1), ("cos", [n[:1]], 1), ("cosh", [n[:1]], 1), ("exp2", [n], 2**n)]
    cases += [("log2", [2**n], n), ("log10", [10**n], n)]
    if scalar == "f32":
        cases += [("pow", [n - 5, np.full_like(n, power)], (n - 5) ** power) for power in range(9)]
    for name, inputs, expected in cases:
        for actual in build.results(name, scalar, *inputs):
            np.testing.assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize("scalar", FLOATS)
@pytest.mark.parametrize("name", [*ROUNDINGS, "abs", "copysign"])
def test_roundings_and_signs_are_exactly_numpys(build, name, scalar):
    inputs = pairs(scalar)[: getattr(np, name).nin]
    for actual in build.results(name, scalar, *inputs):
        assert_within(0, actual, getattr(np, name)(*inputs), *inputs)


def test_abs_of_the_lowest_integer_wraps(build):
    x = np.arange(-128, 128).astype(np.int8)
    for actual in build.results("abs", "i8", x):
        np.testing.assert_array_equal(actual, np.abs(x))


@pytest.mark.parametrize("scalar", ORDERED)
@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_minimum_and_maximum_propagate_nan_from_either_side(build, name, scalar):
    for actual in build.results(name, scalar, *pairs(scalar)):
        np.testing.assert_array_equal(actual, getattr(np, name)(*pairs(scalar)))


@pytest.mark.parametrize("half", HALVES)
def test_every_half_widens_exactly(build, half):
    bits = np.arange(2**16, dtype=np.uint16)
    for actual in build.results(f"widen_{half}", "f32", bits):
        assert_within(0, actual, bits.view(HALVES[half]).astype(np.float32), bits)


@pytest.mark.parametrize("half", HALVES)
def test_narrowing_rounds_to_nearest_even_and_keeps_nan(build, half):
    halves = np.arange(2**16, dtype=np.uint16).view(HALVES[half]).astype(np.float32)
    ties = np.append(halves[:-1] + np.diff(halves) / 2, np.float32(65520))
    nans = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), nans, sample("f32")])
    expected = x.astype(HALVES[half]).astype(np.float32)
    for actual in build.results(f"narrow_{half}", "f32", x, dtype=HALVES[half]):
        assert_within(0, actual.astype(np.float32), expected, x)


@pytest.mark.parametrize("scalar", FLOATS)
def test_splat_keeps_negative_zero(build, scalar):
    for actual in build.results("splat", scalar, -np.zeros(64, DTYPES[scalar])):
        assert np.signbit(actual).all()


@pytest.mark.parametrize("scalar", MOVED)
def test_select_chooses_lane_by_lane(build, scalar):
    x, on = sample(scalar), sample(scalar, 1) > 1
    results = build.results("select", scalar, x, mask_of(on, scalar))
    for lanes, actual in zip(build.widths(scalar), results, strict=True):
        np.testing.assert_array_equal(actual, np.where(on, x, np.arange(x.size) % lanes))


@pytest.mark.parametrize("scalar", SIGNED)
def test_any_sees_every_lane(build, scalar):
    out = np.empty(1, DTYPES[scalar])
    for lanes in build.widths(scalar):
        for lane in range(lanes + 1):
            build.run(f"any_{scalar}x{lanes}", lanes, out, mask_of(np.arange(lanes) == lane, scalar))
            assert out[0] == (lane < lanes)


@pytest.mark.parametrize("scalar", MOVED)
def test_masked_loads_give_zero_in_off_lanes_without_reading_them(build, scalar):
    page = counting_page(scalar)
    for lanes in build.widths(scalar):
        lane, out = np.arange(lanes), np.empty(lanes, page.dtype)
        for count in range(1, lanes + 1):
            on = (lane < count) & (lane != 2)
            build.run(f"load_masked_{scalar}x{lanes}", lanes, out, page[-count:], mask_of(on, scalar))
            np.testing.assert_array_equal(out, np.where(on, np.resize(page[-count:], lanes), 0))


@pytest.mark.parametrize("scalar", MOVED)
def test_masked_stores_leave_off_lanes_untouched(build, scalar):
    for lanes in build.widths(scalar):
        lane = np.arange(lanes)
        for count in range(1, lanes + 1):
            end, on = counting_page(scalar)[-count:], (lane < count) & (lane != 2)
            expected = np.where(on[:count], lane[:count], end)
            build.run(
                f"store_masked_{scalar}x{lanes}", lanes, end, lane.astype(end.dtype), mask_of(on, scalar)
            )
            np.testing.assert_array_equal(end, expected)
