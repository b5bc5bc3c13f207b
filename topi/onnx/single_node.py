"""Runs a model of one node under `jit`. Data that its converter has to know is passed as numbers, so it can vary."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from targets.runtime import transfers
from topi.core.pytree import leaves_like, tree_map
from topi.graph.compiler.jit import Jitted
from topi.graph.ir.signature import checked_view
from topi.graph.ir.trace import current_recorder
from topi.graph.ir.variants import Hints
from topi.onnx import containers, schemas
from topi.onnx.errors import MissingKernelError
from topi.onnx.importer import GraphConverter, Model
from topi.onnx.limits import MOST_TRIPS
from topi.onnx.partial_eval import NeedsDataError, PartialEvaluator, flat
from topi.onnx.registry import schema_of


class _Wanted(NamedTuple):
    """In place of the results: the array whose elements are needed first, and the key of that hint."""

    key: str
    value: Any


class SingleNode:
    def __init__(self, model: Model) -> None:
        self._model, self._jitted = model, Jitted(self._convert)
        self._read: dict[str, int] = {}
        """By their keys, the places of the inputs that were needed as numbers."""

    def run(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        hints = {key: _numbers(arrays[at]) for key, at in list(self._read.items())}
        while len(hints) <= MOST_TRIPS:
            result = self._jitted(hints, *arrays)
            if not isinstance(result, _Wanted):
                return tuple(result)
            hints[result.key] = _numbers(result.value)
        raise MissingKernelError(
            f"{self._model.name} depends on its data more than {MOST_TRIPS} times in turn."
        )

    def launch(self, arrays: Sequence[Any]) -> Any:
        """What C is to run for calls like this one; None if they depend on data."""
        launch = None if self._read else self._jitted.describe(({}, *arrays), {})
        return None if self._read else launch

    def _convert(self, hints: Hints, *given: Any) -> Any:
        model, recorder = self._model, current_recorder()
        (call,), inputs = model.body.calls, tree_map(recorder.value_of, given)
        evaluator = PartialEvaluator(recorder, leaves_like(inputs, inputs), 0, hints, trusts_hints=True)
        with GraphConverter(model, recorder, evaluator).active() as conversion:
            scope: Mapping[str, Any] = dict(zip(model.body.inputs, map(containers.held, inputs), strict=True))
            try:
                results = conversion.convert(call, dict(scope))
            except NeedsDataError as need:
                self._read.update((need.key, at) for at, value in enumerate(inputs) if value is need.value)
                return _Wanted(need.key, need.value)
            schema = schema_of(call.domain, call.op_type, model.opsets[call.domain])
            count = len(call.outputs) if model.counts_outputs else schemas.required_outputs(schema)
            return tuple(map(containers.as_result, results[:count]))


def _numbers(array: object) -> tuple[Any, ...]:
    return flat(transfers.to_numpy(checked_view("value", array)))
