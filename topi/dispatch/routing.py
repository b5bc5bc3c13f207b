"""Decides where a call runs and with which implementation, falling back where its target cannot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from genericfunc import ArgumentError, Target, UnavailableError, scope
from schedules.ir.program import Extern
from targets.errors import NoCompilerError, UnsupportedError
from targets.runtime.arrays import common_device, device_for
from targets.runtime.device import Device, Spec, View
from targets.runtime.host import HOST
from targets.runtime.memory import row_major
from topi.core.arguments import Arguments
from topi.core.keys import deciders_of
from topi.core.operator import Operator, in_progress
from topi.dispatch import hooks
from topi.dispatch.autotune import seconds_to_tune
from topi.dispatch.kinds import is_interpreted
from topi.dispatch.prepared import PreparedCall
from topi.dispatch.select import Candidates, Selection, uncontested
from topi.dispatch.specialize import Request, Specialized, input_names
from topi.errors import ShapeError
from topi.state.tracking import GuardCheck, check_for


class Router:
    """Serves the choices that held when it was made. Without `must_start`, a target need not have a device."""

    def __init__(self, operator: Operator, *, must_start: bool = True) -> None:
        self._operator, self._must_start = operator, must_start
        self._entered, self._default = scope.entered_target(), scope.current_target()
        self._tuning_seconds = seconds_to_tune() if must_start else 0
        self._devices: dict[Target, Device] = {}
        self._uncontested: dict[Target, Selection | None] = {}

    def prepare(self, arguments: Arguments, outs: Sequence[View], device: Any = None) -> PreparedCall:
        """`device` is the call's ``device=``, which places the result of a call with no arrays."""
        home, asked = self._place(arguments, outs, device)
        given = tuple(map(_spec_of, arguments.views))
        try:
            return self._on(asked, asked, home, given, arguments, outs)
        except (NoCompilerError, UnsupportedError) as error:
            return self._instead(error, asked, home, given, arguments, outs)

    def candidates(self, arguments: Arguments) -> tuple[Candidates, Device]:
        """What could run a call, and where."""
        home, target = self._place(arguments, (), None)
        request = Request(self._operator, arguments, tuple(map(_spec_of, arguments.views)), target)
        return self._candidates(request), self._device(target) if home.is_host else home

    def instead_of(
        self, prepared: PreparedCall, error: Exception, arguments: Arguments, outs: Sequence[View]
    ) -> PreparedCall:
        """For a call that its compiler or a hand-written kernel refused only when it ran."""
        if prepared.fallback is not None:
            raise error
        return self._instead(error, prepared.asked, prepared.home, prepared.given, arguments, outs)

    def _place(self, arguments: Arguments, outs: Sequence[View], device: Any) -> tuple[Device, Target]:
        entered, views = self._entered, [*arguments.views, *outs]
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
        if views and (not home.is_host or len({view.device for view in views}) > 1):
            names = [*input_names(self._operator, arguments), *["out"] * len(outs)]
            arrays = list(zip(names, views, strict=True))
            device_for(entered or common_device(arrays).target, arrays)
        return home, entered or (self._default if home.is_host else None) or home.target

    def _device(self, target: Target) -> Device:
        return self._devices.get(target) or self._devices.setdefault(target, device_for(target, []))

    def _instead(self, error: Exception, asked: Target, home: Device, *call: Any) -> PreparedCall:
        if asked.kind.name == "reference":  # The last resort. A child of it falls back like any target.
            raise error
        if isinstance(error, NoCompilerError):
            prepared = self._on(Target("reference"), asked, home, *call)
        else:
            try:
                prepared = self._on(Target("cpu"), asked, home, *call)
            except NoCompilerError:
                prepared = self._on(Target("reference"), asked, home, *call)
        # What refused may not do so once what it read has changed.
        refusing = [registration for chain in self._operator.candidates(asked) for registration in chain]
        functions = (
            function
            for registration in refusing
            for function in (registration.function, *deciders_of(registration))
        )
        check = check_for(functions, call[1].objects)
        return prepared._replace(fallback=str(error), checks=(*prepared.checks, *filter(None, [check])))

    def _on(
        self,
        target: Target,
        asked: Target,
        home: Device,
        given: tuple[Spec, ...],
        arguments: Arguments,
        outs: Sequence[View],
    ) -> PreparedCall:
        operator, inputs = self._operator, given
        warnings: tuple[str, ...] = ()
        try:
            device: Device | None = home if target is asked and not home.is_host else self._device(target)
        except UnavailableError as error:
            if self._must_start:
                raise
            device, warnings = None, (f"it cannot run here. {error}",)
        request = Request(operator, arguments, given, target)
        selection, choice = self._select(request, device)
        chosen, scheduler, knobs = selection.implementation, selection.scheduler, selection.knobs
        may_view = operator.gives_views and not outs
        any_order = not outs or not any(out.is_contiguous for out in outs)
        work = None
        if device is home or may_view:
            work = request.specialize(chosen, scheduler, may_view=may_view, any_order=any_order, knobs=knobs)
        if work is None or (work.plan is not None and device is not home):
            # Only the elements travel, not the gaps between them.
            pairs = zip(given, arguments.views, strict=True)
            inputs = tuple([spec if view.is_dense else Spec(spec.shape, spec.dtype) for spec, view in pairs])
            request = Request(operator, arguments, inputs, target)
            work = request.specialize(chosen, scheduler, may_view=False, any_order=any_order, knobs=knobs)
        if work.compiled.has_externs and not (device is not None and device.is_host):
            _refuse_host_externs(work)
        if outs:
            _check_outs(operator.name, work.outputs, outs)
        checks = tuple(filter(None, (choice, work.check)))
        return PreparedCall(
            asked, target, home, device, given, inputs, work, selection, None, warnings, checks
        )

    def _select(self, request: Request, device: Device | None) -> tuple[Selection, GuardCheck | None]:
        """With a check of what the conditions and the costs read from outside."""
        operator, target = self._operator, request.target
        seconds = self._tuning_seconds and seconds_to_tune()  # A search turns it off while it lasts.
        is_outermost = not in_progress.get()
        if is_outermost and not (seconds or request.arguments.sparse):
            if target not in self._uncontested:
                self._uncontested[target] = uncontested(operator, target)
            if (selection := self._uncontested[target]) is not None:
                return selection, None
        chains = operator.candidates(target)
        deciders = [function for chain in chains for entry in chain for function in deciders_of(entry)]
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


def _spec_of(view: View) -> Spec:
    shape, strides = view.shape, view.strides
    if strides == row_major(shape) or view.is_contiguous:
        return Spec(shape, view.dtype)
    return Spec(
        shape,
        view.dtype,
        tuple([0 if size == 1 else step for size, step in zip(shape, strides, strict=True)]),
    )


def _refuse_host_externs(work: Specialized) -> None:
    for step in work.plan.steps if work.plan else ():
        if isinstance(step, Extern) and step.needs_host:
            raise UnsupportedError(f"Its step {step.label!r} is a call of NumPy.")


def _check_outs(name: str, outputs: Sequence[Spec], outs: Sequence[View]) -> None:
    if len(outs) != len(outputs):
        raise ArgumentError(f"{name} has {len(outputs)} outputs, and out= has {len(outs)} arrays.")
    for output, out in zip(outputs, outs, strict=True):
        if out.shape != output.shape:
            raise ShapeError(f"{name} gives the shape {output.shape}, and out= has {out.shape}.")
        if out.dtype != output.dtype:
            raise ArgumentError(f"{name} gives {output.dtype}, and out= is {out.dtype}.")
