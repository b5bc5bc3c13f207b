"""Writes to a graph's values, which never change: a write makes a new value of the whole array, and views follow it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from topi.core.aliasing import Aliases
from topi.core.arguments import Arguments, bits_of
from topi.core.operator import Operator
from topi.graph.ir.nodes import Value
from topi.ops.assignment import SOURCE, ViewCall, assign, through

Views = tuple[ViewCall, ...]


class Memory(Aliases):
    """`recording` makes calls go to the graph that these values belong to."""

    def __init__(self, recording: Callable[[], AbstractContextManager[object]]) -> None:
        super().__init__()
        self._recording = recording
        self._calls: dict[Value, tuple[Value, Operator, Arguments, int]] = {}
        """How each view was made."""
        self._twins: dict[Value, Value] = {}
        """For each value that a write has made, the tracer that it stands for."""

    def note_call(self, views: Sequence[Value], operator: Operator, call: Arguments) -> None:
        """These are surely views of the call's one array, so they can be made again."""
        self._calls.update((view, (call.arrays[0], operator, call, at)) for at, view in enumerate(views))

    def _views_of(self, tracer: Value) -> Views | None:
        """The calls that lead to it from its base. None if only a real call could tell whether one of them copies."""
        base, views = self.base_of(tracer), list[ViewCall]()
        while (tracer := self._twins.get(tracer, tracer)) is not base:
            if tracer not in self._calls:
                return None
            tracer, operator, call, output = self._calls[tracer]
            args, kwargs = call.rebuilt([SOURCE])
            views.append(ViewCall(operator, tuple(args), kwargs, output))
        return tuple(views[::-1])

    def latest(self, tracer: Any) -> Any:
        if self.is_stale(tracer) and (views := self._views_of(tracer)):
            with self._recording():
                self.stand_for(tracer, through(self.latest(self.base_of(tracer)), views))
        return super().latest(tracer)

    def write(self, tracer: Any, value: Any) -> None:
        views = self._views_of(tracer)
        if views:
            self._assign(tracer, value, views)
            self.stand_for(tracer, value)
        else:
            super().write(tracer, value)
        self._twins[value] = self._twins.get(tracer, tracer)

    def write_at(self, tracer: Any, value: Any, *selection: Any) -> None:
        """Writes the elements that arrays of indices pick. `selection` is as for `assign`."""
        if (views := self._views_of(tracer)) is None:
            self.write(tracer, assign(tracer, value, (), *selection))
        else:
            self._assign(tracer, value, views, *selection)

    def _assign(self, tracer: Value, value: Any, views: Views, *selection: Any) -> None:
        self.check_writable(tracer)
        base = self.base_of(tracer)
        super().write(base, whole := assign(base, value, views, *selection))
        self._twins[whole] = base

    def is_same(self, first: Any, second: Any) -> bool:
        if not isinstance(second, Value) or self.base_of(first) is not self.base_of(second):
            return False
        calls = [Arguments([self._views_of(tracer)], {}) for tracer in (first, second)]
        keys = [(call.form, *map(bits_of, call.numbers)) for call in calls]
        return calls[0].args[0] is not None and keys[0] == keys[1]
