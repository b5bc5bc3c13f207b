"""Keeps a call as it is now, with all the state that it can reach, so that it can be traced again later."""

import contextlib
import copy
import functools

import numpy as np

from topi.errors import CaptureError
from topi.state.private_copies import make_copies, shared_among
from topi.state.reachability import Reachability
from topi.state.side_effects import may_write
from topi.state.sources import GuardKind, state_of
from topi.state.tracking import check_for


class Snapshot:
    """What cannot be copied, such as a class's attributes, is guarded instead."""

    def __init__(self, call: functools.partial[object]) -> None:
        self._call, reached = _copied(call)
        self._is_unchanged = check_for([self._call], ())
        self._generators = [
            node for node in reached.found if node.kind is GuardKind.GENERATOR and not node.is_private
        ]
        self.tells_numbers = reached.tells_numbers
        self._can_repeat = not reached.is_unrepeatable

    def note_run(self) -> None:
        """Call this after the original has run. Draws from the process's own generators cannot be repeated."""
        self._can_repeat &= all(state_of(node.value) == node.saved for node in self._generators)
        self._generators = []

    @property
    def is_intact(self) -> bool:
        return self._can_repeat and (self._is_unchanged is None or self._is_unchanged() is not None)

    def restored(self) -> functools.partial[object]:
        """A fresh copy of the call, whose own effects therefore reach nothing else."""
        if not self.is_intact:
            raise CaptureError(
                "The function cannot be traced again as it was captured: it takes from an iterator or a global "
                "random generator, or state that could not be copied has changed. Capture it again."
            )
        return _copied(self._call)[0]


def _copied(call: functools.partial[object]) -> tuple[functools.partial[object], Reachability]:
    reached = Reachability()
    reached.add_root(call, "function")
    reached.finish()
    for node in reached.found:
        node.has_readers = True  # So that nothing is written to an original.
    shared = shared_among(reached.found, {id(call)})
    private = [node for node in reached.found if node not in shared]
    make_copies(reached.found, private, shared)
    for node in private:
        if node.kind is GuardKind.NAMESPACE and node.is_private and node.sources[0].key == "__globals__":
            for name in [name for name in node.current if name not in node.uses and name[:2] != "__"]:
                del node.current[name]  # No code names it, so it is not kept alive.
        if node.kind is GuardKind.ARRAY:
            with contextlib.suppress(TypeError, RuntimeError):  # Its library refuses, so it is guarded.
                array = copy.deepcopy(node.value)
                if isinstance(array, np.ndarray):  # Later copies then share it.
                    array.flags.writeable = may_write(node, reached.names)
                node.replace(array)
    return reached.found[0].current, reached
