"""How the CPU arranges one stage: vectors along the output, and threads across it."""

import math
from collections import Counter

from schedules.analysis import AccessPattern, access_pattern, is_heavy, trip_count
from schedules.loops import ONE, Call, Const
from schedules.te import Axis, Schedule, Stage, Tensor
from targets import facts
from targets.cpu.widths import lanes_for

_ENOUGH_TRIPS = 64  # For threads to share evenly.
_BLOCK = 4096  # Elements of a long row that one trip takes.
LARGEST_SQUARE = 16
_TILE = 64  # The side of a transposition's tile.
_COSTLY = 20
_MOST_CHOICES = 64
MOST_CHANNELS = 4
_MOST_UNROLLED_COST = 2000


def arrange(s: Schedule, out: Tensor) -> None:
    stage = s[out]
    pattern = access_pattern(s, stage)
    axes = pattern.in_memory_order(stage.op.axis)
    if stage.op.reduction is None and trip_count(axes) == 1 and is_heavy(stage):
        stage.refuse(
            "threads or vectors",
            "any two of its writes may go to one place, so they are taken in order",
            "Give it an axis that indexes the result directly, such as one of parts, and reduce over that afterwards.",
        )
    if not axes or len(stage.leaf_iter_vars) != len(axes) + len(stage.op.reduce_axis) or stage.is_arranged:
        return
    lanes, periods = lanes_for([out.dtype], facts()), {} if stage.op.reduce_axis else _periods(pattern)
    if periods and (plain := [axis for axis in axes if axis not in periods]):
        tiles = {axis: stage.split(axis, periods[axis]) for axis in axes if axis in periods}
        around = [tiles[axis][0] if axis in tiles else axis for axis in axes if axis is not plain[-1]]
        phases = [phase for _, phase in tiles.values()]
        stage.reorder(*around, *phases, plain[-1])
        _arrange_choices(stage, [*around, plain[-1]], phases, lanes)
        return
    choices = _choices(pattern, axes[:-1]) if not stage.op.reduce_axis else []
    axes = [axis for axis in axes if axis not in set(choices)]
    stage.reorder(*axes[:-1], *choices, axes[-1])
    if choices:
        _arrange_choices(stage, axes, choices, lanes)
        return
    runs, channels = (pattern.runs(axes), []) if stage.op.reduce_axis else vector_runs(pattern, axes, lanes)
    is_plain = stage.op.reduce_axis or channels
    across = None if is_plain else pattern.crossing(axes[-1], [run[-1] for run in runs[:-1]])
    if across is None and len(runs) > 1 and _is_worth_dividing(pattern, trip_count(runs[-1]), lanes):
        runs[-2:] = [runs[-2] + runs[-1]]
    *outer, inner = (stage.fuse(*run) for run in runs)

    if across is not None:
        place = next(at for at, run in enumerate(runs) if run[-1] is across)
        outer[place], rows = stage.split(outer[place], _TILE)
        columns, inner = stage.split(inner, _TILE)
        # Squares of a vector's width are transposed in registers.
        side = min(lanes, LARGEST_SQUARE)
        *squares, rows, inner = stage.tile(rows, inner, side, side)
        stage.reorder(*outer, columns, *squares, rows, inner)
        outer.append(columns)
    elif stage.op.reduce_axis and stage.op.reduction is None and pattern.is_contiguous(axes[-1]):
        # A scatter of rows writes a long run of each, and has a part of the row for each thread.
        width = -(-trip_count([inner]) // (2 * lanes * facts().cores)) * 2 * lanes
        blocks, inner = stage.split(inner, min(width, _BLOCK))
        stage.reorder(*stage.op.reduce_axis, inner)
        outer.append(blocks)
    elif not outer or (trip_count([inner]) > 2 * _BLOCK and not _is_plenty(outer)):
        in_step = lanes if pattern.is_contiguous(axes[-1]) else 1
        blocks, inner = stage.split(inner, in_step if stage.op.reduce_axis else _BLOCK)
        outer.append(blocks)
    share_among_threads(stage, outer)
    if not stage.op.reduce_axis or pattern.is_contiguous(axes[-1]):
        stage.vectorize(inner)
    for axis in channels:
        stage.unroll(axis)


def vector_runs(pattern: AccessPattern, axes: list[Axis], lanes: int) -> tuple[list[list[Axis]], list[Axis]]:
    """`axes` in groups to fuse, of which the last is for vectors; and the axes to unroll inside that.

    A short last axis, such as a pixel's channels, would leave most lanes idle. It joins its neighbour if the two
    run along memory as one. Otherwise each lane takes a whole pixel, whose channels then share their work.
    """
    runs = pattern.runs(axes)
    row = trip_count(runs[-1])
    if len(runs) < 2 or not is_short(runs[-1], lanes):
        return runs, []
    pixel, channel = (
        next((axis for axis in run[::-1] if axis.extent is not ONE), run[-1]) for run in runs[-2:]
    )
    if row == trip_count([channel]) and pattern.run_together_inside(pixel, channel):
        return [*runs[:-2], runs[-2] + runs[-1]], []
    if row <= MOST_CHANNELS and trip_count(runs[-2]) >= 4 * row and pattern.cost * row <= _MOST_UNROLLED_COST:
        return runs[:-1], runs[-1]
    return runs, []


def is_short(axes: list[Axis], lanes: int) -> bool:
    """Whether vectors along these axes alone would lose much to their tails."""
    count = trip_count(axes)
    return all(isinstance(axis.extent, Const) for axis in axes) and count < 2 * lanes and count % lanes != 0


def _periods(pattern: AccessPattern) -> dict[Axis, int]:
    """For each axis whose short runs choose among formulas of the same elements, the length of a run."""
    quotients = Counter(
        (index.operands[0], int(index.operands[1].value))
        for read, _ in pattern.reads
        for index in read.operands
        if isinstance(index, Call) and index.op == "floor_divide" and isinstance(index.operands[1], Const)
    )
    found = {
        axis: period
        for (axis, period), reads in quotients.items()
        if isinstance(axis, Axis) and axis in pattern.tested and 1 < period <= 8 and reads > 2 * period
    }
    return found if math.prod(found.values()) <= _MOST_CHOICES else {}


def _choices(pattern: AccessPattern, axes: list[Axis]) -> list[Axis]:
    """Short axes that mostly choose among formulas of the same elements."""
    uses = Counter(variable for _, position in pattern.reads for variable in position.variables)
    moving = {variable for variable, count in uses.items() if 4 * count > len(pattern.reads)}
    found = [
        axis
        for axis in axes
        if axis in pattern.tested - moving and isinstance(axis.extent, Const) and 1 < trip_count([axis]) <= 8
    ]
    pays = pattern.cost > _COSTLY and trip_count(found) <= _MOST_CHOICES and len(pattern.reads) > 1
    return found if pays else []


def _arrange_choices(stage: Stage, axes: list[Axis], choices: list[Axis], lanes: int) -> None:
    """Unrolled around one vector, they fold away, and the compiler shares what their formulas have in common."""
    vectors, lane = stage.split(axes[-1], lanes, exact=True)
    stage.reorder(vectors, *choices, lane)
    share_among_threads(stage, [*axes[:-1], vectors])
    for axis in choices:
        stage.unroll(axis)
    stage.vectorize(lane)


def share_among_threads(stage: Stage, outer: list[Axis]) -> Axis:
    """Fuses as few of these adjacent loops as give the threads enough trips, since each costs a division."""
    count = next((count for count in range(1, len(outer)) if _is_plenty(outer[:count])), len(outer))
    stage.parallel(shared := stage.fuse(*outer[:count]))
    return shared


def _is_plenty(axes: list[Axis]) -> bool:
    return trip_count([axis for axis in axes if isinstance(axis.extent, Const)]) >= _ENOUGH_TRIPS


def _is_worth_dividing(pattern: AccessPattern, row: int, lanes: int) -> bool:
    """Whether rows fill so little of a vector that it pays to run across them, finding elements by division."""
    return row <= 2 or (2 * row <= lanes and pattern.cost > _COSTLY)
