"""Makes sure that no read leaves its tensor.

A read is proved safe for all sizes, or settled exactly once the sizes are known, or, if its index comes
from data, checked in the kernel. Each is judged under the conditions that guard it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from schedules.errors import BoundsError
from schedules.ir import dtypes, expr
from schedules.ir.cost import estimate
from schedules.ir.expr import TRUE, Axis, Call, Const, Expr, Read, Var
from schedules.ir.operations import OPERATIONS, call, conjunction, conjuncts, truncated
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.te.tensor import ComputeOp, WriteOp

Path = tuple[Expr, ...]
"""Conditions that all hold."""

_MOST_PATHS = 16
_CHUNK, _MOST_POINTS = 1 << 18, 1 << 26


def paths_to(roots: Sequence[Expr]) -> dict[Expr, list[Path]]:
    """For each node that reads a tensor, the alternative conditions under which its value matters."""
    paths: dict[Expr, list[Path]] = {root: [()] for root in roots}
    for node in reversed(list(expr.walk(*roots, skip=lambda node: not node.reads))):
        if len(paths[node]) > _MOST_PATHS:
            paths[node] = [(any_of(paths[node]),)]
        branches: list[Path] = [()] * len(node.operands)
        if isinstance(node, Call) and node.op == "select":
            condition = node.operands[0]
            branches[1:] = tuple(conjuncts(condition)), tuple(conjuncts(call("not", "bool", condition)))
        for operand, branch in zip(node.operands, branches, strict=True):
            known = paths.setdefault(operand, [])
            for path in paths[node] if operand.reads else ():
                longer = tuple(dict.fromkeys(path + branch))
                if not any(set(other) <= set(longer) for other in known):
                    known[:] = [*(other for other in known if not set(longer) <= set(other)), longer]
    return paths


def any_of(paths: Sequence[Path]) -> Expr:
    return functools.reduce(operator.or_, map(conjunction, paths), convert(False))


def from_data(value: Expr) -> bool:
    """Whether `value` depends on elements, if only through the range of an axis."""
    axes = (variable for variable in value.variables if isinstance(variable, Axis))
    return value.reads or any(from_data(axis.start) or from_data(axis.extent) for axis in axes)


def is_confined(index: Expr, size: Expr) -> bool:
    """Whether `index` is an axis whose range, wherever it comes from, is clamped to `size`."""
    return isinstance(index, Axis) and _is_inside(index, size, within_axes(Ranges(), [index]), ())


def within_axes(ranges: Ranges, axes: Sequence[Axis]) -> Ranges:
    for axis in axes:
        ranges = ranges.within(axis, axis.start, axis.start + axis.extent)
    return ranges


def loop_axes(op: ComputeOp) -> tuple[Axis, ...]:
    """The axes outside any reduction."""
    return (*op.scan_axes, *op.axis)


@attrs.frozen(eq=False)
class Access:
    """One index of one read, with the points at which it is made."""

    stage: str
    read: Read
    dimension: int
    axes: tuple[Axis, ...]
    path: Path

    @property
    def sizes(self) -> frozenset[Var]:
        values = [self.read.operands[self.dimension], *map(convert, self.read.tensor.shape), *self.path]
        values += [bound for axis in self.axes for bound in (axis.start, axis.extent)]
        return expr.variables_in(*values).difference(expr.axes_in(*values))

    @property
    def is_vast(self) -> bool:
        """Whether trying every point would take so long that the kernel had better check it."""
        used = expr.variables_in(self.read.operands[self.dimension], *self.path)
        return math.prod(estimate(axis.extent) for axis in self.axes if axis in used) > _MOST_POINTS

    @property
    def search(self) -> tuple[list[Axis], list[Axis], Expr]:
        """The axes whose points need trying, the other axes, and what holds at a point where the read is outside."""
        index, size = self.read.operands[self.dimension], convert(self.read.tensor.shape[self.dimension])
        guard = conjunction(_without_data(condition, holds=True) for condition in self.path)
        spans = {axis: (axis.start, axis.extent) for axis in self.axes if not from_data(axis)}
        tried = _axes_to_try(spans, is_outside := guard & ((index < 0) | (index >= size)))
        others = [axis for axis in spans if axis not in set(tried) and not expr.varies(axis.extent)]
        return tried, others, is_outside

    def sure_if(self, guards: Iterable[Expr]) -> Expr:
        """A condition on the sizes which, with these guards, proves the read safe. It is FALSE if none is found."""
        index, shape = self.read.operands[self.dimension], list(map(convert, self.read.tensor.shape))
        filled = [
            size >= 1 for size in (*shape, *sorted(self.sizes, key=expr.BY_AGE)) if size.dtype == dtypes.INDEX
        ]
        ranges = within_axes(Ranges().assuming(*filled, *guards), self.axes)
        is_proved = _is_inside(index, shape[self.dimension], ranges, self.path)
        return conjunction(filled) if is_proved else expr.FALSE

    def verify(self, sizes: Mapping[Var, float], *, corners_only: bool = False) -> None:
        """Raises `BoundsError`, with a point at which it happens, if the read leaves its tensor."""
        settle = expr.substituter({size: Const(sizes[size], size.dtype) for size in self.sizes})
        spans = {axis: (settle(axis.start), settle(axis.extent)) for axis in self.axes if not from_data(axis)}
        shape = tuple(int(settle(convert(size))) for size in self.read.tensor.shape)
        index, size = settle(self.read.operands[self.dimension]), shape[self.dimension]
        path = tuple(map(settle, self.path))
        ranges = Ranges()
        for axis, (start, extent) in spans.items():
            if ranges.interval(extent)[1] <= 0:
                return
            ranges = ranges.within(axis, start, start + extent)
        if _is_inside(index, convert(size), ranges, path):
            return
        guard = conjunction(_without_data(condition, holds=True) for condition in path)
        point = _search(spans, ranges, guard & ((index < 0) | (index >= size)), corners_only)
        if point is not None:
            where = ", ".join(f"{axis.name} = {value}" for axis, value in point.items())
            found = int(expr.substituter({axis: convert(value) for axis, value in point.items()})(index))
            raise BoundsError(
                f"{self.stage!r} uses `{self.read}`, which is outside {self.read.tensor.name!r} of shape {shape}: "
                f"{f'at {where}, ' if where else ''}index {self.dimension} is {found}.\n"
                "Guard it with te.if_then_else, or clamp the index with te.minimum and te.maximum."
            )


def unproved_accesses(op: ComputeOp, sizes: Ranges) -> Iterator[Access]:
    for axes, guard, roots in _sites(op):
        ranges = within_axes(sizes, axes)
        paths = paths_to(roots)
        for read in expr.reads_in(*roots):
            for dimension, index in enumerate(read.operands):
                size = convert(read.tensor.shape[dimension])
                # Most need no condition, and taking each path's for granted is slow.
                if len(paths[read]) > 1 and _is_inside(index, size, ranges, ()):
                    continue
                for path in ((*conjuncts(guard), *own) for own in paths[read]):
                    if not _is_inside(index, size, ranges, path):
                        yield Access(op.name, read, dimension, axes, path)


def _sites(op: ComputeOp) -> Iterator[tuple[tuple[Axis, ...], Expr, list[Expr]]]:
    """Each group of `op`'s expressions, with the axes around it and the condition that it stands under."""
    outer = loop_axes(op)
    for place, axis in enumerate(op.reduce_axis):
        yield (*outer, *op.reduce_axis[:place]), TRUE, [axis.start, axis.extent]
    inner = (*outer, *op.reduce_axis)
    if (reduction := op.reduction) is None:
        written = list(map(Read, op.destinations, op.places)) if isinstance(op, WriteOp) else []
        yield inner, TRUE, [*op.body, *written]
    else:
        yield outer, TRUE, list(reduction.initial)
        yield inner, TRUE, [reduction.where]
        yield inner, reduction.where, list(reduction.sources)


def _is_inside(index: Expr, size: Expr, ranges: Ranges, path: Path) -> bool:
    if path:
        if any(ranges.decide(condition) is False for condition in path):
            return True
        ranges = ranges.assuming(*path)
    return ranges.is_nonnegative(index) and ranges.is_nonnegative(Polynomial.of(size) - index - 1)


def _without_data(condition: Expr, *, holds: bool) -> Expr:
    """`condition`, with each part that depends on data taken to be `holds`."""
    if not from_data(condition):
        return condition
    match condition:
        case Call("and" | "or" as op, operands) if condition.depth < 100:
            return call(op, "bool", *(_without_data(operand, holds=holds) for operand in operands))
        case Call("not", (operand,)):
            return ~_without_data(operand, holds=not holds)
    return Const(holds, "bool")


def _axes_to_try(spans: Mapping[Axis, tuple[Expr, Expr]], wanted: Expr) -> list[Axis]:
    needed = set(wanted.variables)
    for axis, (start, extent) in reversed(list(spans.items())):
        if axis in needed or expr.varies(extent):
            needed |= {axis} | start.variables | extent.variables
    return [axis for axis in spans if axis in needed]


def _search(
    spans: Mapping[Axis, tuple[Expr, Expr]], ranges: Ranges, wanted: Expr, corners_only: bool
) -> dict[Axis, int] | None:
    """A point of the axes where `wanted` holds: among the corners, else among them all."""
    axes = _axes_to_try(spans, wanted)
    lengths: list[int] = []
    for axis in axes:
        extent = spans[axis][1]
        if (most := ranges.interval(extent)[1]) >= 2**31 and math.prod(lengths) <= _MOST_POINTS:
            outer: dict[Expr, Any] = {}  # Its form gives no bound, as that of a hash may not.
            for before, steps in zip(axes, np.indices(lengths, sparse=True), strict=False):
                outer[before] = on_arrays(spans[before][0], outer) + steps
            most = on_arrays(extent, outer).max(initial=0)
        lengths.append(int(min(most, 2**31)))

    def batches() -> Iterator[Any]:
        corners = itertools.islice(itertools.product(*((0, length - 1) for length in lengths)), _CHUNK)
        yield np.array(list(corners), np.int64).T
        total = math.prod(lengths) if axes and not corners_only else 0
        for first in range(0, total, _CHUNK):
            yield np.unravel_index(np.arange(first, min(first + _CHUNK, total)), lengths)

    for steps in batches():
        values: dict[Expr, Any] = {}
        hit = np.ones(len(steps[0]) if axes else 1, bool)
        for axis, step in zip(axes, steps, strict=True):
            hit &= step < on_arrays(spans[axis][1], values)
            values[axis] = on_arrays(spans[axis][0], values) + step
        hit &= on_arrays(wanted, values)
        if hit.any():
            return {axis: int(values[axis][hit.argmax()]) for axis in axes}
    return None


def on_arrays(root: Expr, values: dict[Expr, Any]) -> Any:
    """`root` where its variables are these arrays. It adds to `values`."""
    with np.errstate(all="ignore"):
        for node in expr.walk(root, skip=values.__contains__):
            operands, dtype = [values[operand] for operand in node.operands], dtypes.to_numpy(node.dtype)
            match node:
                case Const(value):
                    result = value
                case Call("select"):
                    result = np.where(*operands)
                case Call("reinterpret"):
                    result = operands[0].view(dtype)
                case Call("cast", (value,)) if dtypes.is_float(value.dtype) and dtypes.is_integer(node.dtype):
                    result = truncated(operands[0], node.dtype)
                case Call(op):
                    result = operands[0] if op == "cast" else OPERATIONS[op].meaning(*operands)
            values[node] = np.asarray(result).astype(dtype)
    return values[root]
