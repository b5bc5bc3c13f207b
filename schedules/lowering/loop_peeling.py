"""Separates full tiles from edge tiles, and a stencil's interior from its border.

Guards of tails, masks of padded reads, clamps and tests of indices all come down to inequalities. Those
that hold over most of the loops are tested once for a whole tile, or solved for a loop's range, and the
copy of the body that runs there has none of them. The edges keep the general body.
"""

import functools
from collections.abc import Iterator, Mapping

import attrs

from schedules.ir.cost import NOMINAL_SIZE
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import BY_AGE, FALSE, TRUE, Call, Const, Expr, Var, evaluate, rebuilt, walk
from schedules.ir.loops import Block, For, If, Kernel, Statement, find, has_barrier, map_expressions
from schedules.ir.operations import conjunction, conjuncts, select
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply
from schedules.ir.ranges import Ranges, slack

_LONGEST_TILE_LOOP = 16  # A serial loop no longer than this, such as over a filter's taps, is part of a tile.

Samples = Mapping[Var, tuple[int, int, int]]
"""For each loop around, its first value, and those a quarter of the way in from each end."""


@attrs.frozen(eq=False)
class _Assumption:
    """`node` is `value` (or, for a clamp, that operand) throughout a tile if `slack` is not negative."""

    node: Expr
    value: Expr | int
    slack: Polynomial
    is_tiled: bool
    """Whether the node differs within a tile."""


def peel_loops(kernel: Kernel) -> Kernel:
    return attrs.evolve(kernel, body=_peel(kernel.body, {}))


def _peel(block: Block, samples: Samples, around: tuple[For, ...] = ()) -> Block:
    """`around` has the loops over lanes and threads that enclose `block`."""
    result: list[Statement] = []
    for statement in block:
        is_abreast = isinstance(statement, For) and statement.kind.startswith(("lanes", "thread"))
        inner = (*around, statement) if isinstance(statement, For) and is_abreast else around
        if isinstance(statement, For) and statement.kind != "lanes":
            result += _peel_loop(statement, _sampled(statement, samples), inner)
        else:
            result.append(statement.with_blocks(functools.partial(_peel, samples=samples, around=inner)))
    return tuple(result)


def _peel_loop(loop: For, samples: Samples, around: tuple[For, ...]) -> Block:
    # Lanes must take the same trips, and so must threads that wait for each other.
    abreast = {outer.variable for outer in around if outer.kind == "lanes" or has_barrier(loop.body)}
    found = list(_assumptions(loop.body, (), samples, not find(For, loop.body)))
    assumptions = [known for known in filter(None, found) if abreast.isdisjoint(known.slack.variables)]
    waits = None in found and _leads_to_one_loop(loop.body)  # An inner loop will settle all at once.
    is_involved = any(loop.variable in assumption.slack.variables for assumption in assumptions)
    if waits or _holds_kernels(loop) or loop.kind.startswith("thread") or not is_involved:
        return (attrs.evolve(loop, body=_peel(loop.body, samples, around)),)
    if loop.kind == "unrolled" and not any(assumption.is_tiled for assumption in assumptions):
        return (loop,)
    interior = _peel(_assuming(loop.body, assumptions), samples, around)
    needs = _strongest(assumptions)
    lines = [need.linear_in(loop.variable) for need in needs]
    is_solvable = all(line is not None and line[0].constant is not None for line in lines)
    if loop.kind not in ("serial", "vectorized") or not is_solvable:
        if has_barrier(loop.body):  # PoCL miscompiles a choice between two branches that both have barriers.
            return (attrs.evolve(loop, body=_peel(loop.body, samples, around)),)
        holds = conjunction(_not_negative(need) for need in needs)
        return (attrs.evolve(loop, body=(If(holds, interior, loop.body),)),)

    start, stop, others = loop.start, loop.stop, []
    for factor, rest in filter(None, lines):
        step = factor.constant or 0
        if step > 0:
            start = apply("maximum", start, (-rest + (step - 1)).expr() // step)
        elif step < 0:
            stop = apply("minimum", stop, (rest - step).expr() // -step)
        else:
            others.append(_not_negative(rest))
    start = start if start is loop.start else apply("minimum", start, loop.stop)
    stop = select(conjunction(others), apply("maximum", stop, start), start)
    middle = attrs.evolve(loop, start=start, stop=stop, body=interior)
    match loop.body:
        case (If(guard, _, ()),) if all(_is_all_of(assumption, guard) for assumption in assumptions):
            return (middle,)  # The range is the guard, solved exactly: there is no edge.
    return attrs.evolve(loop, stop=start), middle, attrs.evolve(loop, start=stop)


def _holds_kernels(loop: For) -> bool:
    """Whether it runs several long nests in turn. Each is peeled by itself, since two copies of all would be huge."""
    nests = (statement for statement in loop.body if not all(map(_is_tile_loop, find(For, (statement,)))))
    return loop.kind == "parallel" and len(list(nests)) > 2


def _is_all_of(assumption: _Assumption, guard: Expr) -> bool:
    """Whether the guard fails wherever the assumption does. That of ``i != 3`` covers only one side."""
    is_conjunct = assumption.value is TRUE and assumption.node in set(conjuncts(guard))
    return is_conjunct and slack(assumption.node) is not None


def _assumptions(
    block: Block, inner: tuple[For, ...], samples: Samples, is_innermost: bool
) -> Iterator[_Assumption | None]:
    """What `block` could be spared; None for each thing that only a loop among `inner` can settle."""
    for statement in block:
        guards = set(conjuncts(statement.condition)) if isinstance(statement, If) else set()
        roots = [] if isinstance(statement, For) else statement.expressions
        for node in walk(*roots):
            for value, room in _outcomes(node):
                if any(atom.reads for atom in room.atoms):
                    break
                is_tiled = any(loop.variable in room.variables for loop in inner)
                if isinstance(value, int) and not (is_tiled or is_innermost):
                    break  # A clamp outside the inner loops costs nothing.
                if any(loop.variable in room.variables and not _is_tile_loop(loop) for loop in inner):
                    yield None
                    break
                worst, is_guard = least_over(room, inner), node in guards and value is TRUE
                if worst is not None and _is_likely(worst, samples, is_guard=is_guard):
                    yield _Assumption(node, value, worst, is_tiled)
                    break
        for nested in statement.blocks:
            around = (*inner, statement) if isinstance(statement, For) else inner
            yield from _assumptions(nested, around, samples, is_innermost)


def _outcomes(node: Expr) -> list[tuple[Expr | int, Polynomial]]:
    """What `node` may come to, each with the polynomial that is then not negative."""
    if (room := slack(node)) is not None:
        return [(TRUE, room), (FALSE, -room - 1)]
    match node:
        case Call("equal" | "not_equal" as op, (a, b)) if a.dtype == INDEX:
            value, difference = (FALSE if op == "equal" else TRUE), Polynomial.of(a) - b
            return [(value, difference - 1), (value, -difference - 1)]
        case Call("minimum" | "maximum" as op, (a, b)) if node.dtype == INDEX:
            lead = (Polynomial.of(a) - b) * (1 if op == "maximum" else -1)
            return [(0, lead), (1, -lead)]
    return []


def least_over(room: Polynomial, inner: tuple[For, ...]) -> Polynomial | None:
    """The least of `room` over the loops `inner`, if it is linear in them."""
    for loop in reversed(inner):
        line = room.linear_in(loop.variable)
        if line is None or (step := line[0].constant) is None:
            return None
        room = line[1] + (Polynomial.of(loop.start) if step > 0 else Polynomial.of(loop.stop) - 1) * step
    return room


def _is_likely(room: Polynomial, samples: Samples, *, is_guard: bool) -> bool:
    value = room.expr()
    if is_guard and _at(value, {variable: points[0] for variable, points in samples.items()}) >= 0:
        return True
    ranges = Ranges()
    for variable in sorted(value.variables, key=BY_AGE):
        _, low, high = samples.get(variable, (0, NOMINAL_SIZE, NOMINAL_SIZE))
        ranges = ranges.within(variable, low, high + 1)
    return ranges.interval(room)[0] >= 0


def _at(value: Expr, point: Mapping[Var, int]) -> int:
    if value.reads:
        return 0
    return int(evaluate(value, {variable: point.get(variable, NOMINAL_SIZE) for variable in value.variables}))


def _sampled(loop: For, samples: Samples) -> Samples:
    middle = {variable: points[1] for variable, points in samples.items()}
    start = _at(loop.start, middle)
    last = max(_at(loop.stop, middle) - 1, start)
    margin = (last - start + 2) // 4
    return {**samples, loop.variable: (start, start + margin, last - margin)}


def _is_tile_loop(loop: For) -> bool:
    if loop.kind in ("lanes", "unrolled") or loop.kind.startswith("thread"):
        return True
    longest = 64 if loop.kind == "vectorized" else _LONGEST_TILE_LOOP if loop.kind == "serial" else 0
    return isinstance(loop.start, Const) and isinstance(loop.stop, Const) and loop.stop.value <= longest


def _leads_to_one_loop(block: Block) -> bool:
    match block:
        case (For(),):
            return True
        case (If(_, then, ()),):
            return _leads_to_one_loop(then)
    return False


def _assuming(block: Block, assumptions: list[_Assumption]) -> Block:
    outcomes = {assumption.node: assumption.value for assumption in assumptions}
    done: dict[Expr, Expr] = {}

    def grant(root: Expr) -> Expr:
        for node in walk(root, skip=done.__contains__):
            outcome = outcomes.get(node)
            if outcome is None:
                done[node] = rebuilt(node, done)
            else:
                done[node] = done[node.operands[outcome]] if isinstance(outcome, int) else outcome
        return done[root]

    return map_expressions(block, grant)


def _strongest(assumptions: list[_Assumption]) -> list[Polynomial]:
    """The slacks, keeping only the least of those that differ by a constant."""
    least: dict[Polynomial, int] = {}
    for assumption in assumptions:
        offset = assumption.slack.terms.get((), 0)
        least[assumption.slack - offset] = min(offset, least.get(assumption.slack - offset, offset))
    return [varying + offset for varying, offset in least.items()]


def _not_negative(value: Polynomial) -> Expr:
    positive = Polynomial(term for term in value if term[1] > 0)
    return (positive - value).expr() <= positive.expr()
