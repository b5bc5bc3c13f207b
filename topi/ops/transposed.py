"""Transposed convolutions, as ordinary ones by phases: no zeros are inserted, and no tap is wasted."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Shape, Size
from topi.core.shapes import written_alike
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops.convolution import Geometry, check_bias, check_channels, filters_of, finished_sums, geometry_of
from topi.ops.declaring import Definition, Index, PerAxis, in_each_rank
from topi.ops.parameters import fixed_counts
from topi.ops.rows import Term, rows_of
from topi.ops.stages import common_dtype, made, widened
from topi.ops.windows import Padding, Window, inside, padded, places, taps, with_space


def transposed_over(rank: int) -> Definition:
    def conv_transpose(
        input: te.Tensor,
        weight: te.Tensor,
        bias: te.Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
        *,
        end_padding: PerAxis | None = None,
    ) -> te.Tensor:
        """The transpose of a convolution, with a `weight` of (channels, outputs / groups, *window).

        `padding` crops both ends of the result, and `output_padding` lengthens its far end. With `end_padding`, the
        far end is cropped by that, and only the near end by `padding`.
        """
        x, weight = with_space(input, rank), filters_of(weight, rank)
        geometry, extra = transposed_geometry(
            weight, stride, padding, output_padding, groups, dilation, end_padding
        )
        steps, ends, gaps, groups = geometry
        result = transposed_convolution(x, weight, bias, geometry, extra)
        if all(near == far for near, far in ends) or rank > 3:
            return result

        def cropped(whole: te.Tensor) -> te.Tensor:
            starts = [0] * (result.ndim - rank) + [near for near, _ in ends]
            return made("cropped", result.shape, lambda *at: whole(*map(operator.add, at, starts)))

        # An override that does not know `end_padding` can still compute the whole result.
        public = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[rank - 1]
        return stands_for(result, public, lambda: (x, weight, bias, steps, 0, extra, groups, gaps), cropped)

    return conv_transpose


conv_transpose1d, conv_transpose2d, conv_transpose3d = in_each_rank(transposed_over)


def transposed_geometry(
    weight: te.Tensor,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
    end_padding: PerAxis | None,
) -> tuple[Geometry, Sequence[int]]:
    """The geometry of the convolution that is transposed, and the output padding."""
    rank = weight.ndim - 2
    ends = cropping(rank, padding, end_padding)
    steps, _, gaps, _ = geometry = geometry_of(weight.shape[2:], stride, ends, dilation, groups)
    extra = fixed_counts(output_padding, rank, "output_padding", 0)
    if any(more >= max(step, gap) for more, step, gap in zip(extra, steps, gaps, strict=True)):
        raise InvalidValueError(
            f"'output_padding' must be less than the stride {steps} or the dilation {gaps}, not {extra}."
        )
    return geometry, extra


def cropping(rank: int, padding: PerAxis, end_padding: PerAxis | None) -> Padding:
    """What a transposed convolution takes off each end of each axis."""
    near = fixed_counts(padding, rank, "padding", 0)
    far = near if end_padding is None else fixed_counts(end_padding, rank, "end_padding", 0)
    return list(zip(near, far, strict=True))


def transposed_convolution(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None,
    geometry: Geometry,
    output_padding: Sequence[Size],
) -> te.Tensor:
    """Each element of the input adds its product with the filter to the result, `stride` on from the last."""
    call = Transposition.of(x, weight, bias, geometry, output_padding)
    is_depthwise = written_alike(call.members, 1) and written_alike(weight.shape[1], 1)
    if is_depthwise or any(isinstance(size, te.Expr) for size in weight.shape[2:]):
        return call.finished(call.interleaved(call.masked_phases()))
    source = padded(x, call.windows, 0)
    fast = call.interleaved(call.phases(source))
    if source is x or not dtypes.is_float(call.dtype):
        return call.finished(fast)

    # A matrix product cannot skip terms, so zeros stand in for those past the input's edges. That shows only where
    # one meets a weight that is not finite. If there is any, the sums are taken again without the zeros.
    def is_odd(*at: te.Expr) -> te.Expr:
        return (~te.isfinite(widened(weight(*at)))).astype("int32")

    is_spoilt = rows_of(weight, None).reduced(te.max, is_odd, "spoilt")() > 0

    def summed_again(*at: te.Expr) -> te.Expr:
        again = te.reduce_axis((0, te.if_then_else(is_spoilt, 1, 0)), "again")
        phase, position, is_held = call.source(at)
        return call.masked_sum(at[: -len(position)], phase, position, [again], is_held)

    slow = made("repaired", (*call.lead, *call.space), summed_again)
    return call.finished(lambda *at: te.if_then_else(is_spoilt, slow(*at), fast(*at)))


class Run(NamedTuple):
    """Neighbouring phases of one axis that have as many taps."""

    first: int
    phases: int
    skipped: int
    """How many taps they lack, at the start of their window."""


@attrs.frozen(eq=False)
class Phases:
    """One axis of a transposed convolution, as phases: each is an ordinary convolution with a stride of 1.

    The element ``i`` of the input and the tap ``k`` meet in the output ``i * stride + k * dilation - before``. The
    taps that can reach one output are a phase. Phase ``p`` has the taps ``p``, ``p + period`` and so on.
    """

    forward: Window
    """The window of the convolution that is transposed."""
    extra: Size
    """The output padding."""

    @property
    def common(self) -> int:
        return math.gcd(self.forward.stride, self.forward.dilation)

    @property
    def period(self) -> int:
        return self.forward.stride // self.common

    @property
    def count(self) -> int:
        size = self.forward.size
        return self.period if isinstance(size, te.Expr) else min(self.period, size)

    @property
    def runs(self) -> list[Run]:
        """The first phases may have one tap more than the others."""
        size, count = self.forward.size, self.count
        longer = count if isinstance(size, te.Expr) else size % self.period or count
        return [Run(0, longer, 0), Run(longer, count - longer, 1)][: 1 + (longer < count)]

    @property
    def first(self) -> Size:
        """The last element of the input that the first position of a phase reads."""
        return -(((self.count - 1) * self.forward.dilation - self.forward.before) // self.forward.stride)

    @property
    def window(self) -> Window:
        """The window of each phase's convolution."""
        forward = self.forward
        size, gap = (forward.size + self.period - 1) // self.period, forward.dilation // self.common
        after = (forward.span - 1 - forward.after + self.extra) // forward.stride
        return Window(size, 1, gap, (size - 1) * gap - self.first, after)

    def tap(self, phase: Index, along: te.Expr) -> te.Expr:
        """The weight's, for one of `window`."""
        return phase + (te.const(self.window.size) - 1 - along) * self.period

    def source(self, output: te.Expr) -> tuple[te.Expr, te.Expr, te.Expr]:
        """The phase that holds an output, its position there, and whether any does."""
        forward, uncropped = self.forward, output + self.forward.before
        phase = uncropped // self.common * pow(self.window.dilation, -1, self.period) % self.period
        # Unless the phases are dilated, what is taken off is the remainder of the division anyway.
        start = uncropped if self.window.dilation == 1 else uncropped - phase * forward.dilation
        position = start // forward.stride - self.first
        return phase, position, te.all(uncropped % self.common == 0, phase < self.count)


PhaseSum = Callable[[Sequence[Index], Sequence[Index], Sequence[Index]], te.Expr]
"""A sum, from its batch, group and filter; its phase along each axis; and its position there."""


@attrs.frozen(eq=False)
class Transposition:
    """A checked call of a transposed convolution, with the parts that its algorithms are made of."""

    x: te.Tensor
    weight: te.Tensor
    bias: te.Tensor | None
    axes: Sequence[Phases]
    groups: int
    space: Shape
    """The result's spatial sizes."""

    @classmethod
    def of(
        cls,
        x: te.Tensor,
        weight: te.Tensor,
        bias: te.Tensor | None,
        geometry: Geometry,
        extra: Sequence[Size],
    ) -> "Transposition":
        channels, filters, *sizes = weight.shape
        check_channels(x, weight, geometry.groups, channels)
        check_bias(bias, geometry.groups * filters)
        axes, given = list(map(Phases, geometry.windows(sizes), extra)), x.shape[-len(sizes) :]
        space = tuple(own.forward.extent(size) + own.extra for own, size in zip(axes, given, strict=True))
        if any(size < 1 for size in (*given, *space)):
            raise ShapeError(
                f"A transposed convolution needs spatial sizes of at least 1. The input's shape is {x.shape}, and "
                f"after the padding is cropped the result's sizes would be {space}."
            )
        return cls(x, weight, bias, axes, geometry.groups, space)

    @property
    def dtype(self) -> str:
        return common_dtype(self.x, self.weight, self.bias)

    @property
    def batch(self) -> Shape:
        return self.x.shape[: -len(self.axes) - 1]

    @property
    def members(self) -> Size:
        """The channels of one group."""
        return self.weight.shape[0] // self.groups

    @property
    def lead(self) -> Shape:
        """The sums' first axes: the batch, the groups if there are several, and the filters of one."""
        return (*self.batch, *([self.groups] if self.groups > 1 else []), self.weight.shape[1])

    @property
    def windows(self) -> list[Window]:
        return [own.window for own in self.axes]

    def phases(self, source: te.Tensor, *, filters_last: bool = False) -> PhaseSum:
        """From the padded input, with a product for each combination of the axes' runs."""

        def run_sums(runs: Sequence[Run]) -> PhaseSum:
            def summed(lead: Sequence[Index], phase: Sequence[Index], position: Sequence[Index]) -> te.Expr:
                channel = te.reduce_axis((0, self.members), "c")
                along = taps(
                    [w._replace(size=w.size - run.skipped) for w, run in zip(self.windows, runs, strict=True)]
                )
                shifted = [tap + run.skipped for tap, run in zip(along, runs, strict=True)]
                plane, coefficient, _ = self._term(lead, phase, channel, shifted)
                product = (
                    widened(source(*plane, *places(self.windows, position, shifted)), self.dtype)
                    * coefficient
                )
                return te.sum(product, axis=[channel, *along], dtype=product.dtype)

            return self._stored(summed, runs, filters_last=filters_last)

        sums = {runs: run_sums(runs) for runs in itertools.product(*(own.runs for own in self.axes))}

        def chosen(
            lead: Sequence[Index], phase: Sequence[Index], position: Sequence[Index], *runs: Run
        ) -> te.Expr:
            if len(runs) == len(self.axes):
                return sums[runs](lead, phase, position)
            longer, *shorter = (
                chosen(lead, phase, position, *runs, run) for run in self.axes[len(runs)].runs
            )
            is_longer = phase[len(runs)] < self.axes[len(runs)].runs[0].phases
            return te.if_then_else(is_longer, longer, *shorter) if shorter else longer

        return chosen

    def masked_phases(self) -> PhaseSum:
        """In one stage, in which each term is tested."""
        return self._stored(self.masked_sum, [Run(0, own.count, 0) for own in self.axes])

    def masked_sum(
        self,
        lead: Sequence[Index],
        phase: Sequence[Index],
        position: Sequence[Index],
        outer: Sequence[te.Axis] = (),
        is_held: te.Expr | bool = True,
    ) -> te.Expr:
        channel, along = te.reduce_axis((0, self.members), "c"), taps(self.windows)
        plane, coefficient, chosen = self._term(lead, phase, channel, along)
        place = [
            at - window.before
            for at, window in zip(places(self.windows, position, along), self.windows, strict=True)
        ]
        exists = [tap < own.forward.size for tap, own in zip(chosen, self.axes, strict=True)]
        exists += map(inside, place, self.x.shape[-len(place) :])
        product = widened(self.x(*plane, *place), self.dtype) * coefficient
        term = te.if_then_else(te.all(is_held, *exists), product, te.const(0, product.dtype))
        return te.sum(term, axis=[*outer, channel, *along], dtype=term.dtype)

    def source(self, at: Sequence[te.Expr]) -> tuple[Sequence[te.Expr], Sequence[te.Expr], te.Expr]:
        """The phases that hold the output whose place ends `at`, its position there, and whether any do."""
        phase, position, held = zip(*map(Phases.source, self.axes, at[-len(self.axes) :]), strict=True)
        gaps = (
            is_held for is_held, own in zip(held, self.axes, strict=True) if own.count < own.forward.stride
        )
        return phase, position, te.all(*gaps)

    def interleaved(self, sums: PhaseSum) -> Term:
        """Gives an output's sum, from its `lead` and its place."""

        def element(*at: te.Expr) -> te.Expr:
            phase, position, is_held = self.source(at)
            value = sums(at[: -len(position)], phase, position)
            return te.if_then_else(is_held, value, te.const(0, value.dtype))

        return element

    def finished(self, sums: Term) -> te.Tensor:
        shape = (*self.batch, self.groups * self.weight.shape[1], *self.space)
        return finished_sums(sums, self.bias, shape, len(self.batch), self.groups, self.dtype)

    def _term(
        self, lead: Sequence[Index], phase: Sequence[Index], channel: te.Expr, along: Sequence[te.Expr]
    ) -> tuple[Sequence[Index], te.Expr, list[te.Expr]]:
        """The input's plane in one term of a sum, the weight's element, and that one's taps."""
        first = lead[-2] * self.members if self.groups > 1 else 0
        chosen = list(map(Phases.tap, self.axes, phase, along))
        coefficient = widened(self.weight(first + channel, lead[-1], *chosen), self.dtype)
        return (*lead[: len(self.batch)], first + channel), coefficient, chosen

    def _stored(self, summed: PhaseSum, runs: Sequence[Run], *, filters_last: bool = False) -> PhaseSum:
        """`summed` for the phases of `runs`, as a stage. A run of one phase has no axis."""
        rank, count = len(runs), len(self.lead)
        split = [axis for axis, run in enumerate(runs) if run.phases > 1]
        sizes = zip(self.x.shape[-rank:], self.windows, strict=True)
        space = [size + window.before + window.after - window.span + 1 for size, window in sizes]
        shape = (*self.lead, *(runs[axis].phases for axis in split), *space)
        order = list(range(len(shape)))
        if filters_last:
            order = [
                *order[: len(self.batch)],
                *order[-rank:],
                *order[count:-rank],
                *order[len(self.batch) : count],
            ]

        def at_point(*laid_out: te.Expr) -> te.Expr:
            at = [laid_out[order.index(axis)] for axis in range(len(order))]
            within = dict(zip(split, at[count:-rank], strict=True))
            phase = [run.first + within.get(axis, 0) for axis, run in enumerate(runs)]
            return summed(at[:count], phase, at[-rank:])

        stage = made("sums", [shape[axis] for axis in order], at_point)

        def element(lead: Sequence[Index], phase: Sequence[Index], position: Sequence[Index]) -> te.Expr:
            at = (*lead, *(phase[axis] - runs[axis].first for axis in split), *position)
            return stage(*(at[axis] for axis in order))

        return element
