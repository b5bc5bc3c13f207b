"""From an ONNX file to a graph."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from genericfunc import ArgumentError
from targets.backend import or_current
from topi.core.collector import collecting_rarely
from topi.graph.ir.graph import Graph
from topi.onnx.errors import MissingKernelError, ModelError
from topi.onnx.files import File, Weights, read_model
from topi.onnx.importer import Model, missing
from topi.onnx.limits import DEEPEST_NESTING
from topi.onnx.parser import Body, Parser, check_closed, domain_of, opsets_of
from topi.onnx.registry import opset_problem
from topi.onnx.signature import signature_of
from topi.onnx.tensors import Tensors, dtype_of
from topi.onnx.tracing import with_variants


@collecting_rarely()
def load(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    sizes: Mapping[str, int] | None = None,
    mmap: bool = False,
) -> Graph:
    """The graph of a model, with its own names. Its symbolic sizes stay so, but for those that `sizes` fixes.

    The graph owns its weights. With `mmap` they are mapped from the model's files instead, which nothing may then
    change while the graph or its modules live. Converters are chosen for the current target.
    """
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path is None and not isinstance(model, bytes | onnx.ModelProto):
        raise ArgumentError(f"A model is a path, a ModelProto or its bytes, not {type(model).__name__}.")
    if path is None and mmap:
        raise ArgumentError("Only files can be mapped, so mmap=True needs the model's path.")
    try:
        proto, weights = _read(model if path is None else path, is_mapped=mmap)
        parsed = _parsed(proto, weights, path, Tensors(path, is_mapped=mmap))
        signature = signature_of(proto.graph.input, sizes or {})
        del proto, weights
        return with_variants(parsed, signature, or_current(None))
    except ModelError as error:
        raise ModelError(f"{path or 'The model'} cannot be loaded. {error}") from None


def _read(model: Path | bytes | onnx.ModelProto, *, is_mapped: bool) -> tuple[onnx.ModelProto, Weights]:
    if isinstance(model, onnx.ModelProto):
        return model, {}
    try:
        if isinstance(model, bytes):
            start = model[:1]
            return onnx.ModelProto.FromString(model), {}
        with (file := File(model, is_mapped=is_mapped)).opened("It"):
            start = bytes(file.read(0, min(file.size, 1)))
            return read_model(file)
    except (DecodeError, RecursionError) as error:
        # A model starts with the number of its format, which is field 1.
        cause = "It is cut short, damaged or nested too deep" if start == b"\x08" else "It is not ONNX"
        raise ModelError(f"{cause} ({error}).") from None


def _parsed(proto: onnx.ModelProto, weights: Weights, path: Path | None, tensors: Tensors) -> Model:
    if not proto.HasField("graph") or not proto.graph.output:
        raise ModelError("It is not ONNX, or is cut short: it has no graph with outputs.")
    if not (opsets := opsets_of(proto.opset_import)):
        raise ModelError("It imports no opset, so it may be cut short.")
    parser = Parser(tensors)
    body = parser.graph(proto.graph, weights)
    check_closed(body)
    functions = {}
    for local in proto.functions:
        functions[domain_of(local.domain), local.name, local.overload] = function = parser.function(local)
        check_closed(function.body)
    # The same file gives the same name in every locale.
    name = proto.graph.name if path is None else os.fsencode(path.stem).decode(errors="replace")
    model = Model(name or "model", body, opsets, functions, tensors.nbytes)
    problems = [*parser.unsupported, *_unsupported_types([*proto.graph.input, *proto.graph.output])]
    if operators := _unsupported_operators(model):
        problems.insert(0, f"These operators are not supported: {', '.join(operators)}.")
    if problems:
        raise MissingKernelError(
            f"{path or 'The model'} cannot be loaded. {' '.join(dict.fromkeys(problems))}"
        )
    return model


def _unsupported_types(values: Sequence[onnx.ValueInfoProto]) -> Iterator[str]:
    for value in values:
        declared = value.type
        while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type"):
            declared = getattr(declared, kind).elem_type
        if kind not in (None, "tensor_type"):
            yield f"{value.name!r} is of the type {kind.removesuffix('_type')}, which is not supported."
        elif declared.tensor_type.elem_type:
            try:
                dtype_of(declared.tensor_type.elem_type)
            except MissingKernelError as error:
                yield str(error)


def _unsupported_operators(model: Model) -> list[str]:
    """This also refuses functions that would expand past the limits, before any is expanded."""
    sizes: dict[Body, int] = {}
    found, asked = [], set[tuple[str, str, str, int | None]]()

    def size_of(body: Body, opsets: Mapping[str, int], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise ModelError(
                f"Its functions and subgraphs are nested more than {DEEPEST_NESTING} deep, or call themselves."
            )
        if body in sizes:
            return sizes[body]
        size = len(body.calls)
        for call in body.calls:
            function = model.functions.get((call.domain, call.op_type, call.overload))
            opset = opsets.get(call.domain, model.opsets.get(call.domain))
            if opset is None and function is None:
                raise ModelError(
                    f"The node {call.name!r} is of the domain {call.domain!r}, whose opset it does not import."
                )
            if (kind := (call.domain, call.op_type, call.overload, opset)) not in asked:
                asked.add(kind)
                if opset is not None and (problem := opset_problem(call.domain, opset)):
                    raise ModelError(problem)
                if missing(call, opset or 1, model):
                    found.append(f"{call.op_type} ({call.domain or 'ai.onnx'} {opset})")
            size += sum(size_of(subgraph, opsets, depth + 1) for subgraph in call.bodies)
            size += size_of(function.body, function.opsets, depth + 1) if function else 0
        if size > model.most_nodes:
            raise ModelError(f"With its functions expanded, it has more than {model.most_nodes:,} nodes.")
        return sizes.setdefault(body, size)

    size_of(model.body, model.opsets, 0)
    return list(dict.fromkeys(found))
