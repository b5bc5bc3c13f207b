"""Say whether each target works here, and else why not and what to do."""

import argparse

from rich.console import Console
from rich.text import Text

import targets
from genericfunc import Target
from targets.machine import why_unavailable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if the default target works, else 1."


def run(options: argparse.Namespace, console: Console) -> int:
    default, problems = Target.current() or Target("cpu"), targets.diagnose()
    if str(default) not in problems:
        problems[str(default)] = why_unavailable(default)
    width = max(map(len, problems))
    for name, problem in problems.items():
        state = Text("works      ", "green") if problem is None else Text("unavailable", "red")
        detail = _hardware(name) if problem is None else str(problem)
        console.print(Text.assemble(f"{name:{width}}  ", state, f"  {detail}".rstrip()), soft_wrap=True)
    works = problems[str(default)] is None
    console.out(f"\nThe default target, {default}, {'works' if works else 'does not work'}.")
    return 0 if works else 1


def _hardware(name: str) -> str:
    facts = targets.facts(name)
    if not facts.model:
        return ""
    vectors = f", {8 * facts.vector_bytes}-bit vectors" if facts.vector_bytes else ""
    return f"{facts.model}, {facts.cores} {'core' if facts.cores == 1 else 'cores'}{vectors}"
