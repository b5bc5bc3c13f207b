"""Ctrl-C arrives as a KeyboardInterrupt, leaves no process or file behind, and the same call then works."""

import os
import shutil
from pathlib import Path

import pytest

LONG = bool(os.environ.get("STRESS"))


@pytest.fixture
def run(python, tmp_path):
    """With a cache, a folder of records and a TMPDIR of the script's own."""
    (tmp_path / "temporary").mkdir()
    folders = {"TMPDIR": "temporary", "GENERICFUNC_CACHE_DIR": "cache", "GENERICFUNC_TUNING_DIR": "tuning"}
    environment = {name: str(tmp_path / folder) for name, folder in folders.items()}
    path = os.pathsep.join(map(str, (Path(__file__).parents[2], Path(__file__).parent)))
    preface = """
        import faulthandler, os, signal, sys, threading, time, numpy as np, pytest, topi, workload
        faulthandler.dump_traceback_later(2 * workload.PATIENCE, exit=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    """

    def run(script, **more):
        assert python(preface + script, PYTHONPATH=path, **environment, **more) == ["done"]
        assert not [*(tmp_path / "temporary").iterdir(), *tmp_path.rglob("*.part")]

    return run


def test_ctrl_c_ends_the_compiler_and_all_that_it_started(run, tmp_path):
    # It stalls in a grandchild, which holds the pipe open for as long as it lives.
    compiler, pipe = tmp_path / "stalling", tmp_path / "pipe"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *kernel.c*) if [ -p "{pipe}" ]; then\n'
        f'touch "$TMPDIR/half.o"; (echo; exec sleep 600) > "{pipe}" & wait\nfi;; esac\n'
        f'exec {shutil.which("cc")} "$@"\n'
    )
    compiler.chmod(0o700)
    script = """
        def interrupt():
            with open(pipe) as stalled:
                stalled.readline()
                os.unlink(pipe)
                time.sleep(0.05)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                stalled.read()

        pipe = os.environ["PIPE"]
        for job in [workload.eager, workload.jit, *[workload.module, workload.tune] * bool(os.environ.get("STRESS"))]:
            os.mkfifo(pipe)
            (watcher := threading.Thread(target=interrupt, daemon=True)).start()
            with pytest.raises(KeyboardInterrupt):
                job(len(job.__name__))
            watcher.join()
            assert not workload.has_children(), job
            assert not os.listdir(os.environ["TMPDIR"]), os.listdir(os.environ["TMPDIR"])
            job(len(job.__name__))
        print("done")
    """
    run(script, CC=str(compiler), PIPE=str(pipe))


def test_ctrl_c_ends_a_tuning_trial_and_a_long_module(run):
    script = """
        parent, is_stalling = os.getpid(), True
        double = workload.scaling(2)

        @double.register_kernel("cpu", cost=0.1)
        def by_hand(x, *, out):
            if is_stalling and os.getpid() != parent:
                time.sleep(0.05)
                os.kill(parent, signal.SIGINT)
                time.sleep(600)
            out[...] = 2 * x

        with pytest.raises(KeyboardInterrupt):
            topi.tune(double, workload.X, seconds=0)
        is_stalling = False
        assert not workload.has_children() and not topi.tune(double, workload.X, seconds=0).dropped

        def products(x):
            for _ in range(60):
                x = topi.matmul(x, x)
            return x

        if os.environ.get("STRESS"):
            x = np.eye(1000, dtype="float32")
            module = topi.compile(topi.capture(products, x))
            for delay in (0.05, 0.1, 0.2):
                threading.Timer(delay, os.kill, (parent, signal.SIGINT)).start()
                with pytest.raises(KeyboardInterrupt):
                    while True:
                        module(x)
                assert np.array_equal(module(x), x)
        print("done")
    """
    run(script)


@pytest.mark.skipif(not LONG, reason="It runs with STRESS=1.")
def test_ctrl_c_may_come_at_any_point_of_any_job(run):
    script = """
        import itertools, random

        def interrupted(job, number, point):
            calls = itertools.count()
            def interrupt(frame, event, _):
                if next(calls) > point and not in_a_clean_up(frame):
                    sys.settrace(None)
                    raise KeyboardInterrupt
            sys.settrace(interrupt)
            try:
                job(number)
            except KeyboardInterrupt:
                pass
            sys.settrace(None)
            job(number)
            assert not workload.has_children()

        def in_a_clean_up(frame):
            # No Python program can finish one that is interrupted.
            names = ("__exit__", "__del__")
            return frame and (frame.f_code.co_name in names or in_a_clean_up(frame.f_back))

        jobs = [job for job in workload.JOBS if job not in (workload.scipy, workload.register)]
        for seed in range(40):
            point = 10 ** random.Random(seed).uniform(2, 5)
            print(seed, file=sys.stderr)
            workload.finish(workload.start(lambda: interrupted(jobs[seed % len(jobs)], 2 + seed, point)))
        print("done")
    """
    run(script)
