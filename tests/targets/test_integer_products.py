"""Products of 8-bit integers are exact on every path, and an operator that topi does not ship gets the instructions."""

import itertools

import attrs
import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import te
from targets.gpu import dot_instruction

SIGNS = list(itertools.product(["int8", "uint8"], repeat=2))


def correlation(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(
        (a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k)
    )


def extremes(shape, dtype):
    """Mostly at the ends of the range, where a narrower sum would saturate."""
    limits = np.iinfo(dtype)
    return (
        np.random.default_rng(sum(shape)).choice([limits.min, limits.max, limits.max, 3], shape).astype(dtype)
    )


def source_if_exact(operator, types, m=19, k=131, n=70):
    a, b = extremes((m, k), types[0]), extremes((k, n), types[1])
    assert np.array_equal(operator(a, b), a.astype("int64") @ b)
    return operator.explain(a, b).source


def expected_instruction(types):
    features = targets.facts().features
    if "dotprod" in features:
        return (
            "usdot"
            if "i8mm" in features and types[0] != types[1]
            else "sdot"
            if types[1] == "int8"
            else "udot"
        )
    return "vpdpbusd" if features & {"avx512vnni", "avxvnni"} else "vpmaddwd" if "avx2" in features else None


@pytest.mark.parametrize("types", SIGNS)
def test_the_native_path(types):
    with Target("cpu"):
        source, name = source_if_exact(topi.operator(correlation), types), expected_instruction(types)
    assert f"intrinsic_{name}" in source if name else "intrinsic" not in source


@pytest.mark.parametrize("types", SIGNS[1:3])
@pytest.mark.parametrize(("cpu", "name"), [("haswell", "vpmaddwd"), ("x86-64", None)])
def test_the_paths_of_older_cpus(types, cpu, name):
    if "avx2" not in targets.facts("cpu").features:
        pytest.skip("This is no x86 with AVX2.")
    with Target(f"cpu -mcpu={cpu}"):
        source = source_if_exact(topi.operator(correlation), types)
    assert "vpdpbusd" not in source and (name in source if name else "intrinsic" not in source)


def test_symbolic_sizes_constant_weights_and_windows():
    operator = topi.operator(correlation)
    for sizes in ((19, 131, 70), (7, 3, 33), (40, 257, 129), (2, 128, 2)):
        source_if_exact(operator, SIGNS[0], *sizes)
    a, b = extremes((9, 40), "uint8"), extremes((40, 50), "uint8")
    assert np.array_equal(topi.jit(lambda a: operator(a, b))(a), a.astype(int) @ b)

    @topi.operator
    def windows(x, w):
        c, r = te.reduce_axis((0, w.shape[1])), te.reduce_axis((0, 3))
        term = lambda i, f: x[i + r, c].astype("int32") * w[f, c, r].astype("int32")  # noqa: E731
        return te.compute((x.shape[0] - 2, w.shape[0]), lambda i, f: te.sum(term(i, f), [c, r]))

    x, w = extremes((30, 10), "int8"), extremes((40, 10, 3), "int8")
    assert np.array_equal(windows(x, w), sum(x[r : r + 28].astype(int) @ w[:, :, r].T for r in range(3)))


def emulated_dot(first, second):
    a, b = ("unsigned char" if each == "uint8" else "signed char" for each in (first, second))
    return f"for (int s = 0; s < 32; s += 8) {{sum}} += ({a})({{a}} >> s) * ({b})({{b}} >> s);"


@pytest.mark.opencl
def test_opencl_is_exact_plainly_and_with_the_schedule_of_a_dot_instruction():
    with Target("opencl"):
        assert "intrinsic" not in source_if_exact(topi.operator(correlation), SIGNS[1])
        with dot_instruction.scoped("opencl", emulated_dot):
            assert "intrinsic_dot_ui" in source_if_exact(topi.operator(correlation), SIGNS[2])


@pytest.mark.nvrtc
@pytest.mark.parametrize(("types", "spelling"), [(SIGNS[1], "dp4a.s32.u32"), (SIGNS[2], "dp4a.u32.s32")])
def test_cuda_compiles_dp4a(types, spelling):
    inputs = [te.placeholder((256, 256), each) for each in types]
    graph = topi.capture(topi.operator(correlation), *inputs)
    assert spelling in topi.compile(graph, "cuda -arch=sm_75").report().kernels[0].source


@pytest.mark.cuda
@pytest.mark.parametrize("types", SIGNS)
@pytest.mark.parametrize("instruction", ["mma", "dp4a"])
def test_each_instruction_on_a_card(types, instruction):
    known = targets.facts("cuda")
    known = known if instruction == "mma" else attrs.evolve(known, features=known.features - {"mma"})
    with Target("cuda"), targets.get_facts.scoped("cuda", lambda _: known):
        assert instruction in source_if_exact(topi.operator(correlation), types)
