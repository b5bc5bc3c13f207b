"""Rewrites a contraction as a batched product of matrices: packed operands, and a tile of accumulators."""

from collections.abc import Mapping, Sequence

import attrs

from schedules.analysis.axes import ceil_div, flat_position, name_of, new_axis, padded, point_at, total_extent
from schedules.analysis.contraction import Contraction, Epilogue
from schedules.analysis.skipping import TileSide, live_terms
from schedules.ir import dtypes
from schedules.ir.expr import ONE, ZERO, Axis, Call, Expr, Read, reads_in, substitute, variables_in, walk
from schedules.ir.operations import cast
from schedules.ir.promotion import apply
from schedules.schedule.relations import offsets
from schedules.schedule.stage import Stage


@attrs.frozen(eq=False)
class Packed:
    """A copy of an operand, from `Gemm.pack`. ``packed[i, j]`` reads it along the axes that `pack` was given."""

    stage: Stage
    """The stage that fills it. Its axes are those of the batch, and then those that `pack` was given."""
    _batch: Sequence[Axis]
    _dtype: str

    def __getitem__(self, indices: tuple[Expr, ...]) -> Expr:
        read = Read(self.stage.destinations[0], (*self._batch, *indices))
        # A half is packed as wide as it is computed, and stands in for the operand with no second rounding.
        return read if read.dtype == self._dtype else Call("unrounded", self._dtype, (read,))


class Gemm:
    """A contraction seen as a batch of `m` x `k` by `k` x `n` products, whatever axes it has.

    A hook calls `pack` for each operand that it wants in a layout of its own, then `tile` once, and arranges the
    stages that they give and that of the epilogue. `rows` and `columns` are axes from the two sides, by default
    the epilogue's; what they leave out joins the batch. `terms` puts the reduced axes in another order.
    """

    def __init__(
        self,
        contraction: Contraction,
        epilogue: Epilogue,
        rows: Sequence[Axis] = (),
        columns: Sequence[Axis] = (),
        terms: Sequence[Axis] = (),
    ) -> None:
        self._contraction, self._epilogue = contraction, epilogue
        self._origin: dict[Expr, Expr] = {}  # The contraction's axes, in those of the tile.
        self.rows = tuple(rows or epilogue.rows)
        """The axes that are fused into the rows."""
        self.columns = tuple(columns or epilogue.columns)
        """The axes that are fused into the columns."""
        self.terms = tuple(terms or contraction.reduction.axes)
        """The axes that are reduced over."""
        self.batch = [axis for axis in epilogue.loops if axis not in {*self.rows, *self.columns}]
        """The other axes that are longer than 1."""
        self.m = total_extent(self.rows)
        """The number of rows."""
        self.n = total_extent(self.columns)
        """The number of columns."""
        self.k = total_extent(self.terms)
        """The number of terms."""

    def pack(
        self,
        operand: Expr,
        side: Sequence[Axis],
        axes: Sequence[Axis],
        position: Expr,
        term: Axis,
        *,
        batch: Sequence[Axis] | None = None,
        name: str = "packed",
        widen: bool = True,
    ) -> Packed:
        """Adds a stage over new `axes`, which holds `operand` at `position` along `side` (`rows` or `columns`).

        `term` is the one of `axes` that runs over the terms. Past the edges the copy is zero, so tiles need no
        guards. There is a copy for each point of `batch`, by default the axes of the batch that `operand` uses.
        Half types become float32 unless `widen` is false.
        """
        batch = [axis for axis in self.batch if axis in operand.variables] if batch is None else batch
        fresh, point = self._fresh(batch)
        point |= point_at(side, position) | point_at(self.terms, term)
        is_inside = position < total_extent(side)
        is_inside = is_inside if term.extent is self.k else is_inside & (term < self.k)
        value = padded(_widened(operand) if widen else operand, point, is_inside)
        stage = self._contraction.add(f"{name_of(operand)}.{name}", [*fresh, *axes], [value])
        return Packed(stage, batch, operand.dtype)

    def materialize(self, operand: Expr) -> Expr:
        """`operand` itself if it is a plain read; else a read of a new stage that computes each element once."""
        wide = _widened(operand)
        if isinstance(wide, Read) and variables_in(*reads_in(*wide.operands)).isdisjoint(self.terms):
            return operand  # It gathers whole rows at most.
        reads = reads_in(operand)
        around_reads = walk(operand, skip=lambda node: isinstance(node, Read))
        if len(reads) == 1 and not any(isinstance(node, Axis) for node in around_reads):
            # In the input's own shape, which a window's overlap cannot inflate.
            (read,) = reads
            axes = [new_axis(f"i{at}", size) for at, size in enumerate(read.tensor.shape)]
            value, indices = substitute(wide, {read: Read(read.tensor, tuple(axes))}), read.operands
        else:
            every = (*self._contraction.stage.op.axis, *self.terms)
            used = [axis for axis in every if axis in operand.variables]
            axes = [new_axis(axis.name, axis.extent) for axis in used]
            value = substitute(wide, {old: old.start + new for old, new in zip(used, axes, strict=True)})
            indices = tuple(axis - axis.start for axis in used)
        stage = self._contraction.add(f"{name_of(operand)}.operand", axes, [value])
        return Packed(stage, (), operand.dtype)[indices]

    def transposed(self, read: Read, terms: Sequence[Axis]) -> Read:
        """The same element, from a new copy of its tensor in which the axes that move with `terms` come last."""
        ranks = [
            max((at for at, term in enumerate(terms) if term in index.variables), default=-1)
            for index in read.operands
        ]
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        axes = [new_axis(f"i{at}", size) for at, size in enumerate(read.tensor.shape)]
        stage = self._contraction.add(
            f"{read.tensor.name}.transposed", [axes[at] for at in order], [Read(read.tensor, tuple(axes))]
        )
        return Read(stage.destinations[0], tuple(read.operands[at] for at in order))

    def epilogue_point(self, indices: Sequence[Expr]) -> dict[Expr, Expr]:
        """The value of each axis of the epilogue's stage, given the indices of the batch, the row and the column."""
        stage, loops, (*batch, row, column) = self._epilogue.stage, self._epilogue.loops, indices
        point = (
            dict(zip(self.batch, batch, strict=True))
            | point_at(self.rows, row)
            | point_at(self.columns, column)
        )
        leaves = {
            **dict.fromkeys(stage.leaf_iter_vars, ZERO),
            **{loop: point[axis] for axis, loop in loops.items()},
        }
        found = offsets(stage.relations, leaves)[0]
        return {axis: found[axis] for axis in stage.op.axis}

    def tile(
        self,
        rows: Sequence[Axis],
        columns: Sequence[Axis],
        reads: Mapping[Expr, Expr],
        term: Axis | None = None,
        *,
        block: tuple[int, int, int] | None = None,
    ) -> Stage:
        """Adds the stage that accumulates, and makes the epilogue read it. Attach it with `compute_at`.

        Its axes are those of the batch, and then the new axes `rows` and `columns`, which may run past `m` and `n`
        to fill whole tiles. `reads` gives what to read in place of an operand; any other is read where it lies.
        It reduces over the new axis `term` if there is one, and else over `terms`. Given the rows, columns and
        terms of the `block` that is computed at once, it skips the blocks that a mask rules out.
        """
        contraction, reduction = self._contraction, self._contraction.reduction
        fresh, point = self._fresh(self.batch)
        indices: list[Expr] = list(self.batch)
        for side, size, axes in ((self.rows, self.m, rows), (self.columns, self.n, columns)):
            point |= point_at(side, apply("minimum", flat_position(axes), size - 1))
            indices += point_at(axes, flat_position(side)).values()
        reduced = self.terms if term is None else (term,)
        point |= {} if term is None else point_at(self.terms, term)
        point |= {operand: substitute(read, point) for operand, read in reads.items()}
        sources = [substitute(source, point) for source in contraction.sources]
        starts = (substitute(start, point) for start in reduction.initial)
        initial = map(cast, starts, (source.dtype for source in sources))
        body = reduction.combiner.over(reduced, (*sources, *initial, substitute(reduction.where, point)))
        stage = contraction.stage
        self._origin = dict(point)
        for side, axes in ((self.rows, rows), (self.columns, columns)):
            self._origin |= point_at(side, flat_position(axes))
        sides = map(TileSide, (self.rows, self.columns), block or (), map(flat_position, (rows, columns)))
        live = live_terms(contraction, self._epilogue, *sides) if block else None
        tile = contraction.add(f"{stage.op.name}.tile", [*fresh, *rows, *columns], body)
        if block and live:
            self.narrow(tile, *live, multiple=block[2])
        tile.set_scope("local")

        results = zip(tile.destinations, stage.op.body, strict=True)
        values = tuple(cast(contraction.scaled(Read(x, tuple(indices))), value.dtype) for x, value in results)
        stage.replaced, stage.is_derived = stage.replaced if stage.is_derived else stage.op, True
        contraction.schedule.replace(stage, stage.op.with_body(values))
        if self._epilogue.stage is not stage:
            stage.compute_inline()
        return tile

    def narrow(self, tile: Stage, term: Axis, start: Expr, stop: Expr, multiple: int = 1) -> None:
        """Has the tile take only this range of the one long axis of `terms`, widened to a `multiple`."""
        start, stop = (substitute(end, self._origin) - term.start for end in (start, stop))
        axis = term if term in set(tile.op.reduce_axis) else tile.op.reduce_axis[0]
        ends = start // multiple * multiple, ceil_div(stop, multiple) * multiple
        self._contraction.schedule.narrow(tile, axis, *(axis.start + end for end in ends))

    def fuse_epilogue(self) -> tuple[list[Axis], Axis, Axis]:
        """After `tile`, leaves the epilogue with the loops that it returns: the batch's, the row and the column."""
        stage, loops = self._epilogue.stage, self._epilogue.loops
        batch, rows, columns = (
            [loops[axis] for axis in axes] for axes in (self.batch, self.rows, self.columns)
        )
        batch[:0] = [axis for axis in stage.leaf_iter_vars if axis not in set(loops.values())]
        stage.reorder(*batch, *rows, *columns)
        return batch, stage.fuse(*rows), stage.fuse(*columns)

    def _fresh(self, batch: Sequence[Axis]) -> tuple[list[Axis], dict[Expr, Expr]]:
        """A new axis for each of `batch`, and the substitution that puts them in and drops the axes of length 1."""
        fresh = [new_axis(axis.name, axis.extent) for axis in batch]
        short = dict.fromkeys((axis for axis in self._contraction.stage.op.axis if axis.extent is ONE), ZERO)
        return fresh, {**short, **dict(zip(batch, fresh, strict=True))}


def _widened(operand: Expr) -> Expr:
    return cast(operand, dtypes.widened(operand.dtype))
