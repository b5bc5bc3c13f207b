"""Finds the nodes that repeat earlier arithmetic on shapes, which is most of what an exporter writes for each layer."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from topi.graph.ir.nodes import Value, key_of
from topi.onnx.parser import OnnxNode
from topi.onnx.partial_eval import MOST_ELEMENTS

_MEASURING = frozenset(["Shape", "Size"])
_PURE = _MEASURING | {
    *("Constant", "ConstantOfShape", "Cast", "Identity"),
    *("Concat", "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Sqrt", "Min", "Max", "Equal", "Where"),
}


class Repeats:
    """The results of the nodes of one graph that gave small arrays from nothing but sizes and small constants."""

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[list[Any], object]] = {}
        self._made: set[Value] = set()

    def key(self, call: OnnxNode, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Hashable:
        """Equal for calls that give the same. None for any other kind of node."""
        if call.domain or call.op_type not in _PURE or not all(type(value) is Value for value in inputs):
            return None
        if call.op_type in _MEASURING:
            operands: list[Hashable] = [(value.dtype, key_of(value.shape)) for value in inputs]
        else:
            operands = [id(value) if value in self._made else _contents(value.constant) for value in inputs]
        settings = [_contents(value) for value in attributes.values()]
        if None in operands or None in settings:
            return None
        return call.op_type, len(call.outputs), tuple(operands), tuple(attributes), tuple(settings)

    def recalled(self, key: Hashable) -> list[Any] | None:
        return self._results[key][0] if key in self._results else None

    def remember(self, key: Hashable, inputs: Sequence[Any], results: list[Any]) -> None:
        if all(type(value) is Value and type(value.size) is int for value in results) and all(
            value.size <= MOST_ELEMENTS for value in results
        ):
            self._results[key] = results, inputs  # The key names parts of the inputs by id.
            self._made.update(results)


def _contents(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes()) if value.size <= MOST_ELEMENTS else None
    return repr(value) if isinstance(value, int | float | str) else None
