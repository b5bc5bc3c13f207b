"""A device's quick way to repeat a plan on its library's own arrays, with no views or pool in between."""

from __future__ import annotations

import abc
import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from targets.runtime.device import contiguous_strides

if TYPE_CHECKING:
    from targets.runtime.device import Device
    from targets.runtime.executable import Launch

Layout = tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...] | None]
"""An array's shape, dtype, and strides in elements; None for row-major."""


class Shortcut(abc.ABC):
    """Made after the long way has run the same launches, and so has checked arrays of the same signatures."""

    array_type: type

    def __init__(
        self, device: Device, kernels: Sequence[Any], launches: Sequence[Launch], made: Sequence[Layout]
    ) -> None:
        self.device: Any = device
        self.launches = [(kernels[each.kernel], each) for each in launches]
        self.made = [
            (
                shape,
                dtype,
                tuple(dtype.itemsize * step for step in strides or contiguous_strides(shape)),
                math.prod(shape),
            )
            for shape, dtype, strides in made
        ]
        """The outputs and then the temporaries, with strides in bytes and the number of elements."""

    @staticmethod
    @abc.abstractmethod
    def signature(array: Any) -> Hashable:
        """All that the checks of the long way, and its choice of a device and a plan, depend on; None to take it."""

    @abc.abstractmethod
    def __call__(self, arrays: list[Any]) -> list[Any] | None:
        """`arrays` and then those of `made`; or None, with nothing changed, if this call needs the long way."""
