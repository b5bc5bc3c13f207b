"""Runs a program on a call's arrays: in one native launch if it can, and otherwise step by step from Python."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from genericfunc import Target, UnavailableError
from schedules.ir.expr import Var
from targets.cache import keep
from targets.runtime import native, transfers
from targets.runtime.arrays import common_device, device_for, like, view_of
from targets.runtime.device import Device, View, has_strides
from targets.runtime.host import HOST, address_of, first_element
from targets.runtime.transfers import run_staged
from topi.core.arguments import is_chunked
from topi.dispatch import hooks
from topi.graph.ir.signature import InputSignature, checked_view
from topi.graph.runtime.batches import Started, finished
from topi.graph.runtime.delegates import Delegate, Runner, SubgraphDelegate, as_delegate
from topi.graph.runtime.plan import ArrayLocation, ExecutionPlan, ScratchRegion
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
Times = Mapping[ProgramStep, list[float]] | None

_MOST_SIGNATURES, _MOST_BOUND = 128, 32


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
        return self._packed(self.outputs(arrays))

    def outputs(self, arrays: Sequence[object], values: Values = None, times: Times = None) -> list[Any]:
        """With `times`, it waits for each step, and appends the seconds that it took."""
        views = list(map(checked_view, self.program.inputs, arrays))
        home = views[0].device if views else HOST
        plan, devices, launch = self._prepared(views, values)

        def run(device: Device, staged: Sequence[View]) -> None:
            if launch is not None and times is None:
                launch(*map(first_element, staged))
                return
            scratch, bound = self._bound(plan, devices)
            with bound.ordered():
                if times is None:
                    bound.start(staged)
                    bound.finish(staged)
                else:
                    bound.time(staged, times)
            self._give_back(scratch, plan)

        with home.ordered(views):
            outputs = run_staged(run, home, views, plan.specs[: len(views)], plan.specs[len(views) :])
            return _like_the_first(arrays, outputs)

    def start(self, arrays: Sequence[object]) -> Started:
        """`run` for one of a stream of batches, as far as it gets without waiting for a device."""
        if self.is_on_host or any(map(is_chunked, arrays)):
            return finished(self.run(arrays))
        views = list(map(checked_view, self.program.inputs, arrays))
        home, count = views[0].device if views else HOST, len(views)
        plan, devices, _ = self._prepared(views, None)
        staged: list[View] = []
        with home.ordered(views):
            run_staged(
                lambda _, given: staged.extend(given), home, views, plan.specs[:count], plan.specs[count:]
            )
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
                return self._packed(_like_the_first(arrays, staged[count:]))

        return Started(finish, bound.wait if bound.is_waiting else None)

    @functools.cached_property
    def is_on_host(self) -> bool:
        """Whether it uses no other device."""
        return not any(storage.home for storage in self.program.storages)

    def _packed(self, outputs: Sequence[object]) -> object:
        return outputs[0] if self.program.is_single else tuple(outputs)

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

    def _bound(self, plan: ExecutionPlan, devices: Devices) -> tuple[ScratchMemory, BoundPlan]:
        """Scratch memory for one call. Unless that ends in `_give_back`, as after an error, the memory is dropped."""
        try:
            scratch = self._spares.pop()
        except IndexError:
            scratch = ScratchMemory()
        if (bound := scratch.bound.get(plan)) is None:
            bound = BoundPlan(plan, devices, scratch, self.runners, self.constant)
            keep(scratch.bound, plan, bound, _MOST_BOUND)
        return scratch, bound

    def _give_back(self, scratch: ScratchMemory, plan: ExecutionPlan) -> None:
        if plan.regions.get(ScratchRegion(None), 0) <= HOST.pool_bytes:
            self._spares.append(scratch)


def _like_the_first(arrays: Sequence[object], outputs: Sequence[View]) -> list[Any]:
    return [like(arrays[0], output) if arrays else HOST.wrap(output) for output in outputs]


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
