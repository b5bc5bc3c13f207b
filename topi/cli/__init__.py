"""The command ``topi``: its grammar, and the function that carries out each subcommand."""

import argparse
import io
import pkgutil
import sys
from collections.abc import Callable, Sequence

from rich.console import Console

from genericfunc import Error

_AddArgument = Callable[..., argparse.Action]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="topi", description="Operators that run on any target.")
    commands = parser.add_subparsers(dest="command", required=True)
    parser.set_defaults(subparsers=commands.choices)

    def command(module: str, name: str, about: str, epilog: str | None = None) -> _AddArgument:
        """Declares a subcommand, which is the function `name` of `module`. That is imported only if it runs."""
        subparser = commands.add_parser(name, help=about, description=about, epilog=epilog)
        subparser.set_defaults(function=f"topi.cli.{module}:{name}")
        return subparser.add_argument

    about = "Say whether each target works here, and else why not and what to do; list the plugins."
    command("machine", "doctor", about, "The exit status is 0 if the default target works, else 1.")

    add = command("operators", "explain", "Say what a call of an operator would run, where and why.")
    _add_call(add)
    add("--target", help="such as cuda or 'cuda -arch=sm_90'; it need not be on this machine")
    add("--source", action="store_true", help="print the generated code too")
    add("--loops", action="store_true", help="print the loops too")
    add(
        "--launches",
        action="store_true",
        help="compile it, and print each GPU launch's registers and occupancy",
    )

    about = (
        "Time one call of an operator on several targets or implementations, beside its error and its path."
    )
    epilog = "Arrays are filled at random. The exit status is 1 if a row could not run, else 0."
    add = command("bench", "bench", about, epilog)
    _add_call(add)
    add("--target", action="append", help="give it several times; by default all that work here")
    add("--implementations", action="store_true", help="each that applies, not only the chosen")
    add("--copies", action="store_true", help="count the copies to a device and back")
    add("--no-error", action="store_true", help="skip the definition, which is slow when large")
    add("--seconds", type=float, default=0.5, help="to spend on each row (default: 0.5)")

    add = command(
        "operators",
        "tune",
        "Find and record the fastest way to run a call of an operator or of a .onnx file.",
    )
    _add_call(add)
    add("--target", help="such as cuda or 'cpu -libs=cblas'")
    add("--seconds", type=float, default=10.0, help="about how long to search (default: 10)")

    about = "Compile a function of operators to a module, and save it or export it as C."
    add = command("modules", "compile", about)
    _add_model(
        add,
        "an input's type, such as 'float32[n,64]' with the symbolic size n, or a .npy file of that type; "
        "a Python literal, which is fixed; or name=value, with any of them",
    )
    add("-o", "--output", metavar="FILE", help="save the module, such as to model.topi")
    add("--export-c", metavar="FOLDER", help="write C, a header, an example and a Makefile")
    add("--name", help="of the C's files and functions; by default the model's own")
    add("--size", action="append", default=[], metavar="NAME=N", help="a symbolic size, for C and the report")
    add("--report", action="store_true", help="print the kernels, partitions and transfers")
    add("--dot", metavar="FILE", help="write the fused graph for Graphviz")

    add = command("modules", "run", "Run a saved module, or a function of operators, on arrays from files.")
    _add_model(add, "x.npy, name=x.npy, or an .npz file of named inputs; for a function, Python literals too")
    add("-o", "--output", metavar="FILE", help="an .npz file, or for one output a .npy file")
    add("--profile", action="store_true", help="print the time of each step")
    add("--trace", metavar="FILE", help="write those times as a Chrome trace")

    about = "Say where compiled kernels are kept and how large they are, or remove them."
    add = command("machine", "cache", about)
    add("action", nargs="?", choices=["clear"], help="remove every kernel")
    return parser


def _add_call(add: _AddArgument) -> None:
    add("operator", help="a built-in operator, such as matmul, or module:name")
    about = "'float32[128,64]', a .npy file or a Python literal; or name=value, with any of them"
    add("arguments", nargs="*", help=about)


def _add_model(add: _AddArgument, about_arguments: str) -> None:
    add("model", help="module:function, a .onnx file, or the file of a saved module")
    add("--target", help="such as cuda or 'cpu -mcpu=haswell'")
    add("--delegate", action="append", default=[], metavar="TARGET", help="offer it the nodes; repeatable")
    add("arguments", nargs="*", help=about_arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status, which is 2 for a mistake."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal's encoding lacks must not stop the work.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser = make_parser()
    # Only a subcommand's own parser can take options between its positional arguments.
    subparsers = parser.get_default("subparsers")
    command = words[0] if words and words[0] in subparsers else parser.parse_args(words[:1]).command
    options = subparsers[command].parse_intermixed_args(words[1:])
    run: Callable[[argparse.Namespace, Console], int] = pkgutil.resolve_name(options.function)
    try:
        return run(options, Console(markup=False, highlight=False, emoji=False))
    except Error as error:
        print(f"topi {command}: {error}", file=sys.stderr)
        return 2


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
