"""Too little memory is a `MemoryError`, and the same call works once there is room."""

import os
import sys
from pathlib import Path

import pytest

LONG = bool(os.environ.get("STRESS"))
PATH = os.pathsep.join(map(str, (Path(__file__).parents[2], Path(__file__).parent)))

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")

LIMITED = """
    import contextlib, os, resource, sys, numpy as np, pytest, topi, workload

    @contextlib.contextmanager
    def room_for(nbytes):
        # CPython makes an int to enter a handler, and tries for ever if it cannot. So gaps are left for ints.
        between_gaps = list(range(1000, 201_000))[::2]
        repr(np.float32(0.1))  # glibc aborts if NumPy's thread-local data is first wanted with no room.
        before = resource.getrlimit(resource.RLIMIT_AS)
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
"""


def test_an_array_that_does_not_fit_is_a_memory_error(python):
    script = """
    x = np.ones(1 << 24, "float32")
    fused = lambda x: topi.sum(topi.cumulative_sum(x * 0))
    def loaded():
        module.save(file := os.path.join(sys.path[0], "weights.topi"))
        return lambda: topi.load(file)(x)
    makers = [lambda: lambda: topi.add(x, x), loaded]
    module = topi.compile(topi.capture(lambda y: y + x, x))
    if os.environ.get("STRESS"):
        makers += [
            lambda: lambda: module(x),
            lambda: lambda: topi.jit(fused)(x),
            lambda: lambda: topi.grad(lambda x: topi.sum(x * x))(x),
            lambda: lambda: topi.tune(topi.add, x, x, seconds=0),
            lambda: lambda: workload.Target("reference").__enter__() and topi.add(x, x),
        ]

    def short_of_room(call):
        with pytest.raises(MemoryError), room_for(40 << 20):
            call()
        call()

    for make in makers:
        workload.finish(workload.start(lambda: short_of_room(make())))
    print("done")
    """
    assert python(LIMITED + script, PYTHONPATH=PATH, MALLOC_ARENA_MAX="1") == ["done"]


def test_memory_may_run_out_at_any_point_of_a_first_call(python):
    script = """
    def short_of_room(job, number, room, is_first):
        if not is_first:
            job(1)
        with contextlib.suppress(MemoryError), room_for(room):
            job(number)
        job(number)

    cases = [(workload.eager, True), (workload.eager, False), (workload.module, False)]
    rooms = [0]
    if os.environ.get("STRESS"):
        cases += [(job, False) for job in (workload.parallel, workload.jit, workload.onnx, workload.sparse)]
        rooms += [1 << 19, 2 << 20, (8 << 20) + 20_000, 14 << 20]
    for number, room in enumerate(rooms, 2):
        for job, is_first in cases:
            print(job, room, is_first, file=sys.stderr)
            workload.finish(workload.start(lambda: short_of_room(job, number, room, is_first)))
    print("done")
    """
    assert python(LIMITED + script, PYTHONPATH=PATH) == ["done"]


def test_a_lack_of_descriptors_is_not_taken_for_a_lack_of_plugins_or_of_a_compiler(python):
    script = """
        import resource, warnings, pytest, genericfunc, workload

        warnings.simplefilter("error")
        before = resource.getrlimit(resource.RLIMIT_NOFILE)
        for most in (3, 5):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, before[1]))
            with pytest.raises((OSError, genericfunc.Error), match="open files"):
                workload.topi.add(workload.X, workload.X)
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
        with genericfunc.trace() as calls:
            workload.topi.add(workload.X, workload.X)
        print(*[(str(each.target), each.fallback) for each in calls if each.name == "topi.add"])
    """
    assert python(script, PYTHONPATH=PATH) == ["('cpu', None)"]
