"""What tuning tells of its candidates."""

from collections.abc import Hashable, Mapping

import attrs

from genericfunc import Target
from targets.cost import spelled


@attrs.frozen(kw_only=True)
class Trial:
    """One candidate: an implementation, with a value for each knob that it met."""

    implementation: str
    """``definition``, or an override's key and name."""
    knobs: Mapping[str, Hashable]
    """The value of each knob, by its name."""
    estimate: float | None = None
    """The cost model's estimate, in seconds."""
    seconds: float | None = None
    """The measured time, or None if it was dropped."""
    problem: str | None = None
    """Why it was dropped, if it was."""

    def __str__(self) -> str:
        name = " ".join([self.implementation, *(f"{key}={value!r}" for key, value in self.knobs.items())])
        if self.seconds is None:
            return f"{'dropped':>9}  {name}: {self.problem}"
        return f"{spelled(self.seconds):>9}  {name} (estimated at {spelled(self.estimate or 0)})"


@attrs.frozen(kw_only=True, repr=False)
class Report:
    """Print it for a table. The first of `trials` is what runs untuned."""

    operator: str
    target: Target
    trials: tuple[Trial, ...]
    best: Trial | None
    """What was recorded; None if no candidate that may run was right."""
    kept_in: str | None
    """The file that holds the record."""

    @property
    def dropped(self) -> tuple[Trial, ...]:
        """The trials that were wrong, or that failed."""
        return tuple(trial for trial in self.trials if trial.problem is not None)

    def __str__(self) -> str:
        rows = [
            f"{'best' if trial is self.best else 'untuned' if trial is self.trials[0] else '':8}{trial}"
            for trial in self.trials
        ]
        last = "Nothing was recorded." if self.kept_in is None else f"Recorded in {self.kept_in}."
        return "\n".join([f"{self.operator} on {self.target}", *rows, last])

    __repr__ = __str__
