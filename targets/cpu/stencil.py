"""How the CPU arranges a stencil's stages: as windows of a few rows, which slide down overlapped tiles.

Each thread takes a tile, and every stage computes one new row of it for each row of the result. So what passes
between the stages stays in the cache, and only the rows above a tile and the columns beside it are computed twice.
"""

import functools
import math
from collections.abc import Callable

from schedules import analysis, dtypes, knob
from schedules.analysis import Stencil, Window, trip_count
from schedules.loops import Const, Expr
from schedules.te import Axis, Schedule, Stage, Tensor
from targets import facts
from targets.cpu.injective import MOST_CHANNELS, vector_runs
from targets.cpu.widths import lanes_for, second_cache

_MOST_UNROLLED_TERMS = 32
_READING_COST = 3  # What `analysis.cost` gives a stage that only reads an element.
_STORING_COST = 4  # In additions, of keeping an element in the cache instead of computing it again.
_FEWEST_PIXELS = 1024
_TILES_A_CORE = 4
_ROWS_A_ROW_OF_OVERLAP = 12
_WIDEST_TILE = 2048
_MOST_BYTES = 1 << 20  # Of all the windows, which lie on the stack.


def arrange(s: Schedule, out: Tensor) -> None:
    stencil = analysis.match_stencil(s, consumer := s[out])
    if stencil is None:
        return
    for stage in (consumer, *stencil.members):
        _write_out(s, stage, _MOST_UNROLLED_TERMS)
    stored = _inline_cheap_members(s, stencil)
    if not stored and consumer.op.reduction is None:
        return
    if stencil.row_axis:
        _slide(s, stencil, stored)
        return
    tiles, points = consumer.split(consumer.op.axis[0], _WIDEST_TILE)
    _vectorize_rows(s, consumer, 0, points)
    consumer.parallel(tiles)
    for member in stored:
        stencil.attach(member, tiles, [(tiles * points.extent, trip_count([points]))])
        _vectorize_rows(s, member, 0, member.op.axis[0])


def write_out_mixing(s: Schedule, stage: Stage) -> bool:
    """Takes a contraction that only mixes a pixel's few channels, as a colour matrix does, and would waste a tile."""
    *pixels, channels = stage.op.axis
    is_plain = stage.mask is None and not stage.block_rank and stage.op.time is None
    is_tiny = isinstance(channels.extent, Const) and trip_count([channels]) <= MOST_CHANNELS
    if not (
        is_plain and is_tiny and trip_count(pixels) >= _FEWEST_PIXELS and _write_out(s, stage, MOST_CHANNELS)
    ):
        return False
    match analysis.readers_of(s)[stage]:
        case [(reader, read)] if read is not None and analysis.is_unscheduled(reader) and not stage.is_output:
            if reader.op.reduction is None:
                stage.compute_inline()
    return True


def _write_out(s: Schedule, stage: Stage, most_terms: int) -> bool:
    """Makes an elementwise stage of a reduction, if it has so few terms."""
    ranges = [bound for axis in stage.op.reduce_axis for bound in (axis.start, axis.extent)]
    is_short = (
        all(isinstance(bound, Const) for bound in ranges) and trip_count(stage.op.reduce_axis) <= most_terms
    )
    if ranges and is_short:
        analysis.unroll_reduction(s, stage, has_fma=not facts().features.isdisjoint(("fma", "neon")))
    return bool(ranges) and is_short


def _inline_cheap_members(s: Schedule, stencil: Stencil) -> dict[Stage, list[Window | None]]:
    """Gives the others. Fewer are inlined than the fuser chose to, since a window is cheaper to keep than an array."""
    for member in stencil.members:
        member.compute_root()
    stored: dict[Stage, list[Window | None]] = {}
    for member, windows in stencil.members.items():
        copies = sum(
            trip_count(reader.op.reduce_axis)
            for reader in (stencil.consumer, *stored)
            for read in analysis.stored_reads(s, reader)
            if read.tensor in member.destinations
        )
        repeated = (copies - 1) * (analysis.cost(member.op.body) - _READING_COST)
        if member.inlining_obstacle() is None and member not in stencil.stored and repeated <= _STORING_COST:
            member.compute_inline()
        else:
            stored[member] = windows
    return stored


def _slide(s: Schedule, stencil: Stencil, stored: dict[Stage, list[Window | None]]) -> None:
    """The windows slide along the outermost axis on which they overlap, and the next axis is cut to fit the cache."""
    consumer, row_axis = stencil.consumer, stencil.row_axis
    overlaps = [
        max((window.length(1) - 1 for windows in stored.values() if (window := windows[place])), default=0)
        for place in range(row_axis)
    ]
    down = next((place for place, overlap in enumerate(overlaps) if overlap), row_axis - 1)
    *outer, rows, columns = consumer.op.axis[: down + 2]
    window_bytes = functools.partial(_window_bytes, stored, down, row_axis)
    width = _tile_width(stored, down, columns, window_bytes)
    is_bounded = all(
        isinstance(axis.extent, Const) for member in stored for axis in member.op.axis[down + 2 :]
    )
    if not is_bounded or window_bytes(width) > (_MOST_BYTES if width is None else _room()):
        # The earliest has the widest window. It is left to end a stencil of its own.
        member, _ = stored.popitem()
        if not is_bounded and analysis.is_heavy(member):
            reason = f"a size of it after the first {down + 2} varies between calls"
            member.refuse(
                "sliding window", reason, "Fix that size, as with int(size), which compiles for each value."
            )
        if stored or consumer.op.reduction is not None:
            _slide(s, stencil, stored)
        return
    blocks: list[tuple[Expr, int]] = [(axis, 1) for axis in (*outer, rows)]
    if width is not None:
        tiles, columns = consumer.split(columns, width)
        outer.append(tiles)
        blocks.append((tiles * columns.extent, trip_count([columns])))
    strips, rows = consumer.split(rows, _tile_height(rows, overlaps[down], trip_count(outer)))
    consumer.reorder(*outer, strips, rows, columns)
    consumer.parallel(consumer.fuse(*outer, strips))
    _vectorize_rows(s, consumer, row_axis, columns if down + 1 == row_axis else consumer.op.axis[row_axis])
    for member in stored:
        stencil.attach(member, rows, blocks)
        member.slide()
        member.set_scope("local")
        member.storage_align(member.op.axis[row_axis - 1], _lanes(member), 0)
        _vectorize_rows(s, member, row_axis, member.op.axis[row_axis])


def _tile_width(
    stored: dict[Stage, list[Window | None]],
    down: int,
    columns: Axis,
    window_bytes: Callable[[int | None], int],
) -> int | None:
    """None for the whole axis. One of varying length is cut, so that the windows have a fixed size."""
    across = [window for windows in stored.values() if (window := windows[down + 1])]
    if not across or len(across) < len(stored):
        return None
    if isinstance(columns.extent, Const) and window_bytes(None) <= _room():
        return None
    if not isinstance(columns.extent, Const) and any(member.op.reduce_axis for member in stored):
        return None  # Its loops would run on, with every lane masked, to the end of the last tile.
    width, least = _WIDEST_TILE, 4 * max(window.length(2) for window in across)
    while width >= 2 * least and (window_bytes(width) > _room() or width >= 2 * trip_count([columns])):
        width //= 2
    return width


def _room() -> int:
    return min(second_cache(facts()) * 3 // 4, _MOST_BYTES)


def _tile_height(rows: Axis, overlap: int, others: int) -> int:
    """Enough that the overlap costs little, unless the threads would then have too few tiles."""
    strips = math.ceil(_TILES_A_CORE * facts().cores / others)
    height = min(
        max(_ROWS_A_ROW_OF_OVERLAP * overlap, 8), max(math.ceil(trip_count([rows]) / strips), 2 * overlap, 1)
    )
    return knob("stencil rows", (height, 2 * height, max(height // 2, 1)))


def _window_bytes(
    stored: dict[Stage, list[Window | None]], down: int, row_axis: int, width: int | None
) -> int:
    total = 0
    for member, windows in stored.items():
        tall, wide = windows[down : down + 2]
        assert tall is not None
        columns = wide.length(width) if wide and width else trip_count([member.op.axis[down + 1]])
        extents = [tall.length(1), columns, *(trip_count([axis]) for axis in member.op.axis[down + 2 :])]
        rows, lanes = math.prod(extents[: row_axis - down]), _lanes(member)
        points = rows * -(-math.prod(extents[row_axis - down :]) // lanes) * lanes
        total += points * sum(dtypes.bits(tensor.dtype) for tensor in member.destinations) // 8
    return total


def _lanes(member: Stage) -> int:
    """A window's rows are padded to a multiple of this."""
    return lanes_for([member.op.body[0].dtype], facts())


def _vectorize_rows(s: Schedule, stage: Stage, row_axis: int, row: Axis) -> None:
    """`row` is the loop along the stage's rows, which is their axis or one tile of it."""
    axes, lanes = list(stage.op.axis[row_axis:]), lanes_for([value.dtype for value in stage.op.body], facts())
    runs, channels = vector_runs(analysis.access_pattern(s, stage), axes, lanes)
    inner = stage.fuse(*(row if axis is axes[0] else axis for axis in runs[-1]))
    if stage.op.reduction is None:
        for axis in channels:
            stage.unroll(axis)
    else:  # Several vectors of accumulators, since each step waits for the one before it.
        tiles, inner = stage.split(inner, 4 * lanes, exact=True)
        stage.reorder(tiles, *channels, *stage.op.reduce_axis, inner)
    stage.vectorize(inner)
