"""What the kernels that sort are given: rows of entries, to be read, ordered by an unsigned key, and written."""

import abc
from collections.abc import Sequence

from schedules.loops import Expr


class Entries(abc.ABC):
    """A method may add statements. An entry is a few values that move together."""

    rows: Expr
    length: Expr
    count: Expr
    """How many of the first in each row are wanted."""
    value_types: Sequence[str]
    has_position: bool
    """Whether an entry's position in the input follows its values."""
    key_type: str
    """``uint32`` or ``uint64``."""
    key_bytes: Expr
    """How many of a key's low bytes are in use."""
    position_type: str
    """A signed integer whose greatest value is above every position in a row."""

    @property
    def types(self) -> list[str]:
        """Of an entry's parts."""
        return [*self.value_types, *[self.position_type] * self.has_position]

    @abc.abstractmethod
    def read(self, row: Expr, position: Expr, where: Expr) -> Sequence[Expr]:
        """The entry at a position of the input. It must read only `where` it may."""

    @abc.abstractmethod
    def key(self, entry: Sequence[Expr]) -> Expr:
        """What orders it. Entries with equal keys keep their order."""

    @abc.abstractmethod
    def write(self, row: Expr, place: Expr, entry: Sequence[Expr]) -> None:
        """Puts it at its place in the result."""
