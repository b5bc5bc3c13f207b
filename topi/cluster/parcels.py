"""Carries an operator or a module to a worker, with the target that was in scope.

What a parcel holds stays as bytes until a task opens it. So the scheduler needs none of the user's code, and a
worker that lacks some fails that task with an error of ours, instead of failing to read it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import attrs
import cloudpickle

from genericfunc import GenericFunc, PluginError, Target, TargetError, plugins
from genericfunc.keys import canonical
from genericfunc.target import plugin_names
from topi.eager.falling_back import fallback, policy_in_scope
from topi.eager.variants import keep

_MOST_FUNCTIONS = 256
_SEALED = object()
# Unpickling a generic function again would forget what it has chosen and lowered.
_functions: dict[str, Any] = {}
_opening = threading.RLock()


class Parcel:
    """Equal `token`s mean equal contents. In the process that made it, it gives the very object."""

    def __init__(self, value: Any, name: str) -> None:
        self.name, self._value = name, value
        self._content: bytes | Exception
        try:
            content = cloudpickle.dumps(value)
            self._content, self.token = content, hashlib.sha256(content).hexdigest()
        except Exception as error:  # Dask's threads can still run it.
            self._content, self.token = error, os.urandom(32).hex()

    def __getstate__(self) -> tuple[str, str, bytes]:
        if isinstance(self._content, Exception):
            raise self._content
        return self.name, self.token, self._content

    def __setstate__(self, state: tuple[str, str, bytes]) -> None:
        (self.name, self.token, self._content), self._value = state, _SEALED

    def __dask_tokenize__(self) -> str:
        return self.token

    def open(self) -> Any:
        if self._value is _SEALED:
            with _opening:
                if self._value is _SEALED:
                    self._value = _functions.get(self.token) or self._load()
        return self._value

    def _load(self) -> Any:
        assert isinstance(self._content, bytes)
        try:
            value = pickle.loads(self._content)
        except ImportError as error:
            raise PluginError(
                f"{_this_worker()} cannot load {self.name}: {error}. Install that on every worker.",
                name=error.name,
            ) from error
        if isinstance(value, GenericFunc):
            # Loading has changed the one copy of this function, which older tokens no longer describe.
            for token in [token for token, each in _functions.items() if each is value]:
                del _functions[token]
            keep(_functions, self.token, value, _MOST_FUNCTIONS)
        return value


@attrs.frozen
class Destination:
    """A target as text, which says no more of the hardware than the user did, and the plugins that served it."""

    target: str | None
    plugins: tuple[tuple[str, str, str], ...]
    """For each, the name that it serves, its module and its distribution."""
    policy: Any
    """For falling back."""

    @staticmethod
    def of(target: Target | None) -> Destination:
        names = plugin_names(target or Target("cpu"))
        serving = sorted(
            (canonical(each.name), each.module, each.distribution)
            for each in plugins.entries()
            if canonical(each.name) in names and _is_loaded(each.module)
        )
        return Destination(target and str(target), tuple(serving), policy_in_scope())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Raises unless this process has the plugins too, since it would else run something else unnoticed."""
        try:
            target = Target(self.target or "cpu")
        except (TargetError, PluginError) as error:
            self._require([name for name, _, _ in self.plugins], error)
            raise TargetError(
                f"{_this_worker()} cannot make the target '{self.target}'. {error} Register kinds and tags in a "
                "plugin, or on each worker with client.run."
            ) from error
        self._require(plugin_names(target), None)
        with (
            target if self.target else contextlib.nullcontext(),
            fallback(self.policy) if self.policy else contextlib.nullcontext(),
        ):
            yield

    def _require(self, names: list[str], cause: Exception | None) -> None:
        for name, module, distribution in self.plugins:
            if name in names and not _is_loaded(module):
                plugins.load([name])
                if not _is_loaded(module):
                    advice = " ".join(plugins.failures([name])) or f"Install {distribution} on every worker."
                    raise PluginError(
                        f"{_this_worker()} lacks the plugin {module!r} of the package {distribution}, which "
                        f"serves the target '{self.target or 'cpu'}'. {advice}",
                        name=module,
                    ) from cause


def _is_loaded(module: str) -> bool:
    return module in sys.modules and plugins.error_of(module) is None


def _this_worker() -> str:
    return f"The worker on {socket.gethostname()} (process {os.getpid()})"
