"""A compiled program, and the plan of its launches for one set of sizes."""

import abc
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from genericfunc import Target
from schedules import BoundsError, DefinitionError, RangeError
from schedules.ir import dtypes
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import ONE, Var, variables_in
from schedules.ir.loops import Buffer, Kernel
from schedules.ir.program import Extern, Program, Repeat, Step
from schedules.lowering.faults import fault_message
from schedules.te import Schedule, Tensor
from targets import cache
from targets.backend import Compiler, Facts, ask, get_compiler, get_facts
from targets.codegen.grid import GRID_LIMITS, check_block
from targets.codegen.legalize import argument_type
from targets.runtime import memory
from targets.runtime.device import Device, Spec, View
from targets.runtime.externs import check_filled
from targets.runtime.statuses import Statuses

THREAD_TAGS = (*GRID_LIMITS, "threadIdx.x", "threadIdx.y", "threadIdx.z")
_CONVERTERS: dict[str, Callable[[float], np.generic]] = {
    "int64": lambda value: np.int64((int(value) + 2**63) % 2**64 - 2**63),
    "float32": np.float32,
    "float64": np.float64,
}

Code: TypeAlias = bytes | Compiler


@attrs.frozen
class Launch:
    kernel: int
    arguments: tuple[int | np.generic, ...]
    """A Python integer is the place of an array among the plan's."""
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    may_fault: bool


class Executable:
    """What a schedule compiles to for a target. Making one needs no device.

    `code` is the binary, or the compiler that makes it of `source` on demand. The kernels need no bodies.
    """

    def __init__(
        self, program: Program, target: Target, facts: Facts, source: str, requires: Sequence[str], code: Code
    ) -> None:
        self.program, self.target, self.facts, self.source, self._code = program, target, facts, source, code
        self.requires = tuple(requires)
        """What its binary needs of the hardware, for `Device.lacks`."""
        self.has_externs = any(isinstance(step, Extern) for step in program.steps)
        self.arrays = [parameter for parameter in program.parameters if isinstance(parameter, Buffer)]
        self.places = {
            buffer: at for at, buffer in enumerate([*self.arrays, *program.temporaries, program.status])
        }
        self._temporaries = evaluator([size for buffer in program.temporaries for size in buffer.shape])
        self._limits = evaluator(program.limits)
        self._launchers = {kernel: self._launcher(at, kernel) for at, kernel in enumerate(program.kernels)}
        self.cycles = evaluator([kernel.work for kernel in program.kernels])
        """Gives about how long each kernel takes at most, on one core."""
        self._loaded: dict[Device, Sequence[Any]] = {}
        self.spare_statuses: dict[Device, list[Statuses]] = {}
        """Those that no call is using, and in which none has failed."""

    @functools.cached_property
    def uses(self) -> dict[int, tuple[int, int]]:
        """For the place of each array that is used, the first and the last of the program's steps to use it."""
        uses: dict[int, tuple[int, int]] = {}
        for at, step in enumerate(self.program.steps):
            for part in step.kernels if isinstance(step, Repeat) else [step]:
                for buffer in (*part.inputs, *part.outputs) if isinstance(part, Extern) else part.parameters:
                    if isinstance(buffer, Buffer):
                        uses[self.places[buffer]] = uses.get(self.places[buffer], (at,))[0], at
        return uses

    @functools.cached_property
    def variables(self) -> list[Var]:
        """The sizes and scalars that `plan` needs, in the order in which they were made."""
        program = self.program
        used = [size for array in self.places for size in (*array.shape, *(array.strides or ()))]
        used += [*program.limits, *(size for size in program.parameters if isinstance(size, Var))]
        for kernel in program.kernels:
            scalars = (kernel.derived.get(size, size) for size in kernel.parameters if isinstance(size, Var))
            used += [*scalars, *kernel.extents, *kernel.threads.values(), kernel.work]
        repeats = [step for step in program.steps if isinstance(step, Repeat)]
        used += [bound for repeat in repeats for bound in (repeat.start, repeat.stop)]
        used += [size for access in program.accesses for size in access.sizes]
        found = variables_in(*used).difference(repeat.variable for repeat in repeats)
        return sorted(found, key=operator.attrgetter("serial"))

    @functools.cached_property
    def first_copy(self) -> Step | None:
        """If an input may be written over, the step that only copies it to the output. A lone kernel is none."""
        return self.program.steps[self.uses[len(self.arrays) - 1][0]] if len(self.program.steps) > 1 else None

    def binary(self) -> bytes:
        """Compiles it, unless that has been done."""
        code = self._code
        if not isinstance(code, bytes):
            code = self._code = cache.compiled(code, self.source)
        return code

    def is_cached(self) -> bool:
        code = self._code
        return isinstance(code, bytes) or cache.holds(code, self.source)

    def kernels_on(self, device: Device) -> Sequence[Any]:
        if device not in self._loaded:
            names = [kernel.name for kernel in self.program.kernels]
            self._loaded.setdefault(device, device.load(self.binary(), names) if names else ())
        return self._loaded[device]

    def plan(self, values: Mapping[Var, Any]) -> "Plan":
        """Raises `BoundsError` if a read would leave its tensor with these sizes and scalars."""
        sizes = iter(self._temporaries(values))
        temporaries = []
        for buffer in self.program.temporaries:
            shape = tuple([next(sizes) for _ in buffer.shape])
            if min(shape, default=0) < 0:
                raise DefinitionError(f"{buffer.name!r} cannot have the shape {shape}, from {buffer.shape}.")
            temporaries.append((shape, dtypes.to_numpy(buffer.dtype)))
        for access in self.program.accesses:
            access.verify(values)
        if not all(self._limits(values)):
            used = {variable for limit in self.program.limits for variable in limit.variables}
            given = ", ".join(sorted(f"{variable.name} = {values[variable]}" for variable in used))
            raise RangeError(
                f"The index arithmetic of {self.program.name!r} may overflow with {given}. "
                'Convert the index with .astype("int64") first, and it wraps.'
            )
        steps = [
            self._launchers[step](values) if isinstance(step, Kernel) else step for step in self.program.steps
        ]
        return Plan(self, values, tuple(temporaries), tuple(filter(None, steps)))

    def repeated(self, repeat: Repeat, values: Mapping[Var, Any]) -> Iterator[Launch]:
        for time in range(*evaluator([repeat.start, repeat.stop])(values)):
            now = {**values, repeat.variable: time}
            yield from filter(None, (self._launchers[kernel](now) for kernel in repeat.kernels))

    def _launcher(self, position: int, kernel: Kernel) -> Callable[[Mapping[Var, Any]], Launch | None]:
        scalars = [parameter for parameter in kernel.parameters if isinstance(parameter, Var)]
        arrays = tuple(
            self.places[parameter] for parameter in kernel.parameters if isinstance(parameter, Buffer)
        )
        threads = [kernel.threads.get(tag, ONE) for tag in THREAD_TAGS]
        evaluate = evaluator(
            [*threads, *(kernel.derived.get(scalar, scalar) for scalar in scalars), *kernel.extents]
        )
        converters = [_CONVERTERS[argument_type(scalar.dtype)] for scalar in scalars]
        may_fault = self.places[self.program.status] in arrays
        end, facts = len(THREAD_TAGS) + len(scalars), self.facts  # With `self`, `launch` would make a cycle.

        def launch(values: Mapping[Var, Any]) -> Launch | None:
            found = evaluate(values)
            if min(found[end:], default=1) <= 0:
                return None
            passed = map(operator.call, converters, found[len(THREAD_TAGS) : end])
            grid = block = (1, 1, 1)
            if kernel.threads:
                x, y, z = map(min, found, GRID_LIMITS.values())
                grid, block = (x, y, z), (found[3], found[4], found[5])
                check_block(kernel.label, block, facts)
            return Launch(position, (*arrays, *passed), grid, block, may_fault)

        return launch


def executable_of(schedule: Schedule, args: Sequence[Tensor | Var], target: Target, name: str) -> Executable:
    """Lowers a schedule and generates its source."""
    facts, compiler = ask(get_facts, target), ask(get_compiler, target)
    with target:  # A generated extern writes its kernels now, and may ask the target for them.
        program = compiler.lower(schedule, args, name, facts)
    source = compiler.generate(program)
    return Executable(program, target, facts, source, compiler.requires, compiler if program.kernels else b"")


@attrs.frozen
class Plan:
    executable: Executable
    values: Mapping[Var, Any]
    temporaries: tuple[tuple[tuple[int, ...], np.dtype[np.generic]], ...]
    steps: tuple[Launch | Extern | Repeat, ...]

    def run(self, device: Device, arrays: Sequence[View]) -> None:
        """Call it inside `Device.ordered`, with arrays that have been checked."""
        views = [*arrays, *[memory.empty(device, shape, dtype) for shape, dtype in self.temporaries]]
        if not self.executable.program.faults:
            self.queue(device, views)
            return
        spares = self.executable.spare_statuses.setdefault(device, [])
        try:
            statuses = spares.pop()
        except IndexError:
            statuses = Statuses(device)
        self.queue(device, views, statuses)
        self._check(statuses)
        spares.append(statuses)

    def queue(self, device: Device, views: Sequence[View], statuses: Statuses | None = None) -> None:
        """`views` has the temporaries too, and then the status unless `statuses` is to give one to each launch."""
        kernels = self.executable.kernels_on(device)
        for step in self.unrolled():
            # Kernels can go on after a bad index, which reads as 0. Python's functions must not see what follows.
            if statuses is not None and (statuses.is_full or isinstance(step, Extern)):
                self._check(statuses)
            if isinstance(step, Extern):
                self._call(step, device, views)
                continue
            given = [*views, statuses.take()] if statuses is not None and step.may_fault else views
            arguments = [
                given[argument] if isinstance(argument, int) else argument for argument in step.arguments
            ]
            device.launch(kernels[step.kernel], arguments, grid=step.grid, block=step.block)

    def _check(self, statuses: Statuses) -> None:
        if status := statuses.first_fault():
            raise self.fault(status)

    def in_place(self) -> "Plan":
        """For an output that lies on an input which it may be written over. That input then needs no copy."""
        program, first = self.executable.program, self.executable.first_copy
        kept = (
            step
            for step in self.steps
            if type(step) is not Launch or program.kernels[step.kernel] is not first
        )
        return attrs.evolve(self, steps=tuple(kept))

    def unrolled(self) -> Iterator[Launch | Extern]:
        """Its steps, with the launches of each scan written out."""
        for step in self.steps:
            yield from self.executable.repeated(step, self.values) if isinstance(step, Repeat) else (step,)

    def fault(self, status: int) -> BoundsError:
        """The error for a status that a kernel has set."""
        return BoundsError(fault_message(self.executable.program, status, self.values))

    def _call(self, extern: Extern, device: Device, views: Sequence[View]) -> None:
        places = self.executable.places
        inputs = [device.wrap(attrs.evolve(views[places[buffer]], readonly=True)) for buffer in extern.inputs]
        outputs = [device.wrap(views[places[buffer]]) for buffer in extern.outputs]
        with self.executable.target:
            returned = extern.function(inputs, outputs, *[self.values[scalar] for scalar in extern.scalars])
            check_filled(extern.label, returned, outputs)


class Shortcut(abc.ABC):
    """A device's quick way to repeat a plan on its library's own arrays, with no views or pool in between.

    It is made after the general path has checked arrays of the same signatures, and planned the launches for them.
    """

    array_type: type

    def __init__(
        self, device: Device, kernels: Sequence[Any], launches: Sequence[Launch], made: Sequence[Spec]
    ) -> None:
        self.device: Any = device
        self.launches = [(kernels[launch.kernel], launch) for launch in launches]
        self.made = [
            (
                spec.shape,
                spec.dtype,
                tuple(spec.dtype.itemsize * step for step in spec.steps),
                math.prod(spec.shape),
            )
            for spec in made
        ]
        """The outputs and then the temporaries, with strides in bytes and the number of elements."""

    @staticmethod
    @abc.abstractmethod
    def signature(array: Any) -> Hashable:
        """All that the general path's checks and choices depend on. None sends the call along that path."""

    @abc.abstractmethod
    def __call__(self, arrays: list[Any]) -> list[Any] | None:
        """`arrays` and then those of `made`; or None, with nothing changed, if this call needs the general path."""
