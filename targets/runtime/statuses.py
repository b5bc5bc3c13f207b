"""The words in which a plan's kernels report a bad index from data."""

import numpy as np

from targets.runtime import memory
from targets.runtime.device import Device, View

STATUS = np.dtype(np.int32)
_WORDS_ON_A_DEVICE = 16


class Statuses:
    """Gives each launch a word of its own, so that one wait finds the first that failed. Use it inside `ordered`.

    The words stay 0 until a launch fails, and so can serve one call after another.
    """

    def __init__(self, device: Device) -> None:
        self._codes = np.zeros(1 if device.is_host else _WORDS_ON_A_DEVICE, STATUS)
        self._all = whole = memory.empty(device, self._codes.shape, STATUS)
        device.copy_in(whole.buffer, self._codes.view(np.uint8))
        self._words = [
            View(device, whole.buffer, (1,), STATUS, (1,), at, whole.owner) for at in range(whole.size)
        ]
        self._taken = 0

    @property
    def is_full(self) -> bool:
        return self._taken == len(self._words)

    def take(self) -> View:
        self._taken += 1
        return self._words[self._taken - 1]

    def first_fault(self) -> int:
        """Waits for the launches that took a word, and gives the first code that is not 0; else 0."""
        codes, self._taken = self._codes[: self._taken], 0
        if codes.size:
            self._all.device.copy_out(codes.view(np.uint8), self._all.buffer)
        return next(filter(None, codes.tolist()), 0)
