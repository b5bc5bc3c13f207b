"""Runs a model whose shapes or branches depend on data, as a chain of jitted stages.

A stage converts nodes until a converter needs to know a value. That value is computed, and the next stage starts
by converting the same node again, with the answer. Answers are numbers, so those that vary become symbolic.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from targets.runtime import transfers
from topi.graph.compiler.jit import Jitted
from topi.graph.ir.interpreter import checked_view
from topi.graph.ir.nodes import Value
from topi.graph.ir.trace import current_recorder
from topi.onnx import int4, schemas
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
    def __init__(self, model: Model, jit: Callable[[Callable[..., Any]], Jitted] = Jitted) -> None:
        self.model, self.jitted = model, jit(self._stage)
        self._by_value: dict[int, frozenset[str]] = {}
        """For each stage, the small inputs whose numbers it is given."""
        calls = model.body.calls
        self._first = {name: place for place, call in enumerate(calls) for name in call.outputs}
        self._last = {name: place for place, call in enumerate(calls) for name in call.needs}
        self._last |= dict.fromkeys(model.body.outputs, len(calls))

    def run(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        held, start = dict(zip(self.model.body.inputs, arrays, strict=True)), 0
        answers: tuple[Any, ...] = ()
        while True:
            known = {
                name: _numbers(held[name]) for name in sorted(self._by_value.get(start, ())) if name in held
            }
            try:
                result = self.jitted(start, held, known, answers)
            except _ByValueError:
                continue
            if not isinstance(result, GraphBreak):
                return result
            answers = (*(answers if result.at == start else ()), _numbers(result.value))
            if len(answers) > _MOST_BREAKS:
                name = self.model.body.calls[start].name
                raise MissingKernelError(
                    f"The node {name!r} depends on its data more than {_MOST_BREAKS} times in turn."
                )
            start = result.at
            held = {
                name: array
                for name, array in (held | result.made).items()
                if self._last.get(name, -1) >= start
            }

    def launch(self, arrays: Sequence[Any]) -> Any:
        """What C is to run for calls like this one; None if they depend on data."""
        if self._by_value:
            return None
        try:
            return self.jitted._describe(
                (0, dict(zip(self.model.body.inputs, arrays, strict=True)), {}, ()), {}
            )
        except _ByValueError:
            return None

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
                if place < start and not (call.op_type == "Constant" and not call.domain):
                    continue
                try:
                    results = conversion.convert(call, scope)
                except NeedsDataError as need:
                    if need.sources is not None:
                        names = {
                            name
                            for name, value in held.items()
                            if any(value is source for source in need.sources)
                        }
                        self._by_value[start] = self._by_value.get(start, frozenset()) | names
                        raise _ByValueError from None
                    later = (
                        name
                        for name in scope
                        if start <= self._first.get(name, -1) < place <= self._last.get(name, -1)
                    )
                    return GraphBreak(
                        place,
                        {name: scope[name] for name in later if not self._is_constant(name)},
                        need.value,
                    )
                if place == start:
                    conversion.evaluator.answers = iter(())
            if model.counts_outputs:
                return tuple(int4.held(scope[name]) for name in model.body.outputs)
            return tuple(
                results[
                    : schemas.required_outputs(
                        schema_of(call.domain, call.op_type, model.opsets[call.domain])
                    )
                ]
            )

    def _is_constant(self, name: str) -> bool:
        call = self.model.body.calls[self._first[name]]
        return call.op_type == "Constant" and not call.domain


def _numbers(array: object) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    data = transfers.to_numpy(checked_view("value", array))
    return data.shape, tuple(flat(data))
