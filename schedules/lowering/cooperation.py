"""Lets a block's threads work together: all of them reach each barrier, and they join their partial results."""

import itertools
import math
from collections.abc import Mapping

import attrs

from schedules.errors import ScheduleError
from schedules.ir import loops
from schedules.ir.expr import ONE, ZERO, Call, Const, Expr, Var
from schedules.ir.loops import Allocate, Block, Buffer, CooperativeBlock, For, If, JoinThreads, Let, Load
from schedules.ir.operations import conjunction, conjuncts
from schedules.ir.promotion import convert
from schedules.lowering.accumulation import halvings, joined
from schedules.lowering.storage import declarations, store

_SHUFFLED = ("float32", "float64", "int32", "int64", "uint32", "uint64")


def cooperate(kernel: loops.Kernel, warp_size: int) -> loops.Kernel:
    def lifted(block: Block, guards: tuple[Expr, ...], tags: Mapping[Var, str]) -> Block:
        """`guards` differ between threads, and are moved in past all that cooperates. `tags` has their variables."""
        result: list[loops.Statement] = []
        for cooperates, group in itertools.groupby(block, key=_cooperates):
            if cooperates:
                result += (part for statement in group for part in entered(statement, guards, tags))
            else:
                run = list(group)
                declared = [statement for statement in run if isinstance(statement, Allocate)]
                work = tuple(statement for statement in run if statement not in declared)
                result += (*declared, If(conjunction(guards), work))
        return tuple(result)

    def entered(statement: loops.Statement, guards: tuple[Expr, ...], tags: Mapping[Var, str]) -> Block:
        match statement:
            case CooperativeBlock(body, spanned):
                spanning = {thread for thread, tag in tags.items() if spanned is None or tag in spanned}
                return lifted(
                    body, tuple(guard for guard in guards if spanning.isdisjoint(guard.variables)), tags
                )
            case If(condition, then):
                own = [part for part in conjuncts(condition) if not part.variables.isdisjoint(tags)]
                uniform = [part for part in conjuncts(condition) if part.variables.isdisjoint(tags)]
                return (If(conjunction(uniform), lifted(then, (*guards, *own), tags)),)
            case For(variable, _, stop, body, kind) if kind.startswith("thread"):
                extent = kernel.threads[kind]
                guards += () if stop is extent else (variable < stop,)
                return (
                    attrs.evolve(statement, stop=extent, body=lifted(body, guards, {**tags, variable: kind})),
                )
            case For(variable, _, stop, body):
                if not stop.variables.isdisjoint(tags):
                    raise ScheduleError(
                        f"In {kernel.label!r}, threads would wait for each other inside {variable.name!r}, of "
                        "which they take different numbers of trips. Attach the shared stage further out."
                    )
                return (attrs.evolve(statement, body=lifted(body, guards, tags)),)
        assert isinstance(statement, JoinThreads)
        return _join(statement, kernel, warp_size)

    is_needed = any(map(_cooperates, kernel.body))
    return attrs.evolve(kernel, body=lifted(kernel.body, (), {})) if is_needed else kernel


def _cooperates(statement: loops.Statement) -> bool:
    return any(isinstance(inner, CooperativeBlock | JoinThreads) for inner in loops.statements((statement,)))


def _join(join: JoinThreads, kernel: loops.Kernel, warp: int) -> Block:
    extents = {tag: kernel.threads[tag] for tag in sorted(kernel.threads)[::-1] if tag.startswith("thread")}
    if not all(isinstance(extent, Const) for extent in extents.values()):
        raise ScheduleError(
            f"{kernel.label!r} reduces across threads, so it must bind loops of constant length."
        )
    threads = {tag: Var(tag.replace("Idx", "")) for tag in extents}
    along, others = sides = [[tag for tag in extents if (tag in join.tags) == side] for side in (True, False)]
    member, group = (
        loops.flattened([threads[tag] for tag in side], [extents[tag] for tag in side]) for side in sides
    )
    members, groups = (math.prod(int(extents[tag]) for tag in side) for side in (along, others))

    fills_warps = members * groups % warp == 0 and (members % warp == 0 or warp % members == 0)
    shuffles = along == ["threadIdx.x"] and all(total.dtype in _SHUFFLED for total in join.accumulators)
    width = min(members, warp) if shuffles and fills_warps else 1
    body: Block = ()
    for distance in (convert(1 << shift) for shift in range(width.bit_length() - 1)):
        calls = (Call("shuffle", total.dtype, (total, distance)) for total in join.accumulators)
        theirs = [Let(Var("theirs", value.dtype), value) for value in calls]
        body += (*theirs, *joined(join.combiner, join.accumulators, [let.variable for let in theirs]))
    if members > width:
        body += _through_shared_memory(join, member, width, members // width, group, groups)
    for tag, thread in threads.items():
        body = (For(thread, ZERO, extents[tag], body, tag),)
    return body


def _through_shared_memory(
    join: JoinThreads, member: Expr, width: int, count: int, group: Expr, groups: int
) -> Block:
    """Each `width` threads hold one of `count` partial results."""
    totals, shape = join.accumulators, (convert(groups * count),)
    rows = [Buffer(f"{total.buffer.name}.threads", total.dtype, shape, scope="shared") for total in totals]
    first, own, leads, other = group * count, member // width, member % width == 0, Var("other")

    def at(index: Expr) -> list[Load]:
        return [Load(row, index) for row in rows]

    published = If(leads, tuple(map(store, at(first + own), totals)))
    block: Block = (*declarations(rows), loops.BARRIER, published, loops.BARRIER)
    for distance, pairs in halvings(count, 32 if width > 1 else 4):
        step = joined(join.combiner, at(first + own), at(first + own + distance))
        block += (If((own < pairs) & leads, step), loops.BARRIER)
        count = distance
    rest = For(other, ONE, convert(count), joined(join.combiner, totals, at(first + other)), "unrolled")
    return (*block, *map(store, totals, at(first)), rest)
