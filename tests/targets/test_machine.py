"""What works on this machine, and how kernels behave in a process."""

import threading

import numpy as np
import pytest

import targets
from genericfunc import Target, UnavailableError
from schedules import te
from targets.machine import why_unavailable


def test_available_lists_exactly_the_targets_that_work():
    kinds = [each.kind.name for each in targets.available()]
    assert {"cpu", "reference"} <= set(kinds)
    for kind in ("opencl", "cuda"):
        assert (kind in kinds) == (why_unavailable(kind) is None)


def test_a_kind_that_cannot_run_kernels_is_left_out_whatever_it_raises(python):
    script = """
        import genericfunc, targets
        from targets.machine import why_unavailable

        genericfunc.register_kind("paper")
        genericfunc.register_kind("broken", parent="cpu")

        @targets.get_device.register("broken")
        def start(target):
            raise OSError("the driver is missing")

        print(sorted({each.kind.name for each in targets.available()} - {"opencl", "cuda"}))
        print(why_unavailable("paper"))
        print(why_unavailable("broken"))
    """
    working, paper, broken = python(script)
    assert working == "['cpu', 'reference']"
    assert "no back end" in paper
    assert "the driver is missing" in broken


def test_facts_come_from_the_options_else_from_the_hardware():
    assert targets.facts() == targets.facts("cpu")
    assert targets.facts().vector_bytes >= 16
    assert targets.facts("cpu -num-cores=1").cores == 1
    with Target("cuda -max_num_threads=128"):
        assert (targets.facts().max_num_threads, targets.facts().thread_warp_size) == (128, 32)


def test_synchronize_takes_the_current_target_or_a_given_one(target):
    targets.synchronize()
    targets.synchronize(str(target))


def test_synchronizing_a_device_that_is_not_there_is_an_error():
    with pytest.raises(UnavailableError):
        targets.synchronize("cuda -index=99")


def test_stats_count_a_compile_and_then_a_hit():
    def counts():
        x = te.placeholder((3,))
        y = te.compute((3,), lambda i: x[i] + 1)
        targets.build(te.create_schedule(y), [x, y], name="counted")
        return np.array([targets.stats().compiles, targets.stats().cache_hits])

    before = [targets.stats().compiles, targets.stats().cache_hits]
    assert (counts() - before).tolist() == [1, 0]
    assert (counts() - before).tolist() == [1, 1]


def test_a_forked_child_runs_parallel_kernels_and_builds_new_ones(python):
    script = """
        import multiprocessing, numpy as np, genericfunc, schedules, targets
        from schedules import te

        def total(value):
            x = te.placeholder((1 << 20,))
            y = te.compute(x.shape, lambda i: x[i] + value)
            with genericfunc.Target("cpu"):
                kernel = targets.build(schedules.schedule_injective(y), [x, y])
            kernel(np.zeros(1 << 20, "float32"), out := np.zeros(1 << 20, "float32"))
            return int(out.sum()) >> 20

        print(total(1))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map_async(total, [1, 2]).get(120))
        print(total(2))
    """
    assert python(script, GENERICFUNC_NUM_THREADS="3") == ["1", "[1, 2]", "2"]


def test_python_runs_while_a_kernel_does():
    # With the GIL held, this thread could never see the first element written and the last not yet.
    x, k = te.placeholder((1000,)), te.reduce_axis((0, 1000))
    y = te.compute((4000,), lambda i: te.max(te.sin(x[k] + i), axis=k))
    kernel = targets.build(te.create_schedule(y), [x, y], "cpu")

    def is_seen_midway():
        out, seen = np.full(4000, np.nan, "float32"), False
        worker = threading.Thread(target=kernel, args=(np.zeros(1000, "float32"), out))
        worker.start()
        while worker.is_alive() and not seen:
            first, last = out.item(0), out.item(-1)
            seen = first == first and last != last
        worker.join()
        return seen

    assert any(is_seen_midway() for _ in range(50))
