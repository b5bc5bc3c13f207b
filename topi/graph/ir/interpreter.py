"""Runs a graph's operators one at a time, as eager calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from genericfunc import ArgumentError
from schedules.ir.expr import Var
from schedules.te.tensor import Size
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from targets.runtime.device import View
from topi.array import Array
from topi.core.arguments import is_chunked
from topi.core.tracer import Tracer
from topi.errors import CaptureError
from topi.graph.ir.nodes import Node, Value, bind_sizes
from topi.graph.ir.signature import InputSignature, Typed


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


def type_of(name: str, array: Any) -> Typed:
    """What has the shape and the dtype of an input, which need not be in memory."""
    return cast(Typed, array) if isinstance(array, Tracer) or is_chunked(array) else checked_view(name, array)


def called(node: Node, arrays: Sequence[object], sizes: Mapping[Var, Size]) -> Sequence[Any]:
    args, kwargs = node.call.rebuilt(arrays)
    if node.call.has_symbols:
        args, kwargs = bind_sizes((args, kwargs), sizes)
    result = node.operator(*args, **kwargs)
    return result if isinstance(result, tuple | list) else [result]


class GraphInterpreter:
    """Holds each array until its last reader has run, and those that are `kept` to the end."""

    def __init__(
        self,
        nodes: Sequence[Node],
        kept: Collection[Value],
        given: Mapping[Value, object],
        signature: InputSignature,
    ) -> None:
        types = [type_of(value.name, array) for value, array in given.items()]
        self.sizes, self._nodes, self._kept = signature.sizes(types), nodes, kept
        self._arrays = {
            value: np.asarray(array) if isinstance(array, np.generic) else array
            for value, array in given.items()
        }
        devices = (typed.device for typed in types if isinstance(typed, View))
        self._device = next((device for device in devices if not device.is_host), None)

    def __getitem__(self, value: Value) -> object:
        if value not in self._arrays:
            self._arrays[value] = self._placed(value.constant)
        return self._arrays[value]

    def _placed(self, array: object) -> object:
        if self._device is None or not isinstance(array, np.ndarray):
            return array
        return Array(transfers.moved(transfers.host_view(array), self._device))

    def steps(
        self, run: Callable[[Node, list[object]], Sequence[Any]]
    ) -> Iterator[tuple[Node, list[object], Sequence[Any]]]:
        last_reader = {value: node for node in self._nodes for value in node.inputs}
        for node in self._nodes:
            inputs = [self[value] for value in node.inputs]
            outputs = run(node, inputs)
            self._arrays.update(zip(node.outputs, map(self._placed, outputs), strict=True))
            yield node, inputs, outputs
            for value in node.inputs:
                if last_reader[value] is node and value not in self._kept:
                    self._arrays.pop(value, None)
