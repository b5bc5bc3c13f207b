import os
import subprocess
import sys
from pathlib import Path

import pytest

from genericfunc import InvalidValueError, Target
from targets.cpu import threads, toolchain

SCENARIOS = {
    "coverage": "every iteration runs once",
    "overflow": "the largest extent and cost do not overflow",
    "small": "small work starts no worker",
    "sleeping": "sleeping workers are woken",
    "limit": "max_threads is respected",
    "nested": "a task may call the pool",
    "concurrent": "many threads may call at once",
    "stalled": "an absent worker holds nothing up",
    "rounding": "workers take the caller's floating-point mode",
    "signals": "workers block signals",
}

# The kernel returns only if three threads are inside it at once.
FORK_AFTER_A_KERNEL = '''
import os, signal, sys
if sys.argv[1] == "compiled when needed":
    sys.modules["targets.cpu._pool"] = None
import numpy as np
from genericfunc import Target
from targets import cache
from targets.cpu import HOST, CCompiler

(kernel,) = HOST.load(cache.compiled(CCompiler(Target("cpu")), """
#include <stdint.h>
typedef void task(const void *, int64_t, int64_t);
static void attend(const void *closure, int64_t begin, int64_t end) {
    _Atomic int64_t *arrived = (void *)closure;
    for (++*arrived; *arrived < 3;) continue;
}
void meet(void *const *arguments, void (*parallel_for)(task *, const void *, int64_t, int64_t, int32_t)) {
    parallel_for(attend, arguments[0], 3, 1000000, 0);
}
"""), ["meet"])

def meet():
    signal.alarm(60)
    arrived = np.zeros(1, np.int64)
    HOST.launch(kernel, [HOST.unwrap(arrived)])
    return int(arrived[0])

before = meet()
if os.fork() == 0:
    os._exit(meet())
print(before, os.waitstatus_to_exitcode(os.wait()[1]), meet(), cache.stats().compiles)
'''


def build_scenarios(folder, *flags):
    source, program = Path(__file__).with_name("pool_scenarios.c"), folder / "scenarios"
    options = ["-std=c11", "-O1", "-Wall", "-Werror", "-pthread", f"-I{threads.POOL_SOURCE.parent}", *flags]
    subprocess.run([*toolchain.find_compiler(), *options, source, "-o", program, "-lm"], check=True)
    return program


def outcome(program, scenario):
    environment = os.environ | {"TSAN_OPTIONS": "atexit_sleep_ms=0"}
    result = subprocess.run([program, scenario], env=environment, capture_output=True, text=True)
    return result.returncode, result.stderr


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return build_scenarios(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    try:
        program = build_scenarios(tmp_path_factory.mktemp("sanitized"), "-g", "-fsanitize=thread")
    except subprocess.CalledProcessError:
        pytest.skip("this compiler has no thread sanitizer")
    if outcome(program, "nothing") != (2, ""):
        pytest.skip("the thread sanitizer cannot start on this system")
    return program


@pytest.mark.parametrize("scenario", SCENARIOS, ids=SCENARIOS.values())
def test_the_pool_keeps_its_promises(plain, scenario):
    assert outcome(plain, scenario) == (0, "")


@pytest.mark.parametrize("scenario", ["coverage", "sleeping", "limit", "nested", "concurrent"])
def test_the_pool_has_no_data_race(sanitized, scenario):
    assert outcome(sanitized, scenario) == (0, "")


def test_a_child_forked_under_load_gets_fresh_workers(plain):
    assert outcome(plain, "forking") == (0, "")


@pytest.mark.parametrize("pool", ["as installed", "compiled when needed"])
def test_a_child_forked_after_a_parallel_kernel_runs_it_in_parallel(tmp_path, pool):
    environment = os.environ | {"GENERICFUNC_NUM_THREADS": "3", "GENERICFUNC_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FORK_AFTER_A_KERNEL, pool]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "3 3 3 1\n", result.stderr


def test_a_thread_count_of_zero_is_refused():
    with pytest.raises(InvalidValueError, match="1 to"):
        threads.set_thread_count(0)


def test_with_neither_the_pool_nor_a_compiler_a_kernel_runs_on_its_callers_thread(python, tmp_path):
    source = """
    #include <stdint.h>
    typedef void task(const void *, int64_t, int64_t);
    static void count(const void *closure, int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i++) ((int64_t *)closure)[i] += i + 1;
    }
    void fill(void *const *arguments, void (*parallel_for)(task *, const void *, int64_t, int64_t, int32_t)) {
        parallel_for(count, arguments[0], 3, 1000000, 0);
        parallel_for(count, arguments[0], 0, 1000000, 0);
    }
    """
    (tmp_path / "fill.so").write_bytes(toolchain.CCompiler(Target("cpu")).compile(source))
    script = """
    import pathlib, sys
    sys.modules["targets.cpu._pool"] = None
    import numpy as np
    from targets.cpu import HOST, threads

    threads.set_thread_count(4)
    (kernel,) = HOST.load(pathlib.Path(__file__).with_name("fill.so").read_bytes(), ["fill"])
    counts = np.zeros(4, np.int64)
    HOST.launch(kernel, [HOST.unwrap(counts)])
    print(counts.tolist())
    """
    assert python(script, CC="no-such-compiler") == ["[1, 2, 3, 0]"]


ON_A_SMALL_STACK = """
import threading
import numpy as np
import targets, topi
from schedules import te

x = np.ones((300, 2100), "float32")
a = te.placeholder((60_000,))
b = te.compute(a.shape, lambda i: a[i] * 2)
c = te.compute((2, 60_000), lambda row, i: b[59_999 - i] + row)
s = te.create_schedule(c.op)
s[b].compute_at(s[c], c.op.axis[0])
serial, out = targets.build(s, [a, c], "cpu"), np.empty(c.shape, "float32")
module = topi.compile(topi.capture(lambda x: topi.softmax(x @ x.T, axis=-1) @ x, x))

def work():
    serial(np.ones(60_000, "float32"), out)
    print(topi.matmul(x.T, x).min(), round(module(x).mean()), out.mean())

threading.stack_size(128 << 10)
for _ in range(2):
    (thread := threading.Thread(target=work)).start()
    thread.join()
"""


def test_kernels_with_large_buffers_run_on_a_thread_with_a_small_stack(python):
    assert python(ON_A_SMALL_STACK) == ["300.0 1 2.5"] * 2
