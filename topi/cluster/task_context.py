"""What was in scope at a call, which decides how its tasks run, whatever is in scope when they are computed."""

import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeVar

import attrs
from dask.base import tokenize

from genericfunc import PluginError, Target, TargetError, plugins, scope
from genericfunc.keys import canonical
from genericfunc.origins import Run
from genericfunc.pickling import amendments
from genericfunc.registry import STAND_IN, Amendment, Registration
from genericfunc.target import plugin_names
from targets.cache import keep
from topi.cluster.serialization import Pickled, this_worker
from topi.core.operator import in_progress, within
from topi.dispatch.autotune import budget
from topi.dispatch.fallback import fallback, policy_in_scope

_OWN_PACKAGES = ("genericfunc", "schedules", "targets", "topi")
_MOST_KEPT = 64
_PROCESS = os.urandom(16)
# Choices and kernels are cached under the overrides, so all tasks of a call must get one object.
_opened: dict[str, scope.OverrideStack] = {}
_Result = TypeVar("_Result")


class _PickledOverride:
    """A registration on its way to a worker. If it cannot be pickled, only the calls that select it fail."""

    def __init__(self, override: Registration, owner: str) -> None:
        self._label = f"the override {override.name} of {owner}, from {override.location}"
        self._bare = attrs.evolve(override, function=print, when=None, run=Run(override.run.module), extra={})
        self._when = Pickled(override.when, self._label, may_fail_late=True)
        self._rest = Pickled((override.function, dict(override.extra)), self._label, may_fail_late=True)
        # A value that stays here has a new token each time, for which a worker would prepare every call anew.
        stays = _PROCESS, id(override)
        tokens = (part.token if part.travels else stays for part in (self._when, self._rest))
        self._token = override.key, override.name, override.priority, *tokens

    def __dask_tokenize__(self) -> tuple[object, ...]:
        return self._token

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


class TaskContext:
    """The target, its plugins, the policies, and the overrides that are scoped or that a script has registered."""

    def __init__(self, target: Target | None) -> None:
        self.target = target and str(target)
        """As text, which says no more of the hardware than the user did."""
        names = plugin_names(target or Target("cpu"))
        entries = (entry._replace(name=canonical(entry.name)) for entry in plugins.entries())
        self._plugins = [entry for entry in entries if entry.name in names and _is_loaded(entry.module)]
        self._policy, self._seconds = policy_in_scope.get(), budget.get()
        overrides, around = scope.current_overrides(), in_progress.get()
        self._live: tuple[scope.OverrideStack, tuple[Registration, ...]] | None = overrides, around

        def sent(registrations: Iterable[Registration], owner: str) -> list[_PickledOverride]:
            # An override that has made this call gets what it shadows.
            return [_PickledOverride(override, owner) for override in registrations if override not in around]

        self._scoped = [
            (Pickled(function, name, may_fail_late=True), sent(registrations, name))
            for function, registrations in overrides.stack
            if (name := getattr(function, "name", ""))
        ]
        # A worker loads these packages for itself.
        packages = {*_OWN_PACKAGES, *(entry.module.partition(".")[0] for entry in self._plugins)}
        self._amended = {
            name: (sent(added, name), sorted(withdrawn), sent([default] if default else [], name))
            for name, (added, withdrawn, default) in amendments(packages).items()
        }
        self._choices: str = tokenize(self._scoped, self._amended, self._seconds)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_live": None}

    def __dask_tokenize__(self) -> tuple[object, ...]:
        return self.target, self._plugins, self._policy, self._choices

    def run(self, function: Callable[..., _Result], *args: object) -> _Result:
        """Calls it in a fresh context, since Dask's local schedulers pass on that of ``compute``. Traces stay."""
        traces = scope.active_traces()

        def isolated() -> _Result:
            scope.set_traces(traces)
            target = self._served_target()
            overrides, around = self._live or (self._rebuilt(), ())
            budget.set(self._seconds)
            with (
                scope.under(overrides),
                within(around),
                target if self.target else contextlib.nullcontext(),
                fallback(self._policy) if self._policy else contextlib.nullcontext(),
            ):
                return function(*args)

        return contextvars.Context().run(isolated)

    def _rebuilt(self) -> scope.OverrideStack:
        if not self._scoped and not self._amended and self._seconds is None:
            return scope.NO_OVERRIDES
        if (found := _opened.get(self._choices)) is not None:
            return found
        opened = _PickledOverride.opened
        amended = {
            name: Amendment(tuple(map(opened, added)), frozenset(withdrawn), *map(opened, default))
            for name, (added, withdrawn, default) in self._amended.items()
        }
        found = scope.OverrideStack(amended=amended)
        for owner, own in reversed(self._scoped):
            with contextlib.suppress(Exception):  # No task here can call a function that is not here.
                found = scope.OverrideStack(found, (owner.open(), tuple(map(opened, own))))
        return keep(_opened, self._choices, found, _MOST_KEPT)

    def _served_target(self) -> Target:
        """Raises unless this process has the plugins too, since it would else run something else unnoticed."""
        try:
            target = Target(self.target or "cpu")
        except (TargetError, PluginError) as error:
            self._require([entry.name for entry in self._plugins], error)
            raise TargetError(
                f"{this_worker()} cannot make the target '{self.target}'. {error} Register kinds and tags in a "
                "plugin, or on each worker with client.run."
            ) from error
        self._require(plugin_names(target), None)
        return target

    def _require(self, names: list[str], cause: Exception | None) -> None:
        for name, module, distribution in self._plugins:
            if name not in names or _is_loaded(module):
                continue
            plugins.load([name])
            if not _is_loaded(module):
                advice = " ".join(plugins.failures([name])) or f"Install {distribution} on every worker."
                raise PluginError(
                    f"{this_worker()} lacks the plugin {module!r} of the package {distribution}, which "
                    f"serves the target '{self.target or 'cpu'}'. {advice}",
                    name=module,
                ) from cause


def _is_loaded(module: str) -> bool:
    return module in sys.modules and plugins.error_of(module) is None
