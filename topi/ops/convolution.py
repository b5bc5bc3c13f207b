"""Convolutions over 1 to 3 spatial axes, and their transposes. As in every network library, they correlate."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Shape, Size
from topi.core.shapes import same_shape, same_size, written_alike
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops.declaring import Definition, Index, PerAxis, in_each_rank, tensor
from topi.ops.parameters import count, fixed_count, fixed_counts, for_each_axis, one_of
from topi.ops.rows import Rows, Term
from topi.ops.stages import common_dtype, converted, made, replaced, widened
from topi.ops.windows import Padding, Window, inside, padded, places, positions, taps, windows_of, with_space

PaddingSpec = str | int | Sequence[int | Sequence[Size]]


class Geometry(NamedTuple):
    """A convolution's last four arguments, checked and spelled out for each axis."""

    stride: Sequence[int]
    padding: Padding
    dilation: Sequence[int]
    groups: int

    def windows(self, sizes: Sequence[Size]) -> list[Window]:
        return windows_of([*map(_pinned, sizes)], self.stride, self.dilation, self.padding)


def convolution_over(rank: int) -> Definition:
    def conv(
        input: te.Tensor,
        weight: te.Tensor,
        bias: te.Tensor | None = None,
        stride: PerAxis = 1,
        padding: PaddingSpec = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> te.Tensor:
        """Convolves (batch, channels, *space) with a `weight` of (outputs, channels / groups, *window).

        `padding` may also be ``"valid"``, ``"same"`` to keep the input's size, or a (before, after) pair for each
        axis. The batch axis is optional.
        """
        x, weight = with_space(input, rank), filters_of(weight, rank)
        return convolution(x, weight, bias, geometry_of(weight.shape[2:], stride, padding, dilation, groups))

    return conv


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
        ends = cropping(rank, padding, end_padding)
        steps, _, gaps, groups = geometry = geometry_of(weight.shape[2:], stride, ends, dilation, groups)
        extra = fixed_counts(output_padding, rank, "output_padding", 0)
        if any(more >= max(step, gap) for more, step, gap in zip(extra, steps, gaps, strict=True)):
            raise InvalidValueError(
                f"'output_padding' must be less than the stride {steps} or the dilation {gaps}, not {extra}."
            )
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


conv1d, conv2d, conv3d = in_each_rank(convolution_over)
conv_transpose1d, conv_transpose2d, conv_transpose3d = in_each_rank(transposed_over)


def convolution(x: te.Tensor, weight: te.Tensor, bias: te.Tensor | None, geometry: Geometry) -> te.Tensor:
    check_bias(bias, weight.shape[0])
    dtype, lead = common_dtype(x, weight, bias), x.ndim - weight.ndim + 1
    sums, _, _ = window_sums(x, weight, geometry, dtype)
    if geometry.groups == 1 and bias is None:
        return converted(sums, dtype, "convolution")
    shape = (*x.shape[:lead], weight.shape[0], *sums.shape[2 - weight.ndim :])
    return _finished(sums, bias, shape, lead, geometry.groups, dtype)


def window_sums(
    x: te.Tensor, weight: te.Tensor, geometry: Geometry, dtype: str, fill: te.Expr | int = 0
) -> tuple[te.Tensor, Term, list[te.Axis]]:
    """The sums of a convolution, the input's element in a term of one, and the axes that they run over.

    Several groups have an axis of their own before the filters, so that no index of the reduction holds a division.
    """
    (outputs, members, *sizes), groups, rank = weight.shape, geometry.groups, weight.ndim - 2
    _check_channels(x, weight, groups, members * groups)
    windows, batch, filters = geometry.windows(sizes), x.shape[: -rank - 1], outputs // groups
    space, source = positions(x, windows), padded(x, windows, fill)
    channel, along = te.reduce_axis((0, members), "c"), taps(windows)

    def pixel(*at: te.Expr) -> te.Expr:
        first = at[len(batch)] * members if groups > 1 else 0
        return widened(source(*at[: len(batch)], first + channel, *places(windows, at[-rank:], along)), dtype)

    def summed(*at: te.Expr) -> te.Expr:
        output = (at[len(batch)] * filters if groups > 1 else 0) + at[-rank - 1]
        product = pixel(*at) * widened(weight(output, channel, *along), dtype)
        return te.sum(product, axis=[channel, *along], dtype=product.dtype)

    shape = (*batch, *([groups] if groups > 1 else []), filters, *space)
    return made("sums", shape, summed), pixel, [channel, *along]


def transposed_convolution(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None,
    geometry: Geometry,
    output_padding: Sequence[Size],
) -> te.Tensor:
    """Each element of the input adds its product with the filter to the result, `stride` on from the last."""
    (channels, filters, *sizes), groups, lead = weight.shape, geometry.groups, x.ndim - weight.ndim + 1
    _check_channels(x, weight, groups, channels)
    check_bias(bias, groups * filters)
    axes, given = list(map(Phases, geometry.windows(sizes), output_padding)), x.shape[lead + 1 :]
    space = [own.forward.extent(size) + own.extra for own, size in zip(axes, given, strict=True)]
    if any(size < 1 for size in (*given, *space)):
        raise ShapeError(
            f"A transposed convolution needs spatial sizes of at least 1. The input's shape is {x.shape}, and "
            f"after the padding is cropped the result's sizes would be {tuple(space)}."
        )
    dtype, shape = common_dtype(x, weight, bias), (*x.shape[:lead], groups * filters, *space)
    return _finished(_transposed_sums(x, weight, axes, groups, dtype), bias, shape, lead, groups, dtype)


def _finished(
    sums: Term, bias: te.Tensor | None, shape: Shape, lead: int, groups: int, dtype: str
) -> te.Tensor:
    """Joins the groups into the axis `lead` of `shape`, adds the bias and rounds."""

    def finished(*at: te.Expr) -> te.Expr:
        value = sums(*by_group(at, lead, shape[lead], groups))
        return (value if bias is None else value + widened(bias(at[lead]), dtype)).astype(dtype)

    return made("convolution", shape, finished)


def by_group(at: Sequence[Index], axis: int, outputs: Size, groups: int) -> Sequence[Index]:
    """The place in the sums of an output, whose channel is `at[axis]`."""
    filters = outputs // groups
    return replaced(at, axis, at[axis] // filters, at[axis] % filters) if groups > 1 else at


def check_bias(bias: te.Tensor | None, outputs: Size) -> None:
    if bias is not None and not same_shape(tensor(bias, "bias").shape, [outputs]):
        raise ShapeError(f"'bias' must have the shape ({outputs},), one for each output, not {bias.shape}.")


def _check_channels(x: te.Tensor, weight: te.Tensor, groups: int, wanted: Size) -> None:
    if weight.shape[0] % groups:
        raise ShapeError(
            f"The first axis of a weight of {weight.shape} does not divide into {groups} groups."
        )
    if not same_size(x.shape[1 - weight.ndim], wanted):
        raise ShapeError(
            f"A weight of shape {weight.shape} with groups={groups} takes {wanted} channels, and the "
            f"input of shape {x.shape} has {x.shape[1 - weight.ndim]}."
        )


def geometry_of(
    sizes: Sequence[Size], stride: PerAxis, padding: PaddingSpec, dilation: PerAxis, groups: int
) -> Geometry:
    """For a filter of these spatial sizes. It pins the numbers that make fast code by being constant."""
    rank = len(sizes)
    stride, dilation = fixed_counts(stride, rank, "stride", 1), fixed_counts(dilation, rank, "dilation", 1)
    if not isinstance(padding, str):
        ends = [_ends(amount) for amount in for_each_axis(padding, rank, "padding")]
    elif one_of(padding, ("same", "valid"), "padding") == "valid":
        ends = [(0, 0)] * rank
    elif max(stride) > 1:
        raise InvalidValueError(f'padding="same" needs a stride of 1, not {stride}. Give it in numbers.')
    else:
        totals = [gap * (_pinned(size) - 1) for gap, size in zip(dilation, sizes, strict=True)]
        ends = [(total // 2, total - total // 2) for total in totals]
    return Geometry(stride, ends, dilation, fixed_count(groups, "groups", 1))


def cropping(rank: int, padding: PerAxis, end_padding: PerAxis | None) -> Padding:
    """What a transposed convolution takes off each end of each axis."""
    near = fixed_counts(padding, rank, "padding", 0)
    far = near if end_padding is None else fixed_counts(end_padding, rank, "end_padding", 0)
    return list(zip(near, far, strict=True))


def _ends(padding: object) -> tuple[Size, Size]:
    """The padding before and after one axis. A pair may follow from a symbolic size."""
    if not isinstance(padding, tuple | list):
        return (fixed_count(padding, "padding", 0),) * 2
    if len(padding) != 2:
        raise InvalidValueError(f"'padding' takes a number or a (before, after) pair an axis, not {padding}.")
    return _pinned(count(padding[0], "padding", 0)), _pinned(count(padding[1], "padding", 0))


def _pinned(size: Size) -> Size:
    return size if isinstance(size, te.Expr) else operator.index(size)


def filters_of(value: object, rank: int) -> te.Tensor:
    weight = tensor(value, "weight")
    if weight.ndim != rank + 2 or any(size < 1 for size in weight.shape[2:]):
        raise ShapeError(
            f"'weight' must have two axes of channels and {rank} of space that are not empty. "
            f"Its shape is {weight.shape}."
        )
    return weight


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
    def is_even(self) -> bool:
        """Whether all have as many taps."""
        return written_alike(self.window.size * self.count, self.forward.size)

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


def _transposed_sums(
    x: te.Tensor, weight: te.Tensor, axes: Sequence[Phases], groups: int, dtype: str
) -> Term:
    """Gives an output's sum, from its batch, its group (if there are several), its filter and its place."""
    rank, windows = len(axes), [phases.window for phases in axes]
    batch, members, filters = x.shape[: -rank - 1], weight.shape[0] // groups, weight.shape[1]
    source, along = padded(x, windows, 0), taps(windows)
    space = [size - window.span + 1 for size, window in zip(source.shape[-rank:], windows, strict=True)]
    split = [axis for axis, phases in enumerate(axes) if phases.count > 1]
    lead = (*batch, *([groups] if groups > 1 else []), filters)
    shape = (*lead, *(axes[axis].count for axis in split), *space)

    def term(at: Sequence[Index], channel: te.Expr, *, is_masked: bool) -> te.Expr:
        group, (output, *phases) = at[len(batch)] if groups > 1 else 0, at[-rank - len(split) - 1 : -rank]
        phase = dict(zip(split, phases, strict=True))
        chosen = [own.tap(phase.get(axis, 0), along[axis]) for axis, own in enumerate(axes)]
        exists = [k < own.forward.size for k, own in zip(chosen, axes, strict=True) if not own.is_even]
        coefficient = widened(weight(group * members + channel, output, *chosen), dtype)
        plane, place = (*at[: len(batch)], group * members + channel), places(windows, at[-rank:], along)
        zero = te.const(0, coefficient.dtype)
        if not is_masked:
            return widened(source(*plane, *place), dtype) * te.if_then_else(
                te.all(*exists), coefficient, zero
            )
        place = [index - window.before for index, window in zip(place, windows, strict=True)]
        exists += map(inside, place, x.shape[-rank:])
        return te.if_then_else(te.all(*exists), widened(x(*plane, *place), dtype) * coefficient, zero)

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

    def element(*at: te.Expr) -> te.Expr:
        phase, position, held = zip(*map(Phases.source, axes, at[-rank:]), strict=True)
        value = sums(*at[:-rank], *(phase[axis] for axis in split), *position)
        gaps = [held[axis] for axis, own in enumerate(axes) if own.count < own.forward.stride]
        return te.if_then_else(te.all(*gaps), value, te.const(0, value.dtype))

    return element
