"""The ways in which a warp adds the terms of two panels to its accumulators: by scalars, or by an instruction."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from schedules import dtypes, te
from schedules.analysis import Contraction, dot_intrinsic
from schedules.loops import TRUE, Array, Call, Expr, StageBuilder, Var, cast, substitute
from targets import facts
from targets.gpu.instructions import dot_instruction, matrix_instruction
from targets.gpu.panels import Panel, Side, storable
from targets.gpu.tiling import Rates
from targets.gpu.wide_access import ROLLED, itemsize

_BYTES = ("int8", "uint8")
_UNROLLED_STEPS = 4  # With more, the loop would outgrow the instruction cache.
_FRAGMENT_BYTES = 32  # Along the terms.
SPELLINGS = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8", "float32": "tf32"}


class WarpInstruction(te.Intrinsic):
    """A `matrix_instruction` that is PTX's ``mma``. The shared schedules then keep its fragments in registers."""


@attrs.frozen(eq=False)
class Share:
    """A warp's share of one side of a block's tile."""

    panel: Panel
    slot: Expr
    first: Expr
    """The line with which it starts."""
    lines: int


@attrs.frozen(eq=False)
class Terms:
    """The terms that a warp takes at one step."""

    first: Expr
    """In the panels."""
    count: int
    corner: Mapping[Expr, Expr]
    """The point at which the panels start."""


class Multiplier(abc.ABC):
    """A thread has accumulators for some of its warp's rows, each with some of its columns."""

    lanes: tuple[int, int]
    """How a warp's threads stand: down, and across."""
    rates: Rates
    most_results: int
    most_stages: int

    def __init__(self, product: Contraction, values: Sequence[Sequence[Expr]], *, by_lines: bool) -> None:
        self.product = product
        self.sides = [
            Side.of(product.stage, line, own, may_lie_by_lines=by_lines)
            for (line,), own in zip(product.sides, values, strict=True)
        ]

    @property
    def step(self) -> int:
        return self.rates.step

    def count(self, side: int, lines: int) -> int:
        """How many of a warp's lines each thread has."""
        return lines // self.lanes[side]

    def lane(self, side: int, thread: Expr) -> Expr:
        return thread % self.lanes[1] if side else thread % 32 // self.lanes[1]

    def run(self, side: int, lines: int) -> int:
        """How many of a thread's lines are neighbours."""
        return 1

    def line(self, side: int, lines: int, thread: Expr, index: Expr) -> Expr:
        """Which of a warp's lines is the thread's own with this index."""
        run = self.run(side, lines)
        return (index // run * self.lanes[side] + self.lane(side, thread)) * run + index % run

    @abc.abstractmethod
    def multiply(
        self,
        b: StageBuilder,
        thread: Expr,
        totals: Sequence[Array],
        rows: Share,
        columns: Share,
        terms: Terms,
    ) -> None: ...

    def settle(self, b: StageBuilder, totals: Sequence[Array]) -> None:  # noqa: B027
        """Waits for what `multiply` has left running."""


def multiplier_for(product: Contraction) -> Multiplier:
    """The fastest for a contraction with one axis on each side, and one that it reduces over."""
    if (pair := narrow_factors(product)) is not None:
        first, second = (factor.dtype for factor in pair)
        if Fragments.takes(first, second):
            return Fragments(product, pair)
        if first == second and first in dtypes.HALVES and (instruction := matrix_instruction(first)):
            return _FromSharedMemory(product, pair, instruction)
        if first in _BYTES and second in _BYTES and (step := dot_instruction(first, second)):
            return _Dots(product, pair, step)
    return Scalars(product)


def factors(product: Contraction) -> tuple[Expr, Expr] | None:
    """The operand of each side, if this is a plain sum of their products."""
    rows, columns = product.sides
    match product.sources:
        case (Call("multiply", (a, b)),) if product.reduction.combiner.is_sum:
            for x, y in ((a, b), (b, a)):
                uses = [
                    not factor.variables.isdisjoint(side) for factor in (x, y) for side in (rows, columns)
                ]
                if uses == [True, False, False, True] and x.reads and y.reads:
                    return (x, y) if product.reduction.where is TRUE else None
    return None


def unwidened(factor: Expr) -> Expr:
    """Without the cast that makes float32 of a half, or int32 of a byte."""
    match factor:
        case Call("cast", (inner,)) if inner.dtype in {"float32": dtypes.HALVES, "int32": _BYTES}.get(
            factor.dtype, ()
        ):
            return inner
    return factor


def narrow_factors(product: Contraction) -> tuple[Expr, Expr] | None:
    """The `factors` as an instruction would take them, if their sum has 32 bits."""
    pair, total = factors(product), product.reduction.combiner.left[0].dtype
    if (
        pair is None or total not in ("float32", "int32") or pair[0].dtype in _BYTES
    ):  # A product of bytes wraps.
        return None
    return unwidened(pair[0]), unwidened(pair[1])


class Scalars(Multiplier):
    """Any terms under any reducer."""

    lanes, rates, most_results, most_stages = (4, 8), Rates(128, 64, 4, 8), 64, 3

    def __init__(self, product: Contraction) -> None:
        self._operands = [product.operands(*product.sides), product.operands(*product.sides[::-1])]
        super().__init__(product, [list(map(storable, own)) for own in self._operands], by_lines=True)
        is_plain = factors(product) is not None and all(
            x.is_async and x.bytes_a_term == 4 for x in self.sides
        )
        if is_plain and not self.sides[1].by_terms:  # Its operands leave the registers for twice as many.
            self.most_results *= 2

    def run(self, side: int, lines: int) -> int:
        return 1 if self.sides[side].by_terms else min(self.count(side, lines), 4)

    def multiply(
        self,
        b: StageBuilder,
        thread: Expr,
        totals: Sequence[Array],
        rows: Share,
        columns: Share,
        terms: Terms,
    ) -> None:
        most = math.gcd(steps := terms.count // self.step, _UNROLLED_STEPS)
        match self.product.reduction.where:
            case Call("or", (always, own)) if not always.variables:  # One test covers all terms.
                (holds,) = b.evaluate(self.product.stage, [always], {})
                cases = [(holds, TRUE, most), (~holds, own, 1)]
            case where:
                cases = [(TRUE, where, most)]
        for holds, where, count in cases:
            with (
                b.when(holds),
                b.loop("steps", steps // count, ROLLED) as outer,
                b.unrolled(step=count) as (inner,),
            ):
                first = terms.first + (outer * count + inner) * self.step
                self._step(b, thread, totals, (rows, columns), attrs.evolve(terms, first=first), where)

    def _step(
        self,
        b: StageBuilder,
        thread: Expr,
        totals: Sequence[Array],
        shares: Sequence[Share],
        terms: Terms,
        where: Expr,
    ) -> None:
        product, (term,) = self.product, self.product.reduction.axes
        readers = [self._fetched(b, side, thread, share, terms.first) for side, share in enumerate(shares)]
        height, width = (self.count(side, share.lines) for side, share in enumerate(shares))
        with b.unrolled(k=self.step, i=height, j=width) as (k, *indices):
            point, standing = dict(terms.corner), dict[Expr, Expr]()
            point[term] += terms.first + k
            for side, (share, index) in enumerate(zip(shares, indices, strict=True)):
                point[self.sides[side].line] += share.first + self.line(side, share.lines, thread, index)
                for operand, read in zip(self._operands[side], readers[side], strict=True):
                    name = standing[operand] = Var("operand", operand.dtype)
                    held = read(index, k)
                    # A half is kept as wide as it is computed, and stands in with no second rounding.
                    is_half = operand.dtype in dtypes.HALVES
                    point[name] = (
                        Call("unrounded", operand.dtype, (held,)) if is_half else cast(held, operand.dtype)
                    )
            is_inside = point[term] < term.extent
            counts = TRUE if factors(product) else is_inside  # Zeros add nothing to a sum of products.
            for (line,) in product.sides:
                is_inside &= point[line] < line.extent
            values = [substitute(value, standing) for value in (*product.sources, where)]
            *sources, holds = b.evaluate(product.stage, values, point, where=is_inside)
            with b.when(counts & holds):
                b.accumulate([total[tuple(indices)] for total in totals], product.reduction.combiner, sources)

    def _fetched(
        self, b: StageBuilder, side: int, thread: Expr, share: Share, first: Expr
    ) -> list[Callable[[Expr, Expr], Expr]]:
        """For each operand, what gives a register by the thread's line and by the term."""
        count, run, panel = self.count(side, share.lines), self.run(side, share.lines), share.panel
        by_terms, readers = panel.side.by_terms, list[Callable[[Expr, Expr], Expr]]()
        for array in panel.arrays:
            shape = (count, self.step) if by_terms else (self.step, count)
            held = b.local(("row", "column")[side], array.dtype, *shape)
            loops = (
                {"i": count, "k": self.step} if by_terms else {"k": self.step, "i": count // run, "lane": run}
            )
            with b.unrolled(**loops) as at:
                index, k = at if by_terms else (at[1] * run + at[2], at[0])
                line = share.first + self.line(side, share.lines, thread, index)
                held[(index, k) if by_terms else (k, index)] = array[panel.at(share.slot, line, first + k)]
            readers.append(lambda i, k, held=held: held[(i, k) if by_terms else (k, i)])  # type: ignore[misc]
        return readers


class _Dots(Multiplier):
    """Four bytes at a time, by `dot_instruction`."""

    lanes, rates, most_results, most_stages = (4, 8), Rates(256, 64, 16, 8), 64, 3

    def __init__(self, product: Contraction, pair: tuple[Expr, Expr], step: str) -> None:
        super().__init__(product, [[factor] for factor in pair], by_lines=False)
        code = step.format(sum="sums[0]", a="rows[0]", b="columns[0]")
        self._dot = dot_intrinsic("dot", (1, 1, 1), (pair[0].dtype, pair[1].dtype), code)

    def multiply(
        self,
        b: StageBuilder,
        thread: Expr,
        totals: Sequence[Array],
        rows: Share,
        columns: Share,
        terms: Terms,
    ) -> None:
        with b.unrolled(step=terms.count // self.step) as (step,):
            words = []
            for side, share in enumerate((rows, columns)):
                words.append(held := b.local("words", "uint32", count := self.count(side, share.lines), 4))
                with b.unrolled(i=count) as (i,):
                    line = share.first + self.line(side, share.lines, thread, i)
                    origin = share.panel.arrays[0].address(share.slot, line, terms.first + step * self.step)
                    b.call("copy", held.address(i, 0), origin, self.step, writes=held)
            with b.unrolled(k=4, i=int(words[0].shape[0]), j=int(words[1].shape[0])) as (k, i, j):
                places = totals[0].address(i, j), words[0].address(i, k), words[1].address(j, k)
                b.call(self._dot, *(part for place in places for part in (place, 1, 1)), writes=totals[0])


class _Matrices(Multiplier):
    """Thread ``4 * g + t`` has the rows ``g`` and ``g + 8``, and the columns ``2 * t`` and ``2 * t + 1``."""

    lanes, most_results, most_stages = (8, 4), 128, 4

    def __init__(self, product: Contraction, pair: tuple[Expr, Expr], *, by_lines: bool) -> None:
        super().__init__(product, [[factor] for factor in pair], by_lines=by_lines)
        self._size = itemsize(pair[0].dtype)
        self.rates = Rates(2560 // self._size, 128, _FRAGMENT_BYTES // self._size, 16)

    def run(self, side: int, lines: int) -> int:
        return (side + 1) * (2 if self._is_paired(side) else 1)

    def _is_paired(self, side: int) -> bool:
        """Transposing bytes gives the even lines to one fragment, and the odd ones to the next."""
        return self._size == 1 and not self.sides[side].by_terms


class _FromSharedMemory(_Matrices):
    """By a back end's `matrix_instruction`, which reads the panels itself."""

    def __init__(self, product: Contraction, pair: tuple[Expr, Expr], instruction: te.Intrinsic) -> None:
        super().__init__(product, pair, by_lines=False)
        self._instruction = instruction

    def multiply(
        self,
        b: StageBuilder,
        thread: Expr,
        totals: Sequence[Array],
        rows: Share,
        columns: Share,
        terms: Terms,
    ) -> None:
        (sums,) = totals
        with b.unrolled(step=terms.count // self.step, i=rows.lines // 16, j=columns.lines // 8) as (
            step,
            i,
            j,
        ):
            operands: list[Expr | int] = [sums.address(2 * i, 2 * j), sums.shape[1], 1]
            for side, (share, index, apart) in enumerate(((rows, 2 * i, 8), (columns, 2 * j, 1))):
                line, (array,) = share.first + self.line(side, share.lines, thread, index), share.panel.arrays
                place = array.address(share.slot, line, terms.first + step * self.step)
                operands += place, apart * array.shape[2], 1
            b.call(self._instruction, *operands, writes=sums)


class Fragments(_Matrices):
    """By ``ldmatrix`` and ``mma``. A fragment is 16 lines of 32 bytes, in four registers of each thread."""

    def __init__(self, product: Contraction, pair: tuple[Expr, Expr]) -> None:
        super().__init__(product, pair, by_lines=pair[0].dtype != "float32")
        self._name = "mma_" + "".join(SPELLINGS[factor.dtype] for factor in pair)

    @staticmethod
    def takes(first: str, second: str) -> bool:
        """Whether the target has the instruction for these types."""
        if first in dtypes.HALVES:
            return first == second and isinstance(matrix_instruction(first), WarpInstruction)
        if first in _BYTES:
            return second in _BYTES and "mma" in facts().features
        return first == second == "float32" and "tf32" in facts().features

    def multiply(
        self,
        b: StageBuilder,
        thread: Expr,
        totals: Sequence[Array],
        rows: Share,
        columns: Share,
        terms: Terms,
    ) -> None:
        with b.unrolled(step=terms.count // self.step) as (step,):
            first = terms.first + step * self.step
            left, right = (self._load(b, side, thread, x, first) for side, x in enumerate((rows, columns)))
            self._accumulate(b, totals[0], left, right)

    def multiply_registers(
        self, b: StageBuilder, thread: Expr, sums: Array, weights: Array, columns: Share
    ) -> None:
        """The rows' terms are `weights`, which lie as accumulators do, and are rounded to the columns' type."""
        height, width = map(int, weights.shape)
        with b.unrolled(step=width // 4) as (step,):
            left = b.local("rows", "uint32", height // 2, 4)
            with b.unrolled(i=height // 2, later=2, down=2) as (i, later, down):
                left[i, 2 * later + down] = self._packed(weights, 2 * i + down, 4 * step + 2 * later)
            self._accumulate(b, sums, left, self._load(b, 1, thread, columns, step * self.step))

    def _packed(self, weights: Array, row: Expr, column: Expr) -> Expr:
        """Two neighbours in one register."""
        pair = weights[row, column], weights[row, column + 1]
        return Call(f"pack_{self.sides[1].values[0].dtype}", "uint32", pair)

    def _load(self, b: StageBuilder, side: int, thread: Expr, share: Share, term: Expr) -> Array:
        """The fragments of a share, with each one's four 8 x 8 matrices in the order in which ``mma`` takes them."""
        (array,), count = share.panel.arrays, share.lines // 16
        held = b.local(("rows", "columns")[side], "uint32", count, 4)
        # Each eight threads give the addresses of one matrix's rows.
        row, low, high = thread % 8, thread % 16 // 8, thread % 32 // 16
        lines, terms = (high, low) if side else (low, high)
        with b.unrolled(fragment=count) as (i,):
            line, function = share.first + 16 * i, "load_transposed"
            if self.sides[side].by_terms:
                place, function = (line + 8 * lines + row, term + terms * (self.step // 2)), "load_matrices"
            elif self._is_paired(side):
                place, function = (term + thread % 32, line), ("load_byte_rows", "load_byte_columns")[side]
            else:
                place = term + 8 * terms + row, line + 8 * lines
            b.call(function, held.address(i, 0), array.address(share.slot, *place), writes=held)
        return held

    def _accumulate(self, b: StageBuilder, sums: Array, left: Array, right: Array) -> None:
        with b.unrolled(i=int(left.shape[0]), j=int(right.shape[0]), half=2) as (i, j, half):
            column, apart = (4 * j + half, 2) if self._is_paired(1) else (4 * j + 2 * half, 1)
            results = (
                sums.address(2 * i + down, column + apart * across) for down in (0, 1) for across in (0, 1)
            )
            b.call(self._name, *results, left.address(i, 0), right.address(j, 2 * half), writes=sums)
