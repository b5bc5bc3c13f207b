"""What the blocks of a contraction and of attention have in common: the pipeline, and the way out for the results."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from schedules import dtypes, te
from schedules.analysis import Contraction, Gemm, ceil_div, low_estimate, may_exceed, new_axis, total_extent
from schedules.loops import MOST_BLOCKS, ZERO, Array, Const, Expr, StageBuilder, cast, select, substitute
from targets import facts
from targets.gpu.multipliers import Multiplier, Share
from targets.gpu.panels import Panel
from targets.gpu.tiling import WARP, Tile, cores, power_above
from targets.gpu.wide_access import itemsize, position_of, runs_along

_RUN = 4
_LONGEST_PLAIN_SUM = 1 << 14

Point = Mapping[Expr, Expr]


def as_matrices(
    product: Contraction, gemm: Gemm, reads: Mapping[Expr, Expr], block: tuple[int, int, int] | None = None
) -> Contraction:
    """Adds a stage that is the same contraction with one axis each for the rows, the columns and the terms."""
    row, column = new_axis("row", gemm.m), new_axis("column", gemm.n)
    stage = gemm.tile([row], [column], reads, new_axis("term", gemm.k, reduces=True), block=block)
    return Contraction(product.schedule, stage, ((row,), (column,)), stage.op.reduction.sources)


@attrs.frozen(eq=False)
class Warp:
    """Where a thread's warp stands in its block's tile."""

    tile: Tile
    thread: Expr

    @property
    def slice(self) -> Expr:
        return self.thread // (WARP * math.prod(self.tile.warps))

    def lines(self, side: int) -> int:
        return (self.tile.height, self.tile.width)[side] // self.tile.warps[side]

    def first(self, side: int) -> Expr:
        number = self.thread // (WARP * (1 if side else self.tile.warps[1]))
        return number % self.tile.warps[side] * self.lines(side)

    def share(self, side: int, panel: Panel, slot: Expr) -> Share:
        return Share(panel, slot, self.first(side), self.lines(side))

    def line(self, multiplier: Multiplier, side: int, index: Expr) -> Expr:
        """Where in the tile the thread's own line with this index is."""
        return self.first(side) + multiplier.line(side, self.lines(side), self.thread, index)


def accumulators(b: StageBuilder, name: str, starts: Sequence[Expr], *shape: int) -> list[Array]:
    """For each of `starts`, local memory that is filled with it."""
    arrays = [b.local(name, dtypes.widened(start.dtype), *shape, is_accumulator=True) for start in starts]
    with b.unrolled(**dict(zip("ijk", shape, strict=False))) as at:
        for array, start in zip(arrays, starts, strict=True):
            array[at] = cast(start, array.dtype)
    return arrays


def identities(combiner: te.Combiner) -> list[Expr]:
    """In the types of its accumulators."""
    return [cast(x, total.dtype) for x, total in zip(combiner.identities, combiner.left, strict=True)]


def is_long_sum(combiner: te.Combiner, terms: Expr) -> bool:
    """Whether staying exact is worth two more sets of accumulators."""
    is_float_sum = combiner.is_additive and all(dtypes.is_float(total.dtype) for total in combiner.left)
    return is_float_sum and may_exceed(terms, _LONGEST_PLAIN_SUM)


class Accumulators:
    """A thread's accumulators of one reduction. A long sum takes each step apart, and adds those by Kahan's method."""

    def __init__(
        self, b: StageBuilder, name: str, starts: Sequence[Expr], *shape: int, is_long: bool
    ) -> None:
        self._b, self._starts, self._loops = b, starts, dict(zip("ij", shape, strict=False))
        self.arrays = accumulators(b, name, starts, *shape)
        self.lost = accumulators(b, "lost", starts, *shape) if is_long else []

    @contextlib.contextmanager
    def step(self) -> Iterator[list[Array]]:
        """Gives the arrays to which a step's terms are to be joined."""
        if not self.lost:
            yield self.arrays
            return
        yield (parts := accumulators(self._b, "part", self._starts, *self._loops.values()))
        with self._b.unrolled(**self._loops) as at:
            for total, lost, part in zip(self.arrays, self.lost, parts, strict=True):
                self._b.add_compensated(total[at], lost[at], part[at])


def from_initial(combiner: te.Combiner, initial: Sequence[Expr], totals: Sequence[Expr]) -> Sequence[Expr]:
    """A reduction's results, given `totals` that started from the identities."""
    starts = [cast(start, total.dtype) for start, total in zip(initial, totals, strict=True)]
    is_same = all(a is b for a, b in zip(starts, identities(combiner), strict=True))
    return totals if is_same else combiner.join(starts, totals)


def results_of(product: Contraction, totals: Sequence[Expr]) -> dict[te.Tensor, Expr]:
    """The element of each tensor of a stage from `as_matrices`."""
    results = from_initial(product.reduction.combiner, product.reduction.initial, totals)
    return {x: cast(result, x.dtype) for x, result in zip(product.stage.destinations, results, strict=True)}


def finish(b: StageBuilder, gemm: Gemm, at: Sequence[Expr], held: Mapping[te.Tensor, Expr]) -> None:
    """Applies the epilogue at some indices of the batch, a row and a column, and stores what it gives."""
    point = gemm.epilogue_point(at)
    b.store(b.evaluate(b.stage, b.stage.op.body, point, held=held), point)


def live_steps(
    b: StageBuilder, stage: te.Stage, corner: Point, depth: int, part: Expr, parts: Expr
) -> tuple[Expr, Expr]:
    """The first step of one part of a tile's reduction, and how many it has that no mask rules out."""
    steps = ceil_div(stage.op.reduce_axis[0].extent, depth)
    share = b.size("steps", (steps + parts - 1) // parts)
    first, stop = part * share, te.minimum(part * share + share, steps)
    for _, *ends in stage.op.spans:
        start, end = b.evaluate(stage, ends, corner)
        first, stop = te.maximum(first, start // depth), te.minimum(stop, ceil_div(end, depth))
    # A pipeline of fewer than none would skip its first trip, which awaits the copies that were started before it.
    count = te.maximum(stop - first, 0)
    return (
        (_held(b, "first", first, steps), _held(b, "steps", count, steps))
        if stage.op.spans
        else (first, count)
    )


def _held(b: StageBuilder, name: str, value: Expr, most: Expr) -> Expr:
    """An index from memory, read once. The compiler would read it again after each copy that the pipeline starts."""
    held = b.let(name, cast(value, "int32" if isinstance(most, Const) and most.value < 2**30 else "int64"))
    return te.minimum(te.maximum(cast(held, dtypes.INDEX), 0), most)


def commit_copies(b: StageBuilder) -> None:
    """Ends a group of asynchronous copies."""
    if "async_copy" in facts().features:
        b.call("commit_copies")


@contextlib.contextmanager
def pipeline(
    b: StageBuilder, warp: Warp, corners: Mapping[Panel, Callable[[Expr], Point]], first: Expr, steps: Expr
) -> Iterator[tuple[Expr, Expr]]:
    """The loop over the steps. Each trip starts to fetch one, and gives the oldest: its first term, and its slot.

    `corners` gives the point at which each panel starts, from a step's first term.
    """
    stages, depth, ahead = warp.tile.stages, warp.tile.depth, warp.tile.stages - 1 - warp.tile.lag
    with b.loop("trip", steps + ahead) as trip, contextlib.ExitStack() as fills:
        if "async_copy" in facts().features:
            b.call(f"await_copies{ahead - 1}")
        if warp.tile.by_warpgroups:
            b.call("publish_panels")
        b.barrier()
        for panel, corner in corners.items():
            fills.enter_context(
                panel.filling(warp.thread, trip % stages, corner((first + trip) * depth), trip < steps)
            )
        commit_copies(b)
        with b.when(trip >= ahead):
            yield (first + trip - ahead) * depth, (trip + stages - ahead) % stages


class Staging:
    """Takes a tile's results through shared memory, in place of the panels, and in passes if they need more room.

    The slices of a block meet there, and neighbouring threads leave with neighbouring columns.
    """

    def __init__(self, b: StageBuilder, gemm: Gemm, multiplier: Multiplier, warp: Warp, room: int) -> None:
        self._b, self._multiplier, self._warp = b, multiplier, warp
        tile, totals, axes = (
            warp.tile,
            multiplier.product.reduction.combiner.left,
            multiplier.product.stage.op.axis,
        )
        # So that the rows which a warp stores together start in different banks.
        pitch = tile.width + (16 if multiplier.lanes[1] == multiplier.run(1, warp.lines(1)) else 8)
        whole = tile.slices * tile.height * pitch * sum(itemsize(total.dtype) for total in totals)
        self._height = tile.height // min(power_above(-(-whole // room)), tile.warps[0])
        name = multiplier.product.stage.op.name
        self._arrays = [b.shared(name, x.dtype, tile.slices, self._height, pitch, phase=2) for x in totals]
        place = [substitute(index, gemm.epilogue_point(axes)) for index in b.stage.op.indices]
        self._run = (
            _RUN if runs_along([position_of(b.stage.destinations[0][place])], axes[-1], _RUN, axes) else 1
        )

    @contextlib.contextmanager
    def passes(self, totals: Sequence[Array]) -> Iterator[Expr]:
        """Gives the first row of each pass, once its results can be read."""
        b, warp, (height, width) = self._b, self._warp, map(int, totals[0].shape)
        run = self._multiplier.run(1, warp.lines(1))
        with b.loop("pass", warp.tile.height // self._height) as turn:
            b.barrier()
            for total, array in zip(totals, self._arrays, strict=True):
                is_now = warp.first(0) // self._height == turn
                with b.when(is_now), b.unrolled(i=height, j=width // run, lane=run) as (i, j, lane):
                    row, column = (
                        warp.line(self._multiplier, 0, i),
                        warp.line(self._multiplier, 1, j * run + lane),
                    )
                    array[warp.slice, row % self._height, column] = total[i, j * run + lane]
            b.barrier()
            yield turn * self._height

    @contextlib.contextmanager
    def results(self, corner: Point, top: Expr) -> Iterator[tuple[Expr, Expr, Sequence[Expr]]]:
        """The loops over a thread's share of the pass that starts at `top`. Gives a row, a column and their totals."""
        b, tile, run, product = self._b, self._warp.tile, self._run, self._multiplier.product
        (rows,), (columns,) = product.sides
        units = self._height * tile.width // run
        with b.loop("unit", -(-units // tile.threads)) as trip:
            unit = trip * tile.threads + self._warp.thread
            with b.when(unit < units), b.unrolled(lane=run) as (lane,):
                i, j = unit // (tile.width // run), unit % (tile.width // run) * run + lane
                row, column = corner[rows] + top + i, corner[columns] + j
                found: list[Sequence[Expr]] = [
                    [x[own, i, j] for x in self._arrays] for own in range(tile.slices)
                ]
                with b.when((row < rows.extent) & (column < columns.extent)):
                    yield row, column, functools.reduce(product.reduction.combiner.join, found)


@contextlib.contextmanager
def joining(b: StageBuilder, parts: Expr, axes: Sequence[te.Axis]) -> Iterator[Expr]:
    """The kernel that runs if there are several `parts`, with a thread for each point of `axes`. Gives its number."""
    threads = min(WARP if low_estimate(total_extent(axes)) < 128 * cores() else 128, facts().max_num_threads)
    count = b.size("blocks", select(parts > 1, ceil_div(total_extent(axes), threads), ZERO), 0, MOST_BLOCKS)
    with (
        b.grid("parts", count, threads) as (block, thread),
        b.when(block * threads + thread < total_extent(axes)),
    ):
        yield block * threads + thread
