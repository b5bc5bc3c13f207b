"""The scratch memory of a call, and a plan's steps as functions that work on it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import Target
from targets.runtime import memory, transfers
from targets.runtime.device import Device, Spec, View
from targets.runtime.externs import check_filled
from targets.runtime.host import HOST
from targets.runtime.statuses import STATUS
from topi.graph.runtime.delegates import Runner
from topi.graph.runtime.plan import ArrayLocation, ExecutionPlan, ScratchRegion
from topi.graph.runtime.program import ArrayStorage, Arrive, Compute, Delegated, Fetch, ProgramStep, Send
from topi.graph.runtime.replays import Action, Replayed
from topi.graph.runtime.transfers import start_of

Devices = Mapping[Target | None, Device]
Finder = Callable[[Sequence[View]], list[View]]

_BYTE = np.dtype(np.uint8)


@attrs.define
class _Traffic:
    """The copies of the call that has a scratch memory, and what decides whether they may overlap kernels."""

    waits: dict[Hashable, Callable[[], object]] = attrs.Factory(dict)
    """For each copy that has not been waited for, in the order in which they started."""
    idle: set[Hashable] = attrs.Factory(set)
    """The keys of the buffers that no work from before this call can be using."""
    has_neighbours: bool = False
    """Whether this call is one of a stream of batches."""


class ScratchMemory:
    """The scratch memory of one call at a time. It grows on demand, and shrinks if it is large and mostly idle."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, tuple[int, Any]] = {}
        self.bound: dict[ExecutionPlan, BoundPlan] = {}
        self.traffic = _Traffic()

    def buffer(self, key: Hashable, nbytes: int, make: Callable[[int], Any]) -> Any:
        if not nbytes <= self._buffers.get(key, (-1,))[0] <= max(4 * nbytes, HOST.pool_bytes):
            if self._buffers.pop(key, None):
                self.bound.clear()
            self._buffers[key] = nbytes, make(max(nbytes, 1))
            self.traffic.idle.discard(key)  # A pool lends memory that queued kernels may still use.
        return self._buffers[key][1]


@attrs.frozen
class _Checks:
    """A status for each of a device's steps that check indices. They stay 0 for as long as the memory is kept."""

    steps: Sequence[Compute]
    statuses: View
    staging: npt.NDArray[np.uint8]


class BoundPlan:
    """The steps of a plan, as functions that work on one scratch memory."""

    def __init__(
        self,
        plan: ExecutionPlan,
        devices: Devices,
        scratch: ScratchMemory,
        runners: Mapping[ProgramStep, Runner],
        constant: Callable[[ArrayStorage, Device], View],
    ) -> None:
        self._plan, self._devices, self._runners, self._traffic = plan, devices, runners, scratch.traffic
        steps = plan.program.steps
        self._bases: dict[object, View] = {}
        for region, nbytes in plan.regions.items():
            make = functools.partial(_bytes_on, device := devices[region.home])
            self._bases[region] = scratch.buffer((region, device), nbytes, make)
        self._kernels: dict[Device, list[int]] = {}
        """For each device, the places of its kernels among the steps."""
        for at, step in enumerate(steps):
            if isinstance(step, Compute):
                self._kernels.setdefault(devices[step.home], []).append(at)
        self._checks = {
            device: checks for device in self._kernels if (checks := self._checks_on(device, scratch))
        }
        written = [*self._bases.values(), *(checks.statuses for checks in self._checks.values())]
        self._own = {
            device: [view for view in written if view.device is device]
            for device in devices.values()
            if not device.is_host
        }
        for storage in (storage for storage in plan.program.storages if storage.data is not None):
            self._bases[storage] = constant(storage, devices[storage.home])
        self._actions: dict[ProgramStep, Action] = {}
        for step in steps:
            with self._device_of(step).ordered([]):
                self._actions[step] = self._action(step, scratch)

        arrivals = [at for at, step in enumerate(steps) if isinstance(step, Arrive)]
        end = 1 + max((at for at, step in enumerate(steps) if not isinstance(step, Arrive)), default=-1)
        pause = min([*arrivals, end])
        self._early, self._late = self._merged(steps[:pause]), self._merged(steps[pause:end])
        self._last_arrivals = [self._actions[step] for step in steps[end:]]
        read_late = {operand.storage for step in steps[pause:] for operand in step.inputs}
        self.late_inputs = [
            at for at, port in enumerate(plan.program.inputs.values()) if port.storage in read_late
        ]
        """The places of the inputs that `finish` reads."""
        self._keys = {(region, devices[region.home]) for region in plan.regions}
        drained = set(filter(self._is_drained, self._own))
        self._drained = {(region, device) for region, device in self._keys if device in drained}

    def ordered(self) -> contextlib.ExitStack[Any]:
        """The last call to use the memory may still be at work, on another stream."""
        with contextlib.ExitStack() as stack:
            for device, views in self._own.items():
                stack.enter_context(device.ordered(views))
            return stack.pop_all()

    def start(self, arrays: Sequence[View], *, has_neighbours: bool = False) -> None:
        """Runs the steps before the first that waits for a device."""
        self._traffic.has_neighbours = has_neighbours
        for action in self._early:
            action(arrays)

    @property
    def is_waiting(self) -> bool:
        """Whether `finish` would now wait for a device."""
        return bool(self._traffic.waits)

    def finish(self, arrays: Sequence[View]) -> None:
        for action in self._late:
            action(arrays)
        self._check()
        for action in self._last_arrivals:
            action(arrays)

    def time(self, arrays: Sequence[View], times: Mapping[ProgramStep, list[float]]) -> None:
        """In place of `start` and `finish`: waits for each step, and appends the seconds that it took."""
        self._traffic.has_neighbours = False
        for step, action in self._actions.items():
            with (device := self._device_of(step)).ordered([]):
                start = time.perf_counter()
                action(arrays)
                device.synchronize()
                times[step].append(time.perf_counter() - start)
        for device in self._checks:
            _entering(device, self._fetching_statuses(device))(arrays)
        self._check()

    def wait(self) -> None:
        """For all copies. The latest goes first, since the others are over by then."""
        while self._traffic.waits:
            self._traffic.waits.popitem()[1]()

    def _check(self) -> None:
        self.wait()
        self._traffic.idle -= self._keys
        self._traffic.idle |= self._drained
        for checks in self._checks.values():
            for step, status in zip(checks.steps, checks.staging.view(STATUS).tolist(), strict=True):
                if status:
                    raise self._plan.fault(step, status)

    def _is_drained(self, device: Device) -> bool:
        """Whether a call ends only after its kernels on this device do."""
        later = self._plan.program.steps[self._kernels.get(device, [0])[-1] :]
        fetched = (step.inputs[0].storage for step in later if isinstance(step, Fetch))
        return device in self._checks or any(
            self._devices[storage.home] is device and self._plan.nbytes(storage) for storage in fetched
        )

    def _checks_on(self, device: Device, scratch: ScratchMemory) -> _Checks | None:
        steps = [
            step
            for step in self._plan.plans
            if step.executable.program.faults and self._devices[step.home] is device
        ]
        if not (nbytes := len(steps) * STATUS.itemsize):
            return None
        statuses = scratch.buffer(("statuses", device), nbytes, functools.partial(_zeros_on, device))
        with device.ordered([]):
            return _Checks(steps, statuses, scratch.buffer(("read", device), nbytes, device.staging)[:nbytes])

    def _merged(self, steps: Sequence[ProgramStep]) -> list[Action]:
        """Each run of kernels becomes one replay, and a device's statuses are fetched after its last kernel."""
        merged: list[Action] = []
        lasts = {self._plan.program.steps[self._kernels[device][-1]] for device in self._checks}
        for (device, can_record), group in itertools.groupby(steps, self._recordable):
            actions = {step: self._actions[step] for step in group}
            launches = sum(len(self._plan.plans[step].steps) for step in actions if isinstance(step, Compute))
            parts = list(actions.values())
            if can_record and launches > 1:
                parts = [Replayed(device, self._plan, actions)]
            if not lasts.isdisjoint(actions):
                parts.append(self._fetching_statuses(device))
            # Of two cards, only the one that was entered last is current.
            merged += [_entering(device, part) for part in parts] if len(self._own) > 1 else parts
        return merged

    def _device_of(self, step: ProgramStep) -> Device:
        home = step.home if isinstance(step, Compute) else start_of(step).operands[-1].storage.home
        return self._devices[home]

    def _recordable(self, step: ProgramStep) -> tuple[Device, bool]:
        device = self._device_of(step)
        return device, device.can_record and isinstance(step, Compute) and not self._plan.has_externs(step)

    def _finder(self, places: Iterable[ArrayLocation]) -> Finder:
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
                checks = self._checks[device]
                offset = checks.steps.index(step) * STATUS.itemsize
                status = [_at(checks.statuses, ArrayLocation(0, offset, Spec((1,), STATUS)))]
            plan.executable.kernels_on(device)
            return lambda arrays: plan.queue(device, [*find(arrays), *status])
        storages = [operand.storage for operand in step.operands]
        if not isinstance(step, Delegated):
            return self._copying(step, self._finder(map(self._plan.whole, storages)), scratch)
        find = self._finder(map(self._plan.whole, storages, step.shapes))
        run = self._runners[step]
        return lambda arrays: run_delegated(step, run, find(arrays))

    def _copying(self, step: ProgramStep, find: Finder, scratch: ScratchMemory) -> Action:
        first, traffic = start_of(step), self._traffic
        far = first.operands[-1].storage
        device, nbytes = self._devices[far.home], self._plan.nbytes(far)
        if not nbytes:
            return lambda arrays: None
        staging = scratch.buffer((first, device), nbytes, device.staging)[:nbytes]
        # The plan gives it a buffer to itself, unless it is one of the caller's arrays.
        is_apart = isinstance(region := self._plan.whole(far).base, ScratchRegion)
        # Going through another queue costs a little, so a copy does that only if there are kernels to overlap.
        at, kernels = self._plan.program.steps.index(first), self._kernels.get(device, [])
        meets_kernels = any(other < at if isinstance(first, Send) else other > at for other in kernels)

        def overlaps() -> bool:
            return is_apart and (meets_kernels or traffic.has_neighbours)

        def send(arrays: Sequence[View]) -> None:
            near, far = find(arrays)
            HOST.copy_out(staging, near.buffer, offset=_first_byte(near))
            is_free = overlaps() and (region, device) in traffic.idle
            start = device.overlap_copy_in if is_free else device.start_copy_in
            traffic.waits[step] = start(far.buffer, staging, offset=_first_byte(far))

        def fetch(arrays: Sequence[View]) -> None:
            (far,) = find(arrays)
            start = device.overlap_copy_out if overlaps() else device.start_copy_out
            traffic.waits[step] = start(staging, far.buffer, offset=_first_byte(far))

        def arrive(arrays: Sequence[View]) -> None:
            (near,) = find(arrays)
            if wait := traffic.waits.pop(first, None):
                wait()
            HOST.copy_in(near.buffer, staging, offset=_first_byte(near))

        return {Send: send, Fetch: fetch}.get(type(step), arrive)

    def _fetching_statuses(self, device: Device) -> Action:
        checks, traffic = self._checks[device], self._traffic

        def fetch(arrays: Sequence[View]) -> None:
            start = device.overlap_copy_out if traffic.has_neighbours else device.start_copy_out
            wait = start(checks.staging, checks.statuses.buffer)
            if not device.is_host:
                traffic.waits[device] = wait

        return fetch


def run_delegated(step: Delegated, run: Runner, views: Sequence[View]) -> None:
    wrapped = [HOST.wrap(view).view() for view in views]
    inputs, outputs = wrapped[: len(step.inputs)], wrapped[len(step.inputs) :]
    for array in inputs:
        array.flags.writeable = False
    check_filled(f"The delegate '{step.target}', for {step.name!r},", run(inputs, outputs), outputs)


def _entering(device: Device, action: Action) -> Action:
    def entered(arrays: Sequence[View]) -> None:
        with device.ordered([]):
            action(arrays)

    return entered


def _bytes_on(device: Device, nbytes: int) -> View:
    with device.ordered([]):
        return memory.empty(device, (nbytes,), _BYTE)


def _zeros_on(device: Device, nbytes: int) -> View:
    return transfers.moved(transfers.host_view(np.zeros(nbytes, _BYTE)), device)


def _first_byte(view: View) -> int:
    return view.offset * view.dtype.itemsize


def _at(base: View, place: ArrayLocation) -> View:
    _, offset, spec = place
    start = (_first_byte(base) + offset) // spec.dtype.itemsize
    return View(base.device, base.buffer, spec.shape, spec.dtype, spec.steps, start, base.owner)
