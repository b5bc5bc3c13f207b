"""Separates full tiles from edge tiles, and a stencil's interior from its border.

Guards of tails, masks of padded reads, tests of indices, and indices that are clamped, reflected or wrapped all
come down to inequalities. Those that hold over most of the loops are tested once for a whole tile, or solved for
a loop's range, and the copy of the body that runs there has none of them. The edges keep the general body.
"""

import functools
from collections.abc import Iterator, Mapping, Set

import attrs

from schedules.ir.cost import NOMINAL_SIZE
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import (
    BY_AGE,
    FALSE,
    TRUE,
    Call,
    Const,
    Expr,
    Var,
    evaluate,
    rebuilt,
    variables_in,
    walk,
)
from schedules.ir.loops import Block, For, If, Kernel, Statement, find, has_barrier, replace
from schedules.ir.operations import conjunction, conjuncts, select
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply
from schedules.ir.ranges import Ranges, slack

_LONGEST_TILE_LOOP = 16  # A serial loop no longer than this, such as over a filter's taps, is part of a tile.

Samples = Mapping[Var, tuple[int, int, int]]
"""For each loop around, its first value, and those a quarter of the way in from each end."""


@attrs.frozen(eq=False)
class _Assumption:
    """`node` is `value` throughout a tile if none of `slacks` is negative."""

    node: Expr
    value: Expr
    slacks: list[Polynomial]
    is_tiled: bool
    """Whether the node differs within a tile."""


def peel_loops(kernel: Kernel) -> Kernel:
    return attrs.evolve(kernel, body=_peel(kernel.body, {})) if kernel.may_peel else kernel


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
    search = _Search(loop.variable, not find(For, loop.body), samples, abreast)
    found = list(_assumptions(loop.body, (), search))
    if (
        None in found
    ):  # Edges are not peeled further, so a clamp that an inner loop can live with is not worth one.
        found = [None, *_assumptions(loop.body, (), attrs.evolve(search, takes_indices=False))]
    assumptions = list(filter(None, found))
    waits = None in found and _leads_to_one_loop(loop.body)  # An inner loop will settle all at once.
    is_involved = any(loop.variable in room.variables for known in assumptions for room in known.slacks)
    if waits or _holds_kernels(loop) or loop.kind.startswith("thread") or not is_involved:
        return (attrs.evolve(loop, body=_peel(loop.body, samples, around)),)
    if loop.kind == "unrolled" and not any(assumption.is_tiled for assumption in assumptions):
        return (loop,)
    interior = _peel(replace(loop.body, {known.node: known.value for known in assumptions}), samples, around)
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


@attrs.frozen(eq=False)
class _Search:
    """The loop for which assumptions are sought."""

    variable: Var
    is_innermost: bool
    samples: Samples
    abreast: Set[Var]
    """The loops on which no assumption may depend."""
    takes_indices: bool = True
    """Whether clamps and the like count, or only conditions."""


def _assumptions(block: Block, inner: tuple[For, ...], search: _Search) -> Iterator[_Assumption | None]:
    """What `block` could be spared; None for each thing that only a loop among `inner` can settle."""
    tile = {loop.variable for loop in inner}
    waiting = {loop.variable for loop in inner if not _is_tile_loop(loop)}
    spread = {search.variable, *(loop.variable for loop in inner if loop.kind != "serial")}

    def is_free(node: Expr) -> bool:
        """An index costs little if the inner loops leave it alone, or if only serial ones among them change it."""
        if node.dtype != INDEX or search.is_innermost:
            return False
        return (
            not search.takes_indices or tile.isdisjoint(node.variables) or spread.isdisjoint(node.variables)
        )

    for statement in block:
        guards = set(conjuncts(statement.condition)) if isinstance(statement, If) else set()
        roots = [] if isinstance(statement, For) else statement.expressions
        granted: dict[Expr, Expr] = {}  # A clamp of a clamp is linear only once the inner one is gone.
        for node in walk(*roots, skip=is_free):
            granted[node] = rebuilt(node, granted)
            for value, rooms in _outcomes(granted[node]):
                used = variables_in(*(atom for room in rooms for atom in room.atoms))
                if any(atom.reads for room in rooms for atom in room.atoms):
                    break
                if not waiting.isdisjoint(used):
                    yield None
                    break
                worst = [least for room in rooms if (least := least_over(room, inner)) is not None]
                is_guard = node in guards and value is TRUE
                if len(worst) == len(rooms) and all(
                    search.abreast.isdisjoint(room.variables)
                    and _is_likely(room, search.samples, is_guard=is_guard)
                    for room in worst
                ):
                    granted[node] = value
                    yield _Assumption(node, value, worst, not tile.isdisjoint(used))
                    break
        for nested in statement.blocks:
            yield from _assumptions(
                nested, (*inner, statement) if isinstance(statement, For) else inner, search
            )


def _outcomes(node: Expr) -> list[tuple[Expr, list[Polynomial]]]:
    """What `node` may come to, each with the polynomials that are then not negative."""
    if (room := slack(node)) is not None:
        return [(TRUE, [room]), (FALSE, [-room - 1])]
    match node:
        case Call("equal" | "not_equal" as op, (a, b)) if a.dtype == INDEX:
            value, difference = (FALSE if op == "equal" else TRUE), Polynomial.of(a) - b
            return [(value, [difference - 1]), (value, [-difference - 1])]
        case Call("minimum" | "maximum" as op, (a, b)) if node.dtype == INDEX:
            lead = (Polynomial.of(a) - b) * (1 if op == "maximum" else -1)
            return [(a, [lead]), (b, [-lead])]
        case Call("abs", (a,)) if node.dtype == INDEX:
            return [(a, [Polynomial.of(a)]), (-a, [-Polynomial.of(a)])]
        case Call("remainder", (a, period)) if node.dtype == INDEX and _is_long(period):
            return [(a, [Polynomial.of(a), Polynomial.of(period) - a - 1])]
    return []


def _is_long(period: Expr) -> bool:
    return not isinstance(period, Const) or period.value > _LONGEST_TILE_LOOP


def least_over(room: Polynomial, inner: tuple[For, ...]) -> Polynomial | None:
    """What has the sign of the least of `room` over the loops `inner`, if that is linear in them."""
    for loop in reversed(inner):
        room = without_quotient(room, loop.variable)
        line = room.linear_in(loop.variable)
        if line is None or (step := line[0].constant) is None:
            return None
        room = line[1] + (Polynomial.of(loop.start) if step > 0 else Polynomial.of(loop.stop) - 1) * step
    return room


def without_quotient(room: Polynomial, variable: Var) -> Polynomial:
    """``x // d + r >= 0`` is ``x + r * d >= 0``, which is how a pixel's place is tested among fused channels."""
    match [atom for atom in room.atoms if variable in atom.variables]:
        case [Call("floor_divide", (x, Const(d))) as quotient] if d > 0:
            sign, rest = room.around(quotient)
            if sign.constant in (1, -1):
                return without_quotient(sign * x + rest * d + (d - 1) * (sign.constant < 0), variable)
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


def _strongest(assumptions: list[_Assumption]) -> list[Polynomial]:
    """The slacks, keeping only the least of those that differ by a constant."""
    least: dict[Polynomial, int] = {}
    for room in (room for assumption in assumptions for room in assumption.slacks):
        offset = room.terms.get((), 0)
        least[room - offset] = min(offset, least.get(room - offset, offset))
    return [varying + offset for varying, offset in least.items()]


def _not_negative(value: Polynomial) -> Expr:
    positive = Polynomial(term for term in value if term[1] > 0)
    return (positive - value).expr() <= positive.expr()
