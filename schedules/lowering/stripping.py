"""Cuts each vectorized loop into vectors of the machine's width."""

import attrs

from schedules.ir import dtypes
from schedules.ir.expr import ZERO, Const, Expr, Var, walk
from schedules.ir.promotion import convert
from schedules.lowering.loops import (
    Block,
    For,
    If,
    Kernel,
    Let,
    Statement,
    Store,
    expressions,
    statements,
    with_blocks,
)
from schedules.lowering.simplification import replace

_MOST_UNROLLED_VECTORS = 4
_MOST_UNROLLED_SCALARS = 16


def strip_vectors(kernel: Kernel, vector_bytes: int) -> Kernel:
    """Leaves loops of the kind ``lanes``, each one vector long. With no vectors, leaves scalar loops."""

    def strip(block: Block) -> Block:
        stripped = (with_blocks(statement, strip) for statement in block)
        return tuple(
            _strip(s, vector_bytes) if isinstance(s, For) and s.kind == "vectorized" else s for s in stripped
        )

    return attrs.evolve(kernel, body=strip(kernel.body))


def lane_bits(loop: For) -> int:
    """The width of the widest data that differs between the loop's trips, as it is computed."""
    named = {each.variable for each in statements(loop.body) if isinstance(each, Let)}
    named.add(loop.variable)
    types = {
        node.dtype
        for node in walk(*expressions(loop.body), skip=lambda node: named.isdisjoint(node.variables))
    }
    types |= {
        each.buffer.dtype
        for each in statements(loop.body)
        if isinstance(each, Store) and each.buffer.scope == "local"
    }
    types |= {
        each.buffer.dtype
        for each in statements(loop.body)
        if isinstance(each, Store) and loop.variable in each.index.variables
    }
    return max((dtypes.bits(dtypes.widened(each)) for each in types - {dtypes.INDEX}), default=32)


def _strip(loop: For, vector_bytes: int) -> Statement:
    length = loop.stop.value if isinstance(loop.stop, Const) else None
    lanes = vector_bytes * 8 // lane_bits(loop)
    if lanes < 2 or _steers_a_loop(loop):
        is_short = length is not None and length <= _MOST_UNROLLED_SCALARS
        return attrs.evolve(loop, kind="unrolled" if is_short else "serial")
    if length is not None:
        lanes = min(lanes, max(2, 1 << (length - 1).bit_length()))
    vector, lane = Var(f"{loop.variable.name}.vector"), Var("lane")
    position: Expr = vector * lanes + lane
    body = (If(position < loop.stop, replace(loop.body, {loop.variable: position})),)
    is_short = length is not None and length % lanes == 0 and length <= _MOST_UNROLLED_VECTORS * lanes
    inner = For(lane, ZERO, convert(lanes), body, "lanes")
    return For(
        vector, ZERO, (loop.stop + (lanes - 1)) // lanes, (inner,), "unrolled" if is_short else "serial"
    )


def _steers_a_loop(loop: For) -> bool:
    """Whether lanes would have to take different numbers of trips through an inner loop."""
    inner = (each for each in statements(loop.body) if isinstance(each, For))
    return any(loop.variable in each.start.variables | each.stop.variables for each in inner)
