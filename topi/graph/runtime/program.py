"""What a graph compiles to: steps on storages, for any sizes, with nothing left to look up."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import Target
from schedules.ir.expr import FALSE, ZERO, Expr, Var, variables_in
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.schedule.stage import Refusal
from schedules.te.tensor import Size
from targets.runtime.executable import Executable, Plan
from topi.dispatch.choices import Choice
from topi.dispatch.kinds import is_on_host
from topi.graph.ir.results import Group

COPY = "copy"
"""The operator of a step that the compiler has added to copy an array."""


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

    def has_size_of(self, other: "ArrayStorage") -> bool:
        """Whether that is sure for all sizes, and their elements are as wide."""
        counts = (Polynomial.of(convert(math.prod(storage.shape))) for storage in (self, other))
        return self.dtype.itemsize == other.dtype.itemsize and next(counts) == next(counts)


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

    @property
    def blocks(self) -> Sequence[Sequence["ProgramStep"]]:
        """The lists of steps that it holds."""
        return ()

    def with_blocks(self, blocks: Sequence[Sequence["ProgramStep"]]) -> "ProgramStep":
        return self

    @property
    def variables(self) -> Sequence[Var]:
        """Those that it sets itself."""
        return ()

    @property
    def expressions(self) -> Sequence[Expr]:
        """Those that it evaluates itself, apart from its kernels' own."""
        return [operand.offset for operand in self.operands]


def all_steps(steps: Sequence[ProgramStep]) -> Iterator[ProgramStep]:
    """Each step, and after it those that it holds."""
    for step in steps:
        yield step
        for block in step.blocks:
            yield from all_steps(block)


@attrs.frozen(eq=False)
class Compute(ProgramStep):
    operator: str
    executable: Executable
    in_place: frozenset[int] = frozenset()
    """The inputs that the output may be written over."""
    for_sizes: Callable[[Mapping[Var, Any]], Plan] | None = None
    """Python's functions hold the numbers that they were made with, so a step with one is planned for each size."""
    refused: tuple[Refusal, ...] = ()
    is_resumed: bool = False
    """Whether the output already holds the input that its first kernel would copy there."""

    @functools.cached_property
    def home(self) -> Target | None:
        return home_of(self.executable.target)

    @property
    def is_copy(self) -> bool:
        """Whether it only makes one storage the same as the start of another."""
        return self.operator == COPY and bool(self.in_place)

    @property
    def starts_as_copy(self) -> bool:
        """Whether writing over an input saves copying it."""
        return self.is_copy or (bool(self.in_place) and self.executable.first_copy is not None)

    @functools.cached_property
    def overwritable(self) -> list[ArrayStorage]:
        """Inputs whose every element lies where the output's that is made from it would, if they are as large."""
        if self.for_sizes is not None or self.outputs[0].offset is not ZERO:
            return []
        read, width = [operand.storage for operand in self.inputs], self.outputs[0].storage.dtype.itemsize
        return [
            storage
            for storage, offset, _ in (self.inputs[place] for place in sorted(self.in_place))
            if offset is ZERO and read.count(storage) == 1 and storage.dtype.itemsize == width
        ]

    def over_input(self, plan: Plan) -> Plan:
        """Its plan for an output that lies on one of `overwritable`."""
        return attrs.evolve(plan, steps=()) if self.is_copy else plan.in_place()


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


class Control(ProgramStep):
    """A step that cannot be planned before the call. It decides sizes, or which steps run."""


@attrs.frozen(eq=False)
class Assign(Control):
    """Sets all of these variables at once."""

    values: Mapping[Var, Expr]

    @property
    def variables(self) -> Sequence[Var]:
        return list(self.values)

    @property
    def expressions(self) -> Sequence[Expr]:
        return list(self.values.values())


@attrs.frozen(eq=False)
class Measure(Control):
    """Sets a variable to each element of its input, which is row-major and on the host."""

    sizes: Sequence[Var]
    key: str = ""
    """Under this, a `GuardError` tells a new trace what was found."""

    @property
    def variables(self) -> Sequence[Var]:
        return self.sizes


@attrs.frozen(eq=False)
class Count(Control):
    """Sets a variable to the number of such steps that the module has run before, modulo 2**31."""

    size: Var

    @property
    def variables(self) -> Sequence[Var]:
        return [self.size]


@attrs.frozen(eq=False)
class Conditional(Control):
    condition: Expr

    @property
    def expressions(self) -> Sequence[Expr]:
        return [self.condition]


class Require(Conditional):
    """Ends the call with a `GuardError` unless its condition holds."""


class Reserve(Control):
    """Gives its output the memory for its present shape. What it holds stays, so it can grow along its first axis."""


@attrs.frozen(eq=False)
class Branch(Conditional):
    then: Sequence[ProgramStep]
    otherwise: Sequence[ProgramStep] = ()

    @property
    def blocks(self) -> Sequence[Sequence[ProgramStep]]:
        return self.then, self.otherwise

    def with_blocks(self, blocks: Sequence[Sequence[ProgramStep]]) -> ProgramStep:
        return attrs.evolve(self, then=blocks[0], otherwise=blocks[1])


@attrs.frozen(eq=False)
class While(Conditional):
    body: Sequence[ProgramStep]

    @property
    def blocks(self) -> Sequence[Sequence[ProgramStep]]:
        return (self.body,)

    def with_blocks(self, blocks: Sequence[Sequence[ProgramStep]]) -> ProgramStep:
        return attrs.evolve(self, body=blocks[0])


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


@attrs.frozen(eq=False)
class Carry:
    """An output that can be made without copying the input that it starts from, if the caller keeps it as state.

    The caller then sets `flag` to 1, and passes memory for the output that already holds the input.
    """

    output: str
    input: str
    flag: Var
    axis: int | None = None
    """The axis along which it grows. With None it is written in places, and the input then gets the same writes."""
    capacity: Var | None = None
    """The length of that axis in the output's memory."""


@attrs.frozen(eq=False)
class HostCode:
    """All steps as one compiled function of the sizes. docs/formats.md says how it numbers what it uses."""

    binary: bytes
    variables: Sequence[Var]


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
    groups: Sequence[Group] = ()
    """Empty if each result of a call is one output."""
    carries: Sequence[Carry] = ()
    host_code: HostCode | None = None

    @property
    def ports(self) -> list[Port]:
        return [*self.inputs.values(), *self.outputs.values()]

    @functools.cached_property
    def storages(self) -> list[ArrayStorage]:
        used = [operand.storage for step in self.all_steps for operand in step.operands]
        return list(dict.fromkeys([*(port.storage for port in self.ports), *used]))

    @functools.cached_property
    def all_steps(self) -> list[ProgramStep]:
        return list(all_steps(self.steps))

    @functools.cached_property
    def executables(self) -> list[Executable]:
        return list(dict.fromkeys(step.executable for step in self.all_steps if isinstance(step, Compute)))

    @functools.cached_property
    def produced(self) -> frozenset[Var]:
        """The variables that its steps set."""
        return frozenset(variable for step in self.all_steps for variable in step.variables)

    @functools.cached_property
    def late_outputs(self) -> list[int]:
        """The places among `ports` of the outputs whose shapes are known only at the end of a call."""
        shapes = (variables_in(*port.shape) for port in self.ports)
        return [at for at, variables in enumerate(shapes) if not self.produced.isdisjoint(variables)]

    @functools.cached_property
    def returned_inputs(self) -> dict[int, int]:
        """By their places among `ports`, the outputs that are one of the inputs."""
        inputs = {port.storage: at for at, port in enumerate(self.inputs.values())}
        outputs = enumerate(self.outputs.values(), len(inputs))
        return {at: inputs[port.storage] for at, port in outputs if port.storage in inputs}

    @functools.cached_property
    def stateless(self) -> "ExecutionProgram":
        """As it runs when nothing is carried."""
        flags = {carry.flag > 0 for carry in self.carries}
        steps = [
            kept
            for step in self.steps
            for kept in (step.otherwise if isinstance(step, Branch) and step.condition in flags else [step])
        ]
        return attrs.evolve(self, steps=steps, carries=(), host_code=None) if flags else self

    @functools.cached_property
    def defaults(self) -> dict[Var, Expr]:
        """What the variables of `carries` are when nothing is carried."""
        found: dict[Var, Expr] = {carry.flag: ZERO for carry in self.carries}
        for carry in self.carries:
            if carry.capacity is not None and carry.axis is not None:
                found[carry.capacity] = self.outputs[carry.output].shape[carry.axis]
        return found

    @property
    def unfinished(self) -> str:
        """Why it only measures, and then asks for a new trace; empty for any other."""
        last = self.steps[-1] if self.steps else None
        return last.name if isinstance(last, Require) and last.condition is FALSE else ""

    @functools.cached_property
    def is_straight(self) -> bool:
        """Whether the sizes of its inputs are enough to plan a call."""
        return not any(isinstance(step, Control) for step in self.stateless.steps)

    @functools.cached_property
    def written_inputs(self) -> list[int]:
        """The places of the inputs that a call changes."""
        written = {operand.storage for step in self.stateless.all_steps for operand in step.outputs}
        return [at for at, port in enumerate(self.inputs.values()) if port.storage in written]
