"""Runs a program on a call's arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from genericfunc import Target, UnavailableError
from schedules.ir.expr import Var
from targets.cache import keep
from targets.runtime import native
from targets.runtime.arrays import common_device, device_for, like
from targets.runtime.device import Device, View, has_strides
from targets.runtime.host import HOST, address_of, first_element
from targets.runtime.staging import run_staged
from topi.dispatch.kinds import is_on_host
from topi.graph.ir.interpreter import checked_view
from topi.graph.ir.signature import InputSignature
from topi.graph.runtime.delegates import Delegate, Runner, SubgraphDelegate, as_delegate
from topi.graph.runtime.executor import Devices, RuntimeState, Watch, Workspace
from topi.graph.runtime.plan import ExecutionPlan, Place, Region
from topi.graph.runtime.program import Compute, Delegated, ExecutionProgram, Storage
from topi.graph.runtime.transfers import for_host_arrays

_MOST_SIGNATURES = 128


class Engine:
    """Runs a program. Each set of sizes is planned once."""

    def __init__(
        self,
        program: ExecutionProgram,
        delegates: Sequence[Delegate] = (),
        spares: list[Workspace] | None = None,
    ) -> None:
        """The variants of one function share their `spares`, and so their scratch memory."""
        self.program, self.delegates = program, delegates
        self.ports = InputSignature(program.name, program.inputs, program.requirements)
        self._state = RuntimeState(
            functools.partial(_loaded, {delegate.target: delegate for delegate in delegates}),
            [] if spares is None else spares,
        )
        self._ready: dict[Hashable, tuple[ExecutionPlan, Devices, Callable[..., None] | None]] = {}

    def views(self, arrays: Sequence[Any]) -> list[View]:
        return [checked_view(name, array) for name, array in zip(self.program.inputs, arrays, strict=True)]

    def run(
        self, arrays: Sequence[Any], values: Mapping[Var, Any] | None = None, watch: Watch | None = None
    ) -> list[Any]:
        """`values` are for a program with scalars, which the arrays' shapes cannot give."""
        views = self.views(arrays)
        home = views[0].device if views else HOST
        execution, devices, launch = self._prepared(views, values)

        def run(device: Device, staged: Sequence[View]) -> None:
            if launch is None or watch is not None:
                self._state.run(execution, devices, staged, watch)
            else:
                launch(*map(first_element, staged))

        layouts = execution.specs[: len(views)]
        with home.ordered(views):
            outputs = run_staged(run, home, views, layouts, execution.specs[len(views) :])
            return [like(arrays[0], output) if arrays else HOST.wrap(output) for output in outputs]

    def launch(
        self, arrays: Sequence[Any], order: Sequence[int], values: Mapping[Var, Any] | None = None
    ) -> Any:
        """What C is to run for calls like this one; None if they need Python. `order` is as for `_native_launch`."""
        views = self.views(arrays)
        if not all(view.device.is_host for view in views):
            return None
        execution, _, launch = self._prepared(views, values)
        if launch is None or not all(map(has_strides, views, (spec.strides for spec in execution.specs))):
            return None
        if list(order) == sorted(order):
            return launch
        if type(arrays[0]) is not type(
            arrays[order.index(0)]
        ):  # C makes the outputs like the first that it is given.
            return None
        return _native_launch(execution, order)

    def _prepared(
        self, views: Sequence[View], values: Mapping[Var, Any] | None
    ) -> tuple[ExecutionPlan, Devices, Callable[..., None] | None]:
        key = (
            *[(view.shape, view.dtype, view.device) for view in views],
            repr(values and list(values.values())),
        )
        if (found := self._ready.get(key)) is not None:
            return found
        if values is None:
            values = self.ports.sizes(views)
        else:
            self.ports.check_arrays(views, values)
        program, named = self.program, list(zip(self.program.inputs, views, strict=True))
        devices: dict[Target | None, Device] = {None: HOST}
        if views and not common_device(named).is_host:
            devices[program.target] = device_for(program.target, named)
        elif not is_on_host(program.target):
            program = self._for_host_arrays
        for target, requires in self._needs.items():
            device = devices.get(target) or device_for(target, [])
            if lacking := device.lacks(sorted(requires)):
                raise UnavailableError(
                    f"{program.name} was compiled for {', '.join(lacking)}, which {device.name} lacks."
                )
            devices.setdefault(None if is_on_host(target) else target, device)
        execution = ExecutionPlan(program, values)
        launch = _native_launch(execution, range(len(views)))
        return keep(self._ready, key, (execution, devices, launch), _MOST_SIGNATURES)

    @functools.cached_property
    def _for_host_arrays(self) -> ExecutionProgram:
        return for_host_arrays(self.program)

    @functools.cached_property
    def _needs(self) -> dict[Target, set[str]]:
        needs: dict[Target, set[str]] = {
            storage.home: set() for storage in self.program.storages if storage.home
        }
        for step in (step for step in self.program.steps if isinstance(step, Compute)):
            needs.setdefault(step.executable.target, set()).update(step.executable.requires)
        return needs


def _native_launch(execution: ExecutionPlan, order: Sequence[int]) -> native.NativeLaunch | None:
    """`order` has the place of each input among a call's arrays. None unless all steps are kernels on the host."""
    count, steps = len(execution.program.inputs), list(execution.plans)
    if len(steps) < len(execution.program.steps) or any(
        step.home or execution.has_externs(step) for step in steps
    ):
        return None

    def address(place: Place) -> native.Address:
        base, offset, _ = place
        if isinstance(base, Region):
            return native.SCRATCH, offset
        if isinstance(base, Storage):
            return native.ABSOLUTE, address_of(base.data) + offset  # type: ignore[arg-type]
        return native.FIRST_ARRAY + (order[base] if base < count else base), offset

    return native.launch_of_plans(
        [(execution.plans[step], list(map(address, execution.places(step)))) for step in steps],
        execution.specs[count:],
        is_tuple=not execution.program.is_single,
        scratch_bytes=execution.regions.get(Region(None), 0),
        fault=lambda place, status: execution.fault(steps[place], status),
    )


def _loaded(delegates: Mapping[Target, Delegate], step: Delegated) -> Runner:
    delegate = delegates.get(step.target) or as_delegate(step.target)
    if not isinstance(delegate, SubgraphDelegate):
        raise UnavailableError(
            f"A delegate for '{step.target}' compiled {step.name!r}, and there is none to load it. Install its "
            "plugin, or pass it to topi.load in delegates=."
        )
    return delegate.load(step.compiled)
