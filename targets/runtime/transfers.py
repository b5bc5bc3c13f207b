"""Copies arrays within a device and between devices, whatever their strides, and stages them for kernels."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import Target
from schedules import schedule_injective, te
from schedules.te.declaration import copy_of
from schedules.te.tensor import redeclared
from targets.runtime import memory
from targets.runtime.device import Device, Spec, View, has_strides
from targets.runtime.executable import Executable, executable_of
from targets.runtime.host import HOST


@attrs.frozen(eq=False)
class StandIn(View):
    """The view of a user's array that does not simply see what a kernel writes."""

    is_copy: bool = False
    """Whether this is other memory than the array's own. Without `hand_back`, it is then read-only."""
    hand_back: Callable[[], None] | None = None
    """Makes what was written here visible in the array."""


def stand_in(view: View, **fields: Any) -> StandIn:
    """`view` for another library's array. `hand_back` is called when a call is done with it; `readonly` guards it."""
    return StandIn(**attrs.asdict(view, recurse=False) | fields)


def is_copy(view: View) -> bool:
    return type(view) is StandIn and view.is_copy


def detached(view: View) -> View:
    """A stand-in's copy as an array in its own right."""
    return View(view.device, view.buffer, view.shape, view.dtype, view.strides, view.offset, view.owner)


def host_view(array: npt.NDArray[np.generic]) -> View:
    """A view of `array`; or of a copy, if it is byte-swapped or its elements are not aligned."""
    if array.dtype.isnative and array.flags.aligned:
        view = HOST.unwrap(array)
        assert view is not None
        return view
    converted = np.array(array, array.dtype.newbyteorder("="), order="C")
    return stand_in(
        host_view(converted),
        readonly=not array.flags.writeable,
        is_copy=True,
        hand_back=functools.partial(np.copyto, array, converted),
    )


def to_numpy(view: View) -> npt.NDArray[Any]:
    """On the host, the same memory; from elsewhere, a copy."""
    return HOST.wrap(view if view.device.is_host else moved(view, HOST))


def moved(view: View, device: Device, strides: Sequence[int] | None = None) -> View:
    """A copy on `device`, row-major unless `strides` say otherwise."""
    with device.ordered([view] if view.device is device else []):
        result = memory.empty(device, view.shape, view.dtype, strides)
        copy(result, view)
    return result


def copy(destination: View, source: View) -> None:
    """The two have one shape and dtype, and do not overlap."""
    to, origin = destination.device, source.device
    far, near = (source, destination) if to.is_host else (destination, source)
    if not source.size:
        return
    if to.is_host and origin.is_host:
        np.copyto(HOST.wrap(destination), HOST.wrap(source))
    elif to is origin:
        _copy_on_device(destination, source)
    elif not (to.is_host or origin.is_host):
        copy(destination, moved(source, HOST))
    elif destination.is_dense and has_strides(destination, source.strides):
        data = HOST.wrap(attrs.evolve(near, shape=(near.size,), strides=(1,))).view(np.uint8)
        with far.device.ordered([far]):
            if to.is_host:
                origin.copy_out(data, far.buffer, offset=far.offset * far.dtype.itemsize)
            else:
                to.copy_in(far.buffer, data, offset=far.offset * far.dtype.itemsize)
    elif far.is_dense:  # The host rearranges it.
        copy(destination, moved(source, HOST, far.strides))
    else:
        copy(destination, moved(source, far.device))


def _copy_on_device(destination: View, source: View) -> None:
    device = source.device
    executable, variables = _copier(device.target, len(source.shape), source.dtype.itemsize)
    numbers = (*source.shape, *source.strides, *destination.strides)
    with device.ordered([destination, source]):
        executable.plan(dict(zip(variables, numbers, strict=True))).run(device, [source, destination])


@functools.lru_cache(maxsize=64)
def _copier(target: Target, rank: int, itemsize: int) -> tuple[Executable, list[te.Var]]:
    shape, steps, strides = (
        [te.var(f"{role}{axis}") for axis in range(rank)] for role in ("n", "from", "to")
    )
    source = te.placeholder(shape, f"uint{8 * itemsize}", "source", strides=steps)
    (destination,) = redeclared(copy_of(source, "destination").op, strides=tuple(strides))
    with target:
        schedule = schedule_injective(destination)
    return executable_of(schedule, [source, destination], target, "copy"), [*shape, *steps, *strides]


def staged_inputs(device: Device, inputs: Sequence[View], wanted: Sequence[Spec]) -> list[View]:
    """`inputs`, with a copy in place of each that is elsewhere or does not lie as `wanted` says."""
    staged = list(inputs)
    for place, spec in enumerate(wanted):
        if staged[place].device is not device or not has_strides(staged[place], spec.strides):
            staged[place] = moved(staged[place], device, spec.strides)
    return staged


def run_staged(
    run: Callable[[Device, Sequence[View]], object],
    device: Device,
    inputs: Sequence[View],
    wanted: Sequence[Spec],
    outputs: Sequence[Spec],
    outs: Sequence[View] = (),
    in_place: Collection[int] = (),
) -> Sequence[View]:
    """Calls `run` with the inputs and the outputs on `device`, and gives the outputs. Call it inside `Device.ordered`.

    `wanted` says how each input must lie; it is empty if all are known to fit. The outputs are `outs`, if
    those are given. One of them may be the same array as an input whose place is in `in_place`.
    """
    staged = staged_inputs(device, inputs, wanted)

    def is_direct(place: int) -> bool:
        out = outs[place]
        fits = out.device is device and has_strides(out, outputs[place].strides)
        return fits and all(
            not memory.overlap(out, view) or (at in in_place and memory.same_elements(out, view))
            for at, view in enumerate([*staged, *outs[:place], *outs[place + 1 :]])
        )

    results = [
        outs[place] if outs and is_direct(place) else memory.empty(device, *spec)
        for place, spec in enumerate(outputs)
    ]
    run(device, [*staged, *results])
    for out, result in zip(outs, results, strict=False):
        if result is not out:
            copy(out, result)
    return outs or results
