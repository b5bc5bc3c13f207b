"""Takes the vectors of a costly loop in pairs (unroll and jam), so that one's long chain of steps hides the other's."""

import attrs

from schedules import dtypes, loops
from schedules.dtypes import INDEX
from schedules.loops import FALSE, ONE, TRUE, ZERO, Call, Expr, Load, Var

_COSTLY = 20  # The least that a maths function costs.
_MOST_CALLS = 2  # With more, a trip has chains enough of its own.


def interleave_vectors(kernel: loops.Kernel) -> loops.Kernel:
    return attrs.evolve(kernel, body=_interleaved(kernel.body))


def _interleaved(block: loops.Block) -> loops.Block:
    result: list[loops.Statement] = []
    for statement in block:
        match statement:
            case loops.For(variable, start, stop, body, "serial") if _is_long(statement) and _gains(
                body, variable
            ):
                trips = (loops.Polynomial.of(stop) - start).expr()
                even, odd = (_trip(body, variable, start + variable * 2 + at) for at in (0, 1))
                pairs = zip(even, odd, strict=True)
                both = [copy for pair in pairs for copy in pair[: 1 if _is_prefetch(pair[0]) else 2]]
                result.append(
                    loops.For(variable, ZERO, loops.call("right_shift", INDEX, trips, ONE), tuple(both))
                )
                if (is_odd := (trips > 0) & ((trips & 1) == 1)) is not FALSE:
                    last = _trip(body, variable, stop - 1)
                    result += last if is_odd is TRUE else (loops.If(is_odd, last),)
            case _:
                result.append(statement.with_blocks(_interleaved))
    return tuple(result)


def is_costly(node: Expr) -> bool:
    """Whether it is a maths function of vectors."""
    if not isinstance(node, Call) or node.op not in loops.OPERATIONS:
        return False
    return dtypes.lanes(node.dtype) > 1 and loops.OPERATIONS[node.op].cost >= _COSTLY


def _is_long(loop: loops.For) -> bool:
    trips = (loops.Polynomial.of(loop.stop) - loop.start).constant
    return trips is None or trips >= 4


def _is_prefetch(statement: loops.Statement) -> bool:
    return isinstance(statement, loops.Evaluate) and statement.writes is None


def _gains(body: loops.Block, variable: Var) -> bool:
    """Whether it is straight-line code that waits on a maths function or a gather, and its trips are independent."""
    if any(statement.blocks or isinstance(statement, loops.Allocate) for statement in body):
        return False
    values = (statement.value for statement in body if isinstance(statement, loops.Evaluate))
    if not all(isinstance(value, Call) and value.op in ("stream", "prefetch") for value in values):
        return False
    nodes = list(loops.walk(*loops.expressions(body)))
    written = loops.written_by(body)
    if any(type(node) is Load and node.buffer in written for node in nodes):
        return False
    for buffer in written:  # Pairing changes the order of the stores, so those of two trips must not meet.
        places = [store.index for store in body if isinstance(store, loops.Store) and store.buffer is buffer]
        if len(places) > 1 and not _are_within_a_step(places, variable):
            return False
    has_gather = any(isinstance(node, Call) and node.op.startswith("gather") for node in nodes)
    return has_gather or 0 < sum(map(is_costly, nodes)) <= _MOST_CALLS


def _are_within_a_step(places: list[Expr], variable: Var) -> bool:
    first = loops.Polynomial.of(places[0])
    line, distances = first.linear_in(variable), [(-first + place).constant for place in places]
    step = 0 if line is None else line[0].constant or 0
    return all(distance is not None and 0 <= distance < step for distance in distances)


def _trip(body: loops.Block, variable: Var, at: Expr) -> loops.Block:
    """`body` for one value of the loop's variable, with variables of its own."""
    declared = [statement.variable for statement in body if isinstance(statement, loops.Let)]
    fresh = {old: Var(old.name, old.dtype) for old in declared}
    values: dict[Expr, Expr] = dict([(variable, at), *fresh.items()])
    return tuple(
        loops.Let(fresh[statement.variable], statement.value)
        if isinstance(statement, loops.Let)
        else statement
        for statement in loops.replace(body, values)
    )
