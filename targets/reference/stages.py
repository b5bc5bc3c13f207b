"""Runs one stage over all its points: a plain one, a reduction, or a scatter."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from schedules import dtypes
from schedules.analysis import compensated_step
from schedules.loops import OPERATIONS, Call, Expr, varies, walk
from schedules.te import Axis, ComputeOp, Read, Reduce, WriteOp
from targets.reference.chunks import Chunks
from targets.reference.formula import Array, Formula, Points, stored

Runner: TypeAlias = Callable[[Points], None]
"""Fills a stage's destinations, among the arrays of the point that it is given."""
_UFUNCS = {
    name: operation.meaning
    for name, operation in OPERATIONS.items()
    if isinstance(operation.meaning, np.ufunc)
}


def prepare(op: ComputeOp, outside: Points) -> Runner:
    """Does once the work that the steps of a scan share."""
    if op.reduction is None and op.reduce_axis:
        return _Scatter(op, outside)
    values = Formula(op.body) if op.reduction is None else _Reduction(op.reduction)
    chunks = Chunks(op, outside, values.width)
    place = _place(op) if isinstance(op, WriteOp) else None

    def run(points: Points) -> None:
        for box, tile in chunks.tiles(points):
            results = values(tile) if isinstance(values, Formula) else values(tile, chunks)
            where = box if place is None else tuple(place(tile)[: len(op.indices)])
            for tensor, result in zip(op.destinations, results, strict=True):
                points.arrays[tensor][where] = stored(result, tensor.dtype)

    return run


def run_as_total(step: WriteOp, points: Points) -> bool:
    """If this one step of a scan is a compensated total, takes it at all times at once in a wider float."""
    assert step.time is not None
    body = [_decided(value, points) for value in step.body]
    last = next(
        (node for node in walk(body[0]) if isinstance(node, Read) and node.tensor is step.destinations[0]),
        None,
    )
    if last is None or len(body) != 2:
        return False
    if (found := compensated_step(body, last, Read(step.destinations[1], last.operands))) is None:
        return False
    axes = [index for index in step.indices if isinstance(index, Axis)]
    spans = [tuple(map(int, Formula([axis.start, axis.start + axis.extent])(points))) for axis in axes]
    if all(start < stop for start, stop in spans):
        grids = np.ix_(*(np.arange(*span, dtype=np.int64) for span in spans))
        shape = tuple(stop - start for start, stop in spans)
        (terms,) = Formula([found[1]])(points.binding(dict(zip(axes, grids, strict=True)), shape))
        along = next(at for at, axis in enumerate(axes) if axis is step.time)
        box = tuple(slice(start - (at == along), stop) for at, (start, stop) in enumerate(spans))
        totals = points.arrays[step.destinations[0]]
        wide = _joined_pair(totals[box], points.arrays[step.destinations[1]][box])
        wide[(*[slice(None)] * along, slice(1, None))] = terms
        totals[box] = _UFUNCS[found[0]].accumulate(wide, along)
    return True


def _place(op: ComputeOp) -> Formula:
    """The indices that `op` writes to; then a read from there, which checks them."""
    return Formula([*op.indices, Read(op.destinations[0], op.indices)])


class _Reduction:
    def __init__(self, node: Reduce) -> None:
        self._combiner = node.combiner
        self._initial, self._sources = Formula(node.initial), Formula(node.sources)
        self._where, self._results = Formula([node.where]), Formula(node.combiner.results)
        self._is_float_sum = node.combiner.is_sum and dtypes.is_float(node.dtype)
        self.width = max(
            formula.width for formula in (self._initial, self._sources, self._where, self._results)
        )

    def __call__(self, tile: Points, chunks: Chunks) -> list[Array]:
        totals = self._initial(tile)
        for run in chunks.runs(tile):
            run = run.where(self._where(run)[0])
            if run.live is not None and not run.live.any():
                continue
            values = self._sources(run)
            if self._is_float_sum:
                values = [values[0].astype(np.float64, copy=False)]
            # Points that do not count are passed over, so the result does not rest on a user's identity.
            part = self._halve(tile, values if run.live is None else [*values, run.live], run.shape)
            totals = self._join(tile, totals if run.live is None else [*totals, np.asarray(True)], part)
            totals = totals[: len(values)]
        return totals

    def _halve(self, tile: Points, values: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
        """Joins neighbours along the first dimension until one is left, so that ties go as in a loop."""
        values = [np.broadcast_to(value, shape) for value in values]
        while (length := len(values[0])) > 1:
            left, right = [value[:-1:2] for value in values], [value[1::2] for value in values]
            joined = [np.broadcast_to(value, left[0].shape) for value in self._join(tile, left, right)]
            if length % 2:
                joined = [np.concatenate([a, b[-1:]]) for a, b in zip(joined, values, strict=True)]
            values = joined
        return [value[0] for value in values]

    def _join(self, tile: Points, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        """Each side holds the combiner's values, and then perhaps a mask of where they count."""
        combiner = self._combiner
        count = len(combiner.results)
        if self._is_float_sum:
            joined = [np.asarray(left[0] + right[0])]
        else:
            sides = zip((*combiner.left, *combiner.right), (*left[:count], *right[:count]), strict=True)
            joined = self._results(tile.binding(dict(sides)))
        if len(left) == count:
            return joined
        has_left, has_right = left[-1], right[-1]
        chosen = [
            np.where(has_right, np.where(has_left, both, b), a)
            for both, a, b in zip(joined, left, right, strict=False)
        ]
        return [*chosen, has_left | has_right]


class _Scatter:
    """A write whose points may meet in one place, where they take effect in row-major order."""

    def __init__(self, op: ComputeOp, outside: Points) -> None:
        self._tensors, body = op.destinations, tuple(_decided(value, outside) for value in op.body)
        old, *remainder = (Read(tensor, op.indices) for tensor in self._tensors)
        self._axes, self._place = (*op.axis, *op.reduce_axis), _place(op)
        self._ufunc: np.ufunc | None = None
        if (step := _plain_step(body[0], old)) is not None:
            self._tensors, body = self._tensors[:1], body[:1]
        elif remainder:
            step = compensated_step(body, old, *remainder)
        if step is not None:
            self._ufunc, body = _UFUNCS[step[0]], (step[1],)
        self._combines = any(node is old for node in walk(*body))
        self._body = Formula(body)
        self._chunks = Chunks(op, outside, max(self._body.width, self._place.width))

    def __call__(self, points: Points) -> None:
        arrays = [points.arrays[tensor] for tensor in self._tensors]
        for _, tile in self._chunks.tiles(points):
            for run in self._chunks.runs(tile):
                places = np.zeros(run.shape, np.int64)
                for index, size in zip(self._place(run), arrays[0].shape, strict=False):
                    places = places * size + index
                self._write([array.reshape(-1) for array in arrays], places.ravel(), run)

    def _write(self, flats: Sequence[Array], places: Array, run: Points) -> None:
        dtype = self._tensors[0].dtype
        if self._combines:
            axes = {axis: np.broadcast_to(run.variables[axis], run.shape).ravel() for axis in self._axes}
            for turn in _turns(places):
                some = run.binding({axis: values[turn] for axis, values in axes.items()}, turn.shape)
                for flat, value in zip(flats, self._body(some), strict=True):
                    flat[places[turn]] = stored(value, dtype)
            return
        values = np.broadcast_to(stored(self._body(run)[0], dtype), run.shape).ravel()
        if self._ufunc is None:
            # NumPy does not promise which of two assignments to one place wins.
            distinct, last = np.unique(places[::-1], return_index=True)
            flats[0][distinct] = values[::-1][last]
        elif len(flats) == 1:
            self._ufunc.at(flats[0], places, values)
        else:
            distinct, inverse = np.unique(places, return_inverse=True)
            wide = _joined_pair(flats[0][distinct], flats[1][distinct])
            self._ufunc.at(wide, inverse, values.astype(wide.dtype))
            flats[0][distinct], flats[1][distinct] = _split_pair(wide, dtype)


def _decided(value: Expr, points: Points) -> Expr:
    """The side that is taken, if `value` is a choice that sizes alone make."""
    match value:
        case Call("select", (condition, chosen, otherwise)) if not varies(condition):
            return chosen if Formula([condition])(points)[0] else otherwise
    return value


def _plain_step(value: Expr, old: Expr) -> tuple[str, Expr] | None:
    """The operation and the term, if `value` joins one to `old`."""
    match value:
        case Call(name, (first, new)) if first is old and name in _UFUNCS:
            return None if any(node is old for node in walk(new)) else (name, new)
    return None


def _joined_pair(total: Array, remainder: Array) -> Array:
    """A compensated total as one wider float."""
    wide = total.astype(np.float64 if total.dtype == np.float32 else np.longdouble)
    return np.where(remainder == 0, wide, wide + remainder)


def _split_pair(wide: Array, dtype: str) -> tuple[Array, Array]:
    total = stored(wide, dtype)
    return total, stored(np.where(np.isfinite(total), wide - total, 0), dtype)


def _turns(places: Array) -> list[Array]:
    """The points that come first to their place, those that come second, and so on."""
    by_place = np.argsort(places, kind="stable")
    ordered = places[by_place]
    arrival = np.arange(len(places)) - np.searchsorted(ordered, ordered)
    return np.split(by_place[np.argsort(arrival, kind="stable")], np.cumsum(np.bincount(arrival))[:-1])
