"""What the threads of a block do together in written kernels: share out a loop, scan their totals, add atomically."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs

from schedules import dtypes, te
from schedules.analysis import Monoid, ceil_div
from schedules.loops import TRUE, Builder, Expr, Load, cast, select
from targets import facts
from targets.gpu.tiling import power_of_two

ENOUGH_BLOCKS = 128
"""About as many as a large card has multiprocessors. It is fixed, since it decides how floats are grouped."""
LONGEST_IN_ORDER = 128
"""The terms that one thread takes by itself. Up to here, a total of floats is not compensated either."""
BANKS = 32
_THREADS = 256
_LEAST_THREADS, _LEAST_SHARED = 16, 1 << 14
_RADIX = 8  # Accumulators that a thread reads from shared memory after one barrier.


@attrs.frozen
class Team:
    """What a block may have."""

    threads: int
    """A power of two."""
    warp: int
    """How many threads exchange values by shuffles."""
    shared_bytes: int

    def fitting(self, bytes_a_thread: int, fixed: int = 0) -> "Team":
        """With few enough threads for each to have so much shared memory, beside their paddings and their scans."""
        room = (self.shared_bytes - fixed) // (bytes_a_thread * 17 // 16 + 32)
        threads = min(self.threads, power_of_two(room))
        return attrs.evolve(self, threads=threads, warp=self.warp if threads >= self.warp else 1)


def current_team() -> Team | None:
    """That of the current target. None if its blocks are too small to be worth working together."""
    limits = facts()
    if limits.max_num_threads < _LEAST_THREADS or limits.max_shared_memory_per_block < _LEAST_SHARED:
        return None
    threads = min(_THREADS, power_of_two(limits.max_num_threads))
    warp = limits.thread_warp_size if "shuffle" in limits.features else 1
    return Team(threads, warp, limits.max_shared_memory_per_block).fitting(0)


def index(value: Expr | int) -> Expr:
    """A number, or an integer from data, as an index."""
    return cast(value, dtypes.INDEX) if isinstance(value, Expr) else te.const(value)


def small_index(value: Expr) -> Expr:
    """The low 16 bits of an integer from data, as an index that needs no wide arithmetic."""
    return index(cast(value, "uint16"))


def masked(element: Load, where: Expr) -> Expr:
    """The element `where` it may be read, and elsewhere zero."""
    return Load(element.buffer, element.index, where)


def word_type(dtype: str) -> str:
    """The type of at least 32 bits in which threads exchange values of `dtype`."""
    return dtypes.widened(dtype) if dtypes.is_float(dtype) or dtypes.bits(dtype) >= 32 else "int32"


def bytes_of(types: Sequence[str]) -> int:
    """Of one word of each type."""
    return sum(dtypes.bits(word_type(dtype)) // 8 for dtype in types)


@contextlib.contextmanager
def shared_out(b: Builder, name: str, count: Expr | int, thread: Expr, threads: int) -> Iterator[Expr]:
    """A loop whose trips go to the threads in turn."""
    with b.loop(f"{name}.round", ceil_div(count, threads)) as trip, b.when(trip * threads + thread < count):
        yield trip * threads + thread


class Total:
    """A total that a thread keeps in registers."""

    def __init__(self, b: Builder, name: str, monoid: Monoid, start: Sequence[Expr] | None = None) -> None:
        self._b, self._monoid = b, monoid
        self._cells = [b.local(name, part.dtype) for part in start or monoid.identity]
        self.parts: Sequence[Expr] = [cell[()] for cell in self._cells]
        for cell, part in zip(self._cells, start or monoid.identity, strict=True):
            cell[()] = part

    def set(self, parts: Sequence[Expr]) -> None:
        """`parts` may read the old ones."""
        held = [self._b.let("next", part) for part in parts] if len(parts) > 1 else parts
        for cell, part in zip(self._cells, held, strict=True):
            cell[()] = part

    def append(self, later: Sequence[Expr], where: Expr = TRUE) -> None:
        self._join(self.parts, later, where)

    def prepend(self, earlier: Sequence[Expr], where: Expr = TRUE) -> None:
        self._join(earlier, self.parts, where)

    def _join(self, earlier: Sequence[Expr], later: Sequence[Expr], where: Expr) -> None:
        joined = self._monoid.join(earlier, later)
        self.set([select(where, new, old) for new, old in zip(joined, self.parts, strict=True)])


def scan_lanes(
    b: Builder, team: Team, monoid: Monoid, own: Sequence[Expr], thread: Expr, lanes: int, stride: int = 1
) -> tuple[Sequence[Expr], Sequence[Expr]]:
    """The total of the lanes before this one, and that of all. Every thread of the block must come here.

    So many threads, `stride` apart, are the lanes of one group. Both are powers of two.
    """
    before, whole = Total(b, "before", monoid), Total(b, "whole", monoid, own)
    distance, end, rounds = stride, lanes * stride, 0
    while distance < min(end, team.warp):
        theirs = [cast(b.shuffle(cast(x, word_type(x.dtype)), distance), x.dtype) for x in whole.parts]
        before.prepend(theirs, thread // distance % 2 == 1)
        whole.append(theirs)
        distance *= 2
    while distance < end:
        radix, leaders = min(_RADIX, end // distance), team.threads // distance * stride
        posts = [b.shared("totals", word_type(part.dtype), leaders) for part in own]
        if rounds == 0 and distance * radix == end:
            b.barrier()  # In a loop, no other round's barrier follows the last trip's reads.
        with b.when(thread % distance < stride):
            for post, part in zip(posts, whole.parts, strict=True):
                post[thread // distance * stride + thread % stride] = cast(part, post.dtype)
        b.barrier()
        whole.set(monoid.identity)
        earlier = Total(b, "earlier", monoid)
        with b.loop("other", radix, "unrolled") as other:
            with b.when(other == thread // distance % radix):
                earlier.set(whole.parts)
            at = (thread // (distance * radix) * radix + other) * stride + thread % stride
            whole.append([cast(post[at], part.dtype) for post, part in zip(posts, own, strict=True)])
        before.prepend(earlier.parts)
        distance, rounds = distance * radix, rounds + 1
    return before.parts, whole.parts


@contextlib.contextmanager
def combining(
    b: Builder, monoid: Monoid, key_type: str, flush: Callable[[Expr, Expr], None]
) -> Iterator[Callable[[Expr, Expr], None]]:
    """Gives a function that takes a key and a term, and passes each run of equal keys to `flush` as one total.

    Atomics on one address take turns, so keys that are mostly the same would crawl. A negative key is skipped.
    """
    total = Total(b, "run", monoid)
    last = b.local("run.key", key_type)
    last[()] = -1

    def take(key: Expr, term: Expr) -> None:
        with b.when(cast(key, key_type) != last[()]):
            with b.when(last[()] >= 0):
                flush(index(last[()]), total.parts[0])
            last[()] = key
            total.set(monoid.identity)
        total.append([term])

    yield take
    with b.when(last[()] >= 0):
        flush(index(last[()]), total.parts[0])
