"""A product of a few rows by constant weights, as in a decoder's step. Its time is that of reading the weights once.

A tile of several rows would waste most of its work, and a panel of floats would have to be decoded first. So each
row runs along the panels as they are stored. Sizes choose between this kernel and the tiled one at run time.
"""

import math

from schedules import analysis, dtypes
from schedules.analysis import Contraction, Gemm, Panels, ceil_div, estimate, new_axis
from schedules.loops import ZERO, Array, Const, Expr, Load, Simplifier, StageBuilder, Var, substitute, walk
from schedules.te import Schedule, Stage
from targets import facts
from targets.cpu.prefetch import fetch_ahead
from targets.cpu.widths import lanes_for

_GROUP = 8  # Terms that are written out: those of one word, if they have 4 bits.
_STEP = 32  # Terms that are summed before they join the total.
_CHAINS = 8  # Of additions that do not wait for each other.
_VECTORS = 4


class FewRows:
    """Make it after `Gemm.tile`, and before the epilogue's loops are arranged."""

    def __init__(self, gemm: Gemm, tile: Stage, panels: Panels) -> None:
        self._gemm, self._tile, self._panels = gemm, tile, panels
        *_, self._row, column = tile.op.axis
        (source,) = tile.op.reduction.sources
        self._input = next(factor for factor in source.operands if column not in factor.variables)
        self._weight, self._scale = panels.factors()
        self._place = Var("row"), Var("column")
        self._point = gemm.epilogue_point(self._place)
        self._width = estimate(panels.column.extent)

    def write(self, b: StageBuilder) -> None:
        terms, step = estimate(self._gemm.k), math.gcd(self._panels.block, _STEP)
        with b.kernel("few rows", self._panels.panel.extent) as panel, b.loop("row", self._gemm.m) as row:
            total = b.local("total", "float32", self._width, is_accumulator=True)
            with b.loop("column", self._width, "vectorized") as column:
                total[column] = 0
            with b.loop("step", terms // step) as number:
                self._add(b, total, panel, row, number * step, step)
            if left := terms % step:
                self._add(b, total, panel, row, ZERO + (terms - left), left)
            with b.loop("column", self._width, "vectorized") as column:
                place = dict(zip(self._place, (row, panel * self._width + column), strict=True))
                point = {axis: substitute(index, place) for axis, index in self._point.items()}
                with b.when(panel * self._width + column < self._gemm.n):
                    held = {self._tile.destinations[0]: total[column]}
                    b.store(b.evaluate(b.stage, b.stage.op.body, point, held=held), point)

    def _add(self, b: StageBuilder, total: Array, panel: Expr, row: Expr, first: Expr, count: int) -> None:
        """Adds `count` terms that share their scales."""
        panels, width, group = self._panels, self._width, math.gcd(count, _GROUP)
        ways = min(max(_CHAINS * lanes_for(["float32"], facts()) // width, 1), group, _VECTORS)

        def at(value: Expr, term: Expr, column: Expr = ZERO) -> Expr:
            point = {panels.panel: panel, panels.term: term, panels.column: column, self._row: row}
            return b.evaluate(self._tile, [value], point | analysis.point_at(self._gemm.terms, term))[0]

        parts = b.local("parts", "float32", ways, width, is_accumulator=True)
        with b.unrolled(way=ways) as (way,), b.loop("column", width, "vectorized") as column:
            parts[way, column] = 0
        for read in _loads(at(self._scale, first)):
            fetch_ahead(b, read, width * dtypes.bits(read.dtype) // 8)
        with b.loop("group", count // group) as number:
            start = first + number * group
            for read, later in zip(
                *(_loads(at(self._weight, start + skip)) for skip in (0, _GROUP)), strict=True
            ):
                if isinstance(stride := Simplifier()(later.index - read.index), Const):
                    fetch_ahead(b, read, int(stride.value) * dtypes.bits(read.dtype) // 8)
            with b.unrolled(term=group) as (term,), b.loop("column", width, "vectorized") as column:
                value = at(self._input, start + term) * at(self._weight, start + term, column)
                parts[term % ways, column] = parts[term % ways, column] + value
        with b.loop("column", width, "vectorized") as column:
            part = sum((parts[way, column] for way in range(1, ways)), start=parts[0, column])
            total[column] = total[column] + part * at(self._scale, first, column)


def _loads(value: Expr) -> list[Load]:
    return [node for node in walk(value) if isinstance(node, Load) and node.index.variables]


def arrange_single_rows(s: Schedule) -> None:
    """Takes the products of narrow weights whose sizes leave them one row, and which are so no contractions."""
    for stage in list(s.stages):
        product = analysis.match_vector_product(s, stage)
        if product is not None and (weights := analysis.match_narrow_weights(product)) is not None:
            _arrange_single_row(product, weights)


def _arrange_single_row(product: Contraction, weights: analysis.NarrowWeights) -> None:
    gemm = Gemm(product, epilogue := product.epilogue())
    lanes = lanes_for(["float32"], facts())
    width = lanes * min(_VECTORS, estimate(ceil_div(gemm.n, lanes)))
    panels = weights.in_panels(gemm.columns, width)
    product, weight = weights.reading(panels, gemm.columns)
    gemm, row, column = Gemm(product, epilogue), new_axis("row", 1), new_axis("column", gemm.n)
    reads = {
        weights.other: gemm.materialize(weights.other),
        weight: panels.at(column, analysis.flat_position(gemm.terms)),
    }
    tile = gemm.tile([row], [column], reads)
    epilogue.stage.write_kernels(FewRows(gemm, tile, panels).write, [tile])
