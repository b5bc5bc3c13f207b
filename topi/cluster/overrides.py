"""Takes to a task the overrides that were in force at its call: the scoped ones, and those that a script registered."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Collection, Iterator
from typing import NoReturn

import attrs

from genericfunc import PluginError, scope
from genericfunc.amendments import amendments
from genericfunc.origins import Run
from genericfunc.registry import STAND_IN, Amendment, Registration
from targets.cache import keep
from topi.cluster.serialization import Pickled, this_worker
from topi.core.operator import in_progress, within
from topi.dispatch.autotune import budget

_MOST_KEPT = 64
_PROCESS = os.urandom(16)
# Choices and kernels are cached under the overrides, so all tasks of a call must get one object.
_opened: dict[str, scope.OverrideStack] = {}


class _PickledOverride:
    """A registration on its way to a worker. If it cannot be pickled, only the calls that select it fail."""

    def __init__(self, override: Registration, owner: str) -> None:
        self._label = f"the override {override.name} of {owner}, from {override.location}"
        self._bare = attrs.evolve(override, function=print, when=None, run=Run(override.run.module), extra={})
        self._when = Pickled(override.when, self._label, may_fail_late=True)
        self._rest = Pickled((override.function, dict(override.extra)), self._label, may_fail_late=True)
        # A value that stays here has a new token each time, for which a worker would prepare every call anew.
        tokens = (
            part.token if part.travels else (_PROCESS, id(override)) for part in (self._when, self._rest)
        )
        self.token = override.key, override.name, override.priority, *tokens

    def opened(self) -> Registration:
        found = self._bare
        try:
            found = attrs.evolve(found, when=self._when.open())
            function, extra = self._rest.open()
        except Exception as error:
            cause = error

            def missing(*args: object, **kwargs: object) -> NoReturn:
                raise PluginError(
                    f"{this_worker()} lacks {self._label}, which could not be sent to it. Put that in a plugin, or "
                    f"register it with client.run. {type(cause).__name__}: {cause}"
                ) from cause

            return attrs.evolve(found, function=missing, extra={STAND_IN: True})
        return attrs.evolve(found, function=function, extra=extra)


class CapturedOverrides:
    """The overrides that were in force at a call. Equal `token`s mean equal choices."""

    def __init__(self, packages: Collection[str]) -> None:
        """A worker loads `packages` for itself."""
        around, overrides = in_progress.get(), scope.current_overrides()
        self._live: tuple[scope.OverrideStack, tuple[Registration, ...]] | None = overrides, around
        self._seconds = budget.get()

        def sent(registrations: Collection[Registration], owner: str) -> list[_PickledOverride]:
            # An override that has made this call gets what it shadows.
            return [_PickledOverride(override, owner) for override in registrations if override not in around]

        self._scoped = [
            (Pickled(function, name, may_fail_late=True), sent(registrations, name))
            for function, registrations in overrides.stack
            if (name := getattr(function, "name", ""))
        ]
        self._amended = {
            name: (sent(added, name), sorted(withdrawn), sent([default] if default else [], name))
            for name, (added, withdrawn, default) in amendments(packages).items()
        }
        parts: list[object] = [
            (owner.token, [override.token for override in own]) for owner, own in self._scoped
        ]
        parts += [
            (name, gone, [override.token for override in (*a, *b)])
            for name, (a, gone, b) in self._amended.items()
        ]
        is_plain = not parts and self._seconds is None
        self.token = "" if is_plain else hashlib.sha256(ascii((parts, self._seconds)).encode()).hexdigest()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_live": None}

    def __repr__(self) -> str:
        return f"CapturedOverrides({self.token!r})"

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        overrides, around = self._live or (self._rebuilt(), ())
        token = budget.set(self._seconds)
        try:
            with scope.under(overrides), within(around):
                yield
        finally:
            budget.reset(token)

    def _rebuilt(self) -> scope.OverrideStack:
        if not self.token:
            return scope.NO_OVERRIDES
        if (found := _opened.get(self.token)) is not None:
            return found
        amended = {
            name: Amendment(
                tuple(sent.opened() for sent in added), frozenset(gone), *(sent.opened() for sent in new)
            )
            for name, (added, gone, new) in self._amended.items()
        }
        found = scope.OverrideStack(amended=amended)
        for owner, own in reversed(self._scoped):
            try:
                function = owner.open()
            except Exception:  # No task here can call a function that is not here.
                continue
            found = scope.OverrideStack(found, (function, tuple(sent.opened() for sent in own)))
        keep(_opened, self.token, found, _MOST_KEPT)
        return found
