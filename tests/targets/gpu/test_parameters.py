"""A GPU's kernel has room for only so many parameters."""

import functools

import attrs
import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import schedule_auto, te
from targets.opencl import drivers


@pytest.mark.parametrize(
    ("kind", "count", "limit"),
    [("opencl", 130, r"\d,\d+"), pytest.param("cuda", 4100, "32,764", marks=pytest.mark.nvrtc)],
)
def test_a_stage_that_reads_too_many_arrays_is_refused_with_the_limit(kind, count, limit):
    parts = [te.placeholder((4,), name=f"x{at}") for at in range(count // 2)]
    outputs = te.compute((4,), lambda i: [x[i] for x in parts], "copies")
    s = te.create_schedule(outputs)
    s[outputs[0]].bind(outputs[0].op.axis[0], te.thread_axis("threadIdx.x"))
    with pytest.raises(targets.UnsupportedError, match=f"'copies' takes {count} arrays.*allows {limit}"):
        targets.build(s, [*parts, *outputs], kind)


@pytest.fixture
def cramped(monkeypatch):
    """An OpenCL target, entered, whose kernels have room for 16 arrays. A real limit would make for slow tests."""
    facts = drivers.facts
    monkeypatch.setattr(drivers, "facts", lambda target: attrs.evolve(facts(target), max_parameter_bytes=256))
    with Target("opencl -model=cramped"), topi.fallback("raise"):
        yield


@pytest.mark.opencl
def test_stages_are_inlined_only_while_their_arrays_fit(cramped):
    parts = [te.placeholder((4,), name=f"x{at}") for at in range(17)]
    total = functools.reduce(lambda a, b: te.compute((4,), lambda i: a[i] + b[i]), parts)
    data, found = np.arange(68, dtype="float32").reshape(17, 4), np.empty(4, "float32")
    targets.build(schedule_auto(total), [*parts, total])(*data, found)
    assert found.tolist() == data.sum(0).tolist()


@pytest.mark.opencl
def test_a_fused_kernel_of_too_many_arrays_is_split(cramped):
    data = np.arange(68, dtype="float32").reshape(17, 4)
    found = topi.jit(lambda *arrays: functools.reduce(topi.add, arrays))(*data)
    assert found.tolist() == data.sum(0).tolist()


@pytest.mark.opencl
def test_more_arrays_are_stacked_than_a_kernel_can_take(cramped):
    arrays = list(np.arange(34, dtype="float32").reshape(17, 2))
    np.testing.assert_array_equal(topi.stack(arrays, 1), np.stack(arrays, 1))


@pytest.mark.opencl
def test_more_arrays_are_joined_than_a_kernel_can_take_the_lengths_of(cramped):
    joined = topi.jit(lambda *arrays: topi.concat(arrays))
    for extra in (2, 3):
        arrays = [np.full(at + extra, at, "float32") for at in range(32)]
        np.testing.assert_array_equal(joined(*arrays), np.concatenate(arrays))
