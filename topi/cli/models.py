"""What ``compile`` and ``run`` share: from the first word of the command line to a module."""

import argparse
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console

import topi
from genericfunc import InvalidValueError
from topi.cli import arguments
from topi.cli.outputs import OutputPaths
from topi.graph import Graph, Module


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="module:function, a .onnx file, or the file of a saved module")
    parser.add_argument("--target", help="such as cuda or 'cpu -mcpu=haswell'")
    parser.add_argument(
        "--delegate",
        action="append",
        default=[],
        metavar="TARGET",
        help="offer it the nodes; may be repeated",
    )


def model_named(
    word: str, args: Sequence[object], kwargs: Mapping[str, object], outputs: OutputPaths
) -> Graph | Module:
    """A file's module or graph, or the graph of a function on these arguments. No output may be a part of it."""
    outputs.spare([word], "the model")
    if word.lower().endswith(".onnx"):
        from topi.onnx import load  # It needs the optional onnx.

        with outputs.sparing("the model's external data"):
            return load(word)
    if os.path.exists(word) or ":" not in word:
        return topi.load(word)
    with outputs.sparing("the model's data"):
        found = arguments.attribute_named(word)
        if not isinstance(found, Graph | Module):
            with arguments.users_code(word):
                found = topi.capture(found, *args, **kwargs)
        outputs.spare(_imported_files(), "the Python source")
    model: Graph | Module = found
    return model


def _imported_files() -> Iterator[str]:
    for module in list(sys.modules.values()):
        if isinstance(file := inspect.getattr_static(module, "__file__", None), str):
            yield file


def compiled(model: Graph | Module, options: argparse.Namespace, console: Console) -> Module:
    from rich.progress import Progress  # The other commands have no use for it.

    if isinstance(model, Module):
        if options.target is not None or options.delegate:
            raise InvalidValueError(
                f"{options.model} is compiled already, so --target and --delegate cannot apply to it."
            )
        return model
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=None)
        return topi.compile(
            model,
            options.target,
            delegates=options.delegate,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
