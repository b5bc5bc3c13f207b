"""The rules of convolutions and pools.

A convolution is a sum over an input, a weight and a result, so each of the three has an operator that makes it from
the other two. The rule of each calls the others.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import topi
from schedules import te
from topi.autodiff.rules.arranging import filled
from topi.autodiff.rules.precision import wide
from topi.autodiff.rules.table import RULES, Gradients, rule
from topi.dispatch.inner_calls import stands_for
from topi.methods import Methods
from topi.ops.convolution import convolution, padding_ends, transposed_convolution
from topi.ops.declaring import internal
from topi.ops.parameters import fixed_count, fixed_counts, for_each_axis
from topi.ops.pooling import pool_windows
from topi.ops.precision import common_dtype, converted, widened
from topi.ops.views import made, reshaped
from topi.ops.windows import padded, places, windows_of


class _Geometry(NamedTuple):
    stride: Any
    padding: Any
    dilation: Any
    groups: Any

    def fixed(self) -> dict[str, Any]:
        """As keywords, with the values pinned that make fast code by being constant."""
        rank = len(self.stride)
        return {
            "stride": fixed_counts(self.stride, rank, "stride", 1),
            "padding": [padding_ends(ends) for ends in self.padding],
            "dilation": fixed_counts(self.dilation, rank, "dilation", 1),
            "groups": fixed_count(self.groups, "groups", 1),
        }


@internal
def _convolved(x: te.Tensor, weight: te.Tensor, geometry: _Geometry) -> te.Tensor:
    fixed = geometry.fixed()
    result = convolution(x, weight, None, **fixed)
    return _as_call(result, f"conv{weight.ndim - 2}d", x, weight, None, *fixed.values())


@internal
def _convolution_input(g: te.Tensor, weight: te.Tensor, space: Any, geometry: _Geometry) -> te.Tensor:
    """The gradient of an input with the spatial sizes `space`."""
    fixed = geometry.fixed()
    windows = windows_of(weight.shape[2:], fixed["stride"], fixed["dilation"], fixed["padding"])
    unreached = [
        size + window.before + window.after - (count - 1) * window.stride - window.span
        for size, count, window in zip(space, g.shape[-len(space) :], windows, strict=True)
    ]
    result = transposed_convolution(g, weight, None, output_padding=unreached, **fixed)
    steps, ends, gaps, groups = fixed.values()
    is_even = all(type(before) is type(after) is int and before == after for before, after in ends)
    if not is_even or any(
        isinstance(rest, te.Expr) or rest >= step for rest, step in zip(unreached, steps, strict=True)
    ):
        return result
    options = steps, tuple(before for before, _ in ends), tuple(unreached), groups, gaps
    return _as_call(result, f"conv_transpose{len(space)}d", g, weight, None, *options)


def _as_call(result: te.Tensor, name: str, *operands: object) -> te.Tensor:
    """`result`, which an override of the public operator of this name computes, if there is such an operator."""
    operator = getattr(topi, name, None)
    return result if operator is None else stands_for(result, operator, lambda: operands, lambda made: made)


@internal
def _convolution_weight(x: te.Tensor, g: te.Tensor, sizes: Any, geometry: _Geometry) -> te.Tensor:
    """The gradient of a weight with the spatial sizes `sizes`."""
    fixed, rank, dtype = geometry.fixed(), len(sizes), common_dtype(x, g)
    windows, groups = windows_of(sizes, fixed["stride"], fixed["dilation"], fixed["padding"]), fixed["groups"]
    source, filters, members = (
        padded(x, windows, 0),
        g.shape[-rank - 1] // groups,
        x.shape[-rank - 1] // groups,
    )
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
def _of_convolved(g: Methods, y: Methods, x: Methods, weight: Any, geometry: _Geometry) -> Gradients:
    return (
        lambda: _convolution_input(g, weight, x.shape[2 - weight.ndim :], geometry),
        lambda: _convolution_weight(x, g, weight.shape[2:], geometry),
    )


def _convolved_like(like: Methods, x: Methods, weight: Any, geometry: _Geometry) -> Methods:
    """An output padding beyond the stride makes room for more windows than there were."""
    return _convolved(x, weight, geometry)[(..., *map(slice, like.shape[2 - weight.ndim :]))]


@rule(_convolution_input)
def _of_input(g: Methods, y: Methods, x: Methods, weight: Any, space: Any, geometry: _Geometry) -> Gradients:
    return (
        lambda: _convolved_like(x, g, weight, geometry),
        lambda: _convolution_weight(g, x, weight.shape[2:], geometry),
    )


@rule(_convolution_weight)
def _of_weight(g: Methods, y: Methods, x: Methods, other: Any, sizes: Any, geometry: _Geometry) -> Gradients:
    return (
        lambda: _convolution_input(other, g, x.shape[-len(sizes) :], geometry),
        lambda: _convolved_like(other, x, g, geometry),
    )


def _geometry(weight: Any, stride: Any, padding: Any, dilation: Any, groups: Any) -> _Geometry:
    rank = weight.ndim - 2
    dilation = for_each_axis(dilation, rank, "dilation")
    if isinstance(padding, str):
        totals = [
            gap * (size - 1) * (padding == "same")
            for gap, size in zip(dilation, weight.shape[2:], strict=True)
        ]
        padding = [(total // 2, total - total // 2) for total in totals]
    return _Geometry(
        for_each_axis(stride, rank, "stride"), for_each_axis(padding, rank, "padding"), dilation, groups
    )


def _with_bias(g: Methods, weight: Any, parts: Sequence[Any]) -> Gradients:
    others = tuple(axis for axis in range(g.ndim) if axis != g.ndim - weight.ndim + 1)
    return {"input": parts[0], "weight": parts[1], "bias": lambda: topi.sum(g, others)}


@rule(topi.conv1d, topi.conv2d, topi.conv3d)
def _conv(g: Methods, y: Methods, x: Methods, weight: Any, bias: Any, *options: Any) -> Gradients:
    return _with_bias(g, weight, _of_convolved(g, y, x, weight, _geometry(weight, *options)))


@rule(topi.conv_transpose1d, topi.conv_transpose2d, topi.conv_transpose3d)
def _conv_transpose(
    g: Methods, y: Methods, x: Methods, weight: Any, bias: Any, *options: Any, end_padding: Any
) -> Gradients:
    stride, padding, _, groups, dilation = options
    if end_padding is not None:
        near, far = (for_each_axis(ends, weight.ndim - 2, "padding") for ends in (padding, end_padding))
        padding = list(zip(near, far, strict=True))
    return _with_bias(
        g, weight, _of_input(g, y, x, weight, None, _geometry(weight, stride, padding, dilation, groups))
    )


def _max_pool(pool: topi.Operator, rank: int, g: Methods, y: Methods, x: Methods, *options: Any) -> Methods:
    g, indices = (g[0], y[1]) if options[-1] else (g, pool(x, *options[:-1], True)[1])
    lead, size = x.shape[:-rank], math.prod(x.shape[-rank:])
    indices, g = (topi.reshape(array, (*lead, math.prod(g.shape[-rank:]))) for array in (indices, g))
    # A window that holds only padding names the place after the last.
    total = topi.scatter(filled(g, (*lead, size + 1), 0), indices, g, -1, reduce="sum")
    return topi.reshape(total[..., :size], x.shape)


def _avg_pool(
    pool: topi.Operator, rank: int, g: Methods, y: Methods, x: Methods, *options: Any, dilation: Any
) -> Methods:
    g, space = wide(g), x.shape[-rank:]
    ones, windows = (
        filled(g, (1, *space), 1),
        pool_windows(rank, options[0], options[1], options[2], dilation),
    )
    spacing = tuple(window.dilation for window in windows)
    pooled = functools.partial(pool, ones, **({"dilation": spacing} if max(spacing) > 1 else {}))
    g = g * (pooled(*options) / pooled(*options[:-1], 1))
    # Padding after the end that no window reaches does no harm, and covers a window that hangs over.
    padding = tuple((window.before, window.after + window.stride - 1) for window in windows)
    geometry = _Geometry(tuple(window.stride for window in windows), padding, spacing, 1)
    planes = topi.reshape(g, (math.prod(x.shape[:-rank]), 1, *g.shape[-rank:]))
    box = filled(g, (1, 1, *(window.size for window in windows)), 1)
    return topi.reshape(_convolution_input(planes, box, space, geometry), x.shape)


_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool": _max_pool,
    "adaptive_max_pool": _max_pool,
    "avg_pool": _avg_pool,
}
for _name, _rule in _POOLS.items():
    for _rank in (1, 2, 3):
        _pool = getattr(topi, f"{_name}{_rank}d")
        RULES[_pool] = functools.partial(_rule, _pool, _rank)
