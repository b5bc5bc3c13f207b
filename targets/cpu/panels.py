"""The CPU's usual contraction: one side packed in panels, and a tile of accumulators in registers."""

import math
from collections.abc import Sequence

from schedules.analysis.access import traffic, trips
from schedules.analysis.contraction import (
    Contraction,
    blocks,
    held,
    name_of,
    new_axis,
    padded,
    point_at,
    position_in,
    size_of,
    step_along,
)
from schedules.ir import dtypes
from schedules.ir.cost import MODEST_SIZE, estimate, modest
from schedules.ir.expr import ONE, ZERO, Axis, Expr, Read, Reduce, substitute, walk
from schedules.ir.operations import cast
from schedules.ir.promotion import apply
from schedules.lowering.program import buffer_for
from schedules.te import Stage
from targets.cpu.injective import LARGEST_SQUARE
from targets.cpu.tiling import Tiling
from targets.cpu.widths import second_cache
from targets.machine import facts

_SUM_BLOCK = 256
_LARGEST_PANEL = 640 << 10
_LARGEST_GROUP = 256 << 10
_FETCHING_STRIPS = 16
_NEAR_TERMS = 16
_ROWS_A_PANEL = 384  # So many repay packing a panel again.


class Arrangement:
    takes_any_terms = True
    """Whether its tile can take a block of the terms, or read them where they lie."""

    def __init__(self, product: Contraction, tiling: Tiling, order: Sequence[Axis]) -> None:
        self.product, self.tiling, self.reduced = product, tiling, product.reduction.axes
        self.own, self.other = product.sides[tiling.side], product.sides[1 - tiling.side]
        if tiling.is_prepared:  # Its panels can take the terms in any order, so the other side decides.
            others = product.operands(self.other, self.own)

            def distance(axis: Axis) -> float:
                steps = [step for each in others for step in step_along(each, [axis])]
                return math.inf if axis.extent is ONE or not all(steps) else max(map(abs, steps), default=0)  # type: ignore[arg-type]

            self.reduced = tuple(sorted(self.reduced, key=distance, reverse=True))
        tiled = {*tiling.rows, *tiling.columns}
        self.batch = [axis for axis in order if axis not in tiled]
        self.m, self.n, self.k = (size_of(axes) for axes in (tiling.rows, tiling.columns, self.reduced))
        self.short = {axis: ZERO for axis in product.stage.op.axis if axis.extent is ONE}
        self.operands = product.operands(self.own, self.other)
        self.packed_batch = [axis for axis in self.batch if axis not in set(self.other)]
        self.term_bytes = (
            tiling.width * sum(dtypes.bits(dtypes.widened(each.dtype)) for each in self.operands) // 8
        )
        self.name = product.stage.op.name

    def apply(self, host: Stage, loops: dict[Axis, Axis]) -> None:
        tiling, budget = self.tiling, min(second_cache(facts()) // 2, _LARGEST_PANEL)
        panel = estimate(self.k) * self.term_bytes
        is_fixed = not self.k.variables
        # A few rows use each element of a panel once, so there is nothing to gain from a copy of it.
        is_direct = trips(self.other) <= tiling.height and tiling.copies_rows and len(self.reduced) == 1
        is_direct &= self.takes_any_terms
        is_small = (
            is_fixed
            and not self.n.variables
            and panel * estimate(blocks(self.n, tiling.width)) <= budget // 2
        )
        can_block = self.takes_any_terms and not any(axis.extent.variables for axis in self.reduced[1:])
        # As in attention: no more terms than rows, and a narrow panel. Packing it whole costs next to nothing.
        can_block &= is_fixed or bool(self.n.variables) or not self.k.variables <= self.m.variables
        is_blocked = not is_direct and can_block and (not is_fixed or panel > budget)
        is_whole = (
            not is_direct
            and not is_blocked
            and (not (can_block or is_fixed) or (is_small and trips(self.packed_batch) == 1))
        )
        is_apart = is_whole or tiling.is_prepared or (not is_blocked and panel > budget)

        panels = [self._pack(each) for each in self.operands]
        tile = self._tile(panels)
        self.product.finish(tile, [*self.batch, position_in(tiling.rows), position_in(tiling.columns)], host)
        step = math.lcm(tiling.height, min(tiling.lanes, LARGEST_SQUARE) if tiling.is_transposed else 1)
        task, tiles = self._arrange_host(host, loops, step, is_blocked=is_blocked, is_whole=is_whole)
        tile.compute_at(host, task if is_blocked else tiles)
        depth = self._arrange_tile(tile, budget // self.term_bytes if is_blocked else None)
        if tiling.is_prepared and self.takes_any_terms and not is_whole:
            self._fetch_ahead(tile, panels[0], depth if is_blocked else None)
        for stage in panels:
            if is_direct:
                stage.compute_inline()
                continue
            self._arrange_panel(stage, is_whole=is_apart)
            if not is_apart:
                stage.set_scope("local")
                stage.compute_at(*((tile, depth) if is_blocked else (host, task)))

    def _fresh(self, axes: Sequence[Axis]) -> dict[Expr, Axis]:
        return {axis: new_axis(axis.name, axis.extent) for axis in axes}

    def _pack(self, operand: Expr) -> Stage:
        """Panels of a tile's width, in which the terms follow each other."""
        batch, width = self._fresh(self.packed_batch), self.tiling.width
        panel, term, column = (
            new_axis("panel", blocks(self.n, width)),
            new_axis("term", self.k),
            new_axis("column", width),
        )
        position = panel * width + column
        point = {
            **self.short,
            **batch,
            **point_at(self.tiling.columns, position),
            **point_at(self.reduced, term),
        }
        value = padded(cast(operand, dtypes.widened(operand.dtype)), point, position < self.n)
        return self.product.add(f"{name_of(operand)}.packed", [*batch.values(), panel, term, column], [value])

    def _tile(self, panels: Sequence[Stage]) -> Stage:
        """The product, with whole tiles of rows and columns, so that nothing in its loops needs a guard."""
        tiling, batch = self.tiling, self._fresh(self.batch)
        row = new_axis("row", blocks(self.m, tiling.height) * tiling.height)
        column = new_axis("column", blocks(self.n, tiling.width) * tiling.width)
        point = {**self.short, **batch}
        point |= point_at(tiling.rows, apply("minimum", row, self.m - 1))
        point |= point_at(tiling.columns, apply("minimum", column, self.n - 1))
        place = (
            *(batch[axis] for axis in self.packed_batch),
            column // tiling.width,
            position_in(self.reduced),
            column % tiling.width,
        )
        values = {
            each: held(Read(stage.destinations[0], place), each)
            for each, stage in zip(self.operands, panels, strict=True)
        }
        for operand in self.product.operands(self.other, self.own):
            values[operand] = self._broadcast(operand, point, row)
        reduction = self.product.reduction
        sources = [substitute(each, {**point, **values}) for each in self.product.sources]
        operands = (*sources, *(substitute(each, point) for each in reduction.initial), reduction.where)
        body = [Reduce(reduction.combiner, self.reduced, place, operands) for place in range(len(sources))]
        return self.product.add(f"{self.name}.tile", [*batch.values(), row, column], body, self.reduced)

    def _broadcast(self, operand: Expr, point: dict[Expr, Expr], row: Axis) -> Expr:
        """One element for each row. It is read in place unless that is slow, or it has to be computed."""
        tiling, wide = self.tiling, cast(operand, dtypes.widened(operand.dtype))
        long = [axis for axis in self.reduced if axis.extent is not ONE] or self.reduced
        is_strided = step_along(operand, tiling.rows) == [1] and (step_along(operand, long[-1:])[0] or 0) > 64
        if estimate(self.n) <= tiling.width and isinstance(wide, Read):
            return substitute(operand, point)
        if is_strided and not tiling.is_transposed:
            batch = self._fresh([axis for axis in self.batch if axis in operand.variables])
            strip, term, line = (
                new_axis("strip", blocks(self.m, tiling.height)),
                new_axis("term", self.k),
                new_axis("line", tiling.height),
            )
            position = strip * tiling.height + line
            own = {**self.short, **batch, **point_at(tiling.rows, position), **point_at(self.reduced, term)}
            stage = self.product.add(
                f"{name_of(operand)}.packed",
                [*batch.values(), strip, term, line],
                [padded(wide, own, position < self.m)],
            )
            group = stage.tile(strip, term, 16, 16)[0]
            stage.parallel(stage.fuse(*batch.values(), group))
            stage.vectorize(line)
            place = (
                *(point[axis] for axis in batch),
                row // tiling.height,
                position_in(self.reduced),
                row % tiling.height,
            )
            return held(Read(stage.destinations[0], place), operand)
        if isinstance(wide, Read):
            return substitute(operand, point)
        reads = [node for node in walk(operand) if isinstance(node, Read)]
        around_reads = walk(operand, skip=lambda node: isinstance(node, Read))
        if len(reads) == 1 and not any(isinstance(node, Axis) for node in around_reads):
            # In the input's own shape, which a window's overlap cannot inflate.
            (read,) = reads
            axes = [new_axis(f"i{at}", size) for at, size in enumerate(read.tensor.shape)]
            value, indices = substitute(wide, {read: Read(read.tensor, tuple(axes))}), read.operands
        else:
            used = [
                axis for axis in (*self.product.stage.op.axis, *self.reduced) if axis in operand.variables
            ]
            fresh = self._fresh(used)
            axes, indices = list(fresh.values()), tuple(axis - axis.start for axis in used)
            value = substitute(wide, {axis: axis.start + fresh[axis] for axis in used})
        stage = self.product.add(f"{name_of(operand)}.operand", axes, [value])
        return held(substitute(Read(stage.destinations[0], indices), point), operand)

    def _arrange_host(
        self, host: Stage, loops: dict[Axis, Axis], step: int, *, is_blocked: bool, is_whole: bool
    ) -> tuple[Axis, Axis]:
        """Gives the loop that threads share, and the one in which `step` rows of a tile's width are finished."""
        tiling = self.tiling
        shared, repeated = (
            [loops[axis] for axis in self.batch if (axis in set(self.packed_batch)) == side]
            for side in (True, False)
        )
        rows, columns = ([loops[axis] for axis in axes] for axes in (tiling.rows, tiling.columns))
        shared[:0] = [axis for axis in host.leaf_iter_vars if axis not in set(loops.values())]
        host.reorder(*shared, *columns, *repeated, *rows)
        panel, column = host.split(host.fuse(*columns), tiling.width, exact=True)
        steps, row = host.split(host.fuse(*rows), step, exact=True)
        if is_whole:
            host.reorder(*repeated, steps, panel, row, column)
            task, tiles = [*shared, *repeated, steps], panel
        elif tiling.is_prepared:
            group, tiles = host.split(steps, self._steps_a_group(trips([*shared, *repeated, panel]), step))
            host.reorder(*repeated, group, panel, tiles, row, column)
            task = [*shared, *repeated, group, panel]
        else:
            panels = trips([*shared, panel])
            length = self._steps_a_task(panels, trips(repeated), trips([steps]), step, is_blocked=is_blocked)
            group, tiles = host.split(steps, length)
            is_enough = panels >= 4 * facts().cores and not is_blocked and trips([group]) == 1
            host.reorder(panel, *repeated, group, tiles, row, column)
            task = [*shared, panel] if is_enough else [*shared, panel, *repeated, group]
        host.parallel(fused := host.fuse(*task))
        if tiling.is_transposed:
            side = min(tiling.lanes, LARGEST_SQUARE)
            _, _, column, row = host.tile(column, row, side, side)
        host.vectorize(row if tiling.is_transposed else column)
        return fused, tiles

    def _steps_a_group(self, panels: int, step: int) -> int:
        """With nothing to pack, a group of rows stays in the cache while every panel goes by."""
        rows, cores = modest(self.m), facts().cores
        fitting = max(_LARGEST_GROUP // (4 * max(estimate(self.k), 1)), MODEST_SIZE)
        # Threads take neighbouring tasks, so each reads its part of the larger side, and all of the smaller.
        groups = 1 if rows <= estimate(self.n) else cores * -(-rows // (fitting * cores))
        groups = max(groups, -(-2 * cores // panels))
        return -(-rows // (step * groups))

    def _fetch_ahead(self, tile: Stage, panel: Stage, outer: Axis | None) -> None:
        """Constants come from far away. While the strips work on one block of terms, they fetch the next."""
        *_, row, column = tile.op.axis
        tiling, (packed,) = self.tiling, panel.destinations
        loops = [each for each in tile.leaf_iter_vars if each.kind == "reduce" and each is not outer]
        length, strips = trips(loops), min(-(-modest(self.m) // tiling.height), _FETCHING_STRIPS)
        (read,) = {node for node in walk(*tile.op.body) if isinstance(node, Read) and node.tensor is packed}
        term = position_in(self.reduced)
        within = term if outer is None else term % length
        start = substitute(
            buffer_for(packed).flat_index(read.operands), {column: column // tiling.width * tiling.width}
        )
        step = -(-tiling.width // strips)
        share = row // tiling.height % strips * length + within
        ahead = start + (length - within) * tiling.width + share * step
        tile.prefetches[loops[-1]] = packed, ahead if strips > 1 else start + _NEAR_TERMS * tiling.width

    def _steps_a_task(self, panels: int, repeats: int, steps: int, step: int, *, is_blocked: bool) -> int:
        """All of them, so that a panel is packed once; unless the threads, or the accumulators, need fewer."""
        cores, most = facts().cores, max(2 * _ROWS_A_PANEL // step, 1)
        if self.m.variables:
            return most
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

    def _arrange_tile(self, tile: Stage, depth: int | None) -> Axis:
        """With `depth`, the terms are taken so many at a time; it gives the loop over those blocks."""
        *_, row, column = tile.op.axis
        if trips(self.reduced) <= 1 << 14:  # A longer sum keeps the short, compensated blocks.
            tile.sum_block = _SUM_BLOCK
        tile.set_scope("local")
        flow = traffic(self.product.schedule, tile)
        terms = [tile.fuse(*run) for run in flow.runs(self.reduced)] if depth is None else list(self.reduced)
        strips, row = tile.split(row, self.tiling.height)
        around = []
        if depth is not None:
            count = max(min(depth, _SUM_BLOCK * 4) // trips(terms[1:]), 1)
            size = estimate(terms[0].extent)
            evened = count if terms[0].extent.variables else -(-size // -(-size // count))
            outer, terms[0] = tile.split(terms[0], evened)
            around = [outer]
        tile.reorder(*around, strips, *terms, row, column)
        # With symbolic sizes there are several copies of this loop, and unrolling them takes too long to compile.
        if len(terms) > 1 and not self.k.variables and trips(terms[-1:]) <= 3:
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
        if is_whole:
            stage.parallel(stage.fuse(*outer))
        stage.vectorize(column)
