"""A call that is ready to run: where, on which copies, and into what."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from genericfunc import InvalidValueError, Target
from targets.errors import UnsupportedError
from targets.runtime import memory, native, transfers
from targets.runtime.device import Device, Spec, View, is_broadcast
from targets.runtime.executable import Launch, Plan
from targets.runtime.host import HOST
from targets.runtime.pytorch import is_tensor_type
from targets.runtime.staging import run_staged
from topi.core.arguments import Arguments
from topi.dispatch.implementations import pack
from topi.dispatch.select import Selection
from topi.dispatch.specialize import Specialized
from topi.state.tracking import GuardCheck


class PreparedCall(NamedTuple):
    asked: Target
    """The target of the call."""
    target: Target
    """The one that runs it, which is another after a fallback."""
    home: Device
    """Where the arrays are, and the results go."""
    device: Device | None
    """Where it runs; None, in an explanation alone, if that does not start."""
    given: tuple[Spec, ...]
    """The inputs as they lie at `home`, which is what the call is dispatched on."""
    inputs: tuple[Spec, ...]
    """As they lie on `device`."""
    work: Specialized
    selection: Selection
    fallback: str | None = None
    warnings: tuple[str, ...] = ()
    checks: tuple[GuardCheck, ...] = ()
    """Of what its functions read from outside."""

    def holds(self, objects: Sequence[Any] = ()) -> bool:
        return all(check(objects) is not None for check in self.checks)

    def run(self, views: Sequence[View], outs: Sequence[View]) -> Sequence[View]:
        """Call it inside ``home.ordered``."""
        device, work = self.device, self.work
        if work.plan is None:
            if work.compiled.refuses_copies and any(map(transfers.is_copy, views)):
                raise InvalidValueError(
                    "This array can be read only through a copy, as a byte-swapped or unaligned one is, and "
                    "copy=False forbids that."
                )
            windows = zip(work.compiled.sources, work.outputs, work.offsets, strict=True)
            return [_window(views[source], spec, offset) for source, spec, offset in windows]
        assert device is not None
        if device is self.home:
            return run_staged(work.plan.run, device, views, None, work.outputs, outs, work.compiled.in_place)
        outs = outs or [memory.empty(self.home, *spec) for spec in work.outputs]
        with device.ordered([]):
            return run_staged(
                work.plan.run, device, views, [spec.strides for spec in self.inputs], work.outputs, outs
            )

    def table_entry(self, arguments: Arguments, outs: Sequence[View]) -> object:
        """What a table in C is to run for calls like this one; None if they need Python."""
        compiled, outputs, plan = self.work.compiled, self.work.outputs, self.work.plan
        container = compiled.results.container
        if self.fallback is not None:
            return None
        if self.home is not HOST:
            return (
                self._shortcut(plan) if plan is not None and self.device is self.home and not outs else None
            )
        if container not in (None, tuple):
            return None
        if plan is None:
            # A view of a PyTorch tensor has to follow its storage, and one without elements has no first.
            if any(map(is_tensor_type, map(type, arguments.arrays))) or any(
                0 in spec.shape for spec in outputs
            ):
                return None
            views = zip(compiled.sources, outputs, self.work.offsets, strict=True)
            return native.launch_of_views(views, is_tuple=container is tuple)
        if self.device is not HOST or not all(
            map(transfers.has_strides, outs, (spec.strides for spec in outputs))
        ):
            return None
        order = range(len(plan.executable.arrays))
        return native.launch_of_plan(
            plan, order, outputs, is_tuple=container is tuple, in_place=compiled.in_place
        )

    def _shortcut(self, plan: Plan) -> Callable[[list[Any]], object] | None:
        device, count, container = self.home, len(self.work.outputs), self.work.compiled.results.container
        launches = [step for step in plan.steps if isinstance(step, Launch) and not step.may_fault]
        made = [*self.work.outputs, *(Spec(*temporary) for temporary in plan.temporaries)]
        is_plain = launches and len(launches) == len(plan.steps) and all(0 not in spec.shape for spec in made)
        if device.shortcut is None or not is_plain:
            return None
        try:
            with device.ordered([]):
                shortcut = device.shortcut(device, plan.executable.kernels_on(device), launches, made)
        except UnsupportedError:
            return None

        def run(inputs: list[Any]) -> object:
            first = len(inputs)
            if (arrays := shortcut(inputs)) is None:
                return NotImplemented
            return arrays[first] if container is None else pack(container, arrays[first : first + count])

        return run


def _window(source: View, spec: Spec, offset: int) -> View:
    shape, strides = spec.shape, spec.steps
    offset = source.offset + (0 if 0 in shape else offset)
    readonly = source.readonly or is_broadcast(shape, strides)
    return View(source.device, source.buffer, shape, source.dtype, strides, offset, source.owner, readonly)
