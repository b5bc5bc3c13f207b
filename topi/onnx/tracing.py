"""Converts a model to a graph: once for all sizes, and again for each call that this cannot serve."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from genericfunc import Error, Target, scope
from schedules import ExpressionTypeError
from schedules.ir import symbols
from schedules.ir.speculation import Speculation, on_behalf_of, speculate, speculating
from topi.core.code import writes_message
from topi.core.pytree import leaves_like
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Value, tracing_once, variables_of
from topi.graph.ir.results import Group
from topi.graph.ir.signature import InputSignature
from topi.graph.ir.trace import Recorder
from topi.graph.ir.variants import GraphSource, Hints
from topi.onnx import containers
from topi.onnx.errors import InferenceError, ModelError
from topi.onnx.importer import GraphConverter, Model
from topi.onnx.partial_eval import NeedsDataError, PartialEvaluator
from topi.onnx.signature import InputAxis, Signature, shared_axes, tied, values_of


def with_variants(model: Model, signature: Signature, target: Target) -> Graph:
    """`signature` has the initializers that are listed as inputs too.

    A graph takes each initializer as a constant, and the axes that share a name as one size, which is what makes it
    fast. A call that passes an initializer, gives those axes different sizes or breaks a guard converts it again.
    """
    required = {name: signature[name] for name in model.body.inputs}
    optional, overrides = frozenset(signature.keys() - required.keys()), scope.current_overrides()
    untied = values_of(required, {})

    def with_inputs(names: frozenset[str]) -> Graph:
        body = attrs.evolve(
            model.body,
            inputs=(*model.body.inputs, *sorted(names)),
            constants={name: data for name, data in model.body.constants.items() if name not in names},
        )
        with scope.under(overrides):
            return with_variants(attrs.evolve(model, body=body), signature, target)

    def retrace(inputs: Sequence[Any], hints: Hints) -> Graph:
        with scope.under(overrides), target, speculating((), {}, is_open=True) as speculation:
            return _graph(model, inputs, speculation, hints)

    def general(ties: Mapping[InputAxis, str]) -> Graph:
        inputs = list(values_of(required, ties).values())
        sizes = variables_of(size for value in inputs for size in value.shape)
        with target:
            return speculate(
                lambda speculation: _graph(model, inputs, speculation, None), sizes, is_open=True
            )

    accepted = InputSignature(model.name, untied, {})
    accepted.names = model.body.inputs
    untyped = next((name for name in required if name not in untied), None)
    graph = (
        _deferred(model, f"the model does not say that its input {untyped!r} is an array of some rank")
        if untyped
        else general(by_name := tied(required))
    )
    if graph.deferral:
        graph = attrs.evolve(graph, inputs=tuple(untied.values()))
    elif (ties := tied(required, graph.guards)) != by_name:
        graph = general(ties)
    is_partial = bool(graph.deferral or graph.guards or graph.has_control or shared_axes(required))
    # The source holds the weights as they came, so it is kept only if a call could need it.
    source = GraphSource(
        accepted, retrace if is_partial else None, optional, with_inputs, bool(graph.deferral)
    )
    return graph.with_source(source if is_partial or optional else None)


def _names_of_results(model: Model) -> list[str]:
    outputs = model.body.outputs
    return [name if name not in outputs[:at] else f"{name}.{at}" for at, name in enumerate(outputs)]


def _deferred(model: Model, reason: str) -> Graph:
    names = _names_of_results(model)
    return Graph(model.name, (), (), (), tuple(names), len(names) == 1, deferral=reason)


@tracing_once()
def _graph(model: Model, given: Sequence[Any], speculation: Speculation, hints: Hints | None) -> Graph:
    """`hints` is None if there is no call yet."""
    inputs: list[Value] = leaves_like(given, given)
    outputs, groups, unfinished = dict[str, Value](), tuple[Group, ...](), ""
    with Recorder(inputs).active() as recorder:
        evaluator = PartialEvaluator(recorder, inputs, model.weight_bytes, hints or {})
        with GraphConverter(model, recorder, evaluator).active() as importer:
            known = importer.constants(model.body) | dict(
                zip(model.body.inputs, map(containers.held, given), strict=True)
            )
            for call in model.body.calls:
                try:
                    with on_behalf_of(call.name), symbols.sizes_as_numbers(writes_message):
                        importer.convert(call, known)
                except (NeedsDataError, Error) as error:
                    if (reason := _reason_to_wait(error, evaluator, hints)) is None:
                        raise
                    unfinished = f"the node {call.name!r} {reason}"
                    break
            else:
                outputs, groups = containers.flattened(
                    _names_of_results(model), [known[name] for name in model.body.outputs]
                )
        if unfinished and hints is None:
            return _deferred(model, unfinished)
        graph = Graph.recorded(recorder, model.name, outputs, is_single=len(model.body.outputs) == 1)
    # What a variant's trace has assumed of the hints, each call has to test on what it measures itself.
    guards = {
        guard: model.name for guard in symbols.guards() if not graph.produced.isdisjoint(guard.variables)
    }
    return attrs.evolve(graph, guards=speculation.guards | guards, groups=groups, unfinished=unfinished)


def _reason_to_wait(error: BaseException, evaluator: PartialEvaluator, hints: Hints | None) -> str | None:
    """Why a trace that knows more may get past this error; None if it would not."""
    cause: BaseException | None = error
    while isinstance(cause, InferenceError) and cause.__cause__:
        cause = cause.__cause__
    if isinstance(cause, NeedsDataError):
        return "needs the elements of an input that comes from data"
    if isinstance(cause, ExpressionTypeError) and (hints is None or evaluator.is_guessing):
        return "needs the value of a symbolic size"
    is_mistake = isinstance(error, InferenceError) and not isinstance(error, ModelError)
    return (
        f"fails for the sizes that were expected of its data ({error})"
        if is_mistake and evaluator.is_guessing
        else None
    )
