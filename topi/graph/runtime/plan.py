"""A program for one set of sizes: each step's launches, and the place of each storage in its device's arena."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from genericfunc import Target
from schedules import BoundsError
from schedules.ir.expr import ZERO, Expr, Var, evaluate
from schedules.ir.program import Extern
from targets.errors import OutOfMemoryError
from targets.runtime.device import Spec
from targets.runtime.executable import Plan
from targets.runtime.host import aligned
from topi.errors import ShapeError
from topi.graph.runtime.arena import Block, pack
from topi.graph.runtime.program import ArrayStorage, Compute, ExecutionProgram, Fetch, ProgramStep, Send

_MOST_BYTES = 1 << 62


class ScratchRegion(NamedTuple):
    """Scratch memory: a device's arena, which is number 0, or a buffer that is kept apart from it."""

    home: Target | None
    number: int = 0


class ArrayLocation(NamedTuple):
    """An array, `offset` bytes into a port by its number, a constant or a region."""

    base: int | ArrayStorage | ScratchRegion
    offset: int
    spec: Spec


class ExecutionPlan:
    def __init__(self, program: ExecutionProgram, values: Mapping[Var, Any]) -> None:
        self.program, self.values = program, values
        self._evaluate = functools.cache(functools.partial(evaluate, values=values))
        for storage in program.storages:
            if min(shape := self.numbers(storage.shape), default=0) < 0:
                raise ShapeError(
                    f"With these inputs, {storage.name!r} in {program.name} would have the shape {shape}."
                )
        shared = functools.cache(lambda executable: executable.plan(values))
        self.plans: dict[Compute, Plan] = {
            step: step.for_sizes(values) if step.for_sizes else shared(step.executable)
            for step in program.steps
            if isinstance(step, Compute)
        }
        self.specs = [self._spec(port.shape, port.dtype, port.strides) for port in program.ports]
        """The types of the inputs, then of the outputs."""
        self._bases: dict[object, tuple[int | ArrayStorage | ScratchRegion, int]] = {
            **{storage: (storage, 0) for storage in program.storages if storage.data is not None},
            **{port.storage: (number, 0) for number, port in enumerate(program.ports)},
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
        return BoundsError(f"In the node {step.name!r}: {self.plans[step].fault(status)}")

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
        for at, step in reversed(list(enumerate(self.program.steps))):
            if isinstance(step, Compute) and len(step.executable.program.steps) > 1:
                new = step.outputs[0].storage
                for old in self._overwritable(step) if new in self._bases else ():
                    if last[old] == at and old not in self._bases and apart.isdisjoint([new, old]):
                        self._bases[old] = self._bases[new]
                        self._run_in_place(step)

    def _run_in_place(self, step: ProgramStep) -> None:
        assert isinstance(step, Compute)
        self.plans[step] = self.plans[step].in_place()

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

    def _overwritable(self, step: ProgramStep) -> Iterator[ArrayStorage]:
        """Inputs whose every element lies where the output's that is made from it would."""
        if not isinstance(step, Compute) or step.for_sizes is not None or step.outputs[0].offset is not ZERO:
            return
        written = step.outputs[0].storage
        for storage, offset, _ in (step.inputs[place] for place in sorted(step.in_place)):
            is_once = sum(operand.storage is storage for operand in step.inputs) == 1
            is_as_wide = storage.dtype.itemsize == written.dtype.itemsize
            if offset is ZERO and is_once and is_as_wide and self.nbytes(storage) == self.nbytes(written):
                yield storage
