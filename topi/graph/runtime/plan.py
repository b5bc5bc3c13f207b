"""A program for one set of sizes: each step's launches, and the place of each storage in its device's arena."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from genericfunc import Target
from schedules import BoundsError
from schedules.ir.expr import ZERO, Expr, Var, evaluate
from schedules.ir.program import Extern
from targets.errors import OutOfMemoryError
from targets.runtime.device import Spec
from targets.runtime.executable import Executable, Plan
from targets.runtime.host import aligned
from topi.errors import ShapeError
from topi.graph.runtime.arena import Block, pack
from topi.graph.runtime.program import Compute, ExecutionProgram, Port, Step, Storage

_MOST_BYTES = 1 << 62


class Region(NamedTuple):
    """Scratch memory: a device's arena, which is number 0, or a buffer that is kept apart from it."""

    home: Target | None
    number: int = 0


class Place(NamedTuple):
    """An array, `offset` bytes into a port by its number, a constant or a region."""

    base: int | Storage | Region
    offset: int
    spec: Spec


class ExecutionPlan:
    def __init__(self, program: ExecutionProgram, values: Mapping[Var, Any]) -> None:
        self.program, self.values = program, values
        self._numbers: dict[Expr, Any] = {}
        for storage in program.storages:
            if min(shape := self.numbers(storage.shape), default=0) < 0:
                raise ShapeError(
                    f"With these inputs, {storage.name!r} in {program.name} would have the shape {shape}."
                )
        plans: dict[Executable, Plan] = {}
        self.plans: dict[Compute, Plan] = {}
        for step in (step for step in program.steps if isinstance(step, Compute)):
            if step.for_sizes is not None:
                self.plans[step] = step.for_sizes(values)
            else:
                self.plans[step] = plans.get(step.executable) or plans.setdefault(
                    step.executable, step.executable.plan(values)
                )
        self.specs = [self._spec(port) for port in program.ports]
        """Of the inputs, then the outputs."""
        self.regions: dict[Region, int] = {}
        """The bytes of each."""
        self.live_bytes = 0
        self._bases: dict[object, tuple[int | Storage | Region, int]] = {
            **{storage: (storage, 0) for storage in program.storages if storage.data is not None},
            **{port.storage: (number, 0) for number, port in enumerate(program.ports)},
        }
        self._plan_memory()

    def numbers(self, sizes: Sequence[Expr]) -> tuple[Any, ...]:
        known = self._numbers
        return tuple(
            [
                known[size] if size in known else known.setdefault(size, evaluate(size, self.values))
                for size in sizes
            ]
        )

    def nbytes(self, storage: Storage) -> int:
        return math.prod(self.numbers(storage.shape)) * storage.dtype.itemsize

    def whole(self, storage: Storage, shape: Sequence[Expr] | None = None) -> Place:
        return Place(
            *self._bases[storage],
            Spec(self.numbers(storage.shape if shape is None else shape), storage.dtype),
        )

    def places(self, step: Compute) -> list[Place]:
        """Of its plan's arrays and temporaries."""
        plan, found = self.plans[step], []
        for (storage, offset), buffer in zip(
            (*step.inputs, *step.outputs), plan.executable.arrays, strict=True
        ):
            base, start = self._bases[storage]
            spec = Spec(self.numbers(buffer.shape), storage.dtype, self.numbers(buffer.strides or ()) or None)
            start += 0 if 0 in spec.shape else self.numbers([offset])[0] * storage.dtype.itemsize
            found.append(Place(base, start, spec))
        return found + [
            Place(*self._bases[step, at], Spec(*temporary)) for at, temporary in enumerate(plan.temporaries)
        ]

    def has_externs(self, step: Compute) -> bool:
        return any(isinstance(planned, Extern) for planned in self.plans[step].steps)

    def fault(self, step: Compute, status: int) -> BoundsError:
        return BoundsError(f"In the node {step.name!r}: {self.plans[step].fault(status)}")

    def _spec(self, port: Port) -> Spec:
        return Spec(self.numbers(port.shape), port.dtype, self.numbers(port.strides or ()) or None)

    def _plan_memory(self) -> None:
        steps = self.program.steps
        last = {
            operand.storage: at for at, step in enumerate(steps) for operand in (*step.outputs, *step.inputs)
        }
        # A library may not take an array that starts inside a buffer, as PyOpenCL's own kernels do not.
        foreign = [
            step
            for step in steps
            if isinstance(step, Compute) and step.home is not None and self.has_externs(step)
        ]
        apart: set[object] = {
            operand.storage for step in foreign for operand in (*step.inputs, *step.outputs)
        }
        blocks: dict[Target | None, list[Block]] = collections.defaultdict(list)
        numbers: dict[object, tuple[Target | None, int]] = {}

        def add(
            key: object, home: Target | None, nbytes: int, first: int, end: int, *, is_apart: bool
        ) -> None:
            if is_apart:
                self.regions[region := Region(home, len(self.regions) + 1)] = nbytes
                self._bases[key] = region, 0
                self.live_bytes += nbytes
            else:
                numbers[key] = home, len(blocks[home])
                blocks[home].append(Block(aligned(nbytes), first, end))

        for at, step in enumerate(steps):
            for storage, _ in (operand for operand in step.outputs if operand.storage not in self._bases):
                dying = (
                    candidate
                    for candidate in self._overwritable(step)
                    if last[candidate] == at and candidate in numbers
                )
                if storage not in apart and (old := next(dying, None)) is not None:
                    home, number = numbers[storage] = numbers[old]
                    blocks[home][number] = blocks[home][number]._replace(last=last[storage])
                else:
                    add(
                        storage,
                        storage.home,
                        self.nbytes(storage),
                        at,
                        last[storage],
                        is_apart=storage in apart,
                    )
            if isinstance(step, Compute):
                is_apart = step.home is not None and self.has_externs(step)
                for place, (shape, dtype) in enumerate(self.plans[step].temporaries):
                    add(
                        (step, place), step.home, math.prod(shape) * dtype.itemsize, at, at, is_apart=is_apart
                    )
        if (total := sum(block.nbytes for listed in blocks.values() for block in listed)) > _MOST_BYTES:
            raise OutOfMemoryError(
                f"With these inputs, {self.program.name} would make {total:,} bytes of arrays."
            )
        packings = {home: pack(listed) for home, listed in blocks.items()}
        self.regions.update((Region(home), packing.nbytes) for home, packing in packings.items())
        self.live_bytes += sum(packing.live_bytes for packing in packings.values())
        self._bases.update(
            (key, (Region(home), packings[home].offsets[at])) for key, (home, at) in numbers.items()
        )

    def _overwritable(self, step: Step) -> Iterator[Storage]:
        """Inputs whose every element lies where the output's that is made from it would."""
        if not isinstance(step, Compute) or step.for_sizes is not None:
            return
        written = step.outputs[0].storage
        for storage, offset in (step.inputs[place] for place in sorted(step.in_place)):
            is_once = sum(operand.storage is storage for operand in step.inputs) == 1
            is_as_wide = storage.dtype.itemsize == written.dtype.itemsize
            if offset is ZERO and is_once and is_as_wide and self.nbytes(storage) == self.nbytes(written):
                yield storage
