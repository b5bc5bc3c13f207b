"""The command ``bench``, which times a call of an operator."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
from rich.console import Console

import targets
import topi
from genericfunc import Target, trace
from genericfunc.explanation import Candidate, table_lines
from genericfunc.registry import Registration
from targets.runtime.arrays import device_for, view_of
from targets.runtime.transfers import to_numpy
from topi.cli import arguments, counted
from topi.core.operator import within
from topi.dispatch.explanation import OperatorCall
from topi.dispatch.variants import afresh
from topi.oracle.compare import distance
from topi.testing.cases import Case
from topi.testing.generate import ValueGenerator

_LEAST_CALLS, _MOST_CALLS = 3, 10_000
_Row = tuple[str, str, str, str, str]


def bench(options: argparse.Namespace, console: Console) -> int:
    case = _case(options)
    chosen = [Target(spec) for spec in options.target or targets.available()]
    rows = [row for target in chosen for row in _rows(case, target, options)]
    console.out("\n".join(table_lines([("target", "implementation", "time", "error", "path"), *rows])))
    copies = "Copies to a device and back count" if options.copies else "Inputs are on the device already"
    console.out(f"\ntime: the median of warm calls, each waiting for the device. {copies}.")
    if options.implementations:
        console.out(
            "      Every call goes through Python's dispatch, which a plain call on the CPU is spared."
        )
    if not options.no_error:
        console.out("error: the largest difference from the definition, over the definition's largest value.")
    return int(any(row[2] == "failed" for row in rows))


def _case(options: argparse.Namespace) -> Case:
    operator = arguments.operator_named(options.operator)
    with arguments.users_code(operator.name):
        case = Case.of(operator, *arguments.call_of(options.arguments))
        values, arrays = ValueGenerator(case), list(case.arrays)
        for place, given in enumerate(case.arguments.arrays):
            if given.flags.writeable:  # It came from no file.
                arrays[place] = values.ordinary(place, given.shape)
        case = case.but(arrays=arrays)
        if not options.no_error:
            case.oracle  # noqa: B018
    return case


def _rows(case: Case, target: Target, options: argparse.Namespace) -> Iterator[_Row]:
    chain = case.operator.candidates(target)[0]
    for place, candidate in enumerate(chain if options.implementations else chain[:1]):
        name = _name(candidate) if options.implementations else ""
        try:
            with target:
                condition = candidate.when if options.implementations else None
                if condition and not condition(*case.definition.args, **case.definition.kwargs):
                    continue
            # A call passes over the overrides that are already at work. Even the first row has one of those,
            # since that turns off the launch from C, and the rows should be timed alike.
            at_work = (Registration("", "", print, chain[0].location), *chain[:place])
            with target, topi.fallback("allow"), afresh(), within(at_work if options.implementations else ()):
                row = _measured(case, target, options)
        except Exception as error:  # One broken implementation must not hide the others.
            row = name, "failed", "", f"{type(error).__name__}: {' '.join(str(error).split())}"
        yield str(target), name or row[0], *row[1:]


def _name(candidate: Registration | Candidate) -> str:
    return "definition" if candidate.key is None else f"{candidate.name} [{candidate.key}]"


def _measured(case: Case, target: Target, options: argparse.Namespace) -> tuple[str, str, str, str]:
    device, arrays = device_for(target, []), [array.copy() for array in case.arrays]
    stays = not (device.is_host or options.copies)
    args, kwargs = case.call([topi.asarray(array, device) for array in arrays] if stays else arrays)
    if stays and not arrays:
        kwargs["device"] = device
    call = functools.partial(case.operator, *args, **kwargs)
    with trace() as calls:
        returned = call()
    told = next(
        traced for traced in calls if isinstance(traced, OperatorCall) and traced.name == case.operator.name
    )
    error = "" if options.no_error else f"{_error(returned, case):.1e}"
    wait = (lambda: None) if device.is_host else functools.partial(targets.synchronize, target)
    return _name(told.chosen), _duration(_median(call, wait, options.seconds)), error, _path(told)


def _median(call: Callable[[], object], wait: Callable[[], None], seconds: float) -> float:
    call()
    wait()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _LEAST_CALLS or (len(times) < _MOST_CALLS and time.perf_counter() < end):
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _error(returned: object, case: Case) -> float:
    worst = 0.0
    results = returned if isinstance(returned, tuple | list) else [returned]
    for view, expected in zip(filter(None, map(view_of, results)), case.oracle.expected, strict=True):
        sizes = np.abs(expected.astype(np.float64))
        largest = sizes[np.isfinite(sizes)].max(initial=0) or 1
        worst = max(worst, distance(to_numpy(view), expected).max(initial=0) / largest)
    return worst


def _path(call: OperatorCall) -> str:
    told = call.explanation
    kernels = len(told.loops.kernels) if told.loops else 0
    parts = [f"falls back: {told.fallback}"] if told.fallback else []
    parts += [counted(kernels, "kernel")] if kernels else []
    parts += [" > ".join(dict.fromkeys(step.name for step in told.schedule))] if kernels else []
    parts += [f"Python: {', '.join(told.externs)}"] if told.externs else []
    parts += [f"{len(told.copies)} copies"] if told.copies else []
    parts += [str(told.chosen.location)] if told.chosen.key is not None else []
    return "; ".join(parts) or "a view"


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.4g} {unit}"
