"""How a GPU arranges a scatter whose points may meet, so that every run gives the same result.

Integers that are added, or of which the least or greatest is kept, take atomics. So does the question of which point
is the last. All else is sorted by place: see `segments`. With few points that may meet, a thread takes them in order.
"""

import contextlib
from collections.abc import Callable, Iterator

from schedules import analysis, dtypes, te
from schedules.analysis import Monoid, ceil_div, monoid_of, point_at, total_extent
from schedules.loops import FALSE, TRUE, ZERO, Const, Expr, StageBuilder, cast, select
from targets.gpu.blocks import (
    ENOUGH_BLOCKS,
    LONGEST_IN_ORDER,
    bytes_of,
    combining,
    current_team,
    index,
    shared_out,
)
from targets.gpu.limits import has_atomics
from targets.gpu.segments import Writes, write_sorted

_ITEMS = 8  # Points for each thread, whose loads are in flight together.
_MOST_BLOCKS = 1024
_MOST_BINS = 4096
_POINTS_A_BIN = 2  # For each block, which must clear its own bins and add them up.
_ATOMIC_BITS = {"add": (32, 64), "minimum": (32,), "maximum": (32,)}


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    scatter = analysis.match_scatter(s, stage := s[out])
    assert scatter is not None
    team, ordered, operation = current_team(), total_extent(stage.op.reduce_axis), scatter.operation
    apart = analysis.trip_count([axis for axis in stage.op.axis if isinstance(axis.extent, Const)])
    if team is None or not has_atomics() or apart >= ENOUGH_BLOCKS * team.threads:
        return
    if not analysis.may_exceed(ordered, LONGEST_IN_ORDER):
        return
    is_short = ordered <= LONGEST_IN_ORDER if analysis.may_exceed(-ordered, -LONGEST_IN_ORDER - 1) else FALSE
    is_vast = analysis.may_exceed(te.maximum(total_extent(scatter.points), scatter.keys), 2**30)
    dtype, monoid = stage.destinations[0].dtype, scatter.monoid
    if monoid is not None:
        scatter.drop_remainder()

    def write(b: StageBuilder) -> None:
        writes = Writes(b, team, scatter, "int64" if is_vast else "int32")
        if monoid and dtypes.is_integer(dtype) and dtypes.bits(dtype) in _ATOMIC_BITS.get(str(operation), ()):
            _by_atomics(writes, monoid)
        elif operation == "last" and scatter.term.variables.isdisjoint(stage.op.reduce_axis):
            _write_where(writes, TRUE, lambda key, position: TRUE)  # Points that meet write the same.
        else:
            in_order = is_short | (writes.points >= 2**32) if operation == "last" and is_vast else is_short
            _in_order(writes, in_order)
            (_last_wins if operation == "last" else write_sorted)(writes, ~in_order)

    stage.write_kernels(write)


def _in_order(writes: Writes, wanted: Expr) -> None:
    """A thread for each group of points that may meet."""
    b, op = writes.b, writes.b.stage.op
    if wanted is FALSE:
        return
    groups, points = total_extent(op.axis), total_extent(op.reduce_axis)
    with writes.threads("ordered", groups, wanted) as group, b.loop("point", points) as position:
        writes.take(point_at(op.axis, group) | point_at(op.reduce_axis, position))


@contextlib.contextmanager
def _tiles(
    writes: Writes, label: str, count: Expr, least: Expr, wanted: Expr
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """A launch whose blocks each take at least so many of `count` items. It gives a thread and its range of tiles."""
    b, span = writes.b, writes.team.threads * _ITEMS
    tiles = ceil_div(count, span)
    each = b.size("tiles", te.maximum(ceil_div(tiles, _MOST_BLOCKS), te.maximum(ceil_div(least, span), 1)), 1)
    with b.grid(label, select(wanted, ceil_div(tiles, each), ZERO), writes.team.threads) as (block, thread):
        yield thread, block * each, te.minimum(block * each + each, tiles)


def _combine(
    writes: Writes,
    seat: tuple[Expr, Expr, Expr],
    monoid: Monoid,
    entry: Callable[[Expr], tuple[Expr, Expr]],
    flush: Callable[[Expr, Expr], None],
) -> None:
    """Passes the key and the term of each of a thread's items to `flush`, with runs of one key joined."""
    b, threads, (thread, first, last) = writes.b, writes.team.threads, seat
    with combining(b, monoid, "int64", flush) as take, b.loop("tile", last, start=first) as tile:
        keys, terms = b.local("keys", "int64", _ITEMS), b.local("terms", monoid.identity[0].dtype, _ITEMS)
        with b.loop("item", _ITEMS, "unrolled") as item:
            keys[item], terms[item] = entry((tile * _ITEMS + item) * threads + thread)
        with b.loop("item", _ITEMS, "unrolled") as item:
            take(keys[item], terms[item])


def _by_atomics(writes: Writes, monoid: Monoid) -> None:
    """With few places, as in a histogram, each block first gathers its own totals in shared memory."""
    b, scatter, threads, columns = writes.b, writes.scatter, writes.team.threads, writes.columns
    count, size, (identity,) = writes.points * columns, scatter.keys * columns, monoid.identity
    operation, most = (
        str(scatter.operation),
        min(_MOST_BINS, writes.team.shared_bytes // bytes_of([identity.dtype])),
    )
    is_private = (size <= most) & (count >= 2 * _POINTS_A_BIN * size)

    def entry(item: Expr) -> tuple[Expr, Expr]:
        position, column = writes.parted(item, writes.points)
        key, is_good = writes.key(point := writes.point(position, column), item < count)
        (term,) = b.evaluate(b.stage, [scatter.term], point, where=item < count)
        return select(is_good, writes.joined(key, column, scatter.keys), index(-1)), term

    def to_place(at: Expr, total: Expr) -> None:
        b.atomic(operation, writes.element(*writes.parted(at, scatter.keys)), total)

    if is_private is not TRUE:
        with _tiles(writes, "atomics", count, ZERO, ~is_private) as seat:
            _combine(writes, seat, monoid, entry, to_place)
    if is_private is not FALSE:
        with _tiles(writes, "bins", count, _POINTS_A_BIN * size, is_private) as seat:
            bins = b.shared("bins", identity.dtype, int(size) if isinstance(size, Const) else most)
            with shared_out(b, "bin", size, seat[0], threads) as at:
                bins[at] = identity
            b.barrier()
            _combine(writes, seat, monoid, entry, lambda at, total: b.atomic(operation, bins[at], total))
            b.barrier()
            with shared_out(b, "bin", size, seat[0], threads) as at, b.when(bins[at] != identity):
                to_place(at, bins[at])


def _last_wins(writes: Writes, wanted: Expr) -> None:
    """Each key keeps the greatest position that names it, and only the point at that position writes."""
    b, points, keys = writes.b, writes.points, writes.scatter.keys
    winners = b.temporary("winners", "uint32", (select(wanted, keys, ZERO),))
    with writes.threads("clear", te.minimum(points, keys), wanted) as at:  # Whichever are fewer.
        key, is_good = writes.key(writes.point(at, ZERO), points < keys)
        with b.when(is_good | (points >= keys)):
            winners[select(points < keys, key, at)] = 0

    def entry(position: Expr) -> tuple[Expr, Expr]:
        key, is_good = writes.key(writes.point(position, ZERO), position < points)
        return select(is_good, key, index(-1)), cast(position, "uint32")

    with _tiles(writes, "claim", points, ZERO, wanted) as seat:
        _combine(
            writes,
            seat,
            monoid_of("maximum", "uint32"),
            entry,
            lambda at, last: b.atomic("maximum", winners[at], last),
        )
    _write_where(writes, wanted, lambda key, position: winners[key] == cast(position, "uint32"))


def _write_where(writes: Writes, wanted: Expr, wins: Callable[[Expr, Expr], Expr]) -> None:
    """A thread for each point of each column, which writes its term if its key and its position win."""
    b = writes.b
    with writes.threads("write", writes.points * writes.columns, wanted) as item:
        position, column = writes.parted(item, writes.points)
        key, is_good = writes.key(point := writes.point(position, column), TRUE)
        (term,) = b.evaluate(b.stage, [writes.scatter.term], point)  # A loser's bad index is reported too.
        with b.when(is_good), b.when(wins(key, position)):
            writes.put(key, column, term)
