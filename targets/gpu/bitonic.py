"""Sorts in shared memory with a bitonic network: short rows whole, and long ones for their first few entries.

The network orders pairs of a key and a position. No two are equal, so the result is that of a stable sort.
"""

from collections.abc import Callable

import attrs

from schedules import te
from schedules.analysis import ceil_div
from schedules.loops import TRUE, ZERO, Array, Builder, Const, Expr, cast, select
from targets.gpu.blocks import BANKS, ENOUGH_BLOCKS, Team, bytes_of, index, shared_out, small_index
from targets.gpu.entries import Entries

_ITEMS = 8  # The most slots for each thread.
_MOST_PARTS = 512
_ROUNDS_A_PART = 32  # With more, further parts save more than their candidates cost.

_Pair = tuple[Expr, Expr]


def _levels(size: Expr, most: int) -> Expr:
    """The exponent of the least power of two that is no less than `size`, or than `most`."""
    return sum((index(size > 1 << level) for level in range(most.bit_length() - 1)), start=ZERO)


def _power(size: Expr, most: int) -> Expr:
    """That power."""
    return sum((index(size > 1 << level) * (1 << level) for level in range(most.bit_length() - 1)), index(1))


@attrs.frozen
class Network:
    b: Builder
    team: Team
    job: Entries

    @classmethod
    def fitted(cls, b: Builder, team: Team, job: Entries) -> "Network":
        held = [job.position_type] if job.count is not job.length else ["int32", *job.value_types]
        return cls(b, team.fitting(_ITEMS * bytes_of([job.key_type, *held])), job)

    @property
    def longest(self) -> int:
        """The longest row that `sort` takes."""
        return self.team.threads * _ITEMS

    @property
    def most_selected(self) -> int:
        """The most entries of a row that `select` finds."""
        return self.team.threads

    def sort(self, wanted: Expr) -> None:
        """A block takes one row, or several if they are too short to give each thread a pair."""
        b, job, threads, longest = self.b, self.job, self.team.threads, self.longest
        padded = b.size("padded", _power(job.length, longest), 1, longest)
        slots = b.size("slots", te.maximum(padded, 2 * threads), 2 * threads, longest)
        together = b.size("rows", slots // padded, 1, 2 * threads)
        levels, kept = b.size("levels", _levels(job.length, longest), 0, 16), self._kept_levels(longest)
        blocks = select(wanted, ceil_div(job.rows, together), ZERO)
        with b.grid("network", blocks, threads) as (block, thread):
            held = self._slots(size := int(slots) if isinstance(slots, Const) else longest, "int32")
            # If all are wanted, they are gathered from here and not from global memory.
            values = [b.shared("values", dtype, size) for dtype in job.value_types if job.count is job.length]
            with shared_out(b, "slot", slots, thread, threads) as slot:
                row, position = block * together + slot // padded, slot % padded
                is_inside = (row < job.rows) & (position < job.length)
                entry = [b.let("entry", value) for value in job.read(row, position, is_inside)]
                held[0][slot], held[1][slot] = select(is_inside, job.key(entry), self._last()[0]), position
                for array, value in zip(values, entry, strict=False):
                    array[slot] = value
            self._run(held, thread, slots, levels, kept)
            with shared_out(b, "slot", slots, thread, threads) as slot:
                row, place = block * together + slot // padded, slot % padded
                with b.when((row < job.rows) & (place < job.count)):
                    position = small_index(held[1][slot])
                    found = [
                        *(array[slot - place + position] for array in values),
                        cast(position, job.position_type),
                    ]
                    job.write(
                        row, place, found[: len(job.types)] if values else job.read(row, position, TRUE)
                    )

    def select(self, wanted: Expr) -> None:
        """A block streams a row past the best so far. Few rows are cut into parts, whose best are then streamed."""
        b, job, threads, most = self.b, self.job, self.team.threads, self.most_selected
        best = b.size("best", _power(te.maximum(job.count, BANKS), most), 1, most)
        rounds = ceil_div(job.length, self.longest - best)
        asked = te.minimum(
            _MOST_PARTS // te.maximum(job.rows, 1), te.maximum(rounds // _ROUNDS_A_PART, ENOUGH_BLOCKS)
        )
        each = te.maximum(ceil_div(rounds, select(job.rows < ENOUGH_BLOCKS, asked, index(1))), 1)
        span = b.size("span", each * (self.longest - best), 1)
        parts = b.size("parts", te.maximum(ceil_div(rounds, each), 1), 1, _MOST_PARTS)
        cut = select(wanted & (parts > 1), job.rows, ZERO)
        types = () if cut is ZERO else (job.key_type, job.position_type)
        found = [b.temporary("candidates", dtype, (cut, parts * best)) for dtype in types]
        if found:
            with b.grid("candidates", cut * parts, threads) as (block, thread):
                row, start = block // parts, block % parts * span
                size = te.minimum(span, job.length - start)
                held = self._stream(thread, best, size, lambda at: self._pair(row, start + at, at < size))
                with b.when(thread < best):
                    for array, own in zip(found, held, strict=True):
                        array[row, block % parts * best + thread] = own[thread]

        with b.grid("select", select(wanted, job.rows, ZERO), threads) as (row, thread):

            def source(at: Expr) -> _Pair:
                key, position = b.local("key", job.key_type), b.local("position", job.position_type)
                key[()], position[()] = self._pair(row, at, (parts == 1) & (at < job.length))
                if found:
                    with b.when((parts > 1) & (at < parts * best)):
                        key[()], position[()] = (array[row, at] for array in found)
                return key[()], position[()]

            held = self._stream(
                thread, best, b.size("size", select(parts > 1, parts * best, job.length)), source
            )
            with b.when(thread < job.count):
                job.write(row, thread, job.read(row, index(held[1][thread]), TRUE))

    def _kept_levels(self, most: int) -> Expr:
        """Runs that are shorter than the banks are wide would clash in them once they lie apart."""
        return self.b.size("kept", _levels(te.maximum(self.job.count, BANKS), most), 0, 16)

    def _slots(self, size: int, position_type: str) -> tuple[Array, Array]:
        return self.b.shared("keys", self.job.key_type, size), self.b.shared("positions", position_type, size)

    def _last(self) -> _Pair:
        """A pair that comes after all others."""
        return te.max_value(self.job.key_type), te.max_value(self.job.position_type)

    def _pair(self, row: Expr, position: Expr, where: Expr) -> _Pair:
        job, last = self.job, self._last()
        key = job.key(job.read(row, position, where))
        return select(where, key, last[0]), select(where, cast(position, job.position_type), last[1])

    def _stream(
        self, thread: Expr, best: Expr, size: Expr, source: Callable[[Expr], _Pair]
    ) -> tuple[Array, Array]:
        """Leaves the first `best` of so many pairs in the first slots. `source` pads past `size`."""
        b, threads, longest = self.b, self.team.threads, self.longest
        held, kept = self._slots(longest, self.job.position_type), self._kept_levels(self.most_selected)
        with b.when(thread < best):
            held[0][thread], held[1][thread] = self._last()
        with b.loop("round", ceil_div(size, longest - best)) as trip:
            with (
                b.loop("item", _ITEMS, "unrolled") as item,
                b.when((slot := item * threads + thread) >= best),
            ):
                held[0][slot], held[1][slot] = source(trip * (longest - best) + slot - best)
            self._run(held, thread, index(longest), index(longest.bit_length() - 1), kept)
        return held

    def _run(self, held: tuple[Array, Array], thread: Expr, slots: Expr, levels: Expr, kept: Expr) -> None:
        """Each level merges neighbouring runs. Once they are ``2 ** kept`` long, it drops the later half of a merge."""
        b, threads, one = self.b, self.team.threads, te.const(1, "uint32")

        def word(value: Expr) -> Expr:
            return cast(value, "uint32")

        b.barrier()
        with b.loop("level", levels) as level, b.loop("step", te.minimum(level, kept) + 1) as step:
            # The first step mirrors one run against the other, and each later one halves the distance.
            run = te.minimum(level, kept)
            pairs = word(select(step == 0, run, te.minimum(level, kept - 1)))
            with b.loop("round", slots // (2 * threads)) as trip:
                pair, distance = word(trip * threads + thread), one << word(run - step)
                own, base = pair & (one << pairs) - 1, pair >> pairs << word(level + 1)
                with b.when(base < word(slots)):
                    lower = base + own + (own & ~(distance - 1))
                    upper = select(
                        step == 0, base + (one << word(level)) + distance - 1 - own, lower + distance
                    )
                    self._exchange(held, thread, lower, upper)
            b.barrier()

    def _exchange(self, held: tuple[Array, Array], thread: Expr, lower: Expr, upper: Expr) -> None:
        """Half of a warp starts with the upper slot, so that each access finds the banks all different."""
        b, is_turned = self.b, (thread + 8) // 16 % 2 == 1
        ends = (select(is_turned, upper, lower), select(is_turned, lower, upper))
        one, other = (small_index(b.let("slot", end)) for end in ends)
        mine, theirs = ([b.let("held", array[at]) for array in held] for at in (one, other))
        is_before = (mine[0] < theirs[0]) | ((mine[0] == theirs[0]) & (mine[1] < theirs[1]))
        with b.when(is_before == is_turned):
            for array, own, their in zip(held, mine, theirs, strict=True):
                array[one], array[other] = their, own
