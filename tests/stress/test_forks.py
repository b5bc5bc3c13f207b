"""Forks while other threads import, compile and call. Both processes go on working."""

import os
from pathlib import Path

import pytest

LONG = bool(os.environ.get("STRESS"))
PATH = os.pathsep.join(map(str, (Path(__file__).parents[2], Path(__file__).parent)))

# Holds a thread at the entry of a function for which `is_there` holds, while a child does the same job.
PAUSED = """
    import itertools, os, random, sys, threading, workload
    from concurrent.futures import ThreadPoolExecutor

    def fork_during(job, is_there):
        arrived, forked = threading.Event(), threading.Event()
        def pause(frame, event, _):
            if is_there(frame):
                sys.settrace(None)
                arrived.set()
                forked.wait(0.3)  # It may hold a lock for which the fork rightly waits.
        def run():
            sys.settrace(pause)
            try:
                job(2)
            finally:
                arrived.set()
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(run)
            arrived.wait()
            child = workload.start(lambda: job(2))
            forked.set()
            result.result()
            workload.finish(child)

    def afresh(job, is_there):
        workload.finish(workload.start(lambda: fork_during(job, is_there)))
"""


def test_a_child_finishes_what_another_thread_was_importing_or_working_out(python):
    script = """
    afresh(workload.jit, lambda frame: frame.f_globals.get("__name__") == "topi.graph.module")
    afresh(workload.eager, lambda frame: frame.f_code.co_qualname == "CCompiler.requires")
    afresh(lambda _: workload.eager(-2.25), lambda frame: frame.f_code.co_name == "_get_default_tempdir")
    for module in ("onnx.checker", "onnx.helper", "difflib") if os.environ.get("STRESS") else ():
        afresh(workload.onnx, lambda frame: frame.f_globals.get("__name__") == module)
    print("done")
    """
    assert python(PAUSED + script, PYTHONPATH=PATH) == ["done"]


@pytest.mark.skipif(not LONG, reason="It runs with STRESS=1.")
def test_a_fork_may_come_at_any_point_of_any_job(python):
    script = """
    jobs = [job for job in workload.JOBS if job not in (workload.scipy, workload.register)]
    for seed in range(50):
        calls, point = itertools.count(), 10 ** random.Random(seed).uniform(2, 5)
        print(seed, file=sys.stderr)
        afresh(jobs[seed % len(jobs)], lambda frame: next(calls) > point)
    print("done")
    """
    assert python(PAUSED + script, PYTHONPATH=PATH) == ["done"]


def test_a_compile_neither_waits_for_a_child_nor_loses_its_files_to_one(python, tmp_path):
    script = """
        import faulthandler, os, sys, threading, workload
        from concurrent.futures import ThreadPoolExecutor

        faulthandler.dump_traceback_later(workload.PATIENCE, exit=True)
        workload.eager(2)
        arrived, forked = threading.Event(), threading.Event()
        def pause(frame, event, _):
            if frame.f_code.co_name == "_execute_child" and not arrived.is_set():  # The pipes are open.
                arrived.set()
                forked.wait(0.2)
            elif frame.f_code.co_name == "read_bytes":
                forked.wait()
        def compile():
            sys.settrace(pause)
            workload.eager(-1.5)
            print("done")
            os.close(stay)

        leave, stay = os.pipe()
        (thread := threading.Thread(target=compile)).start()
        arrived.wait()
        if not (lasting := os.fork()):
            os.close(stay)
            os.read(leave, 1)
            os._exit(0)
        if not (brief := os.fork()):
            import atexit
            atexit._run_exitfuncs()
            os._exit(0)
        workload.finish(brief)
        forked.set()
        thread.join()
        workload.finish(lasting)
    """
    assert python(script, PYTHONPATH=PATH, GENERICFUNC_CACHE_DIR=str(tmp_path / "cache")) == ["done"]


@pytest.mark.skipif(not LONG, reason="It runs with STRESS=1.")
def test_forks_among_threads_that_run_freely(python):
    script = """
        import random, time, workload
        from concurrent.futures import ThreadPoolExecutor

        def round(seed):
            chance = random.Random(seed)
            jobs = [job for job in workload.JOBS if job not in (workload.scipy, workload.register)]
            jobs = chance.sample(jobs, 4)
            with ThreadPoolExecutor(4) as pool:
                results = [pool.submit(job, 2 + seed + turn) for turn in range(2) for job in jobs]
                children = []
                for job in jobs:
                    time.sleep(chance.uniform(0, 0.2))
                    children.append(workload.start(lambda: job(2 + seed)))
                list(map(workload.finish, children)), [each.result() for each in results]

        for seed in range(1, 11):
            workload.finish(workload.start(lambda: round(seed)))
        print("done")
    """
    assert python(script, PYTHONPATH=PATH) == ["done"]
