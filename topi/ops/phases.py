"""The sums of a transposed convolution, by phases.

The element ``i`` of the input and the tap ``k`` meet in the output ``i * stride + k * dilation - before``. The taps
that can reach one output are a phase, and each phase is an ordinary convolution of the input with a stride of 1.
"""

import math
from collections.abc import Callable, Sequence

import attrs

from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.core.shapes import written_alike
from topi.ops.declaring import Index
from topi.ops.precision import widened
from topi.ops.rows import Rows
from topi.ops.views import made
from topi.ops.windows import Window, padded, places, taps

Sums = Callable[[Sequence[te.Expr], Sequence[te.Expr]], te.Expr]
"""Gives an output's sum. It takes the output's batch, group (if there are several) and filter, and then its place."""


@attrs.frozen(eq=False)
class Phases:
    """The phases along one axis. Phase ``p`` has the taps ``p``, ``p + period`` and so on."""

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
    def is_even(self) -> bool:
        """Whether all have as many taps."""
        return written_alike(self.window.size * self.count, self.forward.size)

    @property
    def first(self) -> Size:
        """The last element of the input that the first position of a phase reads."""
        before: Size = self.forward.before
        return -(((self.count - 1) * self.forward.dilation - before) // self.forward.stride)

    @property
    def window(self) -> Window:
        """The window of each phase's convolution."""
        forward = self.forward
        size, gap = (forward.size + self.period - 1) // self.period, forward.dilation // self.common
        after = (forward.span - 1 - forward.after + self.extra) // forward.stride
        return Window(size, 1, gap, (size - 1) * gap - self.first, after)

    def outputs(self, size: Size) -> Size:
        """How many an input of `size` gives."""
        cropped: Size = self.forward.span - self.forward.before - self.forward.after
        return (size - 1) * self.forward.stride + cropped + self.extra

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


def transposed_sums(x: te.Tensor, weight: te.Tensor, axes: Sequence[Phases], groups: int, dtype: str) -> Sums:
    rank, windows = len(axes), [phases.window for phases in axes]
    batch, members, filters = x.shape[: -rank - 1], weight.shape[0] // groups, weight.shape[1]
    source, along = padded(x, windows, 0), taps(windows)
    space = [size - window.span + 1 for size, window in zip(source.shape[-rank:], windows, strict=True)]
    split = [axis for axis, phases in enumerate(axes) if phases.count > 1]
    shape = (
        *batch,
        *([groups] if groups > 1 else []),
        filters,
        *(axes[axis].count for axis in split),
        *space,
    )

    def term(at: Sequence[Index], channel: te.Expr, *, is_masked: bool) -> te.Expr:
        group, (output, *phases) = at[len(batch)] if groups > 1 else 0, at[-rank - len(split) - 1 : -rank]
        phase = dict(zip(split, phases, strict=True))
        chosen = [own.tap(phase.get(axis, 0), along[axis]) for axis, own in enumerate(axes)]
        exists = [
            k < phases.forward.size for k, phases in zip(chosen, axes, strict=True) if not phases.is_even
        ]
        coefficient = widened(weight(group * members + channel, output, *chosen), dtype)
        lead, place = (*at[: len(batch)], group * members + channel), places(windows, at[-rank:], along)
        zero = te.const(0, coefficient.dtype)
        if not is_masked:
            return widened(source(*lead, *place), dtype) * te.if_then_else(te.all(*exists), coefficient, zero)
        place = [index - window.before for index, window in zip(place, windows, strict=True)]
        exists += [
            te.all(index >= 0, index < size) for index, size in zip(place, x.shape[-rank:], strict=True)
        ]
        return te.if_then_else(te.all(*exists), widened(x(*lead, *place), dtype) * coefficient, zero)

    def summed(at: Sequence[Index], *outer: te.Axis, is_masked: bool, init: te.Expr | None = None) -> te.Expr:
        channel = te.reduce_axis((0, members), "c")
        product = term(at, channel, is_masked=is_masked)
        return te.sum(product, axis=[*outer, channel, *along], init=init, dtype=product.dtype)

    # A matrix product cannot skip terms, so zeros stand in for those that do not exist. That shows only as NaN,
    # where one meets an infinity or a NaN, and a sample that has any is summed again without them.
    zeros_show = dtypes.is_float(dtype) and (source is not x or not all(phases.is_even for phases in axes))
    is_depthwise = written_alike(members, 1) and written_alike(filters, 1)
    sums = made("sums", shape, lambda *at: summed(at, is_masked=is_depthwise))
    if zeros_show and not is_depthwise:
        fast, samples = sums, Rows(shape, tuple(range(len(batch), len(shape))))
        spoilt = samples.reduced(te.max, lambda *at: te.isnan(fast(*at)).astype("int32"), "spoilt")

        def repaired(*at: te.Expr) -> te.Expr:
            is_spoilt = spoilt(*samples.of(at)) > 0
            again = te.reduce_axis((0, te.if_then_else(is_spoilt, 1, 0)), "again")
            return summed(at, again, is_masked=True, init=te.if_then_else(is_spoilt, 0, fast(*at)))

        sums = made("repaired", shape, repaired)

    def element(lead: Sequence[te.Expr], at: Sequence[te.Expr]) -> te.Expr:
        phase, position, exists = zip(*map(Phases.source, axes, at), strict=True)
        value = sums(*lead, *(phase[axis] for axis in split), *position)
        gaps = [
            is_held for is_held, axis in zip(exists, axes, strict=True) if axis.count < axis.forward.stride
        ]
        return te.if_then_else(te.all(*gaps), value, te.const(0, value.dtype))

    return element
