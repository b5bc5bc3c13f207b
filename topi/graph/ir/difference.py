"""Finds the first node of a graph on which two targets disagree."""

import math
from collections.abc import Sequence
from typing import Any, cast

import attrs
import numpy as np

from genericfunc import Target
from genericfunc.target import TargetLike
from schedules.ir import dtypes
from targets.errors import UnsupportedError
from targets.runtime import transfers
from topi.graph.ir.graph import Graph, checked_graph
from topi.graph.ir.nodes import Node, Sizes
from topi.graph.ir.signature import checked_view


@attrs.frozen
class Difference:
    """Where two targets first disagree: at `index` in an output of `node`, they give `values`."""

    node: Node
    output: int
    index: tuple[int, ...]
    values: tuple[float, float]
    targets: tuple[Target, Target]

    def __str__(self) -> str:
        (a, b), (here, there) = self.values, self.targets
        return (
            f"{self.node.name!r} ({self.node.operator.name}) gives {a} on '{here}' and {b} on '{there}', at "
            f"{list(self.index)} of {self.node.outputs[self.output]!r}."
        )


class _Found(BaseException):
    """Ends the run at a difference."""


def first_difference(
    graph: Graph,
    first: TargetLike,
    second: TargetLike,
    /,
    *inputs: object,
    tolerance: float | None = None,
    **named: object,
) -> Difference | None:
    """The first node at which two targets differ, or None. Both get the first's results as each node's inputs.

    `tolerance` is relative to an output's largest finite element. By default it is the square root of the
    dtype's epsilon; integers must be equal.
    """
    targets = Target(first), Target(second)

    def apply(node: Node, arrays: Sequence[object], sizes: Sizes) -> Sequence[object]:
        with targets[0]:
            ours = node.apply(arrays, sizes)
        with targets[1]:
            theirs = node.apply(arrays, sizes)
        for place, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if (index := _worst(a, b, tolerance)) is not None:
                raise _Found(Difference(node, place, index, (a[index].item(), b[index].item()), targets))
        return ours

    def compare(variant: Graph, arrays: Sequence[object]) -> None:
        if variant.deferral:
            raise UnsupportedError(f"{variant.name} has no nodes to compare, since {variant.deferral}.")
        views = map(checked_view, variant.signature.names, arrays)
        variant.run(list(map(transfers.to_numpy, views)), apply)

    try:
        return checked_graph(graph).with_variant(compare, inputs, named)
    except _Found as found:
        return cast(Difference, found.args[0])


def _worst(a: Any, b: Any, tolerance: float | None) -> tuple[int, ...] | None:
    gaps = a != b
    if dtypes.is_float(a.dtype.name):
        import ml_dtypes  # It takes longer to import than all the rest.

        tolerance = math.sqrt(ml_dtypes.finfo(a.dtype).eps) if tolerance is None else tolerance  # type: ignore[no-untyped-call]
        a, b = a.astype(np.float64), b.astype(np.float64)
        with np.errstate(all="ignore"):
            gaps = np.where(gaps & ~(np.isnan(a) & np.isnan(b)), np.nan_to_num(abs(a - b), nan=np.inf), 0)
        gaps = gaps * (gaps > tolerance * abs(a[np.isfinite(a)]).max(initial=0))
    return tuple(map(int, np.unravel_index(gaps.argmax(), a.shape))) if gaps.any() else None
