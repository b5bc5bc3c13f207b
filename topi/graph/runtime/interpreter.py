"""Runs a program's steps from Python, with no plan: on any device, and with sizes that come to light on the way."""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from schedules import BoundsError
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Expr, Var
from targets.cache import keep
from targets.runtime import memory, transfers
from targets.runtime.device import Device, Spec, View
from targets.runtime.executable import Executable, Plan
from targets.runtime.host import HOST
from topi.graph.ir.signature import guard_error
from topi.graph.runtime import program as steps
from topi.graph.runtime.delegates import Runner
from topi.graph.runtime.lifetimes import Lifetimes
from topi.graph.runtime.plan import check_shape, in_node
from topi.graph.runtime.program import ArrayStorage, Compute, ExecutionProgram, Operand, ProgramStep
from topi.graph.runtime.scratch import Devices, run_delegated

Values = dict[Var, Any]
Times = Mapping[ProgramStep, list[float]] | None
"""For each step, the seconds that it took in each call."""

_MOST_PLANS = 1024


class _Prepared(NamedTuple):
    plan: Plan
    specs: Sequence[Spec]


def failed_guard(program: ExecutionProgram, step: steps.Require, values: Mapping[Var, Any]) -> Exception:
    earlier = itertools.takewhile(lambda other: other is not step, program.all_steps)
    keyed = (other for other in earlier if isinstance(other, steps.Measure) and other.key)
    measured = {other.key: tuple(values[size] for size in other.sizes) for other in keyed}
    return guard_error(program.name, step.condition, step.name, values, measured)


class Interpreter:
    """What the calls of one program share."""

    def __init__(
        self,
        program: ExecutionProgram,
        constant: Callable[[ArrayStorage, Device], View],
        runners: Mapping[ProgramStep, Runner],
    ) -> None:
        self.program, self.constant, self.runners = program, constant, runners
        self.lifetimes, self.counts = Lifetimes(program), itertools.count()
        self._evaluators: dict[tuple[int, ...], tuple[Callable[[Values], list[Any]], object]] = {}
        self._variables = {executable: executable.variables for executable in program.executables}
        self._plans: dict[Hashable, _Prepared] = {}

    def run(self, devices: Devices, ports: list[Any], values: Values, times: Times = None) -> None:
        """`ports` has a view for each, but None for a late output, which it fills in. It also adds to `values`."""
        given = {port.storage: view for port, view in zip(self.program.ports, ports, strict=True) if view}
        call = _Call(self, devices, given, values, None if times is None else dict.fromkeys(times, 0.0))
        call.block(self.program.steps)
        for at in self.program.late_outputs:
            port = self.program.ports[at]
            ports[at] = call.view(Operand(port.storage), Spec(self.numbers(port.shape, values), port.dtype))
        for step, seconds in (call.seconds or {}).items():
            times[step].append(seconds)  # type: ignore[index]

    def numbers(self, sizes: Sequence[Expr], values: Values) -> tuple[Any, ...]:
        if (found := self._evaluators.get(key := tuple(map(id, sizes)))) is None:
            found = self._evaluators[key] = evaluator(sizes), sizes
        return tuple(found[0](values))

    def prepared(self, step: Compute, values: Values) -> _Prepared:
        executable: Executable = step.executable
        own = {variable: values[variable] for variable in self._variables[executable]}
        key = (
            (step if step.for_sizes else executable),
            repr(list((values if step.for_sizes else own).values())),
        )
        if (found := self._plans.get(key)) is None:
            specs = [
                Spec(
                    self.numbers(array.shape, own),
                    operand.storage.dtype,
                    self.numbers(array.strides or (), own) or None,
                )
                for array, operand in zip(executable.arrays, step.operands, strict=True)
            ]
            plan = step.for_sizes(dict(values)) if step.for_sizes else executable.plan(own)
            found = keep(self._plans, key, _Prepared(plan, specs), _MOST_PLANS)
        return found


@attrs.define
class _Call:
    shared: Interpreter
    devices: Devices
    held: dict[ArrayStorage, View]
    """Where each storage that has memory starts."""
    values: Values
    seconds: dict[ProgramStep, float] | None

    def block(self, listed: Sequence[ProgramStep]) -> None:
        for step in listed:
            if self.seconds is None or step.blocks:
                self._step(step)
            else:
                start = time.perf_counter()
                self._step(step)
                for device in self._devices_of(step):
                    with device.ordered([]):
                        device.synchronize()
                self.seconds[step] = self.seconds.get(step, 0) + time.perf_counter() - start
            for storage in self.shared.lifetimes.dead[step]:
                self.held.pop(storage, None)

    def view(self, operand: Operand, spec: Spec | None = None) -> View:
        storage, offset, _ = operand
        spec = spec or Spec(self._numbers(storage.shape), storage.dtype)
        base = (
            self.held[storage]
            if storage.data is None
            else self.shared.constant(storage, self.devices[storage.home])
        )
        start = base.offset + (0 if 0 in spec.shape else self._numbers((offset,))[0])
        return View(base.device, base.buffer, spec.shape, spec.dtype, spec.steps, start, base.owner)

    def _numbers(self, sizes: Sequence[Expr]) -> tuple[Any, ...]:
        return self.shared.numbers(sizes, self.values)

    def _devices_of(self, step: ProgramStep) -> Iterator[Device]:
        return iter({self.devices[operand.storage.home] for operand in step.operands})

    def _step(self, step: ProgramStep) -> None:
        lifetimes, values = self.shared.lifetimes, self.values
        old = lifetimes.taken.get(step)
        for storage in lifetimes.fresh[step]:
            self.held[storage] = self._allocated(storage) if old is None else self.held[old]
        match step:
            case Compute():
                self._compute(step, is_in_place=step.is_resumed or old is not None)
                if old is not None:
                    del self.held[old]
            case steps.Assign():
                values.update(zip(step.values, self._numbers(list(step.values.values())), strict=True))
            case steps.Measure(sizes=sizes, inputs=[source]):
                found = transfers.to_numpy(self.view(source, Spec((len(sizes),), source.storage.dtype)))
                values.update(
                    zip(sizes, found.astype(float if found.dtype.kind == "f" else int).tolist(), strict=True)
                )
            case steps.Count(size=size):
                values[size] = next(self.shared.counts) % 2**31
            case steps.Require(condition=guard) if not self._numbers((guard,))[0]:
                raise failed_guard(self.shared.program, step, values)
            case steps.Reserve(outputs=[rows]) if rows.storage in lifetimes.owned:
                self._grow(rows.storage)
            case steps.Branch(condition=condition):
                self.block(step.then if self._numbers((condition,))[0] else step.otherwise)
            case steps.While(condition=condition):
                while self._numbers((condition,))[0]:
                    self.block(step.body)
            case steps.Send(inputs=[source], outputs=[destination]):
                transfers.copy(self.view(destination), self.view(source))
            case steps.Fetch(
                inputs=[source]
            ):  # Its `Arrive` comes after the source may have been given back.
                self.held[step] = transfers.moved(self.view(source), HOST)  # type: ignore[index]
            case steps.Arrive(fetch=fetch, outputs=[destination]):
                transfers.copy(self.view(destination), self.held.pop(fetch))  # type: ignore[call-overload]
            case steps.Delegated(shapes=shapes):
                pairs = zip(step.operands, shapes, strict=True)
                views = [self.view(at, Spec(self._numbers(shape), at.storage.dtype)) for at, shape in pairs]
                run_delegated(step, self.shared.runners[step], views)

    def _compute(self, step: Compute, *, is_in_place: bool) -> None:
        plan, specs = self.shared.prepared(step, self.values)
        plan = step.over_input(plan) if is_in_place else plan
        if plan.steps:
            device, views = self.devices[step.home], list(map(self.view, step.operands, specs))
            try:
                with device.ordered(views):
                    plan.run(device, views)
            except BoundsError as error:
                raise in_node(step, error) from None

    def _allocated(self, storage: ArrayStorage, least: int = 0) -> View:
        check_shape(self.shared.program, storage, shape := self._numbers(storage.shape))
        with (device := self.devices[storage.home]).ordered([]):
            return memory.empty(device, (max(math.prod(shape), least),), storage.dtype)

    def _grow(self, storage: ArrayStorage) -> None:
        if (old := self.held[storage]).size < math.prod(self._numbers(storage.shape)):
            self.held[storage] = self._allocated(storage, 2 * old.size)
            transfers.copy(attrs.evolve(self.held[storage], shape=old.shape), old)
