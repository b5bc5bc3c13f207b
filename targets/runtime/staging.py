"""Runs kernels from Python, copying the arrays that do not lie where or how the kernels need them."""

from collections.abc import Callable, Collection, Sequence

from targets.runtime import memory, transfers
from targets.runtime.device import Device, Spec, View, has_strides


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
    staged = list(inputs)
    for place, spec in enumerate(wanted):
        if not _fits(staged[place], device, spec):
            staged[place] = transfers.moved(staged[place], device, spec.strides)

    def is_direct(place: int) -> bool:
        out = outs[place]
        return _fits(out, device, outputs[place]) and all(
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
            transfers.copy(out, result)
    return outs or results


def _fits(view: View, device: Device, spec: Spec) -> bool:
    return view.device is device and has_strides(view, spec.strides)
