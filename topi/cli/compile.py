"""Compile a function of operators to a module, and save it or export it as C."""

import argparse
from collections.abc import Sequence

from rich.console import Console
from rich.filesize import decimal

from genericfunc import Error, InvalidValueError
from schedules.ir.expr import Var
from topi.cli import arguments, models
from topi.cli.outputs import OutputPaths
from topi.core.files import replacing
from topi.graph import Module


def configure(parser: argparse.ArgumentParser) -> None:
    models.configure(parser)
    parser.add_argument(
        "arguments",
        nargs="*",
        help="an input's type, such as 'float32[n,64]' with the symbolic size n, or a .npy file of that type; "
        "a Python literal, which is fixed; or name=value, with any of them",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="save the module, such as to model.topi")
    parser.add_argument("--export-c", metavar="FOLDER", help="write C, a header, an example and a Makefile")
    parser.add_argument("--name", help="of the C's files and functions; by default the model's own")
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        metavar="NAME=N",
        help="a symbolic size, for the C and the report",
    )
    parser.add_argument("--report", action="store_true", help="print the kernels, partitions and transfers")
    parser.add_argument("--dot", metavar="FILE", help="write the fused graph for Graphviz")


def run(options: argparse.Namespace, console: Console) -> int:
    outputs = OutputPaths({"-o": options.output, "--dot": options.dot}, options.export_c)
    outputs.spare(arguments.files_in(options.arguments), "the input")
    symbols: dict[str, Var] = {}
    sizes = _sizes(options.size)
    args, kwargs = arguments.call_of(options.arguments, symbols, needs_data=False)
    if options.export_c is not None and (missing := [name for name in symbols if name not in sizes]):
        raise InvalidValueError(f"C is exported for fixed sizes. Add --size {missing[0]}=N.")
    if options.name is not None and options.export_c is None:
        raise InvalidValueError("--name is for the exported C. Add --export-c FOLDER.")
    model = models.model_named(options.model, args, kwargs, outputs)
    if isinstance(model, Module) and options.arguments:
        raise InvalidValueError(f"{options.model} is compiled already, so it takes no arguments here.")
    module = models.compiled(model, options, console)
    try:
        report = module.report(sizes)
    except Error:
        if sizes or options.report or options.dot is not None:
            raise
        report = None  # What stands in for a size that is not given may not suit this graph.
    console.out(repr(module))
    if options.report:
        console.out(report)
    elif report is not None:
        count = len(report.kernels)
        console.out(
            f"{count} {'kernel' if count == 1 else 'kernels'}, {decimal(report.weight_bytes)} of weights"
        )
    if options.export_c is not None:
        module.export_c(options.export_c, sizes, name=options.name)
    if options.output is not None:
        module.save(options.output)
    if options.dot is not None and report is not None:
        with replacing(options.dot) as stream:
            stream.write(report.dot().encode(errors="backslashreplace"))
    written = [path for path in (options.output, options.export_c, options.dot) if path is not None]
    console.out(f"Wrote {', '.join(written)}" if written else "Nothing was written. To save it, add -o FILE.")
    return 0


def _sizes(given: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for word in given:
        name, _, number = word.rpartition("=")
        if not (name and arguments.is_size(number)):
            raise InvalidValueError(f"--size takes a name and a whole number, such as n=8, not {word!r}.")
        if name in sizes:
            raise InvalidValueError(f"--size {name}= is given twice.")
        sizes[name] = int(number)
    return sizes
