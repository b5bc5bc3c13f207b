"""Runs and times a plan that may be wrong, crash or hang."""

import contextlib
import mmap
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

from genericfunc import Error
from targets.errors import OutOfMemoryError
from targets.runtime import transfers
from targets.runtime.device import Device, View
from targets.runtime.executable import Plan

Array = npt.NDArray[np.generic]

_TIMING_SECONDS = 0.05
_LEAST_ROUNDS = 3
# Brief kernels are queued several at a time, so that waiting for a device counts little.
_ROUND_SECONDS = 1e-3
_MESSAGE_BYTES = 2000


class TrialError(Error, RuntimeError):
    """A candidate failed. The message says how."""


def problem_of(error: BaseException) -> str:
    return str(error) if isinstance(error, TrialError) else f"it raised {type(error).__name__}: {error}"


def run(
    plan: Plan, device: Device, inputs: Sequence[View], outputs: Sequence[View], *, patience: float
) -> tuple[float, list[Array]]:
    """The seconds that it takes, and its results.

    On the host it runs in a forked child, which is killed after `patience` seconds. Other devices do not
    survive a fork, so there nothing contains a crash or a hang.
    """
    views = [*inputs, *outputs]
    if not (device.is_host and hasattr(os, "fork")):
        with device.ordered(views):
            plan.run(device, views)
            results = [transfers.to_numpy(output).copy() for output in outputs]
            return _timed(plan, device, views), results
    seconds, results = (
        shared((), np.dtype(float)),
        [shared(output.shape, output.dtype) for output in outputs],
    )

    def work() -> None:
        plan.run(device, views)
        for result, output in zip(results, outputs, strict=True):
            result[...] = transfers.to_numpy(output)
        seconds[...] = _timed(plan, device, views)

    in_a_child(work, patience)
    if not seconds:
        raise TrialError("it ended its process")
    return float(seconds), results


def _timed(plan: Plan, device: Device, views: Sequence[View]) -> float:
    """The least of several rounds, since noise only adds."""
    times: list[float] = []
    calls, end = 1, time.perf_counter() + _TIMING_SECONDS
    while len(times) < _LEAST_ROUNDS or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(calls):
            plan.run(device, views)
        device.synchronize()
        times.append(max(time.perf_counter() - start, 1e-9) / calls)
        calls = min(int(_ROUND_SECONDS / times[-1]) + 1, 100)
    return min(times)


def shared(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Zeros, in memory that a child writes for its parent."""
    nbytes = max(int(np.prod(shape)) * dtype.itemsize, 1)
    try:
        return np.ndarray(shape, dtype, mmap.mmap(-1, nbytes))
    except OSError as error:
        raise OutOfMemoryError(f"The host has no room for an array of {nbytes:,} bytes.") from error


def in_a_child(work: Callable[[], None], patience: float) -> None:
    """Raises `TrialError` if `work` raises, crashes or outlasts `patience`."""
    message = mmap.mmap(-1, _MESSAGE_BYTES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They tell of deadlocks in the child, and a hung one is killed.
        child = os.fork()
    if not child:
        try:
            if "faulthandler" in sys.modules:
                sys.modules["faulthandler"].disable()
            # It must not outlive a parent that is killed.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(min(patience, 1e6)) + 5)
            work()
        except BaseException as error:
            message.write(problem_of(error).encode()[:_MESSAGE_BYTES])
        finally:
            os._exit(0)
    end, ended, status = time.monotonic() + patience, 0, 0
    try:
        while not ended and time.monotonic() < end:
            time.sleep(0.005)
            try:
                ended, status = os.waitpid(child, os.WNOHANG)
            except ChildProcessError:  # The program ignores SIGCHLD.
                ended = child
    finally:
        if not ended:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if not ended:
        raise TrialError(f"it hung, and was stopped after {patience:.2g} s")
    if os.WIFSIGNALED(status):
        raise TrialError(f"it crashed ({signal.strsignal(os.WTERMSIG(status))})")
    if text := message[:].rstrip(b"\0").decode(errors="replace"):
        raise TrialError(text)
