"""What `explain` returns, and how it prints."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from genericfunc.origins import Location
from genericfunc.target import Target


@attrs.frozen
class Candidate:
    """An implementation, and why it would or would not run."""

    key: str | None
    """The key that it is registered under; None for the default."""
    name: str
    """What `unregister` knows it by."""
    function: Callable[..., Any]
    """The implementation itself."""
    location: Location
    """Where it is defined."""
    reason: str
    """Why it was chosen or passed over."""
    priority: int = 0
    """The priority that it was registered with."""


@attrs.frozen(repr=False)
class Explanation:
    """What a call would run. It prints as a table."""

    name: str
    """The name of the generic function."""
    target: Target | None
    """The current target, if there is one."""
    chosen: Candidate
    """What would run."""
    rejected: tuple[Candidate, ...]
    """Every other implementation."""
    warnings: tuple[str, ...]
    """A sentence for each of the target's plugins that failed or is switched off."""

    def __str__(self) -> str:
        if self.target is None:
            title = f"{self.name} with no target"
        else:
            title = f"{self.name} on {self.target} (keys: {', '.join(self.target.keys)})"
        rows = [("", "key", "implementation", "reason", "defined at"), _row("runs", self.chosen)]
        rows += [_row("", candidate) for candidate in self.rejected]
        return "\n".join([title, *table_lines(rows), *(f"warning: {warning}" for warning in self.warnings)])

    def __repr__(self) -> str:
        return str(self)


def _row(mark: str, candidate: Candidate) -> tuple[str, str, str, str, str]:
    return mark, candidate.key or "(default)", candidate.name, candidate.reason, str(candidate.location)


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
