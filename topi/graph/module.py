"""`Module`: a compiled graph."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from genericfunc import InvalidValueError, Target, UnavailableError
from genericfunc.errors import close_names
from schedules.ir.expr import Var
from targets.runtime import memory, transfers
from targets.runtime.arrays import common_device, device_for, like
from targets.runtime.device import Device, View
from targets.runtime.host import HOST, first_element
from topi.core.arguments import is_chunked
from topi.dispatch.kinds import is_on_host
from topi.dispatch.native import in_front_of
from topi.dispatch.variants import keep
from topi.errors import ShapeError
from topi.graph.ir.interpreter import checked_view
from topi.graph.ir.nodes import type_text
from topi.graph.ir.signature import InputSignature
from topi.graph.runtime.delegates import Delegate, Runner, SubgraphDelegate, as_delegate
from topi.graph.runtime.executor import Devices, RuntimeState, Watch
from topi.graph.runtime.native import launch_of
from topi.graph.runtime.plan import ExecutionPlan
from topi.graph.runtime.program import Compute, Delegated, ExecutionProgram
from topi.graph.runtime.transfers import for_host_arrays

if TYPE_CHECKING:
    from topi.graph.runtime.profiling import Profile
    from topi.graph.runtime.report import Report

_POWERS_TRIED = 17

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


class Module:
    """Made by `topi.compile` and `topi.load`. Call it with its inputs, by position or by name."""

    def __init__(self, blueprint: ExecutionProgram, delegates: Sequence[Delegate] = ()) -> None:
        self._engine = engine = Engine(blueprint, delegates)
        self._blueprint, self._ports, self._delegates = blueprint, engine.ports, delegates
        # Not methods, so that the weights go with the last reference, and wait for no collection.
        self._call = in_front_of(functools.partial(_call, engine), functools.partial(_describe, engine))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    @property
    def input_names(self) -> tuple[str, ...]:
        """In the order in which a call takes them."""
        return tuple(self._blueprint.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """In the order in which a call gives them."""
        return tuple(self._blueprint.outputs)

    def report(self, sizes: Mapping[str, int] | None = None) -> Report:
        """What runs where, and why. Bytes are for these symbolic `sizes`, by name.

        Any other counts as 1; or, where that is too small for the graph, as the first power of two that is not.
        """
        from topi.graph.runtime.report import report_of

        for power in range(_POWERS_TRIED):
            with contextlib.suppress(ShapeError):
                return report_of(
                    ExecutionPlan(self._blueprint, self._values(sizes or {}, default=1 << power))
                )
        return report_of(ExecutionPlan(self._blueprint, self._values(sizes or {}, default=1)))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Runs it several times on these inputs, waiting for each step, and gives the time of each."""
        from topi.graph.runtime.profiling import profile

        return profile(self._engine, self._ports.in_order(args, kwargs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces any other only when it is complete."""
        from topi.graph.export.save import save

        save(self._blueprint, path)

    def export_c(
        self,
        folder: str | os.PathLike[str],
        sizes: Mapping[str, int] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        """Writes C, a header, an example and a Makefile. Each symbolic size needs a value in `sizes`.

        The files and the functions bear `name`, by default the module's own. Other modules in `folder` stay.
        """
        from topi.graph.export.c_project import export

        values = self._values(sizes or {}, default=None)
        self._ports.check(values)
        export(ExecutionPlan(self._blueprint, values), folder, name)

    def _values(self, sizes: Mapping[str, int], default: int | None) -> dict[Var, int]:
        names = [each.name for each in self._ports.variables]
        for name, size in sizes.items():
            if name not in names:
                raise InvalidValueError(
                    f"{self._blueprint.name} has no symbolic size {name!r}. {close_names(name, names)}"
                )
            if not hasattr(size, "__index__") or size < 0:
                raise InvalidValueError(
                    f"The size {name!r} is a whole number that is not negative, not {size!r}."
                )
        if default is None and (missing := [name for name in names if name not in sizes]):
            raise InvalidValueError(f"Give a value in sizes= for each of {', '.join(missing)}.")
        return {each: int(sizes.get(each.name, default or 0)) for each in self._ports.variables}

    def __reduce__(self) -> tuple[Any, ...]:
        from topi.graph.export.save import from_bytes, to_bytes

        return from_bytes, (to_bytes(self._blueprint), self._blueprint.name, self._delegates)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {type_text(port.dtype, port.shape)}" for name, port in ports.items())
            for ports in (self._blueprint.inputs, self._blueprint.outputs)
        )
        return f"<module {self._blueprint.name}({inputs}) -> ({outputs}) for '{self._blueprint.target}'>"


def _call(engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    arrays = engine.ports.in_order(args, kwargs)
    if any(map(is_chunked, arrays)):
        from topi.cluster.batching import over_batches  # It imports Dask.

        return over_batches(engine, arrays)
    outputs = engine.run(arrays)
    return outputs[0] if engine.blueprint.is_single else tuple(outputs)


def _describe(engine: Engine, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    arrays = engine.ports.in_order(args, kwargs)
    if "out" in kwargs or not all(type(each) is np.ndarray for each in arrays):  # To C, out= is no input.
        return None
    names = [*list(engine.blueprint.inputs)[: len(args)], *kwargs]
    return engine.launch(arrays, [names.index(name) for name in engine.blueprint.inputs])
