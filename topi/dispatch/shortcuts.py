"""The first cache for calls on a device library's own arrays, which C cannot read."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from targets.runtime.executable import Launch
from targets.runtime.shortcuts import Shortcut
from topi.core.operator import in_progress
from topi.dispatch.implementations import pack
from topi.dispatch.prepared import PreparedCall
from topi.dispatch.variants import keep

_MOST = 512
_PLAIN = frozenset({int, bool, str, type(None)})


class Shortcuts:
    """Serves calls whose arrays are positional, and whose other arguments are plain values."""

    def __init__(self) -> None:
        self.array_type: type | None = None
        self._signature: Callable[[Any], Hashable] = hash
        self._known: dict[Hashable, tuple[Shortcut, int, type | None, PreparedCall | None]] = {}

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The call's result; None if it has to go the long way."""
        arrays: list[Any] = []
        found = self._known.get(self._key(args, kwargs, arrays))
        if found is None or in_progress.get():
            return None
        shortcut, outputs, container, guarded = found
        if guarded is not None and not guarded.holds():
            return None
        first = len(arrays)
        done = shortcut(arrays)
        return done and (done[first] if container is None else pack(container, done[first : first + outputs]))

    def learn(self, ready: PreparedCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """From a call that has just gone the long way."""
        kind, work, plan = ready.home.shortcut, ready.work, ready.work.plan
        if (
            kind is None
            or plan is None
            or ready.device is not ready.home
            or ready.fallback
            or in_progress.get()
        ):
            return
        launches = [step for step in plan.steps if isinstance(step, Launch) and not step.may_fault]
        made = [*work.outputs, *((shape, dtype, None) for shape, dtype in plan.temporaries)]
        if not launches or len(launches) < len(plan.steps) or any(0 in shape for shape, _, _ in made):
            return
        if self.array_type is None:
            self._signature, self.array_type = kind.signature, kind.array_type
        if self.array_type is kind.array_type and (key := self._key(args, kwargs, [])) is not None:
            shortcut = kind(ready.home, plan.executable.kernels_on(ready.home), launches, made)
            entry = (
                shortcut,
                len(work.outputs),
                work.compiled.results.container,
                ready if ready.checks else None,
            )
            self._known.pop(key, None)
            keep(self._known, key, entry, _MOST)

    def _key(self, args: Sequence[Any], kwargs: Mapping[str, Any], arrays: list[Any]) -> Hashable:
        parts: list[Hashable] = [tuple(kwargs)]
        for value in args:
            if type(value) is self.array_type:
                arrays.append(value)
                parts.append(self._signature(value))
            else:
                parts.append(_spelled(value))
        if kwargs:
            parts += map(_spelled, kwargs.values())
        return tuple(parts) if arrays and None not in parts else None


def _spelled(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind is tuple and all(type(each) is int for each in value):
        return kind, value
    return value.hex() if kind is float else (kind, value) if kind in _PLAIN else None
