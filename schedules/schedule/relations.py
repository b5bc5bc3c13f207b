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
    count: Expr
    counts_parts: bool
    """Whether `count` was given for the outer loop, and not the inner."""
    is_exact: bool


@attrs.frozen(eq=False)
class Fuse:
    parts: tuple[Axis, ...]
    fused: Axis


Relation = Split | Fuse


def split(axis: Axis, count: Expr, *, counts_parts: bool = False, is_exact: bool = False) -> Split:
    outer, inner = _split_extents(axis.extent, count, counts_parts, is_exact)
    parts = (
        Axis(f"{axis.name}.outer", ZERO, outer, axis.kind),
        Axis(f"{axis.name}.inner", ZERO, inner, axis.kind),
    )
    return Split(axis, *parts, count, counts_parts, is_exact)


def fuse(axes: Sequence[Axis]) -> Fuse:
    kind = axes[0].kind if axes else "spatial"
    name = ".".join([*(axis.name for axis in axes), "fused"])
    return Fuse(tuple(axes), Axis(name, ZERO, _fused_extent([axis.extent for axis in axes], kind), kind))


class Extents(dict[Axis, Expr]):
    """The length of each loop when a stage computes only a region, whose axes have the lengths `given`."""

    def __init__(self, relations: Sequence[Relation], given: Mapping[Axis, Expr]) -> None:
        super().__init__(given)
        for relation in relations if given else ():
            match relation:
                case Split(parent, outer, inner, count, counts_parts, is_exact) if parent in self:
                    self[outer], self[inner] = _split_extents(self[parent], count, counts_parts, is_exact)
                case Fuse(parts, fused) if fused not in self and not self.keys().isdisjoint(parts):
                    self[fused] = _fused_extent([self[part] for part in parts], fused.kind)

    def __missing__(self, axis: Axis) -> Expr:
        return axis.extent


def offsets(
    relations: Sequence[Relation], leaves: Mapping[Axis, Expr], extents: Extents | None = None
) -> tuple[dict[Axis, Expr], list[Expr]]:
    """Each axis's distance from its start, given that of the leaves; and the guards of splits that overrun.

    The one rule for a tail is a guard. Later passes keep full tiles from paying for it.
    """
    found, extents = dict(leaves), Extents((), {}) if extents is None else extents
    guards: list[Expr] = []
    for relation in reversed(relations):
        match relation:
            case Split(parent, outer, inner) if outer in found:
                found[parent] = found[outer] * extents[inner] + found[inner]
                if Simplifier()(extents[outer] * extents[inner] - extents[parent]) is not ZERO:
                    guards.append(found[parent] < extents[parent])
            case Fuse(parts, fused) if fused in found:
                found.update(
                    zip(parts, unflattened(found[fused], [extents[part] for part in parts]), strict=True)
                )
    return found, guards


def unflattened(position: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The indices of the element at `position` in row-major order."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(position % extent)
        position = position // extent
    return [position, *reversed(indices)] if extents else []


def _split_extents(extent: Expr, count: Expr, counts_parts: bool, is_exact: bool) -> tuple[Expr, Expr]:
    if isinstance(extent, Const) and isinstance(count, Const) and not is_exact:
        count = apply("minimum", count, extent)
    count = apply("maximum", count, 1)
    other = Simplifier()((extent + count - 1) // count)
    return (count, other) if counts_parts else (other, count)


def _fused_extent(extents: Sequence[Expr], kind: str) -> Expr:
    total: Expr = ONE
    for extent in extents:  # An empty reduction may have a negative extent, and two of those must not cancel.
        total = total * (apply("maximum", extent, 0) if kind == "reduce" else extent)
    return Simplifier()(total)
