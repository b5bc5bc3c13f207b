"""Finds when a tile of scores lies wholly on the live side of a mask that compares positions, such as a causal one."""

from collections.abc import Iterator, Mapping

from schedules import te
from schedules.analysis import KeyPass
from schedules.dtypes import INDEX
from schedules.loops import FALSE, TRUE, Call, Const, Expr, conjunction, slack, substitute, walk

Spans = Mapping[te.Axis, tuple[Expr, int]]
"""The first index and the length of a tile, along some axes."""


def tests_of_positions(own: KeyPass, key: te.Axis, spans: Spans) -> tuple[dict[Expr, Expr], Expr]:
    """What some of a pass's comparisons come to where keys are live, and whether they do so throughout the tile."""
    decided, clear = dict[Expr, Expr](), list[Expr]()
    for test, outcome in _when_live(own):
        is_new = key in test.variables and test not in decided
        if is_new and (holds := _throughout(test, outcome, spans)) is not None:
            decided[test] = TRUE if outcome else FALSE
            clear.append(holds)
    return decided, conjunction(clear)


def _when_live(own: KeyPass) -> Iterator[tuple[Expr, bool]]:
    for reduction in own.with_maximum:
        yield from _parts(reduction.where, True)
        for node in walk(*reduction.terms):
            match node:
                case Call("select", (condition, _, Const())):
                    yield from _parts(condition, True)
                case Call("select", (condition, Const(), _)):
                    yield from _parts(condition, False)


def _parts(condition: Expr, outcome: bool) -> Iterator[tuple[Expr, bool]]:
    match condition:
        case Call("and" | "or" as op, operands) if outcome == (op == "and"):
            for operand in operands:
                yield from _parts(operand, outcome)
        case Call("not", (operand,)):
            yield from _parts(operand, not outcome)
        case _:
            yield condition, outcome


def _throughout(test: Expr, outcome: bool, spans: Spans) -> Expr | None:
    """A linear comparison has that outcome throughout the tile if it does in the least likely corner."""
    is_positional = all(x in spans if isinstance(x, te.Axis) else x.dtype == INDEX for x in test.variables)
    if test.reads or not is_positional or (room := slack(test)) is None:
        return None
    corner: dict[Expr, Expr] = {}
    for axis, (first, length) in spans.items():
        if (line := room.linear_in(axis)) is None or (slope := line[0].constant) is None:
            return None
        corner[axis] = first + (length - 1 if (slope < 0) == outcome else 0)
    there = substitute(room.expr(), corner)
    return there >= 0 if outcome else there < 0
