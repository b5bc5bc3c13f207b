"""How a stage's loops derive from the axes of its definition."""

from collections.abc import Mapping, Sequence

import attrs

from schedules.ir.expr import ONE, ZERO, Axis, Const, Expr
from schedules.ir.promotion import apply
from schedules.ir.simplifier import Simplifier


@attrs.frozen(eq=False)
class Split:
    parent: Axis
    outer: Axis
    inner: Axis


@attrs.frozen(eq=False)
class Fuse:
    parts: tuple[Axis, ...]
    fused: Axis


Relation = Split | Fuse


def split(axis: Axis, *, factor: Expr | None = None, parts: Expr | None = None) -> Split:
    given = factor if parts is None else parts
    assert given is not None
    if isinstance(axis.extent, Const) and isinstance(given, Const):
        given = apply("maximum", apply("minimum", given, axis.extent), 1)
    elif not isinstance(given, Const):
        given = apply("maximum", given, 1)
    other = Simplifier()((axis.extent + given - 1) // given)
    outer, inner = (other, given) if parts is None else (given, other)
    return Split(
        axis,
        Axis(f"{axis.name}.outer", ZERO, outer, axis.kind),
        Axis(f"{axis.name}.inner", ZERO, inner, axis.kind),
    )


def fuse(axes: Sequence[Axis]) -> Fuse:
    kind = axes[0].kind if axes else "spatial"
    extent: Expr = ONE
    for axis in axes:  # An empty reduction may have a negative extent, and two of those must not cancel.
        extent = extent * (apply("maximum", axis.extent, 0) if kind == "reduce" else axis.extent)
    name = ".".join([*(axis.name for axis in axes), "fused"])
    return Fuse(tuple(axes), Axis(name, ZERO, Simplifier()(extent), kind))


def offsets(
    relations: Sequence[Relation], leaves: Mapping[Axis, Expr]
) -> tuple[dict[Axis, Expr], list[Expr]]:
    """Each axis's distance from its start, given that of the leaves; and the guards of splits that overrun.

    The one rule for a tail is a guard. Later passes keep full tiles from paying for it.
    """
    found = dict(leaves)
    guards: list[Expr] = []
    for relation in reversed(relations):
        match relation:
            case Split(parent, outer, inner) if outer in found:
                found[parent] = found[outer] * inner.extent + found[inner]
                if Simplifier()(outer.extent * inner.extent - parent.extent) is not ZERO:
                    guards.append(found[parent] < parent.extent)
            case Fuse(parts, fused) if fused in found:
                rest = found[fused]
                for axis in reversed(parts[1:]):
                    found[axis], rest = rest % axis.extent, rest // axis.extent
                found.update(dict.fromkeys(parts[:1], rest))
    return found, guards
