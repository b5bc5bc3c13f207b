"""Runs a program on a call's arrays.

A call whose inputs' sizes decide all others is planned, and runs as one native launch or as a device's replays. Any
other runs in the program's host code if it has that, and else in the interpreter.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genericfunc import Target, UnavailableError
from schedules.ir.evaluation import Evaluator, evaluator
from schedules.ir.expr import Var
from targets.cache import keep
from targets.errors import UnsupportedError
from targets.runtime import memory, native, transfers
from targets.runtime.arrays import check_writable, common_device, device_for, hand_back, like, view_of
from targets.runtime.device import Device, Spec, View, has_strides
from targets.runtime.host import HOST, address_of, first_element
from targets.runtime.memory import overlap
from targets.runtime.transfers import staged_inputs
from topi.array import Array
from topi.core.arguments import is_chunked
from topi.dispatch import hooks
from topi.graph.ir.results import packed
from topi.graph.ir.signature import InputSignature, checked_view
from topi.graph.runtime.batches import Started, finished
from topi.graph.runtime.delegates import Delegate, Runner, SubgraphDelegate, as_delegate
from topi.graph.runtime.host_function import HostFunction
from topi.graph.runtime.interpreter import Interpreter, Times
from topi.graph.runtime.plan import ArrayLocation, ExecutionPlan, ScratchRegion, check_shape
from topi.graph.runtime.program import (
    ArrayStorage,
    Compute,
    Delegated,
    ExecutionProgram,
    ProgramStep,
    home_of,
)
from topi.graph.runtime.scratch import BoundPlan, Devices, ScratchMemory
from topi.graph.runtime.transfers import for_host_arrays

Values = Mapping[Var, Any] | None
"""The values of a program's variables. They are needed if it has scalars, which the arrays' shapes cannot give."""
Prepared = tuple[ExecutionPlan, Devices, native.NativeLaunch | None]

_MOST_SIGNATURES, _MOST_BOUND = 128, 32
_CALLS_TO_PLAN = 16


class Engine:
    """Plans each set of sizes once, and keeps each constant on its device.

    `spares` is the scratch memory that no call is using. The variants of a function or a module share the list.
    """

    def __init__(
        self, program: ExecutionProgram, delegates: Sequence[Delegate], spares: list[ScratchMemory]
    ) -> None:
        self.program, self.delegates, self._spares = program, delegates, spares
        self.signature = InputSignature(program.name, program.inputs, program.requirements)
        self.result_names = tuple([group.name for group in program.groups] or program.outputs)
        self._ready: dict[Hashable, Prepared] = {}
        self._calls: dict[int, Iterator[int]] = {}
        self._places: dict[Hashable, tuple[ExecutionProgram, Devices]] = {}
        self._interpreters: dict[ExecutionProgram, Interpreter] = {}
        self._constants = _Constants()

    def run(self, arrays: Sequence[object]) -> object:
        """What a call of its module gives."""
        if any(map(is_chunked, arrays)):
            return hooks.map_batches(self, arrays)
        return self._packed(self.outputs(arrays))

    def outputs(self, arrays: Sequence[object], values: Values = None, times: Times = None) -> list[Any]:
        """With `times`, it waits for each step, and appends the seconds that it took."""
        views = list(map(checked_view, self.program.inputs, arrays))
        home, written = views[0].device if views else HOST, self.program.written_inputs
        for at in written:
            self._check_writable(views, at)
        prepared = self._prepared(views, values, is_optional=times is None)
        with home.ordered(views):
            if prepared is None:
                ports = self._run_unplanned(home, views, values, times)
            else:
                ports = self._staged(home, views, prepared[0].specs)
                self._run_planned(*prepared, ports, times)
            for at in written:
                if ports[at] is not views[at]:
                    transfers.copy(views[at], ports[at])
                hand_back(arrays[at], views[at])
            return self._results(arrays, ports)

    def _check_writable(self, views: Sequence[View], at: int) -> None:
        names = list(self.program.inputs)
        check_writable(views[at], what := f"{self.program.name} writes to its input {names[at]!r}, which")
        for other in (
            name for place, name in enumerate(names) if place != at and overlap(views[at], views[place])
        ):
            raise UnsupportedError(f"{what} shares memory with {other!r}. Pass a copy of that.")

    def _staged(self, home: Device, views: Sequence[View], specs: Sequence[Spec | None]) -> list[Any]:
        """A view for each port, as the steps need it. An output whose spec is None gets none."""
        ports: list[View | None] = list(staged_inputs(home, views, specs[: len(views)]))  # type: ignore[arg-type]
        for at, spec in enumerate(specs[len(views) :], len(views)):
            source = self.program.returned_inputs.get(at)
            ports.append(spec and memory.empty(home, *spec) if source is None else ports[source])
        return ports

    def _results(self, arrays: Sequence[object], ports: Sequence[View]) -> list[Any]:
        count, returned = len(arrays), self.program.returned_inputs
        return [
            arrays[returned[at]] if at in returned else like(arrays[0], view) if count else HOST.wrap(view)
            for at, view in enumerate(ports[count:], count)
        ]

    def _run_planned(
        self,
        plan: ExecutionPlan,
        devices: Devices,
        launch: native.NativeLaunch | None,
        ports: list[View],
        times: Times,
    ) -> None:
        if launch is not None and times is None:
            launch(*map(first_element, ports))
            return
        scratch, bound = self._bound(plan, devices)
        with bound.ordered():
            if times is None:
                bound.start(ports)
                bound.finish(ports)
            else:
                bound.time(ports, times)
        self._give_back(scratch, plan)

    def _run_unplanned(self, home: Device, views: Sequence[View], given: Values, times: Times) -> list[View]:
        values = self.with_defaults(self.signature.sizes(views, given))
        program, devices = self.placed(views)
        ports = self._staged(home, views, self.specs(values))
        self._execute(program, devices, ports, values, times)
        return ports

    def with_defaults(self, values: Mapping[Var, Any]) -> dict[Var, Any]:
        return dict(zip(self.program.defaults, self._defaults(values), strict=True)) | dict(values)

    def specs(self, values: Mapping[Var, Any]) -> list[Spec | None]:
        """The type of each port; None for a late output."""
        numbers = iter(self._port_sizes(values))
        found: list[Spec | None] = []
        for at, port in enumerate(self.program.ports):
            if at in self.program.late_outputs:
                found.append(None)
                continue
            shape = tuple([next(numbers) for _ in port.shape])
            check_shape(self.program, port.storage, shape)
            found.append(Spec(shape, port.dtype, tuple([next(numbers) for _ in port.strides or ()]) or None))
        return found

    def run_on(self, ports: list[Any], values: dict[Var, Any]) -> None:
        """Runs a call for which the caller has made the outputs, as `specs` says."""
        views = ports[: len(self.program.inputs)]
        # A plan may work on copies of the ports, and a carry needs the ports themselves.
        if not self.program.carries and (prepared := self._prepared(views, None, is_optional=True)):
            self._run_planned(*prepared, ports, None)
        else:
            self._execute(*self.placed(views), ports, values)

    def host_runner(
        self, inputs: Sequence[View], values: dict[Var, Any]
    ) -> Callable[[Sequence[int]], object] | None:
        """Runs calls on inputs like these, given the address of each port. None unless that is all compiled code."""
        if function := self.host_function:
            return functools.partial(function.run, [], values)
        prepared = None if self.program.carries else self._prepared(inputs, None, is_optional=False)
        launch = prepared[2] if prepared else None
        return launch and (lambda addresses: launch(*addresses))

    def _execute(
        self,
        program: ExecutionProgram,
        devices: Devices,
        ports: list[Any],
        values: dict[Var, Any],
        times: Times = None,
    ) -> None:
        """Runs what `placed` gave with no plan, and fills in the late outputs among `ports`."""
        if times is None and self.host_function is not None:
            self.host_function.run(ports, values)
            return
        if program not in self._interpreters:
            self._interpreters.setdefault(program, Interpreter(program, self._constants, self.runners))
        self._interpreters[program].run(devices, ports, values, times)

    @functools.cached_property
    def host_function(self) -> HostFunction | None:
        return HostFunction.of(self.program)

    @functools.cached_property
    def _defaults(self) -> Evaluator:
        return evaluator(list(self.program.defaults.values()))

    @functools.cached_property
    def _port_sizes(self) -> Evaluator:
        early = (port for at, port in enumerate(self.program.ports) if at not in self.program.late_outputs)
        return evaluator([size for port in early for size in (*port.shape, *(port.strides or ()))])

    def start(self, arrays: Sequence[object]) -> Started:
        """`run` for one of a stream of batches, as far as it gets without waiting for a device."""
        if self.is_on_host or self.program.written_inputs or any(map(is_chunked, arrays)):
            return finished(self.run(arrays))
        views = list(map(checked_view, self.program.inputs, arrays))
        home = views[0].device if views else HOST
        if (prepared := self._prepared(views, None, is_optional=False)) is None:
            return finished(self.run(arrays))
        plan, devices, _ = prepared
        with home.ordered(views):
            staged = self._staged(home, views, plan.specs)
            scratch, bound = self._bound(plan, devices)
            with bound.ordered():
                bound.start(staged, has_neighbours=True)
            for at in bound.late_inputs:  # The caller may refill them for the next batch.
                if staged[at] is views[at]:
                    staged[at] = transfers.moved(views[at], home, plan.specs[at].strides)

        def finish() -> object:
            with home.ordered([*views, *staged]):
                with bound.ordered():
                    bound.finish(staged)
                self._give_back(scratch, plan)
                return self._packed(self._results(arrays, staged))

        return Started(finish, bound.wait if bound.is_waiting else None)

    @functools.cached_property
    def is_on_host(self) -> bool:
        """Whether it uses no other device."""
        return not any(storage.home for storage in self.program.storages)

    def _packed(self, outputs: Sequence[object]) -> object:
        return packed(outputs, self.program.groups, self.program.is_single)

    def launch(self, arrays: Sequence[object], order: list[int], values: Values = None) -> Any:
        """What C is to run for calls like this one, as `call_table` asks. `order` is as for `_native_launch`."""
        views = [view for view in map(view_of, arrays) if view and view.device.is_host]
        program = self.program
        if len(views) < len(arrays) or program.groups or not program.is_straight:
            return None
        # C cannot tell another library that its array has changed.
        if any(type(arrays[at]) not in (np.ndarray, Array) for at in program.written_inputs):
            return None
        if (prepared := self._prepared(views, values, is_optional=True)) is None:
            return NotImplemented
        plan, _, launch = prepared
        if launch is None or not all(map(has_strides, views, (spec.strides for spec in plan.specs))):
            return None
        if order == sorted(order):
            return launch
        # C makes the outputs like the first array that it is given.
        return _native_launch(plan, order) if type(arrays[0]) is type(arrays[order.index(0)]) else None

    def varying_launch(self, arrays: Sequence[object], values: Values, varying: native.Varying) -> Any:
        """After `launch` has given one: the same, for any numbers that change no shape. None if some do."""
        prepared = self._prepared(
            list(map(checked_view, self.program.inputs, arrays)), values, is_optional=False
        )
        return prepared and _native_launch(prepared[0], range(len(arrays)), varying)

    @functools.cached_property
    def runners(self) -> dict[ProgramStep, Runner]:
        """What each step's delegate has loaded."""
        offered, runners = (
            {delegate.target: delegate for delegate in self.delegates},
            dict[ProgramStep, Runner](),
        )
        for step in (step for step in self.program.all_steps if isinstance(step, Delegated)):
            delegate = offered.get(step.target) or as_delegate(step.target)
            if not isinstance(delegate, SubgraphDelegate):
                raise UnavailableError(
                    f"A delegate for '{step.target}' compiled {step.name!r}, and there is none to load it. Install "
                    "its plugin, or pass it to topi.load in delegates=."
                )
            runners[step] = delegate.load(step.compiled)
        return runners

    def _prepared(self, views: Sequence[View], values: Values, *, is_optional: bool) -> Prepared | None:
        """None if the call is to run with no plan. Host code is as quick, so a plan pays only for sizes that recur."""
        if not self.program.is_straight:
            return None
        types = [(view.shape, view.dtype, view.device) for view in views]
        if (found := self._ready.get(key := (*types, repr(values and list(values.values()))))) is not None:
            return found
        if is_optional and self.host_function is not None:
            calls = keep(self._calls, hash(key), itertools.count(1), _MOST_SIGNATURES)
            if next(calls) < _CALLS_TO_PLAN:
                return None
        values = self.signature.sizes(views, values)
        program, devices = self.placed(views)
        plan = ExecutionPlan(program, values)
        launch = _native_launch(plan, range(len(views)))
        return keep(self._ready, key, (plan, devices, launch), _MOST_SIGNATURES)

    def placed(self, views: Sequence[View]) -> tuple[ExecutionProgram, Devices]:
        """The program for inputs that lie where these do, and the device of each of its homes."""
        if (found := self._places.get(key := frozenset(view.device for view in views))) is not None:
            return found
        program, named = self.program, list(zip(self.program.inputs, views, strict=False))
        devices: dict[Target | None, Device] = {None: HOST}
        if views and not common_device(named).is_host:
            devices[program.target] = device_for(program.target, named)
        elif home_of(program.target):
            program = self._for_host_arrays
        needs = {storage.home: set[str]() for storage in self.program.storages if storage.home}
        for executable in program.executables:
            needs.setdefault(executable.target, set()).update(executable.requires)
        for target, features in needs.items():
            device = devices.get(target) or device_for(target, [])
            if lacking := device.lacks(sorted(features)):
                raise UnavailableError(
                    f"{program.name} was compiled for {', '.join(lacking)}, which {device.name} lacks."
                )
            devices.setdefault(home_of(target), device)
        return keep(self._places, key, (program, devices), _MOST_SIGNATURES)

    @functools.cached_property
    def _for_host_arrays(self) -> ExecutionProgram:
        return for_host_arrays(self.program)

    def _bound(self, plan: ExecutionPlan, devices: Devices) -> tuple[ScratchMemory, BoundPlan]:
        """Scratch memory for one call. Unless that ends in `_give_back`, as after an error, the memory is dropped."""
        try:
            scratch = self._spares.pop()
        except IndexError:
            scratch = ScratchMemory()
        if (bound := scratch.bound.get(plan)) is None:
            bound = BoundPlan(plan, devices, scratch, self.runners, self._constants)
            keep(scratch.bound, plan, bound, _MOST_BOUND)
        return scratch, bound

    def _give_back(self, scratch: ScratchMemory, plan: ExecutionPlan) -> None:
        if plan.regions.get(ScratchRegion(None), 0) <= HOST.pool_bytes:
            self._spares.append(scratch)


class _Constants:
    """Gives a constant's view on a device, where it is copied once."""

    def __init__(self) -> None:
        self._views: dict[tuple[ArrayStorage, Device], View] = {}
        self._uploading = threading.Lock()

    def __call__(self, storage: ArrayStorage, device: Device) -> View:
        with self._uploading:
            if (storage, device) not in self._views:
                view = checked_view(storage.name, storage.data)
                self._views[storage, device] = view if device.is_host else transfers.moved(view, device)
            return self._views[storage, device]


def _native_launch(
    plan: ExecutionPlan, order: Sequence[int], varying: native.Varying | None = None
) -> native.NativeLaunch | None:
    """`order` has the place of each input among a call's arrays. None unless all steps are kernels on the host."""
    count, steps, returned = len(order), list(plan.plans), plan.program.returned_inputs
    if len(steps) < len(plan.program.steps) or any(step.home or plan.has_externs(step) for step in steps):
        return None

    def address(place: ArrayLocation) -> native.Address:
        base, offset, _ = place
        if isinstance(base, ScratchRegion):
            return native.SCRATCH, offset
        if isinstance(base, ArrayStorage):
            return native.ABSOLUTE, address_of(base.data) + offset  # type: ignore[arg-type]
        return native.FIRST_ARRAY + (order[base] if base < count else base), offset

    def addresses(step: Compute) -> list[native.Address]:
        found = list(map(address, plan.places(step)))
        for at, (storage, offset, _) in enumerate(step.operands):
            if varying is not None and varying.changes(offset):
                (base, start), (now,) = found[at], plan.numbers([offset])
                found[at] = varying.base(base, (offset - now) * storage.dtype.itemsize), start
        return found

    if varying is not None:
        varying.first_base = native.FIRST_ARRAY + len(plan.specs)
        shapes = [size for storage in plan.program.storages for size in storage.shape]
        shapes += [size for port in plan.program.ports for size in port.shape]
        if any(map(varying.changes, shapes)) or not all(map(varying.serves, plan.program.executables)):
            return None
    return native.launch_of_plans(
        [(plan.plans[step], addresses(step)) for step in steps],
        [
            order[returned[at]] if at in returned else spec
            for at, spec in enumerate(plan.specs[count:], count)
        ],
        is_tuple=not plan.program.is_single,
        varying=varying,
        written=[order[at] for at in plan.program.written_inputs],
        scratch_bytes=plan.regions.get(ScratchRegion(None), 0),
        fault=lambda place, status: plan.fault(steps[place], status),
    )
