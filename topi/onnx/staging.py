"""Runs a model whose shapes or branches depend on data, as a chain of jitted stages.

A stage converts nodes until a converter needs to know a value. That value is computed, and the next stage starts
by converting the same node again, with the answer. Answers are numbers, so those that vary become symbolic.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from targets.runtime import transfers
from topi.graph.compiler.driver import Progress, module_of, variants_of
from topi.graph.compiler.jit import Jitted
from topi.graph.compiler.partition import CompileOptions
from topi.graph.ir.graph import Apply, Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.ir.signature import InputSignature, checked_view
from topi.graph.ir.trace import current_recorder
from topi.graph.module import Module
from topi.graph.runtime.report import ModuleReport, report_of
from topi.onnx import schemas
from topi.onnx.errors import MissingKernelError
from topi.onnx.importer import GraphConverter, Model
from topi.onnx.partial_eval import NeedsDataError, flat
from topi.onnx.registry import schema_of

_MOST_BREAKS = 64  # At one node, which is converted again for each.


class GraphBreak(NamedTuple):
    """Ends a stage before the node `at`, whose converter needs the elements of `value`."""

    at: int
    made: dict[str, Any]
    """The values that later nodes need."""
    value: Any


class _ByValueError(BaseException):
    """The stage is to be recorded again, with the data of more of its inputs."""


class Stages:
    def __init__(self, model: Model, options: CompileOptions | None = None) -> None:
        self.model, self.jitted = model, Jitted(self._stage, options)
        self._by_value = collections.defaultdict[int, frozenset[str]](frozenset)
        """For each stage, the small inputs whose numbers it is given."""
        calls = model.body.calls
        self._constants = {call for call in calls if call.op_type == "Constant" and not call.domain}
        """Each stage converts these nodes again, so that it knows their data."""
        computed = [(place, call) for place, call in enumerate(calls) if call not in self._constants]
        self._first = {name: place for place, call in computed for name in call.outputs}
        self._last = {name: place for place, call in enumerate(calls) for name in call.needs}
        self._last |= dict.fromkeys(model.body.outputs, len(calls))

    def run(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        held, start = dict(zip(self.model.body.inputs, arrays, strict=True)), 0
        answers: tuple[Any, ...] = ()
        while True:
            known = {name: _numbers(held[name]) for name in sorted(self._by_value[start] & held.keys())}
            try:
                result = self.jitted(start, held, known, answers)
            except _ByValueError:
                continue
            if not isinstance(result, GraphBreak):
                return tuple(result)
            answers = (*(answers if result.at == start else ()), _numbers(result.value))
            if len(answers) > _MOST_BREAKS:
                what = f"The node {self.model.body.calls[start].name!r}"
                raise MissingKernelError(
                    f"{what} depends on its data more than {_MOST_BREAKS} times in turn."
                )
            start, held = result.at, held | result.made
            held = {name: array for name, array in held.items() if self._last.get(name, -1) >= start}

    def launch(self, arrays: Sequence[Any]) -> Any:
        """What C is to run for calls like this one; None if they depend on data."""
        held = dict(zip(self.model.body.inputs, arrays, strict=True))
        with contextlib.suppress(_ByValueError):
            return None if self._by_value[0] else self.jitted.describe((0, held, {}, ()), {})

    def _stage(
        self, at: int, held: Mapping[str, Value], known: Mapping[str, Any], answers: Sequence[Any]
    ) -> Any:
        model, start = self.model, int(at)
        with GraphConverter(model, current_recorder(), list(held.values())).active() as conversion:
            scope = {**conversion.constants(model.body), **held}
            for name, (shape, numbers) in known.items():
                scope[name] = conversion.evaluator.listed(numbers, list(map(int, shape)), held[name].dtype)
            conversion.evaluator.answers = iter(answers)
            for place, call in enumerate(model.body.calls):
                if place < start and call not in self._constants:
                    continue
                try:
                    results = conversion.convert(call, scope)
                except NeedsDataError as need:
                    if need.sources is not None:
                        sources = set(need.sources)
                        self._by_value[start] |= {name for name, value in held.items() if value in sources}
                        raise _ByValueError from None
                    made = [name for name in scope if start <= self._first.get(name, -1) < place]
                    later = {name: scope[name] for name in made if place <= self._last.get(name, -1)}
                    return GraphBreak(place, later, need.value)
                if place == start:
                    conversion.evaluator.answers = iter(())
            if model.counts_outputs:
                return tuple(scope[name] for name in model.body.outputs)
        schema = schema_of(call.domain, call.op_type, model.opsets[call.domain])
        return tuple(results[: schemas.required_outputs(schema)])


@attrs.frozen(eq=False, repr=False)
class DynamicGraph(Graph):
    """A model that is no single graph. It has no nodes, and its `inputs` are those whose types the model gives."""

    model: Model = attrs.field(kw_only=True)
    options: CompileOptions | None = attrs.field(kw_only=True, default=None)

    @classmethod
    def of(cls, model: Model, inputs: Sequence[Value], reason: str) -> DynamicGraph:
        names = model.body.outputs
        return cls(model.name, tuple(inputs), (), (), names, len(names) == 1, deferral=reason, model=model)

    @functools.cached_property
    def signature(self) -> InputSignature:
        signature = InputSignature(self.name, {value.name: value for value in self.inputs}, {})
        signature.names = self.model.body.inputs
        return signature

    @functools.cached_property
    def stages(self) -> Stages:
        return Stages(self.model, self.options)

    def run(self, given: Sequence[object], apply: Apply = Node.apply) -> object:
        views = {
            name: checked_view(name, array) for name, array in zip(self.signature.names, given, strict=True)
        }
        self.signature.sizes([views[value.name] for value in self.inputs])
        with self.options.target if self.options else contextlib.nullcontext():
            outputs = self.stages.run(given)
        return outputs[0] if self.is_single else outputs

    def __repr__(self) -> str:
        return f"graph {self.name}({', '.join(map(repr, self.inputs))}): in stages, since {self.deferral}"


class StagedModule(Module):
    _body: DynamicGraph

    def report(self, sizes: Mapping[str, int] | None = None) -> ModuleReport:
        """Covers the stages that have been compiled so far."""
        return report_of(*self._body.stages.jitted.plans())

    def export_c(self, folder: object, sizes: object = None, *, name: object = None) -> None:
        self._engine("exported")


@module_of.register(DynamicGraph)
def _staged(graph: DynamicGraph, options: CompileOptions, progress: Progress | None = None) -> Module:
    return StagedModule(attrs.evolve(graph, options=options), variants_of(graph.source, options))


def _numbers(array: object) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    data = transfers.to_numpy(checked_view("value", array))
    return data.shape, flat(data)
