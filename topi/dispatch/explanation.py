"""What `explain` and `trace` tell of an operator's call."""

from collections.abc import Callable, Mapping

import attrs

from genericfunc.explanation import Candidate, Explanation
from genericfunc.origins import name_of
from genericfunc.tracing import GenericCall
from schedules.ir.program import Extern, Program
from schedules.schedule.stage import Refusal
from targets.runtime.executable import Plan
from targets.tuning.records import Record
from topi.core.keys import DispatchKey
from topi.dispatch.choices import Choice
from topi.dispatch.launches import LaunchReport, launches_of

_LABEL = 10  # The width of the column of labels.


@attrs.frozen
class Copy:
    """An array that is moved for the call, from the device `source` to the device `destination`."""

    name: str
    source: str
    destination: str
    nbytes: int

    def __str__(self) -> str:
        return f"{self.name} from {self.source} to {self.destination} ({self.nbytes:,} bytes)"


@attrs.frozen(repr=False)
class OperatorExplanation(Explanation):
    """What a call of an operator runs. Print it for a summary, and `source` or `loops` for the code."""

    dispatch_key: DispatchKey
    choice: Choice | None = None
    """The implementation and the schedule that run, with the choices for the operators inside in its `inner`."""
    schedule: tuple[GenericCall, ...] = ()
    """The generic functions that arranged its loops, and the operators that it calls, in the order of their choice."""
    rejected_schedules: tuple[Candidate, ...] = ()
    """The schedules from `register_schedule` that lost."""
    refused_schedules: tuple[Refusal, ...] = ()
    """The faster generic schedules that its stages did not get, each with the reason and what to change."""
    copies: tuple[Copy, ...] = ()
    fallback: str | None = None
    """Why it leaves its target, if it does."""
    loops: Program | None = None
    """None if the result is a view, and nothing runs."""
    source: str = ""
    cached: bool = False
    """Whether there is nothing left to compile."""
    record: Record | None = None
    """The tuning record that chose, if one did."""
    _estimate: Callable[[], Mapping[str, float]] = attrs.field(default=dict, eq=False)
    _plan: Plan | None = attrs.field(default=None, eq=False)

    @property
    def launches(self) -> tuple[LaunchReport, ...]:
        """What the call launches on a GPU, in order. To know their resources, this compiles the kernels."""
        return launches_of(self._plan, may_compile=True)

    @property
    def estimates(self) -> Mapping[str, float]:
        """The cost model's seconds, by name, for what runs and for what competed with it on cost."""
        return self._estimate()

    @property
    def externs(self) -> tuple[str, ...]:
        """The steps that are calls of Python, and not generated kernels."""
        return tuple(
            step.label for step in (self.loops.steps if self.loops else ()) if isinstance(step, Extern)
        )

    def __str__(self) -> str:
        from targets.cost import spelled  # Importing topi does without the model.

        steps = dict.fromkeys(
            call.name if call.key is None else f"{call.name} [{call.key}: {name_of(call.implementation)}]"
            for call in self.schedule
        )
        choice = self.choice
        tree = choice.lines() if choice and (choice.inner or choice.schedule_key) else ()
        kernels = len(self.loops.kernels) if self.loops else 0
        state = "cached" if self.cached else "not compiled yet"
        code = f"{kernels} generated, in {len(self.source.splitlines())} lines; {state}"
        launches = launches_of(self._plan, may_compile=False)
        rows = {
            "key": str(self.dispatch_key),
            "fallback": self.fallback,
            "calls": "\n".ljust(_LABEL + 1).join(tree),
            "schedule": " > ".join(steps),
            "unused": "; ".join(
                f"{candidate.name} ({candidate.reason})" for candidate in self.rejected_schedules
            ),
            "refused": "\n".ljust(_LABEL + 1).join(map(str, self.refused_schedules)),
            "copies": "; ".join(map(str, self.copies)) or "none",
            "kernels": code if kernels else "none",
            "launches": "\n".ljust(_LABEL + 1).join(map(str, launches)),
            "externs": ", ".join(self.externs),
            "estimate": "; ".join(f"{name} {spelled(seconds)}" for name, seconds in self.estimates.items()),
            "tuned": self.record and _told(self.record, spelled(self.record.seconds)),
        }
        lines = [f"{name + ':':{_LABEL}}{text}" for name, text in rows.items() if text]
        return "\n".join([Explanation.__str__(self), *lines])


def _told(record: Record, time: str) -> str:
    knobs = "".join(f"{name}={value!r}, " for name, value in record.knobs.items())
    return f"{knobs}{time} at the shapes {record.shapes} ({record.origin})"


@attrs.frozen
class SparseConversion(GenericCall):
    """The record in a trace of the sparse matrices that a function under `jit` had to convert."""

    copies: tuple[Copy, ...]


@attrs.frozen
class OperatorCall(GenericCall):
    """The record of an operator's call in a trace. It also has every attribute of its `explanation`."""

    explanation: OperatorExplanation = attrs.field(repr=False)

    @property
    def chosen(self) -> Candidate:
        return self.explanation.chosen

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "explanation":
            raise AttributeError(name)
        return getattr(self.explanation, name)
