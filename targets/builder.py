"""`build`: a schedule becomes a kernel that is called with its inputs and outputs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import ArgumentError, InvalidValueError, Target
from genericfunc.target import TargetLike
from schedules import ScheduleError
from schedules.generic.hooks import with_copies_arranged
from schedules.ir import dtypes
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Expr, Var, evaluate
from schedules.ir.loops import Buffer
from schedules.ir.operations import constant
from schedules.ir.polynomial import Polynomial
from schedules.ir.program import Extern, Program, Repeat
from schedules.te import PlaceholderOp, Schedule, Tensor
from targets.backend import or_current
from targets.cache import keep
from targets.runtime import native
from targets.runtime.arrays import check_writable, device_for, hand_back, view_of
from targets.runtime.device import Device, Spec, View, contiguous_strides, has_strides
from targets.runtime.executable import Executable, Plan, executable_of
from targets.runtime.host import HOST
from targets.runtime.pytorch import is_tensor_type
from targets.runtime.transfers import run_staged

_MOST_PLANS = 256


def build(
    s: Schedule, args: Sequence[Tensor | Var], target: TargetLike | None = None, name: str = "main"
) -> Kernel:
    """Compiles a schedule for `target`, else for the current one, else for the CPU. It needs no device."""
    chosen = or_current(target)
    with chosen:
        executable = executable_of(with_copies_arranged(s), args, chosen, str(name))
    executable.binary()
    is_output = [isinstance(arg, Tensor) and not isinstance(arg.op, PlaceholderOp) for arg in args]
    return Kernel(executable, is_output)


class Kernel:
    """Call it with an array for each tensor, and a number for each variable, that `build` was given.

    The arrays are its target's own, or NumPy's, which are copied to a device and back.
    """

    name: str
    """The name that `build` was given."""
    target: Target
    """What it was compiled for."""
    source: str
    """The generated code."""

    def __init__(self, executable: Executable, is_output: Sequence[bool]) -> None:
        """Internal: `build` makes it."""
        self._executable, parameters = executable, executable.program.parameters
        self.name, self.target, self.source = executable.program.name, executable.target, executable.source
        self._count, self._names = len(parameters), ", ".join(parameter.name for parameter in parameters)
        self._read = [place for place, writes in enumerate(is_output) if not writes]
        self._written = [place for place, writes in enumerate(is_output) if writes]
        # The table must not lead back to the kernel, or its code would stay loaded until a garbage collection.
        caller = _Caller(executable, [parameters[place] for place in (*self._read, *self._written)])
        self._table = native.call_table(caller.run, caller.describe)

    def get_source(self) -> str:
        """TVM's name for `source`."""
        return self.source

    def __repr__(self) -> str:
        return f"<kernel {self.name}({self._names}) for {self.target}>"

    def __call__(self, *arguments: object) -> None:
        """Fills the outputs. On a device's own arrays it may return before the work is done."""
        if len(arguments) != self._count:
            raise ArgumentError(
                f"{self.name} takes {self._count} arguments ({self._names}), not {len(arguments)}."
            )
        pick = arguments.__getitem__
        self._table(*map(pick, self._read), out=[*map(pick, self._written)])


class _Caller:
    """Checks and runs a kernel's calls. Here the outputs come last, whatever order `build` was given."""

    def __init__(self, executable: Executable, parameters: Sequence[Buffer | Var]) -> None:
        self._executable, self._parameters = executable, parameters
        self._arrays = [parameter for parameter in parameters if isinstance(parameter, Buffer)]
        self._order = [self._arrays.index(buffer) for buffer in executable.arrays]
        self._solutions = _solutions(executable.program, self._arrays)
        self._plans: dict[Hashable, tuple[Plan, list[Spec]]] = {}

    def run(self, /, *inputs: object, out: Sequence[object]) -> None:
        device, views, plan, specs = self._prepared(inputs, out)
        count = len(views) - len(out)

        def run(device: Device, staged: Sequence[View]) -> None:
            plan.run(device, [staged[place] for place in self._order])

        with device.ordered([view for view in views if view.device is device]):
            run_staged(run, device, views[:count], specs[:count], specs[count:], views[count:])
        for given, view in zip(out, views[count:], strict=True):
            hand_back(given, view)

    def describe(self, inputs: Sequence[object], keywords: Mapping[str, Sequence[object]]) -> object:
        """Answers the table in C; see `call_table`."""
        outs = keywords["out"]
        device, views, plan, specs = self._prepared(inputs, outs)
        count = len(views) - len(outs)
        if device is not HOST or not all(map(has_strides, views, (spec.strides for spec in specs))):
            return None
        # C takes a NumPy scalar for no array, and cannot tell autograd of a write.
        if sum(map(bool, map(view_of, inputs))) < count or any(map(is_tensor_type, map(type, outs))):
            return None
        return native.launch_of_plan(plan, self._order, specs[count:], is_tuple=True)

    def _prepared(
        self, inputs: Sequence[object], outs: Sequence[object]
    ) -> tuple[Device, list[View], Plan, list[Spec]]:
        """Where the call runs, its arrays, its plan, and how each array must lie."""
        views, scalars = [], {}
        for place, (parameter, given) in enumerate(zip(self._parameters, (*inputs, *outs), strict=True)):
            if isinstance(parameter, Buffer):
                views.append(self._view(parameter, given, writes=place >= len(inputs)))
            else:
                scalars[parameter] = self._scalar(parameter, given)
        named = zip((buffer.name for buffer in self._arrays), views, strict=True)
        device = device_for(self._executable.target, [pair for pair in named if not pair[1].device.is_host])
        key = (*[(view.shape, view.strides) for view in views], *map(repr, scalars.values()))
        plan, specs = self._plans.get(key) or keep(self._plans, key, self._plan(views, scalars), _MOST_PLANS)
        return device, views, plan, specs

    def _label(self, parameter: Buffer | Var) -> str:
        return f"{self._executable.program.name}'s argument {parameter.name!r}"

    def _view(self, buffer: Buffer, given: object, *, writes: bool) -> View:
        what = self._label(buffer)
        view = view_of(np.asarray(given) if isinstance(given, np.generic) and not writes else given)
        if view is None:
            raise ArgumentError(f"{what} must be an array, not {type(given).__name__}.")
        if view.dtype != dtypes.to_numpy(buffer.dtype):
            raise ArgumentError(f"{what} must be {buffer.dtype}, not {view.dtype}.")
        if len(view.shape) != len(buffer.shape):
            raise InvalidValueError(f"{what} must have the shape {buffer.shape}, not {view.shape}.")
        if writes:
            check_writable(view, f"{what}, an output,")
        return view

    def _scalar(self, variable: Var, given: object) -> object:
        what, is_float = self._label(variable), dtypes.is_float(variable.dtype)
        if isinstance(given, int | np.integer | np.bool_):
            low, high = dtypes.limits(variable.dtype)
            if not is_float and not low <= int(given) <= high:
                raise InvalidValueError(f"{what} is {given}, outside {low} to {high}.")
        elif not (is_float and isinstance(given, float | np.floating)):
            wanted = "a number" if is_float else "an integer"
            raise ArgumentError(f"{what} must be {wanted}, not {type(given).__name__}.")
        return constant(given, variable.dtype).value

    def _plan(self, views: Sequence[View], scalars: Mapping[Var, Any]) -> tuple[Plan, list[Spec]]:
        """An array that lies otherwise than was declared is copied, so its elements must not then collide."""
        refusals = []
        for solved_from in _layouts_to_try(views):
            values = dict(scalars)
            for variable, place, field, axis, step, rest in self._solutions:
                values[variable] = (getattr(solved_from[place], field)[axis] - evaluate(rest, values)) // step
            pairs = list(zip(self._arrays, views, strict=True))
            specs = [self._spec(buffer, view, values) for buffer, view in pairs]
            problems = [
                f"{self._label(buffer)} must have the strides {buffer.strides}, in elements, not {view.strides}."
                for (buffer, view), (shape, _, strides) in zip(pairs, specs, strict=True)
                if strides and not has_strides(view, strides) and _may_collide(shape, strides)
            ]
            if not problems:
                return self._executable.plan(values), specs
            refusals += problems
        raise InvalidValueError(refusals[0])

    def _spec(self, buffer: Buffer, view: View, values: Mapping[Var, Any]) -> Spec:
        if (shape := tuple(evaluator(buffer.shape)(values))) != view.shape:
            symbolic = f"{buffer.shape}, here " if any(size.variables for size in buffer.shape) else ""
            raise InvalidValueError(
                f"{self._label(buffer)} must have the shape {symbolic}{shape}, not {view.shape}."
            )
        return Spec(shape, view.dtype, tuple(evaluator(buffer.strides or ())(values)) or None)


def _layouts_to_try(views: Sequence[View]) -> Iterator[Sequence[View]]:
    """As they lie, then row-major, then column-major."""
    yield views
    for order in (1, -1):
        yield [attrs.evolve(view, strides=contiguous_strides(view.shape[::order])[::order]) for view in views]


def _may_collide(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _solutions(program: Program, arrays: Sequence[Buffer]) -> list[tuple[Var, int, str, int, int, Expr]]:
    """How to find each variable in turn: an array's size or stride is ``step * variable + rest``."""
    known = {parameter for parameter in program.parameters if isinstance(parameter, Var)}
    equations = [
        (place, field, axis, Polynomial.of(size))
        for field in ("shape", "strides")
        for place, buffer in enumerate(arrays)
        for axis, size in enumerate(getattr(buffer, field) or ())
    ]
    solutions, count = [], -1
    while count < (count := len(known)):
        for place, field, axis, size in equations:
            if len(unknown := size.variables - known) == 1:
                (variable,) = unknown
                if (line := size.linear_in(variable)) is not None and line[0].constant:
                    solutions.append((variable, place, field, axis, line[0].constant, line[1].expr()))
                    known.add(variable)
    known |= {step.variable for step in program.steps if isinstance(step, Repeat)}
    if unsolved := {variable for value in _evaluated(program) for variable in value.variables} - known:
        name = min(unsolved, key=lambda variable: variable.serial).name
        raise ScheduleError(
            f"The value of {name!r} cannot be found from the arguments' shapes. List it among the arguments."
        )
    return solutions


def _evaluated(program: Program) -> Iterator[Expr]:
    """All that is evaluated to plan a call."""
    for buffer in (*program.parameters, *program.temporaries):
        yield from (*buffer.shape, *(buffer.strides or ())) if isinstance(buffer, Buffer) else ()
    yield from (scalar for step in program.steps if isinstance(step, Extern) for scalar in step.scalars)
    for kernel in program.kernels:
        yield from kernel.extents
        yield from (kernel.derived.get(own, own) for own in kernel.parameters if isinstance(own, Var))
    yield from (size for access in program.accesses for size in access.sizes)
    yield from program.limits
