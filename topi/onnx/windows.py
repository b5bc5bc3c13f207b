"""From the attributes that convolutions and pools share to the geometry of their windows."""

import functools
from collections.abc import Callable, Sequence

from genericfunc import InvalidValueError
from schedules import te
from schedules.te.tensor import Size, plain
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.operands import ops
from topi.ops.declaring import Definition, internal, of_rank
from topi.ops.parameters import one_of

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")

Ends = tuple[tuple[Size, Size], ...]
Geometry = tuple[tuple[int, ...], tuple[int, ...], Ends]
"""The strides, the dilations, and the padding before and after each axis."""


@functools.cache
def operator_over(rank: int, name: str, define: Callable[[int], Definition]) -> Callable[..., Value]:
    """The public operator for `rank` spatial axes. Past three there is none, so `define` makes one."""
    return getattr(ops, f"{name}{rank}d") if rank <= 3 else internal(of_rank(define, rank))


def space_of(x: Value) -> tuple[Size, ...]:
    if x.ndim < 3:
        raise ShapeError(f"The input has a batch, channels and at least one axis of space, not {x.shape}.")
    return tuple(x.shape[2:])


def counts(values: Sequence[int] | None, length: int, name: str, least: int) -> tuple[int, ...]:
    """An attribute whose entries default to the least that they can be."""
    if not values:
        return (least,) * length
    if len(values) != length or min(values) < least:
        raise InvalidValueError(f"{name!r} takes {length} numbers of at least {least}, not {list(values)}.")
    return tuple(values)


def halves(total: Size, *, more_after: bool) -> tuple[Size, Size]:
    less = total // 2
    return (less, total - less) if more_after else (total - less, less)


def geometry(
    space: Sequence[Size],
    kernel: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> Geometry:
    rank = len(space)
    steps, gaps = counts(strides, rank, "strides", 1), counts(dilations, rank, "dilations", 1)
    listed = counts(pads, 2 * rank, "pads", 0)
    if one_of(auto_pad or "NOTSET", AUTO_PADS, "auto_pad") != "NOTSET" and any(listed):
        raise InvalidValueError(f"'pads' cannot be given together with auto_pad={auto_pad!r}.")
    ends: Ends = tuple(zip(listed[:rank], listed[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        totals = map(_to_keep_size, space, kernel, steps, gaps)
        ends = tuple(halves(total, more_after=auto_pad == "SAME_UPPER") for total in totals)
    return steps, gaps, ends


def _to_keep_size(size: Size, taps: Size, step: int, gap: int) -> Size:
    """The last window starts at the last multiple of `step`, and the padding is what it then lacks."""
    reach = gap * (taps - 1)
    if step == 1 or (isinstance(reach, int) and reach == 0):
        return reach
    lacking = reach - (size - 1) % step
    if not isinstance(lacking, te.Expr):
        return max(int(lacking), 0)
    return lacking if isinstance(reach, int) and reach >= step - 1 else plain(te.maximum(lacking, 0))


def even(ends: Ends) -> tuple[int, ...] | None:
    """One number for each axis, if both of its ends have the same."""
    if any(isinstance(end, te.Expr) for pair in ends for end in pair) or any(a != b for a, b in ends):
        return None
    return tuple(int(before) for before, _ in ends)
