"""Decides where a call runs and with which implementation, falling back where its target cannot."""

import functools
from collections.abc import Sequence
from typing import Any

from genericfunc import ArgumentError, Target, UnavailableError, scope
from schedules.ir.program import Extern
from targets.errors import NoCompilerError, UnsupportedError
from targets.runtime import native
from targets.runtime.arrays import common_device, device_for
from targets.runtime.device import Device, Spec
from targets.runtime.host import HOST
from topi.core.arguments import Arguments
from topi.core.keys import deciders_of
from topi.core.operator import Operator, in_progress
from topi.core.shapes import same_shape
from topi.dispatch import hooks
from topi.dispatch.autotune import seconds_to_tune
from topi.dispatch.kinds import is_interpreted
from topi.dispatch.prepared import EagerCall, PreparedCall
from topi.dispatch.select import Candidates, Selection, uncontested
from topi.dispatch.specialize import Request, request_for
from topi.errors import ShapeError
from topi.state.tracking import GuardCheck, check_for


class Router:
    """Serves the choices that held when it was made. Without `must_start`, a target need not have a device."""

    def __init__(self, operator: Operator, *, must_start: bool = True) -> None:
        self._operator, self._must_start = operator, must_start
        self._entered, self._default = scope.entered_target(), scope.current_target()
        self._tuning_seconds = seconds_to_tune() if must_start else 0
        self._device = functools.cache(lambda target: device_for(target, []))
        self._uncontested = functools.cache(lambda target: uncontested(operator, target))

    def prepare(self, call: EagerCall) -> PreparedCall:
        try:
            return self._on(call)
        except (NoCompilerError, UnsupportedError) as error:
            return self.instead(call, error)

    def instead(self, call: EagerCall, error: Exception) -> PreparedCall:
        """The fallback for a call that its target, its compiler or a hand-written kernel has refused."""
        _, asked = self._place(call)
        if asked.kind.name == "reference":  # The last resort. A child of it falls back like any target.
            raise error
        try:
            prepared = self._on(call, Target("reference" if isinstance(error, NoCompilerError) else "cpu"))
        except NoCompilerError:
            prepared = self._on(call, Target("reference"))
        # What refused may not do so once what it read has changed.
        refusing = [registration for chain in self._operator.candidates(asked) for registration in chain]
        functions = [*(registration.function for registration in refusing), *deciders_of(*refusing)]
        check = check_for(functions, call.arguments.objects)
        return prepared._replace(fallback=str(error), checks=(*prepared.checks, *filter(None, [check])))

    def candidates(self, arguments: Arguments) -> tuple[Candidates, Device]:
        """What could run a call, and where."""
        home, target = self._place(EagerCall(arguments))
        request = request_for(self._operator, arguments, target)
        return self._candidates(request), self._device(target) if home.is_host else home

    def _place(self, call: EagerCall) -> tuple[Device, Target]:
        """Where the call's arrays are, and its target."""
        entered, device, views = self._entered, call.device, [*call.arguments.views, *call.outs]
        home = views[0].device if views else HOST
        if device is not None:
            entered = device.target if isinstance(device, Device) else Target(device)
            named = device if isinstance(device, Device) else self._device(entered)
            if views and named is not home:
                raise ArgumentError(
                    f"{self._operator.name} runs where its arrays are, on {home.name}, so it takes no "
                    f"device={named.name!r}. Move them with topi.asarray."
                )
            home = named
        if views and {view.device for view in views} != {HOST}:
            names = [*call.arguments.array_names(self._operator.signature), *["out"] * len(call.outs)]
            arrays = list(zip(names, views, strict=True))
            device_for(entered or common_device(arrays).target, arrays)
            if (shortcut := home.shortcut) is not None:
                native.adapters[shortcut.array_type] = native.Adapter(shortcut.signature, is_on_device=True)
        return home, entered or (self._default if home.is_host else None) or home.target

    def _on(self, call: EagerCall, fallback: Target | None = None) -> PreparedCall:
        operator, arguments, outs = self._operator, call.arguments, call.outs
        home, asked = self._place(call)
        target = fallback or asked
        warnings: tuple[str, ...] = ()
        try:
            device: Device | None = self._device(target) if fallback or home.is_host else home
        except UnavailableError as error:
            if self._must_start:
                raise
            device, warnings = None, (f"it cannot run here. {error}",)
        request = request_for(operator, arguments, target)
        selection, choice = self._select(request, device)
        chosen = selection.implementation, selection.scheduler, selection.knobs
        may_view = operator.gives_views and not outs
        any_order = not outs or not any(out.is_contiguous for out in outs)
        work = check = None
        if device is home or may_view:
            work, check = request.specialize(*chosen, may_view=may_view, any_order=any_order)
        if work is None or (work.plan is not None and device is not home):
            # Only the elements travel, not the gaps between them.
            pairs = zip(request.inputs, arguments.views, strict=True)
            inputs = [spec if view.is_dense else Spec(spec.shape, spec.dtype) for spec, view in pairs]
            request = Request(operator, arguments, inputs, target)
            work, check = request.specialize(*chosen, any_order=any_order)
        for step in work.plan.steps if work.plan and not (device and device.is_host) else ():
            if isinstance(step, Extern) and step.needs_host:
                raise UnsupportedError(f"Its step {step.label!r} is a call of NumPy.")
        if outs:
            check_outs(operator.name, work.outputs, outs)
        checks = tuple(filter(None, (choice, check)))
        return PreparedCall(asked, target, home, device, request.inputs, work, selection, checks, warnings)

    def _select(self, request: Request, device: Device | None) -> tuple[Selection, GuardCheck | None]:
        """With a check of what the conditions and the costs read from outside."""
        operator, target = self._operator, request.target
        seconds = self._tuning_seconds and seconds_to_tune()  # A search turns it off while it lasts.
        is_outermost = not in_progress.get()
        is_plain = is_outermost and not (seconds or request.arguments.sparse)
        if is_plain and (selection := self._uncontested(target)) is not None:
            return selection, None
        deciders = [function for chain in operator.candidates(target) for function in deciders_of(*chain)]
        check = check_for(deciders, request.arguments.objects) if deciders else None
        candidates = self._candidates(request)
        if seconds and device and is_outermost and not is_interpreted(target) and candidates.record() is None:
            hooks.tune(candidates, device, request.arguments.views, seconds)
        with target:
            return candidates.decide(), check

    def _candidates(self, request: Request) -> Candidates:
        _, args, kwargs = request.stand_ins()
        self._operator.bound(args, kwargs)
        with request.target:
            return Candidates(self._operator, request.target, args, kwargs)


def check_outs(name: str, outputs: Sequence[Any], outs: Sequence[Any]) -> None:
    if len(outs) != len(outputs):
        raise ArgumentError(f"{name} has {len(outputs)} outputs, and out= has {len(outs)} arrays.")
    for output, out in zip(outputs, outs, strict=True):
        if not same_shape(out.shape, output.shape):
            raise ShapeError(f"{name} gives the shape {output.shape}, and out= has {out.shape}.")
        if out.dtype != output.dtype:
            raise ArgumentError(f"{name} gives {output.dtype}, and out= is {out.dtype}.")
