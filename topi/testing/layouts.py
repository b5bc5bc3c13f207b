"""Lays arrays out in memory in awkward ways, between guards that show a stray read or write."""

from typing import Any

import attrs
import numpy as np

from schedules.ir import dtypes
from targets.reference.formula import Array
from targets.runtime import transfers
from targets.runtime.device import Device, View
from targets.runtime.host import ALIGNMENT, HOST, address_of
from topi.array import Array as TopiArray

_GUARD_BYTES = 4096


@attrs.frozen
class Layout:
    """How an array lies in memory, whatever its sizes. What is not said is row-major."""

    order: tuple[int, ...] = ()
    """Its axes, the slowest first."""
    steps: tuple[int, ...] = ()
    """For each axis: 2 leaves out every other element, -1 reverses it and 0 repeats one element."""
    padding: int = 0
    """Unused elements after each row."""
    offset: int = 0
    """Elements between an aligned address and its start."""

    def values(self, array: Array) -> Array:
        """`array`, with what a step of 0 repeats."""
        if 0 not in self.steps:
            return array
        part = array[tuple(slice(None if step else 1) for step in self.steps)]
        return np.array(np.broadcast_to(part, array.shape), order="C")

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        strides, size, padding = [0] * len(shape), 1, self.padding
        for axis in reversed(self.order or range(len(shape))):
            step = self.steps[axis] if self.steps else 1
            strides[axis] = size * step
            size, padding = size * (max(shape[axis] * abs(step), 1) + padding), 0
        return tuple(strides)


PLAIN = Layout()


def layout_of(view: View) -> Layout:
    """Returns a layout like the view's, since an override's condition may be meant for the example's."""
    if view.is_contiguous:
        return PLAIN
    order = sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))
    steps = [
        int(np.sign(step)) if size > 1 else 1 for size, step in zip(view.shape, view.strides, strict=True)
    ]
    steps[order[-1]] *= max(min(abs(view.strides[order[-1]]), 3), 1)
    return Layout(tuple(order), tuple(steps), padding=0 if view.is_dense or 0 in steps else 1)


class GuardedArray:
    """`array` holds `values` on `device`, inside a larger buffer.

    Around an input's floats lies NaN, which spoils a result that reads it. Around an output lies noise, since a
    stray write may well be of NaN.
    """

    def __init__(self, values: Array, layout: Layout, device: Device, *, is_input: bool) -> None:
        dtype, guard = values.dtype, _GUARD_BYTES // values.dtype.itemsize
        view = View(HOST, None, values.shape, dtype, layout.strides(values.shape))
        first, end = view.span
        self._view = attrs.evolve(view, offset=guard + layout.offset - first)
        nbytes = (end - first + layout.offset + 2 * guard) * dtype.itemsize
        room = np.random.default_rng(nbytes).integers(1, 255, nbytes + ALIGNMENT, np.uint8)
        start = -address_of(room) % ALIGNMENT
        buffer = room[start : start + nbytes].view(dtype)
        if is_input and (dtypes.is_float(dtype.name) or dtype.kind == "b"):
            buffer[...] = np.nan
        self._elements(buffer)[...] = values
        self._before, whole = buffer.copy(), transfers.host_view(buffer)
        self._whole = whole = whole if device.is_host else transfers.moved(whole, device)
        view = attrs.evolve(self._view, device=whole.device, buffer=whole.buffer, owner=whole)
        self.array: Any = HOST.wrap(view) if device.is_host else TopiArray(view)

    def read(self) -> tuple[Array, Array, Array]:
        """Returns its values, a mask of those that are unchanged, and the offsets of the guards that changed."""
        after = transfers.to_numpy(self._whole)
        bits = f"u{after.itemsize}"
        same = after.view(bits) == self._before.view(bits)
        unchanged = self._elements(same).copy()
        self._elements(same)[...] = True
        return self._elements(after).copy(), unchanged, np.flatnonzero(~same) - self._view.offset

    def _elements(self, whole: Array) -> Array:
        return HOST.wrap(attrs.evolve(self._view, buffer=whole, dtype=whole.dtype))
