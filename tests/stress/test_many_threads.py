"""Threads that call, register, compile and import all at once, from a process's very first call."""

import os
from pathlib import Path

import pytest

LONG = bool(os.environ.get("STRESS"))
PATH = os.pathsep.join(map(str, (Path(__file__).parents[2], Path(__file__).parent)))

AT_ONCE = """
    import os, random, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    import workload

    def at_once(seed):
        jobs = [getattr(workload, name) for name in os.environ["JOBS"].split()] or workload.JOBS
        jobs = random.Random(seed).sample(jobs, len(jobs)) * int(os.environ["COPIES"])
        sys.setswitchinterval(1e-5 if seed else 1e-3)
        gate = threading.Barrier(len(jobs))
        def run(number):
            gate.wait()
            jobs[number](2 + number)
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(run, range(len(jobs))))

    for seed in range(int(os.environ["ROUNDS"])):
        workload.finish(workload.start(lambda: at_once(seed)))
    print("done")
"""


def test_threads_begin_with_every_kind_of_job_at_once(python):
    jobs, rounds, copies = ("", "5", "2") if LONG else ("eager jit module sparse register", "1", "1")
    assert python(AT_ONCE, PYTHONPATH=PATH, JOBS=jobs, ROUNDS=rounds, COPIES=copies) == ["done"]


@pytest.mark.skipif(not LONG, reason="It runs with STRESS=1.")
@pytest.mark.opencl
def test_threads_start_opencl_at_once(python):
    assert python(AT_ONCE, PYTHONPATH=PATH, JOBS="opencl eager onnx", ROUNDS="3", COPIES="3") == ["done"]


@pytest.mark.skipif(not LONG, reason="It runs with STRESS=1.")
def test_shared_callables_stay_right_while_implementations_come_and_go(python):
    script = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import faulthandler, numpy as np, topi, workload
        from schedules import te

        faulthandler.dump_traceback_later(workload.PATIENCE, exit=True)
        double, is_over = workload.scaling(2), threading.Event()
        fused, slope = topi.jit(lambda x: double(x) + 1), topi.grad(lambda x: topi.sum(x * x))
        module = workload.module_of(2)

        def call(seed):
            for turn in range(60):
                x = np.full((4, 6), seed + turn, "float32")[: 2 + turn % 3]
                assert np.array_equal(double(x), 2 * x) and np.array_equal(fused(x), 2 * x + 1)
                assert np.array_equal(slope(x), 2 * x)
                assert np.array_equal(module(workload.X + seed), 2 * (workload.X + seed).sum(1))

        def churn():
            while not is_over.wait(0.02):
                double.register("cpu", lambda x: te.compute(x.shape, lambda *at: x[at] + x[at]), name="sum")
                is_over.wait(0.02)
                double.unregister("cpu", "sum")

        sys.setswitchinterval(1e-4)
        with ThreadPoolExecutor(5) as pool:
            churning = pool.submit(churn)
            try:
                list(pool.map(call, range(4)))
            finally:
                is_over.set()
            print(churning.result())
    """
    assert python(script, PYTHONPATH=PATH) == ["None"]


def test_a_package_is_imported_before_the_modules_that_it_imports_itself(python):
    """Else one thread holds the module's lock and wants the package's, while another does the reverse."""
    script = """
        import importlib._bootstrap as machinery, os, sys, numpy as np, topi, workload

        original, open_imports = machinery._find_and_load, []
        def watched(name, *rest):
            if name in open_imports and name not in sys.modules and name.startswith(("topi", "targets")):
                print(open_imports)
            open_imports.append(name)
            try:
                return original(name, *rest)
            finally:
                open_imports.pop()
        machinery._find_and_load = watched

        def tuning_unasked():
            os.environ["GENERICFUNC_AUTOTUNE"] = "0.001"
            workload.eager(2)
        firsts = [lambda: topi.tuning, lambda: topi.graph]
        if os.environ.get("STRESS"):
            firsts += [tuning_unasked, lambda: topi.cluster, *(lambda j=job: j(2) for job in workload.JOBS)]
        for first in firsts:
            workload.finish(workload.start(first))
        print("done")
    """
    assert python(script, PYTHONPATH=PATH) == ["done"]


def test_calls_and_compiles_need_no_library_to_be_whole_and_no_main_thread(python):
    script = """
        import sys, threading, types, workload

        for name in ("torch", "scipy.sparse", "dask.array", "jax"):  # As when another thread begins to import them.
            sys.modules[name] = types.ModuleType(name)

        def after_the_main_thread():
            threading.main_thread().join()
            workload.grad(3), workload.jit(2)
            print("done")
        threading.Thread(target=after_the_main_thread).start()
    """
    assert python(script, PYTHONPATH=PATH) == ["done"]
