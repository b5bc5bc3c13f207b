"""How a GPU arranges a contraction: a block's operands in shared memory, and a thread's results in registers."""

import itertools
import math
from collections.abc import Iterator, Sequence

import attrs

from schedules import dtypes, knob, te
from schedules.analysis import (
    Contraction,
    Gemm,
    Int8Contraction,
    Packed,
    ceil_div,
    dot_intrinsic,
    flat_position,
    int8_factors,
    match_contraction,
    may_exceed,
    new_axis,
    pack_int8,
    strides_along,
    total_extent,
    trip_count,
)
from schedules.loops import TRUE, Call, Expr, Ranges, cast
from schedules.te import Reduce
from targets import facts
from targets.gpu.instructions import dot_instruction, matrix_instruction

_X = te.thread_axis("threadIdx.x")
_FEWEST_RESULTS = 256  # With fewer, the threads are better spent sharing each reduction.
_ENOUGH_BLOCKS = 128
_LONGEST_PLAIN_SUM = 1 << 14
_SHORTEST_MATRIX_SIDE = 9
_INSTRUCTION_DEPTH = 16


@attrs.frozen
class _Shape:
    """How a block's tile is dealt out. Along each side an index has four digits, of which threads take two.

    From the slowest they are: the warp, a repeat, the thread in that warp, and one of a run of neighbours.
    """

    rows: tuple[int, int, int, int]
    columns: tuple[int, int, int, int]
    depth: int

    @property
    def height(self) -> int:
        return math.prod(self.rows)

    @property
    def width(self) -> int:
        return math.prod(self.columns)

    @property
    def threads(self) -> int:
        return math.prod((*self.rows[::2], *self.columns[::2]))

    @property
    def label(self) -> str:
        return f"{self.height}x{self.width}x{self.depth} by {self.threads}"


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    product = match_contraction(s, s[out])
    assert product is not None
    if trip_count([*product.sides[0], *product.sides[1]]) < _FEWEST_RESULTS:
        return
    instruction = _instruction(product)
    if not any(_shapes(product, 1, 1, 1, instruction)):
        return
    epilogue = product.epilogue()
    side, factors = int(epilogue.rows[0] in set(product.sides[1])), int8_factors(product)
    if factors is not None and dot_instruction(*(types := (factors[side].dtype, factors[1 - side].dtype))):
        product = pack_int8(product, side, types)
    gemm = Gemm(product, epilogue)
    ranked = list(
        _shapes(product, trip_count(gemm.batch), trip_count(gemm.rows), trip_count(gemm.columns), instruction)
    )
    label = knob("tile", [shape.label for shape in ranked])
    shape = next(shape for shape in ranked if shape.label == label)
    _Arrangement(product, gemm, shape, instruction).apply(epilogue.stage)


def _instruction(product: Contraction) -> te.Intrinsic | None:
    """The target's matrix instruction, if this is a plain product of halves that is summed in float32."""
    match product.sources:
        case (Call("multiply", (Call("cast", (a,)), Call("cast", (b,)))) as term,) if term.dtype == "float32":
            pass
        case (Call("multiply", (a, b)),):
            pass
        case _:
            return None
    if product.reduction.where is not TRUE:
        return None
    first, second = product.sides
    # Lowering would trim a warp's tile to a shorter side, and the instruction needs every thread and all its rows.
    if any(Ranges().interval(total_extent(side))[1] < _SHORTEST_MATRIX_SIDE for side in product.sides):
        return None
    is_parted = any(
        x.variables.isdisjoint(first) and y.variables.isdisjoint(second) for x, y in ((a, b), (b, a))
    )
    if is_parted and product.reduction.combiner.is_sum and a.dtype == b.dtype and a.dtype in dtypes.HALVES:
        return matrix_instruction(a.dtype)
    return None


def _dots(types: tuple[str, str], count: int) -> te.Intrinsic:
    """One word of a row with so many neighbouring columns."""
    step = dot_instruction(*types) or ""
    places = (
        {"sum": f"sums[{at} * sums_stride1]", "a": "rows[0]", "b": f"columns[{at} * columns_stride1]"}
        for at in range(count)
    )
    return dot_intrinsic("dot", (1, count, 1), types, "\n".join(step.format(**place) for place in places))


def _is_long_sum(reduction: Reduce) -> bool:
    """Whether staying exact is worth two more sets of accumulators, and so a smaller tile."""
    is_float_sum = reduction.combiner.is_sum and dtypes.is_float(reduction.dtype)
    return is_float_sum and may_exceed(total_extent(reduction.axes), _LONGEST_PLAIN_SUM)


def _shapes(
    product: Contraction, batch: int, m: int, n: int, instruction: te.Intrinsic | None
) -> Iterator[_Shape]:
    """Those that the device has room for, the best first."""
    limits, (first, second) = facts(), product.sides
    if instruction is not None:
        shapes = [
            _Shape((a, b, 8, 1), (c, d, 4, 2), depth)
            for a, b, c, d in ((2, 8, 2, 8), (2, 8, 4, 4), (2, 4, 2, 4), (2, 2, 2, 2), (1, 2, 2, 2))
            for depth in (32, 16)
        ]
    else:
        sides = (
            [(4, 2, 4, 4), (4, 1, 4, 4), (2, 1, 4, 4), (2, 1, 4, 2), (1, 1, 4, 2)],
            [(2, 2, 8, 4), (2, 1, 8, 4), (1, 1, 8, 4), (1, 1, 8, 2), (1, 1, 8, 1)],
        )
        shapes = [
            _Shape(rows, columns, depth) for rows, columns in itertools.product(*sides) for depth in (8, 16)
        ]
    types = [
        operand.dtype for operand in (*product.operands(first, second), *product.operands(second, first))
    ]
    size = 2 if instruction is not None else max(dtypes.bits(dtypes.widened(dtype)) // 8 for dtype in types)
    words = sum(max(dtypes.bits(total.dtype) // 32, 1) for total in product.reduction.combiner.left)

    def fits(shape: _Shape) -> bool:
        lines = (shape.height + shape.width + 8) * (shape.depth + (8 if instruction is not None else 0))
        registers = shape.height * shape.width // shape.threads * words
        shared = 2 * size * lines * max(len(types) - 1, 1)
        return (
            shape.threads <= limits.max_num_threads
            and shared <= limits.max_shared_memory_per_block
            and registers <= (128 if instruction else 32 if _is_long_sum(product.reduction) else 64)
        )

    def cost(shape: _Shape) -> float:
        count = batch * -(-m // shape.height) * -(-n // shape.width)
        own = shape.rows[1] * shape.rows[3], shape.columns[1] * shape.columns[3]
        fetches = 16 * (shape.height + shape.width) / (shape.height * shape.width)
        loads = 2 * sum(own) / (own[0] * own[1]) + fetches
        return max(count, _ENOUGH_BLOCKS) * shape.height * shape.width * (1 + loads + 0.5 / shape.depth)

    return iter(sorted(filter(fits, shapes), key=cost)[:8])


class _Arrangement:
    def __init__(
        self, product: Contraction, gemm: Gemm, shape: _Shape, instruction: te.Intrinsic | None
    ) -> None:
        self.product, self.gemm, self.shape, self.instruction = product, gemm, shape, instruction
        # An instruction takes whole blocks of terms; in a sum of products, zeros may fill the last.
        self.depth = gemm.k if instruction is None else ceil_div(gemm.k, shape.depth) * shape.depth

    def apply(self, consumer: te.Stage) -> None:
        gemm, term = self.gemm, new_axis("term", self.depth, reduces=True)
        digits, copies, reads = [], [], {}
        for name, axes, others, counts in (
            ("row", gemm.rows, gemm.columns, self.shape.rows),
            ("column", gemm.columns, gemm.rows, self.shape.columns),
        ):
            blocks = ceil_div(total_extent(axes), math.prod(counts))
            extents: list[Expr | int] = [blocks, *counts]
            digits.append([new_axis(f"{name}{at}", extent) for at, extent in enumerate(extents)])
            position = flat_position(digits[-1])
            for operand in self.product.operands(axes, others):
                copies.append(copy := self._shared(operand, axes, blocks * math.prod(counts)))
                reads[operand] = copy[(term, position) if self.instruction is None else (position, term)]
        if self.instruction is not None:
            row, column = (cast(read, "float32") for read in reads.values())
            reads = {self.product.sources[0]: row * column}
        block = self.shape.height, self.shape.width, self.shape.depth
        is_words = isinstance(self.product, Int8Contraction)
        tile = gemm.tile(digits[0], digits[1], reads, term, block=None if is_words else block)
        tile.compute_at(consumer, self._arrange_consumer(consumer))
        depths = self._arrange_tile(tile, digits[0], digits[1], term)
        for copy in copies:
            copy.stage.compute_at(tile, depths)

    def _shared(self, operand: Expr, axes: Sequence[te.Axis], length: Expr) -> Packed:
        gemm, is_plain = self.gemm, self.instruction is None
        term, line = new_axis("term", self.depth), new_axis("line", length)
        within = [term, line] if is_plain else [line, term]
        value = operand.operands[0] if not is_plain and operand.dtype == "float32" else operand
        copy = gemm.pack(value, axes, within, line, term, batch=gemm.batch, name="shared", widen=is_plain)
        stage = copy.stage
        stage.set_scope("shared")
        stage.double_buffer()
        # So that neither filling it nor reading it has two threads in one bank.
        stage.storage_align(within[0], *((8, 4) if is_plain else (16, 8)))
        # Neighbouring threads fetch neighbouring elements.
        stage.reorder(*((line, term) if strides_along(operand, gemm.terms)[0] == 1 else (term, line)))
        rest, thread = stage.split(stage.fuse(*stage.leaf_iter_vars[-2:]), self.shape.threads)
        stage.unroll(rest)
        stage.bind(thread, _X)
        return copy

    def _arrange_consumer(self, consumer: te.Stage) -> te.Axis:
        outer, row, column = self.gemm.fuse_epilogue()
        digits = []
        for loop, counts in ((row, self.shape.rows), (column, self.shape.columns)):
            # From the outside in, so that only the first split can overrun and need a guard.
            own = [loop]
            for at in range(len(counts)):
                own[-1:] = consumer.split(own[-1], math.prod(counts[at:]), exact=True)
            digits.append(own)
        (block, warp, repeat, lane, run) = zip(*digits, strict=True)
        consumer.reorder(*block, *warp, *lane, repeat[0], run[0], repeat[1], run[1])
        consumer.bind(consumer.fuse(*outer, *block), te.thread_axis("blockIdx.x"))
        consumer.bind(thread := consumer.fuse(*warp, *lane), _X)
        for axis in (*repeat, *run):
            consumer.unroll(axis)
        return thread

    def _arrange_tile(
        self, tile: te.Stage, rows: list[te.Axis], columns: list[te.Axis], term: te.Axis
    ) -> te.Axis:
        if self.instruction is not None or not _is_long_sum(tile.op.reduction):
            tile.sum_block = None
        depths, term = tile.split(term, self.shape.depth, exact=True)
        fixed = [*rows[:2], rows[3], *columns[:2], columns[3]]
        if self.instruction is None:
            inner = [term, rows[2], rows[4], columns[2], columns[4]]
            tile.reorder(*fixed, depths, *inner)
            if isinstance(self.product, Int8Contraction):
                tile.tensorize(inner.pop(), _dots(self.product.types, self.shape.columns[3]))
        else:
            steps, term = tile.split(term, _INSTRUCTION_DEPTH)
            pairs, pair = tile.split(rows[2], 2)
            inner = [steps, pairs, columns[2]]
            tile.reorder(*fixed, rows[4], depths, *inner, pair, columns[4], term)
            tile.tensorize(pair, self.instruction)
        for axis in inner:
            tile.unroll(axis)
        return depths
