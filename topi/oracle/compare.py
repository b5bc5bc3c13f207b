"""What an operator's definition gives for one input, and which other results are as right."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genericfunc import Target
from schedules import BoundsError, te
from schedules.ir import dtypes
from schedules.ir.expr import Read, walk
from schedules.te.tensor import operations_behind
from targets.reference.evaluator import evaluate
from targets.reference.formula import Array
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.dispatch.implementations import defined
from topi.oracle import rounding

_MARGIN = 4  # A result may be this many times as far from the definition's as any disturbed one was.
_TRIALS = (1, 3, 20)  # Most results pass after the first, and one fails only after all.
_NO_KEYS = "reference -keys=definition"  # So that no override serves a call that a definition makes.


class DefinitionFacts:
    """An operator's tensors for one call, with no override of any operator. Making it evaluates nothing."""

    def __init__(self, operator: Operator, arguments: Arguments, arrays: Sequence[Array]) -> None:
        self.names = arguments.array_names(operator.signature)
        pairs = zip(arrays, self.names, strict=True)
        self.inputs = [te.placeholder(array.shape, array.dtype, name) for array, name in pairs]
        self.args, self.kwargs = arguments.rebuilt(self.inputs)
        with Target(_NO_KEYS):
            self.results = defined(operator, self.args, self.kwargs)
        self.operations = operations_behind(output.op for output in self.results.tensors)
        self._computations = list(rounding.computations(self.operations))
        nodes = list(walk(*(value for op in self._computations for value in op.body)))
        self.accumulates = any(map(rounding.accumulates, nodes)) or any(
            not isinstance(op, te.ComputeOp) and any(map(rounding.rounds, walk(*part.body)))
            for op in self.operations
            for part in rounding.computations([op])
        )
        """Whether the order of its terms matters, as in a sum or a scan of floats."""
        self.roundings = sum(map(rounding.rounds, nodes)) + 2 * self.accumulates

    @property
    def points(self) -> int:
        """The number of points in its largest stage."""
        return max(
            (rounding.points_of([*op.axis, *op.reduce_axis], 4) for op in self._computations), default=0
        )

    def indices(self) -> frozenset[int]:
        """The inputs that say where to read or write, or how long a loop is, and so cannot hold just anything."""
        pending = []
        for op in self._computations:
            pending += op.expressions[len(op.body) :]
            pending += [at for node in walk(*op.body) if isinstance(node, Read) for at in node.operands]
        found: set[te.Tensor] = set()
        while pending:
            for node in walk(pending.pop()):
                if isinstance(node, Read) and node.tensor not in found and dtypes.is_integer(node.dtype):
                    found.add(node.tensor)
                    pending += [value for op in rounding.computations([node.tensor.op]) for value in op.body]
        return frozenset(place for place, tensor in enumerate(self.inputs) if tensor in found)


class Oracle:
    """The definition's results for some arrays. The constructor raises if the definition refuses them."""

    def __init__(self, definition: DefinitionFacts, arrays: Sequence[Array]) -> None:
        self.definition = definition
        self._arrays = dict(zip(definition.inputs, arrays, strict=True))
        self.expected = self._evaluated(lambda op: op)

    def wrong(self, place: int, found: Array) -> tuple[Array, Array]:
        """For the output at `place`, which elements of `found` are wrong, and how far off each may be."""
        expected = self.expected[place]
        with np.errstate(all="ignore"):
            error, allowed = distance(found, expected), np.zeros(expected.shape)
            if error.any():
                for allowed in self._tolerances(place):
                    if (error <= allowed).all():
                        break
        return error > allowed, allowed

    def _tolerances(self, place: int) -> Iterator[Array]:
        """Yields tolerances, each of which is wider than the one before and costs more to compute."""
        definition, expected = self.definition, self.expected[place]
        allowed = least = self._last_places(expected)
        yield allowed
        random = np.random.default_rng(0)
        disturbed = rounding.disturbed(definition.operations, random, inputs=definition.roundings > 1)
        for trials in _TRIALS:
            for _ in range(trials):
                moved = self._moved(place, disturbed, random.random(rounding.NOISE.shape))
                allowed = np.maximum(allowed, least + _MARGIN * moved)
            yield allowed
        moved = self._moved(place, rounding.unbounded(definition.operations, definition.results.tensors))
        unsettled = moved > allowed
        if definition.accumulates and dtypes.is_float(expected.dtype.name):
            # Terms this large overflow in some orders and not in others.
            limits = rounding.limits_of(dtypes.widened(expected.dtype.name))
            unsettled |= allowed > float(limits.eps) * float(limits.max)
            unsettled |= ~np.isfinite(expected) & (distance(self._scaled_down()[place], expected) > 0)
        yield np.where(unsettled, np.inf, allowed)

    def _scaled_down(self) -> list[Array]:
        """The results with the inputs' greatest values made smaller, in which an infinity is no overflow."""
        arrays = dict(self._arrays)
        for tensor, array in self._arrays.items():
            if dtypes.is_float(tensor.dtype):
                is_great = np.abs(array) > math.sqrt(rounding.limits_of(dtypes.widened(tensor.dtype)).max)
                arrays[tensor] = np.where(is_great & np.isfinite(array), np.sign(array), array)
        return Oracle(self.definition, list(arrays.values())).expected

    def _last_places(self, expected: Array) -> Array:
        """What the last rounding allows, since noise does not carry a result across every boundary."""
        roundings, name = self.definition.roundings, expected.dtype.name
        if not (roundings and dtypes.is_float(name)):
            return np.zeros(expected.shape)
        limits, sizes = rounding.limits_of(name), np.abs(expected.astype(np.float64))
        floor = 4 * float(limits.smallest_subnormal)
        if roundings > 1:  # A value on the way may underflow.
            floor = max(floor, float(rounding.limits_of(dtypes.widened(name)).tiny))
        return np.asarray(floor + float(limits.eps) * np.where(np.isfinite(sizes), sizes, 0))

    def _moved(self, place: int, rewriter: rounding.Rewriter, noise: Array | None = None) -> Array:
        with contextlib.suppress(BoundsError):  # An index that comes from floats was moved off the edge.
            return distance(self._evaluated(rewriter, noise)[place], self.expected[place])
        return np.zeros(self.expected[place].shape)

    def _evaluated(self, rewriter: rounding.Rewriter, noise: Any = None) -> list[Array]:
        with Target(_NO_KEYS), np.errstate(all="ignore"):
            return evaluate(
                self.definition.results.tensors, {**self._arrays, rounding.NOISE: noise}, {}, rewriter
            )


def distance(found: Array, expected: Array) -> Array:
    """Returns the error of each element: 0 for equal values and for two NaNs, and infinity if only one is finite."""
    with np.errstate(all="ignore"):
        a, b = found.astype(np.float64), expected.astype(np.float64)
        if not dtypes.is_float(expected.dtype.name):
            return np.where(found == expected, 0, np.maximum(np.abs(a - b), 1))
        apart = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, apart)


def poison_for(expected: Array) -> Array:
    """Returns what to fill an output with, so that no element is right before it is written."""
    if not dtypes.is_float(expected.dtype.name):
        return np.asarray(~expected)
    # A NaN with every bit set, which arithmetic does not make.
    filled = np.full(expected.shape, -1, f"i{expected.itemsize}").view(expected.dtype)
    with np.errstate(invalid="ignore"):
        filled[np.isnan(expected)] = -12345.0
    return filled
