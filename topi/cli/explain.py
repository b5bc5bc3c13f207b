"""Say what a call of an operator would run, where and why."""

import argparse
import contextlib

from rich.console import Console

from genericfunc import Target
from topi.cli import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.configure(parser)
    parser.add_argument("--target", help="such as cuda or 'cuda -arch=sm_90'; it need not be on this machine")
    parser.add_argument("--source", action="store_true", help="print the generated code too")
    parser.add_argument("--loops", action="store_true", help="print the loops too")


def run(options: argparse.Namespace, console: Console) -> int:
    operator = arguments.operator_named(options.operator)
    args, kwargs = arguments.call_of(options.arguments, needs_data=False)
    target = contextlib.nullcontext() if options.target is None else Target(options.target)
    with target, arguments.users_code(operator.name):
        told = operator.explain(*args, **kwargs)
    console.out(told)
    if options.loops and told.loops is not None:
        console.out(f"\n{told.loops}")
    if options.source and told.source:
        console.out(f"\n{told.source}")
    return 0
