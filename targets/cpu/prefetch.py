"""Fetches ahead what loops will touch of large arrays.

The CPU's own prefetcher follows a few long runs, though not far enough ahead to hide the wait for memory. It misses
the short ones in many rows that a transposition or a contraction's tile reads and writes.
"""

import functools
import math
from collections.abc import Iterator, Sequence, Set

import attrs

from schedules import dtypes, loops
from schedules.loops import ONE, ZERO, Address, Buffer, Call, Const, Expr, Load, Polynomial, Var
from schedules.te import const
from targets import Facts
from targets.codegen import stored_type
from targets.cpu.shuffles import folded
from targets.cpu.unroll_and_jam import is_costly
from targets.cpu.widths import second_cache

_LONG_RUN_BYTES = 2048
_FEWEST_STATEMENTS = 200  # That run between the prefetch and the access: about the wait for memory.
_MOST_VECTORS = 1024  # That one access fetches ahead.
_UNKNOWN_TRIPS, _LINE_BYTES, _MOST_LANES = 16, 64, 128
_BYTES_AHEAD, _FEWEST_TRIPS = 4096, 8  # Of a long run.


def prefetch_arrays(kernel: loops.Kernel, facts: Facts) -> loops.Kernel:
    def is_large(buffer: Buffer) -> bool:
        size = math.prod(buffer.shape, start=ONE) * (dtypes.bits(buffer.dtype) // 8)
        return buffer.scope == "global" and (
            not isinstance(size, Const) or size.value > 4 * second_cache(facts)
        )

    def changed(block: loops.Block, around: Sequence[loops.For], followed: Set[Buffer]) -> loops.Block:
        """`followed` has the arrays along which a long loop runs nearby. The ends of its rows are no tiles."""
        result: list[loops.Statement] = []
        known = {*kernel.parameters, *(loop.variable for loop in around)}
        runs = {statement: _long_runs(statement, around) for statement in block}
        followed = followed | {buffer for found in runs.values() for buffer in found}
        for statement in block:
            for buffer, index, lanes in _accesses(statement):
                is_plain = is_large(buffer) and not index.reads and known.issuperset(index.variables)
                if (
                    is_plain
                    and buffer not in followed
                    and (later := _a_trip_later(buffer, index, lanes, around)) is not None
                ):
                    result.append(_prefetch(later))
            inner = [*around, statement] if isinstance(statement, loops.For) else around
            nested = statement.with_blocks(functools.partial(changed, around=inner, followed=followed))
            if isinstance(statement, loops.For) and isinstance(nested, loops.For):
                ahead = (
                    _prefetch(address) for buffer, address in runs[statement].items() if is_large(buffer)
                )
                rows = (
                    _prefetch(address)
                    for address in _next_rows(statement, block, around)
                    if is_large(address.buffer)
                    and not address.index.reads
                    and known.issuperset(address.index.variables - {statement.variable})
                )
                nested = attrs.evolve(nested, body=(*ahead, *rows, *nested.body))
            result.append(nested)
        return tuple(result)

    return attrs.evolve(kernel, body=changed(kernel.body, (), frozenset()))


def fetch_ahead(b: loops.Builder, load: Load, length: int) -> None:
    """For a written kernel that runs along an array, and reads `length` bytes from `load` on in this trip."""
    itemsize = dtypes.bits(load.dtype) // 8
    for line in range(_BYTES_AHEAD, _BYTES_AHEAD + length, _LINE_BYTES):
        b.add(_prefetch(Address(load.buffer, load.index + line // itemsize)))


def _prefetch(address: Address) -> loops.Statement:
    return loops.Evaluate(Call("prefetch", stored_type(address.buffer.dtype), (address,)))


def _long_runs(loop: loops.Statement, around: Sequence[loops.For]) -> dict[Buffer, Address]:
    """For each array that an elementwise loop runs along, a place some way ahead of the farthest of its rows."""
    if (
        not isinstance(loop, loops.For)
        or loop.kind != "serial"
        or any(statement.blocks for statement in loop.body)
    ):
        return {}
    if any(buffer.is_accumulator for buffer in loops.written_by(loop.body)):
        return {}
    named = {statement.variable for statement in loop.body if isinstance(statement, loops.Let)}
    loads = (node for node in loops.walk(*loops.expressions(loop.body)) if type(node) is Load)
    accesses = [(load.buffer, load.index, load.dtype) for load in loads]
    accesses += [
        (each.buffer, each.index, each.value.dtype) for each in loop.body if isinstance(each, loops.Store)
    ]
    farthest: dict[Buffer, Expr] = {}
    for buffer, index, dtype in accesses:
        is_plain = buffer.scope == "global" and not index.reads and named.isdisjoint(index.variables)
        if is_plain and dtypes.lanes(dtype) > 1 and _is_long_run(index, dtype, [*around, loop]):
            farthest[buffer] = max(farthest.get(buffer, index), index, key=_typical)
    return {
        buffer: Address(buffer, index + _BYTES_AHEAD * 8 // dtypes.bits(buffer.dtype))
        for buffer, index in farthest.items()
    }


def _next_rows(loop: loops.For, block: loops.Block, around: Sequence[loops.For]) -> Iterator[Address]:
    """A pass of a costly function along a row, as in a softmax, leaves memory idle.

    Meanwhile it can fetch the next row, and the row that a later loop of its `block` will write.
    """
    inner = [each for each in loops.statements(loop.body) if isinstance(each, loops.For | loops.Let)]
    is_innermost = all(isinstance(each, loops.Let) or each.kind == "unrolled" for each in inner)
    is_kept = all(buffer.scope == "local" for buffer in loops.written_by(loop.body))
    if not (around and loop.kind == "serial" and is_innermost and is_kept):
        return
    nodes, first = list(loops.walk(*loops.expressions(loop.body))), {each.variable: ZERO for each in inner}
    for load in (node for node in nodes if type(node) is Load) if any(map(is_costly, nodes)) else ():
        line = Polynomial.of(index := loops.substitute(load.index, first)).linear_in(loop.variable)
        if (
            load.buffer.scope == "local"
            or index.reads
            or not line
            or not 0 < (step := line[0].constant or 0) <= _MOST_LANES
        ):
            continue
        starts = [(load.buffer, loops.substitute(index, _successor(around)))]
        for later in (later for later in block[block.index(loop) + 1 :] if isinstance(later, loops.For)):
            stores = (store for store in later.body if isinstance(store, loops.Store))
            starts += [
                (store.buffer, loops.substitute(store.index, {later.variable: ZERO}) + loop.variable * step)
                for store in stores
            ]
        for buffer, start in (pair for pair in starts if pair[1] is not index or pair[0] is not load.buffer):
            lines = range(0, step, 8 * _LINE_BYTES // dtypes.bits(buffer.dtype))
            yield from (Address(buffer, start + offset) for offset in lines)
        return


def _is_long_run(index: Expr, dtype: str, around: Sequence[loops.For]) -> bool:
    """Whether the last loop's vectors lie side by side, and either are many or go on in the next row."""
    trips = _trips(around[-1], _LONG_RUN_BYTES)
    *rows, step = (
        _typical(loops.substitute(index, {loop.variable: loop.variable + 1})) - _typical(index)
        for loop in around[-2:]
    )
    if step != dtypes.lanes(dtype) or trips < _FEWEST_TRIPS:
        return False
    return trips * step * dtypes.bits(dtype) >= 8 * _LONG_RUN_BYTES or any(
        0 < row <= 2 * trips * step for row in rows
    )


def _typical(index: Expr) -> int:
    """Its value early in the loops over a large array, where no clamp acts. 0 if it is not plain arithmetic."""
    values = {variable: const(8 if variable.value is None else 1024) for variable in index.variables}
    return int(value) if isinstance(value := folded(index, values), Const) else 0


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
