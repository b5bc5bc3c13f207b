"""ONNX's 4-bit integers. No kernel takes them, so each element travels in a byte of the same sign."""

from typing import Any

import numpy as np

from topi.graph.ir.nodes import Value
from topi.graph.ir.trace import constant

HOLDERS = {"int4": "int8", "uint4": "uint8"}
READERS = ("QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized")
"""The operators that take them."""


class Int4Value(Value):
    """What a converter sees. The graph has only `held`."""

    __slots__ = ("held",)

    def __init__(self, held: Value, dtype: np.dtype[Any]) -> None:
        super().__init__(held.name, held.shape, dtype)
        self.held = held


def is_narrow(value: Value | None) -> bool:
    return value is not None and value.dtype.name in HOLDERS


def held(value: Value) -> Value:
    """`value` with one element in each byte, if it is of a 4-bit type."""
    if value.constant is not None and is_narrow(value):
        return constant(value.name, value.constant.astype(HOLDERS[value.dtype.name]))
    return value.held if isinstance(value, Int4Value) else value


def in_bytes(value: Value) -> Value:
    """What a graph takes for an input that is declared so."""
    return Value(value.name, value.shape, HOLDERS[value.dtype.name]) if is_narrow(value) else value
