"""Takes the inputs that lie across the output through shared memory, so that both are walked along their rows."""

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from schedules import te
from schedules.analysis import (
    access_pattern,
    ceil_div,
    expanded,
    point_at,
    total_extent,
    trip_count,
)
from schedules.loops import (
    ONE,
    Const,
    Expr,
    Polynomial,
    StageBuilder,
    Var,
    conjunction,
    constant,
    select,
    substitute,
)
from targets import facts
from targets.gpu.tiling import cores, power_of_two
from targets.gpu.wide_access import itemsize, reads_of

_THREADS = 256
_SIDE, _ELEMENTS = 64, 4096
_FEWEST_ELEMENTS = 1 << 14


def arrange(s: te.Schedule, stage: te.Stage) -> bool:
    """Whether the elementwise `stage` transposes enough to be arranged here."""
    pattern = access_pattern(s, stage)
    axes = [axis for axis in pattern.in_memory_order(stage.op.axis) if axis.extent is not ONE]
    if type(stage.op) is not te.ComputeOp or len(axes) < 2 or trip_count(axes) < _FEWEST_ELEMENTS:
        return False
    first = pattern.crossing(axes[-1], axes[:-1])
    if first is None or any(reads_of(*read.operands) for read, _ in pattern.reads):
        return False
    crossing = {
        read: at for read, at in pattern.reads if _step(at, first) in (1, -1) and axes[-1] in at.variables
    }
    inner = _run_from(axes[-1], [axis for axis in axes if axis is not first], pattern.write)
    across = _run_from(
        first, [axis for axis in axes if axis not in set(inner)], next(iter(crossing.values()))
    )
    most = facts().max_shared_memory_per_block // (2 * sum(itemsize(read.dtype) for read in crossing))
    elements = power_of_two(min(max(trip_count(axes) // (2 * cores()), _ELEMENTS // 4), _ELEMENTS, most))
    if elements < _ELEMENTS // 4:
        return False
    batch = [axis for axis in stage.op.axis if axis not in {*inner, *across}]
    threads = power_of_two(min(_THREADS, facts().max_num_threads))
    body = expanded(s, stage.op.body)
    stage.write_kernels(
        _Tiles(body, list(crossing), batch, (across, inner), _sides(across, inner, elements), threads).write
    )
    return True


def _step(position: Polynomial, axis: te.Axis) -> int | None:
    line = position.linear_in(axis)
    return None if line is None else line[0].constant


def _run_from(last: te.Axis, axes: Sequence[te.Axis], position: Polynomial) -> list[te.Axis]:
    """`last`, and before it those of `axes` along which `position` goes on with no gap."""
    run = [last]
    while True:
        lines = ((axis, position.linear_in(axis)) for axis in axes if axis not in set(run))
        following = (axis for axis, line in lines if line and line[0] == Polynomial.of(total_extent(run)))
        if (found := next(following, None)) is None:
            return run
        run.insert(0, found)


def _sides(across: Sequence[te.Axis], inner: Sequence[te.Axis], elements: int) -> tuple[int, int]:
    """A short side is taken whole, and the other is then longer."""
    side = _SIDE if elements >= _SIDE**2 else _SIDE // 2
    a, b = (
        int(x) if isinstance(x := total_extent(axes), Const) and x.value <= side else 0
        for axes in (across, inner)
    )
    height = a or power_of_two(elements // (b or side))
    return height, b or power_of_two(elements // height)


@attrs.frozen(eq=False)
class _Tiles:
    body: Sequence[Expr]
    crossing: Sequence[te.Read]
    batch: Sequence[te.Axis]
    axes: tuple[Sequence[te.Axis], Sequence[te.Axis]]
    """Those along which the inputs lie, and those along which the output does."""
    sides: tuple[int, int]
    threads: int

    def write(self, b: StageBuilder) -> None:
        counts = [
            b.size("tiles", ceil_div(total_extent(axes), side), 1)
            for axes, side in zip(self.axes, self.sides, strict=True)
        ]
        with b.grid("tiles", total_extent(self.batch) * counts[0] * counts[1], self.threads) as (
            block,
            thread,
        ):
            batch, corner = (
                block // (counts[0] * counts[1]),
                (block // counts[1] % counts[0], block % counts[1]),
            )
            tiles = [
                b.shared(f"{x.tensor.name}.tile", x.dtype, self.sides[1], self._pitch(x.dtype))
                for x in self.crossing
            ]
            with self._elements(b, thread, batch, corner, along=0) as (at, point):
                for tile, read in zip(tiles, self.crossing, strict=True):
                    # Its condition, if it has one, is tested only later.
                    pairs = zip(read.operands, read.tensor.shape, strict=True)
                    is_inside = conjunction((index >= 0) & (index < size) for index, size in pairs)
                    (tile[at],) = b.evaluate(
                        b.stage, [select(is_inside, read, constant(0, read.dtype))], point
                    )
            b.barrier()
            names = {read: Var(read.tensor.name, read.dtype) for read in self.crossing}
            with self._elements(b, thread, batch, corner, along=1) as (at, point):
                point |= {name: tile[at] for name, tile in zip(names.values(), tiles, strict=True)}
                b.store(b.evaluate(b.stage, [substitute(value, names) for value in self.body], point), point)

    def _pitch(self, dtype: str) -> int:
        """An odd number of words, so that a column lies in all banks."""
        unit = max(4 // itemsize(dtype), 1)
        return (-(-self.sides[0] // unit) | 1) * unit

    @contextlib.contextmanager
    def _elements(
        self, b: StageBuilder, thread: Expr, batch: Expr, corner: Sequence[Expr], *, along: int
    ) -> Iterator[tuple[tuple[Expr, Expr], dict[Expr, Expr]]]:
        """A thread's share of the tile, with its neighbours `along` one side. Gives a place there, and the point."""
        count = self.sides[0] * self.sides[1]
        with b.unrolled(trip=-(-count // self.threads)) as (trip,):
            unit = trip * self.threads + thread
            near, far = unit % self.sides[along], unit // self.sides[along]
            offsets, point, is_inside = (
                (far, near) if along else (near, far),
                point_at(self.batch, batch),
                unit < count,
            )
            for axes, side, tile, offset in zip(self.axes, self.sides, corner, offsets, strict=True):
                point |= point_at(axes, tile * side + offset)
                is_inside &= tile * side + offset < total_extent(axes)
            with b.when(is_inside):
                yield (offsets[1], offsets[0]), point
