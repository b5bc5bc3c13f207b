"""What a graph compiles to: steps on storages, for any sizes, with nothing left to look up."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import Target
from schedules.ir.expr import ZERO, Expr, Var
from schedules.schedule.stage import Refusal
from schedules.te.tensor import Size
from targets.runtime.executable import Executable, Plan
from topi.dispatch.choices import Choice
from topi.dispatch.kinds import is_on_host


def home_of(target: Target) -> Target | None:
    """The target whose device holds its arrays; None for the host."""
    return None if is_on_host(target) else target


@attrs.frozen(eq=False)
class ArrayStorage:
    """The memory of one array, with no gaps. It is the caller's, a constant, or a part of an arena."""

    name: str
    home: Target | None
    shape: tuple[Expr, ...]
    dtype: np.dtype[Any]
    data: npt.NDArray[Any] | None = None


class Operand(NamedTuple):
    """Where an array lies in a storage, in elements."""

    storage: ArrayStorage
    offset: Expr = ZERO
    strides: Sequence[Size] | None = None
    """None for row-major. Only the compiler needs them, since a kernel has its own."""


@attrs.frozen
class Port:
    """An input or an output."""

    storage: ArrayStorage
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...] | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.storage.dtype


@attrs.frozen(eq=False)
class ProgramStep:
    name: str
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    partition: int

    @property
    def operands(self) -> list[Operand]:
        return [*self.inputs, *self.outputs]


@attrs.frozen(eq=False)
class Compute(ProgramStep):
    operator: str
    executable: Executable
    in_place: frozenset[int] = frozenset()
    """The inputs that the output may be written over."""
    for_sizes: Callable[[Mapping[Var, Any]], Plan] | None = None
    """Python's functions hold the numbers that they were made with, so a step with one is planned for each size."""
    refused: tuple[Refusal, ...] = ()

    @functools.cached_property
    def home(self) -> Target | None:
        return home_of(self.executable.target)


@attrs.frozen(eq=False)
class Delegated(ProgramStep):
    """A subgraph that a delegate compiled. Its operands are whole, and on the host."""

    target: Target
    compiled: bytes
    shapes: Sequence[tuple[Expr, ...]]
    """The shape of each operand."""


class Send(ProgramStep):
    """Starts a copy from the host to a device."""


class Fetch(ProgramStep):
    """Starts a copy from a device, which its `Arrive` ends. It has no outputs."""


@attrs.frozen(eq=False)
class Arrive(ProgramStep):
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
    steps: Sequence[ProgramStep]
    requirements: Mapping[Expr, str]
    partitions: Sequence[Partition]
    choices: Sequence[Choice]
    refusals: Mapping[str, Mapping[str, str]]
    """By a node's name, why each target that it was offered to does not run it."""
    origin: str = ""
    """Its graph's origin, which tells a new version of a module from another of the same name."""
    batchings: Callable[[], Sequence[Batching]] = tuple
    """They are proved when they are first asked for."""

    @property
    def ports(self) -> list[Port]:
        return [*self.inputs.values(), *self.outputs.values()]

    @functools.cached_property
    def storages(self) -> list[ArrayStorage]:
        used = [operand.storage for step in self.steps for operand in step.operands]
        return list(dict.fromkeys([*(port.storage for port in self.ports), *used]))
