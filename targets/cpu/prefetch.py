"""Fetches ahead what the next trip of a loop will touch, where its tiles jump about a large array.

The CPU's own prefetcher follows a few long runs. It misses the short ones in many rows that a transposition or a
contraction's tile reads and writes, and each of their cache lines would be waited for.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import attrs

from schedules import dtypes, loops
from schedules.loops import ONE, ZERO, Address, Buffer, Call, Const, Expr, Load, Polynomial, Var
from targets import Facts
from targets.codegen import stored_type
from targets.cpu.widths import second_cache

_LONG_RUN_BYTES = 2048
_FEWEST_STATEMENTS = 200  # That run between the prefetch and the access: about the wait for memory.
_MOST_VECTORS = 1024  # That one access fetches ahead.
_UNKNOWN_TRIPS = 16


def prefetch_tiles(kernel: loops.Kernel, facts: Facts) -> loops.Kernel:
    def is_large(buffer: Buffer) -> bool:
        size = math.prod(buffer.shape, start=ONE) * (dtypes.bits(buffer.dtype) // 8)
        return buffer.scope == "global" and (
            not isinstance(size, Const) or size.value > 4 * second_cache(facts)
        )

    def changed(block: loops.Block, around: Sequence[loops.For]) -> loops.Block:
        result: list[loops.Statement] = []
        known = {*kernel.parameters, *(loop.variable for loop in around)}
        for statement in block:
            for buffer, index, lanes in _accesses(statement):
                is_plain = is_large(buffer) and not index.reads and known.issuperset(index.variables)
                if is_plain and (later := _a_trip_later(buffer, index, lanes, around)) is not None:
                    result.append(loops.Evaluate(Call("prefetch", stored_type(buffer.dtype), (later,))))
            inner = [*around, statement] if isinstance(statement, loops.For) else around
            result.append(statement.with_blocks(functools.partial(changed, around=inner)))
        return tuple(result)

    return attrs.evolve(kernel, body=changed(kernel.body, ()))


def _accesses(statement: loops.Statement) -> Iterator[tuple[Buffer, Expr, int]]:
    """The whole vectors that it moves. What a reduction reads is read again and again, and is left to the caches."""
    match statement:
        case loops.Evaluate(Call("transpose", (_, Address(buffer) as first, stride, *_)) as call):
            side = dtypes.lanes(call.dtype)
            yield from ((buffer, first.index + stride * row, side) for row in range(side))
        case loops.Store(buffer, index, value) if not buffer.is_accumulator:
            found = [(buffer, index, dtypes.lanes(value.dtype))]
            loads = (node for node in loops.walk(value) if isinstance(node, Load))
            found += [(load.buffer, load.index, dtypes.lanes(load.dtype)) for load in loads]
            yield from (access for access in found if access[2] > 1)


def _a_trip_later(buffer: Buffer, index: Expr, lanes: int, around: Sequence[loops.For]) -> Address | None:
    """Where the access will be in the next trip of the first loop whose trips take long enough."""
    position, run, vectors, is_running = Polynomial.of(index), lanes, 1, True
    for depth, loop in reversed(list(enumerate(around))):
        line = position.linear_in(loop.variable)
        is_running = is_running and line is not None and line[0].constant == run
        run *= _trips(loop, _LONG_RUN_BYTES) if is_running else 1
        if run * dtypes.bits(buffer.dtype) >= 8 * _LONG_RUN_BYTES or vectors > _MOST_VECTORS:
            return None
        if loop.kind != "unrolled" and _statements(loop.body) >= _FEWEST_STATEMENTS:
            later = loops.substitute(index, _successor(around[: depth + 1]))
            return None if later is index else Address(buffer, later)
        vectors *= _trips(loop, _UNKNOWN_TRIPS)
    return None


def _successor(around: Sequence[loops.For]) -> dict[Var, Expr]:
    """The variables in the next trip of the last loop. After its last comes the first of the next loop out."""
    loop, step = around[-1], around[-1].variable + 1
    if len(around) < 2 or loop.start is not ZERO or not isinstance(loop.stop, Const):
        return {loop.variable: step}
    outer, is_last = around[-2].variable, step == loop.stop
    return {loop.variable: loops.select(is_last, ZERO, step), outer: loops.select(is_last, outer + 1, outer)}


def _trips(loop: loops.For, unknown: int) -> int:
    trips = (Polynomial.of(loop.stop) - loop.start).constant
    return unknown if trips is None else trips


def _statements(block: loops.Block) -> int:
    """About how many run."""
    return sum(
        max(map(_statements, statement.blocks), default=1)
        * (_trips(statement, _UNKNOWN_TRIPS) if isinstance(statement, loops.For) else 1)
        for statement in block
    )
