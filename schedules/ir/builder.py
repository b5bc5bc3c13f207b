"""Writes kernels statement by statement: for a sort, which is no tensor expression, or for a GPU's pipelined tiles.

Nothing here is bounds-checked or scheduled. The kernels go through the passes and printers that all others do.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import attrs

from schedules.ir.expr import ZERO, Call, Combiner, Const, Expr, Value, Var, substitute, walk
from schedules.ir.loops import (
    BARRIER,
    Address,
    Allocate,
    Block,
    Buffer,
    Evaluate,
    For,
    If,
    JoinThreads,
    Kernel,
    Let,
    Load,
    Statement,
    Store,
    flattened,
    has_barrier,
    written_by,
)
from schedules.ir.program import Repeat
from schedules.ir.promotion import as_index, coerce, convert
from schedules.ir.ranges import Ranges

if TYPE_CHECKING:
    from schedules.te.intrinsics import Intrinsic

MOST_BLOCKS = 2**31 - 1
"""Of one launch on a GPU."""
TASKS = "tasks"
"""The kind of a kernel's outermost loop, until lowering gives its trips to a CPU's threads or to a GPU's."""

Indices: TypeAlias = "Value | tuple[Value, ...]"


@attrs.frozen(eq=False)
class Array:
    """A row-major buffer. Indexing it gives a load, and assigning to an element adds a store."""

    builder: "Builder"
    """Internal: what its stores are added to."""
    buffer: Buffer
    """The memory."""
    shape: tuple[Expr, ...]
    """Its sizes."""

    @property
    def dtype(self) -> str:
        """The type of its elements."""
        return self.buffer.dtype

    def merged(self, kept: int) -> "Array":
        """The same memory, with one axis in place of all but the last `kept`."""
        cut = len(self.shape) - kept
        return attrs.evolve(self, shape=(convert(math.prod(self.shape[:cut])), *self.shape[cut:]))

    def address(self, *indices: Value) -> Address:
        """Where an element lies, for `Builder.call`."""
        return Address(self.buffer, self._position(indices))

    def __getitem__(self, indices: Indices) -> Load:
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
        """Internal: the launches so far."""
        self.temporaries: list[Buffer] = []
        """Internal: those that `temporary` has made."""
        self._sizes: dict[Var, Expr] = {}
        self.bounds: list[Expr] = []
        """Internal: what is known of each `size`."""
        self._blocks: list[list[Statement]] = []

    def array(self, buffer: Buffer) -> Array:
        """Internal: the array that is all of `buffer`."""
        return Array(self, buffer, buffer.shape)

    def temporary(self, name: str, dtype: str, shape: Sequence[Value]) -> Array:
        """Memory that all the kernels share."""
        self.temporaries.append(buffer := Buffer(name, dtype, tuple(map(self.written_out, shape))))
        return Array(self, buffer, tuple(map(convert, shape)))

    def local(self, name: str, dtype: str, *shape: int, is_accumulator: bool = False) -> Array:
        """Memory of one task or thread, which lasts until the current block ends."""
        buffer = Buffer(name, dtype, tuple(map(convert, shape)), None, "local", is_accumulator)
        self.add(Allocate(buffer))
        return self.array(buffer)

    def shared(self, name: str, dtype: str, *shape: int, phase: int = 0, alignment: int = 16) -> Array:
        """Memory of a block of threads. See `Allocate.phase`."""
        buffer = Buffer(name, dtype, tuple(map(convert, shape)), scope="shared")
        self.add(Allocate(buffer, phase, alignment))
        return self.array(buffer)

    def size(self, name: str, value: Value, least: int = 0, most: int | None = None) -> Expr:
        """A function of the program's sizes, which the launcher works out for the kernels that it then starts.

        The kernels take it to lie within these bounds. Launches and temporaries may use it too.
        """
        if isinstance(value := convert(value), Const):
            return value
        self._sizes[variable := Var(name)] = self.written_out(value)
        self.bounds += [variable >= least, *([] if most is None else [variable <= most])]
        return variable

    def written_out(self, value: Value) -> Expr:
        """Internal: `value` in the program's own sizes."""
        return substitute(convert(value), self._sizes)

    def let(self, name: str, value: Expr) -> Expr:
        """The value that some data has now, whatever is stored later."""
        held = self.local(
            name, value.dtype
        )  # Not a `Let`, whose variable the passes would take for an index.
        held[()] = value
        return held[()]

    def add(self, statement: Statement) -> None:
        """Puts a statement at the end of the current block."""
        self._blocks[-1].append(statement)

    def call(self, function: "str | Intrinsic", *operands: Value, writes: Array | None = None) -> None:
        """Calls an intrinsic, or the dialect's ``u32`` snippet of this name, for its effect."""
        buffer, given = writes.buffer if writes else None, tuple(map(convert, operands))
        if isinstance(function, str):
            self.add(Evaluate(Call(function, "uint32", given), buffer))
        else:
            self.add(Evaluate(Call(f"intrinsic.{function.name}", "void", given), buffer, function))

    def atomic(self, operation: str, element: Load, value: Expr) -> None:
        """Joins `value` to an integer in global or shared memory, which other threads may be changing too.

        It calls the dialect's snippet ``<scope>_atomic_<operation>``.
        """
        operands = Address(element.buffer, element.index), coerce(value, element.dtype)
        name = f"{element.buffer.scope}_atomic_{operation}"
        self.add(Evaluate(Call(name, element.dtype, operands), element.buffer))

    def barrier(self) -> None:
        """Waits for all of the block's threads, each of which must come here."""
        self.add(BARRIER)

    def shuffle(self, value: Expr, distance: int) -> Expr:
        """`value` in the thread whose number is this one's xor `distance`. It needs the feature ``shuffle``."""
        self.add(
            Let(
                theirs := Var("theirs", value.dtype), Call("shuffle", value.dtype, (value, convert(distance)))
            )
        )
        return theirs

    def join(self, totals: Sequence[Load], combiner: Combiner) -> None:
        """Joins these local elements across the threads along x. All must come here, and each gets the result."""
        self.add(JoinThreads(totals, combiner, frozenset({"threadIdx.x"})))

    @contextlib.contextmanager
    def kernel(self, label: str, tasks: Value) -> Iterator[Expr]:
        """A launch of independent tasks. It gives the number of one."""
        with self._block() as body:
            yield (task := Var("task"))
        loop: Block = (For(task, ZERO, convert(tasks), tuple(body), TASKS),)
        self._launch(label, loop, convert(tasks), {})

    @contextlib.contextmanager
    def grid(self, label: str, blocks: Value, *threads: int) -> Iterator[tuple[Expr, ...]]:
        """A GPU's launch, with so many `threads` along x and y. It gives a block's number and a thread's indices.

        With no blocks there is no launch, so sizes can choose between kernels.
        """
        count = self.size("blocks", blocks, 1) if convert(blocks).operands else convert(blocks)
        extents = {
            "blockIdx.x": count,
            **dict(zip(("threadIdx.x", "threadIdx.y"), map(convert, threads), strict=False)),
        }
        indices = [Var(name) for name in ("block", "thread", "thread.y")[: len(extents)]]
        with self._block() as statements:
            yield tuple(indices)
        body = tuple(statements)
        if has_barrier(body) and Ranges().assuming(*self.bounds).interval(count)[1] > MOST_BLOCKS:
            body += (BARRIER,)  # A block may then take several trips.
        for index, (tag, extent) in reversed(list(zip(indices, extents.items(), strict=True))):
            body = (For(index, ZERO, extent, body, tag),)
        self._launch(label, body, count, extents)

    def _launch(self, label: str, body: Block, count: Expr, threads: dict[str, Expr]) -> None:
        kernel = Kernel(
            label,
            label,
            body,
            extents=(self.written_out(count),),
            threads={tag: self.written_out(extent) for tag, extent in threads.items()},
            derived=dict(self._sizes),
            may_peel=not threads,
        )
        self.steps.append(kernel)

    @contextlib.contextmanager
    def repeat(self, name: str, count: Value) -> Iterator[Expr]:
        """Launches the kernels inside in turn, `count` times."""
        first = len(self.steps)
        yield (variable := Var(name))
        kernels = tuple(step for step in self.steps[first:] if isinstance(step, Kernel))
        self.steps[first:] = [Repeat(variable, ZERO, self.written_out(count), kernels)]

    @contextlib.contextmanager
    def loop(self, name: str, stop: Value, kind: str = "serial", *, start: Value = 0) -> Iterator[Expr]:
        """A loop of one of the kinds of `For`. It gives the variable."""
        with self._block() as body:
            yield (variable := Var(name))
        self.add(For(variable, as_index(start, "A start"), as_index(stop, "A count"), tuple(body), kind))

    @contextlib.contextmanager
    def unrolled(self, **counts: int) -> Iterator[tuple[Expr, ...]]:
        """Nested unrolled loops, by name, from the outermost in. It gives their variables."""
        with contextlib.ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(*loop, "unrolled")) for loop in counts.items())

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """What is written inside runs only if `condition` holds."""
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
