"""Scatters by sorting: a stable sort by key makes a segment of the points that meet, still in their own order.

Terms that may be regrouped are then scanned, so a long segment takes no longer than many short ones. For any other
reducer, one thread takes each segment in order.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from schedules import dtypes, te
from schedules.analysis import Monoid, Scatter, ceil_div, point_at, total_extent
from schedules.loops import ONE, ZERO, Expr, Load, StageBuilder, Store, cast, select
from targets.gpu.blocks import Team, index, masked
from targets.gpu.entries import Entries
from targets.gpu.prefixes import Prefixes, write_prefixes
from targets.gpu.sort import write_sort


class Writes:
    """A scatter's points and places by number, for the kernels that `b` writes."""

    def __init__(self, b: StageBuilder, team: Team, scatter: Scatter, position_type: str) -> None:
        self.b, self.team, self.scatter, self.position_type = b, team, scatter, position_type
        self.points, self.columns = total_extent(scatter.points), total_extent(scatter.columns)
        self.has_columns_inside = self.columns is not ONE and b.stage.op.indices[-1] is scatter.columns[-1]

    @contextlib.contextmanager
    def threads(self, label: str, count: Expr, wanted: Expr) -> Iterator[Expr]:
        """A launch with a thread for each of `count` items, if it is `wanted`."""
        b, threads = self.b, self.team.threads
        blocks = select(wanted, ceil_div(count, threads), ZERO)
        with b.grid(label, blocks, threads) as (block, thread), b.when(block * threads + thread < count):
            yield block * threads + thread

    def joined(self, at: Expr, column: Expr, count: Expr) -> Expr:
        """One number for a column and for one of `count` points or keys, in the order of memory."""
        return at * self.columns + column if self.has_columns_inside else column * count + at

    def parted(self, item: Expr, count: Expr) -> tuple[Expr, Expr]:
        """Undoes `joined`."""
        if self.has_columns_inside or self.columns is ONE:
            return item // self.columns, item % self.columns
        return item % count, item // count

    def point(self, position: Expr, column: Expr) -> dict[Expr, Expr]:
        return point_at(self.scatter.points, position) | point_at(self.scatter.columns, column)

    def key(self, point: Mapping[Expr, Expr], where: Expr) -> tuple[Expr, Expr]:
        """With whether it is that of a place. A bad index is reported."""
        indices, is_good = self.b.locate(point, where=where)
        return self.scatter.key_of(indices), is_good

    def element(self, key: Expr, column: Expr) -> Load:
        place = self.scatter.place_of(key, point_at(self.scatter.columns, column))
        return self.b.element(self.b.stage.destinations[0], place)

    def put(self, key: Expr, column: Expr, value: Expr) -> None:
        element = self.element(key, column)
        self.b.add(Store(element.buffer, element.index, cast(value, element.dtype)))

    def take(self, point: Mapping[Expr, Expr]) -> None:
        """Does what the definition does at one point."""
        b = self.b
        indices, is_good = b.locate(point)
        values = [b.let("written", value) for value in b.evaluate(b.stage, b.stage.op.body, point)]
        with b.when(is_good):
            for tensor, value in zip(b.stage.destinations, values, strict=True):
                element = b.element(tensor, indices)
                b.add(Store(element.buffer, element.index, value))


def write_sorted(writes: Writes, wanted: Expr) -> None:
    """Adds the kernels, which are launched only for sizes at which they are `wanted`."""
    monoid = writes.scatter.monoid
    points = _SortedPoints(writes, wanted, carries_terms=monoid is not None and writes.columns is ONE)
    write_sort(writes.b, writes.team, points, wanted)
    if monoid is None:
        _walk(writes, points, wanted)
    else:
        write_prefixes(writes.b, writes.team, _Segments(writes, points, monoid), wanted)


class _SortedPoints(Entries):
    """A key with its point's position, or with its term if there is only one. A bad index takes the key 0."""

    def __init__(self, writes: Writes, wanted: Expr, *, carries_terms: bool) -> None:
        self._writes, self.has_position, scatter = writes, not carries_terms, writes.scatter
        self.rows, self.length, self.count = ONE, writes.points, writes.points
        self.position_type, self.key_type = writes.position_type, f"u{writes.position_type}"
        limits = (256**count for count in range(1, dtypes.bits(self.key_type) // 8))
        self.key_bytes = sum((index(scatter.keys > limit) for limit in limits), start=ONE)
        self.value_types = [self.key_type, *[scatter.term.dtype] * carries_terms]
        shape = (select(wanted, self.length, ZERO),)
        self.keys, self.carried = (writes.b.temporary("sorted", dtype, shape) for dtype in self.types)

    def read(self, row: Expr, position: Expr, where: Expr) -> Sequence[Expr]:
        writes, b = self._writes, self._writes.b
        key, is_good = writes.key(point := writes.point(position, ZERO), where)
        if not self.has_position:
            (position,) = b.evaluate(b.stage, [writes.scatter.term], point, where=where)
        return [cast(select(is_good, key, ZERO), self.key_type), cast(position, self.types[1])]

    def key(self, entry: Sequence[Expr]) -> Expr:
        return entry[0]

    def write(self, row: Expr, place: Expr, entry: Sequence[Expr]) -> None:
        self.keys[place], self.carried[place] = entry


class _Segments(Prefixes):
    """A total is that of the greatest key so far. At a segment's end, it joins what the place holds."""

    def __init__(self, writes: Writes, points: _SortedPoints, inner: Monoid) -> None:
        def join(a: Sequence[Expr], b: Sequence[Expr]) -> Sequence[Expr]:
            totals = zip(inner.join(a[1:], b[1:]), a[1:], b[1:], strict=True)
            picked = [select(a[0] == b[0], both, select(a[0] < b[0], y, x)) for both, x, y in totals]
            return [te.maximum(a[0], b[0]), *picked]

        self._writes, self._points, self._inner = writes, points, inner
        identity = [te.const(0, points.key_type), *inner.identity]
        self.monoid = Monoid(identity, join, lambda total: [total[0], *inner.settled(total[1:])])
        self.columns, self.length, self.is_along = (
            writes.columns,
            writes.points,
            not writes.has_columns_inside,
        )
        self.term_types, self.kept_types = [x.dtype for x in identity[:2]], [x.dtype for x in inner.identity]

    def term(self, column: Expr, step: Expr, where: Expr) -> Sequence[Expr]:
        writes, b, points = self._writes, self._writes.b, self._points
        term = masked(points.carried[step], where)
        if points.has_position:
            (term,) = b.evaluate(
                b.stage, [writes.scatter.term], writes.point(index(term), column), where=where
            )
        return [masked(points.keys[step], where), select(where, term, self._inner.identity[0])]

    def kept(self, before: Sequence[Expr], after: Sequence[Expr]) -> Sequence[Expr]:
        return after[1:]

    def finish(self, column: Expr, step: Expr, kept: Sequence[Expr]) -> None:
        writes, inner, keys, is_last = self._writes, self._inner, self._points.keys, step == self.length - 1
        is_end = is_last | (masked(keys[step + 1], ~is_last) != keys[step])
        with writes.b.when(is_end & (writes.scatter.keys > 0)):
            old = writes.b.let("old", cast(writes.element(index(keys[step]), column), kept[0].dtype))
            writes.put(index(keys[step]), column, inner.settled(inner.join(inner.of(old), kept))[0])


def _walk(writes: Writes, points: _SortedPoints, wanted: Expr) -> None:
    """The thread at the start of each segment finds its end by bisection, and takes its points in turn."""
    b, keys, count = writes.b, points.keys, writes.points
    with writes.threads("segments", count * writes.columns, wanted) as item:
        start, column = writes.parted(item, count)
        with b.when((start == 0) | (masked(keys[start - 1], start > 0) != keys[start])):
            last, leap = b.local("last", "int64"), b.local("leap", "int64")
            halvings = b.size(
                "halvings", sum((index(count > 1 << bit) for bit in range(0, 48, 4)), start=ZERO) * 4
            )
            last[()], leap[()] = start, te.const(1, "int64") << cast(halvings, "int64")
            with b.loop("halving", halvings):
                leap[()] >>= 1
                ahead = index(last[()] + leap[()])
                with b.when((ahead < count) & (masked(keys[ahead], ahead < count) == keys[start])):
                    last[()] += leap[()]
            with b.loop("entry", last[()] + 1, start=start) as entry:
                writes.take(writes.point(index(points.carried[entry]), column))
