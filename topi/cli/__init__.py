"""The command ``topi``.

A subcommand is a module with a docstring, ``configure(parser)`` and ``run(options, console)``.
"""

import argparse
import io
import sys
from collections.abc import Mapping, Sequence

from rich.console import Console

from genericfunc import Error
from topi.cli import bench, cache, compile, doctor, explain, run, tune

_SUBCOMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (doctor, explain, bench, tune, compile, run, cache)
}


def make_parser() -> argparse.ArgumentParser:
    return _parsers()[0]


def _parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """Returns the command's parser, and that of each subcommand."""
    parser = argparse.ArgumentParser(prog="topi", description="Operators that run on any target.")
    choices = parser.add_subparsers(dest="command", required=True)
    for name, module in _SUBCOMMANDS.items():
        module.configure(choices.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser, choices.choices


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status, which is 2 for a mistake."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal's encoding lacks must not stop the work.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser, subparsers = _parsers()
    # Only a subcommand's own parser can take options between its positional arguments.
    command = parser.parse_args(words[:1]).command if not words or words[0] not in _SUBCOMMANDS else words[0]
    options = subparsers[command].parse_intermixed_args(words[1:])
    try:
        status: int = _SUBCOMMANDS[command].run(options, Console(markup=False, highlight=False, emoji=False))
    except Error as error:
        print(f"topi {command}: {error}", file=sys.stderr)
        return 2
    return status
