"""A call that is ready to run: where, on which copies, and into what."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from genericfunc import ArgumentError, InvalidValueError, Target, UnavailableError
from schedules.ir import dtypes
from schedules.lowering.loops import Extern
from schedules.te.tensor import layout_of
from targets import memory, transfers
from targets.arrays import common_device, device_for
from targets.device import Device, View
from targets.errors import NoCompilerError, UnsupportedError
from targets.host import HOST
from topi.eager.compiling import Request, Spec, Specialised, input_names
from topi.eager.records import Copy, OperatorExplanation
from topi.errors import ShapeError
from topi.operators.arguments import Arguments
from topi.operators.keys import DispatchKey

if TYPE_CHECKING:
    from topi.operators.definition import Operator


@attrs.frozen(eq=False)
class Ready:
    asked: Target
    """The target of the call."""
    target: Target
    """The one that runs it, which is another after a fallback."""
    home: Device
    """Where the arrays are, and the results go."""
    device: Device | None
    """Where it runs; None, in an explanation alone, if that does not start."""
    inputs: tuple[Spec, ...]
    """As they lie on `device`."""
    work: Specialised
    fallback: str | None = None
    warnings: tuple[str, ...] = ()

    def run(self, views: Sequence[View], outs: Sequence[View]) -> Sequence[View]:
        device, work = self.device, self.work
        if work.plan is None:
            windows = zip(work.compiled.sources, work.outputs, work.offsets, strict=True)
            return [_window(views[source], spec, offset) for source, spec, offset in windows]
        assert device is not None
        is_home = device is self.home
        with device.ordered([*views, *outs] if is_home else []):
            inputs = (
                views
                if is_home
                else [
                    transfers.moved(v, device, each.strides)
                    for v, each in zip(views, self.inputs, strict=True)
                ]
            )
            results = [
                outs[place]
                if is_home and outs and self._is_direct(place, views, outs)
                else memory.empty(device, each.shape, each.dtype, each.strides)
                for place, each in enumerate(work.outputs)
            ]
            work.plan.run(device, [*inputs, *results])
            for out, result in zip(outs, results, strict=False):
                if result is not out:
                    transfers.copy(out, result)
        if outs or is_home:
            return outs or results
        with self.home.ordered(views):
            return [
                transfers.moved(view, self.home, each.strides)
                for view, each in zip(results, work.outputs, strict=True)
            ]

    def _is_direct(self, place: int, views: Sequence[View], outs: Sequence[View]) -> bool:
        out, in_place = outs[place], self.work.compiled.in_place
        return transfers.has_strides(out, self.work.outputs[place].strides) and all(
            not memory.overlap(out, view) or (at in in_place and memory.same_elements(out, view))
            for at, view in enumerate([*views, *outs[:place], *outs[place + 1 :]])
        )

    def explanation(self, operator: Operator, arguments: Arguments) -> OperatorExplanation:
        request = Request(operator, arguments, self.inputs, self.target, has_out=False, any_order=False)
        with self.target:
            base = operator._explain(self.target, *request.stand_ins(request.slots)[1:])
        views, executable = arguments.views, self.work.compiled.executable
        layouts = tuple(
            "contiguous" if view.is_contiguous else layout_of(view.shape, view.strides) for view in views
        )
        key = DispatchKey(
            operator.name, self.home.name, tuple(dtypes.named(view.dtype) for view in views), layouts
        )
        copies: list[Copy] = []
        if executable is not None and self.device is not self.home:
            here, there = self.home.name, self.target.kind.name if self.device is None else self.device.name
            copies += [
                Copy(name, here, there, _bytes(each))
                for name, each in zip(request.input_names(), self.inputs, strict=True)
            ]
            names = [tensor.name for tensor in self.work.compiled.results.tensors]
            copies += [
                Copy(name, there, here, _bytes(each))
                for name, each in zip(names, self.work.outputs, strict=True)
            ]
        return OperatorExplanation(
            *(base.name, self.asked, base.chosen, base.rejected, base.warnings + self.warnings),
            dispatch_key=key,
            schedule=self.work.compiled.schedule,
            copies=tuple(copies),
            fallback=self.fallback,
            loops=executable.program if executable else None,
            source=executable.source if executable else "",
            cached=executable is None or executable.is_cached(),
        )


def prepare(
    operator: Operator,
    arguments: Arguments,
    outs: Sequence[View],
    *,
    entered: Target | None,
    default: Target | None,
    home: Device | None = None,
    must_start: bool = True,
) -> Ready:
    """`entered` is the target in scope, and `default` the process's. `home` is for a call with no arrays."""
    views = [*arguments.views, *outs]
    home = views[0].device if views else home or HOST
    if views and not (home.is_host and all(view.device is home for view in views)):
        named = list(zip([*input_names(operator, arguments), *["out"] * len(outs)], views, strict=True))
        common_device(named)
        device_for(entered or home.target, named)
    asked = entered or (home.target if default is None or not home.is_host else default)
    target, fallback = asked, None
    while True:
        warnings: tuple[str, ...] = ()
        try:
            device: Device | None = home if target is asked and not home.is_host else device_for(target, [])
        except UnavailableError as error:
            if must_start:
                raise
            device, warnings = None, (f"it cannot run here. {error}",)
        inputs = tuple(
            [_staged(view, stays=device is home or operator.gives_views) for view in arguments.views]
        )
        any_order = not any(out.is_contiguous for out in outs)
        try:
            with target:
                work = Request(
                    operator, arguments, inputs, target, has_out=bool(outs), any_order=any_order
                ).specialise()
            if work.plan is not None and not (device is not None and device.is_host):
                _refuse_host_externs(work)
        except (NoCompilerError, UnsupportedError) as error:
            if target.kind.name == "reference" or (fallback and isinstance(error, UnsupportedError)):
                raise
            is_cpu = isinstance(error, NoCompilerError)
            target, fallback = Target("reference" if is_cpu else "cpu"), fallback or str(error)
        else:
            _check_outs(operator.name, work.outputs, outs)
            return Ready(asked, target, home, device, inputs, work, fallback, warnings)


def _refuse_host_externs(work: Specialised) -> None:
    for step in work.plan.steps if work.plan else ():
        if isinstance(step, Extern) and step.needs_host:
            raise UnsupportedError(f"Its step {step.label!r} is a call of NumPy.")


def _staged(view: View, *, stays: bool) -> Spec:
    if view.is_contiguous or not (stays or view.is_dense):
        return Spec(view.shape, view.dtype)
    return Spec(
        view.shape,
        view.dtype,
        tuple([0 if size == 1 else step for size, step in zip(view.shape, view.strides, strict=True)]),
    )


def _check_outs(name: str, outputs: Sequence[Spec], outs: Sequence[View]) -> None:
    if outs and len(outs) != len(outputs):
        raise ArgumentError(f"{name} has {len(outputs)} outputs, and out= has {len(outs)} arrays.")
    for output, out in zip(outputs, outs, strict=False):
        if out.shape != output.shape:
            raise ShapeError(f"{name} gives the shape {output.shape}, and out= has {out.shape}.")
        if out.dtype != output.dtype:
            raise ArgumentError(f"{name} gives {output.dtype}, and out= is {out.dtype}.")
        if out.size and any(size > 1 and not step for size, step in zip(out.shape, out.strides, strict=True)):
            raise InvalidValueError(f"{name} cannot write to a broadcast array, whose elements share memory.")


def _window(source: View, spec: Spec, offset: int) -> View:
    is_empty = 0 in spec.shape
    repeats = (
        any(size > 1 and not step for size, step in zip(spec.shape, spec.steps, strict=True)) and not is_empty
    )
    return attrs.evolve(
        source,
        shape=spec.shape,
        strides=spec.steps,
        offset=source.offset + (0 if is_empty else offset),
        readonly=source.readonly or repeats,
    )


def _bytes(spec: Spec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize
