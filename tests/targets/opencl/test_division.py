"""OpenCL lets a device divide inexactly. Those at hand do not, so here one is made to."""

import attrs
import numpy as np
import pytest

import targets
from genericfunc import Target
from schedules import schedule_injective, te
from targets.opencl import drivers
from targets.opencl.compiler import OpenCLCompiler

pytestmark = [pytest.mark.opencl, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_a_quotient_and_a_root_that_are_2_ulp_short_are_mended(monkeypatch):
    facts, compile_source = drivers.facts, OpenCLCompiler.compile

    def worsened(self, source):
        for exact in ("q = a / b", "root = sqrt(x)"):
            assert source.count(exact) == 1
            source = source.replace(exact, f"{exact} * (1 - 0x1p-23f)")
        return compile_source(self, source)

    monkeypatch.setattr(drivers, "facts", lambda target: attrs.evolve(facts(target), rounds_division=False))
    monkeypatch.setattr(OpenCLCompiler, "compile", worsened)
    monkeypatch.setattr(OpenCLCompiler, "identity", "with an inexact division")
    whole, b = (grid.ravel().astype("float32") for grid in np.mgrid[-40:40, -40:40])
    a = np.where(b == 0, whole, whole * b)
    x, y = (te.placeholder(a.shape) for _ in range(2))
    outputs = te.compute(
        a.shape, lambda i: [x[i] / y[i], te.truncdiv(x[i], y[i]), x[i] // y[i], te.sqrt(y[i] * y[i])]
    )
    with Target("opencl"):
        kernel = targets.build(schedule_injective(outputs), [x, y, *outputs])
    kernel(a, b, *(found := [np.empty_like(a) for _ in outputs]))
    np.testing.assert_array_equal(found, [a / b, np.trunc(a / b), a // b, np.abs(b)])
