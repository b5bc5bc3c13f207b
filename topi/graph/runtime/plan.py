"""A program for one set of sizes: each step's launches, and the place of each storage in its device's arena."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import attrs
import numpy as np

from genericfunc import Error, Target
from schedules import BoundsError
from schedules.ir.expr import Expr, Var, evaluate
from schedules.ir.program import Extern
from targets.errors import OutOfMemoryError
from targets.runtime.device import Spec
from targets.runtime.executable import Plan
from targets.runtime.host import aligned
from topi.errors import ShapeError
from topi.graph.runtime.arena import Block, pack
from topi.graph.runtime.program import (
    ArrayStorage,
    Compute,
    Control,
    ExecutionProgram,
    Fetch,
    ProgramStep,
    Send,
)

_MOST_BYTES = 1 << 62
_SAMPLE_SIZES = (1, 0, 16, 256)


class ScratchRegion(NamedTuple):
    """Scratch memory: a device's arena, which is number 0, or a buffer that is kept apart from it."""

    home: Target | None
    number: int = 0


class ArrayLocation(NamedTuple):
    """An array, `offset` bytes into a port by its number, a constant or a region."""

    base: int | ArrayStorage | ScratchRegion
    offset: int
    spec: Spec


def check_shape(program: ExecutionProgram, storage: ArrayStorage, shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0:
        raise ShapeError(
            f"With these inputs, {storage.name!r} in {program.name} would have the shape {shape}."
        )


def in_node(step: ProgramStep, error: BoundsError) -> BoundsError:
    return BoundsError(f"In the node {step.name!r}: {error}")


class ExecutionPlan:
    def __init__(self, program: ExecutionProgram, values: Mapping[Var, Any]) -> None:
        values = {size: evaluate(value, values) for size, value in program.defaults.items()} | dict(values)
        self.program, self.values = (program := program.stateless), values
        self._evaluate = functools.cache(functools.partial(evaluate, values=values))
        for storage in program.storages:
            check_shape(program, storage, self.numbers(storage.shape))
        shared = functools.cache(lambda executable: executable.plan(values))
        self.plans: dict[Compute, Plan] = {
            step: step.for_sizes(values) if step.for_sizes else shared(step.executable)
            for step in program.steps
            if isinstance(step, Compute)
        }
        for step in (step for step in self.plans if step.is_resumed):
            self._run_in_place(step)
        self.specs = [self._spec(port.shape, port.dtype, port.strides) for port in program.ports]
        """The types of the inputs, then of the outputs."""
        self._bases: dict[object, tuple[int | ArrayStorage | ScratchRegion, int]] = {
            **{storage: (storage, 0) for storage in program.storages if storage.data is not None},
            **{port.storage: (number, 0) for number, port in reversed(list(enumerate(program.ports)))},
        }
        self._plan_memory()

    def numbers(self, sizes: Sequence[Expr]) -> tuple[Any, ...]:
        return tuple(map(self._evaluate, sizes))

    def nbytes(self, storage: ArrayStorage) -> int:
        return math.prod(self.numbers(storage.shape)) * storage.dtype.itemsize

    def whole(self, storage: ArrayStorage, shape: Sequence[Expr] | None = None) -> ArrayLocation:
        spec = self._spec(storage.shape if shape is None else shape, storage.dtype, None)
        return ArrayLocation(*self._bases[storage], spec)

    def places(self, step: Compute) -> Iterator[ArrayLocation]:
        """Where its plan's arrays and temporaries lie."""
        plan = self.plans[step]
        for (storage, offset, _), buffer in zip(step.operands, plan.executable.arrays, strict=True):
            base, start = self._bases[storage]
            spec = self._spec(buffer.shape, storage.dtype, buffer.strides)
            start += 0 if 0 in spec.shape else self._evaluate(offset) * storage.dtype.itemsize
            yield ArrayLocation(base, start, spec)
        for at, temporary in enumerate(plan.temporaries):
            yield ArrayLocation(*self._bases[step, at], Spec(*temporary))

    def has_externs(self, step: Compute) -> bool:
        return any(isinstance(planned, Extern) for planned in self.plans[step].steps)

    def fault(self, step: Compute, status: int) -> BoundsError:
        return in_node(step, self.plans[step].fault(status))

    def _spec(self, shape: Sequence[Expr], dtype: np.dtype[Any], strides: Sequence[Expr] | None) -> Spec:
        return Spec(self.numbers(shape), dtype, self.numbers(strides or ()) or None)

    def _plan_memory(self) -> None:
        steps, lives = self.program.steps, self._lives()
        last = {operand.storage: at for at, step in enumerate(steps) for operand in step.operands}
        # A library may not take an array that starts inside a buffer, as PyOpenCL's own kernels do not.
        foreign = {step for step in self.plans if step.home is not None and self.has_externs(step)}
        apart = {operand.storage for step in foreign for operand in step.operands}
        # A copy may overlap kernels, so its memory is shared with no other array.
        apart |= {step.operands[-1].storage for step in steps if isinstance(step, Send | Fetch)}
        blocks: dict[ScratchRegion, list[Block]] = collections.defaultdict(list)
        numbers: dict[object, tuple[ScratchRegion, int]] = {}

        def add(key: object, home: Target | None, nbytes: int, is_apart: bool) -> None:
            region = ScratchRegion(home, len(blocks) + 1 if is_apart else 0)
            numbers[key] = region, len(blocks[region])
            blocks[region].append(Block(aligned(nbytes), *lives[key]))

        self._build_in_outputs(last, apart)
        for at, step in enumerate(steps):
            dying = [old for old in self._overwritable(step) if last[old] == at and old in numbers]
            new = (operand.storage for operand in step.outputs if operand.storage not in self._bases)
            for storage in (
                storage for storage in new if storage not in numbers
            ):  # Several may write its parts.
                if dying and apart.isdisjoint([storage, dying[0]]):
                    region, number = numbers[storage] = numbers[dying[0]]
                    block = blocks[region][number]
                    blocks[region][number] = block._replace(last=max(block.last, lives[storage][1]))
                    self._run_in_place(step)
                else:
                    add(storage, storage.home, self.nbytes(storage), storage in apart)
            if isinstance(step, Compute):
                for place, (shape, dtype) in enumerate(self.plans[step].temporaries):
                    add((step, place), step.home, math.prod(shape) * dtype.itemsize, step in foreign)
        if (total := sum(block.nbytes for listed in blocks.values() for block in listed)) > _MOST_BYTES:
            raise OutOfMemoryError(
                f"With these inputs, {self.program.name} would make {total:,} bytes of arrays."
            )
        packings = {region: pack(listed) for region, listed in blocks.items()}
        self.regions = {region: packing.nbytes for region, packing in packings.items()}
        """The bytes of each region."""
        self.live_bytes = sum(packing.live_bytes for packing in packings.values())
        self._bases |= {key: (region, packings[region].offsets[at]) for key, (region, at) in numbers.items()}

    def _build_in_outputs(self, last: Mapping[ArrayStorage, int], apart: Set[ArrayStorage]) -> None:
        """Where an output starts as a copy of a value that dies, as in a scatter, that value is made in its memory."""
        given = {port.storage for port in self.program.inputs.values()}
        for at, step in reversed(list(enumerate(self.program.steps))):
            if isinstance(step, Compute) and step.starts_as_copy:
                new = step.outputs[0].storage
                for old in self._overwritable(step) if new in self._bases and new not in given else ():
                    if last[old] == at and old not in self._bases and apart.isdisjoint([new, old]):
                        self._bases[old] = self._bases[new]
                        self._run_in_place(step)

    def _run_in_place(self, step: ProgramStep) -> None:
        assert isinstance(step, Compute)
        self.plans[step] = step.over_input(self.plans[step])

    def _lives(self) -> dict[object, tuple[int, int]]:
        """The first and the last kernel that use each storage and temporary, counted through the whole program."""
        lives: dict[object, tuple[int, int]] = {}
        start = 0
        for step in self.program.steps:
            keys: list[object] = [operand.storage for operand in (*step.inputs, *step.outputs)]
            uses: Mapping[int, tuple[int, int]] = {}
            if isinstance(step, Compute):
                keys += [(step, place) for place in range(len(self.plans[step].temporaries))]
                uses = self.plans[step].executable.uses
            for place, key in enumerate(keys):
                first, last = (start + kernel for kernel in uses.get(place, (0, 0)))
                earliest, latest = lives.get(key, (first, last))
                lives[key] = min(earliest, first), max(latest, last)
            start += 1 + max((last for _, last in uses.values()), default=0)
        return lives

    def _overwritable(self, step: ProgramStep) -> list[ArrayStorage]:
        candidates = step.overwritable if isinstance(step, Compute) else ()
        return [old for old in candidates if self.nbytes(old) == self.nbytes(step.outputs[0].storage)]


def sample_plan(program: ExecutionProgram, values: Mapping[Var, Any]) -> ExecutionPlan:
    """For a program that cannot be planned, one that runs each of its kernels once, with small sizes from data."""
    if program.is_straight:
        return ExecutionPlan(program, values)
    flat = attrs.evolve(
        program, steps=[step for step in program.stateless.all_steps if not isinstance(step, Control)]
    )
    for size in _SAMPLE_SIZES[:-1]:
        with contextlib.suppress(Error):
            return ExecutionPlan(flat, dict.fromkeys(program.produced, size) | dict(values))
    return ExecutionPlan(flat, dict.fromkeys(program.produced, _SAMPLE_SIZES[-1]) | dict(values))
