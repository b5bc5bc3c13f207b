"""Chooses how the CPU arranges a contraction: in panels, in words of small integers, or in strips with the next."""

from collections.abc import Sequence

from schedules import analysis, dtypes, knob
from schedules.analysis import Contraction, Epilogue, estimate, new_axis
from schedules.loops import Call, Expr
from schedules.te import Axis, Schedule, Stage, Tensor
from targets import facts
from targets.cpu.blocking import arrange_blocks
from targets.cpu.few_rows import FewRows
from targets.cpu.integers import Instruction, instruction_for
from targets.cpu.panels import Arrangement
from targets.cpu.stencil import write_out_mixing
from targets.cpu.strips import arrange_strips
from targets.cpu.tiling import Tiling, decoding_tilings, tilings

_MOST_TILINGS = 8
_FEW_ROWS, _FEW_DECODING_ROWS = 2, 6
_WORD_BLOCK = 32  # What an intrinsic takes of a sum whose length is symbolic.


def arrange(s: Schedule, out: Tensor) -> None:
    product = analysis.match_contraction(s, s[out])
    assert product is not None
    if write_out_mixing(s, product.stage):
        return
    if (weights := analysis.match_narrow_weights(product)) is not None:
        _arrange_narrow(weights)
        return
    strips = analysis.match_strips(product)
    if strips is None and arrange_blocks(s, product.stage):
        product.stage.refusals.clear()  # The stage that now computes its blocks has told its own.
        return
    epilogue = product.epilogue() if strips is None else arrange_strips(product, strips)
    if epilogue is None:
        return
    tiling = _chosen(tilings(product, epilogue, facts()))
    product = product.absorb_inputs(product.sides[tiling.side], product.sides[1 - tiling.side])
    types = [factor.dtype for factor in analysis.int8_factors(product) or ()]
    if types and (instruction := instruction_for(types[1 - tiling.side], types[tiling.side], facts())):
        _WordArrangement(product, epilogue, tiling, instruction).apply()
        return
    if not types and _multiplies_bytes(product):
        product.stage.refuse(
            "8-bit instructions",
            "its terms are not plain products of two 8-bit integers, summed in int32",
            'Write te.sum(a.astype("int32") * b.astype("int32"), k), and correct for zero points afterwards.',
        )
    may_be_one_row = len(product.reduction.axes) == 1 and all(axis.extent.variables for axis in tiling.rows)
    if may_be_one_row and tiling.is_prepared and _is_matrix_product(product, tiling):
        _WeightArrangement(product, epilogue, tiling).apply()
        return
    Arrangement(product, epilogue, tiling).apply()


def _is_matrix_product(product: Contraction, tiling: Tiling) -> bool:
    term, (rows, columns) = product.sources[0], (tiling.rows, tiling.columns)
    operands = {*product.operands(rows, columns), *product.operands(columns, rows)}
    is_whole = len(rows) + len(columns) == sum(map(len, product.sides))
    is_product = isinstance(term, Call) and term.op == "multiply" and set(term.operands) == operands
    return is_whole and is_product and analysis.is_plain_product(product)


def _chosen(ranked: Sequence[Tiling]) -> Tiling:
    label = knob("tile", [tiling.label for tiling in ranked[:_MOST_TILINGS]])
    return next(tiling for tiling in ranked if tiling.label == label)


def _arrange_narrow(weights: analysis.NarrowWeights) -> None:
    product, epilogue = weights.product, weights.product.epilogue()
    tiling = _chosen(decoding_tilings(product, epilogue, weights.side, facts()))
    panels = weights.in_panels(tiling.columns, tiling.width)
    _WeightArrangement(weights.reading(panels, tiling.columns)[0], epilogue, tiling, panels).apply()


class _WeightArrangement(Arrangement):
    """A product by constant weights, with a second kernel for a few rows.

    Given the panels of `narrow` weights, each task of the tiled kernel decodes its own into the cache.
    """

    def __init__(
        self, product: Contraction, epilogue: Epilogue, tiling: Tiling, narrow: analysis.Panels | None = None
    ) -> None:
        super().__init__(product, epilogue, tiling)
        self._narrow, self.packs_in_tasks = narrow, narrow is not None

    def _rewrite(self) -> tuple[list[Stage], Stage]:
        (packed,), tile = super()._rewrite()
        kernel = FewRows(self.gemm, tile, self._narrow or analysis.Panels.of(packed))
        most = _FEW_ROWS if self._narrow is None else _FEW_DECODING_ROWS
        self.epilogue.stage.write_kernels(kernel.write, when=self.gemm.m <= most)
        return [packed], tile


def _multiplies_bytes(product: Contraction) -> bool:
    """Whether it is a large sum of integers that all come from bytes."""
    reduction, reads = product.reduction, analysis.stored_reads(product.schedule, product.stage)
    types = {read.dtype for read in reads if not read.variables.isdisjoint(reduction.axes)}
    is_product = isinstance(term := product.sources[0], Call) and term.op in ("multiply", "cast")
    is_sum = reduction.combiner.is_sum and dtypes.is_integer(reduction.dtype)
    return is_sum and is_product and types <= {"int8", "uint8"} and analysis.is_heavy(product.stage)


class _WordArrangement(Arrangement):
    """A product of 8-bit integers. Both sides are packed into words, and an intrinsic works out each tile."""

    takes_any_terms = skips_masked_terms = False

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

    def _arrange_tile(self, tile: Stage, depth: int | None, together: int = 1) -> Axis:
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
