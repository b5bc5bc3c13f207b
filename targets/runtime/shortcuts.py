"""A device's quick way to repeat a plan on its library's own arrays, with no views or pool in between."""

from __future__ import annotations

import abc
import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from targets.runtime.device import Spec, contiguous_strides

if TYPE_CHECKING:
    from targets.runtime.device import Device
    from targets.runtime.executable import Launch


class Shortcut(abc.ABC):
    """Made after the general path has checked arrays of the same signatures, and planned the launches for them."""

    array_type: type

    def __init__(
        self, device: Device, kernels: Sequence[Any], launches: Sequence[Launch], made: Sequence[Spec]
    ) -> None:
        self.device: Any = device
        self.launches = [(kernels[launch.kernel], launch) for launch in launches]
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
