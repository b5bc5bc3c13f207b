"""Where the regions and the accumulators of a kernel lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import attrs

from schedules.ir.expr import TRUE, Const, Expr, Var
from schedules.ir.loops import Allocate, Block, Buffer, Load, Store
from schedules.ir.operations import cast
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.lowering.elements import ReadLowering
from schedules.schedule.stage import Stage

LARGEST_UNASKED = 1 << 16
"""Elements. More than this goes to a temporary, unless the schedule named its scope."""


@attrs.frozen(eq=False)
class Loop:
    variable: Var
    extent: Expr
    kind: str


@attrs.frozen(eq=False)
class LoopContext:
    """A point among a kernel's loops."""

    ranges: Ranges
    loops: tuple[Loop, ...] = ()

    def inside(self, loop: Loop) -> LoopContext:
        return LoopContext(self.ranges.within(loop.variable, 0, loop.extent), (*self.loops, loop))


@attrs.frozen(eq=False)
class Allocation:
    """A buffer, and the indices that pick one thread's part of it if it is a temporary."""

    buffer: Buffer
    prefix: tuple[Expr, ...] = ()
    is_private: bool = True
    """Whether each of a block's threads has its own."""
    rotation: tuple[int, Expr, Expr] | None = None
    """For a circular buffer: the axis, how far it has turned, and its length."""

    def at(self, offsets: Sequence[Expr], mask: Expr = TRUE) -> Load:
        if self.rotation is not None:
            axis, turned, length = self.rotation
            offsets = [*offsets[:axis], (offsets[axis] + turned) % length, *offsets[axis + 1 :]]
        return Load(self.buffer, self.buffer.flat_index([*self.prefix, *offsets]), mask)


def declarations(buffers: Iterable[Buffer]) -> Block:
    """Temporaries have none: the launcher allocates them."""
    return tuple(Allocate(buffer) for buffer in buffers if buffer.scope != "global")


def store(element: Load, value: Expr) -> Store:
    """Writes `value` where `element` is read from."""
    return Store(element.buffer, element.index, cast(value, element.dtype))


@attrs.define
class KernelContext:
    """What the stages of one kernel share."""

    elements: ReadLowering
    order: Mapping[Stage, int]
    sizes: frozenset[Var]
    """The variables that are the same throughout."""
    threads: Mapping[str, Loop]
    """For each thread index that any of its stages binds, a variable that is that index, and a bound on it."""
    is_gpu: bool
    """Whether any loop is bound to blocks or threads. Lowering knows no target."""
    temporaries: list[Buffer] = attrs.field(factory=list)

    def storage(
        self,
        name: str,
        dtype: str,
        extents: Sequence[Expr],
        place: LoopContext,
        *,
        scope: str = "global",
        alignments: Mapping[int, tuple[int, int]] | None = None,
        is_accumulator: bool = False,
    ) -> Allocation:
        """On the stack or in shared memory if its size has a bound; else a temporary with a part for each thread."""
        bounds = [place.ranges.interval(extent)[1] for extent in extents]
        is_fixed = all(isinstance(extent, Const) for extent in extents)
        is_private = scope != "shared"
        most = LARGEST_UNASKED // 16 if self.is_gpu else LARGEST_UNASKED
        if (is_fixed and scope != "global") or math.prod(max(bound, 1) for bound in bounds) <= most:
            shape = [max(int(bound), 1) for bound in bounds]
            strides = tuple(map(convert, _strides(shape, alignments))) if alignments else None
            scope = "local" if is_private else scope
            buffer = Buffer(name, dtype, tuple(map(convert, shape)), strides, scope, is_accumulator)
            return Allocation(buffer, (), is_private)
        apart = [loop for loop in place.loops if loop.kind.startswith(("parallel", "vectorized", "block"))]
        apart += self.threads.values() if is_private else []
        parted = (*(loop.extent for loop in apart), *extents)
        whole = Buffer(name, dtype, parted, is_accumulator=is_accumulator)
        self.temporaries.append(whole)
        return Allocation(whole, tuple(loop.variable for loop in apart), is_private)


def _strides(shape: Sequence[int], alignments: Mapping[int, tuple[int, int]]) -> list[int]:
    strides, stride = [], 1
    for axis in reversed(range(len(shape))):
        factor, offset = alignments.get(axis, (1, 0))
        strides.append(stride := stride + (offset - stride) % factor)
        stride *= shape[axis]
    return strides[::-1]
