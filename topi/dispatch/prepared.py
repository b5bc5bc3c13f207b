"""A call that is ready to run: where, on which copies, and into what."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from genericfunc import InvalidValueError, Target
from targets.runtime import memory, transfers
from targets.runtime.device import Device, View, is_broadcast
from targets.runtime.executable import Plan
from topi.dispatch.select import Selection
from topi.dispatch.specialize import Spec, Specialized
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
        if device is not self.home:
            return self._run_abroad(device, work.plan, views, outs)
        results = [
            outs[place] if outs and self._is_direct(place, views, outs) else memory.empty(device, *each)
            for place, each in enumerate(work.outputs)
        ]
        work.plan.run(device, [*views, *results])
        return _delivered(results, outs) if outs else results

    def _run_abroad(
        self, device: Device, plan: Plan, views: Sequence[View], outs: Sequence[View]
    ) -> Sequence[View]:
        outputs = self.work.outputs
        with device.ordered([]):
            pairs = zip(views, self.inputs, strict=True)
            inputs = [transfers.moved(view, device, each.strides) for view, each in pairs]
            results = [memory.empty(device, *each) for each in outputs]
            plan.run(device, [*inputs, *results])
            return _delivered(results, outs or [memory.empty(self.home, *each) for each in outputs])

    def _is_direct(self, place: int, views: Sequence[View], outs: Sequence[View]) -> bool:
        out, in_place = outs[place], self.work.compiled.in_place
        return transfers.has_strides(out, self.work.outputs[place].strides) and all(
            not memory.overlap(out, view) or (at in in_place and memory.same_elements(out, view))
            for at, view in enumerate([*views, *outs[:place], *outs[place + 1 :]])
        )


def _delivered(results: Sequence[View], outs: Sequence[View]) -> Sequence[View]:
    for out, result in zip(outs, results, strict=True):
        if result is not out:
            transfers.copy(out, result)
    return outs


def _window(source: View, spec: Spec, offset: int) -> View:
    shape, strides = spec.shape, spec.steps
    offset = source.offset + (0 if 0 in shape else offset)
    readonly = source.readonly or is_broadcast(shape, strides)
    return View(source.device, source.buffer, shape, source.dtype, strides, offset, source.owner, readonly)
