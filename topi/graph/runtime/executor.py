"""Runs a module's steps from Python: on devices, with copies, externs and delegates among them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from genericfunc import Target
from targets.cache import keep
from targets.runtime import memory, transfers
from targets.runtime.device import Device, Spec, View
from targets.runtime.externs import check_filled
from targets.runtime.host import HOST
from topi.graph.runtime.delegates import Runner
from topi.graph.runtime.plan import ExecutionPlan, Place, Region
from topi.graph.runtime.program import Arrive, Compute, Delegated, Fetch, Send, Step, Storage

Devices = Mapping[Target | None, Device]
Action = Callable[[Sequence[View]], object]
"""It takes the call's inputs and outputs."""
Watch = Callable[[Step, float, float], object]

_BYTE, _STATUS = np.dtype(np.uint8), np.dtype(np.int32)
_ONE_STATUS = Spec((1,), _STATUS)
_MOST_BOUND, _MOST_REPLAYS = 32, 16


class RuntimeState:
    """What all calls of a module share: each constant on its device, and the workspaces that are not in use."""

    def __init__(self, load: Callable[[Delegated], Runner], spares: list[Workspace]) -> None:
        self.runner = functools.cache(load)
        self.spares = spares
        self._constants: dict[tuple[Storage, Device], View] = {}
        self._uploading = threading.Lock()

    def constant(self, storage: Storage, device: Device) -> View:
        assert storage.data is not None
        if device.is_host:
            return transfers.host_view(storage.data)
        with self._uploading:
            if (storage, device) not in self._constants:
                self._constants[storage, device] = transfers.moved(transfers.host_view(storage.data), device)
            return self._constants[storage, device]

    def run(
        self, execution: ExecutionPlan, devices: Devices, arrays: Sequence[View], watch: Watch | None = None
    ) -> None:
        """Call it inside `Device.ordered` for the arrays. After an error, the workspace is dropped."""
        try:
            workspace = self.spares.pop()
        except IndexError:
            workspace = Workspace()
        with contextlib.ExitStack() as stack:
            for device in set(devices.values()) - {arrays[-1].device}:
                stack.enter_context(device.ordered([]))
            key = execution, *devices.values()
            bound = workspace.bound.get(key) or keep(
                workspace.bound, key, _Bound(execution, devices, workspace, self), _MOST_BOUND
            )
            # The last call to use the workspace may still be at work, on another stream.
            for device, views in bound.own.items():
                stack.enter_context(device.ordered(views))
            bound.run(arrays, watch)
        if execution.regions.get(Region(None), 0) <= HOST.pool_bytes:
            self.spares.append(workspace)


class Workspace:
    """The scratch memory of one call at a time. It grows on demand, and shrinks if it is large and mostly idle."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, tuple[int, Any]] = {}
        self.bound: dict[Hashable, _Bound] = {}

    def buffer(self, key: Hashable, nbytes: int, make: Callable[[int], Any]) -> Any:
        if not nbytes <= self._buffers.get(key, (-1,))[0] <= max(4 * nbytes, HOST.pool_bytes):
            if self._buffers.pop(key, None):
                self.bound.clear()
            self._buffers[key] = nbytes, make(max(nbytes, 1))
        return self._buffers[key][1]


class _Bound:
    """A module's steps for one set of sizes, on one workspace."""

    def __init__(
        self, execution: ExecutionPlan, devices: Devices, workspace: Workspace, state: RuntimeState
    ) -> None:
        self._execution, self._devices, self._workspace, self._state = execution, devices, workspace, state
        self._bases: dict[object, View] = {
            region: workspace.buffer(
                (region, device := devices[region.home]), nbytes, functools.partial(_bytes_on, device)
            )
            for region, nbytes in execution.regions.items()
        }
        self._waits: dict[Step, Callable[[], object]] = {}
        self._checked: dict[Device, tuple[View, list[Compute]]] = {}
        """For each device, a status for each step that checks indices."""
        steps = execution.program.steps
        for step in (step for step in steps if isinstance(step, Compute) and step.executable.program.faults):
            device = devices[step.home]
            if device not in self._checked:
                zeros = transfers.host_view(np.zeros(len(steps), _STATUS))
                self._checked[device] = transfers.moved(zeros, device), []
            self._checked[device][1].append(step)
        self._actions = [(step, self._action(step)) for step in steps]
        self.own: dict[Device, list[View]] = {}
        """The scratch memory and the constants on each device but the host."""
        for view in (*self._bases.values(), *(statuses for statuses, _ in self._checked.values())):
            if not view.device.is_host:
                self.own.setdefault(view.device, []).append(view)
        self._merged: list[Action] = []
        for recorder, group in itertools.groupby(self._actions, lambda pair: self._recorder(pair[0])):
            actions = [action for _, action in group]
            self._merged += (
                actions if recorder is None or len(actions) < 2 else [self._replayed(recorder, actions)]
            )

    def run(self, arrays: Sequence[View], watch: Watch | None) -> None:
        if watch is None:
            for action in self._merged:
                action(arrays)
        for step, action in self._actions if watch else ():
            start = time.perf_counter()
            action(arrays)
            for device in self._devices.values():
                device.synchronize()
            watch(step, start, time.perf_counter())  # type: ignore[misc]
        while self._waits:  # The next call will write to the same staging memory.
            self._waits.popitem()[1]()
        for statuses, steps in self._checked.values():
            for step, status in zip(steps, transfers.to_numpy(statuses).tolist(), strict=False):
                if status:
                    raise self._execution.fault(step, status)

    def _finder(self, places: Sequence[Place]) -> Callable[[Sequence[View]], list[View]]:
        """Only the views of the caller's arrays are made in each call."""
        for base in (place.base for place in places if isinstance(place.base, Storage)):
            self._bases[base] = self._state.constant(base, self._devices[base.home])
        fixed = [
            None if isinstance(place.base, int) else _at(self._bases[place.base], place) for place in places
        ]
        pairs: list[tuple[Any, Any]] = list(zip(fixed, places, strict=True))
        return lambda arrays: [view or _at(arrays[place.base], place) for view, place in pairs]

    def _action(self, step: Step) -> Action:
        execution = self._execution
        if isinstance(step, Compute):
            device, plan, find = (
                self._devices[step.home],
                execution.plans[step],
                self._finder(execution.places(step)),
            )
            status = []
            if step.executable.program.faults:
                statuses, steps = self._checked[device]
                status = [_at(statuses, Place(0, steps.index(step) * _STATUS.itemsize, _ONE_STATUS))]
            plan.executable.kernels_on(device)
            return lambda arrays: plan.queue(device, [*find(arrays), *status])
        if isinstance(step, Delegated):
            pairs = zip((*step.inputs, *step.outputs), step.shapes, strict=True)
            find = self._finder([execution.whole(operand.storage, shape) for operand, shape in pairs])
            run, label = self._state.runner(step), f"The delegate '{step.target}', for {step.name!r},"

            def delegated(arrays: Sequence[View]) -> None:
                wrapped = [HOST.wrap(view).view() for view in find(arrays)]
                for array in wrapped[: len(step.inputs)]:
                    array.flags.writeable = False
                outputs = wrapped[len(step.inputs) :]
                check_filled(label, run(wrapped[: len(step.inputs)], outputs), outputs)

            return delegated
        return self._copying(step)

    def _copying(self, step: Step) -> Action:
        first = step.fetch if isinstance(step, Arrive) else step
        far = (first.outputs or first.inputs)[0].storage
        device, nbytes, waits = self._devices[far.home], self._execution.nbytes(far), self._waits
        if not nbytes:
            return lambda arrays: None
        staging = self._workspace.buffer((first, device), nbytes, device.staging)[:nbytes]
        find = self._finder(
            [self._execution.whole(operand.storage) for operand in (*step.inputs, *step.outputs)]
        )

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

        return {Send: send, Fetch: fetch, Arrive: arrive}[type(step)]

    def _recorder(self, step: Step) -> Device | None:
        if not isinstance(step, Compute) or self._execution.has_externs(step):
            return None
        device = self._devices[step.home]
        return device if device.can_record else None

    def _replayed(self, device: Device, actions: Sequence[Action]) -> Action:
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


def _at(base: View, place: Place) -> View:
    _, offset, spec = place
    start = (_first_byte(base) + offset) // spec.dtype.itemsize
    return View(base.device, base.buffer, spec.shape, spec.dtype, spec.steps, start, base.owner)
