"""`build`: a schedule becomes a kernel that is called with its inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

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
from schedules.ir.program import Extern, Program
from schedules.te import PlaceholderOp, Schedule, Tensor
from targets.backend import or_current
from targets.cache import keep
from targets.runtime import native, transfers
from targets.runtime.arrays import check_writable, device_for, hand_back, view_of
from targets.runtime.device import Device, Spec, View, contiguous_strides
from targets.runtime.executable import Executable, Plan
from targets.runtime.host import HOST
from targets.runtime.pytorch import is_tensor_type
from targets.runtime.staging import run_staged

_MOST_PLANS = 256

Item = TypeVar("Item")
Strides = tuple[int, ...] | None


def build(
    s: Schedule, args: Sequence[Tensor | Var], target: TargetLike | None = None, name: str = "main"
) -> Kernel:
    """Compiles a schedule for `target`, else for the current one, else for the CPU. It needs no device."""
    chosen = or_current(target)
    with chosen:
        executable = Executable(with_copies_arranged(s), args, chosen, str(name))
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
        self._executable = executable
        self._program = program = executable.program
        self.name, self.target, self.source = program.name, executable.target, executable.source
        self._names = ", ".join(parameter.name for parameter in program.parameters)
        self._read = [place for place, writes in enumerate(is_output) if not writes]
        self._written = [place for place, writes in enumerate(is_output) if writes]
        inputs, outputs = self._split(program.parameters)
        arrays = [parameter for parameter in (*inputs, *outputs) if isinstance(parameter, Buffer)]
        self._order = [arrays.index(buffer) for buffer in executable.arrays]
        """The place of each of the program's arrays, when the outputs come last."""
        self._table = native.call_table(self._run, self._describe)
        self._solutions = _solutions(program, executable.arrays)
        self._plans: dict[tuple[Any, ...], tuple[Plan, list[Strides]]] = {}

    def get_source(self) -> str:
        """TVM's name for `source`."""
        return self.source

    def __repr__(self) -> str:
        return f"<kernel {self.name}({self._names}) for {self.target}>"

    def __call__(self, *arguments: Any) -> None:
        """Fills the outputs. On a device's own arrays it may return before the work is done."""
        parameters = self._program.parameters
        if len(arguments) != len(parameters):
            raise ArgumentError(
                f"{self.name} takes {len(parameters)} arguments ({self._names}), not {len(arguments)}."
            )
        inputs, outs = self._split(arguments)
        self._table(*inputs, out=outs)

    def _run(self, /, *inputs: object, out: Sequence[object]) -> None:
        device, views, plan, layouts = self._prepared(inputs, out)
        count = len(views) - len(out)
        outputs = [
            Spec(view.shape, view.dtype, strides) for view, strides in zip(views, layouts, strict=True)
        ]

        def run(device: Device, staged: Sequence[View]) -> None:
            plan.run(device, [staged[place] for place in self._order])

        with device.ordered([view for view in views if view.device is device]):
            run_staged(run, device, views[:count], layouts[:count], outputs[count:], views[count:])
        for given, view in zip(out, views[count:], strict=True):
            hand_back(given, view)

    def _describe(self, inputs: Sequence[object], keywords: Mapping[str, Sequence[object]]) -> object:
        """Answers the table in C; see `call_table`."""
        outs = keywords["out"]
        device, views, plan, layouts = self._prepared(inputs, outs)
        if device is not HOST or not all(map(transfers.has_strides, views, layouts)):
            return None
        # C takes a NumPy scalar for no array, and cannot tell autograd of a write.
        if sum(map(bool, map(view_of, inputs))) + len(outs) < len(views) or any(
            map(is_tensor_type, map(type, outs))
        ):
            return None
        outputs = [Spec(view.shape, view.dtype) for view in views[len(views) - len(outs) :]]
        return native.launch_of_plan(plan, self._order, outputs, is_tuple=True)

    def _split(self, values: Sequence[Item]) -> tuple[list[Item], list[Item]]:
        """From one for each parameter, those of the inputs and scalars, and those of the outputs."""
        return [values[place] for place in self._read], [values[place] for place in self._written]

    def _prepared(
        self, inputs: Sequence[object], outs: Sequence[object]
    ) -> tuple[Device, list[View], Plan, list[Strides]]:
        """The views, and the strides that each must have, are those of the inputs and then of the outputs."""
        given = dict(zip((*self._read, *self._written), (*inputs, *outs), strict=True))
        arrays, scalars = [], {}
        for place, parameter in enumerate(self._program.parameters):
            if isinstance(parameter, Buffer):
                arrays.append((parameter.name, self._view(parameter, given[place], place in self._written)))
            else:
                scalars[parameter] = self._scalar(parameter, given[place])
        device = device_for(self.target, [(name, view) for name, view in arrays if not view.device.is_host])
        views = [view for _, view in arrays]
        key = (*[(view.shape, view.strides) for view in views], *map(repr, scalars.values()))
        plan, layouts = self._plans.get(key) or keep(
            self._plans, key, self._plan(views, scalars), _MOST_PLANS
        )
        places = sorted(range(len(views)), key=self._order.__getitem__)
        return device, [views[place] for place in places], plan, [layouts[place] for place in places]

    def _view(self, buffer: Buffer, given: Any, writes: bool) -> View:
        what = f"{self.name}'s argument {buffer.name!r}"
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

    def _scalar(self, variable: Var, given: Any) -> Any:
        is_float = dtypes.is_float(variable.dtype)
        if not isinstance(given, int | np.integer | np.bool_) and not (
            is_float and isinstance(given, float | np.floating)
        ):
            raise ArgumentError(
                f"{self.name}'s argument {variable.name!r} must be {'a number' if is_float else 'an integer'}, "
                f"not {type(given).__name__}."
            )
        low, high = dtypes.limits(variable.dtype)
        if not is_float and not low <= int(given) <= high:
            raise InvalidValueError(
                f"{self.name}'s argument {variable.name!r} is {given}, outside {low} to {high}."
            )
        return constant(given, variable.dtype).value

    def _plan(self, views: Sequence[View], scalars: dict[Var, Any]) -> tuple[Plan, list[Strides]]:
        """An array that lies otherwise than was declared is copied, so its elements must not then collide."""
        refusals = []
        for solved_from in _layouts_to_try(views):
            values = dict(scalars)
            layouts = self._solve(solved_from, values)
            for buffer, view, strides in zip(self._executable.arrays, views, layouts, strict=True):
                if strides and not transfers.has_strides(view, strides) and _may_collide(view.shape, strides):
                    refusals.append(
                        f"{self.name}'s argument {buffer.name!r} must have the strides {buffer.strides}, "
                        f"in elements, not {view.strides}."
                    )
                    break
            else:
                return self._executable.plan(values), layouts
        raise InvalidValueError(refusals[0])

    def _solve(self, views: Sequence[View], values: dict[Var, Any]) -> list[Strides]:
        """Adds the sizes and strides to `values`, and gives the strides that each array must have."""
        for variable, place, field, axis, step, rest in self._solutions:
            values[variable] = (getattr(views[place], field)[axis] - evaluate(rest, values)) // step
        layouts = []
        for buffer, view in zip(self._executable.arrays, views, strict=True):
            if (shape := tuple(evaluator(buffer.shape)(values))) != view.shape:
                symbolic = f"{buffer.shape}, here " if any(size.variables for size in buffer.shape) else ""
                raise InvalidValueError(
                    f"{self.name}'s argument {buffer.name!r} must have the shape {symbolic}{shape}, not {view.shape}."
                )
            layouts.append(None if buffer.strides is None else tuple(evaluator(buffer.strides)(values)))
        return layouts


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
    for variable in sorted(_variables(program, arrays) - known, key=lambda unsolved: unsolved.serial):
        raise ScheduleError(
            f"The value of {variable.name!r} cannot be found from the arguments' shapes. List it among the arguments."
        )
    return solutions


def _variables(program: Program, arrays: Sequence[Buffer]) -> set[Var]:
    values: list[Expr] = [
        size
        for buffer in (*arrays, *program.temporaries)
        for size in (*buffer.shape, *(buffer.strides or ()))
    ]
    own: set[Var] = set()
    for step in program.steps:
        if isinstance(step, Extern):
            values += step.scalars
        elif hasattr(step, "variable"):
            own.add(step.variable)
    for kernel in program.kernels:
        derived: Mapping[Any, Expr] = kernel.derived
        values += [
            *kernel.extents,
            *(
                derived.get(parameter, parameter)
                for parameter in kernel.parameters
                if isinstance(parameter, Var)
            ),
        ]
    values += [size for access in program.accesses for size in access.sizes]
    values += program.limits
    return {variable for value in values for variable in value.variables} - own
