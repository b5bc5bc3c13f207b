"""Streams the keys past a block's rows, so that the scores of two contractions never leave the block.

With few rows the keys are cut into parts too, which a second kernel joins in order.
"""

import functools
from collections.abc import Mapping, Sequence

import attrs

from schedules import dtypes, knob, te
from schedules.analysis import (
    Contraction,
    Epilogue,
    Gemm,
    Stream,
    Strips,
    access_pattern,
    ceil_div,
    estimate,
    is_heavy,
    live_keys,
    low_estimate,
    match_stream,
    point_at,
    total_extent,
    trip_count,
)
from schedules.loops import (
    MOST_BLOCKS,
    ONE,
    TRUE,
    ZERO,
    Array,
    Const,
    Expr,
    StageBuilder,
    Var,
    cast,
    select,
    walk,
)
from targets import facts
from targets.gpu import tiles, tiling
from targets.gpu.attention_block import Attention, AttentionBlock, finite
from targets.gpu.multipliers import (
    Fragments,
    Multiplier,
    Scalars,
    factors,
    multiplier_for,
    narrow_factors,
    unwidened,
)
from targets.gpu.panels import storable
from targets.gpu.tiles import Warp
from targets.gpu.tiling import SWIZZLED, WARP, Tile, Variant, panel_bytes
from targets.gpu.wide_access import itemsize

_LONGEST_HEAD = 256
_SHORTEST_PART = 256  # Keys.
_FEW_ROWS = 32
_FEWEST_ROUNDED = 16  # Keys.
_WORTH_SKIPPING = 1 << 23  # Scores. Fewer do not repay the kernels that find which keys are masked.
_MOST_ACCUMULATORS = 144


@attrs.frozen
class _Heads:
    """What a block holds of each row and each key."""

    features: int
    outputs: int
    itemsize: int
    is_matrix: bool
    """Whether the products take the matrix instruction."""
    statistics: int
    """The bytes of a row's reductions."""
    is_long: bool
    """Whether scalars compensate the sum over the keys."""

    def padded(self, length: int) -> int:
        multiple = 16 if self.is_matrix or length <= 16 else 32
        return -(-length // multiple) * multiple

    def panel_bytes(self, tile: Tile) -> int:
        """At most: the rows, the stages of keys and values, and for scalars the weights."""
        size, features = self.itemsize, self.padded(self.features)
        step = panel_bytes(tile.depth, features, size) + panel_bytes(tile.width, tile.depth, size)
        weights = 0 if self.is_matrix else panel_bytes(tile.height, tile.depth, size)
        return panel_bytes(tile.height, features, size) + tile.stages * step + weights

    def tiles(self) -> list[Tile]:
        """From the most rows to the fewest. A tile's depth counts keys, and its width the results of a row."""
        if self.is_matrix and (joint := self._for_warpgroups()):
            return [*joint, *self._fitting([(16, 2), (16, 1)])]
        shapes = ((32, 4), (16, 4), (16, 2), (16, 1)) if self.is_matrix else ((16, 4), (8, 4), (4, 4))
        return self._fitting(shapes) or self._fitting([] if self.is_matrix else [(4, 1)])

    def _for_warpgroups(self) -> list[Tile]:
        width, limits = self.padded(self.outputs), facts()
        if "wgmma" not in limits.features or width % SWIZZLED or self.padded(self.features) % SWIZZLED:
            return []
        # With narrow heads the softmax takes longest, and many small blocks overlap it best with the products.
        heights = (128, 64) if width > SWIZZLED else (64,)
        options = (Tile(rows, width, SWIZZLED, (rows // 16, 1), 1, 2, by_warpgroups=True) for rows in heights)
        return [
            tile
            for tile in options
            if self.panel_bytes(tile) + 9 * self.statistics * tile.height <= tiling.most_shared()
            and tile.threads <= limits.max_num_threads
        ]

    def _fitting(self, shapes: Sequence[tuple[int, int]]) -> list[Tile]:
        width, limits, size = self.padded(self.outputs), facts(), max(self.itemsize, 4)

        def fits(tile: Tile) -> bool:
            rows = tile.height // tile.warps[0]
            needed = max(self.panel_bytes(tile), rows * (width + 16) * size)
            # For each row, and each of the threads that share it.
            needed += 9 * self.statistics * tile.height
            registers = rows * (width * (3 if self.is_long else 1) + tile.depth) * size // (4 * WARP)
            has_room = needed <= tiling.shared_budget() and registers <= _MOST_ACCUMULATORS
            return has_room and tile.depth >= rows and tile.threads <= limits.max_num_threads

        options = ([Tile(rows * n, width, keys, (n, 1), 1, 2) for keys in (64, 32, 16)] for rows, n in shapes)
        return [tile for own in options if (tile := next(filter(fits, own), None)) is not None]


def arrange(first: Contraction, strips: Strips) -> bool:
    """Whether it has arranged both contractions, and all that lies between them."""
    columns = next(side for side in strips.last.sides if strips.last_rows not in set(side))
    lengths = [total_extent(axes) for axes in (first.reduction.axes, columns)]
    if not all(isinstance(length, Const) and length.value <= _LONGEST_HEAD for length in lengths):
        if is_heavy(first.stage):
            reason = (
                f"a GPU's block holds at most {_LONGEST_HEAD} features of a row, and needs to know how many"
            )
            first.stage.refuse("streaming", reason, "Give the heads a fixed size within that.")
        return False
    reductions = (stage.op.reduction for stage in strips.row_axes if stage is not first.stage)
    totals = [total for each in reductions if each is not None for total in each.combiner.left]
    # Each sum may also note that it has had a term.
    statistics = sum(itemsize(total.dtype) + 4 for total in totals)
    is_long = tiles.is_long_sum(strips.last.reduction.combiner, total_extent(strips.last.reduction.axes))
    heads = _Heads(int(lengths[0]), int(lengths[1]), _widest(first, strips.last), False, statistics, is_long)
    keys, results = (
        low_estimate(total_extent(x)) for x in (strips.last.reduction.axes, strips.last.stage.op.axis)
    )
    must_split = keys > 4 * _SHORTEST_PART and results < 4 * tiling.cores() * heads.outputs
    if not heads.tiles() or (stream := match_stream(first, strips, in_one_pass=must_split)) is None:
        return False
    scores, gemm = _as_gemms(stream, strips)
    halves = attrs.evolve(heads, itemsize=2, is_matrix=True, is_long=False)
    # So few keys leave most of an instruction idle, and the roundings of their weights do not average out.
    has_few_keys = isinstance(gemm.k, Const) and gemm.k.value < _FEWEST_ROUNDED
    heads = halves if not has_few_keys and _may_round_weights(stream, gemm) and halves.tiles() else heads
    variants = _variants(heads.tiles(), gemm, may_split=len(stream.passes) == 1)
    height = max(variant.tile.height for variant in variants)
    live = live_keys(stream.first, strips, stream.last, height) if _is_worth_skipping(stream, gemm) else None
    products = tiles.as_matrices(stream.first, scores, {}), tiles.as_matrices(stream.last, gemm, {})
    if live is not None:
        gemm.narrow(products[1].stage, *live.span(stream.last.stage, 1))
    attention = Attention(stream, gemm, *_multipliers(*products, heads), heads.padded(heads.features))
    inside = [*stream.stages, *(product.stage for product in products)]
    stream.epilogue.stage.write_kernels(functools.partial(_write, attention, heads, variants), inside)
    return True


def _widest(*products: Contraction) -> int:
    """The most bytes that an element of one side takes as scalars."""
    sides = (product.operands(*pair) for product in products for pair in (product.sides, product.sides[::-1]))
    return max(sum(itemsize(storable(operand).dtype) for operand in side) for side in sides)


def _as_gemms(stream: Stream, strips: Strips) -> tuple[Gemm, Gemm]:
    """The two contractions, with the same batch and rows. Heads with the same keys and few rows share a tile."""
    first, last, back = stream.first, stream.last, {axis: origin for origin, axis in stream.axes.items()}
    back[row := strips.last_rows] = strips.first_rows
    own, columns = sorted(last.sides, key=lambda side: row not in set(side))
    shared = {axis for axis, origin in back.items() if origin in {*first.sides[0], *first.sides[1]}}
    rows = [axis for axis in own if axis in shared] if trip_count([row]) <= _FEW_ROWS else [row]
    gemm = Gemm(last, stream.epilogue, rows, columns)
    loops = {back[axis]: back[axis] for axis in (*gemm.batch, *rows, stream.key)}
    pattern = access_pattern(first.schedule, first.stage)
    return Gemm(
        first, Epilogue(first.stage, loops, [back[x] for x in rows], [back[stream.key]], pattern)
    ), gemm


def _is_worth_skipping(stream: Stream, gemm: Gemm) -> bool:
    """Symbolic sizes may turn out small, so then only a mask that depends on positions is."""
    reductions = (each for own in stream.passes for each in own.with_maximum)
    nodes = walk(*(value for each in reductions for value in (*each.terms, each.where)))
    is_positional = any(
        x.dtype == "bool" and not x.reads and {*gemm.rows, stream.key} <= x.variables for x in nodes
    )
    scores = (estimate if is_positional else low_estimate)(
        total_extent([*gemm.batch, *gemm.rows, stream.key])
    )
    return len(gemm.rows) == 1 and gemm.m is not ONE and scores >= _WORTH_SKIPPING


def _may_round_weights(stream: Stream, gemm: Gemm) -> bool:
    """Whether both products can take halves. Weights of at most 1 may be rounded as the result will be."""
    first, last = narrow_factors(stream.first), factors(stream.last)
    if (
        first is None
        or last is None
        or first[0].dtype not in dtypes.HALVES
        or stream.last.reduction.dtype == "float64"
    ):
        return False
    half, (weight,) = first[0].dtype, stream.product.terms
    values = unwidened(last[stream.last.sides[1][0] in set(gemm.columns)])
    is_rounded = all(tensor.dtype in dtypes.HALVES for tensor in stream.epilogue.stage.destinations)
    may_round = unwidened(weight).dtype == half or (weight is stream.passes[-1].power and is_rounded)
    return may_round and values.dtype == half and Fragments.takes(half, first[1].dtype)


def _multipliers(first: Contraction, last: Contraction, heads: _Heads) -> tuple[Multiplier, Multiplier]:
    if not heads.is_matrix:
        return Scalars(first), Scalars(last)
    pair = factors(last)
    assert pair is not None
    values = unwidened(pair[1])
    return multiplier_for(first), Fragments(last, (cast(pair[0], values.dtype), values))


def _variants(fitting: Sequence[Tile], gemm: Gemm, *, may_split: bool) -> list[Variant]:
    """The tallest tile that fills the card. Symbolic sizes choose between the tallest and the shortest."""
    batch = total_extent(gemm.batch)
    options = {
        "by size": list(dict.fromkeys((fitting[0], fitting[-1]) if (gemm.m * batch).variables else fitting))
    }
    options |= {tile.label: [tile] for tile in fitting}
    chosen, variants, is_open = options[knob("tile", options)], list[Variant](), ONE > 0
    for tile in chosen:
        count, parts = batch * ceil_div(gemm.m, tile.height), ONE + 0
        suits = TRUE if tile is chosen[-1] else (4 * count >= 3 * tiling.cores()) & (2 * gemm.m > tile.height)
        if tile is chosen[-1] and may_split:
            parts = te.maximum(
                te.minimum(tiling.most_parts() // te.maximum(count, 1), gemm.k // _SHORTEST_PART), 1
            )
        if (count := select(is_open & suits, count, ZERO)) is not ZERO:
            variants.append(Variant(tile, count, parts))
        is_open &= ~suits
    return variants


def _write(attention: Attention, heads: _Heads, variants: Sequence[Variant], b: StageBuilder) -> None:
    gemm, stream, shortest = attention.gemm, attention.stream, variants[-1]
    parts = b.size("parts", select(shortest.blocks > 0, shortest.parts, ONE), 1, tiling.most_parts())
    shape = (select(parts > 1, parts, ZERO), total_extent(gemm.batch), gemm.m)
    partials = {
        name: b.temporary(
            f"{name.name}.parts", total.dtype, (*shape, gemm.n if each is stream.product else 1)
        )
        for each in (() if parts is ONE else stream.passes[-1].with_maximum)
        for name, total in zip(each.results, each.combiner.left, strict=True)
    }
    for variant in variants:
        own, tile = parts if variant is shortest else ONE, variant.tile
        count = b.size("blocks", variant.blocks * own, 0, MOST_BLOCKS)
        with b.grid(tile.label, count, tile.threads) as (block, thread):
            AttentionBlock(attention, b, Warp(tile, thread), block, own).write(
                partials, heads.panel_bytes(tile)
            )
    if partials:
        _join(attention, b, parts, partials)


def _join(attention: Attention, b: StageBuilder, parts: Expr, partials: Mapping[Var, Array]) -> None:
    axes, stream, (own,) = attention.last.product.stage.op.axis, attention.stream, attention.stream.passes
    with tiles.joining(b, parts, axes) as at:
        totals: dict[Var, Expr] = {}
        for reduction in own.with_maximum:
            total = attention.totals(b, own, reduction, 1)
            with b.loop("part", parts) as part, total.step() as sums:
                row = part * total_extent(axes[:-1]) + at // attention.gemm.n
                place = part * total_extent(axes) + at if reduction is stream.product else row
                values: list[Expr] = [partials[name].merged(0)[place] for name in reduction.results]
                if reduction.rides and own.maximum is not None:
                    (greatest,) = own.maximum.results
                    values[0] *= te.exp(partials[greatest].merged(0)[row] - finite(totals[greatest]))
                b.accumulate([array[0] for array in sums], reduction.combiner, values)
            totals |= zip(reduction.results, (array[0] for array in total.arrays), strict=True)
        attention.finish(b, list(point_at(axes, at).values()), totals)
