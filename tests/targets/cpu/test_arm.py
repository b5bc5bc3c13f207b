"""A sample of the CPU's tests, built for aarch64 and run under qemu-user, with a look at the instructions."""

import platform
import re
import signal
import subprocess

import ml_dtypes
import numpy as np
import pytest

import targets
import topi
from genericfunc import Target, UnavailableError
from schedules import te
from targets.cpu import hardware
from targets.cpu.facts import check_runs_here, facts_of
from tests.conftest import require
from tests.random_programs.arrangements import check
from tests.random_programs.graphs import check_fused
from tests.random_programs.layers import FAMILIES
from tests.random_programs.overrides import check_override
from tests.random_programs.recurrences import Recurrence
from tests.random_programs.routes import check_layer
from tests.targets.cpu import emulation
from tests.targets.cpu.emulation import DOTPROD, I8MM, PLAIN, TRIPLE, core_of, qemu
from tests.targets.cpu.test_threads import SCENARIOS
from tests.targets.test_integer_products import SIGNS, correlation, extremes

pytestmark = pytest.mark.arm

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, 2.5, 1e-5, 1e-40, 88.0, -104.0, 1e30, -1e30]
MATHS = ["exp", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "tanh", "sinh", "cosh"]
MATHS += ["arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"]


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    require(emulation.obstacle(), in_ci=True)
    monkeypatch.delenv("CC", raising=False)
    emulation.register()
    with topi.fallback("raise"):
        yield


def on(spec, function, *arrays, **options):
    """The result, and the instructions of the kernels that gave it."""
    with Target(spec) as target:
        core_of(target).launched.clear()
        return function(*arrays, **options), core_of(target).assembly()


def uniform(*shape, dtype="float32"):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype)


def elementwise(*functions):
    """An operator with a result for each function of elements."""

    def definition(*tensors):
        return te.compute(tensors[0].shape, lambda i: [f(*(each[i] for each in tensors)) for f in functions])

    return topi.operator(definition)


def vectors(assembly, instruction, lanes="4s"):
    """The registers that this instruction writes whole."""
    return set(re.findall(rf"^{instruction} (v\d+)\.{lanes},", assembly, re.MULTILINE))


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", "4s"), ("float64", "2d")])
def test_exact_operations_are_numpys_on_special_values(dtype, lanes):
    a, b = (each.ravel().astype(dtype) for each in np.meshgrid(SPECIAL, SPECIAL))
    unary = ["sqrt", "floor", "ceil", "trunc", "round", "isnan"]
    binary = ["minimum", "maximum", "copysign"]
    operator = elementwise(
        *(lambda a, b, name=name: getattr(te, name)(a) for name in unary),
        *(getattr(te, name) for name in binary),
        lambda a, b: a / b + b,
    )
    results, assembly = on(PLAIN, operator, a, b)
    with np.errstate(all="ignore"):
        expected = [*(getattr(np, name)(a) for name in unary), *(getattr(np, name)(a, b) for name in binary)]
        for found, wanted in zip(results, [*expected, a / b + b], strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert vectors(assembly, "fdiv", lanes)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_that_several_stages_read_is_rounded_before_it_is_added(dtype):
    @topi.operator
    def centred(x):
        scaled = te.compute(x.shape, lambda i, j: x[i, j] * 0.3)
        k = te.reduce_axis((0, x.shape[1]))
        largest = te.compute(x.shape[:1], lambda i: te.max(scaled[i, k], k))
        return te.compute(x.shape, lambda i, j: scaled[i, j] - largest[i])

    scaled = (x := uniform(9, 67, dtype=dtype)) * 0.3
    np.testing.assert_array_equal(on(PLAIN, centred, x)[0], scaled - scaled.max(1, keepdims=True))


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", "4s"), ("float64", "2d")])
def test_the_maths_functions_are_within_four_ulp(dtype, lanes):
    x = np.concatenate([SPECIAL, *(uniform(300) * scale for scale in (1e-3, 1, 10, 700))]).astype(dtype)
    results, assembly = on(PLAIN, elementwise(*(getattr(te, name.replace("arc", "a")) for name in MATHS)), x)
    for name, found in zip(MATHS, results, strict=True):
        with np.errstate(all="ignore"):
            wanted = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
        is_finite = np.isfinite(wanted)
        np.testing.assert_array_equal(found[~is_finite], wanted[~is_finite], name)
        found, wanted = found[is_finite], wanted[is_finite]
        assert (abs(found - wanted) <= 4 * np.spacing(abs(wanted))).all(), name
    assert vectors(assembly, "fmla", lanes)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers_wrap_floor_and_never_trap(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, -7, -2, -1, 0, 1, 2, 7]).astype(dtype)
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    functions = [lambda a, b: a * b + a, lambda a, b: a // b, lambda a, b: a % b]
    functions += [lambda a, b: a >> b, lambda a, b: a << b, lambda a, b: a < b]
    results, _ = on(PLAIN, elementwise(*functions), a, b)
    for function, found in zip(functions, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(found, function(a, b), strict=True)


def test_a_cast_truncates_and_wraps_a_float_that_is_a_little_out_of_range():
    x = np.float32([0, -0.5, 0.9, -1.5, 2.5, 127.9, 128, 200, -104, -129, 300, -300, 40_000, -70_000] * 3)
    types = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
    results, _ = on(PLAIN, elementwise(*(lambda x, each=each: x.astype(each) for each in types)), x)
    for dtype, found in zip(types, results, strict=True):
        np.testing.assert_array_equal(found, x.astype("int64").astype(dtype), strict=True)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_half_widens_exactly_and_ties_narrow_to_even(half):
    every = np.arange(1 << 16, dtype="uint16").view(half)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        between = np.concatenate([wide, wide[:-1] / 2 + wide[1:] / 2, np.float32(SPECIAL)])
        expected = between.astype(half).astype("float32")
    np.testing.assert_array_equal(on(PLAIN, topi.astype, every, "float32")[0], wide)
    np.testing.assert_array_equal(on(PLAIN, topi.astype, between, half)[0].astype("float32"), expected)
    assert float(on(PLAIN, topi.sum, np.ones(4096, half))[0]) == 4096


@pytest.mark.parametrize("axis", [0, 1, None])
def test_reductions_run_in_vectors_and_keep_nan(axis):
    x = uniform(70, 301)
    total, assembly = on(PLAIN, topi.sum, x, axis=axis)
    np.testing.assert_allclose(total, x.sum(axis, "float64"), 0, 1e-4)
    assert vectors(assembly, "fadd")
    np.testing.assert_array_equal(on(PLAIN, topi.argmax, x, axis=axis)[0], x.argmax(axis))
    x[5, 7] = np.nan
    largest, assembly = on(PLAIN, topi.max, x, axis=axis)
    np.testing.assert_array_equal(largest, x.max(axis))
    assert vectors(assembly, "fmax")


def test_a_long_sum_on_three_threads_is_accurate_and_a_softmax_is_stable():
    total, _ = on(f"{PLAIN} -num-cores=3", topi.sum, np.full(10**6, 0.1, "float32"))
    np.testing.assert_allclose(total, 100_000, 1e-6)
    row = np.float32([[-np.inf] * 2048 + [0, 0]])
    assert on(PLAIN, topi.softmax, row)[0].tolist() == [[0] * 2048 + [0.5, 0.5]]


@pytest.mark.parametrize(("dtype", "lanes", "tolerance"), [("float32", "4s", 1e-4), ("float64", "2d", 1e-12)])
def test_a_product_keeps_its_tile_in_neon_registers(dtype, lanes, tolerance):
    a, b = uniform(67, 131, dtype=dtype), uniform(131, 95, dtype=dtype)
    found, assembly = on(DOTPROD, topi.matmul, a, b)
    np.testing.assert_allclose(found, a.astype(float) @ b, 0, tolerance)
    assert len(vectors(assembly, "fmla", lanes)) > 16  # More than AVX2 has.


@pytest.mark.parametrize(("filters", "groups", "stride"), [(24, 1, 1), (24, 1, 2), (8, 8, 1)])
def test_convolutions_multiply_and_add_in_vectors(filters, groups, stride):
    x, weight = uniform(2, 8, 15, 18), uniform(filters, 8 // groups, 3, 3)
    options = {"padding": 1, "stride": stride, "groups": groups}
    found, assembly = on(PLAIN, topi.conv2d, x, weight, **options)
    with Target("reference"):
        np.testing.assert_allclose(found, topi.conv2d(x, weight, **options), 0, 1e-4)
    assert len(vectors(assembly, "fmla")) >= (16 if groups == 1 else 1)


@pytest.mark.parametrize("dtype", ["float32", "int16", "uint8"])
def test_a_transposition_shuffles_registers(dtype):
    x = np.arange(67 * 131).reshape(67, 131).astype(dtype)
    turn = topi.operator(lambda x: te.compute(x.shape[::-1], lambda i, j: x[j, i]))
    found, assembly = on(PLAIN, turn, x)
    np.testing.assert_array_equal(found, x.T)
    assert re.search(r"^(trn[12]|zip[12]|tbl) v", assembly, re.MULTILINE)


@pytest.mark.parametrize("types", SIGNS)
@pytest.mark.parametrize("spec", [PLAIN, DOTPROD, I8MM], ids=["plain", "dotprod", "i8mm"])
def test_products_of_bytes_are_exact_with_the_dot_instruction_that_the_core_has(spec, types):
    a, b = extremes((19, 131), types[0]), extremes((131, 70), types[1])
    found, assembly = on(spec, topi.operator(correlation), a, b)
    np.testing.assert_array_equal(found, a.astype("int64") @ b)
    used = {name for name in ("sdot", "udot", "usdot") if vectors(assembly, name)}
    of_one_sign = "sdot" if types[1] == "int8" else "udot"
    is_mixed = spec == I8MM and types[0] != types[1]
    assert used == (set() if spec == PLAIN else {"usdot" if is_mixed else of_one_sign})


def test_symbolic_sizes_and_quantised_convolutions_take_the_dot_instruction():
    operator = topi.operator(correlation)
    for m, k, n in ((19, 131, 70), (7, 3, 33), (40, 257, 129)):
        a, b = extremes((m, k), "int8"), extremes((k, n), "int8")
        found, assembly = on(DOTPROD, operator, a, b)
        assert np.array_equal(found, a.astype("int64") @ b) and vectors(assembly, "sdot")
    x, weight = extremes((1, 12, 9, 10), "int8"), extremes((20, 12, 3, 3), "int8")
    options = {"padding": 1, "input_zero_point": np.int8(3)}
    found, assembly = on(DOTPROD, topi.quantized_conv2d, x, weight, **options)
    with Target("reference"):
        assert np.array_equal(found, topi.quantized_conv2d(x, weight, **options)) and vectors(
            assembly, "sdot"
        )


@pytest.mark.parametrize(
    ("reported", "options", "features"),
    [
        ("fp asimd", "", set()),
        ("fp asimd asimddp", "", {"dotprod"}),
        ("fp asimd asimddp i8mm", "-mcpu=native", {"dotprod", "i8mm"}),
        ("fp asimd asimddp i8mm", "-mattr=-i8mm", {"dotprod"}),
    ],
)
def test_an_arm_host_takes_the_instructions_that_its_system_reports(monkeypatch, reported, options, features):
    """The cross compiler stands for a gcc that does not know the core."""
    monkeypatch.setenv("CC", f"{TRIPLE}-gcc")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(hardware, "_description", lambda: {"Features": reported})
    target = Target(f"cpu {options}")
    assert facts_of(target).features == {"neon", *features}
    check_runs_here(target)
    if "i8mm" not in reported:
        with pytest.raises(UnavailableError, match=r"lacks .*matmul_int8"):
            check_runs_here(Target("cpu -mattr=+i8mm"))


def test_the_plain_core_would_trap_on_a_dot_instruction():
    source = 'void dot(void) { __asm__ volatile("sdot v0.4s, v1.16b, v2.16b" ::: "v0"); }'
    binary = targets.get_compiler.resolve(Target("cpu"))(Target(DOTPROD)).compile(source)
    core = core_of(Target(PLAIN))
    with pytest.raises(targets.DeviceError, match=f"status -{signal.SIGILL:d}"):
        core.launch(*core.load(binary, ["dot"]), [])


@pytest.mark.parametrize("flags", [[], ["CFLAGS=-O2"]], ids=["its own flags", "no machine flags"])
def test_exported_c_builds_with_the_cross_compiler_and_runs(tmp_path, flags):
    a, b = extremes((19, 131), "int8"), extremes((131, 70), "int8")
    graph = topi.capture(lambda a: topi.matmul(a, b, dtype="int32") // 3, te.placeholder(a.shape, "int8"))
    topi.compile(graph, f"cpu -mtriple={TRIPLE} -mattr=+dotprod").export_c(tmp_path)
    subprocess.run(["make", "-s", *flags], cwd=tmp_path, check=True, timeout=300)
    a.tofile(tmp_path / "a")
    subprocess.run([*qemu(DOTPROD), "example", "a", "out"], cwd=tmp_path, check=True, timeout=300)
    np.testing.assert_array_equal(
        np.fromfile(tmp_path / "out", "int32"), (a.astype("int64") @ b // 3).ravel()
    )
    assert "sdot" in subprocess.check_output([f"{TRIPLE}-objdump", "-d", tmp_path / "example"], text=True)
    done = subprocess.run(
        [*qemu(PLAIN), "example"], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1 and "needs all of dotprod" in done.stderr


@pytest.mark.parametrize("scenario", SCENARIOS, ids=SCENARIOS.values())
def test_the_thread_pool(scenario):
    subprocess.run(
        [*qemu(PLAIN), emulation.program_of("pool_scenarios.c"), scenario], check=True, timeout=300
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_definitions(seed):
    check(seed, PLAIN)


@pytest.mark.parametrize("seed", range(4))
def test_random_scans_scatters_overrides_and_graphs(seed):
    check(seed, DOTPROD, kind=Recurrence)
    check_override(seed, DOTPROD)
    check_fused(seed, DOTPROD)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_layers(family):
    check_layer(family, 0, I8MM)
