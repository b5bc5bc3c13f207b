"""Find and record the fastest way to run a call of an operator."""

import argparse
import time

from rich.console import Console

from topi.cli import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.configure(parser)
    parser.add_argument("--target", help="such as cuda or 'cpu -libs=cblas'")
    parser.add_argument("--seconds", type=float, default=10.0, help="about how long to search (default: 10)")


def run(options: argparse.Namespace, console: Console) -> int:
    from rich.progress import Progress  # The other commands need neither.

    from topi.tuning import Trial, tune

    operator = arguments.operator_named(options.operator)
    args, kwargs = arguments.call_of(options.arguments)
    start, seconds, trials = time.monotonic(), options.seconds, []
    # With no thread to redraw it, which would disturb the timings and could hold a lock across a fork.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("tuning", total=seconds)

        def advance(trial: Trial) -> None:
            trials.append(trial)
            elapsed = time.monotonic() - start
            bar.update(task, completed=elapsed, description=f"{len(trials)} tried", refresh=True)

        try:
            with arguments.users_code(operator.name):
                report = tune(
                    operator, *args, target=options.target, seconds=seconds, progress=advance, **kwargs
                )
        except KeyboardInterrupt:
            console.out(f"Interrupted after {len(trials)} candidates. What was recorded is kept.")
            return 130
    console.out(report)
    return 1 if report.best is None else 0
