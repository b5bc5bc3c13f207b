"""Runs a program on a call's arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from genericfunc import Target, UnavailableError
from schedules.ir.expr import Var
from targets.runtime import memory, transfers
from targets.runtime.arrays import common_device, device_for, like
from targets.runtime.device import Device, View
from targets.runtime.host import HOST, first_element
from topi.dispatch.kinds import is_on_host
from topi.dispatch.variants import keep
from topi.graph.ir.interpreter import checked_view
from topi.graph.ir.signature import InputSignature
from topi.graph.runtime.delegates import Delegate, Runner, SubgraphDelegate, as_delegate
from topi.graph.runtime.executor import Devices, RuntimeState, Watch
from topi.graph.runtime.native import launch_of
from topi.graph.runtime.plan import ExecutionPlan
from topi.graph.runtime.program import Compute, Delegated, ExecutionProgram
from topi.graph.runtime.transfers import for_host_arrays

_MOST_SIGNATURES = 128


class Engine:
    """Runs a blueprint. Each set of sizes is planned once."""

    def __init__(self, blueprint: ExecutionProgram, delegates: Sequence[Delegate] = ()) -> None:
        self.blueprint, self.delegates = blueprint, delegates
        self.ports = InputSignature(blueprint.name, blueprint.inputs, blueprint.requirements)
        self._holdings = RuntimeState(functools.partial(_loaded, {each.target: each for each in delegates}))
        self._arenas: list[Any] = []
        self._ready: dict[Hashable, tuple[ExecutionPlan, Devices, Callable[..., None] | None]] = {}

    def views(self, arrays: Sequence[Any]) -> list[View]:
        return [checked_view(name, each) for name, each in zip(self.blueprint.inputs, arrays, strict=True)]

    def run(
        self, arrays: Sequence[Any], values: Mapping[Var, Any] | None = None, watch: Watch | None = None
    ) -> list[Any]:
        """`values` are for a blueprint with scalars, which the arrays' shapes cannot give."""
        views = self.views(arrays)
        home = views[0].device if views else HOST
        sized, devices, launch = self._prepared(views, values)
        with home.ordered(views):
            for place, spec in enumerate(sized.specs[: len(views)]):
                if not transfers.has_strides(views[place], spec.strides):
                    views[place] = transfers.moved(views[place], home, spec.strides)
            outputs = [memory.empty(home, *each) for each in sized.specs[len(views) :]]
            if launch is None or watch is not None:
                self._holdings.run(sized, devices, [*views, *outputs], watch)
            else:
                launch(*map(first_element, (*views, *outputs)))
            return [like(arrays[0], each) if arrays else HOST.wrap(each) for each in outputs]

    def launch(
        self, arrays: Sequence[Any], order: Sequence[int], values: Mapping[Var, Any] | None = None
    ) -> Any:
        """What C is to run for calls like this one, on NumPy's arrays; None if they need Python."""
        views = self.views(arrays)
        sized, _, launch = self._prepared(views, values)
        if launch is None or not all(
            map(transfers.has_strides, views, (each.strides for each in sized.specs))
        ):
            return None
        if list(order) == sorted(order):
            return launch
        return launch_of(sized, self._arenas, order, is_tuple=not self.blueprint.is_single)

    def _prepared(
        self, views: Sequence[View], values: Mapping[Var, Any] | None
    ) -> tuple[ExecutionPlan, Devices, Callable[..., None] | None]:
        key = (
            *[(each.shape, each.dtype, each.device) for each in views],
            repr(values and list(values.values())),
        )
        if (found := self._ready.get(key)) is not None:
            return found
        if values is None:
            values = self.ports.sizes(views)
        else:
            self.ports.check_arrays(views, values)
        blueprint, named = self.blueprint, list(zip(self.blueprint.inputs, views, strict=True))
        devices: dict[Target | None, Device] = {None: HOST}
        if views and not common_device(named).is_host:
            devices[blueprint.target] = device_for(blueprint.target, named)
        elif not is_on_host(blueprint.target):
            blueprint = self._for_host_arrays
        for target, requires in self._needs.items():
            device = devices.get(target) or device_for(target, [])
            if lacking := device.lacks(sorted(requires)):
                raise UnavailableError(
                    f"{blueprint.name} was compiled for {', '.join(lacking)}, which {device.name} lacks."
                )
            devices.setdefault(None if is_on_host(target) else target, device)
        sized = ExecutionPlan(blueprint, values)
        launch = launch_of(sized, self._arenas, range(len(views)), is_tuple=not blueprint.is_single)
        return keep(self._ready, key, (sized, devices, launch), _MOST_SIGNATURES)  # type: ignore[no-any-return]

    @functools.cached_property
    def _for_host_arrays(self) -> ExecutionProgram:
        return for_host_arrays(self.blueprint)

    @functools.cached_property
    def _needs(self) -> dict[Target, set[str]]:
        needs: dict[Target, set[str]] = {each.home: set() for each in self.blueprint.storages if each.home}
        for step in (each for each in self.blueprint.steps if isinstance(each, Compute)):
            needs.setdefault(step.executable.target, set()).update(step.executable.requires)
        return needs


def _loaded(delegates: Mapping[Target, Delegate], step: Delegated) -> Runner:
    delegate = delegates.get(step.target) or as_delegate(step.target)
    if not isinstance(delegate, SubgraphDelegate):
        raise UnavailableError(
            f"A delegate for '{step.target}' compiled {step.name!r}, and there is none to load it. Install its "
            "plugin, or pass it to topi.load in delegates=."
        )
    return delegate.load(step.compiled)
