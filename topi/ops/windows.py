"""The geometry that convolutions and pools share: windows that slide over a padded array's last axes."""

from collections.abc import Sequence
from typing import Any

import attrs

from schedules import te
from schedules.te.tensor import dense_strides, redeclared
from topi.core.shapes import written_alike
from topi.errors import ShapeError
from topi.ops.declaring import tensor

Padding = Sequence[tuple[Any, Any]]
"""For each spatial axis, how much goes before it and how much after."""


@attrs.frozen(eq=False)
class Window:
    """The geometry of a sliding window along one axis."""

    size: Any
    stride: int
    dilation: int
    before: Any
    after: Any

    @property
    def span(self) -> Any:
        return self.dilation * (self.size - 1) + 1

    def place(self, window: Any, tap: Any) -> Any:
        """The index in the padded axis that a window's tap reads."""
        return window * self.stride + tap * self.dilation


def windows_of(
    sizes: Sequence[Any], stride: Sequence[int], dilation: Sequence[int], padding: Padding
) -> list[Window]:
    axes = zip(sizes, stride, dilation, padding, strict=True)
    return [Window(size, step, gap, before, after) for size, step, gap, (before, after) in axes]


def with_space(value: Any, rank: int) -> te.Tensor:
    """An input with channels and `rank` spatial axes, and perhaps a batch before them."""
    x = tensor(value, "input")
    if x.ndim - rank not in (1, 2):
        raise ShapeError(
            f"'input' must have {rank + 2} axes (batch, channels and {rank} of space), or {rank + 1} with no "
            f"batch. Its shape is {x.shape}."
        )
    return x


def positions(x: te.Tensor, windows: Sequence[Window]) -> list[Any]:
    """How many windows fit along each of the last axes of `x`."""
    padded_sizes = _padded_sizes(x, windows)
    if any(size < window.span for size, window in zip(padded_sizes, windows, strict=True)):
        raise ShapeError(
            f"A window that spans {tuple(window.span for window in windows)} does not fit in an input of shape "
            f"{x.shape}, which with its padding spans {tuple(padded_sizes)}."
        )
    return [
        (size - window.span) // window.stride + 1 for size, window in zip(padded_sizes, windows, strict=True)
    ]


def taps(windows: Sequence[Window]) -> list[te.Axis]:
    return [te.reduce_axis((0, window.size), f"r{axis}") for axis, window in enumerate(windows)]


def places(windows: Sequence[Window], at: Sequence[Any], along: Sequence[Any]) -> list[Any]:
    """Where in the padded array the windows `at` have the taps `along`."""
    return [sliding.place(window, tap) for sliding, window, tap in zip(windows, at, along, strict=True)]


def padded(x: te.Tensor, windows: Sequence[Window], fill: Any) -> te.Tensor:
    """`x` with `fill` around it. Negative padding crops."""
    lead = x.ndim - len(windows)
    if not any(_may_be_set(window.before) or _may_be_set(window.after) for window in windows):
        return x

    def at_point(*at: te.Expr) -> Any:
        source, inside = list(at[:lead]), []
        for index, size, window in zip(at[lead:], x.shape[lead:], windows, strict=True):
            source.append(offset := index - window.before)
            inside += [offset >= 0] if _may_be_set(window.before) else []
            inside += [offset <= size - 1] if _may_be_set(window.after) else []
        return te.if_then_else(te.all(*inside), x(*source), te.const(fill, x.dtype))

    result: te.Tensor = te.compute((*x.shape[:lead], *_padded_sizes(x, windows)), at_point, "padded")
    if x.op.strides is not None and lead and written_alike(x.op.strides[lead - 1], 1):  # Channels stay last.
        order = [*range(lead - 1), *range(lead, x.ndim), lead - 1]
        return redeclared(result.op, strides=dense_strides(result.shape, order))[0]
    return result


def _padded_sizes(x: te.Tensor, windows: Sequence[Window]) -> list[Any]:
    axes = zip(x.shape[x.ndim - len(windows) :], windows, strict=True)
    return [size + window.before + window.after for size, window in axes]


def _may_be_set(amount: Any) -> bool:
    return isinstance(amount, te.Expr) or bool(amount)
