"""Loads with a position for each lane. Those are counted in 32 bits, and narrow elements are read a word at a time."""

from schedules import dtypes, loops
from schedules.loops import TRUE, ZERO, Address, Buffer, Call, Expr, Load, Polynomial, Var, cast, constant
from targets.cpu.shuffles import length_of

_MOST_BYTES = 2**31 - 1
_MOST_SIZE = 2**30  # So that a size plus a small number still fits.


def loads_in(roots: list[Expr]) -> list[Load]:
    return [node for node in loops.walk(*roots, skip=lambda node: not node.reads) if isinstance(node, Load)]


def fits_int32(lanes: loops.For, kernel: loops.Kernel) -> Expr:
    """The test that varying sizes are small enough for the loop's gathers. If it fails, the loop runs as scalars."""
    loads = loads_in(loops.expressions(lanes.body))
    buffers = dict.fromkeys(load.buffer for load in loads if loops.is_gather(load, lanes))
    shapes = (size for named in kernel.parameters if isinstance(named, Buffer) for size in named.shape)
    in_shapes = set[Var]().union(*(size.variables for size in shapes))
    sizes = [size for size in kernel.parameters if isinstance(size, Var) and size in in_shapes]
    lengths = {buffer: length for buffer in buffers if (length := length_of(buffer)) is not None}
    lengths = {buffer: length for buffer, length in lengths.items() if is_computable(length, kernel)}
    # Registers hold an accumulator only if all its uses are of vectors.
    if not lengths or any(buffer.is_accumulator for buffer in loops.written_by(lanes.body)):
        return TRUE
    tests = [
        test for buffer, length in lengths.items() if length.variables for test in _limits(buffer, length)
    ]
    return loops.conjunction([*tests, *(size <= _MOST_SIZE for size in sizes if tests)])


def is_computable(size: Expr, kernel: loops.Kernel) -> bool:
    """Whether the kernel can work out a size from a shape. Shapes are not legalised, so it must have no floats."""
    given = {named for named in kernel.parameters if isinstance(named, Var)}
    return size.variables <= given and not any(dtypes.is_float(node.dtype) for node in loops.walk(size))


def is_within_int32(buffer: Buffer, ranges: loops.Ranges) -> bool:
    length = length_of(buffer)
    return length is not None and bool(ranges.decide(_limits(buffer, length)[1]))


def holds_a_word(buffer: Buffer, ranges: loops.Ranges) -> bool:
    length = length_of(buffer)
    return length is not None and bool(ranges.decide(_limits(buffer, length)[0]))


def place_in_word(load: Load, neighbours: list[Load]) -> int:
    """How far before `load` its word is to start, so that a pixel's channels, or adjacent pixels, share a gather."""
    alike = (other for other in neighbours if other.buffer is load.buffer and other.mask is load.mask)
    distances = {(Polynomial.of(load.index) - other.index).constant for other in alike}
    return max((distance for distance in distances if distance is not None), default=0) % _in_a_word(
        load.buffer
    )


def gather_narrow(buffer: Buffer, places: Expr, skipped: int, mask: Expr, dtype: str) -> Expr:
    """The elements of 8 or 16 bits that lie `skipped` after `places`, as int32. No word reaches past the buffer."""
    length, bits = length_of(buffer), dtypes.bits(dtype)
    assert length is not None
    signed, unsigned = places.dtype, dtypes.vector("uint32", dtypes.lanes(dtype))

    def spread(value: Expr | int, of: str = signed) -> Expr:
        lane = dtypes.lane(of)
        return Call("splat", of, (constant(value, lane) if isinstance(value, int) else cast(value, lane),))

    starts = Call("minimum", signed, (places, spread(length - _in_a_word(buffer))))
    in_bytes = Call("multiply", signed, (starts, spread(bits // 8)))
    words = Call("gather_words", unsigned, (Address(buffer, ZERO), in_bytes, mask))
    shift = Call("multiply", signed, (Call("subtract", signed, (places, starts)), spread(bits)))
    if mask.variables or mask.reads:  # An inactive lane's position may be anything.
        shift = Call("and", signed, (shift, spread(31)))
    words = Call("shr", unsigned, (words, Call("cast", unsigned, (shift,))))
    if dtypes.is_unsigned(dtype):
        words = Call("shr", unsigned, (words, spread(skipped * bits, unsigned)))
        return Call("and", signed, (Call("cast", signed, (words,)), spread(2**bits - 1)))
    words = Call("shl", unsigned, (words, spread(32 - (skipped + 1) * bits, unsigned)))
    return Call("shr", signed, (Call("cast", signed, (words,)), spread(32 - bits)))


def _in_a_word(buffer: Buffer) -> int:
    return max(32 // dtypes.bits(buffer.dtype), 1)


def _limits(buffer: Buffer, length: Expr) -> tuple[Expr, Expr]:
    return length >= _in_a_word(buffer), length <= _MOST_BYTES // (dtypes.bits(buffer.dtype) // 8)
