"""The CPU's usual contraction: one side packed in panels, and a tile of accumulators in registers."""

import math
from collections.abc import Sequence

from schedules import analysis, dtypes, knob
from schedules.analysis import Contraction, Epilogue, ceil_div, estimate, low_estimate, new_axis, trip_count
from schedules.loops import ONE, Expr, buffer_for, substitute, walk
from schedules.te import Axis, Read, Stage
from targets import facts
from targets.cpu.injective import LARGEST_SQUARE
from targets.cpu.tiling import Tiling
from targets.cpu.widths import second_cache

_SUM_BLOCK = 256
_LARGEST_PANEL = 640 << 10
_LARGEST_GROUP = 256 << 10
_SHORT_SUM, _CHEAP_EPILOGUE = 128, 12
_PANELS_BYTES, _DEEP_ROW_BYTES = 48 << 10, 512
_FEWEST_GROUP_ROWS = 128
_FETCHING_STRIPS = 16
_NEAR_TERMS = 16
_ROWS_A_PANEL = 384  # So many repay packing a panel again.


def panel_bytes(product: Contraction) -> int:
    """The most that its panels can take of a task's stack."""
    return min(
        max(trip_count(product.reduction.axes) * 5 * facts().vector_bytes, _PANELS_BYTES), _panel_budget()
    )


def _panel_budget() -> int:
    return min(second_cache(facts()) // 2, _LARGEST_PANEL)


class Arrangement:
    takes_any_terms = True
    """Whether its tile can take a block of the terms, or read them where they lie."""
    skips_masked_terms = True
    packs_in_tasks = False
    """Whether its panels must never be stored all at once."""

    def __init__(self, product: Contraction, epilogue: Epilogue, tiling: Tiling) -> None:
        self.product, self.epilogue, self.tiling = product, epilogue, tiling
        self.own, self.other = product.sides[tiling.side], product.sides[1 - tiling.side]
        terms: Sequence[Axis] = product.reduction.axes
        if tiling.is_prepared:  # Its panels can take the terms in any order, so the other side decides.
            others = product.operands(self.other, self.own)

            def distance(axis: Axis) -> float:
                steps = [step for operand in others for step in analysis.strides_along(operand, [axis])]
                return math.inf if axis.extent is ONE or not all(steps) else max(map(abs, steps), default=0)  # type: ignore[arg-type]

            terms = sorted(terms, key=distance, reverse=True)
        self.gemm = analysis.Gemm(product, epilogue, tiling.rows, tiling.columns, terms)
        self.operands = product.operands(self.own, self.other)
        self.packed_batch = [
            axis for axis in self.gemm.batch if any(axis in operand.variables for operand in self.operands)
        ]
        self.term_bytes = (
            tiling.width * sum(dtypes.bits(dtypes.widened(operand.dtype)) for operand in self.operands) // 8
        )

    def apply(self) -> None:
        gemm, consumer = self.gemm, self.epilogue.stage
        tiling, budget = self.tiling, _panel_budget()
        panel = estimate(gemm.k) * self.term_bytes
        is_fixed = not gemm.k.variables
        # A few rows use each element of a panel once, so there is nothing to gain from a copy of it.
        is_direct = trip_count(self.other) <= tiling.height and tiling.copies_rows and len(gemm.terms) == 1
        is_direct &= self.takes_any_terms
        is_small = (
            is_fixed
            and not self.packs_in_tasks
            and not gemm.n.variables
            and trip_count(self.packed_batch) == 1
        )
        is_small = is_small and panel * estimate(ceil_div(gemm.n, tiling.width)) <= budget // 2
        can_block = self.takes_any_terms and not any(axis.extent.variables for axis in gemm.terms[1:])
        # As in attention: no more terms than rows, and a narrow panel. Packing it whole costs next to nothing.
        can_block &= is_fixed or bool(gemm.n.variables) or not gemm.k.variables <= gemm.m.variables
        is_blocked = not is_direct and can_block and (not is_fixed or panel > budget)
        is_whole = not is_direct and not is_blocked and (is_small or not (can_block or is_fixed))
        is_apart = is_whole or tiling.is_prepared or (not is_blocked and panel > budget)

        panels, tile = self._rewrite()
        step = math.lcm(tiling.height, min(tiling.lanes, LARGEST_SQUARE) if tiling.is_transposed else 1)
        together = 1 if is_whole or is_direct else self._panels_together(panel, is_blocked=is_blocked)
        task, tiles = self._arrange_consumer(step, together, is_blocked=is_blocked, is_whole=is_whole)
        tile.compute_at(consumer, task if is_blocked else tiles)
        depth = self._arrange_tile(
            tile, budget // (self.term_bytes * together) if is_blocked else None, together
        )
        is_far = tiling.is_prepared and self.takes_any_terms and not is_whole and together == 1
        if is_far and knob("prefetch", (True, False)):
            self._fetch_ahead(tile, panels[0], depth if is_blocked else None)
        for stage in panels:
            if is_direct:
                stage.compute_inline()
                continue
            self._arrange_panel(stage, is_whole=is_apart)
            if not is_apart:
                stage.set_scope("local")
                stage.compute_at(*((tile, depth) if is_blocked else (consumer, task)))

    def _rewrite(self) -> tuple[list[Stage], Stage]:
        """Gives the panels, of a tile's width with the terms in turn, and the product in whole tiles."""
        gemm, height, width = self.gemm, self.tiling.height, self.tiling.width
        row = new_axis("row", ceil_div(gemm.m, height) * height)
        column = new_axis("column", ceil_div(gemm.n, width) * width)
        panels, reads = [], {}
        for operand in self.operands:
            panel, term = new_axis("panel", ceil_div(gemm.n, width)), new_axis("term", gemm.k)
            axes = panel, term, new_axis("column", width)
            packed = gemm.pack(
                operand, gemm.columns, axes, panel * width + axes[2], term, batch=self.packed_batch
            )
            panels.append(packed.stage)
            reads[operand] = packed[column // width, analysis.flat_position(gemm.terms), column % width]
        for operand in self.product.operands(self.other, self.own):
            reads[operand] = self._broadcast(operand, row)
        return panels, gemm.tile(
            [row], [column], reads, block=(height, width, 1) if self.skips_masked_terms else None
        )

    def _broadcast(self, operand: Expr, row: Axis) -> Expr:
        """One element for each row. It is read in place unless that is slow, or it has to be computed."""
        gemm, height = self.gemm, self.tiling.height
        long = [axis for axis in gemm.terms if axis.extent is not ONE] or gemm.terms
        is_strided = analysis.strides_along(operand, gemm.rows) == [1]
        is_strided = is_strided and (analysis.strides_along(operand, long[-1:])[0] or 0) > 64
        is_read = isinstance(operand, Read) and operand.dtype not in dtypes.HALVES
        if not is_strided or self.tiling.is_transposed or (is_read and estimate(gemm.n) <= self.tiling.width):
            return gemm.materialize(operand)
        strip, term = new_axis("strip", ceil_div(gemm.m, height)), new_axis("term", gemm.k)
        line = new_axis("line", height)
        packed = gemm.pack(operand, gemm.rows, [strip, term, line], strip * height + line, term)
        stage = packed.stage
        group = stage.tile(strip, term, 16, 16)[0]
        stage.parallel(stage.fuse(*stage.op.axis[:-3], group))
        stage.vectorize(line)
        return packed[row // height, analysis.flat_position(gemm.terms), row % height]

    def _panels_together(self, panel_bytes: int, *, is_blocked: bool) -> int:
        """With few terms, several panels make the output's runs longer. With very many, they share each row's fetch."""
        gemm, tiling = self.gemm, self.tiling
        if gemm.k.variables or tiling.is_transposed or not self.takes_any_terms:
            return 1
        panels = estimate(ceil_div(gemm.n, tiling.width))
        tasks = panels * trip_count(gemm.batch) // (4 * facts().cores) if not tiling.is_prepared else panels
        most = max(min(_PANELS_BYTES // max(panel_bytes, 1), tasks), 1)
        if is_blocked:
            # The stack holds the sums of all of them, and has less room inside a block of a pipeline.
            has_room = not (tiling.is_prepared or self.product.stage.block_rank)
            most = (
                max(min(_DEEP_ROW_BYTES // max(self.term_bytes, 1), panels // facts().cores), 1)
                if has_room
                else 1
            )
        return most if gemm.n.variables else -(-panels // -(-panels // most))

    def _arrange_consumer(
        self, step: int, together: int, *, is_blocked: bool, is_whole: bool
    ) -> tuple[Axis, Axis]:
        """Gives the loop that threads share, and the one in which `step` rows of a tile's width are finished."""
        tiling, consumer, loops = self.tiling, self.epilogue.stage, self.epilogue.loops
        shared, repeated = (
            [loops[axis] for axis in self.gemm.batch if (axis in set(self.packed_batch)) == side]
            for side in (True, False)
        )
        rows, columns = ([loops[axis] for axis in axes] for axes in (tiling.rows, tiling.columns))
        shared[:0] = [axis for axis in consumer.leaf_iter_vars if axis not in set(loops.values())]
        consumer.reorder(*shared, *columns, *repeated, *rows)
        panel, column = consumer.split(consumer.fuse(*columns), tiling.width, exact=True)
        steps, row = consumer.split(consumer.fuse(*rows), step, exact=True)
        neighbours: list[Axis] = []
        if together > 1:
            panel, *neighbours = consumer.split(panel, together)
        if is_whole:
            consumer.reorder(*repeated, steps, panel, row, column)
            task, tiles = [*shared, *repeated, steps], panel
        elif tiling.is_prepared:
            group, tiles = consumer.split(
                steps, self._steps_a_group(trip_count([*shared, *repeated, panel]), step)
            )
            consumer.reorder(*repeated, group, panel, tiles, *neighbours, row, column)
            task = [*shared, *repeated, group, panel]
        else:
            panels = trip_count([*shared, panel])
            length = self._steps_a_task(
                panels, trip_count(repeated), trip_count([steps]), step, is_blocked=is_blocked
            )
            group, tiles = consumer.split(steps, length)
            is_enough = panels >= 4 * facts().cores and not is_blocked and trip_count([group]) == 1
            consumer.reorder(panel, *repeated, group, tiles, *neighbours, row, column)
            task = [*shared, panel] if is_enough else [*shared, panel, *repeated, group]
        consumer.parallel(fused := consumer.fuse(*task))
        if tiling.is_transposed:
            side = min(tiling.lanes, LARGEST_SQUARE)
            _, _, column, row = consumer.tile(column, row, side, side)
        elif estimate(self.gemm.k) <= _SHORT_SUM and self.epilogue.pattern.cost <= _CHEAP_EPILOGUE:
            consumer.unroll(row)  # The sums then go from their registers straight to the output.
        consumer.vectorize(row if tiling.is_transposed else column)
        return fused, [tiles, *neighbours][-1]

    def _steps_a_group(self, panels: int, step: int) -> int:
        """With nothing to pack, a group of rows stays in the cache while every panel goes by."""
        rows, cores = low_estimate(self.gemm.m), facts().cores
        fitting = max(_LARGEST_GROUP // (4 * max(estimate(self.gemm.k), 1)), _FEWEST_GROUP_ROWS)
        # Threads take neighbouring tasks, so each reads its part of the larger side, and all of the smaller.
        groups = 1 if rows <= estimate(self.gemm.n) else cores * -(-rows // (fitting * cores))
        least = -(-2 * cores // panels)
        others = (count for count in (1, cores, 2 * cores, 4 * cores, 16 * cores) if count <= rows // step)
        groups = knob("row groups", [max(count, least) for count in (groups, *others)])
        return -(-rows // (step * groups))

    def _fetch_ahead(self, tile: Stage, panel: Stage, outer: Axis | None) -> None:
        """Constants come from far away. While the strips work on one block of terms, they fetch the next."""
        *_, row, column = tile.op.axis
        tiling, (packed,) = self.tiling, panel.destinations
        loops = [leaf for leaf in tile.leaf_iter_vars if leaf.kind == "reduce" and leaf is not outer]
        length = trip_count(loops)
        strips = min(-(-low_estimate(self.gemm.m) // tiling.height), _FETCHING_STRIPS)
        (read,) = {node for node in walk(*tile.op.body) if isinstance(node, Read) and node.tensor is packed}
        term = analysis.flat_position(self.gemm.terms)
        within = term if outer is None else term % length
        start = substitute(
            buffer_for(packed).flat_index(read.operands), {column: column // tiling.width * tiling.width}
        )
        step = -(-tiling.width // strips)
        share = row // tiling.height % strips * length + within
        ahead = start + (length - within) * tiling.width + share * step
        tile.prefetch(packed, loops[-1], ahead if strips > 1 else start + _NEAR_TERMS * tiling.width)

    def _steps_a_task(self, panels: int, repeats: int, steps: int, step: int, *, is_blocked: bool) -> int:
        """All of them, so that a panel is packed once; unless the threads, or the accumulators, need fewer."""
        cores, most = facts().cores, max(2 * _ROWS_A_PANEL // step, 1)
        if self.gemm.m.variables:
            is_uneven = self.packs_in_tasks and -panels * repeats % cores > panels * repeats / 16
            return -(-_FEWEST_GROUP_ROWS // step) if is_uneven else most
        groups = -(-steps // most) if is_blocked else 1
        tasks = panels * repeats
        while (
            groups < steps
            and -(tasks * groups) % cores > tasks * groups / 8
            and steps * step >= 32 * (groups + 1)
        ):
            groups += 1
        if tasks * groups < 4 * cores:
            groups *= max(min(4 * cores // (tasks * groups), steps * step // (groups * _ROWS_A_PANEL)), 1)
        return -(-steps // groups)

    def _arrange_tile(self, tile: Stage, depth: int | None, together: int = 1) -> Axis:
        """With `depth`, the terms are taken so many at a time; it gives the loop over those blocks."""
        *_, row, column = tile.op.axis
        if trip_count(self.gemm.terms) <= 1 << 14:  # A longer sum keeps the short, compensated blocks.
            tile.sum_block = _SUM_BLOCK
        terms = list(self.gemm.terms)
        if depth is None:
            pattern = analysis.access_pattern(self.product.schedule, tile)
            terms = [tile.fuse(*run) for run in pattern.runs(terms)]
        strips, row = tile.split(row, self.tiling.height)
        around = []
        if depth is not None:
            count = max(min(depth, _SUM_BLOCK * 4) // trip_count(terms[1:]), 1)
            size = estimate(terms[0].extent)
            evened = count if terms[0].extent.variables else -(-size // -(-size // count))
            outer, terms[0] = tile.split(terms[0], evened)
            around = [outer]
        *panels, column = tile.split(column, self.tiling.width) if around and together > 1 else [column]
        tile.reorder(*around, strips, *panels, *terms, row, column)
        # With symbolic sizes there are several copies of this loop, and unrolling them takes too long to compile.
        if len(terms) > 1 and not self.gemm.k.variables and trip_count(terms[-1:]) <= 3:
            tile.unroll(terms[-1])
        tile.unroll(row)
        tile.vectorize(column)
        return around[0] if around else strips

    def _arrange_panel(self, stage: Stage, *, is_whole: bool) -> None:
        *outer, term, column = stage.op.axis
        if self.tiling.packs_across:
            side = min(self.tiling.lanes, LARGEST_SQUARE)
            _, _, column, term = stage.tile(column, term, side, side)
            stage.reorder(term, column)
        elif not self.gemm.k.variables:  # A loop for each of the terms' axes saves dividing by their lengths.
            for place, axis in enumerate(axis for axis in self.gemm.terms[:0:-1] if trip_count([axis]) > 1):
                term, inner = stage.split(term, axis.extent)
                if not place and trip_count([axis]) <= 3:
                    stage.unroll(inner)
        if is_whole:
            stage.parallel(stage.fuse(*outer))
        stage.vectorize(column)
