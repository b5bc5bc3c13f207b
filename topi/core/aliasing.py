"""Assignment to tracers, whose values never change: which share memory, and what each stands for by now.

``y += 1`` records a new value, which `y` stands for from then on under all of its names. Other views of that memory
become stale. A graph takes them again (`topi.graph.ir.memory`), and to a gradient using one is an error.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from topi.errors import CaptureError


class WriteError(CaptureError):
    """A write cannot be recorded. `jit` then runs the function as it stands."""


class Aliases:
    """The views and writes of one capture or differentiation. Tracers are told apart by their identity."""

    def __init__(self) -> None:
        self.scalars: set[Any] = set()
        """The tracers for which NumPy would have a scalar, which ``+=`` replaces and does not change."""
        self.frozen = Counter[Any]()
        """The bases whose memory someone else has too: the caller, or a gradient that is not yet taken."""
        self._bases: dict[Any, Any] = {}
        self._latest: dict[Any, Any] = {}
        self._writes = Counter[Any]()
        self._seen = Counter[Any]()
        """How many writes to its base each tracer has seen."""

    def base_of(self, tracer: Any) -> Any:
        return self._bases.get(tracer, tracer)

    def note_views(self, views: Sequence[Any], sources: Sequence[Any]) -> None:
        if len(sources) > 1:
            self.frozen.update([*views, *map(self.base_of, sources)])
            return
        base = self.base_of(sources[0])
        for view in views:
            self._bases[view], self._seen[view] = base, self._writes[base]

    def note_scalar(self, tracer: Any) -> None:
        self.scalars.add(tracer)
        self._bases.pop(tracer, None)
        self._seen.pop(tracer, None)

    def is_stale(self, tracer: Any) -> bool:
        """Whether its memory has been written through another tracer since it was made."""
        return bool(self._writes) and self._seen[tracer] != self._writes[self.base_of(tracer)]

    def is_written(self, base: Any) -> bool:
        return bool(self._writes[base])

    def is_same(self, first: Any, second: Any) -> bool:
        """Whether the two are sure to be the same elements of one memory."""
        return first is second

    def latest(self, tracer: Any) -> Any:
        if self.is_stale(tracer):
            tracer._refuse(
                "it does not see the assignment to an array that shares its memory",
                "Write y = y + x there, or take the view afterwards.",
                WriteError,
            )
        return self._latest.get(tracer, tracer)

    def check_writable(self, tracer: Any) -> None:
        if self.frozen[self.base_of(tracer)]:
            tracer._refuse(
                "it cannot be changed in place: its memory comes from outside, or is needed for a gradient",
                "Write y = y + x, and return the result. In a loop, make it a part of the state.",
                WriteError,
            )

    def write(self, tracer: Any, value: Any) -> None:
        """`value` is a new tracer, which `tracer` stands for from now on."""
        self.check_writable(tracer)
        self._writes[self.base_of(tracer)] += 1
        self.stand_for(tracer, value)

    def stand_for(self, tracer: Any, value: Any) -> None:
        base = self.base_of(tracer)
        self._latest[tracer], self._bases[value] = value, base
        self._seen[tracer] = self._seen[value] = self._writes[base]
