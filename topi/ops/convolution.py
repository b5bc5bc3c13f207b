"""Convolutions over 1 to 3 spatial axes, and their transposes. As in every network library, they correlate."""

import operator
from collections.abc import Callable, Sequence

from genericfunc import InvalidValueError
from schedules import te
from schedules.te.tensor import Size
from topi.core.shapes import same_size
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops.declaring import PerAxis, builtin, tensor
from topi.ops.parameters import count, fixed_count, fixed_counts, for_each_axis, one_of
from topi.ops.phases import Phases, Sums, transposed_sums
from topi.ops.precision import common_dtype, converted, widened
from topi.ops.views import made
from topi.ops.windows import Padding, Window, padded, places, positions, taps, windows_of, with_space

PaddingSpec = str | int | Sequence[int | Sequence[Size]]


def convolution_over(rank: int | None) -> Callable[..., te.Tensor]:
    """The definition over `rank` spatial axes; with None, over as many as its weight has."""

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
        x, weight, bias = _arrays(axes := rank or weight.ndim - 2, input, weight, bias)
        steps, ends, gaps, groups = geometry(axes, weight, stride, padding, dilation, groups)
        return convolution(x, weight, bias, stride=steps, padding=ends, dilation=gaps, groups=groups)

    conv.__name__ = conv.__qualname__ = f"conv{rank or 'n'}d"
    return conv


def transposed_over(rank: int | None) -> Callable[..., te.Tensor]:
    """As `convolution_over`, for the transpose."""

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
        near = fixed_counts(padding, axes := rank or weight.ndim - 2, "padding", 0)
        far = near if end_padding is None else fixed_counts(end_padding, axes, "end_padding", 0)
        steps, gaps = fixed_counts(stride, axes, "stride", 1), fixed_counts(dilation, axes, "dilation", 1)
        extra = fixed_counts(output_padding, axes, "output_padding", 0)
        if any(more >= max(step, gap) for more, step, gap in zip(extra, steps, gaps, strict=True)):
            raise InvalidValueError(
                f"'output_padding' must be less than the stride {steps} or the dilation {gaps}, not {extra}."
            )
        result = transposed_convolution(
            *_arrays(axes, input, weight, bias),
            stride=steps,
            padding=list(zip(near, far, strict=True)),
            output_padding=extra,
            dilation=gaps,
            groups=fixed_count(groups, "groups", 1),
        )
        if far == near or rank not in (1, 2, 3):
            return result

        def cropped(whole: te.Tensor) -> te.Tensor:
            starts = (0,) * (result.ndim - axes) + near
            return made("cropped", result.shape, lambda *at: whole(*map(operator.add, at, starts)))

        # An override that does not know `end_padding` can still compute the whole result.
        public = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[axes - 1]
        return stands_for(
            result, public, lambda: (input, weight, bias, steps, 0, extra, groups, gaps), cropped
        )

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank or 'n'}d"
    return conv_transpose


conv1d, conv2d, conv3d = (builtin(convolution_over(rank)) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (builtin(transposed_over(rank)) for rank in (1, 2, 3))


def convolution(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None,
    *,
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
    groups: int,
) -> te.Tensor:
    """Over as many spatial axes as `stride` has entries."""
    windows, (outputs, members) = sliding(x, weight, stride, padding, dilation, groups), weight.shape[:2]
    filters = outputs // groups
    rank, space, dtype = len(windows), positions(x, windows), common_dtype(x, weight, bias)
    source, batch = padded(x, windows, 0), x.shape[: -rank - 1]
    channel, along = te.reduce_axis((0, members), "c"), taps(windows)

    def summed(*at: te.Expr) -> te.Expr:
        group, output = at[len(batch)] if groups > 1 else 0, at[-rank - 1]
        value = source(*at[: len(batch)], group * members + channel, *places(windows, at[-rank:], along))
        product = widened(value, dtype) * widened(weight(group * filters + output, channel, *along), dtype)
        return te.sum(product, axis=[channel, *along], dtype=product.dtype)

    # The groups have an axis of their own here, so that no index of the reduction holds a division.
    sums = te.compute((*batch, *([groups] if groups > 1 else []), filters, *space), summed, "sums")
    if groups == 1 and bias is None:
        return converted(sums, dtype, "convolution")
    return _finished(lambda lead, at: sums(*lead, *at), bias, batch, groups, filters, space, dtype)


def sliding(
    x: te.Tensor,
    weight: te.Tensor,
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
    groups: int,
) -> list[Window]:
    """The windows of a weight that fits the input."""
    sizes = _filter_sizes(weight, len(stride), groups)
    members = weight.shape[1]
    if not same_size(x.shape[-len(sizes) - 1], members * groups):
        raise ShapeError(
            f"A weight of shape {weight.shape} with groups={groups} takes {members * groups} channels, and the "
            f"input of shape {x.shape} has {x.shape[-len(sizes) - 1]}."
        )
    return windows_of(sizes, stride, dilation, padding)


def transposed_convolution(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None,
    *,
    stride: Sequence[int],
    padding: Padding,
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> te.Tensor:
    """Each element of the input adds its product with the filter to the result, `stride` on from the last."""
    sizes = _filter_sizes(weight, len(stride), groups)
    channels, filters = weight.shape[:2]
    if not same_size(x.shape[-len(sizes) - 1], channels):
        raise ShapeError(
            f"A transposed weight of shape {weight.shape} takes {channels} channels, and the input of shape "
            f"{x.shape} has {x.shape[-len(sizes) - 1]}."
        )
    axes = list(map(Phases, windows_of(sizes, stride, dilation, padding), output_padding))
    space = [phases.outputs(size) for size, phases in zip(x.shape[-len(sizes) :], axes, strict=True)]
    if any(size < 1 for size in (*x.shape[-len(sizes) :], *space)):
        raise ShapeError(
            f"A transposed convolution needs spatial sizes of at least 1. The input's shape is {x.shape}, and "
            f"after the padding is cropped the result's sizes would be {tuple(space)}."
        )
    dtype = common_dtype(x, weight, bias)
    sums = transposed_sums(x, weight, axes, groups, dtype)
    return _finished(sums, bias, x.shape[: -len(sizes) - 1], groups, filters, space, dtype)


def _finished(
    sums: Sums,
    bias: te.Tensor | None,
    batch: Sequence[Size],
    groups: int,
    filters: Size,
    space: Sequence[Size],
    dtype: str,
) -> te.Tensor:
    """Joins the groups of `filters` outputs each, adds the bias and rounds."""
    rank, outputs = len(space), groups * filters
    if bias is not None and bias.shape != (groups * filters,):
        raise ShapeError(f"'bias' must have the shape ({outputs},), one for each output, not {bias.shape}.")

    def finished(*at: te.Expr) -> te.Expr:
        output = at[-rank - 1]
        split = [output // filters, output % filters] if groups > 1 else [output]
        value = sums([*at[: len(batch)], *split], at[-rank:])
        return (value if bias is None else value + widened(bias(output), dtype)).astype(dtype)

    return made("convolution", (*batch, outputs, *space), finished)


def _filter_sizes(weight: te.Tensor, rank: int, groups: int) -> list[Size]:
    if weight.ndim != rank + 2 or any(size < 1 for size in weight.shape[2:]):
        raise ShapeError(
            f"'weight' must have two axes of channels and {rank} of space that are not empty. "
            f"Its shape is {weight.shape}."
        )
    if weight.shape[0] % groups:
        raise ShapeError(
            f"The first axis of a weight of shape {weight.shape} does not divide into {groups} groups."
        )
    return [size if isinstance(size, te.Expr) else operator.index(size) for size in weight.shape[2:]]


def geometry(
    rank: int, weight: te.Tensor, stride: PerAxis, padding: PaddingSpec, dilation: PerAxis, groups: int
) -> tuple[Sequence[int], Padding, Sequence[int], int]:
    """The last four arguments, checked and spelled out for each axis."""
    stride, dilation = fixed_counts(stride, rank, "stride", 1), fixed_counts(dilation, rank, "dilation", 1)
    groups = fixed_count(groups, "groups", 1)
    if not isinstance(padding, str):
        ends = [padding_ends(amount) for amount in for_each_axis(padding, rank, "padding")]
    elif one_of(padding, ("same", "valid"), "padding") == "valid":
        ends = [(0, 0)] * rank
    elif max(stride) > 1:
        raise InvalidValueError(
            f'padding="same" needs a stride of 1, not {stride}. Give the padding in numbers.'
        )
    else:
        totals = [
            gap * (size - 1) for gap, size in zip(dilation, _filter_sizes(weight, rank, groups), strict=True)
        ]
        ends = [(total // 2, total - total // 2) for total in totals]
    return stride, ends, dilation, groups


def padding_ends(padding: object) -> tuple[Size, Size]:
    """The padding before and after one axis. A pair may follow from a symbolic size."""
    if not isinstance(padding, tuple | list):
        return (fixed_count(padding, "padding", 0),) * 2
    if len(padding) != 2:
        raise InvalidValueError(f"'padding' takes a number or a (before, after) pair an axis, not {padding}.")
    before, after = (
        (count if isinstance(end, te.Expr) else fixed_count)(end, "padding", 0) for end in padding
    )
    return before, after


def _arrays(
    rank: int, input: te.Tensor, weight: te.Tensor, bias: te.Tensor | None
) -> tuple[te.Tensor, te.Tensor, te.Tensor | None]:
    return with_space(input, rank), tensor(weight, "weight"), None if bias is None else tensor(bias, "bias")
