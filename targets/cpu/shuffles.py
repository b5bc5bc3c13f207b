"""Loads and stores of lanes that lie at constant distances from each other, as whole vectors and shuffles."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from schedules import dtypes, loops
from schedules.loops import (
    ONE,
    TRUE,
    ZERO,
    Address,
    Buffer,
    Call,
    Const,
    Expr,
    Load,
    Polynomial,
    Var,
    constant,
)
from schedules.te import const

_MOST_VECTORS = 8  # That are shuffled into one.
_MEANINGS = {"quotient": "trunc_divide", "modulo": "fmod", "shr": "right_shift", "shl": "left_shift"}


def folded(value: Expr, point: Mapping[Var, Expr]) -> Expr:
    """A legalised index or condition with these values for its variables: a constant, if it has no others."""

    def foldable(node: Expr) -> Expr:
        if isinstance(node, Call) and node.op in _MEANINGS:
            return loops.call(_MEANINGS[node.op], node.dtype, *node.operands)
        return node

    return loops.rewrite(value, foldable, dict(point.items()))


def by_lane(value: Expr, lane: Var, lanes: Sequence[int]) -> dict[int, int]:
    """What an index or a condition comes to in each of these lanes. Empty if it depends on anything else."""
    if value.reads or value.variables != {lane}:
        return {}
    found = {at: folded(value, {lane: const(at)}) for at in lanes}
    is_known = all(isinstance(each, Const) for each in found.values())
    return {at: int(each) for at, each in found.items()} if is_known else {}


def length_of(buffer: Buffer) -> Expr | None:
    """How many elements can be read from its first to its last, gaps included. None if it may run backward."""
    if buffer.strides is None:
        return math.prod(buffer.shape, start=ONE)
    if not all(isinstance(stride, Const) and stride.value >= 0 for stride in buffer.strides):
        return None
    is_empty = any(size is ZERO for size in buffer.shape)
    return (
        ZERO
        if is_empty
        else (Polynomial.of(buffer.flat_index([size - 1 for size in buffer.shape])) + 1).expr()
    )


def load_masked(buffer: Buffer, first: Expr, mask: Expr, dtype: str) -> Expr:
    """Few CPUs can mask narrow lanes, so those are read whole wherever that stays within the array."""
    length = length_of(buffer)
    if dtypes.bits(dtype) >= 32 or not isinstance(length, Const):
        return Load(buffer, first, mask, dtype)
    is_within = (first >= 0) & (first <= length - dtypes.lanes(dtype))
    return Call("load_within", dtype, (Address(buffer, first), mask, is_within))


def load_shuffled(
    buffer: Buffer, base: Polynomial, offsets: Mapping[int, int], dtype: str, ranges: loops.Ranges
) -> Expr | None:
    """The elements at these offsets from `base`, by lane. Lanes that have none get any value."""
    count, low, high = dtypes.lanes(dtype), min(offsets.values()), max(offsets.values())
    if _is_half(dtype) and high - low + 1 >= 2 * count:
        whole = load_shuffled(buffer, base, offsets, dtypes.vector(dtypes.lane(dtype), 2 * count), ranges)
        return None if whole is None else _first_half(whole)
    last = high - (count - 1)  # The start of the vector that ends on the last element that is wanted.
    length = length_of(buffer)
    if last < low and (length is None or not ranges.is_nonnegative(base + last)):
        if length is None or not ranges.is_nonnegative(Polynomial.of(length) - base - (low + count)):
            bits = f"int{dtypes.bits(dtype)}"
            wanted = tuple(constant(-(low + lane <= high), bits) for lane in range(count))
            mask = Call("vector", dtypes.vector(bits, count), wanted)
            picks = {lane: (0, offset - low) for lane, offset in offsets.items()}
            return _picked([load_masked(buffer, (base + low).expr(), mask, dtype)], picks)
        last = low
    starts: list[int] = []
    for offset in sorted(offsets.values()):
        if not starts or offset >= starts[-1] + count:
            starts.append(min(offset, last))
    if len(starts) > min(_MOST_VECTORS, max(len(offsets) // 2, 2)):
        return None
    picks = {}
    for lane, offset in offsets.items():
        source = next(place for place, start in enumerate(starts) if offset < start + count)
        picks[lane] = source, offset - starts[source]
    return _picked([Load(buffer, (base + start).expr(), TRUE, dtype) for start in starts], picks)


def with_channels_unrolled(lanes: loops.For) -> loops.For:
    """Writes out the short loops in which each lane stores a run of elements, so that the stores stand together."""

    def unrolled(block: loops.Block) -> loops.Block:
        result: list[loops.Statement] = []
        for statement in block:
            match statement := statement.with_blocks(unrolled):
                case loops.For(variable, Const(start), Const(stop), body, "unrolled") if _is_scattered(
                    body, lanes
                ):
                    for trip in range(start, stop):
                        result += loops.replace(body, {variable: const(trip)})
                case _:
                    result.append(statement)
        return tuple(result)

    return attrs.evolve(lanes, body=unrolled(lanes.body))


def interleaved_stores(block: loops.Block, lanes: loops.For) -> dict[loops.Statement, list[loops.Store]]:
    """For each store that fills a run of memory together with others, all of them in the order of their places."""
    read = {node.buffer for node in loops.walk(*loops.expressions(block)) if isinstance(node, Load)}
    named = {let.variable for let in loops.statements(lanes.body) if isinstance(let, loops.Let)}
    stores = defaultdict(list)
    for statement in loops.statements(block):
        if isinstance(statement, loops.Store) and statement.buffer not in read:
            stores[statement.buffer].append(statement)
    found: dict[loops.Statement, list[loops.Store]] = {}
    for run in stores.values():
        run.sort(key=lambda store: Polynomial.of(store.index).terms.get((), 0))
        first = Polynomial.of(run[0].index)
        is_run = all(Polynomial.of(store.index) == first + place for place, store in enumerate(run))
        is_plain = not run[0].index.reads and named.isdisjoint(first.variables) and set(run) <= set(block)
        if 1 < len(run) == _step(run[0], lanes.variable) and is_run and is_plain:
            found.update(dict.fromkeys(run, run))
    return found


def store_interleaved(buffer: Buffer, first: Expr, channels: Sequence[Expr]) -> loops.Block:
    """Stores the first lane of each of `channels`, then the second of each, and so on."""
    count, number = dtypes.lanes(channels[0].dtype), len(channels)
    together = 2 if _is_half(channels[0].dtype) else 1
    sources = (
        [_joined(channels[at : at + together]) for at in range(0, number, together)]
        if together > 1
        else channels
    )
    stores = []
    for start in range(0, count * number, count * together):
        places = range(start, min(start + count * together, count * number))
        picks = {at - start: divmod(at % number * count + at // number, count * together) for at in places}
        value = _picked(sources, picks)
        value = value if len(places) == count * together else _first_half(value)
        stores.append(loops.Store(buffer, (Polynomial.of(first) + start).expr(), value))
    return tuple(stores)


def _is_half(dtype: str) -> bool:
    """Whether it fills half of the 16 bytes that one instruction shuffles, as the bytes beside floats do."""
    return dtypes.lanes(dtype) * dtypes.bits(dtype) == 64


def _joined(halves: Sequence[Expr]) -> Expr:
    words = tuple(Call("reinterpret", "uint64", (half,)) for half in (halves[0], halves[-1]))
    dtype = dtypes.vector(dtypes.lane(halves[0].dtype), 2 * dtypes.lanes(halves[0].dtype))
    return Call("reinterpret", dtype, (Call("vector", "uint64x2", words),))


def _first_half(whole: Expr) -> Expr:
    word = Call("lane", "uint64", (Call("reinterpret", "uint64x2", (whole,)), ZERO))
    return Call(
        "reinterpret", dtypes.vector(dtypes.lane(whole.dtype), dtypes.lanes(whole.dtype) // 2), (word,)
    )


def _step(store: loops.Store, lane: Var) -> int | None:
    line = Polynomial.of(store.index).linear_in(lane)
    return None if line is None else line[0].constant


def _is_scattered(body: loops.Block, lanes: loops.For) -> bool:
    statements = list(loops.statements(body))
    if not all(isinstance(statement, loops.Store | loops.If) for statement in statements):
        return False
    steps = (_step(store, lanes.variable) for store in statements if isinstance(store, loops.Store))
    return any(1 < (step or 0) <= _MOST_VECTORS for step in steps)


def _picked(sources: Sequence[Expr], picks: Mapping[int, tuple[int, int]]) -> Expr:
    """The vector that has, in each lane of `picks`, the given lane of the given source."""
    dtype, count = sources[0].dtype, dtypes.lanes(sources[0].dtype)
    number = f"uint{dtypes.bits(dtype)}"
    result, held = sources[0], {lane: at for lane, (source, at) in picks.items() if source == 0}
    for place in range(min(1, len(sources) - 1), len(sources)):  # A shuffle takes two vectors.
        held |= {lane: count + at for lane, (source, at) in picks.items() if source == place > 0}
        lanes = tuple(constant(held.get(lane, lane), number) for lane in range(count))
        result = Call(
            "permute", dtype, (result, sources[place], Call("vector", dtypes.vector(number, count), lanes))
        )
        held = {lane: lane for lane in held}
    return result
