"""Writes kernels statement by statement, for an algorithm that is no tensor expression, such as a sort.

Nothing here is bounds-checked or scheduled. The kernels go through the passes and printers that all others do.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from schedules.ir.expr import ZERO, Expr, Value, Var, walk
from schedules.ir.loops import (
    Allocate,
    Block,
    Buffer,
    For,
    If,
    Kernel,
    Load,
    Statement,
    Store,
    flattened,
    written_by,
)
from schedules.ir.program import Repeat
from schedules.ir.promotion import as_index, coerce, convert

TASKS = "tasks"
"""The kind of a kernel's outermost loop, until lowering gives its trips to a CPU's threads or to a GPU's."""

Indices: TypeAlias = "Value | tuple[Value, ...]"


@attrs.frozen(eq=False)
class Array:
    """A row-major buffer. Indexing it gives a load, and assigning to an element adds a store."""

    builder: "Builder"
    buffer: Buffer
    shape: tuple[Expr, ...]

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    def merged(self, kept: int) -> "Array":
        """The same memory, with one axis in place of all but the last `kept`."""
        cut = len(self.shape) - kept
        return attrs.evolve(self, shape=(convert(math.prod(self.shape[:cut])), *self.shape[cut:]))

    def __getitem__(self, indices: Indices) -> Expr:
        return Load(self.buffer, self._position(indices))

    def __setitem__(self, indices: Indices, value: Value) -> None:
        self.builder.add(Store(self.buffer, self._position(indices), coerce(convert(value), self.dtype)))

    def _position(self, indices: Indices) -> Expr:
        listed = indices if isinstance(indices, tuple) else (indices,)
        return flattened([as_index(index, "An index") for index in listed], self.shape)


class Builder:
    """Collects steps and temporaries. Python's ``with`` blocks become the loops and branches."""

    def __init__(self) -> None:
        self.steps: list[Kernel | Repeat] = []
        self.temporaries: list[Buffer] = []
        self._blocks: list[list[Statement]] = []

    def array(self, buffer: Buffer) -> Array:
        return Array(self, buffer, buffer.shape)

    def temporary(self, name: str, dtype: str, shape: Sequence[Value]) -> Array:
        """Memory that all the kernels share."""
        self.temporaries.append(buffer := Buffer(name, dtype, tuple(map(convert, shape))))
        return self.array(buffer)

    def local(self, name: str, dtype: str, *shape: int) -> Array:
        """Memory of one task, which lasts until the current block ends."""
        self.add(Allocate(buffer := Buffer(name, dtype, tuple(map(convert, shape)), scope="local")))
        return self.array(buffer)

    def let(self, name: str, value: Expr) -> Expr:
        """The value that some data has now, whatever is stored later."""
        held = self.local(
            name, value.dtype
        )  # Not a `Let`, whose variable the passes would take for an index.
        held[()] = value
        return held[()]

    def add(self, statement: Statement) -> None:
        self._blocks[-1].append(statement)

    @contextlib.contextmanager
    def kernel(self, label: str, tasks: Value) -> Iterator[Expr]:
        """A launch of independent tasks. It gives the number of one."""
        with self._block() as body:
            yield (task := Var("task"))
        loop: Block = (For(task, ZERO, convert(tasks), tuple(body), TASKS),)
        self.steps.append(Kernel(label, label, loop, extents=(convert(tasks),)))

    @contextlib.contextmanager
    def repeat(self, name: str, count: int) -> Iterator[Expr]:
        """Launches the kernels inside in turn, `count` times."""
        first = len(self.steps)
        yield (variable := Var(name))
        kernels = tuple(step for step in self.steps[first:] if isinstance(step, Kernel))
        self.steps[first:] = [Repeat(variable, ZERO, convert(count), kernels)]

    @contextlib.contextmanager
    def loop(self, name: str, count: Value, kind: str = "serial") -> Iterator[Expr]:
        with self._block() as body:
            yield (variable := Var(name))
        self.add(For(variable, ZERO, as_index(count, "A count"), tuple(body), kind))

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._block() as body:
            yield
        # The simplifier takes a condition to hold throughout its block.
        written = written_by(tuple(body))
        if any(isinstance(node, Load) and node.buffer in written for node in walk(condition)):
            condition = self.let("holds", condition)
        self.add(If(condition, tuple(body)))

    @contextlib.contextmanager
    def _block(self) -> Iterator[list[Statement]]:
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()
