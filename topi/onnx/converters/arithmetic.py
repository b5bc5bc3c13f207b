"""Arithmetic, comparisons and logic on each element."""

from typing import Any

import topi
from schedules import te
from topi.onnx.table import register
from topi.onnx.tensors import dtype_of
from topi.ops.declaring import elementwise, internal


def _binary(function: Any) -> Any:
    return lambda a, b: function(a, b)


for _name, _function in {
    "Add": topi.add,
    "Sub": topi.subtract,
    "Mul": topi.multiply,
    "Equal": topi.equal,
}.items():
    register(_name, since=7)(_binary(_function))


@internal
def _truncating_divide(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return elementwise("divide", te.truncdiv, a, b)


@register("Div", since=7)
def div(a: Any, b: Any) -> Any:
    return _truncating_divide(a, b) if a.dtype.kind in "iu" else topi.divide(a, b)


@register("Where")
def where(condition: Any, x: Any, y: Any) -> Any:
    return topi.where(condition, x, y)


@register("Cast", since=6)
def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """The other attributes concern 8-bit floats alone."""
    return x if x.dtype == dtype_of(to) else topi.astype(x, dtype_of(to))


@register("CastLike")
def cast_like(x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return x if x.dtype == like.dtype else topi.astype(x, like.dtype)
