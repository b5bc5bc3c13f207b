"""From an ONNX file to a graph."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import onnx
from google.protobuf.message import DecodeError

from genericfunc import ArgumentError, Target, scope
from schedules import ExpressionTypeError
from schedules.ir.speculation import Speculation, on_behalf_of, speculate
from schedules.ir.symbols import sizes_as_numbers
from targets.backend import or_current
from topi.core.code import writes_message
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Value, tracing_once, variables_of
from topi.graph.ir.signature import InputSignature
from topi.graph.ir.trace import Recorder
from topi.graph.ir.variants import GraphSource
from topi.onnx.errors import InferenceError, MissingKernelError, ModelError
from topi.onnx.files import File, Weights, read_model
from topi.onnx.importer import GraphConverter, Model, missing
from topi.onnx.limits import DEEPEST_NESTING
from topi.onnx.parser import Body, Parser, check_closed, domain_of, opsets_of
from topi.onnx.partial_eval import NeedsDataError
from topi.onnx.registry import opset_problem
from topi.onnx.signature import InputAxis, Signature, shared_axes, signature_of, tied, values_of
from topi.onnx.staging import DynamicGraph
from topi.onnx.tensors import Tensors, dtype_of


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
        return _with_variants(parsed, signature, or_current(None))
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
        kind = value.type.WhichOneof("value")
        if kind not in (None, "tensor_type"):
            yield f"{value.name!r} is of the type {kind.removesuffix('_type')}, and only tensors are supported."
        elif value.type.tensor_type.elem_type:
            try:
                dtype_of(value.type.tensor_type.elem_type)
            except MissingKernelError as error:
                yield str(error)


def _unsupported_operators(model: Model) -> list[str]:
    """This also refuses functions that would expand past the limits, before any is expanded."""
    sizes: dict[Body, int] = {}
    found = []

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


def _with_variants(model: Model, signature: Signature, target: Target) -> Graph:
    """`signature` has the initializers that are listed as inputs too.

    A graph takes each initializer as a constant, and the axes that share a name as one size, which is what makes it
    fast. A call that passes an initializer, gives those axes different sizes or breaks a guard converts it again.
    """
    required = {name: signature[name] for name in model.body.inputs}
    optional, overrides = frozenset(signature.keys() - required.keys()), scope.current_overrides()
    untied = list(values_of(required, {}).values())

    def with_inputs(names: frozenset[str]) -> Graph:
        body = attrs.evolve(
            model.body,
            inputs=(*model.body.inputs, *sorted(names)),
            constants={name: data for name, data in model.body.constants.items() if name not in names},
        )
        with scope.under(overrides):
            return _with_variants(attrs.evolve(model, body=body), signature, target)

    def retrace(inputs: Sequence[Value]) -> Graph:
        pairs = zip(untied, inputs, strict=True)
        with scope.under(overrides), target:
            return _graph(model, [Value(own.name, given.shape, own.dtype) for own, given in pairs])

    def general(ties: Mapping[InputAxis, str]) -> Graph:
        inputs = list(values_of(required, ties).values())

        def attempt(speculation: Speculation) -> Graph:
            return attrs.evolve(_graph(model, inputs), guards=speculation.guards)

        with target:
            return speculate(attempt, variables_of(size for value in inputs for size in value.shape))

    graph = general(by_name := tied(required))
    if isinstance(graph, DynamicGraph):
        graph = DynamicGraph.of(model, untied, graph.deferral)
    elif (ties := tied(required, graph.guards)) != by_name:
        graph = general(ties)
    is_partial = not graph.deferral and bool(graph.guards or shared_axes(required))
    accepted = InputSignature(model.name, {value.name: value for value in untied}, {})
    # The source holds the weights as they came, so it is kept only if a call could need it.
    source = GraphSource(accepted, retrace if is_partial else None, optional, with_inputs)
    return graph.with_source(source if is_partial or optional else None)


@tracing_once()
def _graph(model: Model, typed: Sequence[Value]) -> Graph:
    """`typed` are the inputs whose types the model gives."""
    for name in sorted(set(model.body.inputs) - {value.name for value in typed}):
        return DynamicGraph.of(model, typed, f"the model does not give the rank of its input {name!r}")
    inputs = list(typed)
    with Recorder(inputs).active() as recorder, GraphConverter(model, recorder, inputs).active() as importer:
        known = importer.constants(model.body) | {value.name: value for value in inputs}
        for call in model.body.calls:
            try:
                with on_behalf_of(call.name), sizes_as_numbers(writes_message):
                    importer.convert(call, known)
            except (NeedsDataError, InferenceError, ExpressionTypeError) as error:
                if (reason := _reason_to_stage(error)) is None:
                    raise
                return DynamicGraph.of(model, typed, f"the node {call.name!r} {reason}")
        outputs = model.body.outputs
        names = [name if name not in outputs[:at] else f"{name}.{at}" for at, name in enumerate(outputs)]
        values = {name: known[output] for name, output in zip(names, outputs, strict=True)}
        return Graph.recorded(recorder, model.name, values, is_single=len(names) == 1)


def _reason_to_stage(error: BaseException | None) -> str | None:
    if isinstance(error, NeedsDataError):
        return "depends on data for a shape or a branch"
    if isinstance(error, ExpressionTypeError):
        return "needs the value of a symbolic size"
    return None if error is None else _reason_to_stage(error.__cause__)
