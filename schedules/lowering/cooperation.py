"""Lets a block's threads work together: all of them reach each barrier, and they join their partial results."""

import itertools
import math
from collections.abc import Mapping

import attrs

from schedules.errors import ScheduleError
from schedules.ir.expr import ZERO, Call, Const, Expr, Var
from schedules.ir.loops import (
    BARRIER,
    Allocate,
    Block,
    Buffer,
    CooperativeBlock,
    For,
    If,
    JoinThreads,
    Kernel,
    Let,
    Load,
    Statement,
    Store,
    statements,
)
from schedules.ir.operations import conjunction, conjuncts
from schedules.ir.promotion import convert
from schedules.lowering.accumulation import joined
from schedules.schedule.relations import flattened

_SHUFFLED = ("float32", "float64", "int32", "int64", "uint32", "uint64")


def cooperate(kernel: Kernel, warp_size: int) -> Kernel:
    if not _cooperates(kernel.body):
        return kernel
    return attrs.evolve(kernel, body=_Cooperation(kernel, warp_size).block(kernel.body, (), {}))


def _cooperates(block: Block) -> bool:
    return any(isinstance(statement, CooperativeBlock | JoinThreads) for statement in statements(block))


class _Cooperation:
    def __init__(self, kernel: Kernel, warp_size: int) -> None:
        self._kernel, self._warp_size = kernel, warp_size

    def block(self, block: Block, guards: tuple[Expr, ...], tags: Mapping[Var, str]) -> Block:
        """`guards` differ between threads, and are moved in past all that cooperates. `tags` has their variables."""
        result: list[Statement] = []
        for cooperates, group in itertools.groupby(block, key=lambda statement: _cooperates((statement,))):
            run = tuple(group)
            if cooperates:
                result += [lifted for statement in run for lifted in self._statement(statement, guards, tags)]
            else:
                result += [statement for statement in run if isinstance(statement, Allocate)]
                result.append(
                    If(
                        conjunction(guards),
                        tuple(statement for statement in run if not isinstance(statement, Allocate)),
                    )
                )
        return tuple(result)

    def _statement(self, statement: Statement, guards: tuple[Expr, ...], tags: Mapping[Var, str]) -> Block:
        match statement:
            case CooperativeBlock(body, spanned):
                spanning = {thread for thread, tag in tags.items() if spanned is None or tag in spanned}
                return self.block(
                    body, tuple(guard for guard in guards if spanning.isdisjoint(guard.variables)), tags
                )
            case If(condition, then):
                parts = conjuncts(condition)
                own = [part for part in parts if not part.variables.isdisjoint(tags)]
                return (
                    If(
                        conjunction(part for part in parts if part not in set(own)),
                        self.block(then, (*guards, *own), tags),
                    ),
                )
            case For(variable, _, stop, body, kind) if kind.startswith("thread"):
                extent = self._kernel.threads[kind]
                inner = self.block(
                    body, guards if stop is extent else (*guards, variable < stop), {**tags, variable: kind}
                )
                return (attrs.evolve(statement, stop=extent, body=inner),)
            case For(variable, _, stop, body):
                if not stop.variables.isdisjoint(tags):
                    raise ScheduleError(
                        f"In {self._kernel.label!r}, threads would wait for each other inside {variable.name!r}, of "
                        "which they take different numbers of trips. Attach the shared stage further out."
                    )
                return (attrs.evolve(statement, body=self.block(body, guards, tags)),)
        assert isinstance(statement, JoinThreads)
        return self._join(statement)

    def _join(self, join: JoinThreads) -> Block:
        extents = {
            tag: extent
            for tag, extent in sorted(self._kernel.threads.items(), reverse=True)
            if tag.startswith("thread")
        }
        if not all(isinstance(extent, Const) for extent in extents.values()):
            raise ScheduleError(
                f"{self._kernel.label!r} reduces across threads, so it must bind loops of constant length."
            )
        threads = {tag: Var(tag.replace("Idx", "")) for tag in extents}
        along, others = ([tag for tag in extents if (tag in join.tags) == side] for side in (True, False))
        member, group = (
            flattened([threads[tag] for tag in side], [extents[tag] for tag in side])
            for side in (along, others)
        )
        members, groups = (math.prod(int(extents[tag]) for tag in side) for side in (along, others))

        warp, block = self._warp_size, ()
        shuffles = (
            along == ["threadIdx.x"]
            and members * groups % warp == 0
            and (members % warp == 0 or warp % members == 0)
        )
        width = (
            min(members, warp)
            if shuffles and all(buffer.dtype in _SHUFFLED for buffer, _ in join.accumulators)
            else 1
        )
        for distance in (1 << shift for shift in range(width.bit_length() - 1)):
            theirs = [
                Let(
                    Var("theirs", buffer.dtype),
                    Call("shuffle", buffer.dtype, (Load(buffer, index), convert(distance))),
                )
                for buffer, index in join.accumulators
            ]
            block += (*theirs, *joined(join.combiner, join.accumulators, [let.variable for let in theirs]))  # type: ignore[assignment]
        body: Block = block
        if members > width:
            body += _through_shared_memory(join, member, width, members // width, group, groups)
        for tag, thread in threads.items():
            body = (For(thread, ZERO, extents[tag], body, tag),)
        return body


def _through_shared_memory(
    join: JoinThreads, member: Expr, width: int, count: int, group: Expr, groups: int
) -> Block:
    """Each `width` threads hold one of `count` partial results."""
    shape = (convert(groups * count),)
    rows = [
        Buffer(f"{buffer.name}.threads", buffer.dtype, shape, scope="shared")
        for buffer, _ in join.accumulators
    ]
    first, own = group * count, member // width
    published = tuple(
        Store(row, first + own, Load(*place)) for row, place in zip(rows, join.accumulators, strict=True)
    )
    block: Block = (*map(Allocate, rows), BARRIER, If(member % width == 0, published), BARRIER)
    while count > (32 if width > 1 else 4):
        half = 1 << (count - 1).bit_length() - 1
        step = joined(
            join.combiner,
            [(row, first + own) for row in rows],
            [Load(row, first + own + half) for row in rows],
        )
        block += (If((own < count - half) & (member % width == 0), step), BARRIER)
        count = half
    other = Var("other")
    rest = joined(join.combiner, join.accumulators, [Load(row, first + other) for row in rows])
    taken = (Store(*place, Load(row, first)) for row, place in zip(rows, join.accumulators, strict=True))
    return (*block, *taken, For(other, convert(1), convert(count), rest, "unrolled"))
