"""What `explain` returns, and how it prints."""

from collections.abc import Callable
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
    """As it was registered."""


@attrs.frozen(repr=False)
class Explanation:
    """What a call would run. It prints as a table."""

    name: str
    """That of the generic function."""
    target: Target | None
    """The current one, if any."""
    chosen: Candidate
    """What would run."""
    rejected: tuple[Candidate, ...]
    """Every other implementation."""
    warnings: tuple[str, ...]
    """Of the target's plugins that failed or are switched off."""

    def __str__(self) -> str:
        if self.target is None:
            title = f"{self.name} with no target"
        else:
            title = f"{self.name} on {self.target} (keys: {', '.join(self.target.keys)})"
        rows = [("", "key", "implementation", "reason", "defined at"), _row("runs", self.chosen)]
        rows += [_row("", candidate) for candidate in self.rejected]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([title, *table, *(f"warning: {warning}" for warning in self.warnings)])

    def __repr__(self) -> str:
        return str(self)


def _row(mark: str, candidate: Candidate) -> tuple[str, str, str, str, str]:
    return mark, candidate.key or "(default)", candidate.name, candidate.reason, str(candidate.location)
