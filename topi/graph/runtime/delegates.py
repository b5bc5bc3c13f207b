"""Delegates: accelerators that are offered the nodes of a graph."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy.typing as npt

from genericfunc import ArgumentError, Target, generic_func
from genericfunc.target import TargetLike
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node

Runner = Callable[[Sequence[npt.NDArray[Any]], Sequence[npt.NDArray[Any]]], object]


class Delegate:
    """A target, as a delegate. The figures decide whether a partition repays its copies."""

    target: Target
    """Where the nodes that it takes run."""
    speedup: float = 20
    """How many times as fast as the module's own target it is taken to be."""
    bandwidth: float = 12e9
    """The speed of a copy, in bytes a second."""
    latency: float = 10e-6
    """The seconds that any copy takes."""

    def __init__(self, target: TargetLike) -> None:
        self.target = Target(target)

    def refusal(self, node: Node) -> str | None:
        """Why it does not take this node; None if it does. What its target cannot compile is refused anyway."""
        return None


class SubgraphDelegate(Delegate, abc.ABC):
    """One that lowers whole subgraphs its own way. Its target needs no back end."""

    @abc.abstractmethod
    def compile(self, graph: Graph) -> bytes:
        """All that `load` needs, the graph's constants included. A saved module keeps these bytes."""

    @abc.abstractmethod
    def load(self, compiled: bytes) -> Runner:
        """A function ``run(inputs, outputs)`` that fills `outputs`; both are lists of row-major NumPy arrays.

        Threads may call it at once.
        """


@generic_func("topi.graph.get_delegate")
def get_delegate(target: Target) -> Delegate:
    """What `target` is as a delegate. A plugin overrides this for its kind."""
    return Delegate(target)


def as_delegate(given: Delegate | TargetLike) -> Delegate:
    if isinstance(given, Delegate):
        return given
    with Target(given) as target:
        return get_delegate(target)


def as_delegates(given: Iterable[Delegate | TargetLike]) -> list[Delegate]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise ArgumentError(f"delegates= is a list, such as ['cuda'], not {given!r}.")
    return [as_delegate(delegate) for delegate in given]
