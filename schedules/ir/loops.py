"""The loop IR: immutable statements over flat buffers, gathered into kernels.

Expressions here are pure and total, so any may be evaluated early. A read that a condition protects carries
its own mask, and a bad index from data is reported by a statement.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias, TypeVar

import attrs

from schedules.ir import dtypes
from schedules.ir.expr import FALSE, ONE, TRUE, ZERO, Call, Combiner, Expr, Var, intern, substituter, walk
from schedules.ir.operations import call, constant
from schedules.ir.ranges import Ranges

if TYPE_CHECKING:
    from schedules.te.intrinsics import Intrinsic


def flattened(indices: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """The position of an element in row-major order."""
    position: Expr = ZERO
    for index, extent in zip(indices, extents, strict=True):
        position = position * extent + index
    return position


@attrs.frozen(eq=False)
class Buffer:
    """An array in memory. Each is distinct, whatever its name."""

    name: str
    """Any text."""
    dtype: str
    """The type of its elements."""
    shape: tuple[Expr, ...]
    """Its sizes, as expressions in those of the program."""
    strides: tuple[Expr, ...] | None = None
    """The step along each axis, in elements; None for row-major."""
    scope: str = "global"
    """``global``, ``shared`` by a block's threads, or ``local`` to one thread."""
    is_accumulator: bool = False
    """Whether it holds a reduction's running total, to which a product may be added with one rounding."""

    @property
    def length(self) -> int:
        """The number of elements that one of constant shape takes up."""
        if any(size is ZERO for size in self.shape):
            return 0
        return int(self.flat_index([size - 1 for size in self.shape])) + 1

    def flat_index(self, indices: Sequence[Expr]) -> Expr:
        """The position of the element at these indices."""
        if self.strides is None:
            return flattened(indices, self.shape)
        return sum((index * stride for index, stride in zip(indices, self.strides, strict=True)), start=ZERO)


@attrs.frozen(eq=False, init=False, repr=False)
class Load(Expr):
    """``buffer[index]`` where `mask` holds; elsewhere zero, and memory is not touched."""

    __match_args__ = ("buffer",)
    buffer: Buffer
    """What it reads."""

    def __new__(cls, buffer: Buffer, index: Expr, mask: Expr = TRUE, dtype: str | None = None) -> Self:
        return intern(cls, id(buffer), dtype or buffer.dtype, (index, mask), buffer=buffer, reads=True)

    @property
    def index(self) -> Expr:
        """The position, counted in elements from the buffer's first."""
        return self.operands[0]

    @property
    def mask(self) -> Expr:
        """The condition under which it reads."""
        return self.operands[1]

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        """Internal: zero if the mask is false."""
        if operands[1] is FALSE and dtypes.lanes(self.dtype) == 1:
            return constant(0, self.dtype)
        return Load(self.buffer, operands[0], operands[1], self.dtype)

    def spell(self, name_of: Callable[[object], str], operands: list[str]) -> str:
        """Internal: its text in printed loops."""
        return f"{name_of(self.buffer)}[{operands[0]}{'' if self.mask is TRUE else ' if ' + operands[1]}]"


@attrs.frozen(eq=False, init=False, repr=False)
class Address(Load):
    """Where ``buffer[index]`` lies, for an operation that takes a pointer."""

    __match_args__ = ("buffer",)

    def __new__(cls, buffer: Buffer, index: Expr) -> Self:
        return Load.__new__(cls, buffer, index, TRUE, "pointer")

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        """Internal: the address at another index."""
        return Address(self.buffer, operands[0])

    def spell(self, name_of: Callable[[object], str], operands: list[str]) -> str:
        """Internal: its text in printed loops."""
        return f"&{name_of(self.buffer)}[{operands[0]}]"


@attrs.frozen(eq=False)
class Statement:
    """What every statement has, for passes that treat them all alike."""

    _expression_fields: ClassVar[tuple[str, ...]] = ()
    _block_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def expressions(self) -> list[Expr]:
        """Its own expressions, without those of the statements inside it."""
        return [getattr(self, field) for field in self._expression_fields]

    @property
    def blocks(self) -> list[Block]:
        """The blocks directly inside it."""
        return [getattr(self, field) for field in self._block_fields]

    def with_expressions(self, change: Callable[[Expr], Expr]) -> Self:
        """The statement with `change` applied to each of `expressions`."""
        return self._changed(self._expression_fields, change)

    def with_blocks(self, change: Callable[[Block], Block]) -> Self:
        """The statement with `change` applied to each of `blocks`."""
        return self._changed(self._block_fields, change)

    def _changed(self, fields: Sequence[str], change: Callable[[_Part], _Part]) -> Self:
        changes = {}
        for field in fields:
            if (new := change(old := getattr(self, field))) is not old:
                changes[field] = new
        return attrs.evolve(self, **changes) if changes else self


Block: TypeAlias = tuple[Statement, ...]
_Part = TypeVar("_Part", Expr, Block)
_Statement = TypeVar("_Statement", bound=Statement)


@attrs.frozen(eq=False)
class Store(Statement):
    """``buffer[index] = value``."""

    _expression_fields = ("index", "value", "mask")
    buffer: Buffer
    """What it writes."""
    index: Expr
    """The position, counted in elements from the buffer's first."""
    value: Expr
    """The value, which has the buffer's dtype."""
    mask: Expr = TRUE
    """Which of a vector's lanes are written. For a scalar it is true."""


@attrs.frozen(eq=False)
class Evaluate(Statement):
    """A call that is made for its effect."""

    _expression_fields = ("value",)
    value: Expr
    """The call."""
    writes: Buffer | None = None
    """The buffer that the call changes, if any."""
    intrinsic: Intrinsic | None = None
    """The intrinsic that it calls, if any."""


BARRIER = Evaluate(Call("barrier", "void", ()))
"""Waits for all of a block's threads, whose writes to shared memory are then seen."""


@attrs.frozen(eq=False)
class Let(Statement):
    """Names a value for the statements that follow in the same block."""

    _expression_fields = ("value",)
    variable: Var
    """The name."""
    value: Expr
    """What it stands for."""


@attrs.frozen(eq=False)
class Allocate(Statement):
    """Declares a local buffer, of constant size, for the statements that follow in the same block."""

    buffer: Buffer
    """Its elements start out undefined."""
    phase: int = 0
    """Shared buffers of different positive phases may lie in the same memory. A barrier parts their uses."""
    alignment: int = 16
    """In bytes, of a shared buffer with a phase."""


@attrs.frozen(eq=False)
class If(Statement):
    """Runs one of two blocks."""

    _expression_fields, _block_fields = ("condition",), ("then", "otherwise")
    condition: Expr
    """A bool."""
    then: Block
    """What runs if it holds."""
    otherwise: Block = ()
    """What runs if not. It may be empty."""


@attrs.frozen(eq=False)
class For(Statement):
    """``for variable in range(start, stop): body``."""

    _expression_fields, _block_fields = ("start", "stop", "work"), ("body",)
    variable: Var
    """Declared by the loop."""
    start: Expr
    """The first value."""
    stop: Expr
    """One past the last."""
    body: Block
    """The statements of one trip."""
    kind: str = "serial"
    """``serial``, ``parallel``, ``unrolled``, ``vectorized``, ``lanes`` (one vector), or a thread's tag."""
    work: Expr = ONE
    """For a parallel loop, about how many cycles a trip takes."""
    intrinsic: Intrinsic | None = None
    """Internal: what is to replace it."""

    @property
    def is_bound(self) -> bool:
        """Whether its trips go to a GPU's blocks or threads."""
        return "Idx." in self.kind


@attrs.frozen(eq=False)
class CooperativeBlock(Statement):
    """Run by every thread along `tags`, whatever guards stand around it. The pass `cooperate` removes it."""

    _block_fields = ("body",)
    body: Block
    tags: frozenset[str] | None = None
    """None for all."""


@attrs.frozen(eq=False)
class JoinThreads(Statement):
    """Joins the accumulators of the threads along `tags`, and leaves the result in those of each."""

    accumulators: Sequence[Load]
    combiner: Combiner
    tags: frozenset[str]


@attrs.frozen(eq=False)
class Kernel:
    """One launch. Its arguments are `parameters`, in that order."""

    name: str
    """A C identifier, distinct within the program."""
    label: str
    """The user's name for what it computes."""
    body: Block
    """Its statements."""
    parameters: tuple[Buffer | Var, ...] = ()
    """The buffers, and then the variables."""
    extents: tuple[Expr, ...] = ()
    """It is launched only if each of these is positive."""
    threads: Mapping[str, Expr] = attrs.field(factory=dict)
    """The extent of each thread tag that is bound."""
    known: Ranges = attrs.field(factory=Ranges)
    """What is known to hold of its sizes."""
    work: Expr = ONE
    """Internal: about how many cycles it takes on one core."""
    derived: Mapping[Var, Expr] = attrs.field(factory=dict)
    """The parameters that the launcher works out from the program's own."""
    may_peel: bool = True
    """Internal: False if it was written with its edges already apart."""

    @property
    def written(self) -> set[Buffer]:
        """The buffers that it writes."""
        return written_by(self.body)


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from statements(inner)


def find(kind: type[_Statement], block: Block) -> list[_Statement]:
    """The statements of one class, at any depth."""
    return [statement for statement in statements(block) if isinstance(statement, kind)]


def written_by(block: Block) -> set[Buffer]:
    """The buffers that `block` writes."""
    effects = [statement for statement in statements(block) if isinstance(statement, Store | Evaluate)]
    buffers = [effect.buffer if isinstance(effect, Store) else effect.writes for effect in effects]
    return {buffer for buffer in buffers if buffer is not None}


def has_barrier(block: Block) -> bool:
    """Whether threads wait for each other in it, as those of a warp also do at a shuffle."""
    values = (statement.value for statement in statements(block) if isinstance(statement, Evaluate | Let))
    return any(isinstance(value, Call) and value.op in ("barrier", "shuffle") for value in values)


def expressions(block: Block) -> list[Expr]:
    """The expressions of every statement in `block`, at any depth."""
    return [value for statement in statements(block) for value in statement.expressions]


def map_expressions(block: Block, change: Callable[[Expr], Expr]) -> Block:
    return tuple(
        statement.with_expressions(change).with_blocks(lambda inner: map_expressions(inner, change))
        for statement in block
    )


def replace(block: Block, values: Mapping[Expr, Expr]) -> Block:
    """`block` with each key of `values` replaced by its value, in every expression."""
    return map_expressions(block, substituter(values))


def descend(statement: Statement, ranges: Ranges, change: Callable[[Block, Ranges], Block]) -> Statement:
    """`statement` with `change` applied to each block inside it, and given what is known there."""
    match statement:
        case For(variable, start, stop, body):
            return attrs.evolve(statement, body=change(body, ranges.within(variable, start, stop)))
        case If(condition, then, otherwise):
            if otherwise:
                otherwise = change(otherwise, ranges.assuming(call("not", "bool", condition)))
            return If(condition, change(then, ranges.assuming(condition)), otherwise)
    return statement


def transform(kernel: Kernel, rule: Callable[[Statement, Ranges], Block | None]) -> Kernel:
    """Replaces each statement by what `rule` makes of it and of what is known there. None keeps it, and goes inside."""

    def change(block: Block, ranges: Ranges) -> Block:
        result: list[Statement] = []
        for statement in block:
            new = rule(statement, ranges)
            result += (descend(statement, ranges, change),) if new is None else new
        return tuple(result)

    return attrs.evolve(kernel, body=change(kernel.body, kernel.known))


def free_names(block: Block) -> list[Buffer | Var]:
    """The buffers, then the variables, that `block` uses and does not declare, in order of first use."""
    declared: set[object] = set()
    used: dict[Buffer | Var, None] = {}
    for statement in statements(block):
        for node in walk(*statement.expressions):
            if isinstance(node, Load | Var):
                used[node.buffer if isinstance(node, Load) else node] = None
        match statement:
            case Store(buffer):
                used[buffer] = None
            case Allocate(name) | Let(name) | For(name):
                declared.add(name)
    free = (named for named in used if named not in declared)
    return sorted(free, key=lambda named: isinstance(named, Var))
