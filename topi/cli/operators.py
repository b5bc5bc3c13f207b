"""The commands ``explain`` and ``tune``, which take a call of an operator."""

import argparse
import contextlib
import time

from rich.console import Console
from rich.progress import Progress

from genericfunc import Target
from topi import tuning
from topi.cli import arguments
from topi.core.operator import Operator
from topi.graph import Graph


def explain(options: argparse.Namespace, console: Console) -> int:
    operator = arguments.operator_named(options.operator)
    args, kwargs = arguments.call_of(options.arguments, needs_data=False)
    target = contextlib.nullcontext() if options.target is None else Target(options.target)
    with target, arguments.users_code(operator.name):
        told = operator.explain(*args, **kwargs)
    console.out(told)
    if options.launches and (launches := told.launches):
        console.out("\n".join(["", *map(str, launches)]))
    if options.loops and told.loops is not None:
        console.out(f"\n{told.loops}")
    if options.source and told.source:
        console.out(f"\n{told.source}")
    return 0


def _tunable(word: str) -> Operator | Graph:
    if not word.lower().endswith(".onnx"):
        return arguments.operator_named(word)
    from topi.onnx import load  # It needs the optional onnx.

    return load(word)


def tune(options: argparse.Namespace, console: Console) -> int:
    operator = _tunable(options.operator)
    args, kwargs = arguments.call_of(options.arguments)
    start, trials = time.monotonic(), []
    # With no thread to redraw it, which would disturb the timings and could hold a lock across a fork.
    bar = Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    task = bar.add_task("tuning", total=options.seconds)

    def advance(trial: tuning.Trial) -> None:
        trials.append(trial)
        bar.update(task, completed=time.monotonic() - start, description=f"{len(trials)} tried", refresh=True)

    try:
        with bar, arguments.users_code(operator.name):
            report = tuning.tune(
                operator, *args, target=options.target, seconds=options.seconds, progress=advance, **kwargs
            )
    except KeyboardInterrupt:
        console.out(f"Interrupted after {len(trials)} candidates. What was recorded is kept.")
        return 130
    console.out(report)
    return 1 if report.best is None else 0
