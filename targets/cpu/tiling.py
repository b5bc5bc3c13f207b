"""Chooses, by their estimated cycles, a contraction's register tile and which of its sides runs along vectors."""

import functools
import math
from collections.abc import Iterator, Sequence

import attrs

from schedules import analysis, dtypes
from schedules.analysis import Contraction, Epilogue, low_estimate, modest_estimate, trip_count
from schedules.loops import Expr, Polynomial, walk
from schedules.te import Axis, Read
from targets import Facts
from targets.cpu.widths import lanes_for

# Cycles to move one element.
_PREPARED, _COPYING, _STEPPING, _TRANSPOSING, _GATHERING = 0.01, 0.15, 0.35, 0.5, 2.0
_UNEVEN_SQUARES, _SCATTERED = 1.15, 2
_MOST_ROWS = 8  # Each may need a pointer of its own.


@attrs.frozen(eq=False)
class Tiling:
    """A tile is `height` of the fused axes `rows` by `vectors` vectors along the fused axes `columns`."""

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    side: int
    """The side of the product that `columns` is from."""
    height: int
    vectors: int
    lanes: int
    is_transposed: bool
    """Whether the output runs along `rows` instead."""
    packing: float
    """The cycles to pack one element."""
    cycles: float

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def label(self) -> str:
        return f"{self.height}x{self.width} along {'.'.join(axis.name for axis in self.columns)}"

    @property
    def copies_rows(self) -> bool:
        """Whether the packed operand lies along the vectors already."""
        return self.packing == _COPYING

    @property
    def is_prepared(self) -> bool:
        """Whether the packed operand is a constant, and so is packed only once."""
        return self.packing == _PREPARED

    @property
    def packs_across(self) -> bool:
        """Whether the packed operand lies along the reduction."""
        return self.packing == _TRANSPOSING


def decoding_tilings(product: Contraction, epilogue: Epilogue, side: int, facts: Facts) -> list[Tiling]:
    """As `tilings`, where all of `side` is to be laid out as narrow weights, and decoded into panels of floats."""
    rows, columns = (
        [axis for axis in epilogue.loops if axis in set(product.sides[each])] for each in (1 - side, side)
    )
    lanes, is_transposed = lanes_for(["float32"], facts), list(epilogue.loops)[-1] is not columns[-1]
    down, across = analysis.total_extent(rows), analysis.total_extent(columns)
    found = []
    for height, vectors in _tiles(_registers(facts), 1, 1):
        if height <= trip_count(rows) and (vectors - 1) * lanes < trip_count(columns):
            work = _waste(down, height) * _slowness(height, vectors) * _waste(across, vectors * lanes)
            tile = height, vectors, lanes
            found.append(Tiling(tuple(rows), tuple(columns), side, *tile, is_transposed, _STEPPING, work))
    return sorted(found, key=lambda tiling: tiling.cycles)


def _registers(facts: Facts) -> int:
    return 32 if facts.features & {"avx512f", "neon"} else 16


def tilings(product: Contraction, epilogue: Epilogue, facts: Facts) -> list[Tiling]:
    """The tilings that the registers have room for, the fastest first."""
    order = list(epilogue.loops)
    values = walk(*product.sources, skip=lambda node: node.dtype == dtypes.INDEX)  # Not a gather's indices.
    types = [node.dtype for node in values if node.reads]
    lanes = lanes_for([*types, *(variable.dtype for variable in product.reduction.combiner.left)], facts)
    registers = _registers(facts)
    points, terms = trip_count(order), trip_count(product.reduction.axes)
    sides = [[axis for axis in order if axis in members] for members in map(set, product.sides)]
    found = []
    for side in (0, 1):
        own, other = sides[side], sides[1 - side]
        is_transposed = order[-1] in set(other)
        rows = _last_run(other, epilogue) if is_transposed else other
        operands = product.operands(own, other)
        is_prepared = bool(operands) and product.is_constant(operands)
        others = product.operands(other, own)
        has_weights = bool(others) and product.is_constant(others)
        is_scattered = any(_is_scattered(each, rows, product.reduction.axes) for each in others)
        longest = _last_run(own, epilogue)
        for columns in (longest[start:] for start in range(len(longest))):
            packings = (_packing(operand, columns, product.reduction.axes) for operand in operands)
            packing = _PREPARED if is_prepared else max(packings, default=0)
            writing = _TRANSPOSING if is_transposed else _COPYING if order[-1] is own[-1] else _GATHERING
            m, n = trip_count(rows), trip_count(columns)
            down, across = analysis.total_extent(rows), analysis.total_extent(columns)
            # Where the weights could be the panels, a symbolic length is not taken to fill its last one for nothing.
            length = modest_estimate(across) if across.variables and has_weights else math.inf
            for height, vectors in _tiles(registers, len(operands), len(product.sources)):
                if height > m or (vectors - 1) * lanes >= n:
                    continue
                work = analysis.arithmetic_cycles(_waste(down, height) * _slowness(height, vectors), lanes)
                work *= _SCATTERED if is_scattered else 1
                work = (work + packing / trip_count(other)) * _waste(across, vectors * lanes)
                work *= 1 + vectors * lanes / (2 * length)
                # Transposing takes whole squares, for which other heights need several strips at once.
                if is_transposed and height.bit_count() > 1 and m > height * lanes:
                    work *= _UNEVEN_SQUARES
                cycles = points * (terms * work + writing)
                tile = height, vectors, lanes
                found.append(Tiling(tuple(rows), tuple(columns), side, *tile, is_transposed, packing, cycles))
    return sorted(found, key=lambda tiling: tiling.cycles)


def _packing(operand: Expr, columns: Sequence[Axis], reduced: Sequence[Axis]) -> float:
    """The cycles to pack one element of the operand's slowest read."""
    cycles = 0.0
    for place, along in enumerate(analysis.strides_along(operand, columns)):
        if along in (0, 1, -1, 2, 3, 4):
            cycles = max(cycles, _COPYING if along in (0, 1) else _STEPPING)
        else:
            is_across = along is not None and analysis.strides_along(operand, reduced)[place] == 1
            cycles = max(cycles, _TRANSPOSING if is_across else _GATHERING)
    return cycles


def _is_scattered(operand: Expr, rows: Sequence[Axis], reduced: Sequence[Axis]) -> bool:
    """Whether data picks its rows, and their terms lie far apart. Read in place, each element takes a cache line."""
    indices = (index for node in walk(operand) if isinstance(node, Read) for index in node.operands)
    if not any(index.reads and not index.variables.isdisjoint(rows) for index in indices):
        return False
    steps = zip(analysis.strides_along(operand, rows), analysis.strides_along(operand, reduced), strict=True)
    return any(down is None and abs(along or 0) > 16 for down, along in steps)


def _last_run(axes: Sequence[Axis], epilogue: Epilogue) -> list[Axis]:
    """The last of `axes` that the output's stage walks as one."""
    run, pattern, loops = [axes[-1]], epilogue.pattern, epilogue.loops
    for axis in reversed(axes[:-1]):
        is_whole = pattern.write_step(loops[axis]) != Polynomial()
        if not (is_whole and pattern.run_together(loops[axis], loops[run[0]])):
            break
        run.insert(0, axis)
    return run


def _tiles(registers: int, operands: int, results: int) -> Iterator[tuple[int, int]]:
    for vectors in range(1, 6):
        for height in range(1, _MOST_ROWS + 1):
            spare = registers - height * vectors * results - vectors * operands
            if spare >= 2 or (height, vectors) == (1, 1):
                yield height, vectors


@functools.lru_cache(maxsize=64)
def _waste(total: Expr, length: int) -> float:
    size = low_estimate(total)
    if total.variables and size % 128 == 0:  # Sizes are often multiples of a power of two.
        return 1 if length.bit_count() == 1 else 1 + length / 500
    return -(-size // length) * length / size


def _slowness(height: int, vectors: int) -> float:
    """Beside the arithmetic alone: loads compete with it, results wait for each other, and panels come from L2."""
    loads = (height + vectors) / (height * vectors)
    return max(1, loads, 8 / (height * vectors), 5.5 / height) + 0.3 * loads
