"""Sorts long rows stably, with one pass for each byte of the keys, from the least.

Each row is cut into parts, and a block takes a part. One kernel counts each part's digits, and a second sums the
counts of the parts before it. The third orders each tile by digit in shared memory, so that its entries go out in runs.
"""

import contextlib
from collections.abc import Iterator, Sequence

from schedules import te
from schedules.analysis import ceil_div, monoid_of
from schedules.loops import TRUE, ZERO, Array, Builder, Expr, cast, select
from targets.gpu.blocks import (
    BANKS,
    Team,
    Total,
    bytes_of,
    combining,
    index,
    masked,
    scan_lanes,
    shared_out,
    small_index,
)
from targets.gpu.entries import Entries

_DIGITS = 256
_ITEMS = (
    8  # Entries for each thread. Four bits count them, and so many words hold the counts of 16 half digits.
)
_USUAL_PARTS, _MOST_PARTS, _TILES_A_PART = 256, 1024, 8
_CHUNK = 16  # Parts whose counts one thread sums.
_HALF = 16  # Bits. A word holds two counts, or a digit above a slot.


class Radix:
    def __init__(self, b: Builder, team: Team, job: Entries, wanted: Expr) -> None:
        tables = 2 * _DIGITS * bytes_of([job.position_type])
        self.b, self.job, self.team = b, job, team.fitting(_ITEMS * (bytes_of(job.types) + 9), tables)
        self.rows, self.span = b.size("rows", select(wanted, job.rows, ZERO)), self.team.threads * _ITEMS
        self.tiles = ceil_div(job.length, self.span)
        blocks = te.minimum(te.maximum(job.rows * self.tiles // _TILES_A_PART, _USUAL_PARTS), _MOST_PARTS)
        self.each = b.size(
            "tiles", te.maximum(ceil_div(self.tiles, ceil_div(blocks, te.maximum(job.rows, 1))), 1), 1
        )
        self.parts = b.size("parts", te.maximum(ceil_div(self.tiles, self.each), 1), 1, _MOST_PARTS)
        self.chunks, self.passes = ceil_div(self.parts, _CHUNK), b.size("passes", job.key_bytes, 1, 8)
        shape = (te.minimum(self.passes - 1, 2), self.rows, job.length)
        self.between = [b.temporary("entries", dtype, shape) for dtype in job.types]
        self.counts = b.temporary("counts", job.position_type, (self.rows, self.parts, _DIGITS))
        self.sums = b.temporary("sums", job.position_type, (self.rows, self.chunks, _DIGITS))

    def write(self) -> None:
        b, blocks, threads = self.b, self.rows * self.parts, self.team.threads
        with b.repeat("pass", self.passes) as turn:
            with b.grid("count", blocks, threads) as (block, thread):
                self._count(turn, block // self.parts, block % self.parts, thread)
            width = min(threads, BANKS)
            with b.grid("sum", self.rows * self.chunks * (_DIGITS // width), width) as (block, thread):
                chunk, digit = (block * width + thread) // _DIGITS, (block * width + thread) % _DIGITS
                self._sum(chunk // self.chunks, chunk % self.chunks, digit)
            with b.grid("place", blocks, threads) as (block, thread):
                self._place(turn, block // self.parts, block % self.parts, thread)

    @contextlib.contextmanager
    def _tiles_of(self, part: Expr) -> Iterator[Expr]:
        """A loop that gives the first position of each."""
        with self.b.loop("tile", te.minimum(self.each, self.tiles - part * self.each)) as tile:
            yield (part * self.each + tile) * self.span

    def _load(self, turn: Expr, row: Expr, start: Expr, thread: Expr) -> tuple[list[Array], Array]:
        """A stripe of a tile's entries, and their digits. Past the row's end those are the greatest."""
        b, job = self.b, self.job
        held, digits = (
            [b.local("entry", dtype, _ITEMS) for dtype in job.types],
            b.local("digits", "uint32", _ITEMS),
        )
        for is_first in (True, False):
            with b.when(turn == 0 if is_first else turn > 0), b.loop("item", _ITEMS, "unrolled") as item:
                at = start + item * self.team.threads + thread
                again = [masked(array[(turn + 1) % 2, row, at], at < job.length) for array in self.between]
                for array, value in zip(
                    held, job.read(row, at, at < job.length) if is_first else again, strict=True
                ):
                    array[item] = value
        with b.loop("item", _ITEMS, "unrolled") as item:
            digit = cast(job.key([array[item] for array in held]) >> cast(turn * 8, job.key_type), "uint32")
            is_inside = start + item * self.team.threads + thread < job.length
            digits[item] = te.if_then_else(is_inside, digit & _DIGITS - 1, _DIGITS - 1)
        return held, digits

    def _count(self, turn: Expr, row: Expr, part: Expr, thread: Expr) -> None:
        b, threads = self.b, self.team.threads
        bins = b.shared("bins", "int32", _DIGITS)
        with shared_out(b, "digit", _DIGITS, thread, threads) as digit:
            bins[digit] = 0
        b.barrier()

        def add(digit: Expr, count: Expr) -> None:
            b.atomic("add", bins[digit], count)

        with combining(b, monoid_of("add", "int32"), "int32", add) as take, self._tiles_of(part) as start:
            digits = self._load(turn, row, start, thread)[1]
            with (
                b.loop("item", _ITEMS, "unrolled") as item,
                b.when(start + item * threads + thread < self.job.length),
            ):
                take(digits[item], te.const(1, "int32"))
        b.barrier()
        with shared_out(b, "digit", _DIGITS, thread, threads) as digit:
            self.counts[row, part, digit] = bins[digit]

    def _sum(self, row: Expr, chunk: Expr, digit: Expr) -> None:
        """Each count becomes the sum of those before it in its chunk."""
        b, dtype = self.b, self.job.position_type
        counts, total = b.local("counts", dtype, _CHUNK), b.local("total", dtype)
        with b.loop("part", _CHUNK, "unrolled") as own:
            counts[own] = masked(
                self.counts[row, chunk * _CHUNK + own, digit], chunk * _CHUNK + own < self.parts
            )
        total[()] = 0
        with b.loop("part", _CHUNK, "unrolled") as own, b.when(chunk * _CHUNK + own < self.parts):
            self.counts[row, chunk * _CHUNK + own, digit] = total[()]
            total[()] += counts[own]
        self.sums[row, chunk, digit] = total[()]

    def _offsets(self, row: Expr, part: Expr, thread: Expr) -> Array:
        """For each digit, where the part's first entry with it goes."""
        b, dtype, threads = self.b, self.job.position_type, self.team.threads
        offsets, adding = b.shared("offsets", dtype, _DIGITS), monoid_of("add", dtype)
        lesser = Total(b, "lesser", adding)
        with b.loop("round", _DIGITS // threads) as trip:
            digit, whole = trip * threads + thread, Total(b, "whole", adding)
            earlier = Total(b, "earlier", adding, [self.counts[row, part, digit]])
            with b.loop("chunk", self.chunks) as chunk:
                whole.append(count := [b.let("count", self.sums[row, chunk, digit])])
                earlier.append(count, chunk < part // _CHUNK)
            before, together = scan_lanes(b, self.team, adding, whole.parts, thread, threads)
            offsets[digit] = lesser.parts[0] + before[0] + earlier.parts[0]
            lesser.append(together)
        return offsets

    def _place(self, turn: Expr, row: Expr, part: Expr, thread: Expr) -> None:
        b, job, threads, span = self.b, self.job, self.team.threads, self.span
        offsets, shifts = self._offsets(row, part, thread), b.shared("shifts", job.position_type, _DIGITS)
        staged = [b.shared("entries", dtype, span + span // BANKS) for dtype in job.types]
        words = b.shared("words", "uint32", span + span // BANKS)

        def digit_at(slot: Expr) -> Expr:
            return small_index(masked(words[slot], (slot >= 0) & (slot < span)) >> _HALF)

        with self._tiles_of(part) as start:
            held, digits = self._load(turn, row, start, thread)
            with b.loop("item", _ITEMS, "unrolled") as item:
                slot = item * threads + thread
                slot += slot // BANKS  # Equal digits often lie a power of two apart.
                words[slot] = digits[item] << _HALF | cast(slot, "uint32")
                for array, own in zip(staged, held, strict=True):
                    array[slot] = own[item]
            b.barrier()
            self._order(words, thread)
            with b.loop("item", _ITEMS, "unrolled") as item:
                digit = digit_at(slot := item * threads + thread)
                with b.when((slot == 0) | (digit != digit_at(slot - 1))):
                    shifts[digit] = offsets[digit] - cast(slot, job.position_type)
            b.barrier()
            with (
                b.loop("item", _ITEMS, "unrolled") as item,
                b.when(start + item * threads + thread < job.length),
            ):
                digit = digit_at(slot := item * threads + thread)
                place = b.let("place", shifts[digit] + cast(slot, job.position_type))
                self._store(
                    turn, row, index(place), [b.let("entry", x[small_index(words[slot])]) for x in staged]
                )
                with b.when((slot == span - 1) | (digit != digit_at(slot + 1))):
                    offsets[digit] = place + 1
            b.barrier()

    def _store(self, turn: Expr, row: Expr, place: Expr, entry: Sequence[Expr]) -> None:
        b, job = self.b, self.job
        with b.when(turn < self.passes - 1):
            for array, value in zip(self.between, entry, strict=True):
                array[turn % 2, row, place] = value
        with b.when((turn == self.passes - 1) & (TRUE if job.count is job.length else place < job.count)):
            job.write(row, place, entry)

    def _order(self, words: Array, thread: Expr) -> None:
        """Orders a tile's words by each half of their digits in turn. They come padded, and leave with no gaps.

        Each thread counts its own words in a register. The counts, by half digit and then by thread, are scanned.
        """
        b, threads, adding = self.b, self.team.threads, monoid_of("add", "uint32")
        line = BANKS * _ITEMS
        counters = b.shared("counters", "uint32", -(-self.span // line) * (line + BANKS))

        def counter(at: Expr) -> Expr:
            """Free of conflicts both for a thread's own counters and for runs of neighbours."""
            return at // line * (line + BANKS) + at % line + at % line // BANKS

        with b.loop("half", 2) as half:
            own, ranks = b.local("own", "uint32", _ITEMS), b.local("ranks", "uint32", _ITEMS)
            tally = b.local("tally", "uint64")

            def half_digit(item: Expr) -> Expr:
                return own[item] >> cast(_HALF + 4 * half, "uint32") & 15

            def counted(value: Expr) -> Expr:
                return cast(tally[()] >> cast(4 * value, "uint64"), "uint32") & 15

            tally[()] = 0
            with b.loop("item", _ITEMS, "unrolled") as item:
                own[item] = words[thread * _ITEMS + item + thread * _ITEMS // BANKS]
                ranks[item] = counted(half_digit(item))
                tally[()] += te.const(1, "uint64") << cast(4 * half_digit(item), "uint64")
            with b.loop("value", _ITEMS, "unrolled") as value:
                counters[counter(value * threads + thread)] = (
                    counted(value) | counted(value + _ITEMS) << _HALF
                )
            b.barrier()
            sums, total = b.local("sums", "uint32", _ITEMS), Total(b, "total", adding)
            with b.loop("item", _ITEMS, "unrolled") as item:
                sums[item] = total.parts[0]
                total.append([counters[counter(thread * _ITEMS + item)]])
            (before,), (whole,) = scan_lanes(b, self.team, adding, total.parts, thread, threads)
            with b.loop("item", _ITEMS, "unrolled") as item:  # The upper counts follow all of the lower.
                counters[counter(thread * _ITEMS + item)] = sums[item] + before + (whole << _HALF)
            b.barrier()
            with b.loop("item", _ITEMS, "unrolled") as item:
                both = counters[counter(small_index(half_digit(item) & 7) * threads + thread)]
                slot = b.let(
                    "slot", (select(half_digit(item) < _ITEMS, both, both >> _HALF) & 0xFFFF) + ranks[item]
                )
                words[small_index(select(half == 0, slot + slot // BANKS, slot))] = own[item]
            b.barrier()
