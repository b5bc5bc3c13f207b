"""Carries an operator or a module to a worker.

The value stays as bytes until a task opens it. So the scheduler needs none of the user's code, and a worker that lacks
some fails that task with an error of ours, instead of failing to read it.
"""

import hashlib
import os
import pickle
import socket
import threading
from typing import Any

import cloudpickle

from genericfunc import GenericFunc, PluginError
from targets.cache import keep

_MOST_FUNCTIONS = 256
_SEALED = object()
# Unpickling a generic function again would forget what it has chosen and lowered.
_functions: dict[str, object] = {}
_opening = threading.RLock()


class Pickled:
    """Equal `token`s mean equal contents. In the process that made it, `open` returns the value itself."""

    def __init__(self, value: object, name: str, *, may_fail_late: bool = False) -> None:
        """A value that cannot be pickled raises when it is sent or, with `may_fail_late`, when it is opened."""
        self.name, self._value = name, value
        self._content: bytes | str | Exception
        try:
            self._content = content = cloudpickle.dumps(value)
            self.token, self.travels = hashlib.sha256(content).hexdigest(), True
        except Exception as error:  # Dask's threads can still run it.
            self._content = str(error) if may_fail_late else error
            self.token, self.travels = os.urandom(32).hex(), False

    def __getstate__(self) -> tuple[str, str, bytes | str]:
        if isinstance(self._content, Exception):
            raise self._content
        return self.name, self.token, self._content

    def __setstate__(self, state: tuple[str, str, bytes | str]) -> None:
        (self.name, self.token, self._content), self._value = state, _SEALED

    def __dask_tokenize__(self) -> str:
        return self.token

    def open(self) -> Any:
        if self._value is _SEALED:
            with _opening:
                if self._value is _SEALED:
                    self._value = _functions.get(self.token) or self._load()
        return self._value

    def _load(self) -> object:
        if not isinstance(self._content, bytes):
            raise pickle.PicklingError(self._content)
        try:
            value = pickle.loads(self._content)
        except ImportError as error:
            raise PluginError(
                f"{this_worker()} cannot load {self.name}: {error}. Install that on every worker.",
                name=error.name,
            ) from error
        if isinstance(value, GenericFunc):
            # Loading has changed the one copy of this function, which older tokens no longer describe.
            for token in [token for token, kept in _functions.items() if kept is value]:
                del _functions[token]
            keep(_functions, self.token, value, _MOST_FUNCTIONS)
        return value


def this_worker() -> str:
    return f"The worker on {socket.gethostname()} (process {os.getpid()})"
