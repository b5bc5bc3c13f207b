"""The rules of convolutions, pools and `interpolate`.

A convolution is a sum over an input, a weight and a result, so each of the three has an operator that makes it from
the other two. The rule of each calls the others.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import ge
from typing import Any

from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Shape, Size
from topi.autodiff.rules.arranging import filled
from topi.autodiff.rules.table import (
    RULES,
    Gradient,
    Gradients,
    internal,
    ops,
    passes_nothing,
    rule,
    wide,
)
from topi.dispatch.inner_calls import stands_for
from topi.methods import Methods
from topi.ops.convolution import Geometry, convolution, geometry_of
from topi.ops.declaring import PerAxis
from topi.ops.pooling import part_of, pool_windows
from topi.ops.resizing import Taps, checked_resize, weighted
from topi.ops.stages import common_dtype, converted, made, replaced, widened
from topi.ops.transposed import cropping, transposed_convolution
from topi.ops.views import reshaped
from topi.ops.windows import padded, places

Pool = Callable[..., Methods]
_Pair = tuple[Gradient, Gradient]


@internal
def _convolved(x: te.Tensor, weight: te.Tensor, geometry: Geometry) -> te.Tensor:
    # Here and below, the geometry is pinned again, since a call's numbers may arrive as symbols.
    geometry = geometry_of(weight.shape[2:], *geometry)
    result = convolution(x, weight, None, geometry)
    return _as_call(result, f"conv{weight.ndim - 2}d", x, weight, None, *geometry)


@internal
def _convolution_input(g: te.Tensor, weight: te.Tensor, space: Shape, geometry: Geometry) -> te.Tensor:
    """The gradient of an input with the spatial sizes `space`."""
    steps, ends, gaps, groups = geometry = geometry_of(weight.shape[2:], *geometry)
    axes = zip(space, g.shape[-len(space) :], geometry.windows(weight.shape[2:]), strict=True)
    unreached = [size - window.extent(count) for size, count, window in axes]
    result = transposed_convolution(g, weight, None, geometry, unreached)
    is_even = all(type(before) is type(after) is int and before == after for before, after in ends)
    if not is_even or any(isinstance(rest, te.Expr) for rest in unreached) or any(map(ge, unreached, steps)):
        return result
    options = steps, tuple(before for before, _ in ends), tuple(unreached), groups, gaps
    return _as_call(result, f"conv_transpose{len(space)}d", g, weight, None, *options)


def _as_call(result: te.Tensor, name: str, *operands: object) -> te.Tensor:
    """`result`, which an override of the public operator of this name computes, if there is such an operator."""
    operator = getattr(ops, name, None)
    return result if operator is None else stands_for(result, operator, lambda: operands)


@internal
def _convolution_weight(x: te.Tensor, g: te.Tensor, sizes: Shape, geometry: Geometry) -> te.Tensor:
    """The gradient of a weight with the spatial sizes `sizes`."""
    geometry, rank, dtype = geometry_of(sizes, *geometry), len(sizes), common_dtype(x, g)
    windows, groups = geometry.windows(sizes), geometry.groups
    source, (filters, members) = padded(x, windows, 0), (array.shape[-rank - 1] // groups for array in (g, x))
    batch = [te.reduce_axis((0, size), "n") for size in g.shape[: -rank - 1]]
    over = [te.reduce_axis((0, size), f"p{axis}") for axis, size in enumerate(g.shape[-rank:])]

    def summed(*at: te.Expr) -> te.Expr:
        group, output, channel = at[0] if groups > 1 else 0, at[-rank - 2], at[-rank - 1]
        value = source(*batch, group * members + channel, *places(windows, over, at[-rank:]))
        product = widened(g(*batch, group * filters + output, *over), dtype) * widened(value, dtype)
        return te.sum(product, axis=[*batch, *over])

    sums = made("sums", (*([groups] if groups > 1 else []), filters, members, *sizes), summed)
    sums = reshaped(sums, (g.shape[-rank - 1], members, *sizes), "weight") if groups > 1 else sums
    return converted(sums, dtype, "rounded")


@rule(_convolved)
def _of_convolved(g: Methods, y: Methods, x: Methods, weight: Methods, geometry: Geometry) -> _Pair:
    return (
        lambda: _convolution_input(g, weight, x.shape[2 - weight.ndim :], geometry),
        lambda: _convolution_weight(x, g, weight.shape[2:], geometry),
    )


def _convolved_like(like: Methods, x: Methods, weight: Methods, geometry: Geometry) -> Methods:
    """An output padding beyond the stride makes room for more windows than there were."""
    return _convolved(x, weight, geometry)[(..., *map(slice, like.shape[2 - weight.ndim :]))]


@rule(_convolution_input)
def _of_input(g: Methods, y: Methods, x: Methods, weight: Methods, space: Shape, geometry: Geometry) -> _Pair:
    return (
        lambda: _convolved_like(x, g, weight, geometry),
        lambda: _convolution_weight(g, x, weight.shape[2:], geometry),
    )


@rule(_convolution_weight)
def _of_weight(g: Methods, y: Methods, x: Methods, other: Methods, sizes: Shape, geometry: Geometry) -> _Pair:
    return (
        lambda: _convolution_input(other, g, x.shape[-len(sizes) :], geometry),
        lambda: _convolved_like(other, x, g, geometry),
    )


def _with_bias(g: Methods, weight: Methods, parts: Sequence[Gradient]) -> Gradients:
    others = tuple(axis for axis in range(g.ndim) if axis != g.ndim - weight.ndim + 1)
    return {"input": parts[0], "weight": parts[1], "bias": lambda: ops.sum(g, others)}


@rule(ops.conv1d, ops.conv2d, ops.conv3d)
def _conv(g: Methods, y: Methods, x: Methods, weight: Methods, bias: Methods, *options: Any) -> Gradients:
    return _with_bias(g, weight, _of_convolved(g, y, x, weight, geometry_of(weight.shape[2:], *options)))


@rule(ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d)
def _conv_transpose(
    g: Methods, y: Methods, x: Methods, weight: Methods, bias: Methods, *options: Any, end_padding: PerAxis
) -> Gradients:
    stride, padding, _, groups, dilation = options
    ends = cropping(weight.ndim - 2, padding, end_padding)
    geometry = geometry_of(weight.shape[2:], stride, ends, dilation, groups)
    return _with_bias(g, weight, _of_input(g, y, x, weight, (), geometry))


def _pool_rule(*names: str) -> Callable[[Callable[..., Gradients]], None]:
    """As `rule`, for each rank of these pools. The function first gets the pool and its rank."""
    pools = {getattr(ops, f"{name}{rank}d"): rank for name in names for rank in (1, 2, 3)}
    return lambda function: RULES.update({pool: partial(function, pool, pools[pool]) for pool in pools})


@_pool_rule("max_pool", "adaptive_max_pool")
def _max_pool(pool: Pool, rank: int, g: Methods, y: Methods, x: Methods, *options: object) -> Methods:
    g, indices = (g[0], y[1]) if options[-1] else (g, pool(x, *options[:-1], True)[1])
    lead, size = x.shape[:-rank], math.prod(x.shape[-rank:])
    indices, g = (ops.reshape(array, (*lead, math.prod(g.shape[-rank:]))) for array in (indices, g))
    # A window that holds only padding names the place after the last.
    total = ops.scatter(filled(g, (*lead, size + 1), 0), indices, g, -1, reduce="sum")
    return ops.reshape(total[..., :size], x.shape)


@_pool_rule("avg_pool")
def _avg_pool(
    pool: Pool, rank: int, g: Methods, y: Methods, x: Methods, *options: Any, dilation: PerAxis
) -> Methods:
    g, space = wide(g), x.shape[-rank:]
    kernel_size, stride, padding, *_ = options
    ones, windows = filled(g, (1, *space), 1), pool_windows(rank, kernel_size, stride, padding, dilation)
    spacing = tuple(window.dilation for window in windows)
    pooled = partial(pool, ones, **({"dilation": spacing} if max(spacing) > 1 else {}))
    g = g * (pooled(*options) / pooled(*options[:-1], 1))
    # Padding after the end that no window reaches does no harm, and covers a window that hangs over.
    padding = tuple((window.before, window.after + window.stride - 1) for window in windows)
    geometry = Geometry(tuple(window.stride for window in windows), padding, spacing, 1)
    planes = ops.reshape(g, (math.prod(x.shape[:-rank]), 1, *g.shape[-rank:]))
    box = filled(g, (1, 1, *(window.size for window in windows)), 1)
    return ops.reshape(_convolution_input(planes, box, space, geometry), x.shape)


@_pool_rule("adaptive_avg_pool")
def _adaptive_avg_pool(pool: Pool, rank: int, g: Methods, y: Methods, x: Methods, *_: object) -> Gradient:
    """The windows that hold a place are the window of that place in a pool which goes the other way."""
    old, new = x.shape[-rank:], y.shape[-rank:]
    return pool(g * _shares(g, old, new), old) / _shares(g, new, old) if y.size else None


@internal
def _shares(beside: te.Tensor, old: Shape, new: Shape) -> te.Tensor:
    """For each result of an adaptive pool from the sizes `old` to `new`, one over the size of its window."""
    one = te.const(1, dtypes.widened(beside.dtype))
    return made("shares", new, lambda *at: one / math.prod(run for _, run in map(part_of, at, old, new)))


RULES[_shares] = passes_nothing


def _handed_back(g: te.Tensor, axis: int, old: Size, taps: Taps) -> te.Tensor:
    """Adds each element of `g` to the samples along `axis` that it was made of."""
    zeros = made("zeros", replaced(g.shape, axis, old), lambda *_: te.const(0, dtypes.widened(g.dtype)))

    def update(*point: te.Expr) -> tuple[Sequence[te.Expr], te.Expr]:
        at = replaced(point, axis + 1)
        place, weight = taps.at(at[axis], point[axis + 1])
        return replaced(at, axis, place), weighted(weight, widened(g(*at)))

    points = replaced(g.shape, axis, g.shape[axis], taps.number)
    return te.scatter(zeros, points, update, te.sum, f"unresized{axis}")


@internal
def _unresized(
    g: te.Tensor, x: te.Tensor, arguments: Sequence[Any], options: dict[str, Any], roi: te.Tensor | None
) -> te.Tensor:
    """The transpose of ``interpolate(x, *arguments, **options, roi=roi)``."""
    resize = checked_resize(x, *arguments, **dict[str, Any](options, roi=roi))
    result = resize.extrapolated(g, 0)
    for row, stretch in enumerate(resize.stretches):
        result = _handed_back(result, stretch.axis, stretch.old, resize.taps(row, dtypes.widened(g.dtype)))
    return converted(result, g.dtype, "unresized")


@rule(ops.interpolate)
def _interpolate(
    g: Methods, y: Methods, x: Methods, *arguments: object, roi: Methods, fill_value: float, **options: Any
) -> Gradients:
    if arguments[2] == "area":
        return RULES[getattr(ops, f"adaptive_avg_pool{x.ndim - 2}d")](g, y, x)
    return {"input": _unresized(g, x, arguments, options, roi)}


RULES[_unresized] = lambda g, y, _, x, arguments, options, roi: {
    "g": ops.interpolate(g, *arguments, **options, roi=roi),
    "x": None,
}
