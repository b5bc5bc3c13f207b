"""Bounds what folding spends on a graph, so that a few small constants cannot cost minutes or gigabytes."""

import math

from schedules import te
from schedules.analysis.access import trip_count
from schedules.ir import dtypes
from schedules.ir.cost import estimate
from schedules.te.tensor import operations_behind
from topi.graph.ir.nodes import Node

_FREE_BYTES, _FREE_TRIPS = 1 << 26, 1 << 28


class Allowance:
    """It grows with the bytes of the graph's own constants."""

    def __init__(self, constant_bytes: int) -> None:
        self._bytes, self._trips = _FREE_BYTES + 64 * constant_bytes, _FREE_TRIPS + 4096 * constant_bytes

    def covers(self, node: Node) -> bool:
        """Whether there is enough left to fold it, which is then spent."""
        results = node.definition.results.tensors
        ops = [op for op in operations_behind(each.op for each in results) if op.parts]
        held = sum(_nbytes(each) for op in ops for each in op.outputs)
        stages = (part for op in ops for part in op.parts if isinstance(part, te.ComputeOp))
        work = sum(trip_count([*each.axis, *each.reduce_axis]) for each in stages)
        if held > self._bytes or work > self._trips:
            return False
        self._bytes, self._trips = self._bytes - sum(map(_nbytes, results)), self._trips - work
        return True


def _nbytes(tensor: te.Tensor) -> int:
    return math.prod(map(estimate, tensor.shape)) * dtypes.to_numpy(tensor.dtype).itemsize
