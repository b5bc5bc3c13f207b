"""Convolutions over 1 to 3 spatial axes. As in every network library, they correlate."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from genericfunc import InvalidValueError
from schedules import te
from schedules.te.tensor import Shape, Size
from topi.core.shapes import same_shape, same_size
from topi.errors import ShapeError
from topi.ops.declaring import Definition, Index, PerAxis, in_each_rank, tensor
from topi.ops.parameters import count, fixed_count, fixed_counts, for_each_axis, one_of
from topi.ops.rows import Term
from topi.ops.stages import common_dtype, converted, made, replaced, widened
from topi.ops.windows import Padding, Window, padded, places, positions, taps, windows_of, with_space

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


conv1d, conv2d, conv3d = in_each_rank(convolution_over)


def convolution(x: te.Tensor, weight: te.Tensor, bias: te.Tensor | None, geometry: Geometry) -> te.Tensor:
    check_bias(bias, weight.shape[0])
    dtype, lead = common_dtype(x, weight, bias), x.ndim - weight.ndim + 1
    sums, _, _ = window_sums(x, weight, geometry, dtype)
    if geometry.groups == 1 and bias is None:
        return converted(sums, dtype, "convolution")
    shape = (*x.shape[:lead], weight.shape[0], *sums.shape[2 - weight.ndim :])
    return finished_sums(sums, bias, shape, lead, geometry.groups, dtype)


def window_sums(
    x: te.Tensor, weight: te.Tensor, geometry: Geometry, dtype: str, fill: te.Expr | int = 0
) -> tuple[te.Tensor, Term, list[te.Axis]]:
    """The sums of a convolution, the input's element in a term of one, and the axes that they run over.

    Several groups have an axis of their own before the filters, so that no index of the reduction holds a division.
    """
    (outputs, members, *sizes), groups, rank = weight.shape, geometry.groups, weight.ndim - 2
    check_channels(x, weight, groups, members * groups)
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


def finished_sums(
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


def check_channels(x: te.Tensor, weight: te.Tensor, groups: int, wanted: Size) -> None:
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
