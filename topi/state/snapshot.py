"""Keeps a call as it is now, with all the state that it can reach, so that it can be traced again later."""

import contextlib
import copy
import functools
import pickle

import numpy as np

from topi.errors import CaptureError
from topi.state.private_copies import make_copies, shared_among
from topi.state.proxy import is_read_only
from topi.state.reachability import Reachability
from topi.state.sources import Accessor, GuardKind, Source, state_of
from topi.state.tracking import check_for


class Snapshot:
    """What cannot be copied, such as a class's attributes, is guarded instead."""

    def __init__(self, call: functools.partial[object]) -> None:
        self._call, reached = _copied(call)
        self._is_unchanged = check_for([self._call], ())
        self._generators = [
            found for found in reached.found if found.kind is GuardKind.GENERATOR and not found.is_private
        ]
        self.tells_numbers = reached.tells_numbers
        self._can_repeat = not (reached.is_endless or reached.draws_unseen or reached.streams)

    def note_run(self) -> None:
        """Call this after the original has run. Draws from the process's own generators cannot be repeated."""
        for found in self._generators:
            self._can_repeat &= pickle.dumps(state_of(found.value)) == pickle.dumps(found.held)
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
    reached.add(call, "function", Source(None, Accessor.ROOT, call))
    reached.finish()
    for found in reached.found:
        found.has_readers = True  # So that nothing is written to an original.
    shared = shared_among(reached.found, lambda source: source.key is call)
    private = [found for found in reached.found if found not in shared]
    make_copies(reached.found, private, shared)
    for found in private:
        if found.kind is GuardKind.NAMESPACE and found.is_private and found.sources[0].key == "__globals__":
            for name in [name for name in found.current if name not in found.uses and name[:2] != "__"]:
                del found.current[name]  # No code names it, so it is not kept alive.
        if found.kind is GuardKind.ARRAY and (reached.may_write(found) or not is_read_only(found.value)):
            with contextlib.suppress(TypeError, RuntimeError):  # Its library refuses, so it is guarded.
                array = copy.deepcopy(found.value)
                if isinstance(array, np.ndarray):  # Later copies then share it.
                    array.flags.writeable = reached.may_write(found)
                found.replace(array)
    return reached.found[0].current, reached
