"""Each operation rounds as it is written. Only a reduction's accumulation and `te.fma` share a rounding."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import targets
import topi
from genericfunc import Target
from schedules import te
from schedules.ir.operations import fma
from tests.conftest import GPUS


def normal(seed, size=67, dtype="float32"):
    return (np.random.default_rng(seed).standard_normal(size) * 3).astype(dtype)


def exactly(a, b, c):
    """The nearest float to ``a * b + c``, and of two the even one."""
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    near = type(a)(float(exact))
    around = [near, np.nextafter(near, type(a)(math.inf)), np.nextafter(near, type(a)(-math.inf))]
    return min(around, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(f"u{x.itemsize}") & 1))


@topi.operator
def fused(a, b, c):
    return te.compute(a.shape, lambda i: te.fma(a[i], b[i], c[i]))


@topi.operator
def product_and_sum(a, b, c):
    return te.compute(a.shape, lambda i: (a[i] * b[i] + c[i], c[i] - a[i] * a[i], -(b[i] * b[i]) - c[i]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_is_rounded_before_it_is_added(target, dtype):
    a, b, c = (normal(seed, dtype=dtype) for seed in range(3))
    assert_array_equal(product_and_sum(a, b, c), [a * b + c, c - a * a, -(b * b) - c])


def test_fusing_nodes_changes_no_bit(target):
    def differences(a, b):
        return topi.sqrt(a * a - b * b), topi.exp(a) - topi.exp(b), topi.log1p(a * a) - topi.log1p(b * b)

    assert_array_equal(topi.jit(differences)(normal(0), normal(0)), 0)


def test_a_step_of_a_scan_rounds_as_a_loop_in_numpy_does(target):
    @topi.operator
    def decayed(x):
        state = te.placeholder(x.shape)
        first = te.compute((1, x.shape[1]), lambda _, i: x[0, i])
        return te.scan(first, te.compute(x.shape, lambda t, i: state[t - 1, i] * 0.3 + x[t, i]), state)

    wanted = (x := normal(0, (5, 19))).copy()
    for row in range(1, 5):
        wanted[row] += wanted[row - 1] * np.float32(0.3)
    assert_array_equal(decayed(x), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fma_rounds_once(target, dtype):
    a, b = normal(0, dtype=dtype), normal(1, dtype=dtype)
    found = fused(a, b, -(a * b))
    assert found.any() and found.tolist() == [exactly(x, y, -(x * y)) for x, y in zip(a, b, strict=True)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_is_right_at_ties_and_at_the_ends_of_the_range(dtype):
    info, inf = np.finfo(dtype), math.inf
    step = 2.0 ** -(info.nmant // 2 + 1)
    ties = [(1 + step, 1 + step * odd, sign * info.tiny) for odd in (1, 2, 3) for sign in (1, -1)]
    finite = np.array(
        [*ties, (info.max * 0.75, 2, -info.max), (info.tiny, 0.3, info.smallest_subnormal)], dtype
    )
    assert fma(*finite.T).tolist() == [exactly(*row) for row in finite]
    rows = np.array([(info.max, 2, -inf), (info.max, -2, 1), (inf, 0, 1), (0, -1, -0.0), (2, 3, -6)], dtype)
    with np.errstate(all="ignore"):
        assert list(map(repr, fma(*rows.T).tolist())) == ["-inf", "-inf", "nan", "-0.0", "0.0"]


def test_fma_promotes_as_a_product_and_a_sum_do():
    half, small = te.var("x", "float16"), te.var("n", "int8")
    assert [te.fma(half, 2.0, 1).dtype, te.fma(small, small, 1).dtype] == ["float16", "int8"]
    assert te.fma(0.1, 10, -1).value == 2.0**-54


@pytest.mark.parametrize("kind", ["cpu -mcpu=haswell", "opencl", "cuda"])
def test_a_reduction_still_fuses_its_products(kind):
    x = np.ones((64, 64), "float32")
    with Target(kind):
        assert re.search(r"= multiply_add_f32", topi.matmul.explain(x, x).source)


def test_fma_rounds_once_on_a_cpu_without_the_instruction():
    if "fma" not in targets.facts("cpu").features:
        pytest.skip("Every other test here covers such a CPU.")
    a, b = normal(0), normal(1)
    with Target("cpu -mcpu=x86-64"):
        assert_array_equal(fused(a, b, -(a * b)), fma(a, b, -(a * b)))


@pytest.mark.parametrize("length", [64, 200, 203])
def test_vectors_that_are_taken_in_pairs_give_the_same_bits_in_place_too(length):
    x = normal(0, (3, length))
    wanted = np.stack(
        [np.concatenate([topi.tanh(part) for part in np.split(row, [16, 32, 48])]) for row in x]
    )
    assert_array_equal(topi.tanh(x, out=x), wanted)


@pytest.mark.nvrtc
def test_ptxas_is_left_no_product_or_sum_that_it_may_fuse():
    from cupy.cuda import nvrtc

    from targets.cuda.compiler import _OPTIONS

    with Target("cuda -arch=sm_90"):
        source = product_and_sum.explain(*[normal(0)] * 3).source
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    nvrtc.compileProgram(program, [*_OPTIONS, "--gpu-architecture=compute_90"])
    found = set(re.findall(r"\b(?:mul|add|sub|fma|mad)(?:\.\w+)*\.f32", nvrtc.getPTX(program).decode()))
    assert "mul.rn.f32" in found and found <= {"mul.rn.f32", "add.rn.f32", "sub.rn.f32"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_float_out_of_range_becomes_the_same_integer_everywhere(target, dtype):
    floats = np.array([np.nan, np.inf, -np.inf, 2.0**32 + 1024, -300.5, 1.5 * 2.0**63, 1e30] * 3, dtype)
    int32, int64 = -(2**31), -(2**63)
    wanted = {
        "uint8": [0, 0, 0, 0, 212, 0, 0],
        "int32": [int32, int32, int32, int32, -300, int32, int32],
        "uint32": [0, 0, 0, 1024, 2**32 - 300, 0, 0],
        "int64": [int64, int64, int64, 2**32 + 1024, -300, int64, int64],
        "uint64": [2**63, 0, 2**63, 2**32 + 1024, 2**64 - 300, 3 * 2**62, 0],
    }

    @topi.operator
    def converted(x):
        return te.compute(x.shape, lambda i: tuple(x[i].astype(each) for each in wanted))

    for found, (name, values) in zip(converted(floats), wanted.items(), strict=True):
        assert found.tolist() == values * 3
        assert [te.const(each).astype(name).value for each in floats[:7]] == values


@pytest.mark.parametrize("kind", GPUS)
def test_a_product_whose_length_varies_is_summed_in_blocks_when_it_is_long(kind):
    def gram(x):
        return topi.matmul(x.T, x * 0.1)

    module = topi.compile(topi.capture(gram, te.placeholder((te.var("n"), 16))), kind)
    with Target(kind):
        for function in (module, topi.jit(gram)):
            for length in (40, 50, 40_000):
                found = function(np.ones((length, 16), "float32"))
                np.testing.assert_allclose(found, length / 10, rtol=2e-6)
