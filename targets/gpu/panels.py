"""Brings the operands of one side of a contraction into shared memory, several steps ahead of their use.

A *line* is a row of the first side or a column of the second. A panel keeps its operands as they lie in global memory,
along the terms or along the lines, so that a run of 16 bytes is one copy. Each of its rows is padded by 16 bytes. Any
eight rows then start in different banks.

A *swizzled* panel has no padding. Its rows are cut into bands of 128 bytes, in which each run of 16 is moved to the
place that is its own xor its row's.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from schedules import dtypes, te
from schedules.analysis import strides_along
from schedules.loops import (
    Array,
    Call,
    Const,
    Expr,
    Load,
    StageBuilder,
    Var,
    cast,
    conjunction,
    conjuncts,
    constant,
    select,
    substitute,
    walk,
)
from targets import facts
from targets.gpu.tiling import SWIZZLED
from targets.gpu.wide_access import ASYNC, WIDEST, itemsize, position_of, reads_of, runs_along

_SWIZZLE_PERIOD = 1024  # Bytes. The hardware takes a row's number from its address.


@attrs.frozen(eq=False)
class Side:
    """The operands of one side, in the axes of the stage that `Gemm.tile` has made, and how to fetch them."""

    stage: te.Stage
    line: te.Axis
    values: tuple[Expr, ...]
    """What to keep in shared memory for each operand."""
    by_terms: bool
    """Whether terms are neighbours there. If not, lines are."""
    run: int
    """How many neighbours a thread takes."""
    is_wide: bool
    """Whether they are neighbours in global memory too. If not, the neighbours there go to neighbouring threads."""
    is_swizzled: bool = False

    @staticmethod
    def of(stage: te.Stage, line: te.Axis, values: Sequence[Expr], *, may_lie_by_lines: bool) -> "Side":
        (term,), run = stage.op.reduce_axis, run_of(values)
        positions, axes = [position_of(read) for read in reads_of(*values)], (*stage.op.axis, term)
        # What is fetched for each element decides, and not a scale for each line or each term.
        main = [x for x in positions if {line, term} <= x.variables] or positions
        for axis in (term, line) if may_lie_by_lines else (term,):
            if runs_along(main, axis, run, axes):
                return Side(stage, line, tuple(values), axis is term, run, is_wide=True)
        follows_terms = strides_along(values[0], [term])[0] == 1
        return Side(stage, line, tuple(values), True, 1 if follows_terms else run, is_wide=False)

    @property
    def is_async(self) -> bool:
        """Whether its copies can bypass the registers."""
        is_plain = all(isinstance(unpadded(value)[1], te.Read) for value in self.values)
        return self.is_wide and is_plain and "async_copy" in facts().features

    @property
    def least_lines(self) -> int:
        """Those that fill a sector of global memory, if they are neighbours there."""
        return 1 if self.by_terms else 2 * self.run

    @property
    def bytes_a_term(self) -> int:
        return sum(itemsize(value.dtype) for value in self.values)


def run_of(values: Sequence[Expr]) -> int:
    return WIDEST // max(itemsize(value.dtype) for value in values)


def storable(value: Expr) -> Expr:
    """In a type that arrays have, and no narrower than a register."""
    dtype = dtypes.named(dtypes.to_numpy(dtypes.widened(value.dtype)))
    return cast(value, dtype if itemsize(dtype) >= 4 else "int32")


def unpadded(value: Expr) -> tuple[list[Expr], Expr]:
    """The conditions outside which `value` is zero, and what it is inside."""
    conditions: list[Expr] = []
    while isinstance(value, Call) and value.op == "select":
        condition, chosen, otherwise = value.operands
        if not isinstance(otherwise, Const) or otherwise is not constant(0, value.dtype) or condition.reads:
            break
        conditions, value = [*conditions, *conjuncts(condition)], chosen
    return conditions, value


class Panel:
    """`stages` slots of `lines` x `depth` elements for each of a side's operands."""

    def __init__(
        self,
        b: StageBuilder,
        side: Side,
        lines: int,
        depth: int,
        stages: int,
        threads: int,
        *,
        phase: int = 1,
    ) -> None:
        self._b, self.side, self._threads = b, side, threads
        self._rows, self._length = (lines, depth) if side.by_terms else (depth, lines)
        self._units = self._rows * self._length // side.run
        self._trips = -(-self._units // threads)
        self.arrays: list[Array] = []
        for value in side.values:
            name, padded = f"{reads_of(value)[0].tensor.name}.shared", self._length + run_of([value])
            shape = (
                (self._length // SWIZZLED, self._rows, SWIZZLED) if side.is_swizzled else (self._rows, padded)
            )
            alignment = _SWIZZLE_PERIOD if side.is_swizzled else WIDEST
            self.arrays.append(b.shared(name, value.dtype, stages, *shape, phase=phase, alignment=alignment))

    def at(self, slot: Expr, line: Expr, term: Expr) -> tuple[Expr, Expr, Expr]:
        """The slot of an element, its row and its place in that. Without a swizzle, they index `arrays`."""
        return (slot, line, term) if self.side.by_terms else (slot, term, line)

    @contextlib.contextmanager
    def filling(
        self, thread: Expr, slot: Expr, corner: Mapping[Expr, Expr], is_wanted: Expr
    ) -> Iterator[None]:
        """Starts to fill a slot from the point `corner` on. What needs registers lands after the block inside."""
        b, side, trip, lane = self._b, self.side, Var("trip"), Var("lane")
        (term,), unit = side.stage.op.reduce_axis, trip * self._threads + thread
        row, chunk = self._place(unit)
        along, across = chunk * side.run + lane, row if side.by_terms else self._term_of(row)
        offsets = (across, along) if side.by_terms else (along, across)
        point = {**corner, side.line: corner[side.line] + offsets[0], term: corner[term] + offsets[1]}
        is_inside = (point[side.line] < side.line.extent) & (point[term] < term.extent)
        found = b.evaluate(side.stage, side.values, point, where=is_inside)
        values = [_zero_outside(value, is_inside) for value in found]

        @contextlib.contextmanager
        def each(kind: str = "unrolled") -> Iterator[Callable[[Expr], Expr]]:
            with (
                b.when(is_wanted),
                b.loop("unit", self._trips, "unrolled") as outer,
                b.when(substitute(unit, {trip: outer}) < self._units),
                b.loop("lane", side.run, kind) as inner,
            ):
                yield lambda value: substitute(value, {trip: outer, lane: inner})

        def store(kept: Sequence[Expr], kind: str) -> None:
            for array, value in zip(self.arrays, kept, strict=True):
                with each(kind) as placed:
                    array[slot, *map(placed, self._stored_at(row, chunk, lane))] = placed(value)

        if side.is_async:
            store(values, ASYNC)
            yield
            return
        held: dict[Expr, Expr] = {}
        for load in _outermost_loads(values):
            registers: Array = b.local(f"{load.buffer.name}.next", load.dtype, self._trips, side.run)
            held[load] = registers[trip, lane]
            with each() as placed:
                registers[placed(trip), placed(lane)] = placed(load)
        yield
        store([substitute(value, held) for value in values], "unrolled")

    def _stored_at(self, row: Expr, chunk: Expr, lane: Expr) -> tuple[Expr, ...]:
        along = chunk * self.side.run + lane
        if not self.side.is_swizzled:
            return row, along
        run, within = (chunk, lane) if self.side.run == 8 else (along // 8, along % 8)
        return run // 8, row, (run % 8 ^ row % 8) % 8 * 8 + within

    def _place(self, unit: Expr) -> tuple[Expr, Expr]:
        """The row of a thread's run, and the number of that run within it."""
        side, chunks = self.side, self._length // self.side.run
        if not side.is_wide and side.run > 1:
            return unit % self._rows, unit // self._rows
        row, pieces = unit // chunks, self._length * itemsize(side.values[0].dtype) // WIDEST
        if pieces in (2, 4) and self._rows % 8 == 0:  # The rows that are stored together then share no bank.
            together = 8 // pieces
            row = row // 8 * 8 + row % together * pieces + row % 8 // together
        return row, unit % chunks

    def _term_of(self, row: Expr) -> Expr:
        """Bytes are transposed in pairs, so their rows are in the order that brings four terms together."""
        if itemsize(self.side.values[0].dtype) > 1:
            return row
        return row // 16 * 16 + row % 8 // 2 * 4 + row % 16 // 8 * 2 + row % 2


def _zero_outside(value: Expr, is_inside: Expr) -> Expr:
    conditions, inner = unpadded(value)
    if isinstance(inner, Load):
        return Load(inner.buffer, inner.index, conjunction(conjuncts(conjunction([*conditions, inner.mask]))))
    return select(is_inside, value, constant(0, value.dtype))


def _outermost_loads(values: Sequence[Expr]) -> list[Load]:
    found: dict[Load, None] = {}

    def is_settled(node: Expr) -> bool:
        if isinstance(node, Load):
            found[node] = None
        return isinstance(node, Load) or not node.reads

    list(walk(*values, skip=is_settled))
    return list(found)
