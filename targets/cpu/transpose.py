"""Transposes a square tile in registers, where a loop around a vector would gather it column by column."""

import attrs

from schedules import dtypes
from schedules.loops import (
    TRUE,
    ZERO,
    Address,
    Allocate,
    Block,
    Buffer,
    Call,
    Evaluate,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Load,
    Polynomial,
    Ranges,
    Statement,
    expressions,
    replace,
    statements,
    transform,
    walk,
    written_by,
)

_SIDES = (4, 8, 16)
_LONGEST_LOADED_STEP = 4  # Vectors are loaded at steps up to this without a gather.


def transpose_tiles(kernel: Kernel) -> Kernel:
    return transform(
        kernel, lambda loop, ranges: _with_tiles(loop, ranges) if isinstance(loop, For) else None
    )


def _with_tiles(loop: For, ranges: Ranges) -> Block | None:
    match loop.body:
        case (For(kind="lanes") as lanes,):
            certain = set(walk(*(root for statement in lanes.body for root in statement.expressions)))
        case (If(_, (For(kind="lanes") as lanes,), ()),):
            certain = set()
        case _:
            return None
    if (
        loop.kind not in ("serial", "unrolled")
        or loop.start is not ZERO
        or loop.stop is not lanes.stop
        or int(loop.stop) not in _SIDES
    ):
        return None
    side, written = int(loop.stop), written_by(loop.body)
    ranges = ranges.within(loop.variable, 0, side).within(lanes.variable, 0, side)
    preface: list[Statement] = []
    tiles: dict[Expr, Expr] = {}
    inner = {statement.variable for statement in statements(lanes.body) if isinstance(statement, For | Let)}
    for node in walk(*expressions(lanes.body)):
        if not isinstance(node, Load) or node.buffer in written or node.mask is not TRUE or node.index.reads:
            continue
        down = Polynomial.of(node.index).linear_in(lanes.variable)
        across = down and down[1].linear_in(loop.variable)
        if not down or not across or across[0].constant != 1:
            continue
        if abs(down[0].constant or side + 1) <= _LONGEST_LOADED_STEP:
            continue
        is_local = node.buffer.scope == "local" and ranges.is_nonnegative(node.index)
        is_safe = node in certain or (is_local and ranges.is_nonnegative(node.buffer.length - 1 - node.index))
        if (
            down[0].terms
            and is_safe
            and loop.variable not in down[0].variables
            and inner.isdisjoint(node.variables)
        ):
            tile = Buffer(f"{node.buffer.name}.tile", node.dtype, (loop.stop * side,), scope="local")
            operands = Address(tile, ZERO), Address(node.buffer, across[1].expr()), down[0].expr()
            preface += (
                Allocate(tile),
                Evaluate(Call("transpose", dtypes.vector(node.dtype, side), operands), tile),
            )
            tiles[node] = Load(tile, loop.variable * side + lanes.variable)
    return (*preface, attrs.evolve(loop, body=replace(loop.body, tiles))) if tiles else None
