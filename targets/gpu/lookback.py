"""Hands the totals of a scan's tiles from block to block within one launch, so that the terms are read only once.

Each tile posts its own total, and the last of a group also posts the group's. A tile then joins those of the earlier
groups and of the earlier tiles in its own. That grouping is fixed, so floats get the same bits on every run. A block
waits only for blocks with lower numbers, which needs a device that starts them in order: the feature ``block_order``.
"""

from collections.abc import Sequence

from schedules import dtypes
from schedules.analysis import Monoid, ceil_div
from schedules.loops import MOST_BLOCKS, ZERO, Builder, Call, Expr, cast, select
from targets.gpu.blocks import Team, Total, bytes_of, scan_lanes, word_type


class Posts:
    """For `columns` scans of so many `tiles`. It adds the kernel that clears them, so make it before the scan's own."""

    def __init__(
        self, b: Builder, team: Team, monoid: Monoid, columns: Expr, tiles: Expr, wanted: Expr
    ) -> None:
        self._b, self._team, self._monoid, self._tiles = b, team, monoid, tiles
        self._words = bytes_of([part.dtype for part in monoid.identity]) // 4
        # A cell has one word of a total and the mark that it is there, so the two arrive together.
        shape = (select(wanted, columns, ZERO), tiles + tiles // team.threads, self._words)
        self._cells = b.temporary("posts", "uint64", shape)
        (count,) = self._cells.merged(0).shape
        blocks = b.size("blocks", ceil_div(count, team.threads), 0, MOST_BLOCKS)
        with b.grid("posts", blocks, team.threads) as (block, thread):
            at = block * team.threads + thread
            with b.when(at < columns * shape[1] * self._words):
                self._cells.merged(0)[at] = 0

    def exchange(self, column: Expr, tile: Expr, thread: Expr, total: Sequence[Expr]) -> Sequence[Expr]:
        """Posts this tile's total, and gives that of all before it. Every thread of the block must come here."""
        b, group = self._b, self._team.threads
        with b.when(thread == 0):
            self._post(column, tile, total)
        earlier = Total(b, "earlier", self._monoid)
        with b.when(thread < tile % group):
            earlier.set(self._awaited(column, tile // group * group + thread))
        with b.when(tile % group == group - 1):
            whole = self._monoid.join(self._joined(earlier, thread), total)
            with b.when(thread == 0):
                self._post(column, self._tiles + tile // group, whole)
        with b.loop("round", ceil_div(tile // group, group)) as trip:
            other = trip * group + group - 1 - thread  # The last threads seldom have a tile to wait for.
            with b.when(other < tile // group):
                earlier.append(self._awaited(column, self._tiles + other))
        return self._joined(earlier, thread)

    def _joined(self, own: Total, thread: Expr) -> Sequence[Expr]:
        return scan_lanes(self._b, self._team, self._monoid, own.parts, thread, self._team.threads)[1]

    def _post(self, column: Expr, at: Expr, total: Sequence[Expr]) -> None:
        words: list[Expr] = []
        for part in self._monoid.settled(total):
            bits = dtypes.bits(wide := word_type(part.dtype))
            held = Call("reinterpret", f"uint{bits}", (cast(part, wide),))
            words += [cast(held >> shift, "uint32") for shift in range(0, bits, 32)]
        for place, word in enumerate(words):
            self._b.call("post", self._cells.address(column, at, place), word, writes=self._cells)

    def _awaited(self, column: Expr, at: Expr) -> list[Expr]:
        words = self._b.local("posted", "uint32", max(self._words, 2))
        self._b.call(
            "await_posts", words.address(0), self._cells.address(column, at, 0), self._words, writes=words
        )
        total, place = list[Expr](), 0
        for part in self._monoid.identity:
            held: Expr = words[place]
            if (bits := dtypes.bits(wide := word_type(part.dtype))) == 64:
                held = cast(words[place + 1], "uint64") << 32 | cast(held, "uint64")
            total.append(cast(Call("reinterpret", wide, (held,)), part.dtype))
            place += bits // 32
        return total
