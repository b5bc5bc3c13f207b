"""Finds the first node of a graph on which two targets disagree."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import Target
from genericfunc.target import TargetLike
from schedules.ir import dtypes
from targets.runtime import transfers
from topi.graph.ir.graph import Graph, checked_graph
from topi.graph.ir.interpreter import called, checked_view
from topi.graph.ir.nodes import Node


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
    on_host = [transfers.to_numpy(checked_view("inputs", array)) for array in inputs]
    named = {name: transfers.to_numpy(checked_view(name, array)) for name, array in named.items()}

    def compare(variant: Graph) -> Difference | None:
        interpreter = variant.interpreter(on_host, named)

        def run(target: Target, node: Node, arrays: Sequence[object]) -> Sequence[Any]:
            with target:
                return called(node, arrays, interpreter.sizes)

        for node, arrays, ours in interpreter.steps(functools.partial(run, targets[0])):
            for place, (a, b) in enumerate(zip(ours, run(targets[1], node, arrays), strict=True)):
                if (index := _worst(a, b, tolerance)) is not None:
                    return Difference(node, place, index, (a[index].item(), b[index].item()), targets)
        return None

    return checked_graph(graph).with_variant(compare, on_host, named)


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
