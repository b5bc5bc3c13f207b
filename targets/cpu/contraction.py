"""Chooses how the CPU arranges a contraction: in panels, in words of small integers, or in strips with the next."""

import attrs

from genericfunc import GenericFunc
from schedules import analysis, knob
from schedules.analysis import Contraction, Epilogue, estimate, low_estimate, new_axis, trip_count
from schedules.loops import Expr
from schedules.te import Axis, Schedule, Stage, Tensor
from targets import facts
from targets.cpu.blocking import arrange_blocks
from targets.cpu.integers import Instruction, instruction_for
from targets.cpu.panels import Arrangement
from targets.cpu.reduce import costly_stages
from targets.cpu.tiling import Tiling, tilings
from targets.cpu.widths import second_cache

_MOST_TILINGS = 8
_STRIPS_A_GROUP = 8
_WORD_BLOCK = 32  # What an intrinsic takes of a sum whose length is symbolic.


@attrs.frozen(eq=False)
class _Candidate:
    """A product, with the stage that is to hold its tiles, and the tilings that it could have."""

    product: Contraction
    epilogue: Epilogue
    tilings: list[Tiling]

    @classmethod
    def of(cls, product: Contraction) -> "_Candidate":
        epilogue = product.epilogue()
        return cls(product, epilogue, tilings(product, epilogue, facts()))

    def absorbing(self, tiling: Tiling) -> Contraction:
        sides = self.product.sides
        return self.product.absorb_inputs(sides[tiling.side], sides[1 - tiling.side])

    def down(self, rows: Axis) -> list[Tiling]:
        """The tilings whose rows are that axis alone."""
        return [tiling for tiling in self.tilings if set(tiling.rows) == {rows} and not tiling.is_transposed]


def arrange(s: Schedule, out: Tensor) -> None:
    product = analysis.match_contraction(s, s[out])
    assert product is not None
    strips = analysis.match_strips(product)
    if strips is None and arrange_blocks(s, product.stage):
        return
    candidate = _Candidate.of(product)
    if strips is not None and _arrange_strips(strips, candidate):
        return
    ranked = candidate.tilings[:_MOST_TILINGS]
    label = knob("tile", [tiling.label for tiling in ranked])
    tiling = next(tiling for tiling in ranked if tiling.label == label)
    product = candidate.absorbing(tiling)
    types = [factor.dtype for factor in analysis.int8_factors(product) or ()]
    if types and (instruction := instruction_for(types[1 - tiling.side], types[tiling.side], facts())):
        _WordArrangement(product, candidate.epilogue, tiling, instruction).apply()
    else:
        Arrangement(product, candidate.epilogue, tiling).apply()


def _arrange_strips(strips: analysis.Strips, first: _Candidate) -> bool:
    """Takes a tile's rows through both products at once, so that what lies between them stays in the cache."""
    if not analysis.is_unscheduled(first.epilogue.stage):
        return False
    s, last = first.product.schedule, _Candidate.of(strips.last)
    pairs = [
        (a, b)
        for a in first.down(strips.first_rows)
        for b in last.down(strips.last_rows)
        if b.height % a.height == 0
    ]
    if not pairs:
        return False
    early, late = min(pairs, key=lambda pair: pair[0].cycles + pair[1].cycles)
    for stage in set(costly_stages(s, inlined=True)) & set(analysis.dependents_of(s, first.product.stage)):
        stage.compute_root()
    before = _StripArrangement(first.absorbing(early), first.epilogue, early)
    panels, _, _ = before.place(panels_outside=True)
    behind = _StripArrangement(last.absorbing(late), last.epilogue, late)
    more, batch, steps = behind.place(panels_outside=False)
    consumer = last.epilogue.stage
    elements = sum(low_estimate(half.gemm.k) * low_estimate(half.gemm.n) for half in (before, behind))
    if 4 * elements > second_cache(facts()) // 2:  # The panels no longer stay, so strips share each fetch.
        steps, _ = consumer.split(steps, _STRIPS_A_GROUP)
    # Few tasks, since each has buffers of its own, and packs both products' panels.
    heads = trip_count([axis for axis in batch if not axis.extent.variables])
    parts = -(-3 * facts().cores // heads)
    if parts > 1:
        part, steps = consumer.split(steps, nparts=parts)
        batch.append(part)
    consumer.parallel(task := consumer.fuse(*batch))
    for stage in (*panels, *more):
        stage.compute_at(consumer, task)

    def between() -> list[Stage]:
        later = analysis.dependents_of(s, first.product.stage)
        return [first.product.stage, *later[: later.index(strips.last.stage)]]

    for stage in reversed(between()):
        if analysis.is_unscheduled(stage):
            kind = "reduce" if analysis.match_chain(s, stage).reductions else "injective"
            GenericFunc.get(f"schedule_{kind}_from_existing")(s, stage.op.output(0))
    for stage in between():  # A hook may have added some.
        if not stage.is_inlined and stage.attachment is None:
            stage.marks = {axis: mark for axis, mark in stage.marks.items() if mark != "parallel"}
            stage.compute_at(consumer, steps)
    return True


class _StripArrangement(Arrangement):
    def place(self, *, panels_outside: bool) -> tuple[list[Stage], list[Axis], Axis]:
        """Gives the panels, which are still to be attached, the loops of the batch, and that of the strips."""
        panels, tile = self._rewrite()
        consumer, (batch, row, column) = self.epilogue.stage, self.gemm.fuse_epilogue()
        steps, row = consumer.split(row, self.tiling.height, exact=True)
        panel, column = consumer.split(column, self.tiling.width, exact=True)
        outer, inner = (panel, steps) if panels_outside else (steps, panel)
        consumer.reorder(outer, inner, row, column)
        consumer.vectorize(column)
        tile.compute_at(consumer, inner)
        self._arrange_tile(tile, None)
        for stage in panels:
            self._arrange_panel(stage, is_whole=False)
        return panels, batch, steps


class _WordArrangement(Arrangement):
    """A product of 8-bit integers. Both sides are packed into words, and an intrinsic works out each tile."""

    takes_any_terms = False

    def __init__(
        self, product: Contraction, epilogue: Epilogue, tiling: Tiling, instruction: Instruction
    ) -> None:
        is_fixed = not analysis.total_extent(product.reduction.axes).variables
        multiple = 1 if is_fixed else _WORD_BLOCK
        self.words = analysis.pack_int8(product, 1 - tiling.side, instruction.types, multiple)
        super().__init__(self.words, epilogue, tiling)
        self.depth = estimate(self.gemm.k) if is_fixed else _WORD_BLOCK
        self.intrinsic = instruction.tile(tiling.height, tiling.vectors, tiling.lanes, self.depth)

    def _broadcast(self, operand: Expr, row: Axis) -> Expr:
        line, term = new_axis("line", row.extent), new_axis("term", self.gemm.k)
        packed = self.gemm.pack(operand, self.gemm.rows, [line, term], line, term, name="words")
        stage, run = packed.stage, self.words.run
        stage.parallel(stage.fuse(*stage.op.axis[:-1]))
        stage.vectorize(term if run.variables or not estimate(run) else stage.split(term, run)[1])
        return packed[row, analysis.flat_position(self.gemm.terms)]

    def _arrange_tile(self, tile: Stage, depth: int | None) -> Axis:
        *_, row, column = tile.op.axis
        strips, row = tile.split(row, self.tiling.height)
        outer, term = tile.split(self.gemm.terms[0], self.depth)
        tile.reorder(strips, outer, row, column, term)
        tile.tensorize(row, self.intrinsic)
        tile.vectorize(column)
        return strips

    def _arrange_panel(self, stage: Stage, *, is_whole: bool) -> None:
        if is_whole:
            stage.parallel(stage.fuse(*stage.op.axis[:-2]))
        stage.vectorize(stage.op.axis[-1])
