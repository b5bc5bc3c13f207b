"""Chooses how the CPU arranges a contraction: in panels, in words of small integers, or in strips with the next."""

from collections.abc import Sequence

import attrs

from genericfunc import GenericFunc
from schedules import knob
from schedules.analysis.access import traffic, trips
from schedules.analysis.contraction import (
    Contraction,
    host_of,
    in_output_order,
    match_contraction,
    name_of,
    new_axis,
    padded,
    point_at,
    position_in,
    size_of,
)
from schedules.analysis.int8_packing import byte_factors, in_words
from schedules.analysis.reduction import is_unscheduled, match_chain
from schedules.analysis.strips import Strips, dependents_of, match_strips
from schedules.ir.cost import estimate, modest
from schedules.ir.expr import Axis, Expr, Read
from schedules.te import Schedule, Stage, Tensor
from targets.cpu.integers import Instruction, instruction_for
from targets.cpu.panels import Arrangement
from targets.cpu.reduce import costly_stages
from targets.cpu.tiling import Tiling, tilings
from targets.cpu.widths import second_cache
from targets.machine import facts

_MOST_TILINGS = 8
_STRIPS_A_GROUP = 8
_WORD_BLOCK = 32  # What an intrinsic takes of a sum whose length is symbolic.


@attrs.frozen(eq=False)
class _Site:
    """A product, with the stage that is to hold its tiles, and the tilings that it could have."""

    product: Contraction
    host: Stage
    loops: dict[Axis, Axis]
    order: list[Axis]
    tilings: list[Tiling]

    @classmethod
    def of(cls, product: Contraction) -> "_Site":
        host, loops = host_of(product)
        flow = traffic(product.schedule, host)
        if host is product.stage:  # Its reads move to the tile.
            flow = attrs.evolve(flow, reads=(), tested=frozenset())
        order = in_output_order(host, loops, flow)
        return cls(product, host, loops, order, tilings(product, order, flow, loops, facts()))

    def absorbing(self, tiling: Tiling) -> Contraction:
        sides = self.product.sides
        return self.product.absorb_inputs(sides[tiling.side], sides[1 - tiling.side])

    def down(self, rows: Axis) -> list[Tiling]:
        """The tilings whose rows are that axis alone."""
        return [each for each in self.tilings if set(each.rows) == {rows} and not each.is_transposed]


def arrange(s: Schedule, out: Tensor) -> None:
    product = match_contraction(s, s[out])
    assert product is not None
    site, strips = _Site.of(product), match_strips(product)
    if strips is not None and is_unscheduled(site.host) and _arrange_strips(strips, site):
        return
    # A record was measured where both sides are packed in each call, so it must not undo packing a constant once.
    allowed = [each for each in site.tilings if each.is_prepared >= site.tilings[0].is_prepared]
    ranked = allowed[:_MOST_TILINGS]
    label = knob("tile", [each.label for each in ranked])
    tiling = next(each for each in ranked if each.label == label)
    product = site.absorbing(tiling)
    types = [each.dtype for each in byte_factors(product) or ()]
    if types and (instruction := instruction_for(types[1 - tiling.side], types[tiling.side], facts())):
        _WordArrangement(product, tiling, site.order, instruction).apply(site.host, site.loops)
    else:
        Arrangement(product, tiling, site.order).apply(site.host, site.loops)


def _arrange_strips(strips: Strips, first: _Site) -> bool:
    """Takes a tile's rows through both products at once, so that what lies between them stays in the cache."""
    s, last = first.product.schedule, _Site.of(strips.last)
    pairs = [
        (a, b)
        for a in first.down(strips.first_rows)
        for b in last.down(strips.last_rows)
        if b.height % a.height == 0 and not (a.is_prepared or b.is_prepared)
    ]
    if not pairs:
        return False
    early, late = min(pairs, key=lambda pair: pair[0].cycles + pair[1].cycles)
    for stage in set(costly_stages(s, inlined=True)) & set(dependents_of(s, first.product.stage)):
        stage.compute_root()
    before = _StripArrangement(first.absorbing(early), early, first.order)
    panels, _, _ = before.place(first.host, first.loops, panels_outside=True)
    behind = _StripArrangement(last.absorbing(late), late, last.order)
    more, batch, steps = behind.place(last.host, last.loops, panels_outside=False)
    elements = sum(modest(each.k) * modest(each.n) for each in (before, behind))
    if 4 * elements > second_cache(facts()) // 2:  # The panels no longer stay, so strips share each fetch.
        steps, _ = last.host.split(steps, _STRIPS_A_GROUP)
    # Few tasks, since each has buffers of its own, and packs both products' panels.
    heads = trips([axis for axis in batch if not axis.extent.variables])
    parts = -(-3 * facts().cores // heads)
    if parts > 1:
        part, steps = last.host.split(steps, nparts=parts)
        batch.append(part)
    last.host.parallel(task := last.host.fuse(*batch))
    for stage in (*panels, *more):
        stage.compute_at(last.host, task)
    later = dependents_of(s, first.product.stage)
    between = [first.product.stage, *later[: later.index(strips.last.stage)]]
    for stage in between[::-1]:
        if is_unscheduled(stage):
            kind = "reduce" if match_chain(s, stage).reductions else "injective"
            GenericFunc.get(f"schedule_{kind}_from_existing")(s, stage.op.output(0))
    later = dependents_of(s, first.product.stage)  # A hook may have added some.
    for stage in (first.product.stage, *later[: later.index(strips.last.stage)]):
        if not stage.is_inlined and stage.attachment is None:
            stage.marks = {axis: mark for axis, mark in stage.marks.items() if mark != "parallel"}
            stage.compute_at(last.host, steps)
    return True


class _StripArrangement(Arrangement):
    def place(
        self, host: Stage, loops: dict[Axis, Axis], *, panels_outside: bool
    ) -> tuple[list[Stage], list[Axis], Axis]:
        """Gives the panels, which are still to be attached, the loops of the batch, and that of the strips."""
        tiling, panels = self.tiling, [self._pack(each) for each in self.operands]
        tile = self._tile(panels)
        self.product.finish(tile, [*self.batch, position_in(tiling.rows), position_in(tiling.columns)], host)
        rows, columns = ([loops[axis] for axis in axes] for axes in (tiling.rows, tiling.columns))
        batch = [axis for axis in host.leaf_iter_vars if axis not in {*rows, *columns}]
        host.reorder(*batch, *rows, *columns)
        steps, row = host.split(rows[0], tiling.height, exact=True)
        panel, column = host.split(host.fuse(*columns), tiling.width, exact=True)
        outer, inner = (panel, steps) if panels_outside else (steps, panel)
        host.reorder(outer, inner, row, column)
        host.vectorize(column)
        tile.compute_at(host, inner)
        self._arrange_tile(tile, None)
        for stage in panels:
            self._arrange_panel(stage, is_whole=False)
        return panels, batch, steps


class _WordArrangement(Arrangement):
    """A product of 8-bit integers. Both sides are packed into words, and an intrinsic works out each tile."""

    takes_any_terms = False

    def __init__(
        self, product: Contraction, tiling: Tiling, order: Sequence[Axis], instruction: Instruction
    ) -> None:
        is_fixed = not size_of(product.reduction.axes).variables
        self.words = in_words(product, 1 - tiling.side, instruction.types, 1 if is_fixed else _WORD_BLOCK)
        super().__init__(self.words, tiling, order)
        self.depth = estimate(self.k) if is_fixed else _WORD_BLOCK
        self.intrinsic = instruction.tile(tiling.height, tiling.vectors, tiling.lanes, self.depth)

    def _broadcast(self, operand: Expr, point: dict[Expr, Expr], row: Axis) -> Expr:
        batch = self._fresh([axis for axis in self.batch if axis in operand.variables])
        line, term = new_axis("line", row.extent), new_axis("term", self.k)
        own = {**self.short, **batch, **point_at(self.tiling.rows, line), **point_at(self.reduced, term)}
        stage = self.product.add(
            f"{name_of(operand)}.words", [*batch.values(), line, term], [padded(operand, own, line < self.m)]
        )
        stage.parallel(stage.fuse(*batch.values(), line))
        run = self.words.run
        stage.vectorize(term if run.variables or not estimate(run) else stage.split(term, run)[1])
        return Read(stage.destinations[0], (*(point[axis] for axis in batch), row, position_in(self.reduced)))

    def _arrange_tile(self, tile: Stage, depth: int | None) -> Axis:
        *_, row, column = tile.op.axis
        tile.set_scope("local")
        strips, row = tile.split(row, self.tiling.height)
        outer, term = tile.split(self.reduced[0], self.depth)
        tile.reorder(strips, outer, row, column, term)
        tile.tensorize(row, self.intrinsic)
        tile.vectorize(column)
        return strips

    def _arrange_panel(self, stage: Stage, *, is_whole: bool) -> None:
        if is_whole:
            stage.parallel(stage.fuse(*stage.op.axis[:-2]))
        stage.vectorize(stage.op.axis[-1])
