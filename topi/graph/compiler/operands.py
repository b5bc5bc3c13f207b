"""Storage for a graph's values, and questions about where in it they lie."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import Target
from schedules.ir.expr import ZERO
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.te.tensor import dense_strides
from topi.dispatch import layouts
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Value
from topi.graph.runtime.program import ArrayStorage, Operand, home_of


def storage_for(value: Value, home: Target | None) -> ArrayStorage:
    return ArrayStorage(value.name, home, tuple(map(convert, value.shape)), value.dtype)


def constant_storage(name: str, data: npt.NDArray[Any], home: Target | None) -> ArrayStorage:
    data = np.require(data, requirements=["C", "A"])
    return ArrayStorage(name, home, tuple(map(convert, data.shape)), data.dtype, data)


def fresh_operand(graph: Graph, target: Target, value: Value) -> Operand:
    """New storage, in the order that the graph wants."""
    order = graph.orders.get(value, range(value.ndim))
    return Operand(storage_for(value, home_of(target)), ZERO, dense_strides(value.shape, order))


def plainly(value: Value, operand: Operand) -> Operand:
    """With no strides if they are row-major."""
    return operand._replace(strides=None) if layouts.is_row_major(value.shape, operand.strides) else operand


def spelled_out(value: Value, operand: Operand) -> Operand:
    """With strides, even if they are row-major."""
    return operand._replace(strides=operand.strides or dense_strides(value.shape, range(value.ndim)))


def is_whole(operand: Operand, value: Value) -> bool:
    """Whether the value fills its storage."""
    sizes = [Polynomial.of(convert(math.prod(array.shape))) for array in (operand.storage, value)]
    return operand.offset is ZERO and sizes[0] == sizes[1]
