"""How a GPU computes a contraction: a block's operands in shared memory, and a thread's results in registers.

Each block takes a tile of results through a pipeline of steps. If the tiles are too few to fill the card, the
reduction is cut into parts, which a second kernel joins in order.
"""

import functools
from collections.abc import Sequence

import attrs

from schedules import te
from schedules.analysis import (
    Contraction,
    Gemm,
    ceil_div,
    expanded,
    match_contraction,
    match_strips,
    needs_order,
    point_at,
    total_extent,
    trip_count,
)
from schedules.loops import MOST_BLOCKS, ONE, ZERO, Array, Const, Expr, StageBuilder, select
from targets.gpu import attention, tiles, tiling
from targets.gpu.multipliers import Multiplier, Scalars, Terms, multiplier_for
from targets.gpu.operands import arranged_operands, inline_padding
from targets.gpu.panels import Panel, storable
from targets.gpu.tiles import Accumulators, Point, Staging, Warp
from targets.gpu.tiling import Demands, Sizes, Variant
from targets.gpu.warpgroups import Warpgroups
from targets.gpu.wide_access import itemsize

_FEWEST_RESULTS = 256  # With fewer, the threads are better spent sharing each reduction.
_MASKED_BLOCK = 128, 128, 1  # Every tile lies within one such block, for which masks are summed up.
_BAND = 8  # So many rows of tiles run together, and share the columns that the cache holds.


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    product = match_contraction(s, s[out])
    assert product is not None
    if (strips := match_strips(product)) is not None and attention.arrange(product, strips):
        return
    if trip_count([*product.sides[0], *product.sides[1]]) < _FEWEST_RESULTS:
        return
    if not tiling.tiles_for(_least_demands(product)):
        return
    inline_padding(s, product.stage)
    product = attrs.evolve(product, sources=tuple(expanded(s, product.sources)))
    terms, reads = arranged_operands(product, epilogue := product.epilogue())
    gemm = Gemm(product, epilogue, terms=terms)
    tiled = tiles.as_matrices(product, gemm, reads, _MASKED_BLOCK)
    multiplier = multiplier_for(tiled)
    if not tiling.tiles_for(demands := _demands(multiplier)):
        multiplier, demands = Scalars(tiled), _least_demands(tiled)
    variants = tiling.choose(demands, Sizes(total_extent(gemm.batch), gemm.m, gemm.n, gemm.k))
    epilogue.stage.write_kernels(_Kernels(gemm, multiplier, demands, variants).write, [tiled.stage])


def _is_long_sum(multiplier: Multiplier) -> bool:
    """An instruction's sums are never compensated."""
    reduction = multiplier.product.reduction
    return isinstance(multiplier, Scalars) and tiles.is_long_sum(
        reduction.combiner, total_extent(reduction.axes)
    )


def _least_demands(product: Contraction) -> Demands:
    """Those of scalars, with the smallest tiles."""
    rows, columns = (
        sum(itemsize(storable(operand).dtype) for operand in product.operands(*sides))
        for sides in (product.sides, product.sides[::-1])
    )
    result_bytes = sum(itemsize(total.dtype) for total in product.reduction.combiner.left)
    return Demands(
        Scalars.rates, (rows, columns), result_bytes, 8, 2, may_slice=not needs_order(product.stage)
    )


def _demands(multiplier: Multiplier) -> Demands:
    least, (rows, columns) = _least_demands(multiplier.product), multiplier.sides
    words = -(-least.result_bytes // 4) * (2 if _is_long_sum(multiplier) else 1)
    return attrs.evolve(
        least,
        rates=multiplier.rates,
        itemsizes=(rows.bytes_a_term, columns.bytes_a_term),
        most_results=max(multiplier.most_results >> (words - 1).bit_length(), 8),
        most_stages=multiplier.most_stages if rows.is_async and columns.is_async else 2,
        least_lines=(rows.least_lines, columns.least_lines),
        has_warpgroups=Warpgroups.can_replace(multiplier),
    )


class _Kernels:
    def __init__(
        self, gemm: Gemm, multiplier: Multiplier, demands: Demands, variants: Sequence[Variant]
    ) -> None:
        self._gemm, self._multiplier, self._demands, self._variants = gemm, multiplier, demands, variants
        self._product, self._is_long = multiplier.product, _is_long_sum(multiplier)
        self._starts = tiles.identities(self._product.reduction.combiner)

    def write(self, b: StageBuilder) -> None:
        gemm, name = self._gemm, f"{self._product.stage.op.name}.parts"
        counts = (select(x.blocks > 0, x.parts, ONE) for x in self._variants)
        parts = b.size("parts", functools.reduce(te.maximum, counts), 1, tiling.most_parts())
        shape = (select(parts > 1, parts, ZERO), total_extent(gemm.batch), gemm.m, gemm.n)
        partials = [] if parts is ONE else [b.temporary(name, x.dtype, shape) for x in self._starts]
        for variant in self._variants:
            count = b.size("blocks", variant.blocks * parts, 0, MOST_BLOCKS)
            with b.grid(variant.tile.label, count, variant.tile.threads) as (block, thread):
                self._block(b, Warp(variant.tile, thread), block, parts, partials)
        if partials:
            self._join(b, parts, partials)

    def _block(
        self, b: StageBuilder, warp: Warp, block: Expr, parts: Expr, partials: Sequence[Array]
    ) -> None:
        gemm, tile, stage = self._gemm, warp.tile, self._product.stage
        down, across = (
            b.size("tiles", ceil_div(*pair), 1) for pair in ((gemm.m, tile.height), (gemm.n, tile.width))
        )
        band = _BAND if isinstance(down, Const) and down.value % _BAND == 0 else 1
        part, number = block % parts, block // parts
        batch, number = (
            (number // (down * across), number % (down * across)) if gemm.batch else (ZERO, number)
        )
        row, column = number // (band * across) * band + number % band, number // band % across
        *outer, rows, columns = stage.op.axis
        corner = {**point_at(outer, batch), rows: row * tile.height, columns: column * tile.width}
        totals = self._reduce(b, warp, corner, *tiles.live_steps(b, stage, corner, tile.depth, part, parts))
        room = tile.stages * self._demands.bytes_a_stage(tile.height, tile.width, tile.depth)
        staging = Staging(b, gemm, self._multiplier, warp, room)
        with staging.passes(totals) as top:
            with b.when(parts == 1), staging.results(corner, top) as (row, column, values):
                at = [*(corner[axis] for axis in outer), row, column]
                tiles.finish(b, gemm, at, tiles.results_of(self._product, values))
            with b.when(parts > 1), staging.results(corner, top) as (row, column, values):
                for array, value in zip(partials, values, strict=False):
                    array[part, batch, row, column] = value

    def _reduce(self, b: StageBuilder, warp: Warp, corner: Point, first: Expr, steps: Expr) -> list[Array]:
        multiplier, tile, (term,) = self._multiplier, warp.tile, self._product.reduction.axes
        if tile.by_warpgroups:
            multiplier = Warpgroups(multiplier, tile.lag)
        shape = [multiplier.count(side, warp.lines(side)) for side in (0, 1)]
        panels = [
            Panel(b, side, lines, tile.depth, tile.stages, tile.threads)
            for side, lines in zip(multiplier.sides, (tile.height, tile.width), strict=True)
        ]
        totals = Accumulators(b, "total", self._starts, *shape, is_long=self._is_long)
        corners = dict.fromkeys(panels, lambda start: {**corner, term: start})
        with tiles.pipeline(b, warp, corners, first, steps) as (start, slot), totals.step() as sums:
            count = tile.depth // tile.slices
            rows, columns = (warp.share(side, panel, slot) for side, panel in enumerate(panels))
            terms = Terms(warp.slice * count, count, {**corner, term: start})
            multiplier.multiply(b, warp.thread, sums, rows, columns, terms)
        multiplier.settle(b, totals.arrays)
        return totals.arrays

    def _join(self, b: StageBuilder, parts: Expr, partials: Sequence[Array]) -> None:
        axes = self._product.stage.op.axis
        with tiles.joining(b, parts, axes) as at:
            totals = Accumulators(b, "total", self._starts, 1, is_long=self._is_long)
            with b.loop("part", parts) as part, totals.step() as sums:
                values = [array.merged(0)[part * total_extent(axes) + at] for array in partials]
                b.accumulate([array[0] for array in sums], self._product.reduction.combiner, values)
            results = tiles.results_of(self._product, [array[0] for array in totals.arrays])
            tiles.finish(b, self._gemm, list(point_at(axes, at).values()), results)
