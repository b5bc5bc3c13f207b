"""A device's quick way to repeat a plan on its library's own arrays, with no views or pool in between."""

import abc
import math
from collections.abc import Hashable, Sequence
from typing import Any

from targets.runtime.device import Device, Spec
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
                spec.shape,
                spec.dtype,
                tuple(spec.dtype.itemsize * step for step in spec.steps),
                math.prod(spec.shape),
            )
            for spec in made
        ]
        """The outputs and then the temporaries, with strides in bytes and the number of elements."""

    @staticmethod
    @abc.abstractmethod
    def signature(array: Any) -> Hashable:
        """All that the general path's checks and choices depend on. None sends the call along that path."""

    @abc.abstractmethod
    def __call__(self, arrays: list[Any]) -> list[Any] | None:
        """`arrays` and then those of `made`; or None, with nothing changed, if this call needs the general path."""
