"""Chooses how a GPU sorts rows of entries, by their length and by how many of each are wanted."""

from collections.abc import Callable, Sequence

from schedules import dtypes
from schedules.loops import FALSE, TRUE, Array, Builder, Const, Expr, cast
from targets.gpu.bitonic import Network
from targets.gpu.blocks import Team, current_team, index, masked
from targets.gpu.entries import Entries
from targets.gpu.limits import has_atomics
from targets.gpu.radix import Radix


def write_sort(b: Builder, team: Team, job: Entries, wanted: Expr = TRUE) -> None:
    """Adds the kernels of each method that the sizes may call for. Each call launches those of one."""
    network, wanted = Network.fitted(b, team, job), wanted & (job.count > 0)
    is_short = job.length <= network.longest
    is_few = FALSE if job.count is job.length else job.count <= network.most_selected
    if (suits := wanted & is_short) is not FALSE:
        network.sort(suits)
    if (suits := wanted & ~is_short & is_few) is not FALSE:
        network.select(suits)
    if (suits := wanted & ~is_short & ~is_few) is not FALSE:
        Radix(b, team, job, suits).write()


def can_sort() -> bool:
    """Whether `sort_rows` serves the current target, whose blocks must have threads, shared memory and atomics."""
    return has_atomics() and current_team() is not None


def sort_rows(
    b: Builder, x: Array, key: Callable[[Expr], Expr], values: Array | None, indices: Array | None
) -> None:
    """Writes the kernels that order each row of a matrix stably, by an unsigned `key` of each element.

    `values` and `indices` get the first elements of each row, and their positions: as many as they have room for.
    """
    team = current_team()
    assert team is not None
    write_sort(b, team, _Elements(x, key, values, indices))


class _Elements(Entries):
    def __init__(
        self, x: Array, key: Callable[[Expr], Expr], values: Array | None, indices: Array | None
    ) -> None:
        self._x, self._key, self._outputs = x, key, (values, indices)
        (self.rows, self.length), bits = x.shape, dtypes.bits(key(x[0, 0]).dtype)
        self.count = next(output.shape[1] for output in self._outputs if output is not None)
        self.key_type, self.key_bytes = f"uint{max(bits, 32)}", index(bits // 8)
        self.position_type = (
            "int32" if isinstance(self.length, Const) and self.length.value < 2**30 else "int64"
        )
        self.value_types, self.has_position = [x.dtype], indices is not None

    def read(self, row: Expr, position: Expr, where: Expr) -> Sequence[Expr]:
        return [masked(self._x[row, position], where), cast(position, self.position_type)][: len(self.types)]

    def key(self, entry: Sequence[Expr]) -> Expr:
        return cast(self._key(entry[0]), self.key_type)

    def write(self, row: Expr, place: Expr, entry: Sequence[Expr]) -> None:
        for output, value in zip(self._outputs, entry, strict=False):
            if output is not None:
                output[row, place] = value
