"""What was in scope at a call, which decides how its tasks run, whatever is in scope when they are computed."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from genericfunc import PluginError, Target, TargetError, plugins, scope
from genericfunc.keys import canonical
from genericfunc.target import plugin_names
from topi.cluster.overrides import CapturedOverrides
from topi.cluster.serialization import this_worker
from topi.dispatch.fallback import fallback, policy_in_scope

_OWN_PACKAGES = ("genericfunc", "schedules", "targets", "topi")


@attrs.frozen
class TaskContext:
    """A target as text, which says no more of the hardware than the user did, and the plugins that served it."""

    target: str | None
    plugins: tuple[tuple[str, str, str], ...]
    """For each plugin, the name that it serves, its module and its distribution."""
    policy: Any
    """The policy for falling back to the CPU."""
    overrides: CapturedOverrides

    @staticmethod
    def of(target: Target | None) -> TaskContext:
        names = plugin_names(target or Target("cpu"))
        serving = sorted(
            (canonical(entry.name), entry.module, entry.distribution)
            for entry in plugins.entries()
            if canonical(entry.name) in names and _is_loaded(entry.module)
        )
        packages = {*_OWN_PACKAGES, *(module.partition(".")[0] for _, module, _ in serving)}
        return TaskContext(
            target and str(target), tuple(serving), policy_in_scope(), CapturedOverrides(packages)
        )

    def __dask_tokenize__(self) -> str:
        return repr(self)

    def run(self, function: Callable[..., object], *args: object) -> object:
        """Calls it in a fresh context, since Dask's local schedulers pass on that of ``compute``. Traces stay."""
        traces = scope.active_traces()

        def isolated() -> object:
            scope.set_traces(traces)
            with self.entered():
                return function(*args)

        return contextvars.Context().run(isolated)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Raises unless this process has the plugins too, since it would else run something else unnoticed."""
        try:
            target = Target(self.target or "cpu")
        except (TargetError, PluginError) as error:
            self._require([name for name, _, _ in self.plugins], error)
            raise TargetError(
                f"{this_worker()} cannot make the target '{self.target}'. {error} Register kinds and tags in a "
                "plugin, or on each worker with client.run."
            ) from error
        self._require(plugin_names(target), None)
        with (
            self.overrides.entered(),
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
                        f"{this_worker()} lacks the plugin {module!r} of the package {distribution}, which "
                        f"serves the target '{self.target or 'cpu'}'. {advice}",
                        name=module,
                    ) from cause


def _is_loaded(module: str) -> bool:
    return module in sys.modules and plugins.error_of(module) is None
