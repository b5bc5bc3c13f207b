"""The geometry that convolutions and pools share: windows that slide over a padded array's last axes."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from schedules import te
from schedules.generic.inlining import STORED
from schedules.te.tensor import Size, dense_strides, redeclared
from topi.core.shapes import written_alike
from topi.errors import ShapeError
from topi.ops.declaring import Index, tensor
from topi.ops.stages import made

Padding = Sequence[tuple[Size, Size]]
"""For each spatial axis, how much goes before it and how much after."""


class Window(NamedTuple):
    """The geometry of a sliding window along one axis."""

    size: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def span(self) -> Size:
        return self.dilation * (self.size - 1) + 1

    def extent(self, count: Size) -> Size:
        """The size, without its padding, of an axis that `count` windows cover exactly."""
        return (count - 1) * self.stride + self.span - self.before - self.after


def windows_of(
    sizes: Sequence[Size], stride: Sequence[int], dilation: Sequence[int], padding: Padding
) -> list[Window]:
    axes = zip(sizes, stride, dilation, padding, strict=True)
    return [Window(size, step, gap, before, after) for size, step, gap, (before, after) in axes]


def with_space(value: object, rank: int) -> te.Tensor:
    """An input with channels and `rank` spatial axes, and perhaps a batch before them."""
    x = tensor(value, "input")
    if x.ndim - rank not in (1, 2):
        raise ShapeError(
            f"'input' must have {rank + 2} axes (batch, channels and {rank} of space), or {rank + 1} with no "
            f"batch. Its shape is {x.shape}."
        )
    return x


def positions(x: te.Tensor, windows: Sequence[Window]) -> list[Size]:
    """How many windows fit along each of the last axes of `x`."""
    sizes, spans = _padded_sizes(x, windows), tuple(window.span for window in windows)
    if any(map(operator.lt, sizes, spans)):
        raise ShapeError(
            f"A window that spans {spans} does not fit in an input of shape {x.shape}, which with its padding "
            f"spans {tuple(sizes)}."
        )
    return [(size - window.span) // window.stride + 1 for size, window in zip(sizes, windows, strict=True)]


def inside(index: te.Expr, size: Size) -> te.Expr:
    return te.all(index >= 0, index < size)


def taps(windows: Sequence[Window]) -> list[te.Axis]:
    return [te.reduce_axis((0, window.size), f"r{axis}") for axis, window in enumerate(windows)]


def places(windows: Sequence[Window], at: Sequence[Index], along: Sequence[te.Expr]) -> list[te.Expr]:
    """Where in the padded array the windows `at` have the taps `along`."""
    return [i * window.stride + k * window.dilation for window, i, k in zip(windows, at, along, strict=True)]


def padded(x: te.Tensor, windows: Sequence[Window], fill: te.Expr | int) -> te.Tensor:
    """`x` with `fill` around it. Negative padding crops."""
    lead = x.ndim - len(windows)
    if not any(_may_be_set(window.before) or _may_be_set(window.after) for window in windows):
        return x

    def at_point(*at: te.Expr) -> te.Expr:
        source, bounds = list(at[:lead]), []
        for index, size, window in zip(at[lead:], x.shape[lead:], windows, strict=True):
            source.append(offset := index - window.before)
            bounds += [offset >= 0] if _may_be_set(window.before) else []
            bounds += [offset <= size - 1] if _may_be_set(window.after) else []
        return te.if_then_else(te.all(*bounds), x(*source), te.const(fill, x.dtype))

    result = made("padded", (*x.shape[:lead], *_padded_sizes(x, windows)), at_point)
    if x.op.strides is not None and lead and written_alike(x.op.strides[lead - 1], 1):  # Channels stay last.
        return with_channels_last(result, lead - 1)
    return result


def with_channels_last(stage: te.Tensor, channels: int = 1, tag: str = "") -> te.Tensor:
    """The same stage, with its axis `channels` running along memory."""
    order = [*range(channels), *range(channels + 1, stage.ndim), channels]
    return redeclared(stage.op, strides=dense_strides(stage.shape, order), tag=tag)[0]


def channels_last(x: te.Tensor, windows: Sequence[Window]) -> te.Tensor:
    """A batch, padded with zeros and stored with its channels last. It is transposed first, while it has no edges."""
    if x.op.strides is None or not written_alike(x.op.strides[1], 1):
        x = with_channels_last(made("channels_last", x.shape, x), tag=STORED)
    return x if (wide := padded(x, windows, 0)) is x else with_channels_last(wide, tag=STORED)


def _padded_sizes(x: te.Tensor, windows: Sequence[Window]) -> list[Size]:
    axes = zip(x.shape[x.ndim - len(windows) :], windows, strict=True)
    return [size + window.before + window.after for size, window in axes]


def _may_be_set(amount: Size) -> bool:
    return isinstance(amount, te.Expr) or bool(amount)
