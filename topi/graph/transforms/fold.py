"""Constant folding, within a budget, so that a few small constants cannot cost minutes or gigabytes."""

import math

from genericfunc import Target
from schedules import te
from schedules.analysis.access import trip_count
from schedules.ir import dtypes
from schedules.ir.cost import estimate
from schedules.te.tensor import operations_behind
from topi.core.tracer import intercepted_by
from topi.dispatch.select import unseen
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.ir.trace import constant
from topi.graph.transforms.binding import binding_of

_LARGEST_GROWTH = 1 << 20  # Bytes that folding may add, beyond widening its inputs four times.
_FREE_BYTES, _FREE_TRIPS = 1 << 26, 1 << 28


class FoldingBudget:
    """What folding may still spend on a graph. It starts in proportion to the bytes of the graph's own constants."""

    def __init__(self, constant_bytes: int) -> None:
        self._bytes, self._trips = _FREE_BYTES + 64 * constant_bytes, _FREE_TRIPS + 4096 * constant_bytes

    def covers(self, node: Node) -> bool:
        """Whether there is enough left to fold it, which is then spent."""
        results = node.definition.results.tensors
        ops = [op for op in operations_behind(tensor.op for tensor in results) if op.parts]
        held = sum(_nbytes(tensor) for op in ops for tensor in op.outputs)
        stages = (part for op in ops for part in op.parts if isinstance(part, te.ComputeOp))
        work = sum(trip_count([*stage.axis, *stage.reduce_axis]) for stage in stages)
        if held > self._bytes or work > self._trips:
            return False
        self._bytes, self._trips = self._bytes - sum(map(_nbytes, results)), self._trips - work
        return True


def fold_constants(graph: Graph) -> Graph:
    """Computes now what depends on no input, unless it is overridden or much larger than what it is made from."""
    budget = FoldingBudget(sum(_nbytes(value) for value in graph.readers if value.constant is not None))

    def rule(node: Node) -> object:
        if node.call.has_symbols or node.control or any(value.constant is None for value in node.inputs):
            return None
        binding = binding_of(node)
        if binding.is_overridden or binding.externs:
            return None
        allowed = 4 * sum(map(_nbytes, node.inputs)) + _LARGEST_GROWTH
        return folded(node) if sum(map(_nbytes, node.outputs)) <= allowed and budget.covers(node) else None

    return graph.rewritten(rule)


def folded(node: Node) -> list[Value]:
    """The outputs of a node whose inputs are constants. NumPy evaluates it, so no device is needed."""
    with Target("reference"), unseen(), intercepted_by(()):
        arrays = node.apply([value.constant for value in node.inputs], {})
    return [
        constant(value.name, array, value.strides) for value, array in zip(node.outputs, arrays, strict=True)
    ]


def _nbytes(array: Value | te.Tensor) -> int:
    size = math.prod(estimate(te.const(length)) for length in array.shape)
    return size * dtypes.to_numpy(dtypes.named(array.dtype)).itemsize
