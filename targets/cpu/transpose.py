"""Transposes a square tile in registers, where a loop around a vector would gather it column by column."""

import attrs

from schedules import dtypes, loops
from schedules.loops import TRUE, ZERO, Address, Buffer, Call, Expr, Load
from schedules.te import const

_SIDES = (4, 8, 16)
_LONGEST_LOADED_STEP = 4  # Vectors are loaded at steps up to this without a gather.


def transpose_tiles(kernel: loops.Kernel) -> loops.Kernel:
    return loops.transform(kernel, _with_tiles)


def _with_tiles(loop: loops.Statement, ranges: loops.Ranges) -> loops.Block | None:
    if not isinstance(loop, loops.For):
        return None
    last = None  # The last active lane, at an edge.
    match loop.body:
        case (loops.For(kind="lanes") as lanes,):
            last, unguarded = _tail(lanes, loop)
            certain = set(loops.walk(*(root for statement in unguarded for root in statement.expressions)))
        case (loops.If(_, (loops.For(kind="lanes") as lanes,), ()),):
            certain = set()
        case _:
            return None
    is_square = loop.start is ZERO and loop.stop is lanes.stop
    if loop.kind not in ("serial", "unrolled") or not is_square or int(loop.stop) not in _SIDES:
        return None
    side, written = int(loop.stop), loops.written_by(loop.body)
    ranges = ranges.within(loop.variable, 0, side).within(lanes.variable, 0, side)
    preface: list[loops.Statement] = []
    tiles: dict[Expr, Expr] = {}
    inner = {
        node.variable for node in loops.statements(lanes.body) if isinstance(node, loops.For | loops.Let)
    }
    for node in loops.walk(*loops.expressions(lanes.body)):
        if not isinstance(node, Load) or node.buffer in written or node.mask is not TRUE or node.index.reads:
            continue
        down = loops.Polynomial.of(node.index).linear_in(lanes.variable)
        across = down and down[1].linear_in(loop.variable)
        if not down or not across or across[0].constant != 1:
            continue
        if abs(down[0].constant or side + 1) <= _LONGEST_LOADED_STEP:
            continue
        is_local = node.buffer.scope == "local" and ranges.is_nonnegative(node.index)
        is_safe = node in certain or (is_local and ranges.is_nonnegative(node.buffer.length - 1 - node.index))
        is_hoistable = loop.variable not in down[0].variables and inner.isdisjoint(node.variables)
        if down[0].terms and is_safe and is_hoistable:
            tile = Buffer(f"{node.buffer.name}.tile", node.dtype, (loop.stop * side,), scope="local")
            operands = Address(tile, ZERO), Address(node.buffer, across[1].expr()), down[0].expr()
            rows = const(side - 1) if last is None else last
            transposed = Call("transpose", dtypes.vector(node.dtype, side), (*operands, rows))
            preface += loops.Allocate(tile), loops.Evaluate(transposed, tile)
            tiles[node] = Load(tile, loop.variable * side + lanes.variable)
    if not tiles:
        return None
    square = (*preface, attrs.evolve(loop, body=loops.replace(loop.body, tiles)))
    return square if last is None else (loops.If(last >= 0, square),)


def _tail(lanes: loops.For, rows: loops.For) -> tuple[Expr | None, loops.Block]:
    """If a guard keeps just the first lanes, in every row alike: the last of those, and what it guards."""
    match lanes.body:
        case (loops.If(guard, then, ()),) if not guard.reads and rows.variable not in guard.variables:
            line = room.linear_in(lanes.variable) if (room := loops.slack(guard)) is not None else None
            if line and line[0].constant == -1:
                return line[1].expr(), then
    return None, lanes.body
