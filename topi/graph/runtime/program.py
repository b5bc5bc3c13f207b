"""What a graph compiles to: steps on storages, for any sizes, with nothing left to look up."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import Target
from schedules.ir.expr import ONE, Expr, Var
from targets.runtime.executable import Executable, Plan
from topi.dispatch.choices import Choice


@attrs.frozen(eq=False)
class Storage:
    """The memory of one array, with no gaps. It is the caller's, a constant, or a part of an arena."""

    name: str
    home: Target | None
    """Whose device holds it; None for the host."""
    shape: tuple[Expr, ...]
    dtype: np.dtype[Any]
    data: npt.NDArray[Any] | None = None

    @functools.cached_property
    def size(self) -> Expr:
        return math.prod(self.shape, start=ONE)


class Operand(NamedTuple):
    storage: Storage
    offset: Expr
    """In elements."""


@attrs.frozen
class Port:
    """An input or an output."""

    storage: Storage
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...] | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.storage.dtype


@attrs.frozen(eq=False, kw_only=True)
class Step:
    name: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    partition: int


@attrs.frozen(eq=False, kw_only=True)
class Compute(Step):
    operator: str
    executable: Executable
    home: Target | None
    in_place: frozenset[int] = frozenset()
    """The inputs that the output may be written over."""
    for_sizes: Callable[[Mapping[Var, Any]], Plan] | None = None
    """Python's functions hold the numbers that they were made with, so a step with one is planned for each size."""


@attrs.frozen(eq=False, kw_only=True)
class Delegated(Step):
    """A subgraph that a delegate compiled. Its operands are whole, and on the host."""

    target: Target
    compiled: bytes
    shapes: tuple[tuple[Expr, ...], ...]
    """Of the inputs, then the outputs."""


@attrs.frozen(eq=False, kw_only=True)
class Send(Step):
    """Starts a copy from the host to a device."""


@attrs.frozen(eq=False, kw_only=True)
class Fetch(Step):
    """Starts a copy from a device, which its `Arrive` ends. It has no outputs."""


@attrs.frozen(eq=False, kw_only=True)
class Arrive(Step):
    fetch: Fetch


@attrs.frozen
class Partition:
    target: str
    nodes: tuple[str, ...]
    reason: str


@attrs.frozen
class Batching:
    """Whether these inputs may be cut along their first axis, and the results for the parts be put together."""

    inputs: tuple[str, ...]
    axes: tuple[int, ...]
    """If they may, the axis along which each output is put together."""
    problem: str | None
    """If not, why."""


@attrs.frozen(eq=False, kw_only=True)
class ExecutionProgram:
    name: str
    target: Target
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    is_single: bool
    steps: Sequence[Step]
    requirements: Mapping[Expr, str]
    partitions: Sequence[Partition]
    choices: Sequence[Choice]
    refusals: Mapping[str, Mapping[str, str]]
    """By a node's name, why each target that it was offered to does not run it."""
    origin: str = ""
    """As its graph's. It tells a new version of a module from another of the same name."""
    batchings: Callable[[], Sequence[Batching]] = tuple
    """They are proved when they are first asked for."""

    @property
    def ports(self) -> list[Port]:
        return [*self.inputs.values(), *self.outputs.values()]

    @functools.cached_property
    def storages(self) -> list[Storage]:
        used = [operand.storage for step in self.steps for operand in (*step.inputs, *step.outputs)]
        return list(dict.fromkeys([*(port.storage for port in self.ports), *used]))
