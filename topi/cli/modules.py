"""The commands ``compile`` and ``run``, which make a module of the first word of the command line."""

import argparse
import inspect
import os
import sys
import zipfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

import topi
from genericfunc import Error, InvalidValueError
from schedules.ir.expr import Var
from topi.cli import arguments, counted
from topi.cli.outputs import OutputPaths
from topi.core.arguments import Arguments
from topi.core.files import replacing
from topi.graph import Graph, Module
from topi.graph.ir.nodes import type_text

_SHOWN = 6


def compile(options: argparse.Namespace, console: Console) -> int:
    outputs = OutputPaths({"-o": options.output, "--dot": options.dot}, options.export_c)
    symbols: dict[str, Var] = {}
    sizes = _sizes(options.size)
    with outputs.sparing("the input"):
        args, kwargs = arguments.call_of(options.arguments, symbols, needs_data=False)
    if options.export_c is not None and (missing := [name for name in symbols if name not in sizes]):
        raise InvalidValueError(f"C is exported for fixed sizes. Add --size {missing[0]}=N.")
    if options.name is not None and options.export_c is None:
        raise InvalidValueError("--name is for the exported C. Add --export-c FOLDER.")
    model = _model_named(options.model, args, kwargs, outputs)
    if isinstance(model, Module) and options.arguments:
        raise InvalidValueError(f"{options.model} is compiled already, so it takes no arguments here.")
    module = _compiled(model, options, console)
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
        console.out(f"{counted(len(report.kernels), 'kernel')}, {decimal(report.weight_bytes)} of weights")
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


def run(options: argparse.Namespace, console: Console) -> int:
    path = options.output
    if path is not None and not path.endswith((".npy", ".npz")):
        raise InvalidValueError(f"-o takes a .npy or an .npz file, not {path!r}.")
    written = OutputPaths({"-o": path, "--trace": options.trace})
    with written.sparing("the input"):
        args, kwargs = arguments.call_of(options.arguments)
    model = _model_named(options.model, args, kwargs, written)
    _check_fits(model.output_names, path)
    module = _compiled(model, options, console)
    if isinstance(model, Graph) and not all(isinstance(arg, np.ndarray) for arg in (*args, *kwargs.values())):
        # A captured function's other arguments are fixed in its graph, and its lists of arrays are flattened.
        args, kwargs = Arguments(args, kwargs).arrays, {}
    returned = module(*args, **kwargs)
    outputs = _arrays_by_name(module.output_names, returned)
    for name, array in outputs.items():
        values = [*map(str, array.flat[:_SHOWN]), *["..."] * (array.size > _SHOWN)]
        console.out(f"{name}: {type_text(array.dtype, array.shape)} = [{', '.join(values)}]")
    if path is not None:
        _check_fits(outputs, path)
        _save(outputs, path)
    if options.profile or options.trace is not None:
        profile = module.profile(*args, **kwargs)
        if options.profile:
            console.out(f"\n{profile}")
        if options.trace is not None:
            profile.save_trace(options.trace)
    return 0


def _arrays_by_name(names: Sequence[str], returned: Any) -> dict[str, npt.NDArray[np.generic]]:
    """The items of a list are ``name.0``, ``name.1`` and so on. An optional result that is absent is left out."""
    arrays: dict[str, npt.NDArray[np.generic]] = {}
    for name, result in zip(names, returned if type(returned) is tuple else [returned], strict=False):
        if isinstance(result, list):
            arrays |= {f"{name}.{at}": array for at, array in enumerate(result)}
        elif result is not None:
            arrays[name] = result
    return arrays


def _check_fits(names: Collection[str], path: str | None) -> None:
    if path is not None and path.endswith(".npy") and len(names) != 1:
        listed = ", ".join(names) or "none"
        raise InvalidValueError(f"A .npy file holds one array, and the outputs are {listed}. Use .npz.")


def _save(outputs: Mapping[str, npt.NDArray[np.generic]], path: str) -> None:
    with replacing(path) as stream:
        if path.endswith(".npy"):
            (array,) = outputs.values()
            np.lib.format.write_array(stream, array, allow_pickle=False)
            return
        # np.savez would take an output named `file` for its own parameter.
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _model_named(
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
        model = arguments.attribute_named(word)
        with arguments.users_code(word):
            found = model if isinstance(model, Graph | Module) else topi.capture(model, *args, **kwargs)
        files = (inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values()))
        outputs.spare((file for file in files if isinstance(file, str)), "the Python source")
    return found


def _compiled(model: Graph | Module, options: argparse.Namespace, console: Console) -> Module:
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
