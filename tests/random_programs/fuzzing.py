"""Runs seeds through all the fuzzers, in a process of their own, so that a crash or a hang is only a failure."""

import collections
import contextlib
import faulthandler
import functools
import multiprocessing
import os
import platform
import random
import signal
import tempfile
import time
import traceback

from tests.random_programs.arrangements import check
from tests.random_programs.graphs import check_fused, check_jitted
from tests.random_programs.layers import FAMILIES
from tests.random_programs.overrides import check_override
from tests.random_programs.pipelines import check_pipeline
from tests.random_programs.recurrences import Recurrence
from tests.random_programs.routes import check_layer
from tests.targets.cpu import emulation


def check_any_layer(seed, spec):
    check_layer(FAMILIES[seed % len(FAMILIES)], seed, spec)


FUZZERS = {
    "definition": (check, 50),
    "recurrence": (functools.partial(check, kind=Recurrence), 25),
    "override": (check_override, 15),
    "layer": (check_any_layer, 5),
    "pipeline": (check_pipeline, 5),
    "graph": (check_fused, 4),
    "jit": (check_jitted, 1),
}
"""Each has its check of a seed on a target, and its share of the seeds. The costly ones have the least."""

X86 = ["cpu", "cpu", "cpu", "cpu -mattr=-avx512f", "cpu -mattr=-avx", "cpu -mcpu=x86-64"]
CPUS = X86 if platform.machine() == "x86_64" else ["cpu"]
SEEDS_A_PROCESS = 500  # The caches in memory only grow, since no program comes twice.


def drawn(seed, kinds, specs):
    """The fuzzer and the target of a seed."""
    chance = random.Random(f"fuzzer {seed}")
    return chance.choices(kinds, [FUZZERS[each][1] for each in kinds])[0], chance.choice(specs)


def serve(connection, folder):
    os.setpgrp()  # So that a compiler which hangs is ended with it.
    os.environ.update(GENERICFUNC_CACHE_DIR=folder, GENERICFUNC_TUNING_DIR=os.path.join(folder, "tuning"))
    os.environ.pop("GENERICFUNC_AUTOTUNE", None)
    faulthandler.enable()
    emulation.register()
    with contextlib.suppress(EOFError):
        connection.send(None)
        while True:
            function, *arguments = connection.recv()
            try:
                function(*arguments)
            except Exception:
                connection.send(traceback.format_exc())
            else:
                connection.send(None)


class Worker:
    """A process with a kernel cache of its own, which starts when it is needed."""

    def __init__(self, patience):
        self.patience, self.process, self.count = patience, None, 0

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory(prefix="genericfunc-fuzz-", ignore_cleanup_errors=True)
        self.connection, theirs = context.Pipe()
        self.process, self.count = context.Process(target=serve, args=(theirs, self.folder.name)), 0
        self.process.start()
        theirs.close()
        self.connection.recv()

    def close(self):
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.folder.cleanup()
            self.process = None

    def failure_of(self, function, *arguments):
        """What went wrong in the call, or None."""
        if self.process is None or self.count == SEEDS_A_PROCESS:
            self.close()
            self.start()
        self.count += 1
        self.connection.send((function, *arguments))
        try:
            if self.connection.poll(self.patience):
                return self.connection.recv()
            failure = f"It had not ended after {self.patience} seconds."
        except (EOFError, ConnectionResetError):
            self.process.join()
            failure = f"Its process ended with the status {self.process.exitcode}."
        self.close()
        return failure


def fuzz(seeds, kinds, specs, patience):
    """Prints each failure as it comes, and then the counts. Gives the seeds that failed."""
    failed, clean = [], 0
    counts, seconds = collections.Counter(), collections.Counter()
    with contextlib.closing(Worker(patience)) as worker:
        for done, seed in enumerate(seeds, 1):
            (kind, spec), start = drawn(seed, kinds, specs), time.monotonic()
            failure = worker.failure_of(FUZZERS[kind][0], seed, spec)
            counts[kind] += 1
            seconds[kind] += time.monotonic() - start
            clean = 0 if failure else clean + 1
            if failure:
                failed.append(seed)
                print(f"FAILED --from {seed} --count 1 --kind {kind} --target '{spec}'")
                print(failure[:4000], flush=True)
            if done % 100 == 0:
                print(f"{done} programs, up to seed {seed}; the last {clean} were clean", flush=True)
    for kind, count in counts.most_common():
        print(f"{kind}: {count} programs in {seconds[kind]:.0f} s")
    print(f"Failing seeds: {', '.join(map(str, failed)) or 'none'}. The last {clean} programs were clean.")
    return failed
