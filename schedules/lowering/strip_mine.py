"""Cuts each vectorized loop into vectors of the machine's width."""

import functools

import attrs

from schedules import te
from schedules.ir import dtypes, loops
from schedules.ir.expr import ZERO, Call, Const, Expr, Var, variables_in, walk
from schedules.ir.loops import Evaluate, For, If, Kernel, Let, Load, Statement, Store, find
from schedules.ir.operations import conjunction, conjuncts
from schedules.ir.promotion import apply, convert
from schedules.ir.ranges import slack
from schedules.lowering.loop_peeling import without_quotient

_MOST_UNROLLED_VECTORS = 4
_MOST_UNROLLED_SCALARS = 16
_LONGEST_TILE = (
    256  # Up to this, a loop keeps its constant length, which may let registers hold what it fills.
)


def strip_mine(kernel: Kernel, vector_bytes: int) -> Kernel:
    """Leaves loops of the kind ``lanes``, each one vector long. With no vectors, leaves scalar loops."""

    def strip(statement: Statement, width: int) -> Statement:
        if isinstance(statement, For) and statement.kind == "vectorized":
            body = tuple(strip(inner, 0) for inner in statement.body)  # One inside another is left scalar.
            return _strip(_cut_at_guards(attrs.evolve(statement, body=body)), width)
        return statement.with_blocks(lambda block: tuple(strip(inner, width) for inner in block))

    return attrs.evolve(kernel, body=tuple(strip(statement, vector_bytes) for statement in kernel.body))


def lane_bits(loop: For) -> int:
    """The width of the widest data that differs between the loop's trips, as it is computed."""
    named = {loop.variable, *(let.variable for let in find(Let, loop.body))}
    varying = walk(*loops.expressions(loop.body), skip=lambda node: named.isdisjoint(node.variables))
    types = set()
    for node in varying:
        types |= {node.dtype, "int32"} if is_gather(node, loop) else {node.dtype}  # Lanes have positions too.
    for store in find(Store, loop.body):
        if store.buffer.scope == "local" or loop.variable in store.index.variables:
            types.add(store.buffer.dtype)
    return max((dtypes.bits(dtypes.widened(dtype)) for dtype in types - {dtypes.INDEX}), default=32)


def is_gather(node: Expr, loop: For) -> bool:
    """Whether it is a load whose position in each of the loop's trips comes from data or from floats."""
    if not isinstance(node, Load):
        return False
    varying = walk(node.index, skip=lambda part: loop.variable not in part.variables)
    return any(part.dtype not in (dtypes.INDEX, "bool") for part in varying)


def _cut_at_guards(loop: For) -> For:
    """Ends a long loop where its guard does, as in the last tile of a row, and leaves the other guards linear."""
    if len(loop.body) != 1 or not isinstance(branch := loop.body[0], If) or branch.otherwise:
        return loop
    is_long, stop, kept = not isinstance(loop.stop, Const) or loop.stop.value > _LONGEST_TILE, loop.stop, []
    for part in conjuncts(branch.condition):
        if part.reads or (room := slack(part)) is None:
            kept.append(part)
            continue
        linear = without_quotient(room, loop.variable)
        if is_long and (line := linear.linear_in(loop.variable)) and line[0].constant == -1:
            stop = apply("minimum", stop, (line[1] + 1).expr())
        else:
            kept.append(part if linear is room else linear.expr() >= 0)
    return attrs.evolve(loop, stop=stop, body=(If(conjunction(kept), branch.then),))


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
    # Taken apart, a limit that is a whole number of vectors needs no mask.
    stops = loop.stop.operands if isinstance(loop.stop, Call) and loop.stop.op == "minimum" else [loop.stop]
    body = (
        If(
            conjunction(position < stop for stop in stops),
            loops.replace(loop.body, {loop.variable: position}),
        ),
    )
    # Registers can hold an accumulator only if every vector of it has an instruction of its own.
    accumulates = any(buffer.scope == "local" for buffer in loops.written_by(loop.body))
    most = _MOST_UNROLLED_VECTORS * lanes * (2 if accumulates else 1)
    is_short = length is not None and (accumulates or length % lanes == 0) and length <= most
    inner = For(lane, ZERO, convert(lanes), body, "lanes")
    count = functools.reduce(te.minimum, ((stop + (lanes - 1)) // lanes for stop in stops))
    return For(vector, loop.start // lanes, count, (inner,), "unrolled" if is_short else "serial")


def _steers_a_loop(loop: For) -> bool:
    """Whether lanes would have to take different numbers of trips through an inner loop, or make a call each."""
    bounds = (bound for inner in find(For, loop.body) for bound in (inner.start, inner.stop))
    return bool(find(Evaluate, loop.body)) or loop.variable in variables_in(*bounds)
