"""``-libs=cblas`` and ``-libs=cublas``."""

from unittest import mock

import numpy as np
import pytest

import topi
from genericfunc import GenericFunc, Target, UnavailableError
from schedules import lower, schedule_auto, te
from schedules.ir.program import Extern
from targets import DeviceError, OutOfMemoryError

SPECS = ["cpu -libs=cblas", pytest.param("cuda -libs=cublas", marks=pytest.mark.cuda)]


def whole(*shape, dtype="float32"):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("left", "right"),
    [((5, 7), (7, 3)), ((2, 1, 5, 7), (3, 7, 4)), ((7,), (7, 3)), ((7,), (7,)), ((2, 0), (0, 3))],
    ids=str,
)
def test_the_library_multiplies_when_the_target_names_it(spec, dtype, left, right):
    a, b = whole(*left, dtype=dtype), whole(*right, dtype=dtype)
    with Target(spec) as target:
        assert topi.matmul.explain(a, b).chosen.name == target.libs[0]
        np.testing.assert_array_equal(topi.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("outputs", [(4,), ()])
def test_linear_adds_its_bias_after_the_library(spec, outputs):
    w, bias = whole(*outputs, 7), whole(*outputs)
    with Target(spec) as target:
        for rows in range(2, 6):  # By the last, the size is symbolic.
            x = whole(2, rows, 7)
            assert topi.linear.explain(x, w, bias).chosen.name == target.libs[0]
            np.testing.assert_array_equal(topi.linear(x, w, bias), x @ w.T + bias)
        np.testing.assert_array_equal(topi.linear(x, w), x @ w.T)


@pytest.mark.parametrize(
    ("spec", "types", "options"),
    [
        ("cpu", ("float32", "float32"), {}),
        ("cpu -libs=cublas", ("float32", "float32"), {}),
        ("cpu -libs=cblas", ("int32", "int32"), {}),
        ("cpu -libs=cblas", ("float32", "float64"), {}),
        ("cpu -libs=cblas", ("float32", "float32"), {"dtype": "float64"}),
    ],
)
def test_anything_else_is_generated(spec, types, options):
    with Target(spec):
        assert topi.matmul.explain(*(whole(3, 3, dtype=each) for each in types), **options).chosen.key is None


def test_transposed_operands_reach_the_library_as_they_lie(monkeypatch):
    a, b, seen, matmul = whole(7, 5).T, whole(3, 7).T, [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda *given, out: (seen.extend(given), matmul(*given, out=out)))
    with Target("cpu -libs=cblas"):
        np.testing.assert_array_equal(topi.matmul(a, b), a @ b)
    assert np.shares_memory(seen[0], a) and np.shares_memory(seen[1], b)


@pytest.mark.parametrize("spec", ["cpu -libs=cblas", "cuda -arch=sm_80 -libs=cublas"])
def test_the_shared_hook_schedules_a_bias_and_an_activation_as_one_kernel(spec):
    inputs = [te.placeholder(shape) for shape in ((5, 7), (4, 7), (4,))]
    out, hook, seen = topi.relu(topi.linear(*inputs)), GenericFunc.get("schedule_injective_from_existing"), []
    with Target(spec) as target:
        builtin = hook.resolve()
        with hook.scoped(target.keys[0], lambda s, each: (seen.append(each), builtin(s, each))[1]):
            call, _ = lower(schedule_auto(out), [*inputs, out]).steps
    assert isinstance(call, Extern) and call.label == target.libs[0] and len(seen) == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("cause", "error", "message"),
    [
        (
            ImportError("no libcublas.so.13"),
            UnavailableError,
            r"libcublas.*pip install 'cupy-cuda13x\[ctk\]'",
        ),
        (RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED"), DeviceError, "cuBLAS.*EXECUTION_FAILED"),
        (MemoryError(), OutOfMemoryError, "no room"),
    ],
)
def test_a_failure_of_cublas_is_one_of_our_errors(monkeypatch, cause, error, message):
    monkeypatch.setattr("cupy.matmul", mock.Mock(side_effect=cause))
    with Target("cuda -libs=cublas"), pytest.raises(error, match=message):
        topi.matmul(whole(2, 2), whole(2, 2))


def test_importing_topi_does_not_import_cupy(python):
    assert python("import sys, topi; print('cupy' in sys.modules)") == ["False"]


def test_a_tensor_cannot_be_resized_under_an_array_that_shares_it(torch):
    shared, copied, passed = torch.ones(4), torch.ones(4), torch.ones(4)
    array, _, _ = topi.asarray(shared), topi.asarray(copied, copy=True), topi.negative(passed)
    with pytest.raises(RuntimeError, match="not resizable"):
        shared.resize_(1 << 20)
    copied.resize_(1 << 20), passed.resize_(1 << 20)
    assert array.numpy().tolist() == [1] * 4
