"""Runs a program on a call's arrays: in one native launch if it can, and otherwise step by step from Python."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from genericfunc import Target, UnavailableError
from schedules.ir.expr import Var
from targets.cache import keep
from targets.runtime import memory, native, transfers
from targets.runtime.arrays import common_device, device_for, like, view_of
from targets.runtime.device import Device, Spec, View, has_strides
from targets.runtime.externs import check_filled
from targets.runtime.host import HOST, address_of, first_element
from targets.runtime.transfers import run_staged
from topi.core.arguments import is_chunked
from topi.dispatch import hooks
from topi.graph.ir.signature import InputSignature, checked_view
from topi.graph.runtime.delegates import Delegate, Runner, SubgraphDelegate, as_delegate
from topi.graph.runtime.plan import ArrayLocation, ExecutionPlan, ScratchRegion
from topi.graph.runtime.program import (
    ArrayStorage,
    Compute,
    Delegated,
    ExecutionProgram,
    Fetch,
    ProgramStep,
    Send,
    home_of,
)
from topi.graph.runtime.transfers import for_host_arrays, start_of

Devices = Mapping[Target | None, Device]
Values = Mapping[Var, Any] | None
"""The values of a program's variables. They are needed if it has scalars, which the arrays' shapes cannot give."""
Times = Mapping[ProgramStep, list[float]] | None
Action = Callable[[Sequence[View]], object]
"""It takes the call's inputs and outputs."""

_BYTE, _STATUS = np.dtype(np.uint8), np.dtype(np.int32)
_MOST_SIGNATURES, _MOST_BOUND, _MOST_REPLAYS = 128, 32, 16


class Engine:
    """Plans each set of sizes once, and keeps each constant on its device.

    `spares` is the scratch memory that no call is using. The variants of a function or a module share the list.
    """

    def __init__(
        self, program: ExecutionProgram, delegates: Sequence[Delegate], spares: list[ScratchMemory]
    ) -> None:
        self.program, self.delegates, self._spares = program, delegates, spares
        self.signature = InputSignature(program.name, program.inputs, program.requirements)
        self.output_names = tuple(program.outputs)
        self._ready: dict[Hashable, tuple[ExecutionPlan, Devices, native.NativeLaunch | None]] = {}
        self._constants: dict[tuple[ArrayStorage, Device], View] = {}
        self._uploading = threading.Lock()

    def run(self, arrays: Sequence[object]) -> object:
        """What a call of its module gives."""
        if any(map(is_chunked, arrays)):
            return hooks.map_batches(self, arrays)
        outputs = self.outputs(arrays)
        return outputs[0] if self.program.is_single else tuple(outputs)

    def outputs(self, arrays: Sequence[object], values: Values = None, times: Times = None) -> list[Any]:
        """With `times`, it waits for each step, and appends the seconds that it took."""
        views = list(map(checked_view, self.program.inputs, arrays))
        home = views[0].device if views else HOST
        plan, devices, launch = self._prepared(views, values)

        def run(device: Device, staged: Sequence[View]) -> None:
            if launch is None or times is not None:
                self._run_steps(plan, devices, staged, times)
            else:
                launch(*map(first_element, staged))

        with home.ordered(views):
            outputs = run_staged(run, home, views, plan.specs[: len(views)], plan.specs[len(views) :])
            return [like(arrays[0], output) if arrays else HOST.wrap(output) for output in outputs]

    def launch(self, arrays: Sequence[object], order: list[int], values: Values = None) -> Any:
        """What C is to run for calls like this one; None if they need Python. `order` is as for `_native_launch`."""
        views = [view for view in map(view_of, arrays) if view and view.device.is_host]
        if len(views) < len(arrays):
            return None
        plan, _, launch = self._prepared(views, values)
        if launch is None or not all(map(has_strides, views, (spec.strides for spec in plan.specs))):
            return None
        if order == sorted(order):
            return launch
        # C makes the outputs like the first array that it is given.
        return _native_launch(plan, order) if type(arrays[0]) is type(arrays[order.index(0)]) else None

    def constant(self, storage: ArrayStorage, device: Device) -> View:
        view = checked_view(storage.name, storage.data)
        with self._uploading:
            if (storage, device) not in self._constants:
                self._constants[storage, device] = view if device.is_host else transfers.moved(view, device)
            return self._constants[storage, device]

    @functools.cached_property
    def runners(self) -> dict[ProgramStep, Runner]:
        """What each step's delegate has loaded."""
        offered, runners = (
            {delegate.target: delegate for delegate in self.delegates},
            dict[ProgramStep, Runner](),
        )
        for step in (step for step in self.program.steps if isinstance(step, Delegated)):
            delegate = offered.get(step.target) or as_delegate(step.target)
            if not isinstance(delegate, SubgraphDelegate):
                raise UnavailableError(
                    f"A delegate for '{step.target}' compiled {step.name!r}, and there is none to load it. Install "
                    "its plugin, or pass it to topi.load in delegates=."
                )
            runners[step] = delegate.load(step.compiled)
        return runners

    def _prepared(
        self, views: Sequence[View], values: Values
    ) -> tuple[ExecutionPlan, Devices, native.NativeLaunch | None]:
        types = [(view.shape, view.dtype, view.device) for view in views]
        if (found := self._ready.get(key := (*types, repr(values and list(values.values()))))) is not None:
            return found
        values = self.signature.sizes(views, values)
        program, named = self.program, list(zip(self.program.inputs, views, strict=True))
        devices: dict[Target | None, Device] = {None: HOST}
        if views and not common_device(named).is_host:
            devices[program.target] = device_for(program.target, named)
        elif home_of(program.target):
            program = self._for_host_arrays
        needs = {storage.home: set[str]() for storage in self.program.storages if storage.home}
        for executable in (step.executable for step in program.steps if isinstance(step, Compute)):
            needs.setdefault(executable.target, set()).update(executable.requires)
        for target, features in needs.items():
            device = devices.get(target) or device_for(target, [])
            if lacking := device.lacks(sorted(features)):
                raise UnavailableError(
                    f"{program.name} was compiled for {', '.join(lacking)}, which {device.name} lacks."
                )
            devices.setdefault(home_of(target), device)
        plan = ExecutionPlan(program, values)
        launch = _native_launch(plan, range(len(views)))
        return keep(self._ready, key, (plan, devices, launch), _MOST_SIGNATURES)

    @functools.cached_property
    def _for_host_arrays(self) -> ExecutionProgram:
        return for_host_arrays(self.program)

    def _run_steps(self, plan: ExecutionPlan, devices: Devices, arrays: Sequence[View], times: Times) -> None:
        """Call it inside `Device.ordered` for the arrays. After an error, the scratch memory is dropped."""
        try:
            scratch = self._spares.pop()
        except IndexError:
            scratch = ScratchMemory()
        with contextlib.ExitStack() as stack:
            for device in set(devices.values()) - {arrays[-1].device}:
                stack.enter_context(device.ordered([]))
            if (bound := scratch.bound.get(plan)) is None:
                bound = keep(scratch.bound, plan, _BoundPlan(self, plan, devices, scratch), _MOST_BOUND)
            # The last call to use the memory may still be at work, on another stream.
            for device, views in bound.own.items():
                stack.enter_context(device.ordered(views))
            bound.run(arrays, times)
        if plan.regions.get(ScratchRegion(None), 0) <= HOST.pool_bytes:
            self._spares.append(scratch)


def _native_launch(plan: ExecutionPlan, order: Sequence[int]) -> native.NativeLaunch | None:
    """`order` has the place of each input among a call's arrays. None unless all steps are kernels on the host."""
    count, steps = len(order), list(plan.plans)
    if len(steps) < len(plan.program.steps) or any(step.home or plan.has_externs(step) for step in steps):
        return None

    def address(place: ArrayLocation) -> native.Address:
        base, offset, _ = place
        if isinstance(base, ScratchRegion):
            return native.SCRATCH, offset
        if isinstance(base, ArrayStorage):
            return native.ABSOLUTE, address_of(base.data) + offset  # type: ignore[arg-type]
        return native.FIRST_ARRAY + (order[base] if base < count else base), offset

    return native.launch_of_plans(
        [(plan.plans[step], list(map(address, plan.places(step)))) for step in steps],
        plan.specs[count:],
        is_tuple=not plan.program.is_single,
        scratch_bytes=plan.regions.get(ScratchRegion(None), 0),
        fault=lambda place, status: plan.fault(steps[place], status),
    )


class ScratchMemory:
    """The scratch memory of one call at a time. It grows on demand, and shrinks if it is large and mostly idle."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, tuple[int, Any]] = {}
        self.bound: dict[ExecutionPlan, _BoundPlan] = {}

    def buffer(self, key: Hashable, nbytes: int, make: Callable[[int], Any]) -> Any:
        if not nbytes <= self._buffers.get(key, (-1,))[0] <= max(4 * nbytes, HOST.pool_bytes):
            if self._buffers.pop(key, None):
                self.bound.clear()
            self._buffers[key] = nbytes, make(max(nbytes, 1))
        return self._buffers[key][1]


class _BoundPlan:
    """The steps of a plan, as functions that work on one scratch memory."""

    def __init__(self, engine: Engine, plan: ExecutionPlan, devices: Devices, scratch: ScratchMemory) -> None:
        self._plan, self._devices, self._runners = plan, devices, engine.runners
        self._waits: dict[ProgramStep, Callable[[], object]] = {}
        self._bases: dict[object, View] = {}
        for region, nbytes in plan.regions.items():
            make = functools.partial(_bytes_on, device := devices[region.home])
            self._bases[region] = scratch.buffer((region, device), nbytes, make)
        self._checked: dict[Device, tuple[View, list[Compute]]] = {}
        """For each device, a status for each step that checks indices."""
        for step in (step for step in plan.plans if step.executable.program.faults):
            if (device := devices[step.home]) not in self._checked:
                zeros = transfers.host_view(np.zeros(len(plan.plans), _STATUS))
                self._checked[device] = transfers.moved(zeros, device), []
            self._checked[device][1].append(step)
        self.own: dict[Device, list[View]] = {}
        """The memory that it writes to on each device but the host."""
        for view in (*self._bases.values(), *(statuses for statuses, _ in self._checked.values())):
            if not view.device.is_host:
                self.own.setdefault(view.device, []).append(view)
        for storage in (storage for storage in plan.program.storages if storage.data is not None):
            self._bases[storage] = engine.constant(storage, devices[storage.home])
        self._actions = {step: self._action(step, scratch) for step in plan.program.steps}
        self._merged: list[Action] = []
        for recorder, group in itertools.groupby(self._actions, self._recorder):
            steps = list(group)
            actions = [self._actions[step] for step in steps]
            launches = sum(len(plan.plans[step].steps) for step in steps if isinstance(step, Compute))
            self._merged += [_replayed(recorder, actions)] if recorder and launches > 1 else actions

    def run(self, arrays: Sequence[View], times: Times) -> None:
        if times is None:
            for action in self._merged:
                action(arrays)
        else:
            for step, action in self._actions.items():
                start = time.perf_counter()
                action(arrays)
                for device in self._devices.values():
                    device.synchronize()
                times[step].append(time.perf_counter() - start)
        while self._waits:  # The next call will write to the same staging memory.
            self._waits.popitem()[1]()
        for statuses, steps in self._checked.values():
            for step, status in zip(steps, transfers.to_numpy(statuses).tolist(), strict=False):
                if status:
                    raise self._plan.fault(step, status)

    def _finder(self, places: Iterable[ArrayLocation]) -> Callable[[Sequence[View]], list[View]]:
        """Only the views of the caller's arrays are made in each call."""
        pairs: list[tuple[View | None, Any]] = [
            (None if isinstance(place.base, int) else _at(self._bases[place.base], place), place)
            for place in places
        ]
        return lambda arrays: [view or _at(arrays[place.base], place) for view, place in pairs]

    def _action(self, step: ProgramStep, scratch: ScratchMemory) -> Action:
        if isinstance(step, Compute):
            device, plan, status = self._devices[step.home], self._plan.plans[step], []
            find = self._finder(self._plan.places(step))
            if step.executable.program.faults:
                statuses, steps = self._checked[device]
                status = [
                    _at(statuses, ArrayLocation(0, steps.index(step) * _STATUS.itemsize, Spec((1,), _STATUS)))
                ]
            plan.executable.kernels_on(device)
            return lambda arrays: plan.queue(device, [*find(arrays), *status])
        storages = [operand.storage for operand in step.operands]
        if not isinstance(step, Delegated):
            return self._copying(step, self._finder(map(self._plan.whole, storages)), scratch)
        find = self._finder(map(self._plan.whole, storages, step.shapes))
        run, label = self._runners[step], f"The delegate '{step.target}', for {step.name!r},"

        def delegated(arrays: Sequence[View]) -> None:
            wrapped = [HOST.wrap(view).view() for view in find(arrays)]
            inputs, outputs = wrapped[: len(step.inputs)], wrapped[len(step.inputs) :]
            for array in inputs:
                array.flags.writeable = False
            check_filled(label, run(inputs, outputs), outputs)

        return delegated

    def _copying(
        self, step: ProgramStep, find: Callable[[Sequence[View]], list[View]], scratch: ScratchMemory
    ) -> Action:
        first, waits = start_of(step), self._waits
        far = first.operands[-1].storage
        device, nbytes = self._devices[far.home], self._plan.nbytes(far)
        if not nbytes:
            return lambda arrays: None
        staging = scratch.buffer((first, device), nbytes, device.staging)[:nbytes]

        def send(arrays: Sequence[View]) -> None:
            near, far = find(arrays)
            HOST.copy_out(staging, near.buffer, offset=_first_byte(near))
            waits[step] = device.start_copy_in(far.buffer, staging, offset=_first_byte(far))

        def fetch(arrays: Sequence[View]) -> None:
            (far,) = find(arrays)
            waits[step] = device.start_copy_out(staging, far.buffer, offset=_first_byte(far))

        def arrive(arrays: Sequence[View]) -> None:
            (near,) = find(arrays)
            waits.pop(first)()
            HOST.copy_in(near.buffer, staging, offset=_first_byte(near))

        return {Send: send, Fetch: fetch}.get(type(step), arrive)

    def _recorder(self, step: ProgramStep) -> Device | None:
        if not isinstance(step, Compute) or self._plan.has_externs(step):
            return None
        return self._devices[step.home] if self._devices[step.home].can_record else None


def _replayed(device: Device, actions: Sequence[Action]) -> Action:
    """A recording holds addresses, so it is made when a call's arrays lie where an earlier call's did."""
    replays: dict[Hashable, Callable[[], None] | None] = {}

    def run(arrays: Sequence[View]) -> None:
        def work() -> None:
            for action in actions:
                action(arrays)

        key = tuple([(device.locate(view), view.offset) for view in arrays if view.device is device])
        if key in replays:
            replays[key] = replays.get(key) or device.record(work)
        (keep(replays, key, None, _MOST_REPLAYS) or work)()

    return run


def _bytes_on(device: Device, nbytes: int) -> View:
    return memory.empty(device, (nbytes,), _BYTE)


def _first_byte(view: View) -> int:
    return view.offset * view.dtype.itemsize


def _at(base: View, place: ArrayLocation) -> View:
    _, offset, spec = place
    start = (_first_byte(base) + offset) // spec.dtype.itemsize
    return View(base.device, base.buffer, spec.shape, spec.dtype, spec.steps, start, base.owner)
