"""Runs a graph's operators one at a time, as eager calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import ArgumentError, Target
from genericfunc.target import TargetLike
from schedules.ir import dtypes
from schedules.ir.expr import Var
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from targets.runtime.device import View
from topi.array import Array
from topi.core.arguments import is_chunked
from topi.core.tracer import Tracer
from topi.errors import CaptureError
from topi.graph.ir.nodes import Graph, Node, Value, checked_graph, settled
from topi.graph.ir.signature import InputSignature


def checked_view(name: str, array: Any) -> View:
    if isinstance(array, Tracer):
        raise CaptureError(
            f"The input {name!r} is being recorded, and compiled code needs data. Call the module's graph instead."
        )
    view = view_of(np.asarray(array) if isinstance(array, np.generic) else array)
    if view is None and is_chunked(array):
        raise ArgumentError(
            f"The input {name!r} must be in memory. Of Dask's, pass a chunk: x.blocks[0].compute()."
        )
    if view is None:
        raise ArgumentError(f"The input {name!r} must be an array, not {type(array).__name__}.")
    return view


def called(node: Node, arrays: Sequence[Any], sizes: Mapping[Var, Any]) -> Sequence[Any]:
    args, kwargs = node.call.rebuilt(arrays)
    if node.call.has_symbols:
        args, kwargs = settled((args, kwargs), sizes)
    result = node.operator(*args, **kwargs)
    return result if isinstance(result, tuple | list) else [result]


class _Walk:
    """Holds each array until its last reader has run."""

    def __init__(self, graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        ports = InputSignature(graph.name, {each.name: each for each in graph.inputs}, graph.requirements)
        given = [
            np.asarray(each) if isinstance(each, np.generic) else each
            for each in ports.in_order(args, kwargs)
        ]
        typed = [
            each if isinstance(each, Tracer) or is_chunked(each) else checked_view(value.name, each)
            for value, each in zip(graph.inputs, given, strict=True)
        ]
        self.sizes, self._graph = ports.sizes(typed), graph
        self._arrays: dict[Value, Any] = dict(zip(graph.inputs, given, strict=True))
        self._device = next(
            (each.device for each in typed if isinstance(each, View) and not each.device.is_host), None
        )

    def __getitem__(self, value: Value) -> Any:
        if value not in self._arrays:
            self._arrays[value] = self._placed(value.constant)
        return self._arrays[value]

    def _placed(self, array: Any) -> Any:
        if self._device is None or not isinstance(array, np.ndarray):
            return array
        return Array(transfers.moved(transfers.host_view(array), self._device))

    def steps(
        self, run: Callable[[Node, list[Any]], Sequence[Any]]
    ) -> Iterator[tuple[Node, list[Any], Sequence[Any]]]:
        graph, kept = self._graph, self._graph.output_set
        for node in graph.nodes:
            inputs = [self[each] for each in node.inputs]
            outputs = run(node, inputs)
            self._arrays.update(zip(node.outputs, map(self._placed, outputs), strict=True))
            yield node, inputs, outputs
            for value in node.inputs:
                if graph.readers[value][-1] is node and value not in kept:
                    self._arrays.pop(value, None)


def interpret(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    walk = _Walk(graph, args, kwargs)
    for _ in walk.steps(lambda node, inputs: called(node, inputs, walk.sizes)):
        pass
    outputs = [np.array(walk[each]) if walk[each] is each.constant else walk[each] for each in graph.outputs]
    return outputs[0] if graph.is_single else tuple(outputs)


@attrs.frozen
class Difference:
    """Where two targets first disagree: at `index` in an output of `node`, they give `values`."""

    node: Node
    output: int
    index: tuple[int, ...]
    values: tuple[Any, Any]
    targets: tuple[Target, Target]

    def __str__(self) -> str:
        (a, b), (here, there) = self.values, self.targets
        return (
            f"{self.node.name!r} ({self.node.operator.name}) gives {a} on '{here}' and {b} on '{there}', at "
            f"{list(self.index)} of {self.node.outputs[self.output]!r}."
        )


def first_difference(
    graph: Graph,
    first: TargetLike,
    second: TargetLike,
    /,
    *inputs: Any,
    tolerance: float | None = None,
    **named: Any,
) -> Difference | None:
    """The first node at which two targets differ, or None. Both get the first's results as each node's inputs.

    `tolerance` is relative to an output's largest finite element. By default it is the square root of the
    dtype's epsilon; integers must be equal.
    """
    targets = Target(first), Target(second)
    on_host = [transfers.to_numpy(checked_view("inputs", each)) for each in inputs]
    named = {name: transfers.to_numpy(checked_view(name, each)) for name, each in named.items()}
    walk = _Walk(checked_graph(graph), on_host, named)

    def on(target: Target, node: Node, arrays: list[Any]) -> Sequence[Any]:
        with target:
            return called(node, arrays, walk.sizes)

    for node, arrays, ours in walk.steps(lambda node, arrays: on(targets[0], node, arrays)):
        for place, (a, b) in enumerate(zip(ours, on(targets[1], node, arrays), strict=True)):
            if (index := _worst(a, b, tolerance)) is not None:
                return Difference(node, place, index, (a[index].item(), b[index].item()), targets)
    return None


def _worst(a: Any, b: Any, tolerance: float | None) -> tuple[int, ...] | None:
    gaps = a != b
    if dtypes.is_float(a.dtype.name):
        import ml_dtypes  # It takes longer to import than all the rest.

        tolerance = math.sqrt(ml_dtypes.finfo(a.dtype).eps) if tolerance is None else tolerance  # type: ignore[no-untyped-call]
        a, b = a.astype(np.float64), b.astype(np.float64)
        with np.errstate(all="ignore"):
            gaps = np.where(gaps & ~(np.isnan(a) & np.isnan(b)), np.nan_to_num(abs(a - b), nan=np.inf), 0)
        gaps = gaps * (gaps > tolerance * abs(a[np.isfinite(a)]).max(initial=0))
    return tuple(map(int, np.unravel_index(gaps.argmax(), a.shape))) if gaps.any() else None
