"""Multiplies halves by Hopper's ``wgmma``, for which four warps act as one and read the panels themselves.

Each warp has 16 whole rows of the tile, and its threads hold them as for ``mma``. The instruction runs in the
background, so its accumulators and its panels must be left alone until it has been awaited.
"""

from collections.abc import Sequence

import attrs

from schedules import dtypes
from schedules.loops import ZERO, Array, Expr, StageBuilder
from targets import facts
from targets.gpu.multipliers import SPELLINGS, Fragments, Multiplier, Share, Terms
from targets.gpu.tiling import SWIZZLED, WARP


class Warpgroups(Fragments):
    """With `lag` steps that may still be running when `multiply` ends."""

    def __init__(self, plain: Multiplier, lag: int = 0) -> None:
        super().__init__(plain.product, (plain.sides[0].values[0], plain.sides[1].values[0]))
        self.sides, self._lag = [attrs.evolve(side, is_swizzled=True) for side in self.sides], lag

    @staticmethod
    def can_replace(multiplier: Multiplier) -> bool:
        is_half = isinstance(multiplier, Fragments) and multiplier.sides[0].values[0].dtype in dtypes.HALVES
        return is_half and "wgmma" in facts().features

    def multiply(
        self,
        b: StageBuilder,
        thread: Expr,
        totals: Sequence[Array],
        rows: Share,
        columns: Share,
        terms: Terms,
    ) -> None:
        (sums,), top = totals, thread // (4 * WARP) * SWIZZLED
        self._begin(b, sums)
        with b.unrolled(step=terms.count // self.step) as (step,):
            first = terms.first + step * self.step
            form = "terms" if self.sides[0].by_terms else "lines"
            self._start(b, sums, form, _described(rows, top, first), columns, first)
        self._end(b, sums, self._lag)

    def multiply_registers(
        self, b: StageBuilder, thread: Expr, sums: Array, weights: Array, columns: Share
    ) -> None:
        steps = int(weights.shape[1]) // 4
        packed = b.local("rows", "uint32", steps, 4)
        with b.unrolled(step=steps, later=2, down=2) as (step, later, down):
            packed[step, 2 * later + down] = self._packed(weights, down, 4 * step + 2 * later)
        b.call("pin_words", packed.address(0, 0), 4 * steps, writes=packed)
        self._begin(b, sums)
        with b.unrolled(step=steps) as (step,):
            self._start(b, sums, "registers", [packed.address(step, 0)], columns, step * self.step)
        self._end(b, sums, 0)

    def settle(self, b: StageBuilder, totals: Sequence[Array]) -> None:
        if self._lag:
            b.call("await_products0")
            _pin(b, totals[0])

    def _begin(self, b: StageBuilder, sums: Array) -> None:
        _pin(b, sums)
        b.call("begin_products")

    def _start(
        self, b: StageBuilder, sums: Array, form: str, rows: Sequence[Expr], columns: Share, term: Expr
    ) -> None:
        side = self.sides[1]
        words = (SPELLINGS[side.values[0].dtype], form, "terms" if side.by_terms else "lines")
        name = f"wgmma{columns.lines}_{'_'.join(words)}"
        b.call(name, sums.address(0, 0), *rows, *_described(columns, ZERO, term), writes=sums)

    def _end(self, b: StageBuilder, sums: Array, lag: int) -> None:
        b.call("commit_products")
        b.call(f"await_products{lag}")
        _pin(b, sums)


def _pin(b: StageBuilder, sums: Array) -> None:
    b.call("pin_sums", sums.address(0, 0), sums.merged(0).shape[0], writes=sums)


def _described(share: Share, line: Expr, term: Expr) -> list[Expr]:
    """A panel, the bytes from its start to the place of a line and a term, and those from one band to the next."""
    (array,), (slot, row, along) = share.panel.arrays, share.panel.at(share.slot, line, term)
    _, bands, rows, _ = array.shape
    offset = ((slot * bands + along // SWIZZLED) * rows + row) * SWIZZLED + along % SWIZZLED
    return [array.address(0, 0, 0, 0), 2 * offset, 2 * rows * SWIZZLED]
