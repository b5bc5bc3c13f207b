"""Run a saved module, or a function of operators, on arrays from files."""

import argparse
import zipfile
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
from rich.console import Console

from genericfunc import InvalidValueError
from topi.cli import arguments, models
from topi.cli.outputs import OutputPaths
from topi.core.arguments import Arguments
from topi.core.files import replacing
from topi.graph import Graph
from topi.graph.ir.nodes import type_text

_SHOWN = 6


def configure(parser: argparse.ArgumentParser) -> None:
    models.configure(parser)
    parser.add_argument(
        "arguments",
        nargs="*",
        help="x.npy, name=x.npy, or an .npz file of named inputs; for a function, Python literals too",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz file, or for one output a .npy file")
    parser.add_argument("--profile", action="store_true", help="print the time of each step")
    parser.add_argument("--trace", metavar="FILE", help="write those times as a Chrome trace")


def run(options: argparse.Namespace, console: Console) -> int:
    path = options.output
    if path is not None and not path.endswith((".npy", ".npz")):
        raise InvalidValueError(f"-o takes a .npy or an .npz file, not {path!r}.")
    written = OutputPaths({"-o": path, "--trace": options.trace})
    written.spare(arguments.files_in(options.arguments), "the input")
    args, kwargs = arguments.call_of(options.arguments)
    model = models.model_named(options.model, args, kwargs, written)
    if path is not None and path.endswith(".npy") and len(names := model.output_names) != 1:
        raise InvalidValueError(
            f"A .npy file holds one array, and the outputs are {', '.join(names)}. Use .npz."
        )
    module = models.compiled(model, options, console)
    if isinstance(model, Graph) and not all(isinstance(arg, np.ndarray) for arg in (*args, *kwargs.values())):
        # A captured function's other arguments are fixed in its graph, and its lists of arrays are flattened.
        args, kwargs = Arguments(args, kwargs).arrays, {}
    returned = module(*args, **kwargs)
    outputs = dict(zip(module.output_names, returned if type(returned) is tuple else [returned], strict=True))
    for name, array in outputs.items():
        values = [*map(str, array.flat[:_SHOWN]), *["..."] * (array.size > _SHOWN)]
        console.out(f"{name}: {type_text(array.dtype, array.shape)} = [{', '.join(values)}]")
    if path is not None:
        _save(outputs, path)
    if options.profile or options.trace is not None:
        profile = module.profile(*args, **kwargs)
        if options.profile:
            console.out(f"\n{profile}")
        if options.trace is not None:
            profile.save_trace(options.trace)
    return 0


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
