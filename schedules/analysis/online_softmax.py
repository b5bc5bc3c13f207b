"""Plans how the keys can stream past a strip of rows, so that no whole row of scores is ever held.

Each reduction between the two contractions is taken in the first *pass* over the keys in which what it reads is known.
A sum of ``exp(x - m)``, where `m` is the greatest `x`, need not wait for that: it *rides* on the running maximum, and
is scaled down whenever that grows. So a softmax and the second product take one pass.
"""

import math
from collections.abc import Mapping, Sequence

import attrs

from schedules import te
from schedules.analysis.access import expanded, is_heavy
from schedules.analysis.contraction import Contraction, Epilogue, gathers_in, match_contraction
from schedules.analysis.factors import factors_of, unmasked
from schedules.analysis.reduction import long_axes, needs_order, readers_of
from schedules.analysis.strips import Strips, dependents_of
from schedules.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Axis,
    Call,
    Combiner,
    Const,
    Expr,
    Var,
    axes_in,
    reads_in,
    substitute,
)
from schedules.ir.operations import conjuncts, constant, select
from schedules.ir.promotion import apply
from schedules.schedule.stage import Stage
from schedules.te.tensor import Tensor


@attrs.frozen(eq=False)
class RowReduction:
    """A reduction over the keys. Its expressions are in a `Stream`'s variables and its second contraction's axes."""

    results: tuple[Var, ...]
    """What stands for them in later expressions."""
    combiner: Combiner
    """How it joins its terms."""
    terms: tuple[Expr, ...]
    """For the second contraction, these are its operands along the rows."""
    where: Expr
    """The condition under which a key counts."""
    initial: tuple[Expr, ...]
    """The constants from which it starts."""
    rides: bool = False
    """Whether it is a sum that has its pass's `power` for a factor."""
    is_void: Expr = FALSE
    """Given its pass's results, whether it is NaN by definition, since ``-inf`` was taken from ``-inf``."""


@attrs.frozen(eq=False)
class KeyPass:
    """What is reduced as all the keys go by once."""

    reductions: list[RowReduction]
    """Without the maximum."""
    maximum: RowReduction | None = None
    """That on which some of them ride."""
    power: Var | None = None
    """What stands for ``exp(x - m)`` with the running maximum, and with 0 for one that is still ``-inf``."""

    @property
    def with_maximum(self) -> list[RowReduction]:
        """All its reductions, each after those that it depends on."""
        return [*([] if self.maximum is None else [self.maximum]), *self.reductions]


@attrs.frozen(eq=False)
class Stream:
    """Two contractions and the passes between them. `match_stream` makes it, and a hook must then use it."""

    first: Contraction
    """That of the scores, without its invariant factors."""
    last: Contraction
    """The second, likewise. It is the last reduction of the last pass."""
    epilogue: Epilogue
    """That of `last`."""
    axes: Mapping[Axis, Axis]
    """For each long axis of `first`, that of `last`."""
    key: Axis
    """The axis over which `last` reduces."""
    score: Var
    """What stands for the result of `first`."""
    passes: Sequence[KeyPass]
    """In order."""
    statistics: Mapping[Tensor, Var]
    """What stands for each result of the reductions between the two."""
    stages: Sequence[Stage]
    """Those of `first` and of these reductions."""

    @property
    def product(self) -> RowReduction:
        """The second contraction, without its initial value."""
        return self.passes[-1].reductions[-1]


class _UnfitError(Exception):
    """Its arguments are the reason and the advice."""


def match_stream(first: Contraction, strips: Strips, *, in_one_pass: bool = False) -> Stream | None:
    """It inlines the elementwise stages between the contractions. With None, those are left as they were."""
    schedule = first.schedule
    after = {strips.last.stage, *dependents_of(schedule, strips.last.stage)}
    between = [stage for stage in dependents_of(schedule, first.stage) if stage not in after]
    stored = [stage for stage in between if not stage.is_inlined and stage.inlining_obstacle() is None]
    for stage in stored:
        stage.compute_inline()
    try:
        return _stream(first, strips, [stage for stage in between if not stage.is_inlined], in_one_pass)
    except _UnfitError as unfit:
        for stage in stored:
            stage.compute_root()
        if is_heavy(first.stage):
            first.stage.refuse("streaming", *unfit.args)
        return None


def _stream(first: Contraction, strips: Strips, between: Sequence[Stage], in_one_pass: bool) -> Stream:
    schedule, (scores, *others) = first.schedule, first.stage.destinations
    is_lone = strips.last_rows.extent is ONE
    if others or (last := match_contraction(schedule, strips.last.stage, of_one_row=is_lone)) is None:
        raise _UnfitError(
            "its scores are a tuple, or are gathered", "Store what is gathered in an array of its own."
        )
    last = last.without_invariants(numbers_too=True)
    rows, columns = sorted(last.sides, key=lambda side: strips.last_rows not in set(side))
    axes = _axes_of(first, last.sources)
    sides = [{axes[axis] for axis in side if axis in axes} for side in first.sides]
    keys = [axis for axis in last.reduction.axes if axis.extent is not ONE]
    if (
        len(keys) != 1
        or set(keys) not in sides
        or len(last.sources) > 1
        or not set(columns).isdisjoint(axes.values())
    ):
        raise _UnfitError(
            "its keys are not one axis", "Reshape the keys to one axis before the first product."
        )
    score = Var("score", scores.dtype)
    statistics = {x: Var(x.name, x.dtype) for stage in between for x in stage.destinations}
    named = {scores: score, **statistics}

    def canonical(values: Sequence[Expr], own: Mapping[Axis, Axis]) -> list[Expr]:
        if gathers_in(*values):
            raise _UnfitError(
                "an index from data lies between the products", "Look those values up in an earlier call."
            )
        point: dict[Expr, Expr] = {own[axis]: axes[axis] for axis in own}
        point |= {axis: axis.start for axis in axes_in(*values) if axis.extent is ONE}
        point |= {read: named[read.tensor] for read in reads_in(*values) if read.tensor in named}
        return [substitute(value, point) for value in values]

    reductions = []
    for stage in between:
        if (found := stage.op.reduction) is None or needs_order(stage):
            raise _UnfitError(
                f"{stage.op.name!r} must see a whole row in order", "Use reducers that commute."
            )
        values = expanded(schedule, [*found.sources, found.where])
        own = _axes_of(first, values)
        key = next(own[axis] for axis in own if axes[axis] is keys[0])
        is_plain = {axis for axis in found.axes if axis.extent is not ONE} == {key}
        if (
            not is_plain
            or len(long_axes(stage)) >= len(own)
            or not all(isinstance(x, Const) for x in found.initial)
        ):
            raise _UnfitError(
                f"{stage.op.name!r} is no plain reduction of a row", "Reduce along the keys alone."
            )
        *terms, where = canonical(values, own)
        results = tuple(statistics[x] for x in stage.destinations)
        reductions.append(RowReduction(results, found.combiner, tuple(terms), where, found.initial))
    operands, total = last.operands(rows, columns), last.reduction.combiner.left[0]
    rest = [substitute(last.sources[0], dict.fromkeys(operands, score)), last.reduction.where]
    if any(read.tensor in named for read in reads_in(*rest)):
        raise _UnfitError(
            "the second product tests the scores", "Zero the weights with te.if_then_else instead."
        )
    if (
        not last.reduction.combiner.is_sum
        or len(operands) != 1
        or not _has_factor(last.sources[0], operands[0])
    ):
        raise _UnfitError(
            "the second reduction is no sum of weighted values", "Write each term as a weight times a value."
        )
    mixed, weights, zero = (
        Var("mixed", total.dtype),
        tuple(canonical(operands, axes)),
        constant(0, total.dtype),
    )
    reductions.append(RowReduction((mixed,), last.reduction.combiner, weights, TRUE, (zero,)))

    if len(passes := _passes(reductions)) > 1 and in_one_pass:
        raise _UnfitError(
            "its few rows would each pass all the keys more than once", "Give it more rows at a time."
        )

    inside, readers = [first.stage, *between], readers_of(schedule)
    epilogue = last.epilogue()
    allowed = {*inside, last.stage, epilogue.stage}
    if any(reader not in allowed for stage in inside for reader, _ in readers[stage]):
        schedule.replace(epilogue.stage, epilogue.stage.op)
        raise _UnfitError(
            "a later stage needs a row's statistics", "Use them only in the second product's epilogue."
        )
    first = (
        first.absorb_inputs(*first.sides)
        .absorb_inputs(*first.sides[::-1])
        .without_invariants(numbers_too=True)
    )
    return Stream(first, last, epilogue, axes, keys[0], score, passes, statistics, inside)


def _axes_of(first: Contraction, values: Sequence[Expr]) -> dict[Axis, Axis]:
    """For each long axis of the first contraction, the whole axis at which `values` read it."""
    reads = [read for read in reads_in(*values) if read.tensor in first.stage.destinations]
    pairs = zip(first.stage.op.axis, reads[0].operands if len(reads) == 1 else (), strict=False)
    found = {
        axis: index
        for axis, index in pairs
        if axis.extent is not ONE
        and isinstance(index, Axis)
        and index.start is ZERO
        and index.extent is axis.extent
    }
    if len(set(found.values())) < len(long_axes(first.stage)):
        raise _UnfitError(
            "a stage takes other scores than that of its own key", "Reduce over all the keys, one score each."
        )
    return found


def _has_factor(term: Expr, factor: Expr) -> bool:
    return (
        isinstance(term, Call)
        and term.op == "multiply"
        and [x is factor for x in term.operands].count(True) == 1
    )


def _passes(reductions: Sequence[RowReduction]) -> list[KeyPass]:
    passes, level = list[KeyPass](), dict[Expr, int]()
    for reduction in reductions:
        needed = {x for value in (*reduction.terms, reduction.where) for x in value.variables if x in level}
        at = max((level[x] + 1 for x in needed), default=0)
        latest = [x for x in needed if level[x] + 1 == at]
        if at and len(latest) == 1 and (joined := _with_rider(passes[at - 1], latest[0], reduction)):
            passes[at := at - 1] = joined
        else:
            passes += [KeyPass([]) for _ in range(at + 1 - len(passes))]
            passes[at].reductions.append(reduction)
        level |= dict.fromkeys(reduction.results, at)
    if at < len(passes) - 1:  # The second product's accumulators are not to be held through another pass.
        product = passes[at].reductions.pop()
        passes[-1].reductions.append(reductions[-1] if product.rides else product)
    return passes


def _with_rider(own: KeyPass, greatest: Var, rider: RowReduction) -> KeyPass | None:
    """The pass with `rider` last, if that can ride on its result `greatest`."""
    maximum = own.maximum or next(x for x in own.reductions if greatest in set(x.results))
    left, right = maximum.combiner.left[0], maximum.combiner.right[0]
    is_maximum = maximum.results[0] is greatest and maximum.combiner.results[0] is apply(
        "maximum", left, right
    )
    if not (is_maximum and len(maximum.results) == 1 and rider.combiner.is_sum):
        return None
    (term,), (x,) = rider.terms, maximum.terms
    mask, kept = unmasked(term, constant(0, term.dtype))
    mask &= rider.where
    moving = [factor for factor in factors_of(kept) if greatest in factor.value.variables]
    guarded = select(greatest == -math.inf, constant(0, greatest.dtype), greatest)
    forms = [te.exp(x - greatest), te.exp(x - guarded)] if x.dtype == greatest.dtype == term.dtype else []
    if (
        len(moving) != 1
        or moving[0].divides
        or moving[0].value not in set(forms)
        or greatest in mask.variables
    ):
        return None
    if x.dtype not in ("float32", "float64") or not set(conjuncts(maximum.where)) <= set(conjuncts(mask)):
        return None
    power, others = Var("power", x.dtype) if own.power is None else own.power, [*own.reductions]
    is_void: Expr = FALSE
    if moving[0].value is forms[0]:
        seen, one = Var("seen", "int32"), constant(1, "int32")
        others.append(
            RowReduction((seen,), te.max.combiner(["int32"]), (one,), mask, (constant(0, "int32"),))
        )
        is_void = (greatest == -math.inf) & (seen > 0)
    riding = attrs.evolve(
        rider, terms=(substitute(term, {moving[0].value: power}),), rides=True, is_void=is_void
    )
    return KeyPass([*(each for each in others if each is not maximum), riding], maximum, power)
